//! An array that calls its small cells zero.
//!
//! Reading gives its true values all the same, so a tile that has both kinds of cell loses nothing. The bound
//! on what is left out holds for any part of the small cells.

use einstream_store::{Backing, Source};
use einstream_tensor::{ArrayInfo, Region, Result, ViewMut};

use super::cutoff::Cutoff;
use super::grid::Grid;
use crate::array::Array;

pub struct Screened<'a> {
    array: Array<'a>,
    grid: Grid,
    cutoff: Cutoff,
    info: ArrayInfo,
}

impl<'a> Screened<'a> {
    pub fn new(array: Array<'a>, grid: Grid, cutoff: Cutoff) -> Self {
        let mut info = array.info().clone();
        let kept = grid.norms.iter().filter(|&&norm| norm >= cutoff.norm).count();
        info.set_stored_share(kept as f64 / grid.norms.len() as f64, &[0]);
        info.absent_millionths = info.absent_millionths.max(array.info().absent_millionths);
        // The planner draws tiles towards a sparse array's chunks.
        info.chunks.get_or_insert_with(|| grid.cells.shape.clone());
        info.index_bytes += size_of_val(&grid.norms[..]);
        Self { array, grid, cutoff, info }
    }
}

impl Source for Screened<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        self.array.source().backing()
    }

    fn needs_calling_thread(&self) -> bool {
        self.array.source().needs_calling_thread()
    }

    fn rest(&self) {
        self.array.source().rest();
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.grid.norms_in(region).all(|norm| norm < self.cutoff.norm)
            || self.array.source().is_zero(region)
    }

    fn weight(&self, region: &Region) -> f64 {
        self.cutoff
            .unit_norm
            .map_or(f64::INFINITY, |unit| self.grid.norms_in(region).fold(0.0, f64::max) / unit)
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.array.source().read(region, into, workspace)
    }
}
