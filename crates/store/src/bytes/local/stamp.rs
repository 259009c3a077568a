//! Numbers that change when a file, or anything in a folder, does. No data is read.

use std::fs::{DirEntry, Metadata};
use std::path::Path;
use std::time::SystemTime;

use super::folder::LocalFolder;
use super::os;
use crate::bytes::{ENTRIES_PER_BATCH, Trail, Version, Walkers, fingerprint};

/// From sizes and the times of writing, which a rename leaves alone. Zero if nothing is there.
pub fn content_stamp(path: &Path) -> u64 {
    Stamps::of(path).content
}

/// Also from the times of any other change, which a program cannot set back.
pub fn strict_stamp(path: &Path) -> u64 {
    Stamps::of(path).strict
}

/// All that one look at a file or a folder tells.
#[derive(Default)]
pub struct Stamps {
    /// See [`content_stamp`].
    pub content: u64,
    /// See [`strict_stamp`].
    pub strict: u64,
    pub files: usize,
    pub last_written: Option<SystemTime>,
}

impl Stamps {
    pub fn of(path: &Path) -> Self {
        Self::within(path, &Trail::default(), &mut Walkers::new())
    }

    pub fn of_file(found: &Metadata) -> Self {
        let last_written = found.modified().ok();
        let stamp =
            |changed: Option<(i64, i64)>| fingerprint(&(found.len(), last_written, changed));
        Self {
            content: stamp(None),
            strict: stamp(Some(os::changed(found))),
            files: 1,
            last_written,
        }
    }

    pub fn version(&self) -> Version {
        Version { stamp: self.strict, last_written: self.last_written }
    }

    /// Of whatever `path` is or leads to.
    fn within(path: &Path, trail: &Trail, walkers: &mut Walkers) -> Self {
        match path.metadata() {
            Ok(found) if found.is_dir() => Self::of_folder(path, trail, walkers),
            Ok(found) => Self::of_file(&found),
            Err(_) => Self::default(),
        }
    }

    /// The same for an entry of a listing, which tells its kind and so saves looking up its path.
    fn of_entry(entry: &DirEntry, trail: &Trail, walkers: &mut Walkers) -> Self {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => Self::of_folder(&entry.path(), trail, walkers),
            _ => Self::within(&entry.path(), trail, walkers),
        }
    }

    fn of_folder(path: &Path, trail: &Trail, walkers: &mut Walkers) -> Self {
        let mut all = Self { content: 1, strict: 1, ..Self::default() };
        let Some(trail) = trail.enter(&LocalFolder, path) else { return all };
        let mut entries = path.read_dir().into_iter().flatten().flatten().peekable();
        while entries.peek().is_some() {
            let batch: Vec<DirEntry> = entries.by_ref().take(ENTRIES_PER_BATCH).collect();
            let found =
                walkers.visit_all(&batch, |entry, walkers| Self::of_entry(entry, &trail, walkers));
            for (entry, inner) in batch.iter().zip(found) {
                let name = entry.file_name();
                // Sums, because entries come in any order.
                all.content = all.content.wrapping_add(fingerprint(&(&name, inner.content)));
                all.strict = all.strict.wrapping_add(fingerprint(&(&name, inner.strict)));
                all.files += inner.files;
                all.last_written = all.last_written.max(inner.last_written);
            }
        }
        all
    }
}
