//! Reductions that keep several numbers for each element of their result.
//!
//! A sum needs one number so far. The ten best matches need ten, each with its index. So the result of a
//! *summary* has one more axis, its first, whose *slots* hold that state while tiles stream by. That axis is
//! never cut into tiles, and what the slots hold means nothing to others until the last tile is in.

use crate::{DType, Dims, Reduction, Scalar};

/// The bits of an index in [`Summary::Top`].
pub const TOP_INDEX_BITS: u32 = 42;

/// The bits of a 64-bit integer that an `f64` has no room for.
pub const TOP_LOW_BITS: u32 = 11;

/// What is kept of the values along some axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Summary {
    /// The first `count` in an order, each as a complex number: the value, and then its index among the
    /// reduced axes, counted in row-major order. Of equal values the one with the lower index comes first.
    ///
    /// An integer leaves its lowest [`TOP_LOW_BITS`] out of the real part. They stand in the imaginary part,
    /// above the [`TOP_INDEX_BITS`] of the index.
    Top {
        /// How many are kept.
        count: usize,
        /// The order.
        ranking: Ranking,
    },
    /// The variance of real floats, in the first of four slots of `f64`. The others end as zeros.
    Variance {
        /// The squared deviations are divided by their number less this.
        ddof: Scalar,
        /// Whether a NaN counts as no value.
        skips_nan: bool,
    },
    /// The sum of each of `count` groups. A second argument has the group of each index of the one reduced
    /// axis. A value whose group is not among them is left out.
    GroupSums {
        /// The number of groups.
        count: usize,
    },
    /// For each index of the one reduced axis, the reduction of the values up to it: `cumsum` or `cumprod`.
    Running {
        /// How values are joined.
        reduction: Reduction,
        /// The extent of that axis.
        len: usize,
    },
}

/// An order of real numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ranking {
    /// Whether the greatest comes first.
    pub is_descending: bool,
    /// Whether NaN comes before all numbers, and not after.
    pub is_nan_first: bool,
}

impl Summary {
    /// The extent of its own axis.
    pub fn slots(self) -> usize {
        match self {
            Self::Top { count, .. } | Self::GroupSums { count } => count,
            Self::Variance { .. } => 4,
            Self::Running { len, .. } => len,
        }
    }

    /// The type of its result, for values that are computed in `dtype`; `None` if it does not take that.
    pub fn result_type(self, dtype: DType) -> Option<DType> {
        match self {
            Self::Top { .. } => (!dtype.is_complex()).then_some(DType::C128),
            Self::Variance { .. } => matches!(dtype, DType::F32 | DType::F64).then_some(DType::F64),
            Self::GroupSums { .. } | Self::Running { .. } => Some(dtype),
        }
    }

    /// What plans and messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Top { .. } => "topk",
            Self::Variance { .. } => "variance",
            Self::GroupSums { .. } => "group",
            Self::Running { reduction: Reduction::Product, .. } => "cumprod",
            Self::Running { .. } => "cumsum",
        }
    }
}

/// The index that each point of a task has among the reduced axes, which are the last of its nest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Numbering {
    /// That of the task's first point. In a plan it is zero.
    pub first: usize,
    /// By reduced axis: what a step along it adds.
    pub steps: Dims<usize>,
}

impl Numbering {
    /// The row-major numbering of axes with these `extents`.
    pub fn row_major(extents: &[usize]) -> Self {
        let after =
            |axis: usize| extents[axis + 1..].iter().copied().fold(1, usize::saturating_mul);
        Self { first: 0, steps: (0..extents.len()).map(after).collect() }
    }

    /// The same, for a task whose nest begins at `start`.
    #[must_use]
    pub fn starting_at(&self, start: &[usize]) -> Self {
        let reduced = &start[start.len() - self.steps.len()..];
        let first = reduced.iter().zip(&self.steps).map(|(index, step)| index * step).sum();
        Self { first, steps: self.steps.clone() }
    }
}
