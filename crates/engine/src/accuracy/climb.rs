//! The loop that meets a tolerance: run, check, and run again on higher rungs what is at fault.

use einstream_plan::Rungs;
use einstream_runtime::Output;
use einstream_tensor::{Medium, Result};

use super::check::Checker;
use super::ladder::Ladder;
use super::output::contents;
use super::predict;
use super::runs::Runs;
use super::strips::Strips;
use super::verdict::{Verdict, judge};
use crate::options::Tolerance;
use crate::report::{ErrorFigures, Report};
use crate::session::BoundPlan;

/// After this many probes have failed, all goes to the top rung. Each may pass a bad result with a
/// chance of 9e-11, and so may a glance before them. Together they stay under 1e-9.
const MAX_CHECKS: u32 = 6;

/// Computes the result of `job` into `output`, until that meets the tolerance or cannot.
pub fn climb(
    mut runs: Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
    mut output: Output<'_>,
) -> Result<Report> {
    let is_empty = job.plan.stages.is_empty();
    if is_empty || ladder.expected.reference.is_integral {
        let steps = runs.compute_result(job, ladder.rungs[0], &mut output)?;
        return Ok(Report { error_estimate: Some(0.0), steps, ..runs.report });
    }

    // The run itself measures the files that it reads, so their norms are best left until after it.
    let is_also_read = job.output.is_also_read;
    let reads_files =
        job.computation.arrays.iter().any(|array| array.info().medium != Medium::Memory);
    let early_checker = if is_also_read || !reads_files {
        Some(Checker::new(&mut runs, ladder, tolerance, is_also_read)?)
    } else {
        None
    };
    let first_level = if early_checker.as_ref().is_some_and(Checker::has_non_finite_operand) {
        ladder.top_level()
    } else {
        predict::first_level(&mut runs, ladder, tolerance)?
    };
    let nominal_errors = (0..ladder.rungs.len()).map(|level| ladder.nominal_error(level)).collect();
    let mut strips = Strips::new(&job.output.info, ladder.strip_axis, first_level, nominal_errors);
    let mut steps = runs.compute_result(job, ladder.rungs[first_level], &mut output)?;
    let mut checker = match early_checker {
        Some(checker) => checker,
        None => Checker::new(&mut runs, ladder, tolerance, false)?,
    };
    loop {
        let retries = runs.report.retries;
        let is_at_top = strips.lowest_level() == ladder.top_level();
        let is_wide = is_at_top && ladder.rungs[ladder.top_level()] == Rungs::WIDE;
        let verdict = checker.check(
            &mut runs,
            &contents(&output)?,
            strips.lowest_level(),
            is_wide,
            retries,
        )?;
        if verdict.meets(tolerance) || is_at_top {
            let (error_estimate, warning) =
                judge(&verdict, tolerance, is_wide, job.computation.dtype());
            let Verdict { norm, estimate, bound, .. } = verdict;
            let error_figures = ErrorFigures { norm, estimate, bound };
            let mut report = Report { error_estimate, error_figures, steps, ..runs.report };
            report.set_warning(warning);
            return Ok(report);
        }

        runs.report.retries += 1;
        for retry in strips.raise(&verdict, tolerance, runs.report.retries == MAX_CHECKS) {
            // The report has only the steps whose work is still in the result.
            if retry.region.shape == job.output.info.shape {
                steps.clear();
            }
            let rungs = ladder.rungs[retry.level];
            steps.extend(runs.recompute(&job.computation, &retry.region, rungs, &mut output)?);
        }
    }
}
