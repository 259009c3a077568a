//! The user's cache folder: one small file for each entry, named by a SHA-256 of its key, the
//! hardware and einstream's version.
//!
//! A file is renamed into place whole, and begins with a hash of the rest. So processes need no
//! lock, and a damaged entry is simply missing.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use einstream_tensor::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::limits;

/// Beyond either, the entries that were used longest ago are removed.
const MAX_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: usize = 2048;

/// The length of a SHA-256 in hexadecimal.
const HASH_LEN: usize = 64;

/// One file of the cache.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    /// What sort of thing it holds.
    pub kind: String,
    /// The hash of its key.
    pub key: String,
    /// Its size.
    pub bytes: u64,
    #[serde(skip)]
    used: SystemTime,
    #[serde(skip)]
    path: PathBuf,
}

/// Where the cache is.
pub fn folder() -> Option<PathBuf> {
    Some(crate::config::user_folder("XDG_CACHE_HOME", dirs::cache_dir)?.join("einstream"))
}

fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The entries of one version on one sort of machine have names that begin alike.
fn prefix() -> String {
    hash(format!("{} {}", env!("CARGO_PKG_VERSION"), limits::hardware()).as_bytes())[..16].into()
}

fn path_of(kind: &str, key: &str) -> Option<PathBuf> {
    let prefix = prefix();
    Some(folder()?.join(format!(
        "{kind}-{prefix}{}",
        &hash([&prefix, key].concat().as_bytes())[prefix.len()..]
    )))
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = path.is_file().then(|| fs::read(path))?.ok()?;
    let (sum, body) = bytes.split_at_checked(HASH_LEN)?;
    serde_json::from_slice(body).ok().filter(|_| sum == hash(body).as_bytes())
}

/// What is stored under `key`.
pub fn get<T: DeserializeOwned>(kind: &str, key: &str) -> Option<T> {
    let path = path_of(kind, key)?;
    let value = read(&path)?;
    _ = fs::File::options()
        .append(true)
        .open(&path)
        .and_then(|file| file.set_modified(SystemTime::now()));
    Some(value)
}

/// How long ago the entry under `key` was stored or used, if there is one.
pub fn age(kind: &str, key: &str) -> Option<Duration> {
    path_of(kind, key)?.metadata().ok()?.modified().ok()?.elapsed().ok()
}

/// All of one kind that is stored for this machine and version.
pub fn all<T: DeserializeOwned>(kind: &str) -> Vec<T> {
    let prefix = prefix();
    let entries =
        list().into_iter().filter(|entry| entry.kind == kind && entry.key.starts_with(&prefix));
    entries.filter_map(|entry| read(&entry.path)).collect()
}

/// Stores `value` under `key`.
pub fn put(kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
    let (Some(folder), Some(path)) = (folder(), path_of(kind, key)) else {
        return Err(Error::new(ErrorKind::Output, "there is no cache folder; set XDG_CACHE_HOME"));
    };
    let write = || {
        let body = serde_json::to_vec(value)?;
        fs::create_dir_all(&folder)?;
        // Named like an entry, so that one which a kill leaves behind is removed in its turn.
        let mut draft =
            tempfile::Builder::new().prefix("draft-").rand_bytes(HASH_LEN).tempfile_in(&folder)?;
        draft.write_all(&[hash(&body).as_bytes(), &body].concat())?;
        draft.persist(&path).map(drop).map_err(|failure| failure.error)
    };
    write()
        .map_err(|cause| Error::io(ErrorKind::Output, "write to the cache in", &folder, &cause))?;
    // A flood of runs and orders must not push out what results depend on.
    let mut total = 0;
    let mut entries = list();
    entries.sort_by_key(|entry| !["tuning", "rates"].contains(&&*entry.kind));
    for (count, entry) in entries.iter().enumerate() {
        total += entry.bytes;
        if total > MAX_BYTES || count >= MAX_ENTRIES {
            _ = fs::remove_file(&entry.path);
        }
    }
    Ok(())
}

/// The entries, from the one that was used last.
pub fn list() -> Vec<Entry> {
    let files =
        folder().into_iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
    let entry = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let metadata = file.metadata().ok()?;
        let (kind, key) = name.split_once('-')?;
        if key.len() != HASH_LEN || !metadata.is_file() {
            return None;
        }
        Some(Entry {
            kind: kind.into(),
            key: key.into(),
            bytes: metadata.len(),
            used: metadata.modified().ok()?,
            path: file.path(),
        })
    };
    let mut entries: Vec<Entry> = files.filter_map(entry).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
    entries
}

/// Removes the entries of one kind, or all. Returns how many there were.
pub fn clear(kind: Option<&str>) -> Result<usize> {
    let entries = list().into_iter().filter(|entry| kind.is_none_or(|kind| entry.kind == kind));
    let remove = |entry: Entry| match fs::remove_file(&entry.path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
            Err(Error::io(ErrorKind::Io, "remove", &entry.path, &cause))
        }
        _ => Ok(1),
    };
    entries.map(remove).sum()
}
