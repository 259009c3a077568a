//! From the codes of a panel to floats, and from rotated codes to plain bytes.

use std::ops::Range;

use einstream_tensor::Rotation;

use super::panel::{MAX_SEGMENT, PANEL_LINES, PanelLayout, STEP_BYTES, STRIP_PANELS, WORD_BYTES};
use super::rows::Outlier;
use crate::address::{Address, read, write};
use crate::isa::{Kernels, Routine, keep_turns_apart, prefetch};

/// One number for each line of a panel.
pub type Across = [f32; PANEL_LINES];

/// The most sizes in a table.
const MAX_SIZES: usize = 128;

/// Sizes that one byte shuffle can look up.
const PAGE_SIZES: usize = 16;

/// How far ahead codes are asked for.
const PREFETCH_BYTES: usize = 2048;

/// The scale and the offset of each line in one segment.
#[derive(Clone, Copy)]
struct Grids {
    scales: Across,
    offsets: Across,
}

impl Grids {
    /// # Safety
    /// `panel` must have `layout`, and that the segment.
    #[inline(always)]
    unsafe fn of(layout: &PanelLayout, panel: Address, segment: usize) -> Self {
        // SAFETY: passed on to the caller.
        let at = |start: usize| unsafe { read(panel.add(start + segment * STEP_BYTES), 0) };
        Self { scales: at(0), offsets: layout.offsets_at.map_or([0.0; PANEL_LINES], at) }
    }

    /// The weights that the field of `BITS` at `shift` in each of `words` stands for.
    #[inline(always)]
    fn weights<const BITS: u32>(&self, words: &[u32; PANEL_LINES], shift: u32) -> Across {
        let mut weights = [0.0; PANEL_LINES];
        for line in 0..PANEL_LINES {
            let level = (words[line] >> shift & ((1 << BITS) - 1)) as i32 - (1 << (BITS - 1));
            weights[line] = level as f32 * self.scales[line] + self.offsets[line];
        }
        weights
    }
}

/// The values of one row that were not rounded, and the strip of integer codes that they multiply.
pub struct OutlierProduct {
    pub layout: PanelLayout,
    pub panels: Address,
    /// So many [`Outlier`]s, which lie within the panels' depth.
    pub outliers: Address,
    pub count: usize,
    /// What the products are added to: a number for each line of the strip.
    pub totals: Address,
}

/// Does an [`OutlierProduct`].
pub struct AddOutliers;

impl AddOutliers {
    #[inline(always)]
    unsafe fn with_codes_of<const BITS: u32>(product: &OutlierProduct) {
        let &OutlierProduct { layout, panels, outliers, count, totals } = product;
        // SAFETY: the caller vouches for the strip, the outliers and the totals.
        unsafe {
            for number in 0..STRIP_PANELS {
                let panel = panels.add(number * layout.bytes);
                let totals = totals.add(number * STEP_BYTES);
                let mut sums: Across = read(totals, 0);
                for index in 0..count {
                    let [Outlier { position, segment, value }] = read(outliers, index);
                    // Four bits share a byte with those of the other half of their segment.
                    let (byte, half) = if BITS == 8 {
                        (position, 0)
                    } else {
                        (16 * segment + position % 16, position / 16 % 2)
                    };
                    let step = layout.codes_at + byte as usize / WORD_BYTES * STEP_BYTES;
                    let shift = 8 * (byte % WORD_BYTES as u32) + 4 * half;
                    let grids = Grids::of(&layout, panel, segment as usize);
                    let weights = grids.weights::<BITS>(&read(panel.add(step), 0), shift);
                    for line in 0..PANEL_LINES {
                        sums[line] += value * weights[line];
                    }
                    keep_turns_apart();
                }
                write(totals, 0, sums);
            }
        }
    }
}

impl Routine for AddOutliers {
    type Arguments = OutlierProduct;

    #[inline(always)]
    unsafe fn run(product: &OutlierProduct) {
        // SAFETY: passed on to the caller.
        unsafe {
            match product.layout.bits {
                8 => Self::with_codes_of::<8>(product),
                _ => Self::with_codes_of::<4>(product),
            }
        }
    }
}

/// Expands `segments` of a panel of integer codes into an [`Across`] for each position.
///
/// # Safety
/// `panel` must have `layout`, and that the segments. `to` must have room.
#[inline(always)]
pub unsafe fn integers_to_floats(
    layout: &PanelLayout,
    panel: Address,
    segments: Range<usize>,
    mut to: Address,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        for segment in segments {
            let grids = Grids::of(layout, panel, segment);
            let positions = layout.positions(segment..segment + 1);
            let codes = panel.add(layout.codes_from(positions.start));
            for step in 0..positions.len() * layout.bits / 32 {
                let from = codes.add(step * STEP_BYTES);
                prefetch(from.add(PREFETCH_BYTES));
                let words = read(from, 0);
                for byte in 0..WORD_BYTES {
                    let to = to.add((step * WORD_BYTES + byte) * STEP_BYTES);
                    let shift = 8 * byte as u32;
                    if layout.bits == 8 {
                        write(to, 0, grids.weights::<8>(&words, shift));
                    } else {
                        write(to, 0, grids.weights::<4>(&words, shift));
                        write(to.add(16 * STEP_BYTES), 0, grids.weights::<4>(&words, shift + 4));
                    }
                    keep_turns_apart();
                }
            }
            to = to.add(positions.len() * STEP_BYTES);
        }
    }
}

/// The sizes that rotated codes of one width pick from.
pub struct LevelTable {
    pub floats: [f32; MAX_SIZES],
    /// The same, rounded to at most 127.
    bytes: [u8; MAX_SIZES],
    /// For byte shuffles: by page of 16 sizes, the four bytes of the floats and then `bytes`. Each is
    /// the exclusive or of its page and the one before, so that those up to any page combine to give that.
    pub pages: [[[u8; PAGE_SIZES]; 5]; MAX_SIZES / PAGE_SIZES],
    pub page_count: usize,
}

impl LevelTable {
    fn new(sizes: &[f32], step: f32) -> Self {
        let mut table = Self {
            floats: [0.0; MAX_SIZES],
            bytes: [0; MAX_SIZES],
            pages: Default::default(),
            page_count: sizes.len().div_ceil(PAGE_SIZES),
        };
        for (index, &size) in sizes.iter().enumerate() {
            table.floats[index] = size;
            table.bytes[index] = (size / step + 0.5) as u8;
            let planes = |index: usize| {
                let [a, b, c, d] = table.floats[index].to_le_bytes();
                [a, b, c, d, table.bytes[index]]
            };
            let before = index.checked_sub(PAGE_SIZES).map_or([0; 5], planes);
            for (plane, byte) in planes(index).into_iter().enumerate() {
                table.pages[index / PAGE_SIZES][plane][index % PAGE_SIZES] = byte ^ before[plane];
            }
        }
        table
    }
}

/// Steps of rotated codes that have one table.
pub struct LevelRun<'a> {
    pub table: &'a LevelTable,
    pub codes: Address,
    pub steps: usize,
    /// One for each line.
    pub scales: Address,
    pub to: Address,
}

/// Writes the levels times their scales, an [`Across`] for each position.
///
/// # Safety
/// The addresses must be good for so many steps.
pub unsafe fn levels_to_floats(run: &LevelRun<'_>) {
    // SAFETY: passed on to the caller.
    unsafe {
        let scales: Across = read(run.scales, 0);
        for step in 0..run.steps {
            let codes: [u8; STEP_BYTES] = read(run.codes.add(step * STEP_BYTES), 0);
            for byte in 0..WORD_BYTES {
                let weights: Across = std::array::from_fn(|line| {
                    let code = codes[line * WORD_BYTES + byte];
                    let size = run.table.floats[usize::from(code & 0x7f)];
                    f32::from_bits(size.to_bits() | u32::from(code & 0x80) << 24) * scales[line]
                });
                write(run.to.add((step * WORD_BYTES + byte) * STEP_BYTES), 0, weights);
            }
        }
    }
}

/// Writes steps of the rounded levels, plus 128. It may write over the codes.
///
/// # Safety
/// The addresses must be good for so many steps.
pub unsafe fn levels_to_bytes(run: &LevelRun<'_>) {
    for step in 0..run.steps {
        // SAFETY: passed on to the caller.
        let codes: [u8; STEP_BYTES] = unsafe { read(run.codes.add(step * STEP_BYTES), 0) };
        let bytes = codes.map(|code| {
            let size = run.table.bytes[usize::from(code & 0x7f)];
            if code & 0x80 == 0 { 128 + size } else { 128 - size }
        });
        // SAFETY: as above.
        unsafe { write(run.to.add(step * STEP_BYTES), 0, bytes) };
    }
}

/// What decodes the panels of a rotated tensor.
pub struct Levels<'a> {
    rotation: &'a Rotation,
    wide: LevelTable,
    narrow: LevelTable,
    /// What one stands for among the rounded levels.
    step: f32,
}

impl<'a> Levels<'a> {
    pub fn new(rotation: &'a Rotation) -> Self {
        let sizes = rotation.wide_sizes.iter().chain(&rotation.narrow_sizes);
        let step = sizes.copied().fold(0.0, f32::max) / 127.0;
        let wide = LevelTable::new(&rotation.wide_sizes, step);
        Self { rotation, wide, narrow: LevelTable::new(&rotation.narrow_sizes, step), step }
    }

    /// The two runs of a segment. They write from `to` on, `growth` times as many bytes as they read.
    fn runs(
        &self,
        layout: &PanelLayout,
        panel: Address,
        segment: usize,
        to: Address,
        growth: usize,
    ) -> [LevelRun<'_>; 2] {
        let positions = layout.positions(segment..segment + 1);
        let is_whole = positions.len() == MAX_SEGMENT;
        let wide_len = if is_whole { self.rotation.wide_len } else { self.rotation.last_wide_len };
        let wide_len = wide_len.min(positions.len());
        let run = |table, within: Range<usize>| LevelRun {
            table,
            codes: panel.add(layout.codes_from(positions.start + within.start)),
            steps: within.len() / WORD_BYTES,
            scales: panel.add(segment * STEP_BYTES),
            to: to.add(within.start * PANEL_LINES * growth),
        };
        [run(&self.wide, 0..wide_len), run(&self.narrow, wide_len..positions.len())]
    }

    /// Expands one segment into an [`Across`] for each position.
    ///
    /// # Safety
    /// The kernels must be detected, `panel` have `layout`, and `to` have room.
    pub unsafe fn to_floats(
        &self,
        kernels: &Kernels,
        layout: &PanelLayout,
        panel: Address,
        segment: usize,
        to: Address,
    ) {
        for run in self.runs(layout, panel, segment, to, size_of::<f32>()) {
            // SAFETY: passed on to the caller.
            unsafe { (kernels.weights.levels_to_floats)(&run) };
        }
    }

    /// Adds one segment times `row` to 16 `totals`, if the kernels have a loop for that. Returns whether they do.
    ///
    /// # Safety
    /// The kernels must be detected, `panel` have `layout`, and `row` be a float for each position of the segment.
    pub unsafe fn add_product(
        &self,
        kernels: &Kernels,
        layout: &PanelLayout,
        panel: Address,
        segment: usize,
        [mut row, totals]: [Address; 2],
    ) -> bool {
        let Some(levels_times_row) = kernels.weights.levels_times_row else { return false };
        for run in self.runs(layout, panel, segment, totals, 0) {
            // SAFETY: passed on to the caller.
            unsafe { levels_times_row(&run, row) };
            row = row.add(run.steps * WORD_BYTES * size_of::<f32>());
        }
        true
    }

    /// Makes `to` a panel of plain bytes with nearly the weights of `panel`. It may be the same panel.
    ///
    /// # Safety
    /// The kernels must be detected, and both panels have `layout`.
    pub unsafe fn to_bytes(
        &self,
        kernels: &Kernels,
        layout: &PanelLayout,
        panel: Address,
        to: Address,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            for segment in 0..layout.segments() {
                let scales: Across = read(panel.add(segment * STEP_BYTES), 0);
                write(to.add(segment * STEP_BYTES), 0, scales.map(|scale| scale * self.step));
                let codes = to.add(layout.codes_from(segment * layout.segment));
                for run in self.runs(layout, panel, segment, codes, 1) {
                    (kernels.weights.levels_to_bytes)(&run);
                }
            }
            let kept_bytes = layout.bytes - layout.kept_at;
            to.add(layout.kept_at).0.copy_from(panel.add(layout.kept_at).0, kept_bytes);
        }
    }
}
