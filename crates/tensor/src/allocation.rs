//! Large pieces of memory.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, ErrorKind, OptionName, Result, format_size, message};

/// From this size on memory is mapped, so that freeing it returns it to the system.
const MIN_MAPPED_BYTES: usize = 128 << 10;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const LINE_BYTES: usize = 64;

enum Storage {
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

/// Bytes that start on a cache line, and are zero when new.
pub struct Allocation {
    storage: Storage,
    /// Where its bytes begin in the storage.
    start: usize,
    len: usize,
    capacity: usize,
}

impl Allocation {
    /// `len` bytes, on huge pages if they are many.
    pub fn new(len: usize) -> Result<Self> {
        if len < MIN_MAPPED_BYTES {
            let bytes = vec![0; len + LINE_BYTES];
            let start = bytes.as_ptr().align_offset(LINE_BYTES);
            return Ok(Self { storage: Storage::Heap(bytes), start, len, capacity: len });
        }
        let slack = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let map = MmapMut::map_anon(len.saturating_add(slack)).map_err(|cause| {
            let size = format_size(len as f64);
            let refusal =
                message!("the system refused {size} of memory ({cause}); give a smaller ");
            Error::of_kind(ErrorKind::Memory, refusal.then(OptionName::Memory))
        })?;
        let start = map.as_ptr().align_offset(slack.max(LINE_BYTES));
        #[cfg(target_os = "linux")]
        if slack > 0 {
            _ = map.advise_range(
                memmap2::Advice::HugePage,
                start,
                len / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
            );
        }
        Ok(Self { storage: Storage::Mapped(map), start, len, capacity: len })
    }

    /// The length that it was made with.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Makes it stand for its first `len` bytes, and keeps the rest.
    ///
    /// # Panics
    /// If that is over its capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }
}

impl Deref for Allocation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => &bytes[self.start..][..self.len],
            Storage::Mapped(map) => &map[self.start..][..self.len],
        }
    }
}

impl DerefMut for Allocation {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[self.start..][..self.len],
            Storage::Mapped(map) => &mut map[self.start..][..self.len],
        }
    }
}

impl AsRef<[u8]> for Allocation {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
