//! The operations of a tensor. Each only adds to its graph.

use std::ops::RangeBounds;

use einstream_tensor::{Binary, Picks, Reduction, Unary};

use crate::{DType, Operand, Result, Tensor};

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident;)*) => {$(
        /// Broadcasts as numpy does, and fails if the shapes do not.
        impl<'a, T: Into<Operand<'a>>> std::ops::$trait<T> for &Tensor<'a> {
            type Output = Result<Tensor<'a>>;

            fn $method(self, other: T) -> Self::Output {
                self.0.binary(Binary::$function, other.into().0).map(Tensor)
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
        Tensor(self.0.unary(Unary::Negate))
    }
}

impl<'a> Tensor<'a> {
    /// A number as a tensor of the type that it would take beside this one: the left side of `1 / x`.
    pub fn number(&self, number: impl Into<crate::Number>) -> Self {
        Self(self.0.number(number))
    }

    /// The elements converted to `dtype`, as numpy's `astype` does.
    pub fn astype(&self, dtype: DType) -> Self {
        Self(self.0.astype(dtype))
    }

    /// The absolute values, which are real.
    pub fn abs(&self) -> Self {
        Self(self.0.unary(Unary::Abs))
    }

    /// The complex conjugates.
    pub fn conj(&self) -> Self {
        Self(self.0.unary(Unary::Conj))
    }

    /// The exponentials.
    pub fn exp(&self) -> Self {
        Self(self.0.unary(Unary::Exp))
    }

    /// The square roots.
    pub fn sqrt(&self) -> Self {
        Self(self.0.unary(Unary::Sqrt))
    }

    /// The elements to the power `exponent`, which broadcasts.
    pub fn pow(&self, exponent: impl Into<Operand<'a>>) -> Result<Self> {
        self.0.binary(Binary::Power, exponent.into().0).map(Self)
    }

    /// The in-place form of any operation, as in `a.assign((&a + &b)?)`: this handle becomes
    /// `value`, which must have its shape, in its own type. No stored array changes.
    pub fn assign(&mut self, value: Self) -> Result<()> {
        self.0 = self.0.assigned(&value.0)?;
        Ok(())
    }

    /// The matrix product, as numpy's `matmul`.
    pub fn matmul(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        self.0.matmul(other.into().0).map(Self)
    }

    /// The sums along `axes`, which are dropped.
    pub fn sum(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce(Reduction::Sum, axes).map(Self)
    }

    /// The means along `axes`, which are dropped.
    pub fn mean(&self, axes: &[usize]) -> Result<Self> {
        self.0.mean(axes).map(Self)
    }

    /// The least elements along `axes`, which are dropped. NaN wins.
    pub fn min(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce(Reduction::Min, axes).map(Self)
    }

    /// The greatest elements along `axes`, which are dropped. NaN wins.
    pub fn max(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce(Reduction::Max, axes).map(Self)
    }

    /// The Euclidean (Frobenius) norms along `axes`, which are dropped.
    pub fn norm(&self, axes: &[usize]) -> Result<Self> {
        self.0.norm(axes).map(Self)
    }

    /// Every `step`th index of `axis` within `range`, counted from its end if `step` is negative.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        self.0.slice(axis, range, step).map(Self)
    }

    /// These `indices` of `axis`, in any order. Only the chunks that hold them are read.
    pub fn take(&self, axis: usize, indices: &[usize]) -> Result<Self> {
        self.0
            .take(axis, Picks::of(indices.iter().map(|&index| index.min(isize::MAX as usize))))
            .map(Self)
    }

    /// The tensor repeated to fill `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        self.0.broadcast_to(shape).map(Self)
    }

    /// `parts` end to end along `axis`.
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let parts: Vec<_> = parts.iter().map(|part| part.0.clone()).collect();
        einstream_engine::Tensor::concatenate(&parts, axis).map(Self)
    }

    /// `parts` side by side along a new `axis`.
    pub fn stack(parts: &[Self], axis: usize) -> Result<Self> {
        let parts: Vec<_> = parts.iter().map(|part| part.0.clone()).collect();
        einstream_engine::Tensor::stack(&parts, axis).map(Self)
    }

    /// The same elements in row-major order, in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// The tensor whose axis `i` is this one's `axes[i]`.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        self.0.transpose(axes).map(Self)
    }

    /// Shows `axis`, which holds a lower triangle row by row, as two symmetric axes.
    pub fn unpack_tril(&self, axis: usize) -> Result<Self> {
        self.0.unpack_tril(axis, 1).map(Self)
    }

    /// Shows `axis`, which holds a lower triangle without its diagonal, as two antisymmetric axes.
    pub fn unpack_strict_tril(&self, axis: usize) -> Result<Self> {
        self.0.unpack_tril(axis, -1).map(Self)
    }

    /// Joins `axis` and the next into one, which holds their lower triangle row by row. Tiles above the
    /// diagonal are not computed.
    pub fn pack_tril(&self, axis: usize) -> Result<Self> {
        self.0.pack_tril(axis, 1).map(Self)
    }

    /// The same without the diagonal, for antisymmetric axes.
    pub fn pack_strict_tril(&self, axis: usize) -> Result<Self> {
        self.0.pack_tril(axis, -1).map(Self)
    }
}
