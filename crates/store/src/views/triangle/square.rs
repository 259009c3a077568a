//! Unpacking whole matrices that each lie in one piece.
//!
//! Each triangle is read straight into the start of its matrix. Its rows then move to their places, from
//! the last to the first, and are mirrored while they are in the cache.

use einstream_tensor::{ArrayInfo, Layout, Medium, Region, Result, Triangle, ViewMut};

use super::{Pair, piece_shape};
use crate::Source;

/// So many bytes of matrices are read at a time, and are then still in the cache.
const BATCH_BYTES: usize = 256 << 10;

/// The side of the blocks that are mirrored in registers.
const BLOCK: usize = 4;

/// Whether `region` is whole matrices of `packed`, each of which is row-major in `layout`.
pub(super) fn applies(packed: &ArrayInfo, pair: Pair, region: &Region, layout: &Layout) -> bool {
    let side = region.shape[pair.axis];
    let size = layout.dtype.size();
    pair.triangle.side(packed.shape[pair.axis]) == Some(side)
        && side > 1
        && region.shape[pair.axis + 1] == side
        && layout.strides[pair.axis + 1] == size as isize
        && layout.strides[pair.axis] == (side * size) as isize
}

/// Reads `region`. Above the diagonal it is then symmetric, or for a half undefined.
pub(super) fn read(
    source: &dyn Source,
    pair: Pair,
    region: &Region,
    into: &mut ViewMut<'_>,
    workspace: &mut [u8],
) -> Result<u64> {
    let info = source.info();
    let side = region.shape[pair.axis];
    let matrix_bytes = side * side * info.dtype.size();
    let packed_len = info.shape[pair.axis];
    // One index for each matrix, in place of the pair.
    let matrices = pair.packed_box(region, 0..1);
    let mut layout = into.layout.clone();
    layout.shape = matrices.shape.clone();
    layout.strides.remove(pair.axis);

    // In any other source, a small box costs more for each element than a large one.
    let has_cheap_boxes = info.medium != Medium::Coded
        && info.paired_axes.is_empty()
        && info.chunks.as_ref().is_none_or(|chunk| chunk[pair.axis] >= packed_len)
        && info.order.last() == Some(&pair.axis);
    let batch_len = if has_cheap_boxes { (BATCH_BYTES / matrix_bytes).max(1) } else { usize::MAX };
    let batch = piece_shape(&matrices.shape, &info.order, batch_len);
    let mut total = 0;
    for piece in Region::whole(&matrices.shape).pieces(&batch) {
        let starts = layout.slice(&piece);
        let mut packed = piece.placed_in(&matrices);
        packed.shape[pair.axis] = packed_len;
        let layout = Layout { shape: packed.shape.clone(), ..starts.clone() };
        total += source.read(&packed, ViewMut { bytes: into.bytes, layout }, workspace)?;
        for index in Region::whole(&piece.shape).indices() {
            let matrix = &mut into.bytes[starts.position(&index)..][..matrix_bytes];
            match info.dtype.size() {
                1 => spread::<1>(matrix, side, pair.triangle),
                2 => spread::<2>(matrix, side, pair.triangle),
                4 => spread::<4>(matrix, side, pair.triangle),
                8 => spread::<8>(matrix, side, pair.triangle),
                _ => spread::<16>(matrix, side, pair.triangle),
            }
        }
    }
    Ok(total)
}

/// Spreads the triangle at the start of `matrix`, whose elements have `SIZE` bytes, over all of it.
fn spread<const SIZE: usize>(matrix: &mut [u8], side: usize, triangle: Triangle) {
    let matrix = matrix.as_chunks_mut::<SIZE>().0;
    for row in (1..side).rev() {
        let start = triangle.row_start(row);
        matrix.copy_within(start..start + triangle.row_len(row), row * side);
    }
    if triangle == Triangle::Half {
        return;
    }
    let in_blocks = side - side % BLOCK;
    for first in (0..in_blocks).step_by(BLOCK) {
        let (above, band) = matrix.split_at_mut(first * side);
        let rows: [&[[[u8; SIZE]; BLOCK]]; BLOCK] =
            std::array::from_fn(|row| band[row * side..][..first].as_chunks().0);
        for (block, mirrored) in above.chunks_exact_mut(BLOCK * side).enumerate() {
            let block = rows.map(|row| row[block]);
            for column in 0..BLOCK {
                let line = block.map(|row| row[column]);
                mirrored[column * side + first..][..BLOCK].copy_from_slice(&line);
            }
        }
    }
    // What is left: the blocks on the diagonal, and the last few rows.
    for row in 0..side {
        let first = if row < in_blocks { row - row % BLOCK } else { 0 };
        for column in first..row {
            matrix[column * side + row] = matrix[row * side + column];
        }
    }
}
