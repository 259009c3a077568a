//! Integer words in 128 bits. Bytes need the dot-product instructions, and are otherwise multiplied
//! as pairs of 16-bit integers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{F32x4, vector};
use crate::address::Address;
use crate::isa::portable::Array;
use crate::isa::vector::target_features;
use crate::isa::{MultiplyAdd, Portable, Vector, WordFormat};
use crate::product::MicroKernel;

target_features!(DotProduct: "dotprod");

static FLOATS: MicroKernel = MicroKernel::scaled::<Portable, F32x4, false, 8, 4, 3>();
static INT16_PAIRS: MicroKernel = MicroKernel::scaled::<Portable, Int16Pairs, true, 8, 4, 2>();
static INT8_QUADS: MicroKernel = MicroKernel::scaled::<DotProduct, Int8Quads, true, 8, 4, 2>();

pub fn kernel(words: WordFormat) -> Option<&'static MicroKernel> {
    match words {
        WordFormat::F32 => Some(&FLOATS),
        WordFormat::Int16Pairs => Some(&INT16_PAIRS),
        WordFormat::Int8Quads => is_aarch64_feature_detected!("dotprod").then_some(&INT8_QUADS),
        WordFormat::Bf16Pairs => None,
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn add_int16_pairs(sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    let a = vreinterpretq_s16_s32(a);
    let b = vreinterpretq_s16_s32(b);
    let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    let high = vmull_high_s16(a, b);
    vaddq_s32(sum, vpaddq_s32(low, high))
}

/// `sdot` wants both sides signed, so 128 is taken from each byte of B.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_int8_quads(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    let b = veorq_s8(vreinterpretq_s8_s32(b), vdupq_n_s8(i8::MIN));
    // SAFETY: one instruction on registers, whose intrinsic is not stable.
    unsafe {
        asm!("sdot {sum:v}.4s, {a:v}.16b, {b:v}.16b",
            sum = inout(vreg) sum, a = in(vreg) a, b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

vector!(Int16Pairs(int32x4_t): [i32; 4], vdupq_n_s32, vaddq_s32, add_int16_pairs);
vector!(Int8Quads(int32x4_t): [i32; 4], vdupq_n_s32, vaddq_s32, add_int8_quads, offset 128);
