//! Blosc 1 frames. Specification: c-blosc's `README_CHUNK_FORMAT.rst`.
//!
//! `rust-hdf5` decodes them, but its zstd needs a newer compiler than ours. So a zstd frame is first
//! rewritten with its streams stored plain, which leaves the library only the shuffles.

const HEADER_LEN: usize = 16;

const IS_PLAIN: u8 = 0x02;
const IS_UNSPLIT: u8 = 0x10;
const ZSTD: u8 = 4;

/// c-blosc's limits for splitting a block into streams.
const MAX_STREAMS: usize = 16;
const MIN_STREAM_LEN: usize = 128;

/// Decodes `frame` into the start of `chunk`, and returns the length that it had.
pub fn decode(frame: &[u8], chunk: &mut [u8]) -> Result<usize, String> {
    let is_zstd = frame.get(2).is_some_and(|flags| flags >> 5 == ZSTD && flags & IS_PLAIN == 0);
    let plain = is_zstd
        .then(|| without_zstd(frame, chunk.len()).ok_or("its blosc frame is damaged"))
        .transpose()?;
    rust_hdf5::blosc_decompress_ctx(plain.as_deref().unwrap_or(frame), chunk, 1)
        .map_err(|error| error.to_string())
}

/// `frame` with its streams stored plain, if they decode to at most `room` bytes.
fn without_zstd(frame: &[u8], room: usize) -> Option<Vec<u8>> {
    let word = |at: usize| Some(u32::from_le_bytes(*frame.get(at..)?.first_chunk()?) as usize);
    let flags = *frame.get(2)?;
    let size = usize::from(*frame.get(3)?);
    let len = word(4)?;
    let block_len = word(8)?;
    if len > room || block_len == 0 || size == 0 {
        return None;
    }
    let blocks = len.div_ceil(block_len);
    let mut plain = Vec::with_capacity(len + frame.len().min(64 << 10));
    plain.extend(frame.get(..HEADER_LEN + 4 * blocks)?);
    plain[2] = flags & 0x1f;
    for block in 0..blocks {
        let mut at = word(HEADER_LEN + 4 * block)?;
        // The last block may be short.
        let this_len = block_len.min(len - block * block_len);
        let start = plain.len() as u32;
        plain[HEADER_LEN + 4 * block..][..4].copy_from_slice(&start.to_le_bytes());
        // A whole block may be split into a stream for each byte of the element.
        let is_split = flags & IS_UNSPLIT == 0
            && size <= MAX_STREAMS
            && this_len == block_len
            && this_len / size >= MIN_STREAM_LEN;
        let streams = if is_split { size } else { 1 };
        for stream_len in std::iter::repeat_n(this_len / streams, streams) {
            let stored = frame.get(at + 4..)?.get(..word(at)?)?;
            at += 4 + stored.len();
            plain.extend((stream_len as u32).to_le_bytes());
            let start = plain.len();
            plain.resize(start + stream_len, 0);
            if stored.len() == stream_len {
                plain[start..].copy_from_slice(stored);
            } else if zstd::bulk::decompress_to_buffer(stored, &mut plain[start..]).ok()?
                != stream_len
            {
                return None;
            }
        }
    }
    let total = u32::try_from(plain.len()).ok()?;
    plain[12..HEADER_LEN].copy_from_slice(&total.to_le_bytes());
    Some(plain)
}
