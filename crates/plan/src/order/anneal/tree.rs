//! The contraction tree, and the move that changes it.
//!
//! A large job tries some hundred million moves, so nothing in a round may allocate.

use super::label_sets::LabelBits;
use super::{THRESHOLDS, Thresholds};
use crate::order::{Network, Path, step_cost};
use crate::term::Label;

/// A binary tree of contractions. The operands are the first nodes, and the root is the last.
#[derive(Clone)]
pub struct ContractionTree<'a> {
    bits: &'a LabelBits,
    operands: usize,
    /// By node: the two that it contracts. An operand's entry is not used.
    children: Vec<[usize; 2]>,
    /// By node: the labels of its result.
    labels: SetsByNode,
    /// By node: the elements of its result.
    lens: Vec<f64>,
    /// By node: the cost of its contraction.
    costs: Vec<f64>,
    /// No move makes a result larger than this.
    pub max_len: f64,
}

/// A set of labels for each node, side by side in one vector.
#[derive(Clone)]
struct SetsByNode {
    words_per_set: usize,
    words: Vec<u64>,
}

impl SetsByNode {
    fn empty(nodes: usize, words_per_set: usize) -> Self {
        Self { words_per_set, words: vec![0; nodes * words_per_set] }
    }

    fn of(&self, node: usize) -> &[u64] {
        &self.words[node * self.words_per_set..][..self.words_per_set]
    }

    fn of_mut(&mut self, node: usize) -> &mut [u64] {
        &mut self.words[node * self.words_per_set..][..self.words_per_set]
    }
}

/// The nodes of a move. `inner = (stays leaves)` and `parent = (inner enters)` become
/// `inner = (stays enters)` and `parent = (inner leaves)`.
struct Move {
    parent: usize,
    inner: usize,
    stays: usize,
    leaves: usize,
    enters: usize,
}

impl<'a> ContractionTree<'a> {
    /// The tree that contracts `network` in the order `path`.
    pub fn new(network: &Network<'_>, bits: &'a LabelBits, path: &Path) -> Self {
        let operands = network.inputs.len();
        let mut children = vec![[0, 0]; operands];
        children.extend(path.iter().map(|&(a, b)| [a, b]));
        let labels = result_labels(network, bits, &children);
        let len_of = |node: usize| bits.union_points(labels.of(node), labels.of(node));
        let lens: Vec<f64> = (0..children.len()).map(len_of).collect();
        let mut costs = vec![0.0; operands];
        for (node, &(a, b)) in (operands..).zip(path) {
            costs.push(step_cost(
                bits.union_points(labels.of(a), labels.of(b)),
                [lens[a], lens[b]],
                lens[node],
            ));
        }
        Self { bits, operands, children, labels, lens, costs, max_len: f64::INFINITY }
    }

    /// The cost of all its contractions.
    pub fn cost(&self) -> f64 {
        self.costs.iter().sum()
    }

    /// The node with the largest result that another contraction reads, and that result's elements.
    pub fn largest(&self) -> (usize, f64) {
        let inner = self.operands..self.children.len() - 1;
        let lens = inner.map(|node| (node, self.lens[node]));
        lens.max_by(|a, b| a.1.total_cmp(&b.1)).expect("a large network has several steps")
    }

    pub fn has(&self, node: usize, label: Label) -> bool {
        self.bits.contains(self.labels.of(node), label)
    }

    /// The cost of the contractions that run over `label`. Slicing it repeats only the others.
    pub fn cost_over(&self, label: Label) -> f64 {
        let runs_over =
            |&node: &usize| self.children[node].iter().any(|&child| self.has(child, label));
        (self.operands..self.children.len()).filter(runs_over).map(|node| self.costs[node]).sum()
    }

    /// Room for one set of labels, which [`round`](Self::round) needs.
    pub fn empty_set(&self) -> Vec<u64> {
        vec![0; self.bits.words()]
    }

    /// Tries one random move below each node.
    pub fn round(
        &mut self,
        thresholds: &Thresholds,
        rng: &mut fastrand::Rng,
        spare_set: &mut [u64],
    ) {
        for parent in self.operands..self.children.len() {
            // One draw serves all: its two lowest bits pick the move, and the next the threshold.
            let random = rng.u64(..) as usize;
            if let Some(change) = self.pick_move(parent, random) {
                self.try_move(change, thresholds[(random >> 2) % THRESHOLDS], spare_set);
            }
        }
    }

    fn is_operand(&self, node: usize) -> bool {
        node < self.operands
    }

    /// One of the four moves below `parent`. There is none if both its children are operands.
    fn pick_move(&self, parent: usize, random: usize) -> Option<Move> {
        let children = &self.children[parent];
        let drawn_side = random & 1;
        let side = if self.is_operand(children[drawn_side]) { 1 - drawn_side } else { drawn_side };
        let inner = children[side];
        if self.is_operand(inner) {
            return None;
        }
        let staying_side = (random >> 1) & 1;
        Some(Move {
            parent,
            inner,
            stays: self.children[inner][staying_side],
            leaves: self.children[inner][1 - staying_side],
            enters: children[1 - side],
        })
    }

    /// Makes the move, unless its two contractions would cost over `threshold` times what they do.
    fn try_move(&mut self, change: Move, threshold: f64, inner_labels: &mut [u64]) {
        let Move { parent, inner, stays, leaves, enters } = change;
        let Self { labels, lens, .. } = &*self;
        let allowed_cost = (self.costs[inner] + self.costs[parent]) * threshold;
        let inner_points = self.bits.union_points(labels.of(stays), labels.of(enters));
        if inner_points > allowed_cost {
            return;
        }
        // The new inner node keeps those of its children's labels that are still needed above it.
        let below = labels.of(stays).iter().zip(labels.of(enters));
        let above = labels.of(leaves).iter().zip(labels.of(parent));
        for ((word, below), above) in inner_labels.iter_mut().zip(below).zip(above) {
            *word = (below.0 | below.1) & (above.0 | above.1);
        }
        let parent_points = self.bits.union_points(inner_labels, labels.of(leaves));
        if inner_points + parent_points > allowed_cost {
            return;
        }
        let inner_len = self.bits.union_points(inner_labels, inner_labels);
        let inner_cost = step_cost(inner_points, [lens[stays], lens[enters]], inner_len);
        let parent_cost = step_cost(parent_points, [inner_len, lens[leaves]], lens[parent]);
        if inner_cost + parent_cost <= allowed_cost && inner_len <= self.max_len {
            self.lens[inner] = inner_len;
            self.labels.of_mut(inner).copy_from_slice(inner_labels);
            self.children[inner] = [stays, enters];
            self.children[parent] = [inner, leaves];
            self.costs[inner] = inner_cost;
            self.costs[parent] = parent_cost;
        }
    }

    /// The tree as an order. After moves, a node may come before its children, so they are numbered
    /// anew, depth first. The stack is explicit because a tree may be thousands deep.
    pub fn path(&self) -> Path {
        enum Visit {
            BeforeChildren(usize),
            AfterChildren(usize),
        }
        let mut path = Path::new();
        // By node: its number in the path.
        let mut numbers: Vec<usize> = (0..self.children.len()).collect();
        let mut stack = vec![Visit::BeforeChildren(self.children.len() - 1)];
        while let Some(visit) = stack.pop() {
            match visit {
                Visit::BeforeChildren(node) if self.is_operand(node) => {}
                Visit::BeforeChildren(node) => {
                    let [a, b] = self.children[node];
                    stack.push(Visit::AfterChildren(node));
                    stack.push(Visit::BeforeChildren(b));
                    stack.push(Visit::BeforeChildren(a));
                }
                Visit::AfterChildren(node) => {
                    let [a, b] = self.children[node];
                    path.push((numbers[a], numbers[b]));
                    numbers[node] = self.operands + path.len() - 1;
                }
            }
        }
        path
    }
}

/// By node: the labels of its result, which are those that are on an operand below it and also on
/// another operand or the output. Each node must come after its children.
fn result_labels(network: &Network<'_>, bits: &LabelBits, children: &[[usize; 2]]) -> SetsByNode {
    let nodes = children.len();
    let contractions = network.inputs.len()..nodes;

    let mut below = SetsByNode::empty(nodes, bits.words());
    for (operand, labels) in network.inputs.iter().enumerate() {
        bits.insert(below.of_mut(operand), labels);
    }
    for node in contractions.clone() {
        let [a, b] = children[node];
        for word in 0..bits.words() {
            below.of_mut(node)[word] = below.of(a)[word] | below.of(b)[word];
        }
    }

    let mut elsewhere = SetsByNode::empty(nodes, bits.words());
    bits.insert(elsewhere.of_mut(nodes - 1), network.output);
    for node in contractions.rev() {
        let [a, b] = children[node];
        for word in 0..bits.words() {
            let outside_node = elsewhere.of(node)[word];
            elsewhere.of_mut(a)[word] = outside_node | below.of(b)[word];
            elsewhere.of_mut(b)[word] = outside_node | below.of(a)[word];
        }
    }

    for (below, elsewhere) in below.words.iter_mut().zip(elsewhere.words) {
        *below &= elsewhere;
    }
    below
}
