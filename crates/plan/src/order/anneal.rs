//! Simulated annealing on the contraction tree, for networks too large to search exhaustively.
//!
//! A move turns `((a b) c)` into `((a c) b)`, which changes the cost of two contractions only. It is
//! judged by the ratio of their new cost to their old, not by the change in the total, so that the
//! tree improves at every scale at once (Kalachev, Panteleev and Yung, arXiv:2108.05665).

use super::{Network, Path};
use crate::Interrupt;

/// The inverse temperatures between which a run cools. At 1, a move that doubles the local cost is
/// taken half of the time.
const HOT: f64 = 1.0;
const COLD: f64 = 24.0;

/// The temperatures in a run, and the random thresholds that are prepared for each.
const STAGES: usize = 64;
const THRESHOLDS: usize = 512;

/// Sets of labels as bits. Each word holds labels of one extent, so that a count gives their size.
struct Words {
    /// By word: its extent to each power.
    powers: Vec<[f64; 65]>,
    /// By label: its word and its bit.
    places: Vec<(usize, u32)>,
}

impl Words {
    fn new(network: &Network<'_>) -> Self {
        let mut labels: Vec<_> =
            network.inputs.iter().flatten().map(|&label| (network.extents[label], label)).collect();
        labels.sort_unstable();
        labels.dedup();
        let mut words = Self { powers: Vec::new(), places: vec![(0, 0); network.extents.len()] };
        for word in labels.chunk_by(|a, b| a.0 == b.0).flat_map(|class| class.chunks(64)) {
            for (bit, &(_, label)) in word.iter().enumerate() {
                words.places[label] = (words.powers.len(), bit as u32);
            }
            words.powers.push(std::array::from_fn(|power| (word[0].0 as f64).powi(power as i32)));
        }
        words
    }

    /// The number of points that two sets span together.
    fn span(&self, a: &[u64], b: &[u64]) -> f64 {
        self.powers
            .iter()
            .zip(a)
            .zip(b)
            .map(|((powers, a), b)| powers[(a | b).count_ones() as usize])
            .product()
    }
}

/// A binary tree. The operands are the first nodes, and the root is the last.
#[derive(Clone)]
struct Tree {
    operands: usize,
    width: usize,
    children: Vec<[usize; 2]>,
    /// By node: the labels of its result, `width` words each.
    legs: Vec<u64>,
    /// By node: its multiply-adds.
    costs: Vec<f64>,
}

impl Tree {
    fn new(network: &Network<'_>, words: &Words, path: &Path) -> Self {
        let (operands, width) = (network.inputs.len(), words.powers.len());
        let count = operands + path.len();
        let children = std::iter::repeat_n([0, 0], operands)
            .chain(path.iter().map(|&(a, b)| [a, b]))
            .collect();
        let mut tree = Self {
            operands,
            width,
            children,
            legs: vec![0; count * width],
            costs: vec![0.0; count],
        };
        let set = |legs: &mut [u64], labels: &[usize]| {
            labels.iter().for_each(|&l| legs[words.places[l].0] |= 1 << words.places[l].1)
        };
        for (operand, labels) in network.inputs.iter().enumerate() {
            set(&mut tree.legs[operand * width..], labels);
        }
        // A node keeps the labels that are both below it and elsewhere.
        for (node, word) in
            (operands..count).flat_map(|node| (0..width).map(move |word| (node, word)))
        {
            tree.legs[node * width + word] = tree.children[node]
                .iter()
                .fold(0, |all, child| all | tree.legs[child * width + word]);
        }
        let mut elsewhere = vec![0; count * width];
        set(&mut elsewhere[(count - 1) * width..], network.output);
        for (node, word) in
            (operands..count).rev().flat_map(|node| (0..width).map(move |word| (node, word)))
        {
            let [a, b] = tree.children[node].map(|child| child * width + word);
            let above = elsewhere[node * width + word];
            (elsewhere[a], elsewhere[b]) = (above | tree.legs[b], above | tree.legs[a]);
        }
        tree.legs.iter_mut().zip(elsewhere).for_each(|(below, elsewhere)| *below &= elsewhere);
        for node in operands..count {
            let [a, b] = tree.children[node];
            tree.costs[node] = words.span(tree.legs(a), tree.legs(b));
        }
        tree
    }

    fn legs(&self, node: usize) -> &[u64] {
        &self.legs[node * self.width..][..self.width]
    }

    fn cost(&self) -> f64 {
        self.costs.iter().sum()
    }

    /// Tries one move below each node, and takes it if the cost grows by less than a threshold.
    fn sweep(
        &mut self,
        words: &Words,
        thresholds: &[f64; THRESHOLDS],
        rng: &mut fastrand::Rng,
        joined: &mut [u64],
    ) {
        for parent in self.operands..self.children.len() {
            let random = rng.u64(..) as usize;
            let side = if self.children[parent][random & 1] < self.operands {
                !random & 1
            } else {
                random & 1
            };
            let (inner, c) = (self.children[parent][side], self.children[parent][1 - side]);
            if inner < self.operands {
                continue;
            }
            let (a, b) =
                (self.children[inner][random >> 1 & 1], self.children[inner][!random >> 1 & 1]);
            let allowed =
                (self.costs[inner] + self.costs[parent]) * thresholds[(random >> 2) % THRESHOLDS];
            let first = words.span(self.legs(a), self.legs(c));
            if first > allowed {
                continue;
            }
            let (below, elsewhere) =
                (self.legs(a).iter().zip(self.legs(c)), self.legs(b).iter().zip(self.legs(parent)));
            for ((joined, (a, c)), (b, parent)) in joined.iter_mut().zip(below).zip(elsewhere) {
                *joined = (a | c) & (b | parent);
            }
            let second = words.span(joined, self.legs(b));
            if first + second <= allowed {
                self.legs[inner * self.width..][..self.width].copy_from_slice(joined);
                (self.children[inner], self.children[parent]) = ([a, c], [inner, b]);
                (self.costs[inner], self.costs[parent]) = (first, second);
            }
        }
    }

    fn path(&self) -> Path {
        let (mut path, mut numbers) = (Path::new(), (0..self.children.len()).collect::<Vec<_>>());
        let mut stack = vec![(self.children.len() - 1, false)];
        while let Some((node, is_ready)) = stack.pop() {
            let [a, b] = self.children[node];
            if is_ready {
                path.push((numbers[a], numbers[b]));
                numbers[node] = self.operands + path.len() - 1;
            } else if node >= self.operands {
                stack.extend([(node, true), (b, false), (a, false)]);
            }
        }
        path
    }
}

/// Improves `start`. `allowance` gives the steps that a job of so many flops is worth, where a step
/// is one move on one word of labels. Returns the order and its flops, unless it is interrupted.
pub fn improve(
    network: &Network<'_>,
    start: &Path,
    allowance: impl Fn(f64) -> f64,
    interrupt: &Interrupt,
) -> Option<(Path, f64)> {
    /// A move's fixed cost, in steps.
    const STEPS_PER_MOVE: usize = 8;
    /// The longest run takes this share of the allowance: luck matters as much as length.
    const LONGEST_SHARE: f64 = 1.0 / 6.0;
    let words = &Words::new(network);
    let mut best = Tree::new(network, words, start);
    let steps_per_round = (STAGES * start.len() * (best.width + STEPS_PER_MOVE)) as f64;
    let (rng, joined) = (&mut fastrand::Rng::with_seed(0), &mut vec![0; best.width]);
    let (mut least, mut spent, mut sweeps) = (best.cost(), 0.0, 1.0f64);
    // Short runs first: they soon show whether the job is worth long ones.
    while spent == 0.0 || spent + sweeps * steps_per_round <= allowance(2.0 * least) {
        let mut tree = best.clone();
        for stage in 0..STAGES {
            if interrupt.is_raised() {
                return None;
            }
            let coldness = HOT * (COLD / HOT).powf(stage as f64 / (STAGES - 1) as f64);
            let thresholds = &std::array::from_fn(|i| {
                ((i as f64 + 0.5) / THRESHOLDS as f64).powf(-1.0 / coldness)
            });
            for _ in 0..sweeps as usize {
                tree.sweep(words, thresholds, rng, joined);
            }
            if tree.cost() < least {
                (least, best) = (tree.cost(), tree.clone());
            }
        }
        spent += sweeps * steps_per_round + (16 * STAGES * THRESHOLDS) as f64;
        sweeps = (4.0 * sweeps)
            .min(LONGEST_SHARE * allowance(2.0 * least) / steps_per_round)
            .floor()
            .max(1.0);
    }
    Some((best.path(), 2.0 * least))
}
