//! Arrays whose elements are not stored one by one, but as codes with scales.
//!
//! Such an array has a [`Layout`](crate::Layout) like any other, over the decoded elements as they
//! would lie in memory. So every view of it works, and only the last step, reading a run of
//! neighbours, goes through the decoder.

use std::ops::Range;
use std::sync::OnceLock;

use crate::{Allocation, LineFormat, LineParts};

/// Elements that are decoded on demand, and known by their number.
pub trait Encoded: Send + Sync {
    /// The number of elements.
    fn count(&self) -> usize;

    /// Decodes the elements from `start` on.
    fn decode_f32(&self, start: usize, into: &mut [f32]);

    /// Decodes the elements from `start` on.
    fn decode_f64(&self, start: usize, into: &mut [f64]);

    /// The codes, if they are integers of at most 8 bits that a kernel can compute on.
    fn integers(&self) -> Option<Integers<'_>> {
        None
    }

    /// The grid of the integer at `index`, if it has [`integers`](Self::integers).
    fn grid(&self, _index: usize) -> Grid {
        Grid::default()
    }

    /// What its lines are like, if it is whole lines that the kernels for layers can take.
    fn line_format(&self) -> Option<&LineFormat>;

    /// Gives the parts of some `lines` in that format. Codes that are stored just so are returned, and are
    /// not copied.
    fn lines(&self, lines: Range<usize>, into: LineParts<'_>) -> Option<&[u8]>;

    /// Where those kernels keep their own layout of it, if it outlasts a call.
    fn prepared(&self) -> Option<&OnceLock<Allocation>> {
        None
    }
}

/// An integer code stands for `(code - zero_point) * scale`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the formula says it all")]
pub struct Grid {
    pub scale: f64,
    pub zero_point: i32,
}

/// Integer codes in rows, each of which begins on a byte. The low bits of a byte come first.
#[derive(Clone, Copy, Debug)]
pub struct Integers<'a> {
    /// All the rows.
    pub codes: &'a [u8],
    /// Bits in a code.
    pub bits: usize,
    /// The least code: zero, or negative for two's complement.
    pub min_code: i32,
    /// Whether zero lies in the middle of every grid.
    pub is_symmetric: bool,
    /// Codes in a row.
    pub columns: usize,
    /// Codes of a row that share a grid.
    pub block: usize,
}
