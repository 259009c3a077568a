//! Views: maps from the indices of a new array to those of one that exists.

use std::ops::Range;

use crate::{ArrayInfo, Dims, Layout, Medium, Order, Region, SIEVE_BYTES};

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
    /// This axis holds a lower triangle row by row, and becomes two symmetric axes.
    UnpackTril(usize),
}

/// The side of the square whose lower triangle has `len` elements.
pub fn triangle_side(len: usize) -> Option<usize> {
    let side = (2 * len).isqrt();
    (side * (side + 1) / 2 == len).then_some(side)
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
            &Self::UnpackTril(axis) => {
                let side = triangle_side(old[axis]).unwrap_or(0);
                [&old[..axis], &[side, side], &old[axis + 1..]].concat().into()
            }
        }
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
            Self::UnpackTril(_) => {}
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
            Self::UnpackTril(_) => return None,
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
                new.order.sort_by_key(rank_of);
            }
            Self::Reshape(shape) => {
                new.order = Order::RowMajor.axes(shape.len());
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
            }
            &Self::UnpackTril(axis) => {
                new.absent_millionths = 0;
                let side = new.shape[axis].max(1);
                let moved = |&a: &usize| (a + usize::from(a > axis))..=(a + usize::from(a >= axis));
                new.order = old.order.iter().flat_map(moved).collect();
                let faster = old.order.iter().rev().take_while(|&&a| a != axis);
                let is_fine = faster.map(|&a| old.shape[a]).product::<usize>() < 64;
                let mut chunks = old.chunks.clone();
                // Any box of a triangle of short rows touches most of it, so it is best read whole.
                if is_fine && old.medium != Medium::Memory && side <= 1024 {
                    chunks.get_or_insert(Dims::from_elem(1, old.shape.len()))[axis] = side * side;
                    new.medium = Medium::Coded;
                }
                new.chunks = chunks.map(|mut chunks| {
                    chunks[axis] = chunks[axis].div_ceil(side).min(side);
                    chunks.insert(axis + 1, side);
                    chunks
                });
                new.workspace_bytes += Self::staging_bytes(old);
            }
        }
        new
    }

    /// Working memory for the parts of `old` from which a view's elements are picked: a chunk, if
    /// chunks are decoded whole.
    pub fn staging_bytes(old: &ArrayInfo) -> usize {
        let chunks = old.chunks.iter().filter(|_| old.medium == Medium::Coded);
        let bytes = chunks.map(|chunks| chunks.iter().product::<usize>() * old.dtype.size());
        bytes.sum::<usize>().min(old.workspace_bytes / 2).max(SIEVE_BYTES)
    }
}
