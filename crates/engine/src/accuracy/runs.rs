//! The runs that one job with a tolerance is made of. They share its budget, threads and report.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use einstream_plan::Rungs;
use einstream_plan::rewrite::NormRead;
use einstream_runtime::{Measured, Norms, Output, SourceNorm, Survey};
use einstream_store::Sink;
use einstream_tensor::{
    Allocation, ArrayInfo, Binary, DType, Layout, Medium, Region, Result, ViewMut, checked_bytes,
};

use super::derived;
use super::output::{Window, lend};
use crate::array::Array;
use crate::computation::Computation;
use crate::report::{self, Report, Step};
use crate::session::{BoundPlan, Monitor, OutputSpec, Platform, Session};

/// A norm under this may have lost elements whose squares vanish, as those under 1e-162 do.
const LEAST_PLAIN_NORM: f64 = 1e-130;

/// The norms whose squares have neither vanished nor overflowed.
pub const PLAIN_NORMS: Range<f64> = LEAST_PLAIN_NORM..f64::INFINITY;

/// The power of two by which elements are scaled if their squares vanish or overflow. It brings both
/// ends of the range of `f64` to where squares fit, and it rounds nothing.
const NORM_RESCALING_EXPONENT: i32 = 600;

/// Room for the few numbers that a check holds, and for the scalings that it adds to a graph.
pub const SPARE_BYTES: usize = 64 << 10;

/// Plans computations under one job's budget.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub session: &'a Session,
    pub platform: &'a Platform,
    /// The part of the budget that is taken already.
    pub reserved_bytes: usize,
}

impl Planner<'_> {
    /// The part of the budget that is not reserved.
    pub fn free_bytes(self) -> usize {
        self.platform.basis.budget_bytes.saturating_sub(self.reserved_bytes)
    }

    /// The same planner with `bytes` less of the budget.
    pub fn holding(self, bytes: usize) -> Self {
        Self { reserved_bytes: self.reserved_bytes + bytes, ..self }
    }

    pub fn plan<'c>(
        self,
        computation: &Computation<'c>,
        output: &ArrayInfo,
        rungs: Rungs,
    ) -> Result<BoundPlan<'c>> {
        let reserved_bytes = self.reserved_bytes;
        let output = OutputSpec { reserved_bytes, ..OutputSpec::new(output.clone()) };
        self.session.plan(self.platform, computation, output, rungs)
    }

    /// The plan for a `computation` that has side results, which go to memory of these `layouts`.
    pub fn plan_with_sides<'c>(
        self,
        computation: &Computation<'c>,
        output: &ArrayInfo,
        layouts: &[Layout],
        rungs: Rungs,
    ) -> Result<BoundPlan<'c>> {
        let in_memory = |layout: &Layout| ArrayInfo::strided(layout.clone(), Medium::Memory);
        let output = OutputSpec {
            reserved_bytes: self.reserved_bytes,
            side_outputs: layouts.iter().map(in_memory).collect(),
            ..OutputSpec::new(output.clone())
        };
        self.session.plan(self.platform, computation, output, rungs)
    }

    /// The predicted time, which is infinite if there is no plan.
    pub fn seconds(self, computation: &Computation<'_>, output: &ArrayInfo, rungs: Rungs) -> f64 {
        match self.plan(computation, output, rungs) {
            Ok(bound) => bound.plan.totals.seconds,
            Err(_) => f64::INFINITY,
        }
    }
}

/// Memory for the result of `computation` in double precision.
pub fn wide_memory(computation: &Computation<'_>) -> ArrayInfo {
    let dtype = DType::promote([computation.dtype(), DType::F64]);
    ArrayInfo::strided(Layout::row_major(dtype, computation.shape()), Medium::Memory)
}

/// Runs computations for one job, and adds up what they cost.
pub struct Runs<'a, 'm> {
    pub planner: Planner<'a>,
    output_folder: Option<&'a Path>,
    monitor: &'a mut Monitor<'m>,
    /// What the runs have cost so far.
    pub report: Report,
    /// The norms that the run of the result measured on its way. Those that may be wrong are
    /// left out, and so is the output's once that is written again.
    pub norms: Norms,
    /// By source: the norms that a survey has found, which no run need measure.
    surveyed_norms: BTreeMap<usize, SourceNorm>,
}

impl<'a, 'm> Runs<'a, 'm> {
    /// Runs on the platform, and under the budget, of `bound`.
    pub fn new(
        session: &'a Session,
        bound: &'a BoundPlan<'_>,
        output_folder: Option<&'a Path>,
        monitor: &'a mut Monitor<'m>,
    ) -> Self {
        let reserved_bytes = bound.output.reserved_bytes;
        let planner = Planner { session, platform: &bound.platform, reserved_bytes };
        // Progress stands still until the result itself is computed.
        monitor.held_share = Some(0.0);
        Self {
            planner,
            output_folder,
            monitor,
            report: Report::new(),
            norms: Norms::default(),
            surveyed_norms: BTreeMap::new(),
        }
    }

    /// Notes the `norms` of whole sources, by number.
    pub fn know_norms(&mut self, norms: BTreeMap<usize, f64>) {
        self.surveyed_norms =
            norms.into_iter().map(|(number, norm)| (number, SourceNorm::whole(norm))).collect();
        self.norms.sources.clone_from(&self.surveyed_norms);
    }

    /// By source: what `norm_of` makes of what the run of the result has measured.
    pub fn norms_read(&self, norm_of: fn(&SourceNorm) -> f64) -> BTreeMap<usize, NormRead> {
        let read = |found: &SourceNorm| NormRead {
            norm: norm_of(found),
            has_like_parts: found.has_like_parts(),
            part_len: found.load_len,
        };
        self.norms.sources.iter().map(|(&number, found)| (number, read(found))).collect()
    }

    /// The norms that `measure` finds with a survey under the job's budget.
    pub fn survey(
        &mut self,
        measure: impl FnOnce(&mut Survey<'_>) -> Result<Measured>,
    ) -> Result<Vec<f64>> {
        let Measured { norms, bytes_read, peak_bytes } = measure(&mut Survey {
            scheduler: &self.planner.platform.scheduler,
            threads: self.planner.platform.basis.machine.threads,
            budget_bytes: self.planner.free_bytes(),
            goes_on: &mut || self.monitor.tell(0.0).is_continue(),
        })?;
        self.report.bytes_read += bytes_read;
        self.report.peak_memory =
            self.report.peak_memory.max((self.planner.reserved_bytes + peak_bytes) as u64);
        Ok(norms)
    }

    /// Forgets what was measured, for a retry by another way.
    pub fn start_over(&mut self) {
        self.norms = Norms { sources: self.surveyed_norms.clone(), ..Norms::default() };
        self.report.retries += 1;
    }

    /// Runs `body` with `bytes` less of the budget.
    pub fn holding<T>(
        &mut self,
        bytes: usize,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = self.planner;
        self.planner = before.holding(bytes);
        let outcome = body(self);
        self.planner = before;
        outcome
    }

    /// Runs `bound`, adds its costs to the job's, and returns its own report.
    fn run(
        &mut self,
        bound: &BoundPlan<'_>,
        output: Output<'_>,
        sides: Vec<ViewMut<'_>>,
    ) -> Result<Report> {
        let session = self.planner.session;
        let run = session.run_with_sides(bound, output, sides, self.output_folder, self.monitor)?;
        self.report.flops += run.flops;
        self.report.bytes_read += run.bytes_read;
        self.report.bytes_written += run.bytes_written;
        self.report.tiles_skipped += run.tiles_skipped;
        self.report.tiles_reused += run.tiles_reused;
        self.report.wait_seconds += run.wait_seconds;
        self.report.peak_memory = self.report.peak_memory.max(run.peak_memory);
        Ok(run)
    }
}

/// Runs into the job's output. Each returns the steps that it ran.
impl Runs<'_, '_> {
    /// Computes the whole result of `job` for the first time, which is what progress is shown of.
    pub fn compute_result(
        &mut self,
        job: &BoundPlan<'_>,
        rungs: Rungs,
        output: &mut Output<'_>,
    ) -> Result<Vec<Step>> {
        let bound = self.planner.plan(&job.computation, &job.output.info, rungs)?;
        self.run_result(&bound, output, Vec::new(), true)
    }

    /// The same by the plan `bound`, whose side results go to `sides`. Only if it `measures_sources` are their norms known
    /// afterwards.
    pub fn run_result(
        &mut self,
        bound: &BoundPlan<'_>,
        output: &mut Output<'_>,
        sides: Vec<ViewMut<'_>>,
        measures_sources: bool,
    ) -> Result<Vec<Step>> {
        // Progress does not begin again if another way to the result has failed.
        if self.report.retries == 0 {
            self.monitor.held_share = None;
        }
        self.monitor.norms =
            Some(Norms { wanted_sources: (!measures_sources).then(Vec::new), ..Norms::default() });
        let run = self.run(bound, lend(output), sides);
        let mut norms = self.monitor.norms.take().unwrap_or_default();
        let run = run?;
        // A run that resumes has not seen everything.
        let is_in_range = |norm: &f64| run.tiles_reused == 0 && PLAIN_NORMS.contains(norm);
        norms.sources.retain(|_, found| is_in_range(&found.norm));
        norms.sources.extend(&self.surveyed_norms);
        let output = norms.output.filter(|norm| norm.is_nan() || is_in_range(norm));
        self.norms = Norms { output, ..norms };
        self.monitor.held_share = Some(1.0);
        let steps =
            report::measured_steps(&bound.plan, &run).into_iter().zip(bound.plan.steps_of_result());
        Ok(steps.filter_map(|(step, is_of_result)| is_of_result.then_some(step)).collect())
    }

    /// Computes the box `region` of `result` again. The journal does not hear of it.
    pub fn recompute(
        &mut self,
        result: &Computation<'_>,
        region: &Region,
        rungs: Rungs,
        output: &mut Output<'_>,
    ) -> Result<Vec<Step>> {
        self.norms.output = None;
        let window;
        let (info, output) = match output {
            Output::Memory(view) => {
                let part = view.slice(region);
                (ArrayInfo::strided(part.layout.clone(), Medium::Memory), Output::Memory(part))
            }
            &mut Output::Sink(sink, _) => {
                window = Window::new(sink, region);
                (window.info().clone(), Output::Sink(&window, None))
            }
        };
        let bound = self.planner.plan(&derived::slice(result, region)?, &info, rungs)?;
        let run = self.run(&bound, output, Vec::new())?;
        Ok(report::measured_steps(&bound.plan, &run))
    }
}

/// Runs with small results, into memory.
impl Runs<'_, '_> {
    /// The result of `small` as an array: in double precision if `rungs` are, and else in its own type.
    pub fn computed(
        &mut self,
        small: &Computation<'_>,
        rungs: Rungs,
    ) -> Result<Computation<'static>> {
        let dtype = if rungs.is_wide { wide_memory(small).dtype } else { small.dtype() };
        let bytes = self.bytes_of(small, dtype, rungs)?;
        Ok(derived::of_array(Array::from_bytes(bytes, Layout::row_major(dtype, small.shape()))?))
    }

    /// The elements of `small`, which are real.
    pub fn values(&mut self, small: &Computation<'_>) -> Result<Vec<f64>> {
        let bytes = self.bytes_of(small, DType::F64, Rungs::WIDE)?;
        Ok(bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect())
    }

    /// The same. Of the job's `operands`, by number, those that it reads whole have their norms noted.
    pub fn values_measuring(
        &mut self,
        small: &Computation<'_>,
        operands: &[Array<'_>],
    ) -> Result<Vec<f64>> {
        // By source of `small`: the numbers of the unmeasured operands that it is.
        let unmeasured = |array: &Array<'_>| -> Vec<usize> {
            let is_wanted = |number: &usize| {
                operands[*number].is(array) && !self.norms.sources.contains_key(number)
            };
            (0..operands.len()).filter(is_wanted).collect()
        };
        let numbers: Vec<Vec<usize>> = small.arrays.iter().map(unmeasured).collect();
        let wanted = (0..numbers.len()).filter(|&source| !numbers[source].is_empty());
        self.monitor.norms =
            Some(Norms { wanted_sources: Some(wanted.collect()), ..Norms::default() });
        let values = self.values(small);
        for (source, found) in self.monitor.norms.take().unwrap_or_default().sources {
            if found.is_whole && PLAIN_NORMS.contains(&found.norm) {
                self.norms.sources.extend(numbers[source].iter().map(|&number| (number, found)));
            }
        }
        values
    }

    /// The norm of the job's result, which is `stored`. It takes a pass only if no run has measured it.
    pub fn output_norm(&mut self, stored: &Computation<'_>) -> Result<f64> {
        let norm = match self.norms.output {
            Some(norm) => norm,
            None => self.norm(stored)?,
        };
        self.norms.output = Some(norm);
        Ok(norm)
    }

    /// The Frobenius norm, also where squares would overflow or vanish.
    pub fn norm(&mut self, x: &Computation<'_>) -> Result<f64> {
        let x = derived::widened(x);
        let plain = self.values(&derived::norm(&x)?)?[0];
        let gain = if plain < LEAST_PLAIN_NORM {
            2f64.powi(NORM_RESCALING_EXPONENT)
        } else if plain == f64::INFINITY {
            2f64.powi(-NORM_RESCALING_EXPONENT)
        } else {
            return Ok(plain);
        };
        let scaled = derived::with_number(&x, Binary::Multiply, gain)?;
        Ok(self.values(&derived::norm(&scaled)?)?[0] / gain)
    }

    /// The elements of `small` as `dtype`, in row-major order.
    fn bytes_of(
        &mut self,
        small: &Computation<'_>,
        dtype: DType,
        rungs: Rungs,
    ) -> Result<Allocation> {
        let layout = Layout::row_major(dtype, small.shape());
        let mut bytes = Allocation::new(checked_bytes(dtype, small.shape())?)?;
        let info = ArrayInfo::strided(layout.clone(), Medium::Memory);
        let bound = self.planner.holding(bytes.len()).plan(small, &info, rungs)?;
        self.run(&bound, Output::Memory(ViewMut { bytes: &mut bytes, layout }), Vec::new())?;
        Ok(bytes)
    }
}
