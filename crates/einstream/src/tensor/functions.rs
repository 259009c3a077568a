//! Element-wise functions, tests and choices. One that does not take a tensor's type gives an error.

use einstream_tensor::{Binary, Unary};

use crate::{Operand, Result, Tensor};

macro_rules! unary {
    ($($(#[$doc:meta])* $method:ident = $function:ident;)*) => {
        impl Tensor<'_> {$(
            $(#[$doc])*
            pub fn $method(&self) -> Result<Self> {
                self.0.checked_unary(Unary::$function).map(Self)
            }
        )*}
    };
}

macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident = $function:ident;)*) => {
        /// These broadcast as numpy does.
        impl<'a> Tensor<'a> {$(
            $(#[$doc])*
            pub fn $method(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
                self.0.binary(Binary::$function, other.into().0).map(Self)
            }
        )*}
    };
}

unary! {
    /// The natural logarithms.
    log = Log;
    /// The logarithms to base 2.
    log2 = Log2;
    /// The logarithms to base 10.
    log10 = Log10;
    /// `log(1 + x)`, accurate also near zero.
    log1p = Log1p;
    /// `exp(x) - 1`, accurate also near zero.
    expm1 = Expm1;
    /// The sines.
    sin = Sin;
    /// The cosines.
    cos = Cos;
    /// The tangents.
    tan = Tan;
    /// The hyperbolic sines.
    sinh = Sinh;
    /// The hyperbolic cosines.
    cosh = Cosh;
    /// The hyperbolic tangents.
    tanh = Tanh;
    /// The inverse sines of real numbers.
    asin = Arcsin;
    /// Their inverse cosines.
    acos = Arccos;
    /// Their inverse tangents.
    atan = Arctan;
    /// Their inverse hyperbolic sines.
    asinh = Arcsinh;
    /// Their inverse hyperbolic cosines.
    acosh = Arccosh;
    /// Their inverse hyperbolic tangents.
    atanh = Arctanh;
    /// Their signs: -1, 0, 1 or NaN.
    sign = Sign;
    /// Real numbers rounded down.
    floor = Floor;
    /// Rounded up.
    ceil = Ceil;
    /// Rounded towards zero.
    trunc = Trunc;
    /// Rounded to the nearest integer, and in a tie to the even one.
    round = Rint;
    /// The real parts.
    real = Real;
    /// The imaginary parts.
    imag = Imag;
    /// Whether each element is NaN.
    is_nan = IsNan;
    /// Whether each is infinite.
    is_infinite = IsInf;
    /// Whether each is neither.
    is_finite = IsFinite;
    /// Whether each is zero.
    logical_not = Not;
}

binary! {
    /// Whether each element equals `other`'s.
    equal = Equal;
    /// Whether it does not.
    not_equal = NotEqual;
    /// Whether it is less.
    less = Less;
    /// Whether it is less or equal.
    less_equal = LessEqual;
    /// Whether neither is zero.
    logical_and = And;
    /// Whether either is other than zero.
    logical_or = Or;
    /// Whether just one is zero.
    logical_xor = Xor;
    /// The bits that both integers have.
    bitwise_and = BitAnd;
    /// The bits that either has.
    bitwise_or = BitOr;
    /// The bits that just one has.
    bitwise_xor = BitXor;
    /// The lesser, or NaN if either is.
    minimum = Min;
    /// The greater, or NaN if either is.
    maximum = Max;
    /// The quotient, rounded down. For integers it is 0 where `other` is.
    floor_divide = FloorDivide;
    /// What that leaves, which has the sign of `other`.
    remainder = Remainder;
    /// The angle of the point (`other`, `self`).
    atan2 = Arctan2;
    /// The length of that point.
    hypot = Hypot;
}

impl<'a> Tensor<'a> {
    /// Whether each element is greater than `other`'s.
    pub fn greater(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self(other.into().0.resolve(self.dtype())?).less(self)
    }

    /// Whether it is greater or equal.
    pub fn greater_equal(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self(other.into().0.resolve(self.dtype())?).less_equal(self)
    }

    /// `chosen` where this tensor is not zero, and else `other`: numpy's `where`. All three broadcast.
    ///
    /// ```
    /// let x = einstream::Tensor::from_slice(&[4.0, -1.0, 0.25], &[3])?;
    /// let logarithms = x.greater(0)?.select(x.log2()?, 0)?;
    /// assert_eq!(logarithms.to_vec::<f64>()?, [2.0, 0.0, -2.0]);
    /// # Ok::<(), einstream::Error>(())
    /// ```
    pub fn select(
        &self,
        chosen: impl Into<Operand<'a>>,
        other: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        self.0.select(chosen.into().0, other.into().0).map(Self)
    }

    /// The elements, but no less than `low` and no greater than `high`.
    pub fn clip(&self, low: impl Into<Operand<'a>>, high: impl Into<Operand<'a>>) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }
}
