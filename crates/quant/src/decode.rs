//! From codes back to numbers.

use std::ops::Mul;

use einstream_tensor::types::{bf16, f16};
use einstream_tensor::{DType, Element, Grid};

use crate::descriptor::{Descriptor, Spans};
use crate::levels::Codebook;
use crate::{Format, bits, vectorised};

/// Codes that are unpacked at a time.
const BUFFER_LEN: usize = 512;

/// `f32` or `f64`.
pub trait Real: Element + Mul<Output = Self> + Into<f64> + From<f32> {
    /// The nearest to `value`.
    fn nearest(value: f64) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value
    }
}

/// The bytes that [`Descriptor::spans`] names for some elements.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Parts<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    pub zero_points: &'a [u8],
    pub kept: &'a [u8],
}

/// From the order of [`Spans::each`].
impl<'a> From<[&'a [u8]; 4]> for Parts<'a> {
    fn from([scales, zero_points, kept, codes]: [&'a [u8]; 4]) -> Self {
        Self { codes, scales, zero_points, kept }
    }
}

impl<'a> Parts<'a> {
    /// The parts that lie one after another in `bytes`, and are as long as `spans`.
    pub fn within(mut bytes: &'a [u8], spans: &Spans) -> Self {
        spans
            .each()
            .map(|span| bytes.split_off(..span.len()).expect("the bytes hold the spans"))
            .into()
    }

    /// All four, in the order of [`Spans::each`].
    pub fn each(&self) -> [&'a [u8]; 4] {
        [self.scales, self.zero_points, self.kept, self.codes]
    }

    /// Some of the parts of a whole tensor.
    pub(crate) fn slice(&self, spans: Spans) -> Self {
        Self {
            codes: &self.codes[spans.codes],
            scales: &self.scales[spans.scales],
            zero_points: &self.zero_points[spans.zero_points],
            kept: &self.kept[spans.kept],
        }
    }
}

impl Descriptor {
    /// The grid of the group number `group` of `parts`. A symmetric one has its zero at `middle`.
    #[inline(always)]
    pub(crate) fn grid(&self, parts: &Parts<'_>, group: usize, middle: i32) -> Grid {
        let bytes = parts.zero_points;
        let zero_point = match (self.zero_point_size(), self.format.is_signed_integer()) {
            (0, _) => middle,
            (1, true) => (bytes[group] as i8).into(),
            (1, false) => bytes[group].into(),
            (_, true) => i16::from_le_bytes(bytes.as_chunks().0[group]).into(),
            (_, false) => u16::from_le_bytes(bytes.as_chunks().0[group]).into(),
        };
        Grid {
            scale: f64::from(self.scale_type.read(parts.scales, group)) * self.factor,
            zero_point,
        }
    }

    /// The largest number of the tensor's type, and the exponents that its arithmetic has on each side.
    fn range(&self) -> (f64, i32) {
        match self.dtype {
            DType::F16 => (f16::MAX.to_f64(), 128),
            DType::BF16 => (bf16::MAX.to_f64(), 128),
            DType::F32 => (f32::MAX.into(), 128),
            _ => (f64::MAX, 1024),
        }
    }

    pub(crate) fn exponent(&self) -> i32 {
        (self.factor.to_bits() >> 52) as i32 - 1023
    }

    /// Whether a value may come near the ends of the type's range, and so needs clamping.
    fn is_near_ends(&self) -> bool {
        self.dtype == DType::F16 || self.exponent().abs() > self.range().1 - 64
    }

    /// The element `index` of the `whole` tensor, if it is a plain integer. Reading down a column asks
    /// for one at a time.
    pub(crate) fn decode_one<T: Real>(&self, whole: &Parts<'_>, index: usize) -> Option<T> {
        let row = index / self.columns;
        let column = index % self.columns;
        let bits = (self.format.is_integer() && self.kept.is_empty()).then(|| self.bits(row));
        let bits = bits.filter(|bits| !self.is_near_ends() && matches!(bits, 4 | 8))?;
        let bit = self.bit(row, column) as usize;
        let uniform = self.uniform(row);
        let code = i32::from(whole.codes[bit / 8] >> (bit % 8)) & ((1 << bits) - 1);
        let grid = self.grid(whole, self.group_of(index), uniform.zero_point);
        let steps = (code ^ -uniform.min) - (grid.zero_point - uniform.min);
        Some(T::from(steps as f32) * T::nearest(grid.scale))
    }

    /// Decodes the elements from `start` on, which `parts` hold.
    pub fn decode<T: Real>(&self, parts: &Parts<'_>, start: usize, into: &mut [T]) {
        if into.is_empty() {
            return;
        }
        // Near the ends of a type's range, a scale may lose digits and a value may overflow.
        let (largest, range) = self.range();
        let lift = if self.exponent() < 64 - range { 18_446_744_073_709_551_616.0 } else { 1.0 };
        vectorised(
            #[inline(always)]
            || {
                self.decode_rows(parts, start, lift, into);
                if self.is_near_ends() {
                    into.iter_mut().for_each(|value| {
                        *value = T::nearest(((*value).into() / lift).clamp(-largest, largest))
                    });
                }
            },
        );
        self.restore_kept(start, parts.kept, into);
    }

    #[inline(always)]
    fn decode_rows<T: Real>(&self, parts: &Parts<'_>, start: usize, lift: f64, mut into: &mut [T]) {
        let mut row = start / self.columns;
        let mut column = start % self.columns;
        let origin = self.bit(row, column) / 8 * 8;
        // The present group among the parts', and its columns that are still to come.
        let mut group = 0;
        let mut left = self.block - column % self.block;
        let has_table = !self.format.is_integer() && self.format != Format::Rotated;
        let book = has_table.then(|| Codebook::of(self.format));
        let mut codes = [0; BUFFER_LEN];
        while !into.is_empty() {
            let most = if self.format == Format::Rotated { left } else { BUFFER_LEN };
            let len = into.len().min(self.columns - column).min(most);
            let bit = (self.bit(row, column) - origin) as usize;
            let uniform = self.uniform(row);
            let bytes = &parts.codes[bit / 8..];
            let mut run = into.split_off_mut(..len).unwrap_or_default();
            if self.format == Format::Rotated {
                let block = self.rotated_block(column).decode(bytes);
                let scale = T::nearest(self.grid(parts, group, 0).scale * lift);
                run.iter_mut()
                    .zip(&block[self.block - left..])
                    .for_each(|(to, &level)| *to = T::from(level) * scale);
                left -= len;
            } else {
                einstream_kernels::prefetch_ahead(&bytes[..len * self.bits(row) / 8]);
                bits::unpack(bytes, bit % 8, self.bits(row), &mut codes[..len]);
                let mut codes = &codes[..len];
                while !run.is_empty() {
                    if left == 0 {
                        (group, left) = (group + 1, self.block);
                    }
                    let count = left.min(run.len());
                    let grid = self.grid(parts, group, uniform.zero_point);
                    let to = run.split_off_mut(..count).unwrap_or_default();
                    let run_codes = codes.split_off(..count).unwrap_or_default();
                    let scale = T::nearest(grid.scale * lift);
                    // Turning the top bit over makes a signed code count from the least.
                    let flip = -uniform.min;
                    let zero = grid.zero_point - uniform.min;
                    match book {
                        Some(book) => map(run_codes, to, |code| {
                            T::from(book.values[usize::from(code as u8)]) * scale
                        }),
                        None => map(run_codes, to, |code| {
                            T::from(((i32::from(code) ^ flip) - zero) as f32) * scale
                        }),
                    }
                    left -= count;
                }
            }
            column += len;
            if column == self.columns {
                (row, column, left) = (row + 1, 0, 0);
            }
            if left == 0 {
                (group, left) = (group + 1, self.block);
            }
        }
    }
}

/// In runs of a known length, because a group is too short for a loop that must find its own.
#[inline(always)]
fn map<T: Copy>(codes: &[u16], into: &mut [T], value: impl Fn(u16) -> T) {
    let (runs, rest) = codes.as_chunks::<16>();
    let (to_runs, to_rest) = into.as_chunks_mut::<16>();
    for (to, run) in to_runs.iter_mut().zip(runs) {
        // Copies, which the compiler can see do not overlap.
        let run = *run;
        let mut values = [value(0); 16];
        for i in 0..16 {
            values[i] = value(run[i]);
        }
        *to = values;
        einstream_kernels::keep_turns_apart();
    }
    to_rest.iter_mut().zip(rest).for_each(|(to, &code)| *to = value(code));
}
