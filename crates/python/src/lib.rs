//! `einstream._native`: the thin layer between the Python package and the `einstream` crate.
//! `_native.pyi` documents it from the other side.

mod array;
mod error;
mod function;
mod job;
mod node;
mod progress;
mod quantize;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::job::{forecast, quick_einsum, run};
    #[pymodule_export]
    use crate::node::Node;
    #[pymodule_export]
    use crate::quantize::{Codes, Recipe, Statistics, conv2d};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The names of the back ends that can run on this machine, fastest first.
    #[pyfunction]
    fn backends() -> Vec<String> {
        einstream::backends()
    }

    #[pyfunction]
    fn budget(text: Option<&str>) -> crate::error::Result<usize> {
        Ok(text.map_or_else(|| Ok(einstream::internal::default_memory()), einstream::parse_size)?)
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| einstream_cli::main(arguments))
    }
}
