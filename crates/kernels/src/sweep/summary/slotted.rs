//! The summaries in which each row of values goes to one slot: that of its group, or that of its own index.
//! They run on the loops of a plain sweep.

use einstream_tensor::{DType, Reduction};

use super::super::rows::{RowArguments, RowFunction, RowOp, Rows, Summand, row_function};
use super::{Direction, Keeper, States, Values};
use crate::address::read;
use crate::isa::Kernels;

/// The slots of `states` from `slot` on, as rows.
fn slots_from(states: States, slot: usize) -> Rows {
    Rows::new(states.slot(0, slot), states.slot_step)
}

pub struct GroupSums {
    count: usize,
    element_bytes: usize,
    sum_down: RowFunction,
}

impl GroupSums {
    pub fn new(kernels: &Kernels, count: usize, dtype: DType) -> Self {
        let sum_down = row_function(kernels, RowOp::Sum(Summand::Value, Direction::Down), dtype);
        Self { count, element_bytes: dtype.size(), sum_down }
    }
}

impl Keeper for GroupSums {
    const WRITES_ROWS: bool = true;

    unsafe fn begin(&self, states: States) {
        for slot in 0..self.count {
            // SAFETY: the caller vouches for the slots, whose elements are neighbours.
            unsafe { states.slot(0, slot).0.write_bytes(0, states.len * self.element_bytes) };
        }
    }

    /// Adds each run of rows that are of one group at once.
    unsafe fn add(&self, states: States, values: Values) {
        // SAFETY: the tags are an input of the nest, of 64-bit integers.
        let group_of = |row: usize| unsafe { read::<i64, 1>(values.tag_of(row), 0)[0] };
        let mut row = 0;
        while row < values.terms {
            let group = group_of(row);
            let len =
                1 + (row + 1..values.terms).take_while(|&later| group_of(later) == group).count();
            if let Some(slot) = usize::try_from(group).ok().filter(|&slot| slot < self.count) {
                let rows = Rows { address: values.rows.row(row), ..values.rows };
                let arguments =
                    RowArguments::new(slots_from(states, slot), rows, rows, len, states.len);
                // SAFETY: the slot exists, and the caller vouches for it and for the values.
                unsafe { (self.sum_down)(&arguments) };
            }
            row += len;
        }
    }

    unsafe fn finish(&self, _: States) {}
}

/// The slots gather the values as they are, and are joined from first to last when all are in.
pub struct Running {
    len: usize,
    copy: RowFunction,
    join: RowFunction,
}

impl Running {
    pub fn new(kernels: &Kernels, reduction: Reduction, len: usize, dtype: DType) -> Self {
        let join = row_function(kernels, RowOp::Binary(reduction.binary()), dtype);
        Self { len, copy: row_function(kernels, RowOp::Copy, dtype), join }
    }
}

impl Keeper for Running {
    const WRITES_ROWS: bool = true;

    unsafe fn begin(&self, _: States) {}

    unsafe fn add(&self, states: States, values: Values) {
        let out = slots_from(states, values.index_of(0));
        // SAFETY: it is checked that the indices are consecutive, and that each has a slot.
        unsafe {
            (self.copy)(&RowArguments::new(out, values.rows, values.rows, values.terms, states.len))
        }
    }

    unsafe fn finish(&self, states: States) {
        let [earlier, later] = [0, 1].map(|slot| slots_from(states, slot));
        // SAFETY: passed on to the caller. The loop takes its rows in order, so each sees the one before it done.
        unsafe { (self.join)(&RowArguments::new(later, earlier, later, self.len - 1, states.len)) }
    }
}
