//! The typed graph: what to compute, with no word on how.

use std::collections::HashMap;

use einstream_tensor::{
    ArrayInfo, Binary, DType, Dims, Error, IndexMap, Reduction, Result, Scalar, Unary, format_shape,
};

use crate::order::Path;
use crate::parse::Expression;
use crate::subscripts::Subscripts;

/// The position of a node in its [`Graph`].
pub type NodeId = usize;

/// An element-wise function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// Conversion to the node's type.
    Cast,
    /// Of one argument.
    Unary(Unary),
    /// Of two arguments, which broadcast.
    Binary(Binary),
}

/// What a node does with its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NodeKind {
    /// The graph's source of this number.
    Source(usize),
    /// A number.
    Constant(Scalar),
    /// The argument with other indices.
    View(IndexMap),
    /// A function of the arguments' elements.
    Map(Function),
    /// An einsum of the arguments, in a given order or in the best that is found.
    Contract(Box<Subscripts>, Option<Path>),
    /// A reduction along these axes, which are dropped.
    Reduce(Reduction, Dims<usize>),
}

/// One operation, with the type and shape of its result. The constructors check their arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// The operation.
    pub kind: NodeKind,
    /// The type of the result.
    pub dtype: DType,
    /// The shape of the result.
    pub shape: Dims<usize>,
}

impl Node {
    /// An array that exists. [`Graph::add_source`] gives it its number.
    pub fn source(info: &ArrayInfo) -> Self {
        Self { kind: NodeKind::Source(0), dtype: info.dtype, shape: info.shape.clone() }
    }

    /// A number.
    pub fn constant(value: Scalar, dtype: DType) -> Self {
        Self { kind: NodeKind::Constant(value), dtype, shape: Dims::new() }
    }

    /// A view of `argument`, for which `map` must be valid.
    pub fn view(map: IndexMap, argument: &Self) -> Self {
        Self { shape: map.shape(&argument.shape), kind: NodeKind::View(map), dtype: argument.dtype }
    }

    /// `argument` converted to `dtype`.
    pub fn cast(argument: &Self, dtype: DType) -> Self {
        Self { kind: NodeKind::Map(Function::Cast), dtype, shape: argument.shape.clone() }
    }

    /// A function of one argument.
    pub fn unary(function: Unary, argument: &Self) -> Self {
        let dtype = DType::promote([argument.dtype]);
        let dtype = match function {
            Unary::Abs | Unary::AbsSquared => dtype.real(),
            Unary::Exp | Unary::Sqrt if dtype.is_exact() => DType::F64,
            _ => dtype,
        };
        Self {
            kind: NodeKind::Map(Function::Unary(function)),
            dtype,
            shape: argument.shape.clone(),
        }
    }

    /// A function of two arguments, which broadcast as in numpy.
    pub fn binary(function: Binary, a: &Self, b: &Self) -> Result<Self> {
        let rank = a.shape.len().max(b.shape.len());
        let extent = |node: &Self, axis: usize| {
            (axis + node.shape.len()).checked_sub(rank).map_or(1, |i| node.shape[i])
        };
        let shape = (0..rank).map(|axis| match (extent(a, axis), extent(b, axis)) {
            (1, extent) | (extent, 1) => Ok(extent),
            (left, right) if left == right => Ok(left),
            _ => Err(Error::request(format!(
                "shapes {} and {} do not broadcast together",
                format_shape(&a.shape),
                format_shape(&b.shape)
            ))),
        });
        let dtype = DType::promote([a.dtype, b.dtype]);
        Ok(Self {
            kind: NodeKind::Map(Function::Binary(function)),
            dtype: if function == Binary::Divide && dtype.is_exact() { DType::F64 } else { dtype },
            shape: shape.collect::<Result<_>>()?,
        })
    }

    /// A reduction along `axes`, which must be sorted, distinct and in range.
    pub fn reduce(reduction: Reduction, argument: &Self, axes: Dims<usize>) -> Result<Self> {
        let is_sum = reduction == Reduction::Sum;
        if let Some(axis) = axes.iter().find(|&&axis| argument.shape[axis] == 0 && !is_sum) {
            return Err(Error::request(format!(
                "axis {axis} is empty, so it has no minimum or maximum"
            )));
        }
        let kept = argument.shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        Ok(Self {
            shape: kept.map(|(_, &extent)| extent).collect(),
            dtype: if is_sum { DType::promote([argument.dtype]) } else { argument.dtype },
            kind: NodeKind::Reduce(reduction, axes),
        })
    }

    /// An einsum, computed in `dtype` if that is given. `name` describes an operand for messages.
    pub fn contract(
        expression: &Expression,
        operands: &[&Self],
        dtype: Option<DType>,
        path: Option<Path>,
        name: &dyn Fn(usize) -> String,
    ) -> Result<Self> {
        let shapes: Dims<&[usize]> = operands.iter().map(|operand| &operand.shape[..]).collect();
        let subscripts = Subscripts::bind(expression, &shapes, name)?;
        Ok(Self {
            dtype: dtype.unwrap_or_else(|| DType::promote(operands.iter().map(|o| o.dtype))),
            shape: subscripts.output.iter().map(|&index| subscripts.extents[index]).collect(),
            kind: NodeKind::Contract(Box::new(subscripts), path),
        })
    }
}

/// Nodes, each after its arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    pub(crate) nodes: Vec<(Node, Dims<NodeId>)>,
    pub(crate) sources: Vec<ArrayInfo>,
}

impl Graph {
    /// The nodes, each with its arguments.
    pub fn nodes(&self) -> &[(Node, Dims<NodeId>)] {
        &self.nodes
    }

    /// Adds the next source.
    pub fn add_source(&mut self, info: &ArrayInfo) -> NodeId {
        let node = Node { kind: NodeKind::Source(self.sources.len()), ..Node::source(info) };
        self.sources.push(info.clone());
        self.add(node, Dims::new())
    }

    /// Adds a node on earlier ones.
    pub fn add(&mut self, node: Node, arguments: Dims<NodeId>) -> NodeId {
        self.nodes.push((node, arguments));
        self.nodes.len() - 1
    }

    /// The most memory that planning it and holding its plan takes, as measured on unrolled loops.
    pub(crate) fn planning_bytes(&self) -> usize {
        const NODE_BYTES: usize = 3 << 10;
        /// For a sum or a shared node besides, which may get a stage of its own.
        const STAGE_BYTES: usize = 7 << 10;
        /// For each of an einsum's operands after the second.
        const OPERAND_BYTES: usize = 5 << 10;
        let mut uses = vec![0; self.nodes.len()];
        self.nodes
            .iter()
            .flat_map(|(_, arguments)| arguments)
            .for_each(|&argument| uses[argument] += 1);
        let bytes = |((node, arguments), uses): (&(Node, Dims<NodeId>), usize)| {
            let may_be_stored = match node.kind {
                NodeKind::Contract(..) | NodeKind::Reduce(..) => true,
                NodeKind::Map(_) => uses > 1,
                _ => false,
            };
            NODE_BYTES
                + STAGE_BYTES * usize::from(may_be_stored)
                + OPERAND_BYTES * arguments.len().saturating_sub(2)
        };
        self.nodes.iter().zip(uses).map(bytes).sum()
    }

    /// The same graph in which equal operations on equal arguments are one node.
    pub(crate) fn without_duplicates(&self) -> Self {
        let mut merged = Self { nodes: Vec::new(), sources: self.sources.clone() };
        let mut known = HashMap::new();
        let mut moved: Vec<NodeId> = Vec::with_capacity(self.nodes.len());
        for (node, arguments) in &self.nodes {
            let arguments: Dims<NodeId> = arguments.iter().map(|&old| moved[old]).collect();
            let entry = known.entry((node, arguments.clone()));
            moved.push(*entry.or_insert_with(|| merged.add(node.clone(), arguments)));
        }
        merged
    }
}
