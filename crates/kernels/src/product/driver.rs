//! The blocked loops of a product: one driver for every type and instruction set.

use std::ops::Range;

use super::blocking::{Blocking, Side};
use super::symmetric;
use super::worker::{Blocks, Worker};
use crate::address::Address;
use crate::crew::Crew;
use crate::group::Block;
use crate::nest::Nest;

/// Multiply-adds between two looks at the queue and the watch, for small batches.
const BATCH_GRAIN: usize = 1 << 20;

/// All threads work on each batch.
pub fn batches_in_turn(nest: &Nest, blocking: &Blocking<'_>, crew: Crew<'_>) {
    for batch in 0..blocking.roles.batch.len() {
        if !one_batch(nest, blocking, batch, crew) {
            return;
        }
    }
}

/// Each thread works on batches of its own.
pub fn batches_in_parallel(nest: &Nest, blocking: &Blocking<'_>, crew: Crew<'_>) {
    let roles = &blocking.roles;
    let is_one_block = [&roles.rows, &roles.columns, &roles.depth].iter().all(|g| g.blocks() == 1);
    let is_plain = roles.a.is_plain
        && roles.b.is_plain
        && blocking.product.finish.is_none()
        && roles.packing.is_none();
    let points = roles.rows.len() * roles.columns.len() * roles.depth.len();
    crew.share(roles.batch.len(), |mut solo, queue| {
        if !is_one_block || !is_plain || blocking.is_symmetric {
            while queue.take(1).is_some_and(|item| one_batch(nest, blocking, item.start, solo)) {}
            return;
        }
        let slots = [Side::A, Side::B].map(|side| solo.take(blocking.block_bytes(side)));
        let mut worker = Worker::new(blocking, solo);
        while let Some(batches) = queue.take(BATCH_GRAIN.div_ceil(points)) {
            small_batches(nest, blocking, &mut worker, slots, batches.clone());
            if !solo.advance(batches.len() * points) {
                return;
            }
        }
    });
}

/// Batches of one block each, for which only the addresses change.
fn small_batches(
    nest: &Nest,
    blocking: &Blocking<'_>,
    worker: &mut Worker<'_>,
    slots: [Address; 2],
    batches: Range<usize>,
) {
    let roles = &blocking.roles;
    let [rows, columns, depth] = &[&roles.rows, &roles.columns, &roles.depth].map(|g| g.block(0));
    worker.prepare_packer(Side::A, roles.a.lead, rows, depth);
    worker.prepare_packer(Side::B, roles.b.lead, columns, depth);
    let origins = worker.prepare_product(nest, &Blocks { rows, columns, depth });
    let operands = [roles.a.lead, roles.b.lead, nest.output()];
    let fastest = roles.batch.axes[0];
    let mut batch = batches.start;
    while batch < batches.end {
        let block = roles.batch.block(batch);
        let count = (nest.extents[fastest] - block.start[0]).min(batches.end - batch);
        let mut at = [0, 1, 2].map(|i| origins[i].offset(roles.batch.offset(&block, operands[i])));
        let steps = operands.map(|operand| operand.strides[fastest]);
        for _ in 0..count {
            if blocking.a_pitch.is_some() {
                worker.pack_prepared(Side::A, at[0], slots[0]);
            }
            if blocking.b_panels.is_some() {
                worker.pack_prepared(Side::B, at[1], slots[1]);
            }
            worker.multiply(at, slots, blocking.product.accumulate);
            at = [0, 1, 2].map(|i| at[i].offset(steps[i]));
        }
        batch += count;
    }
}

/// Returns whether to go on.
fn one_batch(nest: &Nest, blocking: &Blocking<'_>, batch: usize, mut crew: Crew<'_>) -> bool {
    let roles = &blocking.roles;
    let nest = &mut nest.clone();
    nest.narrow_to(&roles.batch, &roles.batch.block(batch));
    let address = crew.take(blocking.shared_slots * blocking.block_bytes(blocking.shared));
    let (across, deep) = (blocking.blocks(blocking.shared), roles.depth.blocks());
    for blocks in evenly(across, blocking.shared_slots) {
        for depths in evenly(deep, blocking.shared_slots / blocks.len()) {
            let panel = Panel { nest, blocking, address, blocks: blocks.clone(), depths };
            panel.pack(crew);
            panel.multiply(crew);
            if !crew.advance(0) {
                return false;
            }
        }
    }
    if blocking.is_symmetric {
        symmetric::mirror(nest.output(), roles, crew);
    }
    true
}

/// Cuts `0..count` into the fewest ranges of at most `limit`.
fn evenly(count: usize, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = count.div_ceil(limit);
    (0..parts).map(move |part| count * part / parts..count * (part + 1) / parts)
}

/// The blocks of the shared factor that are packed at one time.
struct Panel<'a> {
    nest: &'a Nest,
    blocking: &'a Blocking<'a>,
    address: Address,
    blocks: Range<usize>,
    depths: Range<usize>,
}

impl Panel<'_> {
    fn slot(&self, block: usize, depth: usize) -> Address {
        let index = (depth - self.depths.start) * self.blocks.len() + block - self.blocks.start;
        self.address.add(index * self.blocking.block_bytes(self.blocking.shared))
    }

    fn block(&self, side: Side, index: usize) -> Block {
        let roles = &self.blocking.roles;
        if side == Side::A { &roles.rows } else { &roles.columns }.block(index)
    }

    fn pack(&self, crew: Crew<'_>) {
        let side = self.blocking.shared;
        if self.blocking.block_bytes(side) == 0 {
            return;
        }
        crew.share(self.blocks.len() * self.depths.len(), |solo, queue| {
            let mut worker = Worker::new(self.blocking, solo);
            while let Some(item) = queue.take(1) {
                let block = self.blocks.start + item.start / self.depths.len();
                let depth = self.depths.start + item.start % self.depths.len();
                let (slot, depth) =
                    (self.slot(block, depth), self.blocking.roles.depth.block(depth));
                worker.pack(self.nest, side, &self.block(side, block), &depth, slot);
            }
        });
    }

    /// Each item is a block of the other factor with a block of this panel, through its depth.
    fn multiply(&self, crew: Crew<'_>) {
        let Self { nest, blocking, .. } = *self;
        let (side, across) = (blocking.shared.other(), self.blocks.len());
        crew.share(blocking.blocks(side) * across, |mut solo, queue| {
            let own_slot = solo.take(blocking.block_bytes(side));
            let mut worker = Worker::new(blocking, solo);
            while let Some(items) = queue.take(across) {
                let own = &self.block(side, items.start / across);
                for level in self.depths.clone() {
                    let depth = &blocking.roles.depth.block(level);
                    worker.pack(nest, side, own, depth, own_slot);
                    for index in items.clone().map(|item| self.blocks.start + item % across) {
                        let (shared, slot) =
                            (&self.block(blocking.shared, index), self.slot(index, level));
                        let (blocks, slots) = match side {
                            Side::A => {
                                (Blocks { rows: own, columns: shared, depth }, [own_slot, slot])
                            }
                            Side::B => {
                                (Blocks { rows: shared, columns: own, depth }, [slot, own_slot])
                            }
                        };
                        let sources = worker.prepare_product(nest, &blocks);
                        worker.multiply(sources, slots, blocking.product.accumulate || level > 0);
                        if level + 1 == blocking.roles.depth.blocks() {
                            worker.finish(nest, &blocks);
                        }
                        if !solo.advance(own.len() * shared.len() * depth.len()) {
                            return;
                        }
                    }
                }
            }
        });
    }
}
