//! The filters that a dataset's chunks pass through.

use einstream_tensor::{Error, Result};
use rust_hdf5::Hdf5Error;
use rust_hdf5::format::messages::filter::*;

use crate::codec::{CODEC_BYTES, Codec};

const KNOWN: [(u16, &str); 10] = [
    (FILTER_DEFLATE, "gzip"),
    (FILTER_SHUFFLE, "shuffle"),
    (FILTER_FLETCHER32, "fletcher32"),
    (FILTER_SZIP, "szip"),
    (FILTER_NBIT, "nbit"),
    (FILTER_SCALEOFFSET, "scaleoffset"),
    (FILTER_LZF, "lzf"),
    (FILTER_BLOSC, "blosc"),
    (FILTER_LZ4, "lz4"),
    (FILTER_ZSTD, "zstd"),
];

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
        let own = self.own_codec().map_or(0, |(_, codec)| codec.hidden_bytes(chunk_bytes));
        own + buffers.min(2) * chunk_bytes + if self.is_empty() { 0 } else { CODEC_BYTES }
    }

    pub fn decode(
        &self,
        stored: &[u8],
        filter_mask: u32,
        chunk: &mut [u8],
    ) -> rust_hdf5::Result<()> {
        let Some((at, codec)) = self.own_codec().filter(|(at, _)| filter_mask >> at & 1 == 0)
        else {
            reverse_filters_masked_into(&self.0, stored, filter_mask, chunk)?;
            return Ok(());
        };
        // The filters before the compressor keep the length, so its output has the chunk's.
        let (before, after) = (self.part(0..at), self.part(at + 1..self.0.filters.len()));
        let compressed =
            reverse_filters_masked_bounded(&after, stored, filter_mask >> at >> 1, stored.len())?;
        if before.filters.is_empty() {
            return codec.decode(&compressed, chunk).map_err(Hdf5Error::InvalidState);
        }
        let mut plain = vec![0; chunk.len()];
        codec.decode(&compressed, &mut plain).map_err(Hdf5Error::InvalidState)?;
        reverse_filters_masked_into(&before, &plain, filter_mask, chunk)?;
        Ok(())
    }

    /// The bytes to store, and the mask of the filters that were skipped.
    pub fn encode(&self, chunk: &[u8]) -> rust_hdf5::Result<(Vec<u8>, u32)> {
        let Some((at, Codec::Zstd)) = self.own_codec() else {
            return Ok(apply_filters_masked(&self.0, chunk)?);
        };
        let (plain, before) = apply_filters_masked(&self.part(0..at), chunk)?;
        let compressed = Codec::Zstd
            .encode(&plain)
            .map_err(|cause| Hdf5Error::InvalidState(cause.to_string()))?;
        drop(plain);
        let (stored, after) =
            apply_filters_masked(&self.part(at + 1..self.0.filters.len()), &compressed)?;
        Ok((stored, before | after << at << 1))
    }

    /// The position of a compressor that may use zstd, which the library is built without.
    fn own_codec(&self) -> Option<(usize, Codec)> {
        let at = self.0.filters.iter().take(31).position(|filter| filter.id != FILTER_SHUFFLE)?;
        match self.0.filters[at].id {
            FILTER_ZSTD => Some((at, Codec::Zstd)),
            FILTER_BLOSC => Some((at, Codec::Blosc)),
            _ => None,
        }
    }

    fn part(&self, range: std::ops::Range<usize>) -> FilterPipeline {
        FilterPipeline { filters: self.0.filters[range].to_vec() }
    }
}
