//! Where a store's files are: in a folder, or in a zip archive. Each has a key, which is its path
//! from the store's root with slashes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Error, ErrorKind, Result};
use serde_json::Value;

use super::consolidated;
use super::remote::metadata_paths;
use crate::bytes::{Kind, SharedBucket, SharedFolder, SharedObject, Trail};
use crate::formats::zipped::{ZipMember, Zipped};
use crate::formats::{InputFile, foreign, json};

/// The files that make a folder an array or a group, in either version.
pub const METADATA_FILES: [&str; 3] = ["zarr.json", ".zarray", ".zgroup"];

/// The files that an array's metadata may be in.
pub const ARRAY_FILES: [&str; 3] = ["zarr.json", ".zarray", ".zattrs"];

/// The file in an array's folder in a bucket which says that a run is writing chunks there, or has been.
pub const UNFINISHED: &str = ".einstream-unfinished";

#[derive(Clone)]
pub enum Store {
    Folder {
        folder: SharedFolder,
        root: PathBuf,
    },
    Zip {
        archive: Arc<Zipped>,
        /// The folder that all members are in, if one was zipped whole.
        root: String,
    },
}

/// One file of a store, open.
pub enum StoredFile {
    /// Bytes of an object: all of it, or a member that an archive has not compressed.
    Plain { file: SharedObject, start: u64, len: u64 },
    /// A compressed member of an archive.
    Deflated { archive: SharedObject, member: ZipMember },
}

/// The key of `name` in the folder `key`.
pub fn child_key(key: &str, name: &str) -> String {
    if key.is_empty() { name.into() } else { format!("{key}/{name}") }
}

/// The folder in `archive` that is a store, as the prefix of its members.
pub fn root_in(archive: &Zipped) -> Option<String> {
    let is_metadata =
        |name: &str| METADATA_FILES.contains(&name.rsplit('/').next().unwrap_or(name));
    let shallowest = archive.names().filter(|name| is_metadata(name));
    let shallowest = shallowest.min_by_key(|name| name.matches('/').count())?;
    let folder = &shallowest[..shallowest.rfind('/').map_or(0, |at| at + 1)];
    // macOS adds a folder of its own to what it zips.
    let is_within = |name: &str| {
        name.starts_with(folder) || folder.starts_with(name) || name.starts_with("__MACOSX/")
    };
    Some(if archive.names().all(is_within) { folder.into() } else { String::new() })
}

impl Store {
    pub fn open(input: &InputFile) -> Result<Self> {
        let InputFile { folder, path, .. } = input;
        if input.object().is_ok() {
            let archive = Arc::clone(input.zipped()?);
            let root = root_in(&archive).unwrap_or_default();
            return Ok(Self::Zip { archive, root });
        }
        // Chunks are opened by name, long after this, and a link may lead elsewhere by then.
        let real = folder
            .resolve(path)
            .map_err(|cause| Error::io(ErrorKind::Input, "open", path, &cause))?;
        Ok(Self::in_folder(folder, &real))
    }

    /// The store at `root`, which need not exist yet.
    pub fn in_folder(folder: &SharedFolder, root: &Path) -> Self {
        Self::Folder { folder: Arc::clone(folder), root: root.into() }
    }

    /// The bucket that it is in, unless it is local or zipped.
    pub fn bucket(&self) -> Option<SharedBucket> {
        match self {
            Self::Folder { folder, .. } => folder.bucket(),
            Self::Zip { .. } => None,
        }
    }

    /// In a bucket: asks at once for any metadata that the folders `keys` have.
    pub fn look_ahead<'a>(&self, keys: impl Iterator<Item = &'a str>) {
        if let Some(bucket) = self.bucket() {
            let paths = keys.flat_map(|key| Vec::from_iter(metadata_paths(&self.path(key))));
            bucket.look_ahead(&Vec::from_iter(paths), &[]);
        }
    }

    /// What messages call the file `key`.
    pub fn path(&self, key: &str) -> PathBuf {
        match self {
            Self::Folder { root, .. } => root.join(key),
            Self::Zip { archive, .. } => archive.file.path().join(key),
        }
    }

    pub fn has_file(&self, key: &str) -> bool {
        match self {
            Self::Folder { folder, root } => folder.has_object(&root.join(key)),
            Self::Zip { archive, root } => archive.member(&format!("{root}{key}")).is_some(),
        }
    }

    pub fn open_file(&self, key: &str) -> Result<StoredFile> {
        let (archive, root) = match self {
            Self::Folder { folder, root } => {
                let file = folder.open(&root.join(key))?;
                return Ok(StoredFile::Plain { start: 0, len: file.len(), file });
            }
            Self::Zip { archive, root } => (archive, root),
        };
        let member = archive.member(&format!("{root}{key}")).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no {}", self.path(key).display()))
        })?;
        let file = archive.file.clone();
        Ok(match member.plain_start() {
            Some(start) => StoredFile::Plain { file, start, len: member.len },
            None => StoredFile::Deflated { archive: file, member },
        })
    }

    /// The JSON in the file `key`, and its length.
    pub fn json(&self, key: &str) -> Result<(Value, usize)> {
        let file = self.open_file(key)?;
        json::check_len(&self.path(key), file.len())?;
        let mut bytes = vec![0; file.len() as usize];
        file.read_whole(&mut bytes)?;
        Ok((json::parse(&bytes, &self.path(key))?, bytes.len()))
    }

    /// The names of the folders in the folder `key`, but for hidden ones, sorted.
    pub fn children(&self, key: &str) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        match self {
            Self::Folder { folder, root }
                if self.bucket().is_some_and(|bucket| !bucket.can_list(&self.path(key))) =>
            {
                names = consolidated::children(&**folder, root, key);
            }
            Self::Folder { folder, root } => {
                // A folder that cannot be listed has no children that could be read.
                _ = folder.list(&root.join(key), &mut |name, kind| {
                    if kind == Kind::Folder {
                        names.push(name.into());
                    }
                    Ok(())
                });
            }
            Self::Zip { archive, root } => {
                for (rest, _) in archive.under(&format!("{root}{}", child_key(key, ""))) {
                    if let Some((name, _)) = rest.split_once('/')
                        && names.last().is_none_or(|last| last != name)
                    {
                        names.push(name.into());
                    }
                }
            }
        }
        names.retain(|name| !name.is_empty() && !name.starts_with('.'));
        names.sort();
        names
    }

    /// The keys of the [children](Self::children) of the folder `key`, for a caller that will read their metadata.
    pub fn child_keys(&self, key: &str) -> Vec<String> {
        /// A bucket remembers the metadata of only so many.
        const MAX_AHEAD: usize = 200;
        let keys: Vec<String> =
            self.children(key).iter().map(|child| child_key(key, child)).collect();
        self.look_ahead(keys.iter().take(MAX_AHEAD).map(String::as_str));
        keys
    }

    /// Whether the folder `key` has the metadata of an array or of a group.
    pub fn has_metadata(&self, key: &str) -> bool {
        METADATA_FILES.iter().any(|name| self.has_file(&child_key(key, name)))
    }

    /// Whether the folder `key` is an array, not a group. Metadata that cannot be read is taken for an
    /// array's, so that opening it says what is wrong; but not above other metadata, which
    /// `--overwrite` would then destroy.
    pub fn is_array(&self, key: &str) -> bool {
        let metadata = child_key(key, "zarr.json");
        let is_group = || match self.json(&metadata) {
            Ok((node, _)) if node["node_type"] == "group" => true,
            Ok((node, _)) if node["node_type"] == "array" => false,
            _ => self.children(key).iter().any(|child| self.has_metadata(&child_key(key, child))),
        };
        self.has_file(&child_key(key, ".zarray")) || (self.has_file(&metadata) && !is_group())
    }

    /// An error if the group `key` is a sparse matrix, as AnnData stores one.
    pub fn refuse_sparse(&self, key: &str, place: impl std::fmt::Display) -> Result<()> {
        let attributes = match self.json(&child_key(key, "zarr.json")) {
            Ok((mut group, _)) => group.get_mut("attributes").map(Value::take),
            Err(_) => self.json(&child_key(key, ".zattrs")).ok().map(|(attributes, _)| attributes),
        };
        match attributes.unwrap_or_default()["encoding-type"].as_str() {
            Some("csr_matrix" | "csc_matrix") => Err(foreign::sparse_matrix(place)),
            _ => Ok(()),
        }
    }

    /// The trail within the folder `key`; `None` if links have led in a circle. An archive has no links.
    fn enter(&self, trail: &Trail, key: &str) -> Option<Trail> {
        match self {
            Self::Folder { folder, root } => trail.enter(&**folder, &root.join(key)),
            Self::Zip { .. } => Some(Trail::default()),
        }
    }

    /// Whether the file `key` is a link.
    pub fn is_link(&self, key: &str) -> bool {
        matches!(self, Self::Folder { folder, root } if folder.is_link(&root.join(key)))
    }

    /// The keys of all arrays in the folder `key` and below it, sorted.
    pub fn arrays(&self, key: &str) -> Vec<String> {
        let mut arrays = Vec::new();
        let mut open = vec![(key.to_owned(), Trail::default())];
        while let Some((key, trail)) = open.pop() {
            if self.is_array(&key) {
                arrays.push(key);
            } else if let Some(trail) = self.enter(&trail, &key) {
                open.extend(self.child_keys(&key).into_iter().map(|child| (child, trail.clone())));
            }
        }
        arrays.sort();
        arrays
    }
}

impl StoredFile {
    pub fn len(&self) -> u64 {
        match self {
            Self::Plain { len, .. } => *len,
            Self::Deflated { member, .. } => member.len,
        }
    }

    /// Reads all of it into `into`, which has its length.
    pub fn read_whole(&self, into: &mut [u8]) -> Result<()> {
        use std::io::Read;
        match self {
            Self::Plain { file, start, .. } => file.read_at(*start, into),
            Self::Deflated { archive, member } => {
                let mut stream = member.stream(&**archive)?;
                let read = stream.read_exact(into).and_then(|()| stream.read(&mut [0]).map(drop));
                read.map_err(|cause| Error::io(ErrorKind::Input, "inflate", archive.path(), &cause))
            }
        }
    }
}
