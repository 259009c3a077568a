//! A slice with steps: the box around the wanted elements is read, and they are picked out.

use einstream_tensor::{ArrayInfo, Dims, Medium, Region, Result, Stride, View, ViewMut};

use super::stage;
use crate::Source;

/// A gap of this size is skipped rather than read.
const MAX_GAP_BYTES: usize = 4096;

/// Reads `region` of the slice that takes `strides` of `source`.
pub fn read(
    source: &dyn Source,
    strides: &[Stride],
    region: &Region,
    mut into: ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let whole = Region::whole(&region.shape);
    let wanted = wanted_of(strides, region, &whole);
    if wanted.iter().all(|stride| stride.step == 1) {
        return source.read(&box_around(&wanted), into, workspace);
    }
    let mut total = 0;
    for piece in whole.pieces(&piece_shape(source.info(), strides, region, staging.len())) {
        let wanted = wanted_of(strides, region, &piece);
        let around = box_around(&wanted);
        let (mut layout, bytes) = stage(source, &around, staging, workspace)?;
        let first: Dims<usize> = wanted
            .iter()
            .zip(&around.start)
            .map(|(stride, corner)| stride.start - corner)
            .collect();
        layout.offset = layout.position(&first);
        layout.shape = piece.shape.clone();
        for (bytes_between, stride) in layout.strides.iter_mut().zip(&wanted) {
            *bytes_between *= stride.step;
        }
        into.slice(&piece).copy_from(&View { bytes: staging, layout });
        total += bytes;
    }
    Ok(total)
}

/// For each axis, the indices of the source that make `piece` of `region`.
fn wanted_of(strides: &[Stride], region: &Region, piece: &Region) -> Dims<Stride> {
    let on_axis = |axis: usize| {
        let start = region.start[axis] + piece.start[axis];
        strides[axis].then(&Stride { start, step: 1, len: piece.shape[axis] })
    };
    (0..strides.len()).map(on_axis).collect()
}

/// The least box of the source that holds the `wanted` indices.
fn box_around(wanted: &[Stride]) -> Region {
    let mut around = Region::default();
    for stride in wanted {
        let last = stride.at(stride.len - 1);
        around.start.push(stride.start.min(last));
        around.shape.push(stride.start.abs_diff(last) + 1);
    }
    around
}

/// How much of `region` is read at a time, so that the box around it fits `staging_bytes`. Along an axis
/// with wide gaps that is one index, unless the gaps lie within a chunk that is decoded anyway.
fn piece_shape(
    info: &ArrayInfo,
    strides: &[Stride],
    region: &Region,
    staging_bytes: usize,
) -> Dims<usize> {
    let decoded_chunks = info.chunks.as_ref().filter(|_| info.medium == Medium::Coded);
    let mut shape = Dims::from_elem(1, strides.len());
    let mut bytes = info.dtype.size();
    for &axis in info.order.iter().rev() {
        let step = strides[axis].step.unsigned_abs();
        let decoded_extent = decoded_chunks.map_or(1, |chunks| chunks[axis]);
        if (step - 1).saturating_mul(bytes) <= MAX_GAP_BYTES || step < decoded_extent {
            shape[axis] = region.shape[axis].min((staging_bytes / bytes - 1) / step + 1);
            bytes *= (shape[axis] - 1) * step + 1;
        }
    }
    shape
}
