//! Filters, and their layouts as rows of words.

use std::sync::OnceLock;

use super::strip::ROWS;
use super::winograd::{self, POINTS};
use crate::address::odd_lines;
use crate::isa::{WORD_BYTES, WordFormat};

/// Filters as small integers, which are laid out for a kernel when it first needs them.
pub struct Filters {
    /// Nothing here can be changed from outside, since the kernels trust the packed rows to match it.
    pub(super) shape: [usize; 4],
    /// Each code less its zero point, in row-major order.
    values: Vec<i16>,
    pub(super) scales: Vec<f64>,
    pub(super) sums: Vec<i32>,
    pub(super) fits_bytes: bool,
    /// In pairs, in quads, and transformed.
    packed: [OnceLock<Packed>; 3],
}

/// Rows of words.
pub struct Packed {
    pub words: Vec<u32>,
    /// Words from one row to the next.
    pub pitch: usize,
}

/// `value` as the part number `at` of a word.
#[inline(always)]
pub fn place(value: i32, at: usize, words: WordFormat) -> u32 {
    if words == WordFormat::Int8Quads {
        u32::from(value as u8) << (8 * at)
    } else {
        u32::from(value as u16) << (16 * at)
    }
}

impl Filters {
    /// Filters of `shape` (out, in, height, width), with a scale each and values within ±255.
    pub fn new(shape: [usize; 4], values: Vec<i16>, scales: Vec<f64>) -> Self {
        assert!(values.len() == shape.iter().product() && scales.len() == shape[0]);
        let fits_bytes = values.iter().all(|&value| i8::try_from(value).is_ok());
        let sums = values
            .chunks(values.len() / shape[0])
            .map(|filter| filter.iter().map(|&value| i32::from(value)).sum())
            .collect();
        Self { shape, values, scales, sums, fits_bytes, packed: Default::default() }
    }

    /// The number of filters, their channels, and their height and width.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The scale of each filter.
    pub fn scales(&self) -> &[f64] {
        &self.scales
    }

    /// The sum of each filter's values.
    pub fn sums(&self) -> &[i32] {
        &self.sums
    }

    /// The values as bytes, if they fit.
    pub fn bytes(&self) -> Option<Vec<i8>> {
        self.fits_bytes.then(|| self.values.iter().map(|&value| value as i8).collect())
    }

    /// Each filter's number, each of its channels' number, and that channel's taps.
    fn channels(&self) -> impl Iterator<Item = (usize, usize, &[i16])> {
        let channels = self.values.chunks(self.shape[2] * self.shape[3]).enumerate();
        channels.map(|(at, taps)| (at / self.shape[1], at % self.shape[1], taps))
    }

    /// A row for each filter: the taps of its first word of channels, then those of the next.
    pub(super) fn packed(&self, kind: WordFormat) -> &Packed {
        self.packed[usize::from(kind == WordFormat::Int8Quads)].get_or_init(|| {
            let taps = self.shape[2] * self.shape[3];
            let group = kind.indices_per_word();
            let pitch = odd_lines(WORD_BYTES * self.shape[1].div_ceil(group) * taps) / WORD_BYTES;
            let mut words = vec![0; self.shape[0] * pitch];
            for (filter, channel, values) in self.channels() {
                for (word, &value) in
                    words[filter * pitch + channel / group * taps..].iter_mut().zip(values)
                {
                    *word |= place(value.into(), channel % group, kind);
                }
            }
            Packed { words, pitch }
        })
    }

    /// A row for each strip of filters, as [`Strip`](super::Strip) wants it.
    pub(super) fn transformed(&self) -> &Packed {
        self.packed[2].get_or_init(|| {
            let depth = self.shape[1].div_ceil(2);
            let pitch = POINTS * depth * ROWS;
            let mut words = vec![0; self.shape[0].div_ceil(ROWS) * pitch];
            for (filter, channel, taps) in self.channels() {
                for (point, value) in winograd::of_filter(taps).into_iter().enumerate() {
                    words[filter / ROWS * pitch
                        + (point * depth + channel / 2) * ROWS
                        + filter % ROWS] |= place(value, channel % 2, WordFormat::Int16Pairs);
                }
            }
            Packed { words, pitch }
        })
    }
}
