//! Meeting a tolerance: pick the fastest rung that should, check the result, and climb where it
//! fails. `docs/accuracy.md` derives what the check proves.

mod bounds;
mod expression;
mod jobs;
mod ladder;
mod probe;
mod verify;

// SHIM
#[allow(unused_imports)]
mod prelude {
    pub(crate) use crate::report::{self, ErrorFigures, Report, Step};
    pub use crate::session::{BoundPlan, Monitor, OutputSpec, Platform, Session};
    pub use crate::{Array, Computation, Contraction, Tensor};
    pub use einstream_tensor::{DType, Error, ErrorKind, Message, OptionName, Result, message};
}

use std::ops::Range;
use std::time::Instant;

use einstream_plan::Rungs;
use einstream_runtime::Output;

use crate::options::Tolerance;
use jobs::Jobs;
use ladder::Ladder;
#[allow(unused_imports)]
use prelude::*;
use probe::{MARGIN, Probe};
pub use verify::{Verification, verify};

/// The relative error of one rounding in `f64`.
const UNIT: f64 = f64::EPSILON / 2.0;

/// Each check may pass a bad result with a chance of 9e-11, so this many stay under 1e-9.
const MAX_CHECKS: u32 = 6;

/// The result is cut into at most this many strips, which are computed again one by one.
const STRIPS: usize = 32;

/// A computation's plan and, if the options give a tolerance, the way to meet it.
pub struct CheckedPlan<'a> {
    /// With a tolerance, the plan on the rung that is likely to meet it.
    pub bound: BoundPlan<'a>,
    /// What else may be run than that plan, and how the result is checked.
    ladder: Option<Ladder<'a>>,
}

impl<'a> CheckedPlan<'a> {
    /// Plans `computation` under the session's budget. Reads no data.
    pub fn new(
        session: &Session,
        computation: &Computation<'a>,
        output: &OutputSpec,
    ) -> Result<Self> {
        session
            .within_budget(|budget_bytes| Self::under(budget_bytes, session, computation, output))
    }

    /// The same under `budget_bytes`. The budget that a refusal names may not be enough.
    pub(crate) fn under(
        budget_bytes: usize,
        session: &Session,
        computation: &Computation<'a>,
        output: &OutputSpec,
    ) -> Result<Self> {
        let platform = session.platform(computation.dtype(), budget_bytes)?;
        let Some(tolerance) = session.options().tolerance() else {
            let bound =
                session.plan(&platform, computation, output.clone(), session.plain_rungs())?;
            return Ok(Self { bound, ladder: None });
        };
        let tolerance = tolerance.check()?;
        let ladder =
            Ladder::new(session, &platform, &Tensor::from_computation(computation), output)?;
        let likely_rungs = ladder.rungs[ladder.nominal(tolerance.rtol)];
        let bound = session.plan(&platform, computation, output.clone(), likely_rungs)?;
        Ok(Self { bound, ladder: Some(ladder) })
    }

    /// Whether the result is checked against a tolerance.
    pub fn has_check(&self) -> bool {
        self.ladder.is_some()
    }

    /// Runs the plan into `output`, which is in `output_folder` if it is a file. With a tolerance, it
    /// climbs until the output meets that or cannot.
    pub fn run(
        &self,
        session: &Session,
        output: Output<'_>,
        output_folder: Option<&std::path::Path>,
        monitor: &mut Monitor<'_>,
    ) -> Result<Report> {
        if let (Some(ladder), Some(tolerance)) = (&self.ladder, session.options().tolerance()) {
            return run(session, monitor, &self.bound, (ladder, tolerance), output, output_folder);
        }
        let mut report = session.run(&self.bound, output, output_folder, monitor)?;
        self.bound.describe(&mut report);
        Ok(report)
    }
}

/// What a check found. Errors are absolute, in the Frobenius norm.
pub struct Verdict {
    norm: f64,
    /// The likely error, and one that it is all but certain not to pass.
    estimate: f64,
    bound: f64,
    /// By index of the strips' axis, the relative error's square; empty if that is not known.
    squares: Vec<f64>,
    /// Whether the bound's part for rounding in `f64` leaves room for any other.
    has_room: bool,
}

impl Verdict {
    /// For a result that others have checked.
    pub fn of(norm: f64, estimate: f64, bound: f64) -> Self {
        Self { norm, estimate, bound, squares: Vec::new(), has_room: false }
    }

    /// Allows for its being rounded into an array like `info`.
    pub fn add_storage_error(&mut self, info: &einstream_tensor::ArrayInfo) {
        if info.dtype.is_exact() {
            return *self = Self::of(self.norm, 0.0, 0.0);
        }
        let error = storage_error(info.dtype, self.norm, info.bytes() / info.dtype.size() as f64);
        (self.has_room, self.estimate, self.bound) =
            (error > self.bound, self.estimate + error, self.bound + error);
    }

    fn meets(&self, tolerance: Tolerance) -> bool {
        self.bound <= tolerance.allowed(self.norm) && self.norm.is_finite()
    }
}

/// The relative error to report, and the warning if there is to be one.
pub fn judge(
    verdict: &Verdict,
    tolerance: Tolerance,
    is_wide: bool,
    dtype: DType,
) -> (Option<f64>, Option<Message>) {
    let estimate = if verdict.estimate == 0.0 { 0.0 } else { verdict.estimate / verdict.norm };
    let warning = (!verdict.meets(tolerance)).then(|| warning(verdict, tolerance, is_wide, dtype));
    (Some(estimate).filter(|estimate| estimate.is_finite()), warning)
}

/// One run towards a tolerance.
struct Climb<'a, 's, 't, 'o> {
    jobs: Jobs<'a, 's>,
    planned: &'a BoundPlan<'t>,
    ladder: &'a Ladder<'t>,
    output: Output<'o>,
    tolerance: Tolerance,
    /// A bound on the norm of the expression with every sign made positive, and whether it is sharp.
    magnitude: (f64, bool),
    /// By node: its norm, if it is an operand.
    norms: Vec<Option<f64>>,
    /// What may have vanished on the way.
    underflow: f64,
}

/// The error of rounding a result of `norm` and `len` elements to `dtype`.
fn storage_error(dtype: DType, norm: f64, len: f64) -> f64 {
    let (digits, least) = match dtype.real() {
        DType::F64 => return 0.0,
        DType::F32 => (24, -149),
        DType::F16 => (11, -24),
        DType::BF16 => (8, -133),
        DType::F8E4M3 => (4, -9),
        DType::F8E5M2 => (3, -16),
        _ => return len.sqrt(),
    };
    norm / 2f64.powi(digits) + len.sqrt() * 2f64.powi(least)
}

impl Climb<'_, '_, '_, '_> {
    /// How far rounding in `f64` may have moved the result or the probe. A cheap bound is tried
    /// first, and a sharp one if that is over `room`. `norm` is the result's.
    fn rounding(&mut self, room: f64, norm: f64) -> Result<f64> {
        if !self.magnitude.1 {
            self.magnitude.0 = self.ladder.expression.bound(&self.norms, norm);
        }
        let factor = UNIT * (self.ladder.roundings + self.ladder.expression.operations as f64);
        let is_loose =
            (factor * self.magnitude.0).partial_cmp(&room).is_none_or(|order| order.is_gt());
        if is_loose && !self.magnitude.1 {
            let sharp = match &self.ladder.probed {
                Some(axes) => Probe::new(self.ladder.result.shape(), axes, 0)
                    .size(&mut self.jobs, &self.ladder.expression.sizes),
                None => self.jobs.norm(&self.ladder.expression.magnitude),
            };
            self.magnitude = match sharp {
                // The result is there, and must not be lost for want of room to sharpen its bound.
                Err(error) if error.kind() == ErrorKind::Memory => (self.magnitude.0, true),
                sharp => (sharp?, true),
            };
        }
        Ok(factor * self.magnitude.0 + self.underflow)
    }

    /// Checks the output. `attempt` seeds the probes; it is `None` if all was computed in `f64`,
    /// which no probe could improve on.
    fn check(&mut self, attempt: Option<u32>) -> Result<Verdict> {
        let stored = jobs::contents(&self.output)?;
        let (norm, len) =
            (self.jobs.norm(&stored)?, stored.shape().iter().product::<usize>() as f64);
        let (mut squares, mut estimate) = (Vec::new(), storage_error(stored.dtype(), norm, len));
        let mut bound = estimate;
        if let Some(attempt) = attempt.filter(|_| norm.is_finite()) {
            if let Some(axes) = &self.ladder.probed {
                let probe = Probe::new(stored.shape(), axes, attempt + 1);
                (estimate, squares) = probe.residual(
                    &mut self.jobs,
                    &self.ladder.expression.terms,
                    &stored,
                    norm,
                    self.ladder.strip_axis,
                )?;
                bound = MARGIN * estimate;
            } else {
                estimate = self.jobs.norm(&(&self.ladder.expression.exact - &stored)?)?;
                bound = estimate;
            }
        }
        drop(stored);
        let allowed = self.tolerance.allowed(norm);
        // A sharper bound is of use only if the rest leaves it some room.
        let rounding =
            self.rounding(if bound <= allowed { allowed - bound } else { allowed / 2.0 }, norm)?;
        // Where nothing cancels, every rounding may go the same way.
        let one_way = UNIT * self.ladder.worst_roundings * norm;
        let rounding = if one_way > rounding { one_way } else { rounding };
        // Nothing but zeros can come of nothing but zeros.
        let [estimate, bound] = [estimate, bound].map(|error| {
            if rounding == 0.0 && self.magnitude.0 == 0.0 { norm } else { error + rounding }
        });
        Ok(Verdict { norm, estimate, bound, squares, has_room: rounding < allowed })
    }

    /// Raises the rungs of the strips at fault, and returns their runs. `levels` are the strips'.
    fn raise(
        &self,
        verdict: &Verdict,
        strips: &[Range<usize>],
        levels: &mut [usize],
        is_last: bool,
    ) -> Vec<(Range<usize>, usize)> {
        let (top, before) = (self.ladder.rungs.len() - 1, levels.to_vec());
        // The fresh probes must pass too, so the aim is well within what is allowed.
        let aim =
            (self.tolerance.allowed(verdict.norm) / MARGIN / 1.5).powi(2) / verdict.norm.powi(2);
        let of_strip = |strip: &Range<usize>| match verdict.squares.get(strip.clone()) {
            Some(own) => own.iter().sum(),
            None => (verdict.estimate / verdict.norm).powi(2) / strips.len() as f64,
        };
        let mut squares: Vec<f64> = strips.iter().map(of_strip).collect();
        while squares.iter().sum::<f64>() > aim
            && let Some(worst) = (0..strips.len())
                .filter(|&at| levels[at] < top)
                .max_by(|&a, &b| squares[a].total_cmp(&squares[b]))
        {
            squares[worst] *=
                (self.ladder.error(levels[worst] + 1) / self.ladder.error(levels[worst])).powi(2);
            levels[worst] += 1;
        }
        if is_last || !verdict.has_room || levels == before {
            levels.fill(top);
        }
        // Where most is wrong, the rest would only just pass, and one run is quicker than many.
        if 2 * levels.iter().zip(&before).filter(|(now, then)| now != then).count() > strips.len() {
            levels.fill(levels.iter().copied().max().unwrap_or(top));
        }
        let mut runs: Vec<(Range<usize>, usize)> = Vec::new();
        for at in (0..strips.len()).filter(|&at| levels[at] != before[at]) {
            match runs.last_mut() {
                Some(run) if run.0.end == strips[at].start && run.1 == levels[at] => {
                    run.0.end = strips[at].end
                }
                _ => runs.push((strips[at].clone(), levels[at])),
            }
        }
        runs
    }

    /// The strips' axis, cut where the output's chunks end.
    fn strips(&self) -> Vec<Range<usize>> {
        let Some(axis) = self.ladder.strip_axis else { return std::iter::once(0..1).collect() };
        let (info, extent) = (&self.planned.output.info, self.planned.output.info.shape[axis]);
        let len = extent
            .div_ceil(STRIPS)
            .max(128)
            .next_multiple_of(info.chunks.as_ref().map_or(1, |chunks| chunks[axis]));
        (0..extent).step_by(len).map(|start| start..extent.min(start + len)).collect()
    }

    fn run(mut self) -> Result<Report> {
        let (ladder, result) = (self.ladder, &self.ladder.result);
        let first = ladder.predict(&mut self.jobs, result, self.tolerance, self.magnitude.0)?;
        let strips = self.strips();
        let mut levels = vec![first; strips.len()];
        let mut steps =
            self.jobs.main(result, self.planned, ladder.rungs[first], &mut self.output)?;
        loop {
            let retries = self.jobs.report.retries;
            let is_wide = levels.iter().all(|&level| ladder.rungs[level] == Rungs::WIDE);
            let verdict = self.check((!is_wide).then_some(retries))?;
            if verdict.meets(self.tolerance)
                || levels.iter().all(|&level| level + 1 == ladder.rungs.len())
            {
                let (error_estimate, warning) =
                    judge(&verdict, self.tolerance, is_wide, result.dtype());
                let Verdict { norm, estimate, bound, .. } = verdict;
                let error_figures = ErrorFigures { norm, estimate, bound };
                let mut report =
                    Report { error_estimate, error_figures, steps, ..self.jobs.report };
                report.set_warning(warning);
                return Ok(report);
            }
            self.jobs.report.retries += 1;
            for (range, level) in
                self.raise(&verdict, &strips, &mut levels, retries + 1 == MAX_CHECKS)
            {
                let is_whole = range == (0..strips[strips.len() - 1].end);
                let part = ladder.strip_axis.filter(|_| !is_whole).map(|axis| (axis, range));
                let redone = self.jobs.redo(result, part, ladder.rungs[level], &mut self.output)?;
                steps.retain(|_| !is_whole);
                steps.extend(redone);
            }
        }
    }
}

fn warning(verdict: &Verdict, tolerance: Tolerance, is_wide: bool, dtype: DType) -> Message {
    let asked = match tolerance {
        Tolerance { rtol, atol: 0.0 } => format!("rtol {rtol:e}"),
        Tolerance { rtol, atol } => format!("rtol {rtol:e} with atol {atol:e}"),
    };
    if !verdict.norm.is_finite() {
        return message!(
            "the result has a NaN or an infinity, so {asked} cannot hold; look for one in the operands, or for an overflow of {dtype}"
        );
    }
    if !verdict.estimate.is_finite() {
        return message!(
            "{asked} is not shown to be met: no bound on the error can be had, because an operand or a step is not finite, or leaves the range of f64; the result may be good all the same"
        );
    }
    let error = match verdict.estimate / verdict.norm {
        relative if relative.is_finite() => format!("a relative error of {relative:.1e}"),
        _ => format!("an error of {:.1e}", verdict.estimate),
    };
    match (is_wide, verdict.has_room) {
        (false, _) => message!(
            "{asked} is not shown to be met: that precision gave {error}; leave out ",
            OptionName::Precision
        ),
        (true, true) => message!(
            "{asked} may not be met: storing the result as {dtype} may give {error}; ask for a wider ",
            OptionName::Dtype
        ),
        (true, false) => message!(
            "{asked} may not be met: even f64 may give {error}; loosen it, or give ",
            OptionName::Atol,
            " if terms cancel"
        ),
    }
}

/// Runs `planned`, or a plan like it on another rung, until `output` meets the tolerance or cannot.
fn run<'t>(
    settings: &Session,
    monitor: &mut Monitor<'_>,
    planned: &BoundPlan<'t>,
    (ladder, tolerance): (&Ladder<'t>, Tolerance),
    output: Output<'_>,
    folder: Option<&std::path::Path>,
) -> Result<Report> {
    let (start, mut jobs) = (Instant::now(), Jobs::new(settings, monitor, planned, folder));
    let expression = &ladder.expression;
    let mut report = if expression.is_exact || planned.plan.stages.is_empty() {
        let steps = jobs.main(&ladder.result, planned, ladder.rungs[0], &mut { output })?;
        Report { error_estimate: Some(0.0), steps, ..jobs.report }
    } else {
        let norms = expression.norms(&mut jobs)?;
        let underflow = expression.underflow(&norms);
        let magnitude = match planned.output.is_also_read {
            // The operands will not be there to look at afterwards.
            true => (jobs.norm(&expression.magnitude)?, true),
            false => (expression.bound(&norms, 0.0), false),
        };
        Climb { jobs, planned, ladder, output, tolerance, magnitude, norms, underflow }.run()?
    };
    planned.describe_platform(&mut report);
    report.seconds = start.elapsed().as_secs_f64();
    Ok(report)
}
