//! A file that is built aside and renamed into place, so that no reader sees it half done.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use super::changed_by_another;
use super::site::PART;
use super::{Site, open_hidden};
use crate::bytes::local::{is_locked, os};
use crate::bytes::{
    Object, SharedObject, WorkFile, folder_of, local_folder, open_for_writing_error,
};
use crate::{Built, Seal};

/// A result in one file, while it is built.
pub struct StagedFile {
    /// Messages call it by the output's name, which is what the user knows.
    file: WorkFile,
    /// Where it is built.
    aside: PathBuf,
    /// Where it goes.
    place: PathBuf,
    /// The file that was in that place at the start.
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

/// A program that has the old file open for writing would go on in it, unseen, once it is replaced.
fn refuse_if_locked(old: &File, path: &Path) -> Result<()> {
    if is_locked(old) {
        return Err(open_for_writing_error(ErrorKind::Output, path));
    }
    Ok(())
}

fn is_same_version(before: &Metadata, now: &Metadata) -> bool {
    os::identity(before) == os::identity(now)
        && before.len() == now.len()
        && before.modified().ok() == now.modified().ok()
}

impl StagedFile {
    /// Opens the file that will become `path`. It holds what an earlier run left, if that is
    /// resumed.
    pub fn begin(path: &Path, site: &Site) -> Result<Self> {
        let failed = |cause: io::Error| Error::io(ErrorKind::Output, "write", path, &cause);
        let aside = site.hidden(PART);
        let place = site.place.clone();
        let file = open_hidden(&aside).map_err(failed)?;
        let found = place.metadata().ok();
        if let Some(found) = &found {
            // Renaming would get past the old file's permissions, so they are asked here.
            let old = File::options().read(true).write(true).open(&place).map_err(failed)?;
            refuse_if_locked(&old, path)?;
            os::copy_owner(&file, found);
            _ = file.set_permissions(found.permissions());
        }
        Ok(Self { file: WorkFile::new(file, path), aside, place, found })
    }

    pub fn file(&self) -> &WorkFile {
        &self.file
    }

    /// What messages call it.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The file as it is now, for a format to read as it would an input.
    pub fn as_input(&self) -> Result<SharedObject> {
        local_folder().open(&self.aside)
    }

    /// Where it is built, for a library that takes nothing but a path.
    pub fn local_path(&self) -> &Path {
        &self.aside
    }

    /// Empties the file.
    pub fn clear(&self) -> Result<()> {
        self.file.handle().set_len(0).map_err(|cause| self.copy_error(&cause))
    }

    /// Fills the empty file with the bytes of the old one: as a clone, where the file system has them.
    pub fn copy_old(&self) -> Result<()> {
        let copy = || io::copy(&mut File::open(&self.place)?, &mut self.file.handle());
        copy().map(drop).map_err(|cause| self.copy_error(&cause))
    }

    /// Copies `ranges` of the old file into this one, one after another from `offset` on.
    pub fn copy_old_ranges(&self, ranges: &[Range<u64>], offset: u64) -> Result<()> {
        let copy = || {
            let mut old = &File::open(&self.place)?;
            let mut new = self.file.handle();
            new.seek(SeekFrom::Start(offset))?;
            for range in ranges {
                old.seek(SeekFrom::Start(range.start))?;
                io::copy(&mut old.take(range.end - range.start), &mut new)?;
            }
            Ok(())
        };
        copy().map_err(|cause| self.copy_error(&cause))
    }

    /// The error for failing to copy what is kept of the old file.
    pub fn copy_error(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Output, "make a working copy of", self.path(), cause)
    }

    fn write_error(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", self.path(), cause)
    }

    /// Makes what is written so far durable.
    pub fn sync(&self) -> Result<()> {
        self.file.handle().sync_all().map_err(|cause| self.write_error(&cause))
    }

    /// Syncs the file and renames it into place, unless another program has written there.
    pub fn commit(self, seal: Seal<'_>) -> Result<()> {
        self.sync()?;
        if let Ok(now) = self.place.metadata()
            && !self.found.as_ref().is_some_and(|found| is_same_version(found, &now))
        {
            return Err(changed_by_another(self.path()));
        }
        if let Ok(old) = File::open(&self.place) {
            refuse_if_locked(&old, self.path())?;
        }
        seal(Built::At(&self.aside))?;
        fs::rename(&self.aside, &self.place).map_err(|cause| self.write_error(&cause))?;
        os::sync_folder(folder_of(&self.place));
        Ok(())
    }
}
