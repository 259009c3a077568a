//! A job that is planned: printing it, and running it.

use std::fmt;

use einstream_plan::{ArrayId, Machine, Rungs};
use einstream_runtime::Output;
use einstream_store::{Destination, Sink, Traffic};
use einstream_tensor::{
    Allocation, Error, ErrorKind, Layout, Message, OptionName, Result, ViewMut, checked_bytes,
    format_shape, format_size, message, printable,
};

use crate::accuracy::CheckedPlan;
use crate::report::{self, Forecast, Report};
use crate::resume::{self, Finished};
use crate::session::{BoundPlan, Monitor, Session};
use crate::shard::Shard;
use crate::tensor::Tensor;
use crate::tuning::Observation;

const YEAR_SECONDS: f64 = 365.25 * 24.0 * 3600.0;

/// About the time that it takes to wake a thread.
const INSTANT_SECONDS: f64 = 5e-5;

/// Where a job's result goes.
pub(super) enum OutputKind<'a> {
    /// Memory that the run allocates.
    NewMemory(Layout),
    /// The caller's memory, which is overwritten.
    CallersMemory(ViewMut<'a>),
    /// What the caller has written a box at a time, such as memory that is added to.
    Sink(Box<dyn Sink + 'a>),
    File(Box<Destination>),
    /// A file that holds the result already, from an earlier run.
    FinishedFile(Box<Destination>, Finished),
    /// One shard's part of a file.
    Shard(Box<Shard<'a>>),
    /// A file that the caller has not named. Such a job is only for looking at.
    UnnamedFile,
}

/// How a job will be done. It can be run more than once, and prints as a readable summary.
pub struct PlannedJob<'a> {
    pub(super) session: Session,
    /// Who hears of its runs.
    pub monitor: Monitor<'a>,
    pub(super) checked: CheckedPlan<'a>,
    output_kind: OutputKind<'a>,
    /// Whether the user has heard that the run would never end, if it would not.
    has_warned_of_time: bool,
}

/// A finished run.
pub struct Outcome {
    /// The result, in its file or in memory.
    pub tensor: Tensor<'static>,
    /// What the run cost.
    pub report: Report,
}

impl<'a> PlannedJob<'a> {
    pub(super) fn new(
        session: Session,
        monitor: Monitor<'a>,
        checked: CheckedPlan<'a>,
        output_kind: OutputKind<'a>,
    ) -> Self {
        Self { session, monitor, checked, output_kind, has_warned_of_time: false }
    }

    fn bound(&self) -> &BoundPlan<'a> {
        &self.checked.bound
    }

    /// Runs a job whose result goes to a file or to new memory.
    pub fn run(&mut self) -> Result<Outcome> {
        if let OutputKind::File(file) | OutputKind::FinishedFile(file, _) = &self.output_kind {
            let location = file.location().clone();
            let report = self.execute()?;
            return Ok(Outcome { tensor: Tensor::open(&location)?, report });
        }
        self.warn_of_time();
        let layout = self.layout()?.clone();
        let mut bytes = Allocation::new(checked_bytes(layout.dtype, &layout.shape)?)?;
        let report = self.run_into(&mut bytes)?;
        Ok(Outcome { tensor: Tensor::from_bytes(bytes, layout)?, report })
    }

    /// Runs a job with any output, and gives only the report.
    pub fn execute(&mut self) -> Result<Report> {
        self.warn_of_time();
        let Self { session, monitor, checked, .. } = self;
        match &mut self.output_kind {
            OutputKind::CallersMemory(view) => {
                let view = ViewMut { bytes: view.bytes, layout: view.layout.clone() };
                Report::with_traffic_of(|| {
                    checked.run(session, Output::Memory(view), None, monitor)
                })
            }
            OutputKind::Sink(sink) => Report::with_traffic_of(|| {
                checked.run(session, Output::Sink(&**sink, None), None, monitor)
            }),
            OutputKind::File(file) => resume::run(session, checked, file, monitor),
            OutputKind::FinishedFile(file, finished) => {
                resume::confirm(session.options(), &checked.bound, file, *finished)
            }
            OutputKind::Shard(shard) => shard.run(checked, monitor),
            OutputKind::NewMemory(_) | OutputKind::UnnamedFile => Ok(self.run()?.report),
        }
    }

    /// The layout of a result in new memory, or the error for a result that does not fit there.
    pub fn layout(&self) -> Result<&Layout> {
        if let OutputKind::NewMemory(layout) = &self.output_kind {
            return Ok(layout);
        }
        let result = &self.bound().computation;
        let size = format_size(checked_bytes(result.dtype(), result.shape())? as f64);
        let budget = format_size(self.session.budget_bytes() as f64);
        let refusal = message!(
            "the result takes {size}, too much for a memory budget of {budget}; ",
            "write it to a file with ",
            OptionName::Output,
            ", or raise ",
            OptionName::Memory
        );
        Err(Error::of_kind(ErrorKind::Memory, refusal))
    }

    /// Runs a job for new memory into `bytes`, which the caller has allocated as [`Self::layout`] says.
    pub fn run_into(&mut self, bytes: &mut [u8]) -> Result<Report> {
        let output = Output::Memory(ViewMut { bytes, layout: self.layout()?.clone() });
        Report::with_traffic_of(|| self.checked.run(&self.session, output, None, &mut self.monitor))
    }

    /// The same for a caller who wants no report, whose making costs as much as a small job.
    pub fn run_into_unreported(&mut self, bytes: &mut [u8]) -> Result<()> {
        if self.checked.has_check() {
            return self.run_into(bytes).map(drop);
        }
        let output = Output::Memory(ViewMut { bytes, layout: self.layout()?.clone() });
        self.session.run(&self.checked.bound, output, None, &mut self.monitor).map(drop)
    }

    /// Whether an earlier run has put the result in its file, so that running computes nothing.
    pub(super) fn is_finished(&self) -> bool {
        matches!(self.output_kind, OutputKind::FinishedFile(..))
    }

    /// For a shard, forgets all earlier runs of its job, finished or not.
    pub fn restart(&self) -> Result<()> {
        match &self.output_kind {
            OutputKind::Shard(shard) => shard.restart(),
            _ => Ok(()),
        }
    }

    /// The warning for a run that is predicted to take over a year, the first time that it is asked for.
    /// Unless a front end takes it, a run logs it.
    pub fn take_time_warning(&mut self) -> Option<Message> {
        let years = self.bound().plan.totals.seconds / YEAR_SECONDS;
        let is_due = years > 1.0 && !self.has_warned_of_time;
        if !is_due {
            return None;
        }
        self.has_warned_of_time = true;
        Some(message!(
            "this job is predicted to take {years:.1e} years; ",
            "check the expression and the shapes, or give it more ",
            OptionName::Memory
        ))
    }

    fn warn_of_time(&mut self) {
        if let Some(warning) = self.take_time_warning() {
            log::warn!("{warning}");
        }
    }

    /// A session under which the same job gets this very plan again; see [`Session::repeating`].
    pub fn session_that_repeats_it(&self) -> Session {
        self.session.repeating(self.bound())
    }

    /// The order of its last einsum, in numpy's notation.
    pub fn path(&self) -> Vec<[usize; 2]> {
        einstream_plan::positions_of_path(&self.bound().plan.path)
    }

    /// What the run is predicted to cost.
    pub fn forecast(&self) -> Forecast {
        let BoundPlan { plan, platform, computation, .. } = self.bound();
        let bytes_copied = match &self.output_kind {
            OutputKind::File(file) => file.copied_bytes(),
            _ => 0,
        };
        let totals = &plan.totals;
        let mut traffic = Traffic {
            requests: totals.requests.round() as u64,
            bytes_downloaded: totals.bytes_downloaded.round() as u64,
            bytes_uploaded: totals.bytes_uploaded.round() as u64,
        };
        if let OutputKind::File(file) = &self.output_kind {
            let of_commit = file.commit_traffic();
            traffic.requests += of_commit.requests;
            traffic.bytes_downloaded += of_commit.bytes_downloaded;
            traffic.bytes_uploaded += of_commit.bytes_uploaded;
        }
        // The checks, and the rungs above, have plans of their own, which may use the whole budget.
        let peak_bytes =
            if self.checked.has_check() { platform.basis.budget_bytes } else { plan.peak_bytes };
        Forecast {
            schema: report::SCHEMA,
            shape: computation.shape().to_vec(),
            dtype: computation.dtype(),
            seconds: plan.forecast_seconds.iter().sum(),
            flops: plan.totals.flops,
            bytes_read: plan.totals.bytes_read.round() as u64,
            bytes_written: (plan.totals.bytes_written.round() as u64).saturating_add(bytes_copied),
            bytes_copied,
            requests: traffic.requests,
            bytes_downloaded: traffic.bytes_downloaded,
            bytes_uploaded: traffic.bytes_uploaded,
            scratch_bytes: plan.scratch_bytes as u64,
            peak_memory: peak_bytes as u64,
            memory: self.session.budget_bytes() as u64,
            threads: plan.threads,
            backend: platform.scheduler.name(),
            steps: report::planned_steps(plan),
        }
    }

    /// The plan as a program for another system, such as `jax`, on operands in memory.
    pub fn emit(&self, system: &str) -> Result<String> {
        let bound = self.bound();
        let plan = self.session.literal_plan(bound)?;
        einstream_emit::emit(system, &plan, &bound.computation.graph, &bound.output.info)
    }

    /// The machine that it was planned for.
    pub fn machine(&self) -> &Machine {
        &self.bound().platform.basis.machine
    }

    /// The size of the operands and the result together.
    pub fn array_bytes(&self) -> f64 {
        let operands = self.bound().computation.arrays.iter();
        operands.map(|array| array.info().bytes()).sum::<f64>() + self.bound().output.info.bytes()
    }

    /// The bytes that the same job would read and write under another budget.
    pub fn traffic_under(&self, budget_bytes: usize) -> Result<f64> {
        let BoundPlan { platform, computation, output, .. } = self.bound();
        let mut platform = platform.clone();
        platform.basis.budget_bytes = budget_bytes;
        let other = self.session.plan(&platform, computation, output.clone(), Rungs::default())?;
        Ok(other.plan.totals.bytes_read + other.plan.totals.bytes_written)
    }

    /// What a run of `seconds` says of the machine.
    pub fn observation(&self, seconds: f64) -> Observation {
        self.session.observation(self.bound(), seconds)
    }

    /// Whether the run is over in about the time that it takes to wake a thread.
    pub fn is_instant(&self) -> bool {
        let plan = &self.bound().plan;
        plan.io_threads == 0 && plan.totals.seconds < INSTANT_SECONDS
    }

    /// What the printed plan calls an array.
    fn name_of(&self, array: ArrayId) -> String {
        if let ArrayId::Source(number) = array {
            return match self.bound().computation.arrays[number].location() {
                Some(location) => location.to_string(),
                None => format!("input {number}"),
            };
        }
        if let ArrayId::SideOutput(number) = array {
            return format!("side result {}, in memory", number + 1);
        }
        match &self.output_kind {
            OutputKind::File(file) | OutputKind::FinishedFile(file, _) => {
                file.location().to_string()
            }
            OutputKind::Shard(_) => "this shard's part".into(),
            OutputKind::UnnamedFile => "the result, in a file".into(),
            OutputKind::NewMemory(_) | OutputKind::CallersMemory(_) | OutputKind::Sink(_) => {
                "the result, in memory".into()
            }
        }
    }
}

impl fmt::Display for PlannedJob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let forecast = self.forecast();
        let Forecast { dtype, flops, threads, backend, seconds, .. } = &forecast;
        let size = |bytes: u64| format_size(bytes as f64);
        writeln!(f, "result   {} {dtype}", format_shape(&forecast.shape))?;
        writeln!(f, "flops    {flops:.3e} on {threads} threads ({backend})")?;
        writeln!(f, "time     about {seconds:.3} s")?;
        writeln!(f, "read     {}", size(forecast.bytes_read))?;
        write!(f, "written  {}", size(forecast.bytes_written))?;
        if forecast.bytes_copied > 0 {
            let copied = size(forecast.bytes_copied);
            write!(f, ", of which {copied} copy the output file to keep its contents safe")?;
        }
        if self.bound().plan.window_bytes > 0 {
            let down = size(forecast.bytes_downloaded);
            let up = size(forecast.bytes_uploaded);
            write!(f, "\nnetwork  {} requests, {down} down and {up} up", forecast.requests)?;
        }
        writeln!(f, "\nscratch  {}", size(forecast.scratch_bytes))?;
        let peak = size(forecast.peak_memory);
        writeln!(f, "memory   {peak} at most, of {}", size(forecast.memory))?;
        if let Some(bytes) = self.checked.checked_product_bytes() {
            let held = size(bytes as u64);
            writeln!(
                f,
                "check    of the product, which is held whole ({held}) before its size is taken"
            )?;
        }
        let stages = self.bound().plan.describe(&|array| self.name_of(array));
        write!(f, "\n{}", printable(stages))
    }
}
