//! A matrix times its own transpose: half of the work, and a mirror.

use super::Product;
use super::roles::Roles;
use crate::crew::Crew;
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep};

/// The side of the squares that are mirrored at a time.
const SQUARE: usize = 64;

/// Whether the output is symmetric in its rows and columns, and large enough to gain from it.
pub fn applies(nest: &Nest, product: &Product<'_>, roles: &Roles<'_>) -> bool {
    let (&[row], &[column]) = (&roles.rows.axes[..], &roles.columns.axes[..]) else { return false };
    let (a, b) = (roles.a.lead, roles.b.lead);
    let same = |axis: &usize| a.strides[*axis] == b.strides[*axis];
    !product.accumulate
        && roles.packing.is_none()
        && product.finish.is_none()
        && roles.a.is_plain
        && roles.b.is_plain
        && a.address == b.address
        && a.strides[row] == b.strides[column]
        && nest.extents[row] == nest.extents[column]
        && roles.depth.axes.iter().chain(&roles.batch.axes).all(same)
        && roles.rows.len() > roles.kernel.lanes
        && roles.depth.len() >= 256
}

/// Copies the upper triangle of one batch's output onto the lower.
pub fn mirror(output: &Operand, roles: &Roles<'_>, crew: Crew<'_>) {
    let side = roles.rows.len();
    let (down, right) = (output.strides[roles.rows.axes[0]], output.strides[roles.columns.axes[0]]);
    let at = |row: usize, column: usize| {
        output.address.offset(row as isize * down + column as isize * right)
    };
    let program = einstream_tensor::Program::input(0, output.dtype);
    crew.share(side.div_ceil(SQUARE), |solo, queue| {
        while let Some(item) = queue.take(1) {
            let (start, end) = (item.start * SQUARE, side.min(item.end * SQUARE));
            let operand = |address, strides: [isize; 2]| Operand {
                address,
                dtype: output.dtype,
                strides: strides[..].into(),
                decoder: None,
            };
            let operands =
                [operand(at(0, start), [right, down]), operand(at(start, 0), [down, right])];
            let nest = Nest {
                extents: [end - start, start][..].into(),
                operands: operands.into_iter().collect(),
            };
            sweep::run(&nest, &Sweep::map(&program), solo.uncounted());
            for row in start..end {
                for column in start..row {
                    // SAFETY: two elements of the output; no other thread has this square.
                    unsafe {
                        at(row, column)
                            .0
                            .copy_from_nonoverlapping(at(column, row).0, output.dtype.size())
                    }
                }
            }
        }
    });
}
