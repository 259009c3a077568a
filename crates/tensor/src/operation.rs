//! The two operations that every step is one of.

use crate::{DType, Precision, Program, Reduction};

/// The work of one step. Its inputs and its output are views along one loop nest, and the loops
/// along which the output stands still are reduced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A program evaluated at every point of the nest: bound by memory bandwidth.
    Sweep {
        /// The value at a point.
        program: Program,
        /// How values are joined.
        reduction: Reduction,
    },
    /// A batched matrix product: the sum of `left` times `right`, in the output's type.
    Product {
        /// One factor, evaluated as it is packed.
        left: Program,
        /// The other factor.
        right: Program,
        /// Work on each complete sum, which it reads as the input after the step's last.
        finish: Option<Program>,
        /// The arithmetic, if it is to be less than the output's.
        precision: Option<Precision>,
    },
}

impl Operation {
    /// Input 0 times input 1, summed in `dtype`, on a nest whose axes are rows, columns and depth.
    /// If `is_batched`, an axis of batches comes before them.
    pub fn matrix_product(dtype: DType, precision: Option<Precision>, _is_batched: bool) -> Self {
        let left = Program::input(0, dtype);
        let right = Program::input(1, dtype);
        Self::Product { left, right, finish: None, precision }
    }
}
