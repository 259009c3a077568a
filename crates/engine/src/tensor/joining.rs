//! Broadcasting, picking indices, and joining tensors end to end.

use einstream_plan::{Node, NodeKind};
use einstream_tensor::{
    DType, Dims, Error, Layout, Picks, Result, Run, Stride, checked_bytes, format_shape,
};

use super::Tensor;
use crate::array::{Array, Part};

impl<'a> Tensor<'a> {
    /// An array of `shape` that is true everywhere, in one byte.
    fn all_true(shape: &[usize]) -> Result<Self> {
        let strides = Dims::from_elem(0, shape.len());
        Self::from_bytes(
            [1],
            Layout { dtype: DType::Bool, shape: shape.into(), strides, offset: 0 },
        )
    }

    /// The tensor repeated to fill `shape`, as numpy broadcasts it.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        checked_bytes(self.dtype(), shape)?;
        let fits = |(&extent, &wanted): (&usize, &usize)| extent == 1 || extent == wanted;
        if self.shape().len() > shape.len()
            || !self.shape().iter().rev().zip(shape.iter().rev()).all(fits)
        {
            return Err(Error::request(format!(
                "shape {} does not broadcast to {}",
                format_shape(self.shape()),
                format_shape(shape)
            )));
        }
        if self.shape() == shape {
            return Ok(self.clone());
        }
        Self::all_true(shape)?.select(self.into(), self.into())
    }

    /// The indices `picks` of `axis`. What is in their gaps is not defined, unless this is an array.
    pub fn take(&self, axis: usize, picks: Picks) -> Result<Self> {
        let node = Node::take(self.node(), axis, picks)?;
        checked_bytes(node.dtype, &node.shape)?;
        if self.shape()[axis] == 1 { self.broadcast_to(&node.shape) } else { Ok(self.under(node)) }
    }

    /// `parts` side by side along a new `axis`.
    pub fn stack(parts: &[Self], axis: usize) -> Result<Self> {
        let with_axis = |part: &Self| {
            let mut shape = Dims::from(part.shape());
            if axis > shape.len() {
                return Err(Error::request(format!(
                    "a stack of tensors with {} axes has no axis {axis}",
                    shape.len()
                )));
            }
            shape.insert(axis, 1);
            part.reshape(&shape)
        };
        Self::concatenate(&parts.iter().map(with_axis).collect::<Result<Vec<_>>>()?, axis)
    }

    /// `parts` end to end along `axis`.
    ///
    /// Neighbours that are stored become one array, which reads each box from the parts that have it. Parts that
    /// are computed are padded to the whole length, and chosen between.
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let Some(first) = parts.first() else {
            return Err(Error::request("there is nothing to join"));
        };
        check_shapes(parts, axis)?;
        let is_uniform = parts.iter().all(|part| part.dtype() == first.dtype());
        let dtype =
            if is_uniform { first.dtype() } else { DType::promote(parts.iter().map(Self::dtype)) };
        let mut shape = Dims::from(first.shape());
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).fold(0, usize::saturating_add);
        if checked_bytes(dtype, &shape)? == 0 {
            return Self::from_bytes([], Layout::row_major(dtype, &shape));
        }
        let parts: Vec<&Self> = parts.iter().filter(|part| part.shape()[axis] > 0).collect();
        let go_together = |a: &&Self, b: &&Self| {
            a.dtype() == b.dtype() && a.as_part().is_some() && b.as_part().is_some()
        };
        let joined: Vec<Self> = parts
            .chunk_by(go_together)
            .map(|stored| Self::join_stored(stored, axis).astype(dtype))
            .collect();
        Self::choose_between(&joined, axis)
    }

    /// The array that it is a view of, with the views, unless it is computed or quantized.
    fn as_part(&self) -> Option<Part<'a>> {
        let mut views = Vec::new();
        let mut tensor = self;
        while let NodeKind::View(view) = &tensor.node().kind {
            // Each small piece of a triangle would decode a chunk.
            views.insert(0, Some(view.clone()).filter(|view| !view.is_triangular())?);
            tensor = &tensor.arguments()[0];
        }
        let array = tensor.array().filter(|array| array.source().quantized().is_none())?;
        Some(Part { array: array.clone(), views })
    }

    /// One tensor as it is, or several stored ones as one array.
    fn join_stored(tensors: &[&Self], axis: usize) -> Self {
        if let [only] = tensors {
            return (*only).clone();
        }
        let mut parts = Vec::new();
        for part in tensors.iter().filter_map(|tensor| tensor.as_part()) {
            match part.array.joined() {
                Some(inner) if inner.axis == axis && part.views.is_empty() => {
                    parts.extend_from_slice(&inner.parts)
                }
                _ => parts.push(part),
            }
        }
        Array::join(parts, axis, tensors[0].dimensions()).into()
    }

    /// Halves the list, so that the graph stays shallow however long it is.
    fn choose_between(parts: &[Self], axis: usize) -> Result<Self> {
        if let [only] = parts {
            return Ok(only.clone());
        }
        let (earlier, later) = parts.split_at(parts.len() / 2);
        let earlier = Self::choose_between(earlier, axis)?;
        let later = Self::choose_between(later, axis)?;
        let earlier_len = earlier.shape()[axis];
        let later_len = later.shape()[axis];
        // A part of extent 1 needs no padding: it is broadcast.
        let padded = |part: &Self, before, after| match part.shape()[axis] {
            1 => Ok(part.clone()),
            len => part.take(axis, Picks::padded(before, Stride::whole(len), after)),
        };
        // Two elements, since one would be broadcast into the gap too.
        let mut mask_shape = Dims::from_elem(1, earlier.shape().len());
        mask_shape[axis] = 2;
        let runs = [Run::of(Stride { start: 0, step: 0, len: earlier_len }), Run::gap(later_len)];
        let is_earlier = Self::all_true(&mask_shape)?.take(axis, runs.into_iter().collect())?;
        is_earlier
            .select(padded(&earlier, 0, later_len)?.into(), padded(&later, earlier_len, 0)?.into())
    }
}

/// An error unless `parts` have `axis`, and agree on all other axes.
fn check_shapes(parts: &[Tensor<'_>], axis: usize) -> Result<()> {
    let first = parts[0].shape();
    parts[0].node().extent(axis)?;
    let agrees = |shape: &[usize]| {
        shape.len() == first.len()
            && (0..first.len()).all(|at| at == axis || shape[at] == first[at])
    };
    let Some(odd) = parts.iter().position(|part| !agrees(part.shape())) else { return Ok(()) };
    let describe = |number: usize| {
        let shape = format_shape(parts[number].shape());
        match parts[number].location() {
            Some(location) => format!("{location} has shape {shape}"),
            None => format!("tensor {number} has shape {shape}"),
        }
    };
    Err(Error::request(format!(
        "{}, but {}; they must agree on every axis but {axis}",
        describe(0),
        describe(odd)
    )))
}
