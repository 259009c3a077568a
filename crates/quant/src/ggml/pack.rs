//! From numbers to blocks. `unpack` describes the layouts.

use std::array::from_fn;

use einstream_tensor::types::f16;
use einstream_tensor::{Error, Result};

use super::fit::{Grid, Group, Integers, Levels, NonLinear};
use super::{BlockType, MAX_LEN};
use crate::pieces::PIECE_LEN;
use crate::survey::not_finite;
use crate::{Format, Host, Input, Values, host, vectorised, with_values};

/// The longest slab. A longer one would gain nothing, and a model should take little memory by default.
const MAX_SLAB_LEN: usize = 4 << 20;

/// An input that was never active must not be rounded anyhow. This is a share of its block's mean importance.
const MIN_IMPORTANCE: f32 = 1e-4;

/// The error of a value that is `x` times its block's root mean square counts `(WEIGHT_FLOOR + x²)²`. On
/// SmolLM2 in IQ4_NL, that gives a fifth less Kullback–Leibler divergence than equal weights do, for 2% more
/// plain error.
const WEIGHT_FLOOR: f32 = 5.0;

/// No type of block holds more: the largest half-precision float, times Q6_K's largest scale and level.
const MAX_VALUE: f32 = 65504.0 * 128.0 * 32.0;

/// The sums of the squares of some errors, and of the values that have them.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Squares {
    pub errors: f64,
    pub values: f64,
}

impl Squares {
    /// Adds `more`.
    pub fn add(&mut self, more: Self) {
        self.errors += more.errors;
        self.values += more.values;
    }

    /// The relative error, in the Frobenius norm.
    pub fn error(self) -> f64 {
        if self.errors == 0.0 { 0.0 } else { (self.errors / self.values).sqrt() }
    }
}

/// Codes all of `input`, whose rows must be whole blocks, and hands `sink` each slab's bytes with their start.
///
/// `importance` is empty, or says how much the error counts in each column: for all the rows, or in turn
/// for each of the matrices that they make.
///
/// # Panics
/// If `format` is none of GGUF's.
pub fn encode(
    format: Format,
    input: &mut dyn Input,
    importance: &[f32],
    host: &dyn Host,
    mut sink: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<Squares> {
    let kind = format.block_type().expect("the format is one of GGUF's");
    let shape = input.shape().to_vec();
    let order: Vec<usize> = (0..shape.len()).collect();
    let count: usize = shape.iter().product();
    let columns = shape.last().copied().unwrap_or(1).max(1);
    let matrix_len = count / (importance.len() / columns).max(1);
    let encoder = BlockEncoder { format, kind, importance, columns, matrix_len };

    let slab_len = (input.slab_len().min(MAX_SLAB_LEN) / PIECE_LEN).max(1) * PIECE_LEN;
    let slab_bytes = kind.bytes_of(0..slab_len.min(count)).len();
    let _room = host.reserve(slab_bytes, "a slab's codes")?;
    let mut buffer = vec![0; slab_bytes];
    let mut total = Squares::default();
    for start in (0..count).step_by(slab_len) {
        let slab = start..count.min(start + slab_len);
        let values = input.read(&order, slab.clone())?;
        let bytes = &mut buffer[..kind.bytes_of(slab.clone()).len()];
        let mut squares = vec![Squares::default(); slab.len().div_ceil(PIECE_LEN)];
        let pieces =
            bytes.chunks_mut(kind.bytes_of(0..PIECE_LEN).len()).zip(&mut squares).enumerate();
        host::for_each(host, 0, pieces, |(number, (bytes, squares))| {
            let first = number * PIECE_LEN;
            let values = values.slice(first..slab.len().min(first + PIECE_LEN));
            *squares = encoder.piece(start + first, values, bytes);
        })?;
        squares.into_iter().for_each(|squares| total.add(squares));
        if !total.errors.is_finite() {
            if with_values!(values, values => values.iter().all(|value| value.is_finite())) {
                return Err(Error::request(format!(
                    "it has values too large for {}, whose scales have 16 bits; copy it by a rule",
                    kind.name
                )));
            }
            return Err(not_finite(values, start, &shape, &order));
        }
        sink(kind.bytes_of(slab).start, bytes)?;
    }
    Ok(total)
}

struct BlockEncoder<'a> {
    format: Format,
    kind: &'static BlockType,
    importance: &'a [f32],
    columns: usize,
    /// Elements that have the same importances.
    matrix_len: usize,
}

impl BlockEncoder<'_> {
    /// Codes the elements from `start` on.
    fn piece(&self, start: usize, values: Values<'_>, bytes: &mut [u8]) -> Squares {
        let BlockType { len, bytes: block_bytes, .. } = *self.kind;
        let mut squares = Squares::default();
        let mut singles = [0.0; MAX_LEN];
        let mut decoded = [0.0f32; MAX_LEN];
        for (number, bytes) in bytes.chunks_mut(MAX_LEN / len * block_bytes).enumerate() {
            let first = number * MAX_LEN;
            let singles = &mut singles[..bytes.len() / block_bytes * len];
            with_values!(values, values => {
                for (to, &value) in singles.iter_mut().zip(&values[first..]) {
                    *to = Into::<f64>::into(value) as f32;
                }
            });
            let blocks = singles.chunks(len).zip(bytes.chunks_mut(block_bytes));
            for (at, (values, bytes)) in (start + first..).step_by(len).zip(blocks) {
                let column = at / self.matrix_len * self.columns + at % self.columns;
                bytes.fill(0);
                pack_block(self.format, values, self.importance.get(column..column + len), bytes);
            }
            self.kind.decode(bytes, 0, &mut decoded[..singles.len()]);
            for (&value, &decoded) in singles.iter().zip(&decoded) {
                // The search for a scale overflows on such a value, and may settle on zero.
                let error = if value.abs() > MAX_VALUE { f32::INFINITY } else { value - decoded };
                squares.add(Squares {
                    errors: f64::from(error).powi(2),
                    values: f64::from(value).powi(2),
                });
            }
        }
        squares
    }
}

/// A block's values, and how much the error of each counts.
struct Weighted<const N: usize> {
    values: [f32; N],
    weights: [f32; N],
    has_importance: bool,
}

impl<const N: usize> Weighted<N> {
    /// Large values count for more. The least plain error would clip them, which harms a model's output.
    #[inline(always)]
    fn new(values: &[f32], importance: Option<&[f32]>) -> Self {
        let values: [f32; N] = from_fn(|i| values[i]);
        let mean_square = values.iter().map(|value| value * value).sum::<f32>() / N as f32;
        let gain = if mean_square.is_normal() { 1.0 / mean_square } else { 0.0 };
        let mut weights = values.map(|value| (WEIGHT_FLOOR + value * value * gain).powi(2));
        if let Some(importance) = importance {
            let mean = importance.iter().sum::<f32>() / N as f32;
            if mean.is_normal() {
                for (weight, importance) in weights.iter_mut().zip(importance) {
                    *weight *= (importance / mean).max(MIN_IMPORTANCE);
                }
            }
        }
        Self { values, weights, has_importance: importance.is_some() }
    }

    #[inline(always)]
    fn group<L: Levels, const LEN: usize>(&self, levels: L, number: usize) -> Group<'_, L, LEN> {
        Group {
            levels,
            values: &self.values.as_chunks().0[number],
            weights: &self.weights.as_chunks().0[number],
        }
    }
}

/// Stores the nearest half-precision float at `at`, and returns it.
#[inline(always)]
fn put_half(value: f32, bytes: &mut [u8], at: usize) -> f32 {
    let half = f16::from_f32_const(value);
    bytes[at..at + 2].copy_from_slice(&half.to_le_bytes());
    half.to_f32_const()
}

/// Stores the low four bits of `codes`: a run of `run` in the low halves of bytes, the next in their high halves.
#[inline(always)]
fn put_nibbles(codes: &[u8], run: usize, bytes: &mut [u8]) {
    for (pair, bytes) in codes.chunks(2 * run).zip(bytes.chunks_mut(run)) {
        for ((byte, low), high) in bytes.iter_mut().zip(&pair[..run]).zip(&pair[run..]) {
            *byte = low & 15 | high << 4;
        }
    }
}

/// Stores 32 codes of 4 bits, or of 5 if `bytes` has room.
#[inline(always)]
fn put_short_codes(codes: [u8; 32], bytes: &mut [u8]) {
    let (fifth_bits, nibbles) = bytes.split_at_mut(bytes.len() - 16);
    for (byte, codes) in fifth_bits.iter_mut().zip(codes.chunks(8)) {
        *byte = codes.iter().rev().fold(0, |bits, code| bits << 1 | code >> 4);
    }
    put_nibbles(&codes, 16, nibbles);
}

fn centred(bits: u32) -> Integers {
    let half = (1 << (bits - 1)) as f32;
    Integers { min: -half, max: half - 1.0 }
}

fn from_zero(bits: u32) -> Integers {
    Integers { min: 0.0, max: ((1 << bits) - 1) as f32 }
}

/// Codes one block into `bytes`, which are zero.
fn pack_block(format: Format, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
    vectorised(
        #[inline(always)]
        || match format {
            Format::Q8_0 => q8_0(&Weighted::new(values, None), bytes),
            Format::Q4_0 | Format::Q5_0 => {
                let bits = if format == Format::Q4_0 { 4 } else { 5 };
                with_scale(&Weighted::new(values, importance), centred(bits), bytes);
            }
            Format::Q4_1 | Format::Q5_1 => {
                let bits = if format == Format::Q4_1 { 4 } else { 5 };
                with_offset(&Weighted::new(values, importance), from_zero(bits), bytes);
            }
            Format::IQ4NL => iq4_nl(&Weighted::new(values, importance), bytes),
            Format::IQ4XS => iq4_xs(&Weighted::new(values, importance), bytes),
            Format::Q6K => q6_k(&Weighted::new(values, importance), bytes),
            _ => {
                let bits = if format == Format::Q4K { 4 } else { 5 };
                with_six_bit_grids(&Weighted::new(values, importance), from_zero(bits), bytes);
            }
        },
    );
}

#[inline(always)]
fn q8_0(block: &Weighted<32>, bytes: &mut [u8]) {
    let group = block.group::<_, 32>(centred(8), 0);
    let scale = put_half(group.extreme().abs() / 127.0, bytes, 0);
    bytes[2..].copy_from_slice(&group.codes(Grid::of_scale(scale)).map(|code| code ^ 0x80));
}

/// Q4_0 and Q5_0. Without importances the extreme value gets the least level exactly, which serves a model
/// better than a smaller error among the others.
#[inline(always)]
fn with_scale(block: &Weighted<32>, levels: Integers, bytes: &mut [u8]) {
    let group = block.group::<_, 32>(levels, 0);
    let scale =
        if block.has_importance { group.best_scale() } else { group.extreme() / levels.min };
    let scale = put_half(scale, bytes, 0);
    put_short_codes(group.codes(Grid::of_scale(scale)), &mut bytes[2..]);
}

/// Q4_1 and Q5_1. Without importances the grid just covers the values, for the same reason.
#[inline(always)]
fn with_offset(block: &Weighted<32>, levels: Integers, bytes: &mut [u8]) {
    let group = block.group::<_, 32>(levels, 0);
    let [low, high] = group.range();
    let covering = Grid { scale: (high - low) / levels.max, offset: low };
    let grid = if block.has_importance && low < 0.0 { group.best_grid() } else { covering };
    let stored =
        Grid { scale: put_half(grid.scale, bytes, 0), offset: put_half(grid.offset, bytes, 2) };
    put_short_codes(group.codes(stored), &mut bytes[4..]);
}

#[inline(always)]
fn iq4_nl(block: &Weighted<32>, bytes: &mut [u8]) {
    let group = block.group::<_, 32>(NonLinear, 0);
    let scale = put_half(group.best_scale(), bytes, 0);
    put_short_codes(group.codes(Grid::of_scale(scale)), &mut bytes[2..]);
}

/// The integers in `range` around `value` over `factor`: the nearest first.
#[inline(always)]
fn multiples_near(value: f32, factor: f32, range: Integers) -> [f32; 3] {
    let nearest = if factor == 0.0 { 0.0 } else { range.nearest(value / factor) };
    [nearest, (nearest - 1.0).max(range.min), (nearest + 1.0).min(range.max)]
}

/// A long block whose groups have scales that are multiples of one factor.
struct ScaledGroups<const GROUPS: usize> {
    factor: f32,
    multiples: [i8; GROUPS],
    codes: [u8; MAX_LEN],
}

impl<const GROUPS: usize> ScaledGroups<GROUPS> {
    #[inline(always)]
    fn fit<const LEN: usize>(
        block: &Weighted<MAX_LEN>,
        levels: impl Levels,
        range: Integers,
    ) -> Self {
        let mut scales = [0.0; GROUPS];
        for (number, scale) in scales.iter_mut().enumerate() {
            *scale = block.group::<_, LEN>(levels, number).best_scale();
        }
        let extreme = scales
            .into_iter()
            .fold(0.0, |most: f32, x| if x.abs() > most.abs() { x } else { most });
        let factor = put_half(extreme / range.min, &mut [0; 2], 0);
        let mut fitted = Self { factor, multiples: [0; GROUPS], codes: [0; MAX_LEN] };
        for (number, codes) in fitted.codes.as_chunks_mut::<LEN>().0.iter_mut().enumerate() {
            let group = block.group::<_, LEN>(levels, number);
            let mut least = f32::INFINITY;
            for multiple in multiples_near(scales[number], factor, range) {
                let error = group.error(Grid::of_scale(factor * multiple));
                if error < least {
                    least = error;
                    fitted.multiples[number] = multiple as i8;
                }
            }
            *codes = group.codes(Grid::of_scale(factor * f32::from(fitted.multiples[number])));
        }
        fitted
    }
}

#[inline(always)]
fn iq4_xs(block: &Weighted<MAX_LEN>, bytes: &mut [u8]) {
    let ScaledGroups::<8> { factor, multiples, codes } =
        ScaledGroups::fit::<32>(block, NonLinear, centred(6));
    put_half(factor, bytes, 0);
    for (group, multiple) in multiples.into_iter().enumerate() {
        let six = (multiple + 32) as u8;
        bytes[2 + group / 4] |= six >> 4 << (group % 4 * 2);
        bytes[4 + group / 2] |= (six & 15) << (group % 2 * 4);
    }
    put_nibbles(&codes, 16, &mut bytes[8..]);
}

#[inline(always)]
fn q6_k(block: &Weighted<MAX_LEN>, bytes: &mut [u8]) {
    let ScaledGroups::<16> { factor, multiples, codes } =
        ScaledGroups::fit::<16>(block, centred(6), centred(8));
    put_nibbles(&codes, 64, bytes);
    for (run, codes) in codes.chunks(32).enumerate() {
        for (byte, code) in bytes[128 + run / 4 * 32..].iter_mut().zip(codes) {
            *byte |= code >> 4 << (run % 4 * 2);
        }
    }
    bytes[192..208].copy_from_slice(&multiples.map(|multiple| multiple as u8));
    put_half(factor, bytes, 208);
}

/// Q4_K and Q5_K.
#[inline(always)]
fn with_six_bit_grids(block: &Weighted<MAX_LEN>, levels: Integers, bytes: &mut [u8]) {
    let six_bits = from_zero(6);
    let mut grids = [Grid::default(); 8];
    for (number, grid) in grids.iter_mut().enumerate() {
        *grid = block.group::<_, 32>(levels, number).best_grid();
    }
    let largest_scale = grids.iter().map(|grid| grid.scale).fold(0.0, f32::max);
    let largest_offset = grids.iter().map(|grid| -grid.offset).fold(0.0, f32::max);
    let scale_factor = put_half(largest_scale / six_bits.max, bytes, 0);
    let offset_factor = put_half(largest_offset / six_bits.max, bytes, 2);
    let grid_of = |[scale, offset]: [f32; 2]| Grid {
        scale: scale_factor * scale,
        offset: -offset_factor * offset,
    };

    let mut codes = [0; MAX_LEN];
    for (number, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let group = block.group::<_, 32>(levels, number);
        let mut least = f32::INFINITY;
        let mut best = [0.0; 2];
        for scale in multiples_near(grids[number].scale, scale_factor, six_bits) {
            for offset in multiples_near(-grids[number].offset, offset_factor, six_bits) {
                let error = group.error(grid_of([scale, offset]));
                if error < least {
                    least = error;
                    best = [scale, offset];
                }
            }
        }
        *codes = group.codes(grid_of(best));
        for (which, six) in best.map(|multiple| multiple as u8).into_iter().enumerate() {
            if number < 4 {
                bytes[4 + 4 * which + number] |= six;
            } else {
                bytes[4 * which + number] |= six >> 4 << 6;
                bytes[8 + number] |= (six & 15) << (4 * which);
            }
        }
    }
    let (fifth_bits, nibbles) = bytes[16..].split_at_mut(if levels.max > 15.0 { 32 } else { 0 });
    for (run, codes) in codes.chunks(32).enumerate() {
        for (byte, code) in fifth_bits.iter_mut().zip(codes) {
            *byte |= code >> 4 << run;
        }
    }
    put_nibbles(&codes, 32, nibbles);
}
