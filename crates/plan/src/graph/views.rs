//! The constructors of nodes that move no data.

use std::ops::{Bound, RangeBounds};

use einstream_tensor::{
    Dims, Error, IndexMap, Picks, Result, Stride, Triangle, checked_bytes, format_shape,
};

use super::{Node, NodeKind};

impl Node {
    /// The extent of `axis`, or an error if there is no such axis.
    pub fn extent(&self, axis: usize) -> Result<usize> {
        self.shape.get(axis).copied().ok_or_else(|| {
            let shape = format_shape(&self.shape);
            Error::request(format!("there is no axis {axis} in shape {shape}"))
        })
    }

    /// A view of `argument`, for which `map` must be valid.
    pub fn view(map: IndexMap, argument: &Self) -> Self {
        Self { shape: map.shape(&argument.shape), kind: NodeKind::View(map), dtype: argument.dtype }
    }

    /// Every `step`th index of `axis` within `range`, counted from its end if `step` is negative.
    /// It is `None` if that is the whole axis as it stands.
    pub fn slice(
        argument: &Self,
        axis: usize,
        range: impl RangeBounds<usize>,
        step: isize,
    ) -> Result<Option<Self>> {
        let extent = argument.extent(axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => extent,
        };
        if start > end || end > extent || step == 0 {
            return Err(Error::request(format!(
                "{start}..{end} in steps of {step} is no slice of axis {axis}, of extent {extent}"
            )));
        }
        let len = (end - start).div_ceil(step.unsigned_abs());
        let stride = Stride {
            start: if step < 0 && len > 0 { end - 1 } else { start },
            step: if len > 1 { step } else { 1 },
            len,
        };
        if stride == Stride::whole(extent) {
            return Ok(None);
        }
        let mut strides: Dims<Stride> = argument.shape.iter().copied().map(Stride::whole).collect();
        strides[axis] = stride;
        Ok(Some(Self::view(IndexMap::Slice(strides), argument)))
    }

    /// The indices `picks` of `axis`. That axis must not have extent 1, which others take for a broadcast.
    pub fn take(argument: &Self, axis: usize, picks: Picks) -> Result<Self> {
        let extent = argument.extent(axis)?;
        if let Some(last) =
            picks.picked().map(|indices| indices.span().end - 1).find(|&last| last >= extent)
        {
            return Err(Error::request(format!(
                "index {last} is out of range for axis {axis}, of extent {extent}"
            )));
        }
        let Some(stride) = picks.as_stride() else {
            return Ok(Self::view(IndexMap::Take(axis, picks), argument));
        };
        let mut strides: Dims<Stride> = argument.shape.iter().copied().map(Stride::whole).collect();
        strides[axis] = stride;
        Ok(Self::view(IndexMap::Slice(strides), argument))
    }

    /// The same elements in row-major order, in another shape.
    pub fn reshape(argument: &Self, shape: &[usize]) -> Result<Self> {
        let old_shape = &argument.shape;
        if checked_bytes(argument.dtype, shape)? != checked_bytes(argument.dtype, old_shape)? {
            return Err(Error::request(format!(
                "shape {} cannot become {}: the numbers of elements differ",
                format_shape(old_shape),
                format_shape(shape)
            )));
        }
        let is_long = |extent: &&usize| **extent != 1;
        if !old_shape.iter().filter(is_long).eq(shape.iter().filter(is_long)) {
            return Ok(Self::view(IndexMap::Reshape(shape.into()), argument));
        }
        // Only axes of extent 1 come and go, which needs no stored copy of a computed tensor.
        let mut long_axes = (0..old_shape.len()).filter(|&axis| old_shape[axis] != 1);
        let axes = shape.iter().map(|&extent| if extent == 1 { None } else { long_axes.next() });
        Ok(Self::view(IndexMap::Axes(axes.collect()), argument))
    }

    /// The view whose axis `i` is the argument's `axes[i]`.
    pub fn transpose(argument: &Self, axes: &[usize]) -> Result<Self> {
        let rank = argument.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::request(format!(
                "{axes:?} is not an order of the tensor's {rank} axes"
            )));
        }
        Ok(Self::view(IndexMap::Axes(axes.iter().copied().map(Some).collect()), argument))
    }

    /// Shows `axis`, which holds a `triangle` row by row, as two axes.
    pub fn unpack_tril(argument: &Self, axis: usize, triangle: Triangle) -> Result<Self> {
        let extent = argument.extent(axis)?;
        if triangle.side(extent).is_none() {
            let len = if triangle == Triangle::Antisymmetric { "n(n-1)/2" } else { "n(n+1)/2" };
            return Err(Error::request(format!(
                "axis {axis} has {extent} elements, but a packed triangle has {len}"
            )));
        }
        let unpacked = Self::view(IndexMap::UnpackTril(axis, triangle), argument);
        checked_bytes(unpacked.dtype, &unpacked.shape)?;
        Ok(unpacked)
    }

    /// Joins `axis` and the next into one, which holds their `triangle` row by row.
    pub fn pack_tril(argument: &Self, axis: usize, triangle: Triangle) -> Result<Self> {
        let rows = argument.extent(axis)?;
        if argument.shape.get(axis + 1) != Some(&rows) {
            return Err(Error::request(format!(
                "packing joins axis {axis} with the next, which must be as long, but the shape is {}",
                format_shape(&argument.shape)
            )));
        }
        Ok(Self::view(IndexMap::PackTril(axis, triangle), argument))
    }
}
