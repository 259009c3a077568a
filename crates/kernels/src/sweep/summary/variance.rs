//! The variance, in one pass over the data and without cancellation.
//!
//! A patch is in the cache, so it is gone through twice: for its mean, and for the deviations from that. Its
//! [`Moments`] are then merged with those so far, by moving both to their common mean.
//!
//! Every `unsafe fn` here asks what the methods of [`Keeper`] do, for elements and terms that exist.

use std::marker::PhantomData;

use einstream_tensor::{Element, Scalar};

use super::{Direction, Keeper, LANES, States, Values};
use crate::address::{Address, read, write};
use crate::isa::keep_turns_apart;

/// What is known of some values. An element's slots hold these, in this order.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    /// Their mean, but for rounding.
    centre: f64,
    /// The sum of their deviations from the centre, which says what that rounding was.
    deviations: f64,
    /// The sum of the squares of those.
    squares: f64,
}

impl Moments {
    #[inline(always)]
    unsafe fn load(states: States, element: usize) -> Self {
        // SAFETY: passed on to the caller.
        let slot = |slot| unsafe { read::<f64, 1>(states.slot(element, slot), 0)[0] };
        Self { count: slot(0), centre: slot(1), deviations: slot(2), squares: slot(3) }
    }

    #[inline(always)]
    unsafe fn store(self, states: States, element: usize) {
        for (slot, value) in
            [self.count, self.centre, self.deviations, self.squares].into_iter().enumerate()
        {
            // SAFETY: passed on to the caller.
            unsafe { write(states.slot(element, slot), 0, [value]) };
        }
    }

    /// The same values, seen from `centre`.
    #[inline(always)]
    fn around(self, centre: f64) -> Self {
        let shift = self.centre - centre;
        let deviations = self.deviations + self.count * shift;
        let squares = self.squares + shift * (self.deviations + deviations);
        Self { count: self.count, centre, deviations, squares }
    }

    #[inline(always)]
    fn merged(self, other: Self) -> Self {
        let count = self.count + other.count;
        let centre = self.centre + (other.centre - self.centre) * (other.count / count.max(1.0));
        let [a, b] = [self.around(centre), other.around(centre)];
        Self {
            count,
            centre,
            deviations: a.deviations + b.deviations,
            squares: a.squares + b.squares,
        }
    }
}

/// Two sums in each of `L` lanes.
struct Sums<const L: usize> {
    first: [f64; L],
    second: [f64; L],
}

impl<const L: usize> Sums<L> {
    const ZERO: Self = Self { first: [0.0; L], second: [0.0; L] };

    /// Both, over all lanes.
    #[inline(always)]
    fn totals(self) -> [f64; 2] {
        [self.first, self.second].map(|mut lanes| {
            let mut width = L / 2;
            while width > 0 {
                for i in 0..width {
                    lanes[i] += lanes[i + width];
                }
                width /= 2;
            }
            lanes[0]
        })
    }
}

/// The summary for values of type `T`.
pub struct Variance<T> {
    ddof: f64,
    skips_nan: bool,
    values: PhantomData<fn() -> T>,
}

/// `count` runs of lanes, each `step` bytes after the last.
#[derive(Clone, Copy)]
struct Terms {
    start: Address,
    step: isize,
    count: usize,
}

impl<T: Copy + Into<f64>> Variance<T> {
    pub fn new(ddof: Scalar, skips_nan: bool) -> Self {
        Self { ddof: f64::from_scalar(ddof), skips_nan, values: PhantomData }
    }

    /// The number of `terms` in each lane, and their sum.
    #[inline(always)]
    unsafe fn counts_and_sums<const L: usize>(&self, terms: Terms) -> Sums<L> {
        let mut sums = Sums::ZERO;
        for term in 0..terms.count {
            // SAFETY: passed on to the caller.
            let values: [T; L] = unsafe { read(terms.start.offset(term as isize * terms.step), 0) };
            for (i, &value) in values.iter().enumerate() {
                let value: f64 = value.into();
                let is_skipped = self.skips_nan & value.is_nan();
                sums.first[i] += if is_skipped { 0.0 } else { 1.0 };
                sums.second[i] += if is_skipped { 0.0 } else { value };
            }
            keep_turns_apart();
        }
        sums
    }

    /// The sum of the deviations of `terms` from each lane's centre, and that of their squares.
    #[inline(always)]
    unsafe fn deviations<const L: usize>(&self, terms: Terms, centres: [f64; L]) -> Sums<L> {
        let mut sums = Sums::ZERO;
        for term in 0..terms.count {
            // SAFETY: passed on to the caller.
            let values: [T; L] = unsafe { read(terms.start.offset(term as isize * terms.step), 0) };
            for i in 0..L {
                let value: f64 = values[i].into();
                let deviation =
                    if self.skips_nan & value.is_nan() { 0.0 } else { value - centres[i] };
                sums.first[i] += deviation;
                sums.second[i] += deviation * deviation;
            }
            keep_turns_apart();
        }
        sums
    }

    /// Adds the terms of the `L` elements from `first` on, which run down.
    #[inline(always)]
    unsafe fn add_down<const L: usize>(&self, states: States, values: &Values, first: usize) {
        let start = values.rows.address.add(first * size_of::<T>());
        let terms = Terms { start, step: values.rows.pitch, count: values.terms };
        // SAFETY: passed on to the caller.
        unsafe {
            // Hidden from the optimiser, which would otherwise take the vectors apart inside the loops.
            let Sums { first: counts, second: mut centres } =
                std::hint::black_box(self.counts_and_sums::<L>(terms));
            for i in 0..L {
                centres[i] /= counts[i].max(1.0);
            }
            let Sums { first: deviations, second: squares } =
                std::hint::black_box(self.deviations(terms, centres));
            for i in 0..L {
                let new = Moments {
                    count: counts[i],
                    centre: centres[i],
                    deviations: deviations[i],
                    squares: squares[i],
                };
                Moments::load(states, first + i).merged(new).store(states, first + i);
            }
        }
    }

    /// The moments of one row.
    #[inline(always)]
    unsafe fn of_row(&self, values: &Values, row: usize) -> Moments {
        let size = size_of::<T>();
        let start = values.rows.row(row);
        let vectors = Terms { start, step: (LANES * size) as isize, count: values.terms / LANES };
        let rest = Terms {
            start: start.add(vectors.count * LANES * size),
            step: size as isize,
            count: values.terms % LANES,
        };
        let both = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
        // SAFETY: passed on to the caller.
        unsafe {
            let [count, sum] = both(
                std::hint::black_box(self.counts_and_sums::<LANES>(vectors)).totals(),
                self.counts_and_sums::<1>(rest).totals(),
            );
            let centre = sum / count.max(1.0);
            let [deviations, squares] = both(
                std::hint::black_box(self.deviations(vectors, [centre; LANES])).totals(),
                self.deviations(rest, [centre]).totals(),
            );
            Moments { count, centre, deviations, squares }
        }
    }
}

impl<T: Copy + Into<f64>> Keeper for Variance<T> {
    const WRITES_ROWS: bool = false;

    unsafe fn begin(&self, states: States) {
        for element in 0..states.len {
            // SAFETY: passed on to the caller.
            unsafe { Moments::default().store(states, element) };
        }
    }

    #[inline(always)]
    unsafe fn add(&self, states: States, values: Values) {
        // SAFETY: passed on to the caller. Every element is below `len`.
        unsafe {
            if values.direction == Direction::Across {
                for element in 0..states.len {
                    Moments::load(states, element)
                        .merged(self.of_row(&values, element))
                        .store(states, element);
                }
                return;
            }
            let vectorised = states.len / LANES * LANES;
            for first in (0..vectorised).step_by(LANES) {
                self.add_down::<LANES>(states, &values, first);
            }
            for first in vectorised..states.len {
                self.add_down::<1>(states, &values, first);
            }
        }
    }

    unsafe fn finish(&self, states: States) {
        for element in 0..states.len {
            // SAFETY: passed on to the caller.
            let Moments { count, deviations, squares, .. } =
                unsafe { Moments::load(states, element) };
            // Unlike `max`, `clamp` keeps a NaN.
            let about_mean =
                (squares - deviations * (deviations / count)).clamp(0.0, f64::INFINITY);
            let freedom = (count - self.ddof).max(0.0);
            // With no degrees of freedom, numpy's `nanvar` is NaN where its `var` may be infinite.
            let variance =
                if self.skips_nan && freedom == 0.0 { f64::NAN } else { about_mean / freedom };
            // SAFETY: passed on to the caller. The first slot gets the result.
            unsafe { Moments { count: variance, ..Moments::default() }.store(states, element) };
        }
    }
}
