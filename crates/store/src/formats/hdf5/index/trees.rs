//! The two B-tree indexes.

use rust_hdf5::format::FormatResult;
use rust_hdf5::format::btree_v1::ChunkBTreeV1Node;
use rust_hdf5::format::chunk_index::btree_v2::{Bt2Header, collect_btree_v2_records};

use super::arrays::Entry;
use super::{Filtered, Walk};
use crate::formats::hdf5::objects::{Fields, invalid};

impl Walk<'_> {
    /// A node of a version 1 tree, which must be at `level` if that is known.
    pub(super) fn old_tree(&mut self, address: u64, level: Option<u8>) -> FormatResult<()> {
        let width = self.objects.width();
        let rank = self.chunk_shape.len();
        let head = self.objects.block(address, 8)?;
        let count = Fields(&Fields(&head).take(8)?[6..]).number(2)? as usize;
        let block =
            self.objects.block(address, 8 + 2 * width + (count + 1) * (width + 16 + 8 * rank))?;
        let node = ChunkBTreeV1Node::decode(&block, width, rank, u16::MAX)?;
        if level.is_some_and(|level| level != node.level) || self.allowance == 0 {
            return invalid("a chunk index runs in a circle");
        }
        self.allowance -= 1;
        if node.level > 0 {
            let offsets = node.children.iter().map(|child| child.saturating_add(self.objects.base));
            self.objects.file.look_ahead(&Vec::from_iter(offsets));
        }
        for (key, &child) in node.keys.iter().zip(&node.children) {
            if let Some(below) = node.level.checked_sub(1) {
                self.old_tree(child, Some(below))?;
                continue;
            }
            let corners = key.offsets.iter().zip(self.chunk_shape);
            if corners.clone().any(|(offset, &chunk)| offset % chunk as u64 != 0) {
                return invalid("a chunk does not lie on the grid");
            }
            let position = corners.map(|(offset, &chunk)| offset / chunk as u64);
            let filtered = Filtered { len: key.chunk_size.into(), filter_mask: key.filter_mask };
            self.add(position, child, Some(filtered))?;
        }
        Ok(())
    }

    /// A version 2 tree, whose records end in the chunk's position.
    pub(super) fn new_tree(&mut self, address: u64) -> FormatResult<()> {
        let context = &self.objects.context;
        let header = Bt2Header::decode(
            &self.objects.block(address, Bt2Header::disk_size(context))?,
            context,
        )?;
        let record_len = usize::from(header.record_size);
        let Some(entry_len) =
            record_len.checked_sub(8 * self.chunk_shape.len()).filter(|&len| len > 0)
        else {
            return invalid("a chunk record is too short");
        };
        for record in collect_btree_v2_records(&header, context, &mut { self.objects })?
            .chunks_exact(record_len)
        {
            let (entry, position) = record.split_at(entry_len);
            if let Some(Entry { address, filtered }) = self.entry(entry)? {
                self.add(
                    position.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)),
                    address,
                    filtered,
                )?;
            }
        }
        Ok(())
    }
}
