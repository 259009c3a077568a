//! Files that a run writes for itself: a result that is being built, a spool, or scratch.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use einstream_tensor::{Error, ErrorKind, Result};

use super::file::{LocalFile, read_ranges};
use super::stamp::Stamps;
use super::{check_space, os};
use crate::bytes::{Fetch, Object, Origin, Ranges, SharedObject, Version};

/// An open file that is written at any offset, from several threads at once. Its clones share it.
///
/// It is always local, since an object store cannot write into the middle of an object.
#[derive(Clone)]
pub struct WorkFile {
    file: Arc<File>,
    /// What messages call it: the path that the user knows, rather than its own.
    path: PathBuf,
    /// Where the system lets one thread write at a time, the others sleep here. In the system they would
    /// spin, and keep a core from reading or computing.
    turn_to_write: Option<Arc<Mutex<()>>>,
}

impl WorkFile {
    pub fn new(file: File, path: &Path) -> Self {
        let turn_to_write = os::writes_in_turn(&file).then(Arc::default);
        Self { file: Arc::new(file), path: path.into(), turn_to_write }
    }

    /// The open file, for `bytes` and `commit`.
    pub fn handle(&self) -> &File {
        &self.file
    }

    /// The file as a stream to write. All its streams share one position.
    pub fn writer(&self) -> impl Write + Seek {
        &*self.file
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _turn = self.turn_to_write.as_ref().map(|turn| turn.lock());
        os::write_all_at(&self.file, bytes, offset)
            .map_err(|cause| Error::io(ErrorKind::Io, "write", &self.path, &cause))
    }

    /// Its length now.
    pub fn measure(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Makes the file at least `len` bytes long. What is added reads as zeros, and takes no space yet.
    pub fn grow_to(&self, len: u64) -> io::Result<()> {
        if self.measure()? < len { self.file.set_len(len) } else { Ok(()) }
    }

    /// Makes the file at least `len` bytes long, claiming the space now where the file system can.
    pub fn reserve(&self, len: u64) -> Result<()> {
        os::allocate(&self.file, 0, len)
            .and_then(|()| self.grow_to(len))
            .map_err(|cause| Error::io(ErrorKind::Output, "make room for", &self.path, &cause))
    }

    /// The same for `len` bytes at `offset`, which were never written, while others grow the file too.
    pub fn reserve_at(&self, offset: u64, len: u64) -> Result<()> {
        os::allocate(&self.file, offset, len)
            .and_then(|()| os::write_all_at(&self.file, &[0], offset + len - 1))
            .map_err(|cause| Error::io(ErrorKind::Io, "write", &self.path, &cause))
    }
}

impl Object for WorkFile {
    fn path(&self) -> &Path {
        &self.path
    }

    /// Its length now, since it grows.
    fn len(&self) -> u64 {
        self.measure().unwrap_or(0)
    }

    fn version(&self) -> Version {
        self.file.metadata().map(|now| Stamps::of_file(&now).version()).unwrap_or_default()
    }

    fn origin(&self) -> Option<Origin> {
        None
    }

    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()> {
        read_ranges(&self.file, &self.path, ranges, consume)
    }
}

/// Inflates `stream`, which gives about `bytes` from the file at `path`, into a nameless file in the
/// system's temporary folder. `purpose` is for the error if there is no room.
pub fn temporary_copy(
    stream: &mut dyn Read,
    bytes: f64,
    path: &Path,
    purpose: &str,
) -> Result<SharedObject> {
    let folder = std::env::temp_dir();
    check_space(&folder, bytes, purpose)?;
    let mut file = tempfile::tempfile_in(&folder)
        .map_err(|cause| Error::io(ErrorKind::Output, "make a file in", &folder, &cause))?;
    let failed = |cause| Error::io(ErrorKind::Input, "inflate", path, &cause);
    io::copy(stream, &mut file).map_err(failed)?;
    Ok(Arc::new(LocalFile::of(file, path).map_err(failed)?))
}
