//! Checks a result that is there already, whoever computed it. `locate.rs` finds where it is wrong.

mod locate;

use std::fmt;
use std::ops::Range;

use einstream_plan::NodeKind;
use einstream_tensor::elementwise::{Format, UNIT_ROUNDOFF};
use einstream_tensor::{ArrayInfo, Medium, Result};
use serde::Serialize;

use super::ladder::Ladder;
use super::probe::Probe;
use super::rounding::storage_error;
use super::runs::Runs;
use super::{CheckedPlan, derived};
use crate::computation::Computation;
use crate::options::{Options, Tolerance};
use crate::session::{Monitor, OutputSpec, Session};
use locate::Locator;

/// The version of the JSON. Keys may be added without changing it.
const SCHEMA: u32 = 1;

/// The seed of the probe that decides whether the result passes.
const DECIDING_SEED: u32 = 1;

/// What a check of a stored result found. Prints as a readable summary.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verification {
    schema: u32,
    /// Whether the result is good enough.
    pub passed: bool,
    /// Its error in the Frobenius norm, relative to its own norm, if that is finite.
    pub error_estimate: Option<f64>,
    /// The error that was allowed, likewise.
    pub allowed_error: Option<f64>,
    /// The arithmetic of the check.
    pub flops: f64,
    /// For each axis of a result that failed, the indices at which it is wrong.
    pub mismatches: Vec<Vec<Range<usize>>>,
    /// The first two axes as lines of text: `#` where it is wrong, and `?` where it may be.
    pub map: Vec<String>,
}

/// What is measured of a stored result. All are Frobenius norms.
struct Measured {
    /// That of the stored result.
    norm: f64,
    /// That of its difference from the exact one.
    error: f64,
    /// That of the job's magnitude.
    magnitude: f64,
}

/// Checks `stored` against `result`. It must meet the session's tolerance, or else be as good as its
/// type allows.
pub fn verify<'a>(
    session: &Session,
    result: &Computation<'a>,
    stored: &Computation<'a>,
    monitor: &mut Monitor<'_>,
) -> Result<Verification> {
    let tolerance = session.options().tolerance().map(Tolerance::check).transpose()?;
    // It is planned as a job with a tolerance is, because that chooses the probes.
    let options = Options { rtol: Some(0.0), ..session.options().without_accuracy() };
    let session = &session.with_options(options);
    let checked = CheckedPlan::new(session, result, &output_like(stored, result))?;
    let ladder = checked.ladder.as_ref().expect("there is a tolerance");
    let mut runs = Runs::new(session, &checked.bound, None, monitor);

    let measured = measure(&mut runs, ladder, stored)?;
    let allowed = allowed_error(ladder, stored, &measured, tolerance);
    let passed = measured.error <= allowed && measured.error.is_finite();
    let mut mismatches = Vec::new();
    let mut map = Vec::new();
    if !passed {
        let unit = unit_for(measured.norm);
        let mut locator = Locator { runs: &mut runs, ladder, stored, unit, allowed };
        for axis in 0..stored.shape().len() {
            mismatches.push(locator.wrong_along(axis)?);
        }
        map = locator.map(&mismatches)?;
    }
    let relative = |error: f64| {
        let relative = if error == 0.0 { 0.0 } else { error / measured.norm };
        relative.is_finite().then_some(relative)
    };
    Ok(Verification {
        schema: SCHEMA,
        passed,
        error_estimate: relative(measured.error),
        allowed_error: relative(allowed),
        flops: runs.report.flops,
        mismatches,
        map,
    })
}

/// A plain file for `result`, with the order and the chunks of `stored` if that is an array.
fn output_like(stored: &Computation<'_>, result: &Computation<'_>) -> OutputSpec {
    let dtype = result.dtype();
    OutputSpec::new(if let NodeKind::Source(number) = stored.graph.result().kind {
        let info = stored.arrays[number].info().clone();
        ArrayInfo { dtype, layout: None, medium: Medium::Plain, ..info }
    } else {
        ArrayInfo::new(dtype, stored.shape(), Medium::Plain)
    })
}

/// The size to measure the errors of a result of this `norm` in, so that their squares stay in range.
fn unit_for(norm: f64) -> f64 {
    if norm.is_normal() { norm } else { 1.0 }
}

fn measure(
    runs: &mut Runs<'_, '_>,
    ladder: &Ladder<'_>,
    stored: &Computation<'_>,
) -> Result<Measured> {
    let expected = &ladder.expected;
    let norm = runs.norm(stored)?;
    let Some(axes) = ladder.probed_axes() else {
        let error = runs.norm(&derived::difference(&expected.exact, stored)?)?;
        return Ok(Measured { norm, error, magnitude: runs.norm(&expected.magnitude())? });
    };
    let probe = Probe::new(stored.shape(), axes, DECIDING_SEED)?;
    let error = probe.residual(runs, &expected.exact, stored, unit_for(norm), None, &[])?.error;
    Ok(Measured { norm, error, magnitude: probe.norm(runs, &expected.magnitude())? })
}

/// The largest error with which `stored` passes.
fn allowed_error(
    ladder: &Ladder<'_>,
    stored: &Computation<'_>,
    measured: &Measured,
    tolerance: Option<Tolerance>,
) -> f64 {
    let is_integral = ladder.expected.reference.is_integral;
    let rounding = |unit_roundoff: f64| {
        if is_integral {
            return 0.0;
        }
        ladder.rounding_per_magnitude(unit_roundoff) * measured.magnitude
    };
    // With a NaN in it, the rest of a result is still judged, to show where the NaN is.
    let norm = if measured.norm.is_finite() { measured.norm } else { measured.magnitude };
    if let Some(tolerance) = tolerance {
        // The reference rounds too.
        return tolerance.allowed(norm) + rounding(UNIT_ROUNDOFF);
    }
    let dtype = stored.dtype();
    if dtype.is_exact() && is_integral {
        return 0.0;
    }
    // Whoever made the result may have computed it in the arithmetic of its type.
    let len = stored.shape().iter().product::<usize>() as f64;
    2.0 * storage_error(dtype, norm, len)
        + rounding(Format::of(dtype).unit_roundoff + UNIT_ROUNDOFF)
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.passed { "the result is right" } else { "the result is wrong" })?;
        if let (Some(error), Some(allowed)) = (self.error_estimate, self.allowed_error) {
            write!(f, ": its relative error is {error:.1e}, and {allowed:.1e} is allowed")?;
        } else if !self.passed {
            f.write_str(": it is all zeros, or it or an operand has a NaN or an infinity")?;
        }
        for (axis, ranges) in self.mismatches.iter().enumerate() {
            let ranges: Vec<_> =
                ranges.iter().map(|range| format!("{}:{}", range.start, range.end)).collect();
            write!(f, "\naxis {axis} differs at {}", ranges.join(", "))?;
        }
        if !self.map.is_empty() {
            f.write_str("\nthe first two axes, with # where it is wrong and ? where it may be:")?;
        }
        for line in &self.map {
            write!(f, "\n  {line}")?;
        }
        Ok(())
    }
}
