//! A set of a stage's units.

use einstream_plan::Stage;
use einstream_tensor::{DType, Dims, Layout, Region};

const BITS_PER_WORD: usize = u64::BITS as usize;

/// Some of the units of a stage. They form a grid over its target, and are numbered in row-major order.
pub struct UnitSet {
    /// The target's shape.
    shape: Dims<usize>,
    /// The shape of a unit that is not at an edge.
    tile: Dims<usize>,
    /// The grid as a layout of bytes, so that a position in it is a unit's number.
    grid: Layout,
    /// A bit for each unit, as far as the last one in the set.
    words: Vec<u64>,
}

impl UnitSet {
    /// None of the units of `stage`.
    pub fn new(stage: &Stage) -> Self {
        let along_target = |by_label: &[usize]| -> Dims<usize> {
            stage.target_axes.iter().map(|axis| axis.map_or(1, |label| by_label[label])).collect()
        };
        let shape = along_target(&stage.extents);
        let tile = along_target(&stage.tiles);
        let grid = Layout::row_major(DType::U8, &Region::whole(&shape).cells(&tile).shape);
        Self { shape, tile, grid, words: Vec::new() }
    }

    /// How many units the stage has.
    pub fn total(&self) -> usize {
        self.grid.shape.iter().product()
    }

    /// How many are in the set.
    pub fn count(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The number of the unit in which `region` of the target begins.
    pub fn number_of(&self, region: &Region) -> usize {
        self.grid.position(&region.cells(&self.tile).start)
    }

    /// The box of the target that the unit `number` writes.
    pub fn region_of(&self, number: usize) -> Region {
        let mut index = Dims::new();
        for (&stride, &count) in self.grid.strides.iter().zip(&self.grid.shape) {
            index.push(number / stride as usize % count);
        }
        Region::cell(&index, &self.tile).intersect(&Region::whole(&self.shape))
    }

    pub fn insert(&mut self, number: usize) {
        let word = number / BITS_PER_WORD;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (number % BITS_PER_WORD);
    }

    pub fn contains(&self, number: usize) -> bool {
        let word = self.words.get(number / BITS_PER_WORD).copied().unwrap_or(0);
        word & (1 << (number % BITS_PER_WORD)) != 0
    }

    /// Whether every unit that `region` touches is in the set.
    pub fn covers(&self, region: &Region) -> bool {
        let is_in_set = |index: Dims<usize>| self.contains(self.grid.position(&index));
        !self.words.is_empty() && region.cells(&self.tile).indices().all(is_in_set)
    }
}
