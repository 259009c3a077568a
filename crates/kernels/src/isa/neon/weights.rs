//! Quantized weights in 128 bits. Four vectors are one panel wide.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use super::F32x4;
use super::words::{DotProduct, Int8Quads, Int16Pairs};
use crate::isa::Portable;
use crate::weights::{RoundedKernel, WeightKernels, Words};

pub const KERNELS: WeightKernels = WeightKernels::new::<Portable, F32x4, 4, F32x4>(rounded);

static NIBBLES: RoundedKernel = RoundedKernel::new::<Portable, Int16Pairs, 4, 4, 4>();
static BYTES: RoundedKernel = RoundedKernel::new::<Portable, Int16Pairs, 8, 4, 4>();
static DOT_NIBBLES: RoundedKernel = RoundedKernel::new::<DotProduct, Int8Quads, 4, 4, 4>();
static DOT_BYTES: RoundedKernel = RoundedKernel::new::<DotProduct, Int8Quads, 8, 4, 4>();

fn rounded(bits: usize) -> &'static RoundedKernel {
    match (is_aarch64_feature_detected!("dotprod"), bits) {
        (true, 4) => &DOT_NIBBLES,
        (true, _) => &DOT_BYTES,
        (false, 4) => &NIBBLES,
        (false, _) => &BYTES,
    }
}

macro_rules! words {
    ($($name:ident: $products:literal products;)*) => {$(
        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is intrinsics on registers")]
        impl Words for $name {
            type Floats = F32x4;
            const PRODUCTS: usize = $products;

            #[inline(always)]
            unsafe fn field(self, shift: u32, mask: u32) -> Self {
                let shifted = vshlq_u32(vreinterpretq_u32_s32(self.0), vdupq_n_s32(-(shift as i32)));
                Self(vreinterpretq_s32_u32(vandq_u32(shifted, vdupq_n_u32(mask))))
            }

            #[inline(always)]
            unsafe fn to_floats(self) -> F32x4 {
                F32x4(vcvtq_f32_s32(self.0))
            }
        }
    )*};
}

words! {
    Int16Pairs: 2 products;
    Int8Quads: 4 products;
}
