//! Where a sweep keeps its program's values, and which of them it need not keep at all.

use einstream_tensor::{Binary, DType, Instruction, Op, Reduction, Unary};
use smallvec::SmallVec;

use super::Sweep;
use crate::address::CACHE_LINE;
use crate::nest::Nest;

/// What a reduction does with an instruction. The sum of `a*b + c*d` adds each product straight into
/// the totals, and stores neither them nor their sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It is computed, for later instructions.
    Value,
    /// It is computed and reduced.
    Term,
    /// It is the product of the instructions `left` and `right`, and is summed without being stored.
    ProductTerm { left: usize, right: usize },
    /// It is the square of the real instruction `argument`, and is summed without being stored.
    SquareTerm { argument: usize },
    /// It widens the `f32` instruction `argument`, which is converted in registers as it is summed.
    WidenedTerm { argument: usize },
    /// It adds two terms, which are summed apart instead.
    Addition,
}

/// The treatment of each instruction, found by working back from the result.
fn treatments(sweep: &Sweep<'_>) -> SmallVec<[Treatment; 8]> {
    let instructions = &sweep.program.instructions;
    let mut treatments = SmallVec::from_elem(Treatment::Value, instructions.len());
    treatments[instructions.len() - 1] = Treatment::Term;
    if sweep.reduction != Reduction::Sum {
        return treatments;
    }
    // Only products, and sums that may hold some: `x + -y` summed apart could lose all its digits.
    let can_be_summed_apart = |at: usize| {
        let arguments = instructions.iter().flat_map(|instruction| instruction.op.arguments());
        let is_used_once = arguments.filter(|&argument| argument == at).count() == 1;
        is_used_once
            && matches!(instructions[at].op, Op::Binary(Binary::Multiply | Binary::Add, ..))
    };
    for (at, instruction) in instructions.iter().enumerate().rev() {
        if treatments[at] != Treatment::Term {
            continue;
        }
        if let Op::Binary(Binary::Multiply, left, right) = instruction.op {
            treatments[at] = Treatment::ProductTerm { left, right };
        } else if let Op::Unary(Unary::AbsSquared, argument) = instruction.op
            && matches!(instructions[argument].dtype, DType::F32 | DType::F64)
        {
            treatments[at] = Treatment::SquareTerm { argument };
        } else if let Op::Cast(argument, DType::F64) = instruction.op
            && (instructions[argument].dtype, instruction.dtype) == (DType::F32, DType::F64)
        {
            treatments[at] = Treatment::WidenedTerm { argument };
        } else if let Op::Binary(Binary::Add, left, right) = instruction.op
            && can_be_summed_apart(left)
            && can_be_summed_apart(right)
        {
            treatments[at] = Treatment::Addition;
            treatments[left] = Treatment::Term;
            treatments[right] = Treatment::Term;
        }
    }
    treatments
}

/// Whether the sweep sums in `f64` nothing but inputs of `f32`, or their products. Its loops then convert
/// in registers.
fn widens_in_sum(nest: &Nest<'_>, sweep: &Sweep<'_>, treatments: &[Treatment]) -> bool {
    let mut instructions = sweep.program.instructions.iter().zip(treatments);
    sweep.reduction == Reduction::Sum
        && nest.reduced_axes().next().is_some()
        && instructions.all(|(instruction, treatment)| match instruction.op {
            _ if instruction.dtype != DType::F64 => false,
            Op::Input(input) => nest.operands[input].dtype == DType::F32,
            _ => !matches!(treatment, Treatment::Value | Treatment::Term),
        })
}

/// Which *slot*, one of the equal pieces of a thread's workspace, holds each instruction's value.
pub struct Slots {
    /// By instruction: its slot.
    pub of: SmallVec<[usize; 8]>,
    /// By instruction.
    pub treatments: SmallVec<[Treatment; 8]>,
    /// Whether the inputs stay `f32` until they are summed in `f64`.
    pub widens_in_sum: bool,
    pub count: usize,
    /// Bytes in the widest element that a slot may hold.
    pub element_bytes: usize,
}

impl Slots {
    /// For a value on its way between two types, or spread over the lanes.
    pub const SPARE: usize = 0;
    /// For a patch on its way to the output.
    pub const OUTPUT: usize = 1;
    /// For the partial results of a reduction.
    pub const TOTALS: usize = 2;
    /// For those of the last few patches, before they join the totals.
    pub const SUBTOTALS: usize = 3;
    const RESERVED: usize = 4;

    /// Gives each value the first slot whose last value is no longer needed.
    pub fn assign(nest: &Nest<'_>, sweep: &Sweep<'_>) -> Self {
        let instructions = &sweep.program.instructions;
        // By slot after the reserved ones: the last instruction that reads what it holds.
        let mut needed_until: SmallVec<[usize; 8]> = SmallVec::new();
        let mut of = SmallVec::new();
        let mut element_bytes = nest.output().dtype.size();
        for (at, instruction) in instructions.iter().enumerate() {
            let reads = |later: &Instruction| later.op.arguments().any(|argument| argument == at);
            let last_reader = instructions.iter().rposition(reads).unwrap_or(usize::MAX);
            if let Some(free) = needed_until.iter().position(|&until| until < at) {
                needed_until[free] = last_reader;
                of.push(Self::RESERVED + free);
            } else {
                of.push(Self::RESERVED + needed_until.len());
                needed_until.push(last_reader);
            }
            let on_the_way = match instruction.op {
                Op::Input(input) => nest.operands[input].dtype,
                Op::Cast(_, through) => through,
                Op::Constant(_) | Op::Unary(..) | Op::Binary(..) | Op::Ternary(..) => {
                    instruction.dtype
                }
            };
            element_bytes = element_bytes.max(on_the_way.size()).max(instruction.dtype.size());
        }
        let count = Self::RESERVED + needed_until.len();
        let treatments = treatments(sweep);
        let widens_in_sum = widens_in_sum(nest, sweep, &treatments);
        Self { of, treatments, widens_in_sum, count, element_bytes }
    }

    /// The most elements that a slot can have in `bytes` of workspace.
    pub fn capacity(&self, bytes: usize) -> usize {
        let slot_bytes = bytes / self.count / CACHE_LINE * CACHE_LINE;
        slot_bytes.saturating_sub(CACHE_LINE) / self.element_bytes
    }

    /// Bytes from one slot of `len` elements to the next. That is a line more than they need, so that
    /// they do not share cache sets.
    pub fn bytes_each(&self, len: usize) -> usize {
        (len * self.element_bytes).next_multiple_of(CACHE_LINE) + CACHE_LINE
    }
}
