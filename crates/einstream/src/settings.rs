//! The options that say how a job is done, and the way from them to the planner and the runtime.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use einstream_backend::Backend;
use einstream_plan::{Machine, Request, Rungs};
use einstream_runtime::{Event, Job, Output};
use einstream_store::{Source, check_space};
use einstream_tensor::{ArrayInfo, Dims};

use crate::accuracy::{self, Ladder, Tolerance};
use crate::resume::Basis;
use crate::{Error, Precision, Report, Result, Tensor, cache, limits, report};

/// Far above any machine, and low enough that nothing sized by it overflows.
const MAX_THREADS: usize = 4096;

#[derive(Default)]
pub(crate) struct Settings<'a> {
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    pub backend: Option<String>,
    pub scratch: Option<PathBuf>,
    pub resume: bool,
    pub precision: Option<Precision>,
    pub tolerance: Option<Tolerance>,
    /// Whether the output is memory that the job also reads.
    pub reads_output: bool,
    /// The share that progress stays at, during a run that only serves another.
    pub held_share: Option<f64>,
    /// The part of the budget that the caller holds.
    pub reserved_bytes: usize,
    /// What the run that is resumed was planned from, which overrides the options.
    pub basis: Option<Basis>,
    pub progress: Option<Box<dyn FnMut(f64) -> ControlFlow<()> + Send + 'a>>,
}

/// Stages, and what they run on.
pub(crate) struct Planned<'a> {
    pub stages: Arc<einstream_plan::Plan>,
    pub backend: Arc<dyn Backend>,
    pub sources: Vec<Tensor<'a>>,
    pub basis: Basis,
    pub result: Tensor<'a>,
    pub output: ArrayInfo,
    pub reserved_bytes: usize,
    pub reads_output: bool,
    /// With a tolerance, what else may be run than these stages.
    pub ladder: Option<Ladder>,
}

impl Settings<'_> {
    pub fn budget_bytes(&self) -> usize {
        self.memory.unwrap_or_else(limits::default_memory)
    }

    pub fn threads(&self) -> Result<usize> {
        let threads = self.threads.unwrap_or_else(|| limits::default_threads().min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::request(format!(
                "--threads must be from 1 to {MAX_THREADS}, not {threads}"
            )));
        }
        Ok(threads)
    }

    fn fresh_basis(&self, backend: &dyn Backend) -> Result<Basis> {
        let threads = self.threads()?;
        let machine = Machine {
            flops_per_second: backend.flops_per_second() as u64,
            rung_percents: Precision::ALL
                .map(|precision| (100.0 * backend.speedup(precision)) as u16),
            min_workspace_bytes: einstream_backend::MIN_WORKSPACE_BYTES,
            ideal_workspace_bytes: einstream_backend::ideal_workspace_bytes(threads),
            ..Machine::typical(threads)
        };
        Ok(Basis { budget_bytes: self.budget_bytes(), machine, backend: backend.name().into() })
    }

    /// Plans computing `result` into `output`, which takes `reserved_bytes` of the budget.
    pub fn plan<'t>(
        &self,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
    ) -> Result<Planned<'t>> {
        let fresh = || self.fresh_basis(&*einstream_backend::select(self.backend.as_deref())?);
        let basis = self.basis.clone().map_or_else(fresh, Ok)?;
        let (reserved_bytes, plain) = (
            reserved_bytes + self.reserved_bytes,
            self.precision.map_or_else(Rungs::default, Rungs::forced),
        );
        let Some(tolerance) = self.tolerance.map(Tolerance::check).transpose()? else {
            return self.plan_on(&basis, result, output, reserved_bytes, plain);
        };
        accuracy::check_budget(self, &basis, result, (&output, reserved_bytes))?;
        let ladder = Ladder::new(
            self,
            &self.plan_on(&basis, result, output.clone(), reserved_bytes, Rungs::WIDE)?,
        )?;
        let likely = self.plan_on(
            &basis,
            result,
            output,
            reserved_bytes,
            ladder.rungs[ladder.nominal(tolerance.rtol)],
        )?;
        Ok(Planned { ladder: Some(ladder), ..likely })
    }

    /// Plans one run on `rungs`.
    pub fn plan_on<'t>(
        &self,
        basis: &Basis,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
        rungs: Rungs,
    ) -> Result<Planned<'t>> {
        let backend = einstream_backend::select(Some(&basis.backend))
            .map_err(|error| error.within("cannot resume here"))?;
        let ((graph, sources), mut machine) = (result.graph(), basis.machine.clone());
        if rungs.products.is_some() {
            machine.min_workspace_bytes = einstream_backend::MIN_REDUCED_WORKSPACE_BYTES;
        }
        let budget_bytes = basis.budget_bytes;
        let stages = cache::plan(Request {
            graph,
            output: output.clone(),
            budget_bytes,
            reserved_bytes,
            machine,
            rungs,
        })?;
        let (basis, result, reads_output) = (basis.clone(), result.clone(), self.reads_output);
        Ok(Planned {
            stages,
            backend,
            sources,
            basis,
            result,
            output,
            reserved_bytes,
            reads_output,
            ladder: None,
        })
    }

    /// The folder for scratch, checked for room. `folder` is the output's.
    pub fn scratch_folder(&self, planned: &Planned<'_>, folder: Option<&Path>) -> Result<PathBuf> {
        let bytes = planned.stages.scratch_bytes;
        if bytes == 0.0 && self.scratch.is_none() {
            return Ok(PathBuf::new());
        }
        let folder =
            self.scratch.as_deref().or(folder).map_or_else(std::env::temp_dir, PathBuf::from);
        check_space(&folder, bytes, "scratch (see --scratch)")?;
        Ok(folder)
    }

    /// Runs the stages. The report has no steps yet: spelling them costs more than a small job.
    pub fn run_bare(
        &mut self,
        planned: &Planned<'_>,
        output: Output<'_>,
        folder: Option<&Path>,
    ) -> Result<Report> {
        let (start, mut report) = (Instant::now(), Report::new());
        let scratch = &self.scratch_folder(planned, folder)?;
        let observer = &mut |event| {
            match event {
                Event::Progress(share) => {
                    return self.progress.as_mut().map_or(ControlFlow::Continue(()), |hear| {
                        hear(self.held_share.unwrap_or(share))
                    });
                }
                Event::Read(bytes) => report.bytes_read += bytes,
                Event::Wrote(bytes) => report.bytes_written += bytes,
                Event::Computed(flops) => report.flops += flops,
                Event::Skipped => report.tiles_skipped += 1,
                Event::Reused(units) => report.tiles_reused += units,
                Event::PeakMemory(bytes) => report.peak_memory = bytes as u64,
            }
            ControlFlow::Continue(())
        };
        let sources: Dims<&dyn Source> =
            planned.sources.iter().filter_map(Tensor::source).collect();
        let (plan, backend) = (&*planned.stages, &*planned.backend);
        einstream_runtime::run(Job {
            plan,
            sources: &sources,
            output,
            backend,
            scratch,
            observer,
        })?;
        report.seconds = start.elapsed().as_secs_f64();
        Ok(report)
    }

    pub fn run(
        &mut self,
        planned: &Planned<'_>,
        output: Output<'_>,
        folder: Option<&Path>,
    ) -> Result<Report> {
        if let Some(climb) = planned.ladder.as_ref().zip(self.tolerance) {
            return accuracy::run(self, planned, climb, output, folder);
        }
        let mut report = self.run_bare(planned, output, folder)?;
        report::describe(&mut report, planned);
        report.steps = report::steps(&planned.stages);
        Ok(report)
    }
}
