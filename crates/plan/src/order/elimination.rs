//! A quick order for networks in which many operands share a label, as in a graphical model.
//!
//! There a pair seldom sums anything, so a greedy search sees only growth. *Variable elimination* looks at labels
//! instead. It takes the summed label whose holders have the smallest product, contracts all of them, and goes on.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use einstream_tensor::Dims;

use super::{Network, Path};
use crate::term::Label;

/// An order with a product of more than 2 to this power elements is of no use, and would be slow to finish.
const MAX_BITS: f64 = 64.0;

/// The order, if `network` has a label in three places or more, and its products are of a size that could be computed.
pub fn order(network: &Network<'_>) -> Option<Path> {
    let mut state = Elimination::new(network);
    let places = |label: Label| state.holders[label].len() + usize::from(state.is_output[label]);
    let labels = 0..network.extents.len();
    if labels.clone().all(|label| places(label) <= 2) {
        return None;
    }
    // A float that is not negative sorts as its bits do. An entry is stale once the label's figure has changed.
    let entry = |state: &Elimination<'_>, label: Label| {
        state.is_summed(label).then(|| Reverse((state.product_bits(label).to_bits(), label)))
    };
    let mut candidates: BinaryHeap<_> = labels.filter_map(|label| entry(&state, label)).collect();
    while let Some(candidate) = candidates.pop() {
        let Reverse((bits, label)) = candidate;
        if entry(&state, label) != Some(candidate) {
            continue;
        }
        if f64::from_bits(bits) > MAX_BITS {
            return None;
        }
        let product = state.contract_all(state.holders[label].clone())?;
        candidates.extend(state.tensors[product].iter().filter_map(|&label| entry(&state, label)));
    }
    let is_left = |&tensor: &usize| !state.is_gone[tensor];
    state.contract_all((0..state.tensors.len()).filter(is_left).collect())?;
    Some(state.path)
}

/// A network that is partly contracted. Its tensors are numbered as in a [`Path`].
struct Elimination<'a> {
    extents: &'a [usize],
    /// By tensor.
    tensors: Vec<Dims<Label>>,
    is_gone: Vec<bool>,
    /// By label: the tensors that are left and have it.
    holders: Vec<Vec<usize>>,
    is_output: Vec<bool>,
    path: Path,
}

impl<'a> Elimination<'a> {
    fn new(network: &Network<'a>) -> Self {
        let mut state = Self {
            extents: network.extents,
            tensors: Vec::new(),
            is_gone: Vec::new(),
            holders: vec![Vec::new(); network.extents.len()],
            is_output: vec![false; network.extents.len()],
            path: Path::new(),
        };
        network.output.iter().for_each(|&label| state.is_output[label] = true);
        for labels in &network.inputs {
            state.add_tensor(labels.clone());
        }
        state
    }

    fn add_tensor(&mut self, labels: Dims<Label>) -> usize {
        let tensor = self.tensors.len();
        labels.iter().for_each(|&label| self.holders[label].push(tensor));
        self.tensors.push(labels);
        self.is_gone.push(false);
        tensor
    }

    /// Whether a contraction that is still to come sums `label`.
    fn is_summed(&self, label: Label) -> bool {
        !self.is_output[label] && self.holders[label].len() > 1
    }

    /// The binary logarithm of the number of indices that `labels` have together.
    fn bits<'l>(&self, labels: impl IntoIterator<Item = &'l Label>) -> f64 {
        labels.into_iter().map(|&label| (self.extents[label].max(1) as f64).log2()).sum()
    }

    /// The same for all the labels of `label`'s holders.
    fn product_bits(&self, label: Label) -> f64 {
        let mut seen = HashSet::new();
        let labels = self.holders[label].iter().flat_map(|&holder| &self.tensors[holder]);
        self.bits(labels.filter(|&&label| seen.insert(label)))
    }

    /// Multiplies `tensors` into the smallest of them, in the order of their sizes. Returns their product.
    fn contract_all(&mut self, mut tensors: Vec<usize>) -> Option<usize> {
        tensors.sort_by_cached_key(|&tensor| self.bits(&self.tensors[tensor]).abs().to_bits());
        tensors.into_iter().reduce(|product, tensor| self.contract(product, tensor))
    }

    fn contract(&mut self, a: usize, b: usize) -> usize {
        let mut labels = Dims::new();
        for tensor in [a, b] {
            self.is_gone[tensor] = true;
            for &label in &self.tensors[tensor] {
                self.holders[label].retain(|&holder| holder != tensor);
                if !labels.contains(&label) {
                    labels.push(label);
                }
            }
        }
        labels.retain(|label| self.is_output[*label] || !self.holders[*label].is_empty());
        self.path.push((a, b));
        self.add_tensor(labels)
    }
}
