//! A sample of the operands that functions compute. It cannot show that two runs have the same values,
//! but it shows of most that they have not, so that the work of one is not mixed into the other.

use einstream_store::Source;
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Layout, Region, Scalar, ViewMut};
use serde::{Deserialize, Serialize};

use crate::{Result, Tensor};

/// So many runs of elements, spread evenly, are sampled of each operand. A small one is covered whole.
const RUNS: usize = 8;
const RUN_LEN: usize = 4096;

/// Unlike machines may compute values that differ by this many roundings.
const ROUNDINGS: f64 = 16.0;

/// By run: a weighted sum of its elements, and how far rounding could move that. They are kept as bits,
/// which JSON holds exactly.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Witness(Vec<[u64; 2]>);

impl Witness {
    pub fn of(sources: &[Tensor<'_>]) -> Result<Self> {
        let mut sums = Vec::new();
        for source in
            sources.iter().filter(|source| source.is_function()).filter_map(Tensor::source)
        {
            let len = Region::whole(&source.info().shape).len();
            let step = len.div_ceil(RUNS).max(RUN_LEN);
            let runs =
                (0..len).step_by(step).map(|start| sum_of(source, start..len.min(start + RUN_LEN)));
            let sampled = runs.collect::<Result<Vec<_>>>();
            source.rest();
            sums.extend(sampled?.into_iter().map(|sum| sum.map(f64::to_bits)));
        }
        Ok(Self(sums))
    }

    /// Whether both may be of the same values.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let agree = |(ours, theirs): (&[u64; 2], &[u64; 2])| {
            let [sum, slack] = ours.map(f64::from_bits);
            ours == theirs || (sum - f64::from_bits(theirs[0])).abs() <= slack
        };
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(agree)
    }
}

/// The weighted sum of the elements at `run` in row-major order, and its slack.
fn sum_of(source: &dyn Source, mut run: std::ops::Range<usize>) -> Result<[f64; 2]> {
    /// Its multiples have fractions that never repeat, so that no two elements weigh the same.
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let dtype = source.info().dtype;
    let mut workspace = vec![0; source.info().workspace_bytes];
    let mut sum = 0.0;
    let mut size = 0.0;
    let mut weight = 0.0_f64;
    while !run.is_empty() {
        let region = Region::first_box(&source.info().shape, run.clone());
        let mut bytes = vec![0; region.len() * dtype.size()];
        let layout = Layout::row_major(dtype, &region.shape);
        source.read(&region, ViewMut { bytes: &mut bytes, layout }, &mut workspace)?;
        for element in bytes.chunks_exact(dtype.size()) {
            let value = Complex64::from_scalar(Scalar::read(dtype, element));
            // What is not finite must not hide the rest.
            for part in [value.re, value.im].map(|part| if part.is_finite() { part } else { 1.0 }) {
                weight = (weight + GOLDEN_RATIO).fract();
                sum += (1.0 + weight) * part;
                size += part.abs();
            }
        }
        run.start += region.len();
    }
    let rounding = match dtype.real() {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        _ => 0.0,
    };
    Ok([sum, ROUNDINGS * rounding * size])
}
