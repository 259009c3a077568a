//! The rungs that are worth trying for a job, and the one to start on.

use einstream_plan::{Plan, Rungs};
use einstream_tensor::{ArrayInfo, Layout, Medium, Precision};

use super::expression::Expression;
use super::jobs::Jobs;
#[allow(unused_imports)]
use super::prelude::*;
use super::probe::{COLUMNS, MARGIN, Probe};
use crate::options::Tolerance;

/// The rungs that a tolerance chooses among, with their errors on normal data.
const RUNGS: [(Precision, f64); 4] = [
    (Precision::Int8, 1.1e-2),
    (Precision::BF16, 2.4e-3),
    (Precision::Int16, 2.7e-4),
    (Precision::F32, 4e-7),
];

const F64_ERROR: f64 = 1e-15;

/// A job that is quicker than this in `f64` is not worth a thought.
const MIN_SECONDS: f64 = 3e-3;

/// A step with less than this share of the arithmetic stays in the result's precision.
const MIN_STEP_SHARE: f64 = 0.03;

/// A sample has this many indices of each axis, and may take this share of the job's time.
const SAMPLE: (usize, f64) = (48, 0.04);

/// Room for the few numbers that a check holds, and for the scalings that it adds to a graph.
const SPARE_BYTES: usize = 64 << 10;

/// How a job may be run and checked.
pub struct Ladder<'t> {
    /// What the result is checked against.
    pub(super) expression: Expression<'t>,
    pub(super) result: Tensor<'t>,
    /// From the fastest to the last resort.
    pub rungs: Vec<Rungs>,
    /// The axes of the result that probes go on, if probing is cheaper than computing it again.
    pub probed: Option<Vec<usize>>,
    /// Another axis, along which the result is cut into strips.
    pub strip_axis: Option<usize>,
    /// How many roundings in `f64` an element's error is taken to come to.
    pub roundings: f64,
    /// How many it comes to if they all go one way.
    pub worst_roundings: f64,
    /// The time of the first rung.
    seconds: f64,
}

/// The roundings along a plan's sums, if `count` gives those of k additions in a row. The kernels
/// add in blocks, which keeps k far below the number of terms.
fn roundings(plan: &Plan, count: fn(f64) -> f64) -> f64 {
    let of_stage = |stage: &einstream_plan::Stage| {
        let steps = stage.terms.iter().filter(|term| term.as_step().is_some());
        let of_step = steps.map(|term| {
            let terms: f64 =
                term.reduced().iter().map(|&label| stage.extents[label] as f64).product();
            let own = count(terms.min(1024.0 + terms / 256.0)) + 1.0;
            own * if term.dtype.is_complex() { 2.0 } else { 1.0 }
        });
        of_step.sum::<f64>()
    };
    plan.stages.iter().map(of_stage).sum()
}

/// The sets of axes that probes might go on.
fn candidates(shape: &[usize], max_len: usize) -> Vec<Vec<usize>> {
    let until_long = |axes: &mut dyn Iterator<Item = usize>| {
        let (mut len, mut own) = (1usize, Vec::new());
        while len < 1024
            && let Some(axis) = axes.next()
        {
            len = len.saturating_mul(shape[axis]);
            own.push(axis);
        }
        own.sort_unstable();
        own
    };
    let longest = (0..shape.len()).max_by_key(|&axis| shape[axis]);
    let mut sets = vec![
        until_long(&mut (0..shape.len()).rev()),
        longest.into_iter().collect(),
        until_long(&mut (0..shape.len())),
    ];
    sets.dedup();
    let len = |axes: &Vec<usize>| axes.iter().map(|&axis| shape[axis]).product::<usize>();
    sets.retain(|axes| (4 * COLUMNS..=max_len).contains(&len(axes)));
    sets
}

/// A box from the middle of `tensor`.
fn middle<'a>(tensor: &Tensor<'a>) -> Result<Tensor<'a>> {
    tensor.shape().iter().enumerate().try_fold(tensor.clone(), |part, (axis, &extent)| {
        let start = extent.saturating_sub(SAMPLE.0) / 2;
        part.slice(axis, start..extent.min(start + SAMPLE.0), 1)
    })
}

fn in_memory(tensor: &Tensor<'_>) -> ArrayInfo {
    ArrayInfo::strided(
        Layout::row_major(DType::promote([tensor.dtype(), DType::F64]), tensor.shape()),
        Medium::Memory,
    )
}

/// Refuses a budget that has no room for the check, which needs more than the job itself.
fn check_budget(
    settings: &Session,
    platform: &Platform,
    expression: &Expression<'_>,
    (output, reserved_bytes): (&ArrayInfo, usize),
) -> Result<()> {
    // With this much to spare, planning the check would only slow small jobs down.
    if platform.basis.budget_bytes > 2 * reserved_bytes + (1 << 30) || expression.is_exact {
        return Ok(());
    }
    let error = (&expression.exact - super::jobs::unwritten(output))?;
    let norm = error.norm(&(0..error.shape().len()).collect::<Vec<_>>())?;
    let mut rungs = settings.options().precision.map_or(Rungs::WIDE, Rungs::forced);
    rungs.is_wide = true;
    plan_on(settings, platform, &norm, in_memory(&norm), reserved_bytes + SPARE_BYTES, rungs)
        .map(drop)
}

impl<'t> Ladder<'t> {
    /// The ladder for computing `result` into `output`, which takes `reserved_bytes` of the budget.
    /// Reads no data.
    pub fn new(
        settings: &Session,
        platform: &Platform,
        result: &Tensor<'t>,
        spec: &OutputSpec,
    ) -> Result<Self> {
        let (output, reserved_bytes) = (&spec.info, spec.reserved_bytes);
        let expression = Expression::of(result)?;
        check_budget(settings, platform, &expression, (output, reserved_bytes))?;
        let wide =
            plan_on(settings, platform, result, output.clone(), reserved_bytes, Rungs::WIDE)?;
        let totals = wide.plan.totals;
        let last = settings.options().precision.map_or(Rungs::WIDE, Rungs::forced);
        let mut ladder = Self {
            expression,
            result: result.clone(),
            rungs: vec![last],
            probed: None,
            strip_axis: None,
            roundings: roundings(&wide.plan, |k| k.min(2.0 * k.sqrt())),
            worst_roundings: roundings(&wide.plan, |k| k),
            seconds: totals.seconds,
        };
        if spec.is_also_read && last != Rungs::WIDE {
            return Err(Error::request(message!(
                "adding to an array in memory cannot be checked in a forced precision; leave out ",
                OptionName::Precision
            )));
        }
        if totals.seconds < MIN_SECONDS || spec.is_also_read {
            return Ok(ladder);
        }
        let expression = &ladder.expression;
        let seconds_of = |tensor: &Tensor<'_>, output: &ArrayInfo, rungs, held: usize| {
            let planned =
                plan_on(settings, platform, tensor, output.clone(), reserved_bytes + held, rungs);
            planned.map_or(f64::INFINITY, |planned| planned.plan.totals.seconds)
        };
        let room = platform.basis.budget_bytes.saturating_sub(reserved_bytes) / 8;
        let (stored, mut check_seconds) = (super::jobs::unwritten(output), totals.seconds / 2.0);
        for axes in candidates(result.shape(), room / Probe::BYTES_PER_POINT)
            .into_iter()
            .filter(|_| expression.is_linear && !expression.is_exact)
        {
            let probe = Probe::blank(result.shape(), &axes)?;
            let errors = probe.errors(&expression.terms, &stored, 1.0, None)?;
            let seconds =
                seconds_of(&errors, &in_memory(&errors), Rungs::WIDE, probe.bytes() + SPARE_BYTES);
            if seconds < 0.9 * check_seconds {
                (ladder.probed, check_seconds) = (Some(axes), seconds);
            }
        }
        let Some(probed) =
            ladder.probed.as_ref().filter(|_| settings.options().precision.is_none())
        else {
            return Ok(ladder);
        };
        let open = output
            .order
            .iter()
            .copied()
            .filter(|axis| !probed.contains(axis) && result.shape()[*axis] <= room / 8);
        ladder.strip_axis = open.rev().max_by_key(|&axis| result.shape()[axis]);
        // A rung counts if it beats every more accurate one, and `f64` by the cost of the check.
        let mut to_beat = totals.seconds - check_seconds;
        for (precision, _) in RUNGS.into_iter().rev() {
            let rungs = Rungs::where_it_pays(precision, MIN_STEP_SHARE * totals.flops / 2.0);
            let seconds = seconds_of(result, output, rungs, 0);
            if seconds < 0.95 * to_beat {
                ladder.rungs.insert(0, rungs);
                (to_beat, ladder.seconds) = (seconds, seconds);
            }
        }
        Ok(ladder)
    }

    /// The relative error of a level on normal data.
    pub fn error(&self, level: usize) -> f64 {
        RUNGS
            .iter()
            .find(|rung| Some(rung.0) == self.rungs[level].products)
            .map_or(F64_ERROR, |rung| rung.1)
    }

    /// The first level whose error on normal data would pass a check for `relative`.
    pub fn nominal(&self, relative: f64) -> usize {
        (0..self.rungs.len())
            .find(|&level| 1.1 * MARGIN * self.error(level) <= relative)
            .unwrap_or(self.rungs.len() - 1)
    }

    /// The level to start on: the first that does well enough on a box of the result. `magnitude`
    /// is NaN if an operand is not finite.
    pub fn predict(
        &self,
        jobs: &mut Jobs<'_, '_>,
        result: &Tensor<'_>,
        tolerance: Tolerance,
        magnitude: f64,
    ) -> Result<usize> {
        let top = self.rungs.len() - 1;
        if top == 0
            || magnitude.is_nan()
            || (tolerance.atol == 0.0 && self.nominal(10.0 * tolerance.rtol) == top)
        {
            return Ok(top);
        }
        let (exact, sample) = (middle(&self.expression.exact)?, middle(result)?);
        let (len, nominal) =
            (exact.shape().iter().product::<usize>(), self.nominal(tolerance.rtol));
        // What an absolute tolerance allows cannot be told without the result's size.
        let share = SAMPLE.1 * if tolerance.atol > 0.0 { 5.0 } else { 1.0 };
        if len > 1 << 16 || jobs.seconds(&exact, &in_memory(&exact)) > share * self.seconds {
            return Ok(nominal);
        }
        let found = jobs.holding(2 * len * exact.dtype().size().max(8), |jobs| {
            self.first_to_pass(jobs, [&sample, &exact], result.shape(), tolerance)
        });
        match found {
            Err(error) if error.kind() == ErrorKind::Memory => Ok(nominal),
            found => found,
        }
    }

    /// The first level on which `sample`, a box of a result of `shape`, is near enough to `exact`.
    fn first_to_pass(
        &self,
        jobs: &mut Jobs<'_, '_>,
        [sample, exact]: [&Tensor<'_>; 2],
        shape: &[usize],
        tolerance: Tolerance,
    ) -> Result<usize> {
        let (top, exact) = (self.rungs.len() - 1, jobs.computed(exact, Rungs::WIDE)?);
        let share = exact
            .shape()
            .iter()
            .zip(shape)
            .map(|(&part, &all)| part as f64 / all as f64)
            .product::<f64>()
            .sqrt();
        let allowed = share * tolerance.allowed(jobs.norm(&exact)? / share);
        for level in 0..top {
            let rungs = self.rungs[level].products.map_or(Rungs::WIDE, Rungs::forced);
            let error = (&jobs.computed(sample, rungs)? - &exact)?;
            if 1.1 * MARGIN * jobs.norm(&error)? <= allowed {
                return Ok(level);
            }
        }
        Ok(top)
    }
}

fn plan_on<'t>(
    session: &Session,
    platform: &Platform,
    tensor: &Tensor<'t>,
    info: ArrayInfo,
    reserved_bytes: usize,
    rungs: Rungs,
) -> Result<BoundPlan<'t>> {
    session.plan(
        platform,
        &tensor.computation(),
        OutputSpec { reserved_bytes, ..OutputSpec::new(info) },
        rungs,
    )
}
