//! Rewrites: functions from graphs to graphs. They see no data and have no effects.
//!
//! | File | From a job's graph it makes |
//! |---|---|
//! | `derived.rs` | A box of it, its norm, its difference from another, and the like |
//! | `reference.rs` | The exact result, and the magnitude that its rounding errors are proportional to |
//! | `norm_bounds.rs` | No graph, but a cheap bound on that magnitude, for sums and products |
//! | `enclosing/` | The same job with side results, from which the error of any job is bounded |
//! | `terms.rs`, `probe.rs` | Its product with random vectors, which checks a result cheaply |
//! | `screening.rs` | No graph, but a bound on what leaving out small tiles does to it |
//! | `size.rs` | The array whose absolute values or norms it takes |
//! | `gradient.rs` | The gradients of an einsum |
//! | `shards.rs` | The part of it that each process computes |
//!
//! All of them work in the same way, with the builder of `builder.rs`: copy the given graphs in, add
//! nodes, and take out what one node depends on. `naive.rs` evaluates graphs for the tests.
//!
//! # Sources
//!
//! A graph knows its sources only by number, and the caller holds the arrays. A rewrite may drop
//! sources, meet them in another order, or ask for new ones, so it returns a [`Rewritten`], which says
//! where each of its sources comes from.

mod builder;
mod derived;
mod enclosing;
mod gradient;
#[cfg(test)]
mod naive;
mod norm_bounds;
mod probe;
mod reference;
mod screening;
mod shards;
mod size;
mod terms;

pub use derived::{astype, difference, least, norm, slice, sum_of_squares, widened, with_number};
pub use enclosing::{
    Enclosing, Evidence, Outlook, ProductError, Roundings, Witness, in_own_types, root_of_squares,
    rounds_only_its_result,
};
pub use gradient::{Gradient, Ones, gradients};
pub use norm_bounds::{NormBounds, NormRead};
pub use probe::Probe;
pub use reference::Reference;
pub use screening::{MAX_SCREENED_SHARE, Sensitivity, lone_factors, screenable_sources};
pub use shards::Shards;
pub use size::Size;

use crate::Graph;

/// The graph that a rewrite made, and where its sources come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewritten {
    /// The new graph.
    pub graph: Graph,
    /// For each of its sources, a position among those that the rewrite was *offered*: the sources of
    /// each graph that it was given, in turn, and then any new ones that it asks for.
    ///
    /// If `a` has the sources `[x, y]` and `b` has `[z]`, `difference(a, b)` is offered `[x, y, z]`.
    pub origins: Vec<usize>,
}

impl Rewritten {
    /// The sources of the new graph, by number, out of those that the rewrite was offered.
    pub fn pick<S: Clone>(&self, offered: &[S]) -> Vec<S> {
        self.origins.iter().map(|&origin| offered[origin].clone()).collect()
    }
}
