//! Finds the permutations of a stage's labels that leave its result as it is, or what that sums.
//!
//! `X·Xᵀ` is symmetric, and so is `t * (2t - tᵀ) / (d + dᵀ)` if `t` is. Seeing that takes algebra: sums and
//! products commute, and summed labels can be renamed. Rather than bring expressions to a normal form, this
//! file *evaluates* them, in the integers modulo a large prime:
//!
//! | What | Its fingerprint |
//! |---|---|
//! | A label | A pseudo-random number |
//! | An element of an array | A hash of the array and its labels' numbers |
//! | `a + b`, `a * b` | The sum or the product of theirs |
//! | `-a`, a constant, `exp(a)`, a sum over labels | A hash, so that nothing ever cancels |
//!
//! Two expressions that differ as polynomials in those hashes have the same fingerprint with a chance of
//! about 2⁻⁶⁰. Two that are equal differ in floats only as the order of their roundings does.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use einstream_tensor::{
    Binary, Dims, IndexMap, Op, Operation, Program, Reduction, Triangle, Unary,
};

use crate::orbits::Permutation;
use crate::term::{Label, Load, Step, Term, TermKind};

const PRIME: u64 = (1 << 61) - 1;

/// Labels with more permutations than this are taken to have no symmetry. Six equal ones have as many.
const MAX_PERMUTATIONS: usize = 720;

/// The labels that an inner step sums are tried in every order, if there are at most this many orders.
const MAX_RENAMINGS: usize = 6;

/// The most terms that are evaluated for one stage, which is some tens of milliseconds.
const MAX_EVALUATIONS: usize = 40_000;

/// Evaluates the terms of one tree.
pub struct Fingerprints<'a> {
    terms: &'a [Term],
    extents: &'a [usize],
    classes: &'a [usize],
    /// By term: the longest way down to a load. Summed labels get their numbers from it, so that a sum's
    /// never meet those of a sum around it.
    heights: Vec<usize>,
    /// By class, and the numbers of the labels.
    known: HashMap<(usize, Dims<u64>), u64>,
}

impl<'a> Fingerprints<'a> {
    pub fn new(terms: &'a [Term], extents: &'a [usize], classes: &'a [usize]) -> Self {
        let mut heights: Vec<usize> = Vec::with_capacity(terms.len());
        for term in terms {
            let below = term.inputs().iter().map(|&input| heights[input]).max().unwrap_or(0);
            heights.push(below + usize::from(!term.reduced().is_empty()));
        }
        Self { terms, extents, classes, heights, known: HashMap::new() }
    }

    /// The permutations of its labels that leave the last term as it is. The first is the identity.
    pub fn symmetries_of_result(&mut self) -> Vec<Permutation> {
        let result = self.terms.len() - 1;
        self.symmetries(&self.terms[result].labels, |this, numbers| this.of_term(result, numbers))
    }

    /// The permutations of the labels that it reduces, which leave what it reduces as it is.
    pub fn symmetries_of_summand(&mut self) -> Vec<Permutation> {
        let result = &self.terms[self.terms.len() - 1];
        let step = result.as_step().expect("a stage ends in a step");
        // A term that stands for others is taken so many times, which a product or a summary cannot do.
        if result.summary().is_some() || step.reduction() == Some(Reduction::Product) {
            return vec![Permutation::default()];
        }
        self.symmetries(&step.reduced, |this, numbers| this.of_summand(step, numbers))
    }

    fn symmetries(
        &mut self,
        labels: &[Label],
        evaluate: impl Fn(&mut Self, &mut [u64]) -> u64,
    ) -> Vec<Permutation> {
        let mut plain = None;
        let mut symmetries = Vec::new();
        for images in orders(labels, self.extents, MAX_PERMUTATIONS) {
            let permutation = Permutation::new(labels, &images);
            let number = |label| hash(("free", permutation.of(label)));
            let mut numbers: Vec<u64> = (0..self.extents.len()).map(number).collect();
            let fingerprint = evaluate(self, &mut numbers);
            if fingerprint == *plain.get_or_insert(fingerprint) {
                symmetries.push(permutation);
            }
            if self.known.len() > MAX_EVALUATIONS {
                // Those so far need not be a group.
                symmetries.truncate(1);
                break;
            }
        }
        symmetries
    }

    /// `numbers` has one for each label. Those of labels that are summed below are overwritten.
    fn of_term(&mut self, at: usize, numbers: &mut [u64]) -> u64 {
        let term = &self.terms[at];
        let key = (self.classes[at], term.labels.iter().map(|&label| numbers[label]).collect());
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        let fingerprint = match &term.kind {
            TermKind::Load(load) => of_load(load, numbers),
            TermKind::Step(_) if term.summary().is_some() => hash(&key),
            TermKind::Step(step) => self.of_step(at, step, numbers),
        };
        // Storing in a narrow type rounds.
        let is_rounded = term.dtype != term.dtype.arithmetic();
        let fingerprint = if is_rounded { hash((term.dtype, fingerprint)) } else { fingerprint };
        self.known.insert(key, fingerprint);
        fingerprint
    }

    fn of_step(&mut self, at: usize, step: &Step, numbers: &mut [u64]) -> u64 {
        let mut reduced = step.reduced.clone();
        reduced.sort_by_key(|&label| self.extents[label]);
        let mut value = 0;
        for order in orders(&reduced, self.extents, MAX_RENAMINGS) {
            for (position, &label) in order.iter().enumerate() {
                numbers[label] = hash((self.heights[at], position, self.extents[label]));
            }
            let summand = self.of_summand(step, numbers);
            value = if reduced.is_empty() {
                summand
            } else {
                add(value, hash((step.reduction(), summand)))
            };
        }
        match &step.operation {
            Operation::Product { finish: Some(finish), .. } => {
                self.of_program(finish, step, value, numbers)
            }
            _ => value,
        }
    }

    fn of_summand(&mut self, step: &Step, numbers: &mut [u64]) -> u64 {
        match &step.operation {
            Operation::Sweep { program, .. } | Operation::Summary { program, .. } => {
                self.of_program(program, step, 0, numbers)
            }
            Operation::Product { left, right, .. } => {
                let left = self.of_program(left, step, 0, numbers);
                multiply(left, self.of_program(right, step, 0, numbers))
            }
        }
    }

    /// `sum` is the input after the step's last.
    fn of_program(&mut self, program: &Program, step: &Step, sum: u64, numbers: &mut [u64]) -> u64 {
        let minus = hash("minus");
        let mut values: Vec<u64> = Vec::with_capacity(program.instructions.len());
        for instruction in &program.instructions {
            let dtype = instruction.dtype;
            values.push(match instruction.op {
                Op::Input(input) => {
                    step.inputs.get(input).map_or(sum, |&at| self.of_term(at, numbers))
                }
                Op::Constant(number) => hash((number, dtype)),
                Op::Cast(a, to) => hash((to, dtype, values[a])),
                Op::Unary(Unary::Negate, a) => multiply(minus, values[a]),
                Op::Unary(function, a) => hash((function, dtype, values[a])),
                Op::Binary(Binary::Add, a, b) => add(values[a], values[b]),
                Op::Binary(Binary::Subtract, a, b) => add(values[a], multiply(minus, values[b])),
                Op::Binary(Binary::Multiply, a, b) => multiply(values[a], values[b]),
                Op::Binary(function, a, b) => hash((function, dtype, values[a], values[b])),
                Op::Ternary(function, arguments) => {
                    hash((function, dtype, arguments.map(|at| values[at])))
                }
            });
        }
        values[values.len() - 1]
    }
}

/// Follows an element's indices through the views to the array. A symmetric pair forgets their order.
fn of_load(load: &Load, numbers: &[u64]) -> u64 {
    let mut indices: Vec<u64> =
        load.axes.iter().map(|axis| axis.map_or(0, |label| numbers[label])).collect();
    let mut views = &load.views[..];
    while let Some((view, inner_views)) = views.split_last() {
        match view {
            IndexMap::Slice(strides) => {
                for (index, stride) in indices.iter_mut().zip(strides) {
                    *index = hash((*index, stride));
                }
            }
            &IndexMap::UnpackTril(axis, Triangle::Symmetric) => {
                let other = indices.remove(axis + 1);
                indices[axis] = hash((indices[axis].min(other), indices[axis].max(other)));
            }
            _ => break,
        }
        views = inner_views;
    }
    hash((load.array, views, indices))
}

/// The orders of `labels` in which each takes the place of one with its extent, their own order first. If
/// there are more than `limit`, that is the only one.
fn orders(labels: &[Label], extents: &[usize], limit: usize) -> Vec<Dims<Label>> {
    let mut orders = vec![Dims::from(labels)];
    for last in 1..labels.len() {
        let count = orders.len();
        for earlier in (0..last).filter(|&at| extents[labels[at]] == extents[labels[last]]) {
            for known in 0..count {
                let mut order = orders[known].clone();
                order.swap(earlier, last);
                orders.push(order);
            }
        }
        if orders.len() > limit {
            orders.truncate(1);
            break;
        }
    }
    orders
}

fn hash(value: impl Hash) -> u64 {
    // Its keys are fixed, so plans repeat.
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() % PRIME
}

fn add(a: u64, b: u64) -> u64 {
    (a + b) % PRIME
}

fn multiply(a: u64, b: u64) -> u64 {
    (u128::from(a) * u128::from(b) % u128::from(PRIME)) as u64
}
