//! Two other graphs for a job's: the exact one, and one for the size of what is added up in it.

use einstream_plan::{Function, Graph, Node, NodeKind};
use einstream_tensor::{Binary, DType, Reduction, Unary};

use super::UNIT;
#[allow(unused_imports)]
use super::prelude::*;

/// A sum of tensors, each with a number in front. A probe goes into each of them.
pub type Terms<'a> = Vec<(Tensor<'a>, Tensor<'a>)>;

/// A sum is taken apart in at most this many steps. What is left then stays whole.
const MAX_SPLITS: usize = 64;

pub struct Expression<'a> {
    /// The graph with no rounding between floats, and no fixed order.
    pub exact: Tensor<'a>,
    pub terms: Terms<'a>,
    /// At each element, what a relative error of 1 in every operation could add up to, to first
    /// order. For sums and products that is the graph with every sign made positive.
    pub magnitude: Tensor<'a>,
    pub sizes: Terms<'a>,
    /// Whether it has only sums and products.
    pub is_linear: bool,
    /// Whether it is all in integers.
    pub is_exact: bool,
    /// The number of its element-wise operations.
    pub operations: usize,
    pub(super) graph: Graph,
    /// By node: the array that it is, or is a view of.
    pub(super) leaves: Vec<Option<Tensor<'a>>>,
}

/// `tensor` as a sum.
fn terms<'a>(tensor: &Tensor<'a>) -> Result<Terms<'a>> {
    let (mut terms, mut open) =
        (Vec::new(), vec![(tensor.number(1.0).astype(DType::F64), tensor.clone())]);
    for _ in 0..MAX_SPLITS {
        let Some((factor, term)) = open.pop() else { break };
        let (is_whole, is_number) = (
            |part: &Tensor<'_>| part.shape() == term.shape(),
            |part: &Tensor<'_>| part.shape().is_empty(),
        );
        match (&term.node().kind, term.arguments()) {
            (NodeKind::Map(Function::Binary(Binary::Add)), [a, b])
                if is_whole(a) && is_whole(b) =>
            {
                open.extend([(factor.clone(), a.clone()), (factor, b.clone())]);
            }
            (NodeKind::Map(Function::Binary(Binary::Subtract)), [a, b])
                if is_whole(a) && is_whole(b) =>
            {
                open.extend([(factor.clone(), a.clone()), (-&factor, b.clone())]);
            }
            (NodeKind::Map(Function::Binary(Binary::Multiply)), [a, b]) if is_number(b) => {
                open.push(((&factor * b)?, a.clone()))
            }
            (NodeKind::Map(Function::Binary(Binary::Multiply)), [a, b]) if is_number(a) => {
                open.push(((&factor * a)?, b.clone()))
            }
            (NodeKind::Map(Function::Binary(Binary::Divide)), [a, b]) if is_number(b) => {
                open.push(((&factor / b)?, a.clone()))
            }
            (NodeKind::Map(Function::Unary(Unary::Negate)), [a]) => {
                open.push((-&factor, a.clone()))
            }
            _ => terms.push((factor, term)),
        }
    }
    terms.append(&mut open);
    Ok(terms)
}

/// The magnitude of a node whose value is `value`, from its arguments' values and magnitudes.
fn magnitude<'a>(
    node: &Node,
    value: &Tensor<'a>,
    values: &[Tensor<'a>],
    sizes: Vec<Tensor<'a>>,
) -> Result<Tensor<'a>> {
    // A value, or what rounding may make of it if that is more. It is never zero.
    let at_least = |value: &Tensor<'a>, size: &Tensor<'a>| {
        &(&value.widened().abs() + (size * UNIT)?)? + f64::MIN_POSITIVE
    };
    // A size that is finite. An infinite argument may give an exact zero, as in exp(-∞).
    let capped = |size: &Tensor<'a>| &size.number(1.0) / (&(&size.number(1.0) / size)? + 1e-300)?;
    let like = |kind: NodeKind, sizes| {
        Tensor::new(Node { kind, dtype: DType::F64, shape: node.shape.clone() }, sizes)
    };
    Ok(match (&node.kind, &sizes[..]) {
        (NodeKind::Contract(subscripts, _), _) => {
            like(NodeKind::Contract(subscripts.clone(), None), sizes)
        }
        (NodeKind::Reduce(Reduction::Min, axes), _) => {
            like(NodeKind::Reduce(Reduction::Max, axes.clone()), sizes)
        }
        (NodeKind::Map(Function::Unary(Unary::Exp)), [x]) => (&value.abs() * (&capped(x)? + 1.0)?)?,
        (NodeKind::Map(Function::Unary(Unary::Sqrt)), [x]) => {
            (x / at_least(&values[0], x)?.sqrt())?
        }
        (NodeKind::Map(Function::Unary(Unary::AbsSquared)), [x]) => {
            (&(x * 2.0)? * values[0].abs())?
        }
        (NodeKind::Map(Function::Unary(_) | Function::Cast), [x]) => x.clone(),
        (NodeKind::Map(Function::Binary(Binary::Multiply)), [x, y]) => (x * y)?,
        (NodeKind::Map(Function::Binary(Binary::Divide)), [x, y])
            if y.shape().is_empty() && matches!(values[1].node().kind, NodeKind::Constant(_)) =>
        {
            (x / y)?
        }
        (NodeKind::Map(Function::Binary(Binary::Divide)), [x, y]) => {
            (&(x + (&value.abs() * capped(y)?)?)? / values[1].abs())?
        }
        (NodeKind::Map(Function::Binary(Binary::Power)), [x, y]) => {
            let base = at_least(&values[0], x)?;
            let power = if value.dtype().is_complex() {
                value.clone()
            } else {
                base.pow(values[1].widened())?
            };
            (&power.abs() * (&(y * (x / &base)?)? + 1.0)?)?
        }
        (NodeKind::Map(Function::Binary(_)), [x, y]) => (x + y)?,
        (kind, _) => like(kind.clone(), sizes),
    })
}

impl<'a> Expression<'a> {
    pub fn of(result: &Tensor<'a>) -> Result<Self> {
        let Computation { graph, arrays, .. } = result.computation();
        let graph = Graph::clone(&graph);
        let sources: Vec<Tensor<'a>> = arrays.into_iter().map(Tensor::from).collect();
        let mut values: Vec<Tensor<'a>> = Vec::new();
        let mut leaves: Vec<Option<Tensor<'a>>> = Vec::new();
        let mut is_linear = true;
        let mut operations = 0;
        for (node, arguments) in graph.nodes() {
            let inputs: Vec<Tensor<'a>> = arguments.iter().map(|&at| values[at].clone()).collect();
            let dtype = if node.dtype.is_exact() {
                node.dtype
            } else {
                DType::promote([node.dtype, DType::F64])
            };
            let value = match &node.kind {
                &NodeKind::Source(number) => sources[number].clone(),
                NodeKind::Map(Function::Cast)
                    if !node.dtype.is_exact()
                        && !inputs[0].dtype().is_exact()
                        && node.dtype.is_complex() >= inputs[0].dtype().is_complex() =>
                {
                    inputs[0].clone()
                }
                NodeKind::Contract(subscripts, _) => Tensor::new(
                    Node {
                        kind: NodeKind::Contract(subscripts.clone(), None),
                        dtype,
                        ..node.clone()
                    },
                    inputs.clone(),
                ),
                NodeKind::View(_) => {
                    Tensor::new(Node { dtype: inputs[0].dtype(), ..node.clone() }, inputs.clone())
                }
                _ => Tensor::new(Node { dtype, ..node.clone() }, inputs.clone()),
            };
            let is_leaf = match node.kind {
                NodeKind::Source(_) | NodeKind::Constant(_) => true,
                NodeKind::View(_) => leaves[arguments[0]].is_some(),
                _ => false,
            };
            is_linear &= match node.kind {
                NodeKind::Map(Function::Unary(function)) => {
                    matches!(function, Unary::Negate | Unary::Conj)
                }
                NodeKind::Map(Function::Binary(Binary::Divide)) => {
                    matches!(inputs[1].node().kind, NodeKind::Constant(_))
                }
                NodeKind::Map(Function::Binary(function)) => {
                    matches!(function, Binary::Add | Binary::Subtract | Binary::Multiply)
                }
                NodeKind::Reduce(reduction, _) => reduction == Reduction::Sum,
                _ => true,
            };
            operations += usize::from(matches!(node.kind, NodeKind::Map(_)));
            leaves.push(is_leaf.then(|| value.clone()));
            values.push(value);
        }
        let mut sizes: Vec<Tensor<'a>> = Vec::new();
        for (at, (node, arguments)) in graph.nodes().iter().enumerate() {
            // The difference of two operands is rounded once, whatever cancels. A probe would split it.
            let is_held_exactly = |&argument: &usize| {
                leaves[argument]
                    .as_ref()
                    .is_some_and(|leaf| !matches!(leaf.dtype(), DType::I64 | DType::U64))
            };
            let is_rounded_once = !is_linear
                && matches!(
                    node.kind,
                    NodeKind::Map(Function::Binary(Binary::Add | Binary::Subtract))
                )
                && arguments.iter().all(is_held_exactly);
            sizes.push(if leaves[at].is_some() || is_rounded_once {
                values[at].widened().abs()
            } else {
                let of_arguments = |all: &[Tensor<'a>]| {
                    Vec::from_iter(arguments.iter().map(|&at| all[at].clone()))
                };
                magnitude(node, &values[at], &of_arguments(&values), of_arguments(&sizes))?
            });
        }
        let is_exact = graph.nodes().iter().all(|(node, _)| node.dtype.is_exact());
        let (exact, magnitude) =
            (values.swap_remove(values.len() - 1), sizes.swap_remove(sizes.len() - 1));
        let (terms, sizes) = (terms(&exact)?, terms(&magnitude)?);
        Ok(Self { exact, terms, magnitude, sizes, is_linear, is_exact, operations, graph, leaves })
    }
}
