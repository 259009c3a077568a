//! An array whose boxes a Python function computes.

use einstream_engine::array::function;
use einstream_store::Source;
use einstream_tensor::{ArrayInfo, Error, Region, Result, View, ViewMut};
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::Borrowed;

pub struct Function {
    pub info: ArrayInfo,
    /// Takes a box's start and shape, and returns an array of that shape and of the right type.
    pub compute: Py<PyAny>,
    /// Called when a run has ended.
    pub rest: Option<Py<PyAny>>,
}

impl Source for Function {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn needs_calling_thread(&self) -> bool {
        crate::h5py::is_locked_by_this_thread()
    }

    fn rest(&self) {
        if let Some(rest) = &self.rest {
            Python::attach(|py| {
                rest.call0(py).map_or_else(|error| error.write_unraisable(py, None), drop)
            });
        }
    }

    /// The array that the function returns stands in for the workspace in the budget.
    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        for part in function::boxes(&self.info, region) {
            Python::attach(|py| {
                let call = || {
                    self.compute
                        .bind(py)
                        .call1((&part.start[..], &part.shape[..]))?
                        .cast_into::<PyUntypedArray>()
                        .map_err(PyErr::from)
                };
                let (array, layout) =
                    Borrowed::new(&call().map_err(Error::caused_by)?, self.info.dtype)?;
                if layout.shape != part.shape {
                    return Err(Error::request("the function returned a box of the wrong shape"));
                }
                into.slice(&part.relative_to(region))
                    .copy_from(&View { bytes: array.as_ref(), layout });
                Ok(())
            })?;
        }
        Ok((region.len() * self.info.dtype.size()) as u64)
    }
}
