//! Quantized weights in 512 bits. A vector is one panel wide, and a micro-kernel spans a strip.

use std::arch::x86_64::*;

use super::words::{Int8Quads, Vnni};
use super::{Avx512, F32x8, F32x16};
use crate::isa::avx2;
use crate::weights::{RoundedKernel, WeightKernels, Words};

pub const KERNELS: WeightKernels = WeightKernels {
    levels_to_floats: avx2::weights::levels_to_floats,
    levels_times_row: Some(avx2::weights::levels_times_row),
    levels_to_bytes: avx2::weights::levels_to_bytes,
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
