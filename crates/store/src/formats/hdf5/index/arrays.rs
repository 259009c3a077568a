//! The two array indexes, which list chunks by number in blocks that may be cut into pages.

use rust_hdf5::format::FormatResult;
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::format::chunk_index::extensible_array::{EaGeometry, ExtensibleArrayHeader};
use rust_hdf5::format::chunk_index::fixed_array::FixedArrayHeader;

use super::{Filtered, Walk};
use crate::formats::hdf5::objects::{Fields, invalid};

/// A chunk's address, with its length and filter mask if the dataset has filters.
pub(super) struct Entry {
    pub address: u64,
    pub filtered: Option<Filtered>,
}

/// A block of entries.
struct DataBlock {
    address: u64,
    /// Bytes before the entries or, if it is paged, before the first checksum.
    prefix_len: usize,
    first: u64,
    count: u64,
    entry_len: usize,
    page_len: u64,
}

fn bit(bitmap: &[u8], index: u64) -> bool {
    bitmap.get(index as usize / 8).is_some_and(|byte| byte & (0x80 >> (index % 8)) != 0)
}

impl Walk<'_> {
    pub(super) fn entry(&self, bytes: &[u8]) -> FormatResult<Option<Entry>> {
        let mut fields = Fields(bytes);
        let address = fields.address(&self.objects.context)?;
        let filtered = match fields.0.len().checked_sub(4) {
            Some(width) => {
                Some(Filtered { len: fields.number(width)?, filter_mask: fields.number(4)? as u32 })
            }
            None => None,
        };
        Ok(address.map(|address| Entry { address, filtered }))
    }

    /// `len` bytes that are followed by their checksum.
    fn checked(&self, address: u64, len: usize) -> FormatResult<Vec<u8>> {
        let mut block = self.objects.block(address, len.saturating_add(4))?;
        if block.len() < 4
            || block.len() - 4 != len
            || block[len..] != checksum_metadata(&block[..len]).to_le_bytes()
        {
            return invalid("a chunk index fails its checksum");
        }
        block.truncate(len);
        Ok(block)
    }

    fn entries(&mut self, bytes: &[u8], entry_len: usize, first: u64) -> FormatResult<()> {
        for (number, entry) in (first..).zip(bytes.chunks_exact(entry_len.max(1))) {
            if let Some(Entry { address, filtered }) = self.entry(entry)? {
                self.add_numbered(number, address, filtered)?;
            }
        }
        Ok(())
    }

    /// Reads a block's entries, or those of its pages for which `is_written` holds.
    fn data_block(
        &mut self,
        block: &DataBlock,
        is_written: impl Fn(u64) -> bool,
    ) -> FormatResult<()> {
        let &DataBlock { address, prefix_len, first, count, entry_len, page_len } = block;
        let bytes_of = |entries: u64| (entries as usize).saturating_mul(entry_len);
        if count <= page_len {
            let bytes = self.checked(address, prefix_len.saturating_add(bytes_of(count)))?;
            return self.entries(&bytes[prefix_len..], entry_len, first);
        }
        for page in (0..count.div_ceil(page_len)).filter(|&page| is_written(page)) {
            let skipped = page
                .saturating_mul(bytes_of(page_len) as u64 + 4)
                .saturating_add(prefix_len as u64 + 4);
            let bytes = self.checked(
                address.saturating_add(skipped),
                bytes_of(page_len.min(count - page * page_len)),
            )?;
            self.entries(&bytes, entry_len, first + page * page_len)?;
        }
        Ok(())
    }

    /// Bytes of the signature, version, client and owner's address that begin every block.
    fn prefix_len(&self) -> usize {
        6 + usize::from(self.objects.context.sizeof_addr)
    }

    pub(super) fn fixed_array(&mut self, address: u64) -> FormatResult<()> {
        let context = &self.objects.context;
        let header = FixedArrayHeader::decode(
            &self.objects.block(address, FixedArrayHeader::disk_size(context))?,
            context,
        )?;
        let address = header.data_blk_addr;
        let count = header.num_elmts;
        if address == u64::MAX {
            return Ok(());
        }
        let page_len = 1 << header.max_dblk_page_nelmts_bits.min(32);
        let bitmap_len =
            if count > page_len { count.div_ceil(page_len).div_ceil(8) as usize } else { 0 };
        let prefix_len = self.prefix_len() + bitmap_len;
        let prefix =
            if bitmap_len > 0 { self.checked(address, prefix_len)? } else { vec![0; prefix_len] };
        let block = DataBlock {
            address,
            prefix_len,
            first: 0,
            count,
            entry_len: header.element_size.into(),
            page_len,
        };
        self.data_block(&block, |page| bit(&prefix[prefix_len - bitmap_len..], page))
    }

    pub(super) fn extensible_array(&mut self, address: u64) -> FormatResult<()> {
        let context = &self.objects.context;
        let header = ExtensibleArrayHeader::decode(
            &self.objects.block(address, ExtensibleArrayHeader::disk_size(context))?,
            context,
        )?;
        if header.idx_blk_addr == u64::MAX {
            return Ok(());
        }
        let geometry = EaGeometry::new(
            header.idx_blk_elmts,
            header.data_blk_min_elmts,
            header.sup_blk_min_data_ptrs,
            header.max_nelmts_bits,
            header.max_dblk_page_nelmts_bits,
        )?;
        let width = self.objects.width();
        let entry_len = usize::from(header.raw_elmt_size);
        let inline_entries_len = usize::from(header.idx_blk_elmts) * entry_len;
        let addresses_len = (geometry.ndblk_addrs() + geometry.nsblk_addrs()) * width;
        let index_block = self
            .checked(header.idx_blk_addr, self.prefix_len() + inline_entries_len + addresses_len)?;
        let mut addresses = Fields(&index_block[self.prefix_len()..]);
        self.entries(addresses.take(inline_entries_len)?, entry_len, 0)?;

        // The index block lists the data blocks of the first groups itself; later groups have a
        // secondary block that does.
        let prefix_len = self.prefix_len() + usize::from(header.max_nelmts_bits).div_ceil(8);
        let page_len = geometry.dblk_page_nelmts();
        for (number, group) in geometry.sblk().iter().enumerate() {
            let blocks = group.ndblks as usize;
            let count = group.dblk_nelmts;
            let pages = if count > page_len { count / page_len } else { 0 };
            let secondary;
            let (bitmap, mut list) = if number < geometry.iblock_nsblks() {
                (None, Fields(addresses.take(blocks * width)?))
            } else {
                let Some(address) = addresses.address(context)? else { continue };
                let bitmap_len = blocks * pages.div_ceil(8) as usize;
                secondary = self.checked(address, prefix_len + bitmap_len + blocks * width)?;
                let (bitmap, list) = secondary[prefix_len..].split_at(bitmap_len);
                (Some(bitmap), Fields(list))
            };
            for block in 0..group.ndblks {
                let Some(address) = list.address(context)? else { continue };
                let first = geometry.idx_blk_elmts() + group.start_idx + block * count;
                let is_written =
                    |page| bitmap.is_none_or(|bitmap| bit(bitmap, block * pages + page));
                self.data_block(
                    &DataBlock { address, prefix_len, first, count, entry_len, page_len },
                    is_written,
                )?;
            }
        }
        Ok(())
    }
}
