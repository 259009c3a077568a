//! A bucket: a [`Folder`] on a server, with what it takes to use that well.
//!
//! Each request takes tens of milliseconds, and may fail. So a bucket has calls that do many things at once,
//! and in place of renaming it has puts that happen only on a condition.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Link, Result};

use super::{Folder, SharedObject};

/// A bucket that several arrays and threads may hold.
pub type SharedBucket = Arc<dyn Bucket>;

/// The bytes of an object that are fetched along with opening it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Portion {
    /// All, of which there are at most so many.
    Whole(u64),
    /// These, or the first of them if they are many.
    Range(Range<u64>),
    /// So many at its end.
    Last(u64),
}

/// Waits for an object that has been asked for, and gives it unless it is absent.
pub type Expected = Box<dyn FnOnce() -> Result<Option<SharedObject>> + Send>;

/// An object in a listing.
pub struct Listed<'a> {
    /// Its path from the folder that is listed, with slashes.
    pub key: &'a str,
    /// Its length in bytes.
    pub len: u64,
    /// That of its [version](super::Object::version).
    pub stamp: u64,
}

/// What a server knows one version of an object by, for a conditional put.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tag {
    /// The ETag.
    pub e_tag: Option<String>,
    /// The generation, which Google's servers go by.
    pub version: Option<String>,
}

/// One of many changes that may happen in any order.
pub enum Change<'a> {
    /// Makes these bytes the object at the path.
    Put(PathBuf, &'a [u8]),
    /// Has the server copy the first object to the second.
    Copy(PathBuf, PathBuf),
}

/// Starts a change, and first waits for earlier ones if too many are in flight.
pub type StartChange<'a> = &'a mut dyn FnMut(Change<'_>) -> Result<()>;

/// A large object that is sent in parts, and appears in one step.
pub struct Upload<'a> {
    /// Where it goes.
    pub path: &'a Path,
    /// A number to keep with it, which [`Bucket::mark`] gives back.
    pub mark: u64,
    /// Gives the parts in order. All but the last must have at least 5 MiB.
    pub parts: &'a mut dyn ExactSizeIterator<Item = Result<Vec<u8>>>,
    /// Called just before it appears, which an error prevents.
    pub seal: &'a dyn Fn() -> Result<()>,
}

/// What a refusal to read means during an [`inquire`].
#[derive(Clone, Copy, PartialEq)]
pub enum Refusals {
    /// It fails the inquiry. Whoever writes must know what is there.
    Fail,
    /// It explains the inquiry's failure, if that fails. A server that does not allow listing refuses every
    /// name that it lacks, and a reader tries several.
    Explain,
}

/// A folder on a server. Paths are URLs.
pub trait Bucket: Folder {
    /// What reaching it costs.
    fn link(&self) -> Link;

    /// An error unless its server is of a kind that can be written.
    fn check_writable(&self) -> Result<()>;

    /// See [`inquire`].
    fn begin_inquiry(&self);

    /// See [`inquire`], whose body `has_failed` or not.
    fn end_inquiry(&self, refusals: Refusals, has_failed: bool) -> Result<()>;

    /// In an inquiry: asks all at once for the `objects` and the listings of the `folders` that are about to
    /// be wanted.
    fn look_ahead(&self, objects: &[PathBuf], folders: &[PathBuf]);

    /// Whether the folder at `path` may be listed.
    fn can_list(&self, path: &Path) -> bool;

    /// Calls `visit` with every object at any depth below `path`. Returns false if it cannot be listed, or
    /// has over `limit` objects.
    fn inventory(
        &self,
        path: &Path,
        limit: usize,
        visit: &mut dyn FnMut(Listed<'_>) -> Result<()>,
    ) -> Result<bool>;

    /// Opens the `wanted` objects, many at once, and calls `visit` with each in turn. It gets `None` only for
    /// an object that the server says is not there.
    fn open_many(
        &self,
        wanted: &mut dyn Iterator<Item = (PathBuf, Portion)>,
        visit: &mut dyn FnMut(Option<SharedObject>) -> Result<()>,
    ) -> Result<()>;

    /// Asks for one object as [`open_many`](Self::open_many) does, if the caller's window has room.
    fn expect(&self, path: PathBuf, portion: &Portion) -> Option<Expected>;

    /// All of the small object at `path` as it is now, if there is one.
    fn get(&self, path: &Path) -> Result<Option<(Vec<u8>, Tag)>>;

    /// Puts an object only if the one there has the `expected` tag, or with `None` if there is none. Returns its
    /// tag, or `None` if another was in the way.
    fn put_if(&self, path: &Path, bytes: &[u8], expected: Option<&Tag>) -> Result<Option<Tag>>;

    /// Makes the changes that `produce` starts, and waits for them all.
    fn change_many(&self, produce: &mut dyn FnMut(StartChange<'_>) -> Result<()>) -> Result<()>;

    /// Removes those of the objects at `paths` that exist.
    fn remove_many(&self, paths: &[PathBuf]) -> Result<()>;

    /// Sends a large object.
    fn upload(&self, upload: Upload<'_>) -> Result<()>;

    /// The mark that the object at `path` was uploaded with, or else the stamp of its version.
    fn mark(&self, path: &Path) -> Result<Option<u64>>;

    /// Makes `bytes` the object at `path`, in one step.
    fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.change_many(&mut |start| start(Change::Put(path.into(), bytes)))
    }

    /// Calls `visit` with every object at any depth below `path`. A bucket that cannot be listed is an error.
    fn walk(&self, path: &Path, visit: &mut dyn FnMut(Listed<'_>) -> Result<()>) -> Result<()>;

    /// Removes the objects below `path` for whose keys `is_removed`.
    fn remove_below(&self, path: &Path, is_removed: &dyn Fn(&str) -> bool) -> Result<()> {
        /// As many as S3 removes in one request.
        const BATCH_LEN: usize = 1000;
        let mut batch = Vec::new();
        self.walk(path, &mut |listed| {
            if is_removed(listed.key) {
                batch.push(path.join(listed.key));
            }
            if batch.len() == BATCH_LEN {
                self.remove_many(&std::mem::take(&mut batch))?;
            }
            Ok(())
        })?;
        self.remove_many(&batch)
    }
}

/// Runs `body`, which reads metadata in `folder`.
///
/// Formats ask many small questions, such as [`Folder::has_object`], and some of them twice. During an inquiry
/// a bucket remembers its answers, and reads ahead in headers. It also remembers a request that failed, which
/// such a question can only answer with "no", and makes that the inquiry's error.
pub fn inquire<T>(
    folder: &dyn Folder,
    refusals: Refusals,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(bucket) = folder.bucket() else { return body() };
    bucket.begin_inquiry();
    let outcome = body();
    bucket.end_inquiry(refusals, outcome.is_err())?;
    outcome
}
