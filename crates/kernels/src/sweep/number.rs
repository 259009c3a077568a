//! The types that arithmetic is done in, with numpy's meaning for each function.

use einstream_tensor::Element;
use einstream_tensor::types::{Complex32, Complex64};

use super::exp::{exp32, exp64};

/// `f32`, `f64`, their complex forms, and `i64`, which wraps.
pub trait Number: Element {
    type Real: Element;

    fn add(self, other: Self) -> Self;
    fn subtract(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn divide(self, other: Self) -> Self;
    fn power(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn negate(self) -> Self;
    fn abs(self) -> Self::Real;
    fn abs_squared(self) -> Self::Real;
    fn conj(self) -> Self;
    fn exp(self) -> Self;
    fn sqrt(self) -> Self;
}

/// Writes each method as `name(arguments) -> result = expression;`, always inlined.
macro_rules! methods {
    ($($name:ident($this:ident $(, $other:ident)?) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)?) -> $result {
            let $this = self;
            $body
        }
    )*};
}

macro_rules! floats {
    ($real:ty, $complex:ty, $exp:ident) => {
        impl Number for $real {
            type Real = Self;
            methods! {
                add(a, b) -> Self = a + b;
                subtract(a, b) -> Self = a - b;
                multiply(a, b) -> Self = a * b;
                divide(a, b) -> Self = a / b;
                power(a, b) -> Self = a.powf(b);
                min(a, b) -> Self = if (a < b) | a.is_nan() { a } else { b };
                max(a, b) -> Self = if (a > b) | a.is_nan() { a } else { b };
                negate(a) -> Self = -a;
                abs(a) -> Self = <$real>::abs(a);
                abs_squared(a) -> Self = a * a;
                conj(a) -> Self = a;
                exp(a) -> Self = $exp(a);
                sqrt(a) -> Self = <$real>::sqrt(a);
            }
        }

        impl Number for $complex {
            type Real = $real;
            methods! {
                add(a, b) -> Self = a + b;
                subtract(a, b) -> Self = a - b;
                multiply(a, b) -> Self = a * b;
                // Smith's method: the divisor's squared norm could overflow.
                divide(a, b) -> Self = if b.re == 0.0 && b.im == 0.0 {
                    a / b.re.abs()
                } else if b.re.abs() >= b.im.abs() {
                    let ratio = b.im / b.re;
                    Self::new(a.re + a.im * ratio, a.im - a.re * ratio) / (b.re + b.im * ratio)
                } else {
                    let ratio = b.re / b.im;
                    Self::new(a.re * ratio + a.im, a.im * ratio - a.re) / (b.im + b.re * ratio)
                };
                power(a, b) -> Self = if b.im == 0.0 && b.re.fract() == 0.0 && b.re.abs() < 100.0 {
                    let power = a.powu(b.re.abs() as u32);
                    if b.re < 0.0 { Self::new(1.0, 0.0).divide(power) } else { power }
                } else if a.re == 0.0 && a.im == 0.0 && b.re > 0.0 {
                    Self::new(0.0, 0.0)
                } else {
                    a.powc(b)
                };
                min(a, b) -> Self = if (a.re, a.im) < (b.re, b.im) || a.is_nan() { a } else { b };
                max(a, b) -> Self = if (a.re, a.im) > (b.re, b.im) || a.is_nan() { a } else { b };
                negate(a) -> Self = -a;
                abs(a) -> $real = a.norm();
                abs_squared(a) -> $real = a.norm_sqr();
                conj(a) -> Self = Self::new(a.re, -a.im);
                exp(a) -> Self = <$complex>::exp(a);
                sqrt(a) -> Self = <$complex>::sqrt(a);
            }
        }
    };
}

floats!(f32, Complex32, exp32);
floats!(f64, Complex64, exp64);

/// Division, `exp` and `sqrt` of integers are planned as floats; here they truncate.
impl Number for i64 {
    type Real = Self;
    methods! {
        add(a, b) -> Self = a.wrapping_add(b);
        subtract(a, b) -> Self = a.wrapping_sub(b);
        multiply(a, b) -> Self = a.wrapping_mul(b);
        divide(a, b) -> Self = a.checked_div(b).unwrap_or(0);
        power(a, b) -> Self = match (a, b) {
            // `wrapping_pow` takes 32 bits of exponent at a time.
            (_, 0..) => a.wrapping_pow(b as u32 & 0x7fff_ffff).wrapping_mul(
                a.wrapping_pow(1 << 31).wrapping_pow((b >> 31) as u32),
            ),
            (1 | -1, _) => a.wrapping_pow((b & 1) as u32),
            _ => 0,
        };
        min(a, b) -> Self = Ord::min(a, b);
        max(a, b) -> Self = Ord::max(a, b);
        negate(a) -> Self = a.wrapping_neg();
        abs(a) -> Self = a.wrapping_abs();
        abs_squared(a) -> Self = a.wrapping_mul(a);
        conj(a) -> Self = a;
        exp(a) -> Self = (a as f64).exp() as i64;
        sqrt(a) -> Self = a.checked_isqrt().unwrap_or(0);
    }
}
