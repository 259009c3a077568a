//! An array on a server: any source, with the cost of reaching it added to what the planner is told.

use einstream_tensor::{ArrayInfo, Link, Region, Result, ViewMut};

use crate::{Backing, Coded, Source, StoredLines};

pub struct Linked {
    source: Box<dyn Source>,
    info: ArrayInfo,
}

impl Linked {
    pub fn new(source: Box<dyn Source>, link: Link) -> Self {
        Self { info: ArrayInfo { link: Some(link), ..source.info().clone() }, source }
    }
}

impl Source for Linked {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        self.source.backing()
    }

    fn quantized(&self) -> Option<&dyn Coded> {
        self.source.quantized()
    }

    fn lines(&self) -> Option<&dyn StoredLines> {
        self.source.lines()
    }

    fn is_slow_to_start(&self) -> bool {
        self.source.is_slow_to_start()
    }

    fn expect(&self, region: &Region) -> bool {
        self.source.expect(region)
    }

    fn rest(&self) {
        self.source.rest();
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.source.is_zero(region)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.source.read(region, into, workspace)
    }
}
