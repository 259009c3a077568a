//! The way down a tree of folders, in which links may run in a circle.

use std::path::{Path, PathBuf};

use super::Folder;

/// The folders that a walk is inside, by their paths without links.
#[derive(Clone, Default)]
pub struct Trail(Vec<PathBuf>);

impl Trail {
    /// The trail within `path`, which is an entry of the last folder; `None` if the walk is inside it
    /// already. A limit on depth would not do: two links in a circle make 2^depth ways.
    pub fn enter(&self, folder: &dyn Folder, path: &Path) -> Option<Self> {
        let real = match self.0.last().zip(path.file_name()) {
            Some((parent, name)) if !folder.is_link(path) => parent.join(name),
            _ => folder.resolve(path).unwrap_or_else(|_| path.into()),
        };
        if self.0.contains(&real) {
            return None;
        }
        let mut longer = self.clone();
        longer.0.push(real);
        Some(longer)
    }
}
