//! Views between a packed [`Triangle`] and its two axes.
//!
//! A box of the two axes is made of *segments*: parts of rows of the triangle. Below the diagonal a
//! segment is part of a row of the box, and above it part of a column.
//!
//! | File | Its job |
//! |---|---|
//! | this one | Finds a box's segments, and copies them |
//! | `unpack` | Reads two axes from a packed one |
//! | `square` | The same for whole matrices, which is the common case |
//! | `pack` | Reads a packed axis from two |
//! | `sink` | Writes two axes to a packed one |

pub mod pack;
pub mod sink;
mod square;
pub mod unpack;

use std::ops::Range;

use einstream_tensor::{ArrayInfo, DType, Dims, Layout, Region, Triangle, View, ViewMut};

/// Two axes, and the triangle that they are stored as.
#[derive(Clone, Copy)]
pub struct Pair {
    /// The first of the two, and also the packed axis.
    pub axis: usize,
    pub triangle: Triangle,
}

/// Part of one row of the triangle.
struct Segment {
    packed: Range<usize>,
    /// Where in the box its first element is, along the pair's two axes.
    corner: [usize; 2],
    /// Which of the two it runs along.
    direction: usize,
}

impl Pair {
    /// The indices of `region` along the first axis, and along the second.
    fn ranges(self, region: &Region) -> [Range<usize>; 2] {
        [self.axis, self.axis + 1].map(|axis| region.start[axis]..region.end(axis))
    }

    /// The segments of `region` that are stored as they lie, in order.
    fn lower_segments(self, region: &Region) -> Vec<Segment> {
        let [rows, columns] = self.ranges(region);
        let segment = |row: usize| {
            let start = self.triangle.row_start(row);
            let packed = start + columns.start..start + columns.end.min(self.triangle.row_len(row));
            Segment { packed, corner: [row - rows.start, 0], direction: 1 }
        };
        rows.clone().map(segment).filter(|segment| !segment.packed.is_empty()).collect()
    }

    /// `region` in the packed array, with these `packed` indices in place of the pair.
    fn packed_box(self, region: &Region, packed: Range<usize>) -> Region {
        let mut region = region.clone();
        region.start.remove(self.axis + 1);
        region.shape.remove(self.axis + 1);
        region.start[self.axis] = packed.start;
        region.shape[self.axis] = packed.len();
        region
    }

    /// Where `segment` lies in a box of `layout`. That has one axis in place of the pair.
    fn place(self, segment: &Segment, layout: &Layout) -> Layout {
        let strides = &layout.strides[self.axis..];
        let offset =
            segment.corner[0] as isize * strides[0] + segment.corner[1] as isize * strides[1];
        let mut placed = layout.clone();
        placed.offset = layout.offset.wrapping_add_signed(offset);
        placed.shape.remove(self.axis + 1);
        placed.strides.remove(self.axis + 1);
        placed.shape[self.axis] = segment.packed.len();
        placed.strides[self.axis] = strides[segment.direction];
        placed
    }

    /// The bytes that one packed index of `region` stands for, with all axes that are faster in `packed`.
    fn index_bytes(self, region: &Region, packed: &ArrayInfo) -> usize {
        let faster = packed.order.iter().rev().take_while(|&&axis| axis != self.axis);
        let len: usize =
            faster.map(|&axis| region.shape[axis + usize::from(axis > self.axis)]).product();
        len * packed.dtype.size()
    }

    /// Calls `copy(in the box, in the stage, bytes)` for each run of `cluster`. The box is laid out as
    /// `unpacked`. `staged` has the same other axes, and the packed indices from the cluster's first on.
    fn for_each_run(
        self,
        cluster: &[Segment],
        unpacked: &Layout,
        staged: &Layout,
        mut copy: impl FnMut(usize, usize, usize),
    ) {
        let first = cluster[0].packed.start;
        let step = staged.strides[self.axis];
        let strides = [unpacked.strides[self.axis], unpacked.strides[self.axis + 1]];
        let size = staged.dtype.size();
        if step != size as isize {
            for segment in cluster {
                let mut in_stage = staged.clone();
                in_stage.offset += (segment.packed.start - first) * step as usize;
                in_stage.shape[self.axis] = segment.packed.len();
                self.place(segment, unpacked).for_each_run(&in_stage, &mut copy);
            }
            return;
        }
        // Segments are short here, and making a layout for each would cost more than copying it.
        let mut matrices = staged.shape.clone();
        matrices[self.axis] = 1;
        for mut index in Region::whole(&matrices).indices() {
            let stage_start = staged.position(&index);
            index.insert(self.axis, 0);
            let matrix_start = unpacked.position(&index);
            for Segment { packed, corner, direction } in cluster {
                let offset = corner[0] as isize * strides[0] + corner[1] as isize * strides[1];
                let in_box = matrix_start.wrapping_add_signed(offset);
                let in_stage = stage_start + (packed.start - first) * size;
                if strides[*direction] == step {
                    copy(in_box, in_stage, packed.len() * size);
                    continue;
                }
                for at in 0..packed.len() {
                    let in_box = in_box.wrapping_add_signed(at as isize * strides[*direction]);
                    copy(in_box, in_stage + at * size, size);
                }
            }
        }
    }

    /// The pieces of the `packed` box that fit a stage of `stage_bytes`. Each comes with its layout
    /// there, and with the part of `unpacked` that has the same indices on the other axes.
    fn staged_pieces(
        self,
        packed: &Region,
        order: &[usize],
        unpacked: &Layout,
        stage_bytes: usize,
    ) -> impl Iterator<Item = StagedPiece> {
        let cell = piece_shape(&packed.shape, order, stage_bytes / unpacked.dtype.size());
        Region::whole(&packed.shape).pieces(&cell).map(move |piece| {
            let mut within = piece.clone();
            within.start.insert(self.axis, 0);
            within.shape[self.axis] = unpacked.shape[self.axis + 1];
            within.shape.insert(self.axis, unpacked.shape[self.axis]);
            StagedPiece {
                staged: Layout::dense(unpacked.dtype, &piece.shape, order),
                packed: piece.placed_in(packed),
                unpacked: unpacked.slice(&within),
            }
        })
    }
}

/// Some matrices' worth of a cluster of segments.
struct StagedPiece {
    /// Its box in the packed array.
    packed: Region,
    /// Its layout in the stage.
    staged: Layout,
    /// The layout of those matrices in the unpacked box.
    unpacked: Layout,
}

/// Splits off the first of `segments` that are moved together, with the packed indices that they span.
/// They are at most `max_gap` apart, and span at most `max_len` unless there is only one.
fn next_cluster<'s>(
    segments: &mut &'s [Segment],
    max_gap: usize,
    max_len: usize,
) -> Option<(&'s [Segment], Range<usize>)> {
    let mut packed = segments.first()?.packed.clone();
    let mut count = 1;
    for segment in &segments[1..] {
        let end = packed.end.max(segment.packed.end);
        if segment.packed.start.saturating_sub(packed.end) > max_gap || end - packed.start > max_len
        {
            break;
        }
        packed.end = end;
        count += 1;
    }
    Some((segments.split_off(..count)?, packed))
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

/// Copies `len` bytes. One element of a usual size is a single move.
#[inline]
fn copy_run(to: &mut [u8], from: &[u8], len: usize) {
    match len {
        4 => to[..4].copy_from_slice(&from[..4]),
        8 => to[..8].copy_from_slice(&from[..8]),
        _ => to[..len].copy_from_slice(&from[..len]),
    }
}

/// Halves each element. They must be floats of 32 or 64 bits, or pairs of such.
fn halve(mut elements: ViewMut<'_>) {
    let is_double = elements.layout.dtype.real() == DType::F64;
    debug_assert!(is_double || elements.layout.dtype.real() == DType::F32);
    elements.for_each_run(|run| {
        if is_double {
            for number in run.as_chunks_mut().0 {
                *number = (0.5 * f64::from_ne_bytes(*number)).to_ne_bytes();
            }
        } else {
            for number in run.as_chunks_mut().0 {
                *number = (0.5 * f32::from_ne_bytes(*number)).to_ne_bytes();
            }
        }
    });
}

/// The part of `view` that is `segment` of its box.
fn segment_of<'a>(pair: Pair, segment: &Segment, view: &View<'a>) -> View<'a> {
    View { bytes: view.bytes, layout: pair.place(segment, &view.layout) }
}
