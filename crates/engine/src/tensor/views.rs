//! Operations that move no data. The rules for their shapes are those of the planner's [`Node`].

use std::ops::RangeBounds;

use einstream_plan::Node;
use einstream_tensor::{DType, Error, Reduction, Region, Result, Triangle};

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

    /// The tensor whose axis `i` is this one's `axes[i]`.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.under(Node::transpose(self.node(), axes)?))
    }

    /// Shows `axis`, which holds a lower triangle row by row, as two axes. The matrix is `sign` times its
    /// transpose, and with -1 the triangle has no diagonal.
    pub fn unpack_tril(&self, axis: usize, sign: i64) -> Result<Self> {
        let triangle = triangle_of(sign)?;
        // As in a negation, integers become the widest signed ones.
        let is_widened = triangle == Triangle::Antisymmetric && self.dtype().is_exact();
        let packed = if is_widened { self.astype(DType::I64) } else { self.clone() };
        let unpacked = Node::unpack_tril(packed.node(), axis, triangle)?;
        if packed.shape()[axis] == 0 && !unpacked.shape.contains(&0) {
            // An antisymmetric matrix of one element stores nothing, and is zero, like a sum of nothing.
            let zeros = packed.reduce(Reduction::Sum, &[axis])?.astype(packed.dtype());
            return zeros.reshape(&unpacked.shape);
        }
        Ok(packed.under(unpacked))
    }

    /// The reverse: joins `axis` and the next into one, which holds their lower triangle.
    pub fn pack_tril(&self, axis: usize, sign: i64) -> Result<Self> {
        Ok(self.under(Node::pack_tril(self.node(), axis, triangle_of(sign)?)?))
    }

    /// The four axes of an array that is stored with a `symmetry`: `s4` for two packed pairs, or `s8` for a
    /// packed pair of them.
    pub fn unpacked(&self, symmetry: &str) -> Result<Self> {
        let (rank, axes): (usize, &[usize]) = match symmetry {
            "s4" => (2, &[1, 0]),
            "s8" => (1, &[0, 1, 0]),
            _ => return Err(unknown_symmetry(symmetry)),
        };
        if self.shape().len() != rank {
            let shape = einstream_tensor::format_shape(self.shape());
            let wanted = if rank == 1 { "one axis" } else { "two axes" };
            return Err(Error::request(format!(
                "an array with the symmetry {symmetry} has {wanted}, not the shape {shape}"
            )));
        }
        let unpacked =
            axes.iter().try_fold(self.clone(), |tensor, &axis| tensor.unpack_tril(axis, 1));
        unpacked.map_err(|_| {
            let shape = einstream_tensor::format_shape(self.shape());
            let pairs = if rank == 1 { "m(m+1)/2 elements, where m is" } else { "on each axis a length of" };
            Error::request(format!(
                "an array with the symmetry {symmetry} has {pairs} n(n+1)/2, but the shape is {shape}"
            ))
        })
    }
}

fn unknown_symmetry(symmetry: &str) -> Error {
    Error::request(format!(
        "unknown symmetry '{}'; use s4 or s8",
        einstream_tensor::printable(symmetry.into())
    ))
}

fn triangle_of(sign: i64) -> Result<Triangle> {
    Triangle::of_sign(sign)
        .ok_or_else(|| Error::request(format!("the sign must be 1 or -1, not {sign}")))
}
