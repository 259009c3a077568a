//! How long the planner may search for tiles, cuts and runner-up orders.
//!
//! A job deserves search in proportion to its predicted time. But a clock would make plans differ
//! from run to run, so effort is counted instead. Its unit is the *estimate*: the cost model's work
//! on one term under one tiling.

use crate::interrupt::Interrupt;

/// About what an estimate takes. This turns the limits below into counts.
const SECONDS_PER_ESTIMATE: f64 = 2.5e-7;

/// The share of a job's predicted time that may go into trying other cuts and orders.
const JOB_SHARE: f64 = 0.01;
/// Any job may take this long to plan, however quickly it runs.
const MIN_JOB_SECONDS: f64 = 0.004;
/// No other cut or order is tried after this long, however slowly the job runs.
const MAX_JOB_SECONDS: f64 = 0.4;

/// The share of a stage's predicted time that may go into improving its tiles.
const STAGE_SHARE: f64 = 0.004;
/// The limit to that for one stage.
const MAX_STAGE_SECONDS: f64 = 0.05;
/// The limit once the job's effort is used up. The stages that are left still need tiles, and there
/// may be thousands.
const MAX_LATE_STAGE_SECONDS: f64 = MIN_JOB_SECONDS / 4.0;

/// The search that has been done for one request.
pub struct Effort {
    estimates: f64,
    /// No plan is given more search than one that takes this long.
    max_seconds: f64,
    interrupt: Interrupt,
}

impl Effort {
    pub fn new(interrupt: Interrupt) -> Self {
        Self { estimates: 0.0, max_seconds: f64::INFINITY, interrupt }
    }

    /// Begins the search for another form of the job, which counts as taking at most `max_seconds`.
    pub fn start_over(&mut self, max_seconds: f64) {
        self.estimates = 0.0;
        self.max_seconds = max_seconds;
    }

    pub fn spend(&mut self, estimates: f64) {
        self.estimates += estimates;
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_raised()
    }

    /// Whether a job whose best plan takes `job_seconds` is worth another cut or order.
    pub fn allows_more(&self, job_seconds: f64) -> bool {
        let allowed_seconds =
            (job_seconds.min(self.max_seconds) * JOB_SHARE).clamp(MIN_JOB_SECONDS, MAX_JOB_SECONDS);
        self.estimates * SECONDS_PER_ESTIMATE < allowed_seconds
    }

    /// The estimates that may go into the tiles of a stage that takes `stage_seconds`.
    pub fn stage_allowance(&self, stage_seconds: f64) -> f64 {
        let is_used_up = self.estimates * SECONDS_PER_ESTIMATE >= MAX_JOB_SECONDS;
        let limit = if is_used_up { MAX_LATE_STAGE_SECONDS } else { MAX_STAGE_SECONDS };
        (stage_seconds.min(self.max_seconds) * STAGE_SHARE).min(limit) / SECONDS_PER_ESTIMATE
    }
}
