//! What happens many times a second in a run: Python's signal handlers, and the progress bar.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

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

    /// Takes the bar down, and gives the run's outcome or the exception that stopped it.
    pub fn finish<T>(self, py: Python<'_>, outcome: einstream::Result<T>) -> Result<T> {
        let closed = self.0.bar.get().map(|bar| bar.call_method0(py, "close")).transpose();
        if let Some(raised) = self.0.raised.get() {
            return Err(raised.clone_ref(py).into());
        }
        closed?;
        Ok(outcome?)
    }
}
