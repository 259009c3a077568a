//! Things that the command offers besides contracting the user's arrays.
#![forbid(unsafe_code)]

pub mod bench;
pub mod demo;
pub mod doctor;
pub mod process;
