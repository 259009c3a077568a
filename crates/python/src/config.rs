//! The configuration and the back ends.

use std::path::PathBuf;

use einstream_engine::config;
use pyo3::prelude::*;

use crate::error::Result;
use crate::logging::relayed;

/// The names of the back ends that can run here: the built-in ones from the fastest, then plugins.
#[pyfunction]
pub fn backends(py: Python<'_>) -> Result<Vec<String>> {
    relayed(py, || Ok(py.detach(einstream_engine::backends::names)?))
}

/// Loads the plugin in the file at `path`, which runs its code. Returns its back end's name.
#[pyfunction]
pub fn register_backend(path: PathBuf) -> Result<String> {
    Ok(einstream_backend::register(&path)?)
}

/// Makes all the changes or none. Returns the settings as JSON.
#[pyfunction]
pub fn configure(py: Python<'_>, changes: Vec<(String, Option<String>)>) -> Result<String> {
    let changes: Vec<_> =
        changes.iter().map(|(key, text)| (key.as_str(), text.as_deref())).collect();
    relayed(py, || {
        config::change(&changes, "run time")?;
        crate::job::json(&config::settings()?)
    })
}

/// The size that `text` gives, or else the configured budget.
#[pyfunction]
pub fn budget(py: Python<'_>, text: Option<&str>) -> Result<usize> {
    relayed(py, || {
        Ok(text.map_or_else(
            || config::current().map(|config| config.memory()),
            einstream_tensor::parse_size,
        )?)
    })
}
