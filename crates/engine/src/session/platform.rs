//! What a job runs on: the back end, and the machine as the planner sees it.

use std::sync::Arc;

use einstream_backend::{Choice, Scheduler};
use einstream_plan::Machine;
use einstream_tensor::{DType, Result};
use serde::{Deserialize, Serialize};

use super::Session;
use crate::backends;
use crate::tuning::Tuning;

/// All that a plan is made from, besides the computation. The planner is pure, so a journal that
/// stores this has stored the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    /// The budget.
    pub budget_bytes: usize,
    /// The rates and sizes that the cost model uses.
    pub machine: Machine,
    /// The name of the back end.
    pub backend: String,
}

/// What all the runs of one job are planned for, and computed on.
#[derive(Clone)]
pub struct Platform {
    /// What they are planned for.
    pub basis: Basis,
    /// What computes.
    pub scheduler: Arc<Scheduler>,
}

impl Session {
    /// The platform for a result of type `dtype`, under `budget_bytes`.
    pub fn platform(&self, dtype: DType, budget_bytes: usize) -> Result<Platform> {
        let Some(basis) = self.earlier_basis.as_deref() else {
            let scheduler = self.scheduler(dtype)?;
            let basis = self.basis_on(&scheduler, budget_bytes)?;
            return Ok(Platform { basis, scheduler: Arc::new(scheduler) });
        };
        let scheduler = match self.scheduler_named(Some(&basis.backend), dtype) {
            Err(error) if self.options.resume => Err(error.within("cannot resume here")),
            outcome => outcome,
        };
        Ok(Platform { basis: basis.clone(), scheduler: Arc::new(scheduler?) })
    }

    /// The back ends that the options choose for arithmetic in `dtype`.
    pub fn scheduler(&self, dtype: DType) -> Result<Scheduler> {
        let names = self.options.backend.as_ref().or(self.config.defaults.backend.as_ref());
        self.scheduler_named(names.map(String::as_str), dtype)
    }

    fn scheduler_named(&self, names: Option<&str>, dtype: DType) -> Result<Scheduler> {
        let rebalance = self.options.rebalance.or(self.config.defaults.rebalance);
        backends::registry(&self.config).select(&Choice {
            names,
            dtype: dtype.arithmetic(),
            threads: self.threads()?,
            spare_bytes: self.budget_bytes() / 2,
            rebalance: rebalance.unwrap_or(false),
        })
    }

    fn basis_on(&self, scheduler: &Scheduler, budget_bytes: usize) -> Result<Basis> {
        let backend = scheduler.name();
        let tuning = self.tuning_of(&backend);
        let mut threads = self.threads()?;
        // `tune` may have found fewer threads to be faster, but a number that the user gave stands.
        let is_given = self.options.threads.is_some() || self.config.is_set("threads");
        if let Some(best) = tuning.knobs.threads.filter(|_| !is_given) {
            threads = threads.min(best);
        }
        let remote_nodes = einstream_runtime::memory_nodes(threads) - 1;
        let machine = tuning.applied_to(Machine { remote_nodes, ..scheduler.machine(threads) });
        Ok(Basis { budget_bytes, machine, backend })
    }

    pub(super) fn tuning_of(&self, backend: &str) -> Tuning {
        match &self.trial_tuning {
            Some(tuning) => Tuning::clone(tuning),
            None => Tuning::load(backend),
        }
    }
}
