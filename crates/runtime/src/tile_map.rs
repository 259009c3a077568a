//! A set of the tiles of an array.

use einstream_plan::Stage;
use einstream_tensor::{DType, Dims, Layout, Region};

/// Some of the units of a stage, known by their boxes in its target.
pub struct TileMap {
    shape: Dims<usize>,
    tile: Dims<usize>,
    /// The grid as a layout of bytes, so that a position in it is a tile's number.
    grid: Layout,
    bits: Vec<u64>,
}

impl TileMap {
    /// None of the units of `stage`.
    pub fn new(stage: &Stage) -> Self {
        let along = |sizes: &[usize]| -> Dims<usize> {
            stage.target_axes.iter().map(|axis| axis.map_or(1, |label| sizes[label])).collect()
        };
        let (shape, tile) = (along(&stage.extents), along(&stage.tiles));
        let grid = Layout::row_major(DType::U8, &Region::whole(&shape).cells(&tile).shape);
        Self { shape, tile, grid, bits: Vec::new() }
    }

    /// The number of all the tiles.
    pub fn capacity(&self) -> usize {
        self.grid.shape.iter().product()
    }

    /// The number of those in the set.
    pub fn count(&self) -> usize {
        self.bits.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The number of the tile in which `region` begins.
    pub fn number(&self, region: &Region) -> usize {
        self.grid.position(&region.cells(&self.tile).start)
    }

    /// The box of the tile `number`.
    pub fn region(&self, number: usize) -> Region {
        let index: Dims<usize> = (self.grid.strides.iter().zip(&self.grid.shape))
            .map(|(&stride, count)| number / stride as usize % count)
            .collect();
        Region::cell(&index, &self.tile).intersect(&Region::whole(&self.shape))
    }

    pub fn insert(&mut self, number: usize) {
        self.bits.resize(self.bits.len().max(number / 64 + 1), 0);
        self.bits[number / 64] |= 1 << (number % 64);
    }

    pub fn contains(&self, number: usize) -> bool {
        self.bits.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    /// Whether every tile that `region` touches is in the set.
    pub fn covers(&self, region: &Region) -> bool {
        !self.bits.is_empty()
            && region.cells(&self.tile).indices().all(|at| self.contains(self.grid.position(&at)))
    }
}
