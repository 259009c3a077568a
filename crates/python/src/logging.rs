//! The engine's messages, which wait here until the interpreter is back in control.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Once, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;

/// Each with whether it is a warning.
struct Waiting(Mutex<Vec<(bool, String)>>, AtomicBool);

static WAITING: Waiting = Waiting(Mutex::new(Vec::new()), AtomicBool::new(false));

impl Log for Waiting {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("einstream")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let message = (
                record.level() <= Level::Warn,
                einstream_tensor::printable(record.args().to_string()),
            );
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push(message);
            self.1.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// Runs `work`, and then passes on what the engine said meanwhile.
pub fn relayed<T>(
    py: Python<'_>,
    work: impl FnOnce() -> crate::error::Result<T>,
) -> crate::error::Result<T> {
    // Not when the module loads: the command, which is in it too, has a logger of its own.
    static START: Once = Once::new();
    START.call_once(|| {
        _ = log::set_logger(&WAITING).map(|()| log::set_max_level(LevelFilter::Info))
    });
    let outcome = work();
    if WAITING.1.swap(false, Relaxed) {
        let messages =
            std::mem::take(&mut *WAITING.0.lock().unwrap_or_else(PoisonError::into_inner));
        py.import("einstream._errors")?.call_method1("relay", (messages,))?;
    }
    outcome
}
