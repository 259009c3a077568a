//! What happens many times a second in a run: Python's signal handlers, and the progress bar.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::Result;

#[derive(Default)]
struct State {
    /// Made at the first pulse, which a short run never has.
    bar: OnceLock<Py<PyAny>>,
    /// The exception that stopped the run.
    raised: OnceLock<PyErr>,
}

#[derive(Default)]
pub struct Pulse(Arc<State>);

impl Pulse {
    /// The callback for a run. `option` is the user's `progress=`.
    pub fn callback(
        &self,
        option: Option<Py<PyAny>>,
    ) -> impl Fn(f64) -> ControlFlow<()> + Send + Sync + use<> {
        let state = Arc::clone(&self.0);
        move |share| {
            let outcome = Python::attach(|py| {
                py.check_signals()?;
                if state.bar.get().is_none() {
                    let bar = py.import("einstream._progress")?.call_method1("Bar", (&option,))?;
                    _ = state.bar.set(bar.unbind());
                }
                state
                    .bar
                    .get()
                    .map_or(Ok(()), |bar| bar.call_method1(py, "show", (share,)).map(drop))
            });
            outcome.map_or_else(
                |raised| ControlFlow::Break(_ = state.raised.set(raised)),
                ControlFlow::Continue,
            )
        }
    }

    /// The test of whether a signal has stopped the planning.
    pub fn interrupt(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        /// Taking the interpreter's lock more often would slow planning down.
        const PAUSE: Duration = Duration::from_millis(40);
        let state = Arc::clone(&self.0);
        let last_look = Mutex::new(Instant::now());
        move || {
            let mut last_look = last_look.lock().unwrap_or_else(PoisonError::into_inner);
            if last_look.elapsed() >= PAUSE && state.raised.get().is_none() {
                if let Err(raised) = Python::attach(|py| py.check_signals()) {
                    _ = state.raised.set(raised);
                }
                *last_look = Instant::now();
            }
            state.raised.get().is_some()
        }
    }

    /// The outcome of planning, or the exception that stopped it.
    pub fn check<T>(&self, py: Python<'_>, outcome: einstream_tensor::Result<T>) -> Result<T> {
        match self.0.raised.get() {
            Some(raised) => Err(raised.clone_ref(py).into()),
            None => Ok(outcome?),
        }
    }

    /// Takes the bar down, and gives the run's outcome or the exception that stopped it.
    pub fn finish<T>(self, py: Python<'_>, outcome: einstream_tensor::Result<T>) -> Result<T> {
        let closed = self.0.bar.get().map(|bar| bar.call_method0(py, "close")).transpose();
        // What stopped the run matters more than a bar that would not close.
        if self.0.raised.get().is_none() {
            closed?;
        }
        self.check(py, outcome)
    }
}
