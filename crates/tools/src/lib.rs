//! What the command offers besides contracting the user's arrays. Each module returns data, which the
//! crate `cli` prints.
//!
//! # How to read it
//!
//! The modules stand alone, so read the one for the subcommand at hand.
//!
//! | Module | Serves |
//! |---|---|
//! | [`demo`] | `einstream demo`: a four-index transform on files that it makes |
//! | [`bench`](mod@bench) | `einstream bench`: fixed cases against this machine's roofline |
//! | [`tune`] | `einstream tune`: fits the cost model to this machine, and searches the block sizes |
//! | [`doctor`], [`self_check`] | `einstream doctor`: what is installed, and whether it computes rightly |
//! | [`watch`], [`page`] | `--report` and `--trace` |
//! | [`process`], `energy`, `files` | Readings and folders that those need |
#![forbid(unsafe_code)]

pub mod bench;
pub mod demo;
pub mod doctor;
mod energy;
mod files;
pub mod page;
pub mod process;
pub mod self_check;
pub mod tune;
pub mod watch;

use einstream::{Einsum, Result, Tensor};

/// An einsum through the public interface, with no tolerance or precision from the configuration: those
/// are for the user's own jobs.
fn plain_einsum<'a>(expression: &str, operands: &[Tensor<'a>]) -> Result<Einsum<'a>> {
    let einsum = operands.iter().fold(Einsum::new(expression)?, Einsum::operand);
    Ok(einsum.lazy()?.into())
}
