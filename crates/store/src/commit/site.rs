//! Where an output is, and where its hidden files are.
//!
//! Their names are fixed. So a second run on one output is refused, and what a killed run left is
//! found by the next.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::Result;

use super::{BucketSite, Upkeep};
use crate::bytes::local::content_stamp;
use crate::bytes::url::root_of;
use crate::bytes::{SharedBucket, WorkFile};

/// The result while it is built: a file, or a folder.
pub const PART: &str = "part";
/// What waits to join the output: chunks that are not yet indexed, or a new file of metadata.
pub const SPOOL: &str = "spool";
/// A unit's partial sums.
pub const SUMS: &str = "sums";
/// The units that are written.
const JOURNAL: &str = "journal";
/// The lock of the run that has the claim.
pub const LEASE: &str = "lease";
/// The lock on the groups of a store, which all its arrays share.
const GROUPS_LEASE: &str = "groups";
/// The parts that the shards of a job have written.
const SHARDS: &str = "shards";

/// What stands between an output's name and the kind of one of its hidden files.
const INFIX: &str = ".einstream-";

/// The length of what tells the arrays of a store apart in their hidden files' names: a dash, and a
/// hash in eight digits.
const ARRAY_TAG_LEN: usize = 9;

/// Where an output and its hidden files are.
#[derive(Clone)]
pub struct Site {
    /// The file or the store that the output is in. Through a link, it is not the link.
    root: PathBuf,
    /// The file or the folder that the result replaces: `root`, or one array's folder in it.
    pub(super) place: PathBuf,
    /// What the hidden files' paths begin with.
    stem: PathBuf,
    /// The lock that the arrays of a store share.
    pub(super) shared_lease: Option<PathBuf>,
    pub(super) in_bucket: Option<BucketSite>,
}

/// What the paths of the hidden files of `path` begin with.
fn stem_of(path: &Path) -> PathBuf {
    // Nothing lies beside a bucket.
    if root_of(path).is_some_and(|root| Path::new(root) == path) {
        return path.join(INFIX);
    }
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(INFIX);
    path.with_file_name(name)
}

impl Site {
    /// The site of a result that replaces all of `root`.
    pub(crate) fn beside(root: &Path) -> Self {
        Self {
            root: root.into(),
            place: root.into(),
            stem: stem_of(root),
            shared_lease: None,
            in_bucket: None,
        }
    }

    /// The site of a result that replaces `folder` in the store at `root`. `top_group` is the highest
    /// folder above it whose metadata a commit may change.
    ///
    /// The hidden files lie beside the store, where no reader of it looks. They are named for the
    /// array, so that runs on different arrays of one store do not meet.
    pub(crate) fn in_store(root: &Path, folder: &Path, top_group: Option<&Path>) -> Self {
        let within = folder.strip_prefix(root).unwrap_or(folder).as_os_str();
        let mut tagged = root.to_owned();
        tagged
            .as_mut_os_string()
            .push(format!("-{:08x}", crc32c::crc32c(within.as_encoded_bytes())));
        Self {
            root: root.into(),
            place: folder.canonicalize().unwrap_or_else(|_| folder.into()),
            stem: stem_of(&tagged),
            shared_lease: top_group.map(Self::lease_on_groups),
            in_bucket: None,
        }
    }

    /// The same site in `bucket`, for a format with this `upkeep`.
    pub(crate) fn within(self, bucket: SharedBucket, upkeep: Upkeep) -> Self {
        let place = self.place.clone();
        let part = self.hidden(PART);
        let in_bucket =
            BucketSite { bucket, upkeep, place, part, tenure: None, is_tidy: Arc::default() };
        Self { in_bucket: Some(in_bucket), ..self }
    }

    /// What it has besides if it is in a bucket.
    pub(crate) fn in_bucket(&self) -> Option<&BucketSite> {
        self.in_bucket.as_ref()
    }

    /// A number that changes with the output's content, but not with a rename. Zero if nothing is there.
    pub fn content_stamp(&self) -> Result<u64> {
        self.in_bucket.as_ref().map_or_else(|| Ok(content_stamp(&self.place)), BucketSite::stamp)
    }

    /// The journal that a run has left, if any has.
    pub fn read_journal(&self) -> Result<Option<Box<dyn Read>>> {
        Ok(match &self.in_bucket {
            Some(site) => site
                .bucket
                .get(&self.journal())?
                .map(|(bytes, _)| Box::new(io::Cursor::new(bytes)) as _),
            None => File::open(self.journal()).ok().map(|file| Box::new(file) as _),
        })
    }

    /// The hidden folder for what is built aside.
    pub(crate) fn part(&self) -> PathBuf {
        self.hidden(PART)
    }

    /// The lock on the metadata of `top_group` and of the groups below it.
    pub(crate) fn lease_on_groups(top_group: &Path) -> PathBuf {
        Self::beside(top_group).hidden(GROUPS_LEASE)
    }

    /// The file or the store that the output is in, with no links in its path.
    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// The file or the folder that the result replaces.
    pub fn place(&self) -> &Path {
        &self.place
    }

    pub(super) fn hidden(&self, kind: &str) -> PathBuf {
        let mut path = self.stem.clone();
        path.as_mut_os_string().push(kind);
        path
    }

    /// The journal.
    pub fn journal(&self) -> PathBuf {
        self.hidden(JOURNAL)
    }

    /// The file for a unit's partial sums. None are saved to a bucket.
    pub fn sums(&self) -> Option<PathBuf> {
        self.in_bucket.is_none().then(|| self.hidden(SUMS))
    }

    /// The folder for the parts of shards.
    pub(crate) fn shards(&self) -> PathBuf {
        self.hidden(SHARDS)
    }

    /// Whether `name`, beside the file or the store `root`, is the [folder of shards](Self::shards) of
    /// any array in it.
    pub(crate) fn is_shards_of(root: &Path, name: &str) -> bool {
        let prefix = format!(".{}", root.file_name().unwrap_or_default().display());
        let Some(rest) = name.strip_prefix(&prefix) else { return false };
        let Some(tag) = rest.strip_suffix(&format!("{INFIX}{SHARDS}")) else { return false };
        tag.is_empty() || (tag.len() == ARRAY_TAG_LEN && tag.starts_with('-'))
    }

    /// Opens the spool, with whatever an earlier run left in it. Messages call it `path`.
    pub(crate) fn open_spool(&self, path: &Path) -> io::Result<WorkFile> {
        Ok(WorkFile::new(open_hidden(&self.hidden(SPOOL))?, path))
    }

    /// The length of the spool. It is zero if there is none.
    pub(crate) fn spool_len(&self) -> u64 {
        self.hidden(SPOOL).metadata().map_or(0, |found| found.len())
    }

    /// Throws away the spool, if there is one.
    pub(crate) fn remove_spool(&self) {
        _ = fs::remove_file(self.hidden(SPOOL));
    }
}

/// Opens a hidden file to read and write. A link in its place is not followed.
pub fn open_hidden(path: &Path) -> io::Result<File> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
