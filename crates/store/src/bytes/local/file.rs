//! A local file as an [`Object`].

use std::fs::{File, Metadata, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Error, ErrorKind, Result};

use super::os;
use super::stamp::Stamps;
use super::witness::origin_of_file;
use crate::bytes::{Fetch, Object, Origin, Ranges, Version};

/// Ranges are announced to the disk in whole blocks of this size, because the next box is usually
/// beside this one. Larger blocks make fewer requests, and read more that is never used.
const ANNOUNCED_BLOCK_BYTES: usize = 64 << 10;

/// Neighbouring blocks join in one announcement up to this size.  Longer ones make fewer calls, but the
/// disk starts later.
const MAX_ANNOUNCED_BYTES: usize = 16 * ANNOUNCED_BLOCK_BYTES;

/// One in so many scattered reads asks whether the cache has its bytes, which is a slower call.
const FETCHES_PER_LOOK: usize = 8;

/// A file that is open to be read.
pub struct LocalFile {
    file: Arc<File>,
    /// What messages call it.
    path: PathBuf,
    /// How it was before anything was read.
    seen: Metadata,
}

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| open_error(path, &cause);
        // Asked before opening, which would wait for ever on a pipe.
        let named = path.metadata().map_err(failed)?;
        if !named.is_file() {
            let what = if named.is_dir() { "a folder" } else { "a pipe or a device" };
            let path = path.display();
            return Err(Error::input(format!("{path} is {what}, not a file of arrays")));
        }
        // Another file may take the name meanwhile, so the open one is asked again.
        Self::of(File::open(path).map_err(failed)?, path).map_err(failed)
    }

    /// `file` as it is now, which messages call `path`.
    pub fn of(file: File, path: &Path) -> io::Result<Self> {
        Ok(Self { seen: file.metadata()?, file: Arc::new(file), path: path.into() })
    }
}

fn open_error(path: &Path, cause: &io::Error) -> Error {
    let shown = path.display();
    let message = match cause.kind() {
        // Python's `pathlib` drops one of the two slashes.
        io::ErrorKind::NotFound
            if ["s3:/", "gs:/", "az:/", "http:/", "https:/"]
                .iter()
                .any(|start| path.to_string_lossy().starts_with(start)) =>
        {
            "a URL has two slashes after its scheme; give it as text, since a path object drops one"
                .into()
        }
        io::ErrorKind::NotFound => format!("there is no file {shown}"),
        io::ErrorKind::NotADirectory => {
            format!("there is no file {shown}; an array in a file is named like a.h5:/A")
        }
        _ => return Error::io(ErrorKind::Input, "open", path, cause),
    };
    Error::new(ErrorKind::NotFound, message)
}

impl Object for LocalFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn len(&self) -> u64 {
        self.seen.len()
    }

    fn version(&self) -> Version {
        Stamps::of_file(&self.seen).version()
    }

    fn origin(&self) -> Option<Origin> {
        Some(origin_of_file(&self.path, &self.file, &self.seen))
    }

    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()> {
        read_ranges(&self.file, &self.path, ranges, consume)
    }

    fn is_locked(&self) -> bool {
        is_locked(&self.file)
    }
}

/// Whether another program holds a writer's lock on `file`.
pub fn is_locked(file: &File) -> bool {
    let is_refused = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    _ = file.unlock();
    is_refused
}

/// [`Object::read_ranges`] on `file`, which messages call `path`. Each fetch is one positioned read,
/// straight into the reader's buffer. Scattered ranges are announced once one is seen to miss the cache.
pub fn read_ranges(
    file: &File,
    path: &Path,
    ranges: Ranges<'_>,
    consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
) -> Result<()> {
    let mut may_need_announcing = ranges.are_scattered;
    let mut fetches = 0usize;
    consume(&mut |offset, into| {
        let asks_cache = may_need_announcing && fetches.is_multiple_of(FETCHES_PER_LOOK);
        fetches += 1;
        if asks_cache {
            if os::read_if_cached(file, into, offset) {
                return Ok(());
            }
            may_need_announcing = false;
            announce(file, ranges);
        }
        os::read_exact_at(file, into, offset).map_err(|cause| read_error(path, &cause))
    })
}

fn read_error(path: &Path, cause: &io::Error) -> Error {
    if cause.kind() == io::ErrorKind::UnexpectedEof {
        let message = format!("{} was truncated while it was being read", path.display());
        return Error::new(ErrorKind::Io, message);
    }
    Error::io(ErrorKind::Io, "read", path, cause)
}

/// Asks the disk for all of `ranges` at once: one at a time, each would wait its turn.
fn announce(file: &File, ranges: Ranges<'_>) {
    let mut pending = 0..0;
    (ranges.list)(&mut |range| {
        let start = range.start as usize / ANNOUNCED_BLOCK_BYTES * ANNOUNCED_BLOCK_BYTES;
        let end = (range.end as usize).next_multiple_of(ANNOUNCED_BLOCK_BYTES);
        let joins_pending =
            (pending.start..=pending.end).contains(&start) && pending.len() < MAX_ANNOUNCED_BYTES;
        if joins_pending {
            pending.end = pending.end.max(end);
        } else {
            os::will_need(file, std::mem::replace(&mut pending, start..end));
        }
    });
    os::will_need(file, pending);
}
