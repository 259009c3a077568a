//! What can stand for an array in an operation.

use std::path::{Path, PathBuf};

use einstream_engine as engine;

use crate::{Complex64, Location, Number, QuantizedTensor, Tensor};

/// A [`Tensor`], a [`QuantizedTensor`], a [`Location`] (as text, a path or itself) or a [`Number`].
pub struct Operand<'a>(pub(crate) engine::Operand<'a>);

macro_rules! operands {
    ($($type:ty),+ => |$value:ident| $operand:expr) => {$(
        impl<'a> From<$type> for Operand<'a> {
            fn from($value: $type) -> Self {
                Self($operand)
            }
        }
    )+};
}

operands!(Tensor<'a>, &Tensor<'a>, &QuantizedTensor => |tensor| Into::<Tensor<'a>>::into(tensor).0.into());
operands!(Location, &Location, &str, String, &String, &Path, PathBuf => |location| {
    engine::Operand::Location(Into::<Location>::into(location))
});
operands!(Number, i64, f64, Complex64 => |number| number.into());
