//! The end of a micro-tile: its sums go from the registers into C.
//!
//! The columns of a block need not be neighbours in C. So each vector of sums is stored as one or more
//! *pieces*, under a mask each. With vectors of 4 and columns in runs of 6, the first vector is one
//! piece, and the second is two pieces of 2 lanes.

use std::marker::PhantomData;

use einstream_tensor::DType;

use super::micro::BlockProduct;
use crate::address::{Address, CACHE_LINE};
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, WORD_BYTES, keep_turns_apart, prefetch};
use crate::offsets::{OffsetTable, Walk};

/// The most lanes in a vector.
const MAX_LANES: usize = 16;

/// Lanes `start..end` of a vector, which are neighbours in C. Lane 0 would lie at `offset`.
#[derive(Clone, Copy, Debug)]
struct Piece {
    offset: isize,
    start: u32,
    end: u32,
}

/// How a convolution's columns, which are pixels, run on from line to line of an image.
#[derive(Clone, Copy)]
pub struct ImageLines {
    /// Columns in a line.
    pub pitch: usize,
    /// How many of those, from the first on, C holds.
    pub width: usize,
}

/// Where the columns of a block lie in C, as pieces of vectors. Every vector has at least one.
#[derive(Debug, Default)]
pub struct Columns {
    table: OffsetTable,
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
        let run = self.table.walk.run(size);
        let offsets = &self.table.offsets;
        self.pieces.clear();
        self.first.clear();
        let mut column = 0;
        let mut left_in_run = run;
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

    /// Describes `columns` of an image, as numbers of `size` bytes, for vectors of `lanes`.
    pub fn set_lines(
        &mut self,
        columns: std::ops::Range<usize>,
        lines: ImageLines,
        size: usize,
        lanes: usize,
    ) {
        let ImageLines { pitch, width } = lines;
        self.table = OffsetTable::default();
        self.first.clear();
        self.pieces.clear();
        for first in columns.clone().step_by(lanes) {
            self.first.push(self.pieces.len() as u32);
            let end = columns.end.min(first + lanes);
            for line in first / pitch..end.div_ceil(pitch) {
                let start = first.max(line * pitch);
                let end = end.min(line * pitch + width).max(start);
                // Where a vector spans several lines, its lane 0 would lie before the start of C.
                let offset = (first as isize - (line * (pitch - width)) as isize) * size as isize;
                self.pieces.push(Piece {
                    offset,
                    start: (start - first) as u32,
                    end: (end - first) as u32,
                });
            }
        }
        self.first.push(self.pieces.len() as u32);
    }

    /// The pieces of `count` vectors from `vector` on.
    ///
    /// # Safety
    /// Those vectors must exist.
    #[inline(always)]
    unsafe fn pieces(&self, vector: usize, count: usize) -> &[Piece] {
        // SAFETY: `first` has an entry for each vector and one more.
        unsafe {
            let [start, end] = [vector, vector + count].map(|v| *self.first.get_unchecked(v));
            self.pieces.get_unchecked(start as usize..end as usize)
        }
    }

    /// The number of vectors across the block.
    pub fn vectors(&self) -> usize {
        self.first.len() - 1
    }
}

/// Where a micro-tile is in its block.
#[derive(Clone, Copy)]
pub struct Place {
    /// Its first row.
    pub row: usize,
    /// How many of its rows exist.
    pub rows: usize,
    /// Its first vector of columns.
    pub vector: usize,
}

impl Place {
    /// The offsets of its rows in C.
    ///
    /// # Safety
    /// The micro-tile must be in the block.
    #[inline(always)]
    unsafe fn c_rows(self, block: &BlockProduct) -> &[isize] {
        // SAFETY: the caller vouches that the micro-tile is in the block.
        unsafe { block.c_rows.offsets.get_unchecked(self.row..self.row + self.rows) }
    }

    /// Asks for the cache lines of the micro-tile in C, which has up to `MR` rows of `NV` vectors: one
    /// for where a row begins, and one for where each line's worth of it ends.
    ///
    /// # Safety
    /// The micro-tile must be in the block.
    #[inline(always)]
    pub unsafe fn prefetch<V: MultiplyAdd, const MR: usize, const NV: usize>(
        self,
        block: &BlockProduct,
    ) {
        // SAFETY: passed on to the caller.
        let rows = unsafe { self.c_rows(block) };
        // SAFETY: likewise.
        let pieces = unsafe { block.c_columns.pieces(self.vector, NV) };
        let pieces = &pieces[..NV];
        let vector_bytes = V::LANES * V::SIZE;
        // With a constant bound, the compiler unrolls this.
        for &row in rows.iter().take(MR) {
            prefetch(block.c.offset(row + pieces[0].offset));
            for (at, piece) in pieces.iter().enumerate() {
                if at + 1 == NV || ((at + 1) * vector_bytes).is_multiple_of(CACHE_LINE) {
                    prefetch(block.c.offset(row + piece.offset).add(vector_bytes - 1));
                }
            }
        }
    }
}

/// A way to end a micro-tile.
pub trait Store {
    /// Stores `sums` in C, or adds them to it.
    ///
    /// # Safety
    /// The block must be valid, the micro-tile must be in it, and the processor must have `T`.
    unsafe fn store<T: TargetFeatures, V: MultiplyAdd, const MR: usize, const NV: usize>(
        block: &BlockProduct,
        sums: [[V; NV]; MR],
        place: Place,
    );
}

/// The sums are of C's own type.
pub struct Plain;

impl Store for Plain {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
    unsafe fn store<T: TargetFeatures, V: MultiplyAdd, const MR: usize, const NV: usize>(
        block: &BlockProduct,
        mut sums: [[V; NV]; MR],
        place: Place,
    ) {
        // SAFETY: C is touched only at the micro-tile's rows and the lanes that the pieces select.
        unsafe {
            let c_rows = place.c_rows(block);
            let pieces = block.c_columns.pieces(place.vector, NV);
            let has_whole_vectors = pieces.len() == NV && pieces[NV - 1].end as usize == V::LANES;
            if has_whole_vectors && c_rows.len() == MR {
                // All loads come first: with rows a multiple of 4 KiB apart, one would wait for a store.
                if block.accumulate {
                    for i in 0..MR {
                        for v in 0..NV {
                            let old = V::load(block.c.offset(c_rows[i] + pieces[v].offset));
                            sums[i][v] = sums[i][v].add(old);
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
                    let sum =
                        if block.accumulate { sum.add(V::load_masked(to, mask)) } else { sum };
                    sum.store_masked(to, mask);
                }
                // A piece that reaches the last lane ends its vector.
                v += usize::from(piece.end as usize == V::LANES);
            }
        }
    }
}

/// What a row of A was scaled by.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowScale {
    pub scale: f64,
    /// Added to the row of C.
    pub bias: f64,
    /// The sum of its integers, as they are packed.
    pub sum: i32,
    /// What was added to them to make them signed bytes.
    pub offset: i32,
}

/// The way from sums of scaled words back to C: `(sum - offset × row's sum) × both scales + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    /// A [`RowScale`] for each row.
    pub rows: Address,
    /// An `f64` for each lane of each vector.
    pub columns: Address,
    /// Likewise an `i32`: what was added to the column's integers to make them unsigned.
    pub offsets: Address,
    /// Likewise: the sum of the column's integers before that. Null if no row has an offset.
    pub sums: Address,
    /// The type of C.
    pub dtype: DType,
}

impl Default for Scales {
    fn default() -> Self {
        let nowhere = Address::NULL;
        Self {
            rows: nowhere,
            columns: nowhere,
            offsets: nowhere,
            sums: Address::NULL,
            dtype: DType::F32,
        }
    }
}

/// The sums are `i32` or else `f32`, of operands that [`Scales`] describes.
pub struct Scaled<const IS_INTEGER: bool>;

impl<const IS_INTEGER: bool> Store for Scaled<IS_INTEGER> {
    #[inline(always)]
    unsafe fn store<T: TargetFeatures, V: MultiplyAdd, const MR: usize, const NV: usize>(
        block: &BlockProduct,
        sums: [[V; NV]; MR],
        place: Place,
    ) {
        // SAFETY: passed on to the caller.
        unsafe { store_from_memory::<T, Rescale<V, IS_INTEGER>, V, MR, NV>(block, sums, place) }
    }
}

/// The sums are doubles that are whole numbers under 2⁵¹, and C is of `i64`.
pub struct Whole;

impl Store for Whole {
    #[inline(always)]
    unsafe fn store<T: TargetFeatures, V: MultiplyAdd, const MR: usize, const NV: usize>(
        block: &BlockProduct,
        sums: [[V; NV]; MR],
        place: Place,
    ) {
        // SAFETY: passed on to the caller.
        unsafe { store_from_memory::<T, AddAsIntegers<V>, V, MR, NV>(block, sums, place) }
    }
}

/// Copies `sums` out of the registers, and has `R` store them.
///
/// # Safety
/// As for [`Store::store`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
unsafe fn store_from_memory<T, R, V, const MR: usize, const NV: usize>(
    block: &BlockProduct,
    sums: [[V; NV]; MR],
    place: Place,
) where
    T: TargetFeatures,
    R: Routine<Arguments = Sums>,
    V: MultiplyAdd,
{
    // SAFETY: passed on to the caller; the copy has `MR` vectors for each of `NV`.
    unsafe {
        let mut copy = [[V::zero(); MR]; NV];
        for i in 0..MR {
            for v in 0..NV {
                copy[v][i] = sums[i][v];
            }
        }
        let sums = Address(copy.as_mut_ptr().cast());
        T::enter::<R>(&Sums { block, sums, height: MR, vectors: NV, place });
    }
}

/// A micro-tile's sums in memory, as `vectors` columns of `height` vectors.
struct Sums {
    block: *const BlockProduct,
    sums: Address,
    height: usize,
    vectors: usize,
    place: Place,
}

/// A whole number under 2⁵¹ as an integer. Unlike `as`, this has vector instructions everywhere.
#[inline(always)]
fn to_integer(value: f64) -> i64 {
    const SHIFT: f64 = (3u64 << 51) as f64;
    (value + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i64
}

/// Converts some [`Sums`] of doubles to integers, and stores them.
struct AddAsIntegers<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for AddAsIntegers<V> {
    type Arguments = Sums;

    #[inline(always)]
    unsafe fn run(tile: &Sums) {
        // SAFETY: C is touched only at the micro-tile's rows and the lanes that the pieces select.
        unsafe {
            let block = &*tile.block;
            let place = tile.place;
            let BlockProduct { accumulate, c, .. } = *block;
            for v in 0..tile.vectors {
                for piece in block.c_columns.pieces(place.vector + v, 1) {
                    let mask = V::mask(piece.start as usize, piece.end as usize);
                    for (i, &c_row) in place.c_rows(block).iter().enumerate() {
                        let to = c.offset(c_row + piece.offset);
                        let sums = tile.sums.0.cast::<f64>().add((v * tile.height + i) * V::LANES);
                        // The vectors only carry the integers' bits, under the mask.
                        let old = if accumulate { V::load_masked(to, mask) } else { V::zero() };
                        let mut totals = [0i64; MAX_LANES];
                        old.store(Address::of_mut(&mut totals));
                        for (lane, total) in totals[..V::LANES].iter_mut().enumerate() {
                            *total = total.wrapping_add(to_integer(sums.add(lane).read()));
                        }
                        V::load(Address::of(&totals)).store_masked(to, mask);
                    }
                }
            }
        }
    }
}

/// Undoes the scales of some [`Sums`] and stores them. It is a function of its own, so that there is
/// one copy of it for micro-tiles of every shape.
struct Rescale<V, const IS_INTEGER: bool>(PhantomData<V>);

impl<V: MultiplyAdd, const IS_INTEGER: bool> Routine for Rescale<V, IS_INTEGER> {
    type Arguments = Sums;

    #[inline(always)]
    unsafe fn run(tile: &Sums) {
        // SAFETY: passed on to the caller; `scales` names the type of C.
        unsafe {
            if IS_INTEGER && (*tile.block).scales.sums != Address::NULL {
                Self::undo_row_offsets(tile);
            }
            match (*tile.block).scales.dtype {
                DType::F32 => Self::store(tile, |old: f32, new| old + new as f32),
                DType::F64 => Self::store(tile, |old: f64, new| old + new),
                _ => Self::store(tile, |old: i64, new| old.wrapping_add(to_integer(new))),
            }
        }
    }
}

impl<V: MultiplyAdd, const IS_INTEGER: bool> Rescale<V, IS_INTEGER> {
    /// Takes from each sum what the offset of its row has added: that times the sum of its column.
    ///
    /// # Safety
    /// As for [`Store::store`], and the block's scales must have `sums`.
    #[inline(always)]
    unsafe fn undo_row_offsets(tile: &Sums) {
        // SAFETY: the scales cover whole vectors, and the tile has a vector of sums for each row.
        unsafe {
            let scales = (*tile.block).scales;
            let rows = scales.rows.0.cast::<RowScale>().add(tile.place.row);
            for v in 0..tile.vectors {
                let first = scales.sums.0.cast::<i32>().add((tile.place.vector + v) * V::LANES);
                let mut of_columns = [0; MAX_LANES];
                first.copy_to_nonoverlapping(of_columns.as_mut_ptr(), V::LANES);
                for i in 0..tile.place.rows {
                    let offset = rows.add(i).read_unaligned().offset;
                    let sums = tile.sums.0.cast::<i32>().add((v * tile.height + i) * V::LANES);
                    for (lane, of_column) in of_columns[..V::LANES].iter().enumerate() {
                        *sums.add(lane) =
                            (*sums.add(lane)).wrapping_sub(offset.wrapping_mul(*of_column));
                    }
                }
            }
        }
    }

    /// `add` joins an element of C, or zero, with a rescaled sum.
    ///
    /// # Safety
    /// As for [`Store::store`], and the elements of C must be of type `C`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "loops of constant length become vectors")]
    unsafe fn store<C: Copy + Default>(tile: &Sums, add: impl Fn(C, f64) -> C) {
        /// The first `count` of some numbers at `from`, which must be readable.
        #[inline(always)]
        unsafe fn read<N: Copy + Default>(from: Address, count: usize) -> [N; MAX_LANES] {
            let mut numbers = [N::default(); MAX_LANES];
            // SAFETY: the caller vouches for `count` numbers.
            unsafe {
                from.0.copy_to_nonoverlapping(numbers.as_mut_ptr().cast(), count * size_of::<N>())
            };
            numbers
        }
        // SAFETY: the scales cover whole vectors, and C is touched only at the micro-tile's rows and the
        // lanes that the pieces select.
        unsafe {
            let block = &*tile.block;
            let place = tile.place;
            let BlockProduct { scales, accumulate, c, .. } = *block;
            for v in 0..tile.vectors {
                let first = (place.vector + v) * V::LANES;
                let columns = read::<f64>(scales.columns.add(size_of::<f64>() * first), V::LANES);
                let offsets = read::<i32>(scales.offsets.add(size_of::<i32>() * first), V::LANES);
                let pieces = block.c_columns.pieces(place.vector + v, 1);
                let rows = scales.rows.0.cast::<RowScale>().add(place.row);
                let sums = tile.sums.add(v * tile.height * V::LANES * WORD_BYTES);
                // The rescaled sums of row `i` of this vector.
                let values = |i: usize| {
                    let row = rows.add(i).read_unaligned();
                    let sums = read::<i32>(sums.add(i * V::LANES * WORD_BYTES), V::LANES);
                    let mut values = [0.0; MAX_LANES];
                    for lane in 0..V::LANES {
                        let sum = if IS_INTEGER {
                            // Lanes past the last column hold anything.
                            let offset = offsets[lane].wrapping_sub(V::OFFSET);
                            f64::from(sums[lane].wrapping_sub(offset.wrapping_mul(row.sum)))
                        } else {
                            f64::from(f32::from_bits(sums[lane] as u32))
                        };
                        values[lane] = sum * (row.scale * columns[lane]) + row.bias;
                    }
                    values
                };
                if let &[Piece { offset, start: 0, end }] = pieces
                    && end as usize == V::LANES
                {
                    for (i, &c_row) in place.c_rows(block).iter().enumerate() {
                        let to = c.offset(c_row + offset);
                        let values = values(i);
                        let mut old = if accumulate {
                            read::<C>(to, V::LANES)
                        } else {
                            [C::default(); MAX_LANES]
                        };
                        for lane in 0..V::LANES {
                            old[lane] = add(old[lane], values[lane]);
                        }
                        to.0.copy_from_nonoverlapping(
                            old.as_ptr().cast(),
                            V::LANES * size_of::<C>(),
                        );
                    }
                    continue;
                }
                for (i, &c_row) in place.c_rows(block).iter().enumerate() {
                    let values = values(i);
                    for piece in pieces {
                        let to = c.offset(c_row + piece.offset).0.cast::<C>();
                        for lane in piece.start as usize..piece.end as usize {
                            let to = to.wrapping_add(lane);
                            let old = if accumulate { to.read_unaligned() } else { C::default() };
                            to.write_unaligned(add(old, *values.get_unchecked(lane)));
                            keep_turns_apart();
                        }
                    }
                }
            }
        }
    }
}
