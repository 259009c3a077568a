//! From a plan to a result and a report.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use einstream_runtime::{Event, Execution, Output};
use einstream_store::bytes::is_url;
use einstream_store::{Source, check_space};
use einstream_tensor::{Dims, Error, ErrorKind, OptionName, Result, ViewMut, message};

use super::{BoundPlan, Monitor, Session};
use crate::array::Array;
use crate::computation::Computation;
use crate::report::{self, Report};
use crate::tuning::Observation;

impl Session {
    /// Runs `bound` into `output`, which is in `output_folder` if it is a file.
    ///
    /// The report has the counts and the times alone. Spelling out its steps costs more than a small
    /// job does, so that is left to [`BoundPlan::describe`].
    pub fn run(
        &self,
        bound: &BoundPlan<'_>,
        output: Output<'_>,
        output_folder: Option<&Path>,
        monitor: &mut Monitor<'_>,
    ) -> Result<Report> {
        let mut side_outputs = std::mem::take(&mut monitor.side_outputs);
        let lent = side_outputs.iter_mut().map(ViewMut::reborrow).collect();
        let outcome = self.run_with_sides(bound, output, lent, output_folder, monitor);
        monitor.side_outputs = side_outputs;
        outcome
    }

    /// The same, with `side_outputs` in place of the monitor's.
    pub(crate) fn run_with_sides(
        &self,
        bound: &BoundPlan<'_>,
        output: Output<'_>,
        mut side_outputs: Vec<ViewMut<'_>>,
        output_folder: Option<&Path>,
        monitor: &mut Monitor<'_>,
    ) -> Result<Report> {
        let start = Instant::now();
        let is_in_memory = matches!(output, Output::Memory(_));
        let scratch = self.scratch_folder(bound, output_folder)?;
        let computation = &bound.computation;
        let sources: Dims<&dyn Source> = computation.arrays.iter().map(Array::source).collect();
        let timeline = monitor.timeline.clone();
        let mut report = Report::new();
        computation.check_unchanged(false)?;
        let mut norms = monitor.norms.take();
        let outcome = einstream_runtime::run(Execution {
            plan: &bound.plan,
            sources: &sources,
            output,
            side_outputs: side_outputs.iter_mut().map(ViewMut::reborrow).collect(),
            scheduler: &bound.platform.scheduler,
            spare_bytes: bound.platform.basis.budget_bytes.saturating_sub(bound.plan.peak_bytes),
            job_threads: bound.platform.basis.machine.threads,
            scratch: &scratch,
            observer: &mut |event| hear(event, &mut report, monitor),
            timeline: timeline.as_deref(),
            norms: norms.as_mut(),
        });
        if let Some(norms) = &mut norms {
            norms.settle(report.tiles_skipped > 0);
            computation.share_norms(&bound.copies, &mut norms.sources);
        }
        monitor.norms = norms;
        for source in &sources {
            source.rest();
        }
        match &outcome {
            Ok(()) => {
                computation.check_unchanged(false)?;
                computation.check_unchanged_on_servers()?;
            }
            Err(error) if error.kind() == ErrorKind::Stopped => {}
            // A file that changes under a read may well look damaged. The change is the real cause.
            Err(_) => computation.check_unchanged(true)?,
        }
        outcome?;

        report.seconds = start.elapsed().as_secs_f64();
        // The time for a file is known only when it is synced, which the caller does.
        if is_in_memory {
            self.record(bound, &report);
        }
        Ok(report)
    }

    /// Plans and runs `computation` into `view`, as [`plan_into`](Self::plan_into) plans it.
    pub fn compute_into(
        &self,
        computation: &Computation<'_>,
        view: ViewMut<'_>,
        reserved_bytes: usize,
    ) -> Result<Report> {
        let bound = self.plan_into(computation, &view.layout, reserved_bytes)?;
        self.run(&bound, Output::Memory(view), None, &mut Monitor::default())
    }

    /// The folder for scratch that the options or the configuration name.
    pub(crate) fn chosen_scratch(&self) -> Option<&Path> {
        self.options.scratch.as_deref().or(self.config.defaults.scratch.as_deref())
    }

    /// The folder for the scratch of `bound`, checked for room.
    pub(crate) fn scratch_folder(
        &self,
        bound: &BoundPlan<'_>,
        output_folder: Option<&Path>,
    ) -> Result<PathBuf> {
        let needed_bytes = bound.plan.scratch_bytes;
        // A folder that the user named is checked even so: a slip should show on the first small job.
        if needed_bytes == 0.0 && self.chosen_scratch().is_none() {
            return Ok(PathBuf::new());
        }
        if self.chosen_scratch().is_some_and(is_url) {
            return Err(Error::request(message!(
                OptionName::Scratch,
                " must be a folder on a disk, not a URL"
            )));
        }
        let folder = self.chosen_scratch().or(output_folder.filter(|folder| !is_url(folder)));
        let folder = folder.map_or_else(std::env::temp_dir, PathBuf::from);
        check_space(&folder, needed_bytes, message!("scratch (see ", OptionName::Scratch, ")"))?;
        Ok(folder)
    }

    /// What a run of `bound` that took `seconds` says of the machine.
    pub fn observation(&self, bound: &BoundPlan<'_>, seconds: f64) -> Observation {
        let backend = &bound.platform.basis.backend;
        Observation::new(backend, &self.tuning_of(backend), &bound.plan, seconds)
    }

    /// Keeps that for `tune`, unless the time went into something that the model does not know of.
    pub(crate) fn record(&self, bound: &BoundPlan<'_>, report: &Report) {
        let has_known_cost =
            |array: &Array<'_>| array.location().is_some() || array.memory().is_some();
        let did_all_work = report.tiles_reused + report.tiles_skipped == 0;
        if Observation::is_telling(report.seconds)
            && did_all_work
            && bound.plan.window_bytes == 0
            && self.trial_tuning.is_none()
            && bound.computation.arrays.iter().all(has_known_cost)
        {
            self.observation(bound, report.seconds).record();
        }
    }
}

/// Passes progress on to `monitor`, and counts every other event in `report`.
fn hear(event: Event, report: &mut Report, monitor: &mut Monitor<'_>) -> ControlFlow<()> {
    match event {
        Event::Progress(share) => return monitor.tell(share),
        Event::Read(bytes) => report.bytes_read += bytes,
        Event::Wrote(bytes) => report.bytes_written += bytes,
        Event::Computed { step, flops, arithmetic, seconds } => {
            report.flops += flops;
            report.step_run(step).add_task(arithmetic, seconds);
        }
        Event::Waited(seconds) => report.wait_seconds += seconds,
        Event::Skipped(tiles) => report.tiles_skipped = report.tiles_skipped.saturating_add(tiles),
        Event::Reused(units) => report.tiles_reused += units,
        Event::PeakMemory(bytes) => report.peak_memory = bytes as u64,
    }
    ControlFlow::Continue(())
}

impl BoundPlan<'_> {
    /// Completes the `report` of a run of this plan: its steps, and what it ran on.
    pub fn describe(&self, report: &mut Report) {
        report.steps = report::measured_steps(&self.plan, report);
        self.describe_platform(report);
    }

    /// Says in `report` what the runs on this plan's platform ran on.
    pub fn describe_platform(&self, report: &mut Report) {
        let scheduler = &self.platform.scheduler;
        report.threads = self.plan.threads;
        report.backend = scheduler.name();
        (report.devices, report.fallbacks) = scheduler.take_account();
    }
}
