//! 3 × 3 filters by Winograd's F(2 × 2, 3 × 3): 16 products for four pixels, in place of 36. It is
//! for processors that multiply bytes as 16-bit integers anyway, where the transforms fit.
//!
//! The filters' transform is doubled along each axis to keep it whole, so sums come out four times
//! too large. They may wrap on the way, and are still exact if that fits 32 bits in the end.

#![allow(clippy::needless_range_loop, reason = "loops of constant length become vectors")]

use super::planes::Windows;
use super::strip::{ROWS, Strip};
use super::{Convolution, MAX_FILTER_LEN, Pass};
use crate::InstructionSet;
use crate::crew::{Address, Crew, LINE};

/// Products for a tile of 2 × 2 pixels.
pub const POINTS: usize = 16;

/// Tiles that are multiplied at a time: the width of the kernel.
pub const TILES: usize = 16;

/// Tiles that are transformed at a time.
const RUN: usize = 8;

/// The windows to take, if the transforms repay themselves.
pub fn windows(job: &Convolution<'_>) -> Option<Windows> {
    let [filters, channels, height, width] = job.filters.shape;
    let applies = [height, width] == [3; 2]
        && [job.stride, job.dilation] == [[1; 2]; 2]
        && (16..=MAX_FILTER_LEN / 36).contains(&channels)
        && filters * channels / job.shape[0] >= 16
        && job.output[0] * job.output[1] >= 32;
    applies.then(|| Windows {
        taps: [4; 2],
        stride: [2; 2],
        dilation: [1; 2],
        count: job.output.map(|extent| extent.div_ceil(2)),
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
    let (mut columns, mut lines) = ([[[0; TILES]; 2]; 4], [[0.0; 2 * TILES]; 2]);
    for x in 0..4 {
        let mut own = [[0; TILES]; 4];
        for y in 0..4 {
            own[y].copy_from_slice(&sums[(4 * y + x) * step..][..TILES]);
        }
        columns[x] = along(own);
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

/// Runs `pass` on the kernel `multiply`.
pub fn run(pass: &Pass<'_>, multiply: unsafe fn(&Strip), set: InstructionSet, crew: Crew<'_>) {
    let &Pass { job, planes, .. } = pass;
    let (filters, packed, taps) = (job.filters, job.filters.transformed(), &planes.taps());
    let (groups, [height, width], [down, across]) =
        (job.groups(), job.output, planes.windows.count);
    let (rows, panels) =
        (filters.shape[0] / groups, pass.grids.len() * groups * (down * across).div_ceil(TILES));
    // Threads share out the filters too if there are few panels, and each transforms its own.
    let parts =
        if crew.threads > 1 { (2 * crew.threads).div_ceil(panels).min(crew.threads) } else { 1 };
    let (part_rows, panel_len) =
        (rows.div_ceil(parts).next_multiple_of(ROWS), (planes.layers + 1) * TILES);
    crew.share(panels * parts, |_, queue| {
        // With room to begin on a cache line, so that no vector straddles two.
        let mut memory = vec![0u32; POINTS * (panel_len + ROWS * TILES) + LINE / 4];
        let skip = memory.as_ptr().align_offset(LINE);
        let (tiles, sums) = memory[skip..].split_at_mut(POINTS * panel_len);
        let sums: &mut [i32] = bytemuck::cast_slice_mut(sums);
        while let Some(item) = queue.take(1) {
            let each = (down * across).div_ceil(TILES);
            let (number, first) = (item.start / parts / each, item.start / parts % each * TILES);
            // The tiles by line: that, the first across it, the first in the panel, and how many.
            let end = (down * across).min(first + TILES);
            let runs: Vec<[usize; 4]> = (first / across..end.div_ceil(across))
                .map(|line| (line, first.max(line * across), end.min((line + 1) * across)))
                .map(|(line, start, end)| [line, start % across, start - first, end - start])
                .collect();
            set.vectorised(
                #[inline(always)]
                || {
                    for layer in 0..planes.layers {
                        let own =
                            &pass.laid_out[(number * planes.layers + layer) * planes.layer_len()..];
                        // A run may write past its end, where the next one or the next layer follows.
                        for &[line, x, at, count] in &runs {
                            for done in (0..count).step_by(RUN) {
                                transform_in(
                                    &own[line * planes.pitch + x + done..],
                                    taps,
                                    &mut tiles[layer * TILES + at + done..],
                                    panel_len,
                                );
                            }
                        }
                    }
                },
            );
            let (base, part) = (number % groups * rows, item.start % parts);
            let own = base + part * part_rows..base + rows.min((part + 1) * part_rows);
            for strip in own.start / ROWS..own.end.div_ceil(ROWS) {
                let words = &packed.words[strip * packed.pitch..][..packed.pitch];
                let arrays = Strip {
                    depth: planes.layers,
                    filters: Address(words.as_ptr().cast_mut().cast()),
                    tiles: Address(tiles.as_mut_ptr().cast()),
                    point_bytes: 4 * panel_len,
                    count: end - first,
                    sums: Address(sums.as_mut_ptr().cast()),
                };
                // SAFETY: one strip of the filters, and this thread's own tiles and sums.
                unsafe { multiply(&arrays) };
                set.vectorised(
                    #[inline(always)]
                    || {
                        for filter in own.start.max(strip * ROWS)..own.end.min((strip + 1) * ROWS) {
                            let scales = [
                                filters.scales[filter],
                                pass.grids[number / groups].scale,
                                job.bias_of(filter),
                            ];
                            let lines =
                                transform_out(&sums[filter % ROWS * TILES..], ROWS * TILES, scales);
                            let image = pass
                                .output
                                .0
                                .cast::<f32>()
                                .wrapping_add((number * rows + filter - base) * height * width);
                            for &[line, x, at, count] in &runs {
                                for y in (0..2).filter(|y| 2 * line + y < height) {
                                    let pixels =
                                        &lines[y][2 * at..][..(2 * count).min(width - 2 * x)];
                                    // SAFETY: pixels of one line of one output image, whose tiles go to one thread.
                                    unsafe {
                                        image
                                            .add((2 * line + y) * width + 2 * x)
                                            .copy_from_nonoverlapping(pixels.as_ptr(), pixels.len())
                                    };
                                }
                            }
                        }
                    },
                );
            }
        }
    });
}
