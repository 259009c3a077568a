//! Encoded chunks that are not yet in an HDF5 file's index.
//!
//! An index is written last, so after a kill the chunks could not be found. Here a table has a slot
//! for each chunk. The chunks follow in the order that they came: behind the table, or at the end
//! of the HDF5 file itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use einstream_tensor::{Error, ErrorKind, Layout, Result, View, ViewMut};

use crate::Site;
use crate::bytes::{Object, WorkFile, Writeback};
use crate::formats::boxes::{read_box, write_box};

/// A plain chunk of this size or more begins on a page.
const ALIGNED_BYTES: u32 = 256 << 10;
const PAGE_BYTES: u64 = 4096;

/// Where a chunk lies. All zeros if there is none.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Slot {
    pub offset: u64,
    pub len: u32,
    pub filter_mask: u32,
}

pub struct Spool {
    /// A [`Slot`] for each chunk of the grid.
    table: WorkFile,
    /// The file that holds the chunks: the table's, or the output.
    data: WorkFile,
    /// Where this run's chunks begin.
    start: u64,
    end: AtomicU64,
    /// Held while a chunk that several threads may write parts of gets its place.
    placing: Mutex<()>,
    writeback: Writeback,
}

impl Spool {
    /// Opens the spool for `chunks` chunks of `output`, with those that an earlier run left.
    pub fn open(site: &Site, output: &WorkFile, chunks: usize, is_in_place: bool) -> Result<Self> {
        let failed = |cause| Error::io(ErrorKind::Output, "write", output.path(), &cause);
        let table = site.open_spool(output.path()).map_err(failed)?;
        let is_old = table.measure().map_err(failed)? > 0;
        table.grow_to((chunks * size_of::<Slot>()) as u64).map_err(failed)?;
        let data = if is_in_place { output.clone() } else { table.clone() };
        let start = data.measure().map_err(failed)?;
        let spool = Self {
            start,
            end: AtomicU64::new(start),
            placing: Mutex::new(()),
            // Chunks that are copied later need not reach the disk from here.
            writeback: Writeback::new(&data, if is_in_place { usize::MAX } else { 0 }),
            table,
            data,
        };
        // After a power cut, a slot may have reached the disk without its chunk.
        for number in (0..chunks).take_while(|_| is_old) {
            if spool
                .slot(number)?
                .is_some_and(|slot| slot.offset.saturating_add(slot.len.into()) > spool.start)
            {
                spool.remove(number)?;
            }
        }
        Ok(spool)
    }

    /// Whether an earlier run left chunks behind the table for so many `chunks`.
    pub fn holds_chunks(site: &Site, chunks: usize) -> bool {
        site.spool_len() > (chunks * size_of::<Slot>()) as u64
    }

    /// Where the last chunk ends.
    pub fn end(&self) -> u64 {
        self.end.load(Relaxed)
    }

    /// Where the chunk `number` lies, if it is there.
    pub fn slot(&self, number: usize) -> Result<Option<Slot>> {
        let mut slot = Slot::default();
        self.table
            .read_at((number * size_of::<Slot>()) as u64, bytemuck::bytes_of_mut(&mut slot))?;
        Ok((slot.len > 0).then_some(slot))
    }

    fn set(&self, number: usize, slot: Slot) -> Result<()> {
        self.table.write_at((number * size_of::<Slot>()) as u64, bytemuck::bytes_of(&slot))
    }

    /// Stores a chunk, where this run put it before if it still fits there. Otherwise that place is left
    /// as a gap.
    pub fn put(&self, number: usize, stored: &[u8], filter_mask: u32) -> Result<()> {
        let len = stored.len() as u32;
        let offset = match self.slot(number)? {
            Some(old) if old.len >= len && old.offset >= self.start => old.offset,
            _ => self.end.fetch_add(len.into(), Relaxed),
        };
        self.data.write_at(offset, stored)?;
        self.writeback.send(offset as usize..offset as usize + stored.len());
        self.set(number, Slot { offset, len, filter_mask })
    }

    /// Writes `data` at `layout` within a plain chunk of `len` bytes, which starts as zeros.
    pub fn put_part(
        &self,
        number: usize,
        len: u32,
        mut layout: Layout,
        data: &View<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let placing = self.placing.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = match self.slot(number)? {
            Some(slot) => slot,
            None => {
                // Parts that share a page would have it sent to the disk twice.
                let step = if len >= ALIGNED_BYTES { PAGE_BYTES } else { 1 };
                let offset = self.end().next_multiple_of(step);
                self.end.store(offset + u64::from(len), Relaxed);
                if layout.run_bytes() < len as usize {
                    self.data.reserve_at(offset, len.into())?;
                }
                let slot = Slot { offset, len, filter_mask: 0 };
                self.set(number, slot)?;
                slot
            }
        };
        drop(placing);
        layout.offset += slot.offset as usize;
        let bytes = write_box(&self.data, &layout, data, workspace)?;
        if layout.run_bytes() as u64 == bytes {
            self.writeback.send(layout.offset..layout.offset + bytes as usize);
        }
        Ok(bytes)
    }

    /// Reads `layout` within a plain chunk.
    pub fn read_part(
        &self,
        number: usize,
        mut layout: Layout,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let Some(slot) = self.slot(number)? else {
            into.fill(&[0; 16][..layout.dtype.size()]);
            return Ok(0);
        };
        layout.offset += slot.offset as usize;
        read_box(&self.data, &layout, into, workspace)
    }

    pub fn remove(&self, number: usize) -> Result<()> {
        self.set(number, Slot::default())
    }

    /// Reads the chunk in `slot` into `stored`, which has its length.
    pub fn read(&self, slot: Slot, stored: &mut [u8]) -> Result<()> {
        self.data.read_at(slot.offset, stored)
    }
}
