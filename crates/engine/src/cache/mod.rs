//! What is remembered, to save work: plans within a process, and orders and measurements between processes.

pub mod disk;
mod plans;

pub use plans::{order, plan};
