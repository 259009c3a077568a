//! Sends finished parts of an output to the disk early, so that the final sync has little to do.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};

use super::{WorkFile, os};
use crate::bytes::Object;

/// Below this size, the final sync is quick anyway.
const MIN_BYTES: usize = 8 << 20;

/// A shorter range is left to the final sync: it would be a small request to the disk.
const MIN_RANGE_BYTES: usize = MIN_BYTES / 32;

/// A thread of its own, because the call waits for room in the disk's queue, and the tile that
/// was written is needed for the next unit.
pub struct Writeback(Option<Sender<Range<usize>>>);

impl Writeback {
    /// For an array of `bytes` in `file`. Without a thread, the final sync does it all.
    pub fn new(file: &WorkFile, bytes: usize) -> Self {
        if bytes < MIN_BYTES {
            return Self(None);
        }
        let file = file.clone();
        let (sender, ranges) = mpsc::channel();
        let serve = move || {
            for range in ranges {
                os::write_back(file.handle(), range);
            }
        };
        let thread = std::thread::Builder::new().name("einstream-sync".into()).spawn(serve);
        Self(thread.is_ok().then_some(sender))
    }

    /// Hears that these bytes of the file are written.
    pub fn send(&self, bytes: Range<usize>) {
        if let Some(sender) = self.0.as_ref().filter(|_| bytes.len() >= MIN_RANGE_BYTES) {
            _ = sender.send(bytes);
        }
    }
}

/// The same for a file that grows at its end.
pub struct Tail {
    writeback: Writeback,
    unsent: Range<usize>,
}

impl Tail {
    pub fn new(file: &WorkFile) -> Self {
        let end = file.len() as usize;
        Self { writeback: Writeback::new(file, MIN_BYTES), unsent: end..end }
    }

    /// Hears that the file is `bytes` longer.
    pub fn grown(&mut self, bytes: usize) {
        self.unsent.end += bytes;
        if self.unsent.len() >= MIN_BYTES {
            self.writeback.send(self.unsent.clone());
            self.unsent.start = self.unsent.end;
        }
    }
}
