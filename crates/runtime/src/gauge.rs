//! The norms of files, measured as a run reads and writes them.
//!
//! The check of a tolerance needs the norm of each operand and of the result. A pass for each would
//! double the time of a job that is bound by its files. So the thread that moves a part of a tile also
//! sums its squares, while the part is in its cache.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use einstream_backend::{MIN_WORKSPACE_BYTES, Resources, Scheduler, Task, Team};
use einstream_tensor::{
    Binary, DType, Dims, Layout, Op, Operation, Program, Reduction, View, ViewMut,
};

/// The norms that a run has measured. One is infinite if its squares overflow. It may be too small if
/// they vanish, or if the run has skipped or reused tiles.
#[derive(Clone, Debug, Default)]
pub struct Norms {
    /// By source, if it is a file: the norm of what was read of it. If several loads read it, that is the
    /// largest of theirs.
    pub sources: BTreeMap<usize, f64>,
    /// That of what was written to the output, unless that is memory.
    pub output: Option<f64>,
}

/// A sum of squares that several threads add to. It is exact, so their order makes no difference.
pub struct Gauge<'a> {
    scheduler: &'a Scheduler,
    /// By the bits of an exponent: the sum of the significands that have it.
    significands: Mutex<BTreeMap<u64, u128>>,
}

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

impl<'a> Gauge<'a> {
    pub fn new(scheduler: &'a Scheduler) -> Self {
        Self { scheduler, significands: Mutex::default() }
    }

    /// Adds the squares of `values`.
    pub fn add(&self, values: &View<'_>) {
        let bits = self.sum_of_squares(values).abs().to_bits();
        let exponent = bits >> FRACTION_BITS;
        let significand = bits & ((1 << FRACTION_BITS) - 1) | 1 << FRACTION_BITS;
        let mut significands = self.significands.lock().unwrap_or_else(PoisonError::into_inner);
        *significands.entry(exponent).or_default() += u128::from(significand);
    }

    /// The norm of all that was added, if anything was. It is infinite if that has a NaN.
    pub fn norm(self) -> Option<f64> {
        let significands = self.significands.into_inner().unwrap_or_else(PoisonError::into_inner);
        let value = |(exponent, significand): (u64, u128)| {
            f64::from_bits(exponent << FRACTION_BITS) * (significand as f64 * f64::EPSILON)
        };
        significands.into_iter().map(value).reduce(|sum, more| sum + more).map(f64::sqrt)
    }

    fn sum_of_squares(&self, values: &View<'_>) -> f64 {
        // A complex number is two real ones.
        let mut layout = values.layout.clone();
        let real = layout.dtype.real();
        layout.shape.push(layout.dtype.size() / real.size());
        layout.strides.push(real.size() as isize);
        layout.dtype = real;

        let mut program = Program::input(0, DType::F64);
        program.append(|value| Op::Binary(Binary::Multiply, value, value), DType::F64);
        let mut sum = [0; size_of::<f64>()];
        let strides = Dims::from_elem(0, layout.shape.len());
        let sum_layout =
            Layout { dtype: DType::F64, shape: layout.shape.clone(), strides, offset: 0 };
        let task = Task {
            inputs: &[View { bytes: values.bytes, layout }],
            encodings: &[],
            output: ViewMut { bytes: &mut sum, layout: sum_layout },
            accumulate: false,
            last: true,
        };
        let workspace = &mut [0; MIN_WORKSPACE_BYTES];
        let resources =
            Resources { team: &mut Team::default(), threads: 1, workspace, watch: &|_| true };
        self.scheduler.run(
            &Operation::Sweep { program, reduction: Reduction::Sum },
            task,
            resources,
        );
        f64::from_ne_bytes(sum)
    }
}

#[cfg(test)]
mod tests {
    use einstream_backend::{Choice, Registry};

    use super::*;

    fn norm_of(dtype: DType, parts: &[&[f64]]) -> Option<f64> {
        let choice = Choice { names: None, dtype, threads: 1, spare_bytes: 0, rebalance: false };
        let scheduler = Registry { folders: &[] }.select(&choice).unwrap();
        let gauge = Gauge::new(&scheduler);
        for part in parts {
            let bytes: &[u8] = bytemuck::cast_slice(part);
            gauge.add(&View {
                bytes,
                layout: Layout::row_major(dtype, &[bytes.len() / dtype.size()]),
            });
        }
        gauge.norm()
    }

    #[test]
    fn the_norm_is_that_of_all_parts_in_any_order() {
        assert_eq!(norm_of(DType::F64, &[]), None);
        assert_eq!(norm_of(DType::F64, &[&[0.0]]), Some(0.0));
        assert_eq!(norm_of(DType::F64, &[&[3.0, -4.0], &[0.0], &[12.0]]), Some(13.0));
        assert_eq!(norm_of(DType::C128, &[&[3.0, -4.0, 0.0, 12.0]]), Some(13.0));
        assert_eq!(norm_of(DType::F64, &[&[1.0], &[f64::NAN]]), Some(f64::INFINITY));
        let mut parts: Vec<&[f64]> = vec![&[1e-8]; 1000];
        parts.push(&[1.0]);
        let small_first = norm_of(DType::F64, &parts);
        parts.reverse();
        assert!(small_first == norm_of(DType::F64, &parts) && small_first > Some(1.0));
    }
}
