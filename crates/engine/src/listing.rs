//! What a file holds.

use einstream_store::Location;
use einstream_tensor::{DType, Result};
use serde::Serialize;

use crate::quantize::Quantization;
use crate::report::by_name;

/// One array of a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArrayEntry {
    /// Its location, as text.
    pub location: String,
    /// Its name within the file, if the format has names.
    pub name: Option<String>,
    /// The name of the file's format.
    pub format: &'static str,
    /// Its shape; empty if it cannot be read.
    pub shape: Vec<usize>,
    /// Its element type, unless it cannot be read.
    #[serde(serialize_with = "by_name")]
    pub dtype: Option<DType>,
    /// The shape of its chunks, if it has any.
    pub chunks: Option<Vec<usize>>,
    /// The filters that its chunks went through.
    pub compression: Vec<String>,
    /// The share of its chunks that are in the file.
    pub stored_share: f64,
    /// How it is quantized, if it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    /// What a user should know about how it is read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<&'static str>,
    /// Why it cannot be read, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The array at `location`, or all the arrays of its file if it names none. Reads no data.
pub fn list(location: &Location) -> Result<Vec<ArrayEntry>> {
    let entries = einstream_store::list(location)?.into_iter().map(|entry| {
        let info = entry.info.as_ref().ok();
        let counted_type = entry.descriptor.as_ref().map(|descriptor| descriptor.dtype);
        ArrayEntry {
            location: entry.location.to_string(),
            name: entry.location.name().map(String::from),
            format: entry.format,
            shape: info.map(|info| info.shape.to_vec()).unwrap_or_default(),
            dtype: counted_type.or(info.map(|info| info.dtype)),
            quantization: entry.descriptor.as_ref().map(Quantization::of),
            chunks: info.and_then(|info| info.chunks.as_deref()).map(Vec::from),
            compression: entry.filters,
            stored_share: entry.stored_share,
            note: entry.note,
            error: entry.info.as_ref().err().map(ToString::to_string),
        }
    });
    Ok(entries.collect())
}

/// For each sharded job that is under way on the file at `location`: its number of shards, and those
/// that are not done.
pub fn missing_shards(location: &Location) -> Vec<(usize, Vec<usize>)> {
    // A server that cannot be listed has none to tell of.
    let jobs = einstream_store::Shards::unfinished(location).unwrap_or_default();
    jobs.iter().filter_map(|shards| Some((shards.count, shards.missing().ok()?))).collect()
}

/// Whether `location` names no array, in a file that has several.
pub fn holds_many(location: &Location) -> Result<bool> {
    Ok(location.name().is_none() && einstream_store::names(location)?.len() > 1)
}
