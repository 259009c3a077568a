//! Einsums of arrays in memory that are better off with no plan: small ones, and networks that fit the budget.
//!
//! With everything in memory, there is nothing to read, check or journal. What is left is an order, the layouts,
//! and one call of the kernels for each pair. A front end tries this first, and makes a
//! [`Job`](crate::Job) of whatever it declines. So nothing here explains a mistake: the job does that.
//!
//! | File | Its job |
//! |---|---|
//! | `labels` | From the labels and the layouts of two operands to the loops of their product |
//! | `chain` | The pairs of a larger einsum in order, where their results lie, and which threads compute them |
//! | `known` | The expressions that have been seen |
//! | `running` | The limits, the threads and the workspace |

mod chain;
mod known;
mod labels;
mod running;

pub use chain::Chain;
pub use known::{chain_for, pair_labels};
pub use labels::{PairLabels, PairLoops};
pub use running::{Direct, Work};
