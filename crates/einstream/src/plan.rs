//! A job that is planned, and running it.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use einstream_backend::Backend;
use einstream_plan::{ArrayId, Machine, Request};
use einstream_runtime::{Block, Event, Job, Output};
use einstream_store::{Destination, Source, check_space, folder_of};
use einstream_tensor::{
    ArrayInfo, Dims, Layout, ViewMut, checked_bytes, format_shape, format_size,
};

use crate::{Error, ErrorKind, Forecast, Report, Result, Tensor, cache, limits, report};

/// Far above any machine, and low enough that nothing sized by it overflows.
const MAX_THREADS: usize = 4096;

/// The options that say how, not what.
#[derive(Default)]
pub(crate) struct Settings<'a> {
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    pub backend: Option<String>,
    pub scratch: Option<PathBuf>,
    pub progress: Option<Box<dyn FnMut(f64) -> ControlFlow<()> + Send + 'a>>,
}

/// Stages, and what they run on.
pub(crate) struct Planned<'a> {
    pub stages: Arc<einstream_plan::Plan>,
    pub backend: Arc<dyn Backend>,
    sources: Vec<Tensor<'a>>,
}

impl Settings<'_> {
    pub fn budget_bytes(&self) -> usize {
        self.memory.unwrap_or_else(limits::default_memory)
    }

    /// Plans computing `result` into `output`, which takes `reserved_bytes` of the budget.
    pub fn plan<'t>(
        &self,
        result: &Tensor<'t>,
        output: ArrayInfo,
        reserved_bytes: usize,
    ) -> Result<Planned<'t>> {
        let backend = einstream_backend::select(self.backend.as_deref())?;
        let threads = self.threads.unwrap_or_else(|| limits::default_threads().min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::request(format!(
                "--threads must be from 1 to {MAX_THREADS}, not {threads}"
            )));
        }
        let machine = Machine {
            flops_per_second: backend.flops_per_second() as u64,
            min_workspace_bytes: einstream_backend::MIN_WORKSPACE_BYTES,
            ideal_workspace_bytes: einstream_backend::ideal_workspace_bytes(threads),
            ..Machine::typical(threads)
        };
        let (graph, sources) = result.graph();
        let stages = cache::plan(Request {
            graph,
            output,
            budget_bytes: self.budget_bytes(),
            reserved_bytes,
            machine,
        })?;
        Ok(Planned { stages, backend, sources })
    }

    /// The folder for scratch, checked for room. `folder` is the output's.
    fn scratch_folder(&self, planned: &Planned<'_>, folder: Option<&Path>) -> Result<PathBuf> {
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
                    return self
                        .progress
                        .as_mut()
                        .map_or(ControlFlow::Continue(()), |hear| hear(share));
                }
                Event::Read(bytes) => report.bytes_read += bytes,
                Event::Wrote(bytes) => report.bytes_written += bytes,
                Event::Computed(flops) => report.flops += flops,
                Event::Skipped => report.tiles_skipped += 1,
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
        let mut report = self.run_bare(planned, output, folder)?;
        (report.threads, report.backend) = (planned.stages.threads, planned.backend.name().into());
        report.steps = report::steps(&planned.stages);
        Ok(report)
    }
}

pub(crate) enum Target {
    Memory(Layout),
    File(Box<Destination>),
    /// A file that the caller has not named.
    Unnamed,
}

/// How a job will be done. Prints as a readable summary.
pub struct Plan<'a> {
    pub(crate) planned: Planned<'a>,
    pub(crate) result: Tensor<'a>,
    target: Target,
    pub(crate) settings: Settings<'a>,
}

/// A finished run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The result, in its file or in memory.
    pub tensor: Tensor<'static>,
    /// What the run cost.
    pub report: Report,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(
        planned: Planned<'a>,
        result: Tensor<'a>,
        target: Target,
        settings: Settings<'a>,
    ) -> Self {
        Self { planned, result, target, settings }
    }

    pub(crate) fn copied_bytes(&self) -> u64 {
        if let Target::File(destination) = &self.target { destination.copied_bytes() } else { 0 }
    }

    /// What the run is predicted to cost.
    pub fn forecast(&self) -> Forecast {
        Forecast::new(self)
    }

    /// Runs the plan.
    pub fn run(&mut self) -> Result<Outcome> {
        let Target::File(destination) = &self.target else {
            let layout = self.layout()?.clone();
            let mut block = Block::new(checked_bytes(layout.dtype, &layout.shape)?)?;
            let output = Output::Memory(ViewMut { bytes: &mut block, layout: layout.clone() });
            let report = self.settings.run(&self.planned, output, None)?;
            return Ok(Outcome { tensor: Tensor::from_bytes(block, layout)?, report });
        };
        let (start, folder) = (Instant::now(), folder_of(destination.location().path()));
        let beside =
            if self.settings.scratch.is_none() { self.planned.stages.scratch_bytes } else { 0.0 };
        check_space(folder, destination.needed_bytes() + beside, "the result")?;
        self.settings.scratch_folder(&self.planned, Some(folder))?;
        let sink = destination.begin()?;
        let mut report = self.settings.run(&self.planned, Output::Sink(&*sink), Some(folder))?;
        sink.commit()?;
        report.bytes_written += destination.copied_bytes();
        report.seconds = start.elapsed().as_secs_f64();
        Ok(Outcome { tensor: Tensor::open(destination.location())?, report })
    }

    /// The layout of a result in memory, or the error for a result that does not fit there.
    #[doc(hidden)]
    pub fn layout(&self) -> Result<&Layout> {
        if let Target::Memory(layout) = &self.target {
            return Ok(layout);
        }
        let size = format_size(checked_bytes(self.result.dtype(), self.result.shape())? as f64);
        let budget = format_size(self.settings.budget_bytes() as f64);
        let message = format!(
            "the result takes {size}, too much for a memory budget of {budget}; write it to a file with out= (-o), or raise memory= (--memory)"
        );
        Err(Error::new(ErrorKind::Memory, message))
    }

    /// Runs a plan for memory into `bytes`, which [`Self::layout`] describes.
    #[doc(hidden)]
    pub fn run_into(&mut self, bytes: &mut [u8], wants_steps: bool) -> Result<Report> {
        let output = Output::Memory(ViewMut { bytes, layout: self.layout()?.clone() });
        let run = if wants_steps { Settings::run } else { Settings::run_bare };
        run(&mut self.settings, &self.planned, output, None)
    }

    /// Whether the run is over in about the time that it takes to wake a thread.
    #[doc(hidden)]
    pub fn is_instant(&self) -> bool {
        let stages = &self.planned.stages;
        stages.io_threads == 0 && stages.totals.seconds < 5e-5
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |array| match (array, &self.target) {
            (ArrayId::Source(number), _) => self.planned.sources[number]
                .location()
                .map_or_else(|| format!("input {number}"), ToString::to_string),
            (_, Target::File(destination)) => destination.location().to_string(),
            (_, Target::Memory(_)) => "the result, in memory".into(),
            (_, Target::Unnamed) => "the result, in a file".into(),
        };
        let forecast = self.forecast();
        let size = |bytes: u64| format_size(bytes as f64);
        writeln!(f, "result   {} {}", format_shape(&forecast.shape), forecast.dtype)?;
        writeln!(
            f,
            "flops    {:.3e} on {} threads ({})",
            forecast.flops, forecast.threads, forecast.backend
        )?;
        writeln!(f, "read     {}", size(forecast.bytes_read))?;
        write!(f, "written  {}", size(forecast.bytes_written))?;
        if forecast.bytes_copied > 0 {
            write!(
                f,
                ", of which {} copy the output file to keep its contents safe",
                size(forecast.bytes_copied)
            )?;
        }
        writeln!(f, "\nscratch  {}", size(forecast.scratch_bytes))?;
        writeln!(
            f,
            "memory   {} at most, of {}",
            size(forecast.peak_memory),
            size(forecast.memory)
        )?;
        write!(f, "\n{}", self.planned.stages.describe(&name))
    }
}
