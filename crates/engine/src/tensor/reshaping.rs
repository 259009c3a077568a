//! Reshaping without a copy.
//!
//! An array can be read in any shape, but a computed tensor that is reshaped must first be stored. So a reshape
//! goes *beneath* element-wise work, to the arrays: `(x - m).reshape(s)` becomes `x.reshape(s) - m.reshape(…)`.

use std::collections::HashMap;
use std::sync::Arc;

use einstream_plan::{Node, NodeKind};
use einstream_tensor::{Dims, IndexMap, Picks, Result, Stride, reshape_groups};

use super::Tensor;

/// A view goes beneath at most so many operations in a row, which bounds the recursion.
const MAX_DEPTH: usize = 48;

/// A tensor of fewer elements costs less to store than to rewrite.
const MIN_LEN: f64 = 4096.0;

/// Makes a view of an argument that has the rank of the result, and may be broadcast along some axes.
type Viewer<'v, 'a> = &'v dyn Fn(&Tensor<'a>) -> Result<Tensor<'a>>;

impl<'a> Tensor<'a> {
    /// The same elements in row-major order, in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let node = Node::reshape(self.node(), shape)?;
        let len: f64 = shape.iter().map(|&extent| extent as f64).product();
        if !matches!(node.kind, NodeKind::View(IndexMap::Reshape(_))) || len < MIN_LEN {
            return Ok(self.under(node));
        }
        let old_shape = self.shape();
        let groups = reshape_groups(old_shape, shape);
        self.beneath(&|argument| {
            // In a group of axes that is reshaped together, an argument is either broadcast or whole.
            let mut filled = Dims::from(argument.shape());
            let mut new_shape = Dims::from(shape);
            for (old, new) in groups.iter().cloned() {
                if filled[old.clone()].iter().all(|&extent| extent == 1) {
                    new_shape[new].fill(1);
                } else {
                    filled[old.clone()].copy_from_slice(&old_shape[old]);
                }
            }
            let filled = argument.broadcast_to(&filled)?;
            Ok(filled.under(Node::reshape(filled.node(), &new_shape)?))
        })
    }

    /// [`Self::take`], beneath element-wise work, so that a reshape can follow it there.
    pub(super) fn take_beneath(&self, axis: usize, picks: &Picks) -> Result<Self> {
        if picks.as_stride() == Some(Stride::whole(self.shape()[axis])) {
            return Ok(self.clone());
        }
        self.beneath(&|argument| match argument.shape()[axis] {
            1 => Ok(argument.clone()),
            _ => argument.take(axis, picks.clone()),
        })
    }

    /// The tensor with `viewer` applied to all that its element-wise work reads.
    fn beneath(&self, viewer: Viewer<'_, 'a>) -> Result<Self> {
        let mut rewriter = Rewriter { viewer, shape: self.shape(), known: HashMap::new() };
        rewriter.rewrite(self, 0)
    }
}

struct Rewriter<'v, 'a> {
    viewer: Viewer<'v, 'a>,
    /// That of the tensor which is viewed.
    shape: &'v [usize],
    known: HashMap<*const super::Inner<'a>, Tensor<'a>>,
}

impl<'a> Rewriter<'_, 'a> {
    fn rewrite(&mut self, tensor: &Tensor<'a>, depth: usize) -> Result<Tensor<'a>> {
        if tensor.shape().is_empty() {
            return Ok(tensor.clone());
        }
        if let Some(known) = self.known.get(&Arc::as_ptr(&tensor.0)) {
            return Ok(known.clone());
        }
        let is_element_wise = matches!(tensor.node().kind, NodeKind::Map(_));
        let rewritten = if is_element_wise && tensor.shape() == self.shape && depth < MAX_DEPTH {
            let arguments =
                tensor.arguments().iter().map(|argument| self.rewrite(argument, depth + 1));
            let arguments = arguments.collect::<Result<Vec<_>>>()?;
            // Each has the new rank by now, or none.
            let mut shape = Dims::new();
            for argument in &arguments {
                shape.resize(shape.len().max(argument.shape().len()), 1);
                shape
                    .iter_mut()
                    .zip(argument.shape())
                    .for_each(|(extent, &other)| *extent = other.max(*extent));
            }
            Tensor::new(Node { shape, ..tensor.node().clone() }, arguments)
        } else if tensor.shape().len() < self.shape.len() {
            let mut shape = Dims::from_elem(1, self.shape.len() - tensor.shape().len());
            shape.extend_from_slice(tensor.shape());
            (self.viewer)(&tensor.under(Node::reshape(tensor.node(), &shape)?))?
        } else {
            (self.viewer)(tensor)?
        };
        self.known.insert(Arc::as_ptr(&tensor.0), rewritten.clone());
        Ok(rewritten)
    }
}
