//! A quantized tensor as lines of small integers, for the kernels that multiply rows with weights.

use std::ops::Range;
use std::sync::Arc;

use einstream_tensor::{DType, Encoded, LineCodes, LineFormat, LineParts};

use crate::descriptor::{Descriptor, ScaleType, Spans};
use crate::levels::Codebook;
use crate::{Format, Parts, Per, Real, bits, rotated, vectorised};

/// Shorter lines would be mostly padding.
const MIN_LINE_LEN: usize = 32;

/// Within this power of two, a scale times the tensor's factor is a normal `f32`.
const MAX_EXPONENT: i32 = 64;

/// With a factor under this power of two, 16-bit scales cannot take a value beyond the range of `f16`.
const SAFE_F16_EXPONENT: i32 = -8;

impl Descriptor {
    /// Elements in a *line*: a run along the axis that is stored last, or a whole channel.
    pub fn line_len(&self) -> usize {
        match (self.per, self.order.last()) {
            (Per::Tensor, Some(&axis)) => self.shape[axis],
            _ => self.columns,
        }
    }

    /// For a format with a table of 16 levels: what they are multiplied by to make them bytes.
    fn gain_of_levels(&self) -> Option<f32> {
        match self.format {
            Format::MxFp4 => Some(2.0),
            Format::Nf4 => Some(127.0),
            _ => None,
        }
    }

    /// What its lines are like, if those kernels can take them.
    pub fn line_format(&self) -> Option<LineFormat> {
        let len = self.line_len();
        let is_in_range = self.dtype != DType::F64 && self.exponent().abs() <= MAX_EXPONENT;
        if len < MIN_LINE_LEN || self.count() == 0 || !is_in_range {
            return None;
        }
        let is_row = len == self.columns;
        let is_signed = self.format.is_signed_integer();
        let begins_on_bytes = is_row || len.is_multiple_of(2);
        let has_groups_of = |unit: usize| self.block >= len || self.block.is_multiple_of(unit);
        let mut coded_len = len;
        let codes = match self.format {
            Format::Int8 | Format::UInt8 if has_groups_of(16) => LineCodes::Bytes { is_signed },
            Format::Int4 | Format::UInt4 if has_groups_of(32) && begins_on_bytes => {
                LineCodes::Nibbles { is_signed, is_alternating: true }
            }
            Format::Nf4 | Format::MxFp4 if has_groups_of(16) && begins_on_bytes => {
                LineCodes::Bytes { is_signed: true }
            }
            Format::Rotated if is_row || len.is_multiple_of(rotated::BLOCK) => {
                let last_start = (len - 1) / rotated::BLOCK * rotated::BLOCK;
                let last = self.rotated_block(last_start);
                coded_len = last_start + last.len;
                LineCodes::Rotated(Arc::new(last.rotation()?))
            }
            _ => return None,
        };
        let may_be_clamped = self.dtype == DType::F16
            && (self.scale_type != ScaleType::F16 || self.exponent() > SAFE_F16_EXPONENT);
        Some(LineFormat {
            len,
            coded_len,
            group: self.block,
            codes,
            has_offsets: self.is_asymmetric,
            is_exact: self.format != Format::Nf4 && !may_be_clamped,
            kept: Arc::clone(&self.kept),
        })
    }
}

/// Whole lines of a quantized tensor, as a decoder whose elements count from the first of them.
pub struct Excerpt<'a> {
    descriptor: &'a Descriptor,
    format: &'a LineFormat,
    /// The tensor's elements that it has.
    elements: Range<usize>,
    /// What holds them, and where that lies among the whole tensor's parts.
    parts: Parts<'a>,
    spans: Spans,
}

impl<'a> Excerpt<'a> {
    /// `lines` of a tensor. `bytes` has their parts one after another, as [`Spans::each`] lists them.
    pub fn new(
        descriptor: &'a Descriptor,
        format: &'a LineFormat,
        lines: Range<usize>,
        bytes: &'a [u8],
    ) -> Self {
        let elements = lines.start * format.len..lines.end * format.len;
        let spans = descriptor.spans(elements.clone());
        let parts = Parts::within(bytes, &spans);
        Self { descriptor, format, elements, parts, spans }
    }

    pub(crate) fn whole(
        descriptor: &'a Descriptor,
        format: &'a LineFormat,
        parts: Parts<'a>,
    ) -> Self {
        let elements = 0..descriptor.count();
        Self { descriptor, format, spans: descriptor.spans(elements.clone()), elements, parts }
    }

    /// What holds the whole tensor's elements `range`.
    fn parts_of(&self, range: Range<usize>) -> Parts<'a> {
        let mut starts = self.spans.each().into_iter().map(|span| span.start);
        let spans = self.descriptor.spans(range).each().map(|span| {
            let start = starts.next().unwrap_or(0);
            span.start - start..span.end - start
        });
        self.parts.slice(spans.into())
    }

    fn decode<T: Real>(&self, start: usize, into: &mut [T]) {
        if !into.is_empty() {
            let start = self.elements.start + start;
            self.descriptor.decode(&self.parts_of(start..start + into.len()), start, into);
        }
    }

    /// As [`Encoded::lines`].
    pub(crate) fn give_lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&'a [u8]> {
        let Self { descriptor, format, .. } = *self;
        let at = |line: usize| self.elements.start + line * format.len;
        let parts = self.parts_of(at(lines.start)..at(lines.end));
        let LineParts { codes, scales, offsets, kept } = into;
        for (to, &bytes) in kept.iter_mut().zip(parts.kept.as_chunks().0) {
            *to = f32::from_le_bytes(bytes);
        }
        vectorised(
            #[inline(always)]
            || {
                self.give_grids(&parts, scales, offsets);
                if descriptor.format == Format::Rotated {
                    self.give_rotated_codes(parts.codes, codes);
                    return None;
                }
                let Some(gain) = descriptor.gain_of_levels() else { return Some(parts.codes) };
                let book = Codebook::of(descriptor.format);
                let levels: [u8; 16] =
                    std::array::from_fn(|code| (book.values[code] * gain).round() as i8 as u8);
                let stored_lines = parts.codes.chunks(format.len.div_ceil(2));
                for (line, stored) in codes.chunks_mut(format.len).zip(stored_lines) {
                    bits::look_up_nibbles(stored, &levels, line);
                }
                None
            },
        )
    }

    #[inline(always)]
    fn give_grids(&self, parts: &Parts<'_>, scales: &mut [f32], offsets: &mut [f32]) {
        let descriptor = self.descriptor;
        let factor = descriptor.factor as f32 / descriptor.gain_of_levels().unwrap_or(1.0);
        // There is one for each group of a line, or one for all the lines.
        let stored = parts.scales.len() / descriptor.scale_type.size();
        descriptor.scale_type.read_all(parts.scales, factor, &mut scales[..stored]);
        let last = scales[stored - 1];
        scales[stored..].fill(last);
        if descriptor.is_asymmetric {
            let flip = if descriptor.format.is_signed_integer() { 0x80 } else { 0 };
            // Both are counted from the least byte.
            let middle = descriptor.uniform(0).zero_point + i32::from(flip);
            for ((offset, scale), zero_point) in
                offsets.iter_mut().zip(scales).zip(parts.zero_points)
            {
                *offset = *scale * (middle - i32::from(zero_point ^ flip)) as f32;
            }
            let last = offsets[stored - 1];
            offsets[stored..].fill(last);
        }
    }

    #[inline(always)]
    fn give_rotated_codes(&self, mut stored: &[u8], codes: &mut [u8]) {
        for line in codes.chunks_mut(self.format.coded_len) {
            for to in line.chunks_mut(rotated::BLOCK) {
                let block = rotated::Block { len: to.len(), rate: self.descriptor.rate };
                block.signs_and_sizes(stored.split_off(..block.bytes()).unwrap_or_default(), to);
            }
        }
    }
}

impl Encoded for Excerpt<'_> {
    fn count(&self) -> usize {
        self.elements.len()
    }

    fn decode_f32(&self, start: usize, into: &mut [f32]) {
        self.decode(start, into);
    }

    fn decode_f64(&self, start: usize, into: &mut [f64]) {
        self.decode(start, into);
    }

    fn line_format(&self) -> Option<&LineFormat> {
        Some(self.format)
    }

    fn lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&[u8]> {
        self.give_lines(lines, into)
    }
}
