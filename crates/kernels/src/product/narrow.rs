//! Many small products whose rows fit one vector. Tables and packing would cost more than the
//! arithmetic, so the batch loop is inside the kernel and everything is read where it lies.

use std::marker::PhantomData;

use super::Product;
use super::roles::Roles;
use crate::address::Address;
use crate::crew::Crew;
use crate::isa::{MultiplyAdd, PREFETCH_BYTES, Routine, prefetch};
use crate::nest::Nest;

/// Rows that are summed at a time.
const ROWS: usize = 4;

/// Beyond this many multiply-adds in a product, the general kernel's wider tiles win.
const MAX_POINTS: usize = 1024;

/// Products at fixed steps. Each array of three is for A, B and C.
#[derive(Clone, Copy, Debug)]
pub struct Batches {
    count: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    addresses: [Address; 3],
    batch_steps: [isize; 3],
    row_steps: [isize; 3],
    depth_steps: [isize; 3],
    accumulate: bool,
}

/// Runs the product if it is of this kind, and returns whether it was.
pub fn run(nest: &Nest, product: &Product<'_>, roles: &Roles<'_>, crew: Crew<'_>) -> bool {
    let (&[row], &[column], &[level], &[batch, ..]) = (
        &roles.rows.axes[..],
        &roles.columns.axes[..],
        &roles.depth.axes[..],
        &roles.batch.axes[..],
    ) else {
        return false;
    };
    let Some(kernel) = roles.kernel.narrow else { return false };
    let operands = [roles.a.lead, roles.b.lead, nest.output()];
    let [rows, columns, depth] = [row, column, level].map(|axis| nest.extents[axis]);
    let applies = roles.a.is_plain
        && roles.b.is_plain
        && product.finish.is_none()
        && !nest.output().dtype.is_complex()
        && operands[1..].iter().all(|operand| operand.is_contiguous(column))
        // Whole vectors of B are read in place by the general kernel too.
        && (columns < roles.kernel.lanes || (columns == roles.kernel.lanes && rows <= ROWS))
        && rows.saturating_mul(depth) <= MAX_POINTS / columns;
    if !applies {
        return false;
    }
    let steps = |axis: usize| operands.map(|operand| operand.strides[axis]);
    let mut group = roles.batch.clone();
    group.cut_first(4096, 1);
    crew.share(group.blocks(), |solo, queue| {
        while let Some(item) = queue.take(1) {
            let block = group.block(item.start);
            let batches = Batches {
                count: block.len(),
                rows,
                columns,
                depth,
                addresses: operands
                    .map(|operand| operand.address.offset(group.offset(&block, operand))),
                batch_steps: steps(batch),
                row_steps: steps(row),
                depth_steps: steps(level),
                accumulate: product.accumulate,
            };
            // SAFETY: the steps are the nest's, and each block of batches goes to one thread.
            unsafe { kernel(&batches) };
            if !solo.advance(block.len() * rows * columns * depth) {
                return;
            }
        }
    });
    true
}

pub struct Narrow<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for Narrow<V> {
    type Arguments = Batches;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn run(&batches: &Batches) {
        let Batches {
            rows,
            addresses: [mut a, mut b, mut c],
            batch_steps,
            row_steps,
            depth_steps,
            ..
        } = batches;
        // SAFETY: rows past the edge repeat the last one and are not stored, and the mask selects
        // the columns that exist.
        unsafe {
            let mask = V::mask(0, batches.columns);
            // The hardware does not fetch ahead of masked accesses.
            let ahead = batch_steps
                .map(|step| step * PREFETCH_BYTES.div_ceil(step.unsigned_abs().max(1)) as isize);
            for _ in 0..batches.count {
                let mut first = 0;
                while first < rows {
                    let offset = |i: usize, operand: usize| {
                        (first + i).min(rows - 1) as isize * row_steps[operand]
                    };
                    let mut sums = [V::zero(); ROWS];
                    for level in 0..batches.depth as isize {
                        prefetch(b.offset(level * depth_steps[1] + ahead[1]));
                        let factor = V::load_masked(b.offset(level * depth_steps[1]), mask);
                        for i in 0..ROWS {
                            sums[i] = sums[i].add_product(
                                V::splat(a.offset(offset(i, 0) + level * depth_steps[0])),
                                factor,
                            );
                        }
                    }
                    for i in 0..ROWS {
                        let to = c.offset(offset(i, 2));
                        prefetch(a.offset(offset(i, 0) + ahead[0]));
                        prefetch(to.offset(ahead[2]));
                        if first + i < rows {
                            if batches.accumulate {
                                sums[i].add(V::load_masked(to, mask))
                            } else {
                                sums[i]
                            }
                            .store_masked(to, mask);
                        }
                    }
                    first += ROWS;
                }
                (a, b, c) =
                    (a.offset(batch_steps[0]), b.offset(batch_steps[1]), c.offset(batch_steps[2]));
            }
        }
    }
}
