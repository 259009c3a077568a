//! The micro-kernel: a tile of the result held in registers while its sum runs.
//!
//! Elements of A are broadcast, and rows of B and of the result C are vectors. A and B are reached
//! through steps and offsets, so the same code reads packed blocks and operands where they lie.

use std::marker::PhantomData;

use super::narrow::{Batches, Narrow};
use crate::crew::{Address, LINE};
use crate::isa::{Arithmetic, Routine, Target, prefetch, prefetch_far};
use crate::peak::Peak;
use crate::table::{Table, Walk};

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
    /// The kernel for many products of one vector's width.
    pub narrow: unsafe fn(&Batches),
    /// The same arithmetic with no memory traffic.
    pub peak: unsafe fn(&usize),
}

impl MicroKernel {
    /// Tiles of `MR` rows (or `HALF` at an edge) by at most `NV` vectors of type `V`.
    pub const fn new<T, V, const MR: usize, const HALF: usize, const NV: usize>() -> Self
    where
        T: Target,
        V: Arithmetic,
    {
        let multiply = T::enter::<Multiply<T, V, MR, HALF, NV>>;
        Self {
            rows: MR,
            lanes: V::LANES,
            vectors: NV,
            multiply,
            narrow: T::enter::<Narrow<V>>,
            peak: T::enter::<Peak<V>>,
        }
    }
}

/// Lanes `start..end` of a vector, which are neighbours in C. Lane 0 would lie at `offset`.
#[derive(Clone, Copy, Debug)]
struct Piece {
    offset: isize,
    start: u32,
    end: u32,
}

/// Where the columns of a block lie in C, as pieces of vectors.
#[derive(Debug, Default)]
pub struct Columns {
    table: Table,
    pieces: Vec<Piece>,
    /// Each vector's first piece, and the end of the last vector's.
    first: Vec<u32>,
}

impl Columns {
    /// Describes `walk`, over real numbers of `size` bytes, for vectors of `lanes`.
    pub fn set(&mut self, walk: Walk, size: usize, lanes: usize) {
        if !self.table.set(walk) {
            return;
        }
        let (run, offsets) = (self.table.walk.run(size), &self.table.offsets);
        self.pieces.clear();
        self.first.clear();
        let (mut column, mut left_in_run) = (0, run);
        while column < offsets.len() {
            let start = column & (lanes - 1);
            if start == 0 {
                self.first.push(self.pieces.len() as u32);
            }
            let count = left_in_run.min(lanes - start);
            let offset = offsets[column] - (start * size) as isize;
            self.pieces.push(Piece { offset, start: start as u32, end: (start + count) as u32 });
            column += count;
            left_in_run = if count == left_in_run { run } else { left_in_run - count };
        }
        self.first.push(self.pieces.len() as u32);
    }

    /// The pieces of `NV` vectors from `vector` on, which must exist.
    #[inline(always)]
    unsafe fn pieces<const NV: usize>(&self, vector: usize) -> &[Piece] {
        // SAFETY: `first` has an entry for each vector and one more.
        unsafe {
            let first = self.first.get_unchecked(vector..=vector + NV);
            self.pieces.get_unchecked(first[0] as usize..first[NV] as usize)
        }
    }

    fn vectors(&self) -> usize {
        self.first.len() - 1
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
        }
    }
}

struct Multiply<T, V, const MR: usize, const HALF: usize, const NV: usize>(PhantomData<(T, V)>);

impl<T: Target, V: Arithmetic, const MR: usize, const HALF: usize, const NV: usize> Routine
    for Multiply<T, V, MR, HALF, NV>
{
    type Arguments = BlockProduct;

    #[inline(always)]
    unsafe fn run(block: &BlockProduct) {
        let rows = block.c_rows.offsets.len();
        for row in (0..rows).step_by(MR) {
            // SAFETY: the caller vouches for the block; `row` is one of its rows.
            unsafe {
                if rows - row > HALF {
                    strip::<T, V, MR, NV>(block, row);
                } else {
                    strip::<T, V, HALF, NV>(block, row);
                }
            }
        }
    }
}

/// Multiplies up to `MR` rows of A, which stay in the first-level cache, with every panel of B.
#[inline(always)]
unsafe fn strip<T: Target, V: Arithmetic, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    row: usize,
) {
    let c_rows = &block.c_rows.offsets[row..block.c_rows.offsets.len().min(row + MR)];
    let a_rows = &block.a_rows.offsets[row..row + c_rows.len()];
    let mut a = [block.a; MR];
    for (i, a) in a.iter_mut().enumerate() {
        // Rows past the edge repeat the last one, and are never stored.
        *a = a.offset(a_rows[i.min(a_rows.len() - 1)]);
    }
    let vectors = block.c_columns.vectors();
    let skipped = block.diagonal.map_or(0, |column| (column + row as isize).max(0) as usize);
    let mut vector = skipped / V::LANES;
    let is_deep = block.depth >= MIN_DEEP
        && block.a_step == V::SIZE as isize
        && block.b_step == (NV * V::LANES * V::SIZE) as isize;
    // Each tile asks for one row of the next strip.
    let mut next_rows = block.a_rows.offsets.iter().skip(row + MR).take(MR);
    while vector < vectors {
        let b = block.b.add(vector / NV * block.b_panel_pitch + vector % NV * V::LANES * V::SIZE);
        let count = (NV - vector % NV).min(vectors - vector);
        // SAFETY: these rows and vectors are within the block.
        unsafe {
            match count {
                _ if is_deep && count == NV => {
                    let ahead = next_rows.next().map_or(a[0], |&next| block.a.offset(next));
                    T::enter::<Deep<V, MR, NV>>(&DeepTile { block, a, b, ahead, c_rows, vector });
                }
                3 if NV >= 3 => tile::<V, MR, 3>(block, &a, b, c_rows, vector),
                2 if NV >= 2 => tile::<V, MR, 2>(block, &a, b, c_rows, vector),
                _ => tile::<V, MR, 1>(block, &a, b, c_rows, vector),
            }
        }
        vector += count;
    }
}

/// A whole tile with a long sum over rows of A and a packed panel of B.
struct DeepTile<const MR: usize> {
    block: *const BlockProduct,
    a: [Address; MR],
    b: Address,
    /// A row of A that is needed soon.
    ahead: Address,
    c_rows: *const [isize],
    vector: usize,
}

/// A function of its own, so that its few pointers stay in registers.
struct Deep<V, const MR: usize, const NV: usize>(PhantomData<V>);

impl<V: Arithmetic, const MR: usize, const NV: usize> Routine for Deep<V, MR, NV> {
    type Arguments = DeepTile<MR>;

    #[inline(always)]
    unsafe fn run(&DeepTile { block, ref a, mut b, ahead, c_rows, vector }: &DeepTile<MR>) {
        // SAFETY: as for `tile`; the pointers are the caller's references.
        unsafe {
            let (block, c_rows) = (&*block, &*c_rows);
            let pieces = block.c_columns.pieces::<NV>(vector);
            let (mut sums, mut along) = ([[V::zero(); NV]; MR], 0);
            let (b_step, end) = (NV * V::LANES * V::SIZE, (block.depth * V::SIZE) as isize);
            // B pushes C out of the first-level cache, so it is asked for again near the end.
            for remainder in [LATE_PREFETCH_DEPTH, 0] {
                prefetch_tile::<NV>(block.c, c_rows, pieces);
                while along + ((remainder + UNROLL) * V::SIZE) as isize <= end {
                    prefetch_far(ahead.offset(along));
                    for turn in 0..UNROLL {
                        add_products(&mut sums, a, along + (turn * V::SIZE) as isize, b);
                        b = b.add(b_step);
                    }
                    along += (UNROLL * V::SIZE) as isize;
                }
            }
            while along < end {
                add_products(&mut sums, a, along, b);
                (along, b) = (along + V::SIZE as isize, b.add(b_step));
            }
            store(block, sums, c_rows, pieces);
        }
    }
}

/// Asks for the cache lines of a tile of C.
#[inline(always)]
fn prefetch_tile<const NV: usize>(c: Address, rows: &[isize], pieces: &[Piece]) {
    let pieces = &pieces[..NV];
    for &row in rows {
        prefetch(c.offset(row + pieces[0].offset));
        for piece in pieces {
            prefetch(c.offset(row + piece.offset).add(LINE - 1));
        }
    }
}

/// One step of the sum: the elements of A at `along`, times the row of B at `b`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
unsafe fn add_products<V: Arithmetic, const MR: usize, const NV: usize>(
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
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
unsafe fn tile<V: Arithmetic, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    a: &[Address; MR],
    mut b: Address,
    c_rows: &[isize],
    vector: usize,
) {
    // SAFETY: A and B are read for `depth` steps, and C is touched only at the rows in `c_rows`
    // and the lanes that the pieces select. `first` has an entry for each vector and one more.
    unsafe {
        let pieces = block.c_columns.pieces::<NV>(vector);
        prefetch_tile::<NV>(block.c, c_rows, pieces);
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

        store(block, sums, c_rows, pieces);
    }
}

/// Stores a tile's sums in C, or adds them to it.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
unsafe fn store<V: Arithmetic, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    mut sums: [[V; NV]; MR],
    c_rows: &[isize],
    pieces: &[Piece],
) {
    // SAFETY: C is touched only at the rows in `c_rows` and the lanes that the pieces select.
    unsafe {
        let whole = pieces.len() == NV && pieces[NV - 1].end as usize == V::LANES;
        if whole && c_rows.len() == MR {
            // All loads come first: with rows a multiple of 4 KiB apart, one would wait for a store.
            if block.accumulate {
                for i in 0..MR {
                    for v in 0..NV {
                        sums[i][v] =
                            sums[i][v].add(V::load(block.c.offset(c_rows[i] + pieces[v].offset)));
                    }
                }
            }
            for i in 0..MR {
                for v in 0..NV {
                    sums[i][v].store(block.c.offset(c_rows[i] + pieces[v].offset));
                }
            }
            return;
        }
        // A copy, so that indexing it by variables does not push `sums` out of the registers.
        let mut edge = [[V::zero(); MR]; NV];
        for i in 0..MR {
            for v in 0..NV {
                edge[v][i] = sums[i][v];
            }
        }
        let mut v = 0;
        for piece in pieces {
            let mask = V::mask(piece.start as usize, piece.end as usize);
            for (&row, &sum) in c_rows.iter().zip(edge.get_unchecked(v)) {
                let to = block.c.offset(row + piece.offset);
                let sum = if block.accumulate { sum.add(V::load_masked(to, mask)) } else { sum };
                sum.store_masked(to, mask);
            }
            v += usize::from(piece.end as usize == V::LANES);
        }
    }
}
