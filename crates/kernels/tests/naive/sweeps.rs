//! Programs and reductions over any layouts.

use einstream_tensor::{Binary, DType, Op, Operation, Program, Reduction};
use fastrand::Rng;

use crate::array::{Array, random_shape, stored_type};
use crate::reference::{Case, combine};
use crate::{ARITHMETIC, seeds};

/// `a*b + a*a`.
fn sum_of_products(dtype: DType) -> Program {
    let mut program = Program::input(0, dtype).times(&Program::input(1, dtype));
    let square = program.push(Op::Binary(Binary::Multiply, 0, 0), dtype);
    program.push(Op::Binary(Binary::Add, 2, square), dtype);
    program
}

#[test]
fn sweeps() {
    for seed in seeds(800) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(..6);
        let mut shape = random_shape(rng, rank, if seed % 8 == 0 { 400_000 } else { 20_000 });
        let dtype = ARITHMETIC[rng.usize(..5)];
        let orders = !dtype.is_complex() && rng.u8(..3) == 0;
        let reduction =
            if orders { [Reduction::Min, Reduction::Max][rng.usize(..2)] } else { Reduction::Sum };
        if rank > 0 && !orders && rng.u8(..20) == 0 {
            shape[0] = 0;
        }
        let mut array = |dtype, share: u8| {
            let axes: Vec<_> = (0..rank).filter(|_| rng.u8(..10) < share).collect();
            let stored = if share == 7 { dtype } else { stored_type(rng, dtype) };
            Array::random(rng, stored, &shape, &axes)
        };
        let a = &array(dtype, 9);
        let b = &array(dtype, 6);
        let output = &array(dtype, 7);
        let program = match rng.u8(..4) {
            3 => sum_of_products(dtype),
            0 => Program::input(0, dtype),
            1 => Program::input(0, dtype).times(&Program::input(1, dtype)),
            _ => combine(Binary::Subtract, 0, 1, dtype),
        };
        let operation = &Operation::Sweep { program, reduction };
        Case { operation, inputs: &[a, b], output, accumulate: rng.bool() }.check(seed);
    }
}
