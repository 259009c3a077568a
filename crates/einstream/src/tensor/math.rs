//! Element-wise operations, reductions and the matrix product.

use einstream_plan::{Expression, Node};
use einstream_tensor::{Binary, Dims, Reduction, Unary, format_shape};

use super::Tensor;
use crate::{DType, Error, Operand, Result};

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident;)*) => {$(
        /// Broadcasts as numpy does, and fails if the shapes do not.
        impl<'a, T: Into<Operand<'a>>> std::ops::$trait<T> for &Tensor<'a> {
            type Output = Result<Tensor<'a>>;

            fn $method(self, other: T) -> Self::Output {
                self.binary(Binary::$function, other.into())
            }
        }
    )*};
}

operators! {
    Add add Add;
    Sub sub Subtract;
    Mul mul Multiply;
    Div div Divide;
}

impl<'a> std::ops::Neg for &Tensor<'a> {
    type Output = Tensor<'a>;

    fn neg(self) -> Tensor<'a> {
        self.unary(Unary::Negate)
    }
}

impl<'a> Tensor<'a> {
    fn unary(&self, function: Unary) -> Self {
        Self::new(Node::unary(function, self.node()), vec![self.clone()])
    }

    fn binary(&self, function: Binary, other: Operand<'a>) -> Result<Self> {
        let other = other.resolve(self.dtype())?;
        Ok(Self::new(Node::binary(function, self.node(), other.node())?, vec![self.clone(), other]))
    }

    /// A number as a tensor of the type that it would take beside this one: the left side of `1 / x`.
    pub fn number(&self, number: impl Into<crate::Number>) -> Self {
        number.into().beside(self.dtype())
    }

    /// The elements converted to `dtype`, as numpy's `astype` does.
    pub fn astype(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { self.rounded(dtype) }
    }

    /// The same, and rounded also if the tensor has that type but is computed in a wider one.
    pub(crate) fn rounded(&self, dtype: DType) -> Self {
        Self::new(Node::cast(self.node(), dtype), vec![self.clone()])
    }

    /// The absolute values, which are real.
    pub fn abs(&self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The complex conjugates.
    pub fn conj(&self) -> Self {
        if self.dtype().is_complex() { self.unary(Unary::Conj) } else { self.clone() }
    }

    /// The exponentials.
    pub fn exp(&self) -> Self {
        self.unary(Unary::Exp)
    }

    /// The square roots.
    pub fn sqrt(&self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The elements to the power `exponent`, which broadcasts.
    pub fn pow(&self, exponent: impl Into<Operand<'a>>) -> Result<Self> {
        let exponent = exponent.into().resolve(self.dtype())?;
        if let einstream_plan::NodeKind::Constant(einstream_tensor::Scalar::Int(..0)) =
            exponent.node().kind
            && exponent.dtype().is_exact()
        {
            return Err(Error::request(
                "integers have no negative powers; convert them to floats first",
            ));
        }
        self.binary(Binary::Power, exponent.into())
    }

    /// The in-place form of any operation, as in `a.assign((&a + &b)?)`: this handle becomes
    /// `value`, which must have its shape, in its own type. No stored array changes.
    pub fn assign(&mut self, value: Self) -> Result<()> {
        if value.shape() != self.shape() {
            let (old, new) = (format_shape(self.shape()), format_shape(value.shape()));
            return Err(Error::request(format!(
                "a tensor of shape {old} cannot take a value of shape {new} in place"
            )));
        }
        check_conversion(value.dtype(), self.dtype())?;
        *self = value.astype(self.dtype());
        Ok(())
    }

    /// The matrix product, as numpy's `matmul`.
    pub fn matmul(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        let other = other.into().resolve(self.dtype())?;
        let (left, right) = (self.shape(), other.shape());
        let inner = right.get(right.len().saturating_sub(2));
        if inner.is_none() || left.last() != inner {
            let (left, right) = (format_shape(left), format_shape(right));
            return Err(Error::request(format!(
                "shapes {left} and {right} do not fit a matrix product"
            )));
        }
        let expression = Expression::parse(match (left.len(), right.len()) {
            (1, 1) => "k,k->",
            (1, _) => "k,...kj->...j",
            (_, 1) => "...ik,k->...i",
            _ => "...ik,...kj->...ij",
        })?;
        let name = |operand| format!("the {} operand", ["left", "right"][operand]);
        let node = Node::contract(&expression, &[self.node(), other.node()], None, None, &name)?;
        Ok(Self::new(node, vec![self.clone(), other]))
    }

    fn reduce(&self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        let mut sorted = Dims::from(axes);
        sorted.sort_unstable();
        sorted.dedup();
        sorted.last().map(|&axis| self.extent(axis)).transpose()?;
        if sorted.len() < axes.len() {
            return Err(Error::request(format!("the axes {axes:?} repeat one")));
        }
        Ok(Self::new(Node::reduce(reduction, self.node(), sorted)?, vec![self.clone()]))
    }

    /// The tensor as floats: integers and booleans become `f64`.
    fn inexact(&self) -> Self {
        if self.dtype().is_exact() { self.astype(DType::F64) } else { self.clone() }
    }

    /// The sums along `axes`, which are dropped.
    pub fn sum(&self, axes: &[usize]) -> Result<Self> {
        self.reduce(Reduction::Sum, axes)
    }

    /// The means along `axes`, which are dropped.
    pub fn mean(&self, axes: &[usize]) -> Result<Self> {
        let sum = self.inexact().sum(axes)?;
        &sum / axes.iter().map(|&axis| self.shape()[axis] as f64).product::<f64>()
    }

    /// The least elements along `axes`, which are dropped. NaN wins.
    pub fn min(&self, axes: &[usize]) -> Result<Self> {
        self.extreme(Reduction::Min, axes)
    }

    /// The greatest elements along `axes`, which are dropped. NaN wins.
    pub fn max(&self, axes: &[usize]) -> Result<Self> {
        self.extreme(Reduction::Max, axes)
    }

    fn extreme(&self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        if self.dtype() != DType::U64 {
            return self.reduce(reduction, axes);
        }
        // Integers are compared as `i64`. Turning the top bit over makes that the unsigned order.
        Ok((&(&self.astype(DType::I64) + i64::MIN)?.reduce(reduction, axes)? + i64::MIN)?
            .astype(DType::U64))
    }

    /// The Euclidean (Frobenius) norms along `axes`, which are dropped.
    pub fn norm(&self, axes: &[usize]) -> Result<Self> {
        // In double precision no square of a narrower float overflows or vanishes.
        let norms = self.widened().unary(Unary::AbsSquared).sum(axes)?.sqrt();
        Ok(norms.astype(self.inexact().unary(Unary::AbsSquared).dtype()))
    }
}

/// An error if converting would drop imaginary parts or fractions.
pub(crate) fn check_conversion(from: DType, to: DType) -> Result<()> {
    let lost = match () {
        () if from.is_complex() && !to.is_complex() => "imaginary parts",
        () if !from.is_exact() && to.is_exact() => "fractions",
        () => return Ok(()),
    };
    Err(Error::request(format!(
        "the result is {from}, and {to} would drop its {lost}; choose a type that holds them"
    )))
}
