//! NEON, which every 64-bit ARM processor has: 32 registers of 128 bits. A tile is 8 rows by 3
//! vectors.

mod weights;
mod words;

use std::arch::aarch64::*;

use super::portable::Array;
use super::{Kernels, MAX_TRANSPOSE, MultiplyAdd, Portable, Transpose, Vector};
use crate::address::Address;
use crate::product::{MicroKernel, ThinKernel};

pub static KERNELS: Kernels = Kernels {
    has_fast_words: true,
    weights: weights::KERNELS,
    whole: Some(MicroKernel::whole::<Portable, F64x2, 8, 4, 3>()),
    thin: Some(ThinKernel::new::<Portable, F64x2, 2, 6>()),
    ..Kernels::new::<Portable, F32x4, F64x2>(
        "neon",
        MicroKernel::new::<Portable, F32x4, 8, 4, 3>(),
        MicroKernel::new::<Portable, F64x2, 8, 4, 3>(),
        words::kernel,
    )
};

/// Implements [`Vector`] and [`MultiplyAdd`] on a newtype. NEON has no masks, so edges go by lanes.
macro_rules! vector {
    ($name:ident($register:ty): [$element:ty; $lanes:expr], $splat:ident, $add:ident,
     $add_product:expr $(, offset $offset:expr)?) => {
        #[derive(Clone, Copy)]
        pub struct $name(pub $register);

        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is one access or one intrinsic")]
        impl Vector for $name {
            const LANES: usize = $lanes;
            const SIZE: usize = size_of::<$element>();
            type Mask = (usize, usize);

            #[inline(always)]
            unsafe fn zero() -> Self {
                Self($splat(<$element>::default()))
            }
            #[inline(always)]
            unsafe fn mask(start: usize, end: usize) -> Self::Mask {
                (start, end)
            }
            #[inline(always)]
            unsafe fn load(from: Address) -> Self {
                from.0.cast::<Self>().read_unaligned()
            }
            #[inline(always)]
            unsafe fn store(self, to: Address) {
                to.0.cast::<Self>().write_unaligned(self)
            }
            #[inline(always)]
            unsafe fn load_masked(from: Address, mask: Self::Mask) -> Self {
                std::mem::transmute(Array::<$element, $lanes>::load_masked(from, mask))
            }
            #[inline(always)]
            unsafe fn store_masked(self, to: Address, mask: Self::Mask) {
                std::mem::transmute::<Self, Array<$element, $lanes>>(self).store_masked(to, mask)
            }
        }

        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is one intrinsic")]
        impl MultiplyAdd for $name {
            $(const OFFSET: i32 = $offset;)?

            #[inline(always)]
            unsafe fn splat(from: Address) -> Self {
                Self($splat(from.0.cast::<$element>().read_unaligned()))
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                Self($add(self.0, other.0))
            }
            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                Self($add_product(self.0, a.0, b.0))
            }
        }
    };
}

use vector;

vector!(F32x4(float32x4_t): [f32; 4], vdupq_n_f32, vaddq_f32, vfmaq_f32);
vector!(F64x2(float64x2_t): [f64; 2], vdupq_n_f64, vaddq_f64, vfmaq_f64);

impl Transpose for F32x4 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        // SAFETY: these work on registers alone. Interleaving the halves twice transposes.
        unsafe {
            for _ in 0..2 {
                let [a, b, c, d] = [square[0].0, square[1].0, square[2].0, square[3].0];
                (square[0].0, square[1].0) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
                (square[2].0, square[3].0) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            }
        }
    }
}

impl Transpose for F64x2 {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        let [a, b] = [square[0].0, square[1].0];
        // SAFETY: these work on registers alone.
        (square[0].0, square[1].0) = unsafe { (vzip1q_f64(a, b), vzip2q_f64(a, b)) };
    }
}
