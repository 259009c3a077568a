//! The operations that are written once, in double precision, for floats of both widths.
//!
//! A [`Formula`] has a case for real numbers, which must have no branches, and may have one for complex
//! numbers and one for integers. Arguments that the real case cannot take, such as the sine of 1e20, are
//! *hard*: a loop looks for them in each vector, and hands them to the standard library.

use std::f64::consts::{LN_2, LN_10};
use std::marker::PhantomData;

use einstream_tensor::types::Complex64;

use super::elementary::{self as real, MAX_ANGLE};
use super::functions::{Function, Number};

/// An operation on up to two numbers. A checked program never reaches a case that its row does not take.
pub trait Formula {
    const READS_BOTH: bool = false;
    const HAS_HARD_CASES: bool = false;

    /// With `IS_SINGLE` the result need only be as good as an `f32`.
    fn real<const IS_SINGLE: bool>(a: f64, b: f64) -> f64;

    #[inline(always)]
    fn is_hard(_a: f64, _b: f64) -> bool {
        false
    }

    fn hard(a: f64, _b: f64) -> f64 {
        a
    }

    #[inline(always)]
    fn complex(a: Complex64) -> Complex64 {
        a
    }

    #[inline(always)]
    fn integer(a: i64, _b: i64) -> i64 {
        a
    }
}

/// The formula `F` as a function of any type.
pub struct By<F>(PhantomData<F>);

impl<T: Number, F: Formula> Function<T> for By<F> {
    type Output = T;
    const READS_BOTH: bool = F::READS_BOTH;
    const TAKES_SPLATS: bool = F::READS_BOTH;
    const HAS_HARD_CASES: bool =
        F::HAS_HARD_CASES && !T::DTYPE.is_exact() && !T::DTYPE.is_complex();

    #[inline(always)]
    fn apply(a: T, b: T) -> T {
        a.by_formula::<F>(b)
    }

    #[inline(always)]
    fn is_hard(a: T, b: T) -> bool {
        F::is_hard(a.widened(), b.widened())
    }

    #[cold]
    #[inline(never)]
    fn apply_hard(a: T, b: T) -> T {
        T::from_scalar(einstream_tensor::Scalar::Real(F::hard(a.widened(), b.widened())))
    }
}

/// Declares a [`Formula`] for each `Name(arguments) { cases }`. In the real case, `S` is `IS_SINGLE`.
macro_rules! formulas {
    ($($name:ident($a:ident $(, $b:ident)?) {
        real: $real:expr
        $(, hard if $is_hard:expr => $hard:expr)?
        $(, complex: $complex:expr)?
        $(, integer: $integer:expr)?
    })*) => {$(
        pub struct $name;

        formulas!(@cases $name, $a, [$($b)? _b], $real, [$($is_hard, $hard)?], [$($complex)?], [$($integer)?]);
    )*};
    (@cases $name:ident, $a:ident, [$b:ident $($unused:ident)?], $real:expr,
        [$($is_hard:expr, $hard:expr)?], [$($complex:expr)?], [$($integer:expr)?]) => {
        #[allow(unused_variables, reason = "a case need not read every argument")]
        impl Formula for $name {
            $(const READS_BOTH: bool = !stringify!($unused).is_empty();)?

            #[inline(always)]
            fn real<const S: bool>($a: f64, $b: f64) -> f64 {
                $real
            }
            $(
                const HAS_HARD_CASES: bool = true;

                #[inline(always)]
                fn is_hard($a: f64, $b: f64) -> bool {
                    $is_hard
                }

                fn hard($a: f64, $b: f64) -> f64 {
                    $hard
                }
            )?
            $(fn complex($a: Complex64) -> Complex64 {
                $complex
            })?
            $(#[inline(always)]
            fn integer($a: i64, $b: i64) -> i64 {
                $integer
            })?
        }
    };
}

formulas! {
    Log(x) { real: real::log::<S>(x), complex: x.ln() }
    Log2(x) { real: real::log2::<S>(x), complex: x.ln() / LN_2 }
    Log10(x) { real: real::log10::<S>(x), complex: x.ln() / LN_10 }
    Log1p(x) { real: real::log1p::<S>(x), complex: complex_log1p(x) }
    Expm1(x) { real: real::expm1::<S>(x), complex: complex_expm1(x) }
    Sin(x) { real: real::sin_cos::<S>(x).0, hard if x.abs() > MAX_ANGLE => x.sin(), complex: x.sin() }
    Cos(x) { real: real::sin_cos::<S>(x).1, hard if x.abs() > MAX_ANGLE => x.cos(), complex: x.cos() }
    Tan(x) {
        real: real::sin_cos::<S>(x).0 / real::sin_cos::<S>(x).1,
        hard if x.abs() > MAX_ANGLE => x.tan(),
        complex: swapped(complex_tanh(swapped(x)))
    }
    Sinh(x) { real: real::sinh::<S>(x), complex: x.sinh() }
    Cosh(x) { real: real::cosh(x), complex: x.cosh() }
    Tanh(x) { real: real::tanh::<S>(x), complex: complex_tanh(x) }
    Arcsin(x) { real: real::arctan2::<S>(x, ((1.0 - x) * (1.0 + x)).sqrt()) }
    Arccos(x) { real: real::arctan2::<S>(((1.0 - x) * (1.0 + x)).sqrt(), x) }
    Arctan(x) { real: real::arctan2::<S>(x, 1.0) }
    Arcsinh(x) { real: real::arcsinh::<S>(x) }
    Arccosh(x) { real: real::arccosh::<S>(x) }
    Arctanh(x) { real: real::arctanh::<S>(x) }
    Sign(x) { real: if x == 0.0 { 0.0 } else { x.signum() }, integer: x.signum() }
    Floor(x) { real: x.floor() }
    Ceil(x) { real: x.ceil() }
    Trunc(x) { real: x.trunc() }
    Rint(x) { real: x.round_ties_even() }

    BitAnd(a, b) { real: a, integer: a & b }
    BitOr(a, b) { real: a, integer: a | b }
    BitXor(a, b) { real: a, integer: a ^ b }
    FloorDivide(a, b) {
        real: divide_with_rest(a, b).0,
        hard if is_hard_to_divide(a, b) => divide_slowly(a, b).0,
        integer: divide_integers(a, b).0
    }
    Remainder(a, b) {
        real: divide_with_rest(a, b).1,
        hard if is_hard_to_divide(a, b) => divide_slowly(a, b).1,
        integer: divide_integers(a, b).1
    }
    Arctan2(y, x) { real: real::arctan2::<S>(y, x), hard if is_extreme(y, x) => y.atan2(x) }
    Hypot(a, b) { real: (a * a + b * b).sqrt(), hard if is_extreme(a, b) => a.hypot(b) }
}

/// Whether the squares of `a` and `b` would leave the range of `f64`, or one is infinite.
#[inline(always)]
fn is_extreme(a: f64, b: f64) -> bool {
    (a.abs() > 1e150) | (b.abs() > 1e150) | (a.abs() + b.abs() < 1e-150)
}

/// `a // b` and `a % b`.
#[inline(always)]
fn divide_with_rest(a: f64, b: f64) -> (f64, f64) {
    let quotient = (a / b).floor();
    let rest = (-quotient).mul_add(b, a);
    // The division may have rounded up to a whole number.
    let is_over = (rest != 0.0) & ((rest < 0.0) != (b < 0.0));
    if is_over { (quotient - 1.0, rest + b) } else { (quotient, rest.copysign(b)) }
}

/// Whether the quotient is too large to be exact, or the divisor is infinite.
#[inline(always)]
fn is_hard_to_divide(a: f64, b: f64) -> bool {
    ((a / b).abs() > 1e15) | b.is_infinite()
}

fn divide_slowly(a: f64, b: f64) -> (f64, f64) {
    let rest = a % b;
    if b == 0.0 {
        return (a / b, rest);
    }
    let quotient = ((a - rest) / b).round().copysign(a / b);
    let is_over = rest != 0.0 && (rest < 0.0) != (b < 0.0);
    if is_over { (quotient - 1.0, rest + b) } else { (quotient, rest.copysign(b)) }
}

#[inline(always)]
fn divide_integers(a: i64, b: i64) -> (i64, i64) {
    if b == 0 {
        return (0, 0);
    }
    let quotient = a.wrapping_div(b);
    let rest = a.wrapping_rem(b);
    if rest != 0 && (rest < 0) != (b < 0) { (quotient - 1, rest + b) } else { (quotient, rest) }
}

fn complex_log1p(z: Complex64) -> Complex64 {
    let plain = (1.0 + z).ln();
    let is_small = z.norm_sqr() < 0.25;
    let re = if is_small { 0.5 * (z.re * (2.0 + z.re) + z.im * z.im).ln_1p() } else { plain.re };
    Complex64::new(re, plain.im)
}

fn complex_expm1(z: Complex64) -> Complex64 {
    let half_sine = (0.5 * z.im).sin();
    Complex64::new(
        z.re.exp_m1() * z.im.cos() - 2.0 * half_sine * half_sine,
        z.re.exp() * z.im.sin(),
    )
}

/// By the addition theorem, in which nothing overflows.
fn complex_tanh(z: Complex64) -> Complex64 {
    let tanh = z.re.tanh();
    let tan = z.im.tan();
    let parts = Complex64::new(tanh * (1.0 + tan * tan), tan / z.re.cosh().powi(2));
    parts / (1.0 + (tanh * tan).powi(2))
}

fn swapped(z: Complex64) -> Complex64 {
    Complex64::new(z.im, z.re)
}
