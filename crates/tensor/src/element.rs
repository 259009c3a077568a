//! The Rust types behind each [`DType`], and conversion between them.

use std::hash::{Hash, Hasher};

use crate::DType;
use types::*;

/// The element types that Rust itself lacks.
pub mod types {
    pub use float8::{F8E4M3, F8E5M2};
    pub use half::{bf16, f16};
    pub use num_complex::{Complex32, Complex64};

    /// A boolean as files store it: any byte but zero is true.
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(transparent)]
    pub struct Bool(pub u8);
}

/// A value of any element type, without loss.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Scalar {
    Int(i64),
    Unsigned(u64),
    Real(f64),
    Complex(f64, f64),
}

impl Scalar {
    /// Reads one element of type `dtype` from the start of `bytes`.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        crate::with_element!(dtype, T => {
            bytemuck::pod_read_unaligned::<T>(&bytes[..size_of::<T>()]).to_scalar()
        })
    }

    /// Writes the value, converted to `dtype`, at the start of `bytes`.
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        crate::with_element!(dtype, T => {
            bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&T::from_scalar(self)));
        })
    }

    /// Whether the value is zero, of either sign.
    pub fn is_zero(self) -> bool {
        Bool::from_scalar(self).0 == 0
    }

    fn bits(self) -> (u8, u64, u64) {
        match self {
            Self::Int(value) => (0, value as u64, 0),
            Self::Unsigned(value) => (1, value, 0),
            Self::Real(value) => (2, value.to_bits(), 0),
            Self::Complex(re, im) => (3, re.to_bits(), im.to_bits()),
        }
    }
}

/// Equality of bits, so that a scalar can be part of a key.
impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that arrays can hold: integers, floats and complex numbers.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;

    #[doc(hidden)]
    fn to_scalar(self) -> Scalar;

    /// Converts as numpy's `astype` does, and floats beyond `i64` saturate at its limits.
    #[doc(hidden)]
    fn from_scalar(value: Scalar) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, |$this:ident| $to:expr, |$value:ident| $from:expr) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                let $this = self;
                $to
            }

            #[inline(always)]
            fn from_scalar($value: Scalar) -> Self {
                $from
            }
        }
    };
}

macro_rules! primitives {
    ($($type:ty, $dtype:ident, $variant:ident, $wide:ty;)*) => {$(
        element!($type, $dtype, |x| Scalar::$variant(x.into()), |value| match value {
            Scalar::Int(x) => x as _,
            Scalar::Unsigned(x) => x as _,
            Scalar::Real(x) | Scalar::Complex(x, _) => x as $wide as _,
        });
    )*};
}

primitives! {
    i8, I8, Int, i64; i16, I16, Int, i64; i32, I32, Int, i64; i64, I64, Int, i64;
    u8, U8, Int, i64; u16, U16, Int, i64; u32, U32, Int, i64; u64, U64, Unsigned, i128;
    f32, F32, Real, f64; f64, F64, Real, f64;
}

/// The `f32` towards zero, with its last bit set if it is inexact. Rounding that to a narrower
/// float gives what rounding `value` itself would.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

element!(f16, F16, |x| Scalar::Real(x.to_f32_const().into()), |value| {
    f16::from_f32_const(round_to_odd(f64::from_scalar(value)))
});
element!(bf16, BF16, |x| Scalar::Real(x.to_f32().into()), |value| {
    bf16::from_f32(round_to_odd(f64::from_scalar(value)))
});
element!(F8E4M3, F8E4M3, |x| Scalar::Real(x.to_f64()), |value| Self::from_f64(f64::from_scalar(
    value
)));
element!(F8E5M2, F8E5M2, |x| Scalar::Real(x.to_f64()), |value| Self::from_f64(f64::from_scalar(
    value
)));
element!(Complex64, C128, |x| Scalar::Complex(x.re, x.im), |value| match value {
    Scalar::Complex(re, im) => Self::new(re, im),
    real => Self::new(f64::from_scalar(real), 0.0),
});
element!(Complex32, C64, |x| Scalar::Complex(x.re.into(), x.im.into()), |value| match value {
    Scalar::Complex(re, im) => Self::new(re as f32, im as f32),
    real => Self::new(f32::from_scalar(real), 0.0),
});
element!(Bool, Bool, |x| Scalar::Int((x.0 != 0).into()), |value| {
    let value = Complex64::from_scalar(value);
    Bool((value.re != 0.0 || value.im != 0.0).into())
});

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@ $dtype, $T, $body,
            Bool: $crate::types::Bool, I8: i8, I16: i16, I32: i32, I64: i64,
            U8: u8, U16: u16, U32: u32, U64: u64,
            F16: $crate::types::f16, BF16: $crate::types::bf16, F32: f32, F64: f64,
            F8E4M3: $crate::types::F8E4M3, F8E5M2: $crate::types::F8E5M2,
            C64: $crate::types::Complex32, C128: $crate::types::Complex64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("{other} is not handled here"),
        }
    };
}
