//! The engine takes a job from a front end and sees it through: it has the planner plan it, has the
//! runtime run it, checks the result if there is a tolerance, and puts it in place.
//!
//! The Rust crate `einstream`, the command and the Python package are three front ends over this
//! crate. Nothing here is a stable interface.
//!
//! # How to read it
//!
//! The modules form layers. Each uses only those above it in this list, which `tests/layers.rs`
//! checks. To follow a job, read [`job`] and then [`session`].
//!
//! | Layer | Module | What it holds |
//! |---|---|---|
//! | What is asked for | [`options`] | [`Options`]: the budget, threads, tolerance and the rest |
//! | The machine | [`limits`], [`config`], [`cache`], [`tuning`], [`backends`] | Defaults, and what is remembered between runs |
//! | Results | [`report`] | What a run is predicted to cost, and what it did cost |
//! | Operands | [`mod@array`] | An [`Array`]: values that exist, in a file, in memory or from a function |
//! | | [`computation`] | A [`Computation`]: a graph, and the arrays that it reads |
//! | | [`tensor`], [`contraction`] | The lazy [`Tensor`] with which a front end builds a computation |
//! | One plan, one run | [`session`] | A [`Session`] plans a computation and runs it. It knows nothing of what follows |
//! | Jobs of several runs | [`accuracy`] | Meets a tolerance: picks a rung, checks, and climbs |
//! | | [`resume`] | Writes a file so that a later run can take up the work |
//! | | [`shard`] | Runs one part of a job that many processes share |
//! | | [`quantize`], [`convolution`] | Turn tensors into codes, and convolve them |
//! | | [`layer`] | Multiplies rows with quantized weights, with no plan |
//! | | [`direct`] | Computes small einsums in memory, with no plan |
//! | The whole | [`job`] | A [`Job`] chooses among the above, by its options and its output |
//! | | [`listing`] | What a file holds |
#![forbid(unsafe_code)]

pub mod accuracy;
pub mod array;
pub mod backends;
pub mod cache;
pub mod computation;
pub mod config;
pub mod contraction;
pub mod convolution;
pub mod direct;
pub mod job;
pub mod layer;
pub mod limits;
pub mod listing;
pub mod options;
pub mod quantize;
pub mod report;
pub mod resume;
pub mod session;
pub mod shard;
pub mod tensor;
pub mod tuning;

pub use array::Array;
pub use computation::Computation;
pub use contraction::Contraction;
pub use job::{Job, Outcome, PlannedJob};
pub use options::Options;
pub use report::{Forecast, Report};
pub use session::{Monitor, Session};
pub use tensor::{Number, Operand, Tensor};
