//! The hidden files beside an output, and the right to use them, which one run has at a time.
//!
//! Their names are fixed. So a second run on one output is refused, and what a killed run left is
//! found by the next, which resumes it or clears it away.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::format::Format;
use crate::lease::Lease;
use crate::{Location, zarr};

/// The result while it is built: a file, or a folder.
pub(crate) const PART: &str = "part";
/// What waits to join the output: chunks for an HDF5 file, or metadata for a Zarr group.
pub(crate) const SPOOL: &str = "spool";
const SUMS: &str = "sums";
const JOURNAL: &str = "journal";
const LEASE: &str = "lease";

/// Where an output and its hidden files are.
#[derive(Clone, Debug)]
pub struct Site {
    /// The file or the folder that the result replaces. Through a link, it is not the link.
    pub(crate) place: PathBuf,
    /// What the hidden files' paths begin with.
    stem: PathBuf,
    /// In Zarr, the lock that the arrays of a store share.
    shared_lease: Option<PathBuf>,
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
        if !std::ptr::eq(Format::for_output(&location.path)?, &zarr::FORMAT) {
            return Ok(Self::beside(&root));
        }
        // Beside the store, where no reader of it looks; and named for the array, so that runs on
        // different arrays of one store do not meet.
        let folder = zarr::folder_at(&Location::new(&root, location.name()))?;
        let within = folder.strip_prefix(&root).unwrap_or(&folder).as_os_str();
        let mut name = root.clone();
        name.as_mut_os_string().push(format!("-{:08x}", crc32c::crc32c(within.as_encoded_bytes())));
        let shared_lease = zarr::groups_lease(&folder, &root);
        Ok(Self {
            place: folder.canonicalize().unwrap_or(folder),
            shared_lease,
            ..Self::beside(&name)
        })
    }

    /// A site for what all the arrays in the file or the store at `root` share.
    pub(crate) fn beside(root: &Path) -> Self {
        let mut name = std::ffi::OsString::from(".");
        name.push(root.file_name().unwrap_or_default());
        name.push(".einstream-");
        Self { place: root.into(), stem: root.with_file_name(name), shared_lease: None }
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

    /// The journal.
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
    /// Dropped last.
    lease: Lease,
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
        let busy = || {
            let message = format!(
                "{} is being written by another run; wait for it or choose another output",
                location.path.display()
            );
            Error::new(ErrorKind::Busy, message)
        };
        let lease = Lease::take(&site.hidden(LEASE)).map_err(failed)?.ok_or_else(busy)?;
        let journal = open_hidden(&site.journal()).map_err(failed)?;
        // Where locks work, they also keep out a run that has stalled for longer than its lease.
        if let Err(TryLockError::WouldBlock) = journal.try_lock() {
            return Err(busy());
        }
        if let Some(shared) = site.shared_lease.as_ref().filter(|shared| shared.exists()) {
            // To take it and let go clears it away, if its holder was killed.
            _ = Lease::take(shared);
        }
        Ok(Self { site, journal, lease })
    }

    /// An error if this run has stalled for so long that another took its claim over.
    pub fn check(&self) -> Result<()> {
        if self.lease.is_held() {
            return Ok(());
        }
        let message = format!(
            "another run took {} over while this one stalled; wait for that run",
            self.site.place.display()
        );
        Err(Error::new(ErrorKind::Busy, message))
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
        if !self.lease.is_held() {
            return;
        }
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
        if self.journal.metadata().is_ok_and(|journal| journal.len() == 0) && self.lease.is_held() {
            self.clear();
            _ = fs::remove_file(self.site.journal());
        }
        // A forked child shares the lock, and must not keep the next run out.
        _ = self.journal.unlock();
    }
}
