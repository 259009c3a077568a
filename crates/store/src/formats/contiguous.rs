//! An array whose elements lie at fixed strides in one file, as most formats can store it.

use std::sync::Arc;

use einstream_tensor::{
    ArrayInfo, Layout, Medium, Region, Result, SIEVE_BYTES, View, ViewMut, checked_bytes,
};

use super::Opened;
use super::boxes::{read_box, write_box};
use crate::bytes::{SharedObject, Writeback};
use crate::commit::StagedFile;
use crate::{Backing, Seal, Sink, Source};

/// What planning needs to know of an array at `layout` in a file.
pub fn file_info(layout: Layout) -> ArrayInfo {
    let info = ArrayInfo::strided(layout, Medium::Plain);
    ArrayInfo { workspace_bytes: SIEVE_BYTES.min(info.bytes() as usize), ..info }
}

/// An array at fixed strides in a file.
pub struct Contiguous {
    file: SharedObject,
    layout: Layout,
    info: ArrayInfo,
    is_big_endian: bool,
}

impl Contiguous {
    /// Checks that the file holds all of `layout`, whose strides must not be negative.
    pub fn new(file: SharedObject, layout: Layout, is_big_endian: bool) -> Result<Self> {
        let bytes = checked_bytes(layout.dtype, &layout.shape)
            .map_err(|error| error.within(file.path().display()))?;
        let reach = layout.reach().map_or(usize::MAX, |reach| reach.len());
        file.require(layout.offset.saturating_add(if bytes == 0 { 0 } else { reach }) as u64)?;
        Ok(Self { file, info: file_info(layout.clone()), layout, is_big_endian })
    }

    /// The same, as an array whose values come from `file` alone.
    pub fn open(file: &SharedObject, layout: Layout, is_big_endian: bool) -> Result<Opened> {
        Ok(Opened::in_file(Self::new(Arc::clone(file), layout, is_big_endian)?, &**file))
    }

    fn bytes(&self) -> Backing<'_> {
        Backing::Object { object: &*self.file, is_big_endian: self.is_big_endian }
    }
}

impl Source for Contiguous {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(self.bytes())
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.bytes().read(self.layout.slice(region), into, workspace)
    }
}

/// An array being written in one piece into a file whose metadata is complete.
pub struct ContiguousSink {
    staged: StagedFile,
    layout: Layout,
    info: ArrayInfo,
    starts_as_zeros: bool,
    writeback: Writeback,
}

impl ContiguousSink {
    pub fn begin(
        staged: StagedFile,
        layout: Layout,
        starts_as_zeros: bool,
    ) -> Result<Box<dyn Sink>> {
        let bytes = checked_bytes(layout.dtype, &layout.shape)?;
        staged.file().reserve((layout.offset + bytes) as u64)?;
        let writeback = Writeback::new(staged.file(), bytes);
        let info = file_info(layout.clone());
        Ok(Box::new(Self { staged, layout, info, starts_as_zeros, writeback }))
    }

    /// Sends the rows that `region` ends on their way to the disk. Parts of rows are not sent: they would
    /// reach it as many small requests, several times slower.
    fn send_finished_rows(&self, region: &Region) {
        let order = self.layout.order();
        // Rows follow each other along the slowest axis on which the box is longer than 1.
        let axes_of_a_row = order.iter().skip_while(|&&axis| region.shape[axis] == 1).skip(1);
        let mut rows = region.clone();
        for &axis in axes_of_a_row {
            if region.end(axis) < self.layout.shape[axis] {
                return;
            }
            rows.start[axis] = 0;
            rows.shape[axis] = self.layout.shape[axis];
        }
        let rows = self.layout.slice(&rows);
        self.writeback.send(rows.offset..rows.offset + rows.reach().unwrap_or_default().len());
    }
}

impl Sink for ContiguousSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.starts_as_zeros
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let layout = self.layout.slice(region);
        let bytes = write_box(self.staged.file(), &layout, data, workspace)?;
        self.send_finished_rows(region);
        Ok(bytes)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        read_box(self.staged.file(), &self.layout.slice(region), &mut into, workspace)
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        self.staged.commit(seal)
    }
}
