//! The tensors of an einsum in a given order, and what becomes of their labels.

use einstream_plan::{Label, Path, Subscripts};
use einstream_tensor::Dims;

/// A label of this extent fills vectors alone, whatever its role.
const LONG_EXTENT: usize = 16;

/// A label's fate is followed for at most this many steps.
const HORIZON: usize = 16;

/// Two tensors are both large if the labels that they share have this many indices.
const LARGE_SHARED_SPAN: f64 = 4096.0;

/// The tensors are numbered: the operands, then the number 1, and then the result of each step.
pub struct Tree<'a> {
    pub extents: &'a [usize],
    /// The number of the tensor that is 1. A product with it sums the labels that one operand has alone.
    pub one: usize,
    /// By tensor: its distinct labels with an extent over 1. An operand's and the last one's are in the order of
    /// their axes.
    pub labels: Vec<Dims<Label>>,
    /// By tensor: the two that it is the product of, if it is a step's result.
    pub factors: Vec<Option<[usize; 2]>>,
    /// By tensor: the step that reads it.
    readers: Vec<Option<usize>>,
}

/// How long a label can serve as the lanes of vectors. Greater is longer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fate {
    /// The steps that pass before one sums it, or makes a batch of a short one.
    pub steps: usize,
    /// If none does: how far it is from the slowest axis of the einsum's result.
    place_in_output: usize,
}

impl<'a> Tree<'a> {
    /// `output` is in the order of memory, the slowest label first.
    pub fn new(subscripts: &'a Subscripts, output: &[Label], path: &Path) -> Self {
        let Subscripts { inputs, extents, .. } = subscripts;
        let distinct = |labels: &[Label]| -> Dims<Label> {
            let counts =
                |&at: &usize| extents[labels[at]] > 1 && !labels[..at].contains(&labels[at]);
            (0..labels.len()).filter(counts).map(|at| labels[at]).collect()
        };
        let one = inputs.len();
        let labels = inputs.iter().map(|labels| distinct(labels)).chain([Dims::new()]).collect();
        let mut tree = Self {
            extents,
            one,
            labels,
            factors: vec![None; one + 1],
            readers: vec![None; one + 1],
        };
        // By label: the tensors that are left and have it. The output counts as one.
        let mut holders = vec![0usize; extents.len()];
        tree.labels.iter().flatten().chain(output).for_each(|&label| holders[label] += 1);

        // By its number in the path: each tensor's number here.
        let mut numbers: Vec<usize> = (0..one).collect();
        for number in &mut numbers {
            if tree.labels[*number].iter().any(|&label| holders[label] == 1) {
                *number = tree.add_step([*number, one], &mut holders);
            }
        }
        for &(left, right) in path {
            numbers.push(tree.add_step([numbers[left], numbers[right]], &mut holders));
        }
        let root = tree.root();
        tree.labels[root] = distinct(output);
        tree
    }

    fn add_step(&mut self, factors: [usize; 2], holders: &mut [usize]) -> usize {
        let step = self.labels.len();
        let mut labels = Dims::new();
        for factor in factors {
            self.readers[factor] = Some(step);
            for &label in &self.labels[factor] {
                holders[label] -= 1;
                if !labels.contains(&label) {
                    labels.push(label);
                }
            }
        }
        labels.retain(|label| holders[*label] > 0);
        labels.iter().for_each(|&label| holders[label] += 1);
        self.labels.push(labels);
        self.factors.push(Some(factors));
        self.readers.push(None);
        step
    }

    /// The einsum's result.
    pub fn root(&self) -> usize {
        self.labels.len() - 1
    }

    pub fn steps(&self) -> std::ops::Range<usize> {
        self.one + 1..self.labels.len()
    }

    /// The two tensors that `step` multiplies, the larger first.
    pub fn factors_of(&self, step: usize) -> [usize; 2] {
        let [left, right] = self.factors[step].expect("it is a step");
        if self.len(left) >= self.len(right) { [left, right] } else { [right, left] }
    }

    pub fn has(&self, tensor: usize, label: Label) -> bool {
        self.labels[tensor].contains(&label)
    }

    /// The number of indices that `labels` have together.
    pub fn span<'l>(&self, labels: impl IntoIterator<Item = &'l Label>) -> f64 {
        labels.into_iter().map(|&label| self.extents[label] as f64).product()
    }

    pub fn len(&self, tensor: usize) -> f64 {
        self.span(&self.labels[tensor])
    }

    /// The multiply-adds of `step`.
    pub fn points(&self, step: usize) -> f64 {
        let [large, small] = self.factors_of(step);
        self.len(large)
            * self.span(self.labels[small].iter().filter(|&&label| !self.has(large, label)))
    }

    /// The step that reads `tensor`, if it multiplies two large tensors element by element.
    pub fn element_wise_reader(&self, tensor: usize) -> Option<usize> {
        let reader = self.readers[tensor]?;
        let [large, small] = self.factors_of(reader);
        let shared = self.labels[small].iter().filter(|&&label| self.has(large, label));
        let sums_nothing = self.points(reader) == self.len(reader);
        (sums_nothing && self.span(shared) >= LARGE_SHARED_SPAN).then_some(reader)
    }

    /// That of one of `tensor`'s labels.
    pub fn fate(&self, mut tensor: usize, label: Label) -> Fate {
        for steps in 0..HORIZON {
            let Some(reader) = self.readers[tensor] else {
                let place = self.labels[tensor].iter().position(|&other| other == label);
                return Fate { steps: HORIZON, place_in_output: place.unwrap_or(0) };
            };
            let is_in_both =
                self.factors[reader].iter().flatten().all(|&factor| self.has(factor, label));
            if !self.has(reader, label) || (is_in_both && self.extents[label] < LONG_EXTENT) {
                return Fate { steps, place_in_output: 0 };
            }
            tensor = reader;
        }
        Fate { steps: HORIZON, place_in_output: 0 }
    }
}
