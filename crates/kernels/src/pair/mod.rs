//! The product of two whole arrays in memory, for callers that have no plan.
//!
//! A tensor network has thousands of products that take a few microseconds, which is what the general product
//! needs to choose its blocks. Most of its larger ones apply a small matrix to a large tensor, and would spend
//! their time packing. Both kinds run `unpacked`, in a `variant` that suits their strides, on the micro-kernel in
//! `tiles`. The others become an ordinary task.

mod tiles;
mod unpacked;
mod variant;

use einstream_tensor::{
    Arithmetic, DType, Dims, Layout, Operation, Presence, Program, Reduction, Role, View, ViewMut,
};

pub use tiles::{TileProducts, Tiles};

use crate::caches::CacheSizes;
use crate::context::Context;
use crate::{InstructionSet, Resources, Task};
use variant::MatrixSizes;

/// The places of the three arrays wherever there is something for each.
const LEFT: usize = 0;
const RIGHT: usize = 1;
const OUTPUT: usize = 2;

/// Offsets in bytes in A, B and C. Either factor may be A, and C is the output.
type Offsets = [isize; 3];
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// If the batch is the fastest axis of matrices with at most this many elements, vectors run along the batch.
const MAX_TINY_MATRIX_LEN: usize = 256;

/// The hardware fetches ahead in so many rows of a matrix at once.
const MAX_STREAMED_ROWS: usize = 32;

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
            shape: self.loops.iter().map(|axis| axis.extent).collect(),
            strides: self.loops.iter().map(|axis| axis.strides[array]).collect(),
            offset,
        }
    }

    /// Whether it is a vector times a matrix that no cache holds. Unpacked, each strip would go down all the
    /// rows, a few cache lines from each, where a sweep streams the rows one after another.
    fn streams_a_matrix(&self, sizes: MatrixSizes, caches: CacheSizes) -> bool {
        let MatrixSizes { rows, columns, depth, .. } = sizes;
        let matrix_bytes =
            rows.max(columns).saturating_mul(depth).saturating_mul(self.dtype.size());
        rows.min(columns) == 1 && depth > MAX_STREAMED_ROWS && matrix_bytes > caches.l2_bytes
    }

    /// Whether a sweep does it better than the blocked product.
    fn suits_sweep(&self, MatrixSizes { rows, columns, depth, .. }: MatrixSizes) -> bool {
        let larger = if rows >= columns { LEFT } else { RIGHT };
        let moving = self.loops.iter().filter(|axis| axis.strides[larger] != 0);
        let fastest = moving.min_by_key(|axis| axis.strides[larger].unsigned_abs());
        let is_tiny = fastest.is_some_and(|axis| axis.role() == Role::Batch)
            && depth.saturating_mul(rows.min(columns)) <= MAX_TINY_MATRIX_LEN;
        is_tiny || rows == 1 || columns == 1 || depth == 1
    }
}

/// Computes `pair` into `output`, which is dense from its start.
///
/// # Panics
/// If an array leaves its memory, or the type is not one that a pair may have.
pub fn multiply_pair(
    set: InstructionSet,
    pair: &Pair<'_>,
    output: &mut [u8],
    mut resources: Resources<'_>,
) {
    assert!(matches!(pair.dtype.real(), DType::F32 | DType::F64), "a pair must be of floats");
    let sizes = MatrixSizes::of(pair);
    let context = Context::new(set, resources.reborrow());
    if !pair.streams_a_matrix(sizes, context.caches) && unpacked::run(pair, sizes, output, context)
    {
        return;
    }
    let left = Program::input(LEFT, pair.dtype);
    let right = Program::input(RIGHT, pair.dtype);
    let operation = if pair.suits_sweep(sizes) {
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
