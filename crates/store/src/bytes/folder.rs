//! A folder: objects by their paths.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::Result;

use super::{Origin, SharedBucket, SharedObject};

/// A folder that several arrays and threads may hold.
pub type SharedFolder = Arc<dyn Folder>;

/// What lies at a path, or where a link there leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A file.
    Object,
    /// A folder.
    Folder,
    /// A pipe, a device, or in a listing a link that leads nowhere.
    Other,
}

/// A folder and all that is below it. Paths count from it, and messages show them as they are given.
pub trait Folder: Send + Sync {
    /// Opens the object at `path`. The error is of the kind `NotFound` only if there is none.
    fn open(&self, path: &Path) -> Result<SharedObject>;

    /// What lies at `path`, if anything.
    fn kind(&self, path: &Path) -> Option<Kind>;

    /// Calls `visit` with the name and the kind of each entry of the folder at `path`, in any order.
    fn list(&self, path: &Path, visit: &mut dyn FnMut(&str, Kind) -> Result<()>) -> Result<()>;

    /// Makes `bytes` the object at `path`, with any folders that are missing above it. It need not be
    /// durable, nor appear in one step: that is the work of a commit.
    fn put(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;

    /// Removes the object at `path`.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// What tells later whether anything in the folder at `path` has changed since now.
    fn origin(&self, path: &Path) -> Origin;

    /// The same folder as a bucket, if it is on a server.
    fn bucket(&self) -> Option<SharedBucket> {
        None
    }

    /// Whether `path` itself is a link.
    fn is_link(&self, _path: &Path) -> bool {
        false
    }

    /// A path with no links that leads where `path` does, and goes on doing so.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.into())
    }

    /// Whether some program is seen to have the object at `path` open for writing. This is a slow
    /// search, for formats whose libraries take no [lock](super::Object::is_locked).
    fn is_open_for_writing(&self, _path: &Path) -> bool {
        false
    }

    /// Whether anything lies at `path`.
    fn has(&self, path: &Path) -> bool {
        self.kind(path).is_some()
    }

    /// Whether an object lies at `path`.
    fn has_object(&self, path: &Path) -> bool {
        self.kind(path) == Some(Kind::Object)
    }

    /// Whether a folder lies at `path`.
    fn has_folder(&self, path: &Path) -> bool {
        self.kind(path) == Some(Kind::Folder)
    }
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
