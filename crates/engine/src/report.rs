//! What a run is predicted to cost, and what it did cost. Both serialise to the command's JSON.

use einstream_backend::DeviceUse;
use einstream_plan::{Plan, StepSummary};
use einstream_store::Traffic;
use einstream_tensor::{Arithmetic, DType, Message};
use serde::Serialize;

/// One step of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its inputs and result, in einsum's notation. Axes of extent 1 are left out.
    pub expr: String,
    /// The arithmetic that it uses, which is the name of a `Precision`, or `i64`
    /// for integers. Complex steps give that of their parts. A report has the arithmetic that ran,
    /// which is more precise than the planned one if a back end lacks that.
    pub precision: &'static str,
    /// Its predicted flops, repeats included.
    pub flops: f64,
    /// The number of its stage, from 0. The steps of a stage stream tiles to each other.
    pub stage: usize,
    /// In a report, the time that it took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

/// The predicted cost of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    pub(crate) schema: u32,
    /// The shape of the result.
    pub shape: Vec<usize>,
    /// The result's type.
    #[serde(serialize_with = "by_name")]
    pub dtype: DType,
    /// The time, which is a rough guess until `einstream tune` has run.
    pub seconds: f64,
    /// Arithmetic: 2 for a real multiply-add.
    pub flops: f64,
    /// Bytes read from files, scratch included. Compressed chunks count at their full size.
    pub bytes_read: u64,
    /// Bytes written to files, scratch and `bytes_copied` included.
    pub bytes_written: u64,
    /// Bytes of the output file that are copied, to keep its other arrays safe.
    pub bytes_copied: u64,
    /// Requests to servers for the arrays' elements. Metadata takes a few more.
    pub requests: u64,
    /// Bytes that come from servers. Compressed chunks count at their full size.
    pub bytes_downloaded: u64,
    /// Bytes that go to servers.
    pub bytes_uploaded: u64,
    /// The most scratch space in use at one time.
    pub scratch_bytes: u64,
    /// The most memory in use at one time. A run never exceeds it.
    pub peak_memory: u64,
    /// The budget.
    pub memory: u64,
    /// Compute threads.
    pub threads: usize,
    /// The name of the back end.
    pub backend: String,
    /// The steps.
    pub steps: Vec<Step>,
}

/// The measured cost of a run.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    pub(crate) schema: u32,
    /// Time from the start of the run until the result was in place.
    pub seconds: f64,
    /// The part of that in which arithmetic waited for reading, writing or syncing.
    pub wait_seconds: f64,
    /// By step of the plan: what its tasks came to.
    #[serde(skip)]
    pub(crate) step_runs: Vec<StepRun>,
    /// Arithmetic: 2 for a real multiply-add.
    pub flops: f64,
    /// Bytes read from files, scratch included.
    pub bytes_read: u64,
    /// Bytes written to files, scratch included.
    pub bytes_written: u64,
    /// Requests to servers, with those that were sent again.
    pub requests: u64,
    /// Bytes of files that were received from servers.
    pub bytes_downloaded: u64,
    /// Bytes that were sent to servers.
    pub bytes_uploaded: u64,
    /// The most memory that the run held at one time.
    pub peak_memory: u64,
    /// Compute threads.
    pub threads: usize,
    /// The name of the back end.
    pub backend: String,
    /// What each back end did of the matrix products.
    pub devices: Vec<DeviceUse>,
    /// Why the processor's own kernels took over work from another back end, if they did.
    pub fallbacks: Vec<String>,
    /// Products of tiles that were left out because one was zero, or too small to matter for the tolerance.
    pub tiles_skipped: u64,
    /// Chunks of the result that `drop_below` left out in this run, although they were not zero.
    pub chunks_dropped: u64,
    /// The Frobenius norm of all those.
    pub dropped_norm: f64,
    /// Tiles of the result that were taken over from an earlier run.
    pub tiles_reused: u64,
    /// The result's relative error, if it was checked and is finite: as measured, or for a run in
    /// `f64` a bound.
    pub error_estimate: Option<f64>,
    /// The same in absolute figures, which the shards of a job add up.
    #[serde(skip)]
    pub(crate) error_figures: ErrorFigures,
    /// The norms of the result's cells, if they are worth keeping with it.
    #[serde(skip)]
    pub(crate) cell_norms: Option<Vec<f64>>,
    /// For a shard, those that are not done. With none, the result is in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missing_shards: Option<Vec<usize>>,
    /// How often a check failed, and parts of the result were computed again.
    pub retries: u32,
    /// Why the tolerance is not known to be met, if it is not. The result is kept regardless.
    pub warning: Option<String>,
    /// The same, for a front end that spells options in its own way.
    #[serde(skip)]
    pub(crate) warning_message: Option<Message>,
    /// The steps.
    pub steps: Vec<Step>,
}

/// What the tasks of one step came to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepRun {
    seconds: f64,
    /// `None` until a task has run.
    arithmetic: Option<Arithmetic>,
}

impl StepRun {
    pub fn add_task(&mut self, arithmetic: Arithmetic, seconds: f64) {
        self.seconds += seconds;
        self.arithmetic =
            Some(self.arithmetic.map_or(arithmetic, |so_far| so_far.joined(arithmetic)));
    }
}

/// What the check of a result found, in the Frobenius norm. All are zero if there was no check.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ErrorFigures {
    /// The result's own norm.
    pub norm: f64,
    /// Its likely error.
    pub estimate: f64,
    /// An error that it is all but certain not to pass.
    pub bound: f64,
}

/// The version of the JSON. Keys may be added without changing it.
pub(crate) const SCHEMA: u32 = 1;

/// Writes a type, or an optional one, by its name.
pub(crate) fn by_name<S: serde::Serializer>(
    dtype: &(impl Into<Option<DType>> + Copy),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    (*dtype).into().map(DType::name).serialize(serializer)
}

impl Report {
    pub(crate) fn new() -> Self {
        Self { schema: SCHEMA, ..Self::default() }
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Self { requests, bytes_downloaded, bytes_uploaded, .. } = *self;
        Traffic { requests, bytes_downloaded, bytes_uploaded }
    }

    pub(crate) fn add_traffic(&mut self, traffic: Traffic) {
        self.requests += traffic.requests;
        self.bytes_downloaded += traffic.bytes_downloaded;
        self.bytes_uploaded += traffic.bytes_uploaded;
    }

    /// The report that `run` gives, with all the traffic of that.
    pub(crate) fn with_traffic_of(
        run: impl FnOnce() -> einstream_tensor::Result<Self>,
    ) -> einstream_tensor::Result<Self> {
        let (report, traffic) = Traffic::of(run);
        let mut report = report?;
        report.add_traffic(traffic);
        Ok(report)
    }

    pub(crate) fn step_run(&mut self, step: usize) -> &mut StepRun {
        if step >= self.step_runs.len() {
            self.step_runs.resize(step + 1, StepRun::default());
        }
        &mut self.step_runs[step]
    }

    /// Adds the costs of a later job. Its stages are numbered on from this one's.
    pub(crate) fn absorb(&mut self, later: Self) {
        self.seconds += later.seconds;
        self.wait_seconds += later.wait_seconds;
        self.flops += later.flops;
        self.bytes_read += later.bytes_read;
        self.bytes_written += later.bytes_written;
        self.add_traffic(later.traffic());
        self.peak_memory = self.peak_memory.max(later.peak_memory);
        self.threads = self.threads.max(later.threads);
        if self.backend.is_empty() {
            self.backend = later.backend;
            self.devices = later.devices;
        }
        self.fallbacks.extend(later.fallbacks);
        self.tiles_skipped += later.tiles_skipped;
        self.tiles_reused += later.tiles_reused;
        self.add_dropped(later.chunks_dropped, later.dropped_norm);
        self.retries += later.retries;
        self.error_estimate =
            self.error_estimate.into_iter().chain(later.error_estimate).reduce(f64::max);
        if let Some(missing) = later.missing_shards {
            let all = self.missing_shards.get_or_insert_default();
            all.extend(missing);
            all.sort_unstable();
            all.dedup();
        }
        if self.warning.is_none() {
            self.set_warning(later.warning_message);
        }
        let first_stage = self.steps.last().map_or(0, |step| step.stage + 1);
        self.steps.extend(
            later.steps.into_iter().map(|step| Step { stage: first_stage + step.stage, ..step }),
        );
    }

    pub(crate) fn add_dropped(&mut self, chunks: u64, norm: f64) {
        self.chunks_dropped += chunks;
        self.dropped_norm = self.dropped_norm.hypot(norm);
    }

    pub(crate) fn set_warning(&mut self, warning: Option<Message>) {
        self.warning = warning.as_ref().map(Message::to_string);
        self.warning_message = warning;
    }
}

/// The report's [warning](Report::warning), with the options in it still to be spelled.
pub fn warning_of(report: &Report) -> Option<&Message> {
    report.warning_message.as_ref()
}

impl Step {
    fn planned(summary: StepSummary) -> Self {
        let StepSummary { expr, dtype, arithmetic, flops, stage, .. } = summary;
        Self { expr, precision: arithmetic.name(dtype), flops, stage, seconds: None }
    }
}

/// The steps of `plan`, as they are predicted.
pub(crate) fn planned_steps(plan: &Plan) -> Vec<Step> {
    plan.steps().into_iter().map(Step::planned).collect()
}

/// The steps of `plan`, as they went in the run that `report` is of.
pub(crate) fn measured_steps(plan: &Plan, report: &Report) -> Vec<Step> {
    let mut steps = Vec::new();
    for (number, mut summary) in plan.steps().into_iter().enumerate() {
        // A step has no tasks if its inputs are all zero, or an earlier run did its work.
        let run = report.step_runs.get(number).copied().unwrap_or_default();
        summary.arithmetic = run.arithmetic.unwrap_or(summary.arithmetic);
        steps.push(Step { seconds: Some(run.seconds), ..Step::planned(summary) });
    }
    steps
}
