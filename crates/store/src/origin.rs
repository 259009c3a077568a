//! The files that an array was opened from, as they were then.
//!
//! An open array keeps what it learnt from its file: offsets, and which chunks exist. Once the file
//! changes, reading on would mix two versions. So a run asks each origin, before it starts and after
//! it ends, whether it has changed.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use einstream_tensor::{Error, ErrorKind};

use crate::os;
use crate::stamp::Stamps;

/// A folder of up to this many files is always looked through, which takes about a millisecond.
const FEW_FILES: usize = 256;

/// A larger one is looked through again only after this many times as long as that takes. So a loop
/// over small slices of a vast array is not slowed. Each chunk is also checked as it is read.
const REST_BETWEEN_WALKS: u32 = 20;

/// A file or a folder that an array's values come from.
pub struct Origin {
    /// Absolute, so that it holds after a change of the working folder.
    path: PathBuf,
    stamps: Stamps,
    witness: Witness,
    is_young: bool,
    is_known_changed: AtomicBool,
}

enum Witness {
    File {
        /// The open file. It stays as it was when another file takes its name.
        handle: Option<Arc<File>>,
        seen: Metadata,
    },
    Folder {
        identity: (u64, u64),
        /// When the last walk ended, and how long it took.
        last_walk: Mutex<(Instant, Duration)>,
    },
}

/// The error for an input that is no longer what was opened.
pub fn changed_error(path: &Path) -> Error {
    let message = format!(
        "{} has changed since it was opened, so its values could be a mix of old and new; run again once nothing writes to it",
        path.display()
    );
    Error::new(ErrorKind::Io, message)
}

/// Whether a write just now could still get the same time as the one at `written`.
fn is_within_a_tick(written: Option<SystemTime>) -> bool {
    let Some(written) = written else { return false };
    let has_fraction =
        written.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() > 0);
    // Kernels stamp files with a clock that ticks 100 times a second or more. FAT's ticks in 2 s.
    let tick = Duration::from_millis(if has_fraction { 20 } else { 2000 });
    written.elapsed().unwrap_or_else(|ahead| ahead.duration()) < tick
}

impl Origin {
    fn new(path: &Path, stamps: Stamps, witness: Witness) -> Self {
        Self {
            path: std::path::absolute(path).unwrap_or_else(|_| path.into()),
            is_young: is_within_a_tick(stamps.last_written),
            stamps,
            witness,
            is_known_changed: AtomicBool::new(false),
        }
    }

    /// An open file, which was like `seen` before anything was read from it.
    pub(crate) fn of_file(path: &Path, handle: &Arc<File>, seen: &Metadata) -> Self {
        let witness = Witness::File { handle: Some(Arc::clone(handle)), seen: seen.clone() };
        Self::new(path, Stamps::of_file(seen), witness)
    }

    /// A folder as it is now.
    pub(crate) fn of_folder(path: &Path) -> Self {
        let start = Instant::now();
        let stamps = Stamps::of(path);
        let identity = path.metadata().map(|found| os::identity(&found)).unwrap_or_default();
        let last_walk = Mutex::new((Instant::now(), start.elapsed()));
        Self::new(path, stamps, Witness::Folder { identity, last_walk })
    }

    /// Lets go of the file, for an array that opens it again by name.
    pub(crate) fn close(&mut self) {
        if let Witness::File { handle, .. } = &mut self.witness {
            *handle = None;
        }
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A number for the version that was opened, which is the same in every process.
    pub fn stamp(&self) -> u64 {
        self.stamps.strict
    }

    /// When anything in it was last written, before it was opened.
    pub(crate) fn last_written(&self) -> Option<SystemTime> {
        self.stamps.last_written
    }

    /// Whether it was opened so soon after a write that the next might have left no trace. Nothing
    /// writes to a file that has lost its name.
    pub fn is_young(&self) -> bool {
        let keeps_its_name = || match &self.witness {
            Witness::File { seen, .. } => {
                self.path.metadata().is_ok_and(|named| os::identity(&named) == os::identity(seen))
            }
            Witness::Folder { .. } => true,
        };
        self.is_young && keeps_its_name()
    }

    /// Whether it is no longer as it was opened. Unless the look `is_thorough`, the files of a large
    /// folder are looked at only now and then.
    pub fn has_changed(&self, is_thorough: bool) -> bool {
        if !self.is_known_changed.load(Relaxed) && self.differs(is_thorough) {
            self.is_known_changed.store(true, Relaxed);
        }
        self.is_known_changed.load(Relaxed)
    }

    fn differs(&self, is_thorough: bool) -> bool {
        let named = self.path.metadata().ok();
        match &self.witness {
            Witness::File { handle, seen } => {
                let named = named.filter(|named| os::identity(named) == os::identity(seen));
                let keeps_its_name = named.is_some();
                let now = match handle {
                    Some(handle) => handle.metadata().ok(),
                    None => named,
                };
                now.is_none_or(|now| {
                    now.len() != seen.len()
                        || now.modified().ok() != seen.modified().ok()
                        || (keeps_its_name && os::was_backdated(seen, &now))
                })
            }
            Witness::Folder { identity, last_walk } => {
                if named.is_none_or(|named| os::identity(&named) != *identity) {
                    return true;
                }
                let mut last_walk = last_walk.lock().unwrap_or_else(PoisonError::into_inner);
                let (ended, took) = *last_walk;
                let is_due = ended.elapsed() >= REST_BETWEEN_WALKS * took;
                if !(is_thorough || is_due || self.stamps.files <= FEW_FILES) {
                    return false;
                }
                let start = Instant::now();
                let now = Stamps::of(&self.path);
                *last_walk = (Instant::now(), start.elapsed());
                now.content != self.stamps.content
            }
        }
    }
}
