//! The choices that make a quantization, and their names.

use std::{fmt, str::FromStr};

use einstream_tensor::{Error, Result};

/// What a code stands for, before its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the integers' names say it all")]
pub enum Format {
    Int8,
    UInt8,
    Int16,
    UInt16,
    Int4,
    UInt4,
    /// −1 or 1.
    Binary,
    /// 16 quantiles of the normal distribution.
    Nf4,
    /// An 8-bit float with 4 bits of exponent.
    Fp8E4M3,
    /// An 8-bit float with 5 bits of exponent.
    Fp8E5M2,
    /// A 4-bit float, with scales that are powers of two.
    MxFp4,
    /// Zero, or a sign and one of 127 sizes, eight to an octave.
    Log8,
    /// Zero, or a sign and one of 7 powers of two.
    Log4,
    /// Integers of 2 to 8 bits, with a width for each channel.
    Mixed,
    /// Blocks of 256 in a Hadamard basis, trellis-coded at any rate from 1 to 15 bits.
    Rotated,
    /// This and the following are GGUF's types of block, and are only for writing a model in that format.
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
    IQ4NL,
    IQ4XS,
}

use Format::*;

/// Each format with its name and its bits (zero if they vary), in the order of the enum.
const TABLE: [(Format, &str, usize); 25] = [
    (Int8, "int8", 8),
    (UInt8, "uint8", 8),
    (Int16, "int16", 16),
    (UInt16, "uint16", 16),
    (Int4, "int4", 4),
    (UInt4, "uint4", 4),
    (Binary, "binary", 1),
    (Nf4, "nf4", 4),
    (Fp8E4M3, "fp8_e4m3", 8),
    (Fp8E5M2, "fp8_e5m2", 8),
    (MxFp4, "mxfp4", 4),
    (Log8, "log8", 8),
    (Log4, "log4", 4),
    (Mixed, "mixed", 0),
    (Rotated, "rotated", 0),
    (Q8_0, "q8_0", 8),
    (Q4_0, "q4_0", 4),
    (Q4_1, "q4_1", 4),
    (Q5_0, "q5_0", 5),
    (Q5_1, "q5_1", 5),
    (Q4K, "q4_k", 4),
    (Q5K, "q5_k", 5),
    (Q6K, "q6_k", 6),
    (IQ4NL, "iq4_nl", 4),
    (IQ4XS, "iq4_xs", 4),
];

impl Format {
    /// The name in options and in files.
    pub const fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// Bits in a code; zero if they vary.
    #[doc(hidden)]
    pub const fn bits(self) -> usize {
        TABLE[self as usize].2
    }

    pub(crate) const fn is_for_gguf(self) -> bool {
        self as usize > Rotated as usize
    }

    pub(crate) const fn is_signed_integer(self) -> bool {
        matches!(self, Int8 | Int16 | Int4 | Mixed)
    }

    pub(crate) const fn is_integer(self) -> bool {
        self.is_signed_integer() || matches!(self, UInt8 | UInt16 | UInt4)
    }

    pub(crate) const fn default_per(self) -> Per {
        match self {
            Nf4 => Per::Block { len: 64, axis: -1 },
            MxFp4 => Per::Block { len: 32, axis: -1 },
            Mixed => Per::Axis(0),
            _ => Per::Tensor,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = TABLE.iter().find(|row| row.1.eq_ignore_ascii_case(text.trim()));
        found.map(|row| row.0).ok_or_else(|| {
            let known = TABLE.map(|row| row.1).join(", ");
            Error::request(format!("unknown format '{text}'; use one of {known}"))
        })
    }
}

/// Which elements share a scale. A negative axis counts from the last.
///
/// Parses from `tensor`, `axis:N`, `block:N` and `block:N@AXIS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Per {
    /// All of them.
    Tensor,
    /// Those with the same index on this axis: a channel, or a token.
    Axis(isize),
    /// Neighbours along an axis. The last block of a line may be short.
    Block {
        /// How many.
        len: usize,
        /// The axis.
        axis: isize,
    },
}

impl Per {
    /// The same for a tensor of `rank` axes, with its axis counted from the first.
    pub(crate) fn resolved(self, rank: usize) -> Result<Self> {
        let counted = |axis: isize| {
            let from_first = if axis < 0 { axis + rank as isize } else { axis };
            (0..rank as isize).contains(&from_first).then_some(from_first).ok_or_else(|| {
                Error::request(format!(
                    "there is no axis {axis} for '{self}' in a tensor of {rank} axes"
                ))
            })
        };
        Ok(match self {
            Self::Tensor => self,
            Self::Axis(axis) => Self::Axis(counted(axis)?),
            Self::Block { len: 0, .. } => {
                return Err(Error::request("a block needs at least one element"));
            }
            Self::Block { axis: -1, .. } if rank == 0 => Self::Tensor,
            Self::Block { len, axis } => Self::Block { len, axis: counted(axis)? },
        })
    }

    /// The axes from slowest to fastest, such that what shares a scale is one run.
    pub(crate) fn order(self, rank: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..rank).collect();
        match self {
            Self::Tensor => {}
            Self::Axis(axis) => order[..=axis as usize].rotate_right(1),
            Self::Block { axis, .. } => order[axis as usize..].rotate_left(1),
        }
        order
    }
}

impl fmt::Display for Per {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("tensor"),
            Self::Axis(axis) => write!(f, "axis:{axis}"),
            Self::Block { len, axis: -1 } => write!(f, "block:{len}"),
            Self::Block { len, axis } => write!(f, "block:{len}@{axis}"),
        }
    }
}

impl FromStr for Per {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || match text.trim().split_once(':') {
            None => (text.trim() == "tensor").then_some(Self::Tensor),
            Some(("axis", axis)) => axis.parse().ok().map(Self::Axis),
            Some(("block", rest)) => {
                let (len, axis) = rest.split_once('@').unwrap_or((rest, "-1"));
                Some(Self::Block {
                    len: len.parse().ok().filter(|&len| len > 0)?,
                    axis: axis.parse().ok()?,
                })
            }
            Some(_) => None,
        };
        parse().ok_or_else(|| {
            Error::request(format!(
                "'{text}' does not say what shares a scale; write tensor, axis:N, block:N or block:N@AXIS"
            ))
        })
    }
}

/// How the range that the codes cover is found.
///
/// Parses from `minmax`, `percentile`, `percentile:99.9`, `entropy` and `mse`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Calibration {
    /// From the least to the greatest value.
    #[default]
    MinMax,
    /// This percentage of the values, 99.99 unless it is given.
    Percentile(f64),
    /// The range that keeps the histogram closest to itself, by the Kullback–Leibler divergence.
    Entropy,
    /// The scale with the least squared error.
    Mse,
}

impl Calibration {
    pub(crate) fn check(self) -> Result<Self> {
        match self {
            Self::Percentile(share) if !(share > 0.0 && share <= 100.0) => Err(Error::request(
                format!("a percentile must be over 0 and at most 100, not {share}"),
            )),
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MinMax => f.write_str("minmax"),
            Self::Percentile(share) => write!(f, "percentile:{share}"),
            Self::Entropy => f.write_str("entropy"),
            Self::Mse => f.write_str("mse"),
        }
    }
}

impl FromStr for Calibration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = match text.trim() {
            "minmax" => Some(Self::MinMax),
            "percentile" => Some(Self::Percentile(99.99)),
            "entropy" => Some(Self::Entropy),
            "mse" => Some(Self::Mse),
            other => {
                other.strip_prefix("percentile:").and_then(|x| x.parse().ok()).map(Self::Percentile)
            }
        };
        let unknown = || {
            Error::request(format!(
                "unknown calibration '{text}'; use minmax, percentile, percentile:X, entropy or mse"
            ))
        };
        found.ok_or_else(unknown)?.check()
    }
}
