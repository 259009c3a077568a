//! Living beside h5py, which may hold a file's latest values, or the lock that reading them takes.

use std::path::Path;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

/// What a function of `einstream._h5py` answers; no, if h5py is not loaded.
fn ask(function: &str, arguments: impl for<'py> PyCallArgs<'py>) -> bool {
    Python::attach(|py| {
        let answer = || {
            if !py.import("sys")?.getattr("modules")?.contains("h5py")? {
                return Ok(false);
            }
            py.import("einstream._h5py")?.call_method1(function, arguments)?.extract()
        };
        answer().unwrap_or_else(|error: PyErr| {
            error.write_unraisable(py, None);
            false
        })
    })
}

/// Has h5py flush the file at `path`, if it has that open for writing. Returns whether it has.
pub fn flush_if_held(path: &Path) -> bool {
    ask("flush_if_held", (path.to_owned(),))
}

/// Whether this thread is within a call of h5py's, as in the callback of `visititems`.
pub fn is_locked_by_this_thread() -> bool {
    ask("is_locked_by_this_thread", ())
}
