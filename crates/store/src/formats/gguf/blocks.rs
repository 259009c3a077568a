//! ggml's quantized blocks. Scales are half-precision floats, and all is little-endian.

use std::ops::Range;

use einstream_tensor::types::f16;
use einstream_tensor::{ArrayInfo, DType, Layout, Region, Result, ViewMut};

use crate::Source;
use crate::bytes::{Fetch, Ranges, SharedObject};
use crate::formats::boxes::Spans;
use crate::formats::decoded::{self, RUN_LEN, read_runs};
use crate::formats::file_info;

const MAX_BLOCK_LEN: usize = 256;

/// A type of block.
pub struct Kind {
    /// ggml's number for it.
    pub number: u64,
    /// Elements in a block.
    pub len: usize,
    pub bytes: usize,
    decode: fn(&[u8], &mut [f32; MAX_BLOCK_LEN]),
}

pub static KINDS: [Kind; 4] = [
    Kind { number: 2, len: 32, bytes: 18, decode: q4_0 },
    Kind { number: 8, len: 32, bytes: 34, decode: q8_0 },
    Kind { number: 12, len: 256, bytes: 144, decode: q4_k },
    Kind { number: 14, len: 256, bytes: 210, decode: q6_k },
];

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// A scale, then 32 signed bytes.
fn q8_0(block: &[u8], values: &mut [f32; MAX_BLOCK_LEN]) {
    let scale = half(block);
    values
        .iter_mut()
        .zip(&block[2..34])
        .for_each(|(to, &code)| *to = scale * f32::from(code as i8));
}

/// A scale, then 16 bytes whose low halves are the first 16 codes. Zero is at 8.
fn q4_0(block: &[u8], values: &mut [f32; MAX_BLOCK_LEN]) {
    let scale = half(block);
    for (i, &byte) in block[2..18].iter().enumerate() {
        [values[i], values[i + 16]] =
            [byte & 15, byte >> 4].map(|code| scale * (f32::from(code) - 8.0));
    }
}

/// Factors for the steps and for the minima; 6 bits of each for eight runs of 32, in 12 bytes; then
/// 32 bytes for each two runs, the low halves first.
fn q4_k(block: &[u8], values: &mut [f32; MAX_BLOCK_LEN]) {
    let factors = [half(block), half(&block[2..])];
    let sixes = &block[4..16];
    let codes = &block[16..144];
    for (run, values) in values.chunks_mut(32).enumerate() {
        // The last four runs have their low bits in the last four bytes, and their high bits on
        // top of the first four runs'.
        let six = |which: usize| match run {
            0..4 => sixes[4 * which + run] & 63,
            _ => sixes[run + 4] >> (4 * which) & 15 | (sixes[4 * which + run - 4] >> 6) << 4,
        };
        let [step, least] = [0, 1].map(|which| factors[which] * f32::from(six(which)));
        for (to, &byte) in values.iter_mut().zip(&codes[run / 2 * 32..]) {
            *to = step * f32::from(byte >> (run % 2 * 4) & 15) - least;
        }
    }
}

/// The low four bits of the codes, their high two, a signed scale for each 16, then a factor. Each
/// half of the block has its four runs of 32 interleaved in those bytes. Zero is at 32.
fn q6_k(block: &[u8], values: &mut [f32; MAX_BLOCK_LEN]) {
    let factor = half(&block[208..]);
    for (sixteen, values) in values.chunks_mut(16).enumerate() {
        let side = sixteen / 8;
        let run = sixteen / 2 % 4;
        let first = sixteen % 2 * 16;
        let lows = &block[64 * side + run % 2 * 32 + first..];
        let highs = &block[128 + 32 * side + first..];
        let step = factor * f32::from(block[192 + sixteen] as i8);
        for ((to, low), high) in values.iter_mut().zip(lows).zip(highs) {
            *to =
                step * (f32::from(low >> (run / 2 * 4) & 15 | (high >> (2 * run) & 3) << 4) - 32.0);
        }
    }
}

/// A tensor's blocks in a file, read as `f32`.
pub struct Blocks {
    file: SharedObject,
    /// Where the first block is.
    offset: u64,
    kind: &'static Kind,
    /// The decoded elements, as if they were in memory.
    layout: Layout,
    info: ArrayInfo,
}

impl Blocks {
    pub fn new(file: SharedObject, offset: u64, kind: &'static Kind, shape: &[usize]) -> Self {
        let layout = Layout::row_major(DType::F32, shape);
        let mut info = file_info(layout.clone());
        info.encoded_millibytes = Some((1000 * kind.bytes / kind.len) as u32);
        // A run may begin within a block.
        let info = decoded::describe(info, (RUN_LEN / kind.len + 1) * kind.bytes);
        Self { file, offset, kind, layout, info }
    }

    /// The bytes of the blocks that hold the `elements` with these numbers.
    fn blocks_of(&self, elements: Range<usize>) -> Range<u64> {
        let offset_of = |block: usize| self.offset + (block * self.kind.bytes) as u64;
        offset_of(elements.start / self.kind.len)..offset_of(elements.end.div_ceil(self.kind.len))
    }

    /// Decodes the elements from `start` on. Returns the bytes read.
    fn decode(
        &self,
        fetch: Fetch<'_>,
        start: usize,
        mut into: &mut [f32],
        workspace: &mut [u8],
    ) -> Result<u64> {
        let kind = self.kind;
        let range = self.blocks_of(start..start + into.len());
        let blocks = &mut workspace[..(range.end - range.start) as usize];
        fetch(range.start, blocks)?;
        let mut values = [0.0; MAX_BLOCK_LEN];
        let mut skipped = start % kind.len;
        for block in blocks.chunks(kind.bytes) {
            (kind.decode)(block, &mut values);
            let count = into.len().min(kind.len - skipped);
            let (part, rest) = into.split_at_mut(count);
            part.copy_from_slice(&values[skipped..skipped + count]);
            into = rest;
            skipped = 0;
        }
        Ok(blocks.len() as u64)
    }
}

impl Source for Blocks {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if region.is_empty() {
            return Ok(0);
        }
        let layout = self.layout.slice(region);
        let element_at = |byte: u64| byte as usize / size_of::<f32>();
        let list = |name: &mut dyn FnMut(Range<u64>)| {
            Spans::of(&layout).list(&mut |span| {
                name(self.blocks_of(element_at(span.start)..element_at(span.end)))
            });
        };
        let mut total = 0;
        self.file.read_ranges(Ranges { list: &list, are_scattered: false }, &mut |fetch| {
            total = read_runs(&layout, &mut into, workspace, |start, values, workspace| {
                self.decode(fetch, start, values, workspace)
            })?;
            Ok(())
        })?;
        Ok(total)
    }
}
