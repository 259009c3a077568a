//! A packed lower triangle as two symmetric axes. Element (p, q) with q ≤ p is at p(p+1)/2 + q.

use std::ops::Range;

use einstream_tensor::{Dims, Layout, Medium, Region, Result, View, ViewMut};

use super::stage;
use crate::Source;

/// Segments this close are read together, and one this long is read alone.
const GAP_BYTES: usize = 8192;

/// Part of one row of the triangle, which is part of a row or of a column of the box.
struct Segment {
    packed: Range<usize>,
    /// Bytes from the box's corner to its first element, and from there to the next.
    offset: isize,
    step: isize,
}

/// How many of `segments`, from the first on, are read together, and the packed indices that they span.
/// They are at most `max_gap` apart, and span at most `max_len`. There is always one.
fn next_cluster(segments: &[Segment], max_gap: usize, max_len: usize) -> (usize, Range<usize>) {
    let mut packed = segments[0].packed.clone();
    let mut count = 0;
    for segment in segments {
        let end = packed.end.max(segment.packed.end);
        let gap = segment.packed.start.saturating_sub(packed.end);
        if gap > max_gap || end - packed.start > max_len {
            break;
        }
        packed.end = end;
        count += 1;
    }
    (count.max(1), packed)
}

/// The largest piece of a box of `shape`, along the fastest axes of `order`, with at most `len` elements.
fn piece_shape(shape: &[usize], order: &[usize], mut len: usize) -> Dims<usize> {
    let mut piece = Dims::from(shape);
    for &axis in order.iter().rev() {
        piece[axis] = piece[axis].min(len);
        len /= piece[axis];
    }
    piece
}

/// Reads `region` of the view in which `axis` of `source` is unpacked into `axis` and the next.
pub fn read(
    source: &dyn Source,
    axis: usize,
    region: &Region,
    into: ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let segments = segments(axis, region, &into.layout);
    // The box in the source, and in the destination, with the two axes as one that is set later.
    let others: Dims<usize> = (0..region.shape.len()).filter(|&a| a != axis + 1).collect();
    let select = |dims: &[usize]| others.iter().map(|&a| dims[a]).collect();
    let outer = Region { start: select(&region.start), shape: select(&region.shape) };
    let target = into.layout.select(&others);
    let place = |segment: &Segment, layout: &Layout| {
        let mut layout =
            Layout { offset: layout.offset.wrapping_add_signed(segment.offset), ..layout.clone() };
        layout.shape[axis] = segment.packed.len();
        layout.strides[axis] = segment.step;
        layout
    };

    let info = source.info();
    // The bytes that one packed index stands for, with all the axes that are faster.
    let faster = info.order.iter().rev().take_while(|&&a| a != axis);
    let element_bytes = faster.map(|&a| outer.shape[a]).product::<usize>() * info.dtype.size();
    let decoded = info
        .chunks
        .as_ref()
        .filter(|_| info.medium == Medium::Coded)
        .map_or(0, |chunks| chunks[axis]);
    let max_gap = decoded.max(GAP_BYTES / element_bytes);
    let mut rest = &segments[..];
    let mut total = 0;
    while !rest.is_empty() {
        let (count, packed) = next_cluster(rest, max_gap, staging.len() / element_bytes);
        let cluster = rest.split_off(..count).unwrap_or_default();
        let mut outer = outer.clone();
        outer.start[axis] = packed.start;
        outer.shape[axis] = packed.len();
        if let [only] = cluster {
            total += source.read(
                &outer,
                ViewMut { bytes: into.bytes, layout: place(only, &target) },
                workspace,
            )?;
            continue;
        }
        let cell = piece_shape(&outer.shape, &info.order, staging.len() / info.dtype.size());
        for part in Region::whole(&outer.shape).pieces(&cell) {
            let start = part
                .start
                .iter()
                .zip(&outer.start)
                .map(|(within, corner)| within + corner)
                .collect();
            let (staged, bytes) =
                stage(source, &Region { start, shape: part.shape.clone() }, staging, workspace)?;
            total += bytes;
            let target = target.slice(&part);
            for segment in cluster {
                let mut from = staged.clone();
                from.offset = (segment.packed.start - packed.start) * staged.strides[axis] as usize;
                from.shape[axis] = segment.packed.len();
                ViewMut { bytes: into.bytes, layout: place(segment, &target) }
                    .copy_from(&View { bytes: staging, layout: from });
            }
        }
    }
    Ok(total)
}

/// The segments that fill `region`, in the order that they are stored.
fn segments(axis: usize, region: &Region, layout: &Layout) -> Vec<Segment> {
    let mut segments = Vec::new();
    // The diagonal belongs to the rows.
    for (long, short, diagonal) in [(axis, axis + 1, 1), (axis + 1, axis, 0)] {
        for row in region.start[long]..region.end(long) {
            let base = row * (row + 1) / 2;
            let packed = base + region.start[short]..base + region.end(short).min(row + diagonal);
            if !packed.is_empty() {
                let offset = (row - region.start[long]) as isize * layout.strides[long];
                segments.push(Segment { packed, offset, step: layout.strides[short] });
            }
        }
    }
    segments.sort_by_key(|segment| segment.packed.start);
    segments
}
