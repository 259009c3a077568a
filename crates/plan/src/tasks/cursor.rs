//! The counters of a stage's loops.

use einstream_tensor::{Dims, Region};

use crate::plan::Stage;
use crate::term::Label;

/// Turns of a nest of loops that follow each other and form a box: `count` turns of the loop at
/// `depth`, each with all the turns of the loops inside it. With no loops, it is the one turn.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub depth: usize,
    pub count: usize,
}

/// The present tile of every label. A loop that is not running is at its first tile.
///
/// Where a method takes `loops`, they are the labels of a nest, outermost first.
pub struct Cursor<'a> {
    stage: &'a Stage,
    /// By label: the number of its present tile.
    positions: Vec<usize>,
    /// By label: how many tiles from there count as the present one. It is 1 unless it is widened.
    widths: Vec<usize>,
}

impl<'a> Cursor<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        let labels = stage.extents.len();
        Self { stage, positions: vec![0; labels], widths: vec![1; labels] }
    }

    /// The number of a label's present tile.
    pub fn position(&self, label: Label) -> usize {
        self.positions[label]
    }

    /// The turns of a label's loop that are left, with the present one.
    pub fn turns_left(&self, label: Label) -> usize {
        self.stage.tile_count(label) - self.positions[label]
    }

    /// How many turns of a nest come before the present one.
    pub fn turns_before(&self, loops: &[Label]) -> usize {
        let mut turns = 0;
        for &label in loops {
            turns = turns * self.stage.tile_count(label) + self.positions[label];
        }
        turns
    }

    /// Goes to the turn of a nest that has `turn` others before it.
    pub fn seek(&mut self, loops: &[Label], mut turn: usize) {
        for &label in loops.iter().rev() {
            let count = self.stage.tile_count(label);
            self.positions[label] = turn % count;
            turn /= count;
        }
    }

    /// The number of the present tile of each of `labels`.
    pub fn point(&self, labels: &[Label]) -> Dims<usize> {
        labels.iter().map(|&label| self.positions[label]).collect()
    }

    pub fn go_to(&mut self, labels: &[Label], point: &[usize]) {
        for (&label, &position) in labels.iter().zip(point) {
            self.positions[label] = position;
        }
    }

    pub fn is_at_last_turn(&self, loops: &[Label]) -> bool {
        loops.iter().all(|&label| self.turns_left(label) == 1)
    }

    /// Goes to the next turn of a nest. After the last, it returns false, and is at the first again.
    pub fn advance(&mut self, loops: &[Label]) -> bool {
        for &label in loops.iter().rev() {
            if self.turns_left(label) > 1 {
                self.positions[label] += 1;
                return true;
            }
            self.positions[label] = 0;
        }
        false
    }

    /// Like [`advance`](Self::advance), but past a whole stretch that begins at the present turn.
    pub fn advance_past(&mut self, loops: &[Label], stretch: Stretch) -> bool {
        for (depth, &label) in loops.iter().enumerate() {
            self.positions[label] += self.width_in(stretch, depth, label) - 1;
        }
        self.advance(loops)
    }

    /// Goes back to the first turn of a nest.
    pub fn rewind(&mut self, loops: &[Label]) {
        for &label in loops {
            self.positions[label] = 0;
        }
    }

    /// Makes regions cover a whole stretch from the present turn, until [`narrow`](Self::narrow).
    pub fn widen(&mut self, loops: &[Label], stretch: Stretch) {
        for (depth, &label) in loops.iter().enumerate().skip(stretch.depth) {
            self.widths[label] = self.width_in(stretch, depth, label);
        }
    }

    /// Makes regions cover one turn of a nest again.
    pub fn narrow(&mut self, loops: &[Label]) {
        for &label in loops {
            self.widths[label] = 1;
        }
    }

    /// The turns of a nest that regions now cover.
    pub fn covered_turns(&self, loops: &[Label]) -> u64 {
        loops.iter().map(|&label| self.widths[label] as u64).fold(1, u64::saturating_mul)
    }

    /// How many tiles of `label`, whose loop is at `depth`, a stretch covers.
    fn width_in(&self, stretch: Stretch, depth: usize, label: Label) -> usize {
        match depth.cmp(&stretch.depth) {
            std::cmp::Ordering::Less => 1,
            std::cmp::Ordering::Equal => stretch.count,
            std::cmp::Ordering::Greater => self.stage.tile_count(label),
        }
    }

    /// The present box of an array with these axes.
    pub fn array_region(&self, axes: &[Option<Label>]) -> Region {
        self.region(axes.iter().copied())
    }

    /// The present box along `labels`.
    pub fn label_region<'l>(&self, labels: impl IntoIterator<Item = &'l Label>) -> Region {
        self.region(labels.into_iter().map(|&label| Some(label)))
    }

    fn region(&self, axes: impl Iterator<Item = Option<Label>>) -> Region {
        let mut region = Region { start: Dims::new(), shape: Dims::new() };
        for axis in axes {
            let Some(label) = axis else {
                region.start.push(0);
                region.shape.push(1);
                continue;
            };
            let tile = self.stage.tiles[label];
            let start = self.positions[label] * tile;
            region.start.push(start);
            region.shape.push((self.widths[label] * tile).min(self.stage.extents[label] - start));
        }
        region
    }
}
