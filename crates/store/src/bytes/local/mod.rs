//! The local file system.
//!
//! `folder` and `file` implement the two traits, and `witness` and `stamp` notice changes. The rest is
//! what only a file system offers: files that are written at any offset (`work_file`, `writeback`), and
//! the calls that differ between systems (`os`).

mod file;
mod folder;
pub mod os;
mod stamp;
mod witness;
mod work_file;
mod writeback;

pub use file::is_locked;
pub use folder::{check_space, followed, local_folder};
pub use stamp::{Stamps, content_stamp, strict_stamp};
pub use witness::rest_of_tick;
pub use work_file::{WorkFile, temporary_copy};
pub use writeback::{Tail, Writeback};
