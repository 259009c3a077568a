//! How far a finished result is from the exact one.
//!
//! The error has two parts. One is *measured*, against a reference that is computed in `f64`. The
//! other is the rounding in `f64` itself, which no such reference can show: `[2^70, 1, -2^70]` sums to 0
//! in both. That part is *bounded*, in proportion to the norm of the job's magnitude.

use einstream_plan::Rungs;
use einstream_plan::rewrite::{Enclosing, NormBounds};
use einstream_tensor::elementwise::UNIT_ROUNDOFF;
use einstream_tensor::{ErrorKind, Result};

use super::derived;
use super::expected::Expected;
use super::ladder::Ladder;
use super::probe::{Glance, MARGIN, Probe, Residual, Sighting};
use super::rounding::{at_least_one_way, storage_error};
use super::runs::Runs;
use super::verdict::Verdict;
use crate::computation::Computation;
use crate::options::Tolerance;

/// The seed of the probe that measures the magnitude. Those of the checks follow it.
const MAGNITUDE_SEED: u32 = 0;

/// The seed of a glance, which no check reaches.
const GLANCE_SEED: u32 = 100;

/// Checks one job's results, and remembers what it has learnt of the operands.
pub struct Checker<'a> {
    ladder: &'a Ladder<'a>,
    tolerance: Tolerance,
    /// The operands' norms, once they have been needed.
    norm_bounds: Option<NormBounds<'a>>,
    /// The norm of the job's magnitude, once it is as sharp as it will get. It is NaN if an operand is not finite.
    settled_magnitude: Option<f64>,
}

impl<'a> Checker<'a> {
    /// `magnitude` is the norm of the job's magnitude, if that has been computed.
    pub fn new(ladder: &'a Ladder<'a>, tolerance: Tolerance, magnitude: Option<f64>) -> Self {
        Self { ladder, tolerance, norm_bounds: None, settled_magnitude: magnitude }
    }

    /// Measures all that a check in `f64` may need of the operands.
    pub fn measure_now(&mut self, runs: &mut Runs<'_, '_>) -> Result<()> {
        self.settled_magnitude = Some(runs.norm(&self.ladder.expected.magnitude())?);
        self.norm_bounds(runs).map(drop)
    }

    /// The operands' norms. Each takes a pass, unless a run or a probe has measured it.
    fn norm_bounds(&mut self, runs: &mut Runs<'_, '_>) -> Result<&NormBounds<'a>> {
        let bounds = match self.norm_bounds.take() {
            Some(bounds) => bounds,
            None => self.ladder.expected.norm_bounds(runs)?,
        };
        Ok(self.norm_bounds.insert(bounds))
    }

    /// Checks `stored`, whose least accurate part is of `level`, after so many `retries`. A probe that
    /// rode on the job has given `sighting`.
    pub fn check(
        &mut self,
        runs: &mut Runs<'_, '_>,
        stored: &Computation<'_>,
        level: usize,
        retries: u32,
        mut sighting: Option<Sighting>,
    ) -> Result<Verdict> {
        // If all of it was computed in `f64`, measuring would show nothing.
        let is_wide = self.ladder.is_wide(level);
        let norm = runs.output_norm(stored)?;
        // No bound can help such a result, so the operands are not read for one.
        if !norm.is_finite() {
            return Ok(Verdict::of(norm, f64::INFINITY, f64::INFINITY));
        }
        if sighting.is_none() && retries == 0 && !is_wide {
            sighting = self.glance(runs, stored, level, norm)?;
        }
        if let Some(Sighting { error, margin }) = sighting {
            let verdict = Verdict::of(norm, error, margin * error);
            if verdict.meets(self.tolerance) {
                let verdict = self.with_rounding(runs, verdict)?;
                if verdict.meets(self.tolerance) {
                    return Ok(verdict);
                }
            }
        }
        let verdict = if is_wide {
            let len = stored.shape().iter().product::<usize>() as f64;
            let is_stored_exactly =
                stored.dtype().is_exact() && !self.ladder.expected.reference.truncates;
            let error =
                if is_stored_exactly { 0.0 } else { storage_error(stored.dtype(), norm, len) };
            Verdict::of(norm, error, error)
        } else {
            self.measure(runs, stored, norm, retries)?
        };
        self.with_rounding(runs, verdict)
    }

    /// What a probe with few vectors shows, if `level` should be far within the tolerance.
    fn glance(
        &self,
        runs: &mut Runs<'_, '_>,
        stored: &Computation<'_>,
        level: usize,
        norm: f64,
    ) -> Result<Option<Sighting>> {
        let headroom = self.tolerance.allowed(norm) / norm / self.ladder.nominal_error(level);
        let (Some(axes), Some(glance)) =
            (self.ladder.probed_axes(), Glance::for_headroom(headroom))
        else {
            return Ok(None);
        };
        let probe = Probe::of_vectors(glance.vectors, stored.shape(), axes, GLANCE_SEED)?;
        let error = self.residual(runs, &probe, stored, norm, None)?.error;
        Ok(Some(Sighting { error, margin: glance.margin }))
    }

    /// `verdict` with the rounding in `f64` allowed for.
    fn with_rounding(&mut self, runs: &mut Runs<'_, '_>, mut verdict: Verdict) -> Result<Verdict> {
        let norm = verdict.norm;
        let allowed = self.tolerance.allowed(norm);
        // If the measured part fails alone, what matters is whether a better result would have room.
        let room = if verdict.bound <= allowed { allowed - verdict.bound } else { allowed / 2.0 };
        let rounding = self.rounding(runs, room, norm)?;
        verdict.has_room = rounding < allowed;
        if rounding == 0.0 && self.magnitude(runs)? == 0.0 {
            // Nothing but zeros can come of nothing but zeros, so the whole result is its error.
            verdict.estimate = norm;
            verdict.bound = norm;
        } else {
            verdict.estimate += rounding;
            verdict.bound += rounding;
        }
        Ok(verdict)
    }

    /// The measured part of the error of `stored`, whose norm is `norm`.
    fn measure(
        &self,
        runs: &mut Runs<'_, '_>,
        stored: &Computation<'_>,
        norm: f64,
        retries: u32,
    ) -> Result<Verdict> {
        let exact = &self.ladder.expected.exact;
        let Some(axes) = self.ladder.probed_axes() else {
            let error = runs.norm(&derived::difference(exact, stored)?)?;
            return Ok(Verdict::of(norm, error, error));
        };
        // What is computed again depends on the last probe, so only a fresh one proves anything.
        let probe = Probe::new(stored.shape(), axes, MAGNITUDE_SEED + 1 + retries)?;
        let residual = self.residual(runs, &probe, stored, norm, self.ladder.strip_axis)?;
        let verdict = Verdict::of(norm, residual.error, MARGIN * residual.error);
        Ok(Verdict { squares: residual.squares, ..verdict })
    }

    /// What `probe` shows of `stored`. It goes over every operand, and so measures their norms too.
    fn residual(
        &self,
        runs: &mut Runs<'_, '_>,
        probe: &Probe<'_>,
        stored: &Computation<'_>,
        norm: f64,
        kept: Option<usize>,
    ) -> Result<Residual> {
        let Expected { result, exact, .. } = &self.ladder.expected;
        let operands = if self.norm_bounds.is_none() { &result.arrays[..] } else { &[] };
        probe.residual(runs, exact, stored, norm, kept, operands)
    }

    /// The norm of the job's magnitude, or a bound on it. It is NaN if an operand is not finite.
    fn magnitude(&mut self, runs: &mut Runs<'_, '_>) -> Result<f64> {
        match self.settled_magnitude {
            Some(magnitude) => Ok(magnitude),
            None => Ok(self.norm_bounds(runs)?.magnitude()),
        }
    }

    /// How far rounding in `f64` may have moved a result of this `norm`, or its reference. The cheap
    /// bound from the operands' norms is tried first, and the magnitude computed if that is over `room`.
    fn rounding(&mut self, runs: &mut Runs<'_, '_>, room: f64, norm: f64) -> Result<f64> {
        let per_magnitude = self.ladder.rounding_per_magnitude(UNIT_ROUNDOFF);
        let roundings = self.ladder.roundings;
        if self.settled_magnitude.is_none() {
            if let Some(enclosed) =
                self.enclosed_rounding(runs)?.filter(|&enclosed| enclosed <= room)
            {
                return Ok(at_least_one_way(enclosed, roundings, norm));
            }
            let fits = per_magnitude * self.magnitude(runs)? <= room;
            if !fits {
                self.settle_magnitude(runs)?;
            }
        }
        let likely = per_magnitude * self.magnitude(runs)? + self.norm_bounds(runs)?.underflow();
        Ok(at_least_one_way(likely, roundings, norm))
    }

    /// The cheap bound for a job with more than sums and products.
    fn enclosed_rounding(&mut self, runs: &mut Runs<'_, '_>) -> Result<Option<f64>> {
        let Ladder { expected, roundings, .. } = self.ladder;
        if expected.reference.is_linear {
            return Ok(None);
        }
        let enclosing =
            Enclosing { graph: &expected.result.graph, rungs: Rungs::WIDE, has_probes: false };
        let mut evidence = enclosing.no_evidence(*roundings);
        evidence.note_norms(self.norm_bounds(runs)?);
        Ok(Some(enclosing.error(&evidence)))
    }

    /// Computes the norm of the magnitude, with a probe if the job has one.
    fn settle_magnitude(&mut self, runs: &mut Runs<'_, '_>) -> Result<()> {
        let magnitude = self.ladder.expected.magnitude();
        let measured = match self.ladder.probed_axes() {
            Some(axes) => Probe::new(magnitude.shape(), axes, MAGNITUDE_SEED)
                .and_then(|probe| probe.norm(runs, &magnitude)),
            None => runs.norm(&magnitude),
        };
        self.settled_magnitude = Some(match measured {
            Ok(norm) => norm,
            // The result is there, and must not be lost for want of room to sharpen its bound.
            Err(error) if error.kind() == ErrorKind::Memory => self.magnitude(runs)?,
            Err(error) => return Err(error),
        });
        Ok(())
    }
}
