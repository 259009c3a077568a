//! Places for results in one piece of memory, an *arena*.

use std::ops::Range;

/// Results begin on a cache line.
pub const ALIGNMENT: usize = 64;

/// The parts of an arena that are in use, in rising order.
#[derive(Default)]
pub struct Arena {
    taken: Vec<Range<usize>>,
    /// The end of the last part that it has ever had.
    pub len: usize,
}

impl Arena {
    /// The starts of parts of these sizes, which follow each other in the first gap that has room for all.
    pub fn take(&mut self, sizes: &[usize]) -> Vec<usize> {
        let sizes = sizes.iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        let total: usize = sizes.clone().sum();
        let mut end = 0;
        let mut at = 0;
        while let Some(next) = self.taken.get(at).filter(|next| next.start < end + total) {
            end = next.end;
            at += 1;
        }
        let mut parts = Vec::new();
        for bytes in sizes {
            parts.push(end..end + bytes);
            end += bytes;
        }
        self.len = self.len.max(end);
        let starts = parts.iter().map(|part| part.start).collect();
        self.taken.splice(at..at, parts);
        starts
    }

    pub fn free(&mut self, start: usize) {
        self.taken.remove(self.taken.partition_point(|part| part.start < start));
    }
}

/// An arena's memory, all but the part that is being written.
#[derive(Clone, Copy, Default)]
pub struct Around<'a> {
    before: &'a [u8],
    after: &'a [u8],
    /// Where `after` begins in the arena.
    after_start: usize,
}

impl<'a> Around<'a> {
    /// `memory` around `part`, and that part.
    pub fn split(memory: &'a mut [u8], part: Range<usize>) -> (Self, &'a mut [u8]) {
        let (before, rest) = memory.split_at_mut(part.start);
        let (written, after) = rest.split_at_mut(part.len());
        (Self { before, after, after_start: part.end }, written)
    }

    /// The bytes from `start` on.
    pub fn from(self, start: usize) -> &'a [u8] {
        match start.checked_sub(self.after_start) {
            Some(offset) => &self.after[offset..],
            None => &self.before[start..],
        }
    }
}
