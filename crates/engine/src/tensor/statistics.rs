//! Reductions that are put together from the plain ones.

use einstream_tensor::{Binary, DType, Reduction, Result, Scalar, Unary};

use super::Tensor;

/// What a reduction makes of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nan {
    /// The result is NaN too.
    Spreads,
    /// It counts as no value, as in `nansum`.
    Skipped,
}

impl Tensor<'_> {
    /// Whether any element along `axes` is other than zero.
    pub fn any(&self, axes: &[usize]) -> Result<Self> {
        let truths = self.truth()?;
        if self.count_along(axes)? == 0.0 {
            return truths.reduce(Reduction::Sum, axes)?.truth();
        }
        truths.reduce(Reduction::Max, axes)
    }

    /// Whether all are.
    pub fn all(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.unary(Unary::Not).any(axes)?.unary(Unary::Not))
    }

    /// The number of elements that a reduction along `axes` joins.
    pub(super) fn count_along(&self, axes: &[usize]) -> Result<f64> {
        Ok(self.node().sorted_axes(axes)?.iter().map(|&axis| self.shape()[axis] as f64).product())
    }

    /// [`Self::reduce`], without the NaNs. The least or the greatest of nothing else is NaN.
    pub fn reduce_numbers(&self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        if self.dtype().is_exact() {
            return self.reduce(reduction, axes);
        }
        let Scalar::Real(identity) = reduction.identity(DType::F64) else {
            unreachable!("it is of a float")
        };
        let reduced = self.nan_as(identity)?.reduce(reduction, axes)?;
        if matches!(reduction, Reduction::Sum | Reduction::Product) {
            return Ok(reduced);
        }
        self.is_number()?.any(axes)?.select(reduced.into(), f64::NAN.into())
    }

    /// [`Self::mean`], without the NaNs.
    pub fn mean_of_numbers(&self, axes: &[usize]) -> Result<Self> {
        if self.dtype().is_exact() {
            return self.mean(axes);
        }
        let counts = self
            .is_number()?
            .astype(self.dtype().arithmetic().real())
            .reduce(Reduction::Sum, axes)?;
        let means = (&self.reduce_numbers(Reduction::Sum, axes)? / counts)?;
        Ok(means.astype(DType::promote([self.dtype()])))
    }

    /// The differences of neighbours along `axis`. For booleans, whether they differ.
    pub fn diff(&self, axis: usize) -> Result<Self> {
        let extent = self.node().extent(axis)?;
        let later = self.slice(axis, extent.min(1).., 1)?;
        let earlier = self.slice(axis, ..extent.saturating_sub(1), 1)?;
        let function =
            if self.dtype() == DType::Bool { Binary::NotEqual } else { Binary::Subtract };
        later.binary(function, earlier.into())
    }
}
