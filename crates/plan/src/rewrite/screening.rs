//! What screening must know of a job's graph: which sources it may thin out, and what that can do to the result.

use std::collections::BTreeMap;

use einstream_tensor::{IndexMap, Reduction, Result};

use super::{Reference, Rewritten};
use crate::{Graph, NodeId, NodeKind};

/// The largest share of a source's norm that may be left out.
pub const MAX_SCREENED_SHARE: f64 = 1e-2;

/// No job is taken to cancel more than this, however many terms it sums.
const MAX_CANCELLATION: f64 = 1e5;

/// How a linear job's result answers to changes in some of its sources.
pub struct Sensitivity {
    /// If the share `δ` of each one's norm is left out, the result moves by at most `δ` times this.
    pub slope: f64,
    /// The norm that the result would have, were the signs of all elements random.
    pub likely_norm: f64,
}

/// The sources whose tiles of zeros a plan of `graph` would skip. Strides cannot say where those are, so they
/// must not be sliced or reshaped.
pub fn screenable_sources(graph: &Graph) -> Vec<usize> {
    let mut numbers: Vec<usize> = (0..graph.sources().len()).collect();
    for (node, arguments) in graph.nodes() {
        if matches!(
            node.kind,
            NodeKind::View(IndexMap::Slice(_) | IndexMap::Reshape(_) | IndexMap::Take(..))
        ) {
            let source = source_below(graph, arguments[0], |_| true);
            numbers.retain(|&number| Some(number) != source);
        }
    }
    numbers
}

/// The two sources, which may be one, if they are read for nothing but the job's only einsum, which
/// multiplies just them.
pub fn lone_factors(graph: &Graph) -> Option<[usize; 2]> {
    let is_einsum = |&id: &NodeId| matches!(graph.node(id).kind, NodeKind::Contract(..));
    let [einsum] = (0..graph.nodes().len()).filter(is_einsum).collect::<Vec<_>>()[..] else {
        return None;
    };
    let source_of = |id: NodeId| source_below(graph, id, |view| matches!(view, IndexMap::Axes(_)));
    let &[a, b] = graph.arguments(einsum) else { return None };
    let factors = [source_of(a)?, source_of(b)?];
    let is_elsewhere = |id: NodeId| {
        let is_transpose = matches!(graph.node(id).kind, NodeKind::View(IndexMap::Axes(_)));
        let mut sources = graph.arguments(id).iter().filter_map(|&argument| source_of(argument));
        id != einsum && !is_transpose && sources.any(|source| factors.contains(&source))
    };
    // A product that meets itself again is not linear in its errors.
    let mut uses_it = vec![0usize; graph.nodes().len()];
    for id in einsum..uses_it.len() {
        let through = graph.arguments(id).iter().map(|&argument| uses_it[argument]);
        uses_it[id] = through.fold(usize::from(id == einsum), usize::saturating_add);
    }
    (uses_it[graph.result_id()] == 1 && !(0..graph.nodes().len()).any(is_elsewhere))
        .then_some(factors)
}

/// The source that the node `id` is, through views that `passes` accepts.
fn source_below(
    graph: &Graph,
    mut id: NodeId,
    passes: impl Fn(&IndexMap) -> bool,
) -> Option<usize> {
    loop {
        match &graph.node(id).kind {
            NodeKind::Source(number) => return Some(*number),
            NodeKind::View(view) if passes(view) => id = graph.arguments(id)[0],
            _ => return None,
        }
    }
}

impl Reference {
    /// The sensitivity of the job of `graph`, which must be linear, to the sources that are in `screened` with
    /// their norms. `norm_of` measures any other operand.
    ///
    /// The bound on the job's magnitude is a polynomial in its operands' norms, with no negative coefficient.
    /// What is left out of the result is at most what that gains if those norms grow by what is left out of
    /// them, and that gain is convex in their growth.
    pub fn sensitivity(
        &self,
        graph: &Graph,
        screened: &BTreeMap<usize, f64>,
        norm_of: &mut dyn FnMut(Rewritten) -> Result<f64>,
    ) -> Result<Sensitivity> {
        // The operands are met in the same order both times.
        let mut measured = Vec::new();
        let mut magnitude = |growth: f64| -> Result<f64> {
            let mut count = 0;
            let bounds = self.norm_bounds(&BTreeMap::new(), &mut |operand| {
                if let Some(norm) = operand.origins.first().and_then(|source| screened.get(source))
                {
                    // Unpacking shows an element twice at most.
                    let nodes = operand.graph.nodes().iter();
                    let unpackings = nodes.filter(|(node, _)| {
                        matches!(node.kind, NodeKind::View(IndexMap::UnpackTril(..)))
                    });
                    return Ok(growth * norm * 2f64.powi(unpackings.count() as i32).sqrt());
                }
                if count == measured.len() {
                    measured.push(norm_of(operand)?);
                }
                count += 1;
                Ok(measured[count - 1])
            })?;
            Ok(bounds.magnitude())
        };
        let plain = magnitude(1.0)?;
        let slope = (magnitude(1.0 + MAX_SCREENED_SHARE)? - plain) / MAX_SCREENED_SHARE;
        let terms: f64 = (0..graph.nodes().len()).map(|id| terms_in_sum(graph, id)).product();
        Ok(Sensitivity { slope, likely_norm: plain / terms.sqrt().min(MAX_CANCELLATION) })
    }
}

/// How many terms the node `id` adds up for each of its elements.
fn terms_in_sum(graph: &Graph, id: NodeId) -> f64 {
    match &graph.node(id).kind {
        NodeKind::Contract(subscripts, _) => {
            let summed =
                (0..subscripts.extents.len()).filter(|index| !subscripts.output.contains(index));
            summed.map(|index| subscripts.extents[index] as f64).product()
        }
        NodeKind::Reduce(Reduction::Sum, axes) => {
            let shape = &graph.node(graph.arguments(id)[0]).shape;
            axes.iter().map(|&axis| shape[axis] as f64).product()
        }
        _ => 1.0,
    }
}
