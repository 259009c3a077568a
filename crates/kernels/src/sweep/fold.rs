//! Reducing loops: terms `F(a, b)` joined by `J`, four rows at a time so that four streams and four
//! chains of additions are in flight.
//!
//! A turn takes `N` lanes of `R` rows. Every `unsafe fn` here asks what a
//! [`RowFunction`](super::RowFunction) does, and that those lanes and rows exist.

use std::marker::PhantomData;

use super::functions::{Function, Number};
use super::rows::{RowArguments, lanewise, read_or_splat};
use crate::address::{read, write};
use crate::isa::{Routine, keep_turns_apart};

// The values of the parameter `B`, which says how `b` lies. A const parameter cannot be an enum.
/// Like `a`.
const ROWS: u8 = 0;
/// As one element for each row.
const SPLAT: u8 = 1;
/// As one row for all, like the vector in a matrix-vector product.
const ONE_ROW: u8 = 2;

/// The terms of `N` lanes of one row.
#[inline(always)]
unsafe fn terms<T: Number, F: Function<T, Output = T>, const N: usize, const B: u8>(
    arguments: &RowArguments,
    row: usize,
    lane: usize,
) -> [T; N] {
    if N > 1 {
        arguments.a.prefetch::<T>(arguments.a.row(row), lane);
        if F::READS_BOTH && B == ROWS {
            arguments.b.prefetch::<T>(arguments.b.row(row), lane);
        }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        let b = match B {
            SPLAT => read_or_splat::<T, N, true>(arguments.b.row(row), lane),
            ONE_ROW => read(arguments.b.address, lane),
            _ => read(arguments.b.row(row), lane),
        };
        lanewise::<T, F, N>(read(arguments.a.row(row), lane), b)
    }
}

/// Declares a loop that hands its rows, by fours and then singly, to its method `rows`.
macro_rules! fold {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<T, J, F, const N: usize>(PhantomData<(T, J, F)>);

        impl<T, J, F, const N: usize> Routine for $name<T, J, F, N>
        where
            T: Number,
            J: Function<T, Output = T>,
            F: Function<T, Output = T>,
        {
            type Arguments = RowArguments;

            #[inline(always)]
            unsafe fn run(arguments: &RowArguments) {
                // A copy, which the compiler knows that no store changes.
                let arguments = &RowArguments { ..*arguments };
                let mut row = 0;
                while row < arguments.rows {
                    let has_four = row + 4 <= arguments.rows;
                    // SAFETY: the rows exist, and the caller vouches for them.
                    unsafe {
                        match (has_four, F::READS_BOTH && arguments.b.is_splat) {
                            (true, true) => Self::rows::<4, SPLAT>(arguments, row),
                            (true, false) if F::READS_BOTH && arguments.b.pitch == 0 => {
                                Self::rows::<4, ONE_ROW>(arguments, row)
                            }
                            (true, false) => Self::rows::<4, ROWS>(arguments, row),
                            (false, true) => Self::rows::<1, SPLAT>(arguments, row),
                            (false, false) => Self::rows::<1, ROWS>(arguments, row),
                        }
                    }
                    row += if has_four { 4 } else { 1 };
                }
            }
        }
    };
}

fold! {
    /// Joins each row into its element of `out`.
    Across
}

fold! {
    /// Joins each lane into its element of `out`.
    Down
}

impl<T: Number, J: Function<T, Output = T>, F: Function<T, Output = T>, const N: usize>
    Across<T, J, F, N>
{
    #[inline(always)]
    unsafe fn rows<const R: usize, const B: u8>(arguments: &RowArguments, row: usize) {
        let vectorised_lanes = arguments.lanes / N * N;
        // SAFETY: `R` rows from `row` exist, and every lane is below `lanes`.
        unsafe {
            let mut totals: [T; R] = read(arguments.out.address, row);
            if vectorised_lanes > 0 {
                let mut partial = [[T::zeroed(); N]; R];
                for (i, partial) in partial.iter_mut().enumerate() {
                    *partial = terms::<T, F, N, B>(arguments, row + i, 0);
                }
                let mut lane = N;
                while lane < vectorised_lanes {
                    for (i, partial) in partial.iter_mut().enumerate() {
                        *partial = lanewise::<T, J, N>(
                            *partial,
                            terms::<T, F, N, B>(arguments, row + i, lane),
                        );
                    }
                    lane += N;
                    keep_turns_apart();
                }
                // Hidden from the optimiser, which would otherwise vectorise across the rows.
                let partial = std::hint::black_box(partial);
                for (total, mut partial) in totals.iter_mut().zip(partial) {
                    // The lanes are joined pairwise, as a tree.
                    let mut width = N / 2;
                    while width > 0 {
                        for i in 0..width {
                            partial[i] = J::apply(partial[i], partial[i + width]);
                        }
                        width /= 2;
                    }
                    *total = J::apply(*total, partial[0]);
                }
            }
            for lane in vectorised_lanes..arguments.lanes {
                for (i, total) in totals.iter_mut().enumerate() {
                    *total = J::apply(*total, terms::<T, F, 1, B>(arguments, row + i, lane)[0]);
                }
            }
            write(arguments.out.address, row, totals);
        }
    }
}

impl<T: Number, J: Function<T, Output = T>, F: Function<T, Output = T>, const N: usize>
    Down<T, J, F, N>
{
    #[inline(always)]
    unsafe fn rows<const R: usize, const B: u8>(arguments: &RowArguments, row: usize) {
        let mut lane = 0;
        // SAFETY: `R` rows from `row` exist, and every lane is below `lanes`.
        unsafe {
            while lane + N <= arguments.lanes {
                Self::lanes::<N, R, B>(arguments, row, lane);
                lane += N;
                keep_turns_apart();
            }
            while lane < arguments.lanes {
                Self::lanes::<1, R, B>(arguments, row, lane);
                lane += 1;
            }
        }
    }

    #[inline(always)]
    unsafe fn lanes<const L: usize, const R: usize, const B: u8>(
        arguments: &RowArguments,
        row: usize,
        lane: usize,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            let mut partial = terms::<T, F, L, B>(arguments, row, lane);
            for i in 1..R {
                partial =
                    lanewise::<T, J, L>(partial, terms::<T, F, L, B>(arguments, row + i, lane));
            }
            let out = arguments.out.address;
            write(out, lane, lanewise::<T, J, L>(read(out, lane), partial));
        }
    }
}
