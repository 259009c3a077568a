//! The end of a tile: its sums go from the registers into C.

use std::marker::PhantomData;

use einstream_tensor::DType;

use super::micro::BlockProduct;
use crate::address::{Address, CACHE_LINE};
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, keep_turns_apart, prefetch};
use crate::table::{Table, Walk};

/// The most lanes in a vector.
const MAX_LANES: usize = 16;

/// Lanes `start..end` of a vector, which are neighbours in C. Lane 0 would lie at `offset`.
#[derive(Clone, Copy, Debug)]
struct Piece {
    offset: isize,
    start: u32,
    end: u32,
}

/// Where the columns of a block lie in C, as pieces of vectors. Every vector has at least one.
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

    /// Describes `columns` of an image whose lines have `pitch` of them, of which C holds the first
    /// `width`, as numbers of `size` bytes.
    pub fn set_lines(
        &mut self,
        columns: std::ops::Range<usize>,
        [pitch, width]: [usize; 2],
        [size, lanes]: [usize; 2],
    ) {
        (self.table, self.first) = Default::default();
        self.pieces.clear();
        for first in columns.clone().step_by(lanes) {
            self.first.push(self.pieces.len() as u32);
            let end = columns.end.min(first + lanes);
            for line in first / pitch..end.div_ceil(pitch) {
                let start = first.max(line * pitch);
                let [start, end] =
                    [start, end.min(line * pitch + width).max(start)].map(|at| (at - first) as u32);
                // Where a vector spans several lines, its lane 0 would lie before the start of C.
                let offset = (first as isize - (line * (pitch - width)) as isize) * size as isize;
                self.pieces.push(Piece { offset, start, end });
            }
        }
        self.first.push(self.pieces.len() as u32);
    }

    /// The pieces of `count` vectors from `vector` on, which must exist.
    #[inline(always)]
    unsafe fn pieces(&self, vector: usize, count: usize) -> &[Piece] {
        // SAFETY: `first` has an entry for each vector and one more.
        unsafe {
            let [start, end] = [vector, vector + count].map(|v| *self.first.get_unchecked(v));
            self.pieces.get_unchecked(start as usize..end as usize)
        }
    }

    pub fn vectors(&self) -> usize {
        self.first.len() - 1
    }
}

/// Where a tile is in its block.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub rows: usize,
    pub vector: usize,
}

impl Place {
    /// The offsets of its rows in C.
    #[inline(always)]
    unsafe fn c_rows(self, block: &BlockProduct) -> &[isize] {
        // SAFETY: the caller vouches that the tile is in the block.
        unsafe { block.c_rows.offsets.get_unchecked(self.row..self.row + self.rows) }
    }

    /// Asks for the cache lines of the tile in C, which has `NV` vectors.
    #[inline(always)]
    pub unsafe fn prefetch<const NV: usize>(self, block: &BlockProduct) {
        // SAFETY: passed on to the caller.
        let (rows, pieces) =
            unsafe { (self.c_rows(block), block.c_columns.pieces(self.vector, NV)) };
        let pieces = &pieces[..NV];
        for &row in rows {
            prefetch(block.c.offset(row + pieces[0].offset));
            for piece in pieces {
                prefetch(block.c.offset(row + piece.offset).add(CACHE_LINE - 1));
            }
        }
    }
}

/// A way to end a tile.
pub trait Store {
    /// Stores `sums` in C, or adds them to it.
    ///
    /// # Safety
    /// The tile must be in the block, and the processor must have `T`.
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
        // SAFETY: C is touched only at the tile's rows and the lanes that the pieces select.
        unsafe {
            let (c_rows, pieces) = (place.c_rows(block), block.c_columns.pieces(place.vector, NV));
            let whole = pieces.len() == NV && pieces[NV - 1].end as usize == V::LANES;
            if whole && c_rows.len() == MR {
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
    /// The sum of its integers.
    pub sum: i32,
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
    /// The type of C.
    pub dtype: DType,
}

/// The sums are `i32` or else `f32`, of operands that [`Scales`] describes.
pub struct Scaled<const IS_INTEGER: bool>;

impl<const IS_INTEGER: bool> Store for Scaled<IS_INTEGER> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
    unsafe fn store<T: TargetFeatures, V: MultiplyAdd, const MR: usize, const NV: usize>(
        block: &BlockProduct,
        sums: [[V; NV]; MR],
        place: Place,
    ) {
        // SAFETY: passed on to the caller; the copy has `MR` vectors for each of `NV`.
        unsafe {
            let mut copy = [[V::zero(); MR]; NV];
            for i in 0..MR {
                for v in 0..NV {
                    copy[v][i] = sums[i][v];
                }
            }
            let sums = Address(copy.as_mut_ptr().cast());
            T::enter::<Rescale<V, IS_INTEGER>>(&Sums {
                block,
                sums,
                height: MR,
                vectors: NV,
                place,
            });
        }
    }
}

/// A tile's sums in memory, as `vectors` columns of `height` vectors.
struct Sums {
    block: *const BlockProduct,
    sums: Address,
    height: usize,
    vectors: usize,
    place: Place,
}

/// A whole number under 2⁵¹ as an integer. Unlike `as`, this has vector instructions everywhere.
#[inline(always)]
fn whole(value: f64) -> i64 {
    const SHIFT: f64 = (3u64 << 51) as f64;
    (value + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i64
}

struct Rescale<V, const IS_INTEGER: bool>(PhantomData<V>);

impl<V: MultiplyAdd, const IS_INTEGER: bool> Routine for Rescale<V, IS_INTEGER> {
    type Arguments = Sums;

    #[inline(always)]
    unsafe fn run(tile: &Sums) {
        // SAFETY: passed on to the caller; `scales` names the type of C.
        unsafe {
            match (*tile.block).scales.dtype {
                DType::F32 => Self::store(tile, |old: f32, new| old + new as f32),
                DType::F64 => Self::store(tile, |old: f64, new| old + new),
                _ => Self::store(tile, |old: i64, new| old.wrapping_add(whole(new))),
            }
        }
    }
}

impl<V: MultiplyAdd, const IS_INTEGER: bool> Rescale<V, IS_INTEGER> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "loops of constant length become vectors")]
    unsafe fn store<C: Copy + Default>(tile: &Sums, add: impl Fn(C, f64) -> C) {
        /// The first `count` of some numbers at `from`.
        #[inline(always)]
        unsafe fn read<N: Copy + Default>(from: Address, count: usize) -> [N; MAX_LANES] {
            let mut numbers = [N::default(); MAX_LANES];
            // SAFETY: the caller vouches for `count` numbers.
            unsafe {
                from.0.copy_to_nonoverlapping(numbers.as_mut_ptr().cast(), count * size_of::<N>())
            };
            numbers
        }
        // SAFETY: the scales cover whole vectors, and C is touched only at the tile's rows and the
        // lanes that the pieces select.
        unsafe {
            let (block, place) = (&*tile.block, tile.place);
            let (scales, accumulate, c) = (block.scales, block.accumulate, block.c);
            for v in 0..tile.vectors {
                let first = (place.vector + v) * V::LANES;
                let columns = read::<f64>(scales.columns.add(8 * first), V::LANES);
                let offsets = read::<i32>(scales.offsets.add(4 * first), V::LANES);
                let pieces = block.c_columns.pieces(place.vector + v, 1);
                let (rows, sums) = (
                    scales.rows.0.cast::<RowScale>().add(place.row),
                    tile.sums.add(v * tile.height * V::LANES * 4),
                );
                let values = |i: usize| {
                    let (row, sums) = (
                        rows.add(i).read_unaligned(),
                        read::<i32>(sums.add(i * V::LANES * 4), V::LANES),
                    );
                    let mut values = [0.0; MAX_LANES];
                    for lane in 0..V::LANES {
                        let sum = match IS_INTEGER {
                            true => {
                                // Lanes past the last column hold anything.
                                let offset = offsets[lane].wrapping_sub(V::OFFSET);
                                sums[lane].wrapping_sub(offset.wrapping_mul(row.sum)).into()
                            }
                            false => f64::from(f32::from_bits(sums[lane] as u32)),
                        };
                        values[lane] = sum * (row.scale * columns[lane]) + row.bias;
                    }
                    values
                };
                if let &[Piece { offset, start: 0, end }] = pieces
                    && end as usize == V::LANES
                {
                    for (i, &c_row) in place.c_rows(block).iter().enumerate() {
                        let (to, values) = (c.offset(c_row + offset), values(i));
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
