//! The rows, made ready for the panels that they will meet.
//!
//! What would be costly to do to the weights is done to the rows: they are rotated if the weights were, and
//! put in the order of the codes. For integer arithmetic they are then rounded to bytes, with a scale for each
//! segment. The few values that stand far out of a row would spoil their segments, so they are listed as
//! *outliers* and multiplied as floats, as in LLM.int8(). No row's rounding depends on any other row.

use einstream_tensor::{LineCodes, LineFormat};

use super::micro::RoundedKernel;
use super::panel::{NIBBLE_SEGMENT, PanelLayout};
use crate::address::odd_lines;
use crate::isa::keep_turns_apart;

/// Values that are taken side by side. Every segment is a multiple of it.
const LANES: usize = 16;

/// An outlier is this many times the root mean square of the rest. One normal value in two million is.
const OUTLIER_RATIO: f32 = 5.0;

/// At most one value in the square of that ratio can be so large.
const VALUES_PER_POSSIBLE_OUTLIER: usize = 25;

/// Taking outliers away may reveal more. That is followed only while there are so few: each costs as much as
/// some 30 rounded values.
const VALUES_PER_REVEALED_OUTLIER: usize = 64;
const MAX_OUTLIER_ROUNDS: usize = 4;

/// Adding this to a small `f32` leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// What a micro-kernel needs to know of one segment of a rounded row.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct SegmentGrid {
    pub scale: f32,
    /// The sum of its values, which the weights' offsets multiply.
    pub sum: f32,
    /// What the integer sums start from, to make up for the codes being unsigned.
    pub first_sum: i32,
}

/// A value that was not rounded. A row's list ends at the first that is zero.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Outlier {
    pub position: u32,
    /// The segment that has that position.
    pub segment: u32,
    pub value: f32,
}

/// Where the parts of a prepared row lie. Its values come first, as floats or rounded.
#[derive(Clone, Copy)]
pub struct RowLayout {
    /// Bytes in a value.
    pub value_bytes: usize,
    /// The values that meet the weights' kept floats.
    pub kept_at: usize,
    pub grids_at: usize,
    outliers_at: usize,
    /// Where the room for the outliers ends.
    end: usize,
    pub bytes: usize,
}

impl RowLayout {
    /// For rows that `rounding` will multiply, or else for floats.
    pub fn new(panel: &PanelLayout, rounding: Option<&RoundedKernel>) -> Self {
        let (value_bytes, segments, outliers) = match rounding {
            Some(kernel) => (
                1 + usize::from(kernel.has_wide_values),
                panel.segments(),
                panel.depth / VALUES_PER_POSSIBLE_OUTLIER + 3,
            ),
            None => (size_of::<f32>(), 0, 0),
        };
        let kept_at = panel.depth * value_bytes;
        let grids_at = kept_at + panel.kept * size_of::<f32>();
        let outliers_at = grids_at + segments * size_of::<SegmentGrid>();
        let end = outliers_at + outliers * size_of::<Outlier>();
        Self { value_bytes, kept_at, grids_at, outliers_at, end, bytes: odd_lines(end) }
    }

    /// The outliers of a prepared row.
    #[inline(always)]
    pub fn outliers<'a>(&self, row: &'a [u8]) -> &'a [Outlier] {
        let room: &[Outlier] = bytemuck::cast_slice(&row[self.outliers_at..self.end]);
        &room[..room.iter().take_while(|outlier| outlier.value != 0.0).count()]
    }
}

/// Prepares rows for one tensor's panels.
pub struct RowMaker<'a> {
    pub format: &'a LineFormat,
    pub panel: PanelLayout,
    pub layout: RowLayout,
    pub rounding: Option<&'static RoundedKernel>,
}

impl RowMaker<'_> {
    /// Makes `row` of `values`, which zeros fill up to the panels' depth, and which are spoilt.
    #[inline(always)]
    pub fn make(&self, values: &mut [f32], row: &mut [u8]) {
        let RowLayout { kept_at, grids_at, outliers_at, end, .. } = self.layout;
        let kept: &mut [f32] = bytemuck::cast_slice_mut(&mut row[kept_at..grids_at]);
        kept.fill(0.0);
        for (to, &position) in kept.iter_mut().zip(&*self.format.kept) {
            *to = std::mem::take(&mut values[position]);
        }
        match &self.format.codes {
            LineCodes::Rotated(rotation) => (rotation.rotate)(values),
            LineCodes::Nibbles { is_alternating: true, .. } => put_even_first(values),
            _ => {}
        }
        let Some(kernel) = self.rounding else {
            return row[..kept_at].copy_from_slice(bytemuck::cast_slice(values));
        };

        let outliers: &mut [Outlier] = bytemuck::cast_slice_mut(&mut row[outliers_at..end]);
        outliers[0].value = 0.0;
        // Rotating has spread any outlier over its segment.
        if !matches!(self.format.codes, LineCodes::Rotated(_)) {
            take_outliers(values, self.panel.segment as u32, outliers);
        }
        let (rounded, rest) = row.split_at_mut(kept_at);
        let grid_bytes = self.panel.segments() * size_of::<SegmentGrid>();
        let grids: &mut [SegmentGrid] =
            bytemuck::cast_slice_mut(&mut rest[grids_at - kept_at..][..grid_bytes]);
        let segment = self.panel.segment;
        let segments =
            values.chunks(segment).zip(rounded.chunks_mut(segment * self.layout.value_bytes));
        for ((values, rounded), grid) in segments.zip(grids) {
            let (scale, sum) = round(values, rounded, kernel);
            let mut first_sum = (kernel.code_offset - self.panel.zero_code()) * sum;
            if kernel.has_half_sums {
                // Half goes into each of the two, neither of which can then overflow.
                first_sum = bytemuck::cast([(first_sum / 2) as i16; 2]);
            }
            *grid = SegmentGrid { scale, sum: scale * sum as f32, first_sum };
        }
    }
}

/// Gives each segment the order in which the halves of its bytes are taken.
#[inline(always)]
fn put_even_first(values: &mut [f32]) {
    const HALF: usize = NIBBLE_SEGMENT / 2;
    for segment in values.as_chunks_mut::<NIBBLE_SEGMENT>().0 {
        let old = *segment;
        for pair in 0..HALF {
            segment[pair] = old[2 * pair];
            segment[HALF + pair] = old[2 * pair + 1];
        }
        keep_turns_apart();
    }
}

/// The largest absolute value, or NaN if there is one.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    // Absolute values order as their bits do, with NaN last.
    let mut most = [0; LANES];
    for run in values.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            most[lane] = most[lane].max(run[lane].abs().to_bits());
        }
        keep_turns_apart();
    }
    f32::from_bits(most.into_iter().fold(0, u32::max))
}

/// The root mean square of those `values` that are at most `limit` in size, and how many are not.
#[inline(always)]
fn spread_within(values: &[f32], limit: f32) -> (f32, usize) {
    // Keeps the squares in range.
    let gain = 1.0 / limit;
    let mut squares = [0.0; LANES];
    let mut beyond = [0; LANES];
    for run in values.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            let is_beyond = run[lane].abs() > limit;
            let value = if is_beyond { 0.0 } else { run[lane] * gain };
            squares[lane] += value * value;
            beyond[lane] += u32::from(is_beyond);
        }
        keep_turns_apart();
    }
    let mean_square = squares.iter().sum::<f32>() / values.len() as f32;
    (limit * mean_square.sqrt(), beyond.iter().sum::<u32>() as usize)
}

/// Moves the values that stand out into `outliers`, and leaves zeros.
#[inline(always)]
fn take_outliers(values: &mut [f32], segment_len: u32, outliers: &mut [Outlier]) {
    let top = largest(values);
    if !top.is_normal() {
        return;
    }
    let (mut spread, _) = spread_within(values, top);
    let mut limit = top;
    let mut most = outliers.len() - 1;
    for _ in 0..MAX_OUTLIER_ROUNDS {
        let lower = OUTLIER_RATIO * spread;
        if !(lower.is_normal() && lower < 0.9 * limit) {
            break;
        }
        let (rest_spread, count) = spread_within(values, lower);
        if count > most {
            break;
        }
        limit = lower;
        spread = rest_spread;
        most = most.min(values.len() / VALUES_PER_REVEALED_OUTLIER + 2);
    }
    if limit == top {
        return;
    }
    let mut count = 0;
    for (number, run) in values.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        if run.iter().fold(false, |any, value| any | (value.abs() > limit)) {
            for (lane, value) in run.iter_mut().enumerate().filter(|(_, value)| value.abs() > limit)
            {
                let position = (number * LANES + lane) as u32;
                let segment = position / segment_len;
                outliers[count] = Outlier { position, segment, value: std::mem::take(value) };
                count += 1;
            }
        }
    }
    outliers[count].value = 0.0;
}

/// Half of the largest absolute value, or of the largest sum of an even value and the next if that is more.
#[inline(always)]
fn half_of_largest_pair(values: &[f32]) -> f32 {
    let mut most = [0; LANES];
    for run in values.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            let half = 0.5 * run[lane];
            let pair = half + 0.5 * run[lane ^ 1];
            most[lane] = most[lane].max(half.abs().to_bits()).max(pair.abs().to_bits());
        }
        keep_turns_apart();
    }
    f32::from_bits(most.into_iter().fold(0, u32::max))
}

/// Rounds a segment so that its largest value becomes ±127. For a kernel that saturates, so does its largest
/// pair, which then cannot make more than 255 × 128 of any codes. That costs normal values a third of a bit.
///
/// Returns its scale, which is not finite if a value is not, and the sum of the integers.
#[inline(always)]
fn round(values: &[f32], rounded: &mut [u8], kernel: &RoundedKernel) -> (f32, i32) {
    /// The gain for values under this might overflow, so they are first multiplied by its inverse.
    const TINY: f32 = 1.0 / 18_446_744_073_709_551_616.0;
    let (top, level) = if kernel.saturates {
        (half_of_largest_pair(values), 63.5)
    } else {
        (largest(values), 127.0)
    };
    let lift = if top < TINY { 1.0 / TINY } else { 1.0 };
    let gain = if top > 0.0 { level / (top * lift) } else { 0.0 };
    let mut sums = [0; LANES];
    for (number, run) in values.as_chunks::<LANES>().0.iter().enumerate() {
        let mut integers = [0; LANES];
        for lane in 0..LANES {
            integers[lane] = i32::from((run[lane] * lift * gain + ROUNDER).to_bits() as i8);
            sums[lane] += integers[lane];
        }
        if kernel.has_wide_values {
            let mut ordered = [0; LANES];
            for lane in 0..LANES {
                ordered[lane] = integers[lane / 4 * 4 + [0, 2, 1, 3][lane % 4]] as i16;
            }
            rounded.as_chunks_mut::<{ 2 * LANES }>().0[number] = bytemuck::cast(ordered);
        } else {
            rounded.as_chunks_mut::<LANES>().0[number] = integers.map(|integer| integer as u8);
        }
        keep_turns_apart();
    }
    (top / level, sums.into_iter().sum())
}
