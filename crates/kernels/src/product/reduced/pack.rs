//! Packing in reduced precision: a few lanes at a time are staged, then scaled and rounded.
//!
//! Each packed block has scales of its own, which follow its words in its slot. So no pass over a
//! whole operand is needed, and a large value spoils only its own part of a row.

use einstream_tensor::{DType, Grid, Op, Precision, Program};

use super::round::{Lane, Rounded};
use crate::address::{Address, CACHE_LINE};
use crate::crew::Crew;
use crate::group::{Block, Group};
use crate::isa::{Kernels, WordFormat};
use crate::nest::{Nest, Operand};
use crate::pack::{Packer, Panels};
use crate::product::blocking::{Blocking, Side};
use crate::product::roles::{Factor, Roles};
use crate::product::store::{RowScale, Scales};
use crate::sweep;

/// The longest sum of integers in one block. It is the same on every instruction set, so that
/// they round alike; and 255² times it fits 32 bits.
pub const MAX_INTEGER_DEPTH: usize = 1536;

/// A factor whose values lie on a grid of at most 256 points, the same all along each sum.
#[derive(Clone, Copy, Debug)]
pub struct Exact {
    min_code: i32,
    is_symmetric: bool,
}

impl Exact {
    /// Whether the factor that `program` computes is such.
    pub fn of(nest: &Nest, program: &Program) -> Option<Self> {
        let operand = &nest.operands[program.as_input()?];
        let Some(encoded) = operand.encoded() else {
            return match operand.dtype {
                DType::I8 => Some(Self { min_code: -128, is_symmetric: true }),
                DType::U8 | DType::Bool => Some(Self { min_code: 0, is_symmetric: false }),
                _ => None,
            };
        };
        let integers = encoded.integers().filter(|integers| integers.block >= integers.columns)?;
        let (size, columns) = (operand.dtype.size() as isize, integers.columns as isize);
        // The first and the last column that one sum may touch.
        let mut reach = [operand.index(operand.address) as isize % columns; 2];
        for (axis, (&extent, &stride)) in nest.extents.iter().zip(&operand.strides).enumerate() {
            if !nest.output().moves(axis) || stride % (columns * size) != 0 {
                reach[usize::from(stride > 0)] += (extent as isize - 1) * stride / size;
            }
        }
        let stays_in_row = reach[0] >= 0 && reach[1] < columns;
        stays_in_row
            .then_some(Self { min_code: integers.min_code, is_symmetric: integers.is_symmetric })
    }
}

/// How the factors of a product become words.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub precision: Precision,
    pub words: WordFormat,
    /// By side.
    exact: [Option<Exact>; 2],
}

impl Packing {
    /// The fastest words that give `precision` for these roles.
    pub fn choose(nest: &Nest, roles: &Roles<'_>, precision: Precision, kernels: &Kernels) -> Self {
        let exact = [&roles.a, &roles.b]
            .map(|factor| Exact::of(nest, factor.program).filter(|_| precision == Precision::Int8));
        let has = |words| (kernels.words)(words).is_some();
        let words = match precision {
            // The bytes of A are signed, and cannot take a zero point.
            Precision::Int8 | Precision::Int4
                if has(WordFormat::Int8Quads)
                    && exact[0].is_none_or(|exact| exact.is_symmetric) =>
            {
                WordFormat::Int8Quads
            }
            Precision::Int8 | Precision::Int4 | Precision::Int16 => WordFormat::Int16Pairs,
            Precision::BF16 if has(WordFormat::Bf16Pairs) => WordFormat::Bf16Pairs,
            _ => WordFormat::F32,
        };
        Self { precision, words, exact }
    }

    /// Bytes of scales after the words of a block of `lanes`.
    pub fn scale_bytes(side: Side, lanes: usize) -> usize {
        let each = if side == Side::A { size_of::<RowScale>() } else { 12 };
        (each * lanes).next_multiple_of(CACHE_LINE)
    }
}

impl Blocking<'_> {
    /// Where the scales of the blocks in `slots` are.
    pub fn scales(&self, [a, b]: [Address; 2]) -> Scales {
        let columns = b.add(self.word_bytes(Side::B));
        let offsets = columns.add(8 * self.lanes(Side::B));
        Scales { rows: a.add(self.word_bytes(Side::A)), columns, offsets, dtype: self.dtype }
    }
}

/// One block to pack.
pub struct Job<'a> {
    pub nest: &'a Nest,
    pub blocking: &'a Blocking<'a>,
    pub packing: Packing,
    pub side: Side,
    pub depth: &'a Block,
    pub slot: Address,
}

/// Cuts `block` into boxes of at most `limit` points, which follow each other in its own order.
fn cut(block: &Block, limit: usize, visit: &mut impl FnMut(&Block)) {
    let Some(axis) = block.extents.iter().rposition(|&extent| extent > 1) else {
        return visit(block);
    };
    let below: usize = block.extents[..axis].iter().product();
    let (step, mut part) = ((limit / below).max(1), block.clone());
    for start in (0..block.extents[axis]).step_by(step) {
        part.start[axis] = block.start[axis] + start;
        part.extents[axis] = step.min(block.extents[axis] - start);
        if below <= limit { visit(&part) } else { cut(&part, limit, visit) }
    }
}

impl Job<'_> {
    fn parts(&self) -> (&Factor<'_>, &Group, &Group) {
        let Roles { a, b, rows, columns, .. } = &self.blocking.roles;
        if self.side == Side::A { (a, rows, columns) } else { (b, columns, rows) }
    }

    /// Packs `block` on the one thread of `crew`.
    pub fn run(&self, block: &Block, packer: &mut Packer, mut crew: Crew<'_>) {
        let ((factor, group, _), depth) = (self.parts(), self.depth.len());
        // Small integers are staged as floats, which hold them exactly.
        let (mut program, mut dtype) = (factor.program.clone(), self.blocking.dtype);
        if dtype.is_exact() {
            dtype = DType::F32;
            program.instructions.iter_mut().for_each(|instruction| instruction.dtype = dtype);
            debug_assert!(
                matches!(program.instructions[..], [only] if matches!(only.op, Op::Input(_)))
            );
        }
        let is_plain = factor.is_plain && dtype == self.blocking.dtype;
        let column = crew.take(4 * depth);
        let pitch = (depth * dtype.size()).next_multiple_of(CACHE_LINE) | CACHE_LINE;
        let room = crew.workspace_bytes * 3 / if is_plain { 4 } else { 8 } / pitch;
        let is_across = group.axes.iter().any(|&axis| factor.lead.is_contiguous(axis));
        // Lanes that are neighbours are read in long runs, and others stay in the first-level cache.
        let limit = room.min(if is_across { 64 } else { 8 });
        let limit = if limit > 8 { limit / 8 * 8 } else { limit.max(1) };
        let staging = crew.take(limit * pitch);
        let mut lane = 0;
        cut(block, limit, &mut |part| {
            let source =
                if is_plain { self.located(part) } else { self.evaluated(part, &program, crew) };
            let along = self.blocking.roles.depth.walk(&self.depth.extents, &source);
            let across = group.walk(&part.extents, &source);
            let is_ready = along.run(dtype.size()) == depth
                && source.address.0.addr().is_multiple_of(dtype.size());
            let step = across.step().filter(|step| is_ready && step % dtype.size() as isize == 0);
            let (from, step) = step.map(|step| (source.address, step)).unwrap_or_else(|| {
                packer.prepare(dtype.size(), along, across, Panels::matrix(pitch as isize));
                // SAFETY: a box of a checked operand or of this thread's workspace, into the staging.
                unsafe { packer.pack(crew.kernels, source.address, staging) };
                (staging, pitch as isize)
            });
            for i in 0..part.len() {
                let grid = self.grid(part, i);
                self.round(
                    crew.kernels,
                    (from.offset(i as isize * step), dtype),
                    grid,
                    lane,
                    column,
                );
                lane += 1;
            }
        });
    }

    /// The factor's own operand, from the corner of `part` on.
    fn located(&self, part: &Block) -> Operand {
        let (factor, group, _) = self.parts();
        let source = &self.nest.operands[factor.program.as_input().unwrap_or(0)];
        let offset =
            group.offset(part, source) + self.blocking.roles.depth.offset(self.depth, source);
        Operand { address: source.address.offset(offset), ..source.clone() }
    }

    /// The values of `program` on `part`, in the order that its largest input is stored.
    fn evaluated(&self, part: &Block, program: &Program, crew: Crew<'_>) -> Operand {
        let ((factor, group, other), depth) = (self.parts(), &self.blocking.roles.depth);
        let (nest, crew) = (self.nest, crew.uncounted());
        sweep::evaluate(
            nest,
            (program, factor.lead),
            [(group, part), (depth, self.depth)],
            other,
            crew,
        )
    }

    /// The grid of lane `index` of `part`, and its least code, if the factor is exact.
    fn grid(&self, part: &Block, mut index: usize) -> Option<(Grid, i32)> {
        let (exact, mut lane) = (self.packing.exact[self.side as usize]?, part.clone());
        for (start, extent) in lane.start.iter_mut().zip(&part.extents) {
            (*start, index) = (*start + index % extent, index / extent);
        }
        let source = self.located(&lane);
        let grid = source.encoded().map(|encoded| encoded.grid(source.index(source.address)));
        Some((grid.unwrap_or(Grid { scale: 1.0, zero_point: 0 }), exact.min_code))
    }

    /// Rounds the values at `from` into the slot's lane `index`. B's go by way of `column`.
    fn round(
        &self,
        kernels: &Kernels,
        (from, dtype): (Address, DType),
        grid: Option<(Grid, i32)>,
        index: usize,
        column: Address,
    ) {
        let (Packing { precision, words, .. }, blocking) = (self.packing, self.blocking);
        let (depth, scale) = (self.depth.len(), grid.map(|grid| grid.0.scale));
        let is_unsigned = self.side == Side::B && words == WordFormat::Int8Quads;
        let offset =
            i32::from(is_unsigned) * grid.map_or(128, |(grid, least)| grid.zero_point - least);
        let row = blocking.a_pitch.filter(|_| self.side == Side::A);
        let (to, mut rounded) =
            (row.map_or(column, |pitch| self.slot.add(index * pitch)), Rounded::default());
        let lane = Lane {
            from,
            depth,
            dtype,
            to,
            words,
            precision,
            scale,
            offset,
            outcome: &raw mut rounded,
        };
        let scales = blocking.scales([self.slot; 2]);
        // SAFETY: `from` holds `depth` aligned values, and the slot has words and scales for every
        // lane of a block, which no other thread uses until the packing phase ends.
        unsafe {
            (kernels.round)(&lane);
            let Some(panels) = blocking.b_panels.filter(|_| self.side == Side::B) else {
                let row = RowScale { scale: rounded.scale, bias: 0.0, sum: rounded.sum };
                return scales.rows.0.cast::<RowScale>().add(index).write(row);
            };
            scales.columns.0.cast::<f64>().add(index).write(rounded.scale);
            scales.offsets.0.cast::<i32>().add(index).write(offset);
            let to =
                self.slot.add(index / panels.width * panels.panel_pitch + index % panels.width * 4);
            for word in 0..depth.div_ceil(words.indices_per_word()) {
                let to = to.offset(word as isize * panels.row_pitch).0.cast::<u32>();
                to.write(column.0.cast::<u32>().add(word).read());
            }
        }
    }
}
