//! Sweeps: a program evaluated at every point of a nest, and reduced along some axes. Copies,
//! permutations, casts, sums and matrix-vector products are all sweeps.

mod access;
mod decode;
mod evaluator;
mod exp;
mod fold;
mod number;
mod patch;
mod rows;
mod slots;

use einstream_tensor::{Op, Program, Reduction, Scalar};

pub use number::Number;
pub use rows::{RowFunction, RowOp, real_row_function};

use crate::crew::Crew;
use crate::group::{Block, Group};
use crate::nest::{Nest, Operand};
use crate::split;
use evaluator::Evaluator;
use patch::Patches;
use rows::Direction;
use slots::Slots;

/// Points that repay handing work to another thread.
const GRAIN: usize = 32 << 10;

/// What to compute over a nest.
pub struct Sweep<'a> {
    pub program: &'a Program,
    pub reduction: Reduction,
    pub accumulate: bool,
}

impl<'a> Sweep<'a> {
    /// The sweep that overwrites the output with the program's values.
    pub fn map(program: &'a Program) -> Self {
        Self { program, reduction: Reduction::Sum, accumulate: false }
    }

    fn identity(&self) -> Scalar {
        // Conversion to an integer saturates, so infinity serves for every type.
        match self.reduction {
            Reduction::Sum => Scalar::Int(0),
            Reduction::Min => Scalar::Complex(f64::INFINITY, f64::INFINITY),
            Reduction::Max => Scalar::Complex(f64::NEG_INFINITY, f64::NEG_INFINITY),
        }
    }
}

pub fn run(nest: &Nest, sweep: &Sweep<'_>, crew: Crew<'_>) {
    let nest = &nest.simplified();
    let crew = crew.limited(nest.points(), GRAIN as f64);
    let output = nest.output();
    let is_long = nest.points() >= (1024 * crew.threads * nest.len_of(output)) as f64;
    if output.dtype == sweep.program.dtype() && split::in_rows(nest, sweep, crew) {
        return;
    }
    let part = Sweep { accumulate: false, ..*sweep };
    let was_split = crew.threads > 1
        && is_long
        && !has_many_rows(nest, sweep, crew.threads)
        && output.dtype == sweep.program.dtype()
        && split::reduce(nest, sweep.reduction, sweep.accumulate, crew, |nest, solo| {
            run_unsplit(&nest.simplified(), &part, solo);
        });
    if !was_split {
        run_unsplit(nest, sweep, crew);
    }
}

/// Whether the largest input's slowest axis is kept, and long enough for the threads to share. Cutting
/// the sum instead would have them read parts of the same rows, at two thirds of the speed.
fn has_many_rows(nest: &Nest, sweep: &Sweep<'_>, threads: usize) -> bool {
    let inputs = sweep.program.inputs().map(|input| &nest.operands[input]);
    let slowest =
        inputs.max_by_key(|own| nest.len_of(own)).and_then(|own| own.axes().last().copied());
    slowest.is_some_and(|axis| nest.output().moves(axis) && nest.extents[axis] >= 128 * threads)
}

/// The values of a factor's `program` on a box of two groups, in the workspace and in the order
/// that `lead` is stored. It does not move along `other`.
pub fn evaluate(
    nest: &Nest,
    (program, lead): (&Program, &Operand),
    boxes: [(&Group, &Block); 2],
    other: &Group,
    mut crew: Crew<'_>,
) -> Operand {
    let (mut nest, mut axes, dtype) =
        (nest.clone(), einstream_tensor::Dims::new(), program.dtype());
    other.axes.iter().for_each(|&axis| nest.extents[axis] = 1);
    for (group, block) in boxes {
        nest.narrow_to(group, block);
        axes.extend_from_slice(&group.axes);
    }
    axes.sort_by_key(|&axis| lead.strides[axis].unsigned_abs().wrapping_sub(1));
    let staging = crew.take(boxes[0].1.len() * boxes[1].1.len() * dtype.size());
    *nest.output_mut() = Operand::dense(staging, dtype, &nest.extents, &axes);
    run(&nest, &Sweep::map(program), crew);
    nest.output().clone()
}

/// Runs a sweep with threads along the kept axes only.
pub fn run_unsplit(nest: &Nest, sweep: &Sweep<'_>, crew: Crew<'_>) {
    let dtype = sweep.program.dtype();
    assert!(!sweep.accumulate || nest.output().dtype == dtype);
    if nest.extents.contains(&0) {
        let kept = nest.kept();
        if !sweep.accumulate && !kept.extents.contains(&0) {
            let mut program = Program::default();
            program.push(Op::Constant(sweep.identity()), dtype);
            run(&kept, &Sweep::map(&program), crew);
        }
        return;
    }
    let crew = crew.limited(nest.points(), GRAIN as f64);
    let slots = &Slots::assign(nest, sweep);
    let capacity = slots.capacity(crew.workspace_bytes / crew.threads / 64 * 64);
    assert!(capacity > 0, "the program has too many values for the workspace");
    let patches = &Patches::new(nest, sweep, slots.size, capacity);
    let (lanes, rows) = (&patches.lanes, &patches.rows);
    let Some(direction) = patches.direction else {
        let (across, patch_len) = (lanes.blocks(), lanes.block_len() * rows.block_len());
        return crew.share(across * rows.blocks(), |solo, queue| {
            let mut evaluator = Evaluator::new(nest, sweep, patches, slots, solo);
            while let Some(items) = queue.take((16 * GRAIN).div_ceil(patch_len)) {
                for item in items.clone() {
                    evaluator.map(&lanes.block(item % across), &rows.block(item / across));
                }
                if !solo.advance(items.len() * patch_len) {
                    return;
                }
            }
        });
    };
    let kept = if direction == Direction::Down { lanes } else { rows };
    let points_each = kept
        .block_len()
        .saturating_mul(if direction == Direction::Down { rows } else { lanes }.len());
    crew.share(kept.blocks(), |solo, queue| {
        let mut evaluator = Evaluator::new(nest, sweep, patches, slots, solo);
        while let Some(mut items) = queue.take((16 * GRAIN).div_ceil(points_each)) {
            if !items.all(|item| reduce_block(nest, patches, &mut evaluator, item, solo)) {
                return;
            }
        }
    });
}

/// Computes one block of the output. Returns whether to go on.
fn reduce_block(
    nest: &Nest,
    patches: &Patches,
    evaluator: &mut Evaluator<'_>,
    index: usize,
    crew: Crew<'_>,
) -> bool {
    let direction = patches.direction.unwrap_or(Direction::Down);
    let (kept, reduced) = match direction {
        Direction::Down => (&patches.lanes, &patches.rows),
        Direction::Across => (&patches.rows, &patches.lanes),
    };
    let (block, count) = (&kept.block(index), reduced.blocks());
    // Summing in two levels keeps the rounding of long sums near that of short ones.
    let [totals, subtotals] = Slots::TOTALS.map(|slot| evaluator.slot(slot));
    let group_len = count.isqrt().max(32);
    for first in (0..count).step_by(group_len) {
        let into = if first == 0 { totals } else { subtotals };
        evaluator.clear(into, block.len());
        let mut points = 0;
        for part in (first..count.min(first + group_len)).map(|i| reduced.block(i)) {
            let (lanes, rows) =
                if direction == Direction::Down { (block, &part) } else { (&part, block) };
            evaluator.reduce(lanes, rows, direction, into);
            points += block.len() * part.len();
        }
        if first > 0 {
            evaluator.join(totals, subtotals, block.len());
        }
        if !crew.advance(points) {
            return false;
        }
    }
    let output = nest.output();
    let to = output.address.offset(kept.offset(block, output));
    evaluator.store_totals(totals, kept.walk(&block.extents, output), to);
    true
}
