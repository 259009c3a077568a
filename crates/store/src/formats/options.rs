//! How the user wants an array stored.

use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};

use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Error, Order, Result, Scalar, is_all_zero};

use super::Labels;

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
    /// The shape of a shard: a file of many chunks.
    pub shard_shape: Option<Vec<usize>>,
    /// How chunks are compressed.
    pub compression: Option<Compression>,
    /// The order of the elements.
    pub order: Order,
    /// Chunks whose norm is under this are not stored.
    pub drop_below: Option<f64>,
    /// What that has left out so far. Clones share it.
    pub dropped: Arc<Mutex<Dropped>>,
    /// The name that each axis has in the inputs, as far as they tell.
    pub dimensions: Vec<Option<String>>,
    /// The names and attributes that the user gives.
    pub labels: Labels,
    /// Whether an update gives the numbers to store, so that packing and masks are no obstacle.
    pub is_raw: bool,
}

/// Chunks that were not stored, although they were not zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropped {
    /// How many.
    pub chunks: u64,
    /// The Frobenius norm of them all.
    pub norm: f64,
}

impl WriteOptions {
    /// Whether `chunk` need not be stored in an array whose absent chunks hold `fill`. One that is not zero
    /// then counts as dropped.
    pub(crate) fn leaves_out(&self, chunk: &[u8], dtype: DType, fill: &[u8]) -> bool {
        if !is_all_zero(fill) || is_all_zero(chunk) {
            return is_all_zero(fill);
        }
        let Some(norm) = self.drop_below.and_then(|limit| norm_under(chunk, dtype, limit)) else {
            return false;
        };
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        *dropped = Dropped { chunks: dropped.chunks + 1, norm: dropped.norm.hypot(norm) };
        true
    }

    /// What has been dropped since this was last asked.
    pub fn take_dropped(&self) -> Dropped {
        std::mem::take(&mut self.dropped.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The norm of the elements in `chunk`, if it is under `limit`. It stops at the first element that settles
/// that it is not, as a NaN does.
fn norm_under(chunk: &[u8], dtype: DType, limit: f64) -> Option<f64> {
    let mut sum_of_squares = 0.0;
    for element in chunk.chunks_exact(dtype.size()) {
        let relative = Complex64::from_scalar(Scalar::read(dtype, element)) / limit;
        sum_of_squares += relative.norm_sqr();
        if sum_of_squares.is_nan() || sum_of_squares >= 1.0 {
            return None;
        }
    }
    Some(limit * sum_of_squares.sqrt())
}
