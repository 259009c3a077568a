//! The loop that meets a tolerance: run, check, and run again on higher rungs what is at fault.

use einstream_runtime::Output;
use einstream_tensor::{DType, Result};

use super::check::Checker;
use super::ladder::Ladder;
use super::output::contents;
use super::predict;
use super::runs::Runs;
use super::strips::Strips;
use super::verdict::{Verdict, judge};
use crate::options::Tolerance;
use crate::report::{Report, Step};
use crate::session::BoundPlan;

/// After this many probes have failed, all goes to the top rung. Each may pass a bad result with a
/// chance of 9e-11, and so may a glance, or a probe that rode, before them. A job that starts over keeps its
/// count, and so adds at most two. Together they stay under 1e-9.
const MAX_CHECKS: u32 = 6;

/// Where a climb has ended.
pub struct Climbed {
    /// What the last check found.
    pub verdict: Verdict,
    /// The steps whose work is in the result.
    pub steps: Vec<Step>,
    /// Whether all of the result was computed in `f64`.
    pub is_wide: bool,
}

impl Climbed {
    /// The report of a job with a result of type `dtype`, whose runs have added up to `costs`.
    pub fn report(self, costs: Report, tolerance: Tolerance, dtype: DType) -> Report {
        let (error_estimate, warning) = judge(&self.verdict, tolerance, self.is_wide, dtype);
        let error_figures = self.verdict.figures();
        let mut report = Report { error_estimate, error_figures, steps: self.steps, ..costs };
        report.set_warning(warning);
        report
    }
}

/// Computes the result of `job` into `output`, until that meets the tolerance or cannot.
pub fn climb(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
    output: &mut Output<'_>,
) -> Result<Climbed> {
    climb_from(None, runs, job, ladder, tolerance, output)
}

/// The same from the level `start`, or else from the first that is predicted to do.
pub fn climb_from(
    start: Option<usize>,
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
    output: &mut Output<'_>,
) -> Result<Climbed> {
    let is_empty = job.plan.stages.is_empty();
    if is_empty || ladder.expected.reference.is_integral {
        let bound = runs.planner.plan(&job.computation, &job.output.info, ladder.rungs[0])?;
        let steps = runs.run_result(&bound, output, Vec::new(), false)?;
        return Ok(Climbed { verdict: Verdict::of(0.0, 0.0, 0.0), steps, is_wide: true });
    }

    let first_level = match start {
        Some(level) => level,
        None => predict::first_level(runs, ladder, tolerance)?,
    };
    // The operands are measured on the way, by the run or by its probe, unless the job is about to lose one.
    let mut checker = Checker::new(ladder, tolerance, None);
    if job.output.is_also_read {
        checker.measure_now(runs)?;
    }
    let nominal_errors = (0..ladder.rungs.len()).map(|level| ladder.nominal_error(level)).collect();
    let mut strips = Strips::new(&job.output.info, ladder.strip_axis, first_level, nominal_errors);
    let rungs = ladder.rungs[first_level];
    let (mut steps, mut sighting) = match ladder.ride(runs.planner, &job.output.info, first_level) {
        Some(ride) => {
            let (steps, sighting) =
                ride.run(runs, &ladder.expected, &job.output.info, rungs, output)?;
            (steps, Some(sighting))
        }
        None => (runs.compute_result(job, rungs, output)?, None),
    };
    loop {
        let retries = runs.report.retries;
        let level = strips.lowest_level();
        let verdict = checker.check(runs, &contents(output)?, level, retries, sighting.take())?;
        if verdict.meets(tolerance) || level == ladder.top_level() {
            return Ok(Climbed { verdict, steps, is_wide: ladder.is_wide(level) });
        }

        runs.report.retries += 1;
        for retry in strips.raise(&verdict, tolerance, runs.report.retries >= MAX_CHECKS) {
            // The report has only the steps whose work is still in the result.
            if retry.region.shape == job.output.info.shape {
                steps.clear();
            }
            let rungs = ladder.rungs[retry.level];
            steps.extend(runs.recompute(&job.computation, &retry.region, rungs, output)?);
        }
    }
}
