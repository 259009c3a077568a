//! Reading a packed axis from two. Of those, only the lower triangle counts.

use std::ops::Range;

use einstream_tensor::{IndexMap, Region, Result, Triangle, View, ViewMut};

use super::{Pair, halve, piece_shape};
use crate::Source;
use crate::views::stage;

/// Reads `region` of the view in which `source` is packed.
pub fn read(
    source: &dyn Source,
    pair: Pair,
    region: &Region,
    mut into: ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let Pair { axis, triangle } = pair;
    let info = source.info();
    let wanted = region.start[axis]..region.end(axis);
    let around = IndexMap::PackTril(axis, triangle).around(region, &info.shape);
    let cell = piece_shape(&around.shape, &info.order, staging.len() / info.dtype.size());
    let mut total = 0;
    for within in Region::whole(&around.shape).pieces(&cell) {
        let piece = within.placed_in(&around);
        let mut segments = pair.lower_segments(&piece);
        for segment in &mut segments {
            let start = segment.packed.start.max(wanted.start);
            segment.corner[1] = start - segment.packed.start;
            segment.packed = start..segment.packed.end.min(wanted.end);
        }
        segments.retain(|segment| !segment.packed.is_empty());
        if segments.is_empty() {
            continue;
        }
        let (staged, bytes_read) = stage(source, &piece, staging, workspace)?;
        total += bytes_read;
        for segment in &segments {
            let Range { start, end } = segment.packed;
            let place = pair.packed_box(&within, start - wanted.start..end - wanted.start);
            let layout = pair.place(segment, &staged);
            into.slice(&place).copy_from(&View { bytes: staging, layout });
        }
    }
    if triangle == Triangle::Half {
        let diagonal = triangle.rows_of(wanted.clone()).map(|row| triangle.row_start(row) + row);
        for index in diagonal.filter(|index| wanted.contains(index)) {
            let mut place = Region::whole(&region.shape);
            place.start[axis] = index - wanted.start;
            place.shape[axis] = 1;
            halve(into.slice(&place));
        }
    }
    Ok(total)
}
