//! Reading an array's chunks.

use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View,
    ViewMut,
};

use super::listing::Listing;
use super::metadata::{Metadata, Node};
use super::store::{Object, Store, child_key};
use super::{key_at, name_of, names, xarray};
use crate::codec::Checksum;
use crate::format::{Opened, Visitor, damaged, header_charge, which_array};
use crate::origin::{Origin, changed_error};
use crate::raw::RawFile;
use crate::{Location, Source, json};

pub struct Array {
    store: Store,
    key: String,
    metadata: Metadata,
    info: ArrayInfo,
    /// The part of the array that one file holds: a chunk or a shard.
    file_shape: Dims<usize>,
    /// The grid of files, as a layout of bytes so that a position in it is a file's number.
    grid: Layout,
    listing: Listing,
    /// The last write to its folder before it was listed. A later file is of another version.
    last_written: Option<SystemTime>,
}

pub fn open(location: &Location) -> Result<Opened> {
    let store = Store::open(&location.path)?;
    let key = key_at(location)?;
    if !store.is_array(&key) {
        store.refuse_sparse(&key, location)?;
        return Err(which_array(&location.path, location.name(), &names(&store)));
    }
    let origin = match &store {
        Store::Folder(root) => Some(Origin::of_folder(&root.join(&key))),
        Store::Zip { archive, .. } => archive.file.origin(),
    };
    open_array(store, key, origin).map_err(|error| error.within(location))
}

pub fn open_each(path: &Path, visit: Visitor<'_>) -> Result<()> {
    let store = Store::open(path)?;
    for key in store.arrays("") {
        let name = name_of(&key);
        let location = Location::new(path, name.as_deref());
        visit(name, open_array(store.clone(), key, None).map_err(|error| error.within(location)));
    }
    Ok(())
}

fn open_array(store: Store, key: String, origin: Option<Origin>) -> Result<Opened> {
    let node = Node::read(&store, &key)?;
    let metadata = Metadata::of(&node)?;
    let decoding = xarray::decoding(&node, &metadata);
    let mut filters = metadata.codecs.names();
    filters.extend(metadata.shards.as_ref().map(|_| "sharding".into()));
    let mut header_bytes = header_charge(json::BYTES_PER_BYTE * node.text_bytes);

    let mut array = Array::new(store, key, metadata);
    match &array.store {
        Store::Folder(_) => array.last_written = origin.as_ref().and_then(Origin::last_written),
        Store::Zip { archive, .. } => header_bytes += archive.header_bytes(),
    }
    array.listing = Listing::read(&array.store, &array.key, &array.metadata, &array.grid)?;
    let files = array.grid.shape.iter().product::<usize>();
    let stored_share = if files == 0 { 1.0 } else { array.listing.count() as f64 / files as f64 };
    array.info.index_bytes = array.listing.bytes();
    array.info.set_stored_share(stored_share, &array.metadata.fill);
    if array.listing.longest_deflated > 0 {
        array.info.medium = Medium::Coded;
        array.info.workspace_bytes += array.listing.longest_deflated + crate::codec::CODEC_BYTES;
    }
    Ok(Opened {
        filters,
        stored_share,
        decoding,
        dimensions: xarray::dimensions(&node).unwrap_or_default(),
        origins: origin.into_iter().collect(),
        header_bytes,
        ..Opened::new(Box::new(array))
    })
}

/// The bytes of one of an array's files.
enum Contents<'a> {
    /// From this offset in a file on.
    OnDisk(RawFile, u64),
    Inflated(&'a [u8]),
}

impl Contents<'_> {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        match self {
            Self::OnDisk(file, start) => file.read_at(start + offset, into)?,
            Self::Inflated(bytes) => into.copy_from_slice(&bytes[offset as usize..][..into.len()]),
        }
        Ok(())
    }
}

impl Array {
    /// The array `key` of `store`, with none of its files listed.
    pub fn new(store: Store, key: String, metadata: Metadata) -> Self {
        let chunk = &metadata.chunk;
        let bytes = metadata.chunk_bytes();
        let per_file = |axis: usize| metadata.shards.as_ref().map_or(1, |shards| shards.grid[axis]);
        let file_shape: Dims<usize> =
            (0..chunk.shape.len()).map(|axis| chunk.shape[axis] * per_file(axis)).collect();
        let grid = Region::whole(&metadata.shape).cells(&file_shape).shape;
        let (medium, workspace_bytes) = if metadata.codecs.is_plain() {
            (Medium::Plain, SIEVE_BYTES.min(bytes))
        } else {
            let buffers: usize = metadata.codecs.buffer_lens(bytes).iter().sum();
            (Medium::Coded, buffers + metadata.codecs.hidden_bytes(bytes))
        };
        let info = ArrayInfo {
            order: chunk.order(),
            chunks: Some(chunk.shape.clone()),
            workspace_bytes: workspace_bytes + metadata.shard_index_bytes(),
            ..ArrayInfo::new(chunk.dtype, &metadata.shape, medium)
        };
        Self {
            store,
            key,
            info,
            file_shape,
            grid: Layout::row_major(DType::U8, &grid),
            metadata,
            listing: Listing::default(),
            last_written: None,
        }
    }

    /// Whether any file exists from the position `first` to `last`, in row-major order.
    fn has_file_between(&self, first: &[usize], last: &[usize]) -> bool {
        self.listing.has_any(self.grid.position(first), self.grid.position(last))
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Opens the file `key`, and returns it with its length. One that an archive has compressed is
    /// inflated into `room`.
    fn contents<'a>(&self, key: &str, room: &'a mut [u8]) -> Result<(Contents<'a>, u64)> {
        let changed = || changed_error(&self.store.path(&self.key));
        let object = self.store.object(key).map_err(|error| {
            let is_gone = error.kind() == ErrorKind::NotFound && !self.store.path(key).is_symlink();
            if is_gone { changed() } else { error }
        })?;
        match object {
            Object::Plain { ref file, .. }
                if self.last_written.is_some() && file.last_written() > self.last_written =>
            {
                Err(changed())
            }
            Object::Plain { file, start, len } => Ok((Contents::OnDisk(file, start), len)),
            Object::Deflated { .. } => {
                let too_large = || damaged(&self.store.path(key), "it unpacks to over 4 GiB");
                let bytes = room.get_mut(..object.len() as usize).ok_or_else(too_large)?;
                object.read_whole(bytes)?;
                Ok((Contents::Inflated(bytes), object.len()))
            }
        }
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
        let key = child_key(&self.key, &self.metadata.key(position));
        let (room, workspace) = workspace.split_at_mut(self.listing.longest_deflated);
        let (contents, file_len) = self.contents(&key, room)?;
        let require = |end: u64| {
            if end <= file_len {
                return Ok(());
            }
            Err(Error::input(format!(
                "{} is truncated: it has {file_len} bytes, but its data runs to byte {end}",
                self.store.path(&key).display()
            )))
        };
        let (index, workspace) = workspace.split_at_mut(self.metadata.shard_index_bytes());
        if let Some(shards) = shards {
            require(index.len() as u64)?;
            let offset = if shards.is_index_first { 0 } else { file_len - index.len() as u64 };
            contents.read_at(offset, index)?;
            if shards.index_has_checksum && Checksum::Crc32c.verified(index, false).is_none() {
                return Err(Error::input(format!(
                    "{} is damaged: its index fails its checksum",
                    self.store.path(&key).display()
                )));
            }
        }
        let mut total = index.len() as u64;
        for at in region.cells(&chunk.shape).indices() {
            let cell = Region::cell(&at, &chunk.shape);
            let part = cell.intersect(region);
            let mut into = into.slice(&part.relative_to(region));
            let [offset, len] = shards.as_ref().map_or([0, file_len], |shards| {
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
            require(offset.saturating_add(len))?;
            let stored =
                StoredChunk { contents: &contents, key: &key, bytes: offset..offset + len };
            let layout = chunk.slice(&part.relative_to(&cell));
            total += self.read_chunk(stored, layout, &mut into, workspace)?;
            if self.metadata.is_big_endian {
                into.swap_bytes();
            }
        }
        Ok(total)
    }

    /// Copies `layout` of a chunk.
    fn read_chunk(
        &self,
        stored: StoredChunk<'_>,
        mut layout: Layout,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let damaged = |why: &str| {
            let path = self.store.path(stored.key);
            Error::input(format!("a chunk in {} is damaged: {why}", path.display()))
        };
        let codecs = &self.metadata.codecs;
        let len = (stored.bytes.end - stored.bytes.start) as usize;
        let chunk_bytes = self.metadata.chunk_bytes();
        if len > codecs.longest_encoding(chunk_bytes) || (codecs.is_plain() && len != chunk_bytes) {
            return Err(damaged(&format!("it has {len} bytes for {chunk_bytes} of data")));
        }
        if codecs.is_plain() {
            layout.offset += stored.bytes.start as usize;
            return match *stored.contents {
                Contents::OnDisk(ref file, start) => {
                    layout.offset += start as usize;
                    file.read_box(&layout, into, workspace)
                }
                Contents::Inflated(bytes) => {
                    into.copy_from(&View { bytes, layout });
                    Ok(len as u64)
                }
            };
        }
        let [first_len, second_len] = codecs.buffer_lens(chunk_bytes);
        let (first, second) = workspace[..first_len + second_len].split_at_mut(first_len);
        stored.contents.read_at(stored.bytes.start, &mut first[..len])?;
        let bytes = codecs.decode(first, len, second).map_err(|why| damaged(&why))?;
        if bytes.len() != chunk_bytes {
            return Err(damaged(&format!("it does not decode to {chunk_bytes} bytes")));
        }
        into.copy_from(&View { bytes, layout });
        Ok(len as u64)
    }
}

/// Where one chunk lies: in all of a file, or in a part of a shard.
struct StoredChunk<'a> {
    contents: &'a Contents<'a>,
    key: &'a str,
    bytes: Range<u64>,
}

impl Source for Array {
    fn info(&self) -> &ArrayInfo {
        &self.info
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
