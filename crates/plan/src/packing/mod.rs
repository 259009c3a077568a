//! Other forms of a graph whose einsums read or write packed triangles. The planner compares their plans.
//!
//! Below, `P` is the packed index of the pair `pq`, and X is stored as `X[P, …]`.
//!
//! | Rule | From | To | File |
//! |---|---|---|---|
//! | Pack early | `pack(pqc,cd->pqd)` | `Pc,cd->Pd` | `keep` |
//! | Stay packed | `pqr,rj,pi->iqj` | `Pr,rj->Pj`, unpacked, and then the rest | `keep` |
//! | Fold | `pqr,pq->r` | `Pr,P->r`, with the other factor plus its transpose, packed | `keep` |
//! | Halve | `pq,q->p` | `pq,q->p` and `qp,q->p` of the lower half, which read the same tiles | `halve` |
//!
//! `einsum` has the form that the rules work on, in which the views that pack and unpack are part of the
//! subscripts.

mod einsum;
mod halve;
mod keep;

use einstream_tensor::{Dims, IndexMap};

use crate::graph::{Graph, Node, NodeId, NodeKind};
use einsum::Einsum;

/// Which rules are applied. All pack early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Strategy {
    /// Fold and stay packed, an operand's first pair before its last.
    KeepFirst,
    /// The same, from the last pair.
    KeepLast,
    /// Halve all pairs but the last.
    Halve,
    /// Halve the pairs of pairs, and then go on as `KeepFirst` does.
    HalveOuter,
}

/// Builds one form of a graph.
struct Rewriter {
    graph: Graph,
    strategy: Strategy,
}

/// The forms of `graph` that differ from it, and from each other.
pub fn forms(graph: &Graph) -> Vec<Graph> {
    let is_triangular =
        |(node, _): &(Node, _)| matches!(&node.kind, NodeKind::View(view) if view.is_triangular());
    if !graph.nodes().iter().any(is_triangular) {
        return Vec::new();
    }
    let mut forms = vec![graph.without_duplicates()];
    for strategy in [Strategy::KeepFirst, Strategy::KeepLast, Strategy::Halve, Strategy::HalveOuter]
    {
        let form = rewritten(&forms[0], strategy).without_duplicates();
        if !forms.contains(&form) {
            forms.push(form);
        }
    }
    forms.split_off(1)
}

fn rewritten(graph: &Graph, strategy: Strategy) -> Graph {
    let uses = graph.uses();
    let mut rewriter = Rewriter { graph: graph.emptied(), strategy };
    // By node: its copy, and its new form. An einsum is taken apart as its copy, with the packings on it.
    let mut copies: Vec<NodeId> = Vec::with_capacity(uses.len());
    let mut moved: Vec<NodeId> = Vec::with_capacity(uses.len());
    for (node, arguments) in graph.nodes() {
        let packs =
            matches!(node.kind, NodeKind::View(IndexMap::PackTril(..))) && uses[arguments[0]] == 1;
        let new_arguments: Dims<NodeId> = arguments.iter().map(|&id| moved[id]).collect();
        let copy = rewriter.graph.add(node.clone(), new_arguments);
        let whole = if packs {
            rewriter.graph.add(node.clone(), [copies[arguments[0]]][..].into())
        } else {
            copy
        };
        let is_own = packs || matches!(node.kind, NodeKind::Contract(..));
        let einsum =
            Einsum::of(&rewriter.graph, whole).filter(|einsum| is_own && einsum.has_pairs());
        copies.push(if einsum.is_some() { whole } else { copy });
        moved.push(einsum.map_or(copy, |einsum| rewriter.add_best(einsum)));
    }
    rewriter.graph.take_results(graph, &moved);
    rewriter.graph
}

impl Rewriter {
    /// Adds `einsum` in the form that the strategy gives it.
    fn add_best(&mut self, mut einsum: Einsum) -> NodeId {
        while self.pack_early(&mut einsum) {}
        let rewritten = match self.strategy {
            Strategy::Halve => self.add_halved(&einsum),
            Strategy::HalveOuter => {
                self.add_halved(&einsum).or_else(|| self.add_kept_packed(&einsum))
            }
            Strategy::KeepFirst | Strategy::KeepLast => self.add_kept_packed(&einsum),
        };
        rewritten.unwrap_or_else(|| einsum.add_to(&mut self.graph))
    }
}
