//! Gauges: the norms of a sweep's operands, measured as it goes.
//!
//! The check of a tolerance needs the norm of each operand. A pass for that would double the time of a
//! job that is bound by memory. So a thread sums the squares of each patch while that is in its cache, and
//! a sum does it for its first argument in the same loop.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use einstream_tensor::DType;
use smallvec::SmallVec;

use super::rows::{Direction, RowArguments, RowOp, Rows, Summand, row_function};
use crate::address::Address;
use crate::isa::Kernels;
use crate::nest::Nest;

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// The rows that one call of the loop sums.
const ROWS_PER_CALL: usize = 64;

/// The loop is fastest on this many rows at a time.
const ROWS_PER_TURN: usize = 4;

/// A sum in `f32` of more squares than this might be off by over a thousandth.
const MAX_RUN_LEN: usize = 1 << 16;

/// A sum of squares in `f32` that lies here has not overflowed, and has lost nothing that matters to underflow.
const TRUSTED_SINGLE_SQUARES: Range<f64> = 1e-25..1e38;

/// A sum of sizes. It is exact, so their order makes no difference.
#[derive(Default)]
struct ExactSum {
    /// By the bits of an exponent: the sum of the significands that have it.
    significands: BTreeMap<u64, u128>,
    /// The greatest of the terms.
    greatest: f64,
    /// The number of elements whose squares the terms are, as far as they were counted.
    elements: usize,
    /// Whether there were NaNs among those elements.
    has_nans: bool,
}

impl ExactSum {
    /// Adds the absolute value of `term`. A NaN counts as infinite.
    fn add(&mut self, term: f64) {
        self.greatest = self.greatest.max(term.abs());
        let bits = term.abs().to_bits();
        let significand = bits & ((1 << FRACTION_BITS) - 1) | 1 << FRACTION_BITS;
        *self.significands.entry(bits >> FRACTION_BITS).or_default() += u128::from(significand);
    }

    /// The sum, if it has any terms. Subnormal ones count as zero.
    fn rounded(&self) -> Option<f64> {
        let value = |(&exponent, &significand): (&u64, &u128)| {
            f64::from_bits(exponent << FRACTION_BITS) * (significand as f64 * f64::EPSILON)
        };
        self.significands.iter().map(value).reduce(|sum, more| sum + more)
    }
}

/// A sum of squares that several threads add to. Their order makes no difference to its bits.
#[derive(Default)]
pub struct Gauge(Mutex<ExactSum>);

impl Gauge {
    /// Whether a sweep can measure an operand of this type.
    pub fn suits(dtype: DType) -> bool {
        matches!(dtype.real(), DType::F32 | DType::F64)
    }

    fn sum(&self) -> MutexGuard<'_, ExactSum> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a sum of squares.
    pub fn add(&self, squares: f64) {
        let mut sum = self.sum();
        sum.has_nans |= squares.is_nan();
        sum.add(squares);
    }

    /// The norm of all that was added, if anything was. A sweep leaves NaNs out of it. Any other NaN makes it
    /// infinite.
    pub fn norm(&self) -> Option<f64> {
        self.sum().rounded().map(f64::sqrt)
    }

    /// Whether there were NaNs.
    pub fn has_nans(&self) -> bool {
        self.sum().has_nans
    }

    /// The number of elements that products have measured.
    pub fn elements(&self) -> usize {
        self.sum().elements
    }

    /// The greatest norm among the pieces that were added, which bounds every element if [`Self::norm`] is finite.
    pub fn peak(&self) -> f64 {
        self.sum().greatest.sqrt()
    }
}

/// An operand's part of a patch.
struct Part {
    operand: usize,
    values: Rows,
}

/// What one thread has measured of one operand.
struct Tally<'a> {
    gauge: &'a Gauge,
    dtype: DType,
    sum: ExactSum,
}

/// What one thread has measured of a nest's operands. It goes to their gauges when this is dropped.
pub struct Tallies<'a> {
    kernels: &'a Kernels,
    /// By operand, if it has a gauge. It is empty if none has.
    tallies: Vec<Option<Tally<'a>>>,
    /// The parts of the present patch that are still to be measured.
    deferred: SmallVec<[Part; 4]>,
}

impl<'a> Tallies<'a> {
    /// For the gauges that `nest` has.
    pub fn new(nest: &Nest<'a>, kernels: &'a Kernels) -> Self {
        let gauges: SmallVec<[_; 4]> =
            nest.operands.iter().map(|operand| nest.gauge(operand)).collect();
        Self::of(nest, &gauges, kernels)
    }

    /// For `gauges`, by operand of `nest`.
    pub fn of(nest: &Nest<'_>, gauges: &[Option<&'a Gauge>], kernels: &'a Kernels) -> Self {
        let mut tallies = Vec::new();
        if gauges.iter().any(Option::is_some) {
            tallies.extend(gauges.iter().zip(&nest.operands).map(|(&gauge, operand)| {
                Some(Tally { gauge: gauge?, dtype: operand.dtype, sum: ExactSum::default() })
            }));
        }
        Self { kernels, tallies, deferred: SmallVec::new() }
    }

    /// The type of the operand of this number, if it has a gauge.
    #[inline]
    fn gauged_type(&self, operand: usize) -> Option<DType> {
        Some(self.tallies.get(operand)?.as_ref()?.dtype)
    }

    fn sum_of(&mut self, operand: usize) -> &mut ExactSum {
        &mut self.tallies[operand].as_mut().expect("the operand has a gauge").sum
    }

    /// Measures and counts `rows` by `lanes` elements from `address` on, if the operand of this number has a gauge.
    ///
    /// # Safety
    /// They must be readable, as the operand's type, in rows that are `pitch` bytes apart.
    pub unsafe fn add_matrix(
        &mut self,
        operand: usize,
        address: Address,
        pitch: isize,
        rows: usize,
        lanes: usize,
    ) {
        let Some(dtype) = self.gauged_type(operand) else { return };
        // Rows without gaps are one long row, as long as that is no longer than those of a sweep.
        let is_one_run = pitch == (lanes * dtype.size()) as isize && rows * lanes <= MAX_RUN_LEN;
        let (rows, lanes) = if is_one_run { (1, rows * lanes) } else { (rows, lanes) };
        self.sum_of(operand).elements += rows * lanes;
        // SAFETY: passed on to the caller.
        unsafe { self.measure(operand, Rows::new(address, pitch), rows, lanes) };
    }

    /// Notes that `values`, the present patch of the operand of this number, are to be measured if it
    /// has a gauge.
    #[inline]
    pub fn defer(&mut self, operand: usize, values: Rows) {
        if self.gauged_type(operand).is_some() {
            self.deferred.push(Part { operand, values });
        }
    }

    /// The operand whose deferred part is `values`, of `dtype`, if there is one. The caller must then
    /// measure that.
    #[inline]
    pub fn take_deferred(&mut self, values: Rows, dtype: DType) -> Option<usize> {
        let at = self.deferred.iter().position(|part| {
            part.values == values && self.gauged_type(part.operand) == Some(dtype)
        })?;
        Some(self.deferred.swap_remove(at).operand)
    }

    /// Measures all that is still deferred, of a patch of `rows` by `lanes`.
    ///
    /// # Safety
    /// As for [`Self::add`].
    #[inline]
    pub unsafe fn add_deferred(&mut self, rows: usize, lanes: usize) {
        while let Some(Part { operand, values }) = self.deferred.pop() {
            // SAFETY: passed on to the caller.
            unsafe { self.measure(operand, values, rows, lanes) };
        }
    }

    /// Adds a sum of the `squares` of the operand of this number.
    pub fn add_squares(&mut self, operand: usize, squares: f64) {
        self.sum_of(operand).add(squares);
    }

    /// Adds the squares of `rows` by `lanes` of `values`, if the operand of this number has a gauge.
    ///
    /// # Safety
    /// They must be readable, as the operand's type.
    #[inline]
    pub unsafe fn add(&mut self, operand: usize, values: Rows, rows: usize, lanes: usize) {
        if self.gauged_type(operand).is_some() {
            // SAFETY: passed on to the caller.
            unsafe { self.measure(operand, values, rows, lanes) };
        }
    }

    /// # Safety
    /// As for [`Self::add`].
    unsafe fn measure(&mut self, operand: usize, values: Rows, rows: usize, lanes: usize) {
        let dtype = self.gauged_type(operand).expect("the operand has a gauge");
        let (lanes, repeats) = if values.is_splat { (1, lanes) } else { (lanes, 1) };
        // A complex number is two real ones.
        let real = dtype.real();
        let lanes = lanes * dtype.size() / real.size();
        let values = Rows { is_splat: false, ..values };
        // SAFETY: passed on to the caller. The quarters of a row and its rest lie within it.
        let mut squares = unsafe {
            if rows == 1 {
                let quarter = lanes / ROWS_PER_TURN;
                let quarters = Rows { pitch: (quarter * real.size()) as isize, ..values };
                let rest = Rows { address: quarters.row(ROWS_PER_TURN), ..values };
                self.squares(real, quarters, ROWS_PER_TURN, quarter)
                    + self.squares(real, rest, 1, lanes % ROWS_PER_TURN)
            } else {
                self.squares(real, values, rows, lanes)
            }
        };
        if squares.is_nan() {
            // A job that skips NaNs needs the norm of the other elements.
            self.sum_of(operand).has_nans = true;
            // SAFETY: passed on to the caller.
            squares =
                unsafe { self.sum::<f64>(RowOp::SquaresOfNumbers, real, values, rows, lanes) };
        }
        self.add_squares(operand, squares * repeats as f64);
    }

    /// The sum of the squares of `rows` by `lanes` of `values`.
    ///
    /// # Safety
    /// They must be readable as `real`, which is `f32` or `f64`.
    unsafe fn squares(&self, real: DType, values: Rows, rows: usize, lanes: usize) -> f64 {
        let plain = RowOp::Sum(Summand::Square, Direction::Across);
        // SAFETY: passed on to the caller.
        unsafe {
            if real == DType::F64 {
                return self.sum::<f64>(plain, real, values, rows, lanes);
            }
            // Single precision is good to a few digits here, and several times as quick.
            let squares = self.sum::<f32>(plain, real, values, rows, lanes);
            if TRUSTED_SINGLE_SQUARES.contains(&squares) || squares.is_nan() {
                return squares;
            }
            let widening = RowOp::WideningSum(Summand::Square, Direction::Across);
            self.sum::<f64>(widening, real, values, rows, lanes)
        }
    }

    /// The sum of the totals, each a `T`, that `op` makes of `rows` by `lanes` of `values`.
    ///
    /// # Safety
    /// As for [`Self::squares`].
    unsafe fn sum<T: Pod + Into<f64>>(
        &self,
        op: RowOp,
        real: DType,
        values: Rows,
        rows: usize,
        lanes: usize,
    ) -> f64 {
        let function = row_function(self.kernels, op, real);
        let mut totals = [T::zeroed(); ROWS_PER_CALL];
        for first in (0..rows).step_by(ROWS_PER_CALL) {
            let a = Rows { address: values.row(first), ..values };
            let out = Rows::new(Address::of_mut(&mut totals), 0);
            let rows = ROWS_PER_CALL.min(rows - first);
            // SAFETY: passed on to the caller, and `totals` has an element for each of these rows.
            unsafe { function(&RowArguments::new(out, a, a, rows, lanes)) };
        }
        totals[..ROWS_PER_CALL.min(rows)].iter().map(|&total| total.into()).sum()
    }
}

impl Drop for Tallies<'_> {
    fn drop(&mut self) {
        for Tally { gauge, sum, .. } in self.tallies.iter().flatten() {
            let mut total = gauge.sum();
            total.elements += sum.elements;
            total.has_nans |= sum.has_nans;
            total.greatest = total.greatest.max(sum.greatest);
            for (&exponent, &significand) in &sum.significands {
                *total.significands.entry(exponent).or_default() += significand;
            }
        }
    }
}
