//! The planner's small rewrites, on computations: each keeps the arrays with the graph.

use einstream_plan::{Graph, rewrite};
use einstream_tensor::{Binary, Region, Result};

use crate::array::Array;
use crate::computation::Computation;

/// The computation that is nothing but `array`.
pub fn of_array(array: Array<'_>) -> Computation<'_> {
    let mut graph = Graph::default();
    graph.add_source_as(array.info(), array.dtype());
    Computation::new(graph, vec![array])
}

/// The box `region` of `x`.
pub fn slice<'a>(x: &Computation<'a>, region: &Region) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(rewrite::slice(&x.graph, region)?, &x.arrays))
}

/// `x` in double precision.
pub fn widened<'a>(x: &Computation<'a>) -> Computation<'a> {
    Computation::rewritten(rewrite::widened(&x.graph), &x.arrays)
}

/// `operation` of `x` and `number`.
pub fn with_number<'a>(
    x: &Computation<'a>,
    operation: Binary,
    number: f64,
) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(rewrite::with_number(&x.graph, operation, number)?, &x.arrays))
}

/// `a - b`.
pub fn difference<'a>(a: &Computation<'a>, b: &Computation<'a>) -> Result<Computation<'a>> {
    let offered = [&a.arrays[..], &b.arrays].concat();
    Ok(Computation::rewritten(rewrite::difference(&a.graph, &b.graph)?, &offered))
}

/// The norms of `x` along `axes`.
pub fn norms<'a>(x: &Computation<'a>, axes: &[usize]) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(rewrite::norm(&x.graph, axes)?, &x.arrays))
}

/// The Frobenius norm of `x`.
pub fn norm<'a>(x: &Computation<'a>) -> Result<Computation<'a>> {
    norms(x, &(0..x.shape().len()).collect::<Vec<_>>())
}

/// The square of that.
pub fn sum_of_squares<'a>(x: &Computation<'a>) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(rewrite::sum_of_squares(&x.graph)?, &x.arrays))
}

/// The least element of `x`.
pub fn least<'a>(x: &Computation<'a>) -> Result<Computation<'a>> {
    Ok(Computation::rewritten(rewrite::least(&x.graph)?, &x.arrays))
}
