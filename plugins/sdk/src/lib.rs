//! The plugin ABI for plugins in Rust, and the way from their errors to its messages.

#[path = "../../../crates/backend/src/plugin/abi.rs"]
pub mod abi;

use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A plugin's description, which only points to constants.
pub struct Export(pub abi::Plugin);

impl Export {
    pub const fn new(
        name: &'static CStr,
        open: unsafe extern "C" fn(*mut abi::Device) -> abi::Status,
    ) -> Self {
        Self(abi::Plugin {
            size: size_of::<abi::Plugin>(),
            abi_version: abi::ABI_VERSION,
            name: name.as_ptr(),
            open: Some(open),
        })
    }
}

// SAFETY: nothing is written through its pointers.
unsafe impl Sync for Export {}

/// Runs one call of the ABI. A panic must not cross into the host, so it is an error too.
pub fn status(call: impl FnOnce() -> Result<()>) -> abi::Status {
    static MESSAGE: Mutex<Option<CString>> = Mutex::new(None);
    let message = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return std::ptr::null(),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.downcast::<String>().map_or("it panicked".into(), |text| *text),
    };
    MESSAGE.lock().unwrap_or_else(PoisonError::into_inner).insert(text(&message)).as_ptr()
}

/// `string` as C has it.
pub fn text(string: &str) -> CString {
    CString::new(string.replace('\0', " ")).unwrap_or_default()
}

/// The bytes in a factor's element, and in a result's.
pub fn sizes(dtype: usize) -> (usize, usize) {
    match dtype {
        abi::I8 => (1, 4),
        abi::BF16 => (2, 4),
        abi::F32 => (4, 4),
        abi::F64 | abi::C64 => (8, 8),
        _ => (16, 16),
    }
}

/// The bytes of A, B and C.
///
/// # Safety
/// `job` must be the host's, and the slices must not outlive the call.
pub unsafe fn arrays<'a>(job: &abi::Product) -> (&'a [u8], &'a [u8], &'a mut [u8]) {
    let (factor, sum) = sizes(job.dtype);
    // SAFETY: the header promises arrays of these lengths.
    unsafe {
        (
            std::slice::from_raw_parts(job.a.cast(), job.batch * job.rows * job.depth * factor),
            std::slice::from_raw_parts(job.b.cast(), job.batch * job.columns * job.depth * factor),
            std::slice::from_raw_parts_mut(job.c.cast(), job.batch * job.rows * job.columns * sum),
        )
    }
}

/// Copies rows of `from_pitch` bytes to rows of `to_pitch`, cutting them or filling them with zeros.
pub fn copy_rows(from: &[u8], from_pitch: usize, to: &mut [u8], to_pitch: usize) {
    let len = from_pitch.min(to_pitch);
    for (to, from) in to.chunks_mut(to_pitch).zip(from.chunks(from_pitch)) {
        to[..len].copy_from_slice(&from[..len]);
        to[len..].fill(0);
    }
}

/// A copy of the host's product. What an older host lacks is zero, which for a stamp means none.
///
/// # Safety
/// `job` must be the host's.
pub unsafe fn product(job: *const abi::Product) -> abi::Product {
    // SAFETY: zeros are valid in every field, and the host's struct has as many bytes as it says first.
    unsafe {
        let mut copy: abi::Product = std::mem::zeroed();
        let len = job.cast::<usize>().read().min(size_of::<abi::Product>());
        (&raw mut copy).cast::<u8>().copy_from_nonoverlapping(job.cast(), len);
        copy
    }
}
