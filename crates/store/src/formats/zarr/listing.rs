//! Which of an array's files exist. A file that is absent stands for the fill value, so a file that
//! is there under another name than the metadata says must not be passed over.

use std::ops::Range;
use std::path::Path;

use einstream_tensor::{Dims, Error, Layout, Result};

use super::metadata::Metadata;
use super::store::{Store, child_key};
use crate::bytes::{ENTRIES_PER_BATCH, Folder, Kind, Walkers};

/// The files of an array.
#[derive(Default)]
pub struct Listing {
    /// Their numbers in the row-major grid, in sorted runs.
    runs: Vec<Range<usize>>,
    /// The length of the longest that a zip archive has compressed.
    pub longest_deflated: usize,
}

struct Walk<'a> {
    metadata: &'a Metadata,
    grid: &'a Layout,
    listing: Listing,
}

/// The numbers in a name that looks like a chunk's key, or like its beginning, in any spelling.
pub fn position_in(key: &str) -> Option<Dims<usize>> {
    let mut parts = key.split(['.', '/']).peekable();
    parts.next_if_eq(&"c");
    let number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse());
    parts.map(|part| number(part)?.ok()).collect()
}

/// The number in `grid` of the file `key`, unless that is no chunk of the array.
pub fn file_number(metadata: &Metadata, grid: &Layout, key: &str) -> Result<Option<usize>> {
    let Some(mut position) = position_in(key) else { return Ok(None) };
    position.resize(grid.shape.len(), 0);
    if metadata.key(&position) != key {
        return Err(Error::input(format!(
            "it has a chunk file '{key}', but its metadata calls for names like '{}'; mend the dimension_separator or the chunk_key_encoding there",
            metadata.key(&position)
        )));
    }
    // An array that has shrunk may keep chunks outside its shape.
    let is_within = position.iter().zip(&grid.shape).all(|(at, count)| at < count);
    Ok(is_within.then(|| grid.position(&position)))
}

impl Walk<'_> {
    /// Notes the file `key`, unless it is no chunk.
    fn add(&mut self, key: &str) -> Result<()> {
        let number = file_number(self.metadata, self.grid, key)?;
        self.listing.runs.extend(number.map(|number| number..number + 1));
        Ok(())
    }

    /// Notes the files at `path`, whose keys start with `prefix`.
    fn add_folder(
        &mut self,
        folder: &dyn Folder,
        path: &Path,
        prefix: &str,
        walkers: &mut Walkers,
    ) -> Result<()> {
        let mut inner_names = Vec::new();
        folder.list(path, &mut |name, kind| {
            let key = format!("{prefix}{name}");
            let Some(position) = position_in(&key) else { return Ok(()) };
            // No key is deeper than this, which also stops links that run in a circle.
            if kind != Kind::Folder || position.len() > self.grid.shape.len() {
                return self.add(&key);
            }
            inner_names.push(name.to_owned());
            if inner_names.len() < ENTRIES_PER_BATCH {
                return Ok(());
            }
            self.add_folders(folder, path, prefix, &std::mem::take(&mut inner_names), walkers)
        })?;
        self.add_folders(folder, path, prefix, &inner_names, walkers)
    }

    /// The same for the folders at `path` that have these `names`.
    fn add_folders(
        &mut self,
        folder: &dyn Folder,
        path: &Path,
        prefix: &str,
        names: &[String],
        walkers: &mut Walkers,
    ) -> Result<()> {
        let found = walkers.visit_all(names, |name, walkers| -> Result<Listing> {
            let mut inner = Walk { listing: Listing::default(), ..*self };
            inner.add_folder(folder, &path.join(name), &format!("{prefix}{name}/"), walkers)?;
            Ok(inner.listing)
        });
        for listing in found {
            self.listing.runs.append(&mut listing?.runs);
        }
        Ok(())
    }
}

impl Listing {
    /// The files of the array `key`, which has this `grid` of them.
    pub fn read(store: &Store, key: &str, metadata: &Metadata, grid: &Layout) -> Result<Self> {
        let mut walk = Walk { metadata, grid, listing: Self::default() };
        match store {
            Store::Folder { folder, root } => {
                walk.add_folder(&**folder, &root.join(key), "", &mut Walkers::new())?;
            }
            Store::Zip { archive, root } => {
                for (rest, member) in archive.under(&format!("{root}{}", child_key(key, ""))) {
                    if member.plain_start().is_none() && position_in(rest).is_some() {
                        let len = member.len.min(u32::MAX.into()) as usize;
                        walk.listing.longest_deflated = walk.listing.longest_deflated.max(len);
                    }
                    walk.add(rest)?;
                }
            }
        }
        let Self { runs, longest_deflated } = walk.listing;
        Ok(Self { longest_deflated, ..Self::of(runs.into_iter()) })
    }

    /// The files with the numbers in `runs`.
    pub fn of(runs: impl Iterator<Item = Range<usize>>) -> Self {
        let mut runs: Vec<Range<usize>> = runs.collect();
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
        runs.shrink_to_fit();
        Self { runs, longest_deflated: 0 }
    }

    pub fn count(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.runs[..])
    }

    /// Whether any file from the number `first` to `last` exists.
    pub fn has_any(&self, first: usize, last: usize) -> bool {
        let next = self.runs.get(self.runs.partition_point(|run| run.end <= first));
        next.is_some_and(|run| run.start <= last)
    }
}
