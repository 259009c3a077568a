//! Memory that a run both reads and writes, as `beta` asks.
//!
//! Tiles are copied out and in. That is sound because each box of the result needs only the same
//! box of the old contents, which is read before it is written.

use std::sync::{Arc, PoisonError, RwLock};

use einstream_store::{Sink, Source};
use einstream_tensor::{ArrayInfo, Layout, Medium, Region, Result, View, ViewMut};

#[derive(Clone)]
pub struct Update<'a> {
    bytes: Arc<RwLock<&'a mut [u8]>>,
    layout: Layout,
    info: ArrayInfo,
}

impl<'a> Update<'a> {
    pub fn new(view: ViewMut<'a>) -> Self {
        let info =
            ArrayInfo { layout: None, ..ArrayInfo::strided(view.layout.clone(), Medium::Plain) };
        Self { bytes: Arc::new(RwLock::new(view.bytes)), layout: view.layout, info }
    }
}

impl Source for Update<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let bytes = self.bytes.read().unwrap_or_else(PoisonError::into_inner);
        into.copy_from(&View { bytes: &bytes, layout: self.layout.slice(region) });
        Ok(0)
    }
}

impl Sink for Update<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.read(region, into, workspace)
    }

    fn write(&self, region: &Region, data: &View<'_>, _: &mut [u8]) -> Result<u64> {
        let mut bytes = self.bytes.write().unwrap_or_else(PoisonError::into_inner);
        ViewMut { bytes: &mut bytes, layout: self.layout.slice(region) }.copy_from(data);
        Ok(0)
    }
}
