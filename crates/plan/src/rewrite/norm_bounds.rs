//! What the norms of a job's operands alone say of its rounding.
//!
//! Computing a job's magnitude costs as much as the job. Its operands' norms take one pass over each,
//! and bound it: for `a @ b`, the norm of `|a| @ |b|` is at most that of `a` times that of `b`. All
//! norms here are Frobenius norms. A job with more than sums and products is bounded in `enclosing/`.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::SQRT_2;

use einstream_tensor::elementwise::{Algebra, Underflow, times};
use einstream_tensor::{IndexMap, Picks, Reduction, Result};

use super::{Reference, Rewritten};
use crate::{NodeId, NodeKind};

/// Where small values begin to vanish, and how much is then lost.
struct Vanishing {
    /// Values under this size may come near the least `f64`, 5e-324.
    below: f64,
    /// What such a value may lose.
    lost: f64,
}

const IN_LINEAR_JOBS: Vanishing = Vanishing { below: 1e-290, lost: 1e-318 };

/// The roots of those: a norm squares its elements, and takes the root of what was lost.
const IN_OTHER_JOBS: Vanishing = Vanishing { below: 1e-145, lost: 1e-159 };

/// A job with the norms of its operands.
pub struct NormBounds<'a> {
    reference: &'a Reference,
    /// By node of the job: its norm, if it is an operand. It is NaN if an element is not finite.
    norms: Vec<Option<f64>>,
}

/// What a run of a job has measured of one source.
#[derive(Clone, Copy)]
pub struct NormRead {
    /// That of the elements that it read; or, if it read several parts, the largest of theirs.
    pub norm: f64,
    /// Whether the norm of each part is known to be within a few powers of ten of that.
    pub has_like_parts: bool,
    /// The number of elements in the largest part.
    pub part_len: f64,
}

/// How an operand comes from a source.
struct Origin {
    source: usize,
    /// That source's node.
    node: NodeId,
    /// Whether it may be only a part of that.
    is_sliced: bool,
    /// Whether that part is taken of a reshaped array. A run may copy that first, and so measure all of it.
    is_sliced_after_reshape: bool,
    /// The most by which its norm is over that of the source's elements: it shows those of a triangle twice,
    /// and picks may repeat one.
    growth: f64,
}

impl Reference {
    /// The job with the norm of each operand: each stored array, or view of one, that it computes with.
    /// `norms_read` has, by source, what a run of the job measured of it. `norm_of` measures the
    /// operands for which that does not do.
    pub fn norm_bounds(
        &self,
        norms_read: &BTreeMap<usize, NormRead>,
        norm_of: &mut dyn FnMut(Rewritten) -> Result<f64>,
    ) -> Result<NormBounds<'_>> {
        let count = self.is_stored.len();
        let computed = (0..count).filter(|&id| !self.is_stored[id]);
        let arguments = computed.flat_map(|id| self.builder.arguments(id).iter().copied());
        // A job that only copies has its result for its operand.
        let operands: BTreeSet<NodeId> =
            arguments.chain([count - 1]).filter(|&id| self.is_stored[id]).collect();
        // By source: how many operands are views of it.
        let mut sharers: BTreeMap<usize, usize> = BTreeMap::new();
        for &id in &operands {
            if let Some(Origin { source, .. }) = self.origin_of(id) {
                *sharers.entry(source).or_default() += 1;
            }
        }
        let len = |id: NodeId| self.builder.node(id).elements();
        // A larger norm would bound the rounding too, but would hide that an operand is small enough to underflow.
        // Two slices of a source may differ widely in size, and of a single number its value is needed.
        let norm_read = |id: NodeId| {
            let Origin { source, is_sliced, is_sliced_after_reshape, growth, .. } =
                self.origin_of(id)?;
            let NormRead { norm, has_like_parts, part_len } = *norms_read.get(&source)?;
            let is_number = len(id) == 1.0;
            let may_be_of_another = is_sliced && sharers[&source] > 1 && !has_like_parts;
            let may_be_of_a_copy = is_sliced_after_reshape && (part_len > len(id) || growth > 1.0);
            (!is_number && !may_be_of_another && !may_be_of_a_copy).then_some(growth * norm)
        };
        let mut norms = vec![None; count];
        // By the node of a source: its norm, once that is measured.
        let mut source_norms: BTreeMap<NodeId, f64> = BTreeMap::new();
        for &id in &operands {
            let norm = match (norm_read(id), self.origin_of(id)) {
                (Some(norm), _) => norm,
                // A source is measured as it is stored, and once for all operands that are the whole of it,
                // as `x` and `x.T` are. For a triangle that is many times quicker than unpacking it.
                (None, Some(Origin { node, is_sliced: false, growth, .. }))
                    if growth > 1.0 || len(id) == len(node) =>
                {
                    let norm = match source_norms.get(&node) {
                        Some(&norm) => norm,
                        None => norm_of(self.exact_value_of(node))?,
                    };
                    source_norms.insert(node, norm);
                    growth * norm
                }
                (None, _) => norm_of(self.exact_value_of(id))?,
            };
            norms[id] = Some(if norm.is_finite() { norm } else { f64::NAN });
        }
        Ok(NormBounds { reference: self, norms })
    }

    /// The source that the stored node `id` is a view of, if it is of one.
    fn origin_of(&self, mut id: NodeId) -> Option<Origin> {
        let mut is_sliced = false;
        let mut is_sliced_after_reshape = false;
        let mut growth = 1.0;
        loop {
            match &self.builder.node(id).kind {
                &NodeKind::Source(source) => {
                    return Some(Origin {
                        source,
                        node: id,
                        is_sliced,
                        is_sliced_after_reshape,
                        growth,
                    });
                }
                NodeKind::View(IndexMap::UnpackTril(..)) => growth *= SQRT_2,
                // A run reads only the triangle of what it packs, and other operands may be all of it.
                NodeKind::View(IndexMap::Slice(_) | IndexMap::PackTril(..)) => is_sliced = true,
                NodeKind::View(IndexMap::Take(_, picks)) => {
                    is_sliced = true;
                    growth *= max_repeats(picks).sqrt();
                }
                NodeKind::View(IndexMap::Reshape(_)) => is_sliced_after_reshape = is_sliced,
                NodeKind::View(IndexMap::Axes(_)) => {}
                _ => return None,
            }
            id = self.builder.arguments(id)[0];
        }
    }
}

/// The bound on the magnitude.
impl NormBounds<'_> {
    /// By node of the job: its norm, if it is an operand. It is NaN if an element is not finite.
    pub(super) fn norms(&self) -> &[Option<f64>] {
        &self.norms
    }

    /// A bound on the norm of the job's magnitude. It is infinite if the job has more than sums and products, and
    /// NaN if an operand is not finite.
    pub fn magnitude(&self) -> f64 {
        // By node: a bound on the norm of its magnitude.
        let mut bounds: Vec<f64> = Vec::with_capacity(self.norms.len());
        for id in 0..self.norms.len() {
            bounds.push(if self.reference.is_stored[id] {
                self.norms[id].unwrap_or(f64::INFINITY)
            } else {
                self.bound_of(id, &bounds)
            });
        }
        bounds[bounds.len() - 1]
    }

    /// The bound for the computed node at `id`, from `bounds` of earlier ones.
    fn bound_of(&self, id: NodeId, bounds: &[f64]) -> f64 {
        let job = &self.reference.builder;
        let arguments = job.arguments(id);
        let first = bounds[arguments[0]];
        // By how much an argument's norm grows as it is broadcast: the root of the number of copies.
        let growth = |argument: NodeId| {
            (job.node(id).elements() / job.node(argument).elements().max(1.0)).sqrt()
        };
        let product = || arguments.iter().map(|&argument| bounds[argument]).fold(1.0, times);
        match &job.node(id).kind {
            NodeKind::Map(function) => {
                match function.elementwise().map(|each| each.row().error.algebra) {
                    None | Some(Algebra::Negation | Algebra::Conjugation) => first,
                    Some(Algebra::Sum | Algebra::Difference) => {
                        arguments.iter().map(|&argument| bounds[argument] * growth(argument)).sum()
                    }
                    Some(Algebra::Product) => product(),
                    // A norm does not say how small a divisor's least element is, unless it has only one.
                    Some(Algebra::Quotient) if job.node(arguments[1]).is_constant() => {
                        times(first, 1.0 / bounds[arguments[1]])
                    }
                    Some(Algebra::Quotient | Algebra::Nonlinear) => f64::INFINITY,
                }
            }
            NodeKind::Contract(subscripts, _) => {
                let shapes = arguments.iter().map(|&argument| &job.node(argument).shape[..]);
                times(product(), subscripts.norm_of_ones(shapes))
            }
            // A sum of n terms is at most √n times their norm, and `growth` is 1/√n.
            NodeKind::Reduce(Reduction::Sum, _) => {
                first / growth(arguments[0]).max(f64::MIN_POSITIVE)
            }
            NodeKind::Reduce(..) | NodeKind::Summarise(..) => f64::INFINITY,
            NodeKind::View(IndexMap::Take(_, picks)) => first * max_repeats(picks).sqrt(),
            // An element of the triangle appears twice at most.
            NodeKind::View(IndexMap::UnpackTril(..)) => first * SQRT_2,
            NodeKind::View(
                IndexMap::Slice(_)
                | IndexMap::Axes(_)
                | IndexMap::Reshape(_)
                | IndexMap::PackTril(..),
            ) => first,
            NodeKind::Source(_) | NodeKind::Constant(_) => unreachable!("these are stored"),
        }
    }
}

/// The bound on underflow.
impl NormBounds<'_> {
    /// What may be lost where small factors meet and vanish, before large ones scale them up. In
    /// `1e-200 * 1e-200 * 1e300` that is everything, if the first two are multiplied first.
    pub fn underflow(&self) -> f64 {
        let vanishing = if self.reference.is_linear { IN_LINEAR_JOBS } else { IN_OTHER_JOBS };
        let mut scales: Vec<Scale> = Vec::with_capacity(self.norms.len());
        for (id, norm) in self.norms.iter().enumerate() {
            if let Some(norm) = *norm {
                scales.push(Scale::of(norm));
                continue;
            }
            let mut scale = self.scale_of(id, &scales);
            if 0.0 < scale.small && scale.small < vanishing.below {
                scale.lost = scale.lost.max(vanishing.lost * scale.large);
            }
            scales.push(scale);
        }
        scales[scales.len() - 1].lost
    }

    /// The scale of the node at `id`, from the `scales` of earlier ones.
    fn scale_of(&self, id: NodeId, scales: &[Scale]) -> Scale {
        let node = self.reference.builder.node(id);
        let arguments = self.reference.builder.arguments(id);
        let rule = match node.elementwise() {
            Some(operation) => operation.row().error.underflow,
            None if matches!(node.kind, NodeKind::Contract(..)) => Underflow::LikeProduct,
            None => Underflow::LikeLargest,
        };
        let inputs = arguments.iter().map(|&argument| scales[argument]);
        match rule {
            Underflow::LikeLargest => inputs.fold(Scale::of(0.0), Scale::plus),
            Underflow::LikeProduct => inputs.fold(Scale::of(1.0), Scale::times),
            Underflow::LikeFirst => scales[arguments[0]],
            Underflow::LikeQuotient => {
                let divisor = self.norms[arguments[1]].filter(|&norm| norm > 0.0).unwrap_or(1.0);
                let inverse = Scale { lost: scales[arguments[1]].lost, ..Scale::of(1.0 / divisor) };
                scales[arguments[0]].times(inverse)
            }
        }
    }
}

/// The sizes that a node's factors may reach, whichever of them the planner multiplies first.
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
        // Where nothing is lost, an infinite factor must not make NaN of it.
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

/// A bound on how often `picks` has one index.
pub(super) fn max_repeats(picks: &Picks) -> f64 {
    picks.picked().map(|run| if run.step == 0 { run.len as f64 } else { 1.0 }).sum()
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{Binary, DType, Scalar};

    use super::super::naive::{Array, Bench, evaluate};
    use super::*;
    use crate::{Graph, Node};

    fn measured<'a>(reference: &'a Reference, sources: &[Array]) -> NormBounds<'a> {
        reference
            .norm_bounds(&BTreeMap::new(), &mut |operand| Ok(evaluate(&operand, sources).norm()))
            .unwrap()
    }

    /// Whether the norms give a bound on the magnitude of `graph`, which is then checked.
    fn has_true_bound(graph: &Graph, sources: &[Array]) -> bool {
        let reference = Reference::of(graph);
        let magnitude = evaluate(&reference.magnitude(), sources).norm();
        let bound = measured(&reference, sources).magnitude();
        assert!(magnitude <= bound, "{graph:?}");
        bound.is_finite()
    }

    #[test]
    fn norms_bound_the_magnitude_of_sums_and_products_alone() {
        let mut bounded = 0;
        for (graph, sources) in Bench::every_operation_on_products() {
            let has_bound = has_true_bound(&graph, &sources);
            assert_eq!(has_bound, Reference::of(&graph).is_linear, "{graph:?}");
            bounded += usize::from(has_bound);
        }
        // At least the sums of a + b, a - b, a * b and -a.
        assert!(bounded >= 4, "{bounded}");
    }

    #[test]
    fn norms_bound_the_magnitude_beside_a_number() {
        for function in [Binary::Add, Binary::Subtract, Binary::Multiply, Binary::Divide] {
            for value in [-300.0, 0.004] {
                let mut bench = Bench::default();
                let [a, b] = [[2, 3], [3, 4]].map(|shape| bench.random(&shape, DType::F64));
                let product = bench.einsum("ik,kj->ij", &[a, b]);
                let number = Node::constant(Scalar::Real(value), DType::F64);
                let number = bench.builder.add(number, &[]);
                let result = bench.builder.binary(function, product, number).unwrap();
                let (graph, sources) = bench.finish(result);
                assert!(has_true_bound(&graph, &sources), "{function:?} with {value}");
            }
        }
    }

    #[test]
    fn the_bound_is_sharp_on_arrays_of_ones() {
        for expression in ["ik,kj->ij", "ik,kj->", "ik,lj->ij"] {
            let mut bench = Bench::default();
            let a = bench.array(Array::real(&[2, 3], &[1.0; 6]), DType::F64);
            let b = bench.array(Array::real(&[3, 4], &[1.0; 12]), DType::F64);
            let product = bench.einsum(expression, &[a, b]);
            let (graph, sources) = bench.finish(product);
            let reference = Reference::of(&graph);
            let magnitude = evaluate(&reference.magnitude(), &sources).norm();
            let bound = measured(&reference, &sources).magnitude();
            assert!((bound / magnitude - 1.0).abs() < 1e-12, "{expression}: {bound}, {magnitude}");
        }
    }

    #[test]
    fn underflow_counts_only_where_small_factors_can_meet() {
        let lost = |factors: [f64; 3]| {
            let mut bench = Bench::default();
            let factors = factors.map(|x| bench.array(Array::real(&[], &[x]), DType::F64));
            let product = bench.einsum(",,->", &factors);
            let (graph, sources) = bench.finish(product);
            measured(&Reference::of(&graph), &sources).underflow()
        };
        assert!(lost([1e-200, 1e-200, 1e300]) >= 1e-100);
        assert_eq!(lost([1e-200, 1e100, 1e200]), 0.0);
        assert_eq!(lost([1e-200, 0.0, 1e300]), 0.0);
    }
}
