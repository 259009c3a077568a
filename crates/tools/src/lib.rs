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

use einstream::{Einsum, Result, Tensor};

/// An einsum through the public interface, with no tolerance or precision from the configuration: those
/// are for the user's own jobs.
fn plain_einsum<'a>(expression: &str, operands: &[Tensor<'a>]) -> Result<Einsum<'a>> {
    let einsum = operands.iter().fold(Einsum::new(expression)?, Einsum::operand);
    Ok(einsum.lazy()?.into())
}
