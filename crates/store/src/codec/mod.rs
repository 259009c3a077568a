//! Compressors that several formats share. Each decodes into a buffer of exactly the right size, so
//! that a damaged or hostile chunk cannot grow.

mod blosc;

use std::io::Read;

/// The state of a compressor or a decompressor.
pub const CODEC_BYTES: usize = 384 << 10;

/// A way to compress bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zlib,
    Zstd,
    Blosc,
    /// An LZ4 block after its length, as numcodecs writes it.
    Lz4,
}

impl Codec {
    /// The codec that Zarr calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Gzip, Self::Zlib, Self::Zstd, Self::Blosc, Self::Lz4];
        all.into_iter().find(|codec| codec.name() == name.trim_start_matches("numcodecs."))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Zstd => "zstd",
            Self::Blosc => "blosc",
            Self::Lz4 => "lz4",
        }
    }

    /// What decoding a chunk allocates besides its input and its output.
    pub fn hidden_bytes(self, chunk_bytes: usize) -> usize {
        CODEC_BYTES + if self == Self::Blosc { 2 * chunk_bytes } else { 0 }
    }

    /// Decodes `stored`, which must fill `chunk` exactly. An error is a reason, for a message.
    pub fn decode(self, stored: &[u8], chunk: &mut [u8]) -> Result<(), String> {
        fn inflate(mut stream: impl Read, chunk: &mut [u8]) -> std::io::Result<usize> {
            stream.read_exact(chunk)?;
            // Reading on checks the checksum, and finds any surplus.
            Ok(chunk.len() + stream.read(&mut [0])?)
        }
        let len = match self {
            Self::Gzip => inflate(flate2::bufread::MultiGzDecoder::new(stored), chunk)
                .map_err(|e| e.to_string()),
            Self::Zlib => {
                inflate(flate2::bufread::ZlibDecoder::new(stored), chunk).map_err(|e| e.to_string())
            }
            Self::Zstd => {
                zstd::bulk::decompress_to_buffer(stored, chunk).map_err(|e| e.to_string())
            }
            Self::Lz4 => lz4_flex::decompress_into(stored.get(4..).unwrap_or_default(), chunk)
                .map_err(|e| e.to_string()),
            Self::Blosc => blosc::decode(stored, chunk),
        }?;
        if len == chunk.len() {
            Ok(())
        } else {
            Err(format!("it does not decode to {} bytes", chunk.len()))
        }
    }

    /// Encodes `chunk` at the fastest level: higher ones gain a few percent on numbers.
    pub fn encode(self, chunk: &[u8]) -> std::io::Result<Vec<u8>> {
        match self {
            Self::Zstd => {
                let mut compressor = zstd::bulk::Compressor::new(1)?;
                compressor.include_checksum(true)?;
                compressor.compress(chunk)
            }
            Self::Gzip => {
                let mut stored = Vec::with_capacity(longest_encoding(chunk.len()));
                flate2::bufread::GzEncoder::new(chunk, flate2::Compression::fast())
                    .read_to_end(&mut stored)?;
                Ok(stored)
            }
            _ => Err(std::io::Error::other(format!("{} is only read", self.name()))),
        }
    }
}

/// More than any of these codecs makes of `len` bytes.
pub fn longest_encoding(len: usize) -> usize {
    len + len / 7 + 1024
}
