//! Encoded chunks that wait to join an HDF5 file.
//!
//! The library keeps a dataset's index in memory until the file is closed, so after a kill the
//! chunks in it could not be found. Here a table at the start has a slot for each chunk, and the
//! chunks follow in the order that they came.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use einstream_tensor::{Error, ErrorKind, Result};

use crate::claim::{SPOOL, Site, open_hidden};
use crate::raw::RawFile;

/// Where a chunk lies. All zeros if there is none.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Slot {
    offset: u64,
    len: u32,
    filter_mask: u32,
}

pub struct Spool {
    file: RawFile,
    end: AtomicU64,
}

impl Spool {
    /// Opens the spool for `chunks` chunks, with those that an earlier run left. Messages call it
    /// `shown`.
    pub fn open(site: &Site, shown: &std::path::Path, chunks: usize) -> Result<Self> {
        let open = || {
            let file = open_hidden(&site.hidden(SPOOL))?;
            let end = file.metadata()?.len().max((chunks * size_of::<Slot>()) as u64);
            file.set_len(end)?;
            Ok(Self { file: RawFile::new(file, shown, 0), end: AtomicU64::new(end) })
        };
        open().map_err(|cause| Error::io(ErrorKind::Output, "write", shown, &cause))
    }

    fn set(&self, number: usize, slot: Slot) -> Result<()> {
        self.file.write_at((number * size_of::<Slot>()) as u64, bytemuck::bytes_of(&slot))
    }

    pub fn put(&self, number: usize, stored: &[u8], filter_mask: u32) -> Result<()> {
        let offset = self.end.fetch_add(stored.len() as u64, Relaxed);
        self.file.write_at(offset, stored)?;
        self.set(number, Slot { offset, len: stored.len() as u32, filter_mask })
    }

    pub fn remove(&self, number: usize) -> Result<()> {
        self.set(number, Slot::default())
    }

    /// Reads a chunk into `stored` and returns its filter mask, if it is there.
    pub fn get(&self, number: usize, stored: &mut Vec<u8>) -> Result<Option<u32>> {
        let mut slot = Slot::default();
        self.file
            .read_at((number * size_of::<Slot>()) as u64, bytemuck::bytes_of_mut(&mut slot))?;
        if slot.len == 0 || slot.offset.saturating_add(slot.len.into()) > self.end.load(Relaxed) {
            return Ok(None);
        }
        stored.resize(slot.len as usize, 0);
        self.file.read_at(slot.offset, stored).map(|()| Some(slot.filter_mask))
    }
}
