//! Tells a device that a piece has a factor in common with the piece before, so that it need not be
//! sent again.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use einstream_tensor::Region;

/// The stamps of one product's pieces. No two products share a stamp, since the calls of several jobs
/// may reach one device in turns.
#[derive(Default)]
pub struct Stamps {
    /// By factor: its last box, and the stamp of that.
    last: [(Region, usize); 2],
}

impl Stamps {
    /// The stamps for a piece that has these boxes of the two factors.
    pub fn of(&mut self, boxes: [Region; 2]) -> [usize; 2] {
        static ISSUED: AtomicUsize = AtomicUsize::new(0);
        for (last, region) in self.last.iter_mut().zip(boxes) {
            if last.0 != region {
                *last = (region, ISSUED.fetch_add(1, Relaxed) + 1);
            }
        }
        self.last.each_ref().map(|(_, stamp)| *stamp)
    }
}
