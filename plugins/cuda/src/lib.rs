//! Products, convolutions and quantization on the first NVIDIA GPU. The libraries are loaded at run
//! time, so building needs none of them.
//!
//! This has never run on a GPU.

mod convolution;
mod kernels;
mod memory;
mod product;

use std::sync::{Mutex, PoisonError};

use cudarc::cublaslt;
use cudarc::driver::{result as driver, sys};
use einstream_sdk::{Export, Result, abi, arrays, status, text};

use convolution::Cudnn;
use kernels::Kernels;
use memory::{Buffer, Lane};

struct Gpu {
    context: sys::CUcontext,
    cublas: cublaslt::sys::cublasLtHandle_t,
    cudnn: Option<Cudnn>,
    kernels: Kernels,
    lanes: [Lane; 2],
    /// What both lanes read.
    shared: Buffer,
}

// SAFETY: CUDA's handles may be used from any thread on which their context is current.
unsafe impl Send for Gpu {}

static GPU: Mutex<Option<Gpu>> = Mutex::new(None);

fn with_gpu(work: impl FnOnce(&mut Gpu) -> Result<()>) -> abi::Status {
    status(|| {
        let mut gpu = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = gpu.as_mut().ok_or("the device is not open")?;
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(gpu.context)? };
        work(gpu)
    })
}

unsafe extern "C" fn multiply(job: *const abi::Product) -> abi::Status {
    // SAFETY: the host passes a job that is valid during the call.
    with_gpu(|gpu| unsafe { product::multiply(gpu, &*job, arrays(&*job)) })
}

unsafe extern "C" fn convolve(job: *const abi::Convolution) -> abi::Status {
    // SAFETY: as for `multiply`.
    with_gpu(|gpu| unsafe { convolution::convolve(gpu, &*job) })
}

/// Quantizes, or else dequantizes.
unsafe extern "C" fn scale<const QUANTIZES: bool>(job: *const abi::Quantization) -> abi::Status {
    // SAFETY: as for `multiply`; each buffer has the length of its array.
    with_gpu(|gpu| unsafe {
        let (abi::Quantization { rows, columns, values, codes, scales, .. }, lane) =
            (job.read(), &mut gpu.lanes[0]);
        let (stream, mut arguments) = (lane.stream, Vec::new());
        // Each with its memory on the host, its length, and whether it is an input.
        let mut arrays = [
            (&mut lane.input, values.cast::<u8>(), 4 * rows * columns, QUANTIZES),
            (&mut lane.output, codes.cast(), rows * columns, !QUANTIZES),
            (&mut gpu.shared, scales.cast(), 4 * rows, !QUANTIZES),
        ];
        for (buffer, host, len, is_input) in &mut arrays {
            let fill = |to: &mut [u8]| to.as_mut_ptr().copy_from(*host, *len);
            arguments.push(if *is_input {
                buffer.upload(*len, stream, fill)
            } else {
                buffer.reserve(*len)
            }?);
        }
        arguments.extend([rows, columns]);
        gpu.kernels.launch(
            if QUANTIZES { c"quantize" } else { c"dequantize" },
            stream,
            &arguments,
        )?;
        for (buffer, host, len, _) in arrays.into_iter().filter(|array| !array.3) {
            buffer.download(len, stream)?;
            driver::stream::synchronize(stream)?;
            host.copy_from(buffer.host(len)?.as_ptr(), len);
        }
        Ok(())
    })
}

/// Whether cuDNN convolves bytes on this GPU.
fn can_convolve(gpu: &mut Gpu) -> bool {
    let (one, mut sum) = (1i8, 0);
    let job = abi::Convolution {
        size: size_of::<abi::Convolution>(),
        threads: 1,
        images: 1,
        groups: 1,
        channels: 1,
        filters: 1,
        input: [1; 2],
        taps: [1; 2],
        stride: [1; 2],
        dilation: [1; 2],
        output: [1; 2],
        pixels: &one,
        weights: &one,
        sums: &mut sum,
    };
    // SAFETY: each array has one element.
    unsafe { convolution::convolve(gpu, &job) }.is_ok() && sum == 1
}

fn start(host: &mut abi::Device) -> Result<()> {
    // SAFETY: no library is called unless it loads, and the handles are the driver's own.
    let (device, context, bytes) = unsafe {
        if !sys::is_culib_present() {
            return Err(
                "there is no NVIDIA driver; it needs version 525 or later, and a GPU".into()
            );
        }
        let device = driver::init()
            .and_then(|()| driver::device::get(0))
            .map_err(|error| format!("the NVIDIA driver has no GPU: {error}"))?;
        if !cublaslt::sys::is_culib_present() {
            return Err("cuBLASLt is not on the library path; install the CUDA 12 toolkit".into());
        }
        let context = driver::primary_ctx::retain(device)?;
        driver::ctx::set_current(context)?;
        (device, context, driver::device::total_mem(device)?)
    };
    let (lanes, cublas) = ([Lane::new()?, Lane::new()?], cublaslt::result::create_handle()?);
    let (cudnn, kernels) = (Cudnn::new(lanes[0].stream), Kernels::load(host)?);
    let mut gpu = Gpu { context, cublas, cudnn, kernels, lanes, shared: Buffer::default() };
    // SAFETY: the device is the driver's own.
    let generation = unsafe {
        driver::device::get_attribute(
            device,
            sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        )?
    };

    host.kind = 1;
    host.description = text(&driver::device::get_name(device)?).into_raw();
    host.dtypes = abi::F32 | abi::F64 | abi::C64 | abi::C128;
    host.dtypes |=
        if generation >= 7 { abi::I8 } else { 0 } | if generation >= 8 { abi::BF16 } else { 0 };
    // Three arrays of up to 16 bytes an element, and room for others.
    host.max_elements = (bytes / 128).min(1 << 28);
    host.min_flops = 2e7;
    host.multiply = Some(multiply);
    host.convolve = can_convolve(&mut gpu).then_some(convolve);
    host.quantize = Some(scale::<true>);
    host.dequantize = Some(scale::<false>);
    *GPU.lock().unwrap_or_else(PoisonError::into_inner) = Some(gpu);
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
