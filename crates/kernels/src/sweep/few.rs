//! Sums over rows of two or three lanes, such as points in space.
//!
//! Such rows fill no vector, and transposing them costs more than their sum. With the number of lanes
//! known to the compiler, a plain loop keeps up with memory. Every `unsafe fn` here asks what a
//! [`RowFunction`](super::RowFunction) does, and that the rows have `C` lanes.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use super::fold::{ROWS, SPLAT, Terms};
use super::functions::{Add, Number};
use super::rows::{RowArguments, lanewise};
use crate::address::{read, write};
use crate::isa::{Routine, keep_turns_apart};

/// The numbers of lanes that these loops are for.
pub const FEW_LANES: RangeInclusive<usize> = 2..=3;

/// The rows in one turn. A sum down has a chain of additions for each.
const TURN_ROWS: usize = 4;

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
            match (arguments.lanes, S::READS_B && arguments.b.is_splat) {
                (2, false) => Self::sum::<2, ROWS>(arguments),
                (2, true) => Self::sum::<2, SPLAT>(arguments),
                (3, false) => Self::sum::<3, ROWS>(arguments),
                (3, true) => Self::sum::<3, SPLAT>(arguments),
                _ => unreachable!("the loop was chosen for few lanes"),
            }
        }
    }
}

impl<T: Number, S: Terms<Value = T>, const IS_DOWN: bool> Few<S, IS_DOWN> {
    #[inline(always)]
    unsafe fn sum<const C: usize, const B: u8>(arguments: &RowArguments) {
        let mut chains = [[T::zeroed(); C]; TURN_ROWS];
        let whole_rows = arguments.rows / TURN_ROWS * TURN_ROWS;
        // SAFETY: every row is below `rows`, and `out` has an element for each lane or for each row.
        unsafe {
            for first in (0..whole_rows).step_by(TURN_ROWS) {
                S::prefetch::<B>(arguments, first, 0);
                S::prefetch::<B>(arguments, first + TURN_ROWS / 2, 0);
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
