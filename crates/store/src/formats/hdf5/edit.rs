//! Changes to a file's structure that the library does not offer. They are only ever made to the file
//! aside, while the library has it closed.

use einstream_tensor::{Error, ErrorKind, Result};
use rust_hdf5::LibverBound;
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::format::global_heap::{GlobalHeapCollection, encode_vlen_reference};
use rust_hdf5::format::messages::attribute::AttributeEntry;
use rust_hdf5::format::messages::{
    MSG_ATTR_INFO, MSG_ATTRIBUTE, MSG_DATA_LAYOUT, MSG_NULL, MSG_OBJ_HEADER_CONTINUATION,
};
use rust_hdf5::format::{FormatResult, ObjectFormat};

use super::dataset::address_field;
use super::objects::{Header, Objects, invalid};
use crate::commit::StagedFile;

/// The longest body of a message, in either format of header.
pub const MAX_BODY_BYTES: usize = 0xfff8;

pub struct Editor<'a> {
    staged: &'a StagedFile,
    /// The file as it is now.
    pub objects: Objects,
}

/// Appends a message for a header like `header` to `block`. `order` is an attribute's place in the order
/// of creation.
fn push_message(
    block: &mut Vec<u8>,
    header: &Header,
    kind: u16,
    flags: u8,
    order: u16,
    body: &[u8],
) {
    let start = block.len();
    let len = if header.is_new { body.len() } else { body.len().next_multiple_of(8) };
    block.extend(&kind.to_le_bytes()[..if header.is_new { 1 } else { 2 }]);
    block.extend((len as u16).to_le_bytes());
    block.push(flags);
    if header.keeps_order() {
        block.extend(order.to_le_bytes());
    }
    block.resize(start + header.prefix_len(), 0);
    block.extend(body);
    block.resize(start + header.prefix_len() + len, 0);
}

impl<'a> Editor<'a> {
    pub fn open(staged: &'a StagedFile) -> Result<Self> {
        Ok(Self { staged, objects: Objects::open(staged.as_input()?)? })
    }

    /// Reads some of the file's structure.
    pub fn read<T>(&self, read: impl FnOnce(&Objects) -> FormatResult<T>) -> Result<T> {
        let place = format_args!("cannot write {}", self.staged.path().display());
        super::guarded(ErrorKind::Output, place, || Ok(read(&self.objects)?))
    }

    /// Writes `block` at `address`, with its checksum after it if it `has_checksum`.
    fn write(&self, address: u64, mut block: Vec<u8>, has_checksum: bool) -> Result<()> {
        if has_checksum {
            block.extend(checksum_metadata(&block).to_le_bytes());
        }
        self.staged.file().write_at(self.objects.base + address, &block)
    }

    /// Has the superblock say that the file ends at the byte `end`.
    pub fn set_end(&mut self, end: u64) -> Result<()> {
        let Objects { end_field, version, .. } = self.objects;
        let width = self.objects.width();
        // In the newer formats the root's address follows, and then the checksum.
        let mut superblock = self.read(|objects| objects.block(0, end_field + 2 * width))?;
        superblock[end_field..][..width].copy_from_slice(&end.to_le_bytes()[..width]);
        self.write(0, superblock, version >= 2)?;
        *self = Self::open(self.staged)?;
        Ok(())
    }

    /// Makes the file `len` bytes longer. Returns their address.
    fn allocate(&mut self, len: usize) -> Result<u64> {
        let offset = self.objects.end.max(self.objects.file.len()).next_multiple_of(8);
        self.staged.file().reserve(offset + len as u64)?;
        self.set_end(offset + len as u64)?;
        Ok(offset - self.objects.base)
    }

    /// An address or a length as the file stores it.
    pub fn encoded(value: u64, width: impl Into<usize>) -> Vec<u8> {
        value.to_le_bytes()[..width.into()].to_vec()
    }

    /// Changes the body of the message of type `kind` of the object `name`.
    pub fn amend(
        &self,
        name: &str,
        kind: u16,
        change: impl FnOnce(&mut [u8]) -> FormatResult<()>,
    ) -> Result<()> {
        let (address, block, has_checksum) = self.read(|objects| {
            let header = objects.header_named(name)?;
            let Some(message) = header.find(kind) else {
                return invalid("a part of its description is missing");
            };
            let mut block = objects.block(message.block.start, message.block.clone().count())?;
            let at = (message.address - message.block.start) as usize;
            change(&mut block[at..at + message.body.len()])?;
            Ok((message.block.start, block, header.is_new))
        })?;
        self.write(address, block, has_checksum)
    }

    /// Gives the contiguous dataset `name`, which was never written, room for its `bytes`.
    pub fn allocate_dataset(&mut self, name: &str, bytes: usize) -> Result<()> {
        let address = Self::encoded(self.allocate(bytes)?, self.objects.width());
        self.amend(name, MSG_DATA_LAYOUT, |body| {
            match address_field(body).and_then(|at| body.get_mut(at..at + address.len())) {
                Some(field) => field.copy_from_slice(&address),
                None => return invalid("its layout is not contiguous"),
            }
            Ok(())
        })
    }

    /// Stores lists of objects' addresses in a heap. Returns the data of an attribute that holds them.
    pub fn store_lists(&mut self, lists: &[Vec<u64>]) -> Result<Vec<u8>> {
        let mut heap = GlobalHeapCollection::new();
        let indices: Vec<u16> = self.read(|objects| {
            let encoded = |list: &Vec<u64>| -> Vec<u8> {
                list.iter().flat_map(|&address| Self::encoded(address, objects.width())).collect()
            };
            lists
                .iter()
                .map(|list| if list.is_empty() { Ok(0) } else { heap.add_object(encoded(list)) })
                .collect()
        })?;
        let block = heap.encode(&self.objects.context);
        let address = self.allocate(block.len())?;
        self.write(address, block, false)?;
        let reference = |(list, index): (&Vec<u64>, u16)| {
            let heap = if list.is_empty() { 0 } else { address };
            encode_vlen_reference(list.len() as u32, heap, index.into(), &self.objects.context)
        };
        Ok(lists.iter().zip(indices).flat_map(reference).collect())
    }

    /// Makes `attributes` those of the object with this `header`. The object keeps its address, so all
    /// that refers to it still does: its messages move to a new block, and its first block is left
    /// with only a pointer to that.
    pub fn set_attributes(&mut self, header: &Header, attributes: &[AttributeEntry]) -> Result<()> {
        let context = self.objects.context;
        let mut block = if header.is_new { b"OCHK".to_vec() } else { Vec::new() };
        let mut count = 0;
        for message in &header.messages {
            if message.kind != MSG_ATTRIBUTE && message.kind != MSG_ATTR_INFO {
                push_message(&mut block, header, message.kind, message.flags, 0, &message.body);
                count += 1;
            }
        }
        if header.is_new {
            // Whether the order of creation is kept and indexed; the next number in it; and undefined
            // addresses for the heap and the indexes that compact attributes do without.
            let order_flags = header.flags >> 2 & 3;
            let mut info = vec![0, order_flags];
            if header.keeps_order() {
                info.extend((attributes.len() as u16).to_le_bytes());
            }
            info.resize(
                info.len() + self.objects.width() * (2 + usize::from(order_flags >> 1)),
                0xff,
            );
            push_message(&mut block, header, MSG_ATTR_INFO, 0, 0, &info);
        }
        let format = if header.is_new { ObjectFormat::Modern } else { ObjectFormat::Legacy };
        for (order, attribute) in attributes.iter().enumerate() {
            let body = attribute.encode_for(&context, LibverBound::Earliest, format);
            if body.len() > MAX_BODY_BYTES {
                let path = self.staged.path().display();
                let name = attribute.name();
                let message = format!(
                    "cannot write {path}: its attribute '{name}' is over 64 KiB, and cannot be kept; write to another file"
                );
                return Err(Error::new(ErrorKind::Output, message));
            }
            push_message(&mut block, header, MSG_ATTRIBUTE, 0, order as u16, &body);
            count += 1;
        }
        let len = block.len() + if header.is_new { 4 } else { 0 };
        let address = self.allocate(len)?;
        self.write(address, block, header.is_new)?;
        self.point_to_block(header, address, len, count)
    }

    /// Leaves in the first block of `header` only a pointer to the block of `len` bytes at `address`,
    /// which has `count` messages.
    fn point_to_block(
        &self,
        header: &Header,
        address: u64,
        len: usize,
        mut count: usize,
    ) -> Result<()> {
        let context = self.objects.context;
        let prefix_len = (header.first_room.start - header.address) as usize;
        let first_len = (header.first_room.end - header.address) as usize;
        let mut first = self.read(|objects| objects.block(header.address, prefix_len))?;
        let pointer = [
            Self::encoded(address, context.sizeof_addr),
            Self::encoded(len as u64, context.sizeof_size),
        ];
        push_message(&mut first, header, MSG_OBJ_HEADER_CONTINUATION, 0, 0, &pointer.concat());
        count += 1;
        if first.len() > first_len {
            return self.read(|_| invalid("an object's header has no room to point to more"));
        }
        while let Some(room) = (first_len - first.len()).checked_sub(header.prefix_len()) {
            let padding = if room > MAX_BODY_BYTES { MAX_BODY_BYTES / 16 * 8 } else { room };
            push_message(&mut first, header, MSG_NULL, 0, 0, &vec![0; padding]);
            count += 1;
        }
        first.resize(first_len, 0);
        if !header.is_new {
            first[2..4].copy_from_slice(&(count as u16).to_le_bytes());
        }
        self.write(header.address, first, header.is_new)
    }
}
