//! Things that the command offers besides contracting the user's arrays.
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

use einstream::internal::Expression;
use einstream::{Einsum, Result};

/// Like [`Einsum::new`], but with no tolerance or precision from the configuration: those are for
/// the user's own jobs.
fn plain_einsum<'a>(expression: &str) -> Result<Einsum<'a>> {
    Ok(Einsum::with_expression(Some(Expression::parse(expression)?)))
}
