//! One module for each command.

pub mod bench;
pub mod convert;
pub mod demo;
pub mod einsum;
pub mod info;
mod job;
pub mod plan;
pub mod quantize;
