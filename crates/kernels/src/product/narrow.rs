//! Many small products whose rows fit one vector. Tables and packing would cost more than the
//! arithmetic, so the batch loop is inside the kernel and everything is read where it lies.

use std::marker::PhantomData;

use super::form::MatrixForm;
use super::{PerMatrix, Product};
use crate::address::Address;
use crate::context::Context;
use crate::isa::{MultiplyAdd, PREFETCH_BYTES, Routine, prefetch};
use crate::nest::Nest;

/// Rows that are summed at a time.
const ROWS: usize = 4;

/// Beyond this many multiply-adds in a product, the general kernel's wider micro-tiles win.
const MAX_POINTS: usize = 1024;

/// The most products between two looks at the queue and the watch.
const MAX_BATCHES_PER_CALL: usize = 4096;

/// `count` products at fixed steps, which are in bytes. Columns are neighbours in B and in C.
#[derive(Clone, Copy, Debug)]
pub struct Batches {
    count: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    addresses: PerMatrix<Address>,
    batch_steps: PerMatrix<isize>,
    row_steps: PerMatrix<isize>,
    depth_steps: PerMatrix<isize>,
    accumulate: bool,
}

/// Runs the product if it is of this kind, and returns whether it was.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and `form` be made from it.
pub unsafe fn run(
    nest: &Nest<'_>,
    product: &Product<'_>,
    form: &MatrixForm<'_>,
    mut context: Context<'_>,
) -> bool {
    let &[row_axis] = &form.rows.axes[..] else { return false };
    let &[column_axis] = &form.columns.axes[..] else { return false };
    let &[depth_axis] = &form.depth.axes[..] else { return false };
    let Some(&batch_axis) = form.batch.axes.first() else { return false };
    let Some(kernel) = form.kernel.narrow else { return false };
    let operands = form.operands(nest);
    let [rows, columns, depth] = [row_axis, column_axis, depth_axis].map(|axis| nest.extents[axis]);
    // The general kernel reads whole vectors of B in place too, and is better from a few rows on.
    let fits_vector = columns < form.kernel.lanes || (columns == form.kernel.lanes && rows <= ROWS);
    let applies = form.has_plain_factors()
        && product.finish.is_none()
        && !operands.c.dtype.is_complex()
        && operands.b.is_contiguous(column_axis)
        && operands.c.is_contiguous(column_axis)
        && fits_vector
        && rows.saturating_mul(depth) <= MAX_POINTS / columns;
    if !applies {
        return false;
    }
    let steps = |axis: usize| operands.map(|operand| operand.strides[axis]);
    let mut group = form.batch.clone();
    group.cut_first(MAX_BATCHES_PER_CALL, 1);
    context.share(group.blocks(), |solo, queue| {
        while let Some(index) = queue.take_one() {
            let block = group.block(index);
            let batches = Batches {
                count: block.len(),
                rows,
                columns,
                depth,
                addresses: operands
                    .map(|operand| operand.address.offset(group.offset(&block, operand))),
                batch_steps: steps(batch_axis),
                row_steps: steps(row_axis),
                depth_steps: steps(depth_axis),
                accumulate: product.accumulate,
            };
            // SAFETY: the steps are the nest's, and each block of batches goes to one thread.
            unsafe { kernel(&batches) };
            if !solo.progress.advance(block.len() * rows * columns * depth) {
                return;
            }
        }
    });
    true
}

/// The kernel for [`Batches`], on vectors of type `V`.
pub struct Narrow<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for Narrow<V> {
    type Arguments = Batches;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn run(&batches: &Batches) {
        let Batches { rows, batch_steps, row_steps, depth_steps, .. } = batches;
        let PerMatrix { mut a, mut b, mut c } = batches.addresses;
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
                    let row = |i: usize| (first + i).min(rows - 1) as isize;
                    let mut sums = [V::zero(); ROWS];
                    for k in 0..batches.depth as isize {
                        prefetch(b.offset(k * depth_steps.b + ahead.b));
                        let b_row = V::load_masked(b.offset(k * depth_steps.b), mask);
                        for i in 0..ROWS {
                            let element = a.offset(row(i) * row_steps.a + k * depth_steps.a);
                            sums[i] = sums[i].add_product(V::splat(element), b_row);
                        }
                    }
                    for i in 0..ROWS {
                        let to = c.offset(row(i) * row_steps.c);
                        prefetch(a.offset(row(i) * row_steps.a + ahead.a));
                        prefetch(to.offset(ahead.c));
                        if first + i < rows {
                            let mut sum = sums[i];
                            if batches.accumulate {
                                sum = sum.add(V::load_masked(to, mask));
                            }
                            sum.store_masked(to, mask);
                        }
                    }
                    first += ROWS;
                }
                a = a.offset(batch_steps.a);
                b = b.offset(batch_steps.b);
                c = c.offset(batch_steps.c);
            }
        }
    }
}
