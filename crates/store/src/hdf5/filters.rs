//! The filters that a dataset's chunks pass through.

use einstream_tensor::{Error, Result};
use rust_hdf5::format::messages::filter::*;

const KNOWN: [(u16, &str); 9] = [
    (FILTER_DEFLATE, "gzip"),
    (FILTER_SHUFFLE, "shuffle"),
    (FILTER_FLETCHER32, "fletcher32"),
    (FILTER_SZIP, "szip"),
    (FILTER_NBIT, "nbit"),
    (FILTER_SCALEOFFSET, "scaleoffset"),
    (FILTER_LZF, "lzf"),
    (FILTER_BLOSC, "blosc"),
    (FILTER_LZ4, "lz4"),
];

/// The state of a compressor or a decompressor.
pub const CODEC_BYTES: usize = 384 << 10;

/// A pipeline of filters that are all supported.
pub struct Filters(FilterPipeline);

impl Filters {
    pub fn new(filters: Vec<Filter>) -> Result<Self> {
        match filters.iter().find(|filter| KNOWN.iter().all(|known| known.0 != filter.id)) {
            None => Ok(Self(FilterPipeline { filters })),
            Some(Filter { id, name, .. }) => Err(Error::input(format!(
                "it is compressed with the HDF5 filter {id} ({}), which is not supported; rewrite it with gzip, as `h5repack -f GZIP=1` does",
                name.as_deref().unwrap_or("unnamed").escape_debug()
            ))),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.filters.is_empty()
    }

    pub fn names(&self) -> Vec<String> {
        let name = |filter: &Filter| {
            KNOWN.iter().find(|known| known.0 == filter.id).map(|known| known.1.into())
        };
        self.0.filters.iter().filter_map(name).collect()
    }

    /// What the library allocates to decode or encode a chunk: the output of each filter but the
    /// last, two at a time.
    pub fn hidden_bytes(&self, chunk_bytes: usize) -> usize {
        let is_direct = |filter: &Filter| matches!(filter.id, FILTER_DEFLATE | FILTER_SHUFFLE);
        let buffers = self
            .0
            .filters
            .len()
            .saturating_sub(self.0.filters.first().is_some_and(is_direct).into());
        buffers.min(2) * chunk_bytes + if self.is_empty() { 0 } else { CODEC_BYTES }
    }

    pub fn decode(
        &self,
        stored: &[u8],
        filter_mask: u32,
        chunk: &mut [u8],
    ) -> rust_hdf5::Result<()> {
        reverse_filters_masked_into(&self.0, stored, filter_mask, chunk)?;
        Ok(())
    }

    /// The bytes to store, and the mask of the filters that were skipped.
    pub fn encode(&self, chunk: &[u8]) -> rust_hdf5::Result<(Vec<u8>, u32)> {
        Ok(apply_filters_masked(&self.0, chunk)?)
    }
}
