//! What the norms of a job's operands alone say of its rounding.

use einstream_plan::{Function, NodeId, NodeKind};
use einstream_tensor::{Binary, Element, IndexMap, Reduction, Unary};

use super::UNIT;
use super::expression::Expression;
use super::jobs::Jobs;
#[allow(unused_imports)]
use super::prelude::*;

/// What is known of the sizes that a node's factors may reach, whichever are multiplied first.
#[derive(Clone, Copy)]
struct Scale {
    /// The product of the factors under 1. It is zero only if the node is.
    small: f64,
    /// The product of those over 1.
    large: f64,
    /// What may have vanished on the way.
    lost: f64,
}

impl Scale {
    fn of(norm: f64) -> Self {
        Self { small: norm.min(1.0), large: norm.max(1.0), lost: 0.0 }
    }

    fn times(self, other: Self) -> Self {
        let scaled = |lost: f64, by: f64| if lost == 0.0 { 0.0 } else { lost * by };
        Self {
            small: times(self.small, other.small),
            large: self.large * other.large,
            lost: scaled(self.lost, other.large) + scaled(other.lost, self.large),
        }
    }

    /// A sum is as large as its larger term.
    fn plus(self, other: Self) -> Self {
        Self {
            small: self.small.max(other.small),
            large: self.large.max(other.large),
            lost: self.lost + other.lost,
        }
    }
}

/// A product of numbers that are not zero is not zero.
fn times(a: f64, b: f64) -> f64 {
    if a * b == 0.0 && a != 0.0 && b != 0.0 { f64::MIN_POSITIVE } else { a * b }
}

fn len(shape: &[usize]) -> f64 {
    shape.iter().map(|&extent| extent as f64).product()
}

impl Expression<'_> {
    /// By node: its norm if it is an operand of another, or the result, and is not computed. It is
    /// NaN if an element is not finite.
    pub fn norms(&self, jobs: &mut Jobs<'_, '_>) -> Result<Vec<Option<f64>>> {
        let (nodes, mut norms) = (self.graph.nodes(), vec![None; self.leaves.len()]);
        let computed = nodes.iter().zip(&self.leaves).filter(|(_, leaf)| leaf.is_none());
        let used = computed.flat_map(|((_, arguments), _)| arguments.iter().copied());
        for at in used.chain([nodes.len() - 1]) {
            if let (None, Some(leaf)) = (norms[at], &self.leaves[at]) {
                let norm = jobs.norm(leaf)?;
                norms[at] = Some(if norm.is_finite() { norm } else { f64::NAN });
            }
        }
        Ok(norms)
    }

    /// What may be lost where small factors meet and vanish, before large ones scale them up.
    pub fn underflow(&self, norms: &[Option<f64>]) -> f64 {
        // A norm squares its elements, and takes the root of what was lost.
        let (limit, lost) = if self.is_linear { (1e-290, 1e-318) } else { (1e-145, 1e-159) };
        let mut scales: Vec<Scale> = Vec::with_capacity(norms.len());
        for ((node, arguments), norm) in self.graph.nodes().iter().zip(norms) {
            let inputs = arguments.iter().map(|&at| scales[at]);
            let mut scale = match (&node.kind, norm) {
                (_, &Some(norm)) => Scale::of(norm),
                (NodeKind::Contract(..) | NodeKind::Map(Function::Binary(Binary::Multiply)), _) => {
                    inputs.fold(Scale::of(1.0), Scale::times)
                }
                (NodeKind::Map(Function::Binary(Binary::Divide)), _) => {
                    let divisor = norms[arguments[1]].filter(|&norm| norm > 0.0).unwrap_or(1.0);
                    let lost = scales[arguments[1]].lost;
                    scales[arguments[0]].times(Scale { lost, ..Scale::of(1.0 / divisor) })
                }
                (NodeKind::Map(Function::Binary(Binary::Power)), _) => scales[arguments[0]],
                _ => inputs.fold(Scale::of(0.0), Scale::plus),
            };
            if norm.is_none() && 0.0 < scale.small && scale.small < limit {
                scale.lost = scale.lost.max(lost * scale.large);
            }
            scales.push(scale);
        }
        scales.last().map_or(0.0, |scale| scale.lost)
    }

    /// The value of a node that is a real number.
    fn constant(&self, at: NodeId) -> Option<f64> {
        match self.graph.nodes()[at].0.kind {
            NodeKind::Constant(value)
                if !matches!(value, einstream_tensor::Scalar::Complex(..)) =>
            {
                Some(f64::from_scalar(value))
            }
            _ => None,
        }
    }

    /// The node whose value the result is, but for conversions and views.
    fn last_computed(&self) -> NodeId {
        let nodes = self.graph.nodes();
        let mut at = nodes.len() - 1;
        while matches!(nodes[at].0.kind, NodeKind::Map(Function::Cast) | NodeKind::View(_)) {
            at = nodes[at].1[0];
        }
        at
    }

    /// A bound on the norm of the magnitude; infinite if there is none, and NaN if an operand is not
    /// finite. `result_norm` is zero for as long as it is not known.
    pub fn bound(&self, norms: &[Option<f64>], result_norm: f64) -> f64 {
        let nodes = self.graph.nodes();
        let last_computed = self.last_computed();
        let mut bounds = norms.to_vec();
        for (at, (node, arguments)) in
            nodes.iter().enumerate().filter(|(at, _)| self.leaves[*at].is_none())
        {
            let inputs: Vec<f64> =
                arguments.iter().map(|&at| bounds[at].unwrap_or(f64::INFINITY)).collect();
            let shape_of = |argument: usize| &nodes[arguments[argument]].0.shape;
            let repeats =
                |argument: usize| (len(&node.shape) / len(shape_of(argument)).max(1.0)).sqrt();
            bounds[at] = Some(match &node.kind {
                NodeKind::Contract(subscripts, _) => {
                    // By Cauchy–Schwarz, but for an index that is summed within one operand.
                    let mut holders = vec![0; subscripts.extents.len()];
                    for (operand, indices) in subscripts.inputs.iter().enumerate() {
                        let long = indices
                            .iter()
                            .zip(shape_of(operand))
                            .filter(|(_, extent)| **extent > 1);
                        let distinct: std::collections::BTreeSet<usize> =
                            long.map(|(&index, _)| index).collect();
                        distinct.into_iter().for_each(|index| holders[index] += 1);
                    }
                    let is_lone =
                        |index: &usize| holders[*index] < 2 && !subscripts.output.contains(index);
                    let lone = (0..holders.len())
                        .filter(is_lone)
                        .map(|index| (subscripts.extents[index] as f64).sqrt());
                    inputs.iter().copied().chain(lone).fold(1.0, times)
                }
                NodeKind::Reduce(Reduction::Sum, _) => {
                    inputs[0] / repeats(0).max(f64::MIN_POSITIVE)
                }
                NodeKind::View(IndexMap::UnpackTril(_)) => inputs[0] * std::f64::consts::SQRT_2,
                NodeKind::Map(Function::Unary(Unary::AbsSquared)) => {
                    2.0 * times(inputs[0], inputs[0])
                }
                // The root of one number is the result, which rounding has certainly not doubled.
                NodeKind::Map(Function::Unary(Unary::Sqrt))
                    if at == last_computed && len(&node.shape) == 1.0 && result_norm > 0.0 =>
                {
                    2.0 * inputs[0] / result_norm
                }
                // At worst everything under a root has cancelled.
                NodeKind::Map(Function::Unary(Unary::Sqrt)) => {
                    (len(&node.shape).sqrt() * inputs[0] / UNIT).sqrt()
                }
                NodeKind::Map(Function::Unary(Unary::Exp)) => f64::INFINITY,
                NodeKind::Map(Function::Binary(Binary::Multiply)) => times(inputs[0], inputs[1]),
                NodeKind::Map(Function::Binary(Binary::Divide)) => {
                    match self.leaves[arguments[1]] {
                        Some(_) if len(shape_of(1)) == 1.0 => times(inputs[0], 1.0 / inputs[1]),
                        _ => f64::INFINITY,
                    }
                }
                NodeKind::Map(Function::Binary(Binary::Power)) => match self.constant(arguments[1])
                {
                    Some(power @ 1.0..) => {
                        (power + 1.0) * times(inputs[0], inputs[0].powf(power - 1.0))
                    }
                    _ => f64::INFINITY,
                },
                NodeKind::Map(Function::Binary(_)) => {
                    inputs[0] * repeats(0) + inputs[1] * repeats(1)
                }
                _ => inputs[0],
            });
        }
        bounds[nodes.len() - 1].unwrap_or(f64::INFINITY)
    }
}
