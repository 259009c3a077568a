//! Reducing loops: terms `F(a, b)` joined by `J`, four rows at a time so that four streams and four
//! chains of additions are in flight.
//!
//! A turn takes `N` lanes of `R` rows. Every `unsafe fn` here asks what a
//! [`RowFunction`](super::RowFunction) does, and that those lanes and rows exist.

use std::marker::PhantomData;

use super::casts::Convert;
use super::functions::{Add, Function, Multiply, Number};
use super::rows::{RowArguments, lanewise, read_or_splat};
use crate::address::{read, write};
use crate::isa::{Routine, keep_turns_apart};

// The values of the parameter `B`, which says how `b` lies. A const parameter cannot be an enum.
/// Like `a`.
pub const ROWS: u8 = 0;
/// As one element for each row.
pub const SPLAT: u8 = 1;
/// As one row for all, like the vector in a matrix-vector product.
pub const ONE_ROW: u8 = 2;

/// What a loop reduces.
pub trait Terms {
    /// The type of the terms, and of their totals.
    type Value: Number;
    const READS_B: bool;
    /// Whether the loop also adds the squares of `a` to [`RowArguments::squares`].
    const IS_GAUGED: bool;

    /// The terms of `N` lanes of one row.
    unsafe fn read<const N: usize, const B: u8>(
        arguments: &RowArguments,
        row: usize,
        lane: usize,
    ) -> [Self::Value; N];

    /// The same lanes of `a` alone.
    unsafe fn read_a<const N: usize>(
        arguments: &RowArguments,
        row: usize,
        lane: usize,
    ) -> [Self::Value; N];

    /// Asks for what is read soon after that lane of that row.
    fn prefetch<const B: u8>(arguments: &RowArguments, row: usize, lane: usize);
}

/// The terms `F(a, b)`, for arguments that are stored as `A` and computed with as `T`.
pub struct TermsOf<A, T, F, const IS_GAUGED: bool = false>(PhantomData<(A, T, F)>);

impl<A: Convert<T>, T: Number, F: Function<T, Output = T>, const IS_GAUGED: bool> Terms
    for TermsOf<A, T, F, IS_GAUGED>
{
    type Value = T;
    const READS_B: bool = F::READS_BOTH;
    const IS_GAUGED: bool = IS_GAUGED;

    #[inline(always)]
    unsafe fn read<const N: usize, const B: u8>(
        arguments: &RowArguments,
        row: usize,
        lane: usize,
    ) -> [T; N] {
        // SAFETY: passed on to the caller.
        unsafe {
            let b: [A; N] = match B {
                SPLAT => read_or_splat::<A, N, true>(arguments.b.row(row), lane),
                ONE_ROW => read(arguments.b.address, lane),
                _ => read(arguments.b.row(row), lane),
            };
            lanewise::<T, F, N>(Self::read_a(arguments, row, lane), converted(b))
        }
    }

    #[inline(always)]
    unsafe fn read_a<const N: usize>(arguments: &RowArguments, row: usize, lane: usize) -> [T; N] {
        // SAFETY: passed on to the caller.
        converted(unsafe { read::<A, N>(arguments.a.row(row), lane) })
    }

    #[inline(always)]
    fn prefetch<const B: u8>(arguments: &RowArguments, row: usize, lane: usize) {
        arguments.a.prefetch::<A>(arguments.a.row(row), lane);
        if F::READS_BOTH && B == ROWS {
            arguments.b.prefetch::<A>(arguments.b.row(row), lane);
        }
    }
}

#[inline(always)]
fn converted<A: Convert<T>, T: Number, const N: usize>(stored: [A; N]) -> [T; N] {
    let mut values = [T::zeroed(); N];
    for i in 0..N {
        values[i] = stored[i].convert();
    }
    values
}

/// Adds `squares` to the loop's sum of them, if it keeps one.
#[inline(always)]
unsafe fn note_squares<S: Terms, const N: usize>(arguments: &RowArguments, squares: [S::Value; N]) {
    if S::IS_GAUGED {
        // Hidden from the optimiser, which would otherwise take the vector apart inside the loop.
        let squares = std::hint::black_box(squares);
        // SAFETY: a gauged loop is given a number to add to.
        unsafe {
            let [sum] = read::<S::Value, 1>(arguments.squares, 0);
            write(arguments.squares, 0, [squares.into_iter().fold(sum, Number::add)]);
        }
    }
}

/// The terms of `N` lanes of one row, with the next ones asked for if that is a whole turn. A gauged loop
/// adds the squares of `a` to `squares`.
#[inline(always)]
unsafe fn terms<S: Terms, const N: usize, const B: u8>(
    arguments: &RowArguments,
    row: usize,
    lane: usize,
    squares: &mut [S::Value; N],
) -> [S::Value; N] {
    if N > 1 {
        S::prefetch::<B>(arguments, row, lane);
    }
    // SAFETY: passed on to the caller.
    unsafe {
        if S::IS_GAUGED {
            let a = S::read_a(arguments, row, lane);
            *squares = lanewise::<_, Add, N>(*squares, lanewise::<_, Multiply, N>(a, a));
        }
        S::read::<N, B>(arguments, row, lane)
    }
}

/// Declares a loop that hands its rows, by fours and then singly, to its method `rows`.
macro_rules! fold {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<S, J, const N: usize>(PhantomData<(S, J)>);

        impl<S, J, const N: usize> Routine for $name<S, J, N>
        where
            S: Terms,
            J: Function<S::Value, Output = S::Value>,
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
                        match (has_four, S::READS_B && arguments.b.is_splat) {
                            (true, true) => Self::rows::<4, SPLAT>(arguments, row),
                            (true, false) if S::READS_B && arguments.b.pitch == 0 => {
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

impl<T: Number, S: Terms<Value = T>, J: Function<T, Output = T>, const N: usize> Across<S, J, N> {
    #[inline(always)]
    unsafe fn rows<const R: usize, const B: u8>(arguments: &RowArguments, row: usize) {
        let vectorised_lanes = arguments.lanes / N * N;
        let mut squares = [T::zeroed(); N];
        let mut last_squares = [T::zeroed()];
        // SAFETY: `R` rows from `row` exist, and every lane is below `lanes`.
        unsafe {
            let mut totals: [T; R] = read(arguments.out.address, row);
            if vectorised_lanes > 0 {
                let mut partial = [[T::zeroed(); N]; R];
                for (i, partial) in partial.iter_mut().enumerate() {
                    *partial = terms::<S, N, B>(arguments, row + i, 0, &mut squares);
                }
                let mut lane = N;
                while lane < vectorised_lanes {
                    for (i, partial) in partial.iter_mut().enumerate() {
                        *partial = lanewise::<T, J, N>(
                            *partial,
                            terms::<S, N, B>(arguments, row + i, lane, &mut squares),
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
                    *total = J::apply(
                        *total,
                        terms::<S, 1, B>(arguments, row + i, lane, &mut last_squares)[0],
                    );
                }
            }
            write(arguments.out.address, row, totals);
            note_squares::<S, N>(arguments, squares);
            note_squares::<S, 1>(arguments, last_squares);
        }
    }
}

impl<T: Number, S: Terms<Value = T>, J: Function<T, Output = T>, const N: usize> Down<S, J, N> {
    #[inline(always)]
    unsafe fn rows<const R: usize, const B: u8>(arguments: &RowArguments, row: usize) {
        let mut lane = 0;
        let mut squares = [T::zeroed(); N];
        let mut last_squares = [T::zeroed()];
        // SAFETY: `R` rows from `row` exist, and every lane is below `lanes`.
        unsafe {
            while lane + N <= arguments.lanes {
                Self::lanes::<N, R, B>(arguments, row, lane, &mut squares);
                lane += N;
                keep_turns_apart();
            }
            while lane < arguments.lanes {
                Self::lanes::<1, R, B>(arguments, row, lane, &mut last_squares);
                lane += 1;
            }
            note_squares::<S, N>(arguments, squares);
            note_squares::<S, 1>(arguments, last_squares);
        }
    }

    #[inline(always)]
    unsafe fn lanes<const L: usize, const R: usize, const B: u8>(
        arguments: &RowArguments,
        row: usize,
        lane: usize,
        squares: &mut [T; L],
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            let mut partial = terms::<S, L, B>(arguments, row, lane, squares);
            for i in 1..R {
                partial = lanewise::<T, J, L>(
                    partial,
                    terms::<S, L, B>(arguments, row + i, lane, squares),
                );
            }
            let out = arguments.out.address;
            write(out, lane, lanewise::<T, J, L>(read(out, lane), partial));
        }
    }
}
