//! Zarr: a folder of chunk files, with its metadata in JSON. Versions 2 and 3 are read, and 3 is
//! written.
//!
//! Specifications: <https://zarr-specs.readthedocs.io>. Chunks are decoded here rather than by a
//! library, so that they go straight into the caller's workspace and count against its budget. Some
//! writers leave out the metadata of parent groups; version 2 writes `null` for no fill value.

mod metadata;
mod read;
mod write;

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result};

use crate::format::Format;
use crate::trail::Trail;
use crate::{Location, json};

pub static FORMAT: Format = Format {
    name: "Zarr",
    extensions: &["zarr"],
    recognises: |_| false,
    names: |path| Ok(names(path)),
    open: read::open,
    prepare: write::prepare,
};

/// Whether `folder` has the metadata of an array or of a group, of either version.
pub fn has_metadata(folder: &Path) -> bool {
    ["zarr.json", ".zarray", ".zgroup"].iter().any(|name| folder.join(name).is_file())
}

/// Whether `path` is a store. Some have no metadata at their root, and are known by their name.
pub fn is_store(path: &Path) -> bool {
    has_metadata(path)
        || (path.is_dir() && path.extension().is_some_and(|extension| extension == "zarr"))
}

/// Whether `folder` is an array, not a group. Metadata that cannot be read is taken for an array's,
/// so that opening it says what is wrong; but not above other metadata, which `--overwrite` would
/// then destroy.
fn is_array(folder: &Path) -> bool {
    let metadata = folder.join("zarr.json");
    let is_group = || match json::read(&metadata) {
        Ok(node) if node["node_type"] == "group" => true,
        Ok(node) if node["node_type"] == "array" => false,
        _ => children(folder).any(|child| has_metadata(&child.path())),
    };
    folder.join(".zarray").is_file() || (metadata.is_file() && !is_group())
}

/// The folders in `folder`, but for hidden ones.
fn children(folder: &Path) -> impl Iterator<Item = DirEntry> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| {
        !entry.file_name().to_string_lossy().starts_with('.') && entry.path().is_dir()
    })
}

fn names(root: &Path) -> Vec<Option<String>> {
    fn visit(folder: &Path, name: String, trail: &Trail, names: &mut Vec<Option<String>>) {
        if is_array(folder) {
            names.push(Some(name).filter(|name| !name.is_empty()));
        } else if let Some(trail) = trail.enter(folder) {
            for child in children(folder) {
                let name = format!("{name}/{}", child.file_name().display());
                visit(&child.path(), name, &trail, names);
            }
        }
    }
    let mut names = Vec::new();
    visit(root, String::new(), &Trail::default(), &mut names);
    names.sort();
    names
}

/// The folder of the array at `location`, which never lies outside the store.
pub fn folder_at(location: &Location) -> Result<PathBuf> {
    let name = location.name().unwrap_or_default();
    name.split('/').filter(|part| !part.is_empty()).try_fold(
        location.path.clone(),
        |folder, part| {
            if part.starts_with('.') || part.contains('\\') || part == "zarr.json" {
                return Err(Error::request(format!("'{part}' cannot be part of a name in Zarr")));
            }
            Ok(folder.join(part))
        },
    )
}
