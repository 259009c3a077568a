//! Convolutions of bytes, as products of the filters with the patches that they cover. cuBLASLt
//! sums those in 32-bit integers, so they are exact.

use einstream_sdk::{Result, abi};

use crate::Gpu;
use crate::cublas::{Gemm, Matrices, byte_extent};
use crate::memory::Rows;

/// Patches are gathered so many at a time that they, or their sums, have about this many elements.
const PATCH_ELEMENTS: usize = 64 << 20;

/// # Safety
/// The job's arrays must be as the header says.
pub unsafe fn convolve(gpu: &mut Gpu, job: &abi::Convolution) -> Result<()> {
    let kernels = gpu.kernels.ok_or("the kernels are not loaded")?;
    let plane = job.input[0] * job.input[1];
    let area = job.output[0] * job.output[1];
    let terms = job.channels * job.taps[0] * job.taps[1];
    let depth = byte_extent(terms);
    let image_pitch = job.groups * job.channels * plane;
    let sums_pitch = job.groups * job.filters * area;
    let all_filters = job.groups * job.filters;
    let all_patches = job.images * area;
    let step = byte_extent((PATCH_ELEMENTS / depth.max(job.filters)).clamp(1, all_patches));

    // SAFETY: the caller vouches for the host's arrays. Each buffer is reserved for the extents that
    // the kernels and cuBLASLt are given.
    unsafe {
        let host_pixels = std::slice::from_raw_parts(job.pixels.cast(), job.images * image_pitch);
        let host_weights = std::slice::from_raw_parts(job.weights.cast(), all_filters * terms);
        let sums_bytes = job.images * sums_pitch * size_of::<i32>();
        let host_sums = std::slice::from_raw_parts_mut(job.sums.cast(), sums_bytes);

        let weights = gpu.a.reserve(all_filters * depth)?;
        let patches = gpu.b.reserve(step * depth)?;
        let products = gpu.c.reserve(job.filters * step * size_of::<i32>())?;
        let pixels = gpu.images.reserve(host_pixels.len())?;
        gpu.bus.upload(host_pixels, pixels, job.threads)?;
        let rows = Rows { address: weights, pitch: depth };
        gpu.upload_rows(host_weights, terms, rows, job.threads)?;
        let sums = gpu.spare.reserve(sums_bytes)?;

        for group in 0..job.groups {
            for first in (0..all_patches).step_by(step) {
                let count = step.min(all_patches - first);
                let images = [pixels + group * job.channels * plane, image_pitch, job.channels];
                let geometry = [job.input, job.taps, job.stride, job.dilation, job.output].concat();
                let arguments = [&images[..], &geometry, &[first, count, patches, depth]].concat();
                kernels.launch(c"gather_patches", gpu.stream, &arguments)?;

                let columns = byte_extent(count);
                let gemm = Gemm {
                    dtype: abi::I8,
                    batch: 1,
                    rows: job.filters,
                    columns,
                    depth,
                    a: Matrices { address: weights + group * job.filters * depth, stride: 0 },
                    b: Matrices { address: patches, stride: 0 },
                    c: Matrices { address: products, stride: 0 },
                };
                gpu.cublas.start(&gemm, gpu.stream)?;

                let to = sums + group * job.filters * area * size_of::<i32>();
                let arguments =
                    [products, columns, job.filters, area, first, count, to, sums_pitch];
                kernels.launch(c"scatter_sums", gpu.stream, &arguments)?;
            }
        }
        gpu.wait()?;
        gpu.bus.download(sums, host_sums, job.threads)
    }
}
