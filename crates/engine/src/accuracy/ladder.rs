//! The rungs that are worth trying for a job, and how its result will be checked. All of this comes
//! from plans, and reads no data.

use std::sync::OnceLock;

use einstream_plan::rewrite::Roundings;
use einstream_plan::{Rungs, Totals};
use einstream_tensor::{ArrayInfo, DType, Error, OptionName, Precision, Result, message};

use super::derived;
use super::expected::Expected;
use super::output::unwritten;
use super::probe::{self, MARGIN, Probe};
use super::riding::Ride;
use super::rounding::roundings_of;
use super::runs::{Planner, SPARE_BYTES, wide_memory};
use crate::computation::Computation;
use crate::options::Tolerance;
use crate::session::OutputSpec;

/// A rung that a tolerance may choose.
struct Candidate {
    precision: Precision,
    /// The relative error of a product on it, on normally distributed data.
    error: f64,
}

/// From the most accurate to the least.
const CANDIDATES: [Candidate; 4] = [
    Candidate { precision: Precision::F32, error: F32_ERROR },
    Candidate { precision: Precision::Int16, error: 2.7e-4 },
    Candidate { precision: Precision::BF16, error: 2.4e-3 },
    Candidate { precision: Precision::Int8, error: 1.1e-2 },
];

/// That of `f32`.
pub const F32_ERROR: f64 = 4e-7;

/// The same error for `f64`.
const F64_ERROR: f64 = 1e-15;

/// The same for `f64` with fewer multiplications. Its own is near 3e-15, but a check of so large a
/// product allows for much more rounding than that, and a failed one would cost a second run.
const FAST_ERROR: f64 = 2.5e-13;

/// A check reports [`MARGIN`] times the error that its probe shows. A rung is expected to pass if it
/// would with a tenth to spare, since a probe scatters.
pub const MARGIN_TO_PASS: f64 = 1.1 * MARGIN;

/// Data is not expected to make a rung this many times more accurate than normal data does.
const MAX_LUCK: f64 = 10.0;

/// A job that is quicker than this in `f64` runs in `f64`: choosing would take longer than it saves.
const MIN_SECONDS: f64 = 3e-3;

/// A job of fewer flops has no product that is large enough to gain from fewer multiplications.
const MIN_FAST_FLOPS: f64 = 1e9;

/// A step with less than this share of the arithmetic stays in the result's precision.
const MIN_STEP_SHARE: f64 = 0.03;

/// A rung must take less than this share of the time of the more accurate choice. The times are
/// predicted, and a tie is not worth the risk of a retry.
pub const RUNG_MUST_BEAT: f64 = 0.95;

/// A probe is used only if it takes less than this share of the job's time in `f64`.
const MAX_PROBE_SHARE: f64 = 0.45;

/// The same with its reads of files, for a job that has no faster rung. That is probed only to size its
/// rounding or to verify it, and there any saving counts.
const MAX_WIDE_PROBE_SHARE: f64 = 0.9;

/// A probe must take less than this share of the time of the best one so far.
const PROBE_MUST_BEAT: f64 = 0.9;

/// The probe may take one part in this many of the free budget, and so may its errors by index.
const BUDGET_PARTS: usize = 8;

/// Axes are added to a probe until they have this many points. The more points, the smaller the
/// product with the vectors, but the larger the vectors.
const AMPLE_PROBE_POINTS: usize = 1024;

/// On fewer points, the product with the vectors is over a quarter of the result's own size.
const MIN_PROBE_POINTS: usize = 4 * probe::VECTORS;

/// With this much of the budget to spare a check is taken to fit, since planning it in advance would
/// only slow small jobs down.
const AMPLE_BYTES: usize = 1 << 30;

/// How a job may be run and checked. A *level* is a position among its rungs.
pub struct Ladder<'a> {
    pub expected: Expected<'a>,
    /// From the fastest to the last resort, which is `f64` unless the user forces a precision or the job is exact
    /// without.
    pub rungs: Vec<Rungs>,
    /// The predicted time on the first of them.
    pub fastest_seconds: f64,
    /// How the result is probed, if that is cheaper than computing it again.
    probe: Option<ProbeChoice>,
    /// By level. Planning one takes as long as planning the job, so each is left until it is needed.
    first_checks: Vec<OnceLock<FirstCheck>>,
    /// Another axis, along which the result is cut into strips.
    pub strip_axis: Option<usize>,
    /// Those of the job in `f64`.
    pub roundings: Roundings,
    pub in_f64: Cost,
}

/// What a plan is predicted to take.
pub struct Cost {
    pub seconds: f64,
    pub scratch_bytes: f64,
}

/// The axes to probe, and what a check on them costs after the job.
struct ProbeChoice {
    axes: Vec<usize>,
    /// Other axes, on which a second side can go.
    opposite_axes: Option<Vec<usize>>,
    seconds: f64,
}

/// How a job on one rung is first checked.
#[derive(Default)]
struct FirstCheck {
    /// The probe that rides on the job, if that is quicker than one that follows it.
    ride: Option<Ride>,
    /// The time that it adds to the job's.
    seconds: f64,
}

impl<'a> Ladder<'a> {
    /// The ladder for computing `result` into `output`.
    pub fn new(
        planner: Planner<'_>,
        result: &Computation<'a>,
        output: &OutputSpec,
    ) -> Result<Self> {
        let forced = planner.session.options().precision;
        let expected = Expected::of(result);
        let last_resort = match forced {
            Some(precision) => Rungs::forced(precision),
            None if expected.reference.is_integral_in_own_types && !output.is_also_read => {
                Rungs::default()
            }
            None => Rungs::WIDE,
        };
        refuse_if_check_cannot_fit(planner, &expected, &output.info, last_resort)?;
        let wide = planner.plan(result, &output.info, Rungs::WIDE)?.plan;
        if output.is_also_read && last_resort != Rungs::WIDE {
            return Err(Error::request(message!(
                "adding to an array in memory cannot be checked in a forced precision; leave out ",
                OptionName::Precision
            )));
        }
        let mut ladder = Self {
            expected,
            rungs: vec![last_resort],
            fastest_seconds: wide.totals.seconds,
            probe: None,
            first_checks: vec![FirstCheck::default().into()],
            strip_axis: None,
            roundings: roundings_of(&wide),
            in_f64: Cost { seconds: wide.totals.seconds, scratch_bytes: wide.scratch_bytes },
        };
        // An output that is also an operand is gone once it is written, so there is no second try.
        if ladder.is_quick() || output.is_also_read {
            return Ok(ladder);
        }
        let Some(probe) = choose_probe(planner, &ladder.expected, &output.info, &wide.totals)?
        else {
            // Without a probe, the check of a fast rung would compute the result in `f64` anyway.
            return Ok(ladder);
        };
        let mut check_seconds = probe.seconds;
        if forced.is_none() {
            ladder.strip_axis = choose_strip_axis(planner, &output.info, &probe.axes);
            ladder.add_fast_rungs(planner, &output.info, &wide.totals, &probe);
        } else if last_resort != Rungs::WIDE {
            let check = ladder.first_check(planner, &output.info, last_resort, &probe);
            check_seconds = check.seconds;
            ladder.first_checks = vec![check.into()];
        }
        let max_share = if forced.is_none() { MAX_WIDE_PROBE_SHARE } else { MAX_PROBE_SHARE };
        if ladder.top_level() > 0 || check_seconds < max_share * wide.totals.seconds {
            ladder.probe = Some(probe);
        }
        Ok(ladder)
    }

    /// Adds each rung that, with its check, beats every more accurate one.
    fn add_fast_rungs(
        &mut self,
        planner: Planner<'_>,
        output: &ArrayInfo,
        in_f64: &Totals,
        probe: &ProbeChoice,
    ) {
        let min_multiply_adds = MIN_STEP_SHARE * in_f64.flops / 2.0;
        let tolerance = planner.session.options().tolerance();
        let machine = &planner.platform.basis.machine;
        let may_be_fast = machine.is_built_in
            && self.expected.result.dtype().real() == DType::F64
            && in_f64.flops >= MIN_FAST_FLOPS;
        let rounding = CANDIDATES
            .iter()
            .map(|candidate| Rungs::where_it_pays(candidate.precision, min_multiply_adds));
        for rungs in may_be_fast.then(|| Rungs::fast(machine)).into_iter().chain(rounding) {
            if tolerance.is_some_and(|tolerance| !has_hope(rungs, tolerance)) {
                break;
            }
            // The rival is the fastest rung so far. Each check takes between no time and that of a probe
            // which follows the job, and those bounds mostly decide without any being planned.
            let seconds = planner.seconds(&self.expected.result, output, rungs);
            let wins = |check_seconds: f64, rival_check_seconds: f64| {
                seconds
                    < RUNG_MUST_BEAT * (self.fastest_seconds + rival_check_seconds - check_seconds)
            };
            let seconds_of = |check: &OnceLock<FirstCheck>, rungs| {
                check.get_or_init(|| self.first_check(planner, output, rungs, probe)).seconds
            };
            let rival_check = &self.first_checks[0];
            if !wins(0.0, rival_check.get().map_or(probe.seconds, |check| check.seconds)) {
                continue;
            }
            let check = OnceLock::new();
            if wins(probe.seconds, 0.0)
                || wins(seconds_of(&check, rungs), 0.0)
                || wins(seconds_of(&check, rungs), seconds_of(rival_check, self.rungs[0]))
            {
                self.rungs.insert(0, rungs);
                self.first_checks.insert(0, check);
                self.fastest_seconds = seconds;
            }
        }
    }

    /// The quickest check of the job on `rungs`.
    fn first_check(
        &self,
        planner: Planner<'_>,
        output: &ArrayInfo,
        rungs: Rungs,
        probe: &ProbeChoice,
    ) -> FirstCheck {
        let job_seconds = planner.seconds(&self.expected.result, output, rungs);
        let rtol = planner.session.options().tolerance().map_or(0.0, |tolerance| tolerance.rtol);
        let headroom = rtol / nominal_error(rungs);
        let opposite_axes = probe.opposite_axes.as_deref();
        let mut best = FirstCheck { ride: None, seconds: probe.seconds };
        for ride in Ride::candidates(&self.expected.result, &probe.axes, opposite_axes, headroom) {
            if let Some(seconds) = ride.seconds(planner, &self.expected, output, rungs)
                && seconds - job_seconds < best.seconds
            {
                best = FirstCheck { ride: Some(ride), seconds: seconds - job_seconds };
            }
        }
        best
    }

    /// The axes of the result that probes go on, if it is probed.
    pub fn probed_axes(&self) -> Option<&[usize]> {
        self.probe.as_ref().map(|probe| &probe.axes[..])
    }

    /// The probe that rides on the job at `level`, if that is quicker than one that follows it.
    pub fn ride(&self, planner: Planner<'_>, output: &ArrayInfo, level: usize) -> Option<&Ride> {
        let probe = self.probe.as_ref()?;
        let plan = || self.first_check(planner, output, self.rungs[level], probe);
        self.first_checks[level].get_or_init(plan).ride.as_ref()
    }

    /// Whether the job is over too soon in `f64` for a choice to pay.
    pub fn is_quick(&self) -> bool {
        self.in_f64.seconds < MIN_SECONDS
    }

    /// The level of the last resort.
    pub fn top_level(&self) -> usize {
        self.rungs.len() - 1
    }

    /// Whether a level is plain `f64`.
    pub fn is_wide(&self, level: usize) -> bool {
        self.rungs[level] == Rungs::WIDE
    }

    /// The relative error of a level, on normally distributed data.
    pub fn nominal_error(&self, level: usize) -> f64 {
        nominal_error(self.rungs[level])
    }

    /// The first level that would pass a check for `rtol`, on normally distributed data.
    pub fn nominal_level(&self, rtol: f64) -> usize {
        let passes = |&level: &usize| MARGIN_TO_PASS * self.nominal_error(level) <= rtol;
        (0..self.rungs.len()).find(passes).unwrap_or(self.top_level())
    }

    /// The relative error to allow for in an element, for each unit of its magnitude, if one rounding
    /// errs by `unit_roundoff`.
    pub fn rounding_per_magnitude(&self, unit_roundoff: f64) -> f64 {
        unit_roundoff * (self.roundings.likely + self.expected.reference.operations as f64)
    }
}

/// Whether some data might let a job on `rungs` meet `tolerance`.
fn has_hope(rungs: Rungs, tolerance: Tolerance) -> bool {
    // Most of the fast level's error is what the check allows for rounding, which no data reduces.
    let luck = if rungs.is_fast() { 1.0 } else { MAX_LUCK };
    tolerance.atol > 0.0 || MARGIN_TO_PASS * nominal_error(rungs) <= luck * tolerance.rtol
}

/// The relative error of a job on `rungs`, on normally distributed data.
fn nominal_error(rungs: Rungs) -> f64 {
    if rungs.is_fast() {
        return FAST_ERROR;
    }
    let candidate = CANDIDATES.iter().find(|candidate| Some(candidate.precision) == rungs.products);
    candidate.map_or(F64_ERROR, |candidate| candidate.error)
}

/// Refuses a budget that has no room for the check, which needs more than the job itself.
fn refuse_if_check_cannot_fit(
    planner: Planner<'_>,
    expected: &Expected<'_>,
    output: &ArrayInfo,
    mut rungs: Rungs,
) -> Result<()> {
    let is_ample = planner.free_bytes() > planner.reserved_bytes + AMPLE_BYTES;
    if is_ample || expected.reference.is_integral {
        return Ok(());
    }
    let error = derived::norm(&derived::difference(&expected.exact, &unwritten(output))?)?;
    rungs.is_wide = true;
    planner.holding(SPARE_BYTES).plan(&error, &wide_memory(&error), rungs)?;
    Ok(())
}

/// The cheapest probe, if one takes far less than the job does `in_f64`. Its reads of files are left out of
/// that comparison, since it may share those of the job.
fn choose_probe(
    planner: Planner<'_>,
    expected: &Expected<'_>,
    output: &ArrayInfo,
    in_f64: &Totals,
) -> Result<Option<ProbeChoice>> {
    // Only through sums and products can the vectors reach the operands. Integers need no check.
    if !expected.reference.is_linear || expected.reference.is_integral {
        return Ok(None);
    }
    let shape = expected.result.shape();
    let stored = unwritten(output);
    let max_points = planner.free_bytes() / BUDGET_PARTS / probe::BYTES_PER_POINT;
    let mut best = None;
    let mut seconds_to_beat = f64::INFINITY;
    for axes in axes_to_try(shape, max_points) {
        let probe = Probe::stand_in(probe::VECTORS, shape, &axes);
        let errors = probe.errors(&expected.exact, &stored, 1.0, None)?;
        let planner = planner.holding(probe.bytes() + SPARE_BYTES);
        let Ok(bound) = planner.plan(&errors, &wide_memory(&errors), Rungs::WIDE) else { continue };
        let totals = bound.plan.totals;
        let is_cheap = totals.seconds - totals.read_seconds() < MAX_PROBE_SHARE * in_f64.seconds;
        if is_cheap && totals.seconds < PROBE_MUST_BEAT * seconds_to_beat {
            let others = (0..shape.len()).filter(|axis| !axes.contains(axis));
            let opposite_axes = Some(take_until_ample(shape, others))
                .filter(|axes| has_fitting_points(shape, axes, max_points));
            best = Some(ProbeChoice { axes, opposite_axes, seconds: totals.seconds });
            seconds_to_beat = totals.seconds;
        }
    }
    Ok(best)
}

/// The sets of axes that a probe might go on: the last few, the longest, and the first few. For a tall matrix the last
/// few are its columns alone, although those are not ample.
fn axes_to_try(shape: &[usize], max_points: usize) -> Vec<Vec<usize>> {
    let rank = shape.len();
    let longest = (0..rank).max_by_key(|&axis| shape[axis]);
    let mut sets = vec![
        take_until_ample(shape, (usize::from(rank > 1)..rank).rev()),
        longest.into_iter().collect(),
        take_until_ample(shape, 0..rank),
    ];
    sets.dedup();
    sets.retain(|axes| has_fitting_points(shape, axes, max_points));
    sets
}

fn has_fitting_points(shape: &[usize], axes: &[usize], max_points: usize) -> bool {
    let points: usize = axes.iter().map(|&axis| shape[axis]).product();
    (MIN_PROBE_POINTS..=max_points).contains(&points)
}

/// The first of `axes` that together have ample points for a probe, in ascending order.
fn take_until_ample(shape: &[usize], axes: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut taken = Vec::new();
    let mut points = 1usize;
    for axis in axes {
        taken.push(axis);
        points = points.saturating_mul(shape[axis]);
        if points >= AMPLE_PROBE_POINTS {
            break;
        }
    }
    taken.sort_unstable();
    taken
}

/// The longest axis that is not probed, and that has room for an error at each index. Of equally long
/// ones it is the slowest as stored, whose strips lie together in the file.
fn choose_strip_axis(planner: Planner<'_>, output: &ArrayInfo, probed: &[usize]) -> Option<usize> {
    let max_extent = planner.free_bytes() / BUDGET_PARTS / size_of::<f64>();
    let is_open = |axis: &usize| !probed.contains(axis) && output.shape[*axis] <= max_extent;
    let fastest_first = output.order.iter().copied().rev();
    fastest_first.filter(is_open).max_by_key(|&axis| output.shape[axis])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_go_on_axes_with_enough_points_that_fit() {
        assert_eq!(axes_to_try(&[2000, 1500], 4000), [[1], [0]]);
        assert_eq!(axes_to_try(&[2000, 1500], 1800), [[1]]);
        assert_eq!(axes_to_try(&[40, 40, 40, 40], 4000), [[2, 3], [0, 1]]);
        assert_eq!(axes_to_try(&[40000, 200], 50000), [[1], [0]]);
        assert!(axes_to_try(&[10, 10], 4000).is_empty());
        assert!(axes_to_try(&[], 4000).is_empty());
    }
}
