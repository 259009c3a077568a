//! The loop of `where`, which is the one with three arguments. Any of them may be a splat.

use std::marker::PhantomData;

use super::functions::Number;
use super::rows::{RowArguments, Rows, read_or_splat};
use crate::address::write;
use crate::isa::{Routine, keep_turns_apart};

/// Takes `b` where `a` is not zero, and else `c`, for `N` elements of type `T` at a time.
pub struct Select<T, const N: usize>(PhantomData<T>);

impl<T: Number, const N: usize> Routine for Select<T, N> {
    type Arguments = RowArguments;

    #[inline(always)]
    unsafe fn run(arguments: &RowArguments) {
        // A copy, which the compiler knows that no store changes.
        let arguments = &RowArguments { ..*arguments };
        for row in 0..arguments.rows {
            let mut lane = 0;
            // SAFETY: the caller vouches for the rows, and every lane is below `lanes`.
            unsafe {
                while lane + N <= arguments.lanes {
                    select::<T, N>(arguments, row, lane);
                    lane += N;
                    keep_turns_apart();
                }
                while lane < arguments.lanes {
                    select::<T, 1>(arguments, row, lane);
                    lane += 1;
                }
            }
        }
    }
}

/// # Safety
/// As for a [`RowFunction`](super::RowFunction), whose `row` must have `L` lanes from `lane` on.
#[inline(always)]
unsafe fn select<T: Number, const L: usize>(arguments: &RowArguments, row: usize, lane: usize) {
    // SAFETY: passed on to the caller.
    unsafe {
        let conditions = lanes_of::<T, L>(arguments.a, row, lane);
        let chosen = lanes_of::<T, L>(arguments.b, row, lane);
        let mut values = lanes_of::<T, L>(arguments.c, row, lane);
        for i in 0..L {
            values[i] = if conditions[i].is_true() { chosen[i] } else { values[i] };
        }
        write(arguments.out.row(row), lane, values);
    }
}

/// # Safety
/// Those lanes of that row must be readable.
#[inline(always)]
unsafe fn lanes_of<T: Copy, const L: usize>(rows: Rows, row: usize, lane: usize) -> [T; L] {
    // SAFETY: passed on to the caller.
    unsafe {
        if rows.is_splat {
            read_or_splat::<T, L, true>(rows.row(row), lane)
        } else {
            read_or_splat::<T, L, false>(rows.row(row), lane)
        }
    }
}
