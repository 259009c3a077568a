//! The walk down the graph: what each kind of node asks of its arguments, and makes of their values.

use einstream_tensor::{DType, Dims, IndexMap, Op, Reduction, Stride};

use super::value::Value;
use super::{Axis, Lowered, Lowering, Manner, MustStore};
use crate::graph::{Function, NodeId, NodeKind};
use crate::term::Label;

/// In how many ways a cheap element-wise node may be computed before it is stored instead. Computing
/// it again costs arithmetic, and storing it costs memory or I/O.
const MAX_CHEAP_VISITS: usize = 4;

/// In how many ways any node may be computed, in the manner that recomputes.
const MAX_RECOMPUTING_VISITS: usize = 150;

impl Lowering<'_> {
    /// The value of a node, with its axes labelled and narrowed as `axes` says.
    pub(super) fn node(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let key = (id, Dims::from(axes));
        if let Some(value) = self.values.get(&key) {
            return Ok(value.clone());
        }
        let value = match self.new_value(id, axes) {
            Ok(value) if self.manner == Manner::Recomputing && self.uses[id] > 1 => {
                self.shareable(value)
            }
            Ok(value) => value,
            Err(MustStore(stored)) => {
                let Some(to_store) = &mut self.to_store else { return Err(MustStore(stored)) };
                to_store.push(stored);
                // This walk's forest will be thrown away, so any value of the right kind will do.
                self.zeros(id, axes)
            }
        };
        self.values.insert(key, value.clone());
        Ok(value)
    }

    /// `value` as a step of its own, if it comes of a product or a sum. Its readers may then share its tiles.
    fn shareable(&mut self, value: Value) -> Value {
        let is_large_step = |&input: &usize| {
            let term = &self.forest.terms[input];
            term.as_step().is_some() && term.labels.len() == value.labels.len()
        };
        if !value.inputs.iter().any(is_large_step) {
            return value;
        }
        let value = self.settled(value);
        self.shared_products.push(value.inputs[0]);
        value
    }

    fn new_value(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        if self.temporaries[id].is_some() {
            return self.load(id, axes);
        }
        let node = self.graph.node(id);
        match &node.kind {
            NodeKind::Source(_) => self.load(id, axes),
            NodeKind::Constant(value) => {
                Ok(Value::constant(*value, self.rungs.arithmetic(node.dtype)))
            }
            // Labels cannot express these views, so they are applied as the array is read.
            NodeKind::View(
                IndexMap::Reshape(_) | IndexMap::UnpackTril(..) | IndexMap::PackTril(..),
            ) => self.load(id, axes),
            NodeKind::View(IndexMap::Slice(slices)) => self.slice(id, slices, axes),
            NodeKind::View(IndexMap::Axes(origins)) => self.permute(id, origins, axes),
            NodeKind::Map(function) => self.map(id, *function, axes),
            NodeKind::Contract(..) => self.contract(id, axes, labels_of(axes)),
            NodeKind::Reduce(reduction, reduced) => self.reduce(id, *reduction, reduced, axes),
        }
    }

    /// Notes that a node is computed once more. It must be stored if that is over `limit` times.
    pub(super) fn visit(&mut self, id: NodeId, limit: usize) -> Lowered<()> {
        self.visits[id] += 1;
        let limit = if self.manner == Manner::Recomputing { MAX_RECOMPUTING_VISITS } else { limit };
        if self.visits[id] > limit { Err(MustStore(id)) } else { Ok(()) }
    }

    /// Zeros in place of a node.
    fn zeros(&self, id: NodeId, axes: &[Axis]) -> Value {
        Value::zeros(labels_of(axes), self.rungs.arithmetic(self.graph.node(id).dtype))
    }

    /// A slice asks its argument for fewer indices.
    fn slice(&mut self, id: NodeId, slices: &[Stride], axes: &[Axis]) -> Lowered<Value> {
        let mut argument_axes = Dims::new();
        for (axis, slice) in axes.iter().zip(slices) {
            argument_axes.push(Axis { label: axis.label, indices: slice.then(&axis.indices) });
        }
        self.node(self.graph.arguments(id)[0], &argument_axes)
    }

    /// A transpose asks its argument for the same axes in another order. `origins` has the
    /// argument's axis for each of the node's, or none for a new one of extent 1.
    fn permute(&mut self, id: NodeId, origins: &[Option<usize>], axes: &[Axis]) -> Lowered<Value> {
        let argument = self.graph.arguments(id)[0];
        let mut argument_axes = Dims::from_elem(Axis::FIRST, self.graph.node(argument).shape.len());
        for (&origin, &axis) in origins.iter().zip(axes) {
            if let Some(origin) = origin {
                argument_axes[origin] = axis;
            }
        }
        self.node(argument, &argument_axes)
    }

    /// An element-wise function adds to its arguments' values, and as a rule makes no term.
    fn map(&mut self, id: NodeId, function: Function, axes: &[Axis]) -> Lowered<Value> {
        self.visit(id, if is_costly(function) { 1 } else { MAX_CHEAP_VISITS })?;
        let stored_dtype = self.graph.node(id).dtype;
        let dtype = self.rungs.arithmetic(stored_dtype);
        let arguments = self.graph.arguments(id);
        let first = self.broadcast_argument(arguments[0], axes)?;
        Ok(match function {
            // Under a tolerance, the result is checked against the operands as they are stored, so
            // nothing is lost by rounding no further than to the type that work is done in.
            Function::Cast if self.rungs.has_tolerance && !dtype.is_exact() => {
                first.converted(dtype)
            }
            Function::Cast => first.rounded_to(stored_dtype).converted(dtype),
            Function::Unary(function) => {
                // `abs` takes a complex argument as it is, although its result is real.
                let converts = function.row().types.takes_result_type();
                let argument = if converts { first.converted(dtype) } else { first };
                argument.then(|x| Op::Unary(function, x), dtype)
            }
            Function::Binary(function) => {
                let second = self.broadcast_argument(arguments[1], axes)?;
                self.combine(function, first.converted(dtype), second.converted(dtype))
            }
        })
    }

    /// The value of an argument that is broadcast to `axes` as in numpy: the last axes are aligned,
    /// and one of extent 1 stays at its only index.
    fn broadcast_argument(&mut self, argument: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let shape = &self.graph.node(argument).shape;
        let aligned = &axes[axes.len() - shape.len()..];
        let mut argument_axes = Dims::new();
        for (&axis, &extent) in aligned.iter().zip(shape) {
            argument_axes.push(if extent == 1 { Axis::FIRST } else { axis });
        }
        self.node(argument, &argument_axes)
    }

    /// A reduction asks its argument for all of the axes in `reduced`, under new labels.
    fn reduce(
        &mut self,
        id: NodeId,
        reduction: Reduction,
        reduced: &[usize],
        axes: &[Axis],
    ) -> Lowered<Value> {
        self.visit(id, 1)?;
        let argument = self.graph.arguments(id)[0];
        let mut argument_axes = Dims::from(axes);
        for &axis in reduced {
            let extent = self.graph.node(argument).shape[axis];
            if extent == 0 {
                return Ok(self.zeros(id, axes));
            }
            argument_axes.insert(axis, self.new_axis(extent, None));
        }
        // The sum of an einsum is an einsum with fewer output labels, which may have a better order.
        if reduction == Reduction::Sum && self.is_mergeable(argument, self.graph.node(id).dtype) {
            return self.contract(argument, &argument_axes, labels_of(axes));
        }
        let value = self.node(argument, &argument_axes)?;
        Ok(self.reduced(value, reduction, &labels_of(axes)))
    }

    /// Whether a node is an einsum that its only consumer, computing in `dtype`, may absorb. One whose
    /// order the user gave stays as it is.
    pub(super) fn is_mergeable(&self, id: NodeId, dtype: DType) -> bool {
        let node = self.graph.node(id);
        matches!(node.kind, NodeKind::Contract(_, None))
            && self.rungs.arithmetic(node.dtype) == self.rungs.arithmetic(dtype)
            && self.uses[id] == 1
            && self.temporaries[id].is_none()
    }
}

/// Whether a function takes so long that its result is better stored than computed twice.
fn is_costly(function: Function) -> bool {
    match function {
        Function::Cast => false,
        Function::Unary(function) => function.row().cost.is_worth_storing,
        Function::Binary(function) => function.row().cost.is_worth_storing,
    }
}

/// The distinct labels of `axes`.
fn labels_of(axes: &[Axis]) -> Dims<Label> {
    let mut labels = Dims::new();
    for label in axes.iter().filter_map(|axis| axis.label) {
        if !labels.contains(&label) {
            labels.push(label);
        }
    }
    labels
}
