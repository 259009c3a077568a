//! The files that an array was opened from, as they were then.
//!
//! An open array keeps what it learnt from its file: offsets, and which chunks exist. Once the file
//! changes, reading on would mix two versions. So a run asks each origin, before it starts and after
//! it ends, whether it has changed.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use einstream_tensor::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::Xxh3Default;

/// One state of an object, or of all the objects in a folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// A number for the state, which is the same in every process.
    pub stamp: u64,
    /// When anything in it was last written, if the storage tells.
    pub last_written: Option<SystemTime>,
}

/// What a kind of storage keeps of an object or a folder, to tell later whether it has changed.
pub trait Witness: Send + Sync {
    /// Whether what lies at `path` is no longer as it was. Unless the look `is_thorough`, one that
    /// takes long may be left out.
    fn differs(&self, path: &Path, is_thorough: bool) -> Result<bool>;

    /// Whether it was seen so soon after a write that the next might have left no trace.
    fn is_young(&self, _path: &Path) -> bool {
        false
    }

    /// Lets go of any file that it holds open.
    fn close(&mut self) {}
}

/// A file or a folder that an array's values come from.
pub struct Origin {
    path: PathBuf,
    version: Version,
    witness: Box<dyn Witness>,
    is_known_changed: AtomicBool,
}

impl Origin {
    /// What lies at `path` in `version`. The path must hold after a change of the working folder.
    pub fn new(path: PathBuf, version: Version, witness: Box<dyn Witness>) -> Self {
        Self { path, version, witness, is_known_changed: AtomicBool::new(false) }
    }

    /// Lets go of the file, for an array that opens it again by name.
    pub(crate) fn close(&mut self) {
        self.witness.close();
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A number for the version that was opened, which is the same in every process.
    pub fn stamp(&self) -> u64 {
        self.version.stamp
    }

    /// When anything in it was last written, before it was opened.
    pub(crate) fn last_written(&self) -> Option<SystemTime> {
        self.version.last_written
    }

    /// Whether it was opened so soon after a write that the next might have left no trace.
    pub fn is_young(&self) -> bool {
        self.witness.is_young(&self.path)
    }

    /// Whether it is no longer as it was opened. Unless the look `is_thorough`, the files of a large
    /// folder are looked at only now and then. It is an error if a server cannot be asked.
    pub fn has_changed(&self, is_thorough: bool) -> Result<bool> {
        if !self.is_known_changed.load(Relaxed) && self.witness.differs(&self.path, is_thorough)? {
            self.is_known_changed.store(true, Relaxed);
        }
        Ok(self.is_known_changed.load(Relaxed))
    }
}

/// A hash that is the same in every process.
pub fn fingerprint(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The error for an input that is no longer what was opened.
pub fn changed_error(path: &Path) -> Error {
    let message = format!(
        "{} has changed since it was opened, so its values could be a mix of old and new; run again once nothing writes to it",
        path.display()
    );
    Error::new(ErrorKind::Io, message)
}

/// The error for a file that another program is writing, be it an input or an output.
pub fn open_for_writing_error(kind: ErrorKind, path: &Path) -> Error {
    let path = path.display();
    Error::new(kind, format!("{path} is open for writing in another program; close it there first"))
}
