//! Writing an array in a bucket, where nothing can be renamed.
//!
//! An array is its metadata: chunks without that are nothing to a reader. So new chunks go straight to their
//! places, and one put of the metadata makes them the array.
//!
//! That works for replacing an array too, because Zarr has two ways to spell a chunk's name. If the old array's
//! chunks are `c/0/0`, the new one's are `c.0.0`, and the other way round. They lie side by side until the put,
//! and the old ones are removed after it:
//!
//! ```text
//! before   zarr.json (old)   c/0/0  c/0/1
//! during   zarr.json (old)   c/0/0  c/0/1  c.0.0  c.0.1  .einstream-unfinished
//! after    zarr.json (new)                 c.0.0  c.0.1
//! ```
//!
//! While the marker is there, whatever is named as a chunk but is none of the present array's may be removed.
//!
//! A scalar, and a vector in version 2, have only one spelling. Their chunks are built aside, and copied into
//! place while the array has no metadata, and so is absent.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Region, Result, View, ViewMut};

use super::chunks::{ChunkWriter, describe};
use super::consolidated::{Consolidation, groups_above};
use super::draft::{Draft, check_place};
use super::listing::position_in;
use super::metadata::{Metadata, Node};
use super::read::Array;
use super::remote::{BYTES_PER_FILE, RemoteFiles, metadata_paths, share_of_stamp};
use super::store::{METADATA_FILES, Store, UNFINISHED};
use super::write::missing_groups;
use super::{folder_at, has_metadata};
use crate::bytes::{Change, Listed, Refusals, SharedBucket, SharedFolder, fingerprint, inquire};
use crate::commit::{BucketLease, BucketSite, Replaceable, Upkeep, changed_by_another};
use crate::formats::OutputArray;
use crate::formats::json::read_bytes;
use crate::{Built, Seal, Sink, Site};

/// No more files than this are charged to the budget: an array with more is mostly zeros.
const MAX_CHARGED_FILES: usize = 1 << 20;

pub const UPKEEP: Upkeep = Upkeep {
    stamp: |bucket, place| match Present::at(bucket, place)? {
        Present::Nothing => Ok(0),
        Present::Unknown => Ok(1),
        Present::Array { metadata, files } => stamp(bucket, place, &metadata, &files),
    },
    has_leavings: |bucket, place| Ok(bucket.mark(&place.join(UNFINISHED))?.is_some()),
    remove_leavings,
};

/// The name and the text of each of an array's files of metadata, the one that makes it an array first.
type MetadataFiles = Vec<(&'static str, Vec<u8>)>;

/// What is in an array's place.
enum Present {
    Nothing,
    /// Metadata that einstream cannot follow.
    Unknown,
    Array {
        metadata: Box<Metadata>,
        files: MetadataFiles,
    },
}

impl Present {
    fn at(bucket: &SharedBucket, place: &Path) -> Result<Self> {
        let folder: SharedFolder = bucket.clone();
        inquire(&*folder, Refusals::Fail, || {
            bucket.look_ahead(&Vec::from_iter(metadata_paths(place)), &[]);
            if !has_metadata(&*folder, place) {
                return Ok(Self::Nothing);
            }
            let node = Node::read(&Store::in_folder(&folder, place), "");
            let Ok(metadata) = node.and_then(|node| Metadata::of(&node)) else {
                return Ok(Self::Unknown);
            };
            let mut files = Vec::new();
            for &name in metadata.version.array_files() {
                if folder.has_object(&place.join(name)) {
                    files.push((name, read_bytes(&*folder, &place.join(name))?));
                }
            }
            Ok(Self::Array { metadata: Box::new(metadata), files })
        })
    }
}

/// The stamp of an array with this metadata and the chunks that are in `place`.
fn stamp(
    bucket: &SharedBucket,
    place: &Path,
    metadata: &Metadata,
    files: &MetadataFiles,
) -> Result<u64> {
    let mut sum = fingerprint(files);
    bucket.walk(place, &mut |Listed { key, stamp, .. }| {
        if metadata.names_file(key) {
            sum = sum.wrapping_add(share_of_stamp(key, stamp));
        }
        Ok(())
    })?;
    Ok(sum)
}

fn remove_leavings(bucket: &SharedBucket, place: &Path) -> Result<()> {
    let present = Present::at(bucket, place)?;
    bucket.remove_below(place, &|key| match &present {
        Present::Nothing => position_in(key).is_some(),
        Present::Unknown => false,
        Present::Array { metadata, .. } => position_in(key).is_some() && !metadata.names_file(key),
    })?;
    bucket.remove_many(&[place.join(UNFINISHED)])
}

/// Has the chunks of `draft` spelled as those of the array in its place are not. Returns whether they can then be
/// written beside those.
pub fn spell_apart(draft: &mut Draft, bucket: &SharedBucket, output: &OutputArray) -> Result<bool> {
    let old = match Present::at(bucket, &folder_at(&output.location)?)? {
        Present::Nothing => return Ok(true),
        Present::Array { metadata, .. } if metadata.version == draft.metadata.version => metadata,
        Present::Array { .. } | Present::Unknown => return Ok(false),
    };
    let first_key = |metadata: &Metadata| metadata.key(&vec![0; metadata.shape.len()]);
    let mut other = draft.clone();
    other.set_separator(if old.separator == '/' { '.' } else { '/' })?;
    if first_key(&other.metadata) != first_key(&old) {
        *draft = other;
        return Ok(true);
    }
    if output.options.updates {
        return Err(Error::request(format!(
            "cannot add to {} in a bucket: a scalar, or a vector in Zarr 2, would be lost if the run were killed; write the sum to another array",
            output.location
        )));
    }
    Ok(false)
}

/// What writing an array of this `metadata` to `bucket` is like.
pub fn describe_in(bucket: &SharedBucket, metadata: &Metadata) -> ArrayInfo {
    let files = Region::whole(&metadata.shape).cells(&metadata.file_shape()).len();
    let info = describe(metadata);
    ArrayInfo {
        link: Some(bucket.link()),
        index_bytes: BYTES_PER_FILE * files.min(MAX_CHARGED_FILES),
        // A chunk that is sent is a copy.
        workspace_bytes: info.workspace_bytes.saturating_add(metadata.chunk_bytes()),
        ..info
    }
}

struct BucketSink {
    writer: ChunkWriter,
    info: ArrayInfo,
    site: BucketSite,
    output: OutputArray,
    /// The array's folder.
    place: PathBuf,
    files: MetadataFiles,
    /// Those of the array that was in its place at the start, if one was.
    old_files: MetadataFiles,
}

pub fn begin(output: &OutputArray, site: &BucketSite, resumes: bool) -> Result<Box<dyn Sink>> {
    let bucket = &site.bucket;
    let place = folder_at(&output.location)?;
    let mut draft = Draft::new(output)?;
    let root = if spell_apart(&mut draft, bucket, output)? { &place } else { &site.part };
    let old_files = metadata_files(bucket, &place)?;
    site.before_writing()?;
    bucket.replace(&place.join(UNFINISHED), b"")?;

    let Draft { metadata, files } = draft;
    let info = describe_in(bucket, &metadata);
    let mut array = Array::new(Store::in_folder(&output.folder, root), String::new(), metadata);
    array.remote = Some(RemoteFiles::written(bucket, root, &array.metadata, &array.grid, resumes)?);
    let writer = ChunkWriter::new(array, root, output);
    Ok(Box::new(BucketSink {
        writer,
        info,
        site: site.clone(),
        output: output.clone(),
        place,
        files,
        old_files,
    }))
}

/// The metadata of the array in `place`, as far as einstream can follow it.
fn metadata_files(bucket: &SharedBucket, place: &Path) -> Result<MetadataFiles> {
    Ok(match Present::at(bucket, place)? {
        Present::Array { files, .. } => files,
        Present::Nothing | Present::Unknown => Vec::new(),
    })
}

impl BucketSink {
    /// Notes whether the file at `position` `exists` now. Returns whether it did before.
    fn note_file(&self, position: &[usize], exists: bool) -> bool {
        let array = &self.writer.array;
        array
            .remote
            .as_ref()
            .is_some_and(|files| files.note_written(array.grid.position(position), exists))
    }

    /// Takes the old array away, and copies the chunks that were built aside into its place.
    fn move_chunks_in(&self) -> Result<()> {
        let BucketSite { bucket, part, .. } = &self.site;
        bucket.remove_many(&METADATA_FILES.map(|name| self.place.join(name)))?;
        bucket.remove_below(&self.place, &|key| position_in(key).is_some() || key == ".zattrs")?;
        bucket.change_many(&mut |start| {
            bucket.walk(part, &mut |Listed { key, .. }| {
                start(Change::Copy(part.join(key), self.place.join(key)))
            })
        })
    }

    /// Makes the chunks the array.
    fn put_metadata(&self, seal: Seal<'_>) -> Result<()> {
        let bucket = &self.site.bucket;
        let [(name, text), attributes @ ..] = &self.files[..] else {
            unreachable!("an array has metadata")
        };
        let path = self.place.join(name);
        let is_aside = self.writer.root != self.place;
        if is_aside {
            self.site.before_writing()?;
            self.move_chunks_in()?;
        }
        seal(Built::Stamped(stamp(
            bucket,
            &self.place,
            &self.writer.array.metadata,
            &self.files,
        )?))?;
        // Version 2 has a second file. Old numbers must not be read with its new scale, so the old array goes first.
        if is_aside || self.old_files.get(1..) != Some(attributes) {
            for (name, text) in attributes {
                bucket.remove_many(std::slice::from_ref(&path))?;
                bucket.replace(&self.place.join(name), text)?;
            }
        }
        bucket.replace(&path, text)
    }
}

impl Sink for BucketSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.writer.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut bytes_written = 0;
        let mut emptied = Vec::new();
        self.site.bucket.change_many(&mut |start| {
            bytes_written =
                self.writer.write(region, data, workspace, &mut |position, bytes| {
                    self.site.before_writing()?;
                    let path = self.writer.path_of(position);
                    let existed = self.note_file(position, bytes.is_some());
                    match bytes {
                        Some(bytes) => start(Change::Put(path, &bytes))?,
                        None if existed => emptied.push(path),
                        None => {}
                    }
                    Ok(())
                })?;
            Ok(())
        })?;
        self.site.bucket.remove_many(&emptied)?;
        Ok(bytes_written)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.writer.read_back(region, into, workspace)
    }

    /// The server copies the chunks, so none passes through this machine.
    fn adopt(&self, array: &Path, region: &Region) -> Result<()> {
        let bucket = &self.site.bucket;
        let gone = || Error::new(ErrorKind::Io, format!("{} is gone", array.display()));
        let Present::Array { metadata, .. } = Present::at(bucket, array)? else {
            return Err(gone());
        };
        let corner = region.cells(&self.writer.array.file_shape).start;
        bucket.change_many(&mut |start| {
            bucket.walk(array, &mut |Listed { key, .. }| {
                let Some(mut position) = position_in(key).filter(|_| metadata.names_file(key))
                else {
                    return Ok(());
                };
                position.iter_mut().zip(&corner).for_each(|(index, first)| *index += first);
                self.site.before_writing()?;
                start(Change::Copy(array.join(key), self.writer.path_of(&position)))
            })
        })?;
        // An array that was taken away meanwhile must not pass for one of zeros.
        bucket.mark(&array.join("zarr.json"))?.map(drop).ok_or_else(gone)
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let bucket = &self.site.bucket;
        let folder = &*self.output.folder;
        let (groups, missing) = inquire(folder, Refusals::Fail, || {
            check_place(&self.output)?;
            // Another program that replaces an array removes all that is in its folder.
            if metadata_files(bucket, &self.place)? != self.old_files
                || !folder.has_object(&self.place.join(UNFINISHED))
            {
                return Err(changed_by_another(&self.place));
            }
            let missing = missing_groups(&self.output, self.writer.array.metadata.version)?;
            Ok((groups_above(folder, &self.place, &self.output.location.path), missing))
        })?;
        for (path, text) in missing {
            // Another run may make the same group meanwhile.
            bucket.put_if(&path, text.as_bytes(), None)?;
        }
        if let Some(top_group) = groups.last() {
            // Runs on other arrays of the store mend the same consolidated metadata.
            let _turn =
                BucketLease::wait_for(bucket, &Site::lease_on_groups(top_group), top_group)?;
            let copies = inquire(folder, Refusals::Fail, || {
                Consolidation::find(folder, &groups, &|path| {
                    let file = InBucket { bucket: Arc::clone(bucket), path: path.into() };
                    folder.has_object(path).then(|| Box::new(file) as _)
                })
            })?;
            Consolidation::around(&copies, &self.place, || self.put_metadata(seal))?;
        } else {
            self.put_metadata(seal)?;
        }
        // The result is in place. What cannot be removed now is harmless, and the next run removes it.
        _ = self.site.tidy();
        Ok(())
    }
}

/// A group's file in a bucket.
struct InBucket {
    bucket: SharedBucket,
    path: PathBuf,
}

impl Replaceable for InBucket {
    fn remove(&self) -> Result<()> {
        self.bucket.remove_many(std::slice::from_ref(&self.path))
    }

    fn replace(&self, bytes: &[u8]) -> Result<()> {
        self.bucket.replace(&self.path, bytes)
    }
}
