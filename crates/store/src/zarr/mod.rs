//! Zarr, versions 2 and 3: chunk files with metadata in JSON, in a folder or, to be read, in a zip
//! archive.
//!
//! Specifications: <https://zarr-specs.readthedocs.io>. Chunks are decoded here rather than by a
//! library, so that they go straight into the caller's workspace and count against its budget. Some
//! writers leave out the metadata of parent groups; version 2 writes `null` for no fill value.

mod codecs;
mod consolidated;
mod draft;
mod listing;
mod metadata;
mod read;
mod store;
mod write;
mod xarray;

pub use consolidated::groups_lease;

use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result};

use crate::Location;
use crate::format::Format;
use crate::raw::RawFile;
use crate::zipped::Zipped;
use store::Store;

pub static FORMAT: Format = Format {
    name: "Zarr",
    extensions: &["zarr"],
    recognises: is_zipped_store,
    names: |path| Ok(names(&Store::open(path)?)),
    open: read::open,
    open_each: read::open_each,
    prepare: write::prepare,
};

/// Whether `folder` has the metadata of an array or of a group, of either version.
pub fn has_metadata(folder: &Path) -> bool {
    Store::Folder(folder.into()).has_metadata("")
}

/// Whether `path` is a store in a folder. Some have no metadata at their root, and are known by their
/// name.
pub fn is_store(path: &Path) -> bool {
    has_metadata(path)
        || (path.is_dir() && path.extension().is_some_and(|extension| extension == "zarr"))
}

fn is_zipped_store(file: &RawFile) -> bool {
    Zipped::recognises(file)
        && Zipped::open(file.clone()).is_ok_and(|archive| store::root_in(&archive).is_some())
}

/// The name by which a location gives the array `key`.
fn name_of(key: &str) -> Option<String> {
    (!key.is_empty()).then(|| format!("/{key}"))
}

fn names(store: &Store) -> Vec<Option<String>> {
    store.arrays("").iter().map(|key| name_of(key)).collect()
}

/// The key of the array at `location`, which never lies outside the store.
fn key_at(location: &Location) -> Result<String> {
    let name = location.name().unwrap_or_default();
    let parts: Vec<&str> = name.split('/').filter(|part| !part.is_empty()).collect();
    let is_reserved =
        |part: &str| part.starts_with('.') || part.contains('\\') || part == "zarr.json";
    match parts.iter().find(|part| is_reserved(part)) {
        Some(part) => Err(Error::request(format!("'{part}' cannot be part of a name in Zarr"))),
        None => Ok(parts.join("/")),
    }
}

/// The folder of the array at `location`.
pub fn folder_at(location: &Location) -> Result<PathBuf> {
    let mut folder = location.path.clone();
    folder.extend(key_at(location)?.split('/').filter(|part| !part.is_empty()));
    Ok(folder)
}
