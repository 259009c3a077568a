//! The words in which a row of the table states its error bound.
//!
//! The *magnitude* of a computed value is the size that its rounding errors are proportional to. If
//! every operation errs by a relative ε, each moves the value by at most ε times its magnitude, to
//! first order. A stored number's magnitude is its absolute value. That of `a - b` is the sum of
//! theirs, however much cancels. `docs/accuracy.md` says how a tolerance is checked with it.

use std::ops::{Add, Div, Mul, Sub};

use super::{Binary, Rule, Ternary, Unary};

/// The relative error of one rounding in `f64`.
pub const UNIT_ROUNDOFF: f64 = f64::EPSILON / 2.0;

/// About the most roundings that one sum comes to. A value is within this many, times its magnitude, of
/// the exact one.
pub(super) const MAX_ROUNDINGS: f64 = 1024.0;

/// The type of [`ErrorBound::magnitude`].
pub type Magnitude = for<'c> fn(result: Quantity<'c>, arguments: &[Argument<'c>]) -> Quantity<'c>;

/// What an operation makes of rounding errors.
#[derive(Clone, Copy, Debug)]
pub struct ErrorBound {
    /// The magnitude of the result, from the result and the arguments.
    ///
    /// For a smooth `f(x)` that is `|f'(x)| * x.magnitude + |result|`: the error that comes in, and
    /// the operation's own rounding. The second term may be left out if the first is never less.
    ///
    /// An argument may have cancelled, so that its error is far larger than itself. Take `f'` where it
    /// is largest within that error: at [`Argument::nonzero_abs`] if `f` grows like a positive power,
    /// and at the argument itself if `f` has a pole at zero, as `1 / x` and `log(x)` do. At a pole, add
    /// [`Quantity::nan_if_infinite`].
    pub magnitude: Magnitude,
    /// What is certain of the result, from what is certain of the arguments. `propagation::if_exact` is always
    /// safe: the magnitude is then computed, which costs as much as the job.
    pub enclosure: Rule,
    /// Which law of sums and products it obeys.
    pub algebra: Algebra,
    /// How the result's scale follows from the arguments'.
    pub underflow: Underflow,
    /// Whether it rounds its own result. If not, it makes exact results of exact arguments.
    pub rounds: bool,
}

/// What an operation is in the algebra of sums and products. Only through these can a random probe
/// be moved to the operands, or a sum be shared out among shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algebra {
    /// `a + b`.
    Sum,
    /// `a - b`.
    Difference,
    /// `-a`.
    Negation,
    /// The complex conjugate, which is linear over the real numbers only.
    Conjugation,
    /// `a * b`, which is linear in each argument.
    Product,
    /// `a / b`, which is linear in `a`.
    Quotient,
    /// None of these. This is always safe.
    Nonlinear,
}

/// How the scale of a result follows from its arguments'. A *scale* is a rough norm. It tells whether
/// small factors may meet and vanish below the least `f64`, as 1e-200 × 1e-200 does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Underflow {
    /// It is that of the largest argument, and what any of them has lost is lost. Choose this unless
    /// the operation multiplies or divides. What it makes of one tiny argument belongs in the magnitude.
    LikeLargest,
    /// It is that of the first argument.
    LikeFirst,
    /// It is the product of the arguments' scales.
    LikeProduct,
    /// It is the first argument's scale over the second's.
    LikeQuotient,
}

/// What carries out the formula for a magnitude. The planner's adds nodes to a graph, and that of
/// the tests computes with numbers. It knows each quantity by a number of its own choosing.
pub trait Calculator {
    /// `operation` of a quantity.
    fn unary(&self, operation: Unary, a: usize) -> usize;
    /// `operation` of two quantities.
    fn binary(&self, operation: Binary, a: usize, b: usize) -> usize;
    /// `operation` of three.
    fn ternary(&self, operation: Ternary, arguments: [usize; 3]) -> usize;
    /// A constant, in the precision of the quantity `beside`.
    fn number(&self, value: f64, beside: usize) -> usize;
    /// A quantity in double precision.
    fn widened(&self, a: usize) -> usize;
    /// Whether a quantity is a constant of the expression.
    fn is_constant(&self, a: usize) -> bool;
}

/// An argument of an operation, in the formula for a magnitude.
#[derive(Clone, Copy)]
pub struct Argument<'c> {
    /// Its value.
    pub value: Quantity<'c>,
    /// Its magnitude, which is at least its absolute value.
    pub magnitude: Quantity<'c>,
    /// Whether no rounding has touched it.
    pub is_exact: bool,
}

impl<'c> Argument<'c> {
    /// Whether rounding may have moved it by more than `distance`, as a boolean. That is how an operation
    /// with a jump learns that its argument may be on the wrong side.
    pub fn may_have_moved(self, distance: Quantity<'c>) -> Quantity<'c> {
        let reach = if self.is_exact { 0.0 } else { MAX_ROUNDINGS * UNIT_ROUNDOFF };
        distance.widened().abs().binary(Binary::Less, self.magnitude * reach)
    }

    /// The most that its absolute value may be, given one rounding. It is never zero. Do not divide by
    /// it to bound an operation with a pole at zero: that would hide the pole.
    pub fn nonzero_abs(self) -> Quantity<'c> {
        self.value.widened().abs() + self.magnitude * UNIT_ROUNDOFF + f64::MIN_POSITIVE
    }

    /// Its magnitude, but at most 1e300, so that a formula may multiply it by zero. An infinite
    /// argument can give an exact zero, as in exp(-∞).
    pub fn finite_magnitude(self) -> Quantity<'c> {
        1.0 / (1.0 / self.magnitude + 1e-300)
    }
}

/// A term in the formula for a magnitude. It has `+`, `-`, `*` and `/`, with its like and with an `f64`.
#[derive(Clone, Copy)]
pub struct Quantity<'c> {
    calculator: &'c dyn Calculator,
    id: usize,
}

impl<'c> Quantity<'c> {
    /// The quantity that `calculator` knows as `id`.
    pub fn new(calculator: &'c dyn Calculator, id: usize) -> Self {
        Self { calculator, id }
    }

    /// The number by which its calculator knows it.
    pub fn id(self) -> usize {
        self.id
    }

    /// Any operation of the table that takes one argument.
    pub fn unary(self, operation: Unary) -> Self {
        Self { id: self.calculator.unary(operation, self.id), ..self }
    }

    /// Any operation of the table that takes two.
    pub fn binary(self, operation: Binary, other: Self) -> Self {
        Self { id: self.calculator.binary(operation, self.id, other.id), ..self }
    }

    /// `chosen` where this is true, and else `other`.
    pub fn select(self, chosen: Self, other: Self) -> Self {
        Self {
            id: self.calculator.ternary(Ternary::Select, [self.id, chosen.id, other.id]),
            ..self
        }
    }

    /// The absolute value.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// Zero, or NaN where this is infinite. A magnitude of NaN says that there is no bound. An infinite
    /// one does not: it is also that of a stored infinity, of which `exp` makes an exact zero.
    pub fn nan_if_infinite(self) -> Self {
        self * 0.0
    }

    /// The same in double precision.
    pub fn widened(self) -> Self {
        Self { id: self.calculator.widened(self.id), ..self }
    }

    /// Whether it is a constant of the expression, which no rounding has touched.
    pub fn is_constant(self) -> bool {
        self.calculator.is_constant(self.id)
    }

    fn number(self, value: f64) -> Self {
        Self { id: self.calculator.number(value, self.id), ..self }
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $operation:expr) => {
        impl $trait for Quantity<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary($operation, other)
            }
        }

        impl $trait<f64> for Quantity<'_> {
            type Output = Self;

            fn $method(self, number: f64) -> Self {
                self.binary($operation, self.number(number))
            }
        }

        impl<'c> $trait<Quantity<'c>> for f64 {
            type Output = Quantity<'c>;

            fn $method(self, quantity: Quantity<'c>) -> Quantity<'c> {
                quantity.number(self).binary($operation, quantity)
            }
        }
    };
}

operator!(Add, add, Binary::Add);
operator!(Sub, sub, Binary::Subtract);
operator!(Mul, mul, Binary::Multiply);
operator!(Div, div, Binary::Divide);
