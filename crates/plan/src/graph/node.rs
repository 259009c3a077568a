//! Nodes, and the rules for the shape and the type of each.
//!
//! These constructors are the only place that has the rules. The public `Tensor` calls them, and so
//! do the rewrites. One that returns an `Option` gives `None` where the argument is the result already.

use einstream_tensor::{
    ArrayInfo, Binary, DType, Dims, Elementwise, Error, IndexMap, Reduction, Result, Scalar,
    Summary, Ternary, Unary, format_shape,
};

use crate::order::Path;
use crate::parse::Expression;
use crate::subscripts::Subscripts;

/// An element-wise function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// Conversion to the node's type.
    Cast,
    /// Of one argument.
    Unary(Unary),
    /// Of two arguments, which broadcast.
    Binary(Binary),
    /// Of three.
    Ternary(Ternary),
}

impl Function {
    /// The operation of the table that it is, unless it is a conversion.
    pub fn elementwise(self) -> Option<Elementwise> {
        match self {
            Self::Cast => None,
            Self::Unary(operation) => Some(Elementwise::Unary(operation)),
            Self::Binary(operation) => Some(Elementwise::Binary(operation)),
            Self::Ternary(operation) => Some(Elementwise::Ternary(operation)),
        }
    }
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
    /// A summary along these axes, which are dropped. Its own axis comes before the others.
    Summarise(Summary, Dims<usize>),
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

/// Nodes without arguments.
impl Node {
    /// An array that exists. [`Graph::add_source`](super::Graph::add_source) gives it its number.
    pub fn source(info: &ArrayInfo) -> Self {
        Self { kind: NodeKind::Source(0), dtype: info.dtype, shape: info.shape.clone() }
    }

    /// A number of type `dtype`.
    pub fn constant(value: Scalar, dtype: DType) -> Self {
        Self { kind: NodeKind::Constant(value), dtype, shape: Dims::new() }
    }

    /// A number that leaves a partner of type `beside` as narrow as it can, as a Python number does
    /// in numpy: 0.5 is `f32` beside `f32`, and `f64` beside an integer.
    pub fn number(value: Scalar, beside: DType) -> Self {
        let dtype = match value {
            Scalar::Complex(..) if beside.is_exact() => DType::C128,
            Scalar::Complex(..) => DType::promote([beside, DType::C64]),
            Scalar::Real(_) if beside.is_exact() => DType::F64,
            Scalar::Real(_) | Scalar::Int(_) | Scalar::Unsigned(_) => DType::promote([beside]),
        };
        Self::constant(value, dtype)
    }

    /// Whether it is a number that was written in the expression.
    pub fn is_constant(&self) -> bool {
        matches!(self.kind, NodeKind::Constant(_))
    }

    /// The number of its elements, which may be too large for an integer.
    pub(crate) fn elements(&self) -> f64 {
        self.shape.iter().map(|&extent| extent as f64).product()
    }
}

/// Element-wise work.
impl Node {
    /// `argument` rounded to `dtype`, also if it has that type but is computed in a wider one.
    pub fn cast(argument: &Self, dtype: DType) -> Self {
        Self { kind: NodeKind::Map(Function::Cast), dtype, shape: argument.shape.clone() }
    }

    /// `argument` converted to `dtype`, as numpy's `astype` does.
    pub fn astype(argument: &Self, dtype: DType) -> Option<Self> {
        (dtype != argument.dtype).then(|| Self::cast(argument, dtype))
    }

    /// `argument` in double precision: `f64`, or `c128` if it is complex.
    pub fn widened(argument: &Self) -> Option<Self> {
        Self::astype(argument, DType::promote([argument.dtype, DType::F64]))
    }

    /// The complex conjugate.
    pub fn conj(argument: &Self) -> Option<Self> {
        argument.dtype.is_complex().then(|| Self::unary(Unary::Conj, argument))
    }

    /// A function of one argument.
    pub fn unary(function: Unary, argument: &Self) -> Self {
        Self {
            kind: NodeKind::Map(Function::Unary(function)),
            dtype: function.row().types.result(DType::promote([argument.dtype])),
            shape: argument.shape.clone(),
        }
    }

    /// A function of two arguments, which broadcast as in numpy.
    pub fn binary(function: Binary, a: &Self, b: &Self) -> Result<Self> {
        let is_negative_integer =
            matches!(b.kind, NodeKind::Constant(Scalar::Int(..0))) && b.dtype.is_exact();
        if function == Binary::Power && is_negative_integer {
            return Err(Error::request(
                "integers have no negative powers; convert them to floats first",
            ));
        }
        let promoted = DType::promote([a.dtype, b.dtype]);
        Self::check_takes(Elementwise::Binary(function), promoted)?;
        Ok(Self {
            kind: NodeKind::Map(Function::Binary(function)),
            dtype: function.row().types.result(promoted),
            shape: broadcast(&a.shape, &b.shape)?,
        })
    }

    /// `a` where the boolean `condition` holds, and else `b`. All three broadcast.
    pub fn select(condition: &Self, a: &Self, b: &Self) -> Result<Self> {
        Ok(Self {
            kind: NodeKind::Map(Function::Ternary(Ternary::Select)),
            dtype: if a.dtype == b.dtype { a.dtype } else { DType::promote([a.dtype, b.dtype]) },
            shape: broadcast(&condition.shape, &broadcast(&a.shape, &b.shape)?)?,
        })
    }

    /// An error unless `operation` takes arguments of type `dtype`.
    pub fn check_takes(operation: Elementwise, dtype: DType) -> Result<()> {
        let row = operation.row();
        if row.types.takes(dtype) {
            return Ok(());
        }
        let wanted = if row.types.takes(DType::F64) { "real numbers" } else { "integers" };
        Err(Error::request(format!("{} takes {wanted}, not {dtype}", row.name)))
    }

    /// The operation of the table that it applies, if it applies one.
    pub fn elementwise(&self) -> Option<Elementwise> {
        if let NodeKind::Map(function) = self.kind { function.elementwise() } else { None }
    }
}

/// The shape of a result from arrays of shapes `a` and `b`. Their last axes line up, and an axis that
/// is missing or has extent 1 stretches to match the other's.
fn broadcast(a: &[usize], b: &[usize]) -> Result<Dims<usize>> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from(longer);
    for (extent, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        if *extent == 1 {
            *extent = other;
        } else if other != 1 && other != *extent {
            return Err(Error::request(format!(
                "shapes {} and {} do not broadcast together",
                format_shape(a),
                format_shape(b)
            )));
        }
    }
    Ok(shape)
}

/// Reductions and products.
impl Node {
    /// A reduction along `axes`, in any order.
    pub fn reduce(
        reduction: Reduction,
        argument: &Self,
        axes: impl Into<Dims<usize>>,
    ) -> Result<Self> {
        let axes = argument.sorted_axes(&axes.into())?;
        let dtype = match reduction {
            Reduction::Sum | Reduction::Product => DType::promote([argument.dtype]),
            Reduction::Min | Reduction::Max => {
                if let Some(axis) = axes.iter().find(|&&axis| argument.shape[axis] == 0) {
                    return Err(Error::request(format!(
                        "axis {axis} is empty, so it has no minimum or maximum"
                    )));
                }
                argument.dtype
            }
        };
        let kept = (0..argument.shape.len()).filter(|axis| !axes.contains(axis));
        let shape = kept.map(|axis| argument.shape[axis]).collect();
        Ok(Self { kind: NodeKind::Reduce(reduction, axes), dtype, shape })
    }

    /// A summary along `axes`, in any order, none of which may be empty.
    pub fn summarise(summary: Summary, argument: &Self, axes: &[usize]) -> Result<Self> {
        let axes = argument.sorted_axes(axes)?;
        let promoted = DType::promote([argument.dtype]);
        let dtype = match summary.result_type(promoted.arithmetic()) {
            Some(dtype)
                if dtype == promoted.arithmetic()
                    && !matches!(summary, Summary::Variance { .. }) =>
            {
                promoted
            }
            Some(dtype) => dtype,
            None => {
                return Err(Error::request(format!(
                    "{} takes real numbers, not {promoted}",
                    summary.name()
                )));
            }
        };
        let kept = (0..argument.shape.len()).filter(|axis| !axes.contains(axis));
        let shape =
            [summary.slots()].into_iter().chain(kept.map(|axis| argument.shape[axis])).collect();
        Ok(Self { kind: NodeKind::Summarise(summary, axes), dtype, shape })
    }

    /// `axes` in ascending order, or an error if one is not there or is given twice.
    pub fn sorted_axes(&self, axes: &[usize]) -> Result<Dims<usize>> {
        let mut sorted = Dims::from(axes);
        sorted.sort_unstable();
        sorted.dedup();
        if let Some(&last) = sorted.last() {
            self.extent(last)?;
        }
        if sorted.len() < axes.len() {
            return Err(Error::request(format!("the axes {axes:?} repeat one")));
        }
        Ok(sorted)
    }

    /// The Euclidean norms along `axes`, as a chain of nodes: the first is a function of `argument`,
    /// and each other of the one before it.
    pub fn norm(argument: &Self, axes: &[usize]) -> Result<Vec<Self>> {
        // In double precision no square of a narrower float overflows or vanishes.
        let widened = Self::widened(argument);
        let squares = Self::unary(Unary::AbsSquared, widened.as_ref().unwrap_or(argument));
        let sums = Self::reduce(Reduction::Sum, &squares, axes)?;
        let roots = Self::unary(Unary::Sqrt, &sums);
        let is_exact = argument.dtype.is_exact();
        let dtype = if is_exact { DType::F64 } else { DType::promote([argument.dtype]).real() };
        let narrowed = Self::astype(&roots, dtype);
        Ok(widened.into_iter().chain([squares, sums, roots]).chain(narrowed).collect())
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
        let promoted = || DType::promote(operands.iter().map(|operand| operand.dtype));
        Ok(Self {
            dtype: dtype.unwrap_or_else(promoted),
            shape: subscripts.output.iter().map(|&index| subscripts.extents[index]).collect(),
            kind: NodeKind::Contract(Box::new(subscripts), path),
        })
    }

    /// The matrix product, as numpy's `matmul`.
    pub fn matmul(left: &Self, right: &Self) -> Result<Self> {
        let inner = right.shape.get(right.shape.len().saturating_sub(2));
        if inner.is_none() || left.shape.last() != inner {
            return Err(Error::request(format!(
                "shapes {} and {} do not fit a matrix product",
                format_shape(&left.shape),
                format_shape(&right.shape)
            )));
        }
        let expression = Expression::parse(match (left.shape.len(), right.shape.len()) {
            (1, 1) => "k,k->",
            (1, _) => "k,...kj->...j",
            (_, 1) => "...ik,k->...i",
            _ => "...ik,...kj->...ij",
        })?;
        let name = |operand: usize| format!("the {} operand", ["left", "right"][operand]);
        Self::contract(&expression, &[left, right], None, None, &name)
    }
}

#[cfg(test)]
mod tests {
    use einstream_tensor::Medium;

    use super::*;

    fn array(dtype: DType, shape: &[usize]) -> Node {
        Node::source(&ArrayInfo::new(dtype, shape, Medium::Memory))
    }

    #[test]
    fn shapes_broadcast_as_in_numpy() {
        assert_eq!(broadcast(&[3, 1], &[5, 1, 4]).unwrap()[..], [5, 3, 4]);
        assert_eq!(broadcast(&[1, 0], &[0, 1]).unwrap()[..], [0, 0]);
        let error = broadcast(&[3], &[3, 2]).unwrap_err().to_string();
        assert_eq!(error, "shapes (3,) and (3, 2) do not broadcast together");
    }

    #[test]
    fn types_follow_the_table() {
        let integers = array(DType::I8, &[2]);
        assert_eq!(Node::unary(Unary::Negate, &integers).dtype, DType::I64);
        assert_eq!(Node::unary(Unary::Sqrt, &integers).dtype, DType::F64);
        assert_eq!(Node::binary(Binary::Divide, &integers, &integers).unwrap().dtype, DType::F64);
        assert_eq!(Node::unary(Unary::Abs, &array(DType::C64, &[2])).dtype, DType::F32);
    }

    #[test]
    fn a_norm_is_summed_wide_and_given_in_the_precision_of_its_argument() {
        for (dtype, expected) in
            [(DType::C64, DType::F32), (DType::F16, DType::F16), (DType::U8, DType::F64)]
        {
            let chain = Node::norm(&array(dtype, &[2, 3]), &[0]).unwrap();
            let sum = chain.iter().find(|node| matches!(node.kind, NodeKind::Reduce(..))).unwrap();
            assert_eq!((sum.dtype, &sum.shape[..]), (DType::F64, &[3][..]));
            assert_eq!(chain.last().unwrap().dtype, expected);
        }
    }

    #[test]
    fn a_reduction_refuses_bad_axes() {
        let argument = array(DType::F32, &[2, 0]);
        for (reduction, axes, message) in [
            (Reduction::Sum, &[2][..], "there is no axis 2 in shape (2, 0)"),
            (Reduction::Sum, &[1, 0, 1], "the axes [1, 0, 1] repeat one"),
            (Reduction::Max, &[1], "axis 1 is empty, so it has no minimum or maximum"),
        ] {
            assert_eq!(Node::reduce(reduction, &argument, axes).unwrap_err().to_string(), message);
        }
    }
}
