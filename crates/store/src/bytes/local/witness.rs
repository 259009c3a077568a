//! How a change to a local file or folder is noticed: by sizes and times, with no data read.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use einstream_tensor::Result;

use super::os;
use super::stamp::Stamps;
use crate::bytes::{Origin, Witness};

/// A folder of up to this many files is always looked through, which takes about a millisecond.
const FEW_FILES: usize = 256;

/// A larger one is looked through again only after this many times as long as that takes. So a loop
/// over small slices of a vast array is not slowed. Each chunk is also checked as it is read.
const REST_BETWEEN_WALKS: u32 = 20;

/// Whether a write just now could still get the same time as the one at `written`.
fn is_within_a_tick(written: Option<SystemTime>) -> bool {
    !rest_of_tick(written).is_zero()
}

/// For how much longer that is so.
pub fn rest_of_tick(written: Option<SystemTime>) -> Duration {
    let Some(written) = written else { return Duration::ZERO };
    let has_fraction =
        written.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() > 0);
    // Kernels stamp files with a clock that ticks 100 times a second or more. FAT's ticks in 2 s.
    let tick = Duration::from_millis(if has_fraction { 20 } else { 2000 });
    tick.saturating_sub(written.elapsed().unwrap_or_else(|ahead| ahead.duration()))
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// An open file, which was like `seen` before anything was read from it.
pub fn origin_of_file(path: &Path, handle: &Arc<File>, seen: &Metadata) -> Origin {
    let stamps = Stamps::of_file(seen);
    let witness = FileWitness {
        handle: Some(Arc::clone(handle)),
        seen: seen.clone(),
        was_just_written: is_within_a_tick(stamps.last_written),
    };
    Origin::new(absolute(path), stamps.version(), Box::new(witness))
}

/// A folder as it is now.
pub fn origin_of_folder(path: &Path) -> Origin {
    let (stamps, walk) = Walk::through(path);
    let version = stamps.version();
    let witness = FolderWitness {
        identity: path.metadata().map(|found| os::identity(&found)).unwrap_or_default(),
        was_just_written: is_within_a_tick(stamps.last_written),
        stamps,
        last_walk: Mutex::new(walk),
    };
    Origin::new(absolute(path), version, Box::new(witness))
}

struct FileWitness {
    /// The open file. It stays as it was when another file takes its name.
    handle: Option<Arc<File>>,
    seen: Metadata,
    was_just_written: bool,
}

impl FileWitness {
    /// The file as it is now, if it still has the name `path`.
    fn named(&self, path: &Path) -> Option<Metadata> {
        path.metadata().ok().filter(|named| os::identity(named) == os::identity(&self.seen))
    }
}

impl Witness for FileWitness {
    fn differs(&self, path: &Path, _is_thorough: bool) -> Result<bool> {
        let named = self.named(path);
        let keeps_its_name = named.is_some();
        let now = match &self.handle {
            Some(handle) => handle.metadata().ok(),
            None => named,
        };
        let Some(now) = now else { return Ok(true) };
        Ok(now.len() != self.seen.len()
            || now.modified().ok() != self.seen.modified().ok()
            || (keeps_its_name && os::was_backdated(&self.seen, &now)))
    }

    /// Nothing writes to a file that has lost its name.
    fn is_young(&self, path: &Path) -> bool {
        self.was_just_written && self.named(path).is_some()
    }

    fn close(&mut self) {
        self.handle = None;
    }
}

/// A look at every file in a folder.
struct Walk {
    ended: Instant,
    took: Duration,
}

impl Walk {
    fn through(path: &Path) -> (Stamps, Self) {
        let start = Instant::now();
        let stamps = Stamps::of(path);
        (stamps, Self { ended: Instant::now(), took: start.elapsed() })
    }
}

struct FolderWitness {
    identity: (u64, u64),
    stamps: Stamps,
    was_just_written: bool,
    last_walk: Mutex<Walk>,
}

impl Witness for FolderWitness {
    fn differs(&self, path: &Path, is_thorough: bool) -> Result<bool> {
        if !path.metadata().is_ok_and(|named| os::identity(&named) == self.identity) {
            return Ok(true);
        }
        let mut last_walk = self.last_walk.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = last_walk.ended.elapsed() >= REST_BETWEEN_WALKS * last_walk.took;
        if !(is_thorough || is_due || self.stamps.files <= FEW_FILES) {
            return Ok(false);
        }
        let (now, walk) = Walk::through(path);
        *last_walk = walk;
        Ok(now.content != self.stamps.content)
    }

    fn is_young(&self, _path: &Path) -> bool {
        self.was_just_written
    }
}
