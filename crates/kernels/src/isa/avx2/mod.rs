//! AVX2 with FMA: 16 registers of 256 bits. A tile is 6 rows by 2 vectors: one of 4 by 3 would
//! take every register, and the compiler then spills.

pub mod weights;
mod words;

use std::arch::x86_64::*;

use super::vector::{target_features, x86_vector};
use super::{Kernels, MAX_TRANSPOSE, Transpose};
use crate::address::Address;
use crate::product::{MicroKernel, ThinKernel};

const PLAIN: Kernels = Kernels {
    has_fast_words: true,
    whole: Some(MicroKernel::whole::<Avx2, F64x4, 6, 3, 2>()),
    thin: Some(ThinKernel::new::<Avx2, F64x4, 4, 3>()),
    weights: weights::PLAIN,
    winograd: Some(words::WINOGRAD),
    ..Kernels::new::<Avx2, F32x8, F64x4>(
        "avx2",
        MicroKernel::new::<Avx2, F32x8, 6, 3, 2>(),
        MicroKernel::new::<Avx2, F64x4, 6, 3, 2>(),
        words::plain,
    )
};

static KERNELS: Kernels = PLAIN;
static WITH_VNNI: Kernels =
    Kernels { name: "avxvnni", words: words::with_vnni, weights: weights::WITH_VNNI, ..PLAIN };

pub fn detect() -> Option<&'static Kernels> {
    (is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c"))
    .then_some(&KERNELS)
}

pub fn detect_vnni() -> Option<&'static Kernels> {
    detect().filter(|_| is_x86_feature_detected!("avxvnni")).and(Some(&WITH_VNNI))
}

target_features!(Avx2: "avx2,fma");

/// Selects the 32-bit lanes `start..end`.
#[inline]
#[target_feature(enable = "avx2")]
fn mask32(start: usize, end: usize) -> __m256i {
    let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    let below = |bound: usize| _mm256_cmpgt_epi32(_mm256_set1_epi32(bound as i32), lanes);
    _mm256_andnot_si256(below(start), below(end))
}

#[inline]
#[target_feature(enable = "avx2")]
fn mask64(start: usize, end: usize) -> __m256i {
    mask32(2 * start, 2 * end)
}

x86_vector!(F32x8(__m256): [f32; 8], _mm256_setzero_ps, _mm256_loadu_ps, _mm256_storeu_ps,
    __m256i = mask32, _mm256_maskload_ps, _mm256_maskstore_ps;
    _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps);
x86_vector!(F64x4(__m256d): [f64; 4], _mm256_setzero_pd, _mm256_loadu_pd, _mm256_storeu_pd,
    __m256i = mask64, _mm256_maskload_pd, _mm256_maskstore_pd;
    _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd);

/// Transposes eight vectors of eight 32-bit lanes: pairs, then quarters, then halves.
#[inline(always)]
pub unsafe fn transpose_8x8(rows: [__m256; 8]) -> [__m256; 8] {
    let mut pairs = rows;
    let mut quarters = rows;
    let mut columns = rows;
    // SAFETY: the caller vouches for AVX.
    unsafe {
        for i in [0, 2, 4, 6] {
            pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
            pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        }
        for (to, i) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
            quarters[to] = _mm256_shuffle_ps::<0x44>(pairs[i], pairs[i + 2]);
            quarters[to + 1] = _mm256_shuffle_ps::<0xee>(pairs[i], pairs[i + 2]);
        }
        for i in 0..4 {
            columns[i] = _mm256_permute2f128_ps::<0x20>(quarters[i], quarters[i + 4]);
            columns[i + 4] = _mm256_permute2f128_ps::<0x31>(quarters[i], quarters[i + 4]);
        }
    }
    columns
}

impl Transpose for F32x8 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        // SAFETY: passed on to the caller.
        *square = unsafe { transpose_8x8(square.map(|row| row.0)) }.map(Self);
    }
}

impl Transpose for F64x4 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        let [a, b, c, d] = [square[0].0, square[1].0, square[2].0, square[3].0];
        // SAFETY: passed on to the caller.
        unsafe {
            let even = (_mm256_unpacklo_pd(a, b), _mm256_unpacklo_pd(c, d));
            let odd = (_mm256_unpackhi_pd(a, b), _mm256_unpackhi_pd(c, d));
            for (i, (upper, lower)) in [(0, even), (1, odd)] {
                square[i].0 = _mm256_permute2f128_pd::<0x20>(upper, lower);
                square[i + 2].0 = _mm256_permute2f128_pd::<0x31>(upper, lower);
            }
        }
    }
}
