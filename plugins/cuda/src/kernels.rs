//! Our own kernels, which NVRTC compiles when the device opens.

use std::ffi::{CStr, c_void};

use cudarc::driver::{result as driver, sys};
use cudarc::nvrtc;
use einstream_sdk::{Result, abi, text};

const SOURCE: &str = include_str!("kernels.cu");

/// Every kernel loops over what this many blocks of this many threads leave.
const BLOCKS: u32 = 1024;
const THREADS: u32 = 256;

/// The kernels as machine code for GPUs of `architecture`: 90 for compute capability 9.0.
///
/// PTX would serve any GPU, but a driver refuses PTX from a toolkit that is newer than itself.
fn machine_code(architecture: i32) -> Result<Vec<u8>> {
    let source = text(SOURCE);
    let program = nvrtc::result::create_program(&source, None)?;
    // SAFETY: the program lives until it is destroyed, and `code` has the size that NVRTC gave.
    unsafe {
        let code = (|| -> Result<Vec<u8>> {
            nvrtc::result::compile_program(program, &[format!("-arch=sm_{architecture}")])?;
            let mut len = 0;
            nvrtc::sys::nvrtcGetCUBINSize(program, &mut len).result()?;
            let mut code = vec![0u8; len];
            nvrtc::sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result()?;
            Ok(code)
        })();
        nvrtc::result::destroy_program(program)?;
        code
    }
}

/// What the driver can load for a GPU of `architecture`.
fn compile(architecture: i32) -> Result<Vec<u8>> {
    // SAFETY: it only tries to load the library.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err("NVRTC is not on the library path".into());
    }
    // A GPU that the toolkit does not know is newer than it, and so is that GPU's driver.
    machine_code(architecture)
        .or_else(|_| Ok(text(&nvrtc::compile_ptx(SOURCE)?.to_src()).into_bytes_with_nul()))
}

#[derive(Clone, Copy)]
pub struct Kernels(sys::CUmodule);

impl Kernels {
    /// Loads them from the host's cache, or else compiles them.
    pub fn load(host: &abi::Device, architecture: i32) -> Result<Self> {
        let key = text(&format!("sm_{architecture}\n{SOURCE}"));
        // SAFETY: the host's functions take and give C strings, and it checksums what it keeps.
        unsafe {
            let recalled = host.recall.map_or(std::ptr::null(), |recall| recall(key.as_ptr()));
            if !recalled.is_null()
                && let Ok(code) = hex::decode(CStr::from_ptr(recalled).to_bytes())
                && let Ok(module) = driver::module::load_data(code.as_ptr().cast())
            {
                return Ok(Self(module));
            }
            let code = compile(architecture)?;
            if let Some(remember) = host.remember {
                remember(key.as_ptr(), text(&hex::encode(&code)).as_ptr());
            }
            Ok(Self(driver::module::load_data(code.as_ptr().cast())?))
        }
    }

    /// # Safety
    /// The arguments must be those of the kernel `name`, with addresses that are valid for it.
    pub unsafe fn launch(
        self,
        name: &CStr,
        stream: sys::CUstream,
        arguments: &[usize],
    ) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect();
        // SAFETY: passed on to the caller.
        unsafe {
            let function = driver::module::get_function(self.0, name.into())?;
            let grid = (BLOCKS, 1, 1);
            let block = (THREADS, 1, 1);
            Ok(driver::launch_kernel(function, grid, block, 0, stream, &mut pointers)?)
        }
    }
}

#[test]
fn the_kernels_compile_to_machine_code() {
    let code = compile(80).unwrap();
    assert!(code.starts_with(b"\x7fELF"));
    for name in ["gather_patches", "scatter_sums", "quantize", "dequantize"] {
        assert!(String::from_utf8_lossy(&code).contains(&format!(".text.{name}")), "{name}");
    }
}

#[test]
fn a_gpu_that_the_toolkit_does_not_know_gets_ptx() {
    let code = compile(990).unwrap();
    assert!(String::from_utf8_lossy(&code).contains(".entry gather_patches("));
}
