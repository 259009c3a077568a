//! The micro-kernel: a *micro-tile* of C, held in registers while its sum runs.
//!
//! A micro-tile is `MR` rows by `NV` vectors, so BLIS's NR is `NV` times the lanes of a vector. Each
//! step of the sum loads one row of a panel of B, broadcasts one element from each row of a strip of
//! A, and does `MR × NV` multiply-adds:
//!
//! ```text
//!                    [ b b b b | b b b b ]    row k of the panel: NV = 2 vectors
//!   A[0, k] times -> [ c c c c | c c c c ]
//!   A[1, k] times -> [ c c c c | c c c c ]    the micro-tile: MR = 3 rows
//!   A[2, k] times -> [ c c c c | c c c c ]
//! ```
//!
//! A and B are reached through steps and offsets, so the same code reads packed blocks and operands
//! where they lie. Below `f32`, an element is a word of 4 bytes that holds several summed indices.
//!
//! The type parameters are the same throughout: `T` is the instruction set, `V` its vector, and `S`
//! the way that sums are stored. Everything is inlined into [`TargetFeatures::enter`], and arrays are
//! indexed by constants only. Otherwise the sums would leave the registers.

use std::marker::PhantomData;

use super::narrow::{Batches, Narrow};
use super::store::{Columns, Place, Plain, Scaled, Scales, Store, Whole};
use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, prefetch_far};
use crate::offsets::OffsetTable;
use crate::pair::{TileProducts, Tiles};
use crate::peak::Peak;

/// Steps of the sum in one turn of its loop, where rows of A are contiguous.
const UNROLL: usize = 4;

/// Steps of the sum that cover the latency of the second-level cache for a whole micro-tile.
const LATE_PREFETCH_DEPTH: usize = 24;

/// Steps of the sum that repay the call of [`Deep`].
const MIN_DEEP: usize = 64;

/// A micro-kernel and the shape of its micro-tile.
pub struct MicroKernel {
    /// Rows in a micro-tile: MR.
    pub rows: usize,
    /// Real numbers in a vector.
    pub lanes: usize,
    /// Vectors across a micro-tile, and so across a panel of B.
    pub vectors: usize,
    /// Computes a valid [`BlockProduct`].
    pub multiply: unsafe fn(&BlockProduct),
    /// The kernel for many products of one vector's width, which words lack.
    pub narrow: Option<unsafe fn(&Batches)>,
    /// The kernel for products that need no blocks, which words lack too.
    pub unpacked: Option<unsafe fn(&TileProducts<'static>)>,
    /// The same arithmetic with no memory traffic.
    pub peak: unsafe fn(&usize),
}

impl MicroKernel {
    /// Micro-tiles of `MR` rows (or `HALF` at an edge) by at most `NV` vectors of type `V`.
    pub const fn new<T, V, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
    {
        Self {
            narrow: Some(T::enter::<Narrow<V>>),
            unpacked: Some(T::enter::<Tiles<V>>),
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

    /// The same for doubles that are whole numbers, whose sums go to a C of `i64`.
    pub const fn whole<T, V, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
    {
        Self::with_store::<T, V, Whole, MR, HALF, NV>()
    }

    /// The same with any way to store, and no kernel for narrow products.
    const fn with_store<T, V, S, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: TargetFeatures,
        V: MultiplyAdd,
        S: Store,
    {
        let multiply = T::enter::<Multiply<T, V, S, MR, HALF, NV>>;
        let peak = T::enter::<Peak<V>>;
        Self {
            rows: MR,
            lanes: V::LANES,
            vectors: NV,
            multiply,
            narrow: None,
            unpacked: None,
            peak,
        }
    }

    /// Real numbers across a panel of B: NR.
    pub fn width(&self) -> usize {
        self.lanes * self.vectors
    }
}

/// One block of A times one block of B, in real numbers.
///
/// It is *valid* if every element of A and C that its tables reach, and every whole vector of B, is in
/// bounds, and no other thread uses those of C. Each `unsafe fn` here and in `store` asks for that.
#[derive(Debug, Default)]
pub struct BlockProduct {
    /// Steps of the sum.
    pub depth: usize,
    pub a: Address,
    /// The offset of each row of A.
    pub a_rows: OffsetTable,
    /// Bytes from one summed index of A to the next.
    pub a_step: isize,
    pub b: Address,
    /// Bytes from one row of B to the next. Whole vectors are read, also at the last columns.
    pub b_step: isize,
    /// Bytes from one panel of B to the next.
    pub b_panel_pitch: usize,
    pub c: Address,
    /// The offset of each row of C.
    pub c_rows: OffsetTable,
    pub c_columns: Columns,
    /// Whether the sums are added to C, or else replace it.
    pub accumulate: bool,
    /// For a symmetric result, the column on the diagonal in the block's first row. Vectors wholly
    /// to the left of the diagonal are skipped.
    pub diagonal: Option<isize>,
    /// For the kernels on words.
    pub scales: Scales,
}

/// Computes a [`BlockProduct`], strip by strip. A last strip of at most `HALF` rows has a smaller
/// micro-tile.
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
///
/// # Safety
/// The block must be valid, and `row` one of its rows.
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
    // Each deep micro-tile asks for one row of the next strip.
    let mut next_rows = block.a_rows.offsets.iter().skip(row + MR).take(MR);
    while vector < vectors {
        let b = block.b.add(vector / NV * block.b_panel_pitch + vector % NV * V::LANES * V::SIZE);
        // The vectors from here to the end of the panel, or of the block.
        let count = (NV - vector % NV).min(vectors - vector);
        let place = Place { row, rows, vector };
        // SAFETY: these rows and vectors are within the block.
        unsafe {
            match count {
                _ if is_deep && count == NV => {
                    let ahead = next_rows.next().map_or(a[0], |&next| block.a.offset(next));
                    T::enter::<Deep<T, V, S, MR, NV>>(&DeepTile { block, a, b, ahead, place });
                }
                3 if NV >= 3 => micro_tile::<T, V, S, MR, 3>(block, &a, b, place),
                2 if NV >= 2 => micro_tile::<T, V, S, MR, 2>(block, &a, b, place),
                _ => micro_tile::<T, V, S, MR, 1>(block, &a, b, place),
            }
        }
        vector += count;
    }
}

/// One step of the sum: the elements of A at `along`, times the row of B at `b`.
///
/// # Safety
/// Those elements, and `NV` vectors at `b`, must be readable.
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

/// Computes and stores one micro-tile, from the rows of A at `a` and the panel of B at `b`.
///
/// # Safety
/// The block must be valid, and `a`, `b` and `place` belong to one micro-tile of it.
#[inline(always)]
unsafe fn micro_tile<
    T: TargetFeatures,
    V: MultiplyAdd,
    S: Store,
    const MR: usize,
    const NV: usize,
>(
    block: &BlockProduct,
    a: &[Address; MR],
    mut b: Address,
    place: Place,
) {
    // SAFETY: A and B are read for `depth` steps, and the micro-tile is in the block.
    unsafe {
        place.prefetch::<V, MR, NV>(block);
        let mut sums = [[V::zero(); NV]; MR];
        let mut along = 0;
        let mut left = block.depth;
        let b_step = block.b_step;
        if block.a_step == V::SIZE as isize {
            while left >= UNROLL {
                for turn in 0..UNROLL {
                    add_products(&mut sums, a, along + (turn * V::SIZE) as isize, b);
                    b = b.offset(b_step);
                }
                along += (UNROLL * V::SIZE) as isize;
                left -= UNROLL;
            }
        }
        for _ in 0..left {
            add_products(&mut sums, a, along, b);
            along += block.a_step;
            b = b.offset(b_step);
        }
        S::store::<T, V, MR, NV>(block, sums, place);
    }
}

/// A whole micro-tile with a long sum over rows of A and a packed panel of B.
struct DeepTile<const MR: usize> {
    block: *const BlockProduct,
    a: [Address; MR],
    b: Address,
    /// A row of A that is needed soon.
    ahead: Address,
    place: Place,
}

/// Computes a [`DeepTile`], where a large product spends its time. It is a function of its own,
/// so that its few pointers stay in registers.
struct Deep<T, V, S, const MR: usize, const NV: usize>(PhantomData<(T, V, S)>);

impl<T: TargetFeatures, V: MultiplyAdd, S: Store, const MR: usize, const NV: usize> Routine
    for Deep<T, V, S, MR, NV>
{
    type Arguments = DeepTile<MR>;

    #[inline(always)]
    unsafe fn run(&DeepTile { block, a, mut b, ahead, place }: &DeepTile<MR>) {
        // SAFETY: as for `micro_tile`; `block` is the caller's reference.
        unsafe {
            let block = &*block;
            let mut sums = [[V::zero(); NV]; MR];
            let mut along = 0;
            let b_step = NV * V::LANES * V::SIZE;
            let end = (block.depth * V::SIZE) as isize;
            // B pushes C out of the first-level cache, so it is asked for again near the end.
            for remainder in [LATE_PREFETCH_DEPTH, 0] {
                place.prefetch::<V, MR, NV>(block);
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
                along += V::SIZE as isize;
                b = b.add(b_step);
            }
            S::store::<T, V, MR, NV>(block, sums, place);
        }
    }
}
