//! Axes that play one role, cut into blocks.
//!
//! A block is a box, not a range of the flattened index. So it can span the fastest axis of two
//! operands at once, and both move whole cache lines. In `kai,kj->jia` the rows are `i`, the fastest
//! axis of the first factor, and `a`, that of the result.
//! A block of 64 rows might take 8 indices of each, where a range would take 64 of one.

use einstream_tensor::Dims;

use crate::nest::{Nest, Operand};
use crate::offsets::Walk;

/// A run of this many bytes streams as well as any longer one.
const LONG_RUN_BYTES: usize = 8192;

/// A transposing pack moves this many indices at a time.
const TRANSPOSED_MULTIPLE: usize = 8;

/// Some axes of a nest, fastest first, and how they are cut.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub axes: Dims<usize>,
    extents: Dims<usize>,
    /// The extents of a full block. The last block along an axis may be shorter.
    pub block_extents: Dims<usize>,
}

/// One box of a [`Group`], with an entry for each of its axes.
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

/// An operand that wants long runs of neighbours, and its weight in the memory traffic.
#[derive(Clone, Copy)]
pub struct Traffic<'a> {
    pub operand: &'a Operand,
    pub weight: f64,
}

/// What the blocks of a group should be like.
pub struct BlockGoal<'a> {
    /// The most points in a block.
    pub max_len: usize,
    /// The number of points should be a multiple of this.
    pub multiple: usize,
    pub traffic: &'a [Traffic<'a>],
    /// Groups whose blocks are already chosen. Runs continue through them.
    pub settled: &'a [&'a Group],
}

/// A longer block extent for the axis at `position` in a group.
#[derive(Clone, Copy)]
struct Growth {
    position: usize,
    extent: usize,
}

/// A run of `bytes` that ends because a block does, along the axis at `position` in a group.
struct ShortRun {
    position: usize,
    bytes: usize,
}

impl Group {
    /// A group of one block.
    pub fn new(nest: &Nest<'_>, axes: Dims<usize>) -> Self {
        let extents: Dims<usize> = axes.iter().map(|&axis| nest.extents[axis]).collect();
        Self { axes, block_extents: extents.clone(), extents }
    }

    /// The same group with blocks of one point.
    pub fn pointwise(mut self) -> Self {
        self.block_extents.fill(1);
        self
    }

    /// The number of points.
    pub fn len(&self) -> usize {
        self.extents.iter().product()
    }

    /// The number of points in a full block.
    pub fn block_len(&self) -> usize {
        self.block_extents.iter().product()
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.extents
            .iter()
            .zip(&self.block_extents)
            .map(|(all, &full)| all.div_ceil(full))
            .product()
    }

    /// The block of this number. Numbers run fastest along the first axis.
    pub fn block(&self, mut index: usize) -> Block {
        let mut block = Block::default();
        for (&all, &full) in self.extents.iter().zip(&self.block_extents) {
            let count = all.div_ceil(full);
            let start = index % count * full;
            block.start.push(start);
            block.extents.push(full.min(all - start));
            index /= count;
        }
        block
    }

    /// Bytes from `operand`'s first element to the block's.
    pub fn offset(&self, block: &Block, operand: &Operand) -> isize {
        let starts = self.axes.iter().zip(&block.start);
        starts.map(|(&axis, &start)| start as isize * operand.strides[axis]).sum()
    }

    /// How `operand` moves through a block of `extents`.
    pub fn walk(&self, extents: &[usize], operand: &Operand) -> Walk {
        let axes = self.axes.iter().zip(extents);
        Walk::new(axes.map(|(&axis, &extent)| (extent, operand.strides[axis])))
    }

    /// Lets blocks span the first axis only, and at most `max_len` indices of it.
    pub fn cut_first(&mut self, max_len: usize, multiple: usize) {
        self.block_extents.fill(1);
        if let Some(&extent) = self.extents.first() {
            self.block_extents[0] = even_extent(extent, max_len, multiple);
        }
    }

    /// Chooses the blocks. It starts from a tiny one, and again and again doubles the axis that
    /// ends the costliest short run, until the block is full.
    pub fn cut(&mut self, nest: &Nest<'_>, goal: &BlockGoal<'_>) {
        let max_len = goal.max_len.max(1);
        self.block_extents.clone_from(&self.extents);
        if self.len() <= max_len {
            return;
        }
        if self.axes.len() == 1 {
            return self.cut_first(max_len, goal.multiple);
        }
        self.block_extents.fill(1);
        self.block_extents[0] = self.extents[0].min(goal.multiple).min(max_len);
        let orders: Vec<_> = goal.traffic.iter().map(|traffic| traffic.operand.axes()).collect();
        let mut last_grown = 0;
        while let Some(growth) = self.best_growth(nest, goal, &orders) {
            self.block_extents[growth.position] = growth.extent;
            last_grown = growth.position;
        }
        self.even_out(goal, last_grown);
    }

    /// The growth that lengthens the costliest short run, or else the first that is possible.
    /// `orders` has the axes of each operand in `goal.traffic`, fastest first.
    fn best_growth(
        &self,
        nest: &Nest<'_>,
        goal: &BlockGoal<'_>,
        orders: &[Dims<usize>],
    ) -> Option<Growth> {
        let mut best = None;
        let mut highest_cost = 0.0;
        for (traffic, order) in goal.traffic.iter().zip(orders) {
            let Some(run) = self.short_run(nest, goal.settled, traffic.operand, order) else {
                continue;
            };
            let Some(growth) = self.growth(run.position, goal) else { continue };
            // Proportional to the number of runs. Of equal costs the last wins.
            let cost = traffic.weight / run.bytes as f64;
            if cost >= highest_cost {
                best = Some(growth);
                highest_cost = cost;
            }
        }
        best.or_else(|| (0..self.axes.len()).find_map(|position| self.growth(position, goal)))
    }

    /// The axis at `position` doubled, or as near to that as there is room for.
    fn growth(&self, position: usize, goal: &BlockGoal<'_>) -> Option<Growth> {
        let present = self.block_extents[position];
        let room = goal.max_len.max(1) / (self.block_len() / present);
        let most = room.min(2 * present);
        let multiple = if position == 0 { goal.multiple } else { 1 };
        let whole = self.extents[position];
        let extent = if whole <= most { whole } else { most / multiple * multiple };
        (extent > present).then_some(Growth { position, extent })
    }

    /// Shrinks the blocks so that the last along each axis is about as long as the others.
    fn even_out(&mut self, goal: &BlockGoal<'_>, last_grown: usize) {
        for (position, &axis) in self.axes.iter().enumerate() {
            let present = self.block_extents[position];
            let multiple = if position == 0 {
                goal.multiple
            } else if goal.traffic.iter().any(|traffic| traffic.operand.is_contiguous(axis)) {
                TRANSPOSED_MULTIPLE
            } else if position == last_grown {
                // This axis makes up what the others lack of the multiple.
                goal.multiple / gcd(goal.multiple, self.block_len() / present)
            } else {
                1
            };
            self.block_extents[position] = even_extent(self.extents[position], present, multiple);
        }
    }

    /// The run of neighbours that `operand` has in a block, if it is short and it is this group
    /// that ends it. `order` has the operand's axes, fastest first.
    fn short_run(
        &self,
        nest: &Nest<'_>,
        settled: &[&Self],
        operand: &Operand,
        order: &[usize],
    ) -> Option<ShortRun> {
        let mut bytes = operand.dtype.size();
        for &axis in order {
            // An axis that no group has cut yet counts as whole.
            let extent = (self.block_extent_along(axis))
                .or_else(|| settled.iter().find_map(|group| group.block_extent_along(axis)))
                .unwrap_or(nest.extents[axis]);
            bytes = bytes.saturating_mul(extent);
            if extent < nest.extents[axis] {
                let position = self.position_of(axis)?;
                return (bytes < LONG_RUN_BYTES).then_some(ShortRun { position, bytes });
            }
        }
        None
    }

    fn position_of(&self, axis: usize) -> Option<usize> {
        self.axes.iter().position(|&member| member == axis)
    }

    fn block_extent_along(&self, axis: usize) -> Option<usize> {
        Some(self.block_extents[self.position_of(axis)?])
    }
}

/// The block extent of at most `limit` that cuts `extent` most evenly, in multiples of `multiple`.
/// For 1000, 384 and 8 that is 336: three blocks are needed, and 334 is rounded up.
fn even_extent(extent: usize, limit: usize, multiple: usize) -> usize {
    let limit = limit.max(1);
    if extent <= limit {
        return extent;
    }
    let multiple = if limit < multiple { 1 } else { multiple };
    let blocks = extent.div_ceil(limit / multiple * multiple);
    extent.div_ceil(blocks).next_multiple_of(multiple)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
