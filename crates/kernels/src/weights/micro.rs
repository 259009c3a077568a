//! The micro-kernels: a few rows times the lines of one or more panels, with the sums in registers.

use std::marker::PhantomData;

use super::expand::{self, AddOutliers, LevelRun, OutlierProduct};
use super::panel::{
    FLOAT_STEP, NIBBLE_SEGMENT, PANEL_LINES, STEP_BYTES, STRIP_LINES, TransposeWords,
    Transposition, WORD_BYTES,
};
use super::rows::SegmentGrid;
use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, Transpose, Vector, prefetch};

/// The most rows of a micro-kernel.
pub const TILE_ROWS: usize = 6;

/// The totals have a row of this size for each row, with a number for each line of a strip.
pub const TOTALS_ROW_BYTES: usize = STRIP_LINES * size_of::<f32>();

/// How far ahead the codes of a panel are asked for.
const PREFETCH_BYTES: usize = 2048;

/// A vector of words that multiplies unsigned codes, as `b`, with rounded rows, as `a`.
pub trait Words: MultiplyAdd {
    /// A vector of `f32` with as many lanes.
    type Floats: MultiplyAdd;

    /// Products in a lane: 4 of bytes, or 2 of 16-bit integers.
    const PRODUCTS: usize;

    /// Whether a lane's sum is held as two of 16 bits, which only codes of 4 bits leave room for.
    const HAS_HALF_SUMS: bool = false;

    /// Whether each pair of products must fit 16 bits. Rows are then rounded so that it does.
    const SATURATES: bool = false;

    /// The most rows whose sums fit the registers.
    const MAX_ROWS: usize = TILE_ROWS;

    /// Each lane shifted right by `shift` bits, and then only those of `mask`.
    unsafe fn field(self, shift: u32, mask: u32) -> Self;

    /// The sums as floats.
    unsafe fn to_floats(self) -> Self::Floats;
}

/// One call of the micro-kernel for rounded rows.
pub struct RoundedTile {
    /// These three are of the first panel, at the first segment.
    pub scales: Address,
    pub offsets: Option<Address>,
    pub codes: Address,
    pub panel_bytes: usize,
    /// These two are of the first row, at the first segment.
    pub row_codes: Address,
    pub row_grids: Address,
    pub row_bytes: usize,
    /// In all, and in a whole segment.
    pub steps: usize,
    pub segment_steps: usize,
    /// What the products are added to.
    pub totals: Address,
}

/// `ROWS` rounded rows times `VECTORS` vectors of lines, whose codes have `BITS`.
struct Rounded<W, const BITS: usize, const ROWS: usize, const VECTORS: usize>(PhantomData<W>);

impl<W: Words, const BITS: usize, const ROWS: usize, const VECTORS: usize>
    Rounded<W, BITS, ROWS, VECTORS>
{
    /// A word has more codes than a lane multiplies at once, unless both are 4 bytes. It is taken apart into
    /// this many *fields*.
    const FIELDS: usize = 32 / BITS / W::PRODUCTS;
    const FIELD_MASK: u32 =
        ((1 << BITS) - 1) * if W::PRODUCTS == 4 { 0x0101_0101 } else { 0x0001_0001 };

    /// Bytes of four rounded values, which meet the four bytes of a word.
    const QUAD_BYTES: usize = 16 / W::PRODUCTS;

    /// Where, from the first quad of a step, the values are that a field meets. The high halves of bytes meet
    /// the second half of the segment. With 16-bit values, the odd bytes meet the second word of a quad.
    const fn values_of(field: usize) -> usize {
        let (half, word) = if BITS == 4 { (field % 2, field / 2) } else { (0, field) };
        half * NIBBLE_SEGMENT / 8 * Self::QUAD_BYTES + word * WORD_BYTES
    }

    /// Where a vector's lanes are, from the same place in the first panel.
    #[inline(always)]
    fn lanes_of(vector: usize, panel_bytes: usize) -> usize {
        let line = vector * W::LANES;
        line / PANEL_LINES * panel_bytes + line % PANEL_LINES * WORD_BYTES
    }

    /// Adds the products of one step.
    #[inline(always)]
    unsafe fn step(
        sums: &mut [[W; VECTORS]; ROWS],
        tile: &RoundedTile,
        codes: Address,
        values: Address,
    ) {
        // SAFETY: the caller vouches for the step and the rows' values.
        unsafe {
            for panel in 0..VECTORS * W::LANES / PANEL_LINES {
                prefetch(codes.add(panel * tile.panel_bytes + PREFETCH_BYTES));
            }
            for field in 0..Self::FIELDS {
                let mut fields = [W::zero(); VECTORS];
                for (vector, to) in fields.iter_mut().enumerate() {
                    *to = W::load(codes.add(Self::lanes_of(vector, tile.panel_bytes)));
                    if Self::FIELDS > 1 {
                        *to = to.field((field * BITS) as u32, Self::FIELD_MASK);
                    }
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let values =
                        W::splat(values.add(row * tile.row_bytes + Self::values_of(field)));
                    for (sum, &field) in sums.iter_mut().zip(&fields) {
                        *sum = sum.add_product(values, field);
                    }
                }
            }
        }
    }

    /// Scales the sums of a segment, and adds them to the totals.
    #[inline(always)]
    unsafe fn flush(sums: &[[W; VECTORS]; ROWS], tile: &RoundedTile, segment: usize) {
        let grid = |row: usize, field: usize| {
            tile.row_grids.add(row * tile.row_bytes + segment * size_of::<SegmentGrid>() + field)
        };
        let in_panel = |vector| segment * STEP_BYTES + Self::lanes_of(vector, tile.panel_bytes);
        let total = |row: usize, vector: usize| {
            tile.totals.add(row * TOTALS_ROW_BYTES + vector * W::LANES * size_of::<f32>())
        };
        // SAFETY: the caller vouches for the segment and the totals.
        unsafe {
            for (row, sums) in sums.iter().enumerate() {
                let row_scale =
                    W::Floats::splat(grid(row, std::mem::offset_of!(SegmentGrid, scale)));
                for (vector, sum) in sums.iter().enumerate() {
                    let scales = W::Floats::load(tile.scales.add(in_panel(vector)));
                    let scaled = W::Floats::zero().add_product(sum.to_floats(), scales);
                    let total = total(row, vector);
                    W::Floats::load(total).add_product(scaled, row_scale).store(total);
                }
            }
            let Some(offsets) = tile.offsets else { return };
            for row in 0..ROWS {
                let row_sum = W::Floats::splat(grid(row, std::mem::offset_of!(SegmentGrid, sum)));
                for vector in 0..VECTORS {
                    let offsets = W::Floats::load(offsets.add(in_panel(vector)));
                    let total = total(row, vector);
                    W::Floats::load(total).add_product(offsets, row_sum).store(total);
                }
            }
        }
    }
}

impl<W: Words, const BITS: usize, const ROWS: usize, const VECTORS: usize> Routine
    for Rounded<W, BITS, ROWS, VECTORS>
{
    type Arguments = RoundedTile;

    #[inline(always)]
    unsafe fn run(tile: &RoundedTile) {
        let segment_steps = if BITS == 4 { NIBBLE_SEGMENT / 8 } else { tile.segment_steps };
        let mut codes = tile.codes;
        let mut values = tile.row_codes;
        let mut grids = tile.row_grids.add(std::mem::offset_of!(SegmentGrid, first_sum));
        // SAFETY: the caller vouches for so many steps of the panels and of the rows.
        unsafe {
            for segment in 0..tile.steps.div_ceil(segment_steps) {
                let mut sums = [[W::zero(); VECTORS]; ROWS];
                for (row, sums) in sums.iter_mut().enumerate() {
                    *sums = [W::splat(grids.add(row * tile.row_bytes)); VECTORS];
                }
                let steps_left = tile.steps - segment * segment_steps;
                for _ in 0..segment_steps.min(steps_left) {
                    Self::step(&mut sums, tile, codes, values);
                    codes = codes.add(STEP_BYTES);
                    values = values.add(Self::QUAD_BYTES);
                }
                if BITS == 4 {
                    // Past the second half, which the same steps have met.
                    values = values.add(segment_steps * Self::QUAD_BYTES);
                }
                Self::flush(&sums, tile, segment);
                grids = grids.add(size_of::<SegmentGrid>());
            }
        }
    }
}

/// One call of the micro-kernel for floats.
pub struct FloatTile {
    /// 16 weights for each position.
    pub weights: Address,
    /// The first row, at the first position.
    pub rows: Address,
    pub row_bytes: usize,
    /// A multiple of [`FLOAT_STEP`].
    pub depth: usize,
    /// What the products are added to.
    pub totals: Address,
}

/// `ROWS` rows of floats times one panel of floats, which is `VECTORS` vectors wide.
struct Floats<F, const ROWS: usize, const VECTORS: usize>(PhantomData<F>);

impl<F: MultiplyAdd, const ROWS: usize, const VECTORS: usize> Routine for Floats<F, ROWS, VECTORS> {
    type Arguments = FloatTile;

    #[inline(always)]
    unsafe fn run(&FloatTile { weights, rows, row_bytes, depth, totals }: &FloatTile) {
        // It takes about eight independent sums to hide the latency of a multiply-add.
        let sets = match ROWS * VECTORS {
            ..=2 => 4,
            3..=6 => 2,
            _ => 1,
        };
        let vector_bytes = F::LANES * size_of::<f32>();
        // SAFETY: the caller vouches for so many positions, and for the totals.
        unsafe {
            let mut sums = [[[F::zero(); VECTORS]; ROWS]; FLOAT_STEP];
            for first in (0..depth / FLOAT_STEP).map(|step| step * FLOAT_STEP) {
                for turn in 0..FLOAT_STEP {
                    let position = first + turn;
                    let mut lines = [F::zero(); VECTORS];
                    for (vector, to) in lines.iter_mut().enumerate() {
                        *to = F::load(weights.add(position * STEP_BYTES + vector * vector_bytes));
                    }
                    for (row, sums) in sums[turn % sets].iter_mut().enumerate() {
                        let value =
                            F::splat(rows.add(row * row_bytes + position * size_of::<f32>()));
                        for (sum, &lines) in sums.iter_mut().zip(&lines) {
                            *sum = sum.add_product(value, lines);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let to = totals.add(row * TOTALS_ROW_BYTES + vector * vector_bytes);
                    let mut total = F::load(to);
                    for set in &sums[..sets] {
                        total = total.add(set[row][vector]);
                    }
                    total.store(to);
                }
            }
        }
    }
}

type RoundedFunction = unsafe fn(&RoundedTile);

/// The micro-kernels for codes of one width.
#[derive(Clone, Copy)]
pub struct RoundedKernel {
    /// For one row, for two, and so on: the function, and how many panels it spans.
    pub by_rows: [(RoundedFunction, usize); TILE_ROWS],
    /// Whether rounded values are widened to 16 bits. A quad then has its even values first.
    pub has_wide_values: bool,
    /// [`Words::HAS_HALF_SUMS`].
    pub has_half_sums: bool,
    /// [`Words::SATURATES`].
    pub saturates: bool,
    /// [`Words::MAX_ROWS`].
    pub max_rows: usize,
    /// What its instruction takes from each code.
    pub code_offset: i32,
}

impl RoundedKernel {
    /// One or two rows have `WIDE` vectors, so that they have enough independent sums.
    pub const fn new<T, W, const BITS: usize, const WIDE: usize, const VECTORS: usize>() -> Self
    where
        T: TargetFeatures,
        W: Words,
    {
        let wide_panels = WIDE * W::LANES / PANEL_LINES;
        let panels = VECTORS * W::LANES / PANEL_LINES;
        Self {
            by_rows: [
                (T::enter::<Rounded<W, BITS, 1, WIDE>>, wide_panels),
                (T::enter::<Rounded<W, BITS, 2, WIDE>>, wide_panels),
                (T::enter::<Rounded<W, BITS, 3, VECTORS>>, panels),
                (T::enter::<Rounded<W, BITS, 4, VECTORS>>, panels),
                (T::enter::<Rounded<W, BITS, 5, VECTORS>>, panels),
                (T::enter::<Rounded<W, BITS, 6, VECTORS>>, panels),
            ],
            has_wide_values: W::PRODUCTS == 2,
            has_half_sums: W::HAS_HALF_SUMS,
            saturates: W::SATURATES,
            max_rows: W::MAX_ROWS,
            code_offset: W::OFFSET,
        }
    }
}

/// One instruction set's loops for quantized weights.
#[derive(Clone, Copy)]
pub struct WeightKernels {
    /// The micro-kernels for codes of 4 or 8 bits, on the instructions that this processor has.
    pub rounded: fn(usize) -> &'static RoundedKernel,
    /// For one row, for two, and so on.
    pub floats: [unsafe fn(&FloatTile); TILE_ROWS],
    pub add_outliers: unsafe fn(&OutlierProduct),
    pub transpose: unsafe fn(&Transposition),
    /// As [`expand::levels_to_floats`].
    pub levels_to_floats: unsafe fn(&LevelRun<'_>),
    /// Adds those floats times one row, at the address, to the 16 totals at the run's `to`; if that is quicker
    /// than storing them first.
    pub levels_times_row: Option<unsafe fn(&LevelRun<'_>, Address)>,
    /// As [`expand::levels_to_bytes`].
    pub levels_to_bytes: unsafe fn(&LevelRun<'_>),
}

impl WeightKernels {
    /// For target `T`, whose floats `F` take `VECTORS` to a panel, and which transposes words with `P`.
    pub const fn new<T: TargetFeatures, F: MultiplyAdd, const VECTORS: usize, P: Transpose>(
        rounded: fn(usize) -> &'static RoundedKernel,
    ) -> Self {
        assert!(VECTORS * F::LANES == PANEL_LINES && P::SIZE == WORD_BYTES);
        Self {
            rounded,
            floats: [
                T::enter::<Floats<F, 1, VECTORS>>,
                T::enter::<Floats<F, 2, VECTORS>>,
                T::enter::<Floats<F, 3, VECTORS>>,
                T::enter::<Floats<F, 4, VECTORS>>,
                T::enter::<Floats<F, 5, VECTORS>>,
                T::enter::<Floats<F, 6, VECTORS>>,
            ],
            add_outliers: T::enter::<AddOutliers>,
            transpose: T::enter::<TransposeWords<P>>,
            levels_to_floats: expand::levels_to_floats,
            levels_times_row: None,
            levels_to_bytes: expand::levels_to_bytes,
        }
    }
}
