//! How the user wants an array stored.

use std::str::FromStr;

use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Error, Order, Result, Scalar, is_all_zero};

/// How an output's chunks are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// What every reader of the format can decode: gzip in HDF5, and zstd in Zarr.
    Default,
    /// gzip.
    Gzip,
    /// Zstandard, for which readers of HDF5 need a plugin.
    Zstd,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "default" => Ok(Self::Default),
            "gzip" => Ok(Self::Gzip),
            "zstd" => Ok(Self::Zstd),
            _ => Err(Error::request(format!("unknown compression '{text}'; use gzip or zstd"))),
        }
    }
}

/// How an array is to be stored.
#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// Whether an array that is there may be replaced.
    pub overwrite: bool,
    /// Whether the array is there, and gets new values but keeps its attributes and its storage.
    pub updates: bool,
    /// The shape of a chunk.
    pub chunks: Option<Vec<usize>>,
    /// How chunks are compressed.
    pub compression: Option<Compression>,
    /// The order of the elements.
    pub order: Order,
    /// Chunks whose norm is under this are not stored.
    pub drop_below: Option<f64>,
    /// The name that each axis has in the inputs, as far as they tell.
    pub dimensions: Vec<Option<String>>,
}

impl WriteOptions {
    /// Whether `chunk` need not be stored in an array whose absent chunks hold `fill`.
    pub(crate) fn leaves_out(&self, chunk: &[u8], dtype: DType, fill: &[u8]) -> bool {
        is_all_zero(fill)
            && (is_all_zero(chunk)
                || self.drop_below.is_some_and(|limit| has_norm_under(chunk, dtype, limit)))
    }
}

/// Whether the norm of the elements in `chunk` is under `limit`. It stops at the first element that
/// settles it, as a NaN does.
fn has_norm_under(chunk: &[u8], dtype: DType, limit: f64) -> bool {
    let mut sum_of_squares = 0.0;
    for element in chunk.chunks_exact(dtype.size()) {
        let relative = Complex64::from_scalar(Scalar::read(dtype, element)) / limit;
        sum_of_squares += relative.norm_sqr();
        if sum_of_squares.is_nan() || sum_of_squares >= 1.0 {
            return false;
        }
    }
    true
}
