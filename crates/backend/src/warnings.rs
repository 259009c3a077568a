//! Warnings, which a process gives once each however many jobs it runs.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use crate::{Backend, cpu};

/// Logs `message` as a warning, unless this process has done so before.
pub fn warn_once(message: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = GIVEN.lock().unwrap_or_else(PoisonError::into_inner).insert(message.into());
    if is_new {
        log::warn!("{message}");
    }
}

/// Warns that the processor took over work from `backend`. Returns the warning.
pub fn fell_back(backend: &dyn Backend, why: &str) -> String {
    warn_of_replacement(backend.name(), why)
}

/// The same for the back end called `name`. `why` follows that name: "failed its self-test".
pub fn warn_of_replacement(name: &str, why: &str) -> String {
    let warning = format!("the back end {name} {why}; {} takes its place", cpu::best().name());
    warn_once(&warning);
    warning
}
