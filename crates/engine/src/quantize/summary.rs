//! The facts about a quantized tensor.

use einstream_quant::{Descriptor, Format, Per};
use einstream_tensor::DType;
use serde::Serialize;

use crate::tensor::Tensor;

/// How a tensor is quantized, and what that gains and costs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quantization {
    /// What the codes stand for.
    #[serde(serialize_with = "as_text")]
    pub format: Format,
    /// What shares a scale.
    #[serde(serialize_with = "as_text")]
    pub per: Per,
    /// Whether each scale has a zero point of its own.
    pub asymmetric: bool,
    /// The float type that it was made from, and that it counts as.
    #[serde(serialize_with = "as_text")]
    pub dtype: DType,
    /// Bits in a code; their mean, if they vary.
    pub bits: f64,
    /// Bits for each element, scales included.
    pub bits_per_element: f64,
    /// The least and the greatest code.
    pub range: (i32, i32),
    /// Bytes of codes, scales, zero points and widths.
    pub nbytes: u64,
    /// The bytes that are not codes.
    pub overhead: u64,
    /// The size in `dtype`, over `nbytes`.
    pub compression_ratio: f64,
    /// The measured error relative to what it was made from, in the Frobenius norm.
    pub error: Option<f64>,
}

fn as_text<S: serde::Serializer>(
    value: &impl std::fmt::Display,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

impl Quantization {
    /// Of `tensor` in one of GGUF's types.
    pub(crate) fn of_blocks(format: Format, tensor: &Tensor<'_>, error: f64) -> Self {
        let kind = format.block_type().expect("the format is one of GGUF's");
        let count: usize = tensor.shape().iter().product();
        let bytes = kind.bytes_of(0..count).len();
        Self {
            format,
            per: Per::Block { len: kind.group, axis: -1 },
            asymmetric: kind.has_offsets,
            dtype: tensor.dtype(),
            bits: format.bits() as f64,
            bits_per_element: 8.0 * kind.bytes as f64 / kind.len as f64,
            range: if format == Format::Q8_0 { (-128, 127) } else { (0, (1 << format.bits()) - 1) },
            nbytes: bytes as u64,
            overhead: (bytes - count / 8 * format.bits()) as u64,
            compression_ratio: (count * tensor.dtype().size()) as f64 / bytes as f64,
            error: Some(error),
        }
    }

    pub(crate) fn of(descriptor: &Descriptor) -> Self {
        let &Descriptor { format, dtype, error, is_asymmetric: asymmetric, .. } = descriptor;
        let bytes = descriptor.bytes();
        let count = descriptor.count();
        // Users write the last axis as -1, whatever the rank.
        let per = match descriptor.per {
            Per::Block { len, axis } if axis as usize + 1 == descriptor.shape.len() => {
                Per::Block { len, axis: -1 }
            }
            per => per,
        };
        Self {
            format,
            per,
            asymmetric,
            dtype,
            bits: descriptor.code_bits(),
            bits_per_element: 8.0 * bytes as f64 / count.max(1) as f64,
            range: descriptor.code_range(),
            nbytes: bytes as u64,
            overhead: (bytes - descriptor.code_bytes()) as u64,
            compression_ratio: if bytes == 0 {
                1.0
            } else {
                (count * dtype.size()) as f64 / bytes as f64
            },
            error,
        }
    }
}
