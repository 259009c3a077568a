//! A session plans one computation and runs it, under options that never change.
//!
//! There are three calls, and everything else in the engine is made of them:
//!
//! 1. [`Session::platform`] chooses the back end, and describes the machine to the planner.
//! 2. [`Session::plan`] has the planner cut a [`Computation`] into stages and tiles.
//! 3. [`Session::run`] has the runtime carry that plan out, and sums up what it cost.
//!
//! A job with a tolerance, for example, asks for one platform, and then plans and runs several
//! computations on it: the result, its probes, and any parts that must be done again.

mod monitor;
mod planning;
mod platform;
mod running;

use std::sync::Arc;

use einstream_plan::Interrupt;
use einstream_tensor::{Error, OptionName, Result, message};

use crate::config::{self, Config, MAX_THREADS};
use crate::options::Options;
use crate::tuning::Tuning;

pub use monitor::{Monitor, Progress};
pub use planning::{BoundPlan, OutputSpec};
pub use platform::{Basis, Platform};

/// A job's options, over the configuration as it was when the session began.
#[derive(Clone)]
pub struct Session {
    options: Options,
    config: Arc<Config>,
    interrupt: Interrupt,
    /// What to use in place of the stored tuning, while `tune` tries one out.
    trial_tuning: Option<Arc<Tuning>>,
    /// What an earlier plan of the same job was made from. It overrides the options.
    earlier_basis: Option<Arc<Basis>>,
    /// That plan itself, if this process made it.
    earlier_plan: Option<Arc<planning::KeptPlan>>,
}

impl Session {
    /// A session for work that einstream sets itself: only `options` can ask for a tolerance or a
    /// precision.
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self {
            options,
            config: config::current()?,
            interrupt: Interrupt::default(),
            trial_tuning: None,
            earlier_basis: None,
            earlier_plan: None,
        })
    }

    /// A session for a user's job, to which the configured tolerance and precision apply too.
    pub fn for_user(options: Options) -> Result<Self> {
        let mut session = Self::new(options)?;
        session.options = session.options.with_accuracy_of(&session.config.defaults);
        Ok(session)
    }

    /// A session like this one, under other options.
    #[must_use]
    pub fn with_options(&self, options: Options) -> Self {
        Self { options, ..self.clone() }
    }

    /// The same session, whose planning stops once `interrupt` is raised.
    #[must_use]
    pub fn interrupted_by(self, interrupt: Interrupt) -> Self {
        Self { interrupt, ..self }
    }

    /// The same session, with `tuning` in place of what is stored.
    #[must_use]
    pub fn trying(self, tuning: Tuning) -> Self {
        Self { trial_tuning: Some(Arc::new(tuning)), ..self }
    }

    /// The same session, which plans from `basis` whatever its options say. The planner is pure, so
    /// it then makes the plan that an earlier run made from that basis.
    #[must_use]
    pub fn following(self, basis: Basis) -> Self {
        Self { earlier_basis: Some(Arc::new(basis)), ..self }
    }

    /// The options as they were given.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// What stops its planning.
    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }

    /// The most bytes that it may allocate.
    pub fn budget_bytes(&self) -> usize {
        self.options.memory.unwrap_or_else(|| self.config.memory())
    }

    /// The most compute threads.
    pub fn threads(&self) -> Result<usize> {
        let threads = self.options.threads.unwrap_or_else(|| self.config.threads());
        if !(1..=MAX_THREADS).contains(&threads) {
            let refusal =
                message!(OptionName::Threads, " must be from 1 to {MAX_THREADS}, not {threads}");
            return Err(Error::request(refusal));
        }
        Ok(threads)
    }
}
