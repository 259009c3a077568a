//! Statistics, ranking and running sums. Each takes one pass, and drops its axes unless it says otherwise.

use einstream_engine::tensor::Nan;
use einstream_tensor::Reduction;

use crate::{Result, Tensor};

impl Tensor<'_> {
    /// The products along `axes`.
    pub fn prod(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce(Reduction::Product, axes).map(Self)
    }

    /// Whether any element along `axes` is other than zero.
    pub fn any(&self, axes: &[usize]) -> Result<Self> {
        self.0.any(axes).map(Self)
    }

    /// Whether all are.
    pub fn all(&self, axes: &[usize]) -> Result<Self> {
        self.0.all(axes).map(Self)
    }

    /// The variances along `axes`: the squared deviations from the mean, over their number less `ddof`.
    pub fn var(&self, axes: &[usize], ddof: f64) -> Result<Self> {
        self.0.var(axes, ddof, Nan::Spreads).map(Self)
    }

    /// Their roots.
    pub fn std(&self, axes: &[usize], ddof: f64) -> Result<Self> {
        self.0.std(axes, ddof, Nan::Spreads).map(Self)
    }

    /// The index of the first greatest element along `axes`, counted in row-major order among them. NaN wins.
    pub fn argmax(&self, axes: &[usize]) -> Result<Self> {
        self.0.arg_extreme(axes, true, Nan::Spreads).map(Self)
    }

    /// The same for the least.
    pub fn argmin(&self, axes: &[usize]) -> Result<Self> {
        self.0.arg_extreme(axes, false, Nan::Spreads).map(Self)
    }

    /// The `count` greatest along `axis` in descending order, or the least in ascending order, and their indices.
    /// NaN counts as the greatest, and of equal values the lower index comes first.
    ///
    /// ```
    /// let scores = einstream::Tensor::from_slice(&[0.5, 2.5, -1.0, 2.5], &[4])?;
    /// let (values, indices) = scores.topk(3, 0, true)?;
    /// assert_eq!(values.to_vec::<f64>()?, [2.5, 2.5, 0.5]);
    /// assert_eq!(indices.to_vec::<i64>()?, [1, 3, 0]);
    /// # Ok::<(), einstream::Error>(())
    /// ```
    pub fn topk(&self, count: usize, axis: usize, largest: bool) -> Result<(Self, Self)> {
        self.0.topk(count, axis, largest).map(|(values, indices)| (Self(values), Self(indices)))
    }

    /// The running sums along `axis`, which stays.
    pub fn cumsum(&self, axis: usize) -> Result<Self> {
        self.0.running(Reduction::Sum, axis).map(Self)
    }

    /// The running products.
    pub fn cumprod(&self, axis: usize) -> Result<Self> {
        self.0.running(Reduction::Product, axis).map(Self)
    }

    /// The differences of neighbours along `axis`, which becomes shorter by one.
    pub fn diff(&self, axis: usize) -> Result<Self> {
        self.0.diff(axis).map(Self)
    }
}

/// The same reductions, in which a NaN counts as no value.
impl Tensor<'_> {
    /// The sums.
    pub fn nansum(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce_numbers(Reduction::Sum, axes).map(Self)
    }

    /// The products.
    pub fn nanprod(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce_numbers(Reduction::Product, axes).map(Self)
    }

    /// The least elements, or NaN where there is nothing else.
    pub fn nanmin(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce_numbers(Reduction::Min, axes).map(Self)
    }

    /// The greatest.
    pub fn nanmax(&self, axes: &[usize]) -> Result<Self> {
        self.0.reduce_numbers(Reduction::Max, axes).map(Self)
    }

    /// The means.
    pub fn nanmean(&self, axes: &[usize]) -> Result<Self> {
        self.0.mean_of_numbers(axes).map(Self)
    }

    /// The variances.
    pub fn nanvar(&self, axes: &[usize], ddof: f64) -> Result<Self> {
        self.0.var(axes, ddof, Nan::Skipped).map(Self)
    }

    /// Their roots.
    pub fn nanstd(&self, axes: &[usize], ddof: f64) -> Result<Self> {
        self.0.std(axes, ddof, Nan::Skipped).map(Self)
    }

    /// The indices of the greatest, or `i64::MIN` where there is nothing but NaN.
    pub fn nanargmax(&self, axes: &[usize]) -> Result<Self> {
        self.0.arg_extreme(axes, true, Nan::Skipped).map(Self)
    }

    /// Those of the least.
    pub fn nanargmin(&self, axes: &[usize]) -> Result<Self> {
        self.0.arg_extreme(axes, false, Nan::Skipped).map(Self)
    }
}
