//! Turning boxes into the files of an array: a chunk in each, or a shard of many chunks and their index.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, Error, ErrorKind, Medium, Region, Result, View, ViewMut, is_all_zero,
};

use super::metadata::{Metadata, Sharding};
use super::read::{ABSENT, Array};
use crate::Source;
use crate::bytes::SharedFolder;
use crate::formats::boxes::ChunkPart;
use crate::formats::codec::CODEC_BYTES;
use crate::formats::{OutputArray, WriteOptions};

/// Is given the position of a file, and its bytes unless it is not to exist.
pub type StoreFile<'a> = &'a mut dyn FnMut(&[usize], Option<Cow<'_, [u8]>>) -> Result<()>;

/// What writing an array of this `metadata` is like.
pub fn describe(metadata: &Metadata) -> ArrayInfo {
    let bytes = metadata.chunk_bytes();
    let codecs = &metadata.codecs;
    let longest = codecs.longest_encoding(bytes);
    // Encoding holds the output of a stage beside that of the one before. The same room serves to
    // decode a chunk again.
    let encoding_bytes = match codecs.names().len() {
        0 => 0,
        1 => longest + (4 * CODEC_BYTES).max(codecs.hidden_bytes(bytes)),
        _ => 2 * longest + (4 * CODEC_BYTES).max(codecs.hidden_bytes(bytes)),
    };
    // A shard is put together in memory.
    let shard_bytes = if metadata.shards.is_some() { metadata.longest_file_bytes() } else { 0 };
    ArrayInfo {
        order: metadata.chunk.order(),
        chunks: Some(metadata.file_shape()),
        workspace_bytes: (bytes + encoding_bytes).saturating_add(shard_bytes),
        ..ArrayInfo::new(metadata.chunk.dtype, &metadata.shape, Medium::Coded)
    }
}

/// Makes the files of an array that is being built.
pub struct ChunkWriter {
    /// The same array, to read back what several boxes share.
    pub array: Array,
    folder: SharedFolder,
    /// The folder of its files.
    pub root: PathBuf,
    /// What messages call it.
    path: PathBuf,
    options: WriteOptions,
}

impl ChunkWriter {
    /// For `array`, whose files go to `root` for `output`.
    pub fn new(array: Array, root: &Path, output: &OutputArray) -> Self {
        let OutputArray { folder, location, options, .. } = output.clone();
        Self { array, folder, root: root.into(), path: location.path, options }
    }

    fn write_error(&self, cause: &io::Error) -> Error {
        Error::io(ErrorKind::Io, "write", &self.path, cause)
    }

    /// The file at `position` in the grid of files.
    pub fn path_of(&self, position: &[usize]) -> PathBuf {
        self.root.join(self.array.metadata.key(position))
    }

    fn has_file(&self, position: &[usize]) -> bool {
        match &self.array.remote {
            Some(files) => files.may_have(self.array.grid.position(position)),
            None => self.folder.has(&self.path_of(position)),
        }
    }

    pub fn starts_as_zeros(&self) -> bool {
        self.array.metadata.states_fill && is_all_zero(&self.array.metadata.fill)
    }

    /// Has `store` store each file that `data`, which is `region`, changes. Returns the bytes of those.
    pub fn write(
        &self,
        region: &Region,
        data: &View<'_>,
        workspace: &mut [u8],
        store: StoreFile<'_>,
    ) -> Result<u64> {
        let metadata = &self.array.metadata;
        let chunk = &mut workspace[..metadata.chunk_bytes()];
        let mut total = 0;
        for file in ChunkPart::all(region, &self.array.file_shape) {
            // A box that covers only part of a file joins what other boxes put there.
            let joins = !file.fills_chunk(&metadata.shape) && self.has_file(&file.position);
            let source = Patch { region, data, joins };
            let bytes = match &metadata.shards {
                Some(shards) => self.shard(shards, &file, source, chunk)?.map(Cow::Owned),
                None => self.encoded(&file.cell, source, chunk)?,
            };
            total += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
            store(&file.position, bytes)?;
        }
        Ok(total)
    }

    /// The bytes to store for the chunk that is `cell`, unless it can be left out. It is put together in `bytes`.
    fn encoded<'b>(
        &self,
        cell: &Region,
        patch: Patch<'_>,
        bytes: &'b mut [u8],
    ) -> Result<Option<Cow<'b, [u8]>>> {
        let metadata = &self.array.metadata;
        let mut chunk = ViewMut { bytes, layout: metadata.chunk.clone() };
        let given = cell.intersect(patch.region);
        let within_array = cell.intersect(&Region::whole(&metadata.shape));
        if given != *cell {
            chunk.fill(&metadata.fill);
        }
        if given != within_array && patch.joins {
            let workspace = &mut vec![0; self.array.info().workspace_bytes];
            self.read_back(&within_array, chunk.slice(&within_array.relative_to(cell)), workspace)?;
        }
        if !given.is_empty() {
            let values = patch.data.slice(&given.relative_to(patch.region));
            chunk.slice(&given.relative_to(cell)).copy_from(&values);
        }

        if self.options.leaves_out(bytes, metadata.chunk.dtype, &metadata.fill) {
            if metadata.states_fill {
                return Ok(None);
            }
            bytes.fill(0);
        }
        // Here, and not in a sink around this one: the test above needs the values, and the chunk is a
        // copy already.
        if metadata.is_big_endian {
            ViewMut { bytes, layout: metadata.chunk.clone() }.swap_bytes();
        }
        let encoded = metadata.codecs.encode(bytes).map_err(|cause| self.write_error(&cause))?;
        Ok(Some(encoded.map_or(Cow::Borrowed(bytes), Cow::Owned)))
    }

    /// The bytes of the shard `file`, unless all its chunks can be left out.
    fn shard(
        &self,
        shards: &Sharding,
        file: &ChunkPart,
        patch: Patch<'_>,
        chunk: &mut [u8],
    ) -> Result<Option<Vec<u8>>> {
        let metadata = &self.array.metadata;
        let index_len = metadata.shard_index_bytes();
        let chunks_start = if shards.is_index_first { index_len } else { 0 };
        let mut shard = Vec::with_capacity(metadata.longest_file_bytes());
        shard.resize(chunks_start, 0);
        let mut index = Vec::with_capacity(index_len);
        for part in ChunkPart::all(&file.cell, &metadata.chunk.shape) {
            let is_in_array = !part.cell.intersect(&Region::whole(&metadata.shape)).is_empty();
            let bytes = if is_in_array { self.encoded(&part.cell, patch, chunk)? } else { None };
            let entry = bytes
                .as_ref()
                .map_or([ABSENT; 2], |bytes| [shard.len() as u64, bytes.len() as u64]);
            index.extend(entry.into_iter().flat_map(u64::to_le_bytes));
            shard.extend_from_slice(&bytes.unwrap_or_default());
        }
        if shard.len() == chunks_start {
            return Ok(None);
        }
        if shards.index_has_checksum {
            index.extend(crc32c::crc32c(&index).to_le_bytes());
        }
        if shards.is_index_first {
            shard[..index_len].copy_from_slice(&index);
        } else {
            shard.extend(index);
        }
        Ok(Some(shard))
    }

    /// As [`Sink::read_back`](crate::Sink::read_back).
    pub fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        if self.array.remote.is_some() {
            return self.array.read(region, into, workspace);
        }
        let mut total = 0;
        for part in ChunkPart::all(region, &self.array.file_shape) {
            let mut into = into.slice(&part.region.relative_to(region));
            if self.has_file(&part.position) {
                total +=
                    self.array.read_file(&part.position, &part.region, &mut into, workspace)?;
            } else {
                into.fill(&self.array.metadata.fill);
            }
        }
        Ok(total)
    }
}

/// New values for a box of the array.
#[derive(Clone, Copy)]
struct Patch<'a> {
    region: &'a Region,
    data: &'a View<'a>,
    /// Whether the rest of the file that is being made has values already.
    joins: bool,
}
