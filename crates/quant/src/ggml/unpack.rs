//! The layout of each type of block. An element is `scale * level + offset`.

use std::array::from_fn;

use super::NON_LINEAR;
use crate::descriptor::widen;

/// Twice the values of a 4-bit float.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Room for what some blocks hold.
pub struct Unpacked<'a> {
    pub codes: &'a mut [u8],
    pub scales: &'a mut [f32],
    pub offsets: &'a mut [f32],
}

/// What one block holds.
pub struct Block<const CODE_BYTES: usize, const GROUPS: usize> {
    /// Signed levels; or for each 32 codes of 4 bits, 16 bytes whose low halves are the first 16.
    codes: [u8; CODE_BYTES],
    scales: [f32; GROUPS],
    offsets: [f32; GROUPS],
}

impl<const CODE_BYTES: usize, const GROUPS: usize> Block<CODE_BYTES, GROUPS> {
    #[inline(always)]
    fn new(codes: [u8; CODE_BYTES], scales: [f32; GROUPS]) -> Self {
        Self { codes, scales, offsets: [0.0; GROUPS] }
    }
}

impl Unpacked<'_> {
    #[inline(always)]
    pub fn fill<
        const BYTES: usize,
        const CODE_BYTES: usize,
        const GROUPS: usize,
        const HAS_OFFSETS: bool,
    >(
        self,
        blocks: &[u8],
        unpack: impl Fn(&[u8; BYTES]) -> Block<CODE_BYTES, GROUPS>,
    ) {
        let grids = self.scales.as_chunks_mut().0.iter_mut().zip(self.offsets.as_chunks_mut().0);
        let rooms = self.codes.as_chunks_mut().0.iter_mut().zip(grids);
        for (block, (codes, (scales, offsets))) in blocks.as_chunks().0.iter().zip(rooms) {
            let block = unpack(block);
            *codes = block.codes;
            *scales = block.scales;
            if HAS_OFFSETS {
                *offsets = block.offsets;
            }
            einstream_kernels::keep_turns_apart();
        }
    }
}

/// The half-precision float at `at`, which may be an infinity or NaN.
#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    let bits = u16::from_le_bytes([block[at], block[at + 1]]);
    let finite = widen(bits);
    if bits & 0x7c00 == 0x7c00 { f32::from_bits(finite.to_bits() | 0x7f80_0000) } else { finite }
}

#[inline(always)]
fn bytes<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    from_fn(|i| block[at + i])
}

/// `N` codes in runs of `RUN`. `code` is given the number of the run, and the place within it.
#[inline(always)]
fn by_runs<const N: usize, const RUN: usize>(code: impl Fn(usize, usize) -> u8) -> [u8; N] {
    let mut codes = [0; N];
    for (number, run) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        for (place, to) in run.iter_mut().enumerate() {
            *to = code(number, place);
        }
    }
    codes
}

/// `N` codes of 4 bits from `at` on: the low halves of `RUN` bytes, their high halves, and so on.
#[inline(always)]
fn nibbles<const N: usize, const RUN: usize>(block: &[u8], at: usize) -> [u8; N] {
    by_runs::<N, RUN>(|run, place| block[at + run / 2 * RUN + place] >> (run % 2 * 4) & 15)
}

/// 256 codes of 2 bits from `at` on: four runs of 32 in each 32 bytes, from the low bits up.
#[inline(always)]
fn bit_pairs(block: &[u8], at: usize) -> [u8; 256] {
    by_runs::<256, 32>(|run, place| block[at + run / 4 * 32 + place] >> (run % 4 * 2) & 3)
}

#[inline(always)]
fn less<const N: usize>(mut codes: [u8; N], zero_code: u8) -> [u8; N] {
    codes.iter_mut().for_each(|code| *code = code.wrapping_sub(zero_code));
    codes
}

#[inline(always)]
fn looked_up<const N: usize>(mut codes: [u8; N], levels: &[i8; 16]) -> [u8; N] {
    codes.iter_mut().for_each(|code| *code = levels[usize::from(*code & 15)] as u8);
    codes
}

/// A scale, then the codes. Zero is at 8.
#[inline(always)]
pub fn q4_0(block: &[u8; 18]) -> Block<16, 1> {
    Block::new(bytes(block, 2), [half(block, 0)])
}

/// A scale, an offset, then the codes.
#[inline(always)]
pub fn q4_1(block: &[u8; 20]) -> Block<16, 1> {
    Block { codes: bytes(block, 4), scales: [half(block, 0)], offsets: [half(block, 2)] }
}

/// From `at` on: the fifth bit of each of 32 codes, then their low halves as in Q4_0.
#[inline(always)]
fn five_bits(block: &[u8], at: usize) -> [u8; 32] {
    let lows = nibbles::<32, 16>(block, at + 4);
    // Each byte goes to the eight codes whose bits it has.
    let highs = bytes::<4>(block, at).map(|byte| u64::from(byte) * 0x0101_0101_0101_0101);
    let highs: [u8; 32] = bytemuck::cast(highs);
    from_fn(|i| lows[i] | if highs[i] & 1 << (i % 8) == 0 { 0 } else { 16 })
}

/// A scale, then the codes. Zero is at 16.
#[inline(always)]
pub fn q5_0(block: &[u8; 22]) -> Block<32, 1> {
    Block::new(less(five_bits(block, 2), 16), [half(block, 0)])
}

/// A scale, an offset, then the codes.
#[inline(always)]
pub fn q5_1(block: &[u8; 24]) -> Block<32, 1> {
    Block { codes: five_bits(block, 4), scales: [half(block, 0)], offsets: [half(block, 2)] }
}

/// A scale, then signed bytes.
#[inline(always)]
pub fn q8_0(block: &[u8; 34]) -> Block<32, 1> {
    Block::new(bytes(block, 2), [half(block, 0)])
}

/// A byte for each group, with its scale in the low half and its negated offset in the high; the codes; then
/// the factors of those two.
#[inline(always)]
pub fn q2_k(block: &[u8; 84]) -> Block<256, 16> {
    let [scale, offset] = [half(block, 80), half(block, 82)];
    Block {
        codes: bit_pairs(block, 16),
        scales: from_fn(|group| scale * f32::from(block[group] & 15)),
        offsets: from_fn(|group| -(offset * f32::from(block[group] >> 4))),
    }
}

/// The codes' third bits, a run of 32 in each bit of 32 bytes; their low two; the low four bits of the scales
/// in 8 bytes and their high two in 4; then a factor. Zero is at 4 for codes, and at 32 for scales.
#[inline(always)]
pub fn q3_k(block: &[u8; 110]) -> Block<256, 16> {
    let lows = bit_pairs(block, 32);
    let codes =
        by_runs::<256, 32>(|run, place| lows[32 * run + place] | (block[place] >> run & 1) << 2);
    let low_scales = nibbles::<16, 8>(block, 96);
    let factor = half(block, 108);
    let scale = |group: usize| {
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        factor * f32::from((low_scales[group] | high << 4) as i8 - 32)
    };
    Block::new(less(codes, 4), from_fn(scale))
}

/// The first 16 bytes of Q4_K and Q5_K: factors for the scales and for the negated offsets, and then 6 bits
/// of each for eight groups.
#[inline(always)]
fn with_six_bit_grids<const N: usize>(block: &[u8], codes: [u8; N]) -> Block<N, 8> {
    let word = |at: usize| u32::from_le_bytes(bytes(block, at));
    // The last four groups have their low bits in the last four bytes, and their high bits on top of the
    // first four groups'.
    let sixes = |which: usize| {
        let first = word(4 + 4 * which);
        let last = word(12) >> (4 * which) & 0x0f0f_0f0f | first >> 2 & 0x3030_3030;
        (u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32).to_le_bytes()
    };
    let [scale, offset] = [half(block, 0), half(block, 2)];
    Block {
        codes,
        scales: sixes(0).map(|six| scale * f32::from(six)),
        offsets: sixes(1).map(|six| -(offset * f32::from(six))),
    }
}

/// The grids, then 32 bytes for each two groups, the first in the low halves.
#[inline(always)]
pub fn q4_k(block: &[u8; 144]) -> Block<128, 8> {
    let mut codes = [0; 128];
    for (pair, to) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let firsts = bytes::<16>(block, 16 + 32 * pair);
        let seconds = bytes::<16>(block, 32 + 32 * pair);
        for i in 0..16 {
            to[i] = firsts[i] & 15 | seconds[i] << 4;
            to[16 + i] = firsts[i] >> 4 | seconds[i] & 0xf0;
        }
    }
    with_six_bit_grids(block, codes)
}

/// The grids; the codes' fifth bits, a group in each bit of 32 bytes; then their low halves as in Q4_K.
#[inline(always)]
pub fn q5_k(block: &[u8; 176]) -> Block<256, 8> {
    let lows = nibbles::<256, 32>(block, 48);
    let code =
        |run: usize, place: usize| lows[32 * run + place] | (block[16 + place] >> run & 1) << 4;
    with_six_bit_grids(block, by_runs::<256, 32>(code))
}

/// The low four bits of the codes in runs of 64, their high two, a signed scale for each group, then a
/// factor. Zero is at 32.
#[inline(always)]
pub fn q6_k(block: &[u8; 210]) -> Block<256, 16> {
    let mut codes = nibbles::<256, 64>(block, 0);
    for (code, high) in codes.iter_mut().zip(bit_pairs(block, 128)) {
        *code |= high << 4;
    }
    let factor = half(block, 208);
    Block::new(less(codes, 32), from_fn(|group| factor * f32::from(block[192 + group] as i8)))
}

/// As Q4_0, with a table of levels.
#[inline(always)]
pub fn iq4_nl(block: &[u8; 18]) -> Block<32, 1> {
    Block::new(looked_up(nibbles::<32, 16>(block, 2), &NON_LINEAR), [half(block, 0)])
}

/// A factor; the high two bits of eight scales, then their low four, with zero at 32; then codes as in IQ4_NL.
#[inline(always)]
pub fn iq4_xs(block: &[u8; 136]) -> Block<256, 8> {
    let factor = half(block, 0);
    let scale = |group: usize| {
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        factor * f32::from((low | high << 4) as i8 - 32)
    };
    Block::new(looked_up(nibbles::<256, 16>(block, 8), &NON_LINEAR), from_fn(scale))
}

/// Each byte is a fraction of 256 whose first digits in base 3 are codes: five runs in 32 bytes, five in 16
/// and four in 4. Then a scale. Zero is at 1.
#[inline(always)]
pub fn tq1_0(block: &[u8; 54]) -> Block<256, 1> {
    let mut codes = [0; 256];
    let mut rest = &mut codes[..];
    for (bytes, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for power in [1u8, 3, 9, 27, 81].into_iter().take(digits) {
            let run = rest.split_off_mut(..bytes.len()).unwrap_or_default();
            for (code, byte) in run.iter_mut().zip(bytes) {
                *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
            }
        }
    }
    Block::new(less(codes, 1), [half(block, 52)])
}

/// Codes of 2 bits, then a scale. Zero is at 1.
#[inline(always)]
pub fn tq2_0(block: &[u8; 66]) -> Block<256, 1> {
    Block::new(less(bit_pairs(block, 0), 1), [half(block, 64)])
}

/// A byte `e` for the scale 2^(e − 127), then 4-bit floats in the order of Q4_0.
#[inline(always)]
pub fn mxfp4(block: &[u8; 17]) -> Block<32, 1> {
    let exponent = u32::from(block[0]);
    let half_scale = if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 };
    Block::new(looked_up(nibbles::<32, 16>(block, 1), &FP4), [f32::from_bits(half_scale)])
}

/// Four scales, each an unsigned 8-bit float with 3 bits of fraction; then 4-bit floats in runs of 8.
#[inline(always)]
pub fn nvfp4(block: &[u8; 36]) -> Block<64, 4> {
    let half_scale = |byte: u8| {
        let exponent = byte >> 3 & 15;
        let digits = byte & 7 | if exponent > 0 { 8 } else { 0 };
        // This byte would be NaN.
        let digits = if byte == 0x7f { 0 } else { digits };
        f32::from(digits) * (1u32 << exponent.max(1)) as f32 / 2048.0
    };
    Block::new(looked_up(nibbles::<64, 8>(block, 4), &FP4), bytes::<4>(block, 0).map(half_scale))
}
