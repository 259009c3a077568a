//! Axes that play one role, cut into blocks.
//!
//! A block is a box, not a range of the flattened index. So it can span the fastest axis of two
//! operands at once, and both move whole cache lines.

use einstream_tensor::Dims;

use crate::nest::{Nest, Operand};
use crate::table::Walk;

/// A run of this many bytes streams as well as any longer one.
const LONG_RUN_BYTES: usize = 8192;

/// Some axes of a nest, fastest first, and the extents of a full block.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub axes: Dims<usize>,
    extents: Dims<usize>,
    pub tiles: Dims<usize>,
}

/// One box of a [`Group`].
#[derive(Clone, Debug, Default)]
pub struct Block {
    pub start: Dims<usize>,
    pub extents: Dims<usize>,
}

impl Block {
    pub fn len(&self) -> usize {
        self.extents.iter().product()
    }
}

/// What a block should be like.
pub struct Wish<'a> {
    /// The most points.
    pub limit: usize,
    /// The number of points should be a multiple of this.
    pub quantum: usize,
    /// Operands that want long runs, each with its weight in the memory traffic.
    pub movers: &'a [(&'a Operand, f64)],
    /// Groups whose blocks are already chosen. Runs continue through them.
    pub settled: &'a [&'a Group],
}

impl Group {
    /// A group of one block.
    pub fn new(nest: &Nest, axes: Dims<usize>) -> Self {
        let extents: Dims<usize> = axes.iter().map(|&axis| nest.extents[axis]).collect();
        Self { axes, tiles: extents.clone(), extents }
    }

    /// The same group with blocks of one point.
    pub fn pointwise(mut self) -> Self {
        self.tiles.fill(1);
        self
    }

    pub fn len(&self) -> usize {
        self.extents.iter().product()
    }

    pub fn block_len(&self) -> usize {
        self.tiles.iter().product()
    }

    pub fn blocks(&self) -> usize {
        self.extents.iter().zip(&self.tiles).map(|(extent, &tile)| extent.div_ceil(tile)).product()
    }

    pub fn block(&self, mut index: usize) -> Block {
        let mut block = Block::default();
        for (&extent, &tile) in self.extents.iter().zip(&self.tiles) {
            let count = extent.div_ceil(tile);
            let start = index % count * tile;
            block.start.push(start);
            block.extents.push(tile.min(extent - start));
            index /= count;
        }
        block
    }

    /// Bytes from `operand`'s first element to the block's.
    pub fn offset(&self, block: &Block, operand: &Operand) -> isize {
        self.axes.iter().zip(&block.start).map(|(&a, &at)| at as isize * operand.strides[a]).sum()
    }

    /// How `operand` moves through a block of `extents`.
    pub fn walk(&self, extents: &[usize], operand: &Operand) -> Walk {
        Walk::new(self.axes.iter().zip(extents).map(|(&a, &extent)| (extent, operand.strides[a])))
    }

    /// Lets blocks span the first axis only, and at most `limit` indices of it.
    pub fn cut_first(&mut self, limit: usize, quantum: usize) {
        self.tiles.fill(1);
        if let Some(&extent) = self.extents.first() {
            self.tiles[0] = even(extent, limit, quantum);
        }
    }

    /// Chooses the blocks: doubles, again and again, the axis that ends the costliest short run.
    pub fn cut(&mut self, nest: &Nest, wish: &Wish<'_>) {
        let limit = wish.limit.max(1);
        self.tiles.clone_from(&self.extents);
        if self.len() <= limit {
            return;
        }
        if self.axes.len() == 1 {
            return self.cut_first(limit, wish.quantum);
        }
        self.tiles.fill(1);
        self.tiles[0] = self.extents[0].min(wish.quantum).min(limit);
        let orders: Vec<_> = wish.movers.iter().map(|(operand, _)| operand.axes()).collect();
        let mut last_grown = 0;
        loop {
            let len = self.block_len();
            let grown = |i: usize| {
                let room = limit / (len / self.tiles[i]);
                let unit = if i == 0 { wish.quantum } else { 1 };
                let whole = self.extents[i] <= room.min(2 * self.tiles[i]);
                let tile =
                    if whole { self.extents[i] } else { room.min(2 * self.tiles[i]) / unit * unit };
                (tile > self.tiles[i]).then_some((i, tile))
            };
            let wanted = (wish.movers.iter().zip(&orders))
                .filter_map(|(&(operand, weight), order)| {
                    let (i, run) = self.end_of_run(nest, wish.settled, operand, order)?;
                    Some((grown(i)?, weight / run as f64))
                })
                .max_by(|a, b| a.1.total_cmp(&b.1));
            let Some((i, tile)) =
                wanted.map(|w| w.0).or_else(|| (0..self.axes.len()).find_map(grown))
            else {
                break;
            };
            (self.tiles[i], last_grown) = (tile, i);
        }
        for i in 0..self.axes.len() {
            let others = self.block_len() / self.tiles[i];
            let quantum = match i {
                0 => wish.quantum,
                _ if i == last_grown => wish.quantum / gcd(wish.quantum, others),
                _ => 1,
            };
            // A transposing pack moves eight indices at a time.
            let transposed = i > 0 && wish.movers.iter().any(|m| m.0.is_contiguous(self.axes[i]));
            self.tiles[i] =
                even(self.extents[i], self.tiles[i], if transposed { 8 } else { quantum });
        }
    }

    /// The position in this group of the axis at which `operand`'s run ends, and the run's bytes.
    fn end_of_run(
        &self,
        nest: &Nest,
        settled: &[&Self],
        operand: &Operand,
        order: &[usize],
    ) -> Option<(usize, usize)> {
        let position = |group: &Self, axis| group.axes.iter().position(|&a| a == axis);
        let mut run = operand.dtype.size();
        for &axis in order {
            let own = position(self, axis);
            let tile = (own.map(|i| self.tiles[i]))
                .or_else(|| settled.iter().find_map(|g| Some(g.tiles[position(g, axis)?])))
                .unwrap_or(nest.extents[axis]);
            run = run.saturating_mul(tile);
            if tile < nest.extents[axis] {
                return own.filter(|_| run < LONG_RUN_BYTES).map(|i| (i, run));
            }
        }
        None
    }
}

/// The tile of at most `limit` that cuts `extent` most evenly, in multiples of `quantum`.
fn even(extent: usize, limit: usize, quantum: usize) -> usize {
    let limit = limit.max(1);
    if extent <= limit {
        return extent;
    }
    let quantum = if limit < quantum { 1 } else { quantum };
    extent.div_ceil(extent.div_ceil(limit / quantum * quantum)).next_multiple_of(quantum)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
