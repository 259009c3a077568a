//! One module for each command.

pub mod bench;
pub mod cache;
pub mod config;
pub mod convert;
pub mod demo;
pub mod doctor;
pub mod einsum;
pub mod info;
mod job;
mod pairs;
pub mod plan;
pub mod quantize;
pub mod tune;
pub mod verify;
