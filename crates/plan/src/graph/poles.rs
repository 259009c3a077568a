//! Where absent chunks must not be skipped.
//!
//! A product with an absent chunk is taken for zero. But `log` makes −∞ of that same chunk, so `x * log(x)`
//! is NaN there. The sources of a factor whose partner may be like that are planned as if they were dense.

use einstream_tensor::elementwise::{Algebra, AtZero};
use einstream_tensor::types::Complex64;
use einstream_tensor::{ArrayInfo, Binary, Element, Elementwise};

use super::{Graph, NodeId, NodeKind};

/// What is known of a node.
#[derive(Clone, Copy, Default)]
struct Facts {
    /// Whether it is computed from a source with absent chunks.
    reads_absent: bool,
    /// Whether it may be infinite or NaN although the operands are finite, by way of such a chunk or a constant.
    may_not_be_finite: bool,
}

impl Graph {
    /// Forgets the absent chunks of each source whose zeros may be multiplied by an infinity or a NaN.
    pub fn forget_unsound_zeros(&mut self) {
        if !self.sources.iter().any(ArrayInfo::is_sparse) {
            return;
        }
        let mut facts: Vec<Facts> = Vec::with_capacity(self.nodes.len());
        let mut is_unsound = vec![false; self.nodes.len()];
        for (id, (node, arguments)) in self.nodes.iter().enumerate() {
            let algebra = node.elementwise().map(|operation| operation.row().error.algebra);
            let multiplies =
                algebra == Some(Algebra::Product) || matches!(node.kind, NodeKind::Contract(..));
            let not_finite =
                arguments.iter().filter(|&&argument| facts[argument].may_not_be_finite).count();
            for &argument in arguments.iter().filter(|_| multiplies) {
                is_unsound[argument] |= not_finite > usize::from(facts[argument].may_not_be_finite);
            }
            let reads_absent = match node.kind {
                NodeKind::Source(number) => self.sources[self.source_to_read(number)].is_sparse(),
                _ => arguments.iter().any(|&argument| facts[argument].reads_absent),
            };
            let is_wild_constant = self.constant_at(id).is_some_and(|value| !value.is_finite());
            let may_not_be_finite =
                not_finite > 0 || is_wild_constant || (reads_absent && self.may_meet_pole(id));
            facts.push(Facts { reads_absent, may_not_be_finite });
        }
        for id in (0..self.nodes.len()).rev() {
            let (node, arguments) = &self.nodes[id];
            if !is_unsound[id] {
                continue;
            }
            arguments.iter().for_each(|&argument| is_unsound[argument] = true);
            if let NodeKind::Source(number) = node.kind {
                let number = self.source_to_read(number);
                self.sources[number].absent_millionths = 0;
            }
        }
    }

    fn constant_at(&self, id: NodeId) -> Option<Complex64> {
        let NodeKind::Constant(value) = self.node(id).kind else { return None };
        Some(Complex64::from_scalar(value))
    }

    /// Whether the operation at `id` may make an infinity or a NaN of what an absent chunk leads to.
    fn may_meet_pole(&self, id: NodeId) -> bool {
        let Some(operation) = self.node(id).elementwise() else { return false };
        let row = operation.row();
        let arguments = self.arguments(id);
        let second = arguments.get(1).and_then(|&argument| self.constant_at(argument));
        let is_harmless = match row.at_zero {
            _ if operation == Elementwise::Binary(Binary::Power) => second.is_some_and(|power| {
                power.re >= 0.0 && (power.re.fract() == 0.0 || self.is_stored(arguments[0]))
            }),
            AtZero::ZeroIfDividendIs => second.is_some_and(|divisor| divisor != Complex64::ZERO),
            AtZero::ZeroIfAllAre => self.is_stored(arguments[0]),
            AtZero::ZeroIfAnyIs | AtZero::ZeroIfChosenIs | AtZero::NotZero => false,
        };
        row.has_pole && !is_harmless
    }

    /// Whether the node `id` is a source, or a view of one.
    fn is_stored(&self, mut id: NodeId) -> bool {
        while matches!(self.node(id).kind, NodeKind::View(_)) {
            id = self.arguments(id)[0];
        }
        matches!(self.node(id).kind, NodeKind::Source(_))
    }
}
