//! Where bytes are kept. Nothing here knows of arrays or formats.
//!
//! An [`Object`] is one version of a file: it has a length, and gives many ranges of bytes in one
//! call. A [`Folder`] opens, lists and puts objects. Formats see only these two traits, so a new kind
//! of storage implements them and changes no reader. There are three kinds: the local file system, a
//! [`Bucket`] on a server, and [`MemoryFolder`].
//!
//! The traits promise no more than an object store can keep. A call may be slow to start, so a reader
//! names all its ranges at once. An object is put whole, and nothing is renamed. What only a file
//! system can do, such as writing at an offset, is in `local`, for `commit` to use.

mod bucket;
mod caller;
mod folder;
pub(crate) mod local;
mod memory;
mod object;
mod origin;
#[cfg(feature = "object-storage")]
mod remote;
mod remote_witness;
mod stream;
mod trail;
pub(crate) mod url;
mod walkers;
mod window;

use std::path::Path;

use einstream_tensor::Result;

pub use bucket::{
    Bucket, Change, Expected, Listed, Portion, Refusals, SharedBucket, Tag, Upload, inquire,
};
pub use caller::{Caller, Traffic, add_interrupt_check};
pub use folder::{Folder, Kind, SharedFolder, folder_of};
pub use local::local_folder;
pub(crate) use local::{Tail, WorkFile, Writeback, temporary_copy};
pub use memory::MemoryFolder;
pub use object::{Fetch, Object, Ranges, SharedObject};
pub(crate) use origin::open_for_writing_error;
pub use origin::{Origin, Version, Witness, changed_error, fingerprint};
pub(crate) use remote_witness::RemoteWitness;
pub(crate) use stream::Stream;
pub(crate) use trail::Trail;
pub use url::{OPTIONS_VARIABLE, StorageOptions, is_url};
pub use walkers::visit_together;
pub(crate) use walkers::{ENTRIES_PER_BATCH, Walkers};

/// The folder that `path` is in: the local file system, or for a URL its server. Nothing is sent to that yet.
pub fn folder_for(path: &Path, options: &StorageOptions) -> Result<SharedFolder> {
    match url::root_of(path) {
        None => Ok(local_folder()),
        #[cfg(feature = "object-storage")]
        Some(root) => remote::connect(root, options),
        #[cfg(not(feature = "object-storage"))]
        Some(root) => Err(einstream_tensor::Error::request(format!(
            "{root} is on a server, but this build of einstream lacks the Cargo feature object-storage"
        ))),
    }
}
