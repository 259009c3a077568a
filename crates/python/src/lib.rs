//! `einstream._native`: the thin layer between the Python package and the engine.
//! `_native.pyi` documents it from the other side.
//!
//! # How to read it
//!
//! numpy's conventions live in the Python sources, and the work in the engine. Between them, `node` is
//! a lazy tensor, and `job` runs one with the GIL released; start there. `array`, `function`, `location` and `h5py`
//! turn Python's objects into operands. `error`, `logging` and `progress` carry news back. `config`,
//! `quantize`, `direct` and `layer` wrap the engine's modules of those names, and `work_log` serves a benchmark.

mod array;
mod config;
mod direct;
mod error;
mod function;
mod h5py;
mod job;
mod layer;
mod location;
mod logging;
mod node;
mod progress;
mod quantize;
mod receiver;
mod work_log;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::config::{backends, budget, configure, register_backend};
    #[pymodule_export]
    use crate::direct::{Prepared, direct_einsum, direct_many, direct_tensordot};
    #[pymodule_export]
    use crate::job::{KeptPlan, emit, forecast, quick_einsum, restart, run, run_together, verify};
    #[pymodule_export]
    use crate::layer::linear_layer;
    #[pymodule_export]
    use crate::location::{Server, locate, matching_paths};
    #[pymodule_export]
    use crate::node::{Node, bind, operations, ufuncs};
    #[pymodule_export]
    use crate::quantize::{Codes, Recipe, Statistics, conv2d, load_blocks};
    #[pymodule_export]
    use crate::work_log::{start_work_log, stop_work_log};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        _ = einstream_store::FLUSH_IF_HELD.set(crate::h5py::flush_if_held);
        crate::progress::hear_signals_while_waiting();
        Ok(())
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, python: OsString) -> u8 {
        py.detach(|| einstream_cli::main(arguments, &python))
    }
}
