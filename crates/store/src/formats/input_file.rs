//! What a format is handed to read.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Error, Result};

use super::zipped::Zipped;
use crate::bytes::{SharedFolder, SharedObject};

/// A path in a folder, and what has been learnt of it. It is opened at most once, however many formats
/// look at it.
pub struct InputFile {
    /// What `path` counts from, and where the files that it refers to are found.
    pub folder: SharedFolder,
    pub path: PathBuf,
    object: OnceCell<Result<SharedObject>>,
    zipped: OnceCell<Result<Arc<Zipped>>>,
}

impl InputFile {
    pub fn new(folder: &SharedFolder, path: &Path) -> Self {
        Self {
            folder: Arc::clone(folder),
            path: path.into(),
            object: OnceCell::new(),
            zipped: OnceCell::new(),
        }
    }

    /// Its bytes. An error if it is missing, or is a folder.
    pub fn object(&self) -> Result<&SharedObject> {
        self.object.get_or_init(|| self.folder.open(&self.path)).as_ref().map_err(Error::clone)
    }

    /// Whether it is a file, and the bytes at `offset` are `magic`.
    pub fn has_magic(&self, offset: u64, magic: &[u8]) -> bool {
        self.object().is_ok_and(|object| object.has_magic(offset, magic))
    }

    /// Its table of contents as a zip archive, which several formats are packed in.
    pub(super) fn zipped(&self) -> Result<&Arc<Zipped>> {
        let read = || Ok(Arc::new(Zipped::open(Arc::clone(self.object()?))?));
        self.zipped.get_or_init(read).as_ref().map_err(Error::clone)
    }
}
