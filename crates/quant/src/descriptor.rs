//! What a quantized tensor is, and where each of its codes and scales lies.

use std::ops::Range;
use std::sync::Arc;

use einstream_tensor::types::f16;
use einstream_tensor::{
    ArrayInfo, DType, Error, Layout, Medium, OptionName, Result, checked_bytes, message,
};

use crate::levels::Uniform;
use crate::{Format, Per, rotated};

/// How scales are stored. All are multiplied by the tensor's factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ScaleType {
    #[serde(rename = "float32")]
    F32,
    #[serde(rename = "float16")]
    F16,
    /// The byte `e` stands for 2^(e − 127).
    #[serde(rename = "e8m0")]
    Exponent,
}

impl ScaleType {
    pub fn size(self) -> usize {
        [4, 2, 1][self as usize]
    }

    /// The scale number `index` of `bytes`.
    #[inline(always)]
    pub fn read(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => widen(u16::from_le_bytes(bytes.as_chunks().0[index])),
            Self::Exponent => f32::from_bits((u32::from(bytes[index]) << 23).max(1 << 22)),
        }
    }

    /// All the scales in `bytes`, times `factor`.
    #[inline(always)]
    pub fn read_all(self, bytes: &[u8], factor: f32, into: &mut [f32]) {
        if self == Self::F16 {
            for (to, &half) in into.iter_mut().zip(bytes.as_chunks().0) {
                *to = widen(u16::from_le_bytes(half)) * factor;
            }
        } else {
            for (index, to) in into.iter_mut().enumerate() {
                *to = self.read(bytes, index) * factor;
            }
        }
    }

    /// Stores the nearest scale as number `index` of `bytes`.
    #[inline(always)]
    pub fn write(self, scale: f32, bytes: &mut [u8], index: usize) {
        match self {
            Self::F32 => bytes.as_chunks_mut().0[index] = scale.to_le_bytes(),
            Self::F16 => {
                bytes.as_chunks_mut().0[index] =
                    f16::from_f32_const(scale.clamp(-65504.0, 65504.0)).to_le_bytes()
            }
            Self::Exponent => {
                bytes[index] = ((scale.abs().to_bits() + (1 << 22)) >> 23).min(254) as u8
            }
        }
    }

    /// The nearest scale that can be stored.
    #[inline(always)]
    pub fn rounded(self, scale: f32) -> f32 {
        let mut bytes = [0; 4];
        self.write(scale, &mut bytes, 0);
        self.read(&bytes, 0)
    }
}

/// A finite half-precision number, without a branch.
#[inline(always)]
pub fn widen(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let size = u32::from(half & 0x7fff);
    let size = if size < 0x400 {
        size as i32 as f32 / 16_777_216.0
    } else {
        f32::from_bits((size << 13) + (112 << 23))
    };
    f32::from_bits(size.to_bits() | sign)
}

/// A quantized tensor, but for its codes, scales and zero points.
#[derive(Clone, Debug)]
pub struct Descriptor {
    /// What the codes stand for.
    pub format: Format,
    /// The tensor's shape.
    pub shape: Vec<usize>,
    /// The float type that it was made from.
    pub dtype: DType,
    /// What shares a scale, with its axis counted from the first.
    pub per: Per,
    /// Whether each group has a zero point of its own.
    pub is_asymmetric: bool,
    /// Its error relative to what it was made from, in the Frobenius norm, if that is known.
    pub error: Option<f64>,
    /// The Frobenius norm of what it was just made from, and else zero. It is not stored.
    pub norm: f64,
    /// Its axes from slowest to fastest.
    pub order: Vec<usize>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// Columns that share a scale.
    pub(crate) block: usize,
    pub(crate) scale_type: ScaleType,
    /// A power of two that keeps the stored scales in range.
    pub(crate) factor: f64,
    /// For the rotated format, sixteenths of a bit for each code.
    pub(crate) rate: usize,
    /// For the rotated format, whether a row's last block is filled up only to a multiple of 32.
    pub(crate) is_trimmed: bool,
    /// The rising positions in each line whose elements stay floats.
    pub(crate) kept: Arc<[usize]>,
    /// For the mixed format, by row: its bits, and the byte at which it ends.
    pub(crate) widths: Arc<[(u8, usize)]>,
}

/// What holds some elements.
#[derive(Clone, Debug, Default)]
pub struct Spans {
    /// Bytes of the codes.
    pub codes: Range<usize>,
    /// Bytes of the scales.
    pub scales: Range<usize>,
    /// Bytes of the zero points.
    pub zero_points: Range<usize>,
    /// Bytes of the elements that stay floats.
    pub kept: Range<usize>,
}

impl Spans {
    /// All four, in the order in which a file has them.
    pub fn each(&self) -> [Range<usize>; 4] {
        [&self.scales, &self.zero_points, &self.kept, &self.codes].map(Range::clone)
    }

    /// Their total length.
    pub fn bytes(&self) -> usize {
        self.each().iter().map(Range::len).sum()
    }
}

impl From<[Range<usize>; 4]> for Spans {
    fn from([scales, zero_points, kept, codes]: [Range<usize>; 4]) -> Self {
        Self { codes, scales, zero_points, kept }
    }
}

impl Descriptor {
    /// A symmetric tensor with a factor of 1. The rotated format still needs its rate, and the
    /// mixed one its widths.
    pub(crate) fn new(format: Format, shape: &[usize], dtype: DType, per: Per) -> Result<Self> {
        checked_bytes(DType::F64, shape)?;
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
            return Err(Error::request(format!("only real floats are quantized, not {dtype}")));
        }
        if format.is_for_gguf() {
            return Err(Error::request(format!(
                "{format} is only for writing a whole GGUF model as a .gguf file; for anything else, use a format such as int4 or int8"
            )));
        }
        let per = per.resolved(shape.len())?;
        let others = |axis: isize| {
            (0..shape.len()).filter(|&a| a != axis as usize).map(|a| shape[a]).product()
        };
        let (rows, columns) = match per {
            Per::Tensor => (1, shape.iter().product()),
            Per::Axis(axis) => (shape[axis as usize], others(axis)),
            Per::Block { axis, .. } => (others(axis), shape[axis as usize]),
        };
        let block = match (format, per) {
            (Format::Mixed, Per::Tensor | Per::Block { .. }) => {
                return Err(Error::request(message!(
                    "the mixed format has a width for each channel, so it needs ",
                    OptionName::Per.set_to("axis:N")
                )));
            }
            (Format::Rotated, Per::Block { len, .. }) if len != rotated::BLOCK => {
                return Err(Error::request(format!(
                    "the rotated format has blocks of {}, not {len}",
                    rotated::BLOCK
                )));
            }
            (Format::Rotated, _) => rotated::BLOCK,
            (_, Per::Block { len, .. }) => len.min(columns).max(1),
            _ => columns.max(1),
        };
        let scale_type = match (format, per) {
            (Format::MxFp4, _) => ScaleType::Exponent,
            // 16-bit codes would be no better than their scales.
            (Format::Int16 | Format::UInt16, _) => ScaleType::F32,
            (Format::Rotated, _) | (_, Per::Block { .. }) => ScaleType::F16,
            _ => ScaleType::F32,
        };
        let order = per.order(shape.len());
        let shape = shape.to_vec();
        Ok(Self {
            format,
            shape,
            dtype,
            per,
            is_asymmetric: false,
            error: None,
            norm: 0.0,
            order,
            rows,
            columns,
            block,
            scale_type,
            factor: 1.0,
            rate: 0,
            is_trimmed: false,
            kept: Arc::default(),
            widths: Arc::default(),
        })
    }

    pub(crate) fn set_rate(&mut self, rate: usize) {
        self.rate = rate;
        self.scale_type = if rate < rotated::FINE_RATE { ScaleType::F16 } else { ScaleType::F32 };
    }

    pub(crate) fn set_widths(&mut self, widths: &[u8]) -> Result<()> {
        if widths.len() != self.rows || widths.iter().any(|width| !(2..=8).contains(width)) {
            return Err(Error::request(format!(
                "the mixed format needs {} widths, each of 2 to 8 bits",
                self.rows
            )));
        }
        let mut end = 0;
        let with_end = |&width: &u8| {
            end += (self.columns * usize::from(width)).div_ceil(8);
            (width, end)
        };
        self.widths = widths.iter().map(with_end).collect();
        Ok(())
    }

    /// The bits of each channel, in the mixed format.
    pub fn widths(&self) -> Vec<u8> {
        self.widths.iter().map(|row| row.0).collect()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.rows * self.columns
    }

    pub(crate) fn blocks(&self) -> usize {
        self.columns.div_ceil(self.block)
    }

    pub(crate) fn groups(&self) -> usize {
        self.rows * self.blocks()
    }

    /// The group of the element `index`.
    pub(crate) fn group_of(&self, index: usize) -> usize {
        index / self.columns * self.blocks() + index % self.columns / self.block
    }

    /// The elements of a group.
    pub(crate) fn group(&self, group: usize) -> Range<usize> {
        let row = group / self.blocks() * self.columns;
        let first = group % self.blocks() * self.block;
        row + first..row + self.columns.min(first + self.block)
    }

    /// Bits in each code of a row.
    pub(crate) fn bits(&self, row: usize) -> usize {
        self.widths.get(row).map_or(self.format.bits(), |row| row.0.into())
    }

    /// The integers of a row, with zero in their middle.
    pub(crate) fn uniform(&self, row: usize) -> Uniform {
        let half = 1 << self.bits(row).max(1) >> 1;
        let min = if self.format.is_signed_integer() { -half } else { 0 };
        Uniform { min, max: min + 2 * half - 1, zero_point: min + half }
    }

    /// Bytes in a stored zero point.
    pub(crate) fn zero_point_size(&self) -> usize {
        usize::from(self.is_asymmetric) * self.format.bits().div_ceil(8).max(1)
    }

    /// For the rotated format, the codes in a row.
    pub(crate) fn coded_columns(&self) -> usize {
        self.columns.next_multiple_of(if self.is_trimmed { rotated::UNIT } else { rotated::BLOCK })
    }

    /// For the rotated format, the block that has `column`.
    pub(crate) fn rotated_block(&self, column: usize) -> rotated::Block {
        let start = column / rotated::BLOCK * rotated::BLOCK;
        rotated::Block { len: rotated::BLOCK.min(self.coded_columns() - start), rate: self.rate }
    }

    /// The bit of the codes at which the element in `row` and `column` begins. In the rotated
    /// format, that of its block.
    pub(crate) fn bit(&self, row: usize, column: usize) -> u128 {
        let (row_start, within) = match self.format {
            Format::Rotated => {
                let whole_blocks = self.blocks().saturating_sub(1);
                let last = self.rotated_block(whole_blocks * rotated::BLOCK);
                (
                    row * (whole_blocks * 2 * self.rate + last.bytes()),
                    column / self.block * 16 * self.rate,
                )
            }
            Format::Mixed => (
                row.checked_sub(1).map_or(0, |above| self.widths[above].1),
                column * self.bits(row),
            ),
            _ => {
                (row * (self.columns * self.format.bits()).div_ceil(8), column * self.format.bits())
            }
        };
        8 * row_start as u128 + within as u128
    }

    /// What holds the elements `range`.
    pub fn spans(&self, range: Range<usize>) -> Spans {
        if range.is_empty() {
            return Spans::default();
        }
        let last = range.end - 1;
        let columns = self.columns;
        let last_bits = if self.format == Format::Rotated {
            8 * self.rotated_block(last % columns).bytes()
        } else {
            self.bits(last / columns)
        };
        let end = (self.bit(last / columns, last % columns) + last_bits as u128).div_ceil(8);
        let of = |size: usize| size * self.group_of(range.start)..size * (self.group_of(last) + 1);
        let codes =
            (self.bit(range.start / columns, range.start % columns) / 8) as usize..end as usize;
        let kept = self.kept_within(range.clone());
        Spans {
            codes,
            scales: of(self.scale_type.size()),
            zero_points: of(self.zero_point_size()),
            kept: kept.start * self.kept_size()..kept.end * self.kept_size(),
        }
    }

    /// Bytes of codes.
    pub fn code_bytes(&self) -> usize {
        self.spans(0..self.count()).codes.len()
    }

    /// Bytes of codes, scales, zero points, widths and kept elements.
    pub fn bytes(&self) -> usize {
        self.spans(0..self.count()).bytes() + self.widths.len()
    }

    /// The mean bits of a code.
    pub fn code_bits(&self) -> f64 {
        match self.format {
            Format::Rotated => self.rate as f64 / 16.0,
            Format::Mixed => {
                self.widths.iter().map(|row| f64::from(row.0)).sum::<f64>()
                    / self.rows.max(1) as f64
            }
            format => format.bits() as f64,
        }
    }

    /// The least and the greatest code.
    pub fn code_range(&self) -> (i32, i32) {
        match self.format {
            Format::Rotated => (0, (1 << self.rate.div_ceil(16)) - 1),
            _ => {
                let widest = (0..self.widths.len()).max_by_key(|&row| self.bits(row));
                let Uniform { min, max, .. } = self.uniform(widest.unwrap_or(0));
                (min, max)
            }
        }
    }

    /// The shape of the scales, with strides that count groups.
    pub fn scale_layout(&self) -> Layout {
        let mut shape = self.shape.clone();
        let blocks = (self.format == Format::Rotated).then(|| self.blocks());
        match self.per {
            Per::Tensor => Layout::row_major(DType::U8, blocks.as_slice()),
            Per::Axis(_) => {
                Layout::row_major(DType::U8, &[&[self.rows], blocks.as_slice()].concat())
            }
            Per::Block { axis, .. } => {
                shape[axis as usize] = self.blocks();
                Layout::dense(DType::U8, &shape, &self.order)
            }
        }
    }

    /// Where the decoded elements would lie.
    pub fn layout(&self) -> Layout {
        Layout::dense(self.dtype.arithmetic(), &self.shape, &self.order)
    }

    /// What planning needs to know of the tensor in memory.
    pub fn info(&self) -> ArrayInfo {
        let stored = (1e3 * self.bytes() as f64 / self.count().max(1) as f64).ceil() as u32;
        let index_bytes = size_of_val(&*self.widths);
        let plain = ArrayInfo::strided(self.layout(), Medium::Memory);
        ArrayInfo {
            encoded_millibytes: Some(stored),
            index_bytes,
            order: self.order[..].into(),
            ..plain
        }
    }

    /// The same codes as the tensor whose axis `i` is this one's `axes[i]`.
    pub(crate) fn transposed(&self, axes: &[usize]) -> Self {
        let moved = |old: usize| axes.iter().position(|&axis| axis == old).unwrap_or(0);
        let per = match self.per {
            Per::Tensor => Per::Tensor,
            Per::Axis(axis) => Per::Axis(moved(axis as usize) as isize),
            Per::Block { len, axis } => Per::Block { len, axis: moved(axis as usize) as isize },
        };
        let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        Self {
            shape,
            per,
            order: self.order.iter().map(|&axis| moved(axis)).collect(),
            ..self.clone()
        }
    }
}
