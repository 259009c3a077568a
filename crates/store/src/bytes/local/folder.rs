//! The local file system as a [`Folder`].

use std::fs::{self, DirEntry, File, FileType};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Error, ErrorKind, Message, Result, format_size, message};

use super::file::LocalFile;
use super::os;
use super::witness::origin_of_folder;
use crate::bytes::{Folder, Kind, Origin, SharedFolder, SharedObject, folder_of, is_url};

/// The working folder. Through absolute paths it reaches all of the file system.
pub struct LocalFolder;

/// The working folder, and through absolute paths all of the local file system.
pub fn local_folder() -> SharedFolder {
    Arc::new(LocalFolder)
}

fn kind_of(file_type: FileType) -> Kind {
    if file_type.is_file() {
        Kind::Object
    } else if file_type.is_dir() {
        Kind::Folder
    } else {
        Kind::Other
    }
}

impl LocalFolder {
    /// Only a link costs a system call: a listing brings the kinds of the other entries along.
    fn kind_of_entry(&self, entry: &DirEntry) -> io::Result<Kind> {
        let file_type = entry.file_type()?;
        if file_type.is_symlink() {
            return Ok(self.kind(&entry.path()).unwrap_or(Kind::Other));
        }
        Ok(kind_of(file_type))
    }
}

impl Folder for LocalFolder {
    fn open(&self, path: &Path) -> Result<SharedObject> {
        Ok(Arc::new(LocalFile::open(path)?))
    }

    fn kind(&self, path: &Path) -> Option<Kind> {
        Some(kind_of(path.metadata().ok()?.file_type()))
    }

    fn list(&self, path: &Path, visit: &mut dyn FnMut(&str, Kind) -> Result<()>) -> Result<()> {
        let failed = |cause| Error::io(ErrorKind::Input, "list", path, &cause);
        for entry in path.read_dir().map_err(failed)? {
            let entry = entry.map_err(failed)?;
            let kind = self.kind_of_entry(&entry).map_err(failed)?;
            visit(&entry.file_name().to_string_lossy(), kind)?;
        }
        Ok(())
    }

    fn put(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // The folder is nearly always there, so it is made only after a failure.
        let mut file = File::create(path).or_else(|_| {
            fs::create_dir_all(folder_of(path))?;
            File::create(path)
        })?;
        file.write_all(bytes)?;
        // The disk starts on it now, so that the commit has little left to wait for.
        os::write_back(&file, 0..bytes.len());
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn origin(&self, path: &Path) -> Origin {
        origin_of_folder(path)
    }

    fn is_link(&self, path: &Path) -> bool {
        path.is_symlink()
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        path.canonicalize()
    }

    fn is_open_for_writing(&self, path: &Path) -> bool {
        os::is_open_for_writing(path)
    }
}

/// Where `path` leads, also if nothing is there yet.
pub fn followed(path: &Path) -> PathBuf {
    /// More links than this are taken for a circle. Linux gives up at 40.
    const MAX_LINKS: usize = 39;
    let mut end = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = end.read_link() else { break };
        end = folder_of(&end).join(next);
    }
    match (folder_of(&end).canonicalize(), end.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => end,
    }
}

/// An error if `folder` is missing or has less than `bytes` free. `purpose` says what they are for. A
/// bucket has room for anything.
pub fn check_space(folder: &Path, bytes: f64, purpose: impl Into<Message>) -> Result<()> {
    if is_url(folder) {
        return Ok(());
    }
    let refuse = |why: Message| Err(Error::of_kind(ErrorKind::Output, why));
    let place = folder.display();
    let purpose = purpose.into();
    if !folder.is_dir() {
        return refuse(message!("there is no folder {place} for ", purpose, "; create it first"));
    }
    match os::free_bytes(folder) {
        Some(free) if free < bytes => {
            let [needed, free] = [bytes, free].map(format_size);
            refuse(message!(
                "not enough disk space in {place} for ",
                purpose,
                ": {needed} needed, {free} free"
            ))
        }
        _ => Ok(()),
    }
}
