//! Reading a chunked dataset.

use einstream_tensor::{
    ArrayInfo, Dims, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View, ViewMut,
};

use super::filters::Filters;
use super::guarded;
use super::index::{Index, Stored};
use crate::Source;
use crate::raw::RawFile;

/// How a dataset's chunks are stored.
pub struct Storage {
    pub file: RawFile,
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
        (info.medium, info.workspace_bytes) = match storage.filters.is_empty() {
            true => (Medium::Plain, SIEVE_BYTES.min(chunk_bytes)),
            false => (
                Medium::Coded,
                storage.index.longest() + chunk_bytes + storage.filters.hidden_bytes(chunk_bytes),
            ),
        };
        info.set_stored_share(storage.index.stored_share(), &storage.fill);
        info.index_bytes = storage.index.bytes();
        let chunk = Layout::row_major(info.dtype, &chunks);
        Self { storage, info: ArrayInfo { chunks: Some(chunks), ..info }, chunk, chunk_bytes, name }
    }

    /// Decodes the chunk that covers `cell`, and copies `layout` of it into `into`.
    fn decode(
        &self,
        cell: &Region,
        stored: Stored,
        layout: Layout,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let (chunk, rest) = workspace.split_at_mut(self.chunk_bytes);
        let bytes = &mut rest[..stored.len as usize];
        self.storage.file.read_at(stored.offset, bytes)?;
        let is_edge = (0..cell.shape.len()).any(|axis| cell.end(axis) > self.info.shape[axis]);
        let mask =
            if is_edge && self.storage.has_plain_edges { u32::MAX } else { stored.filter_mask };
        let place = format_args!("the chunk at {:?} of {}", cell.start, self.name);
        guarded(ErrorKind::Input, place, || self.storage.filters.decode(bytes, mask, chunk))?;
        into.copy_from(&View { bytes: chunk, layout });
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
        let Storage { file, index, filters, fill, .. } = &self.storage;
        let mut total = 0;
        for position in region.cells(&self.chunk.shape).indices() {
            let cell = Region::cell(&position, &self.chunk.shape);
            let part = cell.intersect(region);
            let (mut into, mut layout) =
                (into.slice(&part.relative_to(region)), self.chunk.slice(&part.relative_to(&cell)));
            match index.find(&position) {
                None => into.fill(fill),
                Some(stored) if filters.is_empty() => {
                    layout.offset += stored.offset as usize;
                    total += file.read_box(&layout, &mut into, workspace)?;
                }
                Some(stored) => {
                    total += self.decode(&cell, stored, layout, &mut into, workspace)?
                }
            }
        }
        if self.storage.is_big_endian {
            into.swap_bytes();
        }
        Ok(total)
    }
}
