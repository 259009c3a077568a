//! The loop of each element-wise operation, against the definition in its row of the table. A new
//! operation is tested here with no new code.

use einstream_kernels::MIN_WORKSPACE_BYTES;
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::{DType, Elementwise, Op, Operation, Program, Reduction, Scalar};
use fastrand::Rng;

use crate::array::Array;
use crate::reference::Case;
use crate::{ARITHMETIC, sets};

/// Several vectors of any width, and a rest.
const LEN: usize = 203;

/// `operation` on inputs of `dtype`, or `None` if the table says that it does not take that type.
fn program_of(operation: Elementwise, dtype: DType) -> Option<Program> {
    let mut program = Program::default();
    let inputs = (0..operation.arity()).map(|input| program.push(Op::Input(input), dtype));
    let op = Op::applying(operation, &inputs.collect::<Vec<_>>());
    program.push(op, operation.row().types.computed(dtype));
    program.check(3).is_ok().then_some(program)
}

/// Fractions of both signs, or small integers that are not negative, since an integer's negative power
/// is refused. The first is zero.
fn arguments(rng: &mut Rng, dtype: DType) -> Array {
    let mut array = Array::random(rng, dtype, &[LEN], &[0]);
    for index in 0..LEN {
        let value = match index {
            0 => Scalar::Int(0),
            _ if dtype.is_exact() => Scalar::Int(rng.i64(0..7)),
            _ => Scalar::Complex(6.0 * rng.f64() - 2.0, 4.0 * rng.f64() - 2.0),
        };
        value.write(dtype, &mut array.bytes[array.layout.position(&[index])..]);
    }
    array
}

/// Whether `found` is what a definition's `exact` value becomes in `dtype`.
fn agrees(found: C, exact: C, dtype: DType) -> bool {
    let rounding = if dtype.real() == DType::F32 { 4e-6 } else { 1e-13 };
    let slack = rounding * (1.0 + exact.norm());
    if dtype.is_exact() && !exact.is_finite() {
        // An integer that is divided by zero.
        found == C::ZERO
    } else if exact.re.is_infinite() && exact.im == 0.0 {
        // Such as `log(0)`.
        found == exact
    } else if !exact.is_finite() {
        // Such as `1 / 0`. Complex infinities have no single form.
        !found.is_finite()
    } else if !dtype.is_complex() && exact.im.abs() > 1e-9 * exact.norm() {
        // Such as the square root of -1, which no real number is.
        found.re.is_nan()
    } else {
        (found - exact).norm() <= slack
    }
}

#[test]
fn each_operation_computes_its_definition() {
    for operation in Elementwise::all() {
        let row = operation.row();
        let mut types_taken = 0;
        for dtype in ARITHMETIC {
            let Some(program) = program_of(operation, dtype) else { continue };
            types_taken += 1;
            let rng = &mut Rng::with_seed(dtype as u64);
            let a = &arguments(rng, dtype);
            let mut b = arguments(rng, dtype);
            // What 0⁰ and 0 / 0 are is a matter for each operation's own tests against numpy.
            Scalar::Int(2).write(dtype, &mut b.bytes[b.layout.position(&[0])..]);
            let c = &arguments(rng, dtype);
            let result_type = program.dtype();
            let output = &Array::random(rng, result_type, &[LEN], &[0]);
            let sweep = &Operation::Sweep { program, reduction: Reduction::Sum };
            let case = Case { operation: sweep, inputs: &[a, &b, c], output, accumulate: false };
            for set in sets() {
                let (found, _) = case.run(set, MIN_WORKSPACE_BYTES, rng);
                for index in 0..LEN {
                    let values =
                        &[a.get(&[index]), b.get(&[index]), c.get(&[index])][..operation.arity()];
                    let exact = (row.definition)(values);
                    let found = found.get(&[index]);
                    assert!(
                        agrees(found, exact, result_type),
                        "{} of {values:?} in {dtype} on {} is {found}, not {exact}",
                        row.name,
                        set.name()
                    );
                }
            }
        }
        assert!(types_taken > 0, "{} takes no type", row.name);
    }
}
