//! Sends finished parts of an output to the disk early, so that the final sync has little to do.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, PoisonError};

use super::{WorkFile, os};
use crate::bytes::Object;

/// Below this size, the final sync is quick anyway.
const MIN_BYTES: usize = 8 << 20;

/// A shorter range would be a small request to the disk. It waits for its neighbours.
const MIN_RANGE_BYTES: usize = MIN_BYTES / 32;

/// Such ranges are sent once they have grown to this length.
const JOINED_BYTES: usize = MIN_BYTES / 2;

/// The most that wait: one for each of a few writers. Any older ones are left to the final sync.
const MAX_WAITING: usize = 64;

/// A thread of its own, because the call waits for room in the disk's queue, and the tile that
/// was written is needed for the next unit.
pub struct Writeback {
    sender: Option<Sender<Range<usize>>>,
    /// Short ranges that may yet grow, the oldest first.
    waiting: Mutex<Vec<Range<usize>>>,
}

impl Writeback {
    /// For an array of `bytes` in `file`. Without a thread, the final sync does it all.
    pub fn new(file: &WorkFile, bytes: usize) -> Self {
        if bytes < MIN_BYTES {
            return Self { sender: None, waiting: Mutex::default() };
        }
        let file = file.clone();
        let (sender, ranges) = mpsc::channel();
        let serve = move || {
            for range in ranges {
                os::write_back(file.handle(), range);
            }
        };
        let thread = std::thread::Builder::new().name("einstream-sync".into()).spawn(serve);
        Self { sender: thread.is_ok().then_some(sender), waiting: Mutex::default() }
    }

    /// Hears that these bytes of the file are written.
    pub fn send(&self, mut bytes: Range<usize>) {
        let Some(sender) = &self.sender else { return };
        if bytes.len() < MIN_RANGE_BYTES {
            let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(at) = waiting.iter().rposition(|range| range.end == bytes.start) {
                bytes.start = waiting.remove(at).start;
            }
            if bytes.len() < JOINED_BYTES {
                if waiting.len() == MAX_WAITING {
                    waiting.remove(0);
                }
                return waiting.push(bytes);
            }
        }
        _ = sender.send(bytes);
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
