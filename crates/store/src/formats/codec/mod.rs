//! The steps between a chunk's bytes and the stored ones, which several formats share. Each decodes
//! into a buffer that it is lent, so that a damaged or hostile chunk cannot grow.

pub mod bitshuffle;
mod blosc;
mod checksum;
pub mod zstd_pieces;

use std::io::{self, Read, Write};

use rust_hdf5::format::messages::filter::{
    FILTER_SHUFFLE, apply_filters, reverse_filters_masked_into,
};
use rust_hdf5::{BloscCompressor, BloscShuffle, Filter, FilterPipeline};

pub use checksum::Checksum;

/// The state of a compressor or a decompressor.
pub const CODEC_BYTES: usize = 384 << 10;

/// A step from bytes to bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zlib,
    Zstd,
    /// A frame says how it was made, so the size of an element matters only for encoding.
    Blosc {
        element_size: usize,
    },
    /// An LZ4 block after its length, as numcodecs writes it.
    Lz4,
    /// The first bytes of all elements, then the second bytes, and so on.
    Shuffle {
        element_size: u32,
    },
    Checksum {
        kind: Checksum,
        is_first: bool,
    },
}

/// One of HDF5's filters alone, for the library to run.
pub fn single_filter(id: u16, parameters: &[u32]) -> FilterPipeline {
    let filter = Filter { id, flags: 0, cd_values: parameters.into(), name: None };
    FilterPipeline { filters: vec![filter] }
}

/// Reads all of `stream` into `room`, and returns its length.
fn inflate(mut stream: impl Read, room: &mut [u8]) -> io::Result<usize> {
    let mut len = 0;
    while len < room.len() {
        match stream.read(&mut room[len..])? {
            0 => return Ok(len),
            count => len += count,
        }
    }
    // Reading on checks the checksum, and finds any surplus.
    match stream.read(&mut [0])? {
        0 => Ok(len),
        _ => Err(io::Error::other(too_long(room))),
    }
}

fn too_long(room: &[u8]) -> String {
    format!("it decodes to more than {} bytes", room.len())
}

impl Codec {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Zstd => "zstd",
            Self::Blosc { .. } => "blosc",
            Self::Lz4 => "lz4",
            Self::Shuffle { .. } => "shuffle",
            Self::Checksum { kind, .. } => kind.name(),
        }
    }

    /// What decoding a chunk allocates besides its input and its output.
    pub fn hidden_bytes(self, chunk_bytes: usize) -> usize {
        match self {
            Self::Blosc { .. } => CODEC_BYTES + 2 * chunk_bytes,
            Self::Gzip | Self::Zlib | Self::Zstd | Self::Lz4 => CODEC_BYTES,
            Self::Checksum { kind: Checksum::Fletcher32, .. } => longest_encoding(chunk_bytes),
            Self::Shuffle { .. } | Self::Checksum { .. } => 0,
        }
    }

    /// The most that it makes of `len` bytes.
    pub fn longest_encoding(self, len: usize) -> usize {
        match self {
            Self::Shuffle { .. } => len,
            Self::Checksum { .. } => len + checksum::LEN,
            _ => longest_encoding(len),
        }
    }

    /// Decodes `stored` into the start of `room`, and returns the length. An error is a reason, for a
    /// message.
    pub fn decode(self, stored: &[u8], room: &mut [u8]) -> Result<usize, String> {
        fn reason(error: impl ToString) -> String {
            error.to_string()
        }
        match self {
            Self::Gzip => {
                inflate(flate2::bufread::MultiGzDecoder::new(stored), room).map_err(reason)
            }
            Self::Zlib => inflate(flate2::bufread::ZlibDecoder::new(stored), room).map_err(reason),
            Self::Zstd => zstd::bulk::decompress_to_buffer(stored, room).map_err(reason),
            Self::Lz4 => {
                lz4_flex::decompress_into(stored.get(4..).unwrap_or_default(), room).map_err(reason)
            }
            Self::Blosc { .. } => blosc::decode(stored, room),
            Self::Shuffle { .. } if stored.len() > room.len() => Err(too_long(room)),
            Self::Shuffle { element_size } => {
                let shuffle = single_filter(FILTER_SHUFFLE, &[element_size]);
                let room = &mut room[..stored.len()];
                reverse_filters_masked_into(&shuffle, stored, 0, room).map_err(reason)
            }
            Self::Checksum { kind, is_first } => {
                let data = kind.verified(stored, is_first).ok_or("it fails its checksum")?;
                if data.len() > room.len() {
                    return Err(too_long(room));
                }
                room[..data.len()].copy_from_slice(data);
                Ok(data.len())
            }
        }
    }

    /// Encodes `chunk` at the fastest level: higher ones gain a few percent on numbers.
    pub fn encode(self, chunk: &[u8]) -> io::Result<Vec<u8>> {
        let room = || Vec::with_capacity(self.longest_encoding(chunk.len()));
        let fast = flate2::Compression::fast();
        match self {
            Self::Zstd => {
                let mut compressor = zstd::bulk::Compressor::new(1)?;
                compressor.include_checksum(true)?;
                compressor.compress(chunk)
            }
            Self::Gzip => {
                let mut stored = room();
                flate2::bufread::GzEncoder::new(chunk, fast).read_to_end(&mut stored)?;
                Ok(stored)
            }
            Self::Zlib => {
                let mut encoder = flate2::write::ZlibEncoder::new(room(), fast);
                encoder.write_all(chunk)?;
                encoder.finish()
            }
            Self::Lz4 => Ok(lz4_flex::compress_prepend_size(chunk)),
            Self::Blosc { element_size } => {
                let longest = self.longest_encoding(chunk.len());
                let shuffle = BloscShuffle::Byte;
                let lz4 = BloscCompressor::Lz4;
                rust_hdf5::blosc_compress_ctx(1, shuffle, element_size, chunk, longest, lz4, 1)
                    .map_err(io::Error::other)
            }
            Self::Shuffle { element_size } => {
                apply_filters(&single_filter(FILTER_SHUFFLE, &[element_size]), chunk)
                    .map_err(io::Error::other)
            }
            Self::Checksum { kind, is_first } => {
                let sum = kind.of(chunk).to_le_bytes();
                Ok(if is_first { [&sum, chunk] } else { [chunk, &sum] }.concat())
            }
        }
    }
}

/// More than any of the compressors makes of `len` bytes.
pub fn longest_encoding(len: usize) -> usize {
    len + len / 7 + 1024
}
