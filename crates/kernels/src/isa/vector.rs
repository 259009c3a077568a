//! What the generic loops ask of a vector.
//!
//! Every method is `unsafe` for one reason: the processor must have the vector's instruction set.
//! Loads and stores also need their selected lanes in bounds; none needs alignment.

use crate::address::Address;

/// The side of the largest square that is transposed in registers.
pub const MAX_TRANSPOSE: usize = 8;

/// Some elements side by side.
pub trait Vector: Copy {
    const LANES: usize;
    /// Bytes in one element.
    const SIZE: usize;
    type Mask: Copy;

    unsafe fn zero() -> Self;
    /// Selects lanes `start..end`.
    unsafe fn mask(start: usize, end: usize) -> Self::Mask;
    unsafe fn load(from: Address) -> Self;
    unsafe fn store(self, to: Address);
    /// Lanes outside the mask are zero, and their memory is not touched.
    unsafe fn load_masked(from: Address, mask: Self::Mask) -> Self;
    unsafe fn store_masked(self, to: Address, mask: Self::Mask);
}

/// A vector for packing.
pub trait Transpose: Vector {
    /// Transposes the square held in the first `LANES` vectors.
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]);
}

/// A vector for micro-kernels.
pub trait MultiplyAdd: Vector {
    /// What `add_product` takes from each integer in `b`.
    const OFFSET: i32 = 0;

    /// One element in every lane.
    unsafe fn splat(from: Address) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

/// How far ahead of its use memory is asked for.
pub const PREFETCH_BYTES: usize = 4096;

/// Asks for the cache line at `address`, which may be anywhere.
#[inline(always)]
pub fn prefetch(address: Address) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.0.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.0, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// The same, but only into the second-level cache.
#[inline(always)]
pub fn prefetch_far(address: Address) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.0.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Keeps the compiler from vectorising a loop across its turns. A loop whose body is a vector
/// already would get gathers and scatters.
#[inline(always)]
pub fn keep_turns_apart() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Implements [`Vector`], and [`MultiplyAdd`] if its three intrinsics follow, on a newtype.
#[cfg(target_arch = "x86_64")]
macro_rules! x86_vector {
    ($name:ident($register:ty): [$element:ty; $lanes:expr], $zero:ident, $load:ident, $store:ident,
     $mask_type:ty = $mask:expr, $load_masked:expr, $store_masked:ident
     $(; $splat:ident, $add:ident, $fma:expr)?) => {
        #[derive(Clone, Copy)]
        pub struct $name(pub $register);

        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is one intrinsic")]
        impl $crate::isa::Vector for $name {
            const LANES: usize = $lanes;
            const SIZE: usize = size_of::<$element>();
            type Mask = $mask_type;

            #[inline(always)]
            unsafe fn zero() -> Self {
                Self($zero())
            }
            #[inline(always)]
            unsafe fn mask(start: usize, end: usize) -> Self::Mask {
                $mask(start, end) as _
            }
            #[inline(always)]
            unsafe fn load(from: Address) -> Self {
                Self($load(from.0.cast()))
            }
            #[inline(always)]
            unsafe fn store(self, to: Address) {
                $store(to.0.cast(), self.0)
            }
            #[inline(always)]
            unsafe fn load_masked(from: Address, mask: Self::Mask) -> Self {
                Self($load_masked(from.0.cast(), mask))
            }
            #[inline(always)]
            unsafe fn store_masked(self, to: Address, mask: Self::Mask) {
                $store_masked(to.0.cast(), mask, self.0)
            }
        }

        $(
        #[allow(unsafe_op_in_unsafe_fn, reason = "each method is one intrinsic")]
        impl $crate::isa::MultiplyAdd for $name {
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
                Self($fma(a.0, b.0, self.0))
            }
        }
        )?
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86_vector;

/// Declares a [`TargetFeatures`](super::TargetFeatures) with these features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! target_features {
    ($name:ident: $features:literal) => {
        pub struct $name;

        impl $crate::isa::TargetFeatures for $name {
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn enter<R: $crate::isa::Routine>(arguments: &R::Arguments) {
                // SAFETY: passed on to the caller.
                unsafe { R::run(arguments) }
            }
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use target_features;
