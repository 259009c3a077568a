//! The codecs that a chunk passes through, in any order. Version 2 calls them filters and a
//! compressor. Those that version 3 takes from numcodecs have the same settings in both.

use einstream_tensor::{DType, Element, Result, Scalar, with_element};
use serde_json::Value;

use super::metadata::unsupported;
use crate::formats::codec::zstd_pieces::PIECE_BYTES;
use crate::formats::codec::{Checksum, Codec};
use crate::formats::npy::parse_type;

/// Far more than anyone stacks.
const MAX_STAGES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Bytes(Codec),
    /// The first element, and then the difference of each from the one before.
    Delta {
        decoded: Number,
        encoded: Number,
    },
    /// Rounding, which was done when the chunk was written and leaves nothing to undo.
    Rounding(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
struct Number {
    dtype: DType,
    is_big_endian: bool,
}

/// The stages, in the order of encoding.
#[derive(Clone, Default)]
pub struct Pipeline {
    stages: Vec<Stage>,
}

impl Number {
    fn named(descr: &Value) -> Option<Self> {
        let descr = descr.as_str()?;
        let dtype =
            parse_type(descr).or_else(|| DType::all().find(|dtype| dtype.name() == descr))?;
        let is_real = !dtype.is_complex() && dtype != DType::Bool;
        is_real.then_some(Self { dtype, is_big_endian: descr.starts_with('>') })
    }
}

impl Stage {
    /// The stage called `name`, for an array of `dtype`.
    fn named(name: &str, settings: &Value, dtype: DType) -> Option<Self> {
        let codec = match name.trim_start_matches("numcodecs.") {
            "gzip" => Codec::Gzip,
            "zlib" => Codec::Zlib,
            "zstd" => Codec::Zstd,
            "lz4" => Codec::Lz4,
            "blosc" => Codec::Blosc { element_size: dtype.size() },
            "shuffle" => {
                let size = settings["elementsize"].as_u64().unwrap_or(4);
                Codec::Shuffle { element_size: u32::try_from(size.max(1)).ok()? }
            }
            "bitround" => return Some(Self::Rounding("bitround")),
            "delta" => {
                let decoded = Number::named(&settings["dtype"])?;
                let astype = &settings["astype"];
                let encoded = if astype.is_null() { decoded } else { Number::named(astype)? };
                return Some(Self::Delta { decoded, encoded });
            }
            name => {
                let kind = Checksum::ALL.into_iter().find(|kind| kind.name() == name)?;
                let is_first = match settings["location"].as_str() {
                    Some(location) => location == "start",
                    None => matches!(kind, Checksum::Adler32 | Checksum::Crc32),
                };
                Codec::Checksum { kind, is_first }
            }
        };
        Some(Self::Bytes(codec))
    }

    fn longest_encoding(self, len: usize) -> usize {
        match self {
            Self::Bytes(codec) => codec.longest_encoding(len),
            Self::Delta { decoded, encoded } => len / decoded.dtype.size() * encoded.dtype.size(),
            Self::Rounding(_) => len,
        }
    }
}

/// Adds up differences in the type `decoded`, as `numpy.cumsum` does: integers wrap around.
fn accumulate(stored: &[u8], encoded: Number, decoded: Number, room: &mut [u8]) -> Option<usize> {
    let differences = stored.chunks_exact(encoded.dtype.size());
    let len = differences.len() * decoded.dtype.size();
    with_element!(decoded.dtype, Sum => {
        let mut sum = Sum::from_scalar(Scalar::Int(0));
        for (difference, to) in differences.zip(room.get_mut(..len)?.chunks_mut(size_of::<Sum>())) {
            let mut element = [0; 8];
            let element = &mut element[..difference.len()];
            element.copy_from_slice(difference);
            if encoded.is_big_endian {
                element.reverse();
            }
            let difference = Scalar::read(encoded.dtype, element);
            sum = Sum::from_scalar(if Sum::DTYPE.is_exact() {
                let [sum, difference] = [sum.to_scalar(), difference].map(i64::from_scalar);
                Scalar::Int(sum.wrapping_add(difference))
            } else {
                Scalar::Real(f64::from_scalar(sum.to_scalar()) + f64::from_scalar(difference))
            });
            to.copy_from_slice(bytemuck::bytes_of(&sum));
            if decoded.is_big_endian {
                to.reverse();
            }
        }
    });
    Some(len)
}

impl Pipeline {
    /// Adds the codec that `description` gives, in the words of either version.
    pub fn push(&mut self, description: &Value, dtype: DType) -> Result<()> {
        let (name, settings) = match description["id"].as_str() {
            Some(name) => (Some(name), description),
            None => (
                description["name"].as_str().or(description.as_str()),
                &description["configuration"],
            ),
        };
        match name.and_then(|name| Stage::named(name, settings, dtype)) {
            Some(stage) if self.stages.len() < MAX_STAGES => self.stages.push(stage),
            _ => {
                let refusal = unsupported("codec, in that place,", description);
                return refusal.map_err(|error| error.advising("rewrite the array with zstd"));
            }
        }
        Ok(())
    }

    /// The stages that decoding has to undo.
    fn undone(&self) -> impl DoubleEndedIterator<Item = Stage> {
        self.stages.iter().copied().filter(|stage| !matches!(stage, Stage::Rounding(_)))
    }

    /// Whether a stored chunk is its elements as they are.
    pub fn is_plain(&self) -> bool {
        self.undone().next().is_none()
    }

    /// Whether [`decode`](Self::decode) writes its second buffer once, and leaves the chunk there.
    pub fn decodes_in_one_step(&self) -> bool {
        self.undone().count() == 1
    }

    pub fn has_delta(&self) -> bool {
        self.stages.iter().any(|stage| matches!(stage, Stage::Delta { .. }))
    }

    /// Whether it can encode, and loses nothing in that.
    pub fn can_encode(&self) -> bool {
        self.stages.iter().all(|stage| matches!(stage, Stage::Bytes(_)))
    }

    pub fn names(&self) -> Vec<String> {
        let name = |stage: &Stage| match stage {
            Stage::Bytes(codec) => codec.name(),
            Stage::Delta { .. } => "delta",
            Stage::Rounding(name) => name,
        };
        self.stages.iter().map(|stage| name(stage).into()).collect()
    }

    /// The most that a chunk of `len` bytes takes at any stage, stored or not.
    pub fn longest_encoding(&self, len: usize) -> usize {
        self.stages.iter().fold(len, |len, stage| len.max(stage.longest_encoding(len)))
    }

    /// The lengths of the two buffers that [`decode`](Self::decode) needs for a chunk of `len` bytes. With zstd
    /// alone the first may be too short for the stored chunk, which is then decoded in pieces.
    pub fn buffer_lens(&self, len: usize) -> [usize; 2] {
        let longest = self.longest_encoding(len);
        if self.undone().eq([Stage::Bytes(Codec::Zstd)]) {
            return [longest.min(PIECE_BYTES), len];
        }
        [longest, if self.undone().count() > 1 { longest } else { len }]
    }

    /// What decoding allocates besides.
    pub fn hidden_bytes(&self, len: usize) -> usize {
        let of_stage =
            |stage| if let Stage::Bytes(codec) = stage { codec.hidden_bytes(len) } else { 0 };
        self.undone().map(of_stage).max().unwrap_or(0)
    }

    /// Decodes the first `len` bytes of `from`, passing them back and forth between that and `to`.
    /// Returns the chunk, or a reason.
    pub fn decode<'a>(
        &self,
        mut from: &'a mut [u8],
        mut len: usize,
        mut to: &'a mut [u8],
    ) -> std::result::Result<&'a [u8], String> {
        for stage in self.undone().rev() {
            len = match stage {
                Stage::Bytes(codec) => codec.decode(&from[..len], to)?,
                Stage::Delta { decoded, encoded } => accumulate(&from[..len], encoded, decoded, to)
                    .ok_or("it has too many elements")?,
                Stage::Rounding(_) => continue,
            };
            std::mem::swap(&mut from, &mut to);
        }
        Ok(&from[..len])
    }

    /// The bytes to store for `chunk`, unless they are the same. It must [be able to](Self::can_encode).
    pub fn encode(&self, chunk: &[u8]) -> std::io::Result<Option<Vec<u8>>> {
        let mut encoded: Option<Vec<u8>> = None;
        for stage in &self.stages {
            let Stage::Bytes(codec) = stage else { unreachable!("the pipeline is only read") };
            encoded = Some(codec.encode(encoded.as_deref().unwrap_or(chunk))?);
        }
        Ok(encoded)
    }
}
