//! The norms of the cells of an array.

use einstream_tensor::{ArrayInfo, DType, Dims, Layout, Medium, Region, Result};

use crate::accuracy::runs::Runs;
use crate::array::Array;

/// An array is cut into about this many cells. Tiles follow the cells, so more would skip more, and multiply
/// what is left more slowly.
const CELL_COUNT: usize = 512;

/// A cell has at least this many elements...
const MIN_CELL_LEN: usize = 1 << 12;

/// ...and at most this many, unless there would be more cells than `MAX_CELL_COUNT`.
const MAX_CELL_LEN: usize = 1 << 18;
const MAX_CELL_COUNT: usize = 1 << 18;

/// The number of samples of an array. One in `DIAGONAL_EVERY` lies on its diagonal, where a matrix whose
/// elements decay has its large ones.
const SAMPLE_COUNT: usize = 48;
const DIAGONAL_EVERY: usize = 6;

/// The elements in a sample.
const SAMPLE_LEN: usize = 32;

/// A sample of a compressed array costs a chunk. They may be one in this many.
const CHUNKS_PER_SAMPLE: usize = 16;

pub struct Grid {
    /// The shape of a cell, which is a whole number of any chunks that the array has.
    pub cell: Dims<usize>,
    /// The grid as a layout of bytes, so that a position in it is a cell's number.
    numbering: Layout,
    /// By cell.
    pub norms: Vec<f64>,
}

impl Grid {
    pub fn survey(runs: &mut Runs<'_, '_>, array: &Array<'_>) -> Result<Self> {
        let cell = cell_shape(array.info());
        let norms = runs.survey(|survey| survey.cells(array.source(), &cell))?;
        let numbering =
            Layout::row_major(DType::U8, &Region::whole(&array.info().shape).cells(&cell).shape);
        Ok(Self { cell, numbering, norms })
    }

    /// The norm of the whole array.
    pub fn norm(&self) -> f64 {
        self.norms.iter().map(|norm| norm * norm).sum::<f64>().sqrt()
    }

    /// The norms of the cells that `region` touches.
    pub fn norms_in(&self, region: &Region) -> impl Iterator<Item = f64> {
        region.cells(&self.cell).indices().map(|index| self.norms[self.numbering.position(&index)])
    }
}

/// Doubles the shortest side of a chunk, or of one element, until that makes a large enough cell.
fn cell_shape(info: &ArrayInfo) -> Dims<usize> {
    let len: usize = info.shape.iter().product();
    let wanted_len = (len / CELL_COUNT).clamp(MIN_CELL_LEN, MAX_CELL_LEN).max(len / MAX_CELL_COUNT);
    let mut cell = info.chunks.clone().unwrap_or_else(|| Dims::from_elem(1, info.shape.len()));
    while cell.iter().product::<usize>() < wanted_len {
        let can_grow = info.order.iter().rev().filter(|&&axis| cell[axis] < info.shape[axis]);
        let Some(&axis) = can_grow.min_by_key(|&&axis| cell[axis]) else { break };
        cell[axis] = info.shape[axis].min(2 * cell[axis]);
    }
    cell
}

/// Short runs of an array, at places that are the same in every run.
pub fn samples(info: &ArrayInfo) -> Vec<Region> {
    let mut count = SAMPLE_COUNT;
    if let (Medium::Coded, Some(chunk)) = (info.medium, &info.chunks) {
        count = count.min(Region::whole(&info.shape).cells(chunk).len() / CHUNKS_PER_SAMPLE);
    }
    let mut shape = Dims::from_elem(1, info.shape.len());
    if let Some(&fastest) = info.order.last() {
        shape[fastest] = SAMPLE_LEN.min(info.shape[fastest]);
    }
    let mut rng = fastrand::Rng::with_seed(0);
    let sample = |number: usize| {
        let on_diagonal = rng.f64();
        let start = |(&extent, &len): (&usize, &usize)| {
            let share = if number.is_multiple_of(DIAGONAL_EVERY) { on_diagonal } else { rng.f64() };
            ((share * extent as f64) as usize).saturating_sub(len / 2).min(extent - len)
        };
        Region { start: info.shape.iter().zip(&shape).map(start).collect(), shape: shape.clone() }
    };
    (0..count).map(sample).collect()
}
