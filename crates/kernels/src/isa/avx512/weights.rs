//! Quantized weights in 512 bits. A vector is one panel wide, and a micro-kernel spans a strip.

use std::arch::x86_64::*;

use super::words::{Int8Quads, Vnni};
use super::{Avx512, F32x8, F32x16};
use crate::address::Address;
use crate::isa::{PREFETCH_BYTES, avx2, prefetch};
use crate::weights::{LevelRun, RoundedKernel, Transposition, WeightKernels, Words};

pub const KERNELS: WeightKernels = WeightKernels {
    transpose,
    levels_to_floats,
    levels_times_row: Some(levels_times_row),
    levels_to_bytes,
    ..WeightKernels::new::<Avx512, F32x16, 1, F32x8>(rounded)
};

static NIBBLES: RoundedKernel = RoundedKernel::new::<Vnni, Int8Quads, 4, 4, 4>();
static BYTES: RoundedKernel = RoundedKernel::new::<Vnni, Int8Quads, 8, 4, 4>();

/// Only the first generation of AVX-512 lacks VNNI, and gets the kernels of AVX2.
fn rounded(bits: usize) -> &'static RoundedKernel {
    if !is_x86_feature_detected!("avx512vnni") {
        (avx2::weights::PLAIN.rounded)(bits)
    } else if bits == 4 {
        &NIBBLES
    } else {
        &BYTES
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is intrinsics on registers")]
impl Words for Int8Quads {
    type Floats = F32x16;
    const PRODUCTS: usize = 4;

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        let shifted = _mm512_srl_epi32(self.0, _mm_cvtsi32_si128(shift as i32));
        Self(_mm512_and_si512(shifted, _mm512_set1_epi32(mask as i32)))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> F32x16 {
        F32x16(_mm512_cvtepi32_ps(self.0))
    }
}

/// In squares of 16 words, so that each load and each store is a whole cache line.
#[target_feature(enable = "avx512f")]
unsafe fn transpose(&Transposition { from, line_bytes, to, words, flip }: &Transposition) {
    let flip = _mm512_set1_epi32(flip as i32);
    for first in (0..words).step_by(16) {
        let count = (words - first).min(16);
        let mask = (u32::MAX >> (32 - count)) as u16;
        // Each group of four lines is transposed within the quarters of its vectors.
        let mut groups = [[_mm512_setzero_si512(); 4]; 4];
        for (number, group) in groups.iter_mut().enumerate() {
            let mut lines = [_mm512_setzero_si512(); 4];
            for (line, vector) in lines.iter_mut().enumerate() {
                let at = from.add((4 * number + line) * line_bytes + 4 * first);
                // SAFETY: the caller vouches for the words that the mask selects.
                *vector = unsafe { _mm512_maskz_loadu_epi32(mask, at.0.cast()) };
            }
            let [a, b, c, d] = lines;
            let lows = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
            let highs = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
            *group = [
                _mm512_unpacklo_epi64(lows[0], lows[1]),
                _mm512_unpackhi_epi64(lows[0], lows[1]),
                _mm512_unpacklo_epi64(highs[0], highs[1]),
                _mm512_unpackhi_epi64(highs[0], highs[1]),
            ];
        }
        // Then the quarters are transposed among the groups.
        let [top, upper, lower, bottom] = groups;
        for word in 0..4 {
            let [a, b, c, d] = [top[word], upper[word], lower[word], bottom[word]];
            let evens = [_mm512_shuffle_i32x4::<0x88>(a, b), _mm512_shuffle_i32x4::<0x88>(c, d)];
            let odds = [_mm512_shuffle_i32x4::<0xdd>(a, b), _mm512_shuffle_i32x4::<0xdd>(c, d)];
            let steps = [
                _mm512_shuffle_i32x4::<0x88>(evens[0], evens[1]),
                _mm512_shuffle_i32x4::<0x88>(odds[0], odds[1]),
                _mm512_shuffle_i32x4::<0xdd>(evens[0], evens[1]),
                _mm512_shuffle_i32x4::<0xdd>(odds[0], odds[1]),
            ];
            for (quarter, step) in steps.into_iter().enumerate() {
                let number = 4 * quarter + word;
                if number < count {
                    let at = to.add(64 * (first + number)).0.cast();
                    // SAFETY: the caller vouches for a step for each word.
                    unsafe { _mm512_storeu_si512(at, _mm512_xor_si512(step, flip)) };
                }
            }
        }
    }
}

/// The most sizes of rotated codes that two vectors hold, and so one permutation looks up. Those of codes over
/// 5 bits are left to the loops of AVX2.
const PERMUTED_SIZES: usize = 32;

/// The first [`PERMUTED_SIZES`] of a run's table, if it has no more.
#[inline]
#[target_feature(enable = "avx512f")]
fn short_table(&LevelRun { table, .. }: &LevelRun<'_>) -> Option<[__m512; 2]> {
    // SAFETY: a table has room for more sizes than these.
    let sizes = |first: usize| unsafe { _mm512_loadu_ps(table.floats[first..].as_ptr()) };
    (16 * table.page_count <= PERMUTED_SIZES).then(|| [sizes(0), sizes(16)])
}

/// The levels of one step: 16 lines at each of four positions.
#[inline]
#[target_feature(enable = "avx512f")]
fn levels_of([low, high]: [__m512; 2], words: __m512i) -> [__m512; 4] {
    /// The truth table of `a | b & c`.
    const OR_MASKED: i32 = 0xf8;
    // Each turn brings one code to the bottom of its word, and the one before it to the top, where its sign
    // is in the place of a float's.
    let turned = [
        words,
        _mm512_ror_epi32::<8>(words),
        _mm512_ror_epi32::<16>(words),
        _mm512_ror_epi32::<24>(words),
    ];
    let sign = _mm512_set1_epi32(i32::MIN);
    let mut levels = [_mm512_setzero_ps(); 4];
    for (position, level) in levels.iter_mut().enumerate() {
        let size = _mm512_castps_si512(_mm512_permutex2var_ps(low, turned[position], high));
        let signed = _mm512_ternarylogic_epi32::<OR_MASKED>(size, turned[(position + 1) % 4], sign);
        *level = _mm512_castsi512_ps(signed);
    }
    levels
}

#[target_feature(enable = "avx512f")]
unsafe fn levels_to_floats(run: &LevelRun<'_>) {
    let &LevelRun { codes, steps, scales, to, .. } = run;
    // SAFETY: passed on to the caller.
    unsafe {
        let Some(table) = short_table(run) else { return avx2::weights::levels_to_floats(run) };
        let scales = _mm512_loadu_ps(scales.0.cast());
        for step in 0..steps {
            prefetch(codes.add(64 * step + PREFETCH_BYTES / 2));
            let levels = levels_of(table, _mm512_loadu_si512(codes.add(64 * step).0.cast()));
            for (position, levels) in levels.into_iter().enumerate() {
                let to = to.add(64 * (4 * step + position)).0.cast();
                _mm512_storeu_ps(to, _mm512_mul_ps(levels, scales));
            }
        }
    }
}

#[target_feature(enable = "avx512f")]
unsafe fn levels_times_row(run: &LevelRun<'_>, row: Address) {
    let &LevelRun { codes, steps, scales, to, .. } = run;
    // SAFETY: passed on to the caller.
    unsafe {
        let Some(table) = short_table(run) else {
            return avx2::weights::levels_times_row(run, row);
        };
        let mut sums = [_mm512_setzero_ps(); 4];
        for step in 0..steps {
            prefetch(codes.add(64 * step + PREFETCH_BYTES));
            let levels = levels_of(table, _mm512_loadu_si512(codes.add(64 * step).0.cast()));
            for position in 0..4 {
                let value = _mm512_set1_ps(row.0.cast::<f32>().add(4 * step + position).read());
                sums[position] = _mm512_fmadd_ps(value, levels[position], sums[position]);
            }
        }
        let sum = _mm512_add_ps(_mm512_add_ps(sums[0], sums[1]), _mm512_add_ps(sums[2], sums[3]));
        let scales = _mm512_loadu_ps(scales.0.cast());
        _mm512_storeu_ps(to.0.cast(), _mm512_fmadd_ps(sum, scales, _mm512_loadu_ps(to.0.cast())));
    }
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn levels_to_bytes(run: &LevelRun<'_>) {
    let &LevelRun { table, codes, steps, to, .. } = run;
    // SAFETY: passed on to the caller.
    unsafe {
        if 16 * table.page_count > PERMUTED_SIZES {
            return avx2::weights::levels_to_bytes(run);
        }
        let page = |number: usize| _mm512_broadcast_i32x4(bytemuck::cast(table.pages[number][4]));
        let first_page = page(0);
        let second_page = page(1);
        let zero_code = _mm512_set1_epi8(i8::MIN);
        for step in 0..steps {
            prefetch(codes.add(64 * step + PREFETCH_BYTES / 2));
            let codes = _mm512_loadu_si512(codes.add(64 * step).0.cast());
            let indices = _mm512_andnot_si512(zero_code, codes);
            // The shuffle gives zero for an index that has become negative.
            let later = _mm512_sub_epi8(indices, _mm512_set1_epi8(16));
            let sizes = _mm512_xor_si512(
                _mm512_shuffle_epi8(first_page, indices),
                _mm512_shuffle_epi8(second_page, later),
            );
            let positive = _mm512_add_epi8(zero_code, sizes);
            let levels =
                _mm512_mask_sub_epi8(positive, _mm512_movepi8_mask(codes), zero_code, sizes);
            _mm512_storeu_si512(to.add(64 * step).0.cast(), levels);
        }
    }
}
