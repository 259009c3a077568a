//! Reading an array's chunks.

use std::ops::Range;
use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View,
    ViewMut,
};

use super::metadata::Metadata;
use super::{folder_at, is_array, names};
use crate::codec::longest_encoding;
use crate::format::{Opened, which_array};
use crate::raw::RawFile;
use crate::{Location, Source};

pub struct Array {
    folder: PathBuf,
    metadata: Metadata,
    info: ArrayInfo,
    /// The part of the array that one file holds: a chunk or a shard.
    file_shape: Dims<usize>,
    /// The grid of files, as a layout of bytes so that a position in it is a file's number.
    grid: Layout,
    /// The numbers of the files that exist, in sorted runs.
    stored: Vec<Range<usize>>,
}

pub fn open(location: &Location) -> Result<Opened> {
    let folder = folder_at(location)?;
    if !is_array(&folder) {
        return Err(which_array(&location.path, location.name(), &names(&location.path)));
    }
    let metadata = Metadata::read(&folder).map_err(|error| error.within(location))?;
    let filters = metadata
        .codec
        .map(|codec| codec.name())
        .into_iter()
        .chain(metadata.shards.as_ref().map(|_| "sharding"));
    let filters = filters.map(String::from).collect();
    let mut array = Array::new(folder, metadata);
    array.list(&array.folder.clone(), "")?;
    array.stored.sort_unstable_by_key(|run| run.start);
    array
        .stored
        .dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
    array.stored.shrink_to_fit();
    let files = array.grid.shape.iter().product::<usize>();
    let stored_share = if files == 0 {
        1.0
    } else {
        array.stored.iter().map(Range::len).sum::<usize>() as f64 / files as f64
    };
    array.info.index_bytes = size_of_val(&array.stored[..]);
    array.info.set_stored_share(stored_share, &array.metadata.fill);
    Ok(Opened { source: Box::new(array), filters, stored_share, note: None })
}

/// `bytes` without the CRC-32C at their end, if that is right.
fn without_checksum(bytes: &[u8]) -> Option<&[u8]> {
    let (data, checksum) = bytes.split_last_chunk()?;
    (crc32c::crc32c(data) == u32::from_le_bytes(*checksum)).then_some(data)
}

impl Array {
    pub fn new(folder: PathBuf, metadata: Metadata) -> Self {
        let (chunk, bytes) = (&metadata.chunk, metadata.chunk_bytes());
        let per_file = |axis: usize| metadata.shards.as_ref().map_or(1, |shards| shards.grid[axis]);
        let file_shape: Dims<usize> =
            (0..chunk.shape.len()).map(|axis| chunk.shape[axis] * per_file(axis)).collect();
        let grid: Dims<usize> = metadata
            .shape
            .iter()
            .zip(&file_shape)
            .map(|(extent, &file)| extent.div_ceil(file))
            .collect();
        let (medium, workspace_bytes) = match (metadata.codec, metadata.has_checksum) {
            (None, false) => (Medium::Plain, SIEVE_BYTES.min(bytes)),
            (codec, _) => (
                Medium::Coded,
                bytes
                    + longest_encoding(bytes)
                    + codec.map_or(0, |codec| codec.hidden_bytes(bytes)),
            ),
        };
        let info = ArrayInfo {
            order: chunk.order(),
            chunks: Some(chunk.shape.clone()),
            workspace_bytes: workspace_bytes
                + metadata.shards.as_ref().map_or(0, |shards| shards.index_bytes()),
            ..ArrayInfo::new(chunk.dtype, &metadata.shape, medium)
        };
        Self {
            folder,
            info,
            file_shape,
            grid: Layout::row_major(DType::U8, &grid),
            metadata,
            stored: Vec::new(),
        }
    }

    /// Notes the chunk files in `folder`, whose keys start with `prefix`.
    fn list(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        let failed = |cause| Error::io(ErrorKind::Input, "list", folder, &cause);
        for entry in folder.read_dir().map_err(failed)? {
            let entry = entry.map_err(failed)?;
            let key = format!("{prefix}{}", entry.file_name().to_string_lossy());
            let parts = key.split(self.metadata.separator).skip(self.metadata.has_prefix.into());
            let Ok(mut position) =
                parts.map(str::parse).collect::<std::result::Result<Dims<usize>, _>>()
            else {
                continue;
            };
            let rank = self.grid.shape.len();
            // Only folders that begin a key are entered: others may be links that run in a circle.
            let begins_key = self.metadata.separator == '/'
                && position.len() < rank
                && self.metadata.key(&position) == key;
            if begins_key && entry.path().is_dir() {
                self.list(&entry.path(), &format!("{key}/"))?;
                continue;
            }
            position.truncate(rank);
            let is_inside = position.len() == rank
                && position.iter().zip(&self.grid.shape).all(|(at, count)| at < count);
            if is_inside && self.metadata.key(&position) == key {
                let number = self.grid.position(&position);
                self.stored.push(number..number + 1);
            }
        }
        Ok(())
    }

    /// Whether any file exists from the position `first` to `last`, in row-major order.
    fn has_file_between(&self, first: &[usize], last: &[usize]) -> bool {
        let (first, last) = (self.grid.position(first), self.grid.position(last));
        let next = self.stored.get(self.stored.partition_point(|run| run.end <= first));
        next.is_some_and(|run| run.start <= last)
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Reads `region`, which lies within the file at `position`.
    pub fn read_file(
        &self,
        position: &[usize],
        region: &Region,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Metadata { chunk, shards, fill, .. } = &self.metadata;
        let file = RawFile::open(&self.folder.join(self.metadata.key(position)))?;
        let (index, workspace) =
            workspace.split_at_mut(shards.as_ref().map_or(0, |shards| shards.index_bytes()));
        if let Some(shards) = shards {
            file.require(index.len() as u64)?;
            file.read_at(
                if shards.is_index_first { 0 } else { file.len() - index.len() as u64 },
                index,
            )?;
            if shards.index_has_checksum && without_checksum(index).is_none() {
                return Err(Error::input(format!(
                    "{} is damaged: its index fails its checksum",
                    file.path().display()
                )));
            }
        }
        let mut total = index.len() as u64;
        for at in region.cells(&chunk.shape).indices() {
            let cell = Region::cell(&at, &chunk.shape);
            let part = cell.intersect(region);
            let mut into = into.slice(&part.relative_to(region));
            let [offset, len] = shards.as_ref().map_or([0, file.len()], |shards| {
                let number = at
                    .iter()
                    .zip(&shards.grid)
                    .fold(0, |number, (at, count)| number * count + at % count);
                [0, 1].map(|field| u64::from_le_bytes(index.as_chunks().0[2 * number + field]))
            });
            if [offset, len] == [u64::MAX; 2] {
                into.fill(fill);
                continue;
            }
            file.require(offset.saturating_add(len))?;
            total += self.read_chunk(
                &file,
                offset..offset + len,
                chunk.slice(&part.relative_to(&cell)),
                &mut into,
                workspace,
            )?;
            if self.metadata.is_big_endian {
                into.swap_bytes();
            }
        }
        Ok(total)
    }

    /// Copies `layout` of the chunk that is stored at `bytes`.
    fn read_chunk(
        &self,
        file: &RawFile,
        bytes: Range<u64>,
        mut layout: Layout,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let damaged = |why: &str| {
            Error::input(format!("a chunk in {} is damaged: {why}", file.path().display()))
        };
        let (len, chunk_bytes) = ((bytes.end - bytes.start) as usize, self.metadata.chunk_bytes());
        let plain_len = chunk_bytes + 4 * usize::from(self.metadata.has_checksum);
        if len > longest_encoding(chunk_bytes)
            || (self.metadata.codec.is_none() && len != plain_len)
        {
            return Err(damaged(&format!("it has {len} bytes for {chunk_bytes} of data")));
        }
        if self.info.medium == Medium::Plain {
            layout.offset += bytes.start as usize;
            return file.read_box(&layout, into, workspace);
        }
        let (chunk, rest) = workspace.split_at_mut(chunk_bytes);
        file.read_at(bytes.start, &mut rest[..len])?;
        let mut stored = &rest[..len];
        if self.metadata.has_checksum {
            stored = without_checksum(stored).ok_or_else(|| damaged("it fails its checksum"))?;
        }
        if let Some(codec) = self.metadata.codec {
            codec.decode(stored, chunk).map_err(|why| damaged(&why))?;
            stored = chunk;
        }
        into.copy_from(&View { bytes: stored, layout });
        Ok(len as u64)
    }
}

impl Source for Array {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn paths<'a>(&'a self, paths: &mut Vec<&'a std::path::Path>) {
        paths.push(&self.folder);
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.info.is_sparse()
            && !region
                .cells(&self.file_shape)
                .holds_any(&|first, last| self.has_file_between(first, last))
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        for position in region.cells(&self.file_shape).indices() {
            let part = Region::cell(&position, &self.file_shape).intersect(region);
            let mut into = into.slice(&part.relative_to(region));
            if self.has_file_between(&position, &position) {
                total += self.read_file(&position, &part, &mut into, workspace)?;
            } else {
                into.fill(&self.metadata.fill);
            }
        }
        Ok(total)
    }
}
