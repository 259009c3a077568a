//! The micro-kernel of an unpacked product: four rows by three vectors of sums, in registers.
//!
//! A complex row counts as two real ones, for A's real part and its imaginary part. If their sums are `p` and `q`,
//! the result is `p + i·q`.

use std::marker::PhantomData;

use super::{A, B, C, Offsets};
use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine, Vector};

/// Real rows of a micro-tile, and the most vectors across it.
pub const ROWS: usize = 4;
pub const VECTORS: usize = 3;

/// Matrix products that differ only in where they lie. Along their *lanes*, B and C are dense.
pub struct TileProducts<'a> {
    /// Of A, B and C.
    pub starts: [Address; 3],
    /// From there to each product's first elements.
    pub corners: &'a [Offsets],
    pub rows: &'a [Offsets],
    pub depth: &'a [Offsets],
    /// If there are none, the lanes are the columns. Otherwise the lanes are a batch, and A is dense along them too.
    pub columns: &'a [Offsets],
    /// In real numbers.
    pub lanes: usize,
    pub is_complex: bool,
}

/// Computes [`TileProducts`] with vectors `V`.
pub struct Tiles<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for Tiles<V> {
    type Arguments = TileProducts<'static>;

    #[inline(always)]
    unsafe fn run(products: &TileProducts<'static>) {
        // SAFETY: passed on to the caller.
        unsafe {
            match (products.columns.is_empty(), products.is_complex) {
                (true, false) => Loops::<V, false, 1>::along_columns(products),
                (true, true) => Loops::<V, false, 2>::along_columns(products),
                (false, false) => Loops::<V, true, 1>::along_batch(products),
                (false, true) => Loops::<V, true, 2>::along_batch(products),
            }
        }
    }
}

/// The vector whose lane `n` is lane `source(n)` of `vector`. The compiler makes one shuffle of it.
#[inline(always)]
unsafe fn shuffled<V: Vector>(vector: V, source: impl Fn(usize) -> usize) -> V {
    #[inline(always)]
    unsafe fn in_words<V: Vector, T: Copy + Default>(
        vector: V,
        source: impl Fn(usize) -> usize,
    ) -> V {
        const MAX_LANES: usize = 16;
        const { assert!(V::LANES <= MAX_LANES) };
        let mut from = [T::default(); MAX_LANES];
        let mut to = from;
        // SAFETY: each array holds a vector, and the caller vouches for the instruction set.
        unsafe {
            vector.store(Address::of_mut(&mut from));
            for (lane, word) in to.iter_mut().enumerate().take(V::LANES) {
                *word = from[source(lane)];
            }
            V::load(Address::of(&to))
        }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        if V::SIZE == 4 {
            in_words::<V, f32>(vector, source)
        } else {
            in_words::<V, f64>(vector, source)
        }
    }
}

/// The loops for lanes that are a batch or not, and for elements of so many `PARTS`.
struct Loops<V, const IS_BATCH: bool, const PARTS: usize>(PhantomData<V>);

/// Where a strip of micro-tiles lies, which has all the rows.
#[derive(Clone, Copy)]
struct Strip<const N: usize> {
    a: Address,
    /// For each vector across it.
    b: [Address; N],
    c: [Address; N],
}

#[allow(
    unsafe_op_in_unsafe_fn,
    reason = "the caller vouches for every element that the tables reach"
)]
impl<V: MultiplyAdd, const IS_BATCH: bool, const PARTS: usize> Loops<V, IS_BATCH, PARTS> {
    const VECTOR_BYTES: usize = V::LANES * V::SIZE;

    /// How many of the vectors that are `left` go into the next strip. Four go as two and two, since one alone has
    /// too few sums in flight.
    #[inline(always)]
    fn width(left: usize) -> usize {
        if left == VECTORS + 1 { 2 } else { left.min(VECTORS) }
    }

    #[inline(always)]
    unsafe fn along_columns(products: &TileProducts<'_>) {
        for corner in products.corners {
            let mut lane = 0;
            while lane < products.lanes {
                let width = Self::width((products.lanes - lane).div_ceil(V::LANES));
                let place = |number: usize| {
                    [0, 1, 1].map(|moves| (moves * (lane + number * V::LANES) * V::SIZE) as isize)
                };
                let last_lanes = (products.lanes - lane - (width - 1) * V::LANES).min(V::LANES);
                Self::strip_of_width(products, corner, width, place, last_lanes);
                lane += width * V::LANES;
            }
        }
    }

    #[inline(always)]
    unsafe fn along_batch(products: &TileProducts<'_>) {
        for corner in products.corners {
            let mut columns = products.columns;
            while !columns.is_empty() {
                let width = Self::width(columns.len());
                Self::strip_of_width(
                    products,
                    corner,
                    width,
                    |number| columns[number],
                    products.lanes,
                );
                columns = &columns[width..];
            }
        }
    }

    /// `place` gives the offsets of each vector across the strip. `lanes` are those of the last, or all of a batch.
    #[inline(always)]
    unsafe fn strip_of_width(
        products: &TileProducts<'_>,
        corner: &Offsets,
        width: usize,
        place: impl Fn(usize) -> Offsets,
        lanes: usize,
    ) {
        match width {
            1 => Self::strip::<1>(products, corner, place, lanes),
            2 => Self::strip::<2>(products, corner, place, lanes),
            _ => Self::strip::<VECTORS>(products, corner, place, lanes),
        }
    }

    #[inline(always)]
    unsafe fn strip<const N: usize>(
        products: &TileProducts<'_>,
        corner: &Offsets,
        place: impl Fn(usize) -> Offsets,
        lanes: usize,
    ) {
        let [a, b, c] = products.starts;
        let mut strip = Strip { a: a.offset(corner[A]), b: [b; N], c: [c; N] };
        for number in 0..N {
            strip.b[number] = b.offset(corner[B] + place(number)[B]);
            strip.c[number] = c.offset(corner[C] + place(number)[C]);
        }
        let mut rows = products.rows;
        while let Some(tile) = rows.split_off(..ROWS / PARTS) {
            Self::tiles::<ROWS, N>(strip, tile, products.depth, lanes);
        }
        if let Some(tile) = rows.split_off(..2 / PARTS) {
            Self::tiles::<2, N>(strip, tile, products.depth, lanes);
        }
        if PARTS == 1 && !rows.is_empty() {
            Self::tiles::<1, N>(strip, rows, products.depth, lanes);
        }
    }

    /// The micro-tile of `R` real rows; or along a batch, one for each of its vectors.
    #[inline(always)]
    unsafe fn tiles<const R: usize, const N: usize>(
        strip: Strip<N>,
        rows: &[Offsets],
        depth: &[Offsets],
        lanes: usize,
    ) {
        let whole_vectors = lanes / V::LANES;
        for vector in 0..if IS_BATCH { whole_vectors } else { whole_vectors.min(1) } {
            Self::tile::<R, N, false>(strip, rows, depth, vector * Self::VECTOR_BYTES, V::LANES);
        }
        if !lanes.is_multiple_of(V::LANES) {
            let shift = if IS_BATCH { whole_vectors * Self::VECTOR_BYTES } else { 0 };
            Self::tile::<R, N, true>(strip, rows, depth, shift, lanes % V::LANES);
        }
    }

    /// One micro-tile, `shift` bytes along the lanes.
    #[inline(always)]
    unsafe fn tile<const R: usize, const N: usize, const IS_PARTIAL: bool>(
        strip: Strip<N>,
        rows: &[Offsets],
        depth: &[Offsets],
        shift: usize,
        lanes: usize,
    ) {
        let mask = V::mask(0, lanes);
        let is_masked = |number: usize| IS_PARTIAL && (IS_BATCH || number + 1 == N);
        let mut a_rows = [strip.a; R];
        for (row, start) in a_rows.iter_mut().enumerate() {
            *start = strip.a.offset(rows[row / PARTS][A]).add(shift);
        }
        let mut sums = [[V::zero(); N]; R];
        for offsets in depth {
            let mut b_row = [V::zero(); N];
            for (number, vector) in b_row.iter_mut().enumerate() {
                let from = if IS_BATCH {
                    strip.b[number].add(shift)
                } else {
                    strip.b[0].add(number * Self::VECTOR_BYTES)
                };
                let from = from.offset(offsets[B]);
                *vector =
                    if is_masked(number) { V::load_masked(from, mask) } else { V::load(from) };
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let from = a_rows[row].offset(offsets[A]);
                let part = row % PARTS;
                let value = if IS_BATCH {
                    let both = if IS_PARTIAL { V::load_masked(from, mask) } else { V::load(from) };
                    if PARTS == 1 { both } else { shuffled(both, |lane| lane / 2 * 2 + part) }
                } else {
                    V::splat(from.add(part * V::SIZE))
                };
                for (sum, &vector) in sums.iter_mut().zip(&b_row) {
                    *sum = sum.add_product(value, vector);
                }
            }
        }
        for (row, parts) in sums.chunks_exact(PARTS).enumerate() {
            for (number, &(mut sum)) in parts[0].iter().enumerate() {
                if PARTS == 2 {
                    let swapped = shuffled(parts[PARTS - 1][number], |lane| lane ^ 1);
                    sum = sum.add_product(Self::signs(), swapped);
                }
                let to = strip.c[number].offset(rows[row][C]).add(shift);
                if is_masked(number) { sum.store_masked(to, mask) } else { sum.store(to) }
            }
        }
    }

    /// −1 and 1 in turn.
    #[inline(always)]
    unsafe fn signs() -> V {
        const SINGLE: [[f32; 2]; 8] = [[-1.0, 1.0]; 8];
        const DOUBLE: [[f64; 2]; 4] = [[-1.0, 1.0]; 4];
        V::load(if V::SIZE == 4 { Address::of(&SINGLE) } else { Address::of(&DOUBLE) })
    }
}
