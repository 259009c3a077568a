//! The way of a job that no faster rung is likely to serve, mostly since no probe can check it as a whole.
//!
//! It first runs in its own types, if its [enclosure](super::enclosed) is likely to pass there, and else or
//! afterwards in `f64`. If the enclosure is too loose even then, the job's magnitude decides. That is as much work
//! as the job again, but where it is foreseen it shares the job's reads.

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_tensor::{Allocation, DType, Element, Layout, Result, Scalar, ViewMut};

use super::check::Checker;
use super::climb::{Climbed, climb_from};
use super::derived;
use super::enclosed::EnclosedJob;
use super::ladder::Ladder;
use super::output::{contents, written_anew};
use super::runs::{PLAIN_NORMS, Runs, SPARE_BYTES, wide_memory};
use crate::options::Tolerance;
use crate::report::Step;
use crate::session::BoundPlan;

/// Computes `job` into `output`, first as `in_own_types` if that is given.
pub fn run(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    in_own_types: Option<&EnclosedJob<'_>>,
    tolerance: Tolerance,
    output: &mut Output<'_>,
) -> Result<Climbed> {
    // After another way has failed, its probes have taken their share of the chance of a miss.
    let Some(enclosed) = in_own_types.filter(|_| runs.report.retries == 0) else {
        return in_f64(runs, job, ladder, tolerance, output);
    };
    let (steps, verdict) = enclosed.run(runs, &job.output.info, tolerance, output)?;
    if verdict.meets(tolerance) {
        return Ok(Climbed { verdict, steps, is_wide: false });
    }
    // So it is with the mean over time of a field that has NaN on land.
    if !verdict.norm.is_finite() && enclosed.is_as_good_as_f64() {
        return Ok(Climbed { verdict, steps, is_wide: true });
    }
    runs.start_over();
    written_anew(output, |output| in_f64(runs, job, ladder, tolerance, output))
}

fn in_f64(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
    output: &mut Output<'_>,
) -> Result<Climbed> {
    // The operands' norms bound the rounding of sums and products.
    if ladder.expected.reference.is_linear {
        return climb_from(Some(ladder.top_level()), runs, job, ladder, tolerance, output);
    }
    let info = &job.output.info;
    let (steps, magnitude) = match EnclosedJob::wide(runs.planner, ladder, info, tolerance) {
        Some(enclosed) => {
            let (steps, verdict) = enclosed.run(runs, info, tolerance, output)?;
            if verdict.meets(tolerance) || !verdict.norm.is_finite() {
                return Ok(Climbed { verdict, steps, is_wide: true });
            }
            (steps, None)
        }
        None => run_with_magnitude(runs, job, ladder, output)?,
    };
    let mut checker = Checker::new(ladder, tolerance, magnitude);
    let verdict = checker.check(runs, &contents(output)?, ladder.top_level(), 0, None)?;
    Ok(Climbed { verdict, steps, is_wide: true })
}

/// Computes `job` in `f64`. Returns its steps, and the norm of its magnitude if that was quicker to compute with it
/// than afterwards.
fn run_with_magnitude(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    output: &mut Output<'_>,
) -> Result<(Vec<Step>, Option<f64>)> {
    if job.computation.reads_files() {
        let squares = derived::sum_of_squares(&ladder.expected.magnitude())?;
        let layout = Layout::row_major(DType::F64, &[]);
        let planner = runs.planner.holding(SPARE_BYTES);
        let apart =
            ladder.in_f64.seconds + planner.seconds(&squares, &wide_memory(&squares), Rungs::WIDE);
        let both = job.computation.with_reference(&squares);
        if let Ok(bound) = planner.plan_with_sides(
            &both,
            &job.output.info,
            std::slice::from_ref(&layout),
            Rungs::WIDE,
        ) && bound.plan.totals.seconds < apart
        {
            let mut bytes = Allocation::new(size_of::<f64>())?;
            let steps =
                runs.run_result(&bound, output, vec![ViewMut { bytes: &mut bytes, layout }], true)?;
            let norm = f64::from_scalar(Scalar::read(DType::F64, &bytes)).sqrt();
            // Squares that vanish or overflow are summed again with a scale. A NaN is no better the second time.
            let is_in_range = PLAIN_NORMS.contains(&norm) || norm.is_nan();
            return Ok((steps, is_in_range.then_some(norm)));
        }
    }
    Ok((runs.compute_result(job, Rungs::WIDE, output)?, None))
}
