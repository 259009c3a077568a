//! Programs and reductions over any layouts.

use einstream_kernels::{Gauge, MIN_WORKSPACE_BYTES};
use einstream_tensor::{
    Binary, DType, Layout, Op, Operation, Program, Reduction, Region, Scalar, Unary,
};
use fastrand::Rng;

use crate::array::{Array, random_shape, stored_type};
use crate::reference::{Case, combine};
use crate::{ARITHMETIC, seeds, sets};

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

/// A tall matrix of a few columns, times a vector along either axis, with any axes reversed.
#[test]
fn few_columns_and_reversed_axes() {
    for seed in seeds(240) {
        let rng = &mut Rng::with_seed(seed);
        let rows = if seed % 3 == 0 { rng.usize(4000..4700) } else { rng.usize(1..700) };
        let shape = [rows, [2, 3, 4, 5, 6, 7, 9, 37][rng.usize(..8)]];
        let dtype = ARITHMETIC[rng.usize(..5)];
        let mut dense = |stored: bool, axes: &[usize]| {
            let stored = if stored { stored_type(rng, dtype) } else { dtype };
            let extents: Vec<usize> = axes.iter().map(|&axis| shape[axis]).collect();
            let mut layout =
                Layout::row_major(stored, &extents).along(axes.iter().copied().map(Some), &shape);
            let mut bytes = vec![0; extents.iter().product::<usize>() * stored.size()];
            for element in bytes.chunks_mut(stored.size()) {
                Scalar::Complex(6.0 * rng.f64() - 2.0, rng.f64()).write(stored, element);
            }
            for &axis in axes {
                if rng.u8(..3) == 0 {
                    layout.offset += (shape[axis] - 1) * layout.strides[axis] as usize;
                    layout.strides[axis] *= -1;
                }
            }
            Array { bytes, layout }
        };
        let matrix = &dense(true, &[0, 1]);
        let vector = &dense(true, &[seed as usize % 2]);
        let output = &dense(false, [&[0][..], &[1], &[0, 1], &[1, 0]][seed as usize / 2 % 4]);
        let program = match rng.u8(..3) {
            0 => Program::input(rng.usize(..2), dtype),
            _ => Program::input(0, dtype).times(&Program::input(1, dtype)),
        };
        let is_max = !dtype.is_complex() && rng.u8(..4) == 0;
        let reduction = if is_max { Reduction::Max } else { Reduction::Sum };
        let operation = &Operation::Sweep { program, reduction };
        Case { operation, inputs: &[matrix, vector], output, accumulate: rng.bool() }.check(seed);
    }
}

/// Rows without gaps, which are read many at a time. The last fold is whole, or leaves one row or many.
#[test]
fn reductions_down_a_few_columns() {
    for seed in seeds(60) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [[4096, 4097, 20_000][seed as usize % 3], rng.usize(2..9)];
        let dtype = ARITHMETIC[rng.usize(..5)];
        let mut matrix = Array::random(rng, dtype, &[shape[0] * shape[1]], &[0]);
        let step = matrix.layout.strides[0];
        matrix.layout.shape = shape[..].into();
        matrix.layout.strides = [step * shape[1] as isize, step][..].into();
        let output = &Array::random(rng, dtype, &shape, &[1]);
        let values = Program::input(0, dtype);
        let operation = &if dtype.is_complex() || rng.bool() {
            Operation::Sweep { program: values.times(&values), reduction: Reduction::Sum }
        } else {
            Operation::Sweep { program: values, reduction: Reduction::Min }
        };
        Case { operation, inputs: &[&matrix], output, accumulate: rng.bool() }.check(seed);
    }
}

/// Each number of columns has a loop of its own, for rows and weights without gaps.
#[test]
fn weighted_sums_down_a_few_columns() {
    let program = |dtype| Program::input(0, dtype).times(&Program::input(1, dtype));
    for seed in seeds(48) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [rng.usize(1..5000), 2 + seed as usize % 6];
        let dtype = [DType::F32, DType::F64][seed as usize / 6 % 2];
        let mut dense = |extents: &[usize], axes: &[Option<usize>]| {
            let mut bytes = vec![0; extents.iter().product::<usize>() * dtype.size()];
            for element in bytes.chunks_mut(dtype.size()) {
                Scalar::Real(6.0 * rng.f64() - 2.0).write(dtype, element);
            }
            Array {
                bytes,
                layout: Layout::row_major(dtype, extents).along(axes.iter().copied(), &shape),
            }
        };
        let matrix = &dense(&shape, &[Some(0), Some(1)]);
        let weights = &dense(&shape[..1], &[Some(0)]);
        let output = &dense(&shape[1..], &[Some(1)]);
        let operation = &Operation::Sweep { program: program(dtype), reduction: Reduction::Sum };
        Case { operation, inputs: &[matrix, weights], output, accumulate: rng.bool() }.check(seed);
    }
}

/// The axes below `rank`, each with a chance of `tenths` in ten.
fn some_axes(rng: &mut Rng, rank: usize, tenths: u8) -> Vec<usize> {
    (0..rank).filter(|_| rng.u8(..10) < tenths).collect()
}

/// These have loops of their own, as have sums in `f64` of `f32`, and rows of a few lanes.
#[test]
fn sums_of_values_squares_and_products() {
    for seed in seeds(400) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(1..4);
        let mut shape = random_shape(rng, rank, 30_000);
        if rng.bool() {
            shape[rng.usize(..rank)] = rng.usize(2..4);
        }
        let dtype = [DType::F32, DType::F64][rng.usize(..2)];
        let stored = if rng.bool() { DType::F32 } else { dtype };
        let axes = [9, 6, 5].map(|tenths| some_axes(rng, rank, tenths));
        let a = &Array::random(rng, stored, &shape, &axes[0]);
        let b = &Array::random(rng, stored, &shape, &axes[1]);
        let output = &Array::random(rng, dtype, &shape, &axes[2]);
        let mut program = Program::input(0, dtype);
        match seed % 4 {
            0 => {}
            1 => program.append(|value| Op::Unary(Unary::AbsSquared, value), dtype),
            2 => program = program.times(&Program::input(1, dtype)),
            _ => program = sum_of_products(dtype),
        }
        let operation = &Operation::Sweep { program, reduction: Reduction::Sum };
        Case { operation, inputs: &[a, b], output, accumulate: rng.bool() }.check(seed);
    }
}

#[test]
fn gauges_count_each_point_once() {
    for seed in seeds(200) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(1..4);
        let shape = random_shape(rng, rank, if seed % 8 == 0 { 300_000 } else { 10_000 });
        let stored = [DType::F32, DType::F64, DType::C64, DType::C128][rng.usize(..4)];
        let dtype = if rng.bool() { stored } else { DType::promote([stored, DType::F64]) };
        let is_map = rng.bool();
        let axes = [9, 6, if is_map { 10 } else { 4 }].map(|tenths| some_axes(rng, rank, tenths));
        let a = &Array::coarse(rng, stored, &shape, &axes[0]);
        let b = &Array::coarse(rng, stored, &shape, &axes[1]);
        let output = &Array::random(rng, if is_map { stored } else { dtype }, &shape, &axes[2]);
        let program = match rng.u8(..3) {
            0 => Program::input(0, dtype),
            1 => Program::input(0, dtype).times(&Program::input(1, dtype)),
            _ => combine(Binary::Subtract, 0, 1, dtype),
        };
        let operation = &Operation::Sweep { program, reduction: Reduction::Sum };
        let case = Case { operation, inputs: &[a, b], output, accumulate: false };
        let points = Region::whole(&shape);
        for set in sets() {
            let [of_input, of_output] = <[Gauge; 2]>::default();
            let gauges = [Some(&of_input), None, Some(&of_output).filter(|_| is_map)];
            let (found, _) =
                case.run_gauged(set, MIN_WORKSPACE_BYTES << rng.usize(..8), &gauges, rng);
            let assert_reads = |gauge: Gauge, squares: f64| {
                let norm = gauge.norm().unwrap();
                assert!(
                    (norm - squares.sqrt()).abs() <= 1e-14 * norm,
                    "seed {seed} on {}",
                    set.name()
                );
            };
            assert_reads(of_input, points.indices().map(|at| a.get(&at).norm_sqr()).sum());
            if is_map {
                assert_reads(of_output, points.indices().map(|at| found.get(&at).norm_sqr()).sum());
            }
        }
    }
}
