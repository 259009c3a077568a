//! A graph's result times a few vectors.
//!
//! To check `c = a @ b`, compare `c @ x` with `a @ b @ x` for a thin random `x`. The planner orders
//! the latter as `a @ (b @ x)`, which costs a fraction of the job. It can do so only within one einsum,
//! so a sum is first taken apart, and each term gets the vectors.

use einstream_tensor::{ArrayInfo, Binary, Dims, Result};

use super::Rewritten;
use super::builder::{Builder, Factor};
use super::terms::summands;
use crate::{Graph, NodeId, NodeKind};

/// Vectors over some axes of a result. The caller supplies them, as the last source on offer.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    /// The axes of the result that they go on, in ascending order.
    pub axes: &'a [usize],
    /// Their array: it has those axes, and then one that runs over the vectors.
    pub vectors: &'a ArrayInfo,
}

impl Probe<'_> {
    /// The result of `graph` times the vectors: its other axes, and then theirs. It is offered the
    /// sources of `graph`, and then the vectors.
    pub fn product(&self, graph: &Graph) -> Result<Rewritten> {
        let mut builder = Builder::starting_with(graph);
        let vectors = builder.source(self.vectors);
        let product = self.add_product_by_terms(&mut builder, graph.result_id(), vectors)?;
        Ok(builder.extract(product))
    }

    /// The norm of `gain` times (`exact` less `stored`) times the vectors: one for each index of the
    /// result's axis `kept`, which must not be probed, or else one in all. It is offered the sources
    /// of `exact`, those of `stored`, and then the vectors.
    pub fn errors(
        &self,
        exact: &Graph,
        stored: &Graph,
        gain: f64,
        kept: Option<usize>,
    ) -> Result<Rewritten> {
        let mut builder = Builder::default();
        let exact = builder.import(exact);
        let stored = builder.import(stored);
        let vectors = builder.source(self.vectors);
        let expected = self.add_product_by_terms(&mut builder, exact, vectors)?;
        let found = self.add_product(&mut builder, stored, vectors)?;
        let difference = builder.binary(Binary::Subtract, expected, found)?;
        let scaled = builder.with_number(Binary::Multiply, difference, gain)?;

        // The probed axes are gone, so `kept` has moved down.
        let kept = kept.map(|axis| axis - self.axes.iter().filter(|&&other| other < axis).count());
        let rank = builder.node(scaled).shape.len();
        let others: Vec<usize> = (0..rank).filter(|&axis| Some(axis) != kept).collect();
        let norms = builder.norm(scaled, &others)?;
        Ok(builder.extract(norms))
    }

    /// `array` times `vectors`, as one einsum.
    pub(super) fn add_product(
        &self,
        builder: &mut Builder,
        array: NodeId,
        vectors: NodeId,
    ) -> Result<NodeId> {
        // Each axis of the array has the index of its own number, and the vectors have the next.
        let rank = builder.node(array).shape.len();
        let factors = [
            Factor { node: array, indices: (0..rank).collect() },
            Factor { node: vectors, indices: self.axes.iter().copied().chain([rank]).collect() },
        ];
        let output: Dims<usize> = (0..=rank).filter(|index| !self.axes.contains(index)).collect();
        builder.einsum(&factors, &output)
    }

    /// `sum` times `vectors`, as one einsum for each of its terms.
    fn add_product_by_terms(
        &self,
        builder: &mut Builder,
        sum: NodeId,
        vectors: NodeId,
    ) -> Result<NodeId> {
        by_terms(builder, sum, |builder, array| self.add_product(builder, array, vectors))
    }

    /// The result of `graph` times the vectors of both `probes`, which go on different axes: its other axes, and
    /// then one for each probe. It is offered the sources of `graph`, and then the vectors of each.
    ///
    /// For `a @ b` that is `(y.T @ a) @ (b @ x)`, in this order. Neither factor then waits for the other, so
    /// each can be multiplied while the job reads it.
    pub fn two_sided_product(probes: [Self; 2], graph: &Graph) -> Result<Rewritten> {
        let mut builder = Builder::starting_with(graph);
        let sides = probes.map(|probe| (probe.axes, builder.source(probe.vectors)));
        let product = by_terms(&mut builder, graph.result_id(), |builder, array| {
            add_two_sided_product(builder, array, sides)
        })?;
        Ok(builder.extract(product))
    }
}

/// The sum of what the linear function `of` makes of each term of `sum`.
fn by_terms(
    builder: &mut Builder,
    sum: NodeId,
    of: impl Fn(&mut Builder, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    let mut total = None;
    for summand in summands(builder, sum)? {
        let product = of(builder, summand.array)?;
        let term = builder.binary(Binary::Multiply, product, summand.coefficient)?;
        total = Some(match total {
            Some(earlier) => builder.binary(Binary::Add, earlier, term)?,
            None => term,
        });
    }
    Ok(total.expect("a sum has a term"))
}

/// `array` times the vectors of both `sides`, each of which has the axes that they go on.
fn add_two_sided_product(
    builder: &mut Builder,
    array: NodeId,
    sides: [(&[usize], NodeId); 2],
) -> Result<NodeId> {
    // A product of two is taken apart, and anything else is one factor.
    let (mut factors, indices, index_count): (Vec<Factor>, Dims<usize>, usize) =
        match (&builder.node(array).kind, builder.arguments(array)) {
            (NodeKind::Contract(subscripts, _), arguments @ [_, _]) => {
                let factor = |(&node, indices): (&NodeId, &Dims<usize>)| Factor {
                    node,
                    indices: indices.clone(),
                };
                let factors = arguments.iter().zip(&subscripts.inputs).map(factor).collect();
                (factors, subscripts.output.clone(), subscripts.extents.len())
            }
            _ => {
                let rank = builder.node(array).shape.len();
                let whole = Factor { node: array, indices: (0..rank).collect() };
                (vec![whole], (0..rank).collect(), rank)
            }
        };
    let is_pair = factors.len() == 2;
    let mut output = indices.clone();
    for ((axes, vectors), vector_index) in sides.into_iter().zip(index_count..) {
        let probed: Dims<usize> = axes.iter().map(|&axis| indices[axis]).collect();
        output.retain(|index| !probed.contains(index));
        output.push(vector_index);
        let vectors = Factor {
            node: vectors,
            indices: probed.iter().copied().chain([vector_index]).collect(),
        };
        let has_some = |at: &usize| probed.iter().any(|index| factors[*at].indices.contains(index));
        match (0..factors.len()).filter(has_some).collect::<Vec<_>>()[..] {
            [only] if is_pair => {
                let factor = factors.remove(only);
                let mut kept: Dims<usize> = Dims::new();
                for index in factor.indices.iter().chain([&vector_index]) {
                    if !probed.contains(index) && !kept.contains(index) {
                        kept.push(*index);
                    }
                }
                let node = builder.einsum(&[factor, vectors], &kept)?;
                factors.push(Factor { node, indices: kept });
            }
            _ => factors.push(vectors),
        }
    }
    let path = (factors.len() == 2).then(|| vec![(0, 1)]);
    builder.einsum_along(&factors, &output, path)
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{DType, Unary};

    use super::super::naive::{Array, Bench, evaluate, evaluate_graph};
    use super::*;

    /// `-(0.5 * (a @ b) - c)`, of shape (3, 4).
    fn job() -> (Graph, Vec<Array>) {
        let mut bench = Bench::default();
        let [a, b, c] = [[3, 5], [5, 4], [3, 4]].map(|shape| bench.random(&shape, DType::C128));
        let product = bench.einsum("ik,kj->ij", &[a, b]);
        let scaled = bench.builder.with_number(Binary::Multiply, product, 0.5).unwrap();
        let difference = bench.builder.binary(Binary::Subtract, scaled, c).unwrap();
        let negated = bench.builder.unary(Unary::Negate, difference);
        bench.finish(negated)
    }

    #[test]
    fn the_product_by_terms_is_that_of_the_whole() {
        let (graph, mut sources) = job();
        let result = evaluate_graph(&graph, &sources);
        let vectors = Array::real(&[4, 2], &[0.5, -1.0, 2.0, 0.25, -3.0, 1.5, 0.75, 1.0]);
        let expected = Array::from_fn(&[3, 2], |at| {
            (0..4).map(|j| result.at(&[at[0], j]) * vectors.at(&[j, at[1]])).sum()
        });
        let product = Probe { axes: &[1], vectors: &vectors.info(DType::F64) }.product(&graph);
        sources.push(vectors);
        evaluate(&product.unwrap(), &sources).assert_near(&expected);
    }

    #[test]
    fn a_two_sided_product_is_that_of_the_whole() {
        // The probes go on the factors' own indices, and then one goes on an index of both.
        for (expression, left_shape) in [("ik,kj->ij", &[3, 5][..]), ("ikj,kj->ij", &[3, 5, 4])] {
            let mut bench = Bench::default();
            let [a, b, c] =
                [left_shape, &[5, 4], &[3, 4]].map(|shape| bench.random(shape, DType::C128));
            let product = bench.einsum(expression, &[a, b]);
            let sum = bench.builder.binary(Binary::Subtract, product, c).unwrap();
            let (graph, mut sources) = bench.finish(sum);
            let result = evaluate_graph(&graph, &sources);
            let x = Array::real(&[4, 2], &[0.5, -1.0, 2.0, 0.25, -3.0, 1.5, 0.75, 1.0]);
            let y = Array::real(&[3, 1], &[2.0, -0.5, 3.0]);
            let expected = Array::from_fn(&[2, 1], |at| {
                let term = |i, j| result.at(&[i, j]) * x.at(&[j, at[0]]) * y.at(&[i, at[1]]);
                (0..12).map(|point| term(point / 4, point % 4)).sum()
            });
            let [x_info, y_info] = [&x, &y].map(|vectors| vectors.info(DType::F64));
            let probes =
                [Probe { axes: &[1], vectors: &x_info }, Probe { axes: &[0], vectors: &y_info }];
            let product = Probe::two_sided_product(probes, &graph).unwrap();
            sources.extend([x, y]);
            evaluate(&product, &sources).assert_near(&expected);
        }
    }

    #[test]
    fn errors_show_where_a_result_is_wrong() {
        let (graph, mut sources) = job();
        let mut stored = evaluate_graph(&graph, &sources);
        // Row 1, column 2.
        stored.values[6] += 0.5;
        let vectors = Array::real(&[3, 2], &[1.0, 1.0, 3.0, -4.0, 1.0, 1.0]);
        let probe = Probe { axes: &[0], vectors: &vectors.info(DType::F64) };
        let stored_graph = Graph::of_source(&stored.info(DType::C128));
        sources.extend([stored, vectors]);

        let by_column = probe.errors(&graph, &stored_graph, 2.0, Some(1)).unwrap();
        evaluate(&by_column, &sources).assert_near(&Array::real(&[4], &[0.0, 0.0, 5.0, 0.0]));
        let in_all = probe.errors(&graph, &stored_graph, 2.0, None).unwrap();
        evaluate(&in_all, &sources).assert_near(&Array::real(&[], &[5.0]));
    }
}
