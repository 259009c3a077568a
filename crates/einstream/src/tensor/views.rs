//! Operations that move no data.

use std::ops::{Bound, RangeBounds};

use einstream_plan::Node;
use einstream_tensor::{Dims, IndexMap, Stride, checked_bytes, format_shape, triangle_side};

use super::Tensor;
use crate::{Error, Result};

impl Tensor<'_> {
    fn view(&self, map: IndexMap) -> Self {
        Self::new(Node::view(map, self.node()), vec![self.clone()])
    }

    pub(super) fn extent(&self, axis: usize) -> Result<usize> {
        let missing = || {
            Error::request(format!(
                "there is no axis {axis} in shape {}",
                format_shape(self.shape())
            ))
        };
        self.shape().get(axis).copied().ok_or_else(missing)
    }

    /// Every `step`th index of `axis` within `range`, counted from its end if `step` is negative.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        let extent = self.extent(axis)?;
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
        let start = if step < 0 && len > 0 { end - 1 } else { start };
        let mut strides: Dims<Stride> =
            self.shape().iter().map(|&extent| Stride::whole(extent)).collect();
        strides[axis] = Stride { start, step: if len > 1 { step } else { 1 }, len };
        Ok(if strides[axis] == Stride::whole(extent) {
            self.clone()
        } else {
            self.view(IndexMap::Slice(strides))
        })
    }

    /// The same elements in row-major order, in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if checked_bytes(self.dtype(), shape)? != checked_bytes(self.dtype(), self.shape())? {
            let (old, new) = (format_shape(self.shape()), format_shape(shape));
            return Err(Error::request(format!(
                "shape {old} cannot become {new}: the numbers of elements differ"
            )));
        }
        let long = |shape: &[usize]| -> Dims<usize> {
            (0..shape.len()).filter(|&axis| shape[axis] != 1).collect()
        };
        let old = long(self.shape());
        if !old
            .iter()
            .map(|&axis| self.shape()[axis])
            .eq(long(shape).iter().map(|&axis| shape[axis]))
        {
            return Ok(self.view(IndexMap::Reshape(shape.into())));
        }
        // Only axes of extent 1 come and go, which needs no stored copy of a computed tensor.
        let mut old = old.into_iter();
        Ok(self.view(IndexMap::Axes(
            shape.iter().map(|&extent| if extent == 1 { None } else { old.next() }).collect(),
        )))
    }

    /// The tensor whose axis `i` is this one's `axes[i]`.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::request(format!(
                "{axes:?} is not an order of the tensor's {rank} axes"
            )));
        }
        Ok(self.view(IndexMap::Axes(axes.iter().copied().map(Some).collect())))
    }

    /// Shows `axis`, which holds a lower triangle row by row, as two symmetric axes.
    pub fn unpack_tril(&self, axis: usize) -> Result<Self> {
        let extent = self.extent(axis)?;
        if triangle_side(extent).is_none() {
            return Err(Error::request(format!(
                "axis {axis} has {extent} elements, but a packed triangle has n(n+1)/2"
            )));
        }
        let unpacked = self.view(IndexMap::UnpackTril(axis));
        checked_bytes(self.dtype(), unpacked.shape())?;
        Ok(unpacked)
    }
}
