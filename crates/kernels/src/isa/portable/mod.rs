//! Plain Rust for any processor. The compiler vectorises what it can.

pub mod words;

use bytemuck::Pod;

use super::{Kernels, MAX_TRANSPOSE, MultiplyAdd, Routine, TargetFeatures, Transpose, Vector};
use crate::address::Address;
use crate::product::MicroKernel;
use crate::sweep::Number;

pub static KERNELS: Kernels = Kernels::new::<Portable, Array<u32, 2>, Array<u64, 2>>(
    "scalar",
    MicroKernel::new::<Portable, Array<f32, 4>, 4, 2, 2>(),
    MicroKernel::new::<Portable, Array<f64, 2>, 4, 2, 2>(),
    words::kernel,
);

pub struct Portable;

impl TargetFeatures for Portable {
    #[inline(never)]
    unsafe fn enter<R: Routine>(arguments: &R::Arguments) {
        // SAFETY: passed on to the caller.
        unsafe { R::run(arguments) }
    }
}

#[derive(Clone, Copy)]
pub struct Array<T, const N: usize>([T; N]);

#[allow(unsafe_op_in_unsafe_fn, reason = "each method is one access that the caller vouches for")]
impl<T: Pod, const N: usize> Vector for Array<T, N> {
    const LANES: usize = N;
    const SIZE: usize = size_of::<T>();
    type Mask = (usize, usize);

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self([T::zeroed(); N])
    }

    #[inline(always)]
    unsafe fn mask(start: usize, end: usize) -> Self::Mask {
        (start, end)
    }

    #[inline(always)]
    unsafe fn load(from: Address) -> Self {
        Self(from.0.cast::<[T; N]>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: Address) {
        to.0.cast::<[T; N]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn load_masked(from: Address, (start, end): Self::Mask) -> Self {
        let mut vector = Self::zero();
        for lane in (0..N).filter(|lane| (start..end).contains(lane)) {
            vector.0[lane] = from.add(lane * Self::SIZE).0.cast::<T>().read_unaligned();
        }
        vector
    }

    #[inline(always)]
    unsafe fn store_masked(self, to: Address, (start, end): Self::Mask) {
        for lane in (0..N).filter(|lane| (start..end).contains(lane)) {
            to.add(lane * Self::SIZE).0.cast::<T>().write_unaligned(self.0[lane]);
        }
    }
}

impl<T: Pod, const N: usize> Transpose for Array<T, N> {
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_TRANSPOSE]) {
        for i in 0..N {
            for j in 0..i {
                (square[i].0[j], square[j].0[i]) = (square[j].0[i], square[i].0[j]);
            }
        }
    }
}

impl<T: Number, const N: usize> MultiplyAdd for Array<T, N> {
    #[inline(always)]
    unsafe fn splat(from: Address) -> Self {
        // SAFETY: passed on to the caller.
        Self([unsafe { from.0.cast::<T>().read_unaligned() }; N])
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i].add(other.0[i])))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i].add(a.0[i].multiply(b.0[i]))))
    }
}
