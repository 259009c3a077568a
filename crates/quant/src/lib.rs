//! Quantization: number formats, scales and calibration. It does no I/O.
//!
//! Whatever its shape, a tensor is stored as a matrix whose rows are cut into groups that share a
//! scale. Its axes are ordered so that each group is one run: a channel's axis comes first, and a
//! block's last. A [`Descriptor`] says all that, an [`Encoder`] makes the codes a slab at a time,
//! and [`Quantized`] holds them in memory.
//!
//! The caller supplies the elements as an [`Input`], and threads and a memory budget as a [`Host`].
//!
//! Read `format` and `descriptor` for what is stored, `pieces` for how the work is cut, `survey` and
//! `fit` for how scales are found, and then `encode` and `decode`. `choose` picks a format for a goal.
//! `kept` leaves some columns in floats, `feedback` rounds for the least error in a layer's output, and `lines`
//! hands codes to the kernels for layers. `ggml` stands apart: it has the blocks of GGUF files.

#![forbid(unsafe_code)]

mod bits;
mod calibrator;
mod choose;
mod decode;
mod descriptor;
mod encode;
mod feedback;
mod fit;
mod format;
pub mod ggml;
mod header;
mod histogram;
mod host;
mod kept;
mod levels;
mod lines;
mod pieces;
mod quantized;
mod regroup;
mod rotated;
mod scheme;
mod survey;

use std::ops::Range;

use einstream_kernels::InstructionSet;
use einstream_tensor::{DType, Result};

pub use calibrator::Statistics;
pub use choose::{Goal, choose};
pub use decode::{Parts, Real};
pub use descriptor::{Descriptor, Spans};
pub use encode::Encoder;
pub use feedback::Covariance;
pub use format::{Calibration, Format, Per};
pub use header::{MAGIC, Sections, read_header, write_header};
pub use host::{Host, Room};
pub use lines::Excerpt;
pub use quantized::Quantized;
pub use scheme::Scheme;

/// Some elements of a tensor.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Values<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

/// Evaluates `$body` with `$slice` naming the elements of some [`Values`].
macro_rules! with_values {
    ($values:expr, $slice:ident => $body:expr) => {
        match $values {
            $crate::Values::F32($slice) => $body,
            $crate::Values::F64($slice) => $body,
        }
    };
}
pub(crate) use with_values;

impl Values<'_> {
    fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::F64(values) => Self::F64(&values[range]),
        }
    }
}

/// A tensor to quantize, which is read several times, a slab at a time.
pub trait Input {
    /// Its shape.
    fn shape(&self) -> &[usize];

    /// The float type that it counts as.
    fn dtype(&self) -> DType;

    /// How many elements are best read at a time.
    fn slab_len(&self) -> usize;

    /// The elements `range` when the axes run from slowest to fastest as in `order`.
    fn read(&mut self, order: &[usize], range: Range<usize>) -> Result<Values<'_>>;
}

/// Runs `work`, which must be `#[inline(always)]`, compiled for the widest vectors here. No loop
/// in this crate depends on their width, so every processor makes the same codes.
#[inline(always)]
fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    InstructionSet::available()[0].vectorised(work)
}
