//! What `einstream tune` has found for this machine, and the runs that it learns from.

use std::collections::BTreeMap;
use std::sync::Mutex;

use einstream_plan::{ByResource, Machine};
use einstream_tensor::{BlockSizes, Precision, Result};
use serde::{Deserialize, Serialize};

use crate::cache::disk;

/// A shorter run says more about the noise than about the machine.
const MIN_RECORDED_SECONDS: f64 = 0.25;

/// To keep a run takes a look at every entry of the cache, and so up to 3 ms, which a loop should not pay at each turn.
const REST_BETWEEN_RECORDS: std::time::Duration = std::time::Duration::from_secs(60);

/// The settings that are searched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Knobs {
    /// The kernels' blocks.
    #[serde(flatten)]
    pub block_sizes: BlockSizes,
    /// The compute threads, if fewer than all are best and the user names no number.
    pub threads: Option<usize>,
    /// How many tiles of an input are read ahead.
    pub prefetch_depth: usize,
    /// The most of a budget that goes to packing.
    pub workspace_percent: usize,
}

/// Everything that `tune` stores for one back end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// The settings.
    pub knobs: Knobs,
    /// How many times as long as on the nominal machine each resource takes.
    pub factors: ByResource,
    /// By rung: its speed as a percentage of `f64`'s, if that was measured.
    pub rung_percents: [Option<u16>; Precision::ALL.len()],
}

/// A run's time, beside what the nominal machine would have needed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    /// The back end.
    pub backend: String,
    /// The model's time.
    pub nominal: ByResource,
    /// The real time.
    pub seconds: f64,
}

impl Default for Tuning {
    fn default() -> Self {
        let Machine { block_sizes, prefetch_depth, workspace_percent, .. } = Machine::typical(1);
        let knobs = Knobs { block_sizes, threads: None, prefetch_depth, workspace_percent };
        Self {
            knobs,
            factors: ByResource::default().map(|_| 1.0),
            rung_percents: Default::default(),
        }
    }
}

/// By back end. It is read once, so that the jobs of a process agree; and it is only ever tried,
/// since a fork may have copied it locked.
static LOADED: Mutex<BTreeMap<String, Tuning>> = Mutex::new(BTreeMap::new());

impl Tuning {
    /// What is stored for `backend`, or the defaults.
    pub fn load(backend: &str) -> Self {
        let read = || disk::get("tuning", backend).unwrap_or_default();
        let Ok(mut loaded) = LOADED.try_lock() else { return read() };
        if let Some(tuning) = loaded.get(backend) {
            return tuning.clone();
        }
        loaded.entry(backend.into()).or_insert_with(read).clone()
    }

    /// Stores it for later processes.
    pub fn save(&self, backend: &str) -> Result<()> {
        disk::put("tuning", backend, self)
    }

    pub(crate) fn applied_to(&self, nominal: Machine) -> Machine {
        let Knobs { block_sizes, prefetch_depth, workspace_percent, .. } = self.knobs;
        let corrected = nominal.corrected(&self.factors, &self.rung_percents);
        Machine { block_sizes, prefetch_depth, workspace_percent, ..corrected }
    }
}

impl Observation {
    /// Of a plan that was made under `tuning`.
    pub(crate) fn new(
        backend: &str,
        tuning: &Tuning,
        plan: &einstream_plan::Plan,
        seconds: f64,
    ) -> Self {
        let nominal = std::array::from_fn(|at| plan.forecast_seconds[at] / tuning.factors[at]);
        Self { backend: backend.into(), nominal, seconds }
    }

    /// Whether a run of `seconds` is worth keeping.
    pub(crate) fn is_telling(seconds: f64) -> bool {
        seconds >= MIN_RECORDED_SECONDS
    }

    /// Keeps it for the next `tune`, in place of any earlier run of the same plan, unless that was just now.
    pub(crate) fn record(&self) {
        let key = format!("{} {:?}", self.backend, self.nominal);
        if disk::age("run", &key).is_none_or(|age| age >= REST_BETWEEN_RECORDS) {
            _ = disk::put("run", &key, self);
        }
    }

    /// The runs on `backend` that were kept.
    pub fn recorded(backend: &str) -> Vec<Self> {
        disk::all::<Self>("run").into_iter().filter(|run| run.backend == backend).collect()
    }
}
