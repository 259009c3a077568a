//! Integer words in 256 bits. AVX2's own product of bytes saturates at 16 bits, so without
//! AVX-VNNI bytes are multiplied as pairs of 16-bit integers, which is exact.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Avx2, F32x8, mask32};
use crate::address::Address;
use crate::convolve::{Points, Strip};
use crate::isa::vector::{target_features, x86_vector};
use crate::isa::{TargetFeatures, WordFormat};
use crate::product::MicroKernel;

target_features!(AvxVnni: "avx2,fma,avxvnni");

static FLOATS: MicroKernel = MicroKernel::scaled::<Avx2, F32x8, false, 6, 3, 2>();
static INT16_PAIRS: MicroKernel = MicroKernel::scaled::<Avx2, Int16Pairs, true, 6, 3, 2>();
pub const WINOGRAD: unsafe fn(&Strip) = Avx2::enter::<Points<Int16Pairs>>;
static VNNI_PAIRS: MicroKernel = MicroKernel::scaled::<AvxVnni, VnniPairs, true, 6, 3, 2>();
static VNNI_QUADS: MicroKernel = MicroKernel::scaled::<AvxVnni, VnniQuads, true, 6, 3, 2>();

pub fn plain(words: WordFormat) -> Option<&'static MicroKernel> {
    match words {
        WordFormat::F32 => Some(&FLOATS),
        WordFormat::Int16Pairs => Some(&INT16_PAIRS),
        WordFormat::Int8Quads | WordFormat::Bf16Pairs => None,
    }
}

pub fn with_vnni(words: WordFormat) -> Option<&'static MicroKernel> {
    match words {
        WordFormat::Int16Pairs => Some(&VNNI_PAIRS),
        WordFormat::Int8Quads => Some(&VNNI_QUADS),
        _ => plain(words),
    }
}

/// In one piece and in order, or the compiler would regroup the work and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_int16_pairs(a: __m256i, b: __m256i, mut sum: __m256i) -> __m256i {
    // SAFETY: two instructions of AVX2 on registers.
    unsafe {
        asm!("vpmaddwd {pairs}, {a}, {b}", "vpaddd {sum}, {sum}, {pairs}",
            a = in(ymm_reg) a, b = in(ymm_reg) b, sum = inout(ymm_reg) sum, pairs = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

/// The compiler would split the intrinsic for this into the two instructions above. Without `{vex}`, the
/// assembler would encode it for AVX-512.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn add_vnni_pairs(a: __m256i, b: __m256i, mut sum: __m256i) -> __m256i {
    // SAFETY: one instruction of AVX-VNNI on registers.
    unsafe {
        asm!("{{vex}} vpdpwssd {sum}, {a}, {b}", a = in(ymm_reg) a, b = in(ymm_reg) b,
            sum = inout(ymm_reg) sum, options(nomem, nostack, preserves_flags));
    }
    sum
}

macro_rules! words {
    ($($name:ident: $add_product:expr;)*) => {$(
        x86_vector!($name(__m256i): [i32; 8], _mm256_setzero_si256, _mm256_loadu_si256,
            _mm256_storeu_si256, __m256i = mask32, _mm256_maskload_epi32, _mm256_maskstore_epi32;
            _mm256_set1_epi32, _mm256_add_epi32, $add_product);
    )*};
}

words! {
    Int16Pairs: add_int16_pairs;
    VnniPairs: add_vnni_pairs;
    VnniQuads: |a, b, sum| _mm256_dpbusd_avx_epi32(sum, b, a);
}
