//! What each element-wise operation computes, with numpy's meaning.
//!
//! A new variant of [`Unary`] or [`Binary`] does not compile until it has its loop, and all of that
//! is in this file. Follow `Sqrt` from top to bottom:
//!
//! 1. an arm of [`unary_loop`] (or of [`binary_loop`]), which has no catch-all;
//! 2. a line of `unary_functions!` (or of `binary_functions!`), which names the method to call;
//! 3. that method of [`Number`], and its formula for real numbers, complex numbers and integers.
//!
//! An operation that is as well computed in `f64` for both widths needs only that arm, and a line in
//! `formulas.rs`: follow `Log`.
//!
//! The formula is inlined into a loop for each instruction set. It vectorises if it has no calls and
//! no branches, and is right either way. One that calls the C library needs only one loop: see the arm
//! for `Power`. `tests/naive/operations.rs` checks it against the operation's row in
//! the table of `einstream-tensor`, with no new code.

use einstream_tensor::types::{Complex32, Complex64};
use einstream_tensor::{Binary, Element, Unary};

use super::exp::{exp32, exp64};
use super::formulas::{self, By, Formula};
use super::rows::{Map, RowFunction};
use crate::isa::{Portable, TargetFeatures};

/// The loop for `function` on elements of type `T`, which takes `N` at a time with the features `X`.
pub fn unary_loop<X: TargetFeatures, T: Number, const N: usize>(function: Unary) -> RowFunction {
    match function {
        Unary::Negate => X::enter::<Map<T, Negate, N>>,
        Unary::Abs => X::enter::<Map<T, Abs, N>>,
        Unary::AbsSquared => X::enter::<Map<T, AbsSquared, N>>,
        Unary::Conj => X::enter::<Map<T, Conj, N>>,
        Unary::Exp => X::enter::<Map<T, Exp, N>>,
        Unary::Sqrt => X::enter::<Map<T, Sqrt, N>>,
        Unary::Log => X::enter::<Map<T, By<formulas::Log>, N>>,
        Unary::Log2 => X::enter::<Map<T, By<formulas::Log2>, N>>,
        Unary::Log10 => X::enter::<Map<T, By<formulas::Log10>, N>>,
        Unary::Log1p => X::enter::<Map<T, By<formulas::Log1p>, N>>,
        Unary::Expm1 => X::enter::<Map<T, By<formulas::Expm1>, N>>,
        Unary::Sin => X::enter::<Map<T, By<formulas::Sin>, N>>,
        Unary::Cos => X::enter::<Map<T, By<formulas::Cos>, N>>,
        Unary::Tan => X::enter::<Map<T, By<formulas::Tan>, N>>,
        Unary::Sinh => X::enter::<Map<T, By<formulas::Sinh>, N>>,
        Unary::Cosh => X::enter::<Map<T, By<formulas::Cosh>, N>>,
        Unary::Tanh => X::enter::<Map<T, By<formulas::Tanh>, N>>,
        Unary::Arcsin => X::enter::<Map<T, By<formulas::Arcsin>, N>>,
        Unary::Arccos => X::enter::<Map<T, By<formulas::Arccos>, N>>,
        Unary::Arctan => X::enter::<Map<T, By<formulas::Arctan>, N>>,
        Unary::Arcsinh => X::enter::<Map<T, By<formulas::Arcsinh>, N>>,
        Unary::Arccosh => X::enter::<Map<T, By<formulas::Arccosh>, N>>,
        Unary::Arctanh => X::enter::<Map<T, By<formulas::Arctanh>, N>>,
        Unary::Sign => X::enter::<Map<T, By<formulas::Sign>, N>>,
        Unary::Floor => X::enter::<Map<T, By<formulas::Floor>, N>>,
        Unary::Ceil => X::enter::<Map<T, By<formulas::Ceil>, N>>,
        Unary::Trunc => X::enter::<Map<T, By<formulas::Trunc>, N>>,
        Unary::Rint => X::enter::<Map<T, By<formulas::Rint>, N>>,
        Unary::Real => X::enter::<Map<T, RealPart, N>>,
        Unary::Imag => X::enter::<Map<T, ImagPart, N>>,
        Unary::IsNan => X::enter::<Map<T, IsNan, N>>,
        Unary::IsInf => X::enter::<Map<T, IsInf, N>>,
        Unary::IsFinite => X::enter::<Map<T, IsFinite, N>>,
        Unary::Not => X::enter::<Map<T, Not, N>>,
    }
}

/// As [`unary_loop`].
pub fn binary_loop<X: TargetFeatures, T: Number, const N: usize>(function: Binary) -> RowFunction {
    match function {
        Binary::Add => X::enter::<Map<T, Add, N>>,
        Binary::Subtract => X::enter::<Map<T, Subtract, N>>,
        Binary::Multiply => X::enter::<Map<T, Multiply, N>>,
        Binary::Divide => X::enter::<Map<T, Divide, N>>,
        // A call into the C library does not vectorise, so one loop serves every instruction set.
        Binary::Power => Portable::enter::<Map<T, Power, 1>>,
        Binary::Min => X::enter::<Map<T, Min, N>>,
        Binary::Max => X::enter::<Map<T, Max, N>>,
        Binary::Equal => X::enter::<Map<T, Equal, N>>,
        Binary::NotEqual => X::enter::<Map<T, NotEqual, N>>,
        Binary::Less => X::enter::<Map<T, Less, N>>,
        Binary::LessEqual => X::enter::<Map<T, LessEqual, N>>,
        Binary::And => X::enter::<Map<T, And, N>>,
        Binary::Or => X::enter::<Map<T, Or, N>>,
        Binary::Xor => X::enter::<Map<T, Xor, N>>,
        Binary::BitAnd => X::enter::<Map<T, By<formulas::BitAnd>, N>>,
        Binary::BitOr => X::enter::<Map<T, By<formulas::BitOr>, N>>,
        Binary::BitXor => X::enter::<Map<T, By<formulas::BitXor>, N>>,
        Binary::FloorDivide => X::enter::<Map<T, By<formulas::FloorDivide>, N>>,
        Binary::Remainder => X::enter::<Map<T, By<formulas::Remainder>, N>>,
        Binary::Arctan2 => X::enter::<Map<T, By<formulas::Arctan2>, N>>,
        Binary::Hypot => X::enter::<Map<T, By<formulas::Hypot>, N>>,
    }
}

/// A function of elements as a type, so that a loop is compiled for it. Unary ones ignore `b`.
pub trait Function<T> {
    type Output: Element;
    const READS_BOTH: bool;
    /// Whether one argument may be a splat while the result is not.
    const TAKES_SPLATS: bool;
    /// Whether there are arguments that only [`Self::apply_hard`] gets right.
    const HAS_HARD_CASES: bool = false;

    fn apply(a: T, b: T) -> Self::Output;

    #[inline(always)]
    fn is_hard(_a: T, _b: T) -> bool {
        false
    }

    fn apply_hard(a: T, b: T) -> Self::Output {
        Self::apply(a, b)
    }
}

/// Declares a [`Function`] for each `Name = method -> Output;`.
macro_rules! unary_functions {
    ($($name:ident = $method:ident -> $output:ty;)*) => {$(
        pub struct $name;

        impl<T: Number> Function<T> for $name {
            type Output = $output;
            const READS_BOTH: bool = false;
            const TAKES_SPLATS: bool = false;

            #[inline(always)]
            fn apply(a: T, _: T) -> $output {
                a.$method()
            }
        }
    )*};
}

/// Declares a [`Function`] for each `Name = method;`.
macro_rules! binary_functions {
    ($($name:ident = $method:ident;)*) => {$(
        pub struct $name;

        impl<T: Number> Function<T> for $name {
            type Output = T;
            const READS_BOTH: bool = true;
            const TAKES_SPLATS: bool = true;

            #[inline(always)]
            fn apply(a: T, b: T) -> T {
                a.$method(b)
            }
        }
    )*};
}

/// Declares a [`Function`] for each `Name(arguments) = condition;`. It gives 1 where that holds, and else 0.
macro_rules! tests {
    ($($name:ident($a:ident $(, $b:ident)?) = $holds:expr;)*) => {$(
        pub struct $name;

        impl<T: Number> Function<T> for $name {
            type Output = T::Real;
            const READS_BOTH: bool = !stringify!($($b)?).is_empty();
            const TAKES_SPLATS: bool = <Self as Function<T>>::READS_BOTH;

            #[inline(always)]
            fn apply($a: T, _second: T) -> T::Real {
                $(let $b = _second;)?
                T::truth($holds)
            }
        }
    )*};
}

tests! {
    IsNan(a) = a.has_nan();
    IsInf(a) = a.has_infinity();
    IsFinite(a) = !(a.has_nan() | a.has_infinity());
    Not(a) = !a.is_true();
    Equal(a, b) = a == b;
    NotEqual(a, b) = a != b;
    Less(a, b) = a.real_part() < b.real_part();
    LessEqual(a, b) = a.real_part() <= b.real_part();
    And(a, b) = a.is_true() & b.is_true();
    Or(a, b) = a.is_true() | b.is_true();
    Xor(a, b) = a.is_true() ^ b.is_true();
}

unary_functions! {
    RealPart = real_part -> T::Real;
    ImagPart = imag_part -> T::Real;
    Negate = negate -> T;
    Abs = abs -> T::Real;
    AbsSquared = abs_squared -> T::Real;
    Conj = conj -> T;
    Exp = exp -> T;
    Sqrt = sqrt -> T;
}

binary_functions! {
    Add = add;
    Subtract = subtract;
    Multiply = multiply;
    Divide = divide;
    Power = power;
    Min = min;
    Max = max;
}

/// The first argument as it is: for copies, and for the terms of a plain reduction.
pub struct First;

impl<T: Number> Function<T> for First {
    type Output = T;
    const READS_BOTH: bool = false;
    const TAKES_SPLATS: bool = true;

    #[inline(always)]
    fn apply(a: T, _: T) -> T {
        a
    }
}

/// The first argument times itself, for the terms of a norm.
pub struct Square;

impl<T: Number> Function<T> for Square {
    type Output = T;
    const READS_BOTH: bool = false;
    const TAKES_SPLATS: bool = false;

    #[inline(always)]
    fn apply(a: T, _: T) -> T {
        a.multiply(a)
    }
}

/// The same, but zero for a NaN.
pub struct SquareOfNumber;

impl Function<f64> for SquareOfNumber {
    type Output = f64;
    const READS_BOTH: bool = false;
    const TAKES_SPLATS: bool = false;

    #[inline(always)]
    fn apply(a: f64, _: f64) -> f64 {
        if a.is_nan() { 0.0 } else { a * a }
    }
}

/// A type that arithmetic is done in: `f32`, `f64`, their complex forms, and `i64`, which wraps.
pub trait Number: Element + PartialEq {
    type Real: Element + PartialOrd;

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
    fn real_part(self) -> Self::Real;
    fn imag_part(self) -> Self::Real;
    fn has_nan(self) -> bool;
    fn has_infinity(self) -> bool;
    /// The real part as an `f64`.
    fn widened(self) -> f64;
    fn by_formula<F: Formula>(self, other: Self) -> Self;
    /// 1 or 0.
    fn truth(holds: bool) -> Self::Real;

    #[inline(always)]
    fn is_true(self) -> bool {
        self != Self::zeroed()
    }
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

/// The formulas for a real type and for its complex form.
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
                real_part(a) -> Self = a;
                imag_part(_a) -> Self = 0.0;
                has_nan(a) -> bool = a.is_nan();
                has_infinity(a) -> bool = a.is_infinite();
                widened(a) -> f64 = a.into();
            }

            #[inline(always)]
            fn by_formula<F: Formula>(self, other: Self) -> Self {
                F::real::<{ size_of::<$real>() == 4 }>(self.into(), other.into()) as $real
            }

            #[inline(always)]
            fn truth(holds: bool) -> Self {
                if holds { 1.0 } else { 0.0 }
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
                // Small whole powers by multiplying, which is more accurate than the logarithm.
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
                real_part(a) -> $real = a.re;
                imag_part(a) -> $real = a.im;
                has_nan(a) -> bool = a.is_nan();
                has_infinity(a) -> bool = a.re.is_infinite() | a.im.is_infinite();
                widened(a) -> f64 = a.re.into();
            }

            #[inline(always)]
            fn by_formula<F: Formula>(self, _: Self) -> Self {
                Self::from_scalar(F::complex(Complex64::from_scalar(self.to_scalar())).to_scalar())
            }

            #[inline(always)]
            fn truth(holds: bool) -> $real {
                <$real>::truth(holds)
            }
        }
    };
}

floats!(f32, Complex32, exp32);
floats!(f64, Complex64, exp64);

/// Division, `exp` and `sqrt` of integers are planned as floats, and a checked program has none.
/// So their formulas here never run, and any will do.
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
        real_part(a) -> Self = a;
        imag_part(_a) -> Self = 0;
        has_nan(_a) -> bool = false;
        has_infinity(_a) -> bool = false;
        widened(a) -> f64 = a as f64;
    }

    #[inline(always)]
    fn by_formula<F: Formula>(self, other: Self) -> Self {
        F::integer(self, other)
    }

    #[inline(always)]
    fn truth(holds: bool) -> Self {
        holds.into()
    }
}
