//! Images as planes of words, each of two or four channels, with their padding and with one plane
//! for each phase of the stride. Every tap of a filter then sees the output pixels of a line as
//! one run of a plane.

use einstream_tensor::Grid;

use super::Convolution;
use super::filters::place;
use crate::isa::WordFormat;

/// The windows that are taken of an image. Each pair is for height and width.
#[derive(Clone, Copy)]
pub struct Windows {
    pub taps: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub count: [usize; 2],
}

/// How the images lie as planes.
pub struct Planes {
    pub words: WordFormat,
    /// Words of channels in a group of the convolution.
    pub layers: usize,
    pub windows: Windows,
    /// The phases of the stride that some tap uses, down and across.
    phases: [Vec<usize>; 2],
    lines: usize,
    pub pitch: usize,
    /// Words in a plane.
    len: usize,
}

impl Planes {
    pub fn new(convolution: &Convolution<'_>, windows: Windows, words: WordFormat) -> Self {
        let Windows { stride, dilation, count, .. } = windows;
        let taps = |axis: usize| (0..windows.taps[axis]).map(move |tap| tap * dilation[axis]);
        let [lines, mut pitch] =
            [0, 1].map(|axis| count[axis] + taps(axis).max().unwrap_or(0) / stride[axis]);
        if stride[1] == 1 {
            // One line's padding on the right is the next one's on the left.
            pitch = count[1].max(convolution.shape[2] + convolution.padding[1]);
        }
        let phases = [0, 1].map(|axis| {
            let mut phases: Vec<usize> = taps(axis).map(|at| at % stride[axis]).collect();
            phases.sort_unstable();
            phases.dedup();
            phases
        });
        let layers = convolution.filters.shape[1].div_ceil(words.indices_per_word());
        Self {
            words,
            layers,
            windows,
            phases,
            lines,
            pitch,
            len: lines * pitch + convolution.padding[1],
        }
    }

    /// Words in the planes of one layer.
    pub fn layer_len(&self) -> usize {
        self.phases[0].len() * self.phases[1].len() * self.len
    }

    /// For each tap, where its first pixel is among a layer's planes.
    pub fn taps(&self) -> Vec<usize> {
        let Windows { taps, stride, dilation, .. } = self.windows;
        let along = |axis: usize| {
            (0..taps[axis]).map(move |tap| {
                let at = tap * dilation[axis];
                (
                    self.phases[axis].partition_point(|&phase| phase < at % stride[axis]),
                    at / stride[axis],
                )
            })
        };
        let place = |(down, y), (across, x)| {
            (down * self.phases[1].len() + across) * self.len + y * self.pitch + x
        };
        along(0)
            .flat_map(|down: (usize, usize)| {
                along(1).map(move |across: (usize, usize)| place(down, across))
            })
            .collect()
    }

    /// Lays out `channels`, which are at most a word's, of an image on `grid`. Quads hold unsigned
    /// codes, and pairs hold codes less the zero point.
    #[inline(always)]
    pub fn fill(
        &self,
        convolution: &Convolution<'_>,
        channels: &[u8],
        grid: Grid,
        into: &mut [u32],
    ) {
        let [_, height, width] = convolution.shape;
        let stride = self.windows.stride;
        // Flipping the sign bit adds 128 to a signed code.
        let flip = u8::from(convolution.is_signed) << 7;
        let zero = convolution.unsigned_zero(grid);
        // A missing channel repeats the last, and meets zeros in the filters.
        let last = channels.len() / (height * width) - 1;
        let [a, b, c, d] = [0, 1, 2, 3]
            .map(|at: usize| &channels[at.min(last) * height * width..][..height * width]);
        // One more, for a line of odd length that is read in twos.
        let mut image = vec![0; height * width + 1];
        if self.words == WordFormat::Int8Quads {
            into.fill(u32::from_ne_bytes([zero as u8; 4]));
            for ((((word, &a), &b), &c), &d) in image.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                *word =
                    (u32::from(a) | u32::from(b) << 8 | u32::from(c) << 16 | u32::from(d) << 24)
                        ^ u32::from_ne_bytes([flip; 4]);
            }
        } else {
            into.fill(0);
            let part =
                |code: u8, at| place(i32::from(code ^ flip) - zero, at, WordFormat::Int16Pairs);
            image
                .iter_mut()
                .zip(a)
                .zip(b)
                .for_each(|((word, &a), &b)| *word = part(a, 0) | part(b, 1));
        }
        let phases = self.phases[0]
            .iter()
            .flat_map(|&down| self.phases[1].iter().map(move |&across| (down, across)));
        for (plane, (down, across)) in into.chunks_mut(self.len).zip(phases) {
            let first = convolution.padding[1].saturating_sub(across).div_ceil(stride[1]);
            let x = first * stride[1] + across - convolution.padding[1];
            let count =
                width.saturating_sub(x).div_ceil(stride[1]).min(self.pitch.saturating_sub(first));
            for (line, to) in plane.chunks_mut(self.pitch).take(self.lines).enumerate() {
                let y = (line * stride[0] + down).wrapping_sub(convolution.padding[0]);
                if y >= height || count == 0 {
                    continue;
                }
                let to = &mut to[first..first + count];
                let from = &image[y * width + x..];
                match stride[1] {
                    1 => to.copy_from_slice(&from[..count]),
                    2 => to
                        .iter_mut()
                        .zip(from.as_chunks::<2>().0)
                        .for_each(|(to, two)| *to = two[0]),
                    step => to
                        .iter_mut()
                        .zip(from.iter().step_by(step))
                        .for_each(|(to, &word)| *to = word),
                }
            }
        }
    }
}
