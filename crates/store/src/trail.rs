//! The way down a tree of folders, in which links may run in a circle.

use std::path::{Path, PathBuf};

/// The folders that a walk is inside, by their paths without links.
#[derive(Clone, Default)]
pub struct Trail(Vec<PathBuf>);

impl Trail {
    /// The trail within `folder`, which is an entry of the last one; `None` if the walk is inside it
    /// already. A limit on depth would not do: two links in a circle make 2^depth ways.
    pub fn enter(&self, folder: &Path) -> Option<Self> {
        let real = match self.0.last().zip(folder.file_name()) {
            Some((parent, name)) if !folder.is_symlink() => parent.join(name),
            _ => folder.canonicalize().unwrap_or_else(|_| folder.into()),
        };
        (!self.0.contains(&real)).then(|| Self([&self.0[..], &[real]].concat()))
    }
}
