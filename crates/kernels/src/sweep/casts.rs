//! The loops that convert between types.
//!
//! Any pair of types has a plain loop, which converts as [`Element::from_scalar`] does. The pairs that
//! large arrays are usually read or written through also have a loop for each instruction set. Those
//! give the same values, by formulas without branches, which the compiler turns into vectors.

use std::marker::PhantomData;

use einstream_tensor::types::{Bool, Complex32, Complex64, bf16, f16};
use einstream_tensor::{DType, Element, with_element};

use super::rows::{RowArguments, RowFunction};
use crate::address::{read, write};
use crate::isa::{Kernels, Routine, TargetFeatures, keep_turns_apart};

/// Elements in one turn of a vectorised loop: a cache line of `f32`.
const LANES: usize = 16;

/// The loop that converts `a`, which is no splat, between two types. One of the two must be a type
/// that arithmetic is done in.
pub fn cast_function(kernels: &Kernels, from: DType, to: DType) -> RowFunction {
    (kernels.cast_function)(from, to).unwrap_or_else(|| plain_cast_function(from, to))
}

/// The loops that are compiled with the features `X`.
pub fn vectorised_cast_function<X: TargetFeatures>(from: DType, to: DType) -> Option<RowFunction> {
    fn from_integer<X: TargetFeatures, A>(to: DType) -> Option<RowFunction>
    where
        A: Convert<i64> + Convert<f32> + Convert<f64>,
    {
        match to {
            DType::I64 => Some(X::enter::<Cast<A, i64>>),
            DType::F32 => Some(X::enter::<Cast<A, f32>>),
            DType::F64 => Some(X::enter::<Cast<A, f64>>),
            _ => None,
        }
    }
    match (from, to) {
        (DType::Bool, _) => from_integer::<X, Bool>(to),
        (DType::I8, _) => from_integer::<X, i8>(to),
        (DType::U8, _) => from_integer::<X, u8>(to),
        (DType::I16, _) => from_integer::<X, i16>(to),
        (DType::U16, _) => from_integer::<X, u16>(to),
        (DType::I32, _) => from_integer::<X, i32>(to),
        (DType::F16, DType::F32) => Some(X::enter::<Cast<f16, f32>>),
        (DType::F16, DType::F64) => Some(X::enter::<Cast<f16, f64>>),
        (DType::BF16, DType::F32) => Some(X::enter::<Cast<bf16, f32>>),
        (DType::F32, DType::F16) => Some(X::enter::<Cast<f32, f16>>),
        (DType::F32, DType::BF16) => Some(X::enter::<Cast<f32, bf16>>),
        (DType::F32, DType::Bool) => Some(X::enter::<Cast<f32, Bool>>),
        (DType::F64, DType::Bool) => Some(X::enter::<Cast<f64, Bool>>),
        (DType::I64, DType::F32) => Some(X::enter::<Cast<i64, f32>>),
        (DType::I64, DType::F64) => Some(X::enter::<Cast<i64, f64>>),
        (DType::F32, DType::F64) => Some(X::enter::<Cast<f32, f64>>),
        (DType::F64, DType::F32) => Some(X::enter::<Cast<f64, f32>>),
        _ => None,
    }
}

/// A conversion to `B` that has no branches.
pub trait Convert<B>: Copy {
    fn convert(self) -> B;
}

impl<T: Copy> Convert<T> for T {
    #[inline(always)]
    fn convert(self) -> T {
        self
    }
}

/// Conversions that the language has.
macro_rules! by_as {
    ($to:ty: $($from:ty),*) => {$(
        impl Convert<$to> for $from {
            #[inline(always)]
            fn convert(self) -> $to {
                self as $to
            }
        }
    )*};
}

by_as!(i64: i8, u8, i16, u16, i32);
by_as!(f32: i8, u8, i16, u16, i32, i64, f64);
by_as!(f64: i8, u8, i16, u16, i32, i64, f32);

/// Conversions from and to booleans.
macro_rules! by_truth {
    ($($number:ty),*) => {$(
        impl Convert<$number> for Bool {
            #[inline(always)]
            fn convert(self) -> $number {
                (self.0 != 0).into()
            }
        }

        impl Convert<Bool> for $number {
            #[inline(always)]
            fn convert(self) -> Bool {
                Bool((self != <$number>::default()).into())
            }
        }
    )*};
}

by_truth!(i64, f32, f64);

// An `f32` has 8 bits of exponent and 23 of fraction, and an `f16` has 5 and 10. A `bf16` is the upper
// half of an `f32`. These constants are all in the bits of an `f32`.
const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0xff << 23;
/// The bit that makes a NaN quiet.
const QUIET: u32 = 1 << 22;
/// The bits of fraction that an `f16` lacks.
const F16_SHIFT: u32 = 13;
/// The difference between the biases of the two exponents, 127 and 15.
const F16_REBIAS: u32 = 112 << 23;
/// 2⁻¹⁴, the least normal `f16`.
const F16_LEAST_NORMAL: u32 = 113 << 23;
/// 2¹⁶. This is what the exponent of an `f16` that is not finite would stand for.
const F16_OVERFLOW: u32 = 143 << 23;

/// `bits` without its lowest `shift` bits, rounded to the nearest, and in a tie to even.
#[inline(always)]
fn shift_rounding(bits: u32, shift: u32) -> u32 {
    let is_odd = (bits >> shift) & 1;
    bits.wrapping_add((1 << (shift - 1)) - 1 + is_odd) >> shift
}

impl Convert<f32> for f16 {
    #[inline(always)]
    fn convert(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let normal = ((bits & 0x7fff) << F16_SHIFT) + F16_REBIAS;
        // A subnormal number is what its fraction would add to the least normal one.
        let with_leading_one = f32::from_bits(normal | F16_LEAST_NORMAL);
        let subnormal = (with_leading_one - f32::from_bits(F16_LEAST_NORMAL)).to_bits();
        let not_finite = normal | INFINITY;
        let size = if normal < F16_LEAST_NORMAL { subnormal } else { normal };
        let size = if normal >= F16_OVERFLOW { not_finite } else { size };
        f32::from_bits(size | ((bits << 16) & SIGN))
    }
}

impl Convert<f64> for f16 {
    #[inline(always)]
    fn convert(self) -> f64 {
        f64::from(Convert::<f32>::convert(self))
    }
}

impl Convert<f16> for f32 {
    #[inline(always)]
    fn convert(self) -> f16 {
        const F16_INFINITY: u32 = 0x7c00;
        let size = self.to_bits() & !SIGN;
        // A carry out of the fraction raises the exponent, up to infinity, as it should.
        let normal = shift_rounding(size.wrapping_sub(F16_REBIAS), F16_SHIFT);
        // The last bit of 0.5 is worth 2⁻²⁴, as is that of a subnormal `f16`, so adding it rounds.
        let subnormal = (f32::from_bits(size) + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let nan = ((size | QUIET) >> F16_SHIFT) & 0x7fff;
        let bits = if size < F16_LEAST_NORMAL { subnormal } else { normal };
        let bits = if size >= F16_OVERFLOW { F16_INFINITY } else { bits };
        let bits = if size > INFINITY { nan } else { bits };
        f16::from_bits((bits | ((self.to_bits() & SIGN) >> 16)) as u16)
    }
}

impl Convert<f32> for bf16 {
    #[inline(always)]
    fn convert(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Convert<bf16> for f32 {
    #[inline(always)]
    fn convert(self) -> bf16 {
        let bits = self.to_bits();
        let upper = if self.is_nan() { (bits | QUIET) >> 16 } else { shift_rounding(bits, 16) };
        bf16::from_bits(upper as u16)
    }
}

/// The vectorised loop from `A` to `B`.
struct Cast<A, B>(PhantomData<(A, B)>);

impl<A: Convert<B>, B: Element> Routine for Cast<A, B> {
    type Arguments = RowArguments;

    #[inline(always)]
    unsafe fn run(arguments: &RowArguments) {
        // Copies, which the compiler knows that no store changes.
        let RowArguments { a, out, rows, lanes, .. } = *arguments;
        for row in 0..rows {
            let from = a.row(row);
            let to = out.row(row);
            let mut lane = 0;
            // SAFETY: the caller vouches for the rows, and every lane is below `lanes`.
            unsafe {
                while lane + LANES <= lanes {
                    a.prefetch::<A>(from, lane);
                    let values = read::<A, LANES>(from, lane);
                    let mut converted = [B::zeroed(); LANES];
                    for i in 0..LANES {
                        converted[i] = values[i].convert();
                    }
                    write(to, lane, converted);
                    lane += LANES;
                    keep_turns_apart();
                }
                while lane < lanes {
                    write(to, lane, [read::<A, 1>(from, lane)[0].convert()]);
                    lane += 1;
                    keep_turns_apart();
                }
            }
        }
    }
}

/// The loop for any two types, on any processor.
fn plain_cast_function(from: DType, to: DType) -> RowFunction {
    unsafe fn cast<A: Element, B: Element>(arguments: &RowArguments) {
        // Copies, which the compiler knows that no store changes.
        let RowArguments { a, out, rows, lanes, .. } = *arguments;
        for row in 0..rows {
            let from = a.row(row);
            let to = out.row(row);
            for lane in 0..lanes {
                // SAFETY: the caller vouches for the rows.
                unsafe {
                    write(to, lane, [B::from_scalar(read::<A, 1>(from, lane)[0].to_scalar())])
                }
            }
        }
    }
    /// The loop from `T` to `other` if `is_from`, and else the one from `other` to `T`.
    fn between<T: Element>(other: DType, is_from: bool) -> RowFunction {
        with_element!(other, U => if is_from { cast::<T, U> } else { cast::<U, T> })
    }
    // One of the two is a type that arithmetic is done in, which spares most pairs a loop.
    let is_from = to != to.arithmetic();
    let (arithmetic, other) = if is_from { (from, to) } else { (to, from) };
    with_element!(@ arithmetic, T, between::<T>(other, is_from),
        I64: i64, F32: f32, F64: f64, C64: Complex32, C128: Complex64)
}
