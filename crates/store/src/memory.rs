//! Arrays in memory.

use einstream_tensor::{ArrayInfo, Error, Layout, Medium, Region, Result, ViewMut};

use crate::{Backing, Source};

/// An array in the bytes that `B` holds or borrows.
pub struct Memory<B> {
    bytes: B,
    layout: Layout,
    info: ArrayInfo,
}

impl<B: AsRef<[u8]>> Memory<B> {
    /// Checks that `layout` stays within `bytes`.
    pub fn new(bytes: B, layout: Layout) -> Result<Self> {
        let len = bytes.as_ref().len();
        if layout.strides.len() != layout.shape.len() || !layout.fits(len) {
            return Err(Error::request(format!(
                "an array of shape {:?} with strides {:?} does not fit the {len} bytes given",
                layout.shape, layout.strides
            )));
        }
        Ok(Self { bytes, info: ArrayInfo::strided(layout.clone(), Medium::Memory), layout })
    }
}

impl<B: AsRef<[u8]> + Send + Sync> Source for Memory<B> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::Memory(self.bytes.as_ref()))
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        Backing::Memory(self.bytes.as_ref()).read(self.layout.slice(region), into, workspace)
    }
}
