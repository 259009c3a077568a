//! The form in which a job keeps its `f32`, and can still be enclosed.
//!
//! Element-wise work rounds once or a few times, which `f32` can afford. A sum of a thousand terms rounds a
//! thousand times, so sums are moved to `f64`. That costs little where memory limits their speed. A matrix
//! product would take twice as long, so it stays as it is: a witness measures its error, or else it is allowed the
//! worst that its sums can come to. What little element-wise work follows a sum, such as the division of a mean, stays
//! in `f64` with it.

use einstream_tensor::{Binary, DType, Dims, IndexMap, Reduction, Summary};

use super::super::Rewritten;
use super::super::builder::Builder;
use super::super::reference::{fits_its_type, rounds};
use crate::graph::beneath_views;
use crate::subscripts::Subscripts;
use crate::{Function, Graph, Node, NodeId, NodeKind};

/// A product with a shorter side than this takes about as long to probe as to compute in `f64`.
const MIN_PROBED_SIDE: f64 = 24.0;

/// With a shorter side than this, a product is bound by memory, and as quick in `f64`.
const MIN_SINGLE_SIDE: f64 = 4.0;

/// The most products that are probed. Each has two bounds that fail with a chance of 9e-11, so that all together
/// stay under 1e-9.
const MAX_PROBED_PRODUCTS: usize = 4;

/// Element-wise work on at most this share of the elements of a job's largest step costs next to nothing in `f64`.
const MAX_WIDENED_SHARE: f64 = 1.0 / 16.0;

/// `graph` with its sums in double precision, except for its matrix products. With `has_probes` only those stay
/// that are worth probing. Gives `None` if nothing would be left in single precision.
pub fn in_own_types(graph: &Graph, has_probes: bool) -> Option<Rewritten> {
    // The planner adds the halves of a packed triangle in ways that the graph does not show.
    let is_triangular =
        |node: &Node| matches!(&node.kind, NodeKind::View(map) if IndexMap::is_triangular(map));
    if graph.nodes().iter().any(|(node, _)| is_triangular(node)) {
        return None;
    }
    let kept = if has_probes {
        largest_products(graph, MIN_PROBED_SIDE, MAX_PROBED_PRODUCTS)
    } else {
        largest_products(graph, MIN_SINGLE_SIDE, usize::MAX)
    };
    let most_elements = graph.nodes().iter().map(|(node, _)| node.elements()).fold(0.0, f64::max);
    let mut builder = Builder::starting_with(graph);
    // By node of `graph`: its new node, and the same before it was narrowed again.
    let mut narrow: Vec<NodeId> = Vec::with_capacity(graph.nodes().len());
    let mut unnarrowed: Vec<NodeId> = Vec::with_capacity(graph.nodes().len());
    let mut has_single_work = false;
    for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
        let follows_a_sum = arguments.iter().any(|&id| unnarrowed[id] != narrow[id]);
        let is_small = node.elements() <= MAX_WIDENED_SHARE * most_elements;
        let is_widened = match node.kind {
            NodeKind::Map(_) | NodeKind::View(_) => {
                follows_a_sum && (is_small || is_anomaly(graph, id))
            }
            _ => is_single(node.dtype) && is_sum(node) && !kept.contains(&id),
        };
        if is_widened {
            let inputs: Dims<NodeId> = arguments.iter().map(|&id| unnarrowed[id]).collect();
            let wide = add_in_double(&mut builder, node, &inputs);
            unnarrowed.push(wide);
            narrow.push(builder.astype(wide, node.dtype));
            continue;
        }
        has_single_work |= match node.kind {
            NodeKind::Source(_) | NodeKind::Constant(_) | NodeKind::View(_) => false,
            NodeKind::Map(Function::Cast) => false,
            _ => arguments.iter().any(|&id| is_single(graph.node(id).dtype)),
        };
        let inputs: Dims<NodeId> = arguments.iter().map(|&id| narrow[id]).collect();
        let new = if arguments.is_empty() { id } else { builder.add(node.clone(), &inputs) };
        narrow.push(new);
        unnarrowed.push(new);
    }
    has_single_work.then(|| builder.extract(narrow[graph.result_id()]))
}

/// Adds `node` on `arguments`, with all floats in double precision.
fn add_in_double(builder: &mut Builder, node: &Node, arguments: &[NodeId]) -> NodeId {
    let in_double =
        |dtype: DType| if dtype.is_exact() { dtype } else { DType::promote([dtype, DType::F64]) };
    let mut inputs: Dims<NodeId> = Dims::new();
    for (at, &id) in arguments.iter().enumerate() {
        let argument = builder.node(id).clone();
        // The rules know `x * x` and `x ** 2` by their arguments, which a conversion of each would hide.
        inputs.push(if let Some(first) = arguments[..at].iter().position(|&other| other == id) {
            inputs[first]
        } else if argument.is_constant() {
            builder.add(Node { dtype: in_double(argument.dtype), ..argument }, &[])
        } else if argument.dtype.is_exact() && !is_sum(node) {
            id
        } else {
            builder.widened(id)
        });
    }
    builder.add(Node { dtype: in_double(node.dtype), ..node.clone() }, &inputs)
}

/// Whether single precision loses nothing in `graph` but by the conversion of its result. It then has nothing to gain
/// from `f64`.
pub fn rounds_only_its_result(graph: &Graph) -> bool {
    let is_last_conversion = |id: NodeId| {
        id == graph.result_id() && matches!(graph.node(id).kind, NodeKind::Map(Function::Cast))
    };
    (0..graph.nodes().len())
        .filter(|&id| is_single(graph.node(id).dtype) && !is_last_conversion(id))
        .all(|id| !rounds(graph, id) && fits_its_type(graph, id))
}

/// Whether work on `dtype` is done in single precision.
pub(super) fn is_single(dtype: DType) -> bool {
    dtype.arithmetic().real() == DType::F32
}

/// Whether the node `id` is the result, and subtracts something from an operand. In `f32`, most digits of a mean
/// would cancel there.
fn is_anomaly(graph: &Graph, id: NodeId) -> bool {
    let is_operand =
        |id| matches!(graph.node(beneath_views(graph.nodes(), id)).kind, NodeKind::Source(_));
    id == graph.result_id()
        && matches!(graph.node(id).kind, NodeKind::Map(Function::Binary(Binary::Subtract)))
        && is_operand(graph.arguments(id)[0])
}

fn is_sum(node: &Node) -> bool {
    matches!(
        node.kind,
        NodeKind::Contract(..)
            | NodeKind::Reduce(Reduction::Sum, _)
            | NodeKind::Summarise(Summary::Running { reduction: Reduction::Sum, .. }, _)
    )
}

/// The largest products in single precision with no side under `min_side`, among those that the planner would
/// compute as they stand.
fn largest_products(graph: &Graph, min_side: f64, max_count: usize) -> Vec<NodeId> {
    let uses = graph.uses();
    // An einsum that only another sum reads is ordered together with that, which may be far less work.
    let mut is_merged = vec![false; uses.len()];
    for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
        for &argument in arguments {
            let is_einsum = matches!(graph.node(argument).kind, NodeKind::Contract(..));
            if is_einsum && is_sum(node) && uses[argument] == 1 {
                is_merged[argument] = true;
                is_merged[id] = true;
            }
        }
    }
    let mut products: Vec<(f64, NodeId)> = Vec::new();
    for (id, (node, _)) in graph.nodes().iter().enumerate() {
        if let NodeKind::Contract(subscripts, _) = &node.kind
            && is_single(node.dtype)
            && !is_merged[id]
            && Matrices::of(graph, id).is_some_and(|matrices| matrices.shortest_side >= min_side)
        {
            products.push((subscripts.extents.iter().map(|&extent| extent as f64).product(), id));
        }
    }
    products.sort_by(|a, b| b.0.total_cmp(&a.0));
    products.into_iter().take(max_count).map(|(_, id)| id).collect()
}

/// An einsum of two operands, seen as a batch of matrix products.
pub(super) struct Matrices {
    /// The least among the numbers of its rows, its columns and the terms of its sums.
    shortest_side: f64,
    /// The result's axes that are its rows, or its columns if those are fewer. A probe goes on these.
    pub probed_axes: Dims<usize>,
    /// The position among its arguments of the smaller factor.
    pub smaller: usize,
    /// That one's axes that are not of the batch.
    pub axes_within_batch: Dims<usize>,
}

impl Matrices {
    /// Those of the node `id`, if it is such an einsum and sums only indices that both operands have.
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let (NodeKind::Contract(subscripts, _), &[left, right]) =
            (&graph.node(id).kind, graph.arguments(id))
        else {
            return None;
        };
        let Subscripts { inputs, output, extents, .. } = &**subscripts;
        let factors = [left, right].map(|id| graph.node(id));
        let varies = |operand: usize, index: usize| {
            let mut axes = inputs[operand].iter().zip(&factors[operand].shape);
            axes.any(|(&each, &extent)| each == index && extent > 1)
        };
        let is_shared = |index: usize| varies(0, index) && varies(1, index);
        let is_lone_sum =
            |index: usize| extents[index] > 1 && !output.contains(&index) && !is_shared(index);
        if (0..extents.len()).any(is_lone_sum) {
            return None;
        }
        let [rows, columns] = [0, 1].map(|operand| {
            let axes: Dims<usize> =
                (0..output.len()).filter(|&axis| !varies(1 - operand, output[axis])).collect();
            (axes.iter().map(|&axis| extents[output[axis]] as f64).product::<f64>(), axes)
        });
        let smaller = usize::from(columns.0 <= rows.0);
        let (side, probed_axes) = if smaller == 0 { rows } else { columns };
        let is_batch = |index: usize| is_shared(index) && output.contains(&index);
        let axes = 0..inputs[smaller].len();
        Some(Self {
            shortest_side: side.min(subscripts.terms()),
            probed_axes,
            smaller,
            axes_within_batch: axes.filter(|&axis| !is_batch(inputs[smaller][axis])).collect(),
        })
    }
}
