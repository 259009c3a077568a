//! 3 × 3 filters by Winograd's F(2 × 2, 3 × 3): 16 products for four pixels, in place of 36. It is
//! for processors that multiply bytes as 16-bit integers anyway, where the transforms fit.
//!
//! The filters' transform is doubled along each axis to keep it whole, so sums come out four times
//! too large. They may wrap on the way, and are still exact if that fits 32 bits in the end.

#![allow(clippy::needless_range_loop, reason = "loops of constant length become vectors")]

use std::ops::Range;

use super::planes::{Planes, Windows};
use super::strip::{ROWS, Strip};
use super::{Convolution, MAX_FILTER_LEN, Pass};
use crate::InstructionSet;
use crate::address::{Address, CACHE_LINE};
use crate::context::Context;
use crate::isa::WORD_BYTES;

/// Products for a tile of 2 × 2 pixels.
pub const POINTS: usize = 16;

/// Tiles that are multiplied at a time: the width of the kernel.
pub const TILES: usize = 16;

/// Tiles that are transformed at a time.
const RUN: usize = 8;

/// The windows to take, if the transforms repay themselves.
pub fn windows(convolution: &Convolution<'_>) -> Option<Windows> {
    let [filters, channels, height, width] = convolution.filters.shape;
    let applies = [height, width] == [3; 2]
        && [convolution.stride, convolution.dilation] == [[1; 2]; 2]
        && (16..=MAX_FILTER_LEN / 36).contains(&channels)
        && filters * channels / convolution.shape[0] >= 16
        && convolution.output[0] * convolution.output[1] >= 32;
    applies.then(|| Windows {
        taps: [4; 2],
        stride: [2; 2],
        dilation: [1; 2],
        count: convolution.output.map(|extent| extent.div_ceil(2)),
    })
}

/// The transform of nine taps.
pub fn of_filter(taps: &[i16]) -> [i32; POINTS] {
    let along = |[a, b, c]: [i32; 3]| [2 * a, a + b + c, a - b + c, 2 * c];
    let lines = [0, 1, 2].map(|y| along([0, 1, 2].map(|x| taps[3 * y + x].into())));
    let columns = [0, 1, 2, 3].map(|x| along(lines.map(|line| line[x])));
    std::array::from_fn(|point| columns[point % 4][point / 4])
}

/// `f` of each two elements.
#[inline(always)]
fn each<T: Copy, const N: usize>(mut a: [T; N], b: [T; N], f: impl Fn(T, T) -> T) -> [T; N] {
    for i in 0..N {
        a[i] = f(a[i], b[i]);
    }
    a
}

/// Transforms a run of tiles, whose pixels are at `taps` of `layer`, into every `step`th of `into`.
#[inline(always)]
fn transform_in(layer: &[u32], taps: &[usize], into: &mut [u32], step: usize) {
    type Pairs = [i16; 2 * RUN];
    #[inline(always)]
    fn along([a, b, c, d]: [Pairs; 4]) -> [Pairs; 4] {
        [
            each(a, c, i16::wrapping_sub),
            each(b, c, i16::wrapping_add),
            each(c, b, i16::wrapping_sub),
            each(b, d, i16::wrapping_sub),
        ]
    }
    let mut lines = [[[0; 2 * RUN]; 4]; 4];
    for y in 0..4 {
        for x in 0..4 {
            lines[y][x] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(
                &layer[taps[4 * y + x]..][..RUN],
            ));
        }
        lines[y] = along(lines[y]);
    }
    for x in 0..4 {
        let column = along([lines[0][x], lines[1][x], lines[2][x], lines[3][x]]);
        for y in 0..4 {
            into[(4 * y + x) * step..][..RUN]
                .copy_from_slice(&bytemuck::cast::<Pairs, [u32; RUN]>(column[y]));
        }
    }
}

/// The two lines of pixels of all the tiles, from their sums at every `step`th of `sums`.
#[inline(always)]
fn transform_out(
    sums: &[i32],
    step: usize,
    [scale, image_scale, bias]: [f64; 3],
) -> [[f32; 2 * TILES]; 2] {
    type Sums = [i32; TILES];
    #[inline(always)]
    fn along([a, b, c, d]: [Sums; 4]) -> [Sums; 2] {
        [
            each(each(a, b, i32::wrapping_add), c, i32::wrapping_add),
            each(each(b, c, i32::wrapping_sub), d, i32::wrapping_sub),
        ]
    }
    let mut columns = [[[0; TILES]; 2]; 4];
    let mut lines = [[0.0; 2 * TILES]; 2];
    for x in 0..4 {
        let mut points = [[0; TILES]; 4];
        for y in 0..4 {
            points[y].copy_from_slice(&sums[(4 * y + x) * step..][..TILES]);
        }
        columns[x] = along(points);
    }
    for y in 0..2 {
        let pixels = std::hint::black_box(along([
            columns[0][y],
            columns[1][y],
            columns[2][y],
            columns[3][y],
        ]));
        for at in 0..2 * TILES {
            lines[y][at] =
                (f64::from(pixels[at % 2][at / 2] >> 2) * scale * image_scale + bias) as f32;
        }
    }
    lines
}

/// Words from the transformed tiles of one point to those of the next. There is a layer to spare,
/// because the transform writes whole runs.
fn point_len(planes: &Planes) -> usize {
    (planes.layers + 1) * TILES
}

/// Words for one thread's tiles and sums, with room to begin on a cache line.
fn thread_len(planes: &Planes) -> usize {
    POINTS * (point_len(planes) + ROWS * TILES) + CACHE_LINE / WORD_BYTES
}

/// The most that [`run`] allocates, the transformed filters included.
pub fn allocated_bytes(convolution: &Convolution<'_>, planes: &Planes, threads: usize) -> usize {
    let filter_len = convolution.filters.shape[0].next_multiple_of(ROWS) * POINTS * planes.layers;
    WORD_BYTES * (filter_len + threads * thread_len(planes))
}

/// The tiles of a panel that lie side by side in one line of tiles.
struct TileRun {
    /// The line of tiles in the image.
    line: usize,
    /// The first tile's place in that line.
    x: usize,
    /// Its place in the panel.
    in_panel: usize,
    count: usize,
}

/// Cuts the `tiles` of an image, which has `across` in a line, at the ends of lines.
fn tile_runs(tiles: Range<usize>, across: usize) -> Vec<TileRun> {
    let lines = tiles.start / across..tiles.end.div_ceil(across);
    let run = |line: usize| {
        let start = tiles.start.max(line * across);
        let end = tiles.end.min((line + 1) * across);
        TileRun { line, x: start % across, in_panel: start - tiles.start, count: end - start }
    };
    lines.map(run).collect()
}

/// Transforms a panel of tiles, from the planes of one group of one image into `tiles`.
#[inline(always)]
fn transform_panel(
    planes: &Planes,
    group: &[u32],
    taps: &[usize],
    runs: &[TileRun],
    tiles: &mut [u32],
) {
    for layer in 0..planes.layers {
        let pixels = &group[layer * planes.layer_len()..];
        // A run may write past its end, where the next one or the next layer follows.
        for run in runs {
            for done in (0..run.count).step_by(RUN) {
                let from = &pixels[run.line * planes.pitch + run.x + done..];
                let into = &mut tiles[layer * TILES + run.in_panel + done..];
                transform_in(from, taps, into, point_len(planes));
            }
        }
    }
}

/// Copies the pixels of a panel's tiles into the output image at `image`.
///
/// # Safety
/// The image must have `height` lines of `width` pixels, and these tiles be this thread's alone.
#[inline(always)]
unsafe fn store_tiles(
    lines: &[[f32; 2 * TILES]; 2],
    runs: &[TileRun],
    image: Address,
    [height, width]: [usize; 2],
) {
    for run in runs {
        for y in (0..2).filter(|y| 2 * run.line + y < height) {
            let pixels = &lines[y][2 * run.in_panel..][..(2 * run.count).min(width - 2 * run.x)];
            let to = image.0.cast::<f32>().wrapping_add((2 * run.line + y) * width + 2 * run.x);
            // SAFETY: the pixels were cut to one line of the image.
            unsafe { to.copy_from_nonoverlapping(pixels.as_ptr(), pixels.len()) };
        }
    }
}

/// Computes `pass` on the kernel `multiply`.
///
/// # Safety
/// As for [`super::direct::run`].
pub unsafe fn run(
    pass: &Pass<'_>,
    multiply: unsafe fn(&Strip),
    set: InstructionSet,
    mut context: Context<'_>,
) {
    let Pass { convolution, planes, .. } = *pass;
    let filters = convolution.filters;
    let packed = filters.transformed();
    assert!(
        packed.pitch == POINTS * planes.layers * ROWS,
        "the filters changed their shape after they were packed"
    );
    let taps = planes.taps();
    let groups = convolution.groups();
    let group_filters = filters.shape[0] / groups;
    let image_bytes = convolution.output[0] * convolution.output[1] * size_of::<f32>();
    let [down, across] = planes.windows.count;
    let image_panels = (down * across).div_ceil(TILES);
    let panels = pass.grids.len() * groups * image_panels;
    // Threads share out the filters too if there are few panels, and each transforms its own.
    let parts = if context.threads() > 1 {
        (2 * context.threads()).div_ceil(panels).min(context.threads())
    } else {
        1
    };
    let part_filters = group_filters.div_ceil(parts).next_multiple_of(ROWS);

    context.share(panels * parts, |_, queue| {
        // The tiles begin on a cache line, so that no vector straddles two.
        let mut memory = vec![0u32; thread_len(planes)];
        let skip = memory.as_ptr().align_offset(CACHE_LINE);
        let (tiles, sums) = memory[skip..].split_at_mut(POINTS * point_len(planes));
        let sums: &mut [i32] = bytemuck::cast_slice_mut(sums);
        while let Some(item) = queue.take_one() {
            // Groups are counted on through the images of the pass.
            let group = item / parts / image_panels;
            let first_tile = item / parts % image_panels * TILES;
            let end_tile = (down * across).min(first_tile + TILES);
            let runs = tile_runs(first_tile..end_tile, across);
            let group_planes = &pass.laid_out[group * planes.layers * planes.layer_len()..];
            set.vectorised(
                #[inline(always)]
                || transform_panel(planes, group_planes, &taps, &runs, tiles),
            );

            let base = group % groups * group_filters;
            let first_filter = base + item % parts * part_filters;
            let end_filter = (base + group_filters).min(first_filter + part_filters);
            for strip in first_filter / ROWS..end_filter.div_ceil(ROWS) {
                let arrays = Strip {
                    depth: planes.layers,
                    filters: Address::of(&packed.words[strip * packed.pitch..][..packed.pitch]),
                    tiles: Address::of(tiles),
                    point_bytes: WORD_BYTES * point_len(planes),
                    count: end_tile - first_tile,
                    sums: Address::of_mut(sums),
                };
                // SAFETY: one strip of the filters, and this thread's own tiles and sums.
                unsafe { multiply(&arrays) };
                set.vectorised(
                    #[inline(always)]
                    || {
                        for filter in
                            first_filter.max(strip * ROWS)..end_filter.min((strip + 1) * ROWS)
                        {
                            let scales = [
                                filters.scales[filter],
                                pass.grids[group / groups].scale,
                                convolution.bias_of(filter),
                            ];
                            let lines =
                                transform_out(&sums[filter % ROWS * TILES..], ROWS * TILES, scales);
                            let image = pass
                                .output
                                .add((group * group_filters + filter - base) * image_bytes);
                            // SAFETY: one of the pass's output images. The queue gives these tiles
                            // of it to this thread alone.
                            unsafe { store_tiles(&lines, &runs, image, convolution.output) };
                        }
                    },
                );
            }
        }
    });
}
