//! A sample of the operands that functions compute. It cannot show that two runs have the same values,
//! but it shows of most that they have not, so that the work of one is not mixed into the other.

use std::ops::Range;

use einstream_store::read_to_vec;
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Region, Result, Scalar};
use serde::{Deserialize, Serialize};

use crate::array::Array;

/// So many runs of elements, spread evenly, are sampled of each operand. A small one is covered whole.
const RUNS: usize = 8;
const RUN_LEN: usize = 4096;

/// Unlike machines may compute values that differ by this many roundings.
const ROUNDINGS: f64 = 16.0;

/// Its multiples have fractions that never repeat, so that no two elements weigh the same.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

/// The samples of all the functions of a job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Witness(Vec<Sample>);

/// What is kept of one run of elements. It is stored as the bits of its numbers, which JSON holds exactly.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "[u64; 2]", into = "[u64; 2]")]
struct Sample {
    /// A weighted sum of the elements.
    sum: f64,
    /// How far rounding could move that.
    slack: f64,
}

impl From<[u64; 2]> for Sample {
    fn from([sum, slack]: [u64; 2]) -> Self {
        Self { sum: f64::from_bits(sum), slack: f64::from_bits(slack) }
    }
}

impl From<Sample> for [u64; 2] {
    fn from(sample: Sample) -> Self {
        [sample.sum.to_bits(), sample.slack.to_bits()]
    }
}

impl Witness {
    pub fn of(arrays: &[Array<'_>]) -> Result<Self> {
        let mut samples = Vec::new();
        for array in arrays.iter().filter(|array| array.is_function()) {
            let len = Region::whole(&array.info().shape).len();
            let starts = (0..len).step_by(len.div_ceil(RUNS).max(RUN_LEN));
            let runs = starts.map(|start| start..len.min(start + RUN_LEN));
            let sampled: Result<Vec<_>> = runs.map(|run| Sample::of(array, run)).collect();
            array.source().rest();
            samples.extend(sampled?);
        }
        Ok(Self(samples))
    }

    /// Whether both may be of the same values.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        self.0.len() == other.0.len() && pairs.all(|(ours, theirs)| ours.agrees_with(*theirs))
    }
}

impl Sample {
    /// Of the elements of `array` at the positions `run`, in row-major order.
    fn of(array: &Array<'_>, mut run: Range<usize>) -> Result<Self> {
        let info = array.info();
        let mut sum = 0.0;
        let mut size = 0.0;
        let mut weight = 0.0_f64;
        while !run.is_empty() {
            let region = Region::first_box(&info.shape, run.clone());
            let bytes = read_to_vec(array.source(), &region)?;
            for element in bytes.chunks_exact(info.dtype.size()) {
                let value = Complex64::from_scalar(Scalar::read(info.dtype, element));
                for part in [value.re, value.im] {
                    // What is not finite must not hide the rest.
                    let part = if part.is_finite() { part } else { 1.0 };
                    weight = (weight + GOLDEN_RATIO).fract();
                    sum += (1.0 + weight) * part;
                    size += part.abs();
                }
            }
            run.start += region.len();
        }
        let rounding = match info.dtype.real() {
            DType::F64 => f64::EPSILON,
            DType::F32 => f32::EPSILON.into(),
            _ => 0.0,
        };
        Ok(Self { sum, slack: ROUNDINGS * rounding * size })
    }

    fn agrees_with(self, other: Self) -> bool {
        // A sum that has overflowed agrees with itself.
        let is_identical = <[u64; 2]>::from(self) == <[u64; 2]>::from(other);
        is_identical || (self.sum - other.sum).abs() <= self.slack
    }
}
