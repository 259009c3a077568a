//! Checking a result that is there already, and finding where it is wrong.

use std::fmt;
use std::ops::Range;

use einstream_tensor::{ArrayInfo, DType, Medium};
use serde::Serialize;

use super::expression::Expression;
use super::jobs::Jobs;
#[allow(unused_imports)]
use super::prelude::*;
use super::probe::Probe;
use super::{CheckedPlan, Tolerance, UNIT, storage_error};

/// The map has at most so many lines and columns.
const MAP: [usize; 2] = [16, 32];

/// The most cells of the map that are computed again, to tell wrong ones from those that only share
/// their rows and columns with wrong ones.
const MAX_RECOMPUTED: usize = 32;

/// The most ranges that are named on one axis. Those that are closest are joined.
const MAX_RANGES: usize = 8;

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

struct Check<'a, 's, 't> {
    jobs: Jobs<'a, 's>,
    expression: &'a Expression<'t>,
    stored: &'a Tensor<'t>,
    uses_probes: bool,
    /// The longest axis whose probe has room in the budget.
    max_probed_len: usize,
    /// The size that errors are measured in, so that their squares stay in range.
    unit: f64,
    allowed: f64,
}

impl Check<'_, '_, '_> {
    /// By index of `axis`: the square of the error, in units.
    fn squares_along(&mut self, axis: usize) -> Result<Vec<f64>> {
        let shape = self.stored.shape();
        let others: Vec<usize> = (0..shape.len()).filter(|&other| other != axis).collect();
        let longest = others.iter().copied().max_by_key(|&other| shape[other]);
        if let Some(probed) =
            longest.filter(|&other| self.uses_probes && shape[other] <= self.max_probed_len)
        {
            let (axes, terms) = ([probed], &self.expression.terms);
            let probe = Probe::new(shape, &axes, 2);
            return Ok(probe
                .residual(&mut self.jobs, terms, self.stored, self.unit, Some(axis))?
                .1);
        }
        let errors = (&(&self.expression.exact - self.stored)?.widened() / self.unit)?;
        Ok(self.jobs.values(&errors.norm(&others)?)?.iter().map(|error| error * error).collect())
    }

    /// The indices of `axis` that have more than their share of the error that is allowed; or all
    /// of them, if the budget has no room for a number for each.
    fn wrong_along(&mut self, axis: usize) -> Result<Vec<Range<usize>>> {
        let extent = self.stored.shape()[axis];
        let squares = match self.squares_along(axis) {
            Err(error) if error.kind() == ErrorKind::Memory => {
                return Ok(std::iter::once(0..extent).collect());
            }
            squares => squares?,
        };
        let (limit, mut ranges) =
            ((self.allowed / self.unit).powi(2) / extent as f64, Vec::<Range<usize>>::new());
        for index in
            (0..squares.len()).filter(|&index| squares[index] > limit || squares[index].is_nan())
        {
            match ranges.last_mut() {
                Some(last) if last.end == index => last.end += 1,
                _ => ranges.push(index..index + 1),
            }
        }
        let mut gap = 1;
        while ranges.len() > MAX_RANGES {
            ranges.dedup_by(|next, last| {
                (next.start - last.end <= gap).then(|| last.end = next.end).is_some()
            });
            gap *= 2;
        }
        Ok(ranges)
    }

    fn map(&mut self, wrong: &[Vec<Range<usize>>]) -> Result<Vec<String>> {
        let [rows, columns, ..] = wrong else { return Ok(Vec::new()) };
        let shape = self.stored.shape();
        let [rows, columns] = [(0, rows), (1, columns)].map(|(axis, wrong)| {
            let step = shape[axis].div_ceil(MAP[axis]);
            let strips =
                (0..shape[axis]).step_by(step).map(|start| start..shape[axis].min(start + step));
            strips
                .map(|strip| {
                    wrong
                        .iter()
                        .any(|own| own.start < strip.end && strip.start < own.end)
                        .then_some(strip)
                })
                .collect::<Vec<_>>()
        });
        let suspects = rows.iter().flatten().count() * columns.iter().flatten().count();
        let difference = (&self.expression.exact - self.stored)?;
        let limit = self.allowed / ((rows.len() * columns.len()) as f64).sqrt();
        let mut mark = |row: &Option<Range<usize>>, column: &Option<Range<usize>>| match row
            .clone()
            .zip(column.clone())
        {
            None => Ok('.'),
            Some(_) if suspects > MAX_RECOMPUTED && self.uses_probes => Ok('?'),
            Some((row, column)) => {
                let error = self.jobs.norm(&difference.slice(0, row, 1)?.slice(1, column, 1)?)?;
                Ok(if error <= limit { '.' } else { '#' })
            }
        };
        rows.iter().map(|row| columns.iter().map(|column| mark(row, column)).collect()).collect()
    }
}

/// The relative error of one rounding in the arithmetic of `dtype`.
fn unit_of(dtype: DType) -> f64 {
    if dtype.arithmetic().real() == DType::F32 { f64::from(f32::EPSILON) / 2.0 } else { UNIT }
}

/// Checks `stored` against `result`. It must meet the session's tolerance, or else be as good as its
/// type allows.
pub fn verify<'t>(
    session: &Session,
    result: &Computation<'t>,
    stored: &Computation<'t>,
    monitor: &mut Monitor<'_>,
) -> Result<Verification> {
    let stored = &Tensor::from_computation(stored);
    // Planned as a job with a tolerance is, which chooses the probes.
    let tolerance = session.options().tolerance().map(Tolerance::check).transpose()?;
    let options = crate::Options { rtol: Some(0.0), ..session.options().without_accuracy() };
    let session = &session.with_options(options);
    let info = stored.array().map_or_else(
        || ArrayInfo::new(stored.dtype(), stored.shape(), Medium::Plain),
        |own| own.info().clone(),
    );
    let info = ArrayInfo { dtype: result.dtype(), layout: None, medium: Medium::Plain, ..info };
    let checked = CheckedPlan::new(session, result, &OutputSpec::new(info))?;
    let planned = &checked.bound;
    let ladder = checked.ladder.as_ref().expect("there is a tolerance");
    let (mut jobs, expression) = (Jobs::new(session, monitor, planned, None), &ladder.expression);

    let norm = jobs.norm(stored)?;
    let unit = if norm.is_normal() { norm } else { 1.0 };
    let probe = ladder.probed.as_ref().map(|axes| Probe::new(stored.shape(), axes, 1));
    let (error, magnitude) = match &probe {
        Some(probe) => (
            probe.residual(&mut jobs, &expression.terms, stored, unit, None)?.0,
            probe.size(&mut jobs, &expression.sizes)?,
        ),
        None => (jobs.norm(&(&expression.exact - stored)?)?, jobs.norm(&expression.magnitude)?),
    };
    let rounding = |unit: f64| {
        if expression.is_exact {
            0.0
        } else {
            unit * (ladder.roundings + expression.operations as f64) * magnitude
        }
    };
    let len = stored.shape().iter().product::<usize>() as f64;
    // With a NaN in it, the rest of a result is still judged, to show where that is.
    let size = if norm.is_finite() { norm } else { magnitude };
    let allowed = match tolerance {
        Some(tolerance) => tolerance.allowed(size) + rounding(UNIT),
        None if stored.dtype().is_exact() && expression.is_exact => 0.0,
        None => {
            2.0 * storage_error(stored.dtype(), size, len)
                + rounding(unit_of(stored.dtype()) + UNIT)
        }
    };
    let passed = error <= allowed && error.is_finite();
    let room_bytes =
        planned.platform.basis.budget_bytes.saturating_sub(planned.output.reserved_bytes) / 2;
    let (uses_probes, max_probed_len) = (probe.is_some(), room_bytes / Probe::BYTES_PER_POINT);
    drop(probe);
    let mut check = Check { jobs, expression, stored, uses_probes, max_probed_len, unit, allowed };
    let axes = 0..if passed { 0 } else { stored.shape().len() };
    let mismatches = axes.map(|axis| check.wrong_along(axis)).collect::<Result<Vec<_>>>()?;
    let relative =
        |size: f64| Some(if size == 0.0 { 0.0 } else { size / norm }).filter(|own| own.is_finite());
    let (map, flops) = (check.map(&mismatches)?, check.jobs.report.flops);
    Ok(Verification {
        schema: 1,
        passed,
        error_estimate: relative(error),
        allowed_error: relative(allowed),
        flops,
        mismatches,
        map,
    })
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.passed { "the result is right" } else { "the result is wrong" })?;
        match self.error_estimate.zip(self.allowed_error) {
            Some((error, allowed)) => {
                write!(f, ": its relative error is {error:.1e}, and {allowed:.1e} is allowed")?
            }
            None if self.passed => {}
            None => {
                f.write_str(": it is all zeros, or it or an operand has a NaN or an infinity")?
            }
        }
        for (axis, ranges) in self.mismatches.iter().enumerate() {
            let ranges: Vec<_> =
                ranges.iter().map(|own| format!("{}:{}", own.start, own.end)).collect();
            write!(f, "\naxis {axis} differs at {}", ranges.join(", "))?;
        }
        self.map.iter().try_for_each(|line| write!(f, "\n  {line}"))
    }
}
