//! The one place where a format's library opens a file itself.
//!
//! To read, `rust-hdf5` is given our bytes, through its `BlockReader`. Its writer has no such seam: it
//! owns a file that it opens by a path, and takes neither a handle nor a buffer. So it is given the path
//! of the staged file, which is always on a local disk. It never gets the user's own file.

use rust_hdf5::{H5File, LibverBound};

use crate::commit::StagedFile;

/// How the library starts on a staged file.
pub enum Start {
    /// It adds to what is there.
    Existing,
    /// It makes a new file, which HDF5 1.8 can read.
    New,
    /// The same, and the file keeps the order in which its objects and attributes were created.
    NewWithOrder,
}

/// Has the library open `staged` to write. It takes no lock, since the claim keeps other runs out.
pub fn open(staged: &StagedFile, start: Start) -> rust_hdf5::Result<H5File> {
    let options = H5File::options().no_locking();
    let path = staged.local_path();
    match start {
        Start::Existing => options.open_rw(path),
        Start::New => options.libver(LibverBound::V18).create(path),
        Start::NewWithOrder => options.libver(LibverBound::V18).track_order(true).create(path),
    }
}

/// Has the datasets that are added to `file` indexed by a version 1 B-tree, which is the kind that einstream writes.
pub fn index_by_first_btree(file: &H5File) {
    // Only a file of the oldest format refuses this, and that has no other kind.
    _ = file.set_libver_bound(LibverBound::V18);
}
