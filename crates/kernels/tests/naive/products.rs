//! Products over any layouts, in every arithmetic.

use einstream_kernels::{Gauge, Resources, Task, Team, run};
use einstream_kernels::{InstructionSet, MIN_REDUCED_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES};
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::{
    Arithmetic, Binary, DType, Dims, Element, Layout, Operation, Precision, Program, Region, Role,
    Scalar, View,
};
use fastrand::Rng;

use crate::array::{Array, kept_shape, random_shape, reduced_shape, stored_type};
use crate::guarded::{Flush, Guarded};
use crate::reference::{Case, combine};
use crate::{ARITHMETIC, seeds, sets};

pub const ROLES: [Role; 4] = [Role::Row, Role::Column, Role::Depth, Role::Batch];

/// A row, a column and a depth, and then any roles.
fn random_roles(rng: &mut Rng, rank: usize) -> Dims<Role> {
    (0..rank).map(|axis| ROLES[if axis < 3 { axis } else { rng.usize(..4) }]).collect()
}

/// The axes of the matrix that lacks `role`.
pub fn axes_without(roles: &[Role], role: Role) -> Vec<usize> {
    (0..roles.len()).filter(|&axis| roles[axis] != role).collect()
}

/// Input 0 times input 1.
pub fn plain_product(dtype: DType, roles: &[Role], arithmetic: Arithmetic) -> Operation {
    let [left, right] = [0, 1].map(|input| Program::input(input, dtype));
    Operation::Product { left, right, finish: None, roles: roles.into(), arithmetic }
}

#[test]
fn products() {
    for seed in seeds(400) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(3..7);
        let shape = random_shape(rng, rank, if seed % 8 == 0 { 600_000 } else { 40_000 });
        let roles = random_roles(rng, rank);
        let dtype = ARITHMETIC[rng.usize(..5)];
        let [a, b, extra, addend] =
            [Role::Column, Role::Row, Role::Column, Role::Depth].map(|role| {
                let stored = stored_type(rng, dtype);
                Array::random(rng, stored, &shape, &axes_without(&roles, role))
            });
        let operation = &Operation::Product {
            left: if rng.u8(..5) == 0 {
                combine(Binary::Subtract, 0, 2, dtype)
            } else {
                Program::input(0, dtype)
            },
            right: Program::input(1, dtype),
            finish: (rng.u8(..5) == 0).then(|| combine(Binary::Add, 3, 4, dtype)),
            roles: roles.clone(),
            arithmetic: Arithmetic::Plain,
        };
        let output = &Array::random(rng, dtype, &shape, &axes_without(&roles, Role::Depth));
        let inputs = &[&a, &b, &extra, &addend];
        Case { operation, inputs, output, accumulate: rng.bool() }.check(seed);
    }
}

#[test]
fn many_small_products() {
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [rng.usize(2..10), rng.usize(2..10), rng.usize(2..10), rng.usize(2..40)];
        let dtype = ARITHMETIC[rng.usize(..5)];
        let [a, b, output] = &[[0, 2, 3], [1, 2, 3], [0, 1, 3]].map(|axes| {
            // Mostly with the columns contiguous, as the narrow kernel needs.
            let tries = (0..6).map(|_| Array::random(rng, dtype, &shape, &axes));
            tries.min_by_key(|array| array.layout.strides[1].unsigned_abs()).unwrap()
        });
        let operation = &plain_product(dtype, &ROLES, Arithmetic::Plain);
        Case { operation, inputs: &[a, b], output, accumulate: rng.bool() }.check(seed);
    }
}

#[test]
fn a_large_matrix_of_singles_times_a_few_columns() {
    for seed in seeds(60) {
        let rng = &mut Rng::with_seed(seed);
        // Rows that end in a part of a tile, and sometimes several stretches of the depth.
        let depth = if seed % 4 == 0 { rng.usize(2000..2200) } else { rng.usize(30..300) };
        let shape = [rng.usize(48..130), rng.usize(2..if seed % 4 == 0 { 7 } else { 34 }), depth];
        // Mostly contiguous along the rows or the depth, as the thin kernel needs.
        let along = [0, 2][rng.usize(..2)];
        let tries = (0..6).map(|_| Array::random(rng, DType::F32, &shape, &[0, 2]));
        let large = &tries.min_by_key(|array| array.layout.strides[along] != 4).unwrap();
        let stored = stored_type(rng, DType::F64);
        let thin = &Array::random(rng, stored, &shape, &[1, 2]);
        let output = &Array::random(rng, DType::F64, &shape, &[0, 1]);
        let operation = &plain_product(DType::F64, &ROLES[..3], Arithmetic::Plain);
        Case { operation, inputs: &[large, thin], output, accumulate: rng.bool() }.check(seed);
    }
}

#[test]
fn a_gauge_that_has_counted_every_element_has_the_norm() {
    let mut complete_gauges = 0;
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(3..5);
        let shape = random_shape(rng, rank, if seed % 4 == 0 { 3_000_000 } else { 40_000 });
        let roles = &ROLES[..rank];
        let dtype = [DType::F32, DType::F64, DType::C64, DType::C128][rng.usize(..4)];
        let stored = if dtype == DType::F64 && rng.bool() { DType::F32 } else { dtype };
        let [a, b, output] = &[(Role::Column, stored), (Role::Row, dtype), (Role::Depth, dtype)]
            .map(|(role, dtype)| Array::random(rng, dtype, &shape, &axes_without(roles, role)));
        let operation = &plain_product(dtype, roles, Arithmetic::Plain);
        let case = Case { operation, inputs: &[a, b], output, accumulate: rng.bool() };
        for set in sets() {
            let gauges = [(); 3].map(|()| Gauge::default());
            let workspace_bytes = MIN_WORKSPACE_BYTES << rng.usize(..9);
            let (found, _) =
                case.run_gauged(set, workspace_bytes, &gauges.each_ref().map(Some), rng);
            for (number, (gauge, array)) in gauges.iter().zip([a, b, output]).enumerate() {
                let elements = Region::whole(&kept_shape(&array.layout));
                assert!(gauge.elements() <= elements.len(), "seed {seed}: operand {number}");
                if gauge.elements() == elements.len() {
                    let value = |index: Dims<usize>| {
                        if number == 2 { found.get(&index) } else { array.get(&index) }
                    };
                    let norm =
                        elements.indices().map(|index| value(index).norm_sqr()).sum::<f64>().sqrt();
                    let error = (gauge.norm().unwrap() - norm).abs();
                    assert!(error <= 1e-5 * norm, "seed {seed}: operand {number}");
                    complete_gauges += 1;
                }
            }
        }
    }
    assert!(
        complete_gauges > seeds(300).count(),
        "only {complete_gauges} gauges had every element"
    );
}

#[test]
fn a_matrix_times_its_transpose() {
    let sizes = [(17, 300), (70, 260), (9, 9000), (133, 256)];
    for (seed, (side, depth)) in sizes.into_iter().enumerate() {
        for dtype in [DType::F32, DType::F64, DType::C128] {
            let rng = &mut Rng::with_seed(seed as u64);
            let shape = [side, side, depth];
            let a = Array::random(rng, dtype, &shape, &[0, 2]).guarded(Flush::End);
            let transposed = View { bytes: &a.bytes, layout: a.layout.select(&[1, 0, 2]) };
            let inputs = &[a.view(), transposed];
            let operation = plain_product(dtype, &ROLES[..3], Arithmetic::Plain);
            let before = Array::random(rng, dtype, &shape, &[0, 1]);
            let result = Region::whole(&[side, side, 1]);
            let element = |index: Dims<usize>| -> C {
                (0..depth).map(|k| a.get(&[index[0], 0, k]) * a.get(&[index[1], 0, k])).sum()
            };
            let expected: Vec<C> = result.indices().map(element).collect();
            for set in sets() {
                let mut found = before.guarded(Flush::random(rng));
                let output = found.view_mut();
                let task = Task::whole(inputs, output);
                let workspace = &mut Guarded::filled(1 << 20, 0, Flush::End);
                let team = &mut Team::default();
                run(
                    set,
                    &operation,
                    task,
                    Resources { team, threads: 2, workspace, watch: &|_| true },
                );
                for (index, exact) in result.indices().zip(&expected) {
                    let error = (found.get(&index) - exact).norm();
                    assert!(error < 1e-6 * depth as f64, "{dtype} {index:?}");
                }
            }
        }
    }
}

/// The relative error of a product on `set`, with nothing else written.
fn error_on(set: InstructionSet, case: &Case<'_>, rng: &mut Rng) -> f64 {
    let (found, _) = case.run(set, MIN_REDUCED_WORKSPACE_BYTES << rng.usize(..5), rng);
    let [a, b] = case.inputs else { panic!("a product has two inputs") };
    let before = case.output;
    let summed = reduced_shape(&before.layout);
    let mut error = 0.0;
    let mut size = 0.0;
    for index in Region::whole(&kept_shape(&before.layout)).indices() {
        let points = Region::new(&index, &summed);
        let terms = points.indices().map(|point| a.get(&point) * b.get(&point));
        let terms: Vec<C> = terms.chain(case.accumulate.then(|| before.get(&index))).collect();
        let exact: C = terms.iter().sum();
        error += (found.get(&index) - exact).norm_sqr();
        size += exact.norm_sqr() + terms.iter().map(C::norm_sqr).sum::<f64>();
    }
    assert!(found.has_gaps_of(before), "a stray write on {}", set.name());
    (error / size).sqrt()
}

#[test]
fn products_on_every_rung() {
    use Precision::*;
    let limits = [
        (F32, 2e-6),
        (Int16, 1e-3),
        (F16, 1e-3),
        (BF16, 6e-3),
        (Int8, 2e-2),
        (Fp8, 1e-1),
        (Int4, 3e-1),
    ];
    for seed in seeds(280) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(3..6);
        let shape = random_shape(rng, rank, if seed % 8 == 0 { 500_000 } else { 30_000 });
        let roles = random_roles(rng, rank);
        let dtype = ARITHMETIC[rng.usize(..5)];
        let (precision, limit) = limits[seed as usize % limits.len()];
        let [a, b, output] = &[Role::Column, Role::Row, Role::Depth].map(|role| {
            let bytes = [DType::I8, DType::U8][rng.usize(..2)];
            let stored = if role == Role::Depth {
                dtype
            } else if dtype.is_exact() {
                bytes
            } else {
                stored_type(rng, dtype)
            };
            let mut array = Array::random(rng, stored, &shape, &axes_without(&roles, role));
            if stored.size() == 1 {
                rng.fill(&mut array.bytes);
            }
            array
        });
        let arithmetic = Arithmetic::choose(dtype, Some(precision), dtype.is_exact());
        let operation = &plain_product(dtype, &roles, arithmetic);
        for set in sets() {
            let case = Case { operation, inputs: &[a, b], output, accumulate: rng.bool() };
            let error = error_on(set, &case, rng);
            assert!(
                error <= if dtype.is_exact() { 0.0 } else { limit },
                "seed {seed}: {error} in {precision} on {}",
                set.name()
            );
        }
    }
}

#[test]
fn a_product_says_which_arithmetic_ran() {
    let rng = &mut Rng::with_seed(0);
    let [a, b, output] =
        &[[0, 2], [1, 2], [0, 1]].map(|axes| Array::random(rng, DType::F64, &[40; 3], &axes));
    let planned = Arithmetic::Reduced(Precision::Int8);
    let operation = &plain_product(DType::F64, &ROLES[..3], planned);
    let case = Case { operation, inputs: &[a, b], output, accumulate: false };
    for set in sets() {
        assert_eq!(case.run(set, MIN_REDUCED_WORKSPACE_BYTES, rng).1, planned);
        // There is no room for words.
        assert_eq!(case.run(set, MIN_WORKSPACE_BYTES, rng).1, Arithmetic::Plain);
    }
}

/// Sums of the largest integers, which would lose bits if they were left in doubles for too long.
#[test]
fn narrow_integers_are_exact() {
    use DType::{Bool, I8, I16, I32, I64, U8, U16, U32};
    let pairs = [(I16, I16), (U16, U16), (I16, Bool), (U32, U8), (I8, I32), (I32, I16), (I64, I8)];
    for seed in seeds(70) {
        let rng = &mut Rng::with_seed(seed);
        let (left, right) = pairs[seed as usize % pairs.len()];
        let shape = if seed < 14 { vec![3, 9, 20_000] } else { random_shape(rng, 3, 40_000) };
        let [a, b, output] =
            &[(left, [0, 2]), (right, [1, 2]), (I64, [0, 1])].map(|(dtype, axes)| {
                let mut array = Array::random(rng, dtype, &shape, &axes);
                array.bytes.fill_with(|| if seed < 7 { rng.u8(0xf0..) } else { rng.u8(..) });
                array
            });
        let integer = |bytes: &[u8], layout: &Layout, index: &[usize]| {
            i64::from_scalar(Scalar::read(layout.dtype, &bytes[layout.position(index)..]))
        };
        let accumulate = rng.bool();
        let element = |index: Dims<usize>| {
            let mut sum =
                if accumulate { integer(&output.bytes, &output.layout, &index) } else { 0 };
            for k in 0..shape[2] {
                let [a, b] = [a, b].map(|x| integer(&x.bytes, &x.layout, &[index[0], index[1], k]));
                sum = sum.wrapping_add(a.wrapping_mul(b));
            }
            sum
        };
        let result = Region::whole(&[shape[0], shape[1], 1]);
        let expected: Vec<i64> = result.indices().map(element).collect();
        let operation = &plain_product(I64, &ROLES[..3], Arithmetic::Plain);
        let case = Case { operation, inputs: &[a, b], output, accumulate };
        for set in sets() {
            let (found, _) = case.run(set, MIN_WORKSPACE_BYTES << rng.usize(..8), rng);
            let values = result.indices().map(|index| integer(&found.bytes, &found.layout, &index));
            assert!(values.eq(expected.iter().copied()), "seed {seed} on {}", set.name());
            assert!(found.has_gaps_of(output), "seed {seed} on {}: a stray write", set.name());
        }
    }
}

#[test]
fn fewer_multiplications_give_the_same_sums() {
    for seed in seeds(120) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(3..6);
        let mut shape = random_shape(rng, rank, 100);
        for extent in &mut shape[..3] {
            *extent = rng.usize(2..if rank == 3 { 60 } else { 14 });
        }
        if seed % 10 == 0 {
            shape[2] = 300;
        }
        let roles = random_roles(rng, rank);
        let dtype = [DType::F64, DType::C128][rng.usize(..2)];
        let [a, b, addend] = [Role::Column, Role::Row, Role::Depth].map(|role| {
            let stored = stored_type(rng, dtype);
            Array::random(rng, stored, &shape, &axes_without(&roles, role))
        });
        let operation = &Operation::Product {
            left: Program::input(0, dtype),
            right: Program::input(1, dtype),
            finish: (rng.u8(..5) == 0).then(|| combine(Binary::Add, 2, 3, dtype)),
            roles: roles.clone(),
            arithmetic: Arithmetic::Fast { min_side: rng.u16(2..12) },
        };
        let output = &Array::random(rng, dtype, &shape, &axes_without(&roles, Role::Depth));
        Case { operation, inputs: &[&a, &b, &addend], output, accumulate: rng.bool() }.check(seed);
    }
}

#[test]
fn fewer_multiplications_are_used_only_where_they_can_gain() {
    let rng = &mut Rng::with_seed(0);
    let fast = Arithmetic::Fast { min_side: 16 };
    for (dtype, side, expected) in [
        (DType::F64, 32, fast),
        (DType::F64, 31, Arithmetic::Plain),
        (DType::C128, 31, fast),
        (DType::F32, 32, Arithmetic::Plain),
    ] {
        let [a, b, output] =
            &[[0, 2], [1, 2], [0, 1]].map(|axes| Array::random(rng, dtype, &[side; 3], &axes));
        let operation = &plain_product(dtype, &ROLES[..3], fast);
        let case = Case { operation, inputs: &[a, b], output, accumulate: false };
        for set in sets() {
            assert_eq!(case.run(set, 1 << 20, rng).1, expected, "{dtype} on {}", set.name());
        }
    }
}
