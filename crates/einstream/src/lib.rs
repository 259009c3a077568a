//! einsum for tensors that do not fit in memory.
//!
//! Give [`Einsum`] an expression, arrays in files or in memory, and a memory budget. It picks the
//! contraction order and the tiles, and streams the data through its own kernels.
//!
//! ```
//! use einstream::{Einsum, Tensor, Writer, DType, mib};
//!
//! # let folder = tempfile::tempdir()?;
//! # std::env::set_current_dir(&folder)?;
//! // An array on disk, written a box at a time.
//! let mut writer = Writer::new("a.h5:/A", DType::F64, &[2, 3]).begin()?;
//! writer.write(&[0, 0], &[1, 3], &[1.0, 2.0, 3.0])?;
//! writer.write(&[1, 0], &[1, 3], &[4.0, 5.0, 6.5])?;
//! writer.finish()?;
//!
//! let b = Tensor::from_slice(&[1.0, 0.5, 2.0], &[3])?;
//! let run = Einsum::new("ik,k->i")?.operand("a.h5:/A").operand(b).memory(mib(64)).write_to("c.npy")?;
//! assert_eq!(run.tensor.to_vec::<f64>()?, [8.0, 19.5]);
//! assert_eq!(run.report.flops, 12.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Tensor`] is lazy: operations on it build one graph, which is planned and fused as a whole.
#![forbid(unsafe_code)]

mod accuracy;
mod backend;
mod cache;
mod config;
mod convolution;
mod einsum;
mod gradient;
mod identity;
mod limits;
mod listing;
mod operand;
mod plan;
mod quantize;
mod report;
mod resume;
mod settings;
mod shard;
mod tensor;
mod tuning;
mod update;
mod witness;
mod writer;

pub use einstream_backend::{Capabilities, DeviceKind, DeviceUse};
pub use einstream_quant::{Calibration, Format, Per};
pub use einstream_store::{Compression, Location};
pub use einstream_tensor::{
    DType, Element, Error, ErrorKind, Order, Precision, Result, parse_size,
};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};

pub use accuracy::Verification;
pub use backend::{Backend, backends, register_backend};
pub use config::{Setting, config, set_config};
pub use convolution::Conv2d;
pub use einsum::Einsum;
pub use listing::{ArrayEntry, info};
pub use operand::{Number, Operand};
pub use plan::{Outcome, Plan};
pub use quantize::{Calibrator, Quantization, QuantizedTensor, Quantizer};
pub use report::{Forecast, Report, Step};
pub use tensor::Tensor;
pub use writer::{OpenWriter, Writer};

/// `count` mebibytes, in bytes.
pub const fn mib(count: usize) -> usize {
    count.saturating_mul(1 << 20)
}

/// `count` gibibytes, in bytes.
pub const fn gib(count: usize) -> usize {
    count.saturating_mul(1 << 30)
}

/// For einstream's own front ends. Nothing here, or hidden elsewhere, is a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use einstream_backend::{Unavailable, exercise, self_test};
    pub use einstream_plan::{ByResource, Expression, Machine, Subscript};
    pub use einstream_runtime::{Activity, Recording, Timeline, Track};
    pub use einstream_store::{FLUSH_IF_HELD, Source};
    pub use einstream_tensor::Block;
    pub use einstream_tensor::{
        ArrayInfo, BlockSizes, Dims, Layout, Medium, Region, Scalar, View, ViewMut, format_shape,
        format_size, printable,
    };

    pub use crate::backend::registry;
    pub use crate::cache::disk as cache;
    pub use crate::config::{change as change_config, current as config, user_file};
    pub use crate::limits::{features, memory_limits, processor_name, processors};
    pub use crate::listing::{holds_many, missing_shards};
    pub use crate::quantize::dequantize_model;
    pub use crate::tuning::{Knobs, Observation, Tuning};
}
