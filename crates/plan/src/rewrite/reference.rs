//! What a computed result is checked against: two other graphs for a job's.
//!
//! - The *exact* graph is the job's in double precision, with no rounding between floats and no fixed
//!   order of contraction.
//! - The *magnitude* is, at each element, what a relative error of 1 in every operation could add up
//!   to, to first order. For sums and products that is the graph with every sign made positive: the
//!   magnitude of `a @ b - c` is `|a| @ |b| + |c|`. Each element-wise operation's rule is in its row
//!   of the table in [`einstream_tensor::elementwise`].

mod reductions;

use std::cell::RefCell;

use einstream_tensor::elementwise::{Algebra, Argument, Calculator, Quantity, Row};
use einstream_tensor::types::Complex64;
use einstream_tensor::{
    Binary, DType, Dims, Element, IndexMap, Reduction, Scalar, Summary, Ternary, Triangle, Unary,
};

use super::Rewritten;
use super::builder::Builder;
use crate::graph::is_top;
use crate::{Function, Graph, Node, NodeId, NodeKind};

/// The exact graph and the magnitude of one job. Every graph that it gives is offered the job's sources.
pub struct Reference {
    /// The job's nodes, at the positions that they have in its graph, and then the new ones.
    pub(super) builder: Builder,
    /// By node of the job: its exact value.
    exact: Vec<NodeId>,
    /// By node of the job: whether it is a source, a constant, or a view of one.
    pub(super) is_stored: Vec<bool>,
    /// By node of the job: whether no rounding touches it.
    is_exact: Vec<bool>,
    /// The magnitude of the job's result.
    magnitude: NodeId,
    /// Whether the job has only sums and products.
    pub is_linear: bool,
    /// Whether its result is of integers that no rounding has touched.
    pub is_integral: bool,
    /// Whether it is, and would be in the job's own types too, as the index of a greatest element is.
    pub is_integral_in_own_types: bool,
    /// Whether it converts floats that may have been rounded to integers, which may then be off by one.
    pub truncates: bool,
    /// The number of its element-wise operations.
    pub operations: usize,
}

impl Reference {
    /// The reference for the job that computes `graph`.
    pub fn of(graph: &Graph) -> Self {
        let nodes = || graph.nodes().iter().map(|(node, _)| node);
        let mut reference = Self {
            builder: Builder::starting_with(graph),
            exact: Vec::with_capacity(graph.nodes().len()),
            is_stored: Vec::with_capacity(graph.nodes().len()),
            magnitude: 0,
            is_linear: true,
            is_exact: Vec::with_capacity(graph.nodes().len()),
            is_integral: false,
            is_integral_in_own_types: false,
            truncates: false,
            operations: nodes().filter(|node| matches!(node.kind, NodeKind::Map(_))).count(),
        };
        for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
            let inputs: Dims<NodeId> = arguments.iter().map(|&id| reference.exact[id]).collect();
            reference.is_linear &= reference.is_linear_step(node, &inputs);
            reference.is_stored.push(match node.kind {
                NodeKind::Source(_) | NodeKind::Constant(_) => true,
                NodeKind::View(_) => reference.is_stored[arguments[0]],
                NodeKind::Map(_)
                | NodeKind::Contract(..)
                | NodeKind::Reduce(..)
                | NodeKind::Summarise(..) => false,
            });
            let is_exact = arguments.iter().all(|&argument| reference.is_exact[argument])
                && !rounds(graph, id);
            reference.is_exact.push(is_exact);
            reference.truncates |= !is_exact
                && node.kind == NodeKind::Map(Function::Cast)
                && node.dtype.is_exact()
                && !graph.node(arguments[0]).dtype.is_exact();
            let exact = reference.add_exact(id, node, &inputs);
            reference.exact.push(exact);
        }
        reference.is_integral =
            graph.result().dtype.is_exact() && reference.is_exact[graph.result_id()];
        reference.is_integral_in_own_types =
            reference.is_integral && (0..graph.nodes().len()).all(|id| fits_its_type(graph, id));
        let mut magnitudes = Vec::with_capacity(graph.nodes().len());
        for (id, (node, arguments)) in graph.nodes().iter().enumerate() {
            magnitudes.push(reference.add_magnitude(id, node, arguments, &magnitudes));
        }
        reference.magnitude = magnitudes[graph.result_id()];
        reference
    }

    /// The exact result.
    pub fn exact(&self) -> Rewritten {
        self.exact_value_of(self.exact.len() - 1)
    }

    /// The magnitude of the result.
    pub fn magnitude(&self) -> Rewritten {
        self.builder.extract(self.magnitude)
    }

    /// The exact value of one node of the job.
    pub(super) fn exact_value_of(&self, id: NodeId) -> Rewritten {
        self.builder.extract(self.exact[id])
    }

    /// Whether `node` is a sum or a product of `inputs`, the exact values of its arguments.
    fn is_linear_step(&self, node: &Node, inputs: &[NodeId]) -> bool {
        match node.kind {
            NodeKind::Reduce(reduction, _) => return reduction == Reduction::Sum,
            NodeKind::Summarise(..) => return false,
            _ => {}
        }
        let Some(operation) = node.elementwise() else { return true };
        match operation.row().error.algebra {
            Algebra::Sum
            | Algebra::Difference
            | Algebra::Negation
            | Algebra::Conjugation
            | Algebra::Product => true,
            Algebra::Quotient => self.builder.node(inputs[1]).is_constant(),
            Algebra::Nonlinear => false,
        }
    }

    /// The exact value of the job's `node`, which is at `id`, from those of its arguments.
    fn add_exact(&mut self, id: NodeId, node: &Node, inputs: &[NodeId]) -> NodeId {
        let input_type = || self.builder.node(inputs[0]).dtype;
        let mut exact = node.clone();
        if !node.dtype.is_exact() {
            exact.dtype = DType::promote([node.dtype, DType::F64]);
        }
        match &mut exact.kind {
            NodeKind::Source(_) => return id,
            NodeKind::Map(Function::Cast) if only_rounds(input_type(), node.dtype) => {
                return inputs[0];
            }
            NodeKind::View(_) => exact.dtype = input_type(),
            NodeKind::Contract(_, path) => *path = None,
            NodeKind::Constant(_)
            | NodeKind::Map(_)
            | NodeKind::Reduce(..)
            | NodeKind::Summarise(..) => {}
        }
        self.builder.add(exact, inputs)
    }

    /// The magnitude of the job's `node`, which is at `id`. `magnitudes` has those of earlier nodes.
    fn add_magnitude(
        &mut self,
        id: NodeId,
        node: &Node,
        arguments: &[NodeId],
        magnitudes: &[NodeId],
    ) -> NodeId {
        // A probe computes a linear job in another order, and in floats.
        let is_exact = self.is_stored[id] || (self.is_exact[id] && !self.is_linear);
        if is_exact || self.is_rounded_once(node, arguments) {
            let widened = self.builder.widened(self.exact[id]);
            return self.builder.unary(Unary::Abs, widened);
        }
        let inputs: Dims<NodeId> = arguments.iter().map(|&id| magnitudes[id]).collect();
        let kind = match &node.kind {
            // Rounding may change which values are the first, and nothing bounds how far their indices then move.
            NodeKind::Map(Function::Unary(Unary::Imag))
                if is_top(self.builder.nodes(), arguments[0]) =>
            {
                return self.calculate(|quantity| quantity(inputs[0]) * f64::NAN);
            }
            NodeKind::Reduce(Reduction::Product, _) | NodeKind::Summarise(..) => {
                return self.add_magnitude_of_reduction(id, node, arguments, &inputs);
            }
            NodeKind::Map(function) => {
                return match function.elementwise() {
                    Some(operation) => self.add_formula(operation.row(), id, arguments, &inputs),
                    None => inputs[0],
                };
            }
            NodeKind::Contract(subscripts, _) => NodeKind::Contract(subscripts.clone(), None),
            NodeKind::View(IndexMap::UnpackTril(_, Triangle::Antisymmetric)) => {
                // The upper triangle comes out negative.
                let unpacked =
                    self.builder.add(Node { dtype: DType::F64, ..node.clone() }, &inputs);
                return self.builder.unary(Unary::Abs, unpacked);
            }
            NodeKind::Reduce(Reduction::Sum, _) | NodeKind::View(_) => node.kind.clone(),
            // Any element may turn out to be the least or the greatest.
            NodeKind::Reduce(Reduction::Min | Reduction::Max, axes) => {
                NodeKind::Reduce(Reduction::Max, axes.clone())
            }
            NodeKind::Source(_) | NodeKind::Constant(_) => unreachable!("these are stored"),
        };
        self.builder.add(Node { kind, dtype: DType::F64, shape: node.shape.clone() }, &inputs)
    }

    /// Whether `node` is a sum or a difference of two stored arrays. That is rounded once, whatever
    /// cancels, so its magnitude is its own absolute value. This does not hold in a linear job: a probe
    /// splits the sum, and rounds each side.
    fn is_rounded_once(&self, node: &Node, arguments: &[NodeId]) -> bool {
        let algebra = node.elementwise().map(|operation| operation.row().error.algebra);
        let is_exact_in_f64 = |&id: &NodeId| {
            let dtype = self.builder.node(self.exact[id]).dtype;
            self.is_stored[id] && !matches!(dtype, DType::I64 | DType::U64)
        };
        !self.is_linear
            && matches!(algebra, Some(Algebra::Sum | Algebra::Difference))
            && arguments.iter().all(is_exact_in_f64)
    }

    /// The magnitude that `row` states for the job's node at `id`.
    fn add_formula(
        &mut self,
        row: &Row,
        id: NodeId,
        arguments: &[NodeId],
        their_magnitudes: &[NodeId],
    ) -> NodeId {
        let calculator = NodeCalculator(RefCell::new(&mut self.builder));
        let argument = |(&id, &magnitude): (&NodeId, &NodeId)| Argument {
            value: Quantity::new(&calculator, self.exact[id]),
            magnitude: Quantity::new(&calculator, magnitude),
            is_exact: self.is_exact[id],
        };
        let arguments: Vec<_> = arguments.iter().zip(their_magnitudes).map(argument).collect();
        (row.error.magnitude)(Quantity::new(&calculator, self.exact[id]), &arguments).id()
    }

    /// Adds the nodes of `formula`, which is given what makes a quantity of a node.
    fn calculate(
        &mut self,
        formula: impl for<'c> FnOnce(&dyn Fn(NodeId) -> Quantity<'c>) -> Quantity<'c>,
    ) -> NodeId {
        let calculator = NodeCalculator(RefCell::new(&mut self.builder));
        formula(&|id| Quantity::new(&calculator, id)).id()
    }
}

/// Whether the node `id` may round, also in double precision. Arithmetic on integers never does.
pub(super) fn rounds(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    // An `f64` cannot hold every integer of 64 bits.
    let is_long = |&argument: &NodeId| {
        let argument = graph.node(argument);
        matches!(argument.dtype, DType::I64 | DType::U64) && !argument.is_constant()
    };
    let loses_digits = || graph.arguments(id).iter().any(is_long);
    match &node.kind {
        _ if node.dtype.is_exact() => false,
        NodeKind::Source(_) | NodeKind::Constant(_) | NodeKind::View(_) => false,
        NodeKind::Reduce(Reduction::Min | Reduction::Max, _)
        | NodeKind::Summarise(Summary::Top { .. }, _) => false,
        NodeKind::Map(function) => {
            loses_digits()
                || function.elementwise().is_some_and(|operation| operation.row().error.rounds)
        }
        NodeKind::Contract(..) | NodeKind::Reduce(..) | NodeKind::Summarise(..) => true,
    }
}

/// Whether the node `id` is no number or conversion that loses digits in its own type.
pub(super) fn fits_its_type(graph: &Graph, id: NodeId) -> bool {
    let Node { kind, dtype, .. } = graph.node(id);
    match kind {
        _ if dtype.is_exact() => true,
        &NodeKind::Constant(value) => {
            let mut bytes = [0; size_of::<Complex64>()];
            value.write(*dtype, &mut bytes);
            let given = Complex64::from_scalar(value);
            given.is_nan() || given == Complex64::from_scalar(Scalar::read(*dtype, &bytes))
        }
        NodeKind::Map(Function::Cast) => {
            DType::promote([graph.node(graph.arguments(id)[0]).dtype, *dtype]) == *dtype
        }
        _ => true,
    }
}

/// Whether a conversion does nothing but round: it drops no fractions and no imaginary parts.
fn only_rounds(from: DType, to: DType) -> bool {
    !from.is_exact() && !to.is_exact() && (to.is_complex() || !from.is_complex())
}

/// Carries out a row's formula by adding nodes.
struct NodeCalculator<'a>(RefCell<&'a mut Builder>);

impl Calculator for NodeCalculator<'_> {
    fn unary(&self, operation: Unary, a: NodeId) -> NodeId {
        self.0.borrow_mut().unary(operation, a)
    }

    fn binary(&self, operation: Binary, a: NodeId, b: NodeId) -> NodeId {
        let node = self.0.borrow_mut().binary(operation, a, b);
        node.expect("every quantity broadcasts to the shape of the operation's result")
    }

    fn ternary(&self, operation: Ternary, arguments: [NodeId; 3]) -> NodeId {
        let node = match operation {
            Ternary::Select => self.0.borrow_mut().select(arguments),
        };
        node.expect("every quantity broadcasts to the shape of the operation's result")
    }

    fn number(&self, value: f64, beside: NodeId) -> NodeId {
        self.0.borrow_mut().number(value, beside)
    }

    fn widened(&self, a: NodeId) -> NodeId {
        self.0.borrow_mut().widened(a)
    }

    fn is_constant(&self, a: NodeId) -> bool {
        self.0.borrow().node(a).is_constant()
    }
}

#[cfg(test)]
mod tests {
    use super::super::naive::{Array, Bench, evaluate};
    use super::*;

    #[test]
    fn the_exact_graph_does_not_round_between_floats() {
        let mut bench = Bench::default();
        let x = bench.array(Array::real(&[2], &[0.1, 2.7]), DType::F32);
        let rounded = bench.builder.astype(x, DType::F16);
        let truncated = bench.builder.astype(x, DType::I8);
        let sum = bench.builder.binary(Binary::Add, rounded, truncated).unwrap();
        let (graph, sources) = bench.finish(sum);

        let exact = Reference::of(&graph).exact();
        assert_eq!((graph.result().dtype, exact.graph.result().dtype), (DType::F16, DType::F64));
        evaluate(&exact, &sources).assert_near(&Array::real(&[2], &[0.1, 4.7]));
    }

    #[test]
    fn the_magnitude_of_sums_and_products_has_every_sign_positive() {
        let mut bench = Bench::default();
        let a = bench.array(Array::real(&[2, 2], &[1.0, -2.0, -3.0, 0.5]), DType::F32);
        let b = bench.array(Array::real(&[2], &[4.0, 2.0]), DType::F32);
        let product = bench.einsum("ik,k->i", &[a, b]);
        let difference = bench.builder.binary(Binary::Subtract, product, b).unwrap();
        let scaled = bench.builder.with_number(Binary::Divide, difference, -2.0).unwrap();
        let (graph, sources) = bench.finish(scaled);

        let reference = Reference::of(&graph);
        assert!(reference.is_linear && !reference.is_integral);
        assert_eq!(reference.operations, 2);
        evaluate(&reference.exact(), &sources).assert_near(&Array::real(&[2], &[2.0, 6.5]));
        evaluate(&reference.magnitude(), &sources).assert_near(&Array::real(&[2], &[6.0, 7.5]));
    }

    #[test]
    fn a_difference_of_stored_arrays_is_rounded_once() {
        let mut bench = Bench::default();
        let a = bench.array(Array::real(&[1], &[100.5]), DType::F64);
        let b = bench.array(Array::real(&[1], &[100.0]), DType::F64);
        let difference = bench.builder.binary(Binary::Subtract, a, b).unwrap();
        let exponential = bench.builder.unary(Unary::Exp, difference);
        let (graph, sources) = bench.finish(exponential);

        let reference = Reference::of(&graph);
        assert!(!reference.is_linear);
        let expected = Array::real(&[1], &[0.5f64.exp() * 1.5]);
        evaluate(&reference.magnitude(), &sources).assert_near(&expected);
    }

    #[test]
    fn the_magnitude_covers_an_error_in_any_operand() {
        const ERROR: f64 = 1e-9;
        for (graph, sources) in Bench::every_operation_on_products() {
            let reference = Reference::of(&graph);
            let exact = evaluate(&reference.exact(), &sources);
            let magnitude = evaluate(&reference.magnitude(), &sources);
            for source in 0..sources.len() {
                let mut perturbed = sources.clone();
                perturbed[source].values.iter_mut().for_each(|value| *value *= 1.0 + ERROR);
                let moved = evaluate(&reference.exact(), &perturbed);
                for at in 0..exact.values.len() {
                    let change = (moved.values[at] - exact.values[at]).norm();
                    assert!(change <= 1.001 * ERROR * magnitude.values[at].re, "{graph:?}");
                }
            }
        }
    }
}
