//! What a run is predicted to cost, and what it did cost. Both serialise to the command's JSON.

use serde::Serialize;

use crate::DType;

/// One step of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its inputs and result, in einsum's notation. Axes of extent 1 are left out.
    pub expr: String,
    /// The arithmetic that it uses, which is the name of a [`Precision`](crate::Precision), or `i64`
    /// for integers. Complex steps give that of their parts.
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
    schema: u32,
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
    #[serde(skip)]
    pub(crate) step_seconds: Vec<f64>,
    /// Arithmetic: 2 for a real multiply-add.
    pub flops: f64,
    /// Bytes read from files, scratch included.
    pub bytes_read: u64,
    /// Bytes written to files, scratch included.
    pub bytes_written: u64,
    /// The most memory that the run held at one time.
    pub peak_memory: u64,
    /// Compute threads.
    pub threads: usize,
    /// The name of the back end.
    pub backend: String,
    /// What each back end did of the matrix products.
    pub devices: Vec<crate::DeviceUse>,
    /// Why the processor's own kernels took over work from another back end, if they did.
    pub fallbacks: Vec<String>,
    /// Products of tiles that were left out because one was zero.
    pub tiles_skipped: u64,
    /// Tiles of the result that were taken over from an earlier run.
    pub tiles_reused: u64,
    /// The result's relative error, if it was checked and is finite: as measured, or for a run in
    /// `f64` a bound.
    pub error_estimate: Option<f64>,
    /// The result's norm, its likely error and a bound on that, if it was checked.
    #[serde(skip)]
    pub(crate) errors: [f64; 3],
    /// For a shard, those that are not done. With none, the result is in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missing_shards: Option<Vec<usize>>,
    /// How often a check failed, and parts of the result were computed again.
    pub retries: u32,
    /// Why the tolerance is not known to be met, if it is not. The result is kept regardless.
    pub warning: Option<String>,
    /// The steps.
    pub steps: Vec<Step>,
}

/// The version of the JSON. Keys may be added without changing it.
const SCHEMA: u32 = 1;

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
}

impl Forecast {
    pub(crate) fn new(plan: &crate::Plan<'_>) -> Self {
        let (totals, bytes_copied) = (plan.planned.stages.totals, plan.copied_bytes());
        Self {
            schema: SCHEMA,
            shape: plan.planned.result.shape().to_vec(),
            dtype: plan.planned.result.dtype(),
            seconds: totals.seconds,
            flops: totals.flops,
            bytes_read: totals.bytes_read.round() as u64,
            bytes_written: (totals.bytes_written.round() as u64).saturating_add(bytes_copied),
            bytes_copied,
            scratch_bytes: plan.planned.stages.scratch_bytes as u64,
            // The checks, and the rungs above, have plans of their own.
            peak_memory: plan.planned.ladder.as_ref().map_or(plan.planned.stages.peak_bytes, |_| {
                plan.planned.platform.basis.budget_bytes
            }) as u64,
            memory: plan.settings.budget_bytes() as u64,
            threads: plan.planned.stages.threads,
            backend: plan.planned.platform.backend.name(),
            steps: steps(&plan.planned.stages, None),
        }
    }
}

/// The steps of `plan`, with the `seconds` that they took if it has run.
pub(crate) fn steps(plan: &einstream_plan::Plan, seconds: Option<&[f64]>) -> Vec<Step> {
    let step = |(at, step): (usize, einstream_plan::StepSummary)| Step {
        seconds: seconds.map(|all| all.get(at).copied().unwrap_or(0.0)),
        expr: step.expr,
        precision: step.precision,
        flops: step.flops,
        stage: step.stage,
    };
    plan.steps().into_iter().enumerate().map(step).collect()
}

/// Adds what the run was on.
pub(crate) fn describe(report: &mut Report, planned: &crate::settings::Planned<'_>) {
    (report.threads, report.backend) = (planned.stages.threads, planned.platform.backend.name());
    (report.devices, report.fallbacks) = planned.platform.backend.take_account();
}
