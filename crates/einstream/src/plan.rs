//! A job that is planned, and running it.

use std::fmt;

use einstream_engine::PlannedJob;

use crate::{Forecast, Report, Result, Tensor};

/// How a job will be done. Prints as a readable summary.
pub struct Plan<'a>(pub(crate) PlannedJob<'a>);

/// A finished run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The result, in its file or in memory.
    pub tensor: Tensor<'static>,
    /// What the run cost.
    pub report: Report,
}

impl Plan<'_> {
    /// What the run is predicted to cost.
    pub fn forecast(&self) -> Forecast {
        self.0.forecast()
    }

    /// The plan as a program for another system, on operands in memory: `stablehlo`, `jax`, `torch`,
    /// `triton`, `cuda` or `hip`.
    pub fn emit(&self, target: &str) -> Result<String> {
        self.0.emit(target)
    }

    /// Runs the plan.
    pub fn run(&mut self) -> Result<Outcome> {
        let outcome = self.0.run()?;
        Ok(Outcome { tensor: Tensor(outcome.tensor), report: outcome.report })
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
