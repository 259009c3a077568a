//! A file's superblock, and the headers of its objects: groups, datasets and named types. A header is
//! a list of messages.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use einstream_tensor::{Error, Result};
use rust_hdf5::SharedMessageTableMessage;
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::format::fractal_heap::{FractalHeapHeader, HeapId, read_object};
use rust_hdf5::format::global_heap::GlobalHeapCollection;
use rust_hdf5::format::local_heap::LocalHeapHeader;
use rust_hdf5::format::messages::{
    MSG_FLAG_SHARED, MSG_NULL, MSG_OBJ_HEADER_CONTINUATION, MSG_SHARED_MESSAGE_TABLE,
};
use rust_hdf5::format::sohm::{SharedLocation, SharedMessagePointer, SohmMasterTable};
use rust_hdf5::format::{BlockReader, FormatContext, FormatError, FormatResult};

use super::superblock_offset;
use crate::bytes::SharedObject;

/// The largest piece of metadata that is read.
const MAX_BLOCK_BYTES: u64 = 256 << 20;

/// A thousand messages of the largest size.
const MAX_HEADER_BYTES: u64 = 64 << 20;

/// The bits of a superblock's flags that a writer sets, plainly or under SWMR, until it closes the file.
const WRITER_FLAGS: u8 = 0b101;

/// A file's structure. Addresses count from the superblock.
pub struct Objects {
    pub file: SharedObject,
    pub context: FormatContext,
    /// Where the superblock is.
    pub base: u64,
    pub root: u64,
    pub version: u8,
    /// Where the superblock says that the file ends.
    pub end: u64,
    /// Where in the superblock it says so.
    pub end_field: usize,
    /// Whether the superblock says that a writer has the file open, or never closed it.
    pub has_writer_flag: bool,
    /// The object that holds what the superblock has no room for.
    extension: Option<u64>,
    /// Bytes of metadata that have been read.
    bytes_read: AtomicUsize,
}

/// One message of an object's header.
pub struct Message {
    pub kind: u16,
    pub flags: u8,
    /// For an attribute, its place in the order of creation, if the header keeps that.
    pub order: Option<u16>,
    pub body: Vec<u8>,
    /// Where the body is.
    pub address: u64,
    /// The block that holds it, up to any checksum.
    pub block: Range<u64>,
}

/// An object's header.
pub struct Header {
    pub address: u64,
    /// Whether it has the second format, whose blocks have checksums.
    pub is_new: bool,
    pub flags: u8,
    /// The room for messages in its first block.
    pub first_room: Range<u64>,
    /// All but padding, and the messages that point to the next block.
    pub messages: Vec<Message>,
}

/// Little-endian fields, one after another.
pub struct Fields<'a>(pub &'a [u8]);

pub fn invalid<T>(what: &str) -> FormatResult<T> {
    Err(FormatError::InvalidData(what.into()))
}

impl<'a> Fields<'a> {
    pub fn take(&mut self, len: usize) -> FormatResult<&'a [u8]> {
        self.0.split_off(..len).map_or_else(|| invalid("a structure is cut short"), Ok)
    }

    pub fn number(&mut self, len: usize) -> FormatResult<u64> {
        self.take(len).map(einstream_tensor::little_endian)
    }

    /// An address, unless it is the undefined one.
    pub fn address(&mut self, context: &FormatContext) -> FormatResult<Option<u64>> {
        let bytes = self.take(context.sizeof_addr.into())?;
        Fields(bytes)
            .number(bytes.len())
            .map(|address| bytes.iter().any(|&byte| byte != 0xff).then_some(address))
    }
}

impl Header {
    pub fn find(&self, kind: u16) -> Option<&Message> {
        self.messages.iter().find(|message| message.kind == kind)
    }

    /// Whether each message says its place in the order of creation.
    pub fn keeps_order(&self) -> bool {
        self.flags & 0b100 != 0
    }

    /// The bytes before each message's body.
    pub fn prefix_len(&self) -> usize {
        if self.is_new { 4 + 2 * usize::from(self.keeps_order()) } else { 8 }
    }
}

impl BlockReader for &Objects {
    /// Short at the end of the file, as the library's decoders expect.
    fn read_block(&mut self, address: u64, len: u64) -> FormatResult<Vec<u8>> {
        let offset = self.base.saturating_add(address);
        let len = len.min(self.file.len().saturating_sub(offset));
        if len > MAX_BLOCK_BYTES {
            return invalid("a structure is implausibly large");
        }
        self.bytes_read.fetch_add(len as usize, Relaxed);
        self.file.read_vec(offset, len).or_else(|error| invalid(&error.to_string()))
    }
}

impl Objects {
    /// Whether the file has the settings that einstream's own index of chunks is written for: no user block, addresses
    /// of 8 bytes, and nodes of the usual size. Only a superblock of version 1, or an extension, can change those nodes.
    pub fn has_usual_settings(&self) -> bool {
        let FormatContext { sizeof_addr, sizeof_size } = self.context;
        self.base == 0
            && (sizeof_addr, sizeof_size) == (8, 8)
            && self.version != 1
            && self.extension.is_none()
    }

    pub fn open(file: SharedObject) -> Result<Self> {
        let mut objects = Self {
            base: superblock_offset(&*file).unwrap_or(0),
            file,
            context: FormatContext { sizeof_addr: 8, sizeof_size: 8 },
            root: 0,
            version: 0,
            end: 0,
            end_field: 0,
            has_writer_flag: false,
            extension: None,
            bytes_read: AtomicUsize::new(0),
        };
        objects.read_superblock().map_err(|error| objects.damaged(error))?;
        Ok(objects)
    }

    pub fn damaged(&self, error: FormatError) -> Error {
        Error::input(format!("{} is damaged or truncated: {error}", self.file.path().display()))
    }

    pub fn block(&self, address: u64, len: usize) -> FormatResult<Vec<u8>> {
        { self }.read_block(address, len as u64)
    }

    /// The bytes of metadata that have been read so far.
    pub fn bytes_read(&self) -> usize {
        self.bytes_read.load(Relaxed)
    }

    /// The bytes in an address.
    pub fn width(&self) -> usize {
        self.context.sizeof_addr.into()
    }

    /// An error if the file is shorter than its superblock says.
    pub fn require_whole(&self) -> Result<()> {
        self.file.require(self.end)
    }

    fn read_superblock(&mut self) -> FormatResult<()> {
        let block = self.block(0, 128)?;
        let mut fields = Fields(&block);
        self.version = fields.take(9)?[8];
        let is_old = self.version < 2;
        let sizes = fields.take(if is_old { 15 + 4 * usize::from(self.version) } else { 3 })?;
        let sizes = if is_old { &sizes[4..] } else { sizes };
        self.context = FormatContext { sizeof_addr: sizes[0], sizeof_size: sizes[1] };
        if self.version > 3 || ![2, 4, 8].contains(&sizes[0]) || ![2, 4, 8].contains(&sizes[1]) {
            return invalid(
                "its superblock has an unknown version, or addresses of an unusual size",
            );
        }
        self.has_writer_flag = self.version == 3 && sizes[2] & WRITER_FLAGS != 0;
        let width = self.width();
        fields.take(width)?;
        self.extension = fields.address(&self.context)?.filter(|_| !is_old);
        self.end_field = block.len() - fields.0.len();
        self.end = fields.number(width)?;
        fields.take(if is_old { width + usize::from(sizes[1]) } else { 0 })?;
        self.root = fields.number(width)?;
        let covered = &block[..block.len() - fields.0.len()];
        if !is_old && fields.number(4)? != u64::from(checksum_metadata(covered)) {
            return invalid("its superblock fails its checksum");
        }
        Ok(())
    }

    /// The header of the object at `address`.
    pub fn header(&self, address: u64) -> FormatResult<Header> {
        let prefix = self.block(address, 40)?;
        let mut fields = Fields(&prefix);
        let is_new = prefix.starts_with(b"OHDR");
        let flags = if is_new { fields.take(6)?[5] } else { 0 };
        let (start, len) = if is_new {
            // Times, and the limits for compact attributes, if it has them.
            fields.take(usize::from(flags >> 5 & 1) * 16 + usize::from(flags >> 4 & 1) * 4)?;
            let len = fields.number(1 << (flags & 3))?;
            (address + (prefix.len() - fields.0.len()) as u64, len)
        } else if prefix.starts_with(&[1]) {
            (address.saturating_add(16), Fields(&fields.take(12)?[8..]).number(4)?)
        } else {
            return invalid("an object header has an unknown version");
        };
        let first_room = start..start.saturating_add(len);
        let mut header = Header { address, is_new, flags, first_room, messages: Vec::new() };

        // Each block's start, and the room for messages in it.
        let mut blocks = vec![(address, header.first_room.clone())];
        let mut seen = HashSet::new();
        // Blocks do not overlap, so together they are no longer than the file.
        let mut bytes_left = self.file.len().min(MAX_HEADER_BYTES);
        while let Some((start, room)) = blocks.get(seen.len()).cloned() {
            if !seen.insert(room.start) {
                return invalid("an object header runs in a circle");
            }
            let Some(left) = bytes_left.checked_sub(room.end.saturating_sub(room.start)) else {
                return invalid("an object header is longer than the file, or than 64 MiB");
            };
            bytes_left = left;
            for message in self.messages_in(&header, start, room)? {
                match message.kind {
                    MSG_NULL => {}
                    MSG_OBJ_HEADER_CONTINUATION => {
                        let mut body = Fields(&message.body);
                        let start = body.number(self.width())?;
                        let end =
                            start.saturating_add(body.number(self.context.sizeof_size.into())?);
                        // A new block has a signature and a checksum.
                        let margin = if is_new { 4 } else { 0 };
                        blocks.push((
                            start,
                            start.saturating_add(margin)..end.saturating_sub(margin),
                        ));
                    }
                    _ => header.messages.push(message),
                }
            }
        }
        Ok(header)
    }

    /// The messages in the `room` of the block at `start`.
    fn messages_in(
        &self,
        header: &Header,
        start: u64,
        room: Range<u64>,
    ) -> FormatResult<Vec<Message>> {
        if room.end < room.start {
            return invalid("a block of an object header is too short");
        }
        let len = (room.end - start) as usize;
        let block = self.block(start, len + 4)?;
        let mut rest = Fields(&block);
        let covered = rest.take(len)?;
        if header.is_new && rest.number(4)? != u64::from(checksum_metadata(covered)) {
            return invalid("an object header fails its checksum");
        }
        let mut fields = Fields(&covered[(room.start - start) as usize..]);
        let mut messages = Vec::new();
        while fields.0.len() >= header.prefix_len() {
            let mut prefix = Fields(fields.take(header.prefix_len())?);
            let kind = prefix.number(if header.is_new { 1 } else { 2 })? as u16;
            let len = prefix.number(2)? as usize;
            let flags = prefix.number(1)? as u8;
            let order = if header.keeps_order() { Some(prefix.number(2)? as u16) } else { None };
            let address = room.end - fields.0.len() as u64;
            let body = fields.take(len)?.to_vec();
            messages.push(Message { kind, flags, order, body, address, block: start..room.end });
        }
        Ok(messages)
    }

    /// The body of `message`, also if it only points to one that several objects share.
    pub fn body(&self, message: &Message) -> FormatResult<Vec<u8>> {
        if message.flags & MSG_FLAG_SHARED == 0 {
            return Ok(message.body.clone());
        }
        let pointer = SharedMessagePointer::decode(&message.body, &self.context)?;
        if pointer.location != SharedLocation::Sohm {
            return match self.header(pointer.oh_addr)?.find(message.kind) {
                Some(shared) if shared.flags & MSG_FLAG_SHARED == 0 => Ok(shared.body.clone()),
                _ => invalid("a shared message is missing"),
            };
        }
        let extension = self.extension.map(|address| self.header(address)).transpose()?;
        let Some(table) =
            extension.as_ref().and_then(|header| header.find(MSG_SHARED_MESSAGE_TABLE))
        else {
            return invalid("the table of shared messages is missing");
        };
        let table = SharedMessageTableMessage::decode(&table.body, &self.context)?;
        let len = SohmMasterTable::encoded_size(&self.context, table.nindexes);
        let block = self.block(table.table_address, len)?;
        let table = SohmMasterTable::decode(&block, &self.context, table.nindexes)?;
        let Some(heap) = table.heap_addr(message.kind) else {
            return invalid("a shared message is missing");
        };
        let heap = FractalHeapHeader::read(heap, &self.context, &mut { self })?;
        let id = HeapId::parse(&pointer.heap_id, &heap, &self.context)?;
        read_object(&id, &heap, &self.context, &mut { self })
    }

    /// The contents of the local heap at `address`: names, each ended by a zero.
    pub fn local_heap(&self, address: u64) -> FormatResult<Vec<u8>> {
        let block = self.block(address, 64)?;
        let heap = LocalHeapHeader::decode(&block, self.width(), self.context.sizeof_size.into())?;
        self.block(heap.data_addr, heap.data_size as usize)
    }

    /// The object `index` of the global heap at `address`.
    pub fn heap_object(&self, address: u64, index: u32) -> FormatResult<Vec<u8>> {
        let len = GlobalHeapCollection::decode_size(&self.block(address, 16)?, &self.context)?;
        let (heap, _) = GlobalHeapCollection::decode(&self.block(address, len)?, &self.context)?;
        match u16::try_from(index).ok().and_then(|index| heap.get_object(index)) {
            Some(object) => Ok(object.to_vec()),
            None => invalid("an object is missing from a heap"),
        }
    }
}

/// The name at `offset` in a local heap.
pub fn name_in(heap: &[u8], offset: u64) -> &[u8] {
    let rest = heap.get(offset as usize..).unwrap_or_default();
    rest.split(|&byte| byte == 0).next().unwrap_or_default()
}
