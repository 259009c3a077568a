//! The ladder of arithmetics in which a product can run.

use std::{fmt, str::FromStr};

use crate::Error;

/// The arithmetic of products. Below `F64` and `F32`, operands are scaled and rounded as they are
/// packed, and sums are kept in 32 bits or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Double precision.
    F64,
    /// Single precision, with an error near 3e-7.
    F32,
    /// 16-bit integer lanes, near 3e-4.
    Int16,
    /// Operands rounded to half precision, near 3e-4. No faster than `F32`.
    F16,
    /// bfloat16, near 2e-3.
    BF16,
    /// 8-bit integers, near 1e-2.
    Int8,
    /// Operands rounded to fp8 (e4m3), near 4e-2. No faster than `F32`.
    Fp8,
    /// Operands rounded to 4-bit integers, near 2e-1. No faster than `Int8`.
    Int4,
}

/// Each rung with its name and another spelling, in the order of the enum.
const TABLE: [(Precision, &str, &str); 8] = [
    (Precision::F64, "f64", "float64"),
    (Precision::F32, "f32", "float32"),
    (Precision::Int16, "int16", "i16"),
    (Precision::F16, "f16", "float16"),
    (Precision::BF16, "bf16", "bfloat16"),
    (Precision::Int8, "int8", "i8"),
    (Precision::Fp8, "fp8", "fp8_e4m3"),
    (Precision::Int4, "int4", "i4"),
];

impl Precision {
    /// The name in options and reports.
    pub const fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// Every rung, the most accurate first.
    #[doc(hidden)]
    pub const ALL: [Self; 8] = [
        Self::F64,
        Self::F32,
        Self::Int16,
        Self::F16,
        Self::BF16,
        Self::Int8,
        Self::Fp8,
        Self::Int4,
    ];
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase();
        TABLE.iter().find(|row| row.1 == name || row.2 == name).map(|row| row.0).ok_or_else(|| {
            let known = TABLE.map(|row| row.1).join(", ");
            Error::request(format!("unknown precision '{text}'; use one of {known}"))
        })
    }
}
