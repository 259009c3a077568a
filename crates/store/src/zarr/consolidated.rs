//! Consolidated metadata: a group's copy of the metadata of all that is below it. xarray and zarr read
//! the copy in place of the originals, so a stale one hides a new array, or misreads a replaced one.
//!
//! The copy and the array cannot change in one step. So the copy is first taken away, which is slower
//! for readers but always true, and comes back mended once the array is in place.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use super::has_metadata;
use crate::json::Object;
use crate::{Site, folder_of, os};

/// The member of a version 3 group's metadata that holds the copy.
const INLINE: &str = "consolidated_metadata";

/// The file of a version 2 group that does.
const BESIDE: &str = ".zmetadata";

/// A group's file with consolidated metadata, as it was found.
pub struct Consolidation {
    group: PathBuf,
    path: PathBuf,
    found: fs::Metadata,
    document: Object,
    is_inline: bool,
}

/// The folders above `folder` that are groups of its store, the nearest first. They go on above
/// `root` if that is itself within a group.
pub fn groups_above<'a>(folder: &'a Path, root: &'a Path) -> impl Iterator<Item = &'a Path> {
    let parents = folder.ancestors().skip(1);
    parents.take_while(move |parent| parent.starts_with(root) || has_metadata(parent))
}

/// The lock on the groups above `folder`, if there are any.
pub fn groups_lease(folder: &Path, root: &Path) -> Option<PathBuf> {
    groups_above(folder, root).last().map(|top| Site::beside(top).hidden("groups"))
}

impl Consolidation {
    /// Those of `groups` that have any.
    pub fn find<'a>(groups: impl Iterator<Item = &'a Path>) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for group in groups {
            for (name, is_inline) in [("zarr.json", true), (BESIDE, false)] {
                let path = group.join(name);
                let Ok(found) = path.metadata() else { continue };
                let document = match Object::read(&path) {
                    // No reader can use a copy in a group that is damaged.
                    Err(error) if error.kind() == ErrorKind::Input && is_inline => continue,
                    document => document?,
                };
                if !is_inline || document.inner(INLINE).is_some() {
                    all.push(Self { group: group.into(), path, found, document, is_inline });
                }
            }
        }
        Ok(all)
    }

    /// Takes the copy away. `draft` is a path on the same file system that is free to use.
    pub fn withdraw(&self, draft: &Path) -> Result<()> {
        if !self.is_inline {
            return fs::remove_file(&self.path).map_err(|cause| self.failed(&cause));
        }
        let mut document = self.document.clone();
        document.remove(INLINE);
        self.replace(&document, draft)
    }

    /// Puts the copy back, with the present metadata of the array in `folder` and of the groups on the
    /// way there.
    pub fn restore(&self, folder: &Path, draft: &Path) -> Result<()> {
        let mut document = self.document.clone();
        let mut holder =
            if self.is_inline { document.inner(INLINE) } else { Some(document.clone()) }
                .unwrap_or_default();
        let mut entries = holder.inner("metadata").unwrap_or_default();
        for node in folder.ancestors().take_while(|node| *node != self.group) {
            let relative = node.strip_prefix(&self.group).unwrap_or(node);
            let parts: Vec<_> = relative.iter().map(|part| part.to_string_lossy()).collect();
            let key = parts.join("/");
            let files: &[&str] =
                if self.is_inline { &["zarr.json"] } else { &[".zarray", ".zattrs", ".zgroup"] };
            for name in files {
                let key = if self.is_inline { key.clone() } else { format!("{key}/{name}") };
                // What is noted of a group holds still, and has the form that its readers expect.
                if node != folder && entries.has(&key) {
                    continue;
                }
                entries.remove(&key);
                if node.join(name).is_file() {
                    let mut metadata = Object::read(&node.join(name))?;
                    metadata.remove(INLINE);
                    entries.set(&key, &metadata);
                }
            }
        }
        holder.set("metadata", &entries);
        if self.is_inline {
            document.set(INLINE, &holder);
        } else {
            document = holder;
        }
        self.replace(&document, draft)
    }

    fn replace(&self, document: &Object, draft: &Path) -> Result<()> {
        let write = || {
            _ = fs::remove_file(draft);
            let mut file = fs::File::create_new(draft)?;
            os::copy_access(draft, &self.found);
            file.write_all(&document.to_bytes())?;
            file.sync_all()?;
            drop(file);
            fs::rename(draft, &self.path)
        };
        write().map_err(|cause| self.failed(&cause))?;
        os::sync_folder(folder_of(&self.path));
        Ok(())
    }

    fn failed(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", &self.path, cause)
    }
}
