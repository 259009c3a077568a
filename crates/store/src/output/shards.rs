//! The hidden folder in which the shards of a job leave their parts.
//!
//! A part is an array of its own, and then a note that it is done; each appears whole or not at
//! all. Each job has its own folder, so the parts of two jobs are never mixed.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::formats::Format;
use crate::{Claim, Location, Site, folder_of, followed};

/// The parts of one job.
pub struct Shards {
    folder: PathBuf,
    /// How many shards there are.
    pub count: usize,
}

impl Shards {
    /// Those of the job with the hash `job`, whose result goes to `site`.
    pub fn of(site: &Site, job: u64, count: usize) -> Self {
        Self { folder: site.shards().join(format!("{job:016x}-of-{count}")), count }
    }

    /// The jobs that have begun on an array in the file at `path`, and are not finished.
    pub fn unfinished(path: &Path) -> Vec<Self> {
        let root = followed(path);
        let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
        let mut jobs = Vec::new();
        for beside in entries(folder_of(&root)) {
            if Site::is_shards_of(&root, &beside.file_name().to_string_lossy()) {
                jobs.extend(entries(&beside.path()).filter_map(|job| Self::in_folder(job.path())));
            }
        }
        jobs
    }

    /// The job whose folder this is, if it is named as [`of`](Self::of) names one.
    fn in_folder(folder: PathBuf) -> Option<Self> {
        let (_job, count) = folder.file_name()?.to_str()?.split_once("-of-")?;
        let count = count.parse().ok()?;
        (count <= Self::MAX_COUNT).then_some(Self { folder, count })
    }

    /// The most shards of a job.
    pub const MAX_COUNT: usize = 1 << 16;

    /// Makes the folder. Returns whether another job on the same output has one too.
    pub fn begin(&self) -> Result<bool> {
        let parent = folder_of(&self.folder);
        crate::check_space(folder_of(parent), 0.0, "the result")?;
        fs::create_dir_all(&self.folder)
            .map_err(|cause| Error::io(ErrorKind::Output, "make", &self.folder, &cause))?;
        Ok(parent.read_dir().is_ok_and(|entries| entries.count() > 1))
    }

    /// Where the part of a shard goes.
    pub fn part(&self, shard: usize) -> Location {
        let extension = Format::for_parts().extensions[0];
        Location::new(self.folder.join(format!("{shard}.{extension}")), None)
    }

    fn note_path(&self, shard: usize) -> PathBuf {
        self.folder.join(format!("{shard}.done"))
    }

    /// Marks a shard as done, with `note`.
    pub fn finish(&self, shard: usize, note: &[u8]) -> Result<()> {
        let path = self.note_path(shard);
        let draft = self.folder.join(format!(".{shard}-{:x}", fastrand::u64(..)));
        let write = || {
            let mut file = fs::File::create(&draft)?;
            file.write_all(note).and_then(|()| file.sync_all())?;
            drop(file);
            fs::rename(&draft, &path)
        };
        write().map_err(|cause| Error::io(ErrorKind::Io, "write", &path, &cause))
    }

    /// Marks a shard as not done.
    pub fn withdraw(&self, shard: usize) -> Result<()> {
        let path = self.note_path(shard);
        fs::remove_file(&path).map_err(|cause| Error::io(ErrorKind::Io, "remove", &path, &cause))
    }

    /// The note of a shard that is done.
    pub fn note(&self, shard: usize) -> Option<Vec<u8>> {
        fs::read(self.note_path(shard)).ok()
    }

    /// The shards that are not done.
    pub fn missing(&self) -> Vec<usize> {
        (0..self.count).filter(|&shard| fs::File::open(self.note_path(shard)).is_err()).collect()
    }

    /// The right to compute a shard. It is held until the note is there, so that a part that is done
    /// is never replaced under the shard that merges.
    pub fn claim(&self, shard: usize) -> Result<Claim> {
        // Nothing is ever written there: only the claim on the name counts.
        Claim::take(&Location::new(self.folder.join(format!("turn-{shard}.npy")), None))
    }

    /// Removes this job's parts, and `with_others` those of any other job on the output. They go out
    /// of sight at once.
    pub fn clear(&self, with_others: bool) {
        let all = folder_of(&self.folder);
        let gone = all.with_extension(format!("einstream-gone-{:x}", fastrand::u64(..)));
        let cleared = if with_others { all } else { &self.folder };
        _ = fs::rename(cleared, &gone).and_then(|()| fs::remove_dir_all(&gone));
        _ = fs::remove_dir(all);
    }
}
