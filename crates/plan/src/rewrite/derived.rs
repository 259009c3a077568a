//! The small rewrites: one more operation on a graph's result.

use einstream_tensor::{Binary, DType, Reduction, Region, Result, Unary};

use super::Rewritten;
use super::builder::Builder;
use crate::Graph;

/// The box `region` of the result.
pub fn slice(graph: &Graph, region: &Region) -> Result<Rewritten> {
    let mut builder = Builder::starting_with(graph);
    let part = builder.slice_to(graph.result_id(), region)?;
    Ok(builder.extract(part))
}

/// The result converted to `dtype`.
pub fn astype(graph: &Graph, dtype: DType) -> Rewritten {
    let mut builder = Builder::starting_with(graph);
    let converted = builder.astype(graph.result_id(), dtype);
    builder.extract(converted)
}

/// The result in double precision.
pub fn widened(graph: &Graph) -> Rewritten {
    let mut builder = Builder::starting_with(graph);
    let widened = builder.widened(graph.result_id());
    builder.extract(widened)
}

/// The Euclidean norms of the result along `axes`, which are dropped.
pub fn norm(graph: &Graph, axes: &[usize]) -> Result<Rewritten> {
    let mut builder = Builder::starting_with(graph);
    let norms = builder.norm(graph.result_id(), axes)?;
    Ok(builder.extract(norms))
}

/// The least element of the result.
pub fn least(graph: &Graph) -> Result<Rewritten> {
    let mut builder = Builder::starting_with(graph);
    let least = builder.reduce_all(Reduction::Min, graph.result_id())?;
    Ok(builder.extract(least))
}

/// The sum of the squares of the result's absolute values. Unlike a norm, it can share another job's pass.
pub fn sum_of_squares(graph: &Graph) -> Result<Rewritten> {
    let mut builder = Builder::starting_with(graph);
    let widened = builder.widened(graph.result_id());
    let squares = builder.unary(Unary::AbsSquared, widened);
    let sum = builder.reduce_all(Reduction::Sum, squares)?;
    Ok(builder.extract(sum))
}

/// `operation` of the result and `number`, such as the result times 2.
pub fn with_number(graph: &Graph, operation: Binary, number: f64) -> Result<Rewritten> {
    let mut builder = Builder::starting_with(graph);
    let result = builder.with_number(operation, graph.result_id(), number)?;
    Ok(builder.extract(result))
}

/// The result of `a` less that of `b`. It is offered the sources of `a`, and then those of `b`.
pub fn difference(a: &Graph, b: &Graph) -> Result<Rewritten> {
    let mut builder = Builder::default();
    let a = builder.import(a);
    let b = builder.import(b);
    let difference = builder.binary(Binary::Subtract, a, b)?;
    Ok(builder.extract(difference))
}

#[cfg(test)]
mod tests {
    use super::super::naive::{Array, evaluate};
    use super::*;

    #[test]
    fn rewrites_compose() {
        let a = Array::real(&[2, 3], &[1.5, 2.0, 4.5, 0.0, 7.0, 9.5]);
        let b = Array::real(&[3], &[0.5, 1.0, 1.5]);
        let [graph_a, graph_b] = [&a, &b].map(|array| Graph::of_source(&array.info(DType::F64)));
        let mut step = difference(&graph_a, &graph_b).unwrap();
        let sources = step.pick(&[a, b]);
        let region = Region { start: [0, 1][..].into(), shape: [2, 2][..].into() };
        step = slice(&step.graph, &region).unwrap();
        step = with_number(&step.graph, Binary::Multiply, 0.5).unwrap();
        step = norm(&step.graph, &[1]).unwrap();
        evaluate(&step, &sources).assert_near(&Array::real(&[2], &[2.5f64.sqrt(), 5.0]));
    }

    #[test]
    fn what_changes_nothing_adds_no_node() {
        let graph = Graph::of_source(&Array::real(&[2], &[1.0, 2.0]).info(DType::F64));
        assert_eq!(widened(&graph).graph, graph);
        assert_eq!(astype(&graph, DType::F64).graph, graph);
        assert_eq!(slice(&graph, &Region::whole(&[2])).unwrap().graph, graph);
        assert_eq!(astype(&graph, DType::F16).graph.nodes().len(), 2);
    }
}
