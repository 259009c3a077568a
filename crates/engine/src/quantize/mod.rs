//! Quantization: making, storing and calibrating tensors of codes with scales.
//!
//! The crate `quant` knows the number formats, and does no I/O. This module feeds it any tensor under
//! a budget (`reader.rs`), and puts what it makes into files (`storing.rs`, `model.rs`, `gguf.rs`).

pub mod calibration;
pub mod codes;
mod gguf;
mod importance;
mod model;
mod quantizer;
mod reader;
mod rules;
mod storing;
mod summary;

pub use model::{WrittenModel, model_file};
pub use quantizer::{Quantizer, SharedProgress};
pub use rules::Rule;
pub use summary::Quantization;
