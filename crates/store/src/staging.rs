//! A file that is built aside and renamed into place, so that no reader sees it half done.
//!
//! The file aside has a fixed name beside the target and is locked. So a second run on one output
//! is refused, and what a killed run left is taken over by the next.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::os;
use crate::raw::RawFile;

pub struct Staging {
    /// Called by the target's name, which is what the user knows.
    file: RawFile,
    /// The lock is on the file aside itself.
    lock: Lock,
    target: PathBuf,
    /// The target as it was found.
    found: Option<Metadata>,
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether there is something at `path` that writing would destroy.
pub fn is_occupied(path: &Path) -> Result<bool> {
    match path.metadata() {
        Ok(found) if found.is_file() => Ok(found.len() > 0),
        Ok(_) => Err(Error::new(
            ErrorKind::Output,
            format!("{} is not a file; choose another output", path.display()),
        )),
        Err(_) => Ok(false),
    }
}

/// Where `path` leads, also if nothing is there yet.
fn followed(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let next = |path: &PathBuf| Some(folder_of(path).join(path.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).last().unwrap_or_default()
}

impl Staging {
    /// Starts an empty file that will become `path`.
    pub fn begin(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", path, &cause);
        let refuse = |why: &str| Error::new(ErrorKind::Output, format!("{} {why}", path.display()));
        // Through a link, it is the file that is replaced and not the link.
        let target = std::path::absolute(followed(path)).map_err(failed)?;
        let lock = Lock::take(&target, ".einstream-part", path)?;
        let file = lock.file.try_clone().map_err(failed)?;
        let found = target.metadata().ok();
        let staging = Self { file: RawFile::new(file, path, 0), lock, target, found };
        staging.file.file().set_len(0).map_err(failed)?;
        if let Some(found) = &staging.found {
            // Renaming would get past the file's own permissions, so they are asked here.
            let existing =
                File::options().read(true).write(true).open(&staging.target).map_err(failed)?;
            if let Err(TryLockError::WouldBlock) = existing.try_lock_shared() {
                return Err(refuse("is open for writing in another program; close it there first"));
            }
            os::copy_owner(staging.file.file(), found);
            _ = staging.file.file().set_permissions(found.permissions());
        }
        Ok(staging)
    }

    pub fn file(&self) -> &RawFile {
        &self.file
    }

    /// The path of the file aside, for a library that opens it itself.
    pub fn aside(&self) -> &Path {
        self.lock.path()
    }

    /// Fills the file aside with the target's bytes; as a clone, where the file system has them.
    pub fn copy_target(&self) -> Result<()> {
        let copy = || io::copy(&mut File::open(&self.target)?, &mut self.file.file());
        copy().map(drop).map_err(|cause| {
            Error::io(ErrorKind::Output, "make a working copy of", self.file.path(), &cause)
        })
    }

    /// Syncs the file and renames it into place, unless someone else has changed the target.
    pub fn commit(mut self) -> Result<()> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Io, "write", self.file.path(), &cause);
        self.file.file().sync_all().map_err(failed)?;
        let stamp = |found: &Metadata| (os::identity(found), found.len(), found.modified().ok());
        if self
            .target
            .metadata()
            .ok()
            .is_some_and(|now| Some(stamp(&now)) != self.found.as_ref().map(stamp))
        {
            let path = self.file.path().display();
            let message = format!(
                "another program changed {path} during the run, so it was left as it is; run again"
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        fs::rename(self.lock.path(), &self.target).map_err(failed)?;
        self.lock.is_renamed = true;
        // Not every system can sync a folder, and the rename is atomic regardless.
        _ = File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// A hidden file beside an output, which one run holds at a time and which goes when it is dropped.
pub struct Lock {
    file: File,
    path: PathBuf,
    is_renamed: bool,
}

impl Lock {
    /// Takes the file whose name is `target`'s between a dot and `suffix`. Messages name `shown`.
    pub fn take(target: &Path, suffix: &str, shown: &Path) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", shown, &cause);
        let mut name = std::ffi::OsString::from(".");
        name.extend([target.file_name().unwrap_or_default(), suffix.as_ref()]);
        let path = target.with_file_name(name);
        loop {
            if path.is_symlink() {
                fs::remove_file(&path).map_err(failed)?;
            }
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)
                .map_err(failed)?;
            // File systems without locks get no protection rather than no service.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                let message = format!(
                    "{} is being written by another run; wait for it or choose another output",
                    shown.display()
                );
                return Err(Error::new(ErrorKind::Output, message));
            }
            // The run that held the lock may have renamed or removed this file meanwhile.
            let identity = os::identity(&file.metadata().map_err(failed)?);
            if path.symlink_metadata().is_ok_and(|now| os::identity(&now) == identity) {
                return Ok(Self { file, path, is_renamed: false });
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_renamed {
            _ = fs::remove_file(&self.path);
        }
        // A forked child shares the lock, and must not keep readers out of the result.
        _ = self.file.unlock();
    }
}
