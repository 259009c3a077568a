//! What can stand for an array in an operation.

use std::path::{Path, PathBuf};

use einstream_tensor::Scalar;

use crate::{Complex64, DType, Location, QuantizedTensor, Result, Tensor};

/// An `i64`, `f64` or [`Complex64`]. Like a Python number in numpy, it takes on the precision of
/// the tensor that it meets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(pub(crate) Scalar);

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
    /// The number as a tensor that leaves a partner of type `beside` as narrow as it can.
    pub(crate) fn beside(self, beside: DType) -> Tensor<'static> {
        let dtype = match self.0 {
            Scalar::Complex(..) if beside.is_exact() => DType::C128,
            Scalar::Complex(..) => DType::promote([beside, DType::C64]),
            Scalar::Real(_) if beside.is_exact() => DType::F64,
            _ => DType::promote([beside]),
        };
        Tensor::constant(self.0, dtype)
    }
}

/// A [`Tensor`], a [`QuantizedTensor`], a [`Location`] (as text, a path or itself) or a [`Number`].
pub struct Operand<'a>(pub(crate) Kind<'a>);

pub(crate) enum Kind<'a> {
    Tensor(Tensor<'a>),
    Location(Location),
    Number(Number),
}

impl<'a> Operand<'a> {
    /// The operand as a tensor, opened if need be. A number meets a tensor of type `beside`.
    pub(crate) fn resolve(self, beside: DType) -> Result<Tensor<'a>> {
        match self.0 {
            Kind::Tensor(tensor) => Ok(tensor),
            Kind::Location(location) => Tensor::open(location),
            Kind::Number(number) => Ok(number.beside(beside)),
        }
    }

    /// The same for one that is about to be read, and so must be the present version of its files.
    pub(crate) fn resolve_present(self, beside: DType) -> Result<Tensor<'a>> {
        match self.0 {
            Kind::Tensor(tensor) => tensor.refreshed(),
            _ => self.resolve(beside),
        }
    }
}

macro_rules! operands {
    ($($kind:ident: $($type:ty),*;)*) => {$($(
        impl<'a> From<$type> for Operand<'a> {
            fn from(value: $type) -> Self {
                Self(Kind::$kind(value.into()))
            }
        }
    )*)*};
}

operands! {
    Tensor: Tensor<'a>, &Tensor<'a>, &QuantizedTensor;
    Location: Location, &Location, &str, String, &String, &Path, PathBuf;
    Number: Number, i64, f64, Complex64;
}
