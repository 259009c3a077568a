//! Einsums that are equal but for their letters, the order of their operands, and transposes.
//!
//! `ik,kj->ij` of A, B and `pq,rp->qr` of B, A have one [`Signature`], so the second is the first, transposed.

use std::collections::HashMap;

use einstream_tensor::{DType, Dims, IndexMap};

use super::{Graph, Node, NodeId, NodeKind};

/// An einsum with its operands in the order of the graph, and its indices numbered as they then occur.
#[derive(PartialEq, Eq, Hash)]
struct Signature {
    dtype: DType,
    /// Each operand, below any transposes, with the index on each of its axes.
    operands: Vec<(NodeId, Dims<usize>)>,
    /// The indices of the result, in ascending order.
    kept: Dims<usize>,
}

impl Graph {
    /// This graph with such einsums computed once, if it has any. That is not always faster, since an einsum
    /// with several uses is no longer ordered together with those around it.
    pub(crate) fn with_renamings_merged(&self) -> Option<Self> {
        let graph = self.without_duplicates();
        let mut merged = graph.emptied();
        // By signature: the first einsum with it, and the indices on its axes.
        let mut firsts: HashMap<Signature, (NodeId, Dims<usize>)> = HashMap::new();
        let mut moved: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
        let mut has_merged = false;
        for (node, arguments) in &graph.nodes {
            let arguments: Dims<NodeId> = arguments.iter().map(|&old| moved[old]).collect();
            let Some((signature, output)) = merged.signature(node, &arguments) else {
                moved.push(merged.add(node.clone(), arguments));
                continue;
            };
            moved.push(match firsts.get(&signature) {
                Some((first, first_output)) => {
                    has_merged = true;
                    merged.transposed(*first, first_output, &output)
                }
                None => {
                    let id = merged.add(node.clone(), arguments);
                    firsts.insert(signature, (id, output));
                    id
                }
            });
        }
        merged.take_results(&graph, &moved);
        has_merged.then(|| merged.without_duplicates())
    }

    /// The node `id`, which has the indices `from` on its axes, with them in the order `to`.
    fn transposed(&mut self, id: NodeId, from: &[usize], to: &[usize]) -> NodeId {
        if from == to {
            return id;
        }
        let origins = to.iter().map(|index| from.iter().position(|own| own == index)).collect();
        self.add(Node::view(IndexMap::Axes(origins), self.node(id)), [id][..].into())
    }

    /// The signature of `node` on `arguments`, and the index on each axis of its result. Only an einsum
    /// whose order is free has one.
    fn signature(&self, node: &Node, arguments: &[NodeId]) -> Option<(Signature, Dims<usize>)> {
        let NodeKind::Contract(subscripts, None) = &node.kind else { return None };
        let operands = arguments.iter().zip(&subscripts.inputs);
        let mut operands: Vec<_> =
            operands.map(|(&id, indices)| self.below_transposes(id, indices.clone())).collect();
        operands.sort_by_key(|&(id, _)| id);

        let mut numbers = vec![None; subscripts.extents.len()];
        let mut count = 0;
        let mut renumber = |index: usize| {
            *numbers[index].get_or_insert_with(|| {
                count += 1;
                count - 1
            })
        };
        for index in operands.iter_mut().flat_map(|(_, indices)| indices.iter_mut()) {
            *index = renumber(*index);
        }
        let output: Dims<usize> = subscripts.output.iter().map(|&index| renumber(index)).collect();
        let mut kept = output.clone();
        kept.sort_unstable();
        Some((Signature { dtype: node.dtype, operands, kept }, output))
    }

    /// The node that `id` is a transpose of, or else `id`, with the `indices` of `id` on its axes.
    fn below_transposes(&self, mut id: NodeId, mut indices: Dims<usize>) -> (NodeId, Dims<usize>) {
        while let NodeKind::View(IndexMap::Axes(origins)) = &self.node(id).kind {
            let below = self.arguments(id)[0];
            let index_on = |axis| {
                origins.iter().position(|&origin| origin == Some(axis)).map(|at| indices[at])
            };
            let permuted: Option<Dims<usize>> =
                (0..self.node(below).shape.len()).map(index_on).collect();
            match permuted {
                Some(permuted) if permuted.len() == indices.len() => {
                    (id, indices) = (below, permuted)
                }
                // It adds or drops an axis.
                _ => break,
            }
        }
        (id, indices)
    }
}
