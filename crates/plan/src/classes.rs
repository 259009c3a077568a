//! Classes: the terms that are equal but for the names of their labels.
//!
//! In `Ppr,ri,Pqs,si->pq` of B, C, B, C, the steps `Ppr,ri->Ppi` and `Pqs,si->Pqi` are of one class. The
//! labels of two members correspond by their position in [`Term::labels`], and their tiles have one layout.
//! So one member's tile can serve as another's, and one temporary for all.

use std::collections::HashMap;

use einstream_tensor::{DType, Dims, IndexMap, Operation, Role};

use crate::plan::ArrayId;
use crate::term::{Label, Term, TermKind};

/// A term with each label replaced by its position in the term's nest.
#[derive(PartialEq, Eq, Hash)]
struct Pattern<'a> {
    dtype: DType,
    /// By position.
    extents: Dims<usize>,
    /// How many of the positions are kept.
    rank: usize,
    kind: PatternKind<'a>,
}

#[derive(PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "patterns live only while classes are found")]
enum PatternKind<'a> {
    Load { array: ArrayId, views: &'a [IndexMap], axes: Dims<Option<usize>> },
    Step { operation: Operation, inputs: Vec<Use> },
}

/// How a step reads an input.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Use {
    class: usize,
    /// By label of the input: its position in the step's nest.
    positions: Dims<usize>,
}

/// By term: the position of the first term of its class.
pub fn classes(terms: &[Term], extents: &[usize]) -> Vec<usize> {
    let mut classes = Vec::with_capacity(terms.len());
    let mut firsts = HashMap::new();
    for (at, term) in terms.iter().enumerate() {
        let pattern = Pattern::of(term, terms, extents, &classes);
        classes.push(*firsts.entry(pattern).or_insert(at));
    }
    classes
}

impl<'a> Pattern<'a> {
    fn of(term: &'a Term, terms: &[Term], extents: &[usize], classes: &[usize]) -> Self {
        let position = |label: &Label| {
            term.nest_labels()
                .position(|known| known == label)
                .expect("a step's nest has its inputs' labels")
        };
        let kind = match &term.kind {
            TermKind::Load(load) => PatternKind::Load {
                array: load.array,
                views: &load.views,
                axes: load.axes.iter().map(|axis| axis.as_ref().map(position)).collect(),
            },
            TermKind::Step(step) => {
                let use_of = |&input: &usize| Use {
                    class: classes[input],
                    positions: terms[input].labels.iter().map(position).collect(),
                };
                let mut inputs: Vec<Use> = step.inputs.iter().map(use_of).collect();
                let mut operation = step.operation.clone();
                order_factors(&mut operation, &mut inputs);
                PatternKind::Step { operation, inputs }
            }
        };
        let extents = term.nest_labels().map(|&label| extents[label]).collect();
        Self { dtype: term.dtype, extents, rank: term.labels.len(), kind }
    }
}

/// Puts the factors of a plain product in a fixed order, so that A·B and B·A have one pattern.
fn order_factors(operation: &mut Operation, inputs: &mut [Use]) {
    if let Operation::Product { left, right, finish: None, roles, .. } = operation
        && (left.as_input(), right.as_input()) == (Some(0), Some(1))
        && inputs[0] > inputs[1]
    {
        inputs.swap(0, 1);
        for role in roles {
            *role = match *role {
                Role::Row => Role::Column,
                Role::Column => Role::Row,
                other => other,
            };
        }
    }
}
