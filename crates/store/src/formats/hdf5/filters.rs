//! The filters that a dataset's chunks pass through.

use std::borrow::Cow;

use einstream_tensor::{Error, Result};
use rust_hdf5::Hdf5Error;
use rust_hdf5::format::messages::filter::*;

use crate::formats::codec::{CODEC_BYTES, Codec, bitshuffle, longest_encoding};

const KNOWN: [(u16, &str); 11] = [
    (FILTER_DEFLATE, "gzip"),
    (FILTER_SHUFFLE, "shuffle"),
    (FILTER_FLETCHER32, "fletcher32"),
    (FILTER_SZIP, "szip"),
    (FILTER_NBIT, "nbit"),
    (FILTER_SCALEOFFSET, "scaleoffset"),
    (FILTER_LZF, "lzf"),
    (FILTER_BLOSC, "blosc"),
    (FILTER_LZ4, "lz4"),
    (FILTER_BSHUF, "bitshuffle"),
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
        let of_ours = |filter: &Filter| match filter.id {
            FILTER_ZSTD => Codec::Zstd.hidden_bytes(chunk_bytes),
            FILTER_BLOSC => BLOSC.hidden_bytes(chunk_bytes),
            _ if bitshuffle::uses_zstd(filter) => CODEC_BYTES + 2 * chunk_bytes,
            _ => 0,
        };
        let ours = self.0.filters.iter().map(of_ours).max().unwrap_or(0);
        ours + buffers.min(2) * chunk_bytes + if self.is_empty() { 0 } else { CODEC_BYTES }
    }

    /// Undoes the filters, but for those whose bit in `filter_mask` says that they were skipped.
    pub fn decode(
        &self,
        stored: &[u8],
        filter_mask: u32,
        chunk: &mut [u8],
    ) -> rust_hdf5::Result<()> {
        let is_applied = |at: &usize| filter_mask.checked_shr(*at as u32).unwrap_or(0) & 1 == 0;
        let applied: Vec<&Filter> =
            (0..self.0.filters.len()).filter(is_applied).map(|at| &self.0.filters[at]).collect();
        let Some((first, later)) =
            applied.split_first().filter(|_| applied.iter().any(|filter| is_ours(filter)))
        else {
            reverse_filters_masked_into(&self.0, stored, filter_mask, chunk)?;
            return Ok(());
        };
        let mut bytes = Cow::Borrowed(stored);
        for (before, filter) in later.iter().enumerate().rev() {
            // The most that the filters before this one can have made of the chunk.
            let limit =
                applied[..=before].iter().fold(chunk.len(), |len, earlier| match earlier.id {
                    FILTER_SHUFFLE => len,
                    _ => longest_encoding(len),
                });
            bytes = Cow::Owned(if is_ours(filter) {
                let mut room = vec![0; limit];
                let len = decode_ours(filter, &bytes, &mut room)?;
                room.truncate(len);
                room
            } else {
                reverse_filters_masked_bounded(&alone(filter), &bytes, 0, limit)?
            });
        }
        if !is_ours(first) {
            reverse_filters_masked_into(&alone(first), &bytes, 0, chunk)?;
        } else if decode_ours(first, &bytes, chunk)? != chunk.len() {
            return Err(Hdf5Error::InvalidState(format!(
                "it does not decode to {} bytes",
                chunk.len()
            )));
        }
        Ok(())
    }

    /// The bytes to store, and the mask of the filters that were skipped.
    pub fn encode(&self, chunk: &[u8]) -> rust_hdf5::Result<(Vec<u8>, u32)> {
        let mut bytes = Cow::Borrowed(chunk);
        let mut filter_mask = 0;
        for (at, filter) in self.0.filters.iter().enumerate().take(32) {
            let encoded = if filter.id == FILTER_ZSTD {
                Codec::Zstd
                    .encode(&bytes)
                    .map_err(|cause| Hdf5Error::InvalidState(cause.to_string()))?
            } else {
                let (encoded, is_skipped) = apply_filters_masked(&alone(filter), &bytes)?;
                filter_mask |= is_skipped << at;
                encoded
            };
            bytes = Cow::Owned(encoded);
        }
        Ok((bytes.into_owned(), filter_mask))
    }
}

/// A frame says how it was made, so the size does not matter for decoding.
const BLOSC: Codec = Codec::Blosc { element_size: 1 };

/// Whether `filter` may use zstd, which the library is built without.
fn is_ours(filter: &Filter) -> bool {
    matches!(filter.id, FILTER_ZSTD | FILTER_BLOSC) || bitshuffle::uses_zstd(filter)
}

/// Decodes `stored` into the start of `room`, and returns the length.
fn decode_ours(filter: &Filter, stored: &[u8], room: &mut [u8]) -> rust_hdf5::Result<usize> {
    let decoded = match filter.id {
        FILTER_ZSTD => Codec::Zstd.decode(stored, room),
        FILTER_BLOSC => BLOSC.decode(stored, room),
        _ => bitshuffle::decode(filter, stored, room)
            .ok_or("its bitshuffle blocks are damaged".into()),
    };
    decoded.map_err(Hdf5Error::InvalidState)
}

fn alone(filter: &Filter) -> FilterPipeline {
    FilterPipeline { filters: vec![filter.clone()] }
}
