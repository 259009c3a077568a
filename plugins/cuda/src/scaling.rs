//! Quantizing rows to bytes with a scale each, and back.

use einstream_sdk::{Result, abi};

use crate::Gpu;

/// Quantizes if `quantizes`, or else dequantizes.
///
/// # Safety
/// The job's arrays must be as the header says.
pub unsafe fn convert(gpu: &mut Gpu, job: &abi::Quantization, quantizes: bool) -> Result<()> {
    let kernels = gpu.kernels.ok_or("the kernels are not loaded")?;
    let len = job.rows * job.columns;
    let values = (job.values.cast::<u8>(), len * size_of::<f32>());
    let codes = (job.codes.cast::<u8>(), len);
    let scales = (job.scales.cast::<u8>(), job.rows * size_of::<f32>());
    let on_host = [values, codes, scales];
    let on_device = [gpu.a.reserve(values.1)?, gpu.b.reserve(codes.1)?, gpu.c.reserve(scales.1)?];
    let (name, inputs, outputs) =
        if quantizes { (c"quantize", 0..1, 1..3) } else { (c"dequantize", 1..3, 0..1) };
    // SAFETY: the caller vouches for the host's arrays, and each buffer has the length of its array.
    unsafe {
        for input in inputs {
            let (start, len) = on_host[input];
            gpu.bus.upload(std::slice::from_raw_parts(start, len), on_device[input], 1)?;
        }
        kernels.launch(name, gpu.stream, &[&on_device[..], &[job.rows, job.columns]].concat())?;
        gpu.wait()?;
        for output in outputs {
            let (start, len) = on_host[output];
            gpu.bus.download(on_device[output], std::slice::from_raw_parts_mut(start, len), 1)?;
        }
    }
    Ok(())
}
