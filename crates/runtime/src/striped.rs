//! An array in memory that several lanes, or I/O threads, write at once.
//!
//! Their units interleave in it, so it cannot be split among them. It is cut into *stripes* of bytes
//! instead, each with a lock. Lanes seldom meet at one, since each has units that lie together.

use std::sync::{Mutex, MutexGuard, PoisonError};

use einstream_store::Sink;
use einstream_tensor::{ArrayInfo, Layout, Medium, Region, Result, View, ViewMut};

/// The least bytes in a stripe. Copying this much takes far longer than taking its lock.
const MIN_STRIPE_BYTES: usize = 64 << 10;

/// The most stripes, which keeps their table small beside any array.
const MAX_STRIPES: usize = 4096;

pub struct StripedMemory<'a> {
    info: ArrayInfo,
    layout: Layout,
    stripe_bytes: usize,
    stripes: Vec<Mutex<&'a mut [u8]>>,
}

impl<'a> StripedMemory<'a> {
    pub fn new(ViewMut { bytes, layout }: ViewMut<'a>) -> Self {
        let stripe_bytes = bytes.len().div_ceil(MAX_STRIPES).max(MIN_STRIPE_BYTES);
        Self {
            info: ArrayInfo::strided(layout.clone(), Medium::Memory),
            layout,
            stripe_bytes,
            stripes: bytes.chunks_mut(stripe_bytes).map(Mutex::new).collect(),
        }
    }
}

impl<'a> Sink for StripedMemory<'a> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn write(&self, region: &Region, data: &View<'_>, _workspace: &mut [u8]) -> Result<u64> {
        let mut held: Option<(usize, MutexGuard<'_, &'a mut [u8]>)> = None;
        self.layout.slice(region).for_each_run(&data.layout, |mut to, from, len| {
            let mut run = &data.bytes[from..from + len];
            while !run.is_empty() {
                let number = to / self.stripe_bytes;
                // One lock is given up before the next is taken.
                held.take_if(|(held_number, _)| *held_number != number);
                let (_, stripe) = held.get_or_insert_with(|| {
                    (number, self.stripes[number].lock().unwrap_or_else(PoisonError::into_inner))
                });
                let room = &mut stripe[to % self.stripe_bytes..];
                let (now, later) = run.split_at(run.len().min(room.len()));
                room[..now.len()].copy_from_slice(now);
                to += now.len();
                run = later;
            }
        });
        Ok(0)
    }
}
