//! ggml's types of block, which GGUF files hold.
//!
//! Specification: the structs in `ggml/src/ggml-common.h` of `ggml-org/ggml`. A row is whole blocks, each with
//! its own scales. Those are half-precision floats, unless a type says otherwise, and all is little-endian.
//!
//! `unpack` has each type's layout, `fit` finds scales, and `pack` writes blocks.

mod fit;
mod pack;
mod unpack;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use einstream_tensor::{Allocation, Encoded, LineCodes, LineFormat, LineParts};

pub use pack::{Squares, encode};

use crate::{Format, Real, vectorised};
use unpack::Unpacked;

/// The most elements in a block.
const MAX_LEN: usize = 256;

/// The levels of IQ4_NL and IQ4_XS.
const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A type of block.
#[derive(Debug)]
pub struct BlockType {
    /// ggml's name for it.
    pub name: &'static str,
    /// ggml's number for it.
    pub number: u32,
    /// Elements in a block.
    pub len: usize,
    /// Bytes in a block.
    pub bytes: usize,
    /// Elements that share a scale.
    pub group: usize,
    /// Whether each group has an offset too.
    pub has_offsets: bool,
    /// Whether it unpacks to codes of 4 bits, and not to signed bytes.
    has_nibbles: bool,
    /// Unpacks any number of blocks.
    unpack: fn(&[u8], Unpacked<'_>),
}

macro_rules! block_types {
    ($($name:ident = $number:literal: $len:literal in $bytes:literal bytes, groups of $group:literal,
        offsets $has_offsets:literal, nibbles $has_nibbles:literal, by $unpack:ident;)*) => {
        /// The types that are read.
        pub static TYPES: &[BlockType] = &[$(BlockType {
            name: stringify!($name),
            number: $number,
            len: $len,
            bytes: $bytes,
            group: $group,
            has_offsets: $has_offsets,
            has_nibbles: $has_nibbles,
            unpack: |blocks, into| {
                const CODE_BYTES: usize = if $has_nibbles { $len / 2 } else { $len };
                vectorised(#[inline(always)] || {
                    into.fill::<$bytes, CODE_BYTES, { $len / $group }, $has_offsets>(blocks, unpack::$unpack)
                })
            },
        }),*];
    };
}

block_types! {
    Q4_0 = 2: 32 in 18 bytes, groups of 32, offsets false, nibbles true, by q4_0;
    Q4_1 = 3: 32 in 20 bytes, groups of 32, offsets true, nibbles true, by q4_1;
    Q5_0 = 6: 32 in 22 bytes, groups of 32, offsets false, nibbles false, by q5_0;
    Q5_1 = 7: 32 in 24 bytes, groups of 32, offsets true, nibbles false, by q5_1;
    Q8_0 = 8: 32 in 34 bytes, groups of 32, offsets false, nibbles false, by q8_0;
    Q2_K = 10: 256 in 84 bytes, groups of 16, offsets true, nibbles false, by q2_k;
    Q3_K = 11: 256 in 110 bytes, groups of 16, offsets false, nibbles false, by q3_k;
    Q4_K = 12: 256 in 144 bytes, groups of 32, offsets true, nibbles true, by q4_k;
    Q5_K = 13: 256 in 176 bytes, groups of 32, offsets true, nibbles false, by q5_k;
    Q6_K = 14: 256 in 210 bytes, groups of 16, offsets false, nibbles false, by q6_k;
    IQ4_NL = 20: 32 in 18 bytes, groups of 32, offsets false, nibbles false, by iq4_nl;
    IQ4_XS = 23: 256 in 136 bytes, groups of 32, offsets false, nibbles false, by iq4_xs;
    TQ1_0 = 34: 256 in 54 bytes, groups of 256, offsets false, nibbles false, by tq1_0;
    TQ2_0 = 35: 256 in 66 bytes, groups of 256, offsets false, nibbles false, by tq2_0;
    MXFP4 = 39: 32 in 17 bytes, groups of 32, offsets false, nibbles false, by mxfp4;
    NVFP4 = 40: 64 in 36 bytes, groups of 16, offsets false, nibbles false, by nvfp4;
}

impl Format {
    /// The type of block that it is, if it is one of GGUF's.
    #[doc(hidden)]
    pub fn block_type(self) -> Option<&'static BlockType> {
        TYPES.iter().find(|kind| self.is_for_gguf() && kind.name.eq_ignore_ascii_case(self.name()))
    }

    /// The type that llama.cpp takes in its place for rows that are not whole blocks of 256.
    #[doc(hidden)]
    pub fn with_short_blocks(self) -> Self {
        match self {
            Self::Q4K => Self::Q5_0,
            Self::Q5K => Self::Q5_1,
            Self::Q6K => Self::Q8_0,
            Self::IQ4XS => Self::IQ4NL,
            other => other,
        }
    }
}

impl BlockType {
    /// The bytes of the blocks that hold the `elements` with these numbers.
    pub fn bytes_of(&self, elements: Range<usize>) -> Range<usize> {
        elements.start / self.len * self.bytes..elements.end.div_ceil(self.len) * self.bytes
    }

    /// What lines of `len` elements are like.
    pub fn line_format(&self, len: usize) -> LineFormat {
        let nibbles = LineCodes::Nibbles { is_signed: false, is_alternating: false };
        LineFormat {
            len,
            coded_len: len,
            group: self.group,
            codes: if self.has_nibbles { nibbles } else { LineCodes::Bytes { is_signed: true } },
            has_offsets: self.has_offsets,
            is_exact: true,
            kept: Arc::default(),
        }
    }

    /// Decodes `blocks`, all but their first `skipped` elements, until `into` is full.
    pub fn decode<T: Real>(&self, blocks: &[u8], mut skipped: usize, mut into: &mut [T]) {
        let mut codes = [0; MAX_LEN];
        let mut scales = [0.0; MAX_LEN / 16];
        let mut offsets = [0.0; MAX_LEN / 16];
        let mut values = [0.0; MAX_LEN];
        for blocks in blocks.chunks(MAX_LEN / self.len * self.bytes) {
            (self.unpack)(
                blocks,
                Unpacked { codes: &mut codes, scales: &mut scales, offsets: &mut offsets },
            );
            let count = into.len().min(MAX_LEN - skipped);
            let part = into.split_off_mut(..count).unwrap_or_default();
            vectorised(
                #[inline(always)]
                || {
                    self.expand(&codes, &scales, &offsets, &mut values);
                    for (to, &value) in part.iter_mut().zip(&values[skipped..]) {
                        *to = value.into();
                    }
                },
            );
            skipped = 0;
        }
    }

    #[inline(always)]
    fn expand(
        &self,
        codes: &[u8; MAX_LEN],
        scales: &[f32],
        offsets: &[f32],
        values: &mut [f32; MAX_LEN],
    ) {
        let zero_code = if self.has_offsets { 0 } else { 8 };
        for (number, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let levels = if self.has_nibbles {
                let bytes = codes.as_chunks::<16>().0[number / 2];
                bytes.map(|byte| (byte >> (number % 2 * 4) & 15) as i8 - zero_code)
            } else {
                codes.as_chunks::<16>().0[number].map(|byte| byte as i8)
            };
            let group = (16 * number) >> self.group.ilog2();
            // Adding this zero changes no number, not even the other zero.
            let offset = if self.has_offsets { offsets[group] } else { -0.0 };
            *values = levels.map(|level| scales[group] * f32::from(level) + offset);
            einstream_kernels::keep_turns_apart();
        }
    }
}

/// Whole lines of blocks in memory, as a decoder.
pub struct Blocks<B> {
    kind: &'static BlockType,
    format: LineFormat,
    bytes: B,
    prepared: Option<OnceLock<Allocation>>,
}

impl<B: AsRef<[u8]>> Blocks<B> {
    /// Blocks that serve one call.
    pub fn new(kind: &'static BlockType, format: LineFormat, bytes: B) -> Self {
        Self { kind, format, bytes, prepared: None }
    }

    /// The same, for many calls: the kernels may keep their own layout of them.
    #[must_use]
    pub fn lasting(self) -> Self {
        Self { prepared: Some(OnceLock::new()), ..self }
    }

    fn decode<T: Real>(&self, start: usize, into: &mut [T]) {
        let blocks = &self.bytes.as_ref()[self.kind.bytes_of(start..start + into.len())];
        self.kind.decode(blocks, start % self.kind.len, into);
    }
}

impl<B: AsRef<[u8]> + Send + Sync> Encoded for Blocks<B> {
    fn count(&self) -> usize {
        self.bytes.as_ref().len() / self.kind.bytes * self.kind.len
    }

    fn decode_f32(&self, start: usize, into: &mut [f32]) {
        self.decode(start, into);
    }

    fn decode_f64(&self, start: usize, into: &mut [f64]) {
        self.decode(start, into);
    }

    fn line_format(&self) -> Option<&LineFormat> {
        (self.count() > 0).then_some(&self.format)
    }

    fn lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&[u8]> {
        let LineParts { codes, scales, offsets, .. } = into;
        let elements = lines.start * self.format.len..lines.end * self.format.len;
        let blocks = &self.bytes.as_ref()[self.kind.bytes_of(elements)];
        (self.kind.unpack)(blocks, Unpacked { codes, scales, offsets });
        if self.kind.has_nibbles && self.kind.has_offsets {
            // These types count from the code 0, and the kernels from the code 8.
            offsets.iter_mut().zip(scales).for_each(|(offset, scale)| *offset += 8.0 * *scale);
        }
        None
    }

    fn prepared(&self) -> Option<&OnceLock<Allocation>> {
        self.prepared.as_ref()
    }
}
