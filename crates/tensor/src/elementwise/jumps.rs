//! What the rows of comparisons, rounding and their like have in common.
//!
//! Such an operation is flat between its jumps. Where its argument is so near one that rounding may have
//! moved it across, the result may be wrong by the whole jump, and gets a magnitude that says so.

use super::table::magnitude_of_quotient;
use super::{
    Algebra, Argument, AtZero, Binary, Cost, Definition, ErrorBound, Magnitude, Quantity, Row,
    Rule, Types, UNIT_ROUNDOFF, Unary, Underflow,
};

/// The magnitude of a value that may be wrong by 1.
const UNCERTAIN: f64 = 1.0 / UNIT_ROUNDOFF;

/// An operation of a few instructions that does not round. The fields are those of [`Row`].
pub struct Function {
    pub name: &'static str,
    pub definition: Definition,
    pub types: Types,
    pub at_zero: AtZero,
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
            has_pole: false,
            error: bound(self.magnitude, self.enclosure),
            cost: Cost::CHEAP,
            spelling: None,
        }
    }
}

/// The bound of an operation that does not round.
pub const fn bound(magnitude: Magnitude, enclosure: Rule) -> ErrorBound {
    ErrorBound {
        magnitude,
        enclosure,
        algebra: Algebra::Nonlinear,
        underflow: Underflow::LikeLargest,
        rounds: false,
    }
}

/// For a test whose outcome no rounding changes.
pub fn beyond_rounding<'c>(result: Quantity<'c>, _: &[Argument<'c>]) -> Quantity<'c> {
    result.widened().abs()
}

/// For an operation that jumps, by up to 2, where an argument is zero.
pub fn at_zero<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let jump =
        |argument: &Argument<'c>| argument.may_have_moved(argument.value) * (2.0 * UNCERTAIN);
    arguments.iter().map(jump).fold(result.widened().abs(), |sum, jump| sum + jump)
}

/// For an operation that jumps by 1 where `argument` is `offset` from an integer.
pub fn at_integers<'c>(result: Quantity<'c>, argument: Argument<'c>, offset: f64) -> Quantity<'c> {
    if argument.is_exact {
        return result.widened().abs();
    }
    let shifted = argument.value.widened() - offset;
    let is_near = argument.may_have_moved(shifted - shifted.unary(Unary::Rint));
    result.widened().abs() + argument.magnitude + is_near * UNCERTAIN
}

pub fn of_comparison<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let difference = arguments[0].value.widened() - arguments[1].value.widened();
    let jump = |argument: &Argument<'c>| argument.may_have_moved(difference) * UNCERTAIN;
    result.widened() + jump(&arguments[0]) + jump(&arguments[1])
}

/// What is not chosen does not count, even if it is NaN, unless the choice is in doubt.
pub fn of_selection<'c>(_: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let [condition, a, b] = [arguments[0], arguments[1], arguments[2]];
    let chosen = condition.value.select(a.magnitude, b.magnitude);
    if condition.is_exact {
        return chosen;
    }
    let either = (a.magnitude + b.magnitude) * UNCERTAIN;
    condition.may_have_moved(condition.value).select(either, chosen)
}

/// The first argument over the second. Of exact ones, `//` and `%` find its integer part exactly.
pub fn quotient<'c>(arguments: &[Argument<'c>]) -> Argument<'c> {
    let value = arguments[0].value.widened() / arguments[1].value.widened();
    Argument {
        value,
        magnitude: magnitude_of_quotient(value, arguments),
        is_exact: arguments[0].is_exact && arguments[1].is_exact,
    }
}

/// The remainder is `a - b * (a // b)`.
pub fn of_remainder<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let quotient = quotient(arguments);
    if quotient.is_exact {
        return result.widened().abs();
    }
    let whole = quotient.value.unary(Unary::Floor);
    let divisor = arguments[1];
    arguments[0].magnitude
        + whole.abs() * divisor.magnitude
        + divisor.value.widened().abs() * at_integers(whole, quotient, 0.0)
}

/// An angle moves by the point's error over its length, and jumps by 2π left of the origin.
pub fn of_angle<'c>(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c> {
    let [y, x] = [arguments[0], arguments[1]];
    if y.is_exact && x.is_exact {
        return result.abs();
    }
    let length = y.value.widened().binary(Binary::Hypot, x.value.widened());
    let is_left = x.value.widened().binary(Binary::Less, x.magnitude * UNIT_ROUNDOFF);
    let may_cross = y.may_have_moved(y.value).binary(Binary::And, is_left);
    result.abs()
        + (y.magnitude + x.magnitude) / length
        + may_cross * (std::f64::consts::TAU * UNCERTAIN)
}
