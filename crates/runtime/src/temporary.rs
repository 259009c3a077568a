//! An array between two stages.

use std::path::Path;

use einstream_store::{Backing, Scratch, Source};
use einstream_tensor::{ArrayInfo, Layout, Region, Result, View, ViewMut};

use crate::executor::Target;
use crate::pool::{Buffer, Pool};
use crate::unit_set::UnitSet;

/// The target of one stage, and then a source of later ones.
pub struct Temporary {
    storage: Storage,
    info: ArrayInfo,
    /// The units that its stage found to be zero, once that stage is done.
    pub zero_units: Option<UnitSet>,
}

enum Storage {
    Resident(Buffer, Layout),
    Spilled(Box<Scratch>),
}

impl Temporary {
    /// In memory if the planner gave `info` a layout, and else in a file in the folder `scratch`.
    pub fn create(info: &ArrayInfo, pool: &Pool, scratch: &Path) -> Result<Self> {
        let storage = match info.layout.clone() {
            Some(layout) => {
                Storage::Resident(pool.take(info.bytes() as usize, "a temporary")?, layout)
            }
            None => Storage::Spilled(Box::new(Scratch::create(scratch, info)?)),
        };
        Ok(Self { storage, info: info.clone(), zero_units: None })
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
        self.zero_units.as_ref().is_some_and(|units| units.covers(region))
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
