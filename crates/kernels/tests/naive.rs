//! Every instruction set, and the lookalikes of all, against a naive loop on seeded random nests.

use einstream_kernels::{
    Convolution, Filters, InstructionSet, MIN_WORKSPACE_BYTES, Resources, Task, Team, convolve, run,
};
use einstream_tensor::types::Complex64 as C;
use einstream_tensor::*;
use fastrand::Rng;

const ARITHMETIC: [DType; 5] = [DType::F32, DType::F64, DType::C64, DType::C128, DType::I64];

/// The first `count` seeds; or under an emulator, one in TEST_SEED_STEP of them.
fn seeds(count: u64) -> impl Iterator<Item = u64> {
    (0..count).step_by(std::env::var("TEST_SEED_STEP").map_or(1, |step| step.parse().unwrap()))
}

fn sets() -> impl Iterator<Item = InstructionSet> {
    // An emulator is there for its own instructions, and the lookalikes are the same everywhere.
    let is_emulated = std::env::var_os("TEST_SEED_STEP").is_some();
    let lookalikes = InstructionSet::lookalikes().filter(move |_| !is_emulated);
    InstructionSet::available().iter().copied().chain(lookalikes)
}

/// An array over some axes of a nest, in a random order, with gaps and reversed axes.
#[derive(Clone)]
struct Array {
    bytes: Vec<u8>,
    layout: Layout,
}

impl Array {
    fn random(rng: &mut Rng, dtype: DType, shape: &[usize], axes: &[usize]) -> Self {
        let mut axes = axes.to_vec();
        rng.shuffle(&mut axes);
        let strides = Dims::from_elem(0, shape.len());
        let mut layout = Layout { dtype, shape: shape.into(), strides, offset: rng.usize(..2) };
        let mut span = dtype.size() * if rng.u8(..8) == 0 { 2 } else { 1 };
        for axis in axes {
            layout.strides[axis] = span as isize;
            if rng.u8(..10) == 0 {
                layout.strides[axis] *= -1;
                layout.offset += span * shape[axis].saturating_sub(1);
            }
            span *= shape[axis].max(1) + usize::from(rng.u8(..5) == 0);
        }
        let mut bytes = vec![0; span + 1];
        let scale = if dtype.is_exact() { 9.0 } else { 1.0 };
        for at in (layout.offset % dtype.size()..span + 2 - dtype.size()).step_by(dtype.size()) {
            Scalar::Complex(scale * (rng.f64() - 0.4), rng.f64() - 0.5)
                .write(dtype, &mut bytes[at..]);
        }
        Self { bytes, layout }
    }

    fn get(&self, index: &[usize]) -> C {
        C::from_scalar(Scalar::read(self.layout.dtype, &self.bytes[self.layout.position(index)..]))
    }
}

fn evaluate(program: &Program, inputs: &[C]) -> C {
    let mut values: Dims<C> = Dims::new();
    for instruction in &program.instructions {
        values.push(match instruction.op {
            Op::Input(i) => inputs[i],
            Op::Constant(value) => C::from_scalar(value),
            Op::Unary(Unary::Conj, a) => values[a].conj(),
            Op::Binary(Binary::Add, a, b) => values[a] + values[b],
            Op::Binary(Binary::Subtract, a, b) => values[a] - values[b],
            Op::Binary(Binary::Multiply, a, b) => values[a] * values[b],
            other => panic!("the reference lacks {other:?}"),
        });
    }
    values[values.len() - 1]
}

/// Checks the whole output buffer, so that a stray write fails too.
fn check(seed: u64, operation: &Operation, inputs: &[&Array], output: &Array, accumulate: bool) {
    let (shape, dtype) = (&output.layout.shape, output.layout.dtype);
    let (term, reduction, finish) = match operation {
        Operation::Sweep { program, reduction } => (program.clone(), *reduction, None),
        Operation::Product { left, right, finish, .. } => {
            (left.times(right), Reduction::Sum, finish.as_ref())
        }
    };
    let at = |index: &[usize]| -> Dims<C> { inputs.iter().map(|input| input.get(index)).collect() };
    let kept: Vec<_> = (0..shape.len())
        .map(|a| if output.layout.strides[a] == 0 { 1 } else { shape[a] })
        .collect();
    let reduced: Vec<_> = (0..shape.len())
        .map(|a| if output.layout.strides[a] == 0 { shape[a] } else { 1 })
        .collect();
    let expected: Vec<_> = (Region::whole(&kept).indices())
        .map(|index| {
            let terms =
                Region::new(&index, &reduced).indices().map(|point| evaluate(&term, &at(&point)));
            let terms = terms.chain(accumulate.then(|| output.get(&index)));
            let total = match reduction {
                Reduction::Sum => terms.sum(),
                Reduction::Min => terms.map(|t| t.re).fold(f64::INFINITY, f64::min).into(),
                Reduction::Max => terms.map(|t| t.re).fold(-f64::INFINITY, f64::max).into(),
            };
            let finished = finish.map(|f| evaluate(f, &[&at(&index)[..], &[total]].concat()));
            (index, finished.unwrap_or(total))
        })
        .collect();

    let mut rng = Rng::with_seed(seed);
    let terms = reduced.iter().product::<usize>() as f64 + 8.0;
    let tolerance = terms * if dtype.real() == DType::F32 { 2e-6 } else { 1e-14 };
    for set in sets() {
        let mut found = output.clone();
        let views: Vec<_> =
            inputs.iter().map(|i| View { bytes: &i.bytes, layout: i.layout.clone() }).collect();
        let view = ViewMut { bytes: &mut found.bytes, layout: output.layout.clone() };
        let workspace = &mut vec![0xff; MIN_WORKSPACE_BYTES << rng.usize(..8)];
        let resources = Resources {
            team: &mut Team::default(),
            threads: rng.usize(1..5),
            workspace,
            watch: &|_| true,
        };
        run(
            set,
            operation,
            Task { encodings: &[], inputs: &views, output: view, accumulate, last: true },
            resources,
        );
        for (index, expected) in &expected {
            let value = found.get(index);
            let is_close = (value - expected).norm() <= tolerance * (1.0 + expected.norm());
            assert!(is_close, "seed {seed} on {}: {value} for {expected} at {index:?}", set.name());
            let at = output.layout.position(index);
            found.bytes[at..at + dtype.size()]
                .copy_from_slice(&output.bytes[at..at + dtype.size()]);
        }
        assert!(found.bytes == output.bytes, "seed {seed} on {}: a stray write", set.name());
    }
}

/// Extents on both sides of every vector and tile edge, of at most `points` in all.
fn random_shape(rng: &mut Rng, rank: usize, points: usize) -> Vec<usize> {
    const EXTENTS: [usize; 20] =
        [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 48, 49, 130, 400, 2100];
    let mut shape: Vec<_> = (0..rank).map(|_| EXTENTS[rng.usize(..EXTENTS.len())]).collect();
    while shape.iter().map(|&n| n as f64).product::<f64>() > points as f64 {
        let axis = rng.usize(..rank);
        shape[axis] = shape[axis].div_ceil(2);
    }
    shape
}

/// Mostly `dtype`, sometimes a narrower one that converts to it exactly.
fn stored_type(rng: &mut Rng, dtype: DType) -> DType {
    match rng.u8(..12) {
        0 => DType::I8,
        1 if !dtype.is_exact() => DType::F16,
        2 => dtype.real(),
        _ => dtype,
    }
}

fn combine(function: Binary, a: usize, b: usize, dtype: DType) -> Program {
    let mut program = Program::input(a, dtype);
    let (three, b) =
        (program.push(Op::Constant(Scalar::Int(3)), dtype), program.push(Op::Input(b), dtype));
    let scaled = program.push(Op::Binary(Binary::Multiply, b, three), dtype);
    let conjugate = program.push(Op::Unary(Unary::Conj, scaled), dtype);
    program.push(Op::Binary(function, 0, conjugate), dtype);
    program
}

/// `a*b + a*a`.
fn sum_of_products(dtype: DType) -> Program {
    let mut program = Program::input(0, dtype).times(&Program::input(1, dtype));
    let square = program.push(Op::Binary(Binary::Multiply, 0, 0), dtype);
    program.push(Op::Binary(Binary::Add, 2, square), dtype);
    program
}

#[test]
fn products() {
    for seed in seeds(400) {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(3..7);
        let shape = random_shape(rng, rank, if seed % 8 == 0 { 600_000 } else { 40_000 });
        // 0 is a row, 1 a column, 2 summed and 3 a batch.
        let roles: Vec<_> =
            (0..rank).map(|axis| if axis < 3 { axis } else { rng.usize(..4) }).collect();
        let lacking = |role| (0..rank).filter(|&axis| roles[axis] != role).collect::<Vec<_>>();
        let dtype = ARITHMETIC[rng.usize(..5)];
        let [a, b, extra, addend] = [1, 0, 1, 2].map(|role| {
            let stored = stored_type(rng, dtype);
            Array::random(rng, stored, &shape, &lacking(role))
        });
        let operation = Operation::Product {
            left: if rng.u8(..5) == 0 {
                combine(Binary::Subtract, 0, 2, dtype)
            } else {
                Program::input(0, dtype)
            },
            right: Program::input(1, dtype),
            finish: (rng.u8(..5) == 0).then(|| combine(Binary::Add, 3, 4, dtype)),
            precision: None,
            roles: Dims::new(),
            arithmetic: Arithmetic::Plain,
        };
        let output = Array::random(rng, dtype, &shape, &lacking(2));
        check(seed, &operation, &[&a, &b, &extra, &addend], &output, rng.bool());
    }
}

#[test]
fn many_small_products() {
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [rng.usize(2..10), rng.usize(2..10), rng.usize(2..10), rng.usize(2..40)];
        let dtype = ARITHMETIC[rng.usize(..5)];
        let [a, b, output] = [[0, 2, 3], [1, 2, 3], [0, 1, 3]].map(|axes| {
            // Mostly with the columns contiguous, as the narrow kernel needs.
            let tries = (0..6).map(|_| Array::random(rng, dtype, &shape, &axes));
            tries.min_by_key(|array| array.layout.strides[1].unsigned_abs()).unwrap()
        });
        let (left, right) = (Program::input(0, dtype), Program::input(1, dtype));
        check(
            seed,
            &Operation::Product {
                left,
                right,
                finish: None,
                precision: None,
                roles: Dims::new(),
                arithmetic: Arithmetic::Plain,
            },
            &[&a, &b],
            &output,
            rng.bool(),
        );
    }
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
        let (a, b, output) = (array(dtype, 9), array(dtype, 6), array(dtype, 7));
        let program = match rng.u8(..4) {
            3 => sum_of_products(dtype),
            0 => Program::input(0, dtype),
            1 => Program::input(0, dtype).times(&Program::input(1, dtype)),
            _ => combine(Binary::Subtract, 0, 1, dtype),
        };
        check(seed, &Operation::Sweep { program, reduction }, &[&a, &b], &output, rng.bool());
    }
}

#[test]
fn a_matrix_times_its_transpose() {
    for (seed, (side, depth)) in
        [(17, 300), (70, 260), (9, 9000), (133, 256)].into_iter().enumerate()
    {
        for dtype in [DType::F32, DType::F64, DType::C128] {
            let rng = &mut Rng::with_seed(seed as u64);
            let a = Array::random(rng, dtype, &[side, side, depth], &[0, 2]);
            let views = [a.layout.clone(), a.layout.select(&[1, 0, 2])]
                .map(|layout| View { bytes: &a.bytes, layout });
            let operation = Operation::Product {
                left: Program::input(0, dtype),
                right: Program::input(1, dtype),
                finish: None,
                precision: None,
                roles: Dims::new(),
                arithmetic: Arithmetic::Plain,
            };
            let before = Array::random(rng, dtype, &[side, side, depth], &[0, 1]);
            for set in sets() {
                let mut found = before.clone();
                let output = ViewMut { bytes: &mut found.bytes, layout: before.layout.clone() };
                let workspace = &mut vec![0; 1 << 20];
                let resources = Resources {
                    team: &mut Team::default(),
                    threads: 2,
                    workspace,
                    watch: &|_| true,
                };
                run(
                    set,
                    &operation,
                    Task { encodings: &[], inputs: &views, output, accumulate: false, last: true },
                    resources,
                );
                for index in Region::whole(&[side, side, 1]).indices() {
                    let exact: C = (0..depth)
                        .map(|k| a.get(&[index[0], 0, k]) * a.get(&[index[1], 0, k]))
                        .sum();
                    assert!(
                        (found.get(&index) - exact).norm() < 1e-6 * depth as f64,
                        "{dtype} {index:?}"
                    );
                }
            }
        }
    }
}

/// The relative error of a product in `precision` on `set`, with nothing else written.
fn error_in(
    set: InstructionSet,
    precision: Precision,
    [a, b, before]: [&Array; 3],
    rng: &mut Rng,
) -> f64 {
    let (dtype, shape, accumulate) = (before.layout.dtype, &before.layout.shape, rng.bool());
    let [left, right] = [0, 1].map(|input| Program::input(input, dtype));
    let operation = Operation::Product {
        left,
        right,
        finish: None,
        precision: Some(precision),
        roles: Dims::new(),
        arithmetic: Arithmetic::Plain,
    };
    let (mut found, views) = (
        before.clone(),
        [a, b].map(|input| View { bytes: &input.bytes, layout: input.layout.clone() }),
    );
    let output = ViewMut { bytes: &mut found.bytes, layout: before.layout.clone() };
    let workspace =
        &mut vec![0xff; einstream_kernels::MIN_REDUCED_WORKSPACE_BYTES << rng.usize(..5)];
    let resources = Resources {
        team: &mut Team::default(),
        threads: rng.usize(1..4),
        workspace,
        watch: &|_| true,
    };
    run(
        set,
        &operation,
        Task { inputs: &views, encodings: &[], output, accumulate, last: true },
        resources,
    );
    let [kept, summed] = [true, false].map(|is_kept| -> Vec<usize> {
        (0..shape.len())
            .map(|axis| if (before.layout.strides[axis] != 0) == is_kept { shape[axis] } else { 1 })
            .collect()
    });
    let (mut error, mut size) = (0.0, 0.0);
    for index in Region::whole(&kept).indices() {
        let terms =
            Region::new(&index, &summed).indices().map(|point| a.get(&point) * b.get(&point));
        let terms: Vec<C> = terms.chain(accumulate.then(|| before.get(&index))).collect();
        let exact: C = terms.iter().sum();
        error += (found.get(&index) - exact).norm_sqr();
        size += exact.norm_sqr() + terms.iter().map(C::norm_sqr).sum::<f64>();
        let at = before.layout.position(&index);
        found.bytes[at..at + dtype.size()].copy_from_slice(&before.bytes[at..at + dtype.size()]);
    }
    assert!(found.bytes == before.bytes, "a stray write on {}", set.name());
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
        let roles: Vec<_> =
            (0..rank).map(|axis| if axis < 3 { axis } else { rng.usize(..4) }).collect();
        let (dtype, (precision, limit)) =
            (ARITHMETIC[rng.usize(..5)], limits[seed as usize % limits.len()]);
        let [a, b, output] = [1, 0, 2].map(|role| {
            let bytes = [DType::I8, DType::U8][rng.usize(..2)];
            let stored = if role == 2 {
                dtype
            } else if dtype.is_exact() {
                bytes
            } else {
                stored_type(rng, dtype)
            };
            let mut array = Array::random(
                rng,
                stored,
                &shape,
                &(0..rank).filter(|&axis| roles[axis] != role).collect::<Vec<_>>(),
            );
            if stored.size() == 1 {
                rng.fill(&mut array.bytes);
            }
            array
        });
        for set in sets() {
            let error = error_in(set, precision, [&a, &b, &output], rng);
            assert!(
                error <= if dtype.is_exact() { 0.0 } else { limit },
                "seed {seed}: {error} in {precision} on {}",
                set.name()
            );
        }
    }
}

/// One element of a convolution's result, at `[image, filter, y, x]`.
fn convolved(job: &Convolution<'_>, weights: &[i16], index: &[usize]) -> f64 {
    let &[image, filter, y, x] = index else { panic!("a result has four axes") };
    let [all_channels, height, width] = job.shape;
    let [filters, channels, taps_down, taps_across] = job.filters.shape;
    let first_channel = filter / (filters / job.groups()) * channels;
    let own_weights = &weights[filter * channels * taps_down * taps_across..];
    let mut sum = 0;
    for (tap, &weight) in Region::whole(&job.filters.shape[1..]).indices().zip(own_weights) {
        let row = (y * job.stride[0] + tap[1] * job.dilation[0]).wrapping_sub(job.padding[0]);
        let column = (x * job.stride[1] + tap[2] * job.dilation[1]).wrapping_sub(job.padding[1]);
        if row < height && column < width {
            let plane = image * all_channels + first_channel + tap[0];
            let byte = job.codes[(plane * height + row) * width + column];
            let code = if job.is_signed { i32::from(byte as i8) } else { i32::from(byte) };
            sum += (code - job.grids[image].zero_point) * i32::from(weight);
        }
    }
    f64::from(sum) * job.filters.scales[filter] * job.grids[image].scale + job.bias_of(filter)
}

#[test]
fn convolutions() {
    for seed in seeds(200) {
        let rng = &mut Rng::with_seed(seed);
        // Winograd's transform takes plain 3 × 3 filters over many channels.
        let is_plain = seed % 4 == 0;
        let mut pair = |most: usize, plain: usize| {
            [(); 2].map(|()| if is_plain { plain } else { rng.usize(1..=most) })
        };
        let taps = pair(4, 3);
        let stride = pair(3, 1);
        let dilation = pair(2, 1);
        let padding = [rng.usize(..3), rng.usize(..3)];
        let reach = [0, 1].map(|axis| (taps[axis] - 1) * dilation[axis] + 1);
        // Narrow images put several lines into one vector.
        let [height, width] = [reach[0] + rng.usize(..9), reach[1] + rng.usize(..20)];
        let output = [0, 1].map(|axis| {
            ([height, width][axis] + 2 * padding[axis] - reach[axis]) / stride[axis] + 1
        });
        let images = rng.usize(1..3);
        let groups = rng.usize(1..3);
        let channels = if is_plain { rng.usize(30..70) } else { rng.usize(1..12) };
        let filter_count = groups * if is_plain { rng.usize(30..40) } else { rng.usize(1..12) };

        let shape = [filter_count, channels, taps[0], taps[1]];
        let largest = if rng.u8(..4) == 0 { 255 } else { 127 };
        let weights: Vec<i16> =
            (0..shape.iter().product()).map(|_| rng.i16(-largest..=largest)).collect();
        let scales = (0..filter_count).map(|_| 0.1 + rng.f64()).collect();
        let bias: Vec<f64> = (0..filter_count).map(|_| rng.f64()).collect();
        let mut codes = vec![0; images * groups * channels * height * width];
        rng.fill(&mut codes);
        let is_signed = rng.bool();
        let zero_points = if is_signed { -128..128 } else { 0..256 };
        let grids: Vec<Grid> = (0..images)
            .map(|_| Grid { scale: 0.1 + rng.f64(), zero_point: rng.i32(zero_points.clone()) })
            .collect();
        let job = Convolution {
            codes: &codes,
            is_signed,
            grids: &grids,
            shape: [groups * channels, height, width],
            filters: &Filters::new(shape, weights.clone(), scales),
            bias: &bias,
            stride,
            padding,
            dilation,
            output,
        };

        let whole = Region::whole(&[images, filter_count, output[0], output[1]]);
        let expected: Vec<f64> =
            whole.indices().map(|index| convolved(&job, &weights, &index)).collect();
        for set in sets() {
            let mut found = vec![f32::NAN; whole.len()];
            let resources = Resources {
                team: &mut Team::default(),
                threads: rng.usize(1..4),
                workspace: &mut vec![0xff; 1 << 20],
                watch: &|_| true,
            };
            convolve(set, &job, &mut found, resources);
            for (&found, &expected) in found.iter().zip(&expected) {
                let is_close = (f64::from(found) - expected).abs() <= 2e-7 * expected.abs() + 1e-6;
                assert!(is_close, "seed {seed} on {}: {found} for {expected}", set.name());
            }
        }
    }
}
