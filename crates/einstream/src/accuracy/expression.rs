//! Two other graphs for a job's: the exact one, and one for the size of what is added up in it.

use einstream_plan::{Function, Graph, Node, NodeKind};
use einstream_tensor::{Binary, DType, IndexMap, Reduction, Unary};

use super::jobs::Jobs;
use crate::{Result, Tensor};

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
    graph: Graph,
    /// By node: the array that it is, or is a view of.
    leaves: Vec<Option<Tensor<'a>>>,
}

/// `tensor` as a sum.
fn terms<'a>(tensor: &Tensor<'a>) -> Result<Terms<'a>> {
    let (mut terms, mut open) =
        (Vec::new(), vec![(tensor.number(1.0).astype(DType::F64), tensor.clone())]);
    for _ in 0..MAX_SPLITS {
        let Some((factor, term)) = open.pop() else { break };
        let (is_whole, is_number) = (
            |own: &Tensor<'_>| own.shape() == term.shape(),
            |own: &Tensor<'_>| own.shape().is_empty(),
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
    // Where a value is zero, so is its magnitude unless terms cancelled.
    let over = |size: &Tensor<'a>, value: &Tensor<'a>| {
        size / (&value.abs() + value.number(f64::MIN_POSITIVE).astype(DType::F64))?
    };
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
        (NodeKind::Map(Function::Unary(Unary::Exp)), [x]) => (&value.abs() * (x + 1.0)?)?,
        (NodeKind::Map(Function::Unary(Unary::Sqrt)), [x]) => over(x, value)?,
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
            (&(x + (&value.abs() * y)?)? / values[1].abs())?
        }
        (NodeKind::Map(Function::Binary(Binary::Power)), [x, y]) => {
            (&value.abs() * (&(y * over(x, &values[0])?)? + 1.0)?)?
        }
        (NodeKind::Map(Function::Binary(_)), [x, y]) => (x + y)?,
        (kind, _) => like(kind.clone(), sizes),
    })
}

impl<'a> Expression<'a> {
    pub fn of(result: &Tensor<'a>) -> Result<Self> {
        let (graph, sources) = result.graph();
        let (mut values, mut sizes, mut leaves) =
            (Vec::<Tensor<'a>>::new(), Vec::<Tensor<'a>>::new(), Vec::<Option<Tensor<'a>>>::new());
        let (mut is_linear, mut operations) = (true, 0);
        for (node, arguments) in graph.nodes() {
            let own: Vec<Tensor<'a>> = arguments.iter().map(|&at| values[at].clone()).collect();
            let dtype = if node.dtype.is_exact() {
                node.dtype
            } else {
                DType::promote([node.dtype, DType::F64])
            };
            let value = match &node.kind {
                &NodeKind::Source(number) => sources[number].clone(),
                NodeKind::Map(Function::Cast)
                    if !node.dtype.is_exact()
                        && !own[0].dtype().is_exact()
                        && node.dtype.is_complex() >= own[0].dtype().is_complex() =>
                {
                    own[0].clone()
                }
                NodeKind::Contract(subscripts, _) => Tensor::new(
                    Node {
                        kind: NodeKind::Contract(subscripts.clone(), None),
                        dtype,
                        ..node.clone()
                    },
                    own.clone(),
                ),
                NodeKind::View(_) => {
                    Tensor::new(Node { dtype: own[0].dtype(), ..node.clone() }, own.clone())
                }
                _ => Tensor::new(Node { dtype, ..node.clone() }, own.clone()),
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
                    matches!(own[1].node().kind, NodeKind::Constant(_))
                }
                NodeKind::Map(Function::Binary(function)) => {
                    matches!(function, Binary::Add | Binary::Subtract | Binary::Multiply)
                }
                NodeKind::Reduce(reduction, _) => reduction == Reduction::Sum,
                _ => true,
            };
            operations += usize::from(matches!(node.kind, NodeKind::Map(_)));
            let own_sizes = arguments.iter().map(|&at| sizes[at].clone()).collect();
            sizes.push(if is_leaf {
                value.widened().abs()
            } else {
                magnitude(node, &value, &own, own_sizes)?
            });
            leaves.push(is_leaf.then(|| value.clone()));
            values.push(value);
        }
        let is_exact = graph.nodes().iter().all(|(node, _)| node.dtype.is_exact());
        let (exact, magnitude) =
            (values.swap_remove(values.len() - 1), sizes.swap_remove(sizes.len() - 1));
        let (terms, sizes) = (terms(&exact)?, terms(&magnitude)?);
        Ok(Self { exact, terms, magnitude, sizes, is_linear, is_exact, operations, graph, leaves })
    }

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
        let (mut small, mut large) = (1.0, 1.0);
        for (node, arguments) in self.graph.nodes() {
            let divides = node.kind == NodeKind::Map(Function::Binary(Binary::Divide));
            for (place, &at) in arguments.iter().enumerate() {
                let norm = norms[at].filter(|&norm| norm > 0.0).unwrap_or(1.0);
                let factor = if divides && place == 1 { 1.0 / norm } else { norm };
                (small, large) = (small * factor.min(1.0), large * factor.max(1.0));
            }
        }
        // A norm squares its elements, and takes the root of what was lost.
        let (limit, lost) = if self.is_linear { (1e-290, 1e-318) } else { (1e-145, 1e-159) };
        if small < limit { lost * large } else { 0.0 }
    }

    /// A bound on the norm of the magnitude, from the operands' norms alone; infinite if there is
    /// none, and NaN if an operand is not finite.
    pub fn bound(&self, mut bounds: Vec<Option<f64>>) -> f64 {
        if !self.is_linear {
            return f64::INFINITY;
        }
        let nodes = self.graph.nodes();
        let len = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        // A product of numbers that are not zero is not zero.
        let times = |a: f64, b: f64| {
            if a * b == 0.0 && a != 0.0 && b != 0.0 { f64::MIN_POSITIVE } else { a * b }
        };
        for (at, (node, arguments)) in
            nodes.iter().enumerate().filter(|(at, _)| self.leaves[*at].is_none())
        {
            let own: Vec<f64> =
                arguments.iter().map(|&at| bounds[at].unwrap_or(f64::INFINITY)).collect();
            let repeats = |argument: usize| {
                (len(&node.shape) / len(&nodes[arguments[argument]].0.shape).max(1.0)).sqrt()
            };
            bounds[at] = Some(match &node.kind {
                NodeKind::Contract(subscripts, _) => {
                    // By Cauchy–Schwarz, but for an index that is summed within one operand.
                    let holds = |operand: usize, index: usize| {
                        let shape = &nodes[arguments[operand]].0.shape;
                        subscripts.inputs[operand]
                            .iter()
                            .zip(shape)
                            .any(|(&own, &extent)| own == index && extent > 1)
                    };
                    let is_lone = |index: &usize| {
                        !subscripts.output.contains(index)
                            && (0..own.len()).filter(|&operand| holds(operand, *index)).count() < 2
                    };
                    let lone = (0..subscripts.extents.len())
                        .filter(is_lone)
                        .map(|index| (subscripts.extents[index] as f64).sqrt());
                    own.iter().copied().chain(lone).fold(1.0, times)
                }
                NodeKind::Reduce(..) => own[0] / repeats(0).max(f64::MIN_POSITIVE),
                NodeKind::View(IndexMap::UnpackTril(_)) => own[0] * std::f64::consts::SQRT_2,
                NodeKind::Map(Function::Binary(Binary::Multiply)) => times(own[0], own[1]),
                NodeKind::Map(Function::Binary(Binary::Divide)) => times(own[0], 1.0 / own[1]),
                NodeKind::Map(Function::Binary(_)) => own[0] * repeats(0) + own[1] * repeats(1),
                _ => own[0],
            });
        }
        bounds[nodes.len() - 1].unwrap_or(f64::INFINITY)
    }
}
