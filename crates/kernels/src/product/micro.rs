//! The micro-kernel: a tile of the result held in registers while its sum runs.
//!
//! Elements of A are broadcast, and rows of B and of the result C are vectors. A and B are reached
//! through steps and offsets, so the same code reads packed blocks and operands where they lie.
//! Below `f32`, an element is a word of 4 bytes that holds two or four summed indices.

use std::marker::PhantomData;

use einstream_tensor::DType;

use super::narrow::{Batches, Narrow};
use super::store::{Columns, Place, Plain, Scaled, Scales, Store};
use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, prefetch_far};
use crate::peak::Peak;
use crate::table::Table;

/// Steps of the sum in one turn of its loop, where rows of A are contiguous.
const UNROLL: usize = 4;

/// Steps of the sum that cover the latency of the second-level cache for a whole tile.
const LATE_PREFETCH_DEPTH: usize = 24;

/// Steps of the sum that repay a call.
const MIN_DEEP: usize = 64;

/// A micro-kernel and the shape of its tile.
pub struct MicroKernel {
    /// Rows in a tile.
    pub rows: usize,
    /// Real numbers in a vector.
    pub lanes: usize,
    /// Vectors across a tile, and so across a panel of B.
    pub vectors: usize,
    pub multiply: unsafe fn(&BlockProduct),
    /// The kernel for many products of one vector's width, which words lack.
    pub narrow: Option<unsafe fn(&Batches)>,
    /// The same arithmetic with no memory traffic.
    pub peak: unsafe fn(&usize),
}

impl MicroKernel {
    /// Tiles of `MR` rows (or `HALF` at an edge) by at most `NV` vectors of type `V`.
    pub const fn new<T, V, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
    {
        Self {
            narrow: Some(T::enter::<Narrow<V>>),
            ..Self::with_store::<T, V, Plain, MR, HALF, NV>()
        }
    }

    /// The same for words, whose sums are `i32` or else `f32`.
    pub const fn scaled<
        T,
        V,
        const IS_INTEGER: bool,
        const MR: usize,
        const HALF: usize,
        const NV: usize,
    >() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
    {
        Self::with_store::<T, V, Scaled<IS_INTEGER>, MR, HALF, NV>()
    }

    /// The same with any way to store, and no kernel for narrow products.
    const fn with_store<T, V, S, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
        S: Store,
    {
        let (multiply, peak) = (T::enter::<Multiply<T, V, S, MR, HALF, NV>>, T::enter::<Peak<V>>);
        Self { rows: MR, lanes: V::LANES, vectors: NV, multiply, narrow: None, peak }
    }

    /// Real numbers across a panel of B.
    pub fn width(&self) -> usize {
        self.lanes * self.vectors
    }
}

/// One block of A times one block of B, in real numbers.
#[derive(Debug)]
pub struct BlockProduct {
    pub depth: usize,
    pub a: Address,
    /// The offset of each row of A.
    pub a_rows: Table,
    /// Bytes from one summed index of A to the next.
    pub a_step: isize,
    pub b: Address,
    /// Bytes from one row of B to the next. Whole vectors are read, also at the last columns.
    pub b_step: isize,
    pub b_panel_pitch: usize,
    pub c: Address,
    pub c_rows: Table,
    pub c_columns: Columns,
    pub accumulate: bool,
    /// For a symmetric result, the column on the diagonal in the block's first row. Vectors wholly
    /// to the left of the diagonal are skipped.
    pub diagonal: Option<isize>,
    /// For the kernels on words.
    pub scales: Scales,
}

impl Default for BlockProduct {
    fn default() -> Self {
        let nowhere = Address(std::ptr::null_mut());
        Self {
            depth: 0,
            a: nowhere,
            a_rows: Table::default(),
            a_step: 0,
            b: nowhere,
            b_step: 0,
            b_panel_pitch: 0,
            c: nowhere,
            c_rows: Table::default(),
            c_columns: Columns::default(),
            accumulate: false,
            diagonal: None,
            scales: Scales { rows: nowhere, columns: nowhere, offsets: nowhere, dtype: DType::F32 },
        }
    }
}

struct Multiply<T, V, S, const MR: usize, const HALF: usize, const NV: usize>(
    PhantomData<(T, V, S)>,
);

impl<
    T: TargetFeatures,
    V: MultiplyAdd,
    S: Store,
    const MR: usize,
    const HALF: usize,
    const NV: usize,
> Routine for Multiply<T, V, S, MR, HALF, NV>
{
    type Arguments = BlockProduct;

    #[inline(always)]
    unsafe fn run(block: &BlockProduct) {
        let rows = block.c_rows.offsets.len();
        for row in (0..rows).step_by(MR) {
            // SAFETY: the caller vouches for the block; `row` is one of its rows.
            unsafe {
                if rows - row > HALF {
                    strip::<T, V, S, MR, NV>(block, row);
                } else {
                    strip::<T, V, S, HALF, NV>(block, row);
                }
            }
        }
    }
}

/// Multiplies up to `MR` rows of A, which stay in the first-level cache, with every panel of B.
#[inline(always)]
unsafe fn strip<T: TargetFeatures, V: MultiplyAdd, S: Store, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    row: usize,
) {
    let rows = MR.min(block.c_rows.offsets.len() - row);
    let a_rows = &block.a_rows.offsets[row..row + rows];
    let mut a = [block.a; MR];
    for (i, a) in a.iter_mut().enumerate() {
        // Rows past the edge repeat the last one, and are never stored.
        *a = a.offset(a_rows[i.min(rows - 1)]);
    }
    let vectors = block.c_columns.vectors();
    let skipped = block.diagonal.map_or(0, |column| (column + row as isize).max(0) as usize);
    let mut vector = skipped / V::LANES;
    let is_deep = block.depth >= MIN_DEEP
        && block.a_step == V::SIZE as isize
        && block.b_step == (NV * V::LANES * V::SIZE) as isize;
    // Each deep tile asks for one row of the next strip.
    let mut next_rows = block.a_rows.offsets.iter().skip(row + MR).take(MR);
    while vector < vectors {
        let b = block.b.add(vector / NV * block.b_panel_pitch + vector % NV * V::LANES * V::SIZE);
        let (count, place) =
            ((NV - vector % NV).min(vectors - vector), Place { row, rows, vector });
        // SAFETY: these rows and vectors are within the block.
        unsafe {
            match count {
                _ if is_deep && count == NV => {
                    let ahead = next_rows.next().map_or(a[0], |&next| block.a.offset(next));
                    T::enter::<Deep<T, V, S, MR, NV>>(&DeepTile { block, a, b, ahead, place });
                }
                3 if NV >= 3 => tile::<T, V, S, MR, 3>(block, &a, b, place),
                2 if NV >= 2 => tile::<T, V, S, MR, 2>(block, &a, b, place),
                _ => tile::<T, V, S, MR, 1>(block, &a, b, place),
            }
        }
        vector += count;
    }
}

/// One step of the sum: the elements of A at `along`, times the row of B at `b`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
pub unsafe fn add_products<V: MultiplyAdd, const MR: usize, const NV: usize>(
    sums: &mut [[V; NV]; MR],
    a: &[Address; MR],
    along: isize,
    b: Address,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut factors = [V::zero(); NV];
        for v in 0..NV {
            factors[v] = V::load(b.add(v * V::LANES * V::SIZE));
        }
        for i in 0..MR {
            let element = V::splat(a[i].offset(along));
            for v in 0..NV {
                sums[i][v] = sums[i][v].add_product(element, factors[v]);
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<T: TargetFeatures, V: MultiplyAdd, S: Store, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    a: &[Address; MR],
    mut b: Address,
    place: Place,
) {
    // SAFETY: A and B are read for `depth` steps, and the tile is in the block.
    unsafe {
        place.prefetch::<NV>(block);
        let mut sums = [[V::zero(); NV]; MR];
        let (mut along, mut left, b_step) = (0, block.depth, block.b_step);
        if block.a_step == V::SIZE as isize {
            while left >= UNROLL {
                for turn in 0..UNROLL {
                    add_products(&mut sums, a, along + (turn * V::SIZE) as isize, b);
                    b = b.offset(b_step);
                }
                (along, left) = (along + (UNROLL * V::SIZE) as isize, left - UNROLL);
            }
        }
        for _ in 0..left {
            add_products(&mut sums, a, along, b);
            (along, b) = (along + block.a_step, b.offset(b_step));
        }
        S::store::<T, V, MR, NV>(block, sums, place);
    }
}

/// A whole tile with a long sum over rows of A and a packed panel of B.
struct DeepTile<const MR: usize> {
    block: *const BlockProduct,
    a: [Address; MR],
    b: Address,
    /// A row of A that is needed soon.
    ahead: Address,
    place: Place,
}

/// A function of its own, so that its few pointers stay in registers.
struct Deep<T, V, S, const MR: usize, const NV: usize>(PhantomData<(T, V, S)>);

impl<T: TargetFeatures, V: MultiplyAdd, S: Store, const MR: usize, const NV: usize> Routine
    for Deep<T, V, S, MR, NV>
{
    type Arguments = DeepTile<MR>;

    #[inline(always)]
    unsafe fn run(&DeepTile { block, a, mut b, ahead, place }: &DeepTile<MR>) {
        // SAFETY: as for `tile`; `block` is the caller's reference.
        unsafe {
            let block = &*block;
            let (mut sums, mut along) = ([[V::zero(); NV]; MR], 0);
            let (b_step, end) = (NV * V::LANES * V::SIZE, (block.depth * V::SIZE) as isize);
            // B pushes C out of the first-level cache, so it is asked for again near the end.
            for remainder in [LATE_PREFETCH_DEPTH, 0] {
                place.prefetch::<NV>(block);
                while along + ((remainder + UNROLL) * V::SIZE) as isize <= end {
                    prefetch_far(ahead.offset(along));
                    for turn in 0..UNROLL {
                        add_products(&mut sums, &a, along + (turn * V::SIZE) as isize, b);
                        b = b.add(b_step);
                    }
                    along += (UNROLL * V::SIZE) as isize;
                }
            }
            while along < end {
                add_products(&mut sums, &a, along, b);
                (along, b) = (along + V::SIZE as isize, b.add(b_step));
            }
            S::store::<T, V, MR, NV>(block, sums, place);
        }
    }
}
