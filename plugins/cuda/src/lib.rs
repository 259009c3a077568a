//! Products, convolutions and quantization on the first NVIDIA GPU. The libraries are loaded at run
//! time, so building needs none of them.
//!
//! Products need only the driver and cuBLASLt. The other operations have kernels of our own, and are
//! not offered where NVRTC cannot compile those.

mod convolution;
mod cublas;
mod kernels;
mod memory;
mod product;
mod scaling;
mod transfer;

use std::sync::{Mutex, PoisonError};

use cudarc::cublaslt;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{result as driver, sys};
use einstream_sdk::{Export, Result, abi, arrays, status, text};

use cublas::Cublas;
use kernels::Kernels;
use memory::{Buffer, Rows, copy_rows};
use transfer::Bus;

struct Gpu {
    context: sys::CUcontext,
    /// All arithmetic is on this stream, and has ended when a call returns.
    stream: sys::CUstream,
    bus: Bus,
    cublas: Cublas,
    kernels: Option<Kernels>,
    /// The factors and the sums of a product.
    a: Buffer,
    b: Buffer,
    c: Buffer,
    /// The stamps of the factors in `a` and `b`, or zeros.
    stamps: [usize; 2],
    /// A convolution's input.
    images: Buffer,
    /// An array as the host lays it out, where that differs from what cuBLASLt needs.
    spare: Buffer,
}

// SAFETY: CUDA's handles may be used from any thread on which their context is current.
unsafe impl Send for Gpu {}

impl Gpu {
    /// Waits for the work that was started.
    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        Ok(unsafe { driver::stream::synchronize(self.stream) }?)
    }

    /// Copies rows of `row_bytes` to the device, and there fills them up to the pitch of `to`.
    ///
    /// # Safety
    /// `to` must have room for as many rows, and no work may be under way.
    unsafe fn upload_rows(
        &mut self,
        from: &[u8],
        row_bytes: usize,
        to: Rows,
        threads: usize,
    ) -> Result<()> {
        // SAFETY: passed on to the caller; `spare` is reserved for `from`.
        unsafe {
            if to.pitch == row_bytes {
                return self.bus.upload(from, to.address, threads);
            }
            let dense = Rows { address: self.spare.reserve(from.len())?, pitch: row_bytes };
            self.bus.upload(from, dense.address, threads)?;
            copy_rows(dense, to, from.len() / row_bytes, self.stream)?;
        }
        self.wait()
    }
}

static GPU: Mutex<Option<Gpu>> = Mutex::new(None);

/// Calls `work` with the GPU, and with the stamps of the factors that it holds. Any call may overwrite
/// those, so they are forgotten unless `work` notes them again.
fn with_gpu(work: impl FnOnce(&mut Gpu, [usize; 2]) -> Result<()>) -> abi::Status {
    status(|| {
        let mut gpu = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = gpu.as_mut().ok_or("the device is not open")?;
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(gpu.context)? };
        let held = std::mem::take(&mut gpu.stamps);
        work(gpu, held)
    })
}

unsafe extern "C" fn multiply(job: *const abi::Product) -> abi::Status {
    // SAFETY: the host passes a job that is valid during the call.
    with_gpu(|gpu, held| unsafe {
        let job = &einstream_sdk::product(job);
        let is_held = |side: usize| held[side] != 0 && held[side] == job.stamps[side];
        product::multiply(gpu, job, arrays(job), [is_held(0), is_held(1)])?;
        gpu.stamps = job.stamps;
        Ok(())
    })
}

unsafe extern "C" fn convolve(job: *const abi::Convolution) -> abi::Status {
    // SAFETY: as for `multiply`.
    with_gpu(|gpu, _| unsafe { convolution::convolve(gpu, &*job) })
}

unsafe extern "C" fn quantize(job: *const abi::Quantization) -> abi::Status {
    // SAFETY: as for `multiply`.
    with_gpu(|gpu, _| unsafe { scaling::convert(gpu, &*job, true) })
}

unsafe extern "C" fn dequantize(job: *const abi::Quantization) -> abi::Status {
    // SAFETY: as for `multiply`.
    with_gpu(|gpu, _| unsafe { scaling::convert(gpu, &*job, false) })
}

/// The first GPU, or what must be installed to use one.
fn find_device() -> Result<sys::CUdevice> {
    // SAFETY: these only try to load the libraries.
    let (has_driver, has_cublas) =
        unsafe { (sys::is_culib_present(), cublaslt::sys::is_culib_present()) };
    if !has_driver {
        return Err("there is no NVIDIA driver; it needs version 525 or later, and a GPU".into());
    }
    let device = driver::init()
        .and_then(|()| driver::device::get(0))
        .map_err(|error| format!("the NVIDIA driver has no GPU: {error}"))?;
    if !has_cublas {
        return Err("cuBLASLt is not on the library path; install CUDA 12 or 13".into());
    }
    Ok(device)
}

fn attribute(device: sys::CUdevice, which: sys::CUdevice_attribute) -> Result<i32> {
    // SAFETY: the device is the driver's own.
    Ok(unsafe { driver::device::get_attribute(device, which) }?)
}

/// The peak rate in double precision, without tensor cores.
fn flops_per_second(device: sys::CUdevice, architecture: i32) -> Result<f64> {
    // Multiply-adds in single precision that a multiprocessor starts each cycle.
    let lanes = if matches!(architecture, 60 | 70..=80) { 64.0 } else { 128.0 };
    let processors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let kilohertz = attribute(device, CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
    let slowdown = attribute(device, CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?;
    Ok(2.0 * lanes * f64::from(processors) * 1e3 * f64::from(kilohertz) / f64::from(slowdown))
}

fn start(host: &mut abi::Device) -> Result<()> {
    let device = find_device()?;
    let architecture = 10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    // SAFETY: the handles are the driver's own.
    let (context, memory_bytes) = unsafe {
        let context = driver::primary_ctx::retain(device)?;
        driver::ctx::set_current(context)?;
        (context, driver::device::total_mem(device)?)
    };

    let mut description = driver::device::get_name(device)?;
    let kernels = Kernels::load(host, architecture);
    match &kernels {
        Ok(_) => {
            host.convolve = (architecture >= 70).then_some(convolve);
            host.quantize = Some(quantize);
            host.dequantize = Some(dequantize);
        }
        Err(why) => description += &format!(" (products only: {why})"),
    }
    host.kind = 1;
    host.description = text(&description).into_raw();
    host.dtypes = abi::F32 | abi::F64 | abi::C64 | abi::C128;
    if architecture >= 70 {
        host.dtypes |= abi::I8;
    }
    if architecture >= 80 {
        host.dtypes |= abi::BF16;
    }
    // Three arrays of up to 16 bytes an element, and room for others.
    host.max_elements = (memory_bytes / 128).min(1 << 28);
    host.min_flops = 2e7;
    host.flops_per_second = flops_per_second(device, architecture)?;
    host.multiply = Some(multiply);

    *GPU.lock().unwrap_or_else(PoisonError::into_inner) = Some(Gpu {
        context,
        stream: driver::stream::create(driver::stream::StreamKind::NonBlocking)?,
        bus: Bus::new(context)?,
        cublas: Cublas::new()?,
        kernels: kernels.ok(),
        a: Buffer::default(),
        b: Buffer::default(),
        c: Buffer::default(),
        stamps: [0; 2],
        images: Buffer::default(),
        spare: Buffer::default(),
    });
    Ok(())
}

unsafe extern "C" fn open(device: *mut abi::Device) -> abi::Status {
    // SAFETY: the host passes a struct with at least the first version's fields.
    status(|| start(unsafe { &mut *device }))
}

#[unsafe(no_mangle)]
extern "C" fn einstream_plugin() -> *const abi::Plugin {
    static PLUGIN: Export = Export::new(c"cuda", open);
    &PLUGIN.0
}
