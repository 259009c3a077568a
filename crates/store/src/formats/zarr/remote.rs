//! Reading an array on a server, where each file is a request.
//!
//! The files of a box are asked for together. An array of modest size is listed when it is opened, which tells
//! which files exist and the version of each. A vast one, or one whose server cannot list, is not: any file may
//! then exist, and is absent only if the server says so.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Layout, Region, Result, ViewMut};

use super::listing::{Listing, file_number};
use super::metadata::Metadata;
use super::read::Array;
use super::store::{ARRAY_FILES, UNFINISHED};
use crate::bytes::{
    Caller, Expected, Listed, Origin, Portion, Refusals, RemoteWitness, SharedBucket, SharedObject,
    changed_error, fingerprint, inquire,
};
use crate::formats::boxes::ChunkPart;

/// An array is listed if it may have at most so many files. The pages of a listing come one after another.
const MAX_LISTED_FILES: usize = 10_000;

/// Any other is listed only if all its files are on the first page, which has so many.
const PAGE_LEN: usize = 1000;

/// Of an array that is not listed, the versions of so many files are remembered.
const MAX_SEEN_FILES: usize = 1 << 14;

/// What remembering one file takes.
pub const BYTES_PER_FILE: usize = 32;

/// The indexes of the shards that were read last take at most this much, unless one alone is larger.
const KEPT_INDEX_BYTES: usize = 256 << 10;

/// What an open shard takes besides its index.
const OPEN_SHARD_BYTES: usize = 1024;

/// So many files of a box are worked out at a time.
const BATCH_LEN: usize = 1024;

/// What is known of an array's files, by their numbers in the grid.
enum Known {
    /// Those that exist, each with the stamp of its version.
    Listed(BTreeMap<usize, u64>),
    /// Those that were read, each with its stamp unless it was absent.
    Seen(Mutex<BTreeMap<usize, Option<u64>>>),
    /// Those that exist of an array that this run is writing.
    Written(Mutex<BTreeSet<usize>>),
}

/// The files of an array in a bucket.
pub struct RemoteFiles {
    bucket: SharedBucket,
    folder: PathBuf,
    known: Known,
    /// The shards that were read last, each with its index. The newest is at the back.
    open_shards: Mutex<VecDeque<(usize, SharedObject)>>,
    /// The files that have been asked for ahead of their reads.
    expected: Mutex<HashMap<(usize, Portion), Expected>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a file adds to the stamp of its array. Stamps are sums, since a listing may come in any order.
pub fn share_of_stamp(key: &str, stamp: u64) -> u64 {
    fingerprint(&(key, stamp))
}

/// The stamp of the metadata of the array in `folder`.
fn metadata_stamp(bucket: &SharedBucket, folder: &Path, metadata: &Metadata) -> Result<u64> {
    let names = metadata.version.array_files();
    let paths: Vec<PathBuf> = names.iter().map(|name| folder.join(name)).collect();
    inquire(&**bucket, Refusals::Explain, || {
        bucket.look_ahead(&paths, &[]);
        let mut stamp = 0u64;
        for (name, path) in names.iter().zip(&paths) {
            if let Ok(file) = bucket.open(path) {
                stamp = stamp.wrapping_add(share_of_stamp(name, file.version().stamp));
            }
        }
        Ok(stamp)
    })
}

/// What a listing shows of an array.
#[derive(Default)]
struct Survey {
    metadata_stamp: u64,
    chunks_stamp: u64,
    files: BTreeMap<usize, u64>,
    /// The error for a file that is named as a chunk, but not as the metadata says.
    misnamed: Option<einstream_tensor::Error>,
    /// Whether a run is replacing the array. Its new chunks are then there under such names.
    is_being_replaced: bool,
}

impl Survey {
    /// `None` if the array is not listed.
    fn of(
        bucket: &SharedBucket,
        folder: &Path,
        metadata: &Metadata,
        grid: &Layout,
        limit: usize,
    ) -> Result<Option<Self>> {
        let mut survey = Self::default();
        let is_complete = bucket.inventory(folder, limit, &mut |Listed { key, len, stamp }| {
            survey.is_being_replaced |= key == UNFINISHED;
            if metadata.version.array_files().contains(&key) {
                survey.metadata_stamp =
                    survey.metadata_stamp.wrapping_add(share_of_stamp(key, stamp));
            }
            match file_number(metadata, grid, key) {
                Ok(Some(number)) => {
                    survey.chunks_stamp =
                        survey.chunks_stamp.wrapping_add(share_of_stamp(key, stamp));
                    survey.files.insert(number, stamp);
                }
                // Some programs leave an empty object for each folder.
                Err(error) if len > 0 => survey.misnamed = Some(error),
                _ => {}
            }
            Ok(())
        })?;
        Ok(is_complete.then_some(survey))
    }

    fn stamp(&self) -> u64 {
        self.metadata_stamp.wrapping_add(self.chunks_stamp)
    }
}

impl RemoteFiles {
    fn new(bucket: &SharedBucket, folder: &Path, known: Known) -> Self {
        Self {
            bucket: Arc::clone(bucket),
            folder: folder.into(),
            known,
            open_shards: Mutex::default(),
            expected: Mutex::default(),
        }
    }

    /// The files of the array in `folder`, whose `metadata` has just been read, and what tells later whether it
    /// has changed.
    pub fn open(
        bucket: &SharedBucket,
        folder: &Path,
        metadata: &Metadata,
        grid: &Layout,
    ) -> Result<(Self, Origin)> {
        let stamp_as_read = metadata_stamp(bucket, folder, metadata)?;
        let may_be_vast = grid.shape.iter().product::<usize>() > MAX_LISTED_FILES;
        // The new chunks of a run that replaces it count too.
        let limit = if may_be_vast { PAGE_LEN } else { 3 * MAX_LISTED_FILES };
        let survey = Survey::of(bucket, folder, metadata, grid, limit)?;
        let is_listed = survey.is_some();
        let present_stamp = {
            let bucket = Arc::clone(bucket);
            let folder = folder.to_owned();
            let metadata = metadata.clone();
            let grid = grid.clone();
            move || {
                if !is_listed {
                    return metadata_stamp(&bucket, &folder, &metadata).map(Some);
                }
                let survey = Survey::of(&bucket, &folder, &metadata, &grid, usize::MAX)?;
                Ok(survey.map(|survey| survey.stamp()))
            }
        };
        let Some(survey) = survey else {
            let files = Self::new(bucket, folder, Known::Seen(Mutex::default()));
            return Ok((files, RemoteWitness::origin(folder, stamp_as_read, present_stamp)));
        };
        if survey.metadata_stamp != stamp_as_read {
            return Err(changed_error(folder));
        }
        let origin = RemoteWitness::origin(folder, survey.stamp(), present_stamp);
        match survey.misnamed {
            Some(error) if !survey.is_being_replaced => Err(error),
            _ => Ok((Self::new(bucket, folder, Known::Listed(survey.files)), origin)),
        }
    }

    /// The files of an array that is being written to `folder`. If that `resumes`, some may be there.
    pub fn written(
        bucket: &SharedBucket,
        folder: &Path,
        metadata: &Metadata,
        grid: &Layout,
        resumes: bool,
    ) -> Result<Self> {
        let mut numbers = BTreeSet::new();
        if resumes {
            bucket.walk(folder, &mut |listed| {
                numbers.extend(file_number(metadata, grid, listed.key).ok().flatten());
                Ok(())
            })?;
        }
        Ok(Self::new(bucket, folder, Known::Written(Mutex::new(numbers))))
    }

    /// Notes whether a file of an array that is being written `exists` now. Returns whether it did before.
    pub fn note_written(&self, number: usize, exists: bool) -> bool {
        let Known::Written(numbers) = &self.known else { return true };
        if exists { !locked(numbers).insert(number) } else { locked(numbers).remove(&number) }
    }

    /// Which of the array's `count` files may exist.
    pub fn listing(&self, count: usize) -> Listing {
        match &self.known {
            Known::Listed(files) => Listing::of(files.keys().map(|&number| number..number + 1)),
            Known::Seen(_) | Known::Written(_) => Listing::of(std::iter::once(0..count)),
        }
    }

    /// Whether it is known which files exist.
    pub fn is_listed(&self) -> bool {
        matches!(self.known, Known::Listed(_))
    }

    /// The memory that it may come to take, for an array of `count` files.
    pub fn bytes(&self, metadata: &Metadata, count: usize) -> usize {
        let files = match &self.known {
            Known::Listed(files) => files.len(),
            Known::Seen(_) => count.min(MAX_SEEN_FILES),
            Known::Written(_) => count,
        };
        let shard_bytes = metadata.shard_index_bytes() + OPEN_SHARD_BYTES;
        let open_shards =
            if metadata.shards.is_some() { kept_shards(metadata).min(count) } else { 0 };
        files.saturating_mul(BYTES_PER_FILE).saturating_add(open_shards * shard_bytes)
    }

    /// Forgets what a run has read, so that the next may see later versions of files that are not listed.
    pub fn rest(&self) {
        locked(&self.open_shards).clear();
        locked(&self.expected).clear();
        if let Known::Seen(seen) = &self.known {
            locked(seen).clear();
        }
    }

    pub fn may_have(&self, number: usize) -> bool {
        match &self.known {
            Known::Listed(files) => files.contains_key(&number),
            Known::Seen(_) => true,
            Known::Written(numbers) => locked(numbers).contains(&number),
        }
    }

    /// Whether a file that has this `stamp`, or is absent, is as it was known.
    fn is_as_known(&self, number: usize, stamp: Option<u64>) -> bool {
        match &self.known {
            Known::Listed(files) => files.get(&number).copied() == stamp,
            Known::Seen(seen) => {
                let mut seen = locked(seen);
                if seen.len() >= MAX_SEEN_FILES && !seen.contains_key(&number) {
                    return true;
                }
                *seen.entry(number).or_insert(stamp) == stamp
            }
            Known::Written(_) => stamp.is_some(),
        }
    }

    fn open_shard(&self, number: usize) -> Option<SharedObject> {
        let open_shards = locked(&self.open_shards);
        open_shards.iter().find(|(known, _)| *known == number).map(|(_, shard)| Arc::clone(shard))
    }

    fn keep_open(&self, metadata: &Metadata, number: usize, shard: &SharedObject) {
        if matches!(self.known, Known::Written(_)) {
            return;
        }
        let mut open_shards = locked(&self.open_shards);
        if open_shards.len() >= kept_shards(metadata) {
            open_shards.pop_front();
        }
        open_shards.push_back((number, Arc::clone(shard)));
    }

    /// Asks for the files of `region`, as far as there is room. Returns whether there was for all.
    pub fn expect(&self, array: &Array, region: &Region) -> bool {
        let metadata = &array.metadata;
        for part in ChunkPart::all(region, &array.file_shape) {
            let number = array.grid.position(&part.position);
            if !self.may_have(number) || self.open_shard(number).is_some() {
                continue;
            }
            if let Entry::Vacant(entry) =
                locked(&self.expected).entry((number, first_portion(metadata, &part)))
            {
                let path = self.folder.join(metadata.key(&part.position));
                let Some(expected) = self.bucket.expect(path, &entry.key().1) else { return false };
                entry.insert(expected);
            }
        }
        true
    }

    /// An error unless `file`, which has just come for `part`, is as it was known. A shard is kept open.
    fn take_note(
        &self,
        array: &Array,
        part: &ChunkPart,
        file: Option<&SharedObject>,
    ) -> Result<()> {
        let metadata = &array.metadata;
        let number = array.grid.position(&part.position);
        if !self.is_as_known(number, file.map(|file| file.version().stamp)) {
            return Err(changed_error(&self.folder.join(metadata.key(&part.position))));
        }
        let is_index = metadata.shards.is_some()
            && !matches!(first_portion(metadata, part), Portion::Whole(_));
        if let Some(shard) = file.filter(|_| is_index) {
            self.keep_open(metadata, number, shard);
        }
        Ok(())
    }

    /// Reads `region` of `array`, whose files these are.
    pub fn read(
        &self,
        array: &Array,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let metadata = &array.metadata;
        let path_of = |part: &ChunkPart| self.folder.join(metadata.key(&part.position));
        let mut bytes_read = 0;
        let mut copy = |part: &ChunkPart, file: Option<SharedObject>| {
            let mut into = into.slice(&part.region.relative_to(region));
            match file {
                Some(file) => bytes_read += array.read_object(file, part, &mut into, workspace)?,
                None => into.fill(&metadata.fill),
            }
            Ok(())
        };
        let mut parts = ChunkPart::all(region, &array.file_shape).peekable();
        while parts.peek().is_some() {
            let mut wanted = Vec::new();
            for part in parts.by_ref().take(BATCH_LEN) {
                let number = array.grid.position(&part.position);
                let expected =
                    locked(&self.expected).remove(&(number, first_portion(metadata, &part)));
                if let Some(expected) = expected {
                    let file = expected()?;
                    self.take_note(array, &part, file.as_ref())?;
                    copy(&part, file)?;
                    continue;
                }
                match self.open_shard(number) {
                    None if self.may_have(number) => wanted.push(part),
                    file => copy(&part, file)?,
                }
            }
            let mut requests =
                wanted.iter().map(|part| (path_of(part), first_portion(metadata, part)));
            let mut answered = wanted.iter();
            self.bucket.open_many(&mut requests, &mut |file| {
                let part = answered.next().expect("each answer is to a request");
                self.take_note(array, part, file.as_ref())?;
                copy(part, file)
            })?;
        }
        Ok(bytes_read)
    }
}

fn kept_shards(metadata: &Metadata) -> usize {
    (KEPT_INDEX_BYTES / (metadata.shard_index_bytes() + OPEN_SHARD_BYTES)).max(1)
}

/// What to fetch first of the file that has `part`.
fn first_portion(metadata: &Metadata, part: &ChunkPart) -> Portion {
    let longest = metadata.longest_file_bytes() as u64;
    let is_small = longest <= Caller::current().window.request_bytes() as u64;
    if is_small && part.fills_chunk(&metadata.shape) {
        return Portion::Whole(longest);
    }
    let index_len = metadata.shard_index_bytes() as u64;
    match &metadata.shards {
        Some(shards) if shards.is_index_first => Portion::Range(0..index_len),
        Some(_) => Portion::Last(index_len),
        None if metadata.codecs.is_plain() => {
            let layout = part.layout_in(&metadata.chunk);
            let start = layout.offset as u64;
            Portion::Range(start..start + layout.reach().unwrap_or_default().len() as u64)
        }
        None => Portion::Whole(longest),
    }
}

/// The files that may be metadata of a node in `folder`.
pub fn metadata_paths(folder: &Path) -> impl Iterator<Item = PathBuf> {
    ARRAY_FILES.iter().chain(&[".zgroup"]).map(|name| folder.join(name))
}
