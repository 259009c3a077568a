//! What the rows of logarithms, trigonometric functions and their like have in common.

use super::{
    Algebra, Argument, AtZero, Cost, Definition, ErrorBound, Magnitude, Quantity, Row, Rule, Types,
    Unary, Underflow,
};

/// An operation that takes many instructions, and rounds its result. The fields are those of [`Row`].
pub struct Function {
    pub name: &'static str,
    pub definition: Definition,
    pub types: Types,
    pub at_zero: AtZero,
    pub has_pole: bool,
    pub magnitude: Magnitude,
    pub enclosure: Rule,
}

impl Function {
    pub const fn row(self) -> Row {
        Row {
            name: self.name,
            is_lazy_ufunc: false,
            definition: self.definition,
            types: self.types,
            at_zero: self.at_zero,
            has_pole: self.has_pole,
            error: ErrorBound {
                magnitude: self.magnitude,
                enclosure: self.enclosure,
                algebra: Algebra::Nonlinear,
                underflow: Underflow::LikeLargest,
                rounds: true,
            },
            cost: Cost::TRANSCENDENTAL,
            spelling: None,
        }
    }
}

/// The result's own rounding, and the error of `argument` times `slope`.
fn with_slope<'c>(
    result: Quantity<'c>,
    argument: Argument<'c>,
    slope: Quantity<'c>,
) -> Quantity<'c> {
    if argument.is_exact { result.abs() } else { result.abs() + slope * argument.magnitude }
}

/// For a function whose derivative by each argument is at most 1 in size.
pub fn with_slope_under_one<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let inexact = arguments.iter().filter(|argument| !argument.is_exact);
    inexact.fold(result.widened().abs(), |sum, argument| sum + argument.magnitude)
}

/// For a function whose derivative is at most 1 more than itself in size, as that of `sin` or `sinh` is.
pub fn like_exponential<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    with_slope(result, arguments[0], result.abs() + 1.0)
}

/// The derivative of `tan` is 1 + tan², and that of `tanh` is 1 − tanh².
pub fn of_tangent<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    with_slope(result, arguments[0], result.unary(Unary::AbsSquared) + 1.0)
}

/// For a function whose derivative is at most 2 over `distance`. Where that is zero there is no bound.
pub fn near_pole<'c>(
    result: Quantity<'c>,
    argument: Argument<'c>,
    distance: Quantity<'c>,
) -> Quantity<'c> {
    let slope = 2.0 / distance.abs();
    with_slope(result, argument, slope + slope.nan_if_infinite())
}

/// For a logarithm to a base of 2 or more.
pub fn of_logarithm<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    near_pole(result, arguments[0], arguments[0].value.widened())
}

/// For `arcsin`, `arccos` and `arccosh`.
pub fn of_arcsine<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    near_pole(result, arguments[0], one_less_square(arguments[0]).abs().unary(Unary::Sqrt))
}

pub fn one_less_square(argument: Argument<'_>) -> Quantity<'_> {
    1.0 - argument.value.widened().unary(Unary::AbsSquared)
}
