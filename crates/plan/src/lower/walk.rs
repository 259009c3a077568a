//! The walk down the graph: what each kind of node asks of its arguments, and makes of their values.

use einstream_tensor::{DType, Dims, Elementwise, IndexMap, Op, Picks, Reduction, Scalar, Stride};

use super::value::Value;
use super::{Axis, Lowered, Lowering, MustStore};
use crate::graph::{Function, NodeId, NodeKind};
use crate::term::Label;

/// In how many ways a cheap element-wise node may be computed before it is stored instead. Computing
/// it again costs arithmetic, and storing it costs memory or I/O.
const MAX_CHEAP_VISITS: usize = 4;

/// In how many ways any node may be computed, in the manner that recomputes.
const MAX_RECOMPUTING_VISITS: usize = 150;

/// A computed node is stored if picks take each of its indices more often than this, on average.
const MAX_REPEATS: usize = 2;

impl Lowering<'_> {
    /// The value of a node, with its axes labelled and narrowed as `axes` says.
    pub(super) fn node(&mut self, id: NodeId, axes: &[Axis]) -> Lowered<Value> {
        let key = (id, Dims::from(axes));
        if let Some(value) = self.values.get(&key) {
            return Ok(value.clone());
        }
        let value = match self.new_value(id, axes) {
            Ok(value) if self.manner.recomputes() && self.uses[id] > 1 => self.shareable(value),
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
            NodeKind::View(IndexMap::Take(axis, picks)) => self.take(id, *axis, picks, axes),
            NodeKind::Map(function) => self.map(id, *function, axes),
            NodeKind::Contract(..) => self.contract(id, axes, labels_of(axes)),
            NodeKind::Reduce(reduction, reduced) => self.reduce(id, *reduction, reduced, axes),
            NodeKind::Summarise(summary, reduced) => self.summarise(id, *summary, reduced, axes),
        }
    }

    /// Notes that a node is computed once more. It must be stored if that is over `limit` times.
    pub(super) fn visit(&mut self, id: NodeId, limit: usize) -> Lowered<()> {
        self.visits[id] += 1;
        let limit = if self.manner.recomputes() { MAX_RECOMPUTING_VISITS } else { limit };
        if self.visits[id] > limit { Err(MustStore(id)) } else { Ok(()) }
    }

    /// Zeros in place of a node.
    fn zeros(&self, id: NodeId, axes: &[Axis]) -> Value {
        Value::zeros(labels_of(axes), self.rungs.arithmetic(self.graph.node(id).dtype))
    }

    /// A slice asks its argument for fewer indices.
    fn slice(&mut self, id: NodeId, slices: &[Stride], axes: &[Axis]) -> Lowered<Value> {
        let mut argument_axes = Dims::new();
        for (&axis, &slice) in axes.iter().zip(slices) {
            argument_axes.push(match axis.picks {
                Some(_) => self.picked(axis, &slice.into()),
                None => Axis { indices: slice.then(&axis.indices), ..axis },
            });
        }
        self.node(self.graph.arguments(id)[0], &argument_axes)
    }

    /// Picks go down to the arrays as a slice does. Where they have a gap, arrays give zeros.
    fn take(&mut self, id: NodeId, axis: usize, picks: &Picks, axes: &[Axis]) -> Lowered<Value> {
        let argument = self.graph.arguments(id)[0];
        let is_repeated = picks.picked_len() > MAX_REPEATS * self.graph.node(argument).shape[axis];
        if is_repeated && !self.is_array(argument) {
            return Err(MustStore(argument));
        }
        let mut argument_axes = Dims::from(axes);
        argument_axes[axis] = self.picked(axes[axis], picks);
        self.node(argument, &argument_axes)
    }

    /// What is wanted of an axis, if `axis` is wanted of the view that takes `picks` of it.
    fn picked(&mut self, axis: Axis, picks: &Picks) -> Axis {
        let list = match axis.picks {
            Some(number) => picks.then(&self.picks[number]),
            None => picks.clone(),
        };
        let number = self.picks.iter().position(|known| *known == list).unwrap_or_else(|| {
            self.picks.push(list);
            self.picks.len() - 1
        });
        Axis { picks: Some(number), ..axis }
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
        let mut values = Vec::with_capacity(arguments.len());
        for &argument in arguments {
            values.push(self.broadcast_argument(argument, axes)?);
        }
        let Some(operation) = function.elementwise() else {
            let value = self.unsigned_for(values.remove(0), arguments[0], dtype);
            // Under a tolerance, the result is checked against the operands as they are stored, so
            // nothing is lost by rounding no further than to the type that work is done in.
            let is_rounded = !self.rungs.has_tolerance || dtype.is_exact();
            let value = if is_rounded { value.rounded_to(stored_dtype) } else { value };
            return Ok(value.converted(dtype));
        };
        let working_type = self.working_type(id, operation, &values);
        let convert = |(value, &argument)| self.argument_in(value, argument, working_type);
        let values = values.into_iter().zip(arguments).map(convert).collect();
        Ok(self.apply(operation, values))
    }

    /// The type that the arguments of the node `id` are converted to.
    fn working_type(&self, id: NodeId, operation: Elementwise, values: &[Value]) -> DType {
        let types =
            || self.graph.arguments(id).iter().map(|&argument| self.graph.node(argument).dtype);
        let dtype = self.graph.node(id).dtype;
        if dtype == DType::Bool && types().all(|argument| argument == DType::Bool) {
            // Any type holds a 0 or a 1. So they stay in that of the test which made them, or else take the narrowest.
            let mut computed = values.iter().map(|value| value.program.dtype());
            return computed.find(|dtype| !dtype.is_exact()).unwrap_or(DType::F32);
        }
        let takes_own_type = operation.row().types.takes_result_type();
        self.rungs.arithmetic(if takes_own_type { dtype } else { DType::promote(types()) })
    }

    /// `value`, which is that of the node `argument`, in the arithmetic type `dtype`.
    pub(super) fn argument_in(&self, value: Value, argument: NodeId, dtype: DType) -> Value {
        self.unsigned_for(value, argument, dtype).converted(dtype)
    }

    /// A computed `u64` is held in the bits of an `i64`. This reads them as unsigned, if they are to become a float.
    fn unsigned_for(&self, value: Value, argument: NodeId, dtype: DType) -> Value {
        let is_stored_so = value.program.as_input().is_some()
            && self.forest.terms[value.inputs[0]].dtype == DType::U64;
        if self.graph.node(argument).dtype == DType::U64 && !dtype.is_exact() && !is_stored_so {
            value.then(|x| Op::Cast(x, DType::U64), dtype)
        } else {
            value
        }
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
                let dtype = self.rungs.arithmetic(self.graph.node(id).dtype);
                let identity = Scalar::Int((reduction == Reduction::Product).into());
                return Ok(Value { labels: labels_of(axes), ..Value::constant(identity, dtype) });
            }
            argument_axes.insert(axis, self.new_axis(extent, None));
        }
        // The sum of an einsum is an einsum with fewer output labels, which may have a better order.
        if reduction == Reduction::Sum && self.is_mergeable(argument, self.graph.node(id).dtype) {
            return self.contract(argument, &argument_axes, labels_of(axes));
        }
        let value = self.node(argument, &argument_axes)?;
        let dtype = self.graph.node(id).dtype;
        if !dtype.is_exact() || value.program.dtype().is_exact() || dtype == DType::Bool {
            return Ok(self.reduced(value, reduction, &labels_of(axes)));
        }
        // The outcomes of a test on floats are counted in `f64`, which is as exact and quicker to convert to.
        let counts = self.reduced(value.converted(DType::F64), reduction, &labels_of(axes));
        Ok(counts.converted(DType::I64))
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
    function.elementwise().is_some_and(|operation| operation.row().cost.is_worth_storing)
}

/// The distinct labels of `axes`.
pub(super) fn labels_of(axes: &[Axis]) -> Dims<Label> {
    let mut labels = Dims::new();
    for label in axes.iter().filter_map(|axis| axis.label) {
        if !labels.contains(&label) {
            labels.push(label);
        }
    }
    labels
}
