//! A job that is planned, and running it.

use std::fmt;

use einstream_plan::ArrayId;
use einstream_runtime::Output;
use einstream_store::Destination;
use einstream_tensor::Block;
use einstream_tensor::{Layout, ViewMut, checked_bytes, format_shape, format_size, printable};

use crate::settings::{Planned, Settings};
use crate::update::Update;
use crate::{Error, ErrorKind, Forecast, Report, Result, Tensor, resume};

pub(crate) enum Target<'a> {
    /// Memory that the run allocates.
    Memory(Layout),
    /// The caller's memory, which is overwritten.
    Borrowed(ViewMut<'a>),
    /// The caller's memory, which is added to.
    Updated(Box<Update<'a>>),
    File(Box<Destination>),
    /// A file that holds the result already, and whether that missed its tolerance.
    Finished(Box<Destination>, bool),
    /// A part of a file.
    Shard(Box<crate::shard::Shard<'a>>),
    /// A file that the caller has not named.
    Unnamed,
}

/// How a job will be done. Prints as a readable summary.
pub struct Plan<'a> {
    pub(crate) planned: Planned<'a>,
    target: Target<'a>,
    pub(crate) settings: Settings<'a>,
    /// Whether the user has heard that the run would never end, if it would not.
    has_warned: bool,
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
    pub(crate) fn new(planned: Planned<'a>, target: Target<'a>, settings: Settings<'a>) -> Self {
        Self { planned, target, settings, has_warned: false }
    }

    pub(crate) fn copied_bytes(&self) -> u64 {
        if let Target::File(destination) = &self.target { destination.copied_bytes() } else { 0 }
    }

    /// What the run is predicted to cost.
    pub fn forecast(&self) -> Forecast {
        Forecast::new(self)
    }

    /// The plan as a program for another system, on operands in memory: `stablehlo`, `jax`, `torch`,
    /// `triton`, `cuda` or `hip`.
    pub fn emit(&self, target: &str) -> Result<String> {
        let Planned { stages, result, output, .. } = &self.planned;
        einstream_emit::emit(target, stages, &result.graph().0, output)
    }

    /// The machine that it was made for.
    #[doc(hidden)]
    pub fn machine(&self) -> &einstream_plan::Machine {
        &self.planned.platform.basis.machine
    }

    /// The size of the operands and the result together.
    #[doc(hidden)]
    pub fn array_bytes(&self) -> f64 {
        let sources = self.planned.sources.iter().filter_map(Tensor::source);
        sources.map(|source| source.info().bytes()).sum::<f64>() + self.planned.output.bytes()
    }

    /// The bytes that the same job would read and write under another budget.
    #[doc(hidden)]
    pub fn traffic_under(&self, budget_bytes: usize) -> Result<f64> {
        let Planned { platform, result, output, reserved_bytes, .. } = &self.planned;
        let mut platform = platform.clone();
        platform.basis.budget_bytes = budget_bytes;
        let totals = self
            .settings
            .plan_on(&platform, result, output.clone(), *reserved_bytes, Default::default())?
            .stages
            .totals;
        Ok(totals.bytes_read + totals.bytes_written)
    }

    /// What a run of `seconds` says of the machine.
    #[doc(hidden)]
    pub fn observation(&self, seconds: f64) -> crate::tuning::Observation {
        self.settings.observation(&self.planned, seconds)
    }

    /// Has its runs note what each thread does.
    #[doc(hidden)]
    pub fn watch(&mut self, timeline: std::sync::Arc<einstream_runtime::Timeline>) {
        self.settings.timeline = Some(timeline);
    }

    /// The warning for a run that is predicted to take over a year, the first time that it is asked for.
    #[doc(hidden)]
    pub fn take_time_warning(&mut self) -> Option<String> {
        const YEAR_SECONDS: f64 = 365.25 * 24.0 * 3600.0;
        let years = self.planned.stages.totals.seconds / YEAR_SECONDS;
        let is_due = years > 1.0 && !std::mem::replace(&mut self.has_warned, true);
        is_due.then(|| format!("this job is predicted to take {years:.1e} years; check the expression and the shapes, or give it more --memory"))
    }

    fn warn_of_time(&mut self) {
        if let Some(warning) = self.take_time_warning() {
            log::warn!("{warning}");
        }
    }

    /// Runs the plan.
    pub fn run(&mut self) -> Result<Outcome> {
        self.warn_of_time();
        if let Target::Finished(destination, missed) = &self.target {
            let mut report = Report::new();
            resume::tidy(&self.settings, &self.planned.result, destination)?;
            report.warning = missed.then(|| resume::missed_warning(destination.location()));
            (report.tiles_reused, report.backend) =
                (self.planned.stages.units(), self.planned.platform.basis.backend.clone());
            return Ok(Outcome { tensor: Tensor::open(destination.location())?, report });
        }
        let Target::File(destination) = &self.target else {
            let layout = self.layout()?.clone();
            let mut block = Block::new(checked_bytes(layout.dtype, &layout.shape)?)?;
            let output = Output::Memory(ViewMut { bytes: &mut block, layout: layout.clone() });
            let report = self.settings.run(&self.planned, output, None)?;
            return Ok(Outcome { tensor: Tensor::from_bytes(block, layout)?, report });
        };
        let report = resume::run(&mut self.settings, &self.planned, destination)?;
        Ok(Outcome { tensor: Tensor::open(destination.location())?, report })
    }

    /// Runs a plan for any target, and gives only the report.
    #[doc(hidden)]
    pub fn execute(&mut self) -> Result<Report> {
        self.warn_of_time();
        let output = match &mut self.target {
            Target::Borrowed(view) => {
                Output::Memory(ViewMut { bytes: view.bytes, layout: view.layout.clone() })
            }
            Target::Updated(update) => Output::Sink(&**update, None),
            Target::Shard(shard) => return shard.run(&mut self.settings, &self.planned),
            _ => return self.run().map(|outcome| outcome.report),
        };
        self.settings.run(&self.planned, output, None)
    }

    /// For a shard, forgets all earlier runs of its job, finished or not.
    #[doc(hidden)]
    pub fn restart(&self) -> Result<()> {
        if let Target::Shard(shard) = &self.target { shard.restart() } else { Ok(()) }
    }

    /// The layout of a result in memory, or the error for a result that does not fit there.
    #[doc(hidden)]
    pub fn layout(&self) -> Result<&Layout> {
        if let Target::Memory(layout) = &self.target {
            return Ok(layout);
        }
        let size = format_size(checked_bytes(
            self.planned.result.dtype(),
            self.planned.result.shape(),
        )? as f64);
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
        let run = if wants_steps || self.planned.ladder.is_some() {
            Settings::run
        } else {
            Settings::run_bare
        };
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
            (_, Target::File(destination) | Target::Finished(destination, _)) => {
                destination.location().to_string()
            }
            (_, Target::Shard(_)) => "this shard's part".into(),
            (_, Target::Unnamed) => "the result, in a file".into(),
            _ => "the result, in memory".into(),
        };
        let forecast = self.forecast();
        let size = |bytes: u64| format_size(bytes as f64);
        writeln!(f, "result   {} {}", format_shape(&forecast.shape), forecast.dtype)?;
        writeln!(
            f,
            "flops    {:.3e} on {} threads ({})",
            forecast.flops, forecast.threads, forecast.backend
        )?;
        writeln!(f, "time     about {:.3} s", forecast.seconds)?;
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
        write!(f, "\n{}", printable(self.planned.stages.describe(&name)))
    }
}
