//! The norms of the cells of an array.

use einstream_store::PartNorms;
use einstream_tensor::{ArrayInfo, DType, Dims, Layout, Medium, Region, Result};

use super::kept::kept_norms;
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

/// How an array is cut into cells.
pub struct Cells {
    /// The shape of a cell, which is a whole number of any chunks that the array has.
    pub shape: Dims<usize>,
    /// The cells as a layout of bytes, so that a position in it is a cell's number.
    numbering: Layout,
}

impl Cells {
    pub fn of(info: &ArrayInfo) -> Self {
        let shape = cell_shape(info);
        let numbering =
            Layout::row_major(DType::U8, &Region::whole(&info.shape).cells(&shape).shape);
        Self { shape, numbering }
    }

    pub fn count(&self) -> usize {
        self.numbering.shape.iter().product()
    }

    /// The number of the cell at `index` among the cells.
    pub fn number(&self, index: &[usize]) -> usize {
        self.numbering.position(index)
    }
}

pub struct Grid {
    pub cells: Cells,
    /// By cell: an upper bound on its norm.
    pub norms: Vec<f64>,
}

impl Grid {
    /// The grid of `array`, from its file if that has the norms, and else from a survey.
    pub fn of(runs: &mut Runs<'_, '_>, array: &Array<'_>) -> Result<Self> {
        let cells = Cells::of(array.info());
        let norms = match kept_norms(array) {
            Some(norms) => norms,
            None => runs.survey(|survey| survey.cells(array.source(), &cells.shape))?,
        };
        // So that the same is left out, wherever the norms are from.
        Ok(Self { cells, norms: norms.into_iter().map(PartNorms::rounded_up).collect() })
    }

    /// The norm of the whole array.
    pub fn norm(&self) -> f64 {
        self.norms.iter().map(|norm| norm * norm).sum::<f64>().sqrt()
    }

    /// The norms of the cells that `region` touches.
    pub fn norms_in(&self, region: &Region) -> impl Iterator<Item = f64> {
        region.cells(&self.cells.shape).indices().map(|index| self.norms[self.cells.number(&index)])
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
