//! A reshape of an array whose chunks are decoded whole. Each chunk that a box touches is read once, and its
//! elements are copied to their places.
//!
//! The axes fall into groups that hold the same elements in both shapes. Within a group, a chunk is some runs in
//! row-major order, and each run is a few boxes of the view. For days seen as years × 365, the days 300..400 are
//! the end of year 0 and the start of year 1.

use std::ops::Range;

use einstream_tensor::{Dims, IndexMap, Layout, Region, Result, View, ViewMut, reshape_groups};

use super::{fitted, stage};
use crate::Source;

/// Elements that are a box over the view's axes of one group, and neighbours in a chunk.
struct Part {
    /// That box.
    place: Region,
    /// Bytes from the chunk's first element to its first.
    offset: usize,
    /// By axis of the box: bytes in the chunk from one index to the next.
    strides: Dims<isize>,
}

/// Reads `region` of `source` as it is in `shape`.
pub fn read(
    source: &dyn Source,
    shape: &[usize],
    region: &Region,
    mut into: ViewMut<'_>,
    staging: &mut [u8],
    workspace: &mut [u8],
) -> Result<u64> {
    let info = source.info();
    let chunks = info.chunks.clone().expect("the source has chunks");
    let groups = reshape_groups(&info.shape, shape);
    let around = IndexMap::Reshape(shape.into()).around(region, &info.shape);
    let mut total = 0;
    for piece in around.pieces(&fitted(info, chunks, None, staging.len())) {
        let layout = &Layout::dense(info.dtype, &piece.shape, &info.order);
        let chunk = Chunk { piece: &piece, layout, old_shape: &info.shape, shape, region };
        if !groups.iter().all(|(old, new)| chunk.parts(old, new).next().is_some()) {
            continue;
        }
        total += stage(source, &piece, staging, workspace)?.1;
        let all = Part { place: Region::default(), offset: 0, strides: Dims::new() };
        chunk.visit(&groups, &all, &mut |part| {
            let Part { place, offset, strides } = part;
            let layout = Layout {
                dtype: info.dtype,
                shape: place.shape.clone(),
                strides: strides.clone(),
                offset: *offset,
            };
            into.slice(&place.relative_to(region)).copy_from(&View { bytes: staging, layout });
        });
    }
    Ok(total)
}

/// A `piece` of the source that is staged as `layout`, and the `region` that is wanted of the view.
struct Chunk<'a> {
    piece: &'a Region,
    layout: &'a Layout,
    old_shape: &'a [usize],
    shape: &'a [usize],
    region: &'a Region,
}

impl Chunk<'_> {
    /// Calls `copy` with each box that extends `outer` over the `groups` that it lacks.
    fn visit(
        &self,
        groups: &[(Range<usize>, Range<usize>)],
        outer: &Part,
        copy: &mut dyn FnMut(&Part),
    ) {
        let Some(((old, new), later)) = groups.split_first() else { return copy(outer) };
        for part in self.parts(old, new) {
            let place = Region::new(
                &[&outer.place.start[..], &part.place.start].concat(),
                &[&outer.place.shape[..], &part.place.shape].concat(),
            );
            let strides = [&outer.strides[..], &part.strides].concat().into();
            self.visit(later, &Part { place, offset: outer.offset + part.offset, strides }, copy);
        }
    }

    /// What the chunk has of the region, in the group of the source's axes `old` and the view's axes `new`.
    fn parts(&self, old: &Range<usize>, new: &Range<usize>) -> impl Iterator<Item = Part> {
        let old_shape = &self.old_shape[old.clone()];
        let new_shape = &self.shape[new.clone()];
        let corner = &self.piece.start[old.clone()];
        let strides = &self.layout.strides[old.clone()];
        let wanted = Region::new(&self.region.start[new.clone()], &self.region.shape[new.clone()]);
        // The last axes make one run for as long as they are whole, and evenly spaced in the chunk.
        let mut rows = Dims::from(&self.piece.shape[old.clone()]);
        let step = strides.last().copied().unwrap_or(0);
        let mut run_len = 1;
        for axis in (0..rows.len()).rev() {
            if strides[axis] != step * run_len as isize {
                break;
            }
            let taken = std::mem::replace(&mut rows[axis], 1);
            run_len *= taken;
            if taken < old_shape[axis] {
                break;
            }
        }
        let part_strides: Dims<isize> = (1..=new_shape.len())
            .map(|next| step * new_shape[next..].iter().product::<usize>() as isize)
            .collect();
        Region::whole(&rows).indices().flat_map(move |row| {
            let index: Dims<usize> = row.iter().zip(corner).map(|(at, start)| at + start).collect();
            let first = flat_index(&index, old_shape);
            let row_offset: usize =
                row.iter().zip(strides).map(|(&at, &stride)| at * stride as usize).sum();
            let wanted = wanted.clone();
            let strides = part_strides.clone();
            let places =
                boxes(new_shape, first..first + run_len).map(move |place| place.intersect(&wanted));
            places.filter(|place| !place.is_empty()).map(move |place| {
                let offset =
                    row_offset + (flat_index(&place.start, new_shape) - first) * step as usize;
                Part { place, offset, strides: strides.clone() }
            })
        })
    }
}

fn flat_index(index: &[usize], shape: &[usize]) -> usize {
    index.iter().zip(shape).fold(0, |flat, (at, extent)| flat * extent + at)
}

/// The boxes of an array of `shape` that make the row-major range `flat`.
fn boxes(shape: &[usize], mut flat: Range<usize>) -> impl Iterator<Item = Region> {
    std::iter::from_fn(move || {
        let next = (!flat.is_empty()).then(|| Region::first_box(shape, flat.clone()))?;
        flat.start += next.len();
        Some(next)
    })
}
