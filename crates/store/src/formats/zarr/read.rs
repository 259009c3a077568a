//! Reading an array's chunks.
//!
//! Each file holds one chunk, or a shard of many with an index. A box takes one call for each file that
//! it touches, and one more for a shard's index.

use std::ops::Range;
use std::time::SystemTime;

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View,
    ViewMut,
};

use super::listing::Listing;
use super::metadata::{Metadata, Node, Sharding};
use super::remote::RemoteFiles;
use super::store::{Store, StoredFile, child_key};
use super::{key_at, name_of, names, xarray};
use crate::bytes::{Fetch, Ranges, SharedObject, visit_together};
use crate::formats::boxes::{ChunkPart, Spans, is_scattered_in_chunks};
use crate::formats::codec::zstd_pieces::PieceDecoder;
use crate::formats::codec::{CODEC_BYTES, Checksum};
use crate::formats::{InputFile, Opened, Visitor, damaged, header_charge, json, which_array};
use crate::{Location, Origin, Source, changed_error};

/// What `info` says of an array on a server whose files are not listed.
const UNLISTED_NOTE: &str = "not listed, so absent chunks are found only as they are read";

pub struct Array {
    store: Store,
    key: String,
    pub metadata: Metadata,
    info: ArrayInfo,
    /// The part of the array that one file holds: a chunk or a shard.
    pub file_shape: Dims<usize>,
    /// The grid of files, as a layout of bytes so that a position in it is a file's number.
    pub grid: Layout,
    listing: Listing,
    /// Its files, if they are on a server.
    pub remote: Option<RemoteFiles>,
    /// The last write to its folder before it was listed. A later file is of another version.
    last_written: Option<SystemTime>,
}

pub fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    let store = Store::open(input)?;
    let key = key_at(location)?;
    if !store.is_array(&key) {
        store.refuse_sparse(&key, location)?;
        return Err(which_array(&location.path, location.name(), &names(&store)));
    }
    // Before the metadata is read, or a change in between would go unseen. So this walk through the
    // folder cannot be the one that lists the chunks, which needs the metadata.
    let origin = match &store {
        // On a server, one listing does for both.
        Store::Folder { .. } if store.bucket().is_some() => None,
        Store::Folder { folder, root } => Some(folder.origin(&root.join(&key))),
        Store::Zip { archive, .. } => archive.file.origin(),
    };
    open_array(store, key, origin).map_err(|error| error.within(location))
}

pub fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    /// Each is open until it is visited.
    const ARRAYS_AT_ONCE: usize = 32;
    let store = Store::open(input)?;
    let path = &input.path;
    let is_remote = store.bucket().is_some();
    let open = |key: &String| {
        let location = Location::new(path, name_of(key).as_deref());
        Ok(open_array(store.clone(), key.clone(), None).map_err(|error| error.within(location)))
    };
    for keys in store.arrays("").chunks(if is_remote { ARRAYS_AT_ONCE } else { 1 }) {
        for (key, opened) in keys.iter().zip(visit_together(keys, is_remote, open)?) {
            visit(name_of(key), opened);
        }
    }
    Ok(())
}

fn open_array(store: Store, key: String, mut origin: Option<Origin>) -> Result<Opened> {
    let node = Node::read(&store, &key)?;
    let metadata = Metadata::of(&node)?;
    let decoding = xarray::decoding(&node, &metadata);
    let mut filters = metadata.codecs.names();
    filters.extend(metadata.shards.as_ref().map(|_| "sharding".into()));
    let mut header_bytes = header_charge(json::BYTES_PER_BYTE * node.text_bytes);

    let mut array = Array::new(store, key, metadata);
    match &array.store {
        Store::Folder { .. } => array.last_written = origin.as_ref().and_then(Origin::last_written),
        Store::Zip { archive, .. } => header_bytes += archive.header_bytes(),
    }
    let files = array.grid.shape.iter().product::<usize>();
    let mut note = None;
    if let Some(bucket) = array.store.bucket() {
        let folder = array.store.path(&array.key).components().as_path().to_owned();
        let (remote, its_origin) =
            RemoteFiles::open(&bucket, &folder, &array.metadata, &array.grid)?;
        origin = Some(its_origin);
        note = (!remote.is_listed()).then_some(UNLISTED_NOTE);
        array.listing = remote.listing(files);
        array.info.index_bytes = remote.bytes(&array.metadata, files);
        array.remote = Some(remote);
        // A response holds all of a stored chunk, even one that is decoded in pieces.
        let codecs = &array.metadata.codecs;
        let chunk_bytes = array.metadata.chunk_bytes();
        let [fetched_bytes, _] = codecs.buffer_lens(chunk_bytes);
        array.info.workspace_bytes += codecs.longest_encoding(chunk_bytes) - fetched_bytes;
    } else {
        array.listing = Listing::read(&array.store, &array.key, &array.metadata, &array.grid)?;
    }
    let stored_share = if files == 0 { 1.0 } else { array.listing.count() as f64 / files as f64 };
    array.info.index_bytes += array.listing.bytes();
    array.info.set_stored_share(stored_share, &array.metadata.fill);
    if array.listing.longest_deflated > 0 {
        array.info.medium = Medium::Coded;
        array.info.workspace_bytes += array.listing.longest_deflated + CODEC_BYTES;
    }
    Ok(Opened {
        filters,
        stored_share,
        note,
        decoding,
        dimensions: xarray::dimensions(&node).unwrap_or_default(),
        origins: origin.into_iter().collect(),
        header_bytes,
        ..Opened::new(Box::new(array))
    })
}

/// One of an array's files, open.
struct ChunkFile<'a> {
    key: String,
    contents: Contents<'a>,
    len: u64,
    /// The index of a shard: for each chunk, its offset and its length. Empty if it is no shard.
    index: &'a [u8],
}

enum Contents<'a> {
    /// From `start` on in an object.
    InObject { object: SharedObject, start: u64 },
    /// A compressed member of a zip archive, inflated whole.
    Inflated(&'a [u8]),
}

impl Contents<'_> {
    /// What is added to an offset in the file, to give the one to fetch.
    fn start(&self) -> u64 {
        match self {
            Self::InObject { start, .. } => *start,
            Self::Inflated(_) => 0,
        }
    }

    /// As [`Object::read_ranges`](crate::bytes::Object::read_ranges).
    fn read_ranges(
        &self,
        ranges: Ranges<'_>,
        consume: &mut dyn FnMut(Fetch<'_>) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::InObject { object, .. } => object.read_ranges(ranges, consume),
            Self::Inflated(bytes) => consume(&mut |offset, into| {
                into.copy_from_slice(&bytes[offset as usize..][..into.len()]);
                Ok(())
            }),
        }
    }
}

/// In a shard's index, both the offset and the length of a chunk that is not stored.
pub const ABSENT: u64 = u64::MAX;

impl Array {
    /// The array `key` of `store`, with none of its files listed.
    pub fn new(store: Store, key: String, metadata: Metadata) -> Self {
        let chunk = &metadata.chunk;
        let bytes = metadata.chunk_bytes();
        let file_shape = metadata.file_shape();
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
            remote: None,
            last_written: None,
        }
    }

    /// Whether any file exists from the position `first` to `last`, in row-major order.
    fn has_file_between(&self, first: &[usize], last: &[usize]) -> bool {
        self.listing.has_any(self.grid.position(first), self.grid.position(last))
    }

    /// Opens the file `key`. One that an archive has compressed is inflated into `room`.
    fn open_file<'a>(&self, key: String, room: &'a mut [u8]) -> Result<ChunkFile<'a>> {
        let changed = || changed_error(&self.store.path(&self.key));
        let stored = self.store.open_file(&key).map_err(|error| {
            let is_gone = error.kind() == ErrorKind::NotFound && !self.store.is_link(&key);
            if is_gone { changed() } else { error }
        })?;
        let len = stored.len();
        let contents = match stored {
            StoredFile::Plain { file, start, .. } => {
                if self.last_written.is_some() && file.version().last_written > self.last_written {
                    return Err(changed());
                }
                Contents::InObject { object: file, start }
            }
            StoredFile::Deflated { .. } => {
                let too_large = || damaged(&self.store.path(&key), "it unpacks to over 4 GiB");
                let bytes = room.get_mut(..len as usize).ok_or_else(too_large)?;
                stored.read_whole(bytes)?;
                Contents::Inflated(bytes)
            }
        };
        Ok(ChunkFile { key, contents, len, index: &[] })
    }

    /// An error unless `file` reaches to byte `end`.
    fn require(&self, file: &ChunkFile<'_>, end: u64) -> Result<()> {
        if end <= file.len {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} is truncated: it has {} bytes, but its data runs to byte {end}",
            self.store.path(&file.key).display(),
            file.len
        )))
    }

    fn damaged_chunk(&self, file: &ChunkFile<'_>, why: &str) -> Error {
        Error::input(format!(
            "a chunk in {} is damaged: {why}",
            self.store.path(&file.key).display()
        ))
    }

    /// Reads the index of the shard `file` into `index`, which has its length.
    fn read_index(&self, file: &ChunkFile<'_>, shards: &Sharding, index: &mut [u8]) -> Result<()> {
        let len = index.len() as u64;
        self.require(file, len)?;
        let start = file.contents.start() + if shards.is_index_first { 0 } else { file.len - len };
        let ranges = Ranges { list: &|name| name(start..start + len), are_scattered: false };
        file.contents.read_ranges(ranges, &mut |fetch| fetch(start, index))?;
        if shards.index_has_checksum && Checksum::Crc32c.verified(index, false).is_none() {
            return Err(Error::input(format!(
                "{} is damaged: its index fails its checksum",
                self.store.path(&file.key).display()
            )));
        }
        Ok(())
    }

    /// The bytes to fetch for the chunk at `position` in the array, if `file` has that chunk.
    fn locate(&self, file: &ChunkFile<'_>, position: &[usize]) -> Result<Option<Range<u64>>> {
        let mut offset = 0;
        let mut len = file.len;
        if let Some(shards) = &self.metadata.shards {
            let mut number = 0;
            for (at, count) in position.iter().zip(&shards.grid) {
                number = number * count + at % count;
            }
            let (fields, _checksum) = file.index.as_chunks();
            offset = u64::from_le_bytes(fields[2 * number]);
            len = u64::from_le_bytes(fields[2 * number + 1]);
            if offset == ABSENT && len == ABSENT {
                return Ok(None);
            }
        }
        self.require(file, offset.saturating_add(len))?;
        let codecs = &self.metadata.codecs;
        let chunk_bytes = self.metadata.chunk_bytes();
        if len as usize > codecs.longest_encoding(chunk_bytes)
            || (codecs.is_plain() && len as usize != chunk_bytes)
        {
            let why = format!("it has {len} bytes for {chunk_bytes} of data");
            return Err(self.damaged_chunk(file, &why));
        }
        let start = file.contents.start() + offset;
        Ok(Some(start..start + len))
    }

    /// Where `part` lies, if its chunk is plain and is `stored` there.
    fn plain_layout(&self, part: &ChunkPart, stored: &Range<u64>) -> Layout {
        let mut layout = part.layout_in(&self.metadata.chunk);
        layout.offset += stored.start as usize;
        layout
    }

    /// Names the ranges of `file` that reading `region` fetches.
    fn list_ranges(&self, file: &ChunkFile<'_>, region: &Region, name: &mut dyn FnMut(Range<u64>)) {
        for part in ChunkPart::all(region, &self.metadata.chunk.shape) {
            // A damaged chunk is reported when its turn comes.
            let Ok(Some(stored)) = self.locate(file, &part.position) else { continue };
            if self.metadata.codecs.is_plain() {
                Spans::of(&self.plain_layout(&part, &stored)).list(name);
            } else {
                name(stored);
            }
        }
    }

    /// Reads `region`, which lies within the file at `position` in the grid of files.
    pub fn read_file(
        &self,
        position: &[usize],
        region: &Region,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        if region.is_empty() {
            return Ok(0);
        }
        let (room, workspace) = workspace.split_at_mut(self.listing.longest_deflated);
        let file = self.open_file(child_key(&self.key, &self.metadata.key(position)), room)?;
        self.read_open_file(file, region, into, workspace)
    }

    /// Reads `part` of the file that `object` is.
    pub fn read_object(
        &self,
        object: SharedObject,
        part: &ChunkPart,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let key = child_key(&self.key, &self.metadata.key(&part.position));
        let file = ChunkFile {
            key,
            len: object.len(),
            contents: Contents::InObject { object, start: 0 },
            index: &[],
        };
        self.read_open_file(file, &part.region, into, workspace)
    }

    fn read_open_file<'a>(
        &self,
        mut file: ChunkFile<'a>,
        region: &Region,
        into: &mut ViewMut<'_>,
        workspace: &'a mut [u8],
    ) -> Result<u64> {
        let Metadata { chunk, shards, codecs, .. } = &self.metadata;
        let (index, workspace) = workspace.split_at_mut(self.metadata.shard_index_bytes());
        if let Some(shards) = shards {
            self.read_index(&file, shards, index)?;
            file.index = index;
        }
        let ranges = Ranges {
            list: &|name| self.list_ranges(&file, region, name),
            are_scattered: codecs.is_plain() && is_scattered_in_chunks(region, chunk),
        };
        let mut total = file.index.len() as u64;
        file.contents.read_ranges(ranges, &mut |fetch| {
            for part in ChunkPart::all(region, &chunk.shape) {
                let mut into = into.slice(&part.region.relative_to(region));
                total += self.read_part(&file, fetch, &part, &mut into, workspace)?;
            }
            Ok(())
        })?;
        Ok(total)
    }

    /// Copies `part` of a chunk of `file`. Returns the bytes read.
    fn read_part(
        &self,
        file: &ChunkFile<'_>,
        fetch: Fetch<'_>,
        part: &ChunkPart,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Some(stored) = self.locate(file, &part.position)? else {
            into.fill(&self.metadata.fill);
            return Ok(0);
        };
        let mut bytes_read = stored.end - stored.start;
        if !self.metadata.codecs.is_plain() {
            self.decode_part(file, fetch, stored, part, into, workspace)?;
        } else if let Contents::Inflated(bytes) = file.contents {
            into.copy_from(&View { bytes, layout: self.plain_layout(part, &stored) });
        } else {
            bytes_read =
                Spans::of(&self.plain_layout(part, &stored)).fetch(fetch, into, workspace)?;
        }
        if self.metadata.is_big_endian {
            into.swap_bytes();
        }
        Ok(bytes_read)
    }

    /// Fetches the chunk that is `stored` there, decodes it, and copies `part` of it.
    fn decode_part(
        &self,
        file: &ChunkFile<'_>,
        fetch: Fetch<'_>,
        stored: Range<u64>,
        part: &ChunkPart,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<()> {
        let Metadata { chunk, codecs, .. } = &self.metadata;
        let chunk_bytes = self.metadata.chunk_bytes();
        let [first_len, second_len] = codecs.buffer_lens(chunk_bytes);
        let (first, second) = workspace[..first_len + second_len].split_at_mut(first_len);
        // A whole chunk that lies in the tile as it is stored needs no copy.
        let mut steps = into.layout.strides.iter().zip(&chunk.strides).zip(&chunk.shape);
        let lies_alike = into.layout.shape == chunk.shape
            && steps.all(|((ours, stored), &extent)| extent == 1 || ours == stored);
        if lies_alike && codecs.decodes_in_one_step() {
            let place = &mut into.bytes[into.layout.offset..][..chunk_bytes];
            // Other cores may still have the tile's last contents in their caches. A decoder's small stores would
            // wait for each line in turn: between two of AMD's chiplets, zstd then takes three times as long.
            // Clearing claims all the lines at once, in a hundredth of zstd's time.
            place.fill(0);
            self.decode(file, fetch, stored, first, place)?;
        } else {
            let bytes = self.decode(file, fetch, stored, first, second)?;
            into.copy_from(&View { bytes, layout: part.layout_in(chunk) });
        }
        Ok(())
    }

    /// Fetches the chunk that is `stored` there into `from`, and decodes it by way of that and `to`.
    fn decode<'a>(
        &self,
        file: &ChunkFile<'_>,
        fetch: Fetch<'_>,
        stored: Range<u64>,
        from: &'a mut [u8],
        to: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let chunk_bytes = self.metadata.chunk_bytes();
        let len = (stored.end - stored.start) as usize;
        let damaged = |why: String| self.damaged_chunk(file, &why);
        let chunk = if len <= from.len() {
            fetch(stored.start, &mut from[..len])?;
            self.metadata.codecs.decode(from, len, to).map_err(damaged)?
        } else {
            // Only zstd is given so little room.
            let mut decoder = PieceDecoder::new(to).map_err(damaged)?;
            for done in (0..len).step_by(from.len()) {
                let piece_len = from.len().min(len - done);
                fetch(stored.start + done as u64, &mut from[..piece_len])?;
                decoder.push(&from[..piece_len]).map_err(damaged)?;
            }
            let decoded_len = decoder.finish().map_err(damaged)?;
            &to[..decoded_len]
        };
        if chunk.len() != chunk_bytes {
            let why = format!("it does not decode to {chunk_bytes} bytes");
            return Err(self.damaged_chunk(file, &why));
        }
        Ok(chunk)
    }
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

    fn expect(&self, region: &Region) -> bool {
        self.remote.as_ref().is_some_and(|remote| region.is_empty() || remote.expect(self, region))
    }

    fn rest(&self) {
        self.remote.iter().for_each(RemoteFiles::rest);
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if let Some(remote) = self.remote.as_ref().filter(|_| !region.is_empty()) {
            return remote.read(self, region, into, workspace);
        }
        let mut total = 0;
        for part in ChunkPart::all(region, &self.file_shape) {
            let mut into = into.slice(&part.region.relative_to(region));
            if self.has_file_between(&part.position, &part.position) {
                total += self.read_file(&part.position, &part.region, &mut into, workspace)?;
            } else {
                into.fill(&self.metadata.fill);
            }
        }
        Ok(total)
    }
}
