//! One stage's terms, taken out of the forest as a tree with labels of its own.

use std::collections::HashMap;

use einstream_tensor::{Dims, Program};

use super::outline::Outline;
use crate::classes::classes;
use crate::forest::{Forest, Root};
use crate::plan::{ArrayId, Rider};
use crate::request::Request;
use crate::term::{Label, Load, Step, Term, TermKind, viewed};
use crate::tiling::Tree;

/// A tree, and where its terms and labels came from.
pub struct Extracted {
    pub tree: Tree,
    /// By term of the tree: its position in the forest.
    pub forest_terms: Vec<usize>,
    /// By label of the tree: the forest's label.
    pub forest_labels: Vec<Label>,
}

/// The tree of the outline's stage of this number: the terms below its root, down to those that are
/// stored; and before them those of its riders.
pub fn extract(forest: &Forest, outline: &Outline, stage: usize, request: &Request) -> Extracted {
    let goal = &outline.goals[stage];
    let root = &goal.root;
    let copy = |root: &Root| {
        let mut copier = Copier { forest, outline, terms: Vec::new(), forest_terms: Vec::new() };
        copier.copy_tree(root.term);
        copier
    };
    let mut host = copy(root);
    let mut target_axes = root.axes.clone();
    let mut forest_labels = Vec::new();
    let numbers =
        renumber_labels(&mut host.terms, &mut target_axes, &HashMap::new(), &mut forest_labels);

    let mut all = Copier { forest, outline, terms: Vec::new(), forest_terms: Vec::new() };
    let mut riders = Vec::new();
    for rider_root in &goal.riders {
        let mut rider = copy(rider_root);
        let mut axes = rider_root.axes.clone();
        let mut shared = shared_labels(forest, &host.forest_terms, &rider.forest_terms);
        shared.values_mut().for_each(|label| *label = numbers[label]);
        renumber_labels(&mut rider.terms, &mut axes, &shared, &mut forest_labels);
        all.append(rider);
        riders.push(Rider { term: all.terms.len() - 1, target: rider_root.target, axes });
    }
    all.append(host);
    let Copier { terms, forest_terms, .. } = all;

    let extents: Vec<usize> = forest_labels.iter().map(|&label| forest.extents[label]).collect();
    let stored = match root.target {
        ArrayId::Temporary(number) => &outline.temporaries[number].info,
        ArrayId::Output | ArrayId::SideOutput(_) | ArrayId::Source(_) => &root.stored,
    };
    let is_literal = request.restrictions.is_literal;
    let tree = Tree {
        classes: if is_literal { (0..terms.len()).collect() } else { classes(&terms, &extents) },
        terms,
        extents,
        target: viewed(stored, &root.views),
        packed_target: (!root.views.is_empty()).then(|| stored.clone()),
        target_views: root.views.clone(),
        target_axes,
        riders,
        is_literal,
    };
    Extracted { tree, forest_terms, forest_labels }
}

/// The labels of a rider that become the host's, each with the host's. Both are given as the positions of
/// their terms in the forest.
///
/// They are those of the ridden product, or else of the largest load that both have, as far as they are in the nests of both results.
fn shared_labels(forest: &Forest, host: &[usize], rider: &[usize]) -> HashMap<Label, Label> {
    let is_in_nest = |tree: &[usize], label: &Label| {
        forest.terms[tree[tree.len() - 1]].nest_labels().any(|known| known == label)
    };
    let mut best = HashMap::new();
    let mut best_rank = (false, 0.0, 0.0);
    for &load in
        rider.iter().filter(|&&at| forest.terms[at].as_load().is_some() || forest.is_ridden(at))
    {
        for &other in host.iter().filter(|&&at| forest.classes[at] == forest.classes[load]) {
            let pairs = forest.terms[load].labels.iter().zip(&forest.terms[other].labels);
            let shared: HashMap<Label, Label> = pairs
                .filter(|(a, b)| is_in_nest(rider, a) && is_in_nest(host, b))
                .map(|(&a, &b)| (a, b))
                .collect();
            let shared_len = forest.len_of(
                forest.terms[load].labels.iter().filter(|label| shared.contains_key(label)),
            );
            let rank = (forest.is_ridden(load), forest.bytes_of(load), shared_len);
            if rank > best_rank {
                best = shared;
                best_rank = rank;
            }
        }
    }
    best
}

/// Copies terms from the forest, each after its inputs.
struct Copier<'a> {
    forest: &'a Forest,
    outline: &'a Outline,
    terms: Vec<Term>,
    forest_terms: Vec<usize>,
}

/// A term of the forest that waits for its inputs to be copied.
struct Waiting {
    at: usize,
    /// The positions of the copies so far.
    inputs: Dims<usize>,
}

impl Copier<'_> {
    /// The stack is explicit because a chain may have thousands of terms.
    fn copy_tree(&mut self, root: usize) {
        let mut stack = vec![Waiting { at: root, inputs: Dims::new() }];
        while let Some(Waiting { at, inputs }) = stack.pop() {
            let term = &self.forest.terms[at];
            // A cut at the root is the temporary that this very stage writes.
            let cut_number = if at == root { None } else { self.outline.cut_numbers[at] };
            let copy = if let Some(number) = cut_number {
                self.load_of_cut(term, number)
            } else if let Some(&next_input) = term.inputs().get(inputs.len()) {
                stack.push(Waiting { at, inputs });
                stack.push(Waiting { at: next_input, inputs: Dims::new() });
                continue;
            } else {
                self.copy_term(term, inputs)
            };
            if let Some(reader) = stack.last_mut() {
                reader.inputs.push(self.terms.len());
            }
            self.push(copy, at);
        }

        // A stage ends in a step. So a load that is cut, to rechunk a file, gets one that copies it.
        let root_term = &self.forest.terms[root];
        if root_term.as_load().is_some() {
            let program = Program::input(0, root_term.dtype.arithmetic());
            self.push(with_step(root_term, Step::element_wise(program, [0][..].into())), root);
        }
    }

    /// Adds the terms of `other` after its own.
    fn append(&mut self, mut other: Self) {
        for term in &mut other.terms {
            if let TermKind::Step(step) = &mut term.kind {
                step.inputs.iter_mut().for_each(|input| *input += self.terms.len());
            }
        }
        self.terms.append(&mut other.terms);
        self.forest_terms.append(&mut other.forest_terms);
    }

    fn push(&mut self, term: Term, forest_term: usize) {
        self.terms.push(term);
        self.forest_terms.push(forest_term);
    }

    /// The load that stands for `term`, which an earlier stage stored in the temporary `number`.
    fn load_of_cut(&self, term: &Term, number: usize) -> Term {
        let axes = term.labels.iter().copied().map(Some).collect();
        let stored = &self.outline.temporaries[number].info;
        Term::load(Load::new(ArrayId::Temporary(number), stored, Vec::new(), axes))
    }

    /// `term`, reading the copies at `inputs`.
    fn copy_term(&self, term: &Term, inputs: Dims<usize>) -> Term {
        match &term.kind {
            TermKind::Step(step) => {
                let operation = step.operation.clone();
                with_step(term, Step { operation, inputs, reduced: step.reduced.clone() })
            }
            TermKind::Load(load) => {
                let ArrayId::Temporary(number) = load.array else { return term.clone() };
                // Lowering did not know where this temporary is kept, nor in what chunks.
                let stored = &self.outline.temporaries[number].info;
                Term::load(Load::new(load.array, stored, load.views.clone(), load.axes.clone()))
            }
        }
    }
}

/// The term with the type and the labels of `like` that `step` computes.
fn with_step(like: &Term, step: Step) -> Term {
    Term { kind: TermKind::Step(step), dtype: like.dtype, labels: like.labels.clone() }
}

/// Gives the labels new numbers, so that tables by label are no longer than the stage needs. Those that are
/// `given` have theirs. The others follow `old_labels` in their old order, and are added to it. Returns the
/// new label for each old one.
fn renumber_labels(
    terms: &mut [Term],
    target_axes: &mut [Option<Label>],
    given: &HashMap<Label, Label>,
    old_labels: &mut Vec<Label>,
) -> HashMap<Label, Label> {
    let mut new_labels: Vec<Label> = terms.iter().flat_map(Term::nest_labels).copied().collect();
    new_labels.sort_unstable();
    new_labels.dedup();
    new_labels.retain(|label| !given.contains_key(label));
    let mut numbers = given.clone();
    numbers.extend(new_labels.iter().copied().zip(old_labels.len()..));
    old_labels.extend(new_labels);
    let renumber = |label: &mut Label| *label = numbers[label];
    for term in terms {
        term.labels.iter_mut().for_each(renumber);
        match &mut term.kind {
            TermKind::Load(load) => load.axes.iter_mut().flatten().for_each(renumber),
            TermKind::Step(step) => step.reduced.iter_mut().for_each(renumber),
        }
    }
    target_axes.iter_mut().flatten().for_each(renumber);
    numbers
}
