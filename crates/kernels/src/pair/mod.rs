//! The product of two whole arrays in memory, for callers that have no plan.
//!
//! A tensor network's inner loop makes thousands of products of a few microseconds each. The general product
//! takes about that long to choose its blocks, so `small` has loops that need next to no setting up. Larger
//! pairs become an ordinary task.

mod small;

use einstream_tensor::{
    Arithmetic, DType, Dims, Layout, Operation, Presence, Program, Reduction, Role, View, ViewMut,
};

pub use small::{SmallProduct, SmallTiles};

use crate::{InstructionSet, Resources, Task};

/// The places of the three arrays wherever there is something for each.
const LEFT: usize = 0;
const RIGHT: usize = 1;
const OUTPUT: usize = 2;

/// If the batch is the fastest axis of matrices with at most this many elements, vectors run along the batch.
const MAX_TINY_MATRIX_LEN: usize = 256;

/// One loop of a [`Pair`].
#[derive(Clone, Copy, Debug)]
pub struct Loop {
    /// At least 1.
    pub extent: usize,
    /// In bytes, of the left factor, the right factor and the output. The loop sums if the last is zero.
    pub strides: [isize; 3],
}

impl Loop {
    fn role(&self) -> Role {
        let [left, right, output] = self.strides.map(|stride| stride != 0);
        Role::of(Presence { left, right, output })
    }
}

/// A factor of a [`Pair`].
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    /// Its memory.
    pub bytes: &'a [u8],
    /// Where its first element is in that.
    pub offset: usize,
}

/// `output = Σ left × right`, over some loops.
pub struct Pair<'a> {
    /// Of all three arrays: `f32`, `f64`, or a complex type.
    pub dtype: DType,
    /// Those that the output moves along come first, from its fastest to its slowest.
    pub loops: &'a [Loop],
    /// The left one and the right one.
    pub factors: [Factor<'a>; 2],
}

impl Pair<'_> {
    fn layout(&self, array: usize, offset: usize) -> Layout {
        Layout {
            dtype: self.dtype,
            shape: self.loops.iter().map(|own| own.extent).collect(),
            strides: self.loops.iter().map(|own| own.strides[array]).collect(),
            offset,
        }
    }

    /// The number of indices that the loops of one role have together.
    fn len_of(&self, role: Role) -> usize {
        let loops = self.loops.iter().filter(|own| own.role() == role);
        loops.fold(1, |len, own| len.saturating_mul(own.extent))
    }

    /// Whether a sweep does it better than the blocked product.
    fn suits_sweep(&self) -> bool {
        let [rows, columns, depth] =
            [Role::Row, Role::Column, Role::Depth].map(|role| self.len_of(role));
        let larger = if rows >= columns { LEFT } else { RIGHT };
        let moving = self.loops.iter().filter(|own| own.strides[larger] != 0);
        let fastest = moving.min_by_key(|own| own.strides[larger].unsigned_abs());
        let is_tiny = fastest.is_some_and(|own| own.role() == Role::Batch)
            && depth.saturating_mul(rows.min(columns)) <= MAX_TINY_MATRIX_LEN;
        is_tiny || rows == 1 || columns == 1 || depth == 1
    }
}

/// Computes `pair` into `output`, whose first element is at its start.
///
/// # Panics
/// If an array leaves its memory, or the type is not one that a pair may have.
pub fn multiply_pair(
    set: InstructionSet,
    pair: &Pair<'_>,
    output: &mut [u8],
    resources: Resources<'_>,
) {
    if small::run(set.kernels(), pair, output, resources.workspace) {
        return;
    }
    let left = Program::input(LEFT, pair.dtype);
    let right = Program::input(RIGHT, pair.dtype);
    let operation = if pair.suits_sweep() {
        Operation::Sweep { program: left.times(&right), reduction: Reduction::Sum }
    } else {
        let roles: Dims<Role> = pair.loops.iter().map(Loop::role).collect();
        Operation::Product { left, right, finish: None, roles, arithmetic: Arithmetic::Plain }
    };
    let inputs = [LEFT, RIGHT].map(|array| {
        let Factor { bytes, offset } = pair.factors[array];
        View { bytes, layout: pair.layout(array, offset) }
    });
    let output = ViewMut { bytes: output, layout: pair.layout(OUTPUT, 0) };
    crate::run(set, &operation, Task::whole(&inputs, output), resources);
}
