//! Quantized weights as the kernels for layers see them, whatever their stored format.
//!
//! In `mk,nk->mn`, the weights are `n` *lines* of `k` elements. A decoder describes its lines with a
//! [`LineFormat`], and hands them out as small integers with scales, never as floats.

use std::sync::Arc;

/// What all the lines of a tensor have in common.
///
/// A code stands for `level * scale + offset`, with one scale and one offset for each group.
#[derive(Clone, Debug)]
pub struct LineFormat {
    /// Elements in a line.
    pub len: usize,
    /// Codes in a line. Rotated lines may have more of them than elements.
    pub coded_len: usize,
    /// Codes that share a scale: all, or a multiple of 32, or for bytes a multiple of 16.
    pub group: usize,
    /// How a code gives its level.
    pub codes: LineCodes,
    /// Whether any offset is not zero.
    pub has_offsets: bool,
    /// Whether the formula gives the decoded values but for the rounding of `f32`. If not, the levels
    /// are good only for arithmetic in 8 bits.
    pub is_exact: bool,
    /// The rising positions in a line whose elements are stored as floats. Their codes do not count.
    pub kept: Arc<[usize]>,
}

/// How a code gives its level.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the variants' comments explain their fields")]
pub enum LineCodes {
    /// A byte in two's complement, or else less 128.
    Bytes { is_signed: bool },
    /// Four bits in two's complement, or else less 8. Of 32 codes, byte `i` has the codes `2 * i` and
    /// `2 * i + 1` if they alternate, and else `i` and `i + 16`. The first is in its low half.
    Nibbles { is_signed: bool, is_alternating: bool },
    /// A byte whose top bit is a sign, and whose other bits pick a size from a table.
    Rotated(Arc<Rotation>),
}

/// Lines that are coded in another orthonormal basis, in groups of 256.
#[derive(Debug)]
pub struct Rotation {
    /// Takes a line, which zeros fill up to its coded length, to that basis.
    pub rotate: fn(&mut [f32]),
    /// The sizes for the first codes of each group. There are at most 128, in rising order.
    pub wide_sizes: Vec<f32>,
    /// The sizes for its other codes.
    pub narrow_sizes: Vec<f32>,
    /// How many codes of a whole group are wide: a multiple of 16.
    pub wide_len: usize,
    /// The same for a last group that is shorter.
    pub last_wide_len: usize,
}

/// Room for the parts of some lines. Each has them one line after another.
pub struct LineParts<'a> {
    /// [`LineFormat::code_bytes`] for each line.
    pub codes: &'a mut [u8],
    /// [`LineFormat::groups`] for each line.
    pub scales: &'a mut [f32],
    /// As many, if the format has offsets.
    pub offsets: &'a mut [f32],
    /// The elements that are stored as floats.
    pub kept: &'a mut [f32],
}

impl LineFormat {
    /// Bits in a code.
    pub fn bits(&self) -> usize {
        if matches!(self.codes, LineCodes::Nibbles { .. }) { 4 } else { 8 }
    }

    /// Bytes of codes in a line.
    pub fn code_bytes(&self) -> usize {
        (self.coded_len * self.bits()).div_ceil(8)
    }

    /// Scales in a line.
    pub fn groups(&self) -> usize {
        self.coded_len.div_ceil(self.group)
    }
}
