//! The table of element-wise operations. `row.rs` says what the columns mean.
//!
//! Rows that agree in most columns state only the others: see `smooth.rs` and `jumps.rs`.
//!
//! A new row goes at the end of its list. An operation's position is part of the hash by which an
//! unfinished run recognises its job.

use super::error_bound::MAX_ROUNDINGS;
use super::{
    Algebra, Argument, ArrayCall, AtZero, Code, Cost, ErrorBound, Quantity, Row, Spelling, Types,
    UNIT_ROUNDOFF, Underflow, jumps, propagation, smooth,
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
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                enclosure: propagation::of_negation,
                algebra: Algebra::Negation,
                underflow: Underflow::LikeLargest,
                rounds: false,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "negative", torch: "negative", stablehlo: "negate" },
                cuda: Code::Any("-{a}"),
                triton: Code::Any("-{a}"),
            }),
        },

        /// The absolute value.
        Abs => Row {
            name: "absolute",
            is_lazy_ufunc: true,
            definition: |x| x[0].norm().into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                enclosure: propagation::of_absolute,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "abs", torch: "abs", stablehlo: "abs" },
                cuda: Code::Any("absolute({a})"),
                triton: Code::Any("tl.abs({a})"),
            }),
        },

        /// The square of the absolute value, which norms are sums of.
        AbsSquared => Row {
            name: "absolute_squared",
            is_lazy_ufunc: false,
            definition: |x| x[0].norm_sqr().into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude * 2.0 * x[0].nonzero_abs(),
                enclosure: propagation::of_square,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::AbsTimesItself,
                cuda: Code::Any("{a} * {a}"),
                triton: Code::Any("{a} * {a}"),
            }),
        },

        /// The complex conjugate.
        Conj => Row {
            name: "conjugate",
            is_lazy_ufunc: true,
            definition: |x| x[0].conj(),
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude,
                enclosure: |x, _| x[0],
                algebra: Algebra::Conjugation,
                underflow: Underflow::LikeLargest,
                rounds: false,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Conjugate,
                cuda: Code::Any("{a}"),
                triton: Code::Any("{a}"),
            }),
        },

        /// The exponential.
        Exp => Row {
            name: "exp",
            is_lazy_ufunc: true,
            definition: |x| x[0].exp(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: false,
            error: ErrorBound {
                magnitude: magnitude_of_exponential,
                enclosure: propagation::of_exponential,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::TRANSCENDENTAL,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "exp", torch: "exp", stablehlo: "exponential" },
                cuda: Code::Any("exp({a})"),
                triton: Code::Any("tl.exp({a})"),
            }),
        },

        /// The square root.
        Sqrt => Row {
            name: "sqrt",
            is_lazy_ufunc: true,
            definition: |x| x[0].sqrt(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: true,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude / x[0].nonzero_abs().unary(Unary::Sqrt),
                enclosure: propagation::of_root,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "sqrt", torch: "sqrt", stablehlo: "sqrt" },
                cuda: Code::Any("sqrt({a})"),
                triton: Code::Any("tl.sqrt({a})"),
            }),
        },

        /// The natural logarithm.
        Log => smooth::Function {
            name: "log",
            definition: |x| x[0].ln(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            magnitude: smooth::of_logarithm,
            enclosure: propagation::of_logarithm,
        }
        .row(),

        /// The logarithm to base 2.
        Log2 => smooth::Function {
            name: "log2",
            definition: |x| x[0].log2(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            magnitude: smooth::of_logarithm,
            enclosure: propagation::of_logarithm,
        }
        .row(),

        /// The logarithm to base 10.
        Log10 => smooth::Function {
            name: "log10",
            definition: |x| x[0].log10(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            magnitude: smooth::of_logarithm,
            enclosure: propagation::of_logarithm,
        }
        .row(),

        /// `log(1 + a)`, accurate also near zero.
        Log1p => smooth::Function {
            name: "log1p",
            definition: |x| (1.0 + x[0]).ln(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: true,
            magnitude: |result, x| smooth::near_pole(result, x[0], x[0].value.widened() + 1.0),
            enclosure: propagation::of_log1p,
        }
        .row(),

        /// `exp(a) - 1`, accurate also near zero.
        Expm1 => smooth::Function {
            name: "expm1",
            definition: |x| x[0].exp() - 1.0,
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::like_exponential,
            enclosure: propagation::under_exponential,
        }
        .row(),

        /// The sine.
        Sin => smooth::Function {
            name: "sin",
            definition: |x| x[0].sin(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::like_exponential,
            enclosure: propagation::of_wave,
        }
        .row(),

        /// The cosine.
        Cos => smooth::Function {
            name: "cos",
            definition: |x| x[0].cos(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: false,
            magnitude: smooth::like_exponential,
            enclosure: propagation::of_wave,
        }
        .row(),

        /// The tangent.
        Tan => smooth::Function {
            name: "tan",
            definition: |x| x[0].sin() / x[0].cos(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::of_tangent,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The hyperbolic sine.
        Sinh => smooth::Function {
            name: "sinh",
            definition: |x| x[0].sinh(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::like_exponential,
            enclosure: propagation::under_exponential,
        }
        .row(),

        /// The hyperbolic cosine.
        Cosh => smooth::Function {
            name: "cosh",
            definition: |x| x[0].cosh(),
            types: Types::FloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: false,
            magnitude: smooth::like_exponential,
            enclosure: propagation::under_exponential,
        }
        .row(),

        /// The hyperbolic tangent.
        Tanh => smooth::Function {
            name: "tanh",
            definition: |x| x[0].tanh(),
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::of_tangent,
            enclosure: propagation::of_tanh,
        }
        .row(),

        /// The inverse sine.
        Arcsin => smooth::Function {
            name: "arcsin",
            definition: |x| x[0].re.asin().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: true,
            magnitude: smooth::of_arcsine,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The inverse cosine.
        Arccos => smooth::Function {
            name: "arccos",
            definition: |x| x[0].re.acos().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            magnitude: smooth::of_arcsine,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The inverse tangent.
        Arctan => smooth::Function {
            name: "arctan",
            definition: |x| x[0].re.atan().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::of_arctan,
        }
        .row(),

        /// The inverse hyperbolic sine.
        Arcsinh => smooth::Function {
            name: "arcsinh",
            definition: |x| x[0].re.asinh().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::of_arcsinh,
        }
        .row(),

        /// The inverse hyperbolic cosine.
        Arccosh => smooth::Function {
            name: "arccosh",
            definition: |x| x[0].re.acosh().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            magnitude: smooth::of_arcsine,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The inverse hyperbolic tangent.
        Arctanh => smooth::Function {
            name: "arctanh",
            definition: |x| x[0].re.atanh().into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: true,
            magnitude: |result, x| smooth::near_pole(result, x[0], smooth::one_less_square(x[0])),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// -1, 0 or 1, or NaN if the argument is.
        Sign => jumps::Function {
            name: "sign",
            definition: |x| if is_true(x[0]) { x[0].re.signum().into() } else { x[0] },
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::at_zero,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The greatest integer that is not above.
        Floor => jumps::Function {
            name: "floor",
            definition: |x| x[0].re.floor().into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |result, x| jumps::at_integers(result, x[0], 0.0),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The least integer that is not below.
        Ceil => jumps::Function {
            name: "ceil",
            definition: |x| x[0].re.ceil().into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |result, x| jumps::at_integers(result, x[0], 0.0),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The next integer towards zero.
        Trunc => jumps::Function {
            name: "trunc",
            definition: |x| x[0].re.trunc().into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |result, x| jumps::at_integers(result, x[0], 0.0),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The nearest integer, and in a tie the even one.
        Rint => jumps::Function {
            name: "rint",
            definition: |x| x[0].re.round_ties_even().into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |result, x| jumps::at_integers(result, x[0], 0.5),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The real part.
        Real => jumps::Function {
            name: "real",
            definition: |x| x[0].re.into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |_, x| x[0].magnitude,
            enclosure: propagation::of_part,
        }
        .row(),

        /// The imaginary part.
        Imag => jumps::Function {
            name: "imag",
            definition: |x| x[0].im.into(),
            types: Types::AnyToReal,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: |_, x| x[0].magnitude,
            enclosure: propagation::of_part,
        }
        .row(),

        /// Whether any part is NaN.
        IsNan => jumps::Function {
            name: "isnan",
            definition: |x| truth(x[0].is_nan()),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::beyond_rounding,
            enclosure: propagation::of_finiteness,
        }
        .row(),

        /// Whether any part is infinite.
        IsInf => jumps::Function {
            name: "isinf",
            definition: |x| truth(x[0].re.is_infinite() || x[0].im.is_infinite()),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::beyond_rounding,
            enclosure: propagation::of_finiteness,
        }
        .row(),

        /// Whether no part is either.
        IsFinite => jumps::Function {
            name: "isfinite",
            definition: |x| truth(x[0].is_finite()),
            types: Types::AnyToBool,
            at_zero: AtZero::NotZero,
            magnitude: jumps::beyond_rounding,
            enclosure: propagation::of_finiteness,
        }
        .row(),

        /// Whether it is zero.
        Not => jumps::Function {
            name: "logical_not",
            definition: |x| truth(!is_true(x[0])),
            types: Types::AnyToBool,
            at_zero: AtZero::NotZero,
            magnitude: jumps::at_zero,
            enclosure: propagation::if_exact,
        }
        .row(),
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
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                enclosure: propagation::of_sum,
                algebra: Algebra::Sum,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "add", torch: "add", stablehlo: "add" },
                cuda: Code::Any("{a} + {b}"),
                triton: Code::Any("{a} + {b}"),
            }),
        },

        /// `a - b`.
        Subtract => Row {
            name: "subtract",
            is_lazy_ufunc: true,
            definition: |x| x[0] - x[1],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                enclosure: propagation::of_difference,
                algebra: Algebra::Difference,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "subtract", torch: "subtract", stablehlo: "subtract" },
                cuda: Code::Any("{a} - {b}"),
                triton: Code::Any("{a} - {b}"),
            }),
        },

        /// `a * b`.
        Multiply => Row {
            name: "multiply",
            is_lazy_ufunc: true,
            definition: |x| x[0] * x[1],
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAnyIs,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude * x[1].magnitude,
                enclosure: propagation::of_product,
                algebra: Algebra::Product,
                underflow: Underflow::LikeProduct,
                rounds: true,
            },
            // A complex product is four real ones and two sums.
            cost: Cost { real_flops: 1.0, complex_flops: 6.0, is_worth_storing: false },
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "multiply", torch: "multiply", stablehlo: "multiply" },
                cuda: Code::Any("{a} * {b}"),
                triton: Code::Any("{a} * {b}"),
            }),
        },

        /// `a / b`.
        Divide => Row {
            name: "divide",
            is_lazy_ufunc: true,
            // A complex quotient squares the divisor, which may underflow.
            definition: |x| if x[1].im == 0.0 && x[1].re != 0.0 { x[0] / x[1].re } else { x[0] / x[1] },
            types: Types::FloatToSame,
            at_zero: AtZero::ZeroIfDividendIs,
            has_pole: true,
            error: ErrorBound {
                magnitude: magnitude_of_quotient,
                enclosure: propagation::of_quotient,
                algebra: Algebra::Quotient,
                underflow: Underflow::LikeQuotient,
                rounds: true,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "divide", torch: "divide", stablehlo: "divide" },
                cuda: Code::Any("{a} / {b}"),
                triton: Code::Any("{a} / {b}"),
            }),
        },

        /// `a` to the power `b`.
        Power => Row {
            name: "power",
            is_lazy_ufunc: true,
            definition: |x| x[0].powc(x[1]),
            types: Types::AnyToSame,
            at_zero: AtZero::NotZero,
            has_pole: true,
            error: ErrorBound {
                magnitude: magnitude_of_power,
                enclosure: propagation::if_exact,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeFirst,
                rounds: true,
            },
            cost: Cost::TRANSCENDENTAL,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "pow", torch: "pow", stablehlo: "power" },
                cuda: Code::ByType { float: "pow({a}, {b})", integer: "power({a}, {b})" },
                triton: Code::ByType {
                    float: "power({a}, {b})",
                    integer:
                        "tl.floor(power({a}.to(tl.float64), {b}.to(tl.float64)) + 0.5).to(tl.int64)",
                },
            }),
        },

        /// The lesser, or NaN if either is.
        Min => Row {
            name: "minimum",
            is_lazy_ufunc: false,
            definition: |x| if x[0].is_nan() || comes_before(x[0], x[1]) { x[0] } else { x[1] },
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                enclosure: propagation::of_minimum,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: false,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "minimum", torch: "minimum", stablehlo: "minimum" },
                cuda: Code::Any("minimum({a}, {b})"),
                triton: Code::Any("tl.where(({a} < {b}) | ({a} != {a}), {a}, {b})"),
            }),
        },

        /// The greater, or NaN if either is.
        Max => Row {
            name: "maximum",
            is_lazy_ufunc: false,
            definition: |x| if x[0].is_nan() || comes_before(x[1], x[0]) { x[0] } else { x[1] },
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            error: ErrorBound {
                magnitude: |_, x| x[0].magnitude + x[1].magnitude,
                enclosure: propagation::of_maximum,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: false,
            },
            cost: Cost::CHEAP,
            spelling: Some(Spelling {
                arrays: ArrayCall::Named { jax: "maximum", torch: "maximum", stablehlo: "maximum" },
                cuda: Code::Any("maximum({a}, {b})"),
                triton: Code::Any("tl.where(({a} > {b}) | ({a} != {a}), {a}, {b})"),
            }),
        },

        /// `a == b`.
        Equal => jumps::Function {
            name: "equal",
            definition: |x| truth(x[0] == x[1]),
            types: Types::AnyToBool,
            at_zero: AtZero::NotZero,
            magnitude: jumps::of_comparison,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a != b`, which holds of a NaN.
        NotEqual => jumps::Function {
            name: "not_equal",
            definition: |x| truth(x[0] != x[1]),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::of_comparison,
            enclosure: propagation::of_inequality,
        }
        .row(),

        /// `a < b`, and with the arguments swapped `a > b`.
        Less => jumps::Function {
            name: "less",
            definition: |x| truth(x[0].re < x[1].re),
            types: Types::RealToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::of_comparison,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a <= b`.
        LessEqual => jumps::Function {
            name: "less_equal",
            definition: |x| truth(x[0].re <= x[1].re),
            types: Types::RealToBool,
            at_zero: AtZero::NotZero,
            magnitude: jumps::of_comparison,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// Whether neither is zero.
        And => jumps::Function {
            name: "logical_and",
            definition: |x| truth(is_true(x[0]) && is_true(x[1])),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAnyIs,
            magnitude: jumps::at_zero,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// Whether either is not zero.
        Or => jumps::Function {
            name: "logical_or",
            definition: |x| truth(is_true(x[0]) || is_true(x[1])),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::at_zero,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// Whether just one is zero.
        Xor => jumps::Function {
            name: "logical_xor",
            definition: |x| truth(is_true(x[0]) != is_true(x[1])),
            types: Types::AnyToBool,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: jumps::at_zero,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a & b`.
        BitAnd => jumps::Function {
            name: "bitwise_and",
            definition: |x| ((integer(x[0]) & integer(x[1])) as f64).into(),
            types: Types::IntegerToSame,
            at_zero: AtZero::ZeroIfAnyIs,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a | b`.
        BitOr => jumps::Function {
            name: "bitwise_or",
            definition: |x| ((integer(x[0]) | integer(x[1])) as f64).into(),
            types: Types::IntegerToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a ^ b`.
        BitXor => jumps::Function {
            name: "bitwise_xor",
            definition: |x| ((integer(x[0]) ^ integer(x[1])) as f64).into(),
            types: Types::IntegerToSame,
            at_zero: AtZero::ZeroIfAllAre,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a // b`, as in Python. For integers it is 0 where `b` is.
        FloorDivide => smooth::Function {
            name: "floor_divide",
            definition: |x| (x[0].re / x[1].re).floor().into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfDividendIs,
            has_pole: true,
            magnitude: |result, x| jumps::at_integers(result, jumps::quotient(x), 0.0),
            enclosure: propagation::if_exact,
        }
        .row(),

        /// `a % b`, which has the sign of `b`. For integers it is 0 where `b` is.
        Remainder => smooth::Function {
            name: "remainder",
            definition: |x| (x[0].re - x[1].re * (x[0].re / x[1].re).floor()).into(),
            types: Types::RealToSame,
            at_zero: AtZero::ZeroIfDividendIs,
            has_pole: true,
            magnitude: jumps::of_remainder,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The angle of the point (`b`, `a`).
        Arctan2 => smooth::Function {
            name: "arctan2",
            definition: |x| x[0].re.atan2(x[1].re).into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::NotZero,
            has_pole: false,
            magnitude: jumps::of_angle,
            enclosure: propagation::if_exact,
        }
        .row(),

        /// The length of that point.
        Hypot => smooth::Function {
            name: "hypot",
            definition: |x| x[0].re.hypot(x[1].re).into(),
            types: Types::RealFloatToSame,
            at_zero: AtZero::ZeroIfAllAre,
            has_pole: false,
            magnitude: smooth::with_slope_under_one,
            enclosure: propagation::of_hypot,
        }
        .row(),
    }
}

operations! {
    /// A function of three elements of one type.
    pub enum Ternary {
        /// `b` where `a` is not zero, and else `c`.
        Select => Row {
            name: "where",
            is_lazy_ufunc: false,
            definition: |x| if is_true(x[0]) { x[1] } else { x[2] },
            types: Types::AnyToSame,
            at_zero: AtZero::ZeroIfChosenIs,
            has_pole: false,
            error: jumps::bound(jumps::of_selection, propagation::of_selection),
            cost: Cost::CHEAP,
            spelling: None,
        },
    }
}

fn is_true(x: Complex64) -> bool {
    x != Complex64::ZERO
}

fn truth(holds: bool) -> Complex64 {
    f64::from(holds).into()
}

fn integer(x: Complex64) -> i64 {
    x.re.round() as i64
}

/// numpy's order of complex numbers: by their real parts, and then by their imaginary parts.
fn comes_before(a: Complex64, b: Complex64) -> bool {
    (a.re, a.im) < (b.re, b.im)
}

/// The derivative is the result, but taken where rounding may have moved the argument to. A result
/// that has underflowed to zero would else pass for exact, however wrong its argument is.
fn magnitude_of_exponential<'c>(_: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let magnitude = arguments[0].finite_magnitude();
    let greatest = arguments[0].value.widened() + magnitude * (MAX_ROUNDINGS * UNIT_ROUNDOFF);
    greatest.unary(Unary::Exp).abs() * (magnitude + 1.0)
}

pub(super) fn magnitude_of_quotient<'c>(
    result: Quantity<'c>,
    arguments: &[Argument<'c>],
) -> Quantity<'c> {
    let dividend = arguments[0];
    let divisor = arguments[1];
    if divisor.value.is_constant() {
        // This form is linear, so a probe can estimate it.
        return dividend.magnitude / divisor.magnitude;
    }
    let size = divisor.value.widened().abs();
    let pole = (f64::MIN_POSITIVE / size).nan_if_infinite();
    // A computed number under the least normal one has as large a rounding error as that has.
    let underflow =
        |argument: Argument<'c>| if argument.is_exact { 0.0 } else { f64::MIN_POSITIVE };
    let of_divisor = divisor.finite_magnitude() + underflow(divisor);
    (dividend.magnitude + underflow(dividend) + result.abs() * of_divisor) / size + pole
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
