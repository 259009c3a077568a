//! The workbench on which a rewrite puts its graph together.

use std::collections::HashMap;
use std::ops::Range;

use einstream_tensor::{ArrayInfo, Binary, DType, Dims, Reduction, Region, Result, Scalar, Unary};

use super::Rewritten;
use crate::{Expression, Graph, Node, NodeId, NodeKind, Path, Subscript};

/// A growing list of nodes, each after its arguments. Unlike a [`Graph`] it has no one result, and may
/// hold nodes that nothing needs. Each method that adds a node returns its position.
#[derive(Default)]
pub(super) struct Builder {
    nodes: Vec<(Node, Dims<NodeId>)>,
    /// The sources that the rewrite is offered. A source's node has its nominal type.
    sources: Vec<ArrayInfo>,
}

/// An operand of an einsum.
pub(super) struct Factor {
    pub node: NodeId,
    /// The index on each of its axes.
    pub indices: Dims<usize>,
}

/// Graphs in and out.
impl Builder {
    /// A builder that starts with the nodes of `graph`, at the positions that they have there.
    pub fn starting_with(graph: &Graph) -> Self {
        let mut builder = Self::default();
        builder.import(graph);
        builder
    }

    /// All its nodes, each with its arguments.
    pub fn nodes(&self) -> &[(Node, Dims<NodeId>)] {
        &self.nodes
    }

    /// Copies `graph` in, and returns the position of its result.
    pub fn import(&mut self, graph: &Graph) -> NodeId {
        let first_node = self.nodes.len();
        let first_source = self.sources.len();
        self.sources.extend_from_slice(graph.sources());
        for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
            let mut node = Node { dtype: graph.nominal_type(id), ..node.clone() };
            if let NodeKind::Source(number) = &mut node.kind {
                *number += first_source;
            }
            self.nodes.push((node, arguments.iter().map(|id| first_node + id).collect()));
        }
        self.nodes.len() - 1
    }

    /// The graph of all that `result` depends on.
    ///
    /// Its nodes are in depth-first order, each once and after its arguments, and its sources are
    /// numbered as they are met. So the graph, and with it the plan and the bits of the result, do
    /// not depend on the order in which a rewrite happened to add the nodes.
    pub fn extract(&self, result: NodeId) -> Rewritten {
        let mut graph = Graph::default();
        let mut origins = Vec::new();
        // By position here: the position in `graph`.
        let mut copies: HashMap<NodeId, NodeId> = HashMap::new();
        // The way down from the result, with the copies so far of each node's arguments. It stands in
        // for recursion, since a chain may have a million links.
        let mut path = vec![(result, Dims::new())];
        while let Some((id, mut copied)) = path.pop() {
            let (node, arguments) = &self.nodes[id];
            let still_to_copy = arguments[copied.len()..].iter();
            copied.extend(still_to_copy.map_while(|argument| copies.get(argument).copied()));
            if let Some(&next) = arguments.get(copied.len()) {
                path.push((id, copied));
                path.push((next, Dims::new()));
            } else if let NodeKind::Source(origin) = node.kind {
                origins.push(origin);
                copies.insert(id, graph.add_source_as(&self.sources[origin], node.dtype));
            } else {
                copies.insert(id, graph.add(node.clone(), copied));
            }
        }
        Rewritten { graph, origins }
    }

    /// `graph`, which this builder [started with](Self::starting_with), and all that was added since. Nodes and
    /// sources keep their numbers.
    pub fn appended_to(&self, graph: &Graph) -> Graph {
        let mut graph = graph.clone();
        for (node, arguments) in &self.nodes[graph.nodes().len()..] {
            match node.kind {
                NodeKind::Source(number) => graph.add_source(&self.sources[number]),
                _ => graph.add(node.clone(), arguments.clone()),
            };
        }
        graph
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id].0
    }

    pub fn arguments(&self, id: NodeId) -> &[NodeId] {
        &self.nodes[id].1
    }
}

/// New nodes. [`Node`]'s constructors have the rules.
impl Builder {
    pub fn add(&mut self, node: Node, arguments: &[NodeId]) -> NodeId {
        self.nodes.push((node, arguments.into()));
        self.nodes.len() - 1
    }

    /// `node` on `argument`, or `argument` itself if no node is needed.
    fn add_if_needed(&mut self, node: Option<Node>, argument: NodeId) -> NodeId {
        match node {
            Some(node) => self.add(node, &[argument]),
            None => argument,
        }
    }

    /// Asks for one more source, after all that have been offered so far.
    pub fn source(&mut self, info: &ArrayInfo) -> NodeId {
        let kind = NodeKind::Source(self.sources.len());
        self.sources.push(info.clone());
        self.add(Node { kind, ..Node::source(info) }, &[])
    }

    /// A constant in the precision of the node `beside`.
    pub fn number(&mut self, value: f64, beside: NodeId) -> NodeId {
        self.add(Node::number(Scalar::Real(value), self.node(beside).dtype), &[])
    }

    pub fn astype(&mut self, a: NodeId, dtype: DType) -> NodeId {
        self.add_if_needed(Node::astype(self.node(a), dtype), a)
    }

    pub fn widened(&mut self, a: NodeId) -> NodeId {
        self.add_if_needed(Node::widened(self.node(a)), a)
    }

    pub fn conj(&mut self, a: NodeId) -> NodeId {
        self.add_if_needed(Node::conj(self.node(a)), a)
    }

    pub fn unary(&mut self, operation: Unary, a: NodeId) -> NodeId {
        self.add(Node::unary(operation, self.node(a)), &[a])
    }

    pub fn binary(&mut self, operation: Binary, a: NodeId, b: NodeId) -> Result<NodeId> {
        Ok(self.add(Node::binary(operation, self.node(a), self.node(b))?, &[a, b]))
    }

    pub fn select(&mut self, arguments: [NodeId; 3]) -> Result<NodeId> {
        let [condition, a, b] = arguments.map(|id| self.node(id));
        Ok(self.add(Node::select(condition, a, b)?, &arguments))
    }

    /// `operation` of `a` and a constant.
    pub fn with_number(&mut self, operation: Binary, a: NodeId, number: f64) -> Result<NodeId> {
        let number = self.number(number, a);
        self.binary(operation, a, number)
    }

    pub fn slice(&mut self, a: NodeId, axis: usize, range: Range<usize>) -> Result<NodeId> {
        Ok(self.add_if_needed(Node::slice(self.node(a), axis, range, 1)?, a))
    }

    /// The box `region` of `a`.
    pub fn slice_to(&mut self, mut a: NodeId, region: &Region) -> Result<NodeId> {
        for axis in 0..region.shape.len() {
            a = self.slice(a, axis, region.start[axis]..region.end(axis))?;
        }
        Ok(a)
    }

    pub fn reduce(&mut self, reduction: Reduction, a: NodeId, axes: &[usize]) -> Result<NodeId> {
        Ok(self.add(Node::reduce(reduction, self.node(a), axes)?, &[a]))
    }

    /// All the elements of `a`, reduced to one.
    pub fn reduce_all(&mut self, reduction: Reduction, a: NodeId) -> Result<NodeId> {
        let axes: Dims<usize> = (0..self.node(a).shape.len()).collect();
        self.reduce(reduction, a, &axes)
    }

    pub fn norm(&mut self, mut a: NodeId, axes: &[usize]) -> Result<NodeId> {
        for node in Node::norm(self.node(a), axes)? {
            a = self.add(node, &[a]);
        }
        Ok(a)
    }

    /// The einsum of `factors` whose result has the indices `output`.
    pub fn einsum(&mut self, factors: &[Factor], output: &[usize]) -> Result<NodeId> {
        self.einsum_along(factors, output, None)
    }

    /// The same, in the order of `path` if there is one. Einsums among its factors then stay as they are.
    pub fn einsum_along(
        &mut self,
        factors: &[Factor],
        output: &[usize],
        path: Option<Path>,
    ) -> Result<NodeId> {
        let spell = |indices: &[usize]| indices.iter().copied().map(Subscript::Number).collect();
        let inputs = factors.iter().map(|factor| spell(&factor.indices)).collect();
        let expression = Expression::new(inputs, Some(spell(output)))?;
        let arguments: Vec<NodeId> = factors.iter().map(|factor| factor.node).collect();
        let operands: Vec<&Node> = arguments.iter().map(|&id| self.node(id)).collect();
        let name = |operand: usize| format!("operand {operand}");
        let node = Node::contract(&expression, &operands, None, path, &name)?;
        Ok(self.add(node, &arguments))
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::Medium;

    use super::*;

    fn vector(len: usize) -> ArrayInfo {
        ArrayInfo::new(DType::F32, &[len], Medium::Memory)
    }

    #[test]
    fn a_graph_comes_out_depth_first_with_only_what_it_needs() {
        let mut builder = Builder::default();
        let [x, _unused, y] = [4, 5, 1].map(|len| builder.source(&vector(len)));
        let shared = builder.unary(Unary::Exp, x);
        let product = builder.binary(Binary::Multiply, y, shared).unwrap();
        let sum = builder.binary(Binary::Add, product, shared).unwrap();

        let Rewritten { graph, origins } = builder.extract(sum);
        assert_eq!(origins, [2, 0]);
        assert_eq!(graph.sources(), [vector(1), vector(4)]);
        let arguments: Vec<_> = (0..graph.nodes().len()).map(|id| graph.arguments(id)).collect();
        assert_eq!(arguments, [&[][..], &[], &[1], &[0, 2], &[3, 2]]);
        assert_eq!(Builder::starting_with(&graph).extract(graph.result_id()).graph, graph);
    }

    #[test]
    fn a_source_keeps_the_type_that_it_counts_as() {
        let mut quantized = Graph::default();
        quantized.add_source_as(&vector(4), DType::F16);
        let mut builder = Builder::starting_with(&quantized);
        let negated = builder.unary(Unary::Negate, 0);
        let graph = builder.extract(negated).graph;
        assert_eq!(graph.result().dtype, DType::F16);
        assert_eq!((graph.node(0).dtype, graph.nominal_type(0)), (DType::F32, DType::F16));
    }

    #[test]
    fn a_long_chain_does_not_overflow_the_stack() {
        let mut builder = Builder::default();
        let mut last = builder.source(&vector(2));
        for _ in 0..100_000 {
            last = builder.unary(Unary::Negate, last);
        }
        assert_eq!(builder.extract(last).graph.nodes().len(), 100_001);
    }
}
