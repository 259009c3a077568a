//! Lowering: from the graph to labelled terms.
//!
//! The walk starts at the result and tells each node which labels its axes have and which of their
//! indices are wanted. So transposes vanish, and slices reach the sources. On the way back, each
//! node returns a *value*: element-wise work on terms that no step has taken in yet.
//!
//! Take `einsum("ik,jk->ij", exp(A.T[:100]), B)`:
//!
//! | Node | Is asked for | Returns |
//! |---|---|---|
//! | einsum | axes `i`, `j` | a product, with `exp` in its left factor |
//! | `exp` | axes `i`, `k` | `exp` of the load |
//! | slice | axes `i`, `k` | the load |
//! | transpose | axes `i` (indices 0..100), `k` | the load |
//! | A | axes `k`, `i` (indices 0..100) | a load of 100 columns, with axes `k`, `i` |
//!
//! With B's load, six nodes have become three terms.
//!
//! Some nodes cannot be computed on the way: an einsum that is needed with two different sets of
//! labels, say, or a computed tensor that is reshaped. Such a node must be stored in a temporary.
//! The walk finds that out late, so it gives up, and starts again with that node as one more root.
//!
//! This file starts the walks, and `walk` goes through the nodes. `load` handles sources and their
//! views, `contract` einsums, and `summary` summaries. `value` has the values, `fuse` gives them to steps, and `sums`
//! chains the products of a sum.

mod contract;
mod fuse;
mod load;
mod summary;
mod sums;
mod value;
mod walk;

use std::collections::HashMap;

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Medium, Picks, Stride, Triangle};

use crate::classes::classes;
use crate::forest::{Forest, Root};
use crate::graph::{Graph, NodeId, NodeKind};
use crate::order::Orders;
use crate::plan::ArrayId;
use crate::request::Request;
use crate::rungs::Rungs;
use crate::term::{Label, Load, viewed};
pub use sums::MAX_SCALING;
use value::Value;

/// A chain of nodes is broken by a temporary at this length, which bounds the recursion.
const MAX_DEPTH: usize = 100;

/// After this many restarts, the graph is taken for an unrolled loop, where a restart for each node
/// would take quadratic time. All its shared sums are then stored at once, and each walk goes on to
/// its end to find as many nodes as it can.
const MAX_RESTARTS: usize = 16;

/// How to lower a graph. The planner compares the plans that these lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// What is needed in several ways is stored.
    Storing,
    /// It is computed in each of them, as terms of one [class](crate::classes), which may share tiles.
    Recomputing,
    /// Like `Storing`, but no product takes in the work that follows it, so that any can be a rider.
    Riding,
    /// Like `Recomputing`, for side results that ride on the tiles of a product or a sum which the result needs too.
    RidingOnSharedWork,
}

impl Manner {
    /// Whether what is needed in several ways is computed in each of them.
    pub fn recomputes(self) -> bool {
        matches!(self, Self::Recomputing | Self::RidingOnSharedWork)
    }
}

/// What a consumer wants of one axis of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Axis {
    /// `None` if a single index is wanted.
    label: Option<Label>,
    /// The node's indices that the label runs over; or, with `picks`, the positions in that list of them.
    indices: Stride,
    /// The number of one of the walk's lists of indices.
    picks: Option<usize>,
}

impl Axis {
    /// Only index 0, as of an axis of extent 1 that is broadcast.
    const FIRST: Self =
        Self { label: None, indices: Stride { start: 0, step: 1, len: 1 }, picks: None };
}

/// The walk gave up, because this node must be stored in a temporary.
struct MustStore(NodeId);

type Lowered<T> = Result<T, MustStore>;

/// One walk over the graph.
struct Lowering<'a> {
    graph: &'a Graph,
    request: &'a Request,
    manner: Manner,
    /// Those of the root that is being lowered.
    rungs: Rungs,
    /// The products that several steps will read, and that therefore take in none of them.
    shared_products: Vec<usize>,
    /// By node: how many nodes use it.
    uses: &'a [usize],
    orders: &'a mut Orders,
    /// The terms so far.
    forest: Forest,
    /// By node: its number as a temporary, once that is lowered.
    temporaries: Vec<Option<usize>>,
    /// By node: in how many ways it has been lowered.
    visits: Vec<usize>,
    /// What each node returned for the axes that it was asked for, so that asking again is free.
    values: HashMap<(NodeId, Dims<Axis>), Value>,
    /// The term of each load, so that equal loads are one term.
    loads: HashMap<Load, usize>,
    /// The lists that axes name, each once.
    picks: Vec<Picks>,
    /// If given, a node that must be stored is noted here and the walk goes on.
    to_store: Option<&'a mut Vec<NodeId>>,
}

/// Lowers `graph`, which is a form of the request's, with contractions in the order that `orders` gives.
pub fn lower(request: &Request, graph: &Graph, manner: Manner, orders: &mut Orders) -> Forest {
    if request.output.shape.contains(&0) {
        return Forest::default();
    }
    let graph = &graph.without_duplicates();
    let uses = graph.uses();
    let mut is_stored = break_long_chains(graph);
    // The result is stored only if a walk finds that it must be, as when it is a side result too.
    is_stored[graph.result_id()] = false;
    // This ends, since each restart stores at least one more node.
    let mut restarts = 0;
    loop {
        if restarts == MAX_RESTARTS {
            store_shared_sums(graph, &uses, &mut is_stored);
        }
        let mut to_store = Vec::new();
        let mut lowering = Lowering::new(request, graph, manner, &uses, orders);
        if restarts >= MAX_RESTARTS {
            lowering.to_store = Some(&mut to_store);
        }
        match lowering.all_roots(&is_stored) {
            Ok(forest) if to_store.is_empty() => return forest,
            Ok(_) => {}
            Err(MustStore(id)) => to_store.push(id),
        }
        assert!(to_store.iter().any(|&id| !is_stored[id]), "lowering has nothing more to store");
        for id in to_store {
            is_stored[id] = true;
        }
        restarts += 1;
    }
}

/// By node: whether it is stored so that no walk goes deeper than [`MAX_DEPTH`].
fn break_long_chains(graph: &Graph) -> Vec<bool> {
    let count = graph.nodes().len();
    let mut is_stored = vec![false; count];
    // By node: the longest way down to a source or a stored node.
    let mut depths = vec![0; count];
    for id in 0..count {
        let arguments = graph.arguments(id).iter();
        let depth = arguments.map(|&argument| depths[argument] + 1).max().unwrap_or(0);
        is_stored[id] = depth >= MAX_DEPTH;
        depths[id] = if is_stored[id] { 0 } else { depth };
    }
    is_stored
}

fn store_shared_sums(graph: &Graph, uses: &[usize], is_stored: &mut [bool]) {
    for (id, is_stored) in is_stored.iter_mut().enumerate() {
        let is_sum = matches!(
            graph.node(id).kind,
            NodeKind::Contract(..) | NodeKind::Reduce(..) | NodeKind::Summarise(..)
        );
        if is_sum && uses[id] > 1 {
            *is_stored = true;
        }
    }
}

impl<'a> Lowering<'a> {
    fn new(
        request: &'a Request,
        graph: &'a Graph,
        manner: Manner,
        uses: &'a [usize],
        orders: &'a mut Orders,
    ) -> Self {
        let count = graph.nodes().len();
        Self {
            graph,
            request,
            manner,
            rungs: request.rungs,
            shared_products: Vec::new(),
            uses,
            orders,
            forest: Forest::default(),
            temporaries: vec![None; count],
            visits: vec![0; count],
            values: HashMap::new(),
            loads: HashMap::new(),
            picks: Vec::new(),
            to_store: None,
        }
    }

    /// Lowers each stored node into a temporary, and then the results.
    fn all_roots(mut self, is_stored: &[bool]) -> Lowered<Forest> {
        let result = self.graph.result_id();
        let is_copied = self.is_packed_for_copying(result);
        let is_reference = self.graph.reference_nodes();
        let job_rungs = self.request.rungs;
        let rungs_of = |id: NodeId| if is_reference[id] { Rungs::REFERENCE } else { job_rungs };
        for (id, &is_stored) in is_stored.iter().enumerate() {
            // Nothing is ever read from an empty node.
            if (is_stored || (id == result && is_copied)) && !self.graph.node(id).shape.contains(&0)
            {
                let number = self.forest.roots.len();
                self.rungs = rungs_of(id);
                self.root(id, ArrayId::Temporary(number), &self.temporary_info(id))?;
                self.temporaries[id] = Some(number);
            }
        }
        let outputs = self.graph.side_results().iter().zip(&self.request.side_outputs);
        for (number, (&id, output)) in outputs.enumerate() {
            self.rungs = rungs_of(id);
            self.root(id, ArrayId::SideOutput(number), output)?;
        }
        self.rungs = job_rungs;
        self.root(result, ArrayId::Output, &self.request.output)?;
        self.forest.classes = classes(&self.forest.terms, &self.forest.extents);
        let Forest { terms, classes, .. } = &self.forest;
        let products = self.shared_products.iter().filter(|&&at| !terms[at].reduced().is_empty());
        let largest =
            products.max_by(|&&a, &&b| self.forest.bytes_of(a).total_cmp(&self.forest.bytes_of(b)));
        self.forest.ridden_class = largest.map(|&at| classes[at]);
        Ok(self.forest)
    }

    /// Whether the `result` is packed as it is computed, but cannot be packed straight into the output,
    /// whose chunks must be written whole.
    fn is_packed_for_copying(&self, result: NodeId) -> bool {
        self.request.output.medium == Medium::Coded && !self.packings(result).1.is_empty()
    }

    /// The computed node that `id` packs, and the views that undo that, the innermost first. Without
    /// views, the node is `id` itself.
    fn packings(&self, id: NodeId) -> (NodeId, Vec<IndexMap>) {
        let mut views = Vec::new();
        let mut below = id;
        while self.temporaries[below].is_none()
            && !self.request.restrictions.is_literal
            && let NodeKind::View(IndexMap::PackTril(axis, triangle)) = self.graph.node(below).kind
            && triangle != Triangle::Half
        {
            views.push(IndexMap::UnpackTril(axis, triangle));
            below = self.graph.arguments(below)[0];
        }
        if self.is_array(below) { (id, Vec::new()) } else { (below, views) }
    }

    /// Whether a node is a source, a temporary, or a chain of views of one.
    fn is_array(&self, mut id: NodeId) -> bool {
        while self.temporaries[id].is_none()
            && matches!(self.graph.node(id).kind, NodeKind::View(_))
        {
            id = self.graph.arguments(id)[0];
        }
        self.temporaries[id].is_some() || matches!(self.graph.node(id).kind, NodeKind::Source(_))
    }

    /// A node's temporary, as far as it is known here. `stages` decides where it is kept.
    fn temporary_info(&self, id: NodeId) -> ArrayInfo {
        let node = self.graph.node(id);
        ArrayInfo::new(self.rungs.arithmetic(node.dtype), &node.shape, Medium::Plain)
    }

    /// Lowers all of a node as the contents of `target`, which is like `stored`.
    fn root(&mut self, id: NodeId, target: ArrayId, stored: &ArrayInfo) -> Lowered<()> {
        let (id, views) = self.packings(id);
        let info = viewed(stored, &views);
        let axes: Dims<Axis> =
            info.shape.iter().map(|&extent| self.new_axis(extent, None)).collect();
        let value = self.node(id, &axes)?;
        let stored_labels = info.order.iter().filter_map(|&axis| axes[axis].label).collect();
        let term = self.root_step(value, stored_labels, info.dtype);
        let axes = axes.iter().map(|axis| axis.label).collect();
        self.forest.roots.push(Root { term, target, stored: stored.clone(), views, axes });
        Ok(())
    }

    /// A whole axis with a new label.
    fn new_axis(&mut self, extent: usize, letter: Option<char>) -> Axis {
        let label = if extent == 1 { None } else { Some(self.forest.add_label(extent, letter)) };
        Axis { label, indices: Stride::whole(extent), picks: None }
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{IndexMap, Op, Operation, Unary};

    use super::*;
    use crate::example::{file, request_product};
    use crate::graph::Node;

    #[test]
    fn the_example_in_the_docs_becomes_three_terms() {
        let mut graph = Graph::default();
        let a = graph.add_source(&file(&[1000, 1000]));
        let b = graph.add_source(&file(&[1000, 1000]));
        let swap = IndexMap::Axes([Some(1), Some(0)][..].into());
        let transposed = graph.add(Node::view(swap, graph.node(a)), [a][..].into());
        let rows = IndexMap::Slice([Stride::whole(100), Stride::whole(1000)][..].into());
        let sliced = graph.add(Node::view(rows, graph.node(transposed)), [transposed][..].into());
        let exp = graph.add(Node::unary(Unary::Exp, graph.node(sliced)), [sliced][..].into());

        let plan = crate::plan(&request_product(graph, exp, b)).unwrap();
        let [stage] = &plan.stages[..] else { panic!("{} stages", plan.stages.len()) };
        let [load_a, _, product] = &stage.terms[..] else { panic!("{:?}", stage.terms) };
        assert_eq!(plan.steps()[0].expr, "ki,jk->ij");
        assert_eq!(load_a.as_load().unwrap().info.shape[..], [1000, 100]);
        let Some(Operation::Product { left, .. }) = product.operation() else {
            panic!("{product:?}")
        };
        assert_eq!(left.instructions.last().unwrap().op, Op::Unary(Unary::Exp, 0));
    }
}
