//! How much rounding to allow for: in the arithmetic, and in storing the result.

use einstream_plan::rewrite::Roundings;
use einstream_plan::{Plan, Step};
use einstream_tensor::elementwise::UNIT_ROUNDOFF;
use einstream_tensor::{DType, Reduction, Summary};

/// The kernels add in blocks, and then add the blocks' sums. So a term goes through at most this many
/// additions within its block...
const ADDITIONS_IN_BLOCK: f64 = 1024.0;

/// ...and through one more for each this many terms.
const TERMS_PER_BLOCK: f64 = 256.0;

/// How many roundings the error of one element of a result comes to, along the sums of `plan`.
pub fn roundings_of(plan: &Plan) -> Roundings {
    Roundings {
        likely: count(plan, |additions| additions.min(2.0 * additions.sqrt())),
        worst: count(plan, |additions| additions),
    }
}

/// The `likely` rounding error of a result of this `norm`, or more: where nothing cancels, all its `roundings` may
/// go the same way.
pub fn at_least_one_way(likely: f64, roundings: Roundings, norm: f64) -> f64 {
    let one_way = UNIT_ROUNDOFF * roundings.worst * norm;
    // Unlike `max`, this keeps a NaN.
    if one_way > likely { one_way } else { likely }
}

/// The roundings in all steps of `plan`, if `of_additions` gives those of so many additions in a row.
fn count(plan: &Plan, of_additions: fn(f64) -> f64) -> f64 {
    let mut in_plan = 0.0;
    for stage in &plan.stages {
        let mut in_stage = 0.0;
        // To find the least or the greatest rounds nothing.
        let rounds =
            |step: &Step| !matches!(step.reduction(), Some(Reduction::Min | Reduction::Max));
        for term in stage.terms.iter().filter(|term| term.as_step().is_some_and(rounds)) {
            let summed: f64 =
                term.reduced().iter().map(|&label| stage.extents[label] as f64).product();
            // A tile that is thinner than a block is added on its own all the same.
            let tiles: f64 =
                term.reduced().iter().map(|&label| stage.tile_count(label) as f64).product();
            let in_blocks = summed.min(ADDITIONS_IN_BLOCK + tiles.max(summed / TERMS_PER_BLOCK));
            // Running sums and sums of groups may add one term after another.
            let is_in_order =
                matches!(term.summary(), Some(Summary::Running { .. } | Summary::GroupSums { .. }));
            let additions = if is_in_order { summed } else { in_blocks };
            // The one more is the multiplication's. A part of a complex product sums twice the terms.
            let parts = if term.dtype.is_complex() { 2.0 } else { 1.0 };
            in_stage += (of_additions(additions) + 1.0) * parts;
        }
        in_plan += in_stage;
    }
    in_plan
}

/// The norm of the error of rounding `len` doubles, whose norm is `norm`, to `dtype`.
pub fn storage_error(dtype: DType, norm: f64, len: f64) -> f64 {
    // The bits of the significand, and the exponent of the least number above zero.
    let (digits, least_exponent) = match dtype.real() {
        DType::F64 => return 0.0,
        DType::F32 => (24, -149),
        DType::F16 => (11, -24),
        DType::BF16 => (8, -133),
        DType::F8E4M3 => (4, -9),
        DType::F8E5M2 => (3, -16),
        // Each integer may be off by one.
        _ => return len.sqrt(),
    };
    norm / 2f64.powi(digits) + len.sqrt() * 2f64.powi(least_exponent)
}

#[cfg(test)]
mod tests {
    use einstream_tensor::{Element, Scalar};

    use super::*;

    #[test]
    fn the_storage_error_covers_every_type() {
        for dtype in DType::all().filter(|&dtype| dtype != DType::Bool) {
            for value in [1e-50, 3e-6, 0.0123, 0.77, 1.06, 97.3] {
                let mut bytes = [0; 16];
                Scalar::Real(value).write(dtype, &mut bytes);
                let error = (f64::from_scalar(Scalar::read(dtype, &bytes)) - value).abs();
                assert!(error <= storage_error(dtype, value, 1.0), "{value} as {dtype}");
            }
        }
    }
}
