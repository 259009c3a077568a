//! The table of element-wise operations. `row.rs` says what the columns mean.
//!
//! A new row goes at the end of its list. An operation's position is part of the hash by which an
//! unfinished run recognises its job.

use super::{
    Algebra, Argument, ArrayCall, AtZero, Code, Cost, ErrorBound, Norms, Quantity, Row, Spelling,
    Types, UNIT_ROUNDOFF, Underflow,
};
use crate::types::Complex64;

/// Makes an enum from a list of `Variant => Row`, so that no variant can lack its row.
macro_rules! operations {
    (
        $(#[$enum_doc:meta])*
        pub enum $name:ident { $($(#[$doc:meta])* $variant:ident => $row:expr,)* }
    ) => {
        $(#[$enum_doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$doc])* $variant,)*
        }

        impl $name {
            /// All of them, in the order of the table.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its row of the table.
            #[inline]
            pub const fn row(self) -> &'static Row {
                static ROWS: [Row; $name::ALL.len()] = [$($row),*];
                &ROWS[self as usize]
            }
        }
    };
}

operations! {
    /// A function of one element.
    pub enum Unary {
        /// `-a`.
        Negate => Row {
            name: "negative",
            is_lazy_ufunc: true,
            definition: |x| -x[0],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                norm: |norms| norms.arguments[0].bound,
                algebra: Algebra::Negation,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "negative", torch: "negative", stablehlo: "negate" },
                cuda: Code::Any("-{a}"),
                triton: Code::Any("-{a}"),
            },
        },

        /// The absolute value.
        Abs => Row {
            name: "absolute",
            is_lazy_ufunc: true,
            definition: |x| x[0].norm().into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                norm: |norms| norms.arguments[0].bound,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "abs", torch: "abs", stablehlo: "abs" },
                cuda: Code::Any("absolute({a})"),
                triton: Code::Any("tl.abs({a})"),
            },
        },

        /// The square of the absolute value, which norms are sums of.
        AbsSquared => Row {
            name: "absolute_squared",
            is_lazy_ufunc: false,
            definition: |x| x[0].norm_sqr().into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude * 2.0 * x[0].nonzero_abs(),
                norm: |norms| {
                    let bound = norms.arguments[0].bound;
                    2.0 * Norms::product(bound, bound)
                },
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::AbsTimesItself,
                cuda: Code::Any("{a} * {a}"),
                triton: Code::Any("{a} * {a}"),
            },
        },

        /// The complex conjugate.
        Conj => Row {
            name: "conjugate",
            is_lazy_ufunc: true,
            definition: |x| x[0].conj(),
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                norm: |norms| norms.arguments[0].bound,
                algebra: Algebra::Conjugation,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Conjugate,
                cuda: Code::Any("{a}"),
                triton: Code::Any("{a}"),
            },
        },

        /// The exponential.
        Exp => Row {
            name: "exp",
            is_lazy_ufunc: true,
            definition: |x| x[0].exp(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            error: ErrorBound {
                magnitude: magnitude_of_exponential,
                norm: |_| f64::INFINITY,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: TRANSCENDENTAL,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "exp", torch: "exp", stablehlo: "exponential" },
                cuda: Code::Any("exp({a})"),
                triton: Code::Any("tl.exp({a})"),
            },
        },

        /// The square root.
        Sqrt => Row {
            name: "sqrt",
            is_lazy_ufunc: true,
            definition: |x| x[0].sqrt(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude / x[0].nonzero_abs().unary(Unary::Sqrt),
                norm: norm_of_root,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "sqrt", torch: "sqrt", stablehlo: "sqrt" },
                cuda: Code::Any("sqrt({a})"),
                triton: Code::Any("tl.sqrt({a})"),
            },
        },
    }
}

operations! {
    /// A function of two elements of one type.
    pub enum Binary {
        /// `a + b`.
        Add => Row {
            name: "add",
            is_lazy_ufunc: true,
            definition: |x| x[0] + x[1],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                norm: norm_of_sum,
                algebra: Algebra::Sum,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "add", torch: "add", stablehlo: "add" },
                cuda: Code::Any("{a} + {b}"),
                triton: Code::Any("{a} + {b}"),
            },
        },

        /// `a - b`.
        Subtract => Row {
            name: "subtract",
            is_lazy_ufunc: true,
            definition: |x| x[0] - x[1],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                norm: norm_of_sum,
                algebra: Algebra::Difference,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "subtract", torch: "subtract", stablehlo: "subtract" },
                cuda: Code::Any("{a} - {b}"),
                triton: Code::Any("{a} - {b}"),
            },
        },

        /// `a * b`.
        Multiply => Row {
            name: "multiply",
            is_lazy_ufunc: true,
            definition: |x| x[0] * x[1],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAnyIs,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude * x[1].magnitude,
                norm: |norms| Norms::product(norms.arguments[0].bound, norms.arguments[1].bound),
                algebra: Algebra::Product,
                underflow: Underflow::LikeProduct,
            },
            // A complex product is four real ones and two sums.
            cost: Cost { real_flops: 1.0, complex_flops: 6.0, is_worth_storing: false },
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "multiply", torch: "multiply", stablehlo: "multiply" },
                cuda: Code::Any("{a} * {b}"),
                triton: Code::Any("{a} * {b}"),
            },
        },

        /// `a / b`.
        Divide => Row {
            name: "divide",
            is_lazy_ufunc: true,
            definition: |x| x[0] / x[1],
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfDividendIs,
            error: ErrorBound {
                magnitude: magnitude_of_quotient,
                norm: norm_of_quotient,
                algebra: Algebra::Quotient,
                underflow: Underflow::LikeQuotient,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "divide", torch: "divide", stablehlo: "divide" },
                cuda: Code::Any("{a} / {b}"),
                triton: Code::Any("{a} / {b}"),
            },
        },

        /// `a` to the power `b`.
        Power => Row {
            name: "power",
            is_lazy_ufunc: true,
            definition: |x| x[0].powc(x[1]),
            types: Types::AnyToSame,
            at_zero: AtZero::NotZero,
            error: ErrorBound {
                magnitude: magnitude_of_power,
                norm: norm_of_power,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeFirst,
            },
            cost: TRANSCENDENTAL,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "pow", torch: "pow", stablehlo: "power" },
                cuda: Code::ByType { float: "pow({a}, {b})", integer: "power({a}, {b})" },
                triton: Code::ByType {
                    float: "power({a}, {b})",
                    integer:
                        "tl.floor(power({a}.to(tl.float64), {b}.to(tl.float64)) + 0.5).to(tl.int64)",
                },
            },
        },

        /// The lesser, or NaN if either is.
        Min => Row {
            name: "minimum",
            is_lazy_ufunc: false,
            definition: |x| if x[0].is_nan() || comes_before(x[0], x[1]) { x[0] } else { x[1] },
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                norm: norm_of_sum,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "minimum", torch: "minimum", stablehlo: "minimum" },
                cuda: Code::Any("minimum({a}, {b})"),
                triton: Code::Any("tl.where(({a} < {b}) | ({a} != {a}), {a}, {b})"),
            },
        },

        /// The greater, or NaN if either is.
        Max => Row {
            name: "maximum",
            is_lazy_ufunc: false,
            definition: |x| if x[0].is_nan() || comes_before(x[1], x[0]) { x[0] } else { x[1] },
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                norm: norm_of_sum,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
            },
            cost: CHEAP,
            spelling: Spelling {
                arrays: ArrayCall::Named { jax: "maximum", torch: "maximum", stablehlo: "maximum" },
                cuda: Code::Any("maximum({a}, {b})"),
                triton: Code::Any("tl.where(({a} > {b}) | ({a} != {a}), {a}, {b})"),
            },
        },
    }
}

/// One flop for each real part. Computing it again is quicker than storing it and reading it back.
const CHEAP: Cost = Cost { real_flops: 1.0, complex_flops: 2.0, is_worth_storing: false };

/// Counted as one flop for each real part too, but it takes many instructions, so it is computed once.
const TRANSCENDENTAL: Cost = Cost { real_flops: 1.0, complex_flops: 2.0, is_worth_storing: true };

/// numpy's order of complex numbers: by their real parts, and then by their imaginary parts.
fn comes_before(a: Complex64, b: Complex64) -> bool {
    (a.re, a.im) < (b.re, b.im)
}

/// The derivative is the result, but taken where rounding may have moved the argument to. A result
/// that has underflowed to zero would else pass for exact, however wrong its argument is.
fn magnitude_of_exponential<'c>(_: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    /// About the most roundings that one sum comes to.
    const ROUNDINGS: f64 = 1024.0;
    let magnitude = arguments[0].finite_magnitude();
    let greatest = arguments[0].value.widened() + magnitude * (ROUNDINGS * UNIT_ROUNDOFF);
    greatest.unary(Unary::Exp).abs() * (magnitude + 1.0)
}

fn magnitude_of_quotient<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let dividend = arguments[0];
    let divisor = arguments[1];
    if divisor.value.is_constant() {
        // This form is linear, so a probe can estimate it.
        return dividend.magnitude / divisor.magnitude;
    }
    let size = divisor.value.widened().abs();
    let pole = (f64::MIN_POSITIVE / size).nan_if_infinite();
    (dividend.magnitude + result.abs() * divisor.finite_magnitude()) / size + pole
}

/// The derivative of `a^b` by `a` is `a^b * b / a`. That by `b` has no term of its own here, so an
/// error in a computed exponent is understated by up to a factor of `|ln a|`.
fn magnitude_of_power<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let base = arguments[0];
    let exponent = arguments[1];
    let nonzero_base = base.nonzero_abs();
    // If the base has cancelled, the exact power is the larger for a positive exponent, and the
    // computed one for a negative exponent.
    let moved = nonzero_base.binary(Binary::Power, exponent.value.widened());
    let power = moved.abs().binary(Binary::Max, result.abs());
    let relative = exponent.magnitude * (base.magnitude / nonzero_base) + 1.0;
    power * relative + power.nan_if_infinite()
}

/// The triangle inequality, on the arguments as they are broadcast.
fn norm_of_sum(norms: &Norms<'_>) -> f64 {
    let a = norms.arguments[0];
    let b = norms.arguments[1];
    a.bound * a.growth + b.bound * b.growth
}

fn norm_of_root(norms: &Norms<'_>) -> f64 {
    let bound = norms.arguments[0].bound;
    match norms.known_result {
        // Rounding has certainly not doubled the root that was computed.
        Some(root) => 2.0 * bound / root,
        // At worst, everything under the root has cancelled.
        None => (norms.len.sqrt() * bound / UNIT_ROUNDOFF).sqrt(),
    }
}

/// A norm does not say how small a divisor's least element is, unless it has only one.
fn norm_of_quotient(norms: &Norms<'_>) -> f64 {
    let dividend = norms.arguments[0];
    let divisor = norms.arguments[1];
    if divisor.is_stored_number {
        Norms::product(dividend.bound, 1.0 / divisor.bound)
    } else {
        f64::INFINITY
    }
}

/// Only a constant exponent of at least 1 keeps the derivative bounded near zero.
fn norm_of_power(norms: &Norms<'_>) -> f64 {
    let base = norms.arguments[0].bound;
    match norms.arguments[1].constant {
        Some(power) if power >= 1.0 => (power + 1.0) * Norms::product(base, base.powf(power - 1.0)),
        _ => f64::INFINITY,
    }
}
