//! What a back end says of itself.

use einstream_tensor::{DType, Precision};
use serde::{Serialize, Serializer};

/// The sort of hardware behind a back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DeviceKind {
    #[default]
    Cpu,
    Gpu,
    Npu,
    Tpu,
    Fpga,
    Other,
}

/// What a back end is, and what it can do without falling back.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// Its sort of hardware.
    pub kind: DeviceKind,
    /// The device or the library, in its own words.
    pub description: String,
    /// The float types that it multiplies.
    #[serde(serialize_with = "names")]
    pub dtypes: Vec<DType>,
    /// Whether it multiplies 8-bit integers, with exact sums.
    pub int8_product: bool,
    /// Whether it convolves them.
    pub int8_convolution: bool,
    /// Whether it quantizes and dequantizes with a scale for each channel.
    pub per_channel_scales: bool,
    /// Whether it multiplies bfloat16 with sums in `f32`.
    pub mixed_precision: bool,
    /// The most elements in a tensor that it is given at once, if there is a limit.
    pub max_elements: Option<usize>,
    /// The smallest product that is worth sending to it.
    pub min_flops: f64,
}

fn names<S: Serializer>(dtypes: &[DType], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(dtypes.iter().map(|dtype| dtype.name()))
}

impl Capabilities {
    /// The type that a device is given the factors in, for a product in `dtype` on the rung
    /// `precision`; or `None` if it has no such product.
    pub(crate) fn factor_type(&self, dtype: DType, precision: Option<Precision>) -> Option<DType> {
        let factor = match (dtype, precision) {
            (DType::I64, Some(Precision::Int8)) => DType::I8,
            (_, None | Some(Precision::F64)) | (DType::C64, Some(Precision::F32)) => dtype,
            (DType::F32 | DType::F64, Some(Precision::F32)) => DType::F32,
            (DType::F32 | DType::F64, Some(Precision::BF16)) => DType::BF16,
            (DType::F32 | DType::F64, Some(Precision::Int8)) => DType::I8,
            _ => return None,
        };
        let has = match factor {
            DType::I8 => self.int8_product,
            DType::BF16 => self.mixed_precision,
            _ => self.dtypes.contains(&factor),
        };
        has.then_some(factor)
    }
}
