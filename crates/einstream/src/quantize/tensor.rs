//! A quantized tensor in memory.

use std::fmt;

use einstream_engine::quantize::codes;
use einstream_quant::Quantized;
use einstream_tensor::format_shape;

use crate::{DType, Location, Operand, Quantization, Result, Tensor};

/// Packed codes with their scales, which a [`Quantizer`](crate::Quantizer) makes. Cloning is cheap.
///
/// As an operand or as a [`Tensor`] it is decoded piece by piece, never whole. Arithmetic,
/// reductions and views go through [`tensor`](Self::tensor), and a quantizer takes their result back.
#[derive(Clone)]
pub struct QuantizedTensor(pub(crate) Quantized);

impl QuantizedTensor {
    /// Loads the quantized tensor at `location`. [`Tensor::open`] streams it instead.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        Self::from_tensor(&Tensor::open(location)?)
    }

    /// The codes of a quantized tensor, or of a slice, a reshape or a transpose of one. The values
    /// stay the same, if need be with more scales; only the rotated format, and a tensor that keeps
    /// floats, are quantized anew.
    pub fn from_tensor(tensor: &Tensor<'_>) -> Result<Self> {
        codes::from_tensor(&tensor.0).map(Self)
    }

    /// `value` in this tensor's format and sizes, with scales of its own.
    pub fn requantize<'a>(&self, value: impl Into<Operand<'a>>) -> Result<Self> {
        codes::requantize(&self.0, value.into().0).map(Self)
    }

    /// The values, as a lazy tensor.
    pub fn tensor(&self) -> Tensor<'static> {
        Tensor(codes::tensor_of(&self.0))
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.descriptor().shape
    }

    /// The float type that it was made from, and that it counts as.
    pub fn dtype(&self) -> DType {
        self.0.descriptor().dtype
    }

    /// Its format, size and error.
    pub fn quantization(&self) -> Quantization {
        codes::summary(&self.0)
    }

    /// One code for each element, in row-major order.
    pub fn codes(&self) -> Vec<i32> {
        self.0.codes()
    }

    /// The codes as they are stored.
    pub fn packed(&self) -> &[u8] {
        self.0.parts().codes
    }

    /// The shape of the scales and of the zero points.
    pub fn scale_shape(&self) -> Vec<usize> {
        self.0.descriptor().scale_layout().shape.to_vec()
    }

    /// The scales, in row-major order.
    pub fn scales(&self) -> Vec<f64> {
        self.0.parameters().0
    }

    /// The code that stands for zero under each scale of an integer format; zero for the others.
    pub fn zero_points(&self) -> Vec<i32> {
        self.0.parameters().1
    }

    /// The bits of each channel in the mixed format; empty for the others.
    pub fn widths(&self) -> Vec<u8> {
        self.0.descriptor().widths()
    }

    /// The bytes that it has in a file.
    pub fn to_bytes(&self) -> Vec<u8> {
        codes::to_bytes(&self.0)
    }

    /// What [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        codes::from_bytes(bytes).map(Self)
    }

    /// Writes it to a file, where it appears only when it is whole.
    pub fn save(&self, location: impl Into<Location>, overwrite: bool) -> Result<()> {
        codes::save(&self.0, &location.into(), overwrite)
    }
}

impl From<&QuantizedTensor> for Tensor<'_> {
    fn from(tensor: &QuantizedTensor) -> Self {
        Self(codes::tensor_of(&tensor.0))
    }
}

impl fmt::Debug for QuantizedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Quantization { format, per, dtype, .. } = self.quantization();
        write!(
            f,
            "QuantizedTensor(shape={}, dtype={dtype}, format={format}, per={per})",
            format_shape(self.shape())
        )
    }
}
