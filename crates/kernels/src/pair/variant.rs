//! The ways to run a pair unpacked, and what each would take.
//!
//! Vectors run along the *lanes*: some loops of one role, in an order. If they are the columns, A may have any strides.
//! B and C are used where they lie if they are dense along the lanes, and otherwise go through a copy.

use einstream_tensor::Role;
use smallvec::SmallVec;

use super::tiles::{ROWS, VECTORS};
use super::{B, C, LEFT, Loop, OUTPUT, Pair, RIGHT};
use crate::address::CACHE_LINE;
use crate::caches::CacheSizes;

/// Lanes of this many vectors are not worth a copy that would make them longer.
const AMPLE_VECTORS: usize = 2;

/// A longer loop is cut into pieces of so many vectors, for the threads to share.
const MAX_VECTORS: usize = 48;

/// A copy has lines of at most this many vectors.
const MAX_COPIED_VECTORS: usize = 12;

/// More lines of B than this may evict each other, if they lie a power of two apart.
const CACHE_WAYS: usize = 8;

/// Cycles, roughly, that the general kernels take to begin...
const GENERAL_START_CYCLES: f64 = 6000.0;

/// ...and to pack or store an element, where axes are short.
const GENERAL_ELEMENT_CYCLES: f64 = 1.5;

/// Their larger micro-tile takes this share of the time that the one here does for the same arithmetic.
const GENERAL_SHARE: f64 = 0.85;

/// Cycles to copy one element from or to a place of its own.
const COPY_CYCLES: f64 = 1.2;

/// Cycles that a sum waits for its last addition.
const ADDITION_CYCLES: f64 = 4.0;

/// Cycles to begin a micro-tile, and a product; and to fill in one entry of a table of offsets.
const TILE_START_CYCLES: f64 = 6.0;
const PRODUCT_START_CYCLES: f64 = 15.0;
const OFFSET_CYCLES: f64 = 2.0;

pub type Loops = SmallVec<[Loop; 8]>;

/// The numbers of indices that the loops of each role have together.
#[derive(Clone, Copy)]
pub struct MatrixSizes {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl MatrixSizes {
    pub fn of(pair: &Pair<'_>) -> Self {
        let mut sizes = [1usize; 4];
        for axis in pair.loops {
            let len = &mut sizes[axis.role() as usize];
            *len = len.saturating_mul(axis.extent);
        }
        let [batches, rows, columns, depth] =
            [Role::Batch, Role::Row, Role::Column, Role::Depth].map(|role| sizes[role as usize]);
        Self { batches, rows, columns, depth }
    }

    pub fn points(self) -> f64 {
        [self.batches, self.rows, self.columns, self.depth].iter().map(|&len| len as f64).product()
    }

    /// Roughly what the general kernels would take on one thread, with so many real `lanes` in a vector.
    pub fn general_cycles(self, parts: usize, lanes: usize) -> f64 {
        let [batches, rows, columns, depth, parts] =
            [self.batches, self.rows, self.columns, self.depth, parts].map(|len| len as f64);
        let arithmetic = rows * columns * depth * parts * parts / lanes as f64 / 2.0;
        let elements = (rows + columns) * depth + rows * columns;
        let is_one_loop = [rows, columns, depth].iter().filter(|&&len| len > 1.0).count() <= 1;
        // A long enough axis is read a vector at a time.
        let is_long = is_one_loop && rows.max(columns).max(depth) >= (4 * lanes) as f64;
        let element_cycles = if is_long { parts / lanes as f64 } else { GENERAL_ELEMENT_CYCLES };
        GENERAL_START_CYCLES + batches * (GENERAL_SHARE * arithmetic + element_cycles * elements)
    }
}

/// How B gets to the micro-kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    InPlace,
    /// Its dense lines are copied next to each other.
    Lines,
    /// It is copied an element at a time.
    Gathered,
}

/// One way to run a pair.
pub struct Variant {
    /// The arrays of the pair that are A, B and C.
    pub arrays: [usize; 3],
    /// With A as the left factor.
    pub sizes: MatrixSizes,
    pub is_along_batch: bool,
    /// By position in the pair, the fastest first: the loops that make the lanes.
    pub lane_loops: SmallVec<[usize; 8]>,
    /// How many lanes they make together, and how many of those a product takes at a time.
    pub lanes: usize,
    pub piece: usize,
    pub reading: Reading,
    pub scatters_c: bool,
    /// On one thread.
    pub cycles: f64,
}

/// What a variant is judged for.
#[derive(Clone, Copy)]
pub struct Processor {
    /// Real numbers in a vector.
    pub vector_lanes: usize,
    pub caches: CacheSizes,
}

impl Variant {
    /// The fastest, if any has its factors in the cache.
    pub fn best(pair: &Pair<'_>, sizes: MatrixSizes, processor: Processor) -> Option<Self> {
        let swapped = MatrixSizes { rows: sizes.columns, columns: sizes.rows, ..sizes };
        let mut best: Option<Self> = None;
        let mut offer = |variant: Option<Self>| {
            if let Some(variant) = variant
                .filter(|variant| best.as_ref().is_none_or(|best| variant.cycles < best.cycles))
            {
                best = Some(variant);
            }
        };
        let sides = [
            ([LEFT, RIGHT, OUTPUT], sizes, Role::Column),
            ([RIGHT, LEFT, OUTPUT], swapped, Role::Row),
        ];
        for (arrays, sizes, role) in sides {
            let mut loops: SmallVec<[usize; 8]> =
                (0..pair.loops.len()).filter(|&at| pair.loops[at].role() == role).collect();
            offer(Self::new(pair, arrays, sizes, &loops, false, processor));
            let stride_in_b = |&at: &usize| pair.loops[at].strides[arrays[B]].unsigned_abs();
            if !loops.is_sorted_by_key(stride_in_b) {
                loops.sort_by_key(stride_in_b);
                offer(Self::new(pair, arrays, sizes, &loops, false, processor));
            }
        }
        let batch: SmallVec<[usize; 8]> =
            (0..pair.loops.len()).take_while(|&at| pair.loops[at].role() == Role::Batch).collect();
        if !batch.is_empty() {
            let (arrays, sizes, _) = sides[usize::from(sizes.rows < sizes.columns)];
            offer(Self::new(pair, arrays, sizes, &batch, true, processor));
        }
        best
    }

    /// The variant whose lanes are the first few of `loops`.
    fn new(
        pair: &Pair<'_>,
        arrays: [usize; 3],
        sizes: MatrixSizes,
        loops: &[usize],
        is_along_batch: bool,
        processor: Processor,
    ) -> Option<Self> {
        let size = pair.dtype.size();
        let parts = size / pair.dtype.real().size();
        let vector_len = processor.vector_lanes / parts;
        let mut lane_loops = SmallVec::new();
        let mut lanes = 1;
        let mut is_dense = [true; 3];
        for &at in loops {
            let axis = &pair.loops[at];
            let stays_dense =
                |side: usize| is_dense[side] && axis.strides[arrays[side]] as usize == lanes * size;
            let next = [0, 1, 2].map(stays_dense);
            let needs_another_copy = next[B..] != is_dense[B..];
            let is_ample = lanes >= AMPLE_VECTORS * vector_len;
            if (is_along_batch && next != [true; 3])
                || (needs_another_copy && is_ample)
                || lanes >= MAX_COPIED_VECTORS * vector_len
            {
                break;
            }
            is_dense = next;
            lanes *= axis.extent;
            lane_loops.push(at);
        }

        let row_tiles = (sizes.rows.saturating_mul(parts)).div_ceil(ROWS);
        let is_strided_widely = |axis: &Loop| {
            axis.role() == Role::Depth
                && axis.strides[arrays[B]].unsigned_abs().is_multiple_of(16 * CACHE_LINE)
        };
        let evicts_itself =
            sizes.depth > CACHE_WAYS && row_tiles > 2 && pair.loops.iter().any(is_strided_widely);
        let reading = match (is_dense[B], evicts_itself && !is_along_batch) {
            (false, _) => Reading::Gathered,
            (true, true) => Reading::Lines,
            (true, false) => Reading::InPlace,
        };
        let has_copy = reading != Reading::InPlace || !is_dense[C];
        let most = vector_len * if has_copy { MAX_COPIED_VECTORS } else { MAX_VECTORS };
        // Only the last loop is cut, so a piece has whole turns of it.
        let turn = lanes / lane_loops.last().map_or(1, |&at: &usize| pair.loops[at].extent);
        let piece = if lanes <= most + most / 2 { lanes } else { (most / turn).max(1) * turn };

        // A is read again for each strip, and a strip of B for each tile of rows.
        let strip_len = if is_along_batch { piece } else { piece.min(VECTORS * vector_len) };
        let a_len = sizes.rows.saturating_mul(if is_along_batch { piece } else { 1 });
        let reused_bytes =
            a_len.saturating_add(strip_len).saturating_mul(sizes.depth).saturating_mul(size);
        if reused_bytes > processor.caches.l2_bytes {
            return None;
        }
        let scatters_c = !is_dense[C];
        let variant = Self {
            arrays,
            sizes,
            is_along_batch,
            lane_loops,
            lanes,
            piece,
            reading,
            scatters_c,
            cycles: 0.0,
        };
        Some(Self { cycles: variant.estimate(parts, vector_len), ..variant })
    }

    /// Roughly: two multiply-adds of vectors take a cycle, as does storing one.
    fn estimate(&self, parts: usize, vector_len: usize) -> f64 {
        let MatrixSizes { batches, rows, columns, depth } = self.sizes;
        let [batches, rows, columns, depth, piece, parts] =
            [batches, rows, columns, depth, self.piece, parts].map(|len| len as f64);
        let vectors = (piece / vector_len as f64).ceil();
        let (products, across, repeats) = if self.is_along_batch {
            (batches / piece, columns, vectors)
        } else {
            (batches * columns / piece, vectors, 1.0)
        };
        let tiles =
            (rows * parts / ROWS as f64).ceil() * (across / VECTORS as f64).ceil() * repeats;
        let sums = rows * parts * across * repeats;
        let arithmetic =
            depth * (sums / 2.0).max(ADDITION_CYCLES * tiles) + sums + TILE_START_CYCLES * tiles;
        let copy_of_b = match self.reading {
            Reading::InPlace => 0.0,
            Reading::Lines => depth * vectors,
            Reading::Gathered => COPY_CYCLES * depth * piece,
        };
        let copy_of_c = if self.scatters_c { COPY_CYCLES * rows * piece } else { 0.0 };
        products * (arithmetic + copy_of_b + copy_of_c + PRODUCT_START_CYCLES)
            + OFFSET_CYCLES * (rows + depth)
    }

    /// The roles in the pair of A's rows and of B's columns.
    pub fn roles(&self) -> [Role; 2] {
        if self.arrays[B] == RIGHT { [Role::Row, Role::Column] } else { [Role::Column, Role::Row] }
    }

    /// The loops over its products, the fastest first. The first is over the pieces of the lanes.
    pub fn outer_loops(&self, pair: &Pair<'_>) -> Loops {
        let last = self
            .lane_loops
            .last()
            .map_or(Loop { extent: 1, strides: [0; 3] }, |&at| pair.loops[at]);
        let turns = (self.piece / (self.lanes / last.extent)) as isize;
        let strides = last.strides.map(|stride| stride * turns);
        let mut loops =
            Loops::from_elem(Loop { extent: self.lanes.div_ceil(self.piece), strides }, 1);
        let is_outer = |(at, axis): &(usize, &Loop)| {
            !self.lane_loops.contains(at)
                && (axis.role() == Role::Batch
                    || (axis.role() == self.roles()[1] && !self.is_along_batch))
        };
        loops.extend(pair.loops.iter().enumerate().filter(is_outer).map(|(_, axis)| *axis));
        // What shares a cache line with the last product comes next.
        let least_stride = |axis: &Loop| {
            axis.strides
                .iter()
                .filter(|&&stride| stride != 0)
                .map(|stride| stride.unsigned_abs())
                .min()
        };
        loops[1..].sort_by_key(least_stride);
        loops
    }
}
