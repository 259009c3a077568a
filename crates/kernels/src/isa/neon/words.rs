//! Integer words in 128 bits. Bytes need the dot-product instructions, and are otherwise multiplied
//! as pairs of 16-bit integers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{F32x4, vector};
use crate::crew::Address;
use crate::isa::portable::Array;
use crate::isa::vector::target;
use crate::isa::{Arithmetic, Portable, Vector, Words};
use crate::product::MicroKernel;

target!(DotProduct: "dotprod");

static FLOATS: MicroKernel = MicroKernel::scaled::<Portable, F32x4, false, 8, 4, 3>();
static PAIRS: MicroKernel = MicroKernel::scaled::<Portable, Pairs, true, 8, 4, 2>();
static QUADS: MicroKernel = MicroKernel::scaled::<DotProduct, Quads, true, 8, 4, 2>();

pub fn kernel(words: Words) -> Option<&'static MicroKernel> {
    match words {
        Words::Floats => Some(&FLOATS),
        Words::Pairs => Some(&PAIRS),
        Words::Quads => is_aarch64_feature_detected!("dotprod").then_some(&QUADS),
        Words::Brains => None,
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn add_pairs(sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
    let (low, high) = (vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
    vaddq_s32(sum, vpaddq_s32(low, high))
}

/// `sdot` wants both sides signed, so 128 is taken from each byte of B.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_quads(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    let b = veorq_s8(vreinterpretq_s8_s32(b), vdupq_n_s8(i8::MIN));
    // SAFETY: one instruction on registers, whose intrinsic is not stable.
    unsafe {
        asm!("sdot {sum:v}.4s, {a:v}.16b, {b:v}.16b",
            sum = inout(vreg) sum, a = in(vreg) a, b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

vector!(Pairs(int32x4_t): [i32; 4], vdupq_n_s32, vaddq_s32, add_pairs);
vector!(Quads(int32x4_t): [i32; 4], vdupq_n_s32, vaddq_s32, add_quads, offset 128);
