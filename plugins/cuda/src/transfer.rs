//! Copies between the host and the device.
//!
//! The bus only reads and writes pinned memory, and one thread cannot fill that as fast as the bus
//! empties it. So several threads each pass pieces through a small pinned buffer of their own. Those
//! buffers are all the host memory that the plugin takes, whatever the size of the job.

use std::sync::{Mutex, PoisonError};

use cudarc::driver::{DriverError, result as driver, sys};
use einstream_sdk::Result;

use crate::memory::DeviceAddress;

/// The most threads that copy at once.
const CHANNELS: usize = 8;

/// A piece stays in a core's second-level cache between the processor's copy and the bus's.
const PIECE_BYTES: usize = 1 << 20;

/// One thread's way to the device.
struct Channel {
    context: sys::CUcontext,
    stream: sys::CUstream,
    pinned: &'static mut [u8],
}

// SAFETY: CUDA's handles may be used from any thread on which their context is current.
unsafe impl Send for Channel {}

pub struct Bus {
    channels: Vec<Channel>,
}

impl Bus {
    /// `context` must be current.
    pub fn new(context: sys::CUcontext) -> Result<Self> {
        // SAFETY: the memory is fresh, is cleared before it is lent, and is never freed.
        let pinned = unsafe {
            let start = driver::malloc_host(CHANNELS * PIECE_BYTES, 0)?.cast::<u8>();
            start.write_bytes(0, CHANNELS * PIECE_BYTES);
            std::slice::from_raw_parts_mut(start, CHANNELS * PIECE_BYTES)
        };
        let mut channels = Vec::new();
        for pinned in pinned.chunks_mut(PIECE_BYTES) {
            let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
            channels.push(Channel { context, stream, pinned });
        }
        Ok(Self { channels })
    }

    /// Copies `from` to the device, and waits until it is there.
    ///
    /// # Safety
    /// `to` must have room for it, and no work on the device may be using that room.
    pub unsafe fn upload(&mut self, from: &[u8], to: DeviceAddress, threads: usize) -> Result<()> {
        self.share_out(from.chunks(PIECE_BYTES), threads, |channel, offset, piece| {
            let pinned = &mut channel.pinned[..piece.len()];
            pinned.copy_from_slice(piece);
            // SAFETY: the caller vouches for the room, and the copy ends before `pinned` is reused.
            unsafe {
                driver::memcpy_htod_async((to + offset) as _, pinned, channel.stream)?;
                driver::stream::synchronize(channel.stream)
            }
        })
    }

    /// Fills `to` from the device.
    ///
    /// # Safety
    /// `from` must have as many bytes, and the work that writes them must have ended.
    pub unsafe fn download(
        &mut self,
        from: DeviceAddress,
        to: &mut [u8],
        threads: usize,
    ) -> Result<()> {
        self.share_out(to.chunks_mut(PIECE_BYTES), threads, |channel, offset, piece| {
            let pinned = &mut channel.pinned[..piece.len()];
            // SAFETY: the caller vouches for the bytes, and the copy ends before `pinned` is read.
            unsafe {
                driver::memcpy_dtoh_async(pinned, (from + offset) as _, channel.stream)?;
                driver::stream::synchronize(channel.stream)?;
            }
            piece.copy_from_slice(pinned);
            Ok(())
        })
    }

    /// Calls `copy` for each piece and its offset in bytes, on up to `threads` threads.
    fn share_out<Piece>(
        &mut self,
        pieces: impl ExactSizeIterator<Item = Piece> + Send,
        threads: usize,
        copy: impl Fn(&mut Channel, usize, Piece) -> std::result::Result<(), DriverError> + Sync,
    ) -> Result<()> {
        let helper_count = threads.min(pieces.len()).saturating_sub(1);
        let pieces = Mutex::new(pieces.enumerate());
        let next_piece = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = |channel: &mut Channel| -> std::result::Result<(), DriverError> {
            // SAFETY: the context is never released.
            unsafe { driver::ctx::set_current(channel.context)? };
            while let Some((index, piece)) = next_piece() {
                copy(channel, index * PIECE_BYTES, piece)?;
            }
            Ok(())
        };
        let (first, others) = self.channels.split_first_mut().ok_or("there is no channel")?;
        std::thread::scope(|scope| {
            let helpers: Vec<_> = others
                .iter_mut()
                .take(helper_count)
                .map(|channel| scope.spawn(|| drain(channel)))
                .collect();
            drain(first)?;
            for helper in helpers {
                helper.join().map_err(|_| "a copying thread panicked")??;
            }
            Ok(())
        })
    }
}
