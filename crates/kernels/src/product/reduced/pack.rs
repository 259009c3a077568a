//! Packing in reduced precision: a few lanes at a time are staged, then scaled and rounded.
//!
//! Each packed block has scales of its own, which follow its words in its slot. So no pass over a
//! whole operand is needed, and a large value spoils only its own part of a row.
//!
//! ```text
//! a slot of A:  | words, row by row     | a RowScale for each row                      |
//! a slot of B:  | words, panel by panel | an f64 scale for each column | an i32 offset for each | an i32 sum |
//! ```

use einstream_tensor::{DType, Grid, Precision, Program};

use super::round::{Lane, Rounded};
use crate::address::{Address, CACHE_LINE, odd_lines};
use crate::context::Context;
use crate::group::Block;
use crate::isa::{Kernels, WORD_BYTES, WordFormat};
use crate::nest::Nest;
use crate::pack::{Packer, Panels};
use crate::product::blocking::Blocking;
use crate::product::form::{MatrixForm, Side};
use crate::product::store::{RowScale, Scales};
use crate::product::worker::{FactorBlock, SlotPair};

/// The longest sum of integers in one block. It is the same on every instruction set, so that
/// they round alike; and 255² times it fits 32 bits.
pub const MAX_INTEGER_DEPTH: usize = 1536;

/// Lanes that are staged at a time if they are neighbours in memory: enough for long runs.
const STAGED_NEIGHBOURS: usize = 64;

/// Lanes that are staged at a time otherwise: one transposed square, which stays in the first-level
/// cache.
const STAGED_LANES: usize = 8;

/// A factor whose values lie on a grid of at most 256 points, the same all along each sum. It becomes
/// bytes without being rounded.
#[derive(Clone, Copy, Debug)]
pub struct ExactFactor {
    min_code: i32,
    /// Whether zero lies in the middle of the grid.
    is_symmetric: bool,
}

impl ExactFactor {
    /// The factor that `program` computes, if it is such.
    pub fn of(nest: &Nest<'_>, program: &Program) -> Option<Self> {
        let operand = &nest.operands[program.as_input()?];
        let Some(decoder) = nest.decoder(operand) else {
            return match operand.dtype {
                DType::I8 => Some(Self { min_code: -128, is_symmetric: true }),
                DType::U8 | DType::Bool => Some(Self { min_code: 0, is_symmetric: false }),
                _ => None,
            };
        };
        // Codes will do if each of their rows has one grid, and each sum stays within a row.
        let integers = decoder.integers().filter(|integers| integers.block >= integers.columns)?;
        let size = operand.dtype.size() as isize;
        let columns = integers.columns as isize;
        let mut first_column = operand.index(operand.address) as isize % columns;
        let mut last_column = first_column;
        for (axis, (&extent, &stride)) in nest.extents.iter().zip(&operand.strides).enumerate() {
            let only_picks_rows = nest.output().moves(axis) && stride % (columns * size) == 0;
            if only_picks_rows {
                continue;
            }
            let reach = (extent as isize - 1) * stride / size;
            if stride > 0 {
                last_column += reach;
            } else {
                first_column += reach;
            }
        }
        let stays_in_row = first_column >= 0 && last_column < columns;
        stays_in_row
            .then_some(Self { min_code: integers.min_code, is_symmetric: integers.is_symmetric })
    }
}

/// How the factors of a product become words.
#[derive(Clone, Copy, Debug)]
pub struct WordPacking {
    /// What values are rounded to. It may be coarser than the format that holds them.
    pub precision: Precision,
    pub format: WordFormat,
    /// By side.
    exact: [Option<ExactFactor>; 2],
}

impl WordPacking {
    /// The fastest format that gives `precision` for this form.
    pub fn choose(
        nest: &Nest<'_>,
        form: &MatrixForm<'_>,
        precision: Precision,
        kernels: &Kernels,
    ) -> Self {
        let exact = [&form.a, &form.b].map(|factor| {
            ExactFactor::of(nest, factor.program).filter(|_| precision == Precision::Int8)
        });
        let has_kernel = |format| (kernels.words)(format).is_some();
        let format = match precision {
            Precision::Int8 | Precision::Int4 if has_kernel(WordFormat::Int8Quads) => {
                WordFormat::Int8Quads
            }
            Precision::Int8 | Precision::Int4 | Precision::Int16 => WordFormat::Int16Pairs,
            Precision::BF16 if has_kernel(WordFormat::Bf16Pairs) => WordFormat::Bf16Pairs,
            _ => WordFormat::F32,
        };
        Self { precision, format, exact }
    }

    /// Whether the integers of A need an offset to become signed bytes.
    fn has_row_offsets(self) -> bool {
        self.format == WordFormat::Int8Quads
            && self.exact[Side::A as usize].is_some_and(|exact| !exact.is_symmetric)
    }

    /// Bytes of scales after the words of a block of `lanes`.
    pub fn scale_bytes(side: Side, lanes: usize) -> usize {
        let lane_bytes = match side {
            Side::A => size_of::<RowScale>(),
            Side::B => size_of::<f64>() + 2 * size_of::<i32>(),
        };
        (lane_bytes * lanes).next_multiple_of(CACHE_LINE)
    }
}

impl Blocking<'_> {
    /// Where the scales of the blocks in `slots` are.
    pub fn scales(&self, slots: SlotPair) -> Scales {
        let rows = slots.a.add(self.packed_bytes(Side::A));
        let columns = slots.b.add(self.packed_bytes(Side::B));
        let offsets = columns.add(size_of::<f64>() * self.slot_len(Side::B));
        let has_sums = self.form.words.is_some_and(WordPacking::has_row_offsets);
        let sums = if has_sums {
            offsets.add(size_of::<i32>() * self.slot_len(Side::B))
        } else {
            Address::NULL
        };
        Scales { rows, columns, offsets, sums, dtype: self.dtype }
    }
}

/// One block to pack into words.
pub struct WordBlock<'a> {
    pub block: FactorBlock<'a>,
    pub packing: WordPacking,
    pub slot: Address,
}

/// One lane whose values are aligned neighbours.
struct StagedLane {
    values: Address,
    /// `F32` or `F64`.
    dtype: DType,
    /// The grid that the values lie on, if the factor is exact.
    grid: Option<Grid>,
    /// Its number in the block.
    index: usize,
}

/// Cuts `block` into boxes of at most `limit` points, which follow each other in its own order.
fn for_each_part(block: &Block, limit: usize, visit: &mut impl FnMut(&Block)) {
    let Some(slowest) = block.extents.iter().rposition(|&extent| extent > 1) else {
        return visit(block);
    };
    let slice_len: usize = block.extents[..slowest].iter().product();
    let step = (limit / slice_len).max(1);
    let mut part = block.clone();
    for start in (0..block.extents[slowest]).step_by(step) {
        part.start[slowest] = block.start[slowest] + start;
        part.extents[slowest] = step.min(block.extents[slowest] - start);
        if slice_len <= limit { visit(&part) } else { for_each_part(&part, limit, visit) }
    }
}

impl WordBlock<'_> {
    /// Packs the block on the one thread of `context`.
    ///
    /// # Safety
    /// As for [`Worker::pack`](crate::product::worker::Worker::pack).
    pub unsafe fn pack(&self, packer: &mut Packer, mut context: Context<'_>) {
        let FactorBlock { blocking, side, outer, depth, .. } = self.block;
        let form = &blocking.form;
        let factor = form.factor(side);
        let mut program = factor.program.clone();
        let mut dtype = blocking.dtype;
        if dtype.is_exact() {
            // Bytes are staged as floats, which hold them exactly.
            dtype = DType::F32;
            program = Program::input(program.as_input().expect("bytes are an input"), dtype);
        }
        let is_plain = factor.is_plain && dtype == blocking.dtype;
        let size = dtype.size();
        let depth_len = depth.len();
        let column_words = context.take(WORD_BYTES * depth_len);
        let pitch = odd_lines(depth_len * size);
        let part_len = self.staged_lanes(context.workspace_bytes(), pitch, is_plain);
        let staging = context.take(part_len * pitch);
        let kernels = context.kernels;

        let mut index = 0;
        for_each_part(outer, part_len, &mut |lanes| {
            let part = FactorBlock { outer: lanes, ..self.block };
            let source = if is_plain {
                part.in_place()
            } else {
                // SAFETY: a box of the caller's block.
                unsafe { part.evaluated(&program, context.reborrow()) }
            };
            let along_depth = form.depth.walk(&depth.extents, &source);
            let along_lanes = form.outer(side).walk(&lanes.extents, &source);
            // Lanes that are aligned runs already are rounded from where they lie.
            let is_aligned_run =
                along_depth.run(size) == depth_len && source.address.0.addr().is_multiple_of(size);
            let (first, step) = match along_lanes.step() {
                Some(step) if is_aligned_run && step % size as isize == 0 => (source.address, step),
                _ => {
                    packer.prepare(size, along_depth, along_lanes, Panels::matrix(pitch as isize));
                    // SAFETY: a box of an input or of evaluated values, into room for `part_len` lanes.
                    unsafe { packer.pack(kernels, source.address, staging) };
                    (staging, pitch as isize)
                }
            };
            for i in 0..lanes.len() {
                let values = first.offset(i as isize * step);
                let lane = StagedLane { values, dtype, grid: self.grid(lanes, i), index };
                // SAFETY: lane `i` was just staged, and `index` is its number in the caller's block.
                unsafe { self.round(kernels, &lane, column_words) };
                index += 1;
            }
        });
    }

    /// How many lanes of `pitch` bytes to stage at a time, in `workspace_bytes`.
    fn staged_lanes(&self, workspace_bytes: usize, pitch: usize, is_plain: bool) -> usize {
        let FactorBlock { blocking, side, .. } = self.block;
        // Evaluated lanes are there twice, and the sweep that computes them needs room too.
        let eighths = if is_plain { 6 } else { 3 };
        let room = workspace_bytes * eighths / 8 / pitch;
        let lead = blocking.form.factor(side).lead;
        let are_neighbours =
            blocking.form.outer(side).axes.iter().any(|&axis| lead.is_contiguous(axis));
        let lanes = room.min(if are_neighbours { STAGED_NEIGHBOURS } else { STAGED_LANES });
        if lanes > STAGED_LANES { lanes / STAGED_LANES * STAGED_LANES } else { lanes.max(1) }
    }

    fn exact(&self) -> Option<ExactFactor> {
        self.packing.exact[self.block.side as usize]
    }

    /// The grid of lane `index` of `lanes`, if the factor is exact.
    fn grid(&self, lanes: &Block, mut index: usize) -> Option<Grid> {
        self.exact()?;
        let mut lane = lanes.clone();
        for (start, extent) in lane.start.iter_mut().zip(&lanes.extents) {
            *start += index % extent;
            index /= extent;
        }
        let source = FactorBlock { outer: &lane, ..self.block }.in_place();
        Some(match self.block.nest.decoder(&source) {
            Some(decoder) => decoder.grid(source.index(source.address)),
            None => Grid { scale: 1.0, zero_point: 0 },
        })
    }

    /// What is added to the integers of a lane on `grid`. In quads, those of A must be signed bytes, and those of
    /// B unsigned ones.
    fn offset(&self, grid: Option<Grid>) -> i32 {
        const MIDDLE: i32 = 128;
        if self.packing.format != WordFormat::Int8Quads {
            return 0;
        }
        match (self.block.side, grid.zip(self.exact())) {
            (Side::A, Some((grid, exact))) if self.packing.has_row_offsets() => {
                grid.zero_point - exact.min_code - MIDDLE
            }
            (Side::A, _) => 0,
            (Side::B, Some((grid, exact))) => grid.zero_point - exact.min_code,
            (Side::B, None) => MIDDLE,
        }
    }

    /// Rounds one lane into the slot. A column of B goes by way of `column_words`, since its words are
    /// not neighbours in its panel.
    ///
    /// # Safety
    /// The lane must have a value for each summed index of the block, and `column_words` room for as
    /// many words. The slot must be as [`Self::pack`] asks.
    unsafe fn round(&self, kernels: &Kernels, staged: &StagedLane, column_words: Address) {
        let FactorBlock { blocking, side, depth, .. } = self.block;
        let WordPacking { precision, format, .. } = self.packing;
        let index = staged.index;
        let offset = self.offset(staged.grid);
        let to = match side {
            Side::A => self.slot.add(index * blocking.a_pitch.expect("words are packed")),
            Side::B => column_words,
        };
        let mut rounded = Rounded::default();
        let lane = Lane {
            from: staged.values,
            depth: depth.len(),
            dtype: staged.dtype,
            to,
            format,
            precision,
            scale: staged.grid.map(|grid| grid.scale),
            offset,
            outcome: &raw mut rounded,
        };
        let scales = blocking.scales(SlotPair { a: self.slot, b: self.slot });
        // SAFETY: passed on to the caller. The slot has words and scales for every lane of a block.
        unsafe {
            (kernels.round)(&lane);
            if side == Side::A {
                if offset != 0 {
                    // What fills up the last word must add nothing, whatever B has there.
                    let filling = lane.depth.next_multiple_of(WORD_BYTES) - lane.depth;
                    to.add(lane.depth).0.write_bytes(0, filling);
                }
                let sum = rounded.sum.wrapping_add(offset.wrapping_mul(lane.depth as i32));
                let row = RowScale { scale: rounded.scale, bias: 0.0, sum, offset };
                return scales.rows.0.cast::<RowScale>().add(index).write(row);
            }
            scales.columns.0.cast::<f64>().add(index).write(rounded.scale);
            scales.offsets.0.cast::<i32>().add(index).write(offset);
            if self.packing.has_row_offsets() {
                scales.sums.0.cast::<i32>().add(index).write(rounded.sum);
            }
            let panels = blocking.b_panels.expect("words are packed");
            let panel = self.slot.add(index / panels.width * panels.panel_pitch);
            let top = panel.add(index % panels.width * WORD_BYTES);
            for word in 0..lane.depth.div_ceil(format.indices_per_word()) {
                let to = top.offset(word as isize * panels.row_pitch).0.cast::<u32>();
                to.write(column_words.0.cast::<u32>().add(word).read());
            }
        }
    }
}
