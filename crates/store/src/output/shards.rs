//! The hidden folder in which the shards of a job leave their parts.
//!
//! A part is an array of its own, and then a note that it is done; each appears whole or not at
//! all. Each job has its own folder, so the parts of two jobs are never mixed.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::bytes::{Folder, SharedBucket, SharedFolder};
use crate::formats::Format;
use crate::{Claim, Location, Site, folder_of, followed};

/// What the name of a shard's note ends in.
const NOTE_SUFFIX: &str = ".done";

/// The parts of one job.
pub struct Shards {
    /// The folder, which is reached as the output is.
    location: Location,
    storage: SharedFolder,
    bucket: Option<SharedBucket>,
    /// How many shards there are.
    pub count: usize,
}

/// The names in the folder at `path`. A local one that is missing, or cannot be read, has none.
fn entries(storage: &dyn Folder, path: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    let listed = storage.list(path, &mut |name, _| {
        names.insert(name.to_owned());
        Ok(())
    });
    if storage.bucket().is_some() {
        listed?;
    }
    Ok(names)
}

impl Shards {
    /// The most shards of a job.
    pub const MAX_COUNT: usize = 1 << 16;

    /// Those of the job with the hash `job`, whose result goes to `output`, which is at `site`.
    pub fn of(output: &Location, site: &Site, job: u64, count: usize) -> Result<Self> {
        Self::in_folder(output, site.shards().join(format!("{job:016x}-of-{count}")), count)
    }

    fn in_folder(output: &Location, path: PathBuf, count: usize) -> Result<Self> {
        let storage = output.folder()?;
        Ok(Self { location: output.at(path, None), bucket: storage.bucket(), storage, count })
    }

    /// The jobs that have begun on an array in the file at `location`, and are not finished.
    pub fn unfinished(location: &Location) -> Result<Vec<Self>> {
        let storage = location.folder()?;
        let root = followed(&location.path);
        let mut jobs = Vec::new();
        for name in entries(&*storage, folder_of(&root))?
            .iter()
            .filter(|name| Site::is_shards_of(&root, name))
        {
            let all = root.with_file_name(name);
            for job in entries(&*storage, &all)? {
                let count = job.split_once("-of-").and_then(|(_, count)| count.parse().ok());
                if let Some(count) = count.filter(|&count| count <= Self::MAX_COUNT) {
                    jobs.push(Self::in_folder(location, all.join(job), count)?);
                }
            }
        }
        Ok(jobs)
    }

    fn folder(&self) -> &Path {
        &self.location.path
    }

    /// Makes the folder. Returns whether another job on the same output has one too.
    pub fn begin(&self) -> Result<bool> {
        let parent = folder_of(self.folder());
        if self.bucket.is_none() {
            crate::check_space(folder_of(parent), 0.0, "the result")?;
            fs::create_dir_all(self.folder())
                .map_err(|cause| Error::io(ErrorKind::Output, "make", self.folder(), &cause))?;
        }
        Ok(entries(&*self.storage, parent)?.iter().any(|name| !self.folder().ends_with(name)))
    }

    /// Where the part of a shard goes.
    pub fn part(&self, shard: usize) -> Location {
        let extension = Format::for_parts().extensions[0];
        self.location.at(self.folder().join(format!("{shard}.{extension}")), None)
    }

    fn note_path(&self, shard: usize) -> PathBuf {
        self.folder().join(format!("{shard}{NOTE_SUFFIX}"))
    }

    /// Marks a shard as done, with `note`.
    pub fn finish(&self, shard: usize, note: &[u8]) -> Result<()> {
        let path = self.note_path(shard);
        if let Some(bucket) = &self.bucket {
            return bucket.replace(&path, note);
        }
        let draft = self.folder().join(format!(".{shard}-{:x}", fastrand::u64(..)));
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
        self.storage
            .remove(&path)
            .map_err(|cause| Error::io(ErrorKind::Io, "remove", &path, &cause))
    }

    /// The note of a shard that is done.
    pub fn note(&self, shard: usize) -> Result<Option<Vec<u8>>> {
        let path = self.note_path(shard);
        match &self.bucket {
            Some(bucket) => Ok(bucket.get(&path)?.map(|(note, _)| note)),
            None => Ok(fs::read(path).ok()),
        }
    }

    /// The shards that are not done.
    pub fn missing(&self) -> Result<Vec<usize>> {
        let shards = 0..self.count;
        if self.bucket.is_some() {
            let names = entries(&*self.storage, self.folder())?;
            return Ok(shards
                .filter(|shard| !names.contains(&format!("{shard}{NOTE_SUFFIX}")))
                .collect());
        }
        // Not by a listing, which NFS may answer from its cache.
        Ok(shards.filter(|&shard| fs::File::open(self.note_path(shard)).is_err()).collect())
    }

    /// The right to compute a shard. It is held until the note is there, so that a part that is done
    /// is never replaced under the shard that merges.
    pub fn claim(&self, shard: usize) -> Result<Claim> {
        // Nothing is ever written there: only the claim on the name counts.
        Claim::take(&self.location.at(self.folder().join(format!("turn-{shard}.npy")), None))
    }

    /// Removes this job's parts, and `with_others` those of any other job on the output. None is ever seen to
    /// be done with some of its chunks gone.
    pub fn clear(&self, with_others: bool) -> Result<()> {
        let all = folder_of(self.folder());
        let cleared = if with_others { all } else { self.folder() };
        if let Some(bucket) = &self.bucket {
            bucket.remove_below(cleared, &|key| key.ends_with(NOTE_SUFFIX))?;
            // Then what makes each an array, or a journal of one, and only then the chunks.
            bucket
                .remove_below(cleared, &|key| !key.ends_with(|last: char| last.is_ascii_digit()))?;
            return bucket.remove_below(cleared, &|_| true);
        }
        let gone = all.with_extension(format!("einstream-gone-{:x}", fastrand::u64(..)));
        _ = fs::rename(cleared, &gone).and_then(|()| fs::remove_dir_all(&gone));
        _ = fs::remove_dir(all);
        Ok(())
    }
}
