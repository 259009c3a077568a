//! Where a sweep keeps its program's values, and which of them it need not keep at all.

use einstream_tensor::{Binary, Instruction, Op, Reduction};
use smallvec::SmallVec;

use super::Sweep;
use crate::nest::Nest;

/// What an instruction is to a reduction. The sum of `a*b + c*d` adds each product straight into
/// the totals, and stores neither them nor their sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is computed, for later instructions.
    Value,
    /// It is computed and reduced.
    Term,
    /// It is a product that is summed without being stored.
    ProductTerm,
    /// It adds two terms, which are summed apart instead.
    Addition,
}

fn roles(sweep: &Sweep<'_>) -> SmallVec<[Role; 8]> {
    let instructions = &sweep.program.instructions;
    let is_used_once =
        |at| instructions.iter().flat_map(|i| i.op.arguments()).filter(|&a| a == at).count() == 1;
    let mut roles = SmallVec::from_elem(Role::Value, instructions.len());
    roles[instructions.len() - 1] = Role::Term;
    for (at, instruction) in instructions.iter().enumerate().rev() {
        match instruction.op {
            _ if roles[at] != Role::Term || sweep.reduction != Reduction::Sum => {}
            Op::Binary(Binary::Multiply, ..) => roles[at] = Role::ProductTerm,
            // Only between products: `x + -y` summed apart could lose all its digits.
            Op::Binary(Binary::Add, a, b)
                if [a, b]
                    .iter()
                    .all(|&x| is_used_once(x) && is_sum_of_products(instructions, x)) =>
            {
                (roles[at], roles[a], roles[b]) = (Role::Addition, Role::Term, Role::Term);
            }
            _ => {}
        }
    }
    roles
}

fn is_sum_of_products(instructions: &[Instruction], at: usize) -> bool {
    matches!(instructions[at].op, Op::Binary(Binary::Multiply | Binary::Add, ..))
}

/// Which piece of the workspace holds each instruction's value.
pub struct Slots {
    pub of: SmallVec<[usize; 8]>,
    /// By instruction.
    pub roles: SmallVec<[Role; 8]>,
    pub count: usize,
    /// Bytes in the widest element that a slot may hold.
    pub size: usize,
}

impl Slots {
    /// For a value on its way between two types.
    pub const SPARE: usize = 0;
    /// For a patch on its way to the output.
    pub const OUTPUT: usize = 1;
    /// For the partial results of a reduction, at two levels.
    pub const TOTALS: [usize; 2] = [2, 3];
    const RESERVED: usize = 4;

    /// Gives each value the first slot whose last value is no longer needed.
    pub fn assign(nest: &Nest, sweep: &Sweep<'_>) -> Self {
        let program = sweep.program;
        let mut needed_until: SmallVec<[usize; 8]> = SmallVec::new();
        let mut of = SmallVec::new();
        for at in 0..program.instructions.len() {
            let uses = |later: &Instruction| later.op.arguments().any(|argument| argument == at);
            let until = program.instructions.iter().rposition(uses).unwrap_or(usize::MAX);
            let slot = needed_until.iter().position(|&until| until < at).unwrap_or_else(|| {
                needed_until.push(0);
                needed_until.len() - 1
            });
            needed_until[slot] = until;
            of.push(Self::RESERVED + slot);
        }
        let sizes = program.instructions.iter().map(|instruction| match instruction.op {
            Op::Input(input) => nest.operands[input].dtype.size().max(instruction.dtype.size()),
            Op::Cast(_, through) => through.size().max(instruction.dtype.size()),
            _ => instruction.dtype.size(),
        });
        let size = sizes.fold(nest.output().dtype.size(), usize::max);
        Self { of, roles: roles(sweep), count: Self::RESERVED + needed_until.len(), size }
    }

    /// The most elements that a slot can have in `bytes` of workspace.
    pub fn capacity(&self, bytes: usize) -> usize {
        (bytes / self.count / 64 * 64).saturating_sub(64) / self.size
    }

    /// Slots are a line longer than they need be, so that they do not share cache sets.
    pub fn bytes_each(&self, len: usize) -> usize {
        (len * self.size).next_multiple_of(64) + 64
    }
}
