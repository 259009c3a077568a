//! The quick test that a back end must pass before it gets work: all that it claims to do, against
//! the scalar kernels.

use einstream_kernels::Filters;
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Grid, Layout, Operation, Precision, Scalar, View, ViewMut};
use fastrand::Rng;

use crate::{Backend, Convolution, Fallback, Resources, Task, Team, cpu};

/// A batch, rows, columns and depth that are multiples of nothing.
const SHAPE: [usize; 4] = [2, 37, 35, 67];

/// Says what is wrong with `backend`, if anything is.
pub fn self_test(backend: &dyn Backend) -> Result<(), String> {
    let capabilities = backend.capabilities();
    let rng = &mut Rng::with_seed(1);
    for &dtype in &capabilities.dtypes {
        products(backend, dtype, None, if dtype.real() == DType::F64 { 1e-13 } else { 1e-5 }, rng)?;
    }
    if capabilities.mixed_precision {
        products(backend, DType::F32, Some(Precision::BF16), 1e-2, rng)?;
    }
    if capabilities.int8_product {
        products(backend, DType::I8, None, 0.0, rng)?;
    }
    if capabilities.int8_convolution {
        convolutions(backend, rng)?;
    }
    if capabilities.per_channel_scales {
        scaling(backend, rng)?;
    }
    Ok(())
}

/// What `work` gives on `backend`, and on the scalar kernels.
fn both<T>(
    backend: &dyn Backend,
    work: impl Fn(&dyn Backend, Resources<'_>) -> (T, Fallback),
) -> Result<[T; 2], String> {
    let [(found, fallback), (expected, _)] = [backend, cpu::scalar()].map(|backend| {
        let workspace = &mut vec![0; 1 << 20];
        work(
            backend,
            Resources { team: &mut Team::default(), threads: 1, workspace, watch: &|_| true },
        )
    });
    fallback.map_or(Ok([found, expected]), |why| Err(why.trim_start_matches("failed: ").into()))
}

/// Bytes with long runs of the extremes, on which sums in 16 bits would saturate.
fn bytes(len: usize, rng: &mut Rng) -> Vec<u8> {
    (0..len)
        .map(|at| [0x80, 0x7f].get(at / 150 % 5).copied().unwrap_or_else(|| rng.u8(..)))
        .collect()
}

fn products(
    backend: &dyn Backend,
    stored: DType,
    precision: Option<Precision>,
    tolerance: f64,
    rng: &mut Rng,
) -> Result<(), String> {
    let factors = [[0, 1, 3], [0, 3, 2]].map(|axes| {
        let mut bytes =
            bytes(axes.iter().map(|&axis| SHAPE[axis]).product::<usize>() * stored.size(), rng);
        for element in bytes.chunks_mut(stored.size()).filter(|_| !stored.is_exact()) {
            Scalar::Complex(rng.f64() - 0.5, rng.f64() - 0.5).write(stored, element);
        }
        (bytes, Layout::dense(stored, &SHAPE, &axes))
    });
    let inputs = &factors.each_ref().map(|(bytes, layout)| View { bytes, layout: layout.clone() });
    let dtype = stored.arithmetic();
    let operation = Operation::matrix_product(dtype, precision, true);
    let [found, expected] = both(backend, |backend, resources| {
        let mut bytes = vec![0xff; SHAPE[..3].iter().product::<usize>() * dtype.size()];
        let output =
            ViewMut { bytes: &mut bytes, layout: Layout::dense(dtype, &SHAPE, &[0, 1, 2]) };
        let task = Task::whole(inputs, output);
        let fallback = backend.run(&operation, task, resources).fallback;
        let read = |element| Complex64::from_scalar(Scalar::read(dtype, element));
        (bytes.chunks(dtype.size()).map(read).collect::<Vec<_>>(), fallback)
    })?;
    let largest = expected.iter().map(|sum| sum.norm()).fold(0.0, f64::max);
    let is_near = found.iter().zip(&expected).all(|(a, b)| (a - b).norm() <= tolerance * largest);
    let name = precision.map_or(stored.name(), Precision::name);
    is_near.then_some(()).ok_or_else(|| format!("its products in {name} are wrong"))
}

fn convolutions(backend: &dyn Backend, rng: &mut Rng) -> Result<(), String> {
    let weights = bytes(6 * 19 * 3 * 2, rng).into_iter().map(|byte| (byte as i8).into()).collect();
    let job = Convolution {
        codes: &bytes(2 * 38 * 9 * 8, rng),
        is_signed: false,
        grids: &[Grid { scale: 1.0, zero_point: 5 }, Grid { scale: 0.5, zero_point: 200 }],
        shape: [38, 9, 8],
        filters: &Filters::new([6, 19, 3, 2], weights, vec![1.0; 6]),
        bias: &[],
        stride: [2, 1],
        padding: [1, 0],
        dilation: [1, 2],
        output: [5, 6],
    };
    let [found, expected] = both(backend, |backend, resources| {
        let mut output = vec![f32::NAN; 2 * 6 * 5 * 6];
        let fallback = backend.convolve(&job, &mut output, resources);
        (output, fallback)
    })?;
    (found == expected).then_some(()).ok_or_else(|| "its convolutions are wrong".into())
}

fn scaling(backend: &dyn Backend, rng: &mut Rng) -> Result<(), String> {
    let values: Vec<f32> = (0..5 * 67).map(|at| (at / 67) as f32 * (rng.f32() - 0.5)).collect();
    let [found, expected] = both(backend, |backend, _| {
        let mut codes = vec![1; values.len()];
        let mut scales = vec![f32::NAN; 5];
        let mut restored = values.clone();
        let first = backend.quantize(&values, &mut codes, &mut scales);
        let second = backend.dequantize(&codes, &scales, &mut restored);
        ((codes, scales, restored), first.or(second))
    })?;
    (found == expected).then_some(()).ok_or_else(|| "its quantization is wrong".into())
}
