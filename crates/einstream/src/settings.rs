//! The options that say how a job is done, and the way from them to the planner and the runtime.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use einstream_backend::{Choice, Scheduler};
use einstream_plan::{Interrupt, Machine, Request, Rungs};
use einstream_runtime::{Event, Job, Output, Timeline};
use einstream_store::{Source, check_space};
use einstream_tensor::{ArrayInfo, Dims};

use crate::accuracy::{self, Ladder, Tolerance};
use crate::config::{self, MAX_THREADS};
use crate::resume::Basis;
use crate::tensor::file::check_unchanged;
use crate::tuning::{Observation, Tuning};
use crate::{DType, Error, ErrorKind, Precision, Report, Result, Tensor, backend, cache, report};

#[derive(Default)]
pub(crate) struct Settings<'a> {
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    pub backend: Option<String>,
    pub rebalance: Option<bool>,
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
    /// What to use in place of the stored tuning.
    pub tuning: Option<Tuning>,
    pub timeline: Option<Arc<Timeline>>,
    pub interrupt: Interrupt,
    pub progress: Option<Box<dyn FnMut(f64) -> ControlFlow<()> + Send + 'a>>,
}

/// What all the runs of one job are planned for, and computed on.
#[derive(Clone)]
pub(crate) struct Platform {
    pub basis: Basis,
    pub backend: Arc<Scheduler>,
}

/// Stages, and what they run on.
pub(crate) struct Planned<'a> {
    pub stages: Arc<einstream_plan::Plan>,
    pub platform: Platform,
    pub sources: Vec<Tensor<'a>>,
    pub result: Tensor<'a>,
    pub output: ArrayInfo,
    pub reserved_bytes: usize,
    pub reads_output: bool,
    /// With a tolerance, what else may be run than these stages.
    pub ladder: Option<Ladder<'a>>,
}

/// Plans a job under `budget_bytes` with `attempt`. A job may be several plans, of which the first to be
/// refused is not the largest. So the budget that a refusal names is tried before it is passed on.
pub(crate) fn within_budget<T>(
    budget_bytes: usize,
    mut attempt: impl FnMut(usize) -> Result<T>,
) -> Result<T> {
    const MAX_TRIES: usize = 24;
    let mut refusal = match attempt(budget_bytes) {
        Err(error) if error.least_budget().is_some() => error,
        outcome => return outcome,
    };
    for _ in 0..MAX_TRIES {
        let Some(tried) = refusal.least_budget() else { break };
        match attempt(tried) {
            Err(error) if error.least_budget() > Some(tried) => refusal = error,
            Err(error) if error.least_budget().is_some() => {
                refusal = Error::over_budget(budget_bytes, 1.25 * tried as f64, "");
            }
            Err(error) if error.kind() == ErrorKind::Stopped => return Err(error),
            _ => break,
        }
    }
    Err(refusal.settled(budget_bytes))
}

impl Settings<'_> {
    /// Fills in what the job has left to the configuration, but for accuracy.
    pub fn complete(&mut self) -> Result<()> {
        let config = &config::current()?.values;
        self.memory.get_or_insert(config.memory);
        self.scratch = self.scratch.take().or_else(|| config.scratch.clone());
        Ok(())
    }

    /// The budget of settings that are [complete](Self::complete).
    pub fn budget_bytes(&self) -> usize {
        self.memory.unwrap_or_default()
    }

    pub fn threads(&self) -> Result<usize> {
        let threads = self.threads.unwrap_or(config::current()?.values.threads);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::request(format!(
                "--threads must be from 1 to {MAX_THREADS}, not {threads}"
            )));
        }
        Ok(threads)
    }

    /// The back ends for arithmetic in `dtype`: those called `names`, or else as the options say.
    pub fn scheduler(&self, names: Option<&str>, dtype: DType) -> Result<Scheduler> {
        let config = &config::current()?.values;
        backend::registry(config).select(&Choice {
            names: names.or(self.backend.as_deref()).or(config.backend.as_deref()),
            dtype: dtype.arithmetic(),
            threads: self.threads()?,
            spare_bytes: self.memory.unwrap_or(config.memory) / 2,
            rebalance: self.rebalance.unwrap_or(config.rebalance),
        })
    }

    fn fresh_basis(&self, backend: &Scheduler, budget_bytes: usize) -> Result<Basis> {
        let (name, members) = (backend.name(), backend.members().iter());
        let tuning = self.tuning_of(&name);
        let is_named = self.threads.is_some() || config::current()?.is_set("threads");
        let threads =
            self.threads()?.min(tuning.knobs.threads.filter(|_| !is_named).unwrap_or(usize::MAX));
        let rate = |precision: Precision| -> f64 {
            members.clone().map(|own| own.flops_per_second(threads) * own.speedup(precision)).sum()
        };
        let workspaces = members.clone().map(|own| own.workspace_bytes(threads));
        let machine = Machine {
            flops_per_second: (rate(Precision::F64) / threads as f64) as u64,
            rung_percents: Precision::ALL
                .map(|rung| (100.0 * rate(rung) / rate(Precision::F64)).round() as u16),
            min_workspace_bytes: workspaces.clone().map(|own| own[0]).max().unwrap_or_default(),
            ideal_workspace_bytes: workspaces.map(|own| own[1]).sum(),
            ..Machine::typical(threads)
        };
        Ok(Basis { budget_bytes, machine: tuning.applied_to(machine), backend: name })
    }

    fn tuning_of(&self, backend: &str) -> Tuning {
        self.tuning.clone().unwrap_or_else(|| Tuning::load(backend))
    }

    /// What a run of `planned` that took `seconds` says of the machine.
    pub fn observation(&self, planned: &Planned<'_>, seconds: f64) -> Observation {
        let backend = &planned.platform.basis.backend;
        Observation::new(backend, &self.tuning_of(backend), &planned.stages, seconds)
    }

    /// Keeps that for `tune`, unless the time went into something that the model does not know of.
    pub fn record(&self, planned: &Planned<'_>, report: &Report) {
        let is_known =
            |source: &Tensor<'_>| source.location().is_some() || source.memory().is_some();
        let is_plain = planned.ladder.is_none()
            && self.tuning.is_none()
            && report.tiles_reused + report.tiles_skipped == 0;
        if Observation::is_telling(report.seconds)
            && is_plain
            && planned.sources.iter().all(is_known)
        {
            self.observation(planned, report.seconds).record();
        }
    }

    /// Plans computing `result` into `output`, which takes `reserved_bytes` of the budget.
    pub fn plan<'t>(
        &self,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
    ) -> Result<Planned<'t>> {
        within_budget(self.budget_bytes(), |budget_bytes| {
            self.plan_under(budget_bytes, result, output.clone(), reserved_bytes)
        })
    }

    /// The same under `budget_bytes`. The budget that its refusal names may not be enough.
    pub fn plan_under<'t>(
        &self,
        budget_bytes: usize,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
    ) -> Result<Planned<'t>> {
        let (basis, backend) = match &self.basis {
            Some(basis) => {
                let backend = self.scheduler(Some(&basis.backend), result.dtype());
                (basis.clone(), backend.map_err(|error| error.within("cannot resume here"))?)
            }
            None => {
                let backend = self.scheduler(None, result.dtype())?;
                (self.fresh_basis(&backend, budget_bytes)?, backend)
            }
        };
        let platform = Platform { basis, backend: Arc::new(backend) };
        let (reserved_bytes, plain) = (
            reserved_bytes + self.reserved_bytes,
            self.precision.map_or_else(Rungs::default, Rungs::forced),
        );
        let Some(tolerance) = self.tolerance.map(Tolerance::check).transpose()? else {
            return self.plan_on(&platform, result, output, reserved_bytes, plain);
        };
        let ladder = Ladder::new(self, &platform, result, (&output, reserved_bytes))?;
        let likely = self.plan_on(
            &platform,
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
        platform: &Platform,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
        mut rungs: Rungs,
    ) -> Result<Planned<'t>> {
        let basis = &platform.basis;
        let ((graph, sources), mut machine) = (result.graph(), basis.machine.clone());
        if rungs.products.is_some() {
            machine.min_workspace_bytes = einstream_backend::MIN_REDUCED_WORKSPACE_BYTES;
        }
        rungs.has_tolerance = self.tolerance.is_some();
        // Headers are read one after the other.
        let header_bytes =
            sources.iter().filter_map(|source| Some(source.file()?.header_bytes)).max();
        let request = Request {
            graph,
            output: output.clone(),
            budget_bytes: basis.budget_bytes,
            reserved_bytes: reserved_bytes + header_bytes.unwrap_or(0),
            machine,
            rungs,
        };
        let stages = cache::plan(request, &self.interrupt)?;
        let (platform, result, reads_output) =
            (platform.clone(), result.clone(), self.reads_output);
        Ok(Planned {
            stages,
            platform,
            sources,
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
        let is_in_memory = matches!(output, Output::Memory(_));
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
                Event::Computed { step, flops, seconds } => {
                    report.flops += flops;
                    report.step_seconds.resize(report.step_seconds.len().max(step + 1), 0.0);
                    report.step_seconds[step] += seconds;
                }
                Event::Waited(seconds) => report.wait_seconds += seconds,
                Event::Skipped(count) => {
                    report.tiles_skipped = report.tiles_skipped.saturating_add(count)
                }
                Event::Reused(units) => report.tiles_reused += units,
                Event::PeakMemory(bytes) => report.peak_memory = bytes as u64,
            }
            ControlFlow::Continue(())
        };
        let sources: Dims<&dyn Source> =
            planned.sources.iter().filter_map(Tensor::source).collect();
        let (plan, backend) = (&*planned.stages, &*planned.platform.backend);
        check_unchanged(&planned.sources, false)?;
        let outcome = einstream_runtime::run(Job {
            plan,
            sources: &sources,
            output,
            backend,
            scratch,
            observer,
            timeline: self.timeline.as_deref(),
        });
        sources.iter().for_each(|source| source.rest());
        // A file that changes under a read may well look damaged.
        let has_failed = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Stopped);
        if outcome.is_ok() || has_failed {
            check_unchanged(&planned.sources, has_failed)?;
        }
        outcome?;
        report.seconds = start.elapsed().as_secs_f64();
        // The time for a file is known only when it is synced.
        if is_in_memory {
            self.record(planned, &report);
        }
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
        report.steps = report::steps(&planned.stages, Some(&report.step_seconds));
        Ok(report)
    }
}
