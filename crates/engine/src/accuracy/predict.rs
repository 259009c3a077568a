//! The rung to start on.
//!
//! A rung's error depends on the data. So a small box of the result, the *sample*, is computed on each
//! rung and in `f64`, if that is cheap. A wrong guess costs a retry, but never accuracy.

use einstream_plan::Rungs;
use einstream_tensor::{ErrorKind, Region, Result};

use super::derived;
use super::ladder::{Ladder, MARGIN_TO_PASS};
use super::runs::{Runs, wide_memory};
use crate::computation::Computation;
use crate::options::Tolerance;

/// The sample has this many indices of each axis.
const SAMPLE_SIDE: usize = 48;

/// With many axes that is too large, and there is no sample.
const MAX_SAMPLE_LEN: usize = 1 << 16;

/// The sample in `f64` may take this share of the job's time on its fastest rung.
const SAMPLE_TIME_SHARE: f64 = 0.04;

/// With an absolute tolerance it may take so many times more, since what that allows cannot be told
/// without the size of the result.
const TIME_FACTOR_WITH_ATOL: f64 = 5.0;

/// The level to start on: the first that does well enough on the sample.
pub fn first_level(
    runs: &mut Runs<'_, '_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
) -> Result<usize> {
    if ladder.top_level() == 0 {
        return Ok(0);
    }
    let nominal = ladder.nominal_level(tolerance.rtol);
    let region = middle_of(ladder.expected.result.shape());
    let exact = derived::slice(&ladder.expected.exact, &region)?;
    let time_factor = if tolerance.atol > 0.0 { TIME_FACTOR_WITH_ATOL } else { 1.0 };
    let max_seconds = SAMPLE_TIME_SHARE * time_factor * ladder.fastest_seconds;
    if region.len() > MAX_SAMPLE_LEN
        || runs.planner.seconds(&exact, &wide_memory(&exact), Rungs::WIDE) > max_seconds
    {
        return Ok(nominal);
    }
    // The exact sample and one on a rung are held at a time.
    let held_bytes = 2 * region.len() * wide_memory(&exact).dtype.size();
    let found =
        runs.holding(held_bytes, |runs| first_to_pass(runs, ladder, &region, &exact, tolerance));
    match found {
        Err(error) if error.kind() == ErrorKind::Memory => Ok(nominal),
        found => found,
    }
}

/// The sample's box in a result of `shape`.
fn middle_of(shape: &[usize]) -> Region {
    Region {
        start: shape.iter().map(|extent| extent.saturating_sub(SAMPLE_SIDE) / 2).collect(),
        shape: shape.iter().map(|&extent| extent.min(SAMPLE_SIDE)).collect(),
    }
}

/// The first level on which the box `region` of the result is near enough to
/// `exact`, the same box of the exact result.
fn first_to_pass(
    runs: &mut Runs<'_, '_>,
    ladder: &Ladder<'_>,
    region: &Region,
    exact: &Computation<'_>,
    tolerance: Tolerance,
) -> Result<usize> {
    let result = &ladder.expected.result;
    let sample = derived::slice(result, region)?;
    let exact = runs.computed(exact, Rungs::WIDE)?;
    // The sample is taken to be typical: it has this share of the result's norm, and of its error.
    let shares =
        region.shape.iter().zip(result.shape()).map(|(&part, &all)| part as f64 / all as f64);
    let share = shares.product::<f64>().sqrt();
    let allowed = share * tolerance.allowed(runs.norm(&exact)? / share);
    for level in 0..ladder.top_level() {
        // The sample's products are too small for a rung to pay, so it is forced on them.
        let rungs = ladder.rungs[level].on_every_product();
        let error = derived::difference(&runs.computed(&sample, rungs)?, &exact)?;
        if MARGIN_TO_PASS * runs.norm(&error)? <= allowed {
            return Ok(level);
        }
    }
    Ok(ladder.top_level())
}
