//! What happens many times a second in a run: Python's signal handlers, and the progress bar.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use einstream_store::bytes::add_interrupt_check;
use pyo3::prelude::*;

use crate::error::Result;

thread_local! {
    /// What a signal's handler has raised while this thread waited for a server.
    static RAISED_WHILE_WAITING: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Has a thread that waits for a server run Python's signal handlers. Once one has raised, each later wait ends
/// too, until the call returns with that exception.
pub fn hear_signals_while_waiting() {
    add_interrupt_check(|| {
        if RAISED_WHILE_WAITING.with_borrow(Option::is_none) {
            RAISED_WHILE_WAITING.set(Python::try_attach(|py| py.check_signals().err()).flatten());
        }
        RAISED_WHILE_WAITING.with_borrow(Option::is_some)
    });
}

/// That exception, if there is one.
pub fn take_raised_while_waiting() -> Option<PyErr> {
    RAISED_WHILE_WAITING.take()
}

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
        if let Some(raised) = take_raised_while_waiting() {
            return Err(raised.into());
        }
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
