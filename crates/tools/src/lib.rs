//! Things that the command offers besides contracting the user's arrays.
#![forbid(unsafe_code)]

pub mod bench;
pub mod demo;
pub mod doctor;
mod energy;
pub mod page;
pub mod process;
pub mod self_check;
pub mod tune;
pub mod watch;
