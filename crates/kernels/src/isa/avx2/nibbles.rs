//! A row of bytes times weights of 4 bits. Wider vectors would gain nothing: memory is the limit.

use std::arch::x86_64::*;

use crate::address::Address;
use crate::isa::{PREFETCH_BYTES, prefetch};
use crate::product::reduced::{self, BLOCK, Grids, RUN, Row};

/// As [`reduced::dot`].
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn dot(row: &Row<'_>, codes: &[u8], flip: u8, grids: Grids<'_>) -> f32 {
    let (runs, rest) = codes.as_chunks::<{ RUN / 2 }>();
    let done = runs.len() * RUN / BLOCK;
    let bytes = &row.bytes[..runs.len() * RUN];
    let by_block = [row.scales, row.sums].map(|numbers| &numbers[..done]);
    let low = _mm256_set1_epi8(15);
    let ones = _mm256_set1_epi16(1);
    let flips = _mm256_set1_epi8(flip as i8);
    // Each sum of neighbours fits 16 bits until the last.
    let joined = |a, b| _mm256_madd_epi16(_mm256_packs_epi32(a, b), ones);
    let mut totals = _mm256_setzero_ps();
    for (run, codes) in runs.iter().enumerate() {
        for line in [0, 64] {
            prefetch(Address(codes.as_ptr().cast_mut()).add(PREFETCH_BYTES / 2 + line));
        }
        // SAFETY: a run has four vectors of codes and eight of bytes, and the other loads are of
        // checked slices.
        unsafe {
            let mut pairs = [ones; 4];
            for (pair, sums) in pairs.iter_mut().enumerate() {
                let codes = _mm256_xor_si256(
                    _mm256_loadu_si256(codes.as_ptr().add(32 * pair).cast()),
                    flips,
                );
                let bytes = bytes.as_ptr().add(run * RUN + 64 * pair);
                let even = _mm256_maddubs_epi16(
                    _mm256_and_si256(codes, low),
                    _mm256_loadu_si256(bytes.cast()),
                );
                let high = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), low);
                let odd = _mm256_maddubs_epi16(high, _mm256_loadu_si256(bytes.add(32).cast()));
                *sums = _mm256_madd_epi16(_mm256_add_epi16(even, odd), ones);
            }
            let sums = joined(joined(pairs[0], pairs[1]), joined(pairs[2], pairs[3]));
            let sums = _mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let load = |numbers: &[f32]| _mm256_loadu_ps(numbers[8 * run..8 * run + 8].as_ptr());
            let [scales, zero_points] = match grids {
                Grids::Halves(halves) => {
                    let halves = halves[8 * run..8 * run + 8].as_ptr();
                    prefetch(Address(halves.cast_mut().cast()).add(PREFETCH_BYTES / 8));
                    [_mm256_cvtph_ps(_mm_loadu_si128(halves.cast())), _mm256_set1_ps(8.0)]
                }
                Grids::Listed([scales, zero_points]) => [load(scales), load(zero_points)],
            };
            let sums = _mm256_fnmadd_ps(zero_points, load(by_block[1]), _mm256_cvtepi32_ps(sums));
            totals = _mm256_fmadd_ps(_mm256_mul_ps(sums, scales), load(by_block[0]), totals);
        }
    }
    let tail = Row {
        bytes: &row.bytes[done * BLOCK..],
        scales: &row.scales[done..],
        sums: &row.sums[done..],
    };
    let tail =
        if rest.is_empty() { 0.0 } else { reduced::dot(&tail, rest, flip, grids.skip(done)) };
    bytemuck::cast::<_, [f32; 8]>(totals).iter().sum::<f32>() + tail
}
