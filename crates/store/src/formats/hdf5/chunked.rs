//! Reading a chunked dataset. A box takes one call, however many chunks it touches.

use std::ops::Range;

use einstream_tensor::{
    ArrayInfo, Dims, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View, ViewMut,
};

use super::filters::Filters;
use super::guarded;
use super::index::{Index, Stored};
use crate::Source;
use crate::bytes::{Fetch, Ranges, SharedObject};
use crate::formats::boxes::{ChunkPart, Spans, is_scattered_in_chunks};

/// How a dataset's chunks are stored.
pub struct Storage {
    pub file: SharedObject,
    pub index: Index,
    pub filters: Filters,
    /// Whether chunks that reach past the dataset's edge skip the filters.
    pub has_plain_edges: bool,
    pub is_big_endian: bool,
    /// The element that stands in chunks that are not stored, in the file's byte order.
    pub fill: Vec<u8>,
}

pub struct Chunked {
    storage: Storage,
    info: ArrayInfo,
    /// One chunk in memory.
    chunk: Layout,
    chunk_bytes: usize,
    name: String,
}

impl Chunked {
    pub fn new(storage: Storage, mut info: ArrayInfo, chunks: Dims<usize>, name: String) -> Self {
        let chunk_bytes = chunks.iter().product::<usize>() * info.dtype.size();
        if storage.filters.is_empty() {
            info.medium = Medium::Plain;
            info.workspace_bytes = SIEVE_BYTES.min(chunk_bytes);
        } else {
            info.medium = Medium::Coded;
            info.workspace_bytes =
                storage.index.longest() + chunk_bytes + storage.filters.hidden_bytes(chunk_bytes);
        }
        info.set_stored_share(storage.index.stored_share(), &storage.fill);
        info.index_bytes = storage.index.bytes();
        let chunk = Layout::row_major(info.dtype, &chunks);
        Self { storage, info: ArrayInfo { chunks: Some(chunks), ..info }, chunk, chunk_bytes, name }
    }

    /// Where `part` lies in the file, if its chunk has no filters and is `stored` there.
    fn plain_layout(&self, part: &ChunkPart, stored: Stored) -> Layout {
        let mut layout = part.layout_in(&self.chunk);
        layout.offset += stored.offset as usize;
        layout
    }

    /// Names the ranges that reading `region` fetches.
    fn list_ranges(&self, region: &Region, name: &mut dyn FnMut(Range<u64>)) {
        for part in ChunkPart::all(region, &self.chunk.shape) {
            let Some(stored) = self.storage.index.find(&part.position) else { continue };
            if self.storage.filters.is_empty() {
                Spans::of(&self.plain_layout(&part, stored)).list(name);
            } else {
                name(stored.offset..stored.offset + u64::from(stored.len));
            }
        }
    }

    /// Copies `part` of a chunk, in the file's byte order. Returns the bytes read.
    fn read_part(
        &self,
        fetch: Fetch<'_>,
        part: &ChunkPart,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Storage { index, filters, fill, has_plain_edges, .. } = &self.storage;
        let Some(stored) = index.find(&part.position) else {
            into.fill(fill);
            return Ok(0);
        };
        if filters.is_empty() {
            return Spans::of(&self.plain_layout(part, stored)).fetch(fetch, into, workspace);
        }
        let (chunk, rest) = workspace.split_at_mut(self.chunk_bytes);
        let encoded = &mut rest[..stored.len as usize];
        fetch(stored.offset, encoded)?;
        let cell = &part.cell;
        let is_edge = (0..cell.shape.len()).any(|axis| cell.end(axis) > self.info.shape[axis]);
        let skipped_filters =
            if is_edge && *has_plain_edges { u32::MAX } else { stored.filter_mask };
        let place = format_args!("the chunk at {:?} of {}", cell.start, self.name);
        guarded(ErrorKind::Input, place, || filters.decode(encoded, skipped_filters, chunk))?;
        into.copy_from(&View { bytes: chunk, layout: part.layout_in(&self.chunk) });
        Ok(stored.len.into())
    }
}

impl Source for Chunked {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.info.is_sparse() && !self.storage.index.has_any(&region.cells(&self.chunk.shape))
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if region.is_empty() {
            return Ok(0);
        }
        let ranges = Ranges {
            list: &|name| self.list_ranges(region, name),
            are_scattered: self.storage.filters.is_empty()
                && is_scattered_in_chunks(region, &self.chunk),
        };
        let mut total = 0;
        self.storage.file.read_ranges(ranges, &mut |fetch| {
            for part in ChunkPart::all(region, &self.chunk.shape) {
                let mut into = into.slice(&part.region.relative_to(region));
                total += self.read_part(fetch, &part, &mut into, workspace)?;
            }
            Ok(())
        })?;
        if self.storage.is_big_endian {
            into.swap_bytes();
        }
        Ok(total)
    }
}
