//! AVX-512: 32 registers of 512 bits, and masks. A tile is 8 rows by 3 vectors.

mod weights;
mod words;

use std::arch::x86_64::*;

use super::avx2::transpose_8x8;
use super::vector::{target_features, x86_vector};
use super::{Kernels, MAX_TRANSPOSE, Transpose};
use crate::address::Address;
use crate::product::{MicroKernel, ThinKernel};

static KERNELS: Kernels = Kernels {
    has_fast_words: true,
    whole: Some(MicroKernel::whole::<Avx512, F64x8, 8, 4, 3>()),
    thin: Some(ThinKernel::new::<Avx512, F64x8, 8, 6>()),
    weights: weights::KERNELS,
    ..Kernels::new::<Avx512, F32x8, F64x8>(
        "avx512",
        MicroKernel::new::<Avx512, F32x16, 8, 4, 3>(),
        MicroKernel::new::<Avx512, F64x8, 8, 4, 3>(),
        words::kernel,
    )
};

pub fn detect() -> Option<&'static Kernels> {
    let present = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512bw");
    present.then_some(&KERNELS)
}

target_features!(Avx512: "avx512f,avx512vl,avx512dq,avx512bw");

#[inline(always)]
fn bits(start: usize, end: usize) -> u32 {
    (1 << end) - (1 << start)
}

x86_vector!(F32x16(__m512): [f32; 16], _mm512_setzero_ps, _mm512_loadu_ps, _mm512_storeu_ps,
    __mmask16 = bits, |from, mask| _mm512_maskz_loadu_ps(mask, from), _mm512_mask_storeu_ps;
    _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps);
x86_vector!(F64x8(__m512d): [f64; 8], _mm512_setzero_pd, _mm512_loadu_pd, _mm512_storeu_pd,
    __mmask8 = bits, |from, mask| _mm512_maskz_loadu_pd(mask, from), _mm512_mask_storeu_pd;
    _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd);
x86_vector!(F32x8(__m256): [f32; 8], _mm256_setzero_ps, _mm256_loadu_ps, _mm256_storeu_ps,
    __mmask8 = bits, |from, mask| _mm256_maskz_loadu_ps(mask, from), _mm256_mask_storeu_ps);

impl Transpose for F32x8 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        // SAFETY: passed on to the caller; AVX-512 includes AVX.
        *square = unsafe { transpose_8x8(square.map(|row| row.0)) }.map(Self);
    }
}

impl Transpose for F64x8 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        let mut pairs = *square;
        let mut quarters = *square;
        // SAFETY: passed on to the caller.
        unsafe {
            for i in [0, 2, 4, 6] {
                pairs[i].0 = _mm512_unpacklo_pd(square[i].0, square[i + 1].0);
                pairs[i + 1].0 = _mm512_unpackhi_pd(square[i].0, square[i + 1].0);
            }
            for i in [0, 1, 4, 5] {
                quarters[i].0 = _mm512_shuffle_f64x2::<0x88>(pairs[i].0, pairs[i + 2].0);
                quarters[i + 2].0 = _mm512_shuffle_f64x2::<0xdd>(pairs[i].0, pairs[i + 2].0);
            }
            for i in 0..4 {
                square[i].0 = _mm512_shuffle_f64x2::<0x88>(quarters[i].0, quarters[i + 4].0);
                square[i + 4].0 = _mm512_shuffle_f64x2::<0xdd>(quarters[i].0, quarters[i + 4].0);
            }
        }
    }
}
