//! A folder that is built aside and exchanged with the old one, so that no reader sees it half done;
//! and the single files around it that change along with it.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use super::Site;
use super::site::{PART, SPOOL};
use crate::bytes::folder_of;
use crate::bytes::local::os;
use crate::{Built, Seal};

/// Where, within a result that is being built, a new folder for outside it is made.
const NEW_FOLDER: &str = ".einstream-new-folder";

/// A result in a folder of files, while it is built. The format puts the files there itself.
pub struct StagedFolder {
    /// What messages call it.
    path: PathBuf,
    /// Where it is built.
    aside: PathBuf,
    /// Where it goes.
    place: PathBuf,
    /// Where a single file is written, before it is renamed to its own place.
    draft: PathBuf,
}

impl StagedFolder {
    /// Makes the folder for the output that messages call `path`. It holds what an earlier run left, if
    /// that is resumed.
    pub fn begin(path: &Path, site: &Site) -> Result<Self> {
        let aside = site.hidden(PART);
        _ = fs::remove_dir_all(aside.join(NEW_FOLDER));
        fs::create_dir_all(&aside)
            .map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))?;
        Ok(Self { path: path.into(), aside, place: site.place.clone(), draft: site.hidden(SPOOL) })
    }

    /// Where it is built.
    pub fn aside(&self) -> &Path {
        &self.aside
    }

    /// The error for failing to write any part of it.
    pub fn write_error(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", &self.path, cause)
    }

    /// Gives it the owner and the permissions of the old folder, so that what is private stays so while
    /// it is built.
    pub fn keep_private(&self) {
        if let Ok(old) = self.place.metadata()
            && !old.permissions().readonly()
        {
            os::copy_access(&self.aside, &old);
        }
    }

    /// Makes the file at `from` its file `name` too: by a hard link, or failing that by a copy.
    pub fn link(&self, from: &Path, name: &str) -> io::Result<()> {
        let to = self.aside.join(name);
        fs::create_dir_all(folder_of(&to))?;
        // A copy onto an earlier link to the same file would empty both.
        _ = fs::remove_file(&to);
        fs::hard_link(from, &to).or_else(|_| fs::copy(from, &to).map(drop))
    }

    /// Makes all of it durable.
    pub fn sync(&self) -> Result<()> {
        os::sync_tree(&self.aside).map_err(|cause| self.write_error(&cause))
    }

    /// Gives its folders the owner and the permissions of the old folder, and its files those of the
    /// first of `examples` that the old folder has.
    pub fn keep_access(&self, examples: &[&str]) -> Result<()> {
        let example = examples.iter().find_map(|name| self.place.join(name).metadata().ok());
        let (Ok(folder), Some(file)) = (self.place.metadata(), example) else { return Ok(()) };
        copy_tree_access(&self.aside, &folder, &file).map_err(|cause| self.write_error(&cause))
    }

    /// Makes a file outside it at `path`, which appears whole or not at all, and so does its folder if that is new.
    pub fn create_outside(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let create_with_folder = || {
            let folder = self.aside.join(NEW_FOLDER);
            fs::create_dir(&folder)?;
            let created =
                write_draft(&folder.join(path.file_name().unwrap_or_default()), bytes, None)
                    .and_then(|()| fs::rename(&folder, folder_of(path)));
            created.inspect_err(|_| _ = fs::remove_dir_all(&folder))
        };
        // Another run may make the folder meanwhile.
        if !folder_of(path).exists() && create_with_folder().is_ok() {
            return Ok(());
        }
        let create = || {
            write_draft(&self.draft, bytes, None)?;
            fs::create_dir_all(folder_of(path))?;
            fs::rename(&self.draft, path)
        };
        create().map_err(|cause| self.write_error(&cause))
    }

    /// The file outside it at `path`, if there is one, to be changed along with it.
    pub fn file_outside(&self, path: &Path) -> Option<Box<dyn Replaceable>> {
        let found = path.metadata().ok()?;
        Some(Box::new(ReplaceableFile { path: path.into(), found, draft: self.draft.clone() }))
    }

    /// Exchanges it with the old folder, which ends up aside and goes with the claim. It must be
    /// durable by now.
    pub fn commit(&self, seal: Seal<'_>) -> Result<()> {
        self.commit_inner(&self.aside, seal)
    }

    /// The same for a result that is only the folder `inner` within it.
    pub fn commit_inner(&self, inner: &Path, seal: Seal<'_>) -> Result<()> {
        seal(Built::At(inner))?;
        os::replace_folder(inner, &self.place).map_err(|cause| self.write_error(&cause))?;
        os::sync_folder(folder_of(&self.place));
        Ok(())
    }
}

/// A small file that is removed or replaced in one step.
pub trait Replaceable {
    fn remove(&self) -> Result<()>;

    fn replace(&self, bytes: &[u8]) -> Result<()>;
}

/// One in a file system. It keeps the owner and the permissions that it was found with, also if it was
/// removed in between.
struct ReplaceableFile {
    path: PathBuf,
    found: Metadata,
    draft: PathBuf,
}

impl Replaceable for ReplaceableFile {
    fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).map_err(|cause| self.write_error(&cause))
    }

    fn replace(&self, bytes: &[u8]) -> Result<()> {
        write_draft(&self.draft, bytes, Some(&self.found))
            .and_then(|()| fs::rename(&self.draft, &self.path))
            .map_err(|cause| self.write_error(&cause))?;
        os::sync_folder(folder_of(&self.path));
        Ok(())
    }
}

impl ReplaceableFile {
    fn write_error(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", &self.path, cause)
    }
}

/// Makes `bytes` a new and durable file at `draft`, with the owner and the permissions in `access`.
fn write_draft(draft: &Path, bytes: &[u8], access: Option<&Metadata>) -> io::Result<()> {
    _ = fs::remove_file(draft);
    let mut file = File::create_new(draft)?;
    if let Some(access) = access {
        os::copy_access(draft, access);
    }
    file.write_all(bytes)?;
    file.sync_all()
}

/// Gives the folders in `tree` the owner and the permissions of `folder`, and its files those of `file`.
fn copy_tree_access(tree: &Path, folder: &Metadata, file: &Metadata) -> io::Result<()> {
    for entry in tree.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_tree_access(&entry.path(), folder, file)?;
        } else {
            os::copy_access(&entry.path(), file);
        }
    }
    os::copy_access(tree, folder);
    Ok(())
}
