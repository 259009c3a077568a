//! Reading two axes from a packed one. An element whose mirror image is in the same box is read once.

use std::ops::Range;

use einstream_tensor::{DType, Layout, Medium, Region, Result, Triangle, ViewMut};

use super::{Pair, Segment, copy_run, halve, next_cluster, square};
use crate::Source;

/// Segments this close are read together. Reading the gap costs about as much as another call.
const GAP_BYTES: usize = 4096;

/// Reads `region` of the view in which `source` is unpacked.
pub fn read(
    source: &dyn Source,
    pair: Pair,
    region: &Region,
    mut into: ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let bytes_read = if square::applies(source.info(), pair, region, &into.layout) {
        square::read(source, pair, region, &mut into, workspace)?
    } else {
        let bytes_read = read_segments(source, pair, region, &mut into, staging, workspace)?;
        if pair.triangle != Triangle::Half {
            mirror(pair, region, &mut into);
        }
        bytes_read
    };
    if pair.triangle != Triangle::Symmetric {
        mend_upper_part(pair, region, &mut into);
    }
    Ok(bytes_read)
}

/// Whether `region` of that view is known to be zero.
pub fn is_zero(source: &dyn Source, pair: Pair, region: &Region) -> bool {
    let [rows, columns] = pair.ranges(region);
    if pair.triangle == Triangle::Half && rows.end <= columns.start {
        return true;
    }
    if !source.info().is_sparse() {
        return false;
    }
    let segments = stored_segments(pair, region);
    let mut rest = &segments[..];
    let mut clusters = std::iter::from_fn(|| next_cluster(&mut rest, 0, usize::MAX));
    clusters.all(|(_, packed)| source.is_zero(&pair.packed_box(region, packed)))
}

/// The indices that `region` has on both axes. The square that they span holds its own mirror image.
fn shared_indices(pair: Pair, region: &Region) -> Range<usize> {
    let [rows, columns] = pair.ranges(region);
    rows.start.max(columns.start)..rows.end.min(columns.end)
}

/// The segments that must be read for `region`, in the order that they are stored.
fn stored_segments(pair: Pair, region: &Region) -> Vec<Segment> {
    let mut segments = pair.lower_segments(region);
    if pair.triangle == Triangle::Half {
        return segments;
    }
    let [rows, columns] = pair.ranges(region);
    let shared = shared_indices(pair, region);
    for column in columns.clone() {
        let end = if shared.contains(&column) { shared.start } else { rows.end.min(column) };
        if rows.start < end {
            let start = pair.triangle.row_start(column);
            let packed = start + rows.start..start + end;
            segments.push(Segment { packed, corner: [0, column - columns.start], direction: 0 });
        }
    }
    segments.sort_by_key(|segment| segment.packed.start);
    segments
}

fn read_segments(
    source: &dyn Source,
    pair: Pair,
    region: &Region,
    into: &mut ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let info = source.info();
    let index_bytes = pair.index_bytes(region, info);
    let decoded_chunks = info.chunks.as_ref().filter(|_| info.medium == Medium::Coded);
    let max_gap = decoded_chunks.map_or(0, |chunks| chunks[pair.axis]).max(GAP_BYTES / index_bytes);
    let segments = stored_segments(pair, region);
    let mut rest = &segments[..];
    let mut total = 0;
    while let Some((cluster, packed)) =
        next_cluster(&mut rest, max_gap, staging.len() / index_bytes)
    {
        let packed = pair.packed_box(region, packed);
        if let [only] = cluster {
            let layout = pair.place(only, &into.layout);
            total += source.read(&packed, ViewMut { bytes: into.bytes, layout }, workspace)?;
            continue;
        }
        for piece in pair.staged_pieces(&packed, &info.order, &into.layout, staging.len()) {
            let stage = ViewMut { bytes: staging, layout: piece.staged.clone() };
            total += source.read(&piece.packed, stage, workspace)?;
            pair.for_each_run(cluster, &piece.unpacked, &piece.staged, |in_box, in_stage, len| {
                copy_run(&mut into.bytes[in_box..], &staging[in_stage..], len);
            });
        }
    }
    Ok(total)
}

/// Fills the upper part of the square on the diagonal from its lower part.
fn mirror(pair: Pair, region: &Region, into: &mut ViewMut<'_>) {
    let [rows, columns] = pair.ranges(region);
    let shared = shared_indices(pair, region);
    for index in shared.clone().skip(1) {
        let place = |corner: [usize; 2], direction: usize| {
            let corner = [corner[0] - rows.start, corner[1] - columns.start];
            pair.place(&Segment { packed: shared.start..index, corner, direction }, &into.layout)
        };
        let row = place([index, shared.start], 1);
        let column = place([shared.start, index], 0);
        column.for_each_run(&row, |to, from, len| into.bytes.copy_within(from..from + len, to));
    }
}

/// Turns the box of a symmetric matrix into that of an antisymmetric one, or of a half.
fn mend_upper_part(pair: Pair, region: &Region, into: &mut ViewMut<'_>) {
    let [rows, columns] = pair.ranges(region);
    let zero = &[0; 16][..into.layout.dtype.size()];
    let part_of = |layout: &Layout, row: usize, part: Range<usize>| {
        let corner = [row - rows.start, part.start - columns.start];
        pair.place(&Segment { packed: part, corner, direction: 1 }, layout)
    };
    for row in rows.clone() {
        if columns.contains(&row) {
            let layout = part_of(&into.layout, row, row..row + 1);
            let mut diagonal = ViewMut { bytes: into.bytes, layout };
            if pair.triangle == Triangle::Half { halve(diagonal) } else { diagonal.fill(zero) }
        }
        let above = columns.start.max(row + 1)..columns.end;
        if !above.is_empty() {
            let mut above =
                ViewMut { layout: part_of(&into.layout, row, above), bytes: into.bytes };
            if pair.triangle == Triangle::Half { above.fill(zero) } else { negate(above) }
        }
    }
}

/// Negates each element. They must be floats, or `i64`.
fn negate(mut elements: ViewMut<'_>) {
    let dtype = elements.layout.dtype;
    debug_assert!(dtype == DType::I64 || !dtype.is_exact());
    let size = dtype.real().size();
    let sign_byte = if cfg!(target_endian = "little") { size - 1 } else { 0 };
    elements.for_each_run(|run| {
        if dtype == DType::I64 {
            for number in run.as_chunks_mut().0 {
                *number = i64::from_ne_bytes(*number).wrapping_neg().to_ne_bytes();
            }
        } else {
            run.chunks_exact_mut(size).for_each(|number| number[sign_byte] ^= 0x80);
        }
    });
}
