//! The forest: all the terms of a job, after lowering and before they are cut into stages.

use einstream_tensor::{ArrayInfo, Dims, IndexMap};

use crate::order::{Path, Slices};
use crate::plan::ArrayId;
use crate::term::{Label, Term, points};

/// A term that is computed whole into an array.
#[derive(Clone, Debug)]
pub struct Root {
    /// Its position in the forest.
    pub term: usize,
    /// The array.
    pub target: ArrayId,
    /// What it is like, as far as that is known before it has a place.
    pub stored: ArrayInfo,
    /// The views through which it is written, the innermost first. Each unpacks a triangle.
    pub views: Vec<IndexMap>,
    /// The label on each axis of the outermost view.
    pub axes: Dims<Option<Label>>,
}

/// All the terms of a graph, with the labels that they share.
#[derive(Clone, Debug, Default)]
pub struct Forest {
    /// The terms, each after its inputs. A term may have several readers, or none: lowering changes
    /// a step by adding a changed copy. Only what a root reaches is ever computed.
    pub terms: Vec<Term>,
    /// By label: its extent.
    pub extents: Vec<usize>,
    /// By label: the letter that the user gave it.
    pub letters: Vec<Option<char>>,
    /// The temporaries that lowering needs, by number; then the results. An empty result has no root.
    pub roots: Vec<Root>,
    /// By term: the first of its [class](crate::classes).
    pub classes: Vec<usize>,
    /// The class of the largest product that is computed for several readers. Riders may share its tiles.
    pub ridden_class: Option<usize>,
    /// The order of the einsum that was lowered last.
    pub path: Path,
    /// Those that the orders of its einsums were found for.
    pub slices: Slices,
}

impl Forest {
    /// The number of points that `labels` span.
    pub fn len_of<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> f64 {
        points(labels, &self.extents)
    }

    /// Whether the term at `at` is of the [ridden class](Self::ridden_class).
    pub fn is_ridden(&self, at: usize) -> bool {
        self.ridden_class == Some(self.classes[at])
    }

    /// The size of all of the term at `at`.
    pub fn bytes_of(&self, at: usize) -> f64 {
        let term = &self.terms[at];
        self.len_of(&term.labels) * term.dtype.size() as f64
    }

    /// By term: how many times it would be in the trees of the roots, were no term stored.
    pub fn occurrences(&self) -> Vec<usize> {
        let mut counts = vec![0usize; self.terms.len()];
        for root in &self.roots {
            counts[root.term] += 1;
        }
        for (at, term) in self.terms.iter().enumerate().rev() {
            for &input in term.inputs() {
                counts[input] = counts[input].saturating_add(counts[at]);
            }
        }
        counts
    }

    /// Adds a term on earlier ones, and returns its position.
    pub fn add_term(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// Makes a new label.
    pub fn add_label(&mut self, extent: usize, letter: Option<char>) -> Label {
        self.extents.push(extent);
        self.letters.push(letter);
        self.extents.len() - 1
    }
}
