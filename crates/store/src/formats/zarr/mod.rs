//! Zarr, versions 2 and 3: chunk files with metadata in JSON, in a folder or, to be read, in a zip
//! archive.
//!
//! Specifications: <https://zarr-specs.readthedocs.io>. Chunks are decoded here rather than by a
//! library, so that they go straight into the caller's workspace and count against its budget. Some
//! writers leave out the metadata of parent groups; version 2 writes `null` for no fill value.
//!
//! To read, `store` finds files by their keys, `metadata` says what they hold, `listing` which exist, and
//! `read` turns a box into chunks; on a server, by way of `remote`. To write, `draft` makes the metadata and
//! `chunks` the other files, and `write` puts them in place; in a bucket, `bucket_write` does.

mod bucket_write;
mod chunks;
mod codecs;
mod consolidated;
mod draft;
mod listing;
mod metadata;
mod read;
mod remote;
mod store;
mod write;
mod xarray;

use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result};

use crate::bytes::Folder;
use crate::formats::zipped::Zipped;
use crate::formats::{Archiver, Format, InBucket, InputFile, Writer, Writing};
use crate::{Location, Site};
use store::{METADATA_FILES, Store};

pub static FORMAT: Format = Format {
    name: "Zarr",
    extensions: &["zarr"],
    recognises: |input| is_folder_store(input) || is_zipped_store(input),
    names: |input| Ok(names(&Store::open(input)?)),
    open: read::open,
    open_each: read::open_each,
    writing: Writing::Supported(Writer {
        site_of_array: Some(site_of_array),
        archiver: |_| Some(Archiver::Folder { is_store: has_metadata }),
        holds_parts: true,
        has_shards: true,
        in_bucket: Some(InBucket::Objects(bucket_write::UPKEEP)),
        ..Writer::new(write::prepare)
    }),
};

/// Whether the folder at `path` has the metadata of an array or of a group, of either version.
fn has_metadata(folder: &dyn Folder, path: &Path) -> bool {
    METADATA_FILES.iter().any(|name| folder.has_object(&path.join(name)))
}

/// Some stores have no metadata at their root, and are known by their name.
fn is_folder_store(input: &InputFile) -> bool {
    let InputFile { folder, path, .. } = input;
    let is_named_so = path.extension().is_some_and(|extension| extension == "zarr");
    let may_be_folder =
        || folder.has_folder(path) || folder.bucket().is_some_and(|bucket| !bucket.can_list(path));
    input.object().is_err() && (has_metadata(&**folder, path) || (is_named_so && may_be_folder()))
}

/// The files of metadata that the store at `location`, and the array that it names, may have.
pub fn first_files(location: &Location) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = remote::metadata_paths(&location.path).collect();
    if let Some(array) = folder_at(location).ok().filter(|array| *array != location.path) {
        paths.extend(remote::metadata_paths(&array));
    }
    paths
}

fn is_zipped_store(input: &InputFile) -> bool {
    Zipped::recognises(input)
        && input.zipped().is_ok_and(|archive| store::root_in(archive).is_some())
}

/// A result replaces only its own array's folder, but may change the metadata of the groups above.
fn site_of_array(folder: &dyn Folder, location: &Location) -> Result<Site> {
    let array = folder_at(location)?;
    // In a bucket, a dead run's lock on the groups is left to the next that needs it.
    let groups = match folder.bucket() {
        Some(_) => Vec::new(),
        None => consolidated::groups_above(folder, &array, &location.path),
    };
    Ok(Site::in_store(&location.path, &array, groups.last().copied()))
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
fn folder_at(location: &Location) -> Result<PathBuf> {
    let mut folder = location.path.clone();
    folder.extend(key_at(location)?.split('/').filter(|part| !part.is_empty()));
    Ok(folder)
}
