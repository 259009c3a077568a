//! Element-wise operations, reductions and the matrix product. The rules for their shapes and types
//! are those of the planner's [`Node`].

use einstream_plan::Node;
use einstream_tensor::{Binary, DType, Error, Reduction, Result, Unary, format_shape};

use super::{Number, Operand, Tensor};

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident;)*) => {$(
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

impl<'a> Tensor<'a> {
    /// `function` of each element.
    pub fn unary(&self, function: Unary) -> Self {
        if function == Unary::Conj {
            return self.under_any(Node::conj(self.node()));
        }
        self.under(Node::unary(function, self.node()))
    }

    /// A number as a tensor of the type that it would take beside this one: the left side of `1 / x`.
    pub fn number(&self, number: impl Into<Number>) -> Self {
        number.into().beside(self.dtype())
    }

    /// The elements converted to `dtype`, as numpy's `astype` does.
    pub fn astype(&self, dtype: DType) -> Self {
        self.under_any(Node::astype(self.node(), dtype))
    }

    /// The same, and rounded also if the tensor has that type but is computed in a wider one.
    pub(crate) fn rounded(&self, dtype: DType) -> Self {
        self.under(Node::cast(self.node(), dtype))
    }

    /// The elements in double precision.
    pub(crate) fn widened(&self) -> Self {
        self.under_any(Node::widened(self.node()))
    }

    /// What this tensor becomes in an operation in place: `value`, which must have its shape, in its
    /// own type.
    pub fn assigned(&self, value: &Self) -> Result<Self> {
        if value.shape() != self.shape() {
            let old = format_shape(self.shape());
            let new = format_shape(value.shape());
            return Err(Error::request(format!(
                "a tensor of shape {old} cannot take a value of shape {new} in place"
            )));
        }
        check_conversion(value.dtype(), self.dtype())?;
        Ok(value.astype(self.dtype()))
    }

    /// The matrix product, as numpy's `matmul`.
    pub fn matmul(&self, other: Operand<'a>) -> Result<Self> {
        let other = other.resolve(self.dtype())?;
        let node = Node::matmul(self.node(), other.node())?;
        Ok(Self::new(node, vec![self.clone(), other]))
    }

    /// The sums, products, least or greatest elements along `axes`, which are dropped.
    pub fn reduce(&self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        if self.dtype() != DType::U64 || matches!(reduction, Reduction::Sum | Reduction::Product) {
            return Ok(self.under(Node::reduce(reduction, self.node(), axes)?));
        }
        Ok(self.turned()?.reduce(reduction, axes)?.turned()?.astype(DType::U64))
    }

    /// The means along `axes`, which are dropped. Those of integers and booleans are `f64`.
    pub fn mean(&self, axes: &[usize]) -> Result<Self> {
        let floats = if self.dtype().is_exact() { self.astype(DType::F64) } else { self.clone() };
        let sums = floats.reduce(Reduction::Sum, axes)?;
        &sums / axes.iter().map(|&axis| self.shape()[axis] as f64).product::<f64>()
    }

    /// The Euclidean (Frobenius) norms along `axes`, which are dropped.
    pub fn norm(&self, axes: &[usize]) -> Result<Self> {
        let mut tensor = self.clone();
        for node in Node::norm(self.node(), axes)? {
            tensor = tensor.under(node);
        }
        Ok(tensor)
    }
}

/// An error if converting would drop imaginary parts or fractions.
pub(crate) fn check_conversion(from: DType, to: DType) -> Result<()> {
    let lost = if from.is_complex() && !to.is_complex() {
        "imaginary parts"
    } else if !from.is_exact() && to.is_exact() {
        "fractions"
    } else {
        return Ok(());
    };
    Err(Error::request(format!(
        "the result is {from}, and {to} would drop its {lost}; choose a type that holds them"
    )))
}
