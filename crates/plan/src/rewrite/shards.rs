//! The graph that each shard of a job computes.
//!
//! [`IndexSpace::cut`] divides a job in one of two ways. A shard may get a *block* of the result, which is
//! a slice of the graph. Or it may get a *slice of the sum*, and the shards' results are added up: for
//! `2 * (a @ b) + c`, the first computes `2 * (a[:, :k] @ b[:k]) + c` and the second
//! `2 * (a[:, k:] @ b[k:])`. That needs the result to be linear in one sum.

use einstream_tensor::elementwise::Algebra;
use einstream_tensor::{ArrayInfo, DType, Dims, Reduction, Region, Result};

use super::Rewritten;
use super::builder::Builder;
use crate::{Function, Graph, IndexSpace, Interrupt, NodeId, NodeKind, OrderCache, Sharding};

/// An order of more operands than this is costly to find, so all shards get the cut's.
const MAX_REORDERED: usize = 10;

/// A job, cut into shards.
pub struct Shards {
    graph: Graph,
    /// The steps from the result down to `sum`.
    way: Vec<LinearStep>,
    sum: Sum,
    cut: Sharding,
}

/// An element-wise node that is linear in one argument, apart from what it adds to that.
#[derive(Clone, Copy)]
struct LinearStep {
    node: NodeId,
    /// Which of its arguments that is.
    through: usize,
}

/// The node that a job's result is linear in, seen as an einsum over numbered indices.
struct Sum {
    node: NodeId,
    /// By index.
    extents: Vec<usize>,
    /// The index on each axis of each argument. There are none if the node is no sum after all; the
    /// indices are then the axes of the result.
    inputs: Vec<Dims<usize>>,
    /// The index on each axis of the result.
    output: Dims<usize>,
}

/// The cut.
impl Shards {
    /// Cuts the job of `graph`, whose result is stored in `chunks`, into `count` shards.
    /// `is_zero(number, region)` says whether a box of a sparse source is known to be zero.
    pub fn new(
        graph: &Graph,
        chunks: &[usize],
        count: usize,
        is_zero: &dyn Fn(usize, &Region) -> bool,
        order_cache: OrderCache,
        interrupt: &Interrupt,
    ) -> Self {
        let mut way = Vec::new();
        let mut node = graph.result_id();
        while let Some(step) = LinearStep::of(graph, node) {
            way.push(step);
            node = graph.arguments(node)[step.through];
        }
        let sum = Sum::of(graph, node);
        let sparse = sum.sparse_operands(graph);
        let adds_nothing = |point: &[usize]| {
            sparse.iter().any(|operand| is_zero(operand.source, &operand.element_at(point)))
        };
        let can_slice_sum = !sum.inputs.is_empty();
        let cut = sum.space(graph, chunks).cut(
            count,
            can_slice_sum,
            (!sparse.is_empty()).then_some(&adds_nothing),
            order_cache,
            interrupt,
        );
        Self { graph: graph.clone(), way, sum, cut }
    }

    /// How the job's index space is divided.
    pub fn cut(&self) -> &Sharding {
        &self.cut
    }

    /// The box of the result that a shard computes, or adds to; `None` if it has nothing to do.
    pub fn block(&self, shard: usize) -> Option<Region> {
        let region = self.cut.boxes[shard].as_ref()?;
        Some(Region {
            start: self.sum.output.iter().map(|&index| region.start[index]).collect(),
            shape: self.sum.output.iter().map(|&index| region.shape[index]).collect(),
        })
    }
}

/// The shards' graphs.
impl Shards {
    /// What a shard computes; `None` if it has nothing to do. A slice of the sum is kept in `sum_type`.
    /// It is offered the job's sources.
    pub fn part(&self, shard: usize, sum_type: DType) -> Result<Option<Rewritten>> {
        let (Some(region), Some(block)) = (&self.cut.boxes[shard], self.block(shard)) else {
            return Ok(None);
        };
        let mut builder = Builder::starting_with(&self.graph);
        let part = if self.cut.slices_sum {
            let mut partial = self.add_partial_sum(&mut builder, region)?;
            for &step in self.way.iter().rev() {
                partial = step.apply(&mut builder, partial, shard == 0);
            }
            builder.astype(partial, sum_type)
        } else {
            builder.slice_to(self.graph.result_id(), &block)?
        };
        Ok(Some(builder.extract(part)))
    }

    /// The job's sum, running over `region` of its indices only.
    fn add_partial_sum(&self, builder: &mut Builder, region: &Region) -> Result<NodeId> {
        let mut arguments = self.graph.arguments(self.sum.node).to_vec();
        for (argument, indices) in arguments.iter_mut().zip(&self.sum.inputs) {
            for (axis, &index) in indices.iter().enumerate() {
                // An axis of extent 1 is broadcast, and serves every slice.
                if builder.node(*argument).shape[axis] > 1 {
                    let range = region.start[index]..region.end(index);
                    *argument = builder.slice(*argument, axis, range)?;
                }
            }
        }
        let mut node = self.graph.node(self.sum.node).clone();
        if let NodeKind::Contract(subscripts, path) = &mut node.kind {
            subscripts.extents = region.shape.to_vec();
            if path.is_none() && arguments.len() > MAX_REORDERED {
                *path = Some(self.cut.path.clone());
            }
        }
        Ok(builder.add(node, &arguments))
    }
}

impl LinearStep {
    /// The step through `node`, if it is one: a conversion to floats, a scaling by a constant, or
    /// the addition of something to its first argument.
    fn of(graph: &Graph, node: NodeId) -> Option<Self> {
        let NodeKind::Map(function) = graph.node(node).kind else { return None };
        let arguments = graph.arguments(node);
        let is_constant = |at: usize| graph.node(arguments[at]).is_constant();
        let through = match function.elementwise() {
            None if graph.node(node).dtype.is_exact() => return None,
            None => 0,
            Some(operation) => match operation.row().error.algebra {
                Algebra::Product if is_constant(0) => 1,
                Algebra::Product | Algebra::Quotient if is_constant(1) => 0,
                Algebra::Sum => 0,
                Algebra::Product
                | Algebra::Quotient
                | Algebra::Difference
                | Algebra::Negation
                | Algebra::Conjugation
                | Algebra::Nonlinear => return None,
            },
        };
        let is_broadcast = graph.node(arguments[through]).shape != graph.node(node).shape;
        (!is_broadcast).then_some(Self { node, through })
    }

    /// This step on `partial`, one shard's part of the argument that the step is linear in.
    fn apply(self, builder: &mut Builder, partial: NodeId, is_first_shard: bool) -> NodeId {
        let node = builder.node(self.node).clone();
        let mut arguments = builder.arguments(self.node).to_vec();
        let from = builder.node(arguments[self.through]).dtype;
        let drops_imaginary_parts = from.is_complex() && !node.dtype.is_complex();
        if node.kind == NodeKind::Map(Function::Cast) && !drops_imaginary_parts {
            // Only the whole sum is rounded to a narrow type. A part just becomes a number of its kind.
            let is_same_kind = !from.is_exact() && from.is_complex() == node.dtype.is_complex();
            let wide = DType::promote([node.dtype, DType::F64]);
            return if is_same_kind { partial } else { builder.astype(partial, wide) };
        }
        let algebra = node.elementwise().map(|operation| operation.row().error.algebra);
        if algebra == Some(Algebra::Sum) && !is_first_shard {
            // What is added to the sum must be added once.
            return partial;
        }
        arguments[self.through] = partial;
        builder.add(node, &arguments)
    }
}

impl Sum {
    fn of(graph: &Graph, node: NodeId) -> Self {
        match &graph.node(node).kind {
            NodeKind::Contract(subscripts, _) => Self {
                node,
                extents: subscripts.extents.clone(),
                inputs: subscripts.inputs.clone(),
                output: subscripts.output.clone(),
            },
            NodeKind::Reduce(Reduction::Sum, summed) => {
                let extents = graph.node(graph.arguments(node)[0]).shape.to_vec();
                let inputs = vec![(0..extents.len()).collect()];
                let output = (0..extents.len()).filter(|axis| !summed.contains(axis)).collect();
                Self { node, extents, inputs, output }
            }
            NodeKind::Reduce(Reduction::Min | Reduction::Max | Reduction::Product, _)
            | NodeKind::Summarise(..)
            | NodeKind::Source(_)
            | NodeKind::Constant(_)
            | NodeKind::View(_)
            | NodeKind::Map(_) => {
                let extents = graph.node(node).shape.to_vec();
                Self { node, inputs: Vec::new(), output: (0..extents.len()).collect(), extents }
            }
        }
    }

    /// The space that is to be cut, for a result that is stored in `result_chunks`.
    fn space(&self, graph: &Graph, result_chunks: &[usize]) -> IndexSpace {
        // By index: the least extent of a chunk along it.
        let mut chunks: Vec<usize> = self.extents.iter().map(|&extent| extent.max(1)).collect();
        let mut operands = Vec::new();
        for (&argument, indices) in graph.arguments(self.node).iter().zip(&self.inputs) {
            let stored_chunks =
                source_of(graph, argument).and_then(|(_, info)| info.chunks.as_ref());
            let mut distinct = Dims::new();
            for (axis, &index) in indices.iter().enumerate() {
                if graph.node(argument).shape[axis] <= 1 {
                    continue;
                }
                if !distinct.contains(&index) {
                    distinct.push(index);
                }
                if let Some(stored_chunks) = stored_chunks {
                    chunks[index] = chunks[index].min(stored_chunks[axis]);
                }
            }
            operands.push(distinct);
        }
        // No two shards may write one chunk, so the result's have the last word.
        for (&index, &chunk) in self.output.iter().zip(result_chunks) {
            chunks[index] = chunk;
        }
        IndexSpace {
            extents: self.extents.clone(),
            chunks,
            output: self.output.clone(),
            operands,
            element_bytes: graph.nominal_type(graph.result_id()).size(),
        }
    }

    fn sparse_operands<'a>(&'a self, graph: &'a Graph) -> Vec<SparseOperand<'a>> {
        let mut sparse = Vec::new();
        for (&argument, indices) in graph.arguments(self.node).iter().zip(&self.inputs) {
            if let Some((source, info)) = source_of(graph, argument)
                && info.is_sparse()
            {
                sparse.push(SparseOperand { source, shape: &info.shape, indices });
            }
        }
        sparse
    }
}

/// The number and the description of the source that `node` is, if it is one.
fn source_of(graph: &Graph, node: NodeId) -> Option<(usize, &ArrayInfo)> {
    let NodeKind::Source(number) = graph.node(node).kind else { return None };
    Some((number, &graph.sources()[number]))
}

/// An operand of the sum that is a source with absent chunks.
struct SparseOperand<'a> {
    source: usize,
    shape: &'a [usize],
    indices: &'a [usize],
}

impl SparseOperand<'_> {
    /// Its element at a `point` of the index space, as a box.
    fn element_at(&self, point: &[usize]) -> Region {
        // Along an axis that is broadcast, every point has the one element.
        let position = |(&index, &extent): (&usize, &usize)| point[index].min(extent - 1);
        let start = self.indices.iter().zip(self.shape).map(position).collect();
        Region { start, shape: Dims::from_elem(1, self.shape.len()) }
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{Binary, Unary};

    use super::super::naive::{Array, Bench, evaluate, evaluate_graph};
    use super::*;

    fn cut(graph: &Graph, chunks: &[usize], count: usize) -> Shards {
        Shards::new(
            graph,
            chunks,
            count,
            &|_, _| false,
            |_, search| search(),
            &Interrupt::default(),
        )
    }

    /// The result, added up from the parts that have something to do, and how many those are.
    fn merged(shards: &Shards, sources: &[Array]) -> (Array, usize) {
        let mut result = Array::from_fn(&shards.graph.result().shape, |_| 0.0.into());
        let mut busy = 0;
        for shard in 0..shards.cut().boxes.len() {
            let Some(part) = shards.part(shard, DType::F64).unwrap() else { continue };
            let part = evaluate(&part, sources);
            let corner = shards.block(shard).unwrap().start;
            for point in Array::points(&part.shape) {
                let placed: Vec<usize> = point.iter().zip(&corner).map(|(a, b)| a + b).collect();
                *result.at_mut(&placed) += part.at(&point);
            }
            busy += 1;
        }
        (result, busy)
    }

    /// `2 * (a @ b) + c` with a long sum, and then `last` of that.
    fn job(last: impl Fn(&mut Builder, NodeId) -> NodeId) -> (Graph, Vec<Array>) {
        let mut bench = Bench::default();
        let [a, b, c] = [[4, 600], [600, 2], [4, 2]].map(|shape| bench.random(&shape, DType::F64));
        let product = bench.einsum("ik,kj->ij", &[a, b]);
        let scaled = bench.builder.with_number(Binary::Multiply, product, 2.0).unwrap();
        let sum = bench.builder.binary(Binary::Add, scaled, c).unwrap();
        let result = last(&mut bench.builder, sum);
        bench.finish(result)
    }

    #[test]
    fn slices_of_a_sum_add_up_with_no_rounding_between() {
        let (graph, sources) = job(|builder, sum| builder.astype(sum, DType::F16));
        let shards = cut(&graph, &[4, 2], 3);
        assert!(shards.cut().slices_sum);
        let (result, busy) = merged(&shards, &sources);
        assert_eq!(busy, 3);
        result.assert_near(&evaluate_graph(&job(|_, sum| sum).0, &sources));
    }

    #[test]
    fn a_result_that_is_not_linear_in_its_sum_is_cut_into_blocks() {
        let (graph, sources) = job(|builder, sum| builder.unary(Unary::Abs, sum));
        let shards = cut(&graph, &[2, 2], 3);
        assert!(!shards.cut().slices_sum);
        let (result, busy) = merged(&shards, &sources);
        assert_eq!(busy, 2);
        result.assert_near(&evaluate_graph(&graph, &sources));
    }
}
