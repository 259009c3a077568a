//! Where bytes are kept. Nothing here knows of arrays or formats.
//!
//! An [`Object`] is one version of a file: it has a length, and gives many ranges of bytes in one
//! call. A [`Folder`] opens, lists and puts objects. Formats see only these two traits, so a new kind
//! of storage implements them and changes no reader. There are two kinds: the local file system, and
//! [`MemoryFolder`].
//!
//! The traits promise no more than an object store can keep. A call may be slow to start, so a reader
//! names all its ranges at once. An object is put whole, and nothing is renamed. What only a file
//! system can do, such as writing at an offset, is in `local`, for `commit` to use.

mod folder;
pub(crate) mod local;
mod memory;
mod object;
mod origin;
mod stream;
mod trail;
mod walkers;

pub use folder::{Folder, Kind, SharedFolder, folder_of};
pub use local::local_folder;
pub(crate) use local::{Tail, WorkFile, Writeback, temporary_copy};
pub use memory::MemoryFolder;
pub use object::{Fetch, Object, Ranges, SharedObject};
pub(crate) use origin::open_for_writing_error;
pub use origin::{Origin, Version, Witness, changed_error, fingerprint};
pub(crate) use stream::Stream;
pub(crate) use trail::Trail;
pub(crate) use walkers::{ENTRIES_PER_BATCH, Walkers};
