//! Views: maps from the indices of a new array to those of one that exists.

use std::ops::Range;

use crate::{ArrayInfo, Dims, Layout, Medium, Order, Picks, Region, Run, SIEVE_BYTES, Triangle};

/// Evenly spaced indices of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stride {
    /// The first index.
    pub start: usize,
    /// From each index to the next; negative to go backwards.
    pub step: isize,
    /// The number of indices.
    pub len: usize,
}

impl Stride {
    /// The indices `0..len`.
    pub fn whole(len: usize) -> Self {
        Self { start: 0, step: 1, len }
    }

    /// The index at `position`.
    pub fn at(&self, position: usize) -> usize {
        self.start.wrapping_add_signed(position as isize * self.step)
    }

    /// The least range that holds them all. There must be one at least.
    pub fn span(&self) -> Range<usize> {
        let last = self.at(self.len - 1);
        self.start.min(last)..self.start.max(last) + 1
    }

    /// The indices that `inner` picks out of these.
    pub fn then(&self, inner: &Self) -> Self {
        let step = if inner.len > 1 { self.step * inner.step } else { 1 };
        Self { start: self.at(inner.start), step, len: inner.len }
    }
}

/// How a view's indices map to its array's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum IndexMap {
    /// Some indices of each axis.
    Slice(Dims<Stride>),
    /// Axis `i` is the array's axis `axes[i]`, or a new one of extent 1. Axes left out have extent 1.
    Axes(Dims<Option<usize>>),
    /// The same elements in row-major order, in this shape.
    Reshape(Dims<usize>),
    /// This axis holds a packed triangle, and becomes two axes.
    UnpackTril(usize, Triangle),
    /// This axis and the next become one, which holds their lower triangle.
    PackTril(usize, Triangle),
    /// These indices of this axis, with zeros in their gaps.
    Take(usize, Picks),
}

/// The shortest runs of axes that hold the same elements in two non-empty shapes of equal size.
pub fn reshape_groups(old: &[usize], new: &[usize]) -> Vec<(Range<usize>, Range<usize>)> {
    let mut groups = Vec::new();
    let mut i = 0;
    let mut j = 0;
    while i < old.len() || j < new.len() {
        let first_old = i;
        let first_new = j;
        let mut old_len = 1;
        let mut new_len = 1;
        match (old.get(i), new.get(j)) {
            (Some(1), _) => i += 1,
            (_, Some(1)) => j += 1,
            _ => loop {
                if old_len <= new_len {
                    (old_len, i) = (old_len * old[i], i + 1);
                } else {
                    (new_len, j) = (new_len * new[j], j + 1);
                }
                if old_len == new_len {
                    break;
                }
            },
        }
        groups.push((first_old..i, first_new..j));
    }
    groups
}

impl IndexMap {
    /// The view's shape, given the array's.
    pub fn shape(&self, old: &[usize]) -> Dims<usize> {
        match self {
            Self::Slice(strides) => strides.iter().map(|stride| stride.len).collect(),
            Self::Axes(axes) => axes.iter().map(|axis| axis.map_or(1, |axis| old[axis])).collect(),
            Self::Reshape(shape) => shape.clone(),
            &Self::UnpackTril(axis, triangle) => {
                let side = triangle.side(old[axis]).unwrap_or(0);
                [&old[..axis], &[side, side], &old[axis + 1..]].concat().into()
            }
            &Self::PackTril(axis, triangle) => {
                [&old[..axis], &[triangle.row_start(old[axis])], &old[axis + 2..]].concat().into()
            }
            Self::Take(axis, picks) => {
                [&old[..*axis], &[picks.len()], &old[axis + 1..]].concat().into()
            }
        }
    }

    /// For a view that unpacks: the least box of the packed array that holds what `region` has of the
    /// lower triangle, unless it has nothing. Any other view keeps `region`.
    pub fn stored_box(&self, mut region: Region) -> Option<Region> {
        let &Self::UnpackTril(axis, triangle) = self else { return Some(region) };
        let last_row = region.end(axis) - 1;
        let first_column = region.start[axis + 1];
        let end_column = region.end(axis + 1).min(triangle.row_len(last_row));
        if end_column <= first_column {
            return None;
        }
        let start = triangle.row_start(region.start[axis]) + first_column;
        region.start.remove(axis + 1);
        region.shape.remove(axis + 1);
        region.start[axis] = start;
        region.shape[axis] = triangle.row_start(last_row) + end_column - start;
        Some(region)
    }

    /// Whether it packs or unpacks a triangle.
    pub fn is_triangular(&self) -> bool {
        matches!(self, Self::UnpackTril(..) | Self::PackTril(..))
    }

    /// The least box of an array of shape `old` that holds `region` of the view, which is not empty.
    pub fn around(&self, region: &Region, old: &[usize]) -> Region {
        let mut around = Region::whole(old);
        let mut set = |axis: usize, first: usize, last: usize| {
            (around.start[axis], around.shape[axis]) = (first.min(last), first.abs_diff(last) + 1);
        };
        match self {
            Self::Slice(strides) => {
                for (axis, stride) in strides.iter().enumerate() {
                    set(axis, stride.at(region.start[axis]), stride.at(region.end(axis) - 1));
                }
            }
            Self::Axes(axes) => {
                for (axis, source) in axes.iter().enumerate() {
                    source
                        .iter()
                        .for_each(|&source| set(source, region.start[axis], region.end(axis) - 1));
                }
            }
            Self::Reshape(shape) => {
                for (from, to) in reshape_groups(old, shape) {
                    let [mut first, mut last] = to.fold([0, 0], |[first, last], axis| {
                        [
                            first * shape[axis] + region.start[axis],
                            last * shape[axis] + region.end(axis) - 1,
                        ]
                    });
                    // Axes are narrowed, slowest first, until the two corners part.
                    for axis in from.clone() {
                        let below: usize = old[axis + 1..from.end].iter().product();
                        set(axis, first / below, last / below);
                        if first / below != last / below {
                            break;
                        }
                        (first, last) = (first % below, last % below);
                    }
                }
            }
            &Self::UnpackTril(packed, _) => {
                for axis in (0..old.len()).filter(|&axis| axis != packed) {
                    let viewed = axis + usize::from(axis > packed);
                    set(axis, region.start[viewed], region.end(viewed) - 1);
                }
            }
            &Self::PackTril(packed, triangle) => {
                for axis in (0..region.shape.len()).filter(|&axis| axis != packed) {
                    set(
                        axis + usize::from(axis > packed),
                        region.start[axis],
                        region.end(axis) - 1,
                    );
                }
                let rows = triangle.rows_of(region.start[packed]..region.end(packed));
                set(packed, rows.start, rows.end - 1);
                set(packed + 1, 0, rows.end - 1);
            }
            Self::Take(taken, _) => {
                // Its picks may lie anywhere.
                for axis in (0..old.len()).filter(|axis| axis != taken) {
                    set(axis, region.start[axis], region.end(axis) - 1);
                }
            }
        }
        around
    }

    /// The view as strides over the same bytes, if strides can say it.
    pub fn on_layout(&self, old: &Layout) -> Option<Layout> {
        let shape = self.shape(&old.shape);
        if shape.contains(&0) {
            return Some(Layout::row_major(old.dtype, &shape));
        }
        let mut offset = old.offset;
        let strides = match self {
            Self::Slice(slices) => {
                offset = old.position(&slices.iter().map(|s| s.start).collect::<Dims<_>>());
                slices.iter().zip(&old.strides).map(|(slice, stride)| slice.step * stride).collect()
            }
            Self::Axes(axes) => {
                axes.iter().map(|axis| axis.map_or(0, |a| old.strides[a])).collect()
            }
            Self::Reshape(_) => {
                let mut strides = Dims::from_elem(0, shape.len());
                for (from, to) in reshape_groups(&old.shape, &shape) {
                    let mut axes = from.rev().filter(|&axis| old.shape[axis] > 1).peekable();
                    let mut stride = axes.peek().map_or(0, |&axis| old.strides[axis]);
                    axes.try_fold(stride, |expected, axis| {
                        (old.strides[axis] == expected).then(|| expected * old.shape[axis] as isize)
                    })?;
                    for axis in to.rev() {
                        strides[axis] = stride;
                        stride *= shape[axis] as isize;
                    }
                }
                strides
            }
            Self::UnpackTril(..) | Self::PackTril(..) | Self::Take(..) => return None,
        };
        Some(Layout { dtype: old.dtype, shape, strides, offset })
    }

    /// What reading the view is like. Chunks are approximate: they guide the choice of tiles.
    pub fn describe(&self, old: &ArrayInfo) -> ArrayInfo {
        // The elements of codes in a file lie nowhere, so strides cannot reach them.
        let has_strides = old.encoded_millibytes.is_none() || old.medium == Medium::Memory;
        if let Some(layout) =
            old.layout.as_ref().filter(|_| has_strides).and_then(|layout| self.on_layout(layout))
        {
            let shape = layout.shape.clone();
            let order = layout.order();
            // Only a temporary in memory has both strides and chunks, which tell of its zeros.
            let plain = ArrayInfo { chunks: None, absent_millionths: 0, ..old.clone() };
            return ArrayInfo { shape, order, layout: Some(layout), ..plain };
        }
        let shape = self.shape(&old.shape);
        let medium = if old.medium == Medium::Memory { Medium::Plain } else { old.medium };
        let mut new = ArrayInfo { shape, layout: None, medium, ..old.clone() };
        match self {
            Self::Slice(slices) => {
                for (chunk, slice) in new.chunks.iter_mut().flatten().zip(slices) {
                    *chunk = chunk.div_ceil(slice.step.unsigned_abs());
                }
                if slices.iter().any(|slice| slice.step != 1) {
                    new.workspace_bytes += Self::staging_bytes(old);
                }
            }
            Self::Axes(axes) => {
                new.chunks = old.chunks.as_ref().map(|chunks| self.shape(chunks));
                let rank_of = |axis: &usize| old.order.iter().position(|&a| Some(a) == axes[*axis]);
                new.order = (0..axes.len()).collect();
                let was_paired =
                    |axis: &usize| axes[*axis].is_some_and(|a| old.paired_axes.contains(&a));
                new.paired_axes = (0..axes.len()).filter(was_paired).collect();
                new.order.sort_by_key(rank_of);
            }
            Self::Reshape(shape) => {
                new.order = Order::RowMajor.axes(shape.len());
                new.paired_axes.clear();
                new.chunks = old.chunks.as_ref().filter(|_| !shape.contains(&0)).map(|chunks| {
                    let mut covering = shape.clone();
                    for (from, to) in reshape_groups(&old.shape, shape) {
                        let rows = from.clone().take(1).map(|axis| chunks[axis]);
                        let mut len: usize =
                            rows.chain(from.skip(1).map(|a| old.shape[a])).product();
                        for axis in to.rev() {
                            (covering[axis], len) =
                                (len.min(shape[axis]), len.div_ceil(shape[axis]));
                        }
                    }
                    covering
                });
                // Each of these chunks takes in several of the old ones, which must all be absent.
                let len = |info: &ArrayInfo| {
                    info.chunks.iter().flatten().map(|&extent| extent as f64).product::<f64>()
                };
                let absent =
                    (f64::from(old.absent_millionths) / 1e6).powf((len(&new) / len(old)).max(1.0));
                new.absent_millionths = (1e6 * absent).ceil() as u32;
                if Self::is_reshaped_by_chunks(old) {
                    new.workspace_bytes += Self::chunk_staging_bytes(old);
                }
            }
            &Self::UnpackTril(axis, triangle) => {
                let side = new.shape[axis].max(1);
                let moved = |&a: &usize| (a + usize::from(a > axis))..=(a + usize::from(a >= axis));
                new.order = old.order.iter().flat_map(moved).collect();
                let earlier_pairs = old.paired_axes.iter().filter(|&&paired| paired != axis);
                new.paired_axes = earlier_pairs.chain([&axis]).flat_map(moved).collect();
                if let Some(chunks) = &mut new.chunks {
                    chunks[axis] = chunks[axis].div_ceil(side).min(side);
                    chunks.insert(axis + 1, side);
                }
                if triangle == Triangle::Half {
                    new.absent_millionths = old.absent_millionths.midpoint(1_000_000);
                }
                new.workspace_bytes += Self::staging_bytes(old);
            }
            &Self::PackTril(axis, _) => {
                let others = old.order.iter().filter(|&&a| a != axis + 1);
                new.order = others.map(|&a| a - usize::from(a > axis)).collect();
                new.paired_axes.clear();
                if let Some(chunks) = &mut new.chunks {
                    chunks.remove(axis + 1);
                    chunks[axis] = (chunks[axis] * old.shape[axis]).min(new.shape[axis]).max(1);
                }
                new.workspace_bytes += Self::staging_bytes(old);
            }
            Self::Take(axis, picks) => {
                new.paired_axes.clear();
                if let Some(chunks) = &mut new.chunks {
                    chunks[*axis] = picks_per_chunk(picks, chunks[*axis]);
                }
                let picked_share = picks.picked_len() as f64 / picks.len().max(1) as f64;
                let stored_share = 1.0 - f64::from(old.absent_millionths) / 1e6;
                new.absent_millionths = (1e6 * (1.0 - picked_share * stored_share)).ceil() as u32;
                new.index_bytes += size_of_val(picks.runs());
                // The reader sorts a list of runs, for which this much of the workspace stands in.
                let list_bytes = picks.len().min(Self::MAX_SORTED_RUNS) * size_of::<Run>();
                new.workspace_bytes += Self::chunk_staging_bytes(old) + list_bytes;
            }
        }
        new
    }

    /// The most runs of picks that a reader sorts by their chunks at a time.
    pub const MAX_SORTED_RUNS: usize = 1 << 14;

    /// Whether a reshape of `old` that has no strides is read a chunk at a time, and not row by row.
    pub fn is_reshaped_by_chunks(old: &ArrayInfo) -> bool {
        old.chunks.is_some() && (old.medium == Medium::Coded || !old.is_row_major())
    }

    /// Like [`Self::staging_bytes`], but with room for a chunk also if its elements are wider than they are stored.
    pub fn chunk_staging_bytes(old: &ArrayInfo) -> usize {
        let chunk_bytes = old.chunk_bytes().filter(|_| old.medium == Medium::Coded);
        chunk_bytes.unwrap_or(0).min(old.workspace_bytes).max(SIEVE_BYTES)
    }

    /// Working memory for the parts of `old` from which a view's elements are picked: a chunk, if
    /// chunks are decoded whole.
    pub fn staging_bytes(old: &ArrayInfo) -> usize {
        let chunks = old.chunks.iter().filter(|_| old.medium == Medium::Coded);
        let bytes = chunks.map(|chunks| chunks.iter().product::<usize>() * old.dtype.size());
        bytes.sum::<usize>().min(old.workspace_bytes / 2).max(SIEVE_BYTES)
    }
}

/// How many entries of `picks` go into one chunk of the view, if those of the array have this `extent`. That
/// is those of a few chunks, since the two grids are out of step. Picks that jump about are best read all at once.
fn picks_per_chunk(picks: &Picks, extent: usize) -> usize {
    const CHUNKS_TOGETHER: usize = 2;
    let mut visits = 0;
    let mut last_chunk = None;
    let mut lowest = usize::MAX;
    let mut end = 0;
    for indices in picks.picked() {
        let span = indices.span();
        let touched = span.start / extent..span.end.div_ceil(extent);
        let goes_on = last_chunk == Some(indices.start / extent);
        visits += touched.len().min(indices.len) - usize::from(goes_on);
        last_chunk = Some(indices.at(indices.len - 1) / extent);
        lowest = lowest.min(touched.start);
        end = end.max(touched.end);
    }
    let jumps_about = visits > 2 * end.saturating_sub(lowest);
    let entries = if jumps_about {
        picks.len()
    } else {
        CHUNKS_TOGETHER * picks.picked_len().div_ceil(visits.max(1))
    };
    entries.min(picks.len()).max(1)
}
