//! Meets a tolerance: picks the fastest arithmetic that should do, checks the result, and computes
//! again what fails. `docs/accuracy.md` derives what the check proves.
//!
//! Take `a @ b` with `rtol = 1e-3`. Planning finds that `int16` and `f32` both beat `f64`, so those
//! three are the *rungs* of this job's *ladder*. A small box of the result shows that `int16` is good
//! enough, and the job runs on it. The result times 32 random vectors, the *probe*, is then compared
//! with `a @ (b @ vectors)`. If some rows are too far off, their *strips* of the result are computed
//! again in `f32`, and checked with fresh vectors.
//!
//! Read it in this order:
//!
//! | File | Its job |
//! |---|---|
//! | `ladder.rs` | Before any data is read: the rungs that are worth trying, and the axes to probe |
//! | `climb.rs` | The loop: run, check, run again |
//! | `predict.rs` | The rung to start on |
//! | `check.rs`, `probe.rs`, `rounding.rs` | How far off a result is |
//! | `riding.rs` | A first probe that shares the job's reads of its files |
//! | `verdict.rs` | Whether that is good enough, and the warning if not |
//! | `strips.rs` | Which parts to compute again, and on which rung |
//! | `sized.rs` | The absolute values or the norms of a product, checked by way of the product |
//! | `unprobed.rs`, `enclosed.rs` | Any other job that no probe can check as a whole, such as `tanh(a @ b)` |
//! | `screen/`, `dropped.rs` | Leaving out the tiles of operands, and the chunks of a result, that cannot matter |
//! | `verify/` | The same check for a result that anyone computed, and where that is wrong |
//! | `expected.rs`, `derived.rs` | The computations that checks are made of, from [`einstream_plan::rewrite`] |
//! | `runs.rs`, `output.rs` | Running those under the job's budget |

mod check;
mod climb;
mod derived;
mod dropped;
mod enclosed;
mod expected;
mod ladder;
mod output;
mod predict;
mod probe;
mod riding;
mod rounding;
mod runs;
mod screen;
mod sized;
mod strips;
mod unprobed;
mod verdict;
mod verify;

use std::path::Path;
use std::time::Instant;

use einstream_runtime::Output;
use einstream_tensor::Result;

use crate::computation::Computation;
use crate::report::Report;
use crate::session::{BoundPlan, Monitor, OutputSpec, Session};
pub(crate) use dropped::note_dropped;
use enclosed::EnclosedJob;
use ladder::Ladder;
use runs::{Planner, Runs};
pub(crate) use screen::norms_to_keep;
use sized::SizedProduct;
pub use verdict::{Verdict, judge};
pub use verify::{Verification, verify};

/// A computation's plan and, if the options give a tolerance, the way to meet it.
pub struct CheckedPlan<'a> {
    /// With a tolerance, the plan on the rung that is likely to meet it.
    pub bound: BoundPlan<'a>,
    /// What else may be run than that plan, and how the result is checked.
    ladder: Option<Box<Ladder<'a>>>,
    /// A quicker way, which is tried first.
    sized: Option<Box<SizedProduct<'a>>>,
    /// The same for a job that is likely to need `f64` otherwise.
    in_own_types: Option<Box<EnclosedJob<'a>>>,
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
            return Ok(Self { bound, ladder: None, sized: None, in_own_types: None });
        };
        let tolerance = tolerance.check()?;
        let planner =
            Planner { session, platform: &platform, reserved_bytes: output.reserved_bytes };
        let ladder = Ladder::new(planner, computation, output)?;
        let sized =
            SizedProduct::new(planner, computation, output, tolerance, ladder.fastest_seconds);
        let tries_own_types = sized.is_none()
            && ladder.is_wide(ladder.nominal_level(tolerance.rtol))
            && can_be_enclosed(&ladder, output)
            && !ladder.is_quick()
            && session.options().precision.is_none();
        let in_own_types = tries_own_types
            .then(|| EnclosedJob::in_own_types(planner, &ladder, &output.info, tolerance))
            .flatten();
        let likely_rungs = match (&sized, &in_own_types) {
            (Some(sized), _) => sized.likely_rungs,
            (None, Some(enclosed)) => enclosed.rungs,
            (None, None) => ladder.rungs[ladder.nominal_level(tolerance.rtol)],
        };
        Ok(Self {
            bound: session.plan(&platform, computation, output.clone(), likely_rungs)?,
            ladder: Some(Box::new(ladder)),
            sized: sized.map(Box::new),
            in_own_types: in_own_types.map(Box::new),
        })
    }

    /// Whether the result is checked against a tolerance.
    pub fn has_check(&self) -> bool {
        self.ladder.is_some()
    }

    /// The size of a product that is stored whole to be checked, before the plan's last operation.
    pub fn checked_product_bytes(&self) -> Option<usize> {
        self.sized.as_deref().map(SizedProduct::bytes)
    }

    /// Runs the plan into `output`, which is in `output_folder` if it is a file. With a tolerance, it
    /// climbs until the output meets that or cannot.
    pub fn run(
        &self,
        session: &Session,
        mut output: Output<'_>,
        output_folder: Option<&Path>,
        monitor: &mut Monitor<'_>,
    ) -> Result<Report> {
        let (Some(ladder), Some(tolerance)) = (&self.ladder, session.options().tolerance()) else {
            let mut report = session.run(&self.bound, output, output_folder, monitor)?;
            self.bound.describe(&mut report);
            return Ok(report);
        };
        let start = Instant::now();
        let mut runs = Runs::new(session, &self.bound, output_folder, monitor);
        let quickly = match &self.sized {
            Some(sized) => sized.run(&mut runs, &self.bound, tolerance, &mut output)?,
            None => screen::run(&mut runs, &self.bound, ladder, tolerance, &mut output)?,
        };
        let climbed = match quickly {
            Some(climbed) => climbed,
            None if self.in_own_types.is_some()
                || (ladder.is_wide(0) && can_be_enclosed(ladder, &self.bound.output)) =>
            {
                let in_own_types = self.in_own_types.as_deref();
                unprobed::run(&mut runs, &self.bound, ladder, in_own_types, tolerance, &mut output)?
            }
            None => climb::climb(&mut runs, &self.bound, ladder, tolerance, &mut output)?,
        };
        let mut report = climbed.report(runs.report, tolerance, self.bound.computation.dtype());
        self.bound.describe_platform(&mut report);
        report.seconds = start.elapsed().as_secs_f64();
        Ok(report)
    }
}

/// Whether the job of `ladder` has rounding to check, and leaves its operands as they are.
fn can_be_enclosed(ladder: &Ladder<'_>, output: &OutputSpec) -> bool {
    !ladder.expected.reference.is_integral
        && !output.is_also_read
        && !output.info.shape.contains(&0)
}
