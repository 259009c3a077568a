//! A sum of products, as a chain in which each product is added to the one before.
//!
//! `A·B - 2·(C·D)` becomes `A·B`, and then `C·(-2·D)` with a `finish` that adds that. The two can then be
//! computed into one tile (see `Placement::owner`), which takes no second buffer and no pass to add them.

use einstream_tensor::{Binary, DType, Dims, Element, Op, Operation, Program, Scalar, Unary};

use super::Lowering;
use super::value::Value;
use crate::term::{Label, Step};

/// A coefficient that moves into a factor must not bring that near the ends of its range.
pub const MAX_SCALING: f64 = 1024.0;

/// A term of a sum.
struct Summand {
    /// The number of the value's input.
    input: usize,
    coefficient: f64,
}

impl Lowering<'_> {
    /// If `value` is a sum of several products and nothing else, adds their chain, which has these
    /// `labels`. Returns its last step.
    pub(super) fn chained_sum(
        &mut self,
        value: &Value,
        labels: &Dims<Label>,
        dtype: DType,
    ) -> Option<usize> {
        let is_product = |&term: &usize| self.can_finish(term, labels, dtype);
        let is_uniform =
            value.program.instructions.iter().all(|instruction| instruction.dtype == dtype);
        if value.inputs.len() < 2
            || dtype.is_exact()
            || !is_uniform
            || !value.inputs.iter().all(is_product)
        {
            return None;
        }
        let mut summands = Vec::new();
        collect_summands(&value.program, value.instruction_count() - 1, 1.0, &mut summands)?;
        if summands.len() != value.inputs.len() {
            return None;
        }
        let mut last = None;
        for Summand { input, coefficient } in summands {
            let mut step = self.forest.terms[value.inputs[input]].as_step()?.clone();
            self.scale_smaller_factor(&mut step, coefficient, dtype);
            if let (Some(addend), Operation::Product { finish, .. }) = (last, &mut step.operation) {
                step.inputs.push(addend);
                let mut program = Program::input(step.inputs.len(), dtype);
                program.push(Op::Input(step.inputs.len() - 1), dtype);
                program.push(Op::Binary(Binary::Add, 0, 1), dtype);
                *finish = Some(program);
            }
            last = Some(self.add_step(step, labels.clone(), dtype));
        }
        last
    }

    fn scale_smaller_factor(&self, step: &mut Step, coefficient: f64, dtype: DType) {
        let Operation::Product { left, right, .. } = &mut step.operation else { return };
        let bytes = |factor: &Program| -> f64 {
            factor.inputs().map(|input| self.forest.bytes_of(step.inputs[input])).sum()
        };
        let factor = if bytes(left) < bytes(right) { left } else { right };
        if coefficient == -1.0 {
            factor.append(|value| Op::Unary(Unary::Negate, value), dtype);
        } else if coefficient != 1.0 {
            factor.scale(Scalar::Real(coefficient));
        }
    }
}

/// Adds the terms of `coefficient` times the instruction at `at`. Gives `None` unless that is a sum of
/// distinct inputs with modest coefficients.
fn collect_summands(
    program: &Program,
    at: usize,
    coefficient: f64,
    summands: &mut Vec<Summand>,
) -> Option<()> {
    let constant = |at: usize| match program.instructions[at].op {
        Op::Constant(number @ (Scalar::Int(_) | Scalar::Real(_))) => Some(f64::from_scalar(number)),
        _ => None,
    };
    let mut collect =
        |at: usize, by: f64| collect_summands(program, at, by * coefficient, summands);
    match program.instructions[at].op {
        Op::Input(input) => {
            let is_modest = (1.0 / MAX_SCALING..=MAX_SCALING).contains(&coefficient.abs());
            let is_new = summands.iter().all(|summand| summand.input != input);
            (is_modest && is_new).then(|| summands.push(Summand { input, coefficient }))
        }
        // Python's `sum` starts from a zero.
        Op::Constant(_) => (constant(at)? == 0.0).then_some(()),
        Op::Unary(Unary::Negate, a) => collect(a, -1.0),
        Op::Binary(Binary::Add, a, b) => collect(a, 1.0).and_then(|()| collect(b, 1.0)),
        Op::Binary(Binary::Subtract, a, b) => collect(a, 1.0).and_then(|()| collect(b, -1.0)),
        Op::Binary(Binary::Multiply, a, b) => match (constant(a), constant(b)) {
            (Some(by), None) if by.is_finite() => collect(b, by),
            (None, Some(by)) if by.is_finite() => collect(a, by),
            _ => None,
        },
        _ => None,
    }
}
