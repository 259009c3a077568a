//! An array between two stages.

use std::path::Path;

use einstream_store::{Backing, Scratch, Source};
use einstream_tensor::{ArrayInfo, Layout, Region, Result, View, ViewMut};

use crate::executor::Target;
use crate::pool::{Buffer, Pool};

pub enum Temporary {
    Resident(Resident),
    Spilled(Scratch),
}

pub struct Resident {
    buffer: Buffer,
    layout: Layout,
    info: ArrayInfo,
}

impl Temporary {
    /// Only a temporary in memory has a layout.
    pub fn create(info: &ArrayInfo, pool: &Pool, scratch: &Path) -> Result<Self> {
        Ok(match info.layout.clone() {
            Some(layout) => {
                let buffer = pool.take(info.bytes() as usize, "a temporary")?;
                Self::Resident(Resident { buffer, layout, info: info.clone() })
            }
            None => Self::Spilled(Scratch::create(scratch, info)?),
        })
    }

    pub fn target(&mut self) -> Target<'_> {
        match self {
            Self::Resident(Resident { buffer, layout, .. }) => {
                Target::Memory(ViewMut { bytes: buffer, layout: layout.clone() })
            }
            Self::Spilled(scratch) => Target::Sink(scratch),
        }
    }

    pub fn source(&self) -> &dyn Source {
        match self {
            Self::Resident(resident) => resident,
            Self::Spilled(scratch) => scratch,
        }
    }
}

impl Source for Resident {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::Memory(&self.buffer))
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        into.copy_from(&View { bytes: &self.buffer, layout: self.layout.slice(region) });
        Ok(0)
    }
}
