//! Sweeps: a program evaluated at every point of a nest, and reduced along some axes. Copies,
//! permutations, casts, sums and matrix-vector products are all sweeps.
//!
//! A sweep is interpreted, but on many points at once. The nest is cut into *patches*: small matrices
//! whose *lanes* are vectorised, by some *rows*. Each instruction of the program is one call of a
//! compiled loop over a whole patch. `exp(a) * b` is a loop that writes `exp(a)` into a *slot* of
//! the workspace, and a loop that multiplies that slot by `b` into the output.
//!
//! | File | Its job |
//! |---|---|
//! | this one | Shares the patches among threads |
//! | `patch` | Chooses the lanes, the rows and the size of a patch |
//! | `slots` | Gives each value of the program a slot |
//! | `evaluator` | Runs the program on one patch |
//! | `access`, `decode` | Read and write an operand's part of a patch |
//! | `rows`, `fold`, `few`, `select`, `casts` | The compiled loops: element-wise, reducing and converting |
//! | `squares` | Measures the norms of operands on the way |
//! | `functions`, `formulas` | What each element-wise operation computes. New ones are added here |
//! | `exp`, `elementary` | The exponential, logarithms and trigonometry, without branches |
//! | `summary` | Reductions that keep more than one number, on the same patches |

mod access;
mod casts;
mod decode;
mod elementary;
mod evaluator;
mod exp;
mod few;
mod fold;
mod formulas;
mod functions;
mod patch;
mod rows;
mod select;
mod slots;
mod squares;
pub mod summary;

use einstream_tensor::{Op, Program, Reduction, Scalar};

pub use casts::vectorised_cast_function;
pub use functions::Number;
pub use rows::{RowFunction, RowOp, real_row_function};
pub use squares::{Gauge, Tallies};

use crate::context::Context;
use crate::nest::Nest;
use crate::split::{self, Joining};
use evaluator::Evaluator;
use patch::{Patch, Patches};
use slots::Slots;

/// Points that repay handing work to another thread.
const THREAD_GRAIN: usize = 32 << 10;

/// Points between two looks at the queue and the watch.
const POINTS_PER_TURN: usize = 16 * THREAD_GRAIN;

/// Threads cut the reduced range only if each then has this many terms for each element of the
/// output. With fewer, joining their copies of the output would cost too large a share.
const MIN_TERMS_PER_THREAD: usize = 256;

/// With this many indices of a kept axis for each thread, that axis shares out evenly enough.
const MIN_ROWS_PER_THREAD: usize = 128;

/// What to compute over a nest.
pub struct Sweep<'a> {
    pub program: &'a Program,
    pub reduction: Reduction,
    /// Whether the output holds a partial result that this one joins.
    pub accumulate: bool,
}

impl<'a> Sweep<'a> {
    /// The sweep that overwrites the output with the program's values.
    pub fn map(program: &'a Program) -> Self {
        Self { program, reduction: Reduction::Sum, accumulate: false }
    }

    /// The result of reducing no terms.
    fn identity(&self) -> Scalar {
        // Conversion to an integer saturates, so infinity serves for every type.
        match self.reduction {
            Reduction::Sum => Scalar::Int(0),
            Reduction::Product => Scalar::Int(1),
            Reduction::Min => Scalar::Complex(f64::INFINITY, f64::INFINITY),
            Reduction::Max => Scalar::Complex(f64::NEG_INFINITY, f64::NEG_INFINITY),
        }
    }
}

/// Computes a sweep.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and the program pass [`Program::check`] for
/// its inputs.
pub unsafe fn run(nest: &Nest<'_>, sweep: &Sweep<'_>, context: Context<'_>) {
    let mut nest = nest.simplified();
    nest.turn_forwards();
    let nest = &nest;
    let mut context = context.limited(nest.points(), THREAD_GRAIN as f64);
    let partial = Sweep { accumulate: false, ..*sweep };
    let run_part = |part: &Nest<'_>, solo: Context<'_>| {
        // SAFETY: `split::reduce` gives out valid nests.
        unsafe { run_unsplit(&part.simplified(), &partial, solo) }
    };
    let joining = Joining { reduction: sweep.reduction, accumulate: sweep.accumulate };
    // SAFETY: passed on to the caller.
    unsafe {
        if split::in_rows(nest, sweep, context.reborrow())
            || split::in_folds(nest, sweep, context.reborrow())
            || split::in_columns(nest, sweep, context.reborrow())
        {
            return;
        }
        if should_split(nest, sweep, context.threads())
            && split::reduce(nest, joining, context.reborrow(), run_part)
        {
            return;
        }
        run_unsplit(nest, sweep, context);
    }
}

/// Whether the threads should share out the reduced range, and not the output.
fn should_split(nest: &Nest<'_>, sweep: &Sweep<'_>, threads: usize) -> bool {
    let output = nest.output();
    // The partial results are kept in the output's type, so that must be the program's.
    threads > 1
        && output.dtype == sweep.program.dtype()
        && nest.points() >= (MIN_TERMS_PER_THREAD * threads * nest.len_of(output)) as f64
        && !has_many_rows(nest, sweep, threads)
}

/// Whether the largest input's slowest axis is kept, and long enough for the threads to share. Cutting
/// the sum instead would have them read parts of the same rows, at two thirds of the speed.
fn has_many_rows(nest: &Nest<'_>, sweep: &Sweep<'_>, threads: usize) -> bool {
    let inputs = sweep.program.inputs().map(|input| &nest.operands[input]);
    let Some(largest) = inputs.max_by_key(|input| nest.len_of(input)) else { return false };
    let Some(&slowest) = largest.axes().last() else { return false };
    nest.output().moves(slowest) && nest.extents[slowest] >= MIN_ROWS_PER_THREAD * threads
}

/// Computes a sweep with threads along the kept axes only.
///
/// # Safety
/// As for [`run`].
pub unsafe fn run_unsplit(nest: &Nest<'_>, sweep: &Sweep<'_>, context: Context<'_>) {
    assert!(!sweep.accumulate || nest.output().dtype == sweep.program.dtype());
    if nest.extents.contains(&0) {
        // SAFETY: passed on to the caller.
        return unsafe { reduce_nothing(nest, sweep, context) };
    }
    let mut context = context.limited(nest.points(), THREAD_GRAIN as f64);
    let slots = &Slots::assign(nest, sweep);
    let capacity = slots.capacity(context.bytes_per_thread());
    assert!(capacity > 0, "the program has too many values for the workspace");
    let mut patches = Patches::new(nest, sweep, slots, capacity);
    patches.share_lanes(context.threads(), slots.element_bytes);
    let patches = &patches;

    let Some(direction) = patches.direction else {
        let lane_blocks = patches.lanes.blocks();
        let patch_len = patches.lanes.block_len() * patches.rows.block_len();
        return context.share(lane_blocks * patches.rows.blocks(), |solo, queue| {
            let mut evaluator = Evaluator::new(nest, sweep, patches, slots, solo);
            while let Some(items) = queue.take(POINTS_PER_TURN.div_ceil(patch_len)) {
                for item in items.clone() {
                    let lanes = &patches.lanes.block(item % lane_blocks);
                    let rows = &patches.rows.block(item / lane_blocks);
                    // SAFETY: the nest is valid, and the queue gives each patch to one thread.
                    unsafe { evaluator.map(Patch { lanes, rows }) };
                }
                if !evaluator.progress.advance(items.len() * patch_len) {
                    return;
                }
            }
        });
    };
    let kept = patches.kept(direction);
    let block_points = kept.block_len().saturating_mul(patches.reduced(direction).len());
    context.share(kept.blocks(), |solo, queue| {
        let mut evaluator = Evaluator::new(nest, sweep, patches, slots, solo);
        while let Some(items) = queue.take(POINTS_PER_TURN.div_ceil(block_points)) {
            for item in items {
                // SAFETY: the nest is valid, and the queue gives each block of the output to one thread.
                if !unsafe { evaluator.reduce_block(&kept.block(item), direction) } {
                    return;
                }
            }
        }
    });
}

/// Computes a sweep over no points. If only a reduced axis is empty, there is still an output to set.
///
/// # Safety
/// As for [`run`].
unsafe fn reduce_nothing(nest: &Nest<'_>, sweep: &Sweep<'_>, context: Context<'_>) {
    let kept = nest.kept();
    if !sweep.accumulate && !kept.extents.contains(&0) {
        let mut program = Program::default();
        program.push(Op::Constant(sweep.identity()), sweep.program.dtype());
        // SAFETY: the program reads no input, and a nest's output is valid also where its sum is empty.
        unsafe { run(&kept, &Sweep::map(&program), context) };
    }
}
