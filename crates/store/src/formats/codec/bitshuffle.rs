//! HDF5's bitshuffle filter with zstd. `rust-hdf5` decodes it with LZ4 or alone, but its zstd needs a
//! newer compiler than ours. So the blocks are inflated here, and it only moves the bits.
//!
//! A chunk is its length in 8 bytes and that of a block in 4, then each block after its stored length
//! in 4, then the last elements, under eight, as they are. All lengths are big-endian.

use rust_hdf5::Filter;
use rust_hdf5::format::messages::filter::{FILTER_BSHUF, reverse_filters_masked_into};

use super::single_filter;

/// The filter's parameters, by position.
const ELEMENT_SIZE: usize = 2;
const COMPRESSOR: usize = 4;

const ZSTD: u32 = 3;

/// Bits are moved among this many elements at a time.
const GROUP: usize = 8;

pub fn uses_zstd(filter: &Filter) -> bool {
    filter.id == FILTER_BSHUF && filter.cd_values.get(COMPRESSOR) == Some(&ZSTD)
}

/// Decodes `stored` into the start of `room`, and returns the length; `None` if it is damaged.
pub fn decode(filter: &Filter, stored: &[u8], room: &mut [u8]) -> Option<usize> {
    let element_size = *filter.cd_values.get(ELEMENT_SIZE).filter(|&&size| size > 0)?;
    let group_bytes = GROUP * element_size as usize;
    let (len, rest) = stored.split_first_chunk()?;
    let (block_bytes, mut rest) = rest.split_first_chunk()?;
    let chunk = room.get_mut(..usize::try_from(u64::from_be_bytes(*len)).ok()?)?;
    let block_bytes = u32::from_be_bytes(*block_bytes);
    if block_bytes == 0 || !(block_bytes as usize).is_multiple_of(group_bytes) {
        return None;
    }

    let mut shuffled = vec![0; chunk.len()];
    let (blocks, tail) = shuffled.split_at_mut(chunk.len() / group_bytes * group_bytes);
    let mut decompressor = zstd::bulk::Decompressor::new().ok()?;
    for block in blocks.chunks_mut(block_bytes as usize) {
        let (stored_len, after) = rest.split_first_chunk()?;
        let (frame, after) = after.split_at_checked(u32::from_be_bytes(*stored_len) as usize)?;
        if decompressor.decompress_to_buffer(frame, block).ok()? != block.len() {
            return None;
        }
        rest = after;
    }
    tail.copy_from_slice(rest.get(..tail.len())?);
    let bits_only = single_filter(FILTER_BSHUF, &[0, 0, element_size, block_bytes / element_size]);
    reverse_filters_masked_into(&bits_only, &shuffled, 0, chunk).ok()
}
