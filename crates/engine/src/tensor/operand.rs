//! What can stand for an array in an operation.

use einstream_plan::Node;
use einstream_store::Location;
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Result, Scalar};

use super::Tensor;

/// An `i64`, `f64` or [`Complex64`]. Like a Python number in numpy, it takes on the precision of
/// the tensor that it meets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(Scalar);

impl From<i64> for Number {
    fn from(value: i64) -> Self {
        Self(Scalar::Int(value))
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Self(Scalar::Real(value))
    }
}

impl From<Complex64> for Number {
    fn from(value: Complex64) -> Self {
        Self(Scalar::Complex(value.re, value.im))
    }
}

impl Number {
    pub(crate) fn is_zero(self) -> bool {
        self.0.is_zero()
    }

    /// Whether it is a real 1. A complex 1 is not left out of a product, which it makes complex.
    pub(crate) fn is_one(self) -> bool {
        self.0 == Scalar::Int(1) || self.0 == Scalar::Real(1.0)
    }

    /// The number as a tensor that leaves a partner of type `partner` as narrow as it can.
    pub(crate) fn beside(self, partner: DType) -> Tensor<'static> {
        Tensor::new(Node::number(self.0, partner), Vec::new())
    }
}

/// An argument of an operation, as a user may give it.
pub enum Operand<'a> {
    /// A tensor.
    Tensor(Tensor<'a>),
    /// An array in a file, which is not opened yet.
    Location(Location),
    /// A number, which has no type yet.
    Number(Number),
}

impl<'a> Operand<'a> {
    /// The operand as a tensor, opened if need be. A number meets a tensor of type `partner`.
    pub fn resolve(self, partner: DType) -> Result<Tensor<'a>> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Location(location) => Tensor::open(&location),
            Self::Number(number) => Ok(number.beside(partner)),
        }
    }

    /// The same for one that is about to be read, and so must be the present version of its files.
    pub fn resolve_present(self, partner: DType) -> Result<Tensor<'a>> {
        match self {
            Self::Tensor(tensor) => tensor.refreshed(),
            _ => self.resolve(partner),
        }
    }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(tensor: Tensor<'a>) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a> From<&Tensor<'a>> for Operand<'a> {
    fn from(tensor: &Tensor<'a>) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<Location> for Operand<'_> {
    fn from(location: Location) -> Self {
        Self::Location(location)
    }
}

impl<T: Into<Number>> From<T> for Operand<'_> {
    fn from(number: T) -> Self {
        Self::Number(number.into())
    }
}
