//! Quantization: making, storing and calibrating tensors of codes with scales.
//!
//! The crate `quant` knows the number formats, and does no I/O. This module feeds it any tensor under
//! a budget (`reader.rs`), and puts what it makes into files (`storing.rs`, `model.rs`).

pub mod calibration;
pub mod codes;
mod model;
mod quantizer;
mod reader;
mod storing;
mod summary;

pub use quantizer::{Quantizer, SharedProgress};
pub use summary::Quantization;
