//! The hidden files beside an output, and the right to use them, which one run has at a time.
//!
//! Their names are fixed. So a second run on one output is refused, and what a killed run left is
//! found by the next, which resumes it or clears it away.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::format::Format;
use crate::{Location, os, zarr};

/// The result while it is built: a file, or a folder.
pub(crate) const PART: &str = "part";
/// Chunks that wait to join an HDF5 file.
pub(crate) const SPOOL: &str = "spool";
const SUMS: &str = "sums";
const JOURNAL: &str = "journal";

/// Where an output and its hidden files are.
#[derive(Clone, Debug)]
pub struct Site {
    /// The file or the folder that the result replaces. Through a link, it is not the link.
    pub(crate) place: PathBuf,
    /// What the hidden files' paths begin with.
    stem: PathBuf,
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where `path` leads, also if nothing is there yet.
pub fn followed(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let next = |path: &PathBuf| Some(folder_of(path).join(path.read_link().ok()?));
    let end = std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).last();
    let end = end.unwrap_or_default();
    match (folder_of(&end).canonicalize(), end.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => end,
    }
}

impl Site {
    /// The site of the output at `location`.
    pub fn of(location: &Location) -> Result<Self> {
        let root = followed(&location.path);
        let mut name = std::ffi::OsString::from(".");
        name.push(root.file_name().unwrap_or_default());
        let mut place = root.clone();
        // Beside the store, where no reader of it looks; and named for the array, so that runs on
        // different arrays of one store do not meet.
        if std::ptr::eq(Format::for_output(&location.path)?, &zarr::FORMAT) {
            let folder = zarr::folder_at(&Location::new(&root, location.name()))?;
            let within = folder.strip_prefix(&root).unwrap_or(&folder).as_os_str();
            name.push(format!("-{:08x}", crc32c::crc32c(within.as_encoded_bytes())));
            place = folder.canonicalize().unwrap_or(folder);
        }
        name.push(".einstream-");
        Ok(Self { place, stem: root.with_file_name(name) })
    }

    /// The file or the folder that the result replaces.
    pub fn place(&self) -> &Path {
        &self.place
    }

    pub(crate) fn hidden(&self, kind: &str) -> PathBuf {
        let mut path = self.stem.clone();
        path.as_mut_os_string().push(kind);
        path
    }

    /// The journal, which is also the lock.
    pub fn journal(&self) -> PathBuf {
        self.hidden(JOURNAL)
    }

    /// The file for a unit's partial sums.
    pub fn sums(&self) -> PathBuf {
        self.hidden(SUMS)
    }
}

/// The right to write an output. When it is dropped the hidden files go, unless the journal holds
/// something.
pub struct Claim {
    site: Site,
    journal: File,
}

/// Opens a hidden file to read and write. A link in its place is not followed.
pub fn open_hidden(path: &Path) -> io::Result<File> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

impl Claim {
    /// Takes the claim on the output at `location`, unless another run has it.
    pub fn take(location: &Location) -> Result<Self> {
        let site = Site::of(location)?;
        let failed =
            |cause: io::Error| Error::io(ErrorKind::Output, "write", &location.path, &cause);
        loop {
            let journal = open_hidden(&site.journal()).map_err(failed)?;
            // File systems without locks get no protection rather than no service.
            if let Err(TryLockError::WouldBlock) = journal.try_lock() {
                let message = format!(
                    "{} is being written by another run; wait for it or choose another output",
                    location.path.display()
                );
                return Err(Error::new(ErrorKind::Busy, message));
            }
            // The run that held the lock may have removed this file meanwhile.
            let identity = os::identity(&journal.metadata().map_err(failed)?);
            if site.journal().symlink_metadata().is_ok_and(|now| os::identity(&now) == identity) {
                return Ok(Self { site, journal });
            }
        }
    }

    /// Where the files are.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// The journal.
    pub fn journal(&self) -> &File {
        &self.journal
    }

    /// Whether an earlier run left a result that is partly built.
    pub fn has_part(&self) -> bool {
        self.site.hidden(PART).symlink_metadata().is_ok()
    }

    /// Throws away what is built so far. The journal goes first: it must never outlive its data.
    pub fn clear(&self) {
        if self.journal.metadata().is_ok_and(|journal| journal.len() > 0) {
            _ = self.journal.set_len(0);
        }
        for path in [PART, SPOOL, SUMS].map(|kind| self.site.hidden(kind)) {
            _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.journal.metadata().is_ok_and(|journal| journal.len() == 0) {
            self.clear();
            _ = fs::remove_file(self.site.journal());
        }
        // A forked child shares the lock, and must not keep the next run out.
        _ = self.journal.unlock();
    }
}
