//! An output that is some other library's array, and is written through Python a chunk at a time.

use einstream_store::{Sink, Source};
use einstream_tensor::{ArrayInfo, Error, Layout, Region, Result, View, ViewMut};
use pyo3::prelude::*;

use crate::function::Function;
use crate::job::allocate;

pub struct Receiver {
    /// Reads back what was written. Its description is the output's.
    pub reader: Function,
    /// Takes a box's start and an array with its values.
    pub write: Py<PyAny>,
}

impl Sink for Receiver {
    fn info(&self) -> &ArrayInfo {
        &self.reader.info
    }

    /// The array that is handed over stands in for the workspace in the budget.
    fn write(&self, region: &Region, data: &View<'_>, _: &mut [u8]) -> Result<u64> {
        let info = &self.reader.info;
        for part in einstream_engine::array::function::boxes(info, region) {
            let layout = Layout::row_major(info.dtype, &part.shape);
            Python::attach(|py| {
                let (array, mut borrowed) = allocate(py, &layout)?;
                borrowed.view_mut(layout).copy_from(&data.slice(&part.relative_to(region)));
                self.write.call1(py, (&part.start[..], array)).map(drop)
            })
            .map_err(Error::caused_by)?;
        }
        Ok((region.len() * info.dtype.size()) as u64)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.reader.read(region, into, workspace)
    }
}
