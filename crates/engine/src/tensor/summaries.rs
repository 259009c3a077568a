//! The operations that rest on a [`Summary`], with their results taken out of its slots.

use einstream_plan::Node;
use einstream_tensor::{
    Binary, DType, Dims, Error, Picks, Ranking, Reduction, Result, Scalar, Stride, Summary,
    TOP_INDEX_BITS, TOP_LOW_BITS, Unary,
};

use super::{Nan, Tensor};

/// An axis of up to this extent gets its running sums at once. All of it is then in memory for each tile.
const MAX_RUNNING_LEN: usize = 4096;

/// A longer one is cut into blocks of this extent.
const RUNNING_BLOCK_LEN: usize = 1024;

/// The index of the greatest among nothing but NaNs. No array has it.
const NO_INDEX: i64 = i64::MIN;

impl<'a> Tensor<'a> {
    fn summarised(&self, summary: Summary, axes: &[usize]) -> Result<Self> {
        Ok(self.under(Node::summarise(summary, self.node(), axes)?))
    }

    /// The tensor with its first axis moved to `axis`.
    fn first_axis_to(&self, axis: usize) -> Result<Self> {
        let mut axes: Dims<usize> = (1..self.shape().len()).collect();
        axes.insert(axis, 0);
        if axis == 0 { Ok(self.clone()) } else { self.transpose(&axes) }
    }

    /// The `count` greatest or least along `axis`, in order, and their indices. NaN counts as the greatest, and
    /// of equal values the lower index comes first.
    pub fn topk(&self, count: usize, axis: usize, is_largest: bool) -> Result<(Self, Self)> {
        let extent = self.node().extent(axis)?;
        if count > extent {
            return Err(Error::request(format!(
                "axis {axis} has only {extent} elements, so it has no top {count}"
            )));
        }
        let ranking = Ranking { is_descending: is_largest, is_nan_first: is_largest };
        let (values, indices) = self.top(count, ranking, &[axis])?;
        Ok((values.first_axis_to(axis)?, indices.first_axis_to(axis)?))
    }

    /// The index of the first greatest or least element along `axes`, counted in row-major order among them.
    pub fn arg_extreme(&self, axes: &[usize], is_largest: bool, nan: Nan) -> Result<Self> {
        if self.count_along(axes)? == 0.0 {
            return Err(Error::request("an axis is empty, so it has no minimum or maximum"));
        }
        let ranking = Ranking { is_descending: is_largest, is_nan_first: nan == Nan::Spreads };
        let (values, mut indices) = self.top(1, ranking, axes)?;
        if nan == Nan::Skipped && !self.dtype().is_exact() {
            indices = values.is_number()?.select(indices.into(), NO_INDEX.into())?;
        }
        indices.reshape(&indices.shape()[1..])
    }

    /// The values and the indices of [`Summary::Top`].
    fn top(&self, count: usize, ranking: Ranking, axes: &[usize]) -> Result<(Self, Self)> {
        const INDEX_LIMIT: i64 = 1 << TOP_INDEX_BITS;
        if self.count_along(axes)? > INDEX_LIMIT as f64 {
            return Err(Error::request(format!(
                "at most {INDEX_LIMIT} elements can be ranked together"
            )));
        }
        let dtype = self.dtype();
        let ranked = match dtype {
            DType::U64 => self.turned()?,
            DType::I64 => self.clone(),
            // Narrower integers are floats without loss.
            _ => self.astype(DType::promote([dtype, DType::F32])),
        };
        let slots = ranked.summarised(Summary::Top { count, ranking }, axes)?;
        let real = slots.unary(Unary::Real);
        let imaginary = slots.unary(Unary::Imag).astype(DType::I64);
        if !ranked.dtype().is_exact() {
            return Ok((real.astype(dtype), imaginary));
        }
        let low = imaginary.binary(Binary::FloorDivide, INDEX_LIMIT.into())?;
        let values = (&(&real.astype(DType::I64) * (1i64 << TOP_LOW_BITS))? + low)?;
        let values = if dtype == DType::U64 { values.turned()?.astype(dtype) } else { values };
        Ok((values, imaginary.binary(Binary::BitAnd, (INDEX_LIMIT - 1).into())?))
    }

    /// The variances along `axes`: the squared deviations from the mean, over their number less `ddof`.
    pub fn var(&self, axes: &[usize], ddof: f64, nan: Nan) -> Result<Self> {
        Ok(self.wide_variance(axes, ddof, nan)?.astype(self.real_float_type()))
    }

    /// Their roots.
    pub fn std(&self, axes: &[usize], ddof: f64, nan: Nan) -> Result<Self> {
        Ok(self.wide_variance(axes, ddof, nan)?.unary(Unary::Sqrt).astype(self.real_float_type()))
    }

    fn real_float_type(&self) -> DType {
        if self.dtype().is_exact() { DType::F64 } else { DType::promote([self.dtype()]).real() }
    }

    /// The variances in `f64`.
    fn wide_variance(&self, axes: &[usize], ddof: f64, nan: Nan) -> Result<Self> {
        if self.count_along(axes)? == 0.0 {
            return Ok(self.mean(axes)?.unary(Unary::Abs).astype(DType::F64));
        }
        if self.dtype().is_complex() {
            let of_part = |part| {
                // A NaN in either part makes the whole number one.
                let values = self.is_number()?.select(self.unary(part).into(), f64::NAN.into())?;
                values.wide_variance(axes, ddof, nan)
            };
            return &of_part(Unary::Real)? + of_part(Unary::Imag)?;
        }
        let skips_nan = nan == Nan::Skipped && !self.dtype().is_exact();
        let floats = self.astype(DType::promote([self.dtype(), DType::F32]));
        floats
            .summarised(Summary::Variance { ddof: Scalar::Real(ddof), skips_nan }, axes)?
            .reduce(Reduction::Sum, &[0])
    }

    /// The sums along `axis` of each of `count` groups, which take that axis's place. `groups` has an integer for
    /// each index of it. Floats are summed, and given, in double precision.
    pub fn group_sums(&self, axis: usize, groups: &Self, count: usize) -> Result<Self> {
        let extent = self.node().extent(axis)?;
        if groups.shape() != [extent] || !groups.dtype().is_exact() {
            return Err(Error::request(format!(
                "the groups must be {extent} integers, one for each index of axis {axis}"
            )));
        }
        let values = if self.dtype().is_exact() { self.clone() } else { self.widened() };
        let node = Node::summarise(Summary::GroupSums { count }, values.node(), &[axis])?;
        let sums = if extent == 0 {
            values.reduce(Reduction::Sum, &[axis])?.broadcast_to(&node.shape)?
        } else {
            Self::new(node, vec![values, groups.astype(DType::I64)])
        };
        sums.first_axis_to(axis)
    }

    /// For each index of `axis`, the reduction of the elements up to it.
    pub fn running(&self, reduction: Reduction, axis: usize) -> Result<Self> {
        let len = self.node().extent(axis)?;
        if len <= MAX_RUNNING_LEN {
            return self
                .summarised(Summary::Running { reduction, len }, &[axis])?
                .first_axis_to(axis);
        }
        // Each block starts from the total of those before it. What pads the last block reaches no result.
        let blocks = len.div_ceil(RUNNING_BLOCK_LEN);
        let mut padded_shape = Dims::from(self.shape());
        padded_shape[axis] = blocks * RUNNING_BLOCK_LEN;
        let mut split_shape = padded_shape.clone();
        split_shape[axis] = RUNNING_BLOCK_LEN;
        split_shape.insert(axis, blocks);
        let picks = Picks::padded(0, Stride::whole(len), padded_shape[axis] - len);
        let split = self.take_beneath(axis, &picks)?.reshape(&split_shape)?;

        let totals = split.reduce(reduction, &[axis + 1])?.running(reduction, axis)?;
        let mut first_shape = Dims::from(totals.shape());
        first_shape[axis] = 1;
        let first = Self::constant(reduction.identity(totals.dtype()), totals.dtype())
            .broadcast_to(&first_shape)?;
        let starts = Self::concatenate(&[first, totals.slice(axis, ..blocks - 1, 1)?], axis)?;
        split_shape[axis + 1] = 1;
        let within_blocks = split.running(reduction, axis + 1)?;
        let joined =
            within_blocks.binary(reduction.binary(), starts.reshape(&split_shape)?.into())?;
        joined.under(Node::reshape(joined.node(), &padded_shape)?).slice(axis, ..len, 1)
    }
}
