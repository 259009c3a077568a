//! One stage's terms, taken out of the forest.

use einstream_tensor::{ArrayInfo, Dims, Operation, Program, Reduction};

use crate::plan::ArrayId;
use crate::term::{Forest, Label, Load, Root, Step, Term, TermKind};
use crate::tiling::Tree;

/// A tree, and where its terms and labels came from.
pub struct Extracted {
    pub tree: Tree,
    /// By term of the tree: the forest's.
    pub origins: Vec<usize>,
    /// By label of the tree: the forest's.
    pub labels: Vec<Label>,
}

/// The terms below `root`, down to those that are stored. `numbers` has, by term, the temporary
/// that a cut put it in, and `temporaries` describes those.
pub fn extract(
    forest: &Forest,
    root: &Root,
    target: ArrayInfo,
    numbers: &[Option<usize>],
    temporaries: &[ArrayInfo],
) -> Extracted {
    let (mut terms, mut origins) = (Vec::<Term>::new(), Vec::new());
    // Terms in post-order, without recursion: a chain may have thousands.
    let mut stack = vec![(root.term, Dims::<usize>::new())];
    while let Some((at, inputs)) = stack.pop() {
        let stored = numbers[at].filter(|_| !stack.is_empty());
        let term = &forest.terms[at];
        if let Some(&next) = term.inputs().get(inputs.len()).filter(|_| stored.is_none()) {
            stack.extend([(at, inputs), (next, Dims::new())]);
            continue;
        }
        terms.push(match (stored, &term.kind) {
            (Some(number), _) => Term::load(Load {
                array: ArrayId::Temporary(number),
                views: Vec::new(),
                axes: term.labels.iter().copied().map(Some).collect(),
                info: temporaries[number].clone(),
            }),
            (None, TermKind::Step(step)) => {
                Term { kind: TermKind::Step(Step { inputs, ..step.clone() }), ..term.clone() }
            }
            (None, TermKind::Load(load)) => match load.array {
                ArrayId::Temporary(number) => {
                    let info = load
                        .views
                        .iter()
                        .fold(temporaries[number].clone(), |info, view| view.describe(&info));
                    Term::load(Load { info, ..(**load).clone() })
                }
                _ => term.clone(),
            },
        });
        origins.push(at);
        if let Some(parent) = stack.last_mut() {
            parent.1.push(terms.len() - 1);
        }
    }
    // A load that is stored is copied: that is how a badly chunked file is rechunked.
    if let [only] = &terms[..]
        && only.as_load().is_some()
    {
        let program = Program::input(0, only.dtype.arithmetic());
        let operation = Operation::Sweep { program, reduction: Reduction::Sum };
        let step = Step { operation, inputs: [0][..].into(), reduced: Dims::new() };
        terms.push(Term { kind: TermKind::Step(step), ..forest.terms[root.term].clone() });
        origins.push(root.term);
    }

    let mut labels: Vec<Label> =
        terms.iter().flat_map(|t| t.labels.iter().chain(t.reduced())).copied().collect();
    labels.sort_unstable();
    labels.dedup();
    let renumber = |label: &mut Label| *label = labels.partition_point(|known| known < label);
    for term in &mut terms {
        term.labels.iter_mut().for_each(renumber);
        match &mut term.kind {
            TermKind::Load(load) => load.axes.iter_mut().flatten().for_each(renumber),
            TermKind::Step(step) => step.reduced.iter_mut().for_each(renumber),
        }
    }
    let mut target_axes = root.axes.clone();
    target_axes.iter_mut().flatten().for_each(renumber);
    let extents = labels.iter().map(|&label| forest.extents[label]).collect();
    Extracted { tree: Tree { terms, extents, target, target_axes }, origins, labels }
}
