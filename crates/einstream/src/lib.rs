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

// This crate is the stable face of einstream: builders and types, with the user's documentation. The
// work is done in `einstream-engine`, which the command and the Python package use directly.

/// Runs the programs of the guide as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/guides/rust.md")]
mod guide {}

mod backend;
mod config;
mod convolution;
mod einsum;
mod operand;
mod plan;
mod quantize;
mod tensor;
mod writer;

pub use einstream_backend::{Capabilities, DeviceKind, DeviceUse};
pub use einstream_engine::Number;
pub use einstream_engine::accuracy::Verification;
pub use einstream_engine::config::Setting;
pub use einstream_engine::listing::ArrayEntry;
pub use einstream_engine::quantize::Quantization;
pub use einstream_engine::report::{Forecast, Report, Step};
pub use einstream_quant::{Calibration, Format, Per};
pub use einstream_store::{Attribute, Compression, Location};
pub use einstream_tensor::{
    DType, Element, Error, ErrorKind, Order, Precision, Result, parse_size,
};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};

pub use backend::{Backend, backends, register_backend};
pub use config::{config, set_config};
pub use convolution::Conv2d;
pub use einsum::Einsum;
pub use operand::Operand;
pub use plan::{Outcome, Plan};
pub use quantize::{Calibrator, QuantizedTensor, Quantizer};
pub use tensor::Tensor;
pub use writer::{OpenWriter, Writer};

/// The array at `location`, or all the arrays of its file if it names none. Reads no data.
pub fn info(location: impl Into<Location>) -> Result<Vec<ArrayEntry>> {
    einstream_engine::listing::list(&location.into())
}

/// `count` mebibytes, in bytes.
pub const fn mib(count: usize) -> usize {
    count.saturating_mul(1 << 20)
}

/// `count` gibibytes, in bytes.
pub const fn gib(count: usize) -> usize {
    count.saturating_mul(1 << 30)
}
