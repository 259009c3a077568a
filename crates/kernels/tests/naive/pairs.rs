//! Products of two whole arrays, in each of their variants.

use einstream_kernels::{Factor, Loop, MIN_WORKSPACE_BYTES, Pair, Resources, Team, multiply_pair};
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::{DType, Dims, Layout, Region, Role};
use fastrand::Rng;

use crate::array::{Array, GuardedArray, kept_shape, random_shape, reduced_shape};
use crate::guarded::{Flush, Guarded};
use crate::products::{ROLES, axes_without};
use crate::{ARITHMETIC, seeds, sets};

/// Holds every instruction set to the naive loop, on axes of random roles and strides.
fn check(seed: u64, shape: &[usize], rng: &mut Rng) {
    let mut roles: Vec<Role> = shape.iter().map(|_| ROLES[rng.usize(..4)]).collect();
    // The output's axes come first, from its fastest on.
    roles.sort_by_key(|&role| role == Role::Depth);
    let dtype = ARITHMETIC[rng.usize(..4)];
    let [left, right] = &[Role::Column, Role::Row].map(|role| {
        let array = Array::random(rng, dtype, shape, &axes_without(&roles, role));
        array.guarded(Flush::random(rng))
    });
    let strides = Dims::from_elem(0, shape.len());
    let mut layout = Layout { dtype, shape: shape.into(), strides, offset: 0 };
    let mut output_bytes = dtype.size();
    for axis in axes_without(&roles, Role::Depth) {
        layout.strides[axis] = output_bytes as isize;
        output_bytes *= shape[axis];
    }
    let loop_along = |axis: usize| Loop {
        extent: shape[axis],
        strides: [&left.layout, &right.layout, &layout].map(|layout| layout.strides[axis]),
    };
    let loops: Vec<Loop> = (0..shape.len()).map(loop_along).collect();
    let factors =
        [left, right].map(|array| Factor { bytes: &array.bytes, offset: array.layout.offset });
    let pair = &Pair { dtype, loops: &loops, factors };

    let kept = Region::whole(&kept_shape(&layout));
    let summed = reduced_shape(&layout);
    let element = |index: Dims<usize>| -> C {
        Region::new(&index, &summed).indices().map(|at| left.get(&at) * right.get(&at)).sum()
    };
    let expected: Vec<C> = kept.indices().map(element).collect();
    let terms = summed.iter().product::<usize>() as f64 + 8.0;
    let tolerance = terms * if dtype.real() == DType::F32 { 2e-6 } else { 1e-14 };
    for set in sets() {
        let mut bytes = Guarded::filled(output_bytes, 0xff, Flush::random(rng));
        let workspace_bytes = MIN_WORKSPACE_BYTES << rng.usize(..8);
        let workspace = &mut Guarded::filled(workspace_bytes, 0xff, Flush::random(rng));
        let team = &mut Team::default();
        let resources = Resources { team, threads: rng.usize(1..5), workspace, watch: &|_| true };
        multiply_pair(set, pair, &mut bytes, resources);
        let found = GuardedArray { bytes, layout: layout.clone() };
        for (index, expected) in kept.indices().zip(&expected) {
            let value = found.get(&index);
            let is_close = (value - expected).norm() <= tolerance * (1.0 + expected.norm());
            assert!(is_close, "seed {seed} on {}: {value} for {expected}", set.name());
        }
    }
}

#[test]
fn a_few_long_axes() {
    for seed in seeds(400) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(1..7);
        let shape = random_shape(rng, rank, if seed % 16 == 0 { 300_000 } else { 10_000 });
        check(seed, &shape, rng);
    }
}

#[test]
fn many_short_axes() {
    for seed in seeds(200) {
        let rng = &mut Rng::with_seed(seed);
        let shape: Vec<usize> = (0..rng.usize(5..14)).map(|_| 2 + rng.usize(..5) / 4).collect();
        check(seed, &shape, rng);
    }
}
