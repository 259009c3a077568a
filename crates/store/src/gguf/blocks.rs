//! ggml's quantized blocks. Scales are half-precision floats, and all is little-endian.

use einstream_quant::Real;
use einstream_tensor::Result;
use einstream_tensor::types::f16;

use crate::decoded::{RUN_LEN, Runs};
use crate::raw::RawFile;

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
    let (factors, sixes, codes) =
        ([half(block), half(&block[2..])], &block[4..16], &block[16..144]);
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
        let (side, run, first) = (sixteen / 8, sixteen / 2 % 4, sixteen % 2 * 16);
        let (lows, highs) =
            (&block[64 * side + run % 2 * 32 + first..], &block[128 + 32 * side + first..]);
        let step = factor * f32::from(block[192 + sixteen] as i8);
        for ((to, low), high) in values.iter_mut().zip(lows).zip(highs) {
            *to =
                step * (f32::from(low >> (run / 2 * 4) & 15 | (high >> (2 * run) & 3) << 4) - 32.0);
        }
    }
}

/// A tensor's blocks in a file.
pub struct Blocks {
    pub file: RawFile,
    pub offset: u64,
    pub kind: &'static Kind,
}

impl Runs for Blocks {
    fn workspace_bytes(&self) -> usize {
        (RUN_LEN / self.kind.len + 1) * self.kind.bytes
    }

    fn decode<T: Real>(
        &self,
        start: usize,
        mut into: &mut [T],
        workspace: &mut [u8],
    ) -> Result<u64> {
        let &Kind { len, bytes, decode, .. } = self.kind;
        let blocks = &mut workspace[..((start + into.len()).div_ceil(len) - start / len) * bytes];
        self.file.read_at(self.offset + (start / len * bytes) as u64, blocks)?;
        let (mut values, mut skip) = ([0.0; MAX_BLOCK_LEN], start % len);
        for block in blocks.chunks(bytes) {
            decode(block, &mut values);
            let own = into.split_off_mut(..into.len().min(len - skip)).unwrap_or_default();
            own.iter_mut()
                .zip(&values[std::mem::take(&mut skip)..])
                .for_each(|(to, &value)| *to = value.into());
        }
        Ok(blocks.len() as u64)
    }
}
