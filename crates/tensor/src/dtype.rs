//! Element types and how they combine.

use std::{fmt, str::FromStr};

use crate::Error;

/// The type of an array's elements. Parses from `f32` and `float32` alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    /// Two `f32`s: numpy's `complex64`.
    C64,
    /// Two `f64`s: numpy's `complex128`.
    C128,
    /// 8 bits with 4 of exponent and no infinity. Arithmetic on it gives `f32`.
    F8E4M3,
    /// 8 bits with 5 of exponent. Arithmetic on it gives `f32`.
    F8E5M2,
}

use DType::*;

/// Each type with its numpy name, short name and size in bytes, in the order of the enum.
const TABLE: [(DType, &str, &str, usize); 17] = [
    (Bool, "bool", "bool", 1),
    (I8, "int8", "i8", 1),
    (I16, "int16", "i16", 2),
    (I32, "int32", "i32", 4),
    (I64, "int64", "i64", 8),
    (U8, "uint8", "u8", 1),
    (U16, "uint16", "u16", 2),
    (U32, "uint32", "u32", 4),
    (U64, "uint64", "u64", 8),
    (F16, "float16", "f16", 2),
    (BF16, "bfloat16", "bf16", 2),
    (F32, "float32", "f32", 4),
    (F64, "float64", "f64", 8),
    (C64, "complex64", "c64", 8),
    (C128, "complex128", "c128", 16),
    (F8E4M3, "float8_e4m3fn", "fp8_e4m3", 1),
    (F8E5M2, "float8_e5m2", "fp8_e5m2", 1),
];

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        TABLE[self as usize].3
    }

    /// The name that numpy uses.
    pub const fn name(self) -> &'static str {
        TABLE[self as usize].1
    }
}

/// For einstream's own crates.
#[doc(hidden)]
impl DType {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.0)
    }

    pub const fn short_name(self) -> &'static str {
        TABLE[self as usize].2
    }

    pub const fn is_complex(self) -> bool {
        matches!(self, C64 | C128)
    }

    /// Whether this is an integer or a boolean.
    pub const fn is_exact(self) -> bool {
        matches!(self, Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// numpy's letter for the kind of number, which with the size gives its type string.
    pub const fn numpy_kind(self) -> Option<char> {
        match self {
            Bool => Some('b'),
            I8 | I16 | I32 | I64 => Some('i'),
            U8 | U16 | U32 | U64 => Some('u'),
            F16 | F32 | F64 => Some('f'),
            C64 | C128 => Some('c'),
            BF16 | F8E4M3 | F8E5M2 => None,
        }
    }

    pub fn from_numpy(kind: char, size: usize) -> Option<Self> {
        Self::all().find(|dtype| dtype.numpy_kind() == Some(kind) && dtype.size() == size)
    }

    /// The type of a complex number's parts; any other type is its own.
    pub const fn real(self) -> Self {
        match self {
            C64 => F32,
            C128 => F64,
            other => other,
        }
    }

    /// The type in which arithmetic on this one is done.
    pub const fn arithmetic(self) -> Self {
        match self {
            F16 | BF16 | F8E4M3 | F8E5M2 => F32,
            F32 | F64 | C64 | C128 => self,
            _ => I64,
        }
    }

    /// The type of a result computed from `operands`: numpy's, but int64 if all are exact.
    pub fn promote(operands: impl IntoIterator<Item = Self>) -> Self {
        let mut float = None;
        let mut complex = false;
        let mut exact_bytes = 0;
        for dtype in operands {
            if dtype.is_exact() {
                exact_bytes = exact_bytes.max(dtype.size());
                continue;
            }
            complex |= dtype.is_complex();
            float = Some(match (float, if dtype.size() == 1 { F32 } else { dtype.real() }) {
                (None, new) => new,
                (Some(old), new) if old == new => new,
                (Some(F64), _) | (_, F64) => F64,
                _ => F32,
            });
        }
        let Some(float) = float else { return I64 };
        // A float holds every integer of half its width.
        let float = match exact_bytes {
            bytes if 2 * bytes <= float.size() => float,
            1 => F16,
            2 => F32,
            _ => F64,
        };
        match (complex, float) {
            (false, _) => float,
            (true, F64) => C128,
            (true, _) => C64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase();
        TABLE.iter().find(|row| row.1 == name || row.2 == name).map(|row| row.0).ok_or_else(|| {
            let known: Vec<_> = TABLE.iter().map(|row| row.1).collect();
            Error::request(format!("unknown type '{text}'; use one of {}", known.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_names_parse() {
        for dtype in DType::all() {
            assert_eq!(dtype.name().parse::<DType>().unwrap(), dtype);
            assert_eq!(dtype.short_name().parse::<DType>().unwrap(), dtype);
        }
        assert!("float".parse::<DType>().unwrap_err().to_string().contains("float32"));
    }

    #[test]
    fn promotion_follows_numpy_except_for_integers() {
        for (operands, result) in [
            (&[F16, I8][..], F16),
            (&[F16, I16], F32),
            (&[F32, U16], F32),
            (&[F32, I32], F64),
            (&[F16, BF16], F32),
            (&[C64, F64], C128),
            (&[C64, F16], C64),
            (&[I64, C64], C128),
            (&[Bool, U8], I64),
        ] {
            assert_eq!(DType::promote(operands.iter().copied()), result, "{operands:?}");
        }
    }
}
