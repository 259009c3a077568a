//! Screening: leaving out the products of tiles that are too small to matter.
//!
//! 1. A few small boxes of each large operand are *sampled*. If none of them is small, that is all.
//! 2. The operands that have small parts are *surveyed*: one pass gives the norm of each cell of a grid.
//!    The result of an earlier screened job has them with its file (`kept`).
//! 3. `cutoff` finds how small a cell must be, for all such together to move the result by no more than a
//!    share of the tolerance.
//! 4. The job runs, and is checked, on arrays that call those cells zero (`array`). The planner and the runtime
//!    skip them as they skip absent chunks. The bound on what was left out is added to the verdict.
//!
//! The cutoff rests on a guess at the result's norm. If the result proves much smaller, the job runs again
//! with nothing left out.

mod array;
mod cutoff;
mod grid;
mod kept;

use std::collections::BTreeMap;

use einstream_plan::Graph;
use einstream_plan::rewrite::{MAX_SCREENED_SHARE, lone_factors, screenable_sources};
use einstream_runtime::Output;
use einstream_tensor::{ArrayInfo, ErrorKind, Result};

use super::climb::{Climbed, climb};
use super::ladder::Ladder;
use super::output::written_anew;
use super::runs::Runs;
use crate::array::Array;
use crate::computation::Computation;
use crate::options::Tolerance;
use crate::session::BoundPlan;
use array::Screened;
use grid::Grid;
use kept::Measuring;
pub use kept::norms_to_keep;

/// What is left out may take this share of the tolerance.
const TOLERANCE_SHARE: f64 = 0.25;

/// The result may be this many times smaller than is likely, before that share is passed.
const NORM_MARGIN: f64 = 4.0;

/// A job of fewer flops is over before screening could gain.
const MIN_FLOPS: f64 = 2e8;

/// A survey reads an operand once more. That pays only in a job with so many flops for each of its elements.
const MIN_FLOPS_PER_ELEMENT: f64 = 200.0;

/// A smaller operand has too few cells.
const MIN_LEN: f64 = 65536.0;

/// An operand is surveyed if at least this share of its samples are small beside the largest.
const MIN_SMALL_SHARE: f64 = 0.2;

/// Beside an absolute tolerance, a sample counts as small at this share of the largest.
const SMALL_WITH_ATOL: f64 = 1e-4;

/// Outside this range, squares may have vanished or overflowed in a survey.
const SAFE_NORMS: std::ops::Range<f64> = 1e-100..1e100;

/// Computes `job` into `output` with what cannot matter left out. Returns `None`, having written nothing, if
/// there is nothing such.
pub fn run(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    ladder: &Ladder<'_>,
    tolerance: Tolerance,
    output: &mut Output<'_>,
) -> Result<Option<Climbed>> {
    let reference = &ladder.expected.reference;
    if job.output.is_also_read || !reference.is_linear || job.plan.totals.flops < MIN_FLOPS {
        return Ok(None);
    }
    job.computation.check_unchanged(false)?;
    let screening = match Screening::of(runs, job, ladder, tolerance) {
        Err(error) if error.kind() == ErrorKind::Memory => None,
        found => found?,
    };
    let Some(Screening { computation, error }) = screening else { return Ok(None) };
    let planned = Ladder::new(runs.planner, &computation, &job.output).and_then(|ladder| {
        let bound =
            runs.planner.plan(&computation, &job.output.info, ladder.rungs[ladder.top_level()])?;
        Ok((bound, ladder))
    });
    // The grids take a little of the budget, which the job may not have to spare.
    let Ok((screened_job, screened_ladder)) = planned else { return Ok(None) };

    let rest = 1.0 - TOLERANCE_SHARE;
    let for_the_rest = Tolerance { rtol: rest * tolerance.rtol, atol: rest * tolerance.atol };
    let climbed = measured(runs, job, output, |runs, output| {
        climb(runs, &screened_job, &screened_ladder, for_the_rest, output)
    });
    // The screened arrays do not know of their files.
    job.computation
        .check_unchanged(climbed.as_ref().is_err_and(|error| error.kind() != ErrorKind::Stopped))?;
    let mut climbed = climbed?;
    let verdict = &mut climbed.verdict;
    verdict.estimate += error;
    verdict.bound += error;
    if verdict.meets(tolerance) {
        return Ok(Some(climbed));
    }

    runs.start_over();
    runs.report.cell_norms = None;
    written_anew(output, |output| climb(runs, job, ladder, tolerance, output)).map(Some)
}

/// Has `compute` write `output`, and notes the norms of its cells in the report if they are worth keeping.
fn measured(
    runs: &mut Runs<'_, '_>,
    job: &BoundPlan<'_>,
    output: &mut Output<'_>,
    compute: impl FnOnce(&mut Runs<'_, '_>, &mut Output<'_>) -> Result<Climbed>,
) -> Result<Climbed> {
    let &mut Output::Sink(sink, journal) = output else { return compute(runs, output) };
    let Some(measuring) = Measuring::new(sink, &job.platform.scheduler) else {
        return compute(runs, output);
    };
    let climbed = compute(runs, &mut Output::Sink(&measuring, journal))?;
    // What an earlier run wrote was not measured.
    runs.report.cell_norms = (runs.report.tiles_reused == 0).then(|| measuring.into_norms());
    Ok(climbed)
}

/// A job with the small cells of some operands left out.
struct Screening<'a> {
    computation: Computation<'a>,
    /// A bound on the norm of what that leaves out of the result.
    error: f64,
}

impl<'a> Screening<'a> {
    fn of(
        runs: &mut Runs<'_, '_>,
        job: &BoundPlan<'a>,
        ladder: &Ladder<'_>,
        tolerance: Tolerance,
    ) -> Result<Option<Self>> {
        let Computation { graph, arrays } = &job.computation;
        let mut numbers = Vec::new();
        for number in screenable_sources(graph) {
            if is_worth_a_look(&arrays[number], job)
                && has_small_parts(runs, &arrays[number], tolerance)?
            {
                numbers.push(number);
            }
        }
        let mut grids = BTreeMap::new();
        for number in numbers {
            grids.insert(number, Grid::of(runs, &arrays[number])?);
        }
        let norms: BTreeMap<usize, f64> =
            grids.iter().map(|(&number, grid)| (number, grid.norm())).collect();
        runs.know_norms(
            norms
                .iter()
                .filter(|(_, norm)| SAFE_NORMS.contains(norm))
                .map(|(&number, &norm)| (number, norm))
                .collect(),
        );
        if grids.is_empty() || !norms.values().all(|norm| SAFE_NORMS.contains(norm)) {
            return Ok(None);
        }

        let mut norm_of = |operand| runs.norm(&Computation::rewritten(operand, arrays));
        let sensitivity = ladder.expected.reference.sensitivity(graph, &norms, &mut norm_of)?;
        // It is NaN if any other operand has an element that is not finite, which no zero may hide.
        if !(sensitivity.slope > 0.0 && sensitivity.slope.is_finite()) {
            return Ok(None);
        }
        let allowed = TOLERANCE_SHARE * tolerance.allowed(sensitivity.likely_norm / NORM_MARGIN);
        let share = (allowed / sensitivity.slope).min(MAX_SCREENED_SHARE);
        let factors = lone_factors(graph)
            .filter(|factors| factors.iter().all(|number| grids.contains_key(number)));
        let cutoffs = match factors {
            Some(factors) => cutoff::of_pairs(&grids, factors, share),
            None => cutoff::of_each(&grids, share),
        };

        let mut graph = Graph::clone(graph);
        let mut arrays = arrays.clone();
        for (number, grid) in grids {
            arrays[number] = Array::from_source(Screened::new(
                arrays[number].clone(),
                grid,
                cutoffs.by_source[&number],
            ));
            graph.restate_source(number, arrays[number].info());
        }
        let computation = Computation::new(graph, arrays);
        let skips = norms.keys().any(|&number| {
            computation.arrays[number].info().absent_millionths
                > job.computation.arrays[number].info().absent_millionths
        });
        Ok(skips.then_some(Self { computation, error: cutoffs.share * sensitivity.slope }))
    }
}

/// Whether a survey of `array` would cost little beside `job`.
fn is_worth_a_look(array: &Array<'_>, job: &BoundPlan<'_>) -> bool {
    let ArrayInfo { dtype, encoded_millibytes, .. } = *array.info();
    let len = array.info().bytes() / dtype.size() as f64;
    let is_plain = !dtype.is_exact()
        && encoded_millibytes.is_none()
        && !array.is_function()
        && !array.source().is_slow_to_start();
    is_plain && len >= MIN_LEN && job.plan.totals.flops >= MIN_FLOPS_PER_ELEMENT * len
}

/// Whether enough samples of `array` are small, but not known to be zero.
fn has_small_parts(
    runs: &mut Runs<'_, '_>,
    array: &Array<'_>,
    tolerance: Tolerance,
) -> Result<bool> {
    let mut samples = grid::samples(array.info());
    samples.retain(|sample| !array.source().is_zero(sample));
    let norms = runs.survey(|survey| survey.boxes(array.source(), &samples))?;
    let share =
        if tolerance.atol > 0.0 { SMALL_WITH_ATOL.max(tolerance.rtol) } else { tolerance.rtol };
    let small = share * norms.iter().copied().fold(0.0, f64::max);
    let small_count = norms.iter().filter(|&&norm| norm <= small).count();
    Ok(small_count > 0 && small_count as f64 >= MIN_SMALL_SHARE * norms.len() as f64)
}
