//! Memory on the device, with its pinned twin on the host. Both are kept, and only ever grow.

use cudarc::driver::{result as driver, sys};
use einstream_sdk::Result;

#[derive(Default)]
pub struct Buffer {
    device: usize,
    host: Option<&'static mut [u8]>,
    capacity: usize,
}

impl Buffer {
    /// The address of room for `len` bytes on the device. No work on the buffer may be under way
    /// if it has to grow.
    pub fn reserve(&mut self, len: usize) -> Result<usize> {
        if len > self.capacity {
            let old = std::mem::take(self);
            // SAFETY: each was allocated by the matching call, and is not used again.
            unsafe {
                (old.capacity > 0).then(|| driver::free_sync(old.device as _)).transpose()?;
                old.host.map(|host| driver::free_host(host.as_mut_ptr().cast())).transpose()?;
                self.device = driver::malloc_sync(len)? as usize;
            }
            self.capacity = len;
        }
        Ok(self.device)
    }

    /// The first `len` bytes on the host.
    pub fn host(&mut self, len: usize) -> Result<&mut [u8]> {
        self.reserve(len)?;
        if self.host.is_none() {
            // SAFETY: the memory is fresh, is cleared before it is lent, and is freed only by `reserve`.
            self.host = Some(unsafe {
                let start = driver::malloc_host(self.capacity, 0)?.cast::<u8>();
                start.write_bytes(0, self.capacity);
                std::slice::from_raw_parts_mut(start, self.capacity)
            });
        }
        Ok(&mut self.host.as_deref_mut().unwrap_or_default()[..len])
    }

    /// Has `fill` write `len` bytes, and starts copying them to the device. Returns their address there.
    pub fn upload(
        &mut self,
        len: usize,
        stream: sys::CUstream,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<usize> {
        let device = self.reserve(len)?;
        let host = self.host(len)?;
        fill(host);
        // SAFETY: both have `len` bytes, and live on.
        unsafe { driver::memcpy_htod_async(device as _, host, stream)? };
        Ok(device)
    }

    /// Starts copying `len` bytes from the device, to be had from `host` once the stream is done.
    pub fn download(&mut self, len: usize, stream: sys::CUstream) -> Result<()> {
        let device = self.reserve(len)?;
        // SAFETY: both have `len` bytes, and live on.
        unsafe { driver::memcpy_dtoh_async(self.host(len)?, device as _, stream)? };
        Ok(())
    }
}

/// A stream, with the buffers that its work uses.
pub struct Lane {
    pub stream: sys::CUstream,
    pub input: Buffer,
    pub output: Buffer,
    pub workspace: Buffer,
}

impl Lane {
    pub fn new() -> Result<Self> {
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
        let (input, output, workspace) = Default::default();
        Ok(Self { stream, input, output, workspace })
    }

    /// Waits for its work.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { driver::stream::synchronize(self.stream)? };
        Ok(())
    }
}
