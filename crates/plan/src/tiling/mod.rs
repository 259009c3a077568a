//! Tiles for one stage: a model of memory and time, and a search over it.
//!
//! The only free choices are the extent of a tile along each label, whether the result is written
//! behind, whether it goes by orbits, and the lanes. Everything else follows from those:
//!
//! | File | Works out |
//! |---|---|
//! | `placement` | the loops, and each term's buffers and repeats |
//! | `groups`, `sharing` | the orbits, and which terms share tiles |
//! | `memory` | the most bytes that those buffers hold at one time |
//! | `sparsity` | how much work is left out for tiles of zeros |
//! | `parallel` | how many threads each kind of work keeps busy, and which lanes are worth trying |
//! | `transfer`, `triangles` | the cost of one pass over an array, plain or packed |
//! | `step_cost` | the cost of a step's arithmetic and memory traffic |
//! | `model` | the sum of all that |
//!
//! `search` looks for the fastest tiling that fits, among the extents that `choices` offers. If memory
//! is then tight, `reuse` lets steps share buffers.
//!
//! # The example
//!
//! The docs of these files follow one job: `C = einsum("ik,jk->ij", A, B)`, where each is a
//! row-major file of 1000 × 1000 `f64`, or 8 MB. The tiles are 500 along `i`, 250 along `j`, and
//! all 1000 along `k`. That gives these loops:
//!
//! ```text
//! for each of 2 tiles of i:
//!     read A[i, :]                4 MB, kept through the loop over j
//!     for each of 4 tiles of j:
//!         read B[j, :]            2 MB, while the next is read ahead
//!         C[i, j] = A · Bᵀ        1 MB
//!         write C[i, j]
//! ```

mod choices;
mod groups;
mod memory;
mod model;
mod parallel;
mod placement;
mod reuse;
mod search;
mod sharing;
mod sparsity;
mod step_cost;
mod transfer;
mod triangles;

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Operation};

#[cfg(test)]
pub use model::Estimate;
pub use model::Model;
pub use parallel::IoThreads;
pub use reuse::match_sizes;
pub use search::{least_bytes, optimise};
pub use transfer::MIN_PART_BYTES;

use crate::lanes::Lanes;
use crate::plan::Rider;
use crate::term::{Label, Load, Term};

/// A stage before it has tiles.
#[derive(Clone, Debug)]
pub struct Tree {
    /// The terms, each after its inputs and read by one other. The last is the result, and is a step.
    pub terms: Vec<Term>,
    /// By label: its extent. Labels are numbered from zero.
    pub extents: Vec<usize>,
    /// By term: the first of its [class](crate::classes).
    pub classes: Vec<usize>,
    /// The array that is written, as its views show it.
    pub target: ArrayInfo,
    /// The array itself, if it has views.
    pub packed_target: Option<ArrayInfo>,
    /// Those views, the innermost first.
    pub target_views: Vec<IndexMap>,
    /// The label on each of the target's axes.
    pub target_axes: Dims<Option<Label>>,
    pub riders: Vec<Rider>,
    /// Whether each term must have tiles of its own.
    pub is_literal: bool,
}

impl Tree {
    /// The position of the term that is written to the target.
    pub fn result(&self) -> usize {
        self.terms.len() - 1
    }

    /// Whether the term at `at` is a product of two terms of one class that differ in one label, and nothing
    /// else.
    pub fn is_own_transpose(&self, at: usize) -> bool {
        let term = &self.terms[at];
        let Some(Operation::Product { left, right, finish: None, .. }) = term.operation() else {
            return false;
        };
        let (Some(left), Some(right)) = (left.as_input(), right.as_input()) else { return false };
        let [a, b] = [left, right].map(|input| term.inputs()[input]);
        let differences =
            self.terms[a].labels.iter().zip(&self.terms[b].labels).filter(|(x, y)| x != y);
        self.classes[a] == self.classes[b]
            && self.terms[a].dtype == term.dtype
            && differences.count() == 1
    }

    fn loads(&self) -> impl Iterator<Item = &Load> {
        self.terms.iter().filter_map(Term::as_load)
    }
}

/// The choices that the search makes.
#[derive(Clone, Debug, PartialEq)]
pub struct Tiling {
    /// By label: the extent of a tile.
    pub tiles: Vec<usize>,
    /// Whether a unit is written while the next is computed, which takes a second buffer.
    pub writes_behind: bool,
    /// Whether the loops go by the orbits that these tiles allow.
    pub uses_orbits: bool,
    /// The executors, each of which has tiles of its own.
    pub lanes: Lanes,
}

impl Tiling {
    /// These tiles, on one lane with all `threads`.
    pub fn plain(tiles: Vec<usize>, threads: usize) -> Self {
        Self { tiles, writes_behind: false, uses_orbits: false, lanes: Lanes::single(threads) }
    }

    /// The tiling without loops: every term is one tile.
    pub fn whole(tree: &Tree, threads: usize) -> Self {
        Self::plain(tree.extents.clone(), threads)
    }
}

/// A tree's labels, cut into tiles.
#[derive(Clone, Copy)]
struct Grid<'a> {
    /// By label.
    extents: &'a [usize],
    /// By label: the extent of every tile but the last, which may be shorter.
    tiles: &'a [usize],
}

impl Grid<'_> {
    /// Whether a label has several tiles, and so a loop.
    fn is_tiled(&self, label: Label) -> bool {
        self.tiles[label] < self.extents[label]
    }

    fn tile_count(&self, label: Label) -> f64 {
        self.extents[label].div_ceil(self.tiles[label]) as f64
    }

    /// The turns of a nest of loops over `labels`.
    fn turns<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> f64 {
        labels.into_iter().map(|&label| self.tile_count(label)).product()
    }

    /// A label's extent in the average tile.
    fn mean_extent(&self, label: Label) -> f64 {
        self.extents[label] as f64 / self.tile_count(label)
    }

    /// The points in the average tile over `labels`.
    fn mean_points(&self, labels: &[Label]) -> f64 {
        labels.iter().map(|&label| self.mean_extent(label)).product()
    }

    /// The extent of a tile along an array's axis, which may have no label.
    fn tile_along(&self, axis: Option<Label>) -> usize {
        axis.map_or(1, |label| self.tiles[label])
    }
}
