//! Objects in memory, which hold a reader to the rules that an object store would.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use einstream_tensor::{Error, ErrorKind, Result};

use super::{
    Fetch, Folder, Kind, Object, Origin, Ranges, SharedObject, Version, Witness, fingerprint,
};

/// Objects in memory. Its clones share them.
///
/// As in a bucket, a folder exists only while an object is in it, and there are no links. It counts the
/// calls that read, and refuses to fetch bytes that a call did not name.
#[derive(Clone, Default)]
pub struct MemoryFolder {
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    objects: Mutex<BTreeMap<PathBuf, Contents>>,
    puts: AtomicU64,
    read_calls: AtomicU64,
}

#[derive(Clone)]
struct Contents {
    bytes: Arc<[u8]>,
    version: Version,
}

/// `path` as the map has it, where `./a` is `a`.
fn key_of(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

impl MemoryFolder {
    /// The calls so far to [`Object::read_ranges`], each of which would be a wait for a server.
    pub fn read_calls(&self) -> u64 {
        self.shared.read_calls.load(Relaxed)
    }

    fn objects(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Contents>> {
        self.shared.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The version of each object at or below `path`, by the rest of its path.
    fn versions_under(&self, path: &Path) -> BTreeMap<PathBuf, Version> {
        let prefix = key_of(path);
        let mut versions = BTreeMap::new();
        for (key, contents) in self.objects().range(prefix.clone()..) {
            let Ok(rest) = key.strip_prefix(&prefix) else { break };
            versions.insert(rest.into(), contents.version);
        }
        versions
    }

    fn origin_from(&self, path: &Path, seen: BTreeMap<PathBuf, Version>) -> Origin {
        let stamps: Vec<u64> = seen.values().map(|version| version.stamp).collect();
        let last_written = seen.values().filter_map(|version| version.last_written).max();
        let version = Version { stamp: fingerprint(&stamps), last_written };
        Origin::new(path.into(), version, Box::new(MemoryWitness { folder: self.clone(), seen }))
    }
}

impl Folder for MemoryFolder {
    fn open(&self, path: &Path) -> Result<SharedObject> {
        let Some(contents) = self.objects().get(&key_of(path)).cloned() else {
            let message = format!("there is no file {}", path.display());
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        Ok(Arc::new(MemoryObject { folder: self.clone(), path: path.into(), contents }))
    }

    fn kind(&self, path: &Path) -> Option<Kind> {
        let key = key_of(path);
        let objects = self.objects();
        let (first, _) = objects.range(key.clone()..).next()?;
        if *first == key {
            return Some(Kind::Object);
        }
        first.starts_with(&key).then_some(Kind::Folder)
    }

    fn list(&self, path: &Path, visit: &mut dyn FnMut(&str, Kind) -> Result<()>) -> Result<()> {
        let mut entries = BTreeMap::new();
        for rest in self.versions_under(path).into_keys() {
            let mut parts = rest.iter();
            if let Some(name) = parts.next() {
                let kind = if parts.next().is_some() { Kind::Folder } else { Kind::Object };
                entries.insert(name.to_string_lossy().into_owned(), kind);
            }
        }
        entries.iter().try_for_each(|(name, &kind)| visit(name, kind))
    }

    fn put(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let stamp = self.shared.puts.fetch_add(1, Relaxed);
        let version = Version { stamp, last_written: Some(SystemTime::now()) };
        self.objects().insert(key_of(path), Contents { bytes: bytes.into(), version });
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        match self.objects().remove(&key_of(path)) {
            Some(_) => Ok(()),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn origin(&self, path: &Path) -> Origin {
        self.origin_from(path, self.versions_under(path))
    }
}

struct MemoryWitness {
    folder: MemoryFolder,
    seen: BTreeMap<PathBuf, Version>,
}

impl Witness for MemoryWitness {
    fn differs(&self, path: &Path, _is_thorough: bool) -> Result<bool> {
        Ok(self.folder.versions_under(path) != self.seen)
    }
}

struct MemoryObject {
    folder: MemoryFolder,
    path: PathBuf,
    contents: Contents,
}

impl Object for MemoryObject {
    fn path(&self) -> &Path {
        &self.path
    }

    fn len(&self) -> u64 {
        self.contents.bytes.len() as u64
    }

    fn version(&self) -> Version {
        self.contents.version
    }

    fn origin(&self) -> Option<Origin> {
        let seen = BTreeMap::from([(PathBuf::new(), self.version())]);
        Some(self.folder.origin_from(&self.path, seen))
    }

    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()> {
        self.folder.shared.read_calls.fetch_add(1, Relaxed);
        let mut named: Vec<Range<u64>> = Vec::new();
        (ranges.list)(&mut |range| named.push(range));
        // Fetches mostly come in order, so each search starts where the last one ended.
        let mut latest = 0;
        consume(&mut |offset, into| {
            if into.is_empty() {
                return Ok(());
            }
            let end = offset.saturating_add(into.len() as u64);
            self.require(end)?;
            let holds_fetch = |&at: &usize| named[at].start <= offset && end <= named[at].end;
            let Some(found) = (latest..named.len()).chain(0..latest).find(holds_fetch) else {
                let path = self.path.display();
                let message = format!("bytes {offset} to {end} of {path} were not asked for");
                return Err(Error::new(ErrorKind::Io, message));
            };
            latest = found;
            into.copy_from_slice(&self.contents.bytes[offset as usize..end as usize]);
            Ok(())
        })
    }
}
