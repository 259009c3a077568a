//! Sends finished parts of an output to the disk early, so that the final sync has little to do.

use std::fs::File;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};

use einstream_tensor::{Layout, Region};

use crate::os;

/// Below this size, the final sync is quick anyway.
const MIN_BYTES: usize = 8 << 20;

/// A thread of its own, because the call waits for room in the disk's queue, and the tile that
/// was written is needed for the next unit.
pub struct Writeback(Option<Sender<Range<usize>>>);

impl Writeback {
    /// For an array of `bytes` in `file`. Without a thread, the final sync does it all.
    pub fn new(file: &File, bytes: usize) -> Self {
        let start = || {
            let (file, (sender, ranges)) = (file.try_clone().ok()?, mpsc::channel());
            let serve = move || ranges.into_iter().for_each(|range| os::write_back(&file, range));
            std::thread::Builder::new().name("einstream-sync".into()).spawn(serve).ok()?;
            Some(sender)
        };
        Self((bytes >= MIN_BYTES).then(start).flatten())
    }

    /// Hears that `region` of the array at `layout` is written. Only a box that ends its rows sends
    /// them: parts of rows would reach the disk as many small requests, several times slower.
    pub fn written(&self, layout: &Layout, region: &Region) {
        let mut rows = region.clone();
        for &axis in layout.order().iter().skip_while(|&&axis| region.shape[axis] == 1).skip(1) {
            if region.end(axis) < layout.shape[axis] {
                return;
            }
            (rows.start[axis], rows.shape[axis]) = (0, layout.shape[axis]);
        }
        let rows = layout.slice(&rows);
        self.send(rows.offset..rows.offset + rows.reach().unwrap_or_default().len());
    }

    /// Hears that these bytes of the file are written.
    pub fn send(&self, bytes: Range<usize>) {
        if let Some(sender) = self.0.as_ref().filter(|_| bytes.len() >= MIN_BYTES / 32) {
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
    pub fn new(file: &File) -> Self {
        let end = file.metadata().map_or(0, |file| file.len() as usize);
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
