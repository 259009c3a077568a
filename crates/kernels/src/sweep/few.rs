//! Sums over rows of two to seven lanes, such as points in space.
//!
//! Such rows fill no vector, and transposing them costs more than their sum. With the number of lanes
//! known to the compiler, a plain loop keeps up with memory. Every `unsafe fn` here asks what a
//! [`RowFunction`](super::RowFunction) does, and that the rows have `C` lanes.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use super::fold::{ROWS, SPLAT, Terms};
use super::functions::{Add, Number};
use super::rows::{RowArguments, Rows, lanewise};
use crate::address::{CACHE_LINE, read, write};
use crate::isa::{Routine, keep_turns_apart};

/// The numbers of lanes that these loops are for.
pub const FEW_LANES: RangeInclusive<usize> = 2..=7;

/// The rows in one turn, which then fill whole vectors. A sum down has a chain of additions for each.
const TURN_ROWS: usize = 8;

/// Sums rows of [`FEW_LANES`]: each lane into its element of `out` if `IS_DOWN`, and else each row.
pub struct Few<S, const IS_DOWN: bool>(PhantomData<S>);

impl<S: Terms, const IS_DOWN: bool> Routine for Few<S, IS_DOWN> {
    type Arguments = RowArguments;

    #[inline(always)]
    unsafe fn run(arguments: &RowArguments) {
        // A copy, which the compiler knows that no store changes.
        let arguments = &RowArguments { ..*arguments };
        // SAFETY: passed on to the caller.
        unsafe {
            match arguments.lanes {
                2 => Self::sum::<2>(arguments),
                3 => Self::sum::<3>(arguments),
                4 => Self::sum::<4>(arguments),
                5 => Self::sum::<5>(arguments),
                6 => Self::sum::<6>(arguments),
                7 => Self::sum::<7>(arguments),
                _ => unreachable!("the loop was chosen for few lanes"),
            }
        }
    }
}

impl<T: Number, S: Terms<Value = T>, const IS_DOWN: bool> Few<S, IS_DOWN> {
    #[inline(always)]
    unsafe fn sum<const C: usize>(arguments: &RowArguments) {
        let RowArguments { a, b, .. } = *arguments;
        let has_weights = S::READS_B && b.is_splat;
        let size = size_of::<T>() as isize;
        let adjoining_a = Rows { pitch: C as isize * size, ..a };
        let adjoining_b = Rows { pitch: size, ..b };
        // SAFETY: passed on to the caller.
        unsafe {
            if IS_DOWN && has_weights && (a, b) == (adjoining_a, adjoining_b) {
                // The same arguments, but with pitches that the compiler knows. It then reads whole vectors,
                // which stream faster from memory.
                let arguments = RowArguments { a: adjoining_a, b: adjoining_b, ..*arguments };
                Self::sum_rows::<C, SPLAT>(&arguments);
            } else if has_weights {
                Self::sum_rows::<C, SPLAT>(arguments);
            } else {
                Self::sum_rows::<C, ROWS>(arguments);
            }
        }
    }

    #[inline(always)]
    unsafe fn sum_rows<const C: usize, const B: u8>(arguments: &RowArguments) {
        let mut chains = [[T::zeroed(); C]; TURN_ROWS];
        let whole_rows = arguments.rows / TURN_ROWS * TURN_ROWS;
        // SAFETY: every row is below `rows`, and `out` has an element for each lane or for each row.
        unsafe {
            for first in (0..whole_rows).step_by(TURN_ROWS) {
                // About once for each cache line.
                for row in (0..TURN_ROWS).step_by(CACHE_LINE / size_of::<[T; C]>()) {
                    S::prefetch::<B>(arguments, first + row, 0);
                }
                if B == SPLAT {
                    arguments.b.prefetch::<T>(arguments.b.row(first), 0);
                }
                for (i, chain) in chains.iter_mut().enumerate() {
                    Self::add_row::<C, B>(arguments, first + i, chain);
                }
                keep_turns_apart();
            }
            for row in whole_rows..arguments.rows {
                Self::add_row::<C, B>(arguments, row, &mut chains[0]);
            }
            if IS_DOWN {
                // Hidden from the optimiser, which would otherwise take the vectors apart inside the loop.
                let chains = std::hint::black_box(chains);
                let out = arguments.out.address;
                write(out, 0, chains.into_iter().fold(read(out, 0), lanewise::<T, Add, C>));
            }
        }
    }

    /// Adds the terms of `row` to `chain`, or else all to the row's element of `out`.
    #[inline(always)]
    unsafe fn add_row<const C: usize, const B: u8>(
        arguments: &RowArguments,
        row: usize,
        chain: &mut [T; C],
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            let terms = S::read::<C, B>(arguments, row, 0);
            if IS_DOWN {
                *chain = lanewise::<T, Add, C>(*chain, terms);
            } else {
                let [total] = read::<T, 1>(arguments.out.address, row);
                write(arguments.out.address, row, [terms.into_iter().fold(total, T::add)]);
            }
        }
    }
}
