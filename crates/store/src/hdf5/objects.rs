//! Follows a name through a file's groups to the message that says where a dataset's data lies.

use std::collections::HashSet;

use einstream_tensor::{Error, Result};
use rust_hdf5::format::btree_v1::BTreeV1Node;
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::format::dense_link::read_dense_links;
use rust_hdf5::format::local_heap::LocalHeapHeader;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::format::messages::link::{LinkMessage, LinkTarget};
use rust_hdf5::format::messages::link_info::LinkInfoMessage;
use rust_hdf5::format::messages::{
    MSG_DATA_LAYOUT, MSG_LINK, MSG_LINK_INFO, MSG_OBJ_HEADER_CONTINUATION, MSG_SYMBOL_TABLE,
};
use rust_hdf5::format::{BlockReader, FormatContext, FormatError, FormatResult};

use super::{components, superblock_offset};
use crate::raw::RawFile;

/// The type of the message that pads a header.
const MSG_NIL: u16 = 0;

/// As many as libhdf5 follows.
const MAX_SOFT_LINKS: usize = 16;

/// The largest piece of metadata that is read.
const MAX_BLOCK_BYTES: u64 = 256 << 20;

/// A thousand messages of the largest size.
const MAX_HEADER_BYTES: u64 = 64 << 20;

/// A file's structure. Addresses count from the superblock.
pub struct Objects {
    pub file: RawFile,
    pub context: FormatContext,
    pub base: u64,
    root: u64,
    /// Where the superblock says that the file ends.
    end: u64,
}

/// Where a name leads.
pub enum Place {
    Here(DataLayoutMessage),
    Elsewhere { file: String, name: String },
}

/// One message of an object's header.
struct Message {
    kind: u16,
    body: Vec<u8>,
    /// Where the body is.
    address: u64,
    /// The block that holds it, up to any checksum.
    block: std::ops::Range<u64>,
    has_checksum: bool,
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

impl BlockReader for &Objects {
    /// Short at the end of the file, as the library's decoders expect.
    fn read_block(&mut self, address: u64, len: u64) -> FormatResult<Vec<u8>> {
        let offset = self.base.saturating_add(address);
        let len = len.min(self.file.len().saturating_sub(offset));
        if len > MAX_BLOCK_BYTES {
            return invalid("a structure is implausibly large");
        }
        self.file.read_vec(offset, len).or_else(|error| invalid(&error.to_string()))
    }
}

impl Objects {
    pub fn open(file: RawFile) -> Result<Self> {
        let base = superblock_offset(&file).unwrap_or(0);
        let context = FormatContext { sizeof_addr: 8, sizeof_size: 8 };
        let mut objects = Self { file, context, base, root: 0, end: 0 };
        objects.read_superblock().map_err(|error| objects.damaged(error))?;
        Ok(objects)
    }

    pub fn damaged(&self, error: FormatError) -> Error {
        Error::input(format!("{} is damaged or truncated: {error}", self.file.path().display()))
    }

    pub fn block(&self, address: u64, len: usize) -> FormatResult<Vec<u8>> {
        { self }.read_block(address, len as u64)
    }

    /// An error if the file is shorter than its superblock says.
    pub fn require_whole(&self) -> Result<()> {
        self.file.require(self.end)
    }

    fn read_superblock(&mut self) -> FormatResult<()> {
        let block = self.block(0, 128)?;
        let mut fields = Fields(&block);
        let version = fields.take(9)?[8];
        let sizes = fields.take(if version < 2 { 15 + 4 * usize::from(version) } else { 3 })?;
        let sizes = if version < 2 { &sizes[4..] } else { sizes };
        self.context = FormatContext { sizeof_addr: sizes[0], sizeof_size: sizes[1] };
        if ![2, 4, 8].contains(&sizes[0]) || ![2, 4, 8].contains(&sizes[1]) {
            return invalid("its addresses have an unusual size");
        }
        let width = usize::from(sizes[0]);
        fields.take(2 * width)?;
        self.end = fields.number(width)?;
        fields.take(if version < 2 { width + usize::from(sizes[1]) } else { 0 })?;
        self.root = fields.number(width)?;
        Ok(())
    }

    /// The messages in an object's header.
    fn messages(&self, address: u64) -> FormatResult<Vec<Message>> {
        let header = address;
        let prefix = self.block(address, 40)?;
        let mut fields = Fields(&prefix);
        let is_new = prefix.starts_with(b"OHDR");
        let flags = if is_new { fields.take(6)?[5] } else { 0 };
        let first = if is_new {
            fields.take(usize::from(flags >> 5 & 1) * 16 + usize::from(flags >> 4 & 1) * 4)?;
            let len = fields.number(1 << (flags & 3))?;
            (address + (prefix.len() - fields.0.len()) as u64, len)
        } else {
            (address.saturating_add(16), Fields(&fields.take(12)?[8..]).number(4)?)
        };
        // Bytes of the type, and of the flags and padding that follow the length.
        let (type_len, padding) =
            if is_new { (1, 1 + 2 * usize::from(flags >> 2 & 1)) } else { (2, 4) };
        let (mut blocks, mut messages, mut next) = (vec![first], Vec::new(), 0);
        // Blocks do not overlap, so together they are no longer than the file.
        let (mut seen, mut bytes_left) = (HashSet::new(), self.file.len().min(MAX_HEADER_BYTES));
        while let Some(&(address, len)) = blocks.get(next) {
            if !seen.insert(address) {
                return invalid("an object header runs in a circle");
            }
            if len > bytes_left {
                return invalid("an object header is longer than the file, or than 64 MiB");
            }
            (next, bytes_left) = (next + 1, bytes_left - len);
            let block = self.block(address, len as usize)?;
            let mut fields = Fields(&block);
            while fields.0.len() >= type_len + 2 + padding {
                let (kind, len) = (fields.number(type_len)? as u16, fields.number(2)? as usize);
                let body = &fields.take(padding + len)?[padding..];
                if kind == MSG_OBJ_HEADER_CONTINUATION {
                    let mut body = Fields(body);
                    let address = body.number(self.context.sizeof_addr.into())?;
                    let len = body.number(self.context.sizeof_size.into())?;
                    // A new continuation has a signature and a checksum.
                    blocks.push(if is_new {
                        (address.saturating_add(4), len.saturating_sub(8))
                    } else {
                        (address, len)
                    });
                } else if kind != MSG_NIL {
                    let start = if next == 1 { header } else { address - 4 * u64::from(is_new) };
                    let end = address + block.len() as u64;
                    let address = end - (fields.0.len() + len) as u64;
                    messages.push(Message {
                        kind,
                        body: body.to_vec(),
                        address,
                        block: start..end,
                        has_checksum: is_new,
                    });
                }
            }
        }
        Ok(messages)
    }

    /// The link called `name` in the group at `group`.
    fn link(&self, group: u64, name: &str) -> FormatResult<Option<LinkTarget>> {
        let mut links = Vec::new();
        for Message { kind, body, .. } in self.messages(group)? {
            match kind {
                MSG_SYMBOL_TABLE => return self.old_link(&body, name),
                MSG_LINK => links.push(LinkMessage::decode(&body, &self.context)?.0),
                MSG_LINK_INFO => {
                    let info = LinkInfoMessage::decode(&body, &self.context)?.0;
                    if info.fractal_heap_address < self.file.len() {
                        links.extend(
                            read_dense_links(&info, &self.context, &mut { self })?.whole()?,
                        );
                    }
                }
                _ => {}
            }
        }
        Ok(links.into_iter().find(|link| link.name == name).map(|link| link.target))
    }

    /// The same in a group of the first format: a B-tree over names in a heap.
    fn old_link(&self, table: &[u8], name: &str) -> FormatResult<Option<LinkTarget>> {
        let (width, len_width) =
            (usize::from(self.context.sizeof_addr), usize::from(self.context.sizeof_size));
        let mut table = Fields(table);
        let (mut node, heap) = (table.number(width)?, table.number(width)?);
        let heap = LocalHeapHeader::decode(&self.block(heap, 64)?, width, len_width)?;
        let heap = self.block(heap.data_addr, heap.data_size as usize)?;
        let text = |offset: u64| {
            heap.get(offset as usize..)
                .and_then(|rest| rest.split(|&byte| byte == 0).next())
                .unwrap_or_default()
        };
        for _ in 0..=u8::MAX {
            let head = self.block(node, 8)?;
            let count = Fields(&Fields(&head).take(8)?[6..]).number(2)? as usize;
            if head.starts_with(b"SNOD") {
                let entries = self.block(node + 8, count * (len_width + width + 24))?;
                for entry in entries.chunks_exact(len_width + width + 24) {
                    let mut entry = Fields(entry);
                    if text(entry.number(len_width)?) == name.as_bytes() {
                        let (address, is_soft) =
                            (entry.number(width)?, entry.number(8)? as u32 == 2);
                        let target = String::from_utf8_lossy(text(entry.number(4)?)).into();
                        return Ok(Some(if is_soft {
                            LinkTarget::Soft { target }
                        } else {
                            LinkTarget::Hard { address }
                        }));
                    }
                }
                return Ok(None);
            }
            let block = self.block(node, 8 + 2 * width + (count + 1) * (width + len_width))?;
            let tree = BTreeV1Node::decode(&block, width, len_width, u16::MAX)?;
            let child = tree
                .keys
                .iter()
                .skip(1)
                .zip(&tree.children)
                .find(|(key, _)| name.as_bytes() <= text(**key));
            let Some((_, &child)) = child else { return Ok(None) };
            node = child;
        }
        invalid("a group's tree runs in a circle")
    }

    /// The layout of the dataset called `name`; `None` if the way there leaves this file.
    pub fn layout(&self, name: &str) -> FormatResult<Option<DataLayoutMessage>> {
        Ok(if let Some(Place::Here(layout)) = self.locate(name)? { Some(layout) } else { None })
    }

    /// The address of the object called `name`, or else where that name leads.
    fn object(&self, name: &str) -> FormatResult<std::result::Result<u64, Option<Place>>> {
        let mut ahead: Vec<String> = components(name).rev().map(String::from).collect();
        let (mut object, mut soft_links) = (self.root, 0);
        while let Some(part) = ahead.pop() {
            match self.link(object, &part)? {
                Some(LinkTarget::Hard { address }) => object = address,
                Some(LinkTarget::Soft { target }) if soft_links < MAX_SOFT_LINKS => {
                    soft_links += 1;
                    object = if target.starts_with('/') { self.root } else { object };
                    ahead.extend(components(&target).rev().map(String::from));
                }
                Some(LinkTarget::External { file, path }) => {
                    let name = ahead.iter().rev().fold(path, |name, part| format!("{name}/{part}"));
                    return Ok(Err(Some(Place::Elsewhere { file, name })));
                }
                _ => return Ok(Err(None)),
            }
        }
        Ok(Ok(object))
    }

    /// The message of type `kind` of the object called `name`, if that is in this file.
    fn message(&self, name: &str, kind: u16) -> FormatResult<Option<Message>> {
        let Ok(object) = self.object(name)? else { return Ok(None) };
        Ok(self.messages(object)?.into_iter().find(|message| message.kind == kind))
    }

    /// Changes the body of that message in `file`, which is this file open for writing.
    pub fn amend(
        &self,
        file: &RawFile,
        name: &str,
        kind: u16,
        change: impl FnOnce(&mut [u8]) -> FormatResult<()>,
    ) -> Result<()> {
        let changed = || {
            let Some(message) = self.message(name, kind)? else {
                return invalid("a part of its description is missing");
            };
            let mut block = self.block(message.block.start, message.block.clone().count())?;
            let at = (message.address - message.block.start) as usize;
            change(&mut block[at..at + message.body.len()])?;
            if message.has_checksum {
                block.extend(checksum_metadata(&block).to_le_bytes());
            }
            Ok((message.block.start, block))
        };
        let (address, block) = changed().map_err(|error| self.damaged(error))?;
        file.write_at(self.base + address, &block)
    }

    /// Where the dataset called `name` is.
    pub fn locate(&self, name: &str) -> FormatResult<Option<Place>> {
        if let Err(elsewhere) = self.object(name)? {
            return Ok(elsewhere);
        }
        let Some(Message { body, .. }) = self.message(name, MSG_DATA_LAYOUT)? else {
            return Ok(None);
        };
        // The oldest contiguous layouts state no size, so the library will not decode them alone.
        if let [version @ (1 | 2), _, 1, _, _, _, _, _, rest @ ..] = &body[..] {
            let address = Fields(rest).address(&self.context)?.unwrap_or(u64::MAX);
            return Ok(Some(Place::Here(DataLayoutMessage::Contiguous {
                version: *version,
                address,
                size: 0,
            })));
        }
        Ok(Some(Place::Here(DataLayoutMessage::decode(&body, &self.context)?.0)))
    }
}
