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
use super::ladder::Ladder;
use super::probe::{Glance, MARGIN, Probe, Sighting};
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
    norm_bounds: NormBounds<'a>,
    /// What may have vanished on the way.
    underflow: f64,
    /// The norm of the job's magnitude, or a bound on it. It is NaN if an operand is not finite.
    magnitude: f64,
    /// Whether `magnitude` is as sharp as it will get.
    is_magnitude_settled: bool,
}

impl<'a> Checker<'a> {
    /// Measures the operands. `magnitude` is the norm of the job's magnitude, if that has been computed.
    pub fn new(
        runs: &mut Runs<'_, '_>,
        ladder: &'a Ladder<'a>,
        tolerance: Tolerance,
        magnitude: Option<f64>,
    ) -> Result<Self> {
        let norm_bounds = ladder.expected.norm_bounds(runs)?;
        let is_magnitude_settled = magnitude.is_some();
        let magnitude = magnitude.unwrap_or_else(|| norm_bounds.magnitude());
        let underflow = norm_bounds.underflow();
        Ok(Self { ladder, tolerance, norm_bounds, underflow, magnitude, is_magnitude_settled })
    }

    /// Whether an operand has a NaN or an infinity.
    pub fn has_non_finite_operand(&self) -> bool {
        self.magnitude.is_nan()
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
        let verdict = if is_wide || !norm.is_finite() {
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
        let error = probe.residual(runs, &self.ladder.expected.exact, stored, norm, None)?.error;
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
        if rounding == 0.0 && self.magnitude == 0.0 {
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
        let residual = probe.residual(runs, exact, stored, norm, self.ladder.strip_axis)?;
        let verdict = Verdict::of(norm, residual.error, MARGIN * residual.error);
        Ok(Verdict { squares: residual.squares, ..verdict })
    }

    /// How far rounding in `f64` may have moved a result of this `norm`, or its reference. The cheap
    /// bound from the operands' norms is tried first, and the magnitude computed if that is over `room`.
    fn rounding(&mut self, runs: &mut Runs<'_, '_>, room: f64, norm: f64) -> Result<f64> {
        let per_magnitude = self.ladder.rounding_per_magnitude(UNIT_ROUNDOFF);
        let roundings = self.ladder.roundings;
        if !self.is_magnitude_settled {
            if let Some(enclosed) = self.enclosed_rounding().filter(|&enclosed| enclosed <= room) {
                return Ok(at_least_one_way(enclosed, roundings, norm));
            }
            let fits = per_magnitude * self.magnitude <= room;
            if !fits {
                self.settle_magnitude(runs)?;
            }
        }
        Ok(at_least_one_way(per_magnitude * self.magnitude + self.underflow, roundings, norm))
    }

    /// The cheap bound for a job with more than sums and products.
    fn enclosed_rounding(&self) -> Option<f64> {
        let expected = &self.ladder.expected;
        (!expected.reference.is_linear).then(|| {
            let enclosing =
                Enclosing { graph: &expected.result.graph, rungs: Rungs::WIDE, has_probes: false };
            let mut evidence = enclosing.no_evidence(self.ladder.roundings);
            evidence.note_norms(&self.norm_bounds);
            enclosing.error(&evidence)
        })
    }

    /// Computes the norm of the magnitude, with a probe if the job has one.
    fn settle_magnitude(&mut self, runs: &mut Runs<'_, '_>) -> Result<()> {
        let magnitude = self.ladder.expected.magnitude();
        let measured = match self.ladder.probed_axes() {
            Some(axes) => Probe::new(magnitude.shape(), axes, MAGNITUDE_SEED)
                .and_then(|probe| probe.norm(runs, &magnitude)),
            None => runs.norm(&magnitude),
        };
        match measured {
            Ok(norm) => self.magnitude = norm,
            // The result is there, and must not be lost for want of room to sharpen its bound.
            Err(error) if error.kind() == ErrorKind::Memory => {}
            Err(error) => return Err(error),
        }
        self.is_magnitude_settled = true;
        Ok(())
    }
}
