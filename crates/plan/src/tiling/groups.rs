//! The permutations of a tree's labels that are worth following. Which of them a tiling can follow depends
//! on its tiles: a label can take another's place only if their tiles are equal.

use einstream_tensor::Medium;

use super::Tree;
use crate::orbits::{Orbits, Permutation, generated_group};
use crate::symmetry::Fingerprints;
use crate::term::{Label, Term};

/// The largest tree whose symmetries are looked for. It also bounds the recursion of that search.
const MAX_TERMS: usize = 600;

/// Something for the units of a stage, and for the turns of their sums.
#[derive(Clone, Debug, Default)]
pub struct ByNest<T> {
    pub units: T,
    pub turns: T,
}

/// The permutations of the labels that a result keeps, or of those that it reduces.
#[derive(Default)]
pub struct Group {
    /// Those under which one tile stands for another.
    symmetries: Vec<Permutation>,
    /// What they generate, together with those that take one term of a class to another.
    all: Vec<Permutation>,
}

impl Group {
    fn new(tree: &Tree, labels: &[Label], symmetries: Vec<Permutation>) -> Self {
        let mut generators = symmetries.clone();
        for (at, term) in tree.terms.iter().enumerate().filter(|&(at, _)| tree.can_share(at)) {
            let first = &tree.terms[tree.classes[at]].labels;
            let permutation = Permutation::new(first, &term.labels);
            let is_closed = term.labels.iter().all(|label| first.contains(label));
            if is_closed && permutation.moves().iter().all(|(label, _)| labels.contains(label)) {
                generators.push(permutation);
            }
        }
        Self { all: generated_group(&generators).unwrap_or_else(|| symmetries.clone()), symmetries }
    }

    /// The orbits of `loops` under these `tiles`.
    pub fn orbits(&self, loops: &[Label], tiles: &[usize]) -> Orbits {
        Orbits::new(&self.all, &self.symmetries, loops, tiles)
    }

    /// Pairs of labels whose tiles must be equal for all of it to be followed.
    pub fn ties(&self) -> impl Iterator<Item = (Label, Label)> {
        self.all.iter().flat_map(Permutation::moves).copied()
    }
}

impl ByNest<Group> {
    pub fn of(tree: &Tree) -> Self {
        // Zeros are skipped in stretches, and riders need every turn: both go through the tiles in order.
        let needs_order = tree.terms.iter().any(Term::is_sparse_load) || !tree.riders.is_empty();
        if needs_order || tree.is_literal || tree.terms.len() > MAX_TERMS {
            return Self::default();
        }
        let result = &tree.terms[tree.result()];
        let mut fingerprints = Fingerprints::new(&tree.terms, &tree.extents, &tree.classes);
        let turns = Group::new(tree, result.reduced(), fingerprints.symmetries_of_summand());
        // A packed target has no place for mirror images, and drops what is above its diagonals already.
        if !tree.target_views.is_empty() {
            return Self { units: Group::default(), turns };
        }
        // Element-wise work is no slower than mirroring it, and users expect its very bits.
        let has_sums = tree.terms.iter().any(|term| !term.reduced().is_empty());
        let symmetries = if has_sums {
            fingerprints.symmetries_of_result()
        } else {
            vec![Permutation::default()]
        };
        Self { units: Group::new(tree, &result.labels, symmetries), turns }
    }
}

impl Tree {
    /// Whether the term at `at` has tiles that another could use. An array in memory needs none.
    pub(super) fn can_share(&self, at: usize) -> bool {
        self.terms[at].as_load().is_none_or(|load| load.info.medium != Medium::Memory)
    }
}
