//! Memory on the device. It is kept between calls, and only ever grows.

use cudarc::driver::{result as driver, sys};
use einstream_sdk::Result;

/// An address in the device's memory.
pub type DeviceAddress = usize;

#[derive(Default)]
pub struct Buffer {
    address: DeviceAddress,
    capacity: usize,
}

impl Buffer {
    /// The address of room for `len` bytes. What it held is lost if it has to grow.
    pub fn reserve(&mut self, len: usize) -> Result<DeviceAddress> {
        if len > self.capacity {
            let old = std::mem::take(self);
            // SAFETY: the old memory came from `malloc_sync`, and freeing waits for work on it.
            unsafe {
                if old.capacity > 0 {
                    driver::free_sync(old.address as _)?;
                }
                self.address = driver::malloc_sync(len)? as usize;
            }
            self.capacity = len;
        }
        Ok(self.address)
    }
}

/// Rows of bytes on the device, each `pitch` bytes after the last.
#[derive(Clone, Copy)]
pub struct Rows {
    pub address: DeviceAddress,
    pub pitch: usize,
}

/// Starts copying `count` rows, cutting each to the pitch of `to` or filling it up with zeros.
///
/// # Safety
/// Both must have `count` whole rows.
pub unsafe fn copy_rows(from: Rows, to: Rows, count: usize, stream: sys::CUstream) -> Result<()> {
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: std::ptr::null(),
        srcDevice: from.address as _,
        srcArray: std::ptr::null_mut(),
        srcPitch: from.pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: std::ptr::null_mut(),
        dstDevice: to.address as _,
        dstArray: std::ptr::null_mut(),
        dstPitch: to.pitch,
        WidthInBytes: from.pitch.min(to.pitch),
        Height: count,
    };
    // SAFETY: passed on to the caller.
    unsafe {
        if to.pitch > from.pitch {
            driver::memset_d8_async(to.address as _, 0, count * to.pitch, stream)?;
        }
        Ok(sys::cuMemcpy2DAsync_v2(&copy, stream).result()?)
    }
}
