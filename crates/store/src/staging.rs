//! A file that is built aside and renamed into place, so that no reader sees it half done.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::claim::{PART, Site, folder_of, open_hidden};
use crate::raw::RawFile;
use crate::{Seal, os};

pub struct Staging {
    /// Called by the target's name, which is what the user knows.
    file: RawFile,
    aside: PathBuf,
    target: PathBuf,
    /// The target as it was found.
    found: Option<Metadata>,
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

/// A program that has the target open for writing would go on in the file that is replaced.
fn refuse_if_locked(target: &File, path: &Path) -> Result<()> {
    if let Err(TryLockError::WouldBlock) = target.try_lock_shared() {
        let path = path.display();
        let message =
            format!("{path} is open for writing in another program; close it there first");
        return Err(Error::new(ErrorKind::Output, message));
    }
    _ = target.unlock();
    Ok(())
}

impl Staging {
    /// Opens the file that will become `path`. It holds what an earlier run left, if that is
    /// resumed.
    pub fn begin(path: &Path, site: &Site) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", path, &cause);
        let (aside, target) = (site.hidden(PART), site.place.clone());
        let file = open_hidden(&aside).map_err(failed)?;
        let found = target.metadata().ok();
        if let Some(found) = &found {
            // Renaming would get past the file's own permissions, so they are asked here.
            let existing = File::options().read(true).write(true).open(&target).map_err(failed)?;
            refuse_if_locked(&existing, path)?;
            os::copy_owner(&file, found);
            _ = file.set_permissions(found.permissions());
        }
        Ok(Self { file: RawFile::new(file, path, 0), aside, target, found })
    }

    pub fn file(&self) -> &RawFile {
        &self.file
    }

    /// The path of the file aside, for a library that opens it itself.
    pub fn aside(&self) -> &Path {
        &self.aside
    }

    /// Empties the file aside, and fills it with the target's bytes if those are kept: as a clone,
    /// where the file system has them.
    pub fn reset(&self, keeps_target: bool) -> Result<()> {
        let copy = || {
            self.file.file().set_len(0)?;
            match keeps_target {
                true => io::copy(&mut File::open(&self.target)?, &mut self.file.file()).map(drop),
                false => Ok(()),
            }
        };
        copy().map_err(|cause| {
            Error::io(ErrorKind::Output, "make a working copy of", self.file.path(), &cause)
        })
    }

    pub fn sync(&self) -> Result<()> {
        self.file.file().sync_all().map_err(|cause| self.failed(&cause))
    }

    fn failed(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", self.file.path(), cause)
    }

    /// Syncs the file and renames it into place, unless someone else has changed the target.
    pub fn commit(self, seal: Seal<'_>) -> Result<()> {
        self.sync()?;
        let stamp = |found: &Metadata| (os::identity(found), found.len(), found.modified().ok());
        let now = self.target.metadata().ok();
        if now.is_some_and(|now| Some(stamp(&now)) != self.found.as_ref().map(stamp)) {
            let path = self.file.path().display();
            let message = format!(
                "another program changed {path} during the run, so it was left as it is; run again"
            );
            return Err(Error::new(ErrorKind::Output, message));
        }
        if let Ok(target) = File::open(&self.target) {
            refuse_if_locked(&target, self.file.path())?;
        }
        seal(&self.aside)?;
        fs::rename(&self.aside, &self.target).map_err(|cause| self.failed(&cause))?;
        os::sync_folder(folder_of(&self.target));
        Ok(())
    }
}
