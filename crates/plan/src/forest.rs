//! The forest: all the terms of a job, after lowering and before they are cut into stages.

use einstream_tensor::Dims;

use crate::term::{Label, Term, points};

/// A term that is computed whole into an array.
#[derive(Clone, Debug)]
pub struct Root {
    /// Its position in the forest.
    pub term: usize,
    /// The label on each axis of the array.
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
    /// The temporaries that lowering needs, by number; then the result. An empty result has no root.
    pub roots: Vec<Root>,
}

impl Forest {
    /// The number of points that `labels` span.
    pub fn len_of<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> f64 {
        points(labels, &self.extents)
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
