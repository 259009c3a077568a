//! Witnesses: the numbers that a run measures for its enclosure, as side results.

use einstream_tensor::elementwise::Measurement;
use einstream_tensor::types::Complex64;
use einstream_tensor::{
    ArrayInfo, Binary, DType, Dims, Element, Elementwise, Operation, Reduction, Result, Unary,
};

use super::super::builder::Builder;
use super::super::{NormBounds, Probe};
use super::own_types::{Matrices, is_single};
use super::typical::{Sample, least_of_divisor, samples};
use super::{Enclosing, Evidence, ProductError, Roundings};
use crate::{Function, Graph, Node, NodeId, NodeKind, Plan};

/// The choice takes quadratic time, so a graph of more nodes has no witnesses.
const MAX_NODES: usize = 200;

/// A job is tried only if its typical bound is this many times under what is allowed.
const LEAST_HEADROOM: f64 = 2.0;

/// A witness that costs much is left out if this much headroom is left without it...
const HEADROOM_BESIDE_DEAR: f64 = 4.0;

/// ...and one that costs little if this much is, since data is not always typical.
const HEADROOM_BESIDE_CHEAP: f64 = 1000.0;

/// A witness costs little if it takes under this share of the job's work.
const CHEAP_SHARE: f64 = 0.03;

/// A witness without which the bound is under this many times as large is of no use.
const LEAST_GAIN: f64 = 1.25;

/// A product does about so many multiply-adds while a sweep goes over one element.
const POINTS_PER_SWEPT_ELEMENT: f64 = 64.0;

/// The run measures an operand in pieces of about this many elements, and each piece's norm bounds its peak.
const GAUGED_PIECE_LEN: f64 = 32768.0;

/// Among many sums of squares, the greatest is about so many times the usual one. So is the greatest error that a probe
/// shows among the rows of a product.
const WORST_ROW_FACTOR: f64 = 1.6;

/// What a run measures of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Witness {
    /// Its greatest absolute value.
    Peak(NodeId),
    /// Its least.
    Least(NodeId),
    /// If it is a batch of products: the greatest sum of squares among the matrices of its smaller factor.
    BatchSquares(NodeId),
}

/// What is expected of a job, and asked of it.
#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    /// The error that is allowed of a result of a given norm.
    pub allowed: &'a dyn Fn(f64) -> f64,
    /// The relative error that a probe will prove of a product in `f32`.
    pub product_error: f64,
    /// Those of its sums.
    pub roundings: Roundings,
}

/// Something that a run may measure.
#[derive(Clone, Copy)]
enum Measure {
    Witness(Witness),
    /// The norms of all operands.
    Norms,
}

impl Enclosing<'_> {
    /// The products that are probed, each with its axes that the probe goes on.
    pub fn probed_products(self) -> Vec<(NodeId, Dims<usize>)> {
        let is_probed = |&id: &NodeId| self.has_probes && is_single(self.arithmetic_of(id));
        let probed = (0..self.graph.nodes().len()).filter(is_probed);
        probed.filter_map(|id| Some((id, Matrices::of(self.graph, id)?.probed_axes))).collect()
    }

    /// For the batch of products at `id`: its smaller factor, and that one's axes within a matrix.
    fn smaller_factor(self, id: NodeId) -> Option<(NodeId, Dims<usize>)> {
        let Matrices { smaller, axes_within_batch, .. } = Matrices::of(self.graph, id)?;
        let factor = self.graph.arguments(id)[smaller];
        let is_batch = axes_within_batch.len() < self.graph.node(factor).shape.len();
        is_batch.then_some((factor, axes_within_batch))
    }

    /// The fewest witnesses with which typical data would be shown to be good enough, and whether the operands'
    /// norms are needed too. Gives `None` if no witnesses would do.
    pub fn choose_witnesses(self, outlook: Outlook<'_>) -> Option<(Vec<Witness>, bool)> {
        if self.graph.nodes().len() > MAX_NODES {
            return None;
        }
        let unmeasured = self.no_evidence(outlook.roundings);
        let samples = samples(self.graph, &self.enclosures(&unmeasured));
        let error_with = |measures: &[(f64, Measure)]| {
            let measures = measures.iter().map(|&(_, measure)| measure);
            self.error(&self.typical_evidence(&samples, measures, outlook))
        };
        let result_norm =
            self.graph.result().elements().sqrt() * samples[self.graph.result_id()].size();
        let allowed = (outlook.allowed)(result_norm);

        // All are taken, and then each is left out that can be, the dearest first.
        let mut kept = self.candidates();
        kept.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut error = error_with(&kept);
        if LEAST_HEADROOM * error > allowed {
            return None;
        }
        let job_work: f64 = (0..self.graph.nodes().len()).map(|id| self.work_of(id)).sum();
        for at in (0..kept.len()).rev() {
            let (cost, measure) = kept.remove(at);
            let is_cheap = cost < CHEAP_SHARE * job_work;
            let headroom = if is_cheap { HEADROOM_BESIDE_CHEAP } else { HEADROOM_BESIDE_DEAR };
            let without = error_with(&kept);
            let is_useless = without <= LEAST_GAIN * error && LEAST_HEADROOM * without <= allowed;
            if is_useless || headroom * without <= allowed {
                error = without;
            } else {
                kept.insert(at, (cost, measure));
            }
        }
        let witness = |&(_, measure): &(f64, Measure)| match measure {
            Measure::Witness(witness) => Some(witness),
            Measure::Norms => None,
        };
        let witnesses: Vec<Witness> = kept.iter().filter_map(witness).collect();
        let needs_norms = witnesses.len() < kept.len();
        Some((witnesses, needs_norms))
    }

    /// The witness that the result itself shows, if that is a real square root: the least of its argument. A side
    /// result for it would keep a product from taking the root as it stores its sums.
    pub fn witness_in_result(self) -> Option<Witness> {
        let id = self.graph.result_id();
        let node = self.graph.node(id);
        let is_root = node.elementwise().is_some()
            && !node.dtype.is_complex()
            && self.as_computed(id).0 == Elementwise::Unary(Unary::Sqrt);
        is_root.then(|| Witness::Least(self.graph.arguments(id)[0]))
    }

    /// About the time that the node `id` takes, in that of a sweep over one element.
    fn work_of(self, id: NodeId) -> f64 {
        let node = self.graph.node(id);
        match &node.kind {
            NodeKind::Contract(subscripts, _) => {
                node.elements() * (1.0 + subscripts.terms() / POINTS_PER_SWEPT_ELEMENT)
            }
            NodeKind::View(_) => 0.0,
            _ => node.elements(),
        }
    }

    /// All that might be measured, each with its work.
    fn candidates(self) -> Vec<(f64, Measure)> {
        let nodes = self.graph.nodes();
        let last_computed = self.last_computed();
        let is_searched = self.searched_for_nans();
        // By node: the work of computing it once more from what is stored anyway.
        let mut costs: Vec<f64> = Vec::with_capacity(nodes.len());
        let mut norms_cost = 0.0;
        // Each witness, after the node that it goes over.
        let mut candidates = Vec::new();
        for (id, (node, arguments)) in nodes.iter().enumerate() {
            let is_repeated = matches!(node.kind, NodeKind::Map(_) | NodeKind::View(_));
            let inputs = || arguments.iter().filter(|_| is_repeated);
            costs.push(node.elements() + inputs().map(|&id| costs[id]).sum::<f64>());
            let has_peak = match node.kind {
                NodeKind::Source(_) => {
                    // The squares are summed while the elements are in the cache.
                    norms_cost += node.elements() / 4.0;
                    true
                }
                // A sum may add its two terms apart, and its rounding then goes by their sizes.
                NodeKind::Map(Function::Binary(Binary::Add)) => false,
                NodeKind::Map(_) | NodeKind::Contract(..) | NodeKind::Reduce(..) => true,
                NodeKind::Constant(_) | NodeKind::View(_) | NodeKind::Summarise(..) => false,
            };
            if has_peak && id < last_computed && !is_searched[id] && !node.dtype.is_exact() {
                candidates.push((id, Witness::Peak(id)));
            }
            if let Some((factor, _)) = self.smaller_factor(id) {
                candidates.push((factor, Witness::BatchSquares(id)));
            }
            if node.elementwise() == Some(Elementwise::Binary(Binary::NotEqual))
                && matches!(nodes[arguments[1]].0.kind, NodeKind::Constant(value) if Complex64::from_scalar(value) == Complex64::ZERO)
                && !nodes[arguments[0]].0.dtype.is_exact()
            {
                candidates.push((arguments[0], Witness::Least(arguments[0])));
            }
            // An operation's pole is where its last argument is zero.
            if let (Some(operation), Some(&last)) = (node.elementwise(), arguments.last())
                && operation.row().has_pole
                && operation != Elementwise::Binary(Binary::Power)
                && !nodes[last].0.is_constant()
                && !matches!(nodes[last].0.dtype, DType::Bool | DType::U64)
            {
                candidates.push((last, Witness::Least(last)));
            }
        }
        let priced = candidates.into_iter().filter_map(|(id, witness)| {
            (nodes[id].0.elements() > 0.0).then_some((costs[id], Measure::Witness(witness)))
        });
        priced.chain([(norms_cost, Measure::Norms)]).collect()
    }

    /// What `measures` would show if the nodes were like `samples`.
    fn typical_evidence(
        self,
        samples: &[Sample],
        measures: impl Iterator<Item = Measure>,
        outlook: Outlook<'_>,
    ) -> Evidence {
        let len = |id: NodeId| self.graph.node(id).elements();
        let norm = |id: NodeId| len(id).sqrt() * samples[id].size();
        let mut evidence = self.no_evidence(outlook.roundings);
        evidence.result_norm = norm(self.graph.result_id());
        for (id, axes) in self.probed_products() {
            let shape = &self.graph.node(id).shape;
            let row_len: f64 = axes.iter().map(|&axis| shape[axis] as f64).product();
            let peak =
                WORST_ROW_FACTOR * outlook.product_error * row_len.sqrt() * samples[id].size();
            evidence
                .products
                .insert(id, ProductError { norm: outlook.product_error * norm(id), peak });
        }
        for measure in measures {
            match measure {
                Measure::Witness(witness @ Witness::Peak(id)) => {
                    evidence.note(witness, samples[id].peak(len(id)))
                }
                Measure::Witness(witness @ Witness::Least(id)) => {
                    evidence.note(witness, least_of_divisor(self.graph, id, samples[id]));
                }
                Measure::Witness(witness @ Witness::BatchSquares(id)) => {
                    let (factor, axes) =
                        self.smaller_factor(id).expect("it is a batch of products");
                    let shape = &self.graph.node(factor).shape;
                    let matrix_len: f64 = axes.iter().map(|&axis| shape[axis] as f64).product();
                    evidence.note(
                        witness,
                        WORST_ROW_FACTOR * matrix_len * samples[factor].size().powi(2),
                    );
                }
                Measure::Norms => {
                    let is_source =
                        |&id: &NodeId| matches!(self.graph.node(id).kind, NodeKind::Source(_));
                    for id in (0..samples.len()).filter(is_source) {
                        let measured = &mut evidence.measurements[id];
                        let peak = measured.peak.min(GAUGED_PIECE_LEN.sqrt() * samples[id].size());
                        *measured = Measurement { peak, norm: norm(id), ..*measured };
                    }
                }
            }
        }
        evidence
    }

    /// By node: whether the job looks for NaNs in it, or in element-wise work on it. It is then likely to have some,
    /// which a witness of its peak would show in place of that.
    fn searched_for_nans(self) -> Vec<bool> {
        let nodes = self.graph.nodes();
        let mut is_searched = vec![false; nodes.len()];
        for (id, (node, arguments)) in nodes.iter().enumerate().rev() {
            let is_test = node.elementwise().is_some()
                && matches!(
                    self.as_computed(id).0,
                    Elementwise::Unary(Unary::IsNan | Unary::IsFinite)
                );
            if is_test
                || (is_searched[id] && matches!(node.kind, NodeKind::View(_) | NodeKind::Map(_)))
            {
                arguments.iter().for_each(|&argument| is_searched[argument] = true);
            }
        }
        is_searched
    }

    /// The job's graph with a side result for each of `witnesses`, and then two for each of its
    /// [probed products](Self::probed_products). With the residual as a matrix that has a column for each of the
    /// probe's vectors, those are the sum of its squares, and the greatest such sum in one row. The graph's
    /// sources are the job's, and then the `vectors` of each product.
    pub fn with_witnesses(self, witnesses: &[Witness], vectors: &[&ArrayInfo]) -> Result<Graph> {
        let mut builder = Builder::starting_with(self.graph);
        let mut sides = Vec::new();
        for &witness in witnesses {
            let (reduction, sizes) = match witness {
                Witness::Peak(id) => (Reduction::Max, builder.unary(Unary::Abs, id)),
                Witness::Least(id) => (Reduction::Min, builder.unary(Unary::Abs, id)),
                Witness::BatchSquares(id) => {
                    let (factor, axes) =
                        self.smaller_factor(id).expect("it is a batch of products");
                    let widened = builder.widened(factor);
                    let squares = builder.unary(Unary::AbsSquared, widened);
                    (Reduction::Max, builder.reduce(Reduction::Sum, squares, &axes)?)
                }
            };
            sides.push(builder.reduce_all(reduction, sizes)?);
        }
        for ((id, axes), vectors) in self.probed_products().into_iter().zip(vectors) {
            let probe = Probe { axes: &axes, vectors };
            let vectors = builder.source(vectors);
            // The product of the same factors in `f64`, which the planner will multiply by the vectors first.
            let node = self.graph.node(id);
            let factors: Dims<NodeId> =
                self.graph.arguments(id).iter().map(|&factor| builder.widened(factor)).collect();
            let NodeKind::Contract(subscripts, _) = &node.kind else {
                unreachable!("it is a product")
            };
            let kind = NodeKind::Contract(subscripts.clone(), None);
            let dtype = DType::promote([node.dtype, DType::F64]);
            let exact = builder.add(Node { kind, dtype, shape: node.shape.clone() }, &factors);
            let expected = probe.add_product(&mut builder, exact, vectors)?;
            let found = probe.add_product(&mut builder, id, vectors)?;
            let residual = builder.binary(Binary::Subtract, expected, found)?;
            let squares = builder.unary(Unary::AbsSquared, residual);
            let last_axis = builder.node(squares).shape.len() - 1;
            let by_row = builder.reduce(Reduction::Sum, squares, &[last_axis])?;
            sides.push(builder.reduce_all(Reduction::Sum, by_row)?);
            sides.push(builder.reduce_all(Reduction::Max, by_row)?);
        }
        let mut graph = builder.appended_to(self.graph);
        graph.set_results(self.graph.result_id(), sides);
        Ok(graph)
    }

    /// The type that the side result `id` of `graph` is computed in.
    pub fn side_type(self, graph: &Graph, id: NodeId) -> DType {
        self.rungs.arithmetic(graph.node(id).dtype)
    }

    /// Whether `plan` computes each probed product once. A witness of another computation of it would prove nothing.
    pub fn is_witnessed_by(self, plan: &Plan) -> bool {
        let steps =
            plan.stages.iter().flat_map(|stage| stage.live_steps().map(|at| &stage.terms[at]));
        let single_products = steps.filter(|term| {
            is_single(term.dtype) && matches!(term.operation(), Some(Operation::Product { .. }))
        });
        !self.has_probes || single_products.count() == self.probed_products().len()
    }
}

/// A bound on the norm whose square was summed to `squares`, in which the least terms may have vanished.
pub fn root_of_squares(squares: f64) -> f64 {
    const LEAST_NORM: f64 = 1e-150;
    squares.sqrt() + LEAST_NORM
}

impl Evidence {
    /// Enters the norms of the operands that `bounds` has.
    pub fn note_norms(&mut self, bounds: &NormBounds<'_>) {
        for (measured, norm) in self.measurements.iter_mut().zip(bounds.norms()) {
            measured.norm = measured.norm.min(norm.unwrap_or(f64::INFINITY));
        }
    }

    /// Enters the `value` that `witness` has shown.
    pub fn note(&mut self, witness: Witness, value: f64) {
        match witness {
            Witness::Peak(id) => self.measurements[id].peak = self.measurements[id].peak.min(value),
            Witness::Least(id) => self.measurements[id].least = value,
            Witness::BatchSquares(id) => {
                self.batch_norms.insert(id, root_of_squares(value));
            }
        }
    }
}
