//! The blocked loops of a product: one driver for every type and instruction set.
//!
//! With A as the shared factor, the loops are:
//!
//! ```text
//! for each batch
//!     for as many blocks of A as the shared slots hold
//!         in parallel: pack those blocks                      (then all threads wait)
//!         in parallel, for each block of columns, or part of one:
//!             for each block of the depth, in order
//!                 pack that block of B into the thread's own slot
//!                 for each packed block of A: multiply, and add to C
//! ```
//!
//! Threads [take work from each other](super::schedule), but each element of C sees the blocks of the
//! depth in order. So the bits do not depend on the threads' timing.
//!
//! Every `unsafe fn` here asks for a [valid](crate::nest#valid-nests) nest, and for a blocking that
//! was made from it.

use std::ops::Range;

use einstream_tensor::even_part;

use super::blocking::Blocking;
use super::form::Side;
use super::gauging::Gauging;
use super::schedule::{Counts, Schedule};
use super::worker::{Blocks, SlotPair, Worker};
use super::{PerMatrix, symmetric};
use crate::address::Address;
use crate::context::Context;
use crate::nest::Nest;

/// Multiply-adds between two looks at the queue and the watch, for small batches.
const BATCH_GRAIN: usize = 1 << 20;

/// One of some equal parts of a batch, which is cut along the factor that is not shared.
#[derive(Clone, Copy)]
struct BatchPart {
    batch: usize,
    part: usize,
    parts: usize,
}

/// All threads work on each batch.
///
/// # Safety
/// See the top of the file.
pub unsafe fn batches_in_turn(nest: &Nest<'_>, blocking: &Blocking<'_>, mut context: Context<'_>) {
    for batch in 0..blocking.form.batch.len() {
        let part = BatchPart { batch, part: 0, parts: 1 };
        // SAFETY: passed on to the caller.
        if !unsafe { one_batch(nest, blocking, part, context.reborrow()) } {
            return;
        }
    }
}

/// Each thread works alone on batches, each of which is cut into at most `parts`. The blocking must be
/// that of one thread.
///
/// # Safety
/// See the top of the file.
pub unsafe fn batches_in_parallel(
    nest: &Nest<'_>,
    blocking: &Blocking<'_>,
    parts: usize,
    mut context: Context<'_>,
) {
    let form = &blocking.form;
    // A symmetric batch is mirrored by the thread that has computed it.
    let most_parts =
        if blocking.is_symmetric { 1 } else { form.outer(blocking.shared.other()).blocks() };
    let parts = parts.min(most_parts);
    let is_one_block =
        [&form.rows, &form.columns, &form.depth].iter().all(|group| group.blocks() == 1);
    let is_simple = is_one_block
        && form.has_plain_factors()
        && form.words.is_none()
        && blocking.product.finish.is_none()
        && !blocking.is_symmetric;
    let batch_points = form.rows.len() * form.columns.len() * form.depth.len();
    context.share(form.batch.len() * parts, |mut solo, queue| {
        if !is_simple {
            while let Some(item) = queue.take_one() {
                let part = BatchPart { batch: item / parts, part: item % parts, parts };
                // SAFETY: the queue gives each part, and so its box of C, to one thread.
                if !unsafe { one_batch(nest, blocking, part, solo.reborrow()) } {
                    return;
                }
            }
            return;
        }
        let slots = SlotPair {
            a: solo.take(blocking.slot_bytes(Side::A)),
            b: solo.take(blocking.slot_bytes(Side::B)),
        };
        let progress = solo.progress;
        let mut gauging = Gauging::new(nest, &blocking.product, form, &solo);
        let mut worker = Worker::new(blocking, solo);
        while let Some(batches) = queue.take(BATCH_GRAIN.div_ceil(batch_points)) {
            // SAFETY: as above, and the slots are this thread's.
            unsafe { small_batches(nest, blocking, &mut worker, slots, batches.clone()) };
            if let Some(gauging) = &mut gauging {
                // SAFETY: as above.
                unsafe { measure_small_batches(nest, blocking, gauging, batches.clone()) };
            }
            if !progress.advance(batches.len() * batch_points) {
                return;
            }
        }
    });
}

/// Batches of one block each, with plain factors, for which only the addresses change.
///
/// # Safety
/// See the top of the file. No other thread may use the slots, or these batches of C.
unsafe fn small_batches(
    nest: &Nest<'_>,
    blocking: &Blocking<'_>,
    worker: &mut Worker<'_>,
    slots: SlotPair,
    batches: Range<usize>,
) {
    let form = &blocking.form;
    let rows = &form.rows.block(0);
    let columns = &form.columns.block(0);
    let depth = &form.depth.block(0);
    worker.prepare_packer(Side::A, form.a.lead, rows, depth);
    worker.prepare_packer(Side::B, form.b.lead, columns, depth);
    worker.prepare_product(nest, &Blocks { rows, columns, depth });
    let operands = form.operands(nest);
    let fastest = form.batch.axes[0];
    let steps = operands.map(|operand| operand.strides[fastest]);
    let mut batch = batches.start;
    while batch < batches.end {
        // The batches from here to the end of the fastest axis lie at equal steps.
        let first = form.batch.block(batch);
        let count = (nest.extents[fastest] - first.start[0]).min(batches.end - batch);
        let mut at =
            operands.map(|operand| operand.address.offset(form.batch.offset(&first, operand)));
        for _ in 0..count {
            // SAFETY: `at` is one batch of each operand, which is one block of the prepared shape.
            unsafe {
                if blocking.a_pitch.is_some() {
                    worker.pack_prepared(Side::A, at.a, slots.a);
                }
                if blocking.b_panels.is_some() {
                    worker.pack_prepared(Side::B, at.b, slots.b);
                }
                worker.multiply(at, slots, blocking.product.accumulate);
            }
            at = PerMatrix {
                a: at.a.offset(steps.a),
                b: at.b.offset(steps.b),
                c: at.c.offset(steps.c),
            };
        }
        batch += count;
    }
}

/// Measures the matrices of batches that [`small_batches`] has just computed.
///
/// # Safety
/// As for that.
unsafe fn measure_small_batches(
    nest: &Nest<'_>,
    blocking: &Blocking<'_>,
    gauging: &mut Gauging<'_>,
    batches: Range<usize>,
) {
    let form = &blocking.form;
    let [rows, columns, depth] =
        &[&form.rows, &form.columns, &form.depth].map(|group| group.block(0));
    let blocks = &Blocks { rows, columns, depth };
    let mut one = nest.clone();
    for batch in batches {
        let block = form.batch.block(batch);
        for (moved, operand) in one.operands.iter_mut().zip(&nest.operands) {
            moved.address = operand.address.offset(form.batch.offset(&block, operand));
        }
        // SAFETY: `one` begins at this batch.
        unsafe {
            gauging.factor(&one, Side::A, blocks);
            gauging.factor(&one, Side::B, blocks);
            gauging.result(&one, blocks);
        }
    }
}

/// Computes one batch, or a part of it, on all the threads of `context`. Returns whether to go on.
///
/// # Safety
/// See the top of the file. Other threads may be working on other parts.
unsafe fn one_batch(
    nest: &Nest<'_>,
    blocking: &Blocking<'_>,
    BatchPart { batch, part, parts }: BatchPart,
    mut context: Context<'_>,
) -> bool {
    let form = &blocking.form;
    let private_blocks = form.outer(blocking.shared.other()).blocks();
    let private = even_part(private_blocks, part, parts);
    let nest = &mut nest.clone();
    nest.narrow_to(&form.batch, &form.batch.block(batch));
    let slots = context.take(blocking.shared_slots * blocking.slot_bytes(blocking.shared));
    for outer in even_ranges(form.outer(blocking.shared).blocks(), blocking.shared_slots) {
        for depths in even_ranges(form.depth.blocks(), blocking.shared_slots / outer.len()) {
            let shared = SharedBlocks { nest, blocking, slots, outer: outer.clone(), depths };
            // SAFETY: the nest is one batch of a valid one, and the ranges were cut to fit the slots.
            unsafe {
                shared.pack(context.reborrow());
                shared.multiply(&private, context.reborrow());
            }
            if !context.progress.advance(0) {
                return false;
            }
        }
    }
    if blocking.is_symmetric {
        // SAFETY: the output of this batch, which is as `symmetric::applies` wants it.
        unsafe { symmetric::mirror(nest.output(), form, context) };
    }
    true
}

/// Cuts `0..count` into the fewest ranges of at most `limit`, of nearly equal lengths.
fn even_ranges(count: usize, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = count.div_ceil(limit);
    (0..parts).map(move |part| even_part(count, part, parts))
}

/// The blocks of the shared factor that are packed at one time.
struct SharedBlocks<'a> {
    /// One batch.
    nest: &'a Nest<'a>,
    blocking: &'a Blocking<'a>,
    /// The first of the slots, of which there is one for each of `outer` by each of `depths`.
    slots: Address,
    /// The numbers of the blocks along the factor's rows or columns.
    outer: Range<usize>,
    /// The numbers of the blocks along the depth.
    depths: Range<usize>,
}

impl SharedBlocks<'_> {
    fn slot(&self, outer: usize, depth: usize) -> Address {
        let index = (depth - self.depths.start) * self.outer.len() + outer - self.outer.start;
        self.slots.add(index * self.blocking.slot_bytes(self.blocking.shared))
    }

    /// Packs each block into its slot.
    ///
    /// # Safety
    /// See the top of the file. Nothing else may use the slots.
    unsafe fn pack(&self, mut context: Context<'_>) {
        let Blocking { ref form, shared: side, .. } = *self.blocking;
        if self.blocking.slot_bytes(side) == 0 {
            return;
        }
        context.share(self.outer.len() * self.depths.len(), |solo, queue| {
            let mut worker = Worker::new(self.blocking, solo);
            while let Some(item) = queue.take_one() {
                let outer = self.outer.start + item / self.depths.len();
                let depth = self.depths.start + item % self.depths.len();
                let outer_block = form.outer(side).block(outer);
                let depth_block = form.depth.block(depth);
                // SAFETY: the queue gives each block, and so each slot, to one thread.
                unsafe {
                    worker.pack(
                        self.nest,
                        side,
                        &outer_block,
                        &depth_block,
                        self.slot(outer, depth),
                    )
                };
            }
        });
    }

    /// Multiplies the packed blocks with the other factor's `private_blocks`.
    ///
    /// # Safety
    /// See the top of the file. [`Self::pack`] must have filled the slots.
    unsafe fn multiply(&self, private_blocks: &Range<usize>, mut context: Context<'_>) {
        let Self { nest, blocking, .. } = *self;
        let form = &blocking.form;
        let private_side = blocking.shared.other();
        let shared_count = self.outer.len();
        let cells = private_blocks.len() * shared_count;
        let counts = Counts { cells, run: shared_count, depths: self.depths.len() };
        let schedule = Schedule::new(counts, context.threads());
        context.share(schedule.shares(), |mut solo, queue| {
            let private_slot = solo.take(blocking.slot_bytes(private_side));
            let progress = solo.progress;
            let mut gauging = Gauging::new(nest, &blocking.product, form, &solo);
            let mut worker = Worker::new(blocking, solo);
            // The numbers of the block that the private slot holds.
            let mut packed = None;
            for step in schedule.steps(queue) {
                let number = private_blocks.start + step.cell / shared_count;
                let outer = self.outer.start + step.cell % shared_count;
                let depth_index = self.depths.start + step.depth;
                let private = &form.outer(private_side).block(number);
                let shared = &form.outer(blocking.shared).block(outer);
                let depth = &form.depth.block(depth_index);
                if packed.replace((number, depth_index)) != Some((number, depth_index)) {
                    // SAFETY: a block of the nest, into this thread's slot.
                    unsafe { worker.pack(nest, private_side, private, depth, private_slot) };
                }
                let shared_slot = self.slot(outer, depth_index);
                let (blocks, slots) = match private_side {
                    Side::A => (
                        Blocks { rows: private, columns: shared, depth },
                        SlotPair { a: private_slot, b: shared_slot },
                    ),
                    Side::B => (
                        Blocks { rows: shared, columns: private, depth },
                        SlotPair { a: shared_slot, b: private_slot },
                    ),
                };
                let corners = worker.prepare_product(nest, &blocks);
                let accumulate = blocking.product.accumulate || depth_index > 0;
                let completes_sums = depth_index + 1 == form.depth.blocks();
                // SAFETY: the slots hold these blocks, nothing writes the shared ones now, and the
                // schedule gives a block of C to one thread at a time.
                unsafe {
                    worker.multiply(corners, slots, accumulate);
                    if completes_sums {
                        worker.finish(nest, &blocks);
                    }
                    // Each block of a factor is measured where it meets the first block of the other.
                    if let Some(gauging) = &mut gauging {
                        if outer == 0 {
                            gauging.factor(nest, private_side, &blocks);
                        }
                        if number == 0 {
                            gauging.factor(nest, blocking.shared, &blocks);
                        }
                        if completes_sums && !blocking.is_symmetric {
                            gauging.result(nest, &blocks);
                        }
                    }
                }
                if !progress.advance(private.len() * shared.len() * depth.len()) {
                    return;
                }
            }
        });
    }
}
