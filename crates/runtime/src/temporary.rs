//! An array between two stages.

use std::path::Path;

use einstream_store::{Backing, Scratch, Source};
use einstream_tensor::{ArrayInfo, Layout, Region, Result, View, ViewMut};

use crate::executor::Target;
use crate::pool::{Buffer, Pool};
use crate::tile_map::TileMap;

pub struct Temporary {
    storage: Storage,
    info: ArrayInfo,
    /// The tiles that the stage which wrote it knew to be zero.
    pub zeros: Option<TileMap>,
}

enum Storage {
    Resident(Buffer, Layout),
    Spilled(Box<Scratch>),
}

impl Temporary {
    /// Only a temporary in memory has a layout.
    pub fn create(info: &ArrayInfo, pool: &Pool, scratch: &Path) -> Result<Self> {
        let storage = match info.layout.clone() {
            Some(layout) => {
                Storage::Resident(pool.take(info.bytes() as usize, "a temporary")?, layout)
            }
            None => Storage::Spilled(Box::new(Scratch::create(scratch, info)?)),
        };
        Ok(Self { storage, info: info.clone(), zeros: None })
    }

    pub fn target(&mut self) -> Target<'_> {
        match &mut self.storage {
            Storage::Resident(bytes, layout) => {
                Target::Memory(ViewMut { bytes, layout: layout.clone() })
            }
            Storage::Spilled(scratch) => Target::Sink(&**scratch),
        }
    }
}

impl Source for Temporary {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        match &self.storage {
            Storage::Resident(bytes, _) => Some(Backing::Memory(bytes)),
            Storage::Spilled(_) => None,
        }
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.zeros.as_ref().is_some_and(|zeros| zeros.covers(region))
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        match &self.storage {
            Storage::Resident(bytes, layout) => {
                into.copy_from(&View { bytes, layout: layout.slice(region) });
                Ok(0)
            }
            Storage::Spilled(scratch) => scratch.read(region, into, workspace),
        }
    }
}
