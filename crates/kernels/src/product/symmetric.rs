//! A matrix times its own transpose: the upper triangle is computed, and copied onto the lower.

use einstream_tensor::Program;

use super::Product;
use super::form::MatrixForm;
use crate::context::Context;
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep};

/// The rows of the lower triangle that a thread fills at a time.
const BAND_ROWS: usize = 64;

/// With a shorter sum, the arithmetic that is saved does not repay the pass that mirrors.
const MIN_DEPTH: usize = 256;

/// Whether the output is symmetric in its rows and columns, and large enough to gain from it.
pub fn applies(nest: &Nest<'_>, product: &Product<'_>, form: &MatrixForm<'_>) -> bool {
    let (&[row], &[column]) = (&form.rows.axes[..], &form.columns.axes[..]) else { return false };
    let a = form.a.lead;
    let b = form.b.lead;
    let is_transpose = form.has_plain_factors()
        && a.address == b.address
        && a.strides[row] == b.strides[column]
        && nest.extents[row] == nest.extents[column]
        && (form.depth.axes.iter().chain(&form.batch.axes))
            .all(|&axis| a.strides[axis] == b.strides[axis]);
    // What is added to the sums, or done to them, need not be symmetric.
    let stays_symmetric = (!product.accumulate || product.is_symmetric) && product.finish.is_none();
    let pays = form.rows.len() > form.kernel.lanes && form.depth.len() >= MIN_DEPTH;
    is_transpose && stays_symmetric && pays
}

/// Copies the upper triangle of one batch's output onto the lower.
///
/// # Safety
/// `output` must be one batch of the output of a valid nest, for whose form [`applies`] holds.
pub unsafe fn mirror(output: &Operand, form: &MatrixForm<'_>, mut context: Context<'_>) {
    let side = form.rows.len();
    let down = output.strides[form.rows.axes[0]];
    let right = output.strides[form.columns.axes[0]];
    let at = |row: usize, column: usize| {
        output.address.offset(row as isize * down + column as isize * right)
    };
    let copy = Program::input(0, output.dtype);
    context.share(side.div_ceil(BAND_ROWS), |mut solo, queue| {
        while let Some(band) = queue.take_one() {
            let start = band * BAND_ROWS;
            let end = side.min(start + BAND_ROWS);
            // A band is a rectangle, left of column `start`, and a small triangle.
            let upper = Operand::new(at(0, start), output.dtype, &[right, down]);
            let lower = Operand::new(at(start, 0), output.dtype, &[down, right]);
            let rectangle = Nest::of(&[end - start, start], [upper, lower]);
            // SAFETY: all threads only read above the diagonal, and each writes its own band below.
            unsafe {
                sweep::run(&rectangle, &Sweep::map(&copy), solo.uncounted());
                for row in start..end {
                    for column in start..row {
                        let from = at(column, row).0;
                        at(row, column).0.copy_from_nonoverlapping(from, output.dtype.size());
                    }
                }
            }
        }
    });
}
