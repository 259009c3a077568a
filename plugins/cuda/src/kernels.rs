//! Our own kernels, which NVRTC compiles when the device opens.

use std::ffi::{CStr, c_void};

use cudarc::driver::{result as driver, sys};
use cudarc::nvrtc;
use einstream_sdk::{Result, abi, text};

const SOURCE: &str = include_str!("kernels.cu");

/// Blocks and their threads. Every kernel loops over what is left.
const GRID: (u32, u32) = (1024, 256);

/// The kernels as PTX, which the driver compiles on for any GPU.
fn compile() -> Result<String> {
    // SAFETY: it only tries to load the library.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err("NVRTC is not on the library path; install the CUDA 12 toolkit".into());
    }
    Ok(nvrtc::compile_ptx(SOURCE)?.to_src())
}

pub struct Kernels(sys::CUmodule);

impl Kernels {
    /// Loads them from the host's cache, or else compiles them.
    pub fn load(host: &abi::Device) -> Result<Self> {
        let key = text(SOURCE);
        // SAFETY: the host's functions take and give C strings, and so does the driver.
        unsafe {
            let known = host.recall.map(|recall| recall(key.as_ptr())).filter(|ptx| !ptx.is_null());
            if let Some(module) = known.and_then(|ptx| driver::module::load_data(ptx.cast()).ok()) {
                return Ok(Self(module));
            }
            let ptx = text(&compile()?);
            host.remember.into_iter().for_each(|remember| remember(key.as_ptr(), ptx.as_ptr()));
            Ok(Self(driver::module::load_data(ptx.as_ptr().cast())?))
        }
    }

    /// # Safety
    /// The arguments must be those of the kernel `name`, with addresses that are valid for it.
    pub unsafe fn launch(
        &self,
        name: &CStr,
        stream: sys::CUstream,
        arguments: &[usize],
    ) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|own| std::ptr::from_ref(own).cast_mut().cast()).collect();
        // SAFETY: passed on to the caller.
        unsafe {
            let function = driver::module::get_function(self.0, name.into())?;
            Ok(driver::launch_kernel(
                function,
                (GRID.0, 1, 1),
                (GRID.1, 1, 1),
                0,
                stream,
                &mut pointers,
            )?)
        }
    }
}

#[test]
fn the_kernels_compile() {
    let ptx = compile().unwrap();
    for name in ["interleave", "add_parts", "quantize", "dequantize"] {
        assert!(ptx.contains(&format!(".entry {name}(")), "{name}");
    }
}
