//! The typed graph: what to compute, with no word on how.
//!
//! A graph is a list of nodes, each after its arguments, and the last is the result. `2 * (a @ b)` is:
//!
//! ```text
//! 0: Constant(2)
//! 1: Source(0)
//! 2: Source(1)
//! 3: Contract(ik,kj->ij) of 1, 2
//! 4: Map(Multiply) of 0, 3
//! ```
//!
//! A *source* is an array that exists, in a file or in memory. The graph knows it only by its number
//! and its [`ArrayInfo`]. The rules for each node's shape and type are in `node.rs` and `views.rs`.

mod node;
mod poles;
mod reference;
mod renamings;
mod views;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use einstream_tensor::{ArrayInfo, DType, Dims, IndexMap, Medium, Summary};

pub use node::{Function, Node, NodeKind};
use reference::ReferenceSources;

/// The position of a node in its [`Graph`].
pub type NodeId = usize;

/// Nodes, each after its arguments. The last is the result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    pub(crate) nodes: Vec<(Node, Dims<NodeId>)>,
    pub(crate) sources: Vec<ArrayInfo>,
    /// Each source that counts as another type than it is read in, by its number.
    nominal_types: Vec<(usize, DType)>,
    /// The nodes that are wanted besides the last. The rewrites know nothing of them.
    pub(crate) side_results: Vec<NodeId>,
    /// The sources of a side result that checks the result, if it has one.
    reference: ReferenceSources,
}

/// Nominal types are left out: they have had their effect on the nodes, and change no plan.
impl Hash for Graph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nodes.hash(state);
        self.sources.hash(state);
        self.side_results.hash(state);
        self.reference.hash(state);
    }
}

impl Graph {
    /// The graph that is nothing but one source.
    pub fn of_source(info: &ArrayInfo) -> Self {
        let mut graph = Self::default();
        graph.add_source(info);
        graph
    }

    /// Adds the next source.
    pub fn add_source(&mut self, info: &ArrayInfo) -> NodeId {
        self.add_source_as(info, info.dtype)
    }

    /// Adds the next source, which counts as `nominal` in the types of what is computed from it.
    /// Quantized `f16` weights are read as `f32`, but their product is still `f16`.
    pub fn add_source_as(&mut self, info: &ArrayInfo, nominal: DType) -> NodeId {
        let number = self.sources.len();
        if nominal != info.dtype {
            self.nominal_types.push((number, nominal));
        }
        self.sources.push(info.clone());
        self.add(Node { kind: NodeKind::Source(number), ..Node::source(info) }, Dims::new())
    }

    /// Adds a node on earlier ones.
    pub fn add(&mut self, node: Node, arguments: Dims<NodeId>) -> NodeId {
        self.nodes.push((node, arguments));
        self.nodes.len() - 1
    }

    /// Makes the node `result` the result, and `side_results` wanted too.
    pub fn set_results(&mut self, result: NodeId, side_results: Vec<NodeId>) {
        if result != self.result_id() {
            let node = self.node(result);
            let same_axes = IndexMap::Axes((0..node.shape.len()).map(Some).collect());
            self.add(Node::view(same_axes, node), [result][..].into());
        }
        self.side_results = side_results;
    }

    /// The nodes that are wanted besides the result.
    pub fn side_results(&self) -> &[NodeId] {
        &self.side_results
    }

    /// Says that the source `number` is now stored as `info`, with the shape and the type that it had.
    pub fn restate_source(&mut self, number: usize, info: &ArrayInfo) {
        self.sources[number] = info.clone();
    }

    /// Says that the source `copy` has the very elements of the earlier source `original`, with these
    /// `axes` as in [`IndexMap::Axes`]. The copy is then never read.
    pub fn identify_sources(&mut self, copy: usize, original: usize, axes: Dims<Option<usize>>) {
        if self.is_reference_source(copy) {
            return self.identify_reference_source(copy, original, &axes);
        }
        let position =
            |number| self.nodes.iter().position(|(node, _)| node.kind == NodeKind::Source(number));
        if let (Some(copy), Some(original)) = (position(copy), position(original))
            && original < copy
        {
            let view = Node::view(IndexMap::Axes(axes), self.node(original));
            self.nodes[copy] = (view, [original][..].into());
        }
    }

    /// The nodes, each with its arguments.
    pub fn nodes(&self) -> &[(Node, Dims<NodeId>)] {
        &self.nodes
    }

    /// The node at `id`.
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id].0
    }

    /// The arguments of the node at `id`.
    pub fn arguments(&self, id: NodeId) -> &[NodeId] {
        &self.nodes[id].1
    }

    /// The position of the result.
    pub fn result_id(&self) -> NodeId {
        self.nodes.len() - 1
    }

    /// The node that is the result.
    pub fn result(&self) -> &Node {
        self.node(self.result_id())
    }

    /// The sources, by number.
    pub fn sources(&self) -> &[ArrayInfo] {
        &self.sources
    }

    /// The type that the node at `id` counts as: its own, unless [`Self::add_source_as`] gave another.
    pub fn nominal_type(&self, id: NodeId) -> DType {
        let node = self.node(id);
        if let NodeKind::Source(number) = node.kind
            && let Ok(at) = self.nominal_types.binary_search_by_key(&number, |&(number, _)| number)
        {
            return self.nominal_types[at].1;
        }
        node.dtype
    }

    /// Whether every node is so small that the job is over before shared work could gain anything.
    pub fn is_tiny(&self) -> bool {
        const TINY_LEN: usize = 4096;
        let len = |node: &Node| node.shape.iter().copied().fold(1, usize::saturating_mul);
        self.nodes.iter().all(|(node, _)| len(node) < TINY_LEN)
    }

    /// The most memory that planning it and holding its plan takes, as measured on unrolled loops.
    pub(crate) fn planning_bytes(&self) -> usize {
        /// For every node.
        const NODE_BYTES: usize = 3 << 10;
        /// For a sum or a shared node besides, which may get a stage of its own.
        const STAGE_BYTES: usize = 7 << 10;
        /// For each of an einsum's operands after the second.
        const OPERAND_BYTES: usize = 5 << 10;

        let mut readers = vec![0; self.nodes.len()];
        for &argument in self.nodes.iter().flat_map(|(_, arguments)| arguments) {
            readers[argument] += 1;
        }
        let mut bytes = 0;
        for (id, (node, arguments)) in self.nodes.iter().enumerate() {
            let may_be_stored = match node.kind {
                NodeKind::Contract(..) | NodeKind::Reduce(..) | NodeKind::Summarise(..) => true,
                NodeKind::Map(_) => readers[id] > 1,
                NodeKind::Source(_) | NodeKind::Constant(_) | NodeKind::View(_) => false,
            };
            bytes += NODE_BYTES + OPERAND_BYTES * arguments.len().saturating_sub(2);
            if may_be_stored {
                bytes += STAGE_BYTES;
            }
        }
        bytes
    }

    /// A graph with the same sources, and no nodes yet.
    pub(crate) fn emptied(&self) -> Self {
        let nominal_types = self.nominal_types.clone();
        let reference = self.reference.clone();
        Self { sources: self.sources.clone(), nominal_types, reference, ..Self::default() }
    }

    /// Takes the results of `other`, whose nodes are here at the positions that `moved` has for them.
    pub(crate) fn take_results(&mut self, other: &Self, moved: &[NodeId]) {
        let side_results = other.side_results.iter().map(|&id| moved[id]).collect();
        self.set_results(moved[other.result_id()], side_results);
    }

    /// By node: how many nodes use it, among those that a result needs. Being a result counts as a use.
    pub(crate) fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        for &id in self.side_results.iter().chain([&self.result_id()]) {
            uses[id] += 1;
        }
        for id in (0..uses.len()).rev() {
            if uses[id] > 0 {
                self.arguments(id).iter().for_each(|&argument| uses[argument] += 1);
            }
        }
        uses
    }

    /// Whether several steps may read one array that is not plainly in memory.
    pub(crate) fn has_shared_arrays(&self) -> bool {
        if self.has_reference_on_files() {
            return true;
        }
        let graph = self.without_duplicates();
        let mut is_streamed = Vec::with_capacity(graph.nodes.len());
        for (node, arguments) in &graph.nodes {
            is_streamed.push(match &node.kind {
                NodeKind::Source(number) => self.sources[*number].medium != Medium::Memory,
                NodeKind::View(view) => is_streamed[arguments[0]] || view.is_triangular(),
                NodeKind::Map(_) => arguments.iter().any(|&argument| is_streamed[argument]),
                NodeKind::Constant(_)
                | NodeKind::Contract(..)
                | NodeKind::Reduce(..)
                | NodeKind::Summarise(..) => false,
            });
        }
        graph.uses().into_iter().zip(is_streamed).any(|(uses, is_streamed)| uses > 1 && is_streamed)
    }

    /// Whether something that is computed has several uses.
    pub(crate) fn has_shared_work(&self) -> bool {
        let graph = self.without_duplicates();
        let mut is_computed = Vec::with_capacity(graph.nodes.len());
        for (node, arguments) in &graph.nodes {
            is_computed.push(match node.kind {
                NodeKind::Source(_) | NodeKind::Constant(_) => false,
                NodeKind::View(_) => is_computed[arguments[0]],
                NodeKind::Map(_)
                | NodeKind::Contract(..)
                | NodeKind::Reduce(..)
                | NodeKind::Summarise(..) => true,
            });
        }
        graph.uses().into_iter().zip(is_computed).any(|(uses, is_computed)| uses > 1 && is_computed)
    }

    /// The same graph in which equal operations on equal arguments are one node, and every node is used.
    pub(crate) fn without_duplicates(&self) -> Self {
        let mut merged = self.emptied();
        let mut known = HashMap::new();
        // By position here: the position in `merged`.
        let mut moved: Vec<NodeId> = vec![0; self.nodes.len()];
        for (id, uses) in self.uses().into_iter().enumerate() {
            let (node, arguments) = &self.nodes[id];
            let arguments: Dims<NodeId> = arguments.iter().map(|&old| moved[old]).collect();
            if uses > 0 {
                let entry = known.entry((node, arguments.clone()));
                moved[id] = *entry.or_insert_with(|| merged.add(node.clone(), arguments));
            }
        }
        merged.take_results(self, &moved);
        merged
    }
}

/// The one among `nodes` that `id` is, or is a view of.
pub(crate) fn beneath_views(nodes: &[(Node, Dims<NodeId>)], mut id: NodeId) -> NodeId {
    while let (Node { kind: NodeKind::View(_), .. }, arguments) = &nodes[id] {
        id = arguments[0];
    }
    id
}

/// Whether `id` among `nodes` is a summary of the first values, or a view of one.
pub(crate) fn is_top(nodes: &[(Node, Dims<NodeId>)], id: NodeId) -> bool {
    let (node, _) = &nodes[beneath_views(nodes, id)];
    matches!(node.kind, NodeKind::Summarise(Summary::Top { .. }, _))
}
