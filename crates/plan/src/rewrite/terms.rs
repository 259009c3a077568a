//! Takes a sum apart, so that a probe can go into each of its terms.
//!
//! `(2 * (a @ b) - c) / 4` has the terms `a @ b` and `c`, with the coefficients `1 / 4 * 2` and `-(1 / 4)`.

use einstream_tensor::elementwise::Algebra;
use einstream_tensor::{Binary, DType, Result, Unary};

use super::builder::Builder;
use crate::NodeId;

/// A sum is taken apart in at most this many steps, and what is left then stays whole. Each term
/// adds an einsum to the probe's graph, and a node that is used twice doubles the terms under it.
const MAX_SPLITS: usize = 64;

/// One term of a sum: `coefficient * array`.
#[derive(Clone, Copy)]
pub(super) struct Summand {
    /// A node without axes.
    pub coefficient: NodeId,
    /// A node of the sum's shape.
    pub array: NodeId,
}

/// The node `sum` as a sum of at least one term.
pub(super) fn summands(builder: &mut Builder, sum: NodeId) -> Result<Vec<Summand>> {
    let one = builder.number(1.0, sum);
    let mut open = vec![Summand { coefficient: builder.astype(one, DType::F64), array: sum }];
    let mut whole = Vec::new();
    for _ in 0..MAX_SPLITS {
        let Some(summand) = open.pop() else { break };
        match split(builder, summand)? {
            Some(parts) => open.extend(parts),
            None => whole.push(summand),
        }
    }
    whole.append(&mut open);
    Ok(whole)
}

/// What `summand` is the sum of, if its last operation can move into the coefficients.
fn split(builder: &mut Builder, summand: Summand) -> Result<Option<Vec<Summand>>> {
    let Summand { coefficient, array } = summand;
    let Some(operation) = builder.node(array).elementwise() else { return Ok(None) };
    let arguments = builder.arguments(array).to_vec();
    let is_number = |at: usize| builder.node(arguments[at]).shape.is_empty();
    // A term that is broadcast lacks axes that a probe may go on.
    let is_broadcast =
        arguments.iter().any(|&id| builder.node(id).shape != builder.node(array).shape);
    let term = |coefficient: NodeId, at: usize| Summand { coefficient, array: arguments[at] };
    Ok(Some(match operation.row().error.algebra {
        Algebra::Sum if !is_broadcast => vec![term(coefficient, 0), term(coefficient, 1)],
        Algebra::Difference if !is_broadcast => {
            vec![term(coefficient, 0), term(builder.unary(Unary::Negate, coefficient), 1)]
        }
        Algebra::Negation => vec![term(builder.unary(Unary::Negate, coefficient), 0)],
        Algebra::Product if is_number(1) => {
            vec![term(builder.binary(Binary::Multiply, coefficient, arguments[1])?, 0)]
        }
        Algebra::Product if is_number(0) => {
            vec![term(builder.binary(Binary::Multiply, coefficient, arguments[0])?, 1)]
        }
        Algebra::Quotient if is_number(1) => {
            vec![term(builder.binary(Binary::Divide, coefficient, arguments[1])?, 0)]
        }
        Algebra::Sum
        | Algebra::Difference
        | Algebra::Product
        | Algebra::Quotient
        | Algebra::Conjugation
        | Algebra::Nonlinear => return Ok(None),
    }))
}

#[cfg(test)]
mod tests {
    use super::super::naive::{Array, Bench, evaluate};
    use super::*;

    #[test]
    fn numbers_move_into_the_coefficients() {
        let mut bench = Bench::default();
        let [a, c] = [(); 2].map(|()| bench.random(&[3], DType::F64));
        let builder = &mut bench.builder;
        let two = builder.number(2.0, a);
        let doubled = builder.binary(Binary::Multiply, two, a).unwrap();
        let difference = builder.binary(Binary::Subtract, doubled, c).unwrap();
        let sum = builder.with_number(Binary::Divide, difference, 4.0).unwrap();

        let summands = summands(builder, sum).unwrap();
        assert_eq!(summands.iter().map(|summand| summand.array).collect::<Vec<_>>(), [c, a]);
        for (summand, expected) in summands.iter().zip([-0.25, 0.5]) {
            let coefficient = evaluate(&builder.extract(summand.coefficient), &[]);
            coefficient.assert_near(&Array::real(&[], &[expected]));
        }
    }

    #[test]
    fn repeated_doubling_gives_few_terms() {
        let mut bench = Bench::default();
        let mut sum = bench.random(&[3], DType::F64);
        for _ in 0..40 {
            sum = bench.builder.binary(Binary::Add, sum, sum).unwrap();
        }
        assert!(summands(&mut bench.builder, sum).unwrap().len() <= MAX_SPLITS + 1);
    }
}
