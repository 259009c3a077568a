//! A row of bytes times weights of 4 bits. Wider vectors would gain nothing: memory is the limit.

use std::arch::x86_64::*;

use crate::crew::Address;
use crate::isa::{PREFETCH_BYTES, prefetch};
use crate::product::reduced::{self, BLOCK, RUN, Row};

/// As [`reduced::dot`].
#[target_feature(enable = "avx2,fma")]
pub unsafe fn dot(
    row: &Row<'_>,
    codes: &[u8],
    flip: u8,
    [scales, zero_points]: [&[f32]; 2],
) -> f32 {
    let (runs, rest) = codes.as_chunks::<{ RUN / 2 }>();
    let (done, bytes) = (runs.len() * RUN / BLOCK, &row.bytes[..runs.len() * RUN]);
    let by_block = [row.scales, row.sums, scales, zero_points].map(|numbers| &numbers[..done]);
    let (low, ones, flips) =
        (_mm256_set1_epi8(15), _mm256_set1_epi16(1), _mm256_set1_epi8(flip as i8));
    // Each sum of neighbours fits 16 bits until the last.
    let joined = |a, b| _mm256_madd_epi16(_mm256_packs_epi32(a, b), ones);
    let mut totals = _mm256_setzero_ps();
    for (run, codes) in runs.iter().enumerate() {
        for line in [0, 64] {
            prefetch(Address(codes.as_ptr().cast_mut()).add(PREFETCH_BYTES / 2 + line));
        }
        // SAFETY: a run has four vectors of codes and eight of bytes, and each list of numbers was
        // cut to a vector for each run.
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
            let number = |list: usize| _mm256_loadu_ps(by_block[list].as_ptr().add(8 * run));
            let sums = _mm256_fnmadd_ps(number(3), number(1), _mm256_cvtepi32_ps(sums));
            totals = _mm256_fmadd_ps(_mm256_mul_ps(sums, number(2)), number(0), totals);
        }
    }
    let tail = Row {
        bytes: &row.bytes[done * BLOCK..],
        scales: &row.scales[done..],
        sums: &row.sums[done..],
    };
    let tail = reduced::dot(&tail, rest, flip, [&scales[done..], &zero_points[done..]]);
    bytemuck::cast::<_, [f32; 8]>(totals).iter().sum::<f32>() + tail
}
