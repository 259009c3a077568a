//! A quick order for many operands: always contract the pair that shrinks the network most.
//!
//! A *tensor* here is an operand or an intermediate, numbered as in a [`Path`].

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use einstream_tensor::Dims;

use super::{Network, Path};
use crate::term::{Label, points};

/// A new tensor is paired with only this many of the latest holders of each of its labels. Otherwise
/// a label that n operands share, such as a batch, would give n² pairs.
const MAX_PARTNERS: usize = 16;

/// A greedy order for `network`.
pub fn order(network: &Network<'_>) -> Path {
    first_steps(network, usize::MAX).0
}

/// The first steps of that order; and the tensors that are left, with their labels. Each stands where its last
/// operand did.
pub fn first_steps(network: &Network<'_>, count: usize) -> (Path, Vec<(usize, Dims<Label>)>) {
    let mut state = Greedy::new(network);
    let mut path = Path::new();
    // By tensor.
    let mut last_operands: Vec<usize> = (0..network.inputs.len()).collect();
    // Tensors that share no label are joined last, by outer products.
    while path.len() < count
        && let Some((a, b)) = state.best_connected_pair().or_else(|| state.smallest_pair())
    {
        state.contract(a, b);
        path.push((a, b));
        last_operands.push(last_operands[a].max(last_operands[b]));
    }
    let tensors = state.tensors.into_iter().enumerate();
    let mut left: Vec<_> = tensors.filter_map(|(tensor, labels)| Some((tensor, labels?))).collect();
    left.sort_by_key(|&(tensor, _)| last_operands[tensor]);
    (path, left)
}

/// Two tensors that share a label. Pairs sort by growth, and then by their tensors.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    /// The elements of their result, less those of the two.
    growth: SortKey,
    earlier: usize,
    later: usize,
}

/// A tensor, which sorts by its number of elements.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SizedTensor {
    size: SortKey,
    tensor: usize,
}

/// An integer that sorts as a float does under [`f64::total_cmp`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey(i64);

impl SortKey {
    fn new(value: f64) -> Self {
        let bits = value.to_bits() as i64;
        // The bits of a negative float grow with its magnitude, so all but the sign are flipped.
        Self(if bits < 0 { bits ^ i64::MAX } else { bits })
    }
}

/// A network that is partly contracted. Entries for tensors that are gone stay in `holders` and in
/// the heaps until they are met.
struct Greedy<'a> {
    extents: &'a [usize],
    /// By tensor: its labels, until it is contracted.
    tensors: Vec<Option<Dims<Label>>>,
    /// By label: the tensors that have it, the oldest first.
    holders: Vec<Vec<usize>>,
    /// By label: how many of the tensors that are left have it. The output counts as one.
    holder_counts: Vec<usize>,
    pairs: BinaryHeap<Reverse<Pair>>,
    by_size: BinaryHeap<Reverse<SizedTensor>>,
}

impl<'a> Greedy<'a> {
    fn new(network: &Network<'a>) -> Self {
        let mut holder_counts = vec![0; network.extents.len()];
        for &label in network.inputs.iter().flatten().chain(network.output) {
            holder_counts[label] += 1;
        }
        let mut state = Self {
            extents: network.extents,
            tensors: Vec::new(),
            holders: vec![Vec::new(); network.extents.len()],
            holder_counts,
            pairs: BinaryHeap::new(),
            by_size: BinaryHeap::new(),
        };
        for labels in &network.inputs {
            state.add_tensor(labels.clone());
        }
        state
    }

    /// Adds the next tensor, and its pairs with earlier ones.
    fn add_tensor(&mut self, labels: Dims<Label>) {
        let tensor = self.tensors.len();
        let size = points(&labels, self.extents);
        for &label in &labels {
            self.holders[label].retain(|&holder| self.tensors[holder].is_some());
            for &partner in self.holders[label].iter().rev().take(MAX_PARTNERS) {
                let Some(partner_labels) = &self.tensors[partner] else { continue };
                let result_size =
                    points(&self.result_labels(partner_labels, &labels), self.extents);
                let growth =
                    SortKey::new(result_size - points(partner_labels, self.extents) - size);
                self.pairs.push(Reverse(Pair { growth, earlier: partner, later: tensor }));
            }
            self.holders[label].push(tensor);
        }
        self.by_size.push(Reverse(SizedTensor { size: SortKey::new(size), tensor }));
        self.tensors.push(Some(labels));
    }

    /// The labels of the contraction of two tensors: all but those that only these two have.
    fn result_labels(&self, a: &[Label], b: &[Label]) -> Dims<Label> {
        let from_a = a.iter().filter(|&label| !b.contains(label) || self.holder_counts[*label] > 2);
        let from_b = b.iter().filter(|&label| !a.contains(label));
        from_a.chain(from_b).copied().collect()
    }

    fn best_connected_pair(&mut self) -> Option<(usize, usize)> {
        loop {
            let Reverse(Pair { earlier, later, .. }) = self.pairs.pop()?;
            if self.tensors[earlier].is_some() && self.tensors[later].is_some() {
                return Some((earlier, later));
            }
        }
    }

    fn smallest_pair(&mut self) -> Option<(usize, usize)> {
        Some((self.pop_smallest()?, self.pop_smallest()?))
    }

    fn pop_smallest(&mut self) -> Option<usize> {
        loop {
            let Reverse(SizedTensor { tensor, .. }) = self.by_size.pop()?;
            if self.tensors[tensor].is_some() {
                return Some(tensor);
            }
        }
    }

    /// Replaces two tensors by their contraction.
    fn contract(&mut self, a: usize, b: usize) {
        let a_labels = self.tensors[a].take().unwrap_or_default();
        let b_labels = self.tensors[b].take().unwrap_or_default();
        let labels = self.result_labels(&a_labels, &b_labels);
        for &shared in a_labels.iter().filter(|label| b_labels.contains(label)) {
            self.holder_counts[shared] -= 1;
        }
        self.add_tensor(labels);
    }
}
