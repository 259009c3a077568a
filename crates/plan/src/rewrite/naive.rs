//! For the tests: a slow and obvious evaluator of graphs, and a bench on which to make them.

use einstream_tensor::types::Complex64;
use einstream_tensor::{
    ArrayInfo, Binary, DType, Element, Elementwise, IndexMap, Medium, Reduction, Scalar,
};

use super::Rewritten;
use super::builder::Builder;
use crate::subscripts::Subscripts;
use crate::{Expression, Graph, Node, NodeId, NodeKind};

/// A row-major array. Whatever type it stands for, it holds complex doubles.
#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<Complex64>,
}

impl Array {
    pub fn real(shape: &[usize], values: &[f64]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len());
        Self { shape: shape.into(), values: values.iter().map(Complex64::from).collect() }
    }

    pub fn from_fn(shape: &[usize], mut value: impl FnMut(&[usize]) -> Complex64) -> Self {
        let values = Self::points(shape).iter().map(|point| value(point)).collect();
        Self { shape: shape.into(), values }
    }

    /// Parts between 0.4 and 0.8, so that every operation is defined on them and on their products.
    pub fn random(shape: &[usize], dtype: DType, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut part = || 0.4 + 0.4 * rng.f64();
        Self::from_fn(shape, |_| {
            Complex64::new(part(), if dtype.is_complex() { part() } else { 0.0 })
        })
    }

    /// Every position in an array of `shape`, in row-major order.
    pub fn points(shape: &[usize]) -> Vec<Vec<usize>> {
        let mut points = vec![Vec::new()];
        for &extent in shape {
            let shorter = std::mem::take(&mut points);
            for point in shorter {
                points.extend((0..extent).map(|index| [&point[..], &[index]].concat()));
            }
        }
        points
    }

    pub fn info(&self, dtype: DType) -> ArrayInfo {
        ArrayInfo::new(dtype, &self.shape, Medium::Memory)
    }

    /// Where `point` is among the values, if the array is broadcast to it.
    fn offset(&self, point: &[usize]) -> usize {
        let point = &point[point.len() - self.shape.len()..];
        let mut offset = 0;
        for (&index, &extent) in point.iter().zip(&self.shape) {
            offset = offset * extent + if extent == 1 { 0 } else { index };
        }
        offset
    }

    pub fn at(&self, point: &[usize]) -> Complex64 {
        self.values[self.offset(point)]
    }

    pub fn at_mut(&mut self, point: &[usize]) -> &mut Complex64 {
        let offset = self.offset(point);
        &mut self.values[offset]
    }

    pub fn norm(&self) -> f64 {
        self.values.iter().fold(0.0, |norm, value| value.norm().hypot(norm))
    }

    #[track_caller]
    pub fn assert_near(&self, expected: &Self) {
        assert_eq!(self.shape, expected.shape);
        for (found, wanted) in self.values.iter().zip(&expected.values) {
            assert!((found - wanted).norm() <= 1e-12 * expected.norm(), "{self:?}\n{expected:?}");
        }
    }
}

/// The result of a rewrite that was `offered` these sources.
pub fn evaluate(rewritten: &Rewritten, offered: &[Array]) -> Array {
    evaluate_graph(&rewritten.graph, &rewritten.pick(offered))
}

/// The result of `graph`. Only conversions round.
pub fn evaluate_graph(graph: &Graph, sources: &[Array]) -> Array {
    evaluate_all(graph, sources, |_, value| value).swap_remove(graph.result_id())
}

/// Every node of `graph`, if `hold` gives what becomes of each of its exact elements.
pub fn evaluate_all(
    graph: &Graph,
    sources: &[Array],
    hold: impl Fn(&Node, Complex64) -> Complex64,
) -> Vec<Array> {
    let mut arrays: Vec<Array> = Vec::new();
    for (node, arguments) in graph.nodes() {
        let inputs: Vec<&Array> = arguments.iter().map(|&id| &arrays[id]).collect();
        let mut array = match &node.kind {
            NodeKind::Source(number) => sources[*number].clone(),
            NodeKind::Constant(value) => Array::from_fn(&[], |_| Complex64::from_scalar(*value)),
            NodeKind::View(IndexMap::Slice(strides)) => Array::from_fn(&node.shape, |point| {
                let point: Vec<usize> = strides.iter().zip(point).map(|(s, &i)| s.at(i)).collect();
                inputs[0].at(&point)
            }),
            // A graph with side results ends in such a view.
            NodeKind::View(IndexMap::Axes(axes)) if axes.is_sorted() => inputs[0].clone(),
            NodeKind::View(map) => panic!("no rewrite makes the view {map:?}"),
            NodeKind::Map(function) => Array::from_fn(&node.shape, |point| {
                let values: Vec<Complex64> = inputs.iter().map(|input| input.at(point)).collect();
                match function.elementwise() {
                    Some(operation) => (operation.row().definition)(&values),
                    None => rounded(values[0], node.dtype),
                }
            }),
            NodeKind::Contract(subscripts, _) => contract(subscripts, &inputs, &node.shape),
            NodeKind::Reduce(reduction, axes) => reduce(*reduction, axes, inputs[0], &node.shape),
            NodeKind::Summarise(summary, _) => panic!("no test here makes the summary {summary:?}"),
        };
        assert_eq!(array.shape, node.shape[..]);
        array.values.iter_mut().for_each(|value| *value = hold(node, *value));
        arrays.push(array);
    }
    arrays
}

pub fn rounded(value: Complex64, dtype: DType) -> Complex64 {
    let mut bytes = [0; size_of::<Complex64>()];
    value.to_scalar().write(dtype, &mut bytes);
    Complex64::from_scalar(Scalar::read(dtype, &bytes))
}

fn contract(subscripts: &Subscripts, operands: &[&Array], shape: &[usize]) -> Array {
    let mut result = Array::from_fn(shape, |_| Complex64::ZERO);
    for point in Array::points(&subscripts.extents) {
        let along =
            |indices: &[usize]| indices.iter().map(|&index| point[index]).collect::<Vec<_>>();
        let mut product = Complex64::ONE;
        for (operand, indices) in operands.iter().zip(&subscripts.inputs) {
            product *= operand.at(&along(indices));
        }
        *result.at_mut(&along(&subscripts.output)) += product;
    }
    result
}

fn reduce(reduction: Reduction, axes: &[usize], input: &Array, shape: &[usize]) -> Array {
    let mut result = Array::from_fn(shape, |_| Complex64::ZERO);
    for point in Array::points(&input.shape) {
        let kept = (0..point.len()).filter(|axis| !axes.contains(axis));
        let total = result.at_mut(&kept.map(|axis| point[axis]).collect::<Vec<_>>());
        let is_first = axes.iter().all(|&axis| point[axis] == 0);
        let join = reduction.binary().row().definition;
        *total = if is_first { input.at(&point) } else { join(&[*total, input.at(&point)]) };
    }
    result
}

/// A graph under construction, with the values of its sources.
#[derive(Default)]
pub struct Bench {
    pub builder: Builder,
    sources: Vec<Array>,
}

impl Bench {
    pub fn array(&mut self, array: Array, dtype: DType) -> NodeId {
        let node = self.builder.source(&array.info(dtype));
        self.sources.push(array);
        node
    }

    pub fn random(&mut self, shape: &[usize], dtype: DType) -> NodeId {
        self.array(Array::random(shape, dtype, self.sources.len() as u64), dtype)
    }

    pub fn einsum(&mut self, expression: &str, operands: &[NodeId]) -> NodeId {
        let expression = Expression::parse(expression).unwrap();
        let nodes: Vec<&Node> = operands.iter().map(|&id| self.builder.node(id)).collect();
        let node = Node::contract(&expression, &nodes, None, None, &|at| at.to_string()).unwrap();
        self.builder.add(node, operands)
    }

    /// The graph that ends in `result`, and its sources.
    pub fn finish(self, result: NodeId) -> (Graph, Vec<Array>) {
        let rewritten = self.builder.extract(result);
        let sources = rewritten.pick(&self.sources);
        (rewritten.graph, sources)
    }

    /// For each operation of the table and each reduction, a job that applies the operation to
    /// products, one of which is broadcast, and then reduces an axis.
    pub fn every_operation_on_products() -> Vec<(Graph, Vec<Array>)> {
        let mut jobs = Vec::new();
        // The products lie between 0.5 and 2, where not all of these are real.
        let is_defined = |operation: &Elementwise| {
            let row = operation.row();
            row.types.takes(DType::F64) && !(row.has_pole && row.name.starts_with("arc"))
        };
        for operation in Elementwise::all().filter(is_defined) {
            for reduction in [Reduction::Sum, Reduction::Min, Reduction::Max, Reduction::Product] {
                let mut bench = Self::default();
                let [a, b, c, d] = [&[2, 3][..], &[3, 4], &[3], &[3, 4]]
                    .map(|shape| bench.random(shape, DType::F64));
                let matrix = bench.einsum("ik,kj->ij", &[a, b]);
                let row = bench.einsum("k,kj->j", &[c, d]);
                let builder = &mut bench.builder;
                let mapped = match operation {
                    Elementwise::Unary(function) => builder.unary(function, matrix),
                    Elementwise::Binary(function) => builder.binary(function, matrix, row).unwrap(),
                    Elementwise::Ternary(_) => {
                        let condition = builder.binary(Binary::Less, matrix, row).unwrap();
                        builder.select([condition, matrix, row]).unwrap()
                    }
                };
                let reduced = Node::reduce(reduction, builder.node(mapped), &[1][..]).unwrap();
                let result = builder.add(reduced, &[mapped]);
                jobs.push(bench.finish(result));
            }
        }
        jobs
    }
}
