//! Words in 512 bits, on whichever of VNNI and BF16 the processor has.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Avx512, F32x16, bits};
use crate::address::Address;
use crate::isa::WordFormat;
use crate::isa::vector::{target_features, x86_vector};
use crate::product::MicroKernel;

target_features!(Vnni: "avx512f,avx512vl,avx512dq,avx512bw,avx512vnni");
target_features!(Bf16: "avx512f,avx512vl,avx512dq,avx512bw,avx512bf16");

static FLOATS: MicroKernel = MicroKernel::scaled::<Avx512, F32x16, false, 8, 4, 3>();
static INT16_PAIRS: MicroKernel = MicroKernel::scaled::<Avx512, Int16Pairs, true, 8, 4, 3>();
static VNNI_PAIRS: MicroKernel = MicroKernel::scaled::<Vnni, VnniPairs, true, 8, 4, 3>();
static INT8_QUADS: MicroKernel = MicroKernel::scaled::<Vnni, Int8Quads, true, 8, 4, 3>();
static BF16_PAIRS: MicroKernel = MicroKernel::scaled::<Bf16, Bf16Pairs, false, 8, 4, 3>();

pub fn kernel(words: WordFormat) -> Option<&'static MicroKernel> {
    let has_vnni = is_x86_feature_detected!("avx512vnni");
    match words {
        WordFormat::F32 => Some(&FLOATS),
        WordFormat::Int16Pairs => Some(if has_vnni { &VNNI_PAIRS } else { &INT16_PAIRS }),
        WordFormat::Int8Quads => has_vnni.then_some(&INT8_QUADS),
        WordFormat::Bf16Pairs => is_x86_feature_detected!("avx512bf16").then_some(&BF16_PAIRS),
    }
}

/// In one piece, or the compiler would regroup the additions and run out of registers.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn add_int16_pairs(a: __m512i, b: __m512i, mut sum: __m512i) -> __m512i {
    // With no type, the compiler picks a register that does not exist.
    let _pairs: __m512i;
    // SAFETY: two instructions of AVX-512 on registers.
    unsafe {
        asm!("vpmaddwd {pairs}, {a}, {b}", "vpaddd {sum}, {sum}, {pairs}",
            a = in(zmm_reg) a, b = in(zmm_reg) b, sum = inout(zmm_reg) sum, pairs = out(zmm_reg) _pairs,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

/// The compiler would split the intrinsic for this into the two instructions above.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_vnni_pairs(a: __m512i, b: __m512i, mut sum: __m512i) -> __m512i {
    // SAFETY: one instruction of AVX-512 VNNI on registers.
    unsafe {
        asm!("vpdpwssd {sum}, {a}, {b}", a = in(zmm_reg) a, b = in(zmm_reg) b, sum = inout(zmm_reg) sum,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn add_bf16_pairs(a: __m512i, b: __m512i, sum: __m512i) -> __m512i {
    // SAFETY: any 64 bytes are 32 bfloat16s.
    let [a, b] = unsafe { std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]) };
    _mm512_castps_si512(_mm512_dpbf16_ps(_mm512_castsi512_ps(sum), a, b))
}

macro_rules! words {
    ($($name:ident: $add_product:expr;)*) => {$(
        x86_vector!($name(__m512i): [i32; 16], _mm512_setzero_si512, _mm512_loadu_si512,
            _mm512_storeu_si512, __mmask16 = bits, |from, mask| _mm512_maskz_loadu_epi32(mask, from),
            _mm512_mask_storeu_epi32; _mm512_set1_epi32, _mm512_add_epi32, $add_product);
    )*};
}

words! {
    Int16Pairs: add_int16_pairs;
    VnniPairs: add_vnni_pairs;
    Int8Quads: |a, b, sum| _mm512_dpbusd_epi32(sum, b, a);
    Bf16Pairs: add_bf16_pairs;
}
