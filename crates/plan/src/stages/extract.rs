//! One stage's terms, taken out of the forest as a tree with labels of its own.

use einstream_tensor::{ArrayInfo, Dims, Program};

use super::outline::Outline;
use crate::forest::Forest;
use crate::plan::ArrayId;
use crate::term::{Label, Load, Step, Term, TermKind};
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
/// stored. `output` describes the job's result.
pub fn extract(forest: &Forest, outline: &Outline, stage: usize, output: &ArrayInfo) -> Extracted {
    let goal = &outline.goals[stage];
    let mut copier = Copier { forest, outline, terms: Vec::new(), forest_terms: Vec::new() };
    copier.copy_tree(goal.root.term);
    let Copier { mut terms, forest_terms, .. } = copier;

    let mut target_axes = goal.root.axes.clone();
    let forest_labels = renumber_labels(&mut terms, &mut target_axes);
    let extents = forest_labels.iter().map(|&label| forest.extents[label]).collect();
    let target = match goal.target {
        ArrayId::Temporary(number) => outline.temporaries[number].info.clone(),
        ArrayId::Output | ArrayId::Source(_) => output.clone(),
    };
    Extracted { tree: Tree { terms, extents, target, target_axes }, forest_terms, forest_labels }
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

    fn push(&mut self, term: Term, forest_term: usize) {
        self.terms.push(term);
        self.forest_terms.push(forest_term);
    }

    /// The load that stands for `term`, which an earlier stage stored in the temporary `number`.
    fn load_of_cut(&self, term: &Term, number: usize) -> Term {
        Term::load(Load {
            array: ArrayId::Temporary(number),
            views: Vec::new(),
            axes: term.labels.iter().copied().map(Some).collect(),
            info: self.outline.temporaries[number].info.clone(),
        })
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
                let mut info = self.outline.temporaries[number].info.clone();
                for view in &load.views {
                    info = view.describe(&info);
                }
                Term::load(Load { info, ..Load::clone(load) })
            }
        }
    }
}

/// The term with the type and the labels of `like` that `step` computes.
fn with_step(like: &Term, step: Step) -> Term {
    Term { kind: TermKind::Step(step), dtype: like.dtype, labels: like.labels.clone() }
}

/// Numbers the labels from zero, in their old order, so that tables by label are no longer than the
/// stage needs. Returns the old label for each new one.
fn renumber_labels(terms: &mut [Term], target_axes: &mut [Option<Label>]) -> Vec<Label> {
    let mut old_labels: Vec<Label> = terms.iter().flat_map(Term::nest_labels).copied().collect();
    old_labels.sort_unstable();
    old_labels.dedup();
    let renumber = |label: &mut Label| *label = old_labels.partition_point(|old| old < label);
    for term in terms {
        term.labels.iter_mut().for_each(renumber);
        match &mut term.kind {
            TermKind::Load(load) => load.axes.iter_mut().flatten().for_each(renumber),
            TermKind::Step(step) => step.reduced.iter_mut().for_each(renumber),
        }
    }
    target_axes.iter_mut().flatten().for_each(renumber);
    old_labels
}
