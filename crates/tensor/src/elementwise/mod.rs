//! The element-wise operations, and all that einstream knows about each.
//!
//! - `table.rs` has one row for each operation. Start there.
//! - `row.rs` says what the columns mean.
//! - `error_bound.rs` has the words in which a row states its error bound.
//! - `enclosure.rs` and `propagation.rs` have the bounds that need no pass over the data.
//! - `smooth.rs` and `jumps.rs` have what two large families of rows share.
//! - `tests.rs` and `enclosure_tests.rs` hold the claims of every row against the row's own definition.
//!
//! # Adding an operation
//!
//! 1. Add a row to `table.rs`, at the end of its list. No column has a default, so the row does not
//!    compile until it says what the operation makes of zeros and of rounding errors.
//! 2. The crate `kernels` then fails to compile until `sweep/functions.rs` has the loop.
//!
//! Planning, skipping absent chunks, tolerances and exports all read the row, and the tests of this
//! crate, `kernels` and `emit` cover it with no new code. `CONTRIBUTING.md` lists what is left to do
//! before users can call it.

mod enclosure;
#[cfg(test)]
mod enclosure_tests;
mod error_bound;
mod jumps;
mod propagation;
mod row;
mod smooth;
mod table;
#[cfg(test)]
mod tests;

pub use enclosure::{Deviation, Enclosure, Format, Measurement, Range, times};
pub use error_bound::{
    Algebra, Argument, Calculator, ErrorBound, Magnitude, Quantity, UNIT_ROUNDOFF, Underflow,
};
pub use propagation::Rule;
pub use row::{ArrayCall, AtZero, Code, Cost, Definition, Row, Spelling, Types};
pub use table::{Binary, Ternary, Unary};

/// An element-wise operation of any number of arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Elementwise {
    /// Of one argument.
    Unary(Unary),
    /// Of two arguments.
    Binary(Binary),
    /// Of three.
    Ternary(Ternary),
}

impl Elementwise {
    /// Every operation in the table.
    pub fn all() -> impl Iterator<Item = Self> {
        let unary = Unary::ALL.iter().copied().map(Self::Unary);
        let binary = Binary::ALL.iter().copied().map(Self::Binary);
        let ternary = Ternary::ALL.iter().copied().map(Self::Ternary);
        unary.chain(binary).chain(ternary)
    }

    /// The operation whose [`Row::name`] is `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|operation| operation.row().name == name)
    }

    /// Its row of the table.
    pub const fn row(self) -> &'static Row {
        match self {
            Self::Unary(operation) => operation.row(),
            Self::Binary(operation) => operation.row(),
            Self::Ternary(operation) => operation.row(),
        }
    }

    /// The number of its arguments.
    pub const fn arity(self) -> usize {
        match self {
            Self::Unary(_) => 1,
            Self::Binary(_) => 2,
            Self::Ternary(_) => 3,
        }
    }
}
