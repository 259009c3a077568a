//! The three operations that every step is one of, and the two rules that shape a product: what role
//! each axis plays ([`Role::of`]), and what arithmetic it runs in ([`Arithmetic::choose`]).
//!
//! The planner applies both rules once, when it lowers an einsum, and writes the outcome into the
//! [`Operation`]. Kernels, plugins, the cost model and the code generators read it from there.

use std::fmt;

use crate::{DType, Dims, Numbering, Precision, Program, Reduction, Summary};

/// The work of one step. Its inputs and its output are views along one loop nest, and the loops
/// along which the output stands still are reduced.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A program evaluated at every point of the nest: bound by memory bandwidth.
    Sweep {
        /// The value at a point.
        program: Program,
        /// How values are joined.
        reduction: Reduction,
    },
    /// A batched matrix product, summed in the output's type:
    /// `output[batch, row, column] = Σ left[batch, row, depth] × right[batch, depth, column]`.
    Product {
        /// One factor, evaluated as it is packed.
        left: Program,
        /// The other factor.
        right: Program,
        /// Work on each complete sum, which it reads as the input after the step's last.
        finish: Option<Program>,
        /// The role of each axis of the nest.
        roles: Dims<Role>,
        /// How the factors are multiplied.
        arithmetic: Arithmetic,
    },
    /// A summary of a program's values. The axes of the nest are the summary's own, unless it has just one
    /// slot; then those that are kept; and then those that are reduced.
    Summary {
        /// The value at a point. It reads any of the inputs, but for the groups, which are the last.
        program: Program,
        /// What is kept of the values.
        summary: Summary,
        /// The indices of the points.
        numbering: Numbering,
    },
}

impl Operation {
    /// Input 0 times input 1, summed in `dtype`, on a nest whose axes are rows, columns and depth.
    /// If `is_batched`, an axis of batches comes before them. Integer inputs are taken to be bytes.
    pub fn matrix_product(dtype: DType, precision: Option<Precision>, is_batched: bool) -> Self {
        let mut roles = Dims::new();
        if is_batched {
            roles.push(Role::Batch);
        }
        roles.extend([Role::Row, Role::Column, Role::Depth]);
        Self::Product {
            left: Program::input(0, dtype),
            right: Program::input(1, dtype),
            finish: None,
            roles,
            arithmetic: Arithmetic::choose(dtype, precision, true),
        }
    }
}

/// A journal recognises its plan by a hash of this text, so a change to it makes interrupted runs
/// start over. The roles and the use of bytes are left out: both follow from the rest of the plan.
impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sweep { program, reduction } => f
                .debug_struct("Sweep")
                .field("program", program)
                .field("reduction", reduction)
                .finish(),
            Self::Product { left, right, finish, arithmetic, .. } => f
                .debug_struct("Product")
                .field("left", left)
                .field("right", right)
                .field("finish", finish)
                .field("precision", &arithmetic.rung())
                .finish(),
            Self::Summary { program, summary, .. } => f
                .debug_struct("Summary")
                .field("program", program)
                .field("summary", summary)
                .finish(),
        }
    }
}

/// What an axis is to a product. In `bik,bkj->bij`, `b` is a batch, `i` a row, `j` a column and `k`
/// the depth. Several axes may have the same role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Both factors and the output have it: it numbers separate matrix products.
    Batch,
    /// The output has it, and the right factor does not.
    Row,
    /// The output and the right factor have it, and the left factor does not.
    Column,
    /// The output does not have it: it is summed.
    Depth,
}

/// Which of a product's three tensors vary along an axis.
#[derive(Clone, Copy, Debug)]
pub struct Presence {
    /// Whether the left factor does.
    pub left: bool,
    /// Whether the right factor does.
    pub right: bool,
    /// Whether the output does.
    pub output: bool,
}

impl Role {
    /// The role of an axis that these tensors have.
    pub fn of(presence: Presence) -> Self {
        match presence {
            Presence { output: false, .. } => Self::Depth,
            Presence { right: false, .. } => Self::Row,
            Presence { left: false, .. } => Self::Column,
            Presence { left: true, right: true, output: true } => Self::Batch,
        }
    }

    /// The role that an axis with this planned role has in one task, whose tensors have a stride
    /// other than zero where `moves` says so.
    ///
    /// A plan knows shapes but no strides. An array that its owner broadcast has an axis without
    /// moving along it, and then a batch is really more rows or more columns of one product. In all
    /// other cases the planned role stands. Ask only about axes of two or more indices: the stride
    /// of a shorter one means nothing.
    ///
    /// # Panics
    /// If a tensor moves along an axis that the plan says it lacks, or the output stands still
    /// along one that the plan keeps.
    pub fn after_broadcasts(self, moves: Presence) -> Self {
        let fits = match self {
            Self::Batch => moves.output,
            Self::Row => moves.output && !moves.right,
            Self::Column => moves.output && !moves.left,
            Self::Depth => !moves.output,
        };
        assert!(fits, "an axis planned as {self:?} does not fit its strides: {moves:?}");
        Self::of(moves)
    }
}

/// How a product multiplies its factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// In the output's own type.
    Plain,
    /// On a rung below the output's type: factors are scaled and rounded as they are packed.
    Reduced(Precision),
    /// On the instructions for 8-bit integers, because both factors are stored as bytes. The result
    /// is that of [`Self::Plain`], so nobody has to ask for this.
    ExactBytes,
    /// In `f64` with fewer multiplications: seven for eight by Strassen's method, and three for four
    /// on complex numbers. The error is small in the norm, but not element by element.
    Fast {
        /// Strassen's method halves the sides only while they stay at least this long.
        min_side: u16,
    },
}

impl Arithmetic {
    /// How often Strassen's method halves a product whose shortest side is `side`. A third time would
    /// add each partial product to up to eight places, and gain nothing.
    pub fn halvings(self, side: usize) -> u32 {
        const MAX_HALVINGS: u32 = 2;
        let Self::Fast { min_side } = self else { return 0 };
        (side / usize::from(min_side).max(2)).checked_ilog2().unwrap_or(0).min(MAX_HALVINGS)
    }

    /// The arithmetic of a product that is summed in `dtype`, if the rung `wanted` is asked for.
    /// `has_byte_factors` says whether each factor is an input as it is, of a type that
    /// [`Self::is_byte`] accepts.
    ///
    /// Integers are never rounded, and a rung that is not below `dtype` changes nothing.
    pub fn choose(dtype: DType, wanted: Option<Precision>, has_byte_factors: bool) -> Self {
        match (dtype.real(), wanted) {
            (DType::I64, _) if has_byte_factors => Self::ExactBytes,
            (_, Some(Precision::F64)) | (DType::F32, Some(Precision::F32)) => Self::Plain,
            (DType::F32 | DType::F64, Some(rung)) => Self::Reduced(rung),
            _ => Self::Plain,
        }
    }

    /// Whether a factor that is stored as `stored` can take part in [`Self::ExactBytes`].
    pub fn is_byte(stored: DType) -> bool {
        matches!(stored, DType::I8 | DType::U8 | DType::Bool)
    }

    /// The rung that the factors are rounded to, if they are rounded.
    pub fn rung(self) -> Option<Precision> {
        match self {
            Self::Reduced(rung) => Some(rung),
            Self::Plain | Self::ExactBytes | Self::Fast { .. } => None,
        }
    }

    /// The name in plans and reports, for a product that is summed in `dtype`.
    pub fn name(self, dtype: DType) -> &'static str {
        match self.rung() {
            Some(rung) => rung.name(),
            None => dtype.real().short_name(),
        }
    }

    /// What to report of work whose parts ran in `self` and in `other`. Parts of one product differ
    /// only in that some fell back to [`Self::Plain`], and the others decide its accuracy.
    pub fn joined(self, other: Self) -> Self {
        if self == Self::Plain { other } else { self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broadcast_factor_turns_a_batch_into_rows_or_columns() {
        let moves = |left, right| Presence { left, right, output: true };
        assert_eq!(Role::Batch.after_broadcasts(moves(true, true)), Role::Batch);
        assert_eq!(Role::Batch.after_broadcasts(moves(true, false)), Role::Row);
        assert_eq!(Role::Batch.after_broadcasts(moves(false, true)), Role::Column);
        assert_eq!(Role::Column.after_broadcasts(moves(false, false)), Role::Row);
    }

    #[test]
    #[should_panic(expected = "does not fit its strides")]
    fn an_output_that_stands_still_along_a_row_is_refused() {
        Role::Row.after_broadcasts(Presence { left: true, right: false, output: false });
    }

    #[test]
    fn only_a_rung_below_a_float_type_rounds() {
        let choose = |dtype, rung| Arithmetic::choose(dtype, Some(rung), false);
        assert_eq!(choose(DType::C128, Precision::F32), Arithmetic::Reduced(Precision::F32));
        assert_eq!(choose(DType::F32, Precision::F32), Arithmetic::Plain);
        assert_eq!(choose(DType::F32, Precision::F64), Arithmetic::Plain);
        assert_eq!(choose(DType::I64, Precision::Int8), Arithmetic::Plain);
        assert_eq!(Arithmetic::choose(DType::I64, None, true), Arithmetic::ExactBytes);
        assert_eq!(Arithmetic::choose(DType::F32, None, true), Arithmetic::Plain);
    }
}
