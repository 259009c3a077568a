//! Summaries: reductions whose state has several slots for each element of the result.
//!
//! The values come a patch at a time, as in any sweep, and the state lies in the output. Each thread takes
//! blocks of the kept axes: it begins their state, adds every patch of them, and finishes it.
//!
//! | File | Summary |
//! |---|---|
//! | `top` | The greatest or the least few, with their indices |
//! | `variance` | The variance |
//! | `slotted` | Sums of groups, and running sums, in both of which a row of values goes to one slot |

mod slotted;
mod top;
mod variance;

use einstream_tensor::{DType, Dims, Numbering, Program, Reduction, Summary};

use super::evaluator::Evaluator;
use super::patch::{Patch, Patches, VALUE_BYTES};
use super::rows::{Direction, Rows};
use super::slots::Slots;
use super::{POINTS_PER_TURN, Sweep, THREAD_GRAIN};
use crate::InstructionSet;
use crate::address::Address;
use crate::context::Context;
use crate::group::Group;
use crate::nest::{Nest, Operand};
use slotted::{GroupSums, Running};
use top::Top;
use variance::Variance;

/// The lanes in one turn of a loop.
const LANES: usize = 16;

/// What to compute over a nest.
pub struct Request<'a> {
    pub program: &'a Program,
    pub summary: Summary,
    pub numbering: &'a Numbering,
    /// Whether the output holds the state that earlier tasks have left.
    pub accumulate: bool,
    /// Whether no task follows, so that the state is turned into the result.
    pub last: bool,
}

/// The state of some elements of the result.
#[derive(Clone, Copy)]
struct States {
    /// The first slot of the first element.
    address: Address,
    /// The number of elements.
    len: usize,
    /// Bytes from one element to the next.
    step: isize,
    /// Bytes from one slot of an element to the next.
    slot_step: isize,
}

impl States {
    #[inline(always)]
    fn slot(&self, element: usize, slot: usize) -> Address {
        self.address.offset(element as isize * self.step + slot as isize * self.slot_step)
    }
}

/// The values of one patch: `terms` of them for each element of some [`States`].
#[derive(Clone, Copy)]
struct Values {
    rows: Rows,
    /// With `Down` an element's terms are in one lane, and with `Across` in one row.
    direction: Direction,
    terms: usize,
    /// Where the first term's tag is. For groups that is the number of its group. For other summaries it is no
    /// real address, but the term's index.
    tag: Address,
    /// From one term's tag to the next. Indices never fall.
    tag_step: isize,
}

impl Values {
    #[inline(always)]
    fn tag_of(&self, term: usize) -> Address {
        self.tag.offset(term as isize * self.tag_step)
    }

    #[inline(always)]
    fn index_of(&self, term: usize) -> usize {
        self.tag_of(term).0.addr()
    }
}

/// One kind of summary.
///
/// Each method asks that all slots of the states be writable by this thread alone, as the summary's result
/// type, and that the values be readable as the program's type.
trait Keeper: Sync {
    /// Whether it needs the elements of the states to be neighbours, and the values to run down.
    const WRITES_ROWS: bool;

    unsafe fn begin(&self, states: States);
    /// Must be `#[inline(always)]` if it has loops to vectorise.
    unsafe fn add(&self, states: States, values: Values);
    unsafe fn finish(&self, states: States);
}

/// Computes a summary.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and pass [`check::operation`](crate::check::operation).
pub unsafe fn run(
    set: InstructionSet,
    nest: &Nest<'_>,
    request: &Request<'_>,
    context: Context<'_>,
) {
    let dtype = request.program.dtype();
    let kernels = context.kernels;
    let walk = Walk::new(set, nest, request);
    // SAFETY: passed on to the caller. Each keeper is for the program's type.
    unsafe {
        match (request.summary, dtype) {
            (Summary::Top { count, ranking }, DType::F32) => {
                walk.run(&Top::<f32>::new(count, ranking), context)
            }
            (Summary::Top { count, ranking }, DType::F64) => {
                walk.run(&Top::<f64>::new(count, ranking), context)
            }
            (Summary::Top { count, ranking }, _) => {
                walk.run(&Top::<i64>::new(count, ranking), context)
            }
            (Summary::Variance { ddof, skips_nan }, DType::F32) => {
                walk.run(&Variance::<f32>::new(ddof, skips_nan), context)
            }
            (Summary::Variance { ddof, skips_nan }, _) => {
                walk.run(&Variance::<f64>::new(ddof, skips_nan), context)
            }
            (Summary::GroupSums { count }, _) => {
                walk.run(&GroupSums::new(kernels, count, dtype), context)
            }
            (Summary::Running { reduction, len }, _) => {
                walk.run(&Running::new(kernels, reduction, len, dtype), context)
            }
        }
    }
}

/// The way through a summary's nest.
struct Walk<'a> {
    set: InstructionSet,
    /// Without the summary's own axis.
    nest: Nest<'a>,
    request: &'a Request<'a>,
    /// The number of the operand that has the tags.
    tags: usize,
    slot_step: isize,
}

impl<'a> Walk<'a> {
    fn new(set: InstructionSet, nest: &Nest<'a>, request: &'a Request<'a>) -> Self {
        let mut nest = nest.clone();
        let mut slot_step = 0;
        if request.summary.slots() > 1 {
            slot_step = nest.output().strides[0];
            nest.pin(&[0]);
        }
        // As the addresses of an operand that is never read, the indices survive the merging of axes.
        if !matches!(request.summary, Summary::GroupSums { .. }) {
            let Numbering { first, steps } = request.numbering;
            let mut strides = Dims::from_elem(0, nest.rank() - steps.len());
            strides.extend(steps.iter().map(|&step| step as isize));
            nest.add_input(Operand::new(Address::NULL.add(*first), DType::U8, &strides));
        }
        Self { set, tags: nest.output_position() - 1, nest: nest.simplified(), request, slot_step }
    }

    /// # Safety
    /// As for [`run`], and `keeper` must be that of the request.
    unsafe fn run<K: Keeper>(&self, keeper: &K, context: Context<'_>) {
        let Self { nest, request, .. } = self;
        let mut context = context.limited(nest.points(), THREAD_GRAIN as f64);
        // Under any reduction but a sum, the evaluator computes every instruction as it stands.
        let sweep =
            &Sweep { program: request.program, reduction: Reduction::Max, accumulate: false };
        let slots = &Slots::assign(nest, sweep);
        let capacity = slots.capacity(context.bytes_per_thread());
        assert!(capacity > 0, "the program has too many values for the workspace");
        let value_len = capacity.min(VALUE_BYTES / request.program.dtype().size());
        let patches = &Patches::for_summary(
            nest,
            request.program,
            value_len,
            context.threads(),
            K::WRITES_ROWS,
        );
        let direction = patches.direction.expect("a summary reduces");
        let kept = patches.kept(direction);
        let block_points = kept.block_len().saturating_mul(patches.reduced(direction).len());
        context.share(kept.blocks(), |solo, queue| {
            let mut evaluator = Evaluator::new(nest, sweep, patches, slots, solo);
            while let Some(mut blocks) = queue.take(POINTS_PER_TURN.div_ceil(block_points)) {
                let goes_on = blocks.all(|block| {
                    // SAFETY: the nest is valid, and the queue gives each block of the output to one thread.
                    unsafe { self.run_block(keeper, &mut evaluator, patches, block) }
                });
                if !goes_on {
                    return;
                }
            }
        });
    }

    /// Computes the block `number` of the kept axes. Returns whether to go on.
    ///
    /// # Safety
    /// As for [`Self::run`], and no other thread may have this block.
    unsafe fn run_block<K: Keeper>(
        &self,
        keeper: &K,
        evaluator: &mut Evaluator<'_>,
        patches: &Patches,
        number: usize,
    ) -> bool {
        let direction = patches.direction.expect("a summary reduces");
        let kept = patches.kept(direction);
        let reduced = patches.reduced(direction);
        let first_stride = |group: &Group, operand: &Operand| {
            group.axes.first().map_or(0, |&axis| operand.strides[axis])
        };
        let block = &kept.block(number);
        let output = self.nest.output();
        let states = States {
            address: output.address.offset(kept.offset(block, output)),
            len: block.len(),
            step: first_stride(kept, output),
            slot_step: self.slot_step,
        };
        let tag_step = first_stride(reduced, &self.nest.operands[self.tags]);
        // Others count the summary's own axis among the points.
        let slot_count = self.request.summary.slots();
        let mut points = 0;
        // SAFETY: passed on to the caller. The states are those of a block of the output.
        unsafe {
            if !self.request.accumulate {
                keeper.begin(states);
            }
            for index in 0..reduced.blocks() {
                let terms = &reduced.block(index);
                let patch = match direction {
                    Direction::Down => Patch { lanes: block, rows: terms },
                    Direction::Across => Patch { lanes: terms, rows: block },
                };
                let rows = evaluator.values_on(patch);
                let tag = evaluator.address(self.tags, patch);
                let values = Values { rows, direction, terms: terms.len(), tag, tag_step };
                self.set.vectorised(
                    #[inline(always)]
                    || keeper.add(states, values),
                );
                points += block.len() * terms.len();
                if points >= POINTS_PER_TURN
                    && !evaluator.progress.advance(std::mem::take(&mut points) * slot_count)
                {
                    return false;
                }
            }
            if self.request.last {
                keeper.finish(states);
            }
        }
        evaluator.progress.advance(points * slot_count)
    }
}
