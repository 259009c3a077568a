//! Consolidated metadata: a group's copy of the metadata of all that is below it. xarray and zarr read
//! the copy in place of the originals, so a stale one hides a new array, or misreads a replaced one.
//!
//! The copy and the array cannot change in one step. So the copy is first taken away, which is slower
//! for readers but always true, and comes back mended once the array is in place.

use std::path::{Path, PathBuf};

use einstream_tensor::{ErrorKind, Result};

use super::has_metadata;
use super::store::child_key;
use crate::bytes::{Folder, Refusals, inquire};
use crate::commit::Replaceable;
use crate::formats::json::Document;

/// The member of a version 3 group's metadata that holds the copy.
const INLINE: &str = "consolidated_metadata";

/// The file of a version 2 group that does.
const BESIDE: &str = ".zmetadata";

/// A group's file with consolidated metadata, as it was found.
pub struct Consolidation<'a> {
    folder: &'a dyn Folder,
    group: PathBuf,
    file: Box<dyn Replaceable>,
    document: Document,
    /// Whether the copy is a member of the document, rather than all of it.
    is_inline: bool,
}

/// The folders above `array` that are groups of its store, the nearest first. They go on above `root`
/// if that is itself within a group.
pub fn groups_above<'a>(folder: &dyn Folder, array: &'a Path, root: &Path) -> Vec<&'a Path> {
    let is_group = |parent: &&Path| parent.starts_with(root) || has_metadata(folder, parent);
    array.ancestors().skip(1).take_while(is_group).collect()
}

/// The names of the nodes in the group `key` of the store at `root`, as its consolidated metadata has them. That is
/// all there is to go by on a server that cannot list.
pub fn children(folder: &dyn Folder, root: &Path, key: &str) -> Vec<String> {
    let inline =
        Document::read(folder, &root.join("zarr.json")).ok().and_then(|group| group.inner(INLINE));
    let copy = inline.or_else(|| Document::read(folder, &root.join(BESIDE)).ok());
    let entries = copy.and_then(|copy| copy.inner("metadata")).unwrap_or_default();
    let prefix = child_key(key, "");
    let names = entries.keys().filter_map(|entry| entry.strip_prefix(&prefix)?.split('/').next());
    let mut names: Vec<String> = names.map(String::from).collect();
    names.sort();
    names.dedup();
    names
}

impl<'a> Consolidation<'a> {
    /// Those of `groups` that have any, to be changed through the files that `open` gives.
    pub fn find(
        folder: &'a dyn Folder,
        groups: &[&Path],
        open: &dyn Fn(&Path) -> Option<Box<dyn Replaceable>>,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for &group in groups {
            for (name, is_inline) in [("zarr.json", true), (BESIDE, false)] {
                let path = group.join(name);
                let Some(file) = open(&path) else { continue };
                let document = match Document::read(folder, &path) {
                    // No reader can use a copy in a group that is damaged.
                    Err(error) if error.kind() == ErrorKind::Input && is_inline => continue,
                    document => document?,
                };
                if !is_inline || document.inner(INLINE).is_some() {
                    all.push(Self { folder, group: group.into(), file, document, is_inline });
                }
            }
        }
        Ok(all)
    }

    /// Has `commit` replace the folder `array`, while `copies` are away.
    pub fn around(
        copies: &[Self],
        array: &Path,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let committed = copies.iter().try_for_each(Self::withdraw).and_then(|()| commit());
        // Also after a failure, when the copies come back as they were.
        let restore = |copy: &Self| {
            inquire(copy.folder, Refusals::Fail, || copy.mended(array))
                .and_then(|bytes| copy.file.replace(&bytes))
        };
        committed.and(copies.iter().try_for_each(restore))
    }

    /// Takes the copy away.
    fn withdraw(&self) -> Result<()> {
        if !self.is_inline {
            return self.file.remove();
        }
        let mut document = self.document.clone();
        document.remove(INLINE);
        self.file.replace(&document.to_bytes())
    }

    /// The file with the copy back in it, with the present metadata of the folder `array` and of the groups on the way
    /// there.
    fn mended(&self, array: &Path) -> Result<Vec<u8>> {
        let mut document = self.document.clone();
        if self.is_inline {
            let mut copy = document.inner(INLINE).unwrap_or_default();
            self.mend(&mut copy, array)?;
            document.set(INLINE, &copy);
        } else {
            self.mend(&mut document, array)?;
        }
        Ok(document.to_bytes())
    }

    fn mend(&self, copy: &mut Document, array: &Path) -> Result<()> {
        let files: &[&str] =
            if self.is_inline { &["zarr.json"] } else { &[".zarray", ".zattrs", ".zgroup"] };
        let mut entries = copy.inner("metadata").unwrap_or_default();
        for node in array.ancestors().take_while(|node| *node != self.group) {
            let relative = node.strip_prefix(&self.group).unwrap_or(node);
            let parts: Vec<_> = relative.iter().map(|part| part.to_string_lossy()).collect();
            let node_key = parts.join("/");
            for name in files {
                let key =
                    if self.is_inline { node_key.clone() } else { format!("{node_key}/{name}") };
                // What is noted of a group holds still, and has the form that its readers expect.
                if node != array && entries.has(&key) {
                    continue;
                }
                entries.remove(&key);
                let path = node.join(name);
                if self.folder.has_object(&path) {
                    let mut metadata = Document::read(self.folder, &path)?;
                    metadata.remove(INLINE);
                    entries.set(&key, &metadata);
                }
            }
        }
        copy.set("metadata", &entries);
        Ok(())
    }
}
