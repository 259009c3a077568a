//! Operations that move no data. The rules for their shapes are those of the planner's [`Node`].

use std::ops::RangeBounds;

use einstream_plan::Node;
use einstream_tensor::{Region, Result};

use super::Tensor;

impl Tensor<'_> {
    /// Every `step`th index of `axis` within `range`, counted from its end if `step` is negative.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        Ok(self.under_any(Node::slice(self.node(), axis, range, step)?))
    }

    /// The box `region`.
    pub fn slice_to(&self, region: &Region) -> Result<Self> {
        let mut part = self.clone();
        for (axis, &start) in region.start.iter().enumerate() {
            part = part.slice(axis, start..region.end(axis), 1)?;
        }
        Ok(part)
    }

    /// The same elements in row-major order, in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        Ok(self.under(Node::reshape(self.node(), shape)?))
    }

    /// The tensor whose axis `i` is this one's `axes[i]`.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.under(Node::transpose(self.node(), axes)?))
    }

    /// Shows `axis`, which holds a lower triangle row by row, as two symmetric axes.
    pub fn unpack_tril(&self, axis: usize) -> Result<Self> {
        Ok(self.under(Node::unpack_tril(self.node(), axis)?))
    }
}
