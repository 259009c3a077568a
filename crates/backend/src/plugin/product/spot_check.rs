//! Computes a few of a device's sums again, to catch a device that returns nonsense.

use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Element, Scalar};

use crate::plugin::library::sum_type;
use crate::shape::Extents;

/// The sums that are checked: the first, the last, and others at random.
const CHECKED_SUMS: usize = 8;

/// Roundings that are allowed for besides one for each term.
const SPARE_ROUNDINGS: usize = 8;

fn element(dtype: DType, bytes: &[u8], index: usize) -> Complex64 {
    Complex64::from_scalar(Scalar::read(dtype, &bytes[index * dtype.size()..]))
}

/// An error if a checked sum is further from the truth than any order of adding could put it.
pub fn check(
    factor_type: DType,
    extents: Extents,
    [left, right]: [&[u8]; 2],
    sums: &[u8],
) -> Result<(), String> {
    let Extents { rows, columns, depth, .. } = extents;
    let (epsilon, least_normal) = match sum_type(factor_type).real() {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        // Sums of integers are exact.
        _ => (0.0, 0.0),
    };
    let len = extents.sums_len();
    let mut rng = fastrand::Rng::with_seed(depth as u64);
    let indices = [0, len - 1].into_iter().chain(std::iter::repeat_with(|| rng.usize(..len)));
    for index in indices.take(CHECKED_SUMS) {
        // Each factor's rows are numbered through the whole batch.
        let left_row = index / columns;
        let right_row = index / (rows * columns) * columns + index % columns;
        let mut expected = Complex64::ZERO;
        let mut sum_of_sizes = 0.0;
        for k in 0..depth {
            let term = element(factor_type, left, left_row * depth + k)
                * element(factor_type, right, right_row * depth + k);
            expected += term;
            sum_of_sizes += term.l1_norm();
        }

        let found = element(sum_type(factor_type), sums, index);
        let may_overflow = sum_of_sizes.is_nan() || sum_of_sizes * least_normal > 1.0;
        let allowed =
            (depth + SPARE_ROUNDINGS) as f64 * (2.0 * epsilon * sum_of_sizes + least_normal);
        let is_near = (found - expected).l1_norm() <= allowed;
        if !may_overflow && !is_near {
            return Err(format!(
                "a sum in {factor_type} came out as {:e}, but is {:e}",
                found.re, expected.re
            ));
        }
    }
    Ok(())
}
