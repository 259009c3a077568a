//! Convolutions of bytes on cuDNN.
//!
//! cuDNN wants the channel last and in fours, has no dilation for bytes, and returns its sums as
//! floats. So channels are taken a few at a time, whose sums a float holds exactly, and the parts
//! are added up as integers.

use cudarc::cudnn::result as dnn;
use cudarc::cudnn::sys::{
    self, cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM as ALGORITHM,
    cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION, cudnnDataType_t::*,
    cudnnTensorFormat_t::CUDNN_TENSOR_NHWC,
};
use cudarc::driver::result as driver;
use einstream_sdk::{Result, abi};

use crate::Gpu;
use crate::memory::Buffer;

/// This many products of bytes add up to at most 2²⁴.
const MAX_TERMS: usize = 1024;

pub struct Cudnn {
    handle: sys::cudnnHandle_t,
    tensors: [sys::cudnnTensorDescriptor_t; 2],
    filter: sys::cudnnFilterDescriptor_t,
    convolution: sys::cudnnConvolutionDescriptor_t,
    /// The pixels, the weights and the sums of one part.
    parts: [Buffer; 3],
}

impl Cudnn {
    /// `None` if the library is not there.
    pub fn new(stream: cudarc::driver::sys::CUstream) -> Option<Self> {
        // SAFETY: nothing is called unless the library loads; the stream is never destroyed.
        unsafe {
            let handle = sys::is_culib_present().then(dnn::create_handle)?.ok()?;
            dnn::set_stream(handle, stream.cast()).ok()?;
            Some(Self {
                handle,
                tensors: [
                    dnn::create_tensor_descriptor().ok()?,
                    dnn::create_tensor_descriptor().ok()?,
                ],
                filter: dnn::create_filter_descriptor().ok()?,
                convolution: dnn::create_convolution_descriptor().ok()?,
                parts: Default::default(),
            })
        }
    }
}

/// # Safety
/// The job's arrays must be as the header says.
pub unsafe fn convolve(gpu: &mut Gpu, job: &abi::Convolution) -> Result<()> {
    let (cudnn, lane) = (gpu.cudnn.as_mut().ok_or("cuDNN is not loaded")?, &mut gpu.lanes[0]);
    let &abi::Convolution {
        images, groups, channels, filters, input, taps, dilation, output, ..
    } = job;
    let [plane, window, area] = [input, taps, output].map(|own| own[0] * own[1]);
    if window > MAX_TERMS {
        return Err(format!("it convolves with at most {MAX_TERMS} taps").into());
    }
    let step = channels.min(MAX_TERMS / window);
    let ([wide, many], spread) = (
        [step, filters].map(|n| n.next_multiple_of(4)),
        [0, 1].map(|axis| (taps[axis] - 1) * dilation[axis] + 1),
    );
    let (image_pitch, sums_pitch, stream) =
        (groups * channels * plane, groups * filters * area, lane.stream);
    let ints = |extents: [usize; 4]| extents.map(|extent| extent as i32);
    // SAFETY: the host's arrays are the caller's to vouch for. Each buffer is reserved for the shape
    // that its descriptor and the kernels are given.
    unsafe {
        let copy =
            |from: *const i8| move |to: &mut [u8]| to.as_mut_ptr().copy_from(from.cast(), to.len());
        let pixels = lane.input.upload(images * image_pitch, stream, copy(job.pixels))?;
        let weights =
            gpu.shared.upload(groups * filters * channels * window, stream, copy(job.weights))?;
        let (sums, sums_bytes) =
            (lane.output.reserve(4 * images * sums_pitch)?, 4 * images * sums_pitch);
        driver::memset_d8_async(sums as _, 0, sums_bytes, stream)?;

        let Cudnn { handle, tensors: [x, y], filter, convolution, .. } = *cudnn;
        dnn::set_tensor4d_descriptor(
            x,
            CUDNN_TENSOR_NHWC,
            CUDNN_DATA_INT8,
            ints([images, wide, input[0], input[1]]),
        )?;
        dnn::set_tensor4d_descriptor(
            y,
            CUDNN_TENSOR_NHWC,
            CUDNN_DATA_FLOAT,
            ints([images, many, output[0], output[1]]),
        )?;
        dnn::set_filter4d_descriptor(
            filter,
            CUDNN_DATA_INT8,
            CUDNN_TENSOR_NHWC,
            ints([many, wide, spread[0], spread[1]]),
        )?;
        let [down, across] = job.stride.map(|stride| stride as i32);
        dnn::set_convolution2d_descriptor(
            convolution,
            0,
            0,
            down,
            across,
            1,
            1,
            CUDNN_CROSS_CORRELATION,
            CUDNN_DATA_INT32,
        )?;
        let spare_bytes = dnn::get_convolution_forward_workspace_size(
            handle,
            x,
            filter,
            convolution,
            y,
            ALGORITHM,
        )?;
        let spare = lane.workspace.reserve(spare_bytes)?;
        let x_data = cudnn.parts[0].reserve(images * plane * wide)?;
        let w_data = cudnn.parts[1].reserve(many * spread[0] * spread[1] * wide)?;
        let y_data = cudnn.parts[2].reserve(4 * images * area * many)?;

        for (group, first) in (0..groups)
            .flat_map(|group| (0..channels).step_by(step).map(move |first| (group, first)))
        {
            let count = step.min(channels - first);
            let from = pixels + (group * channels + first) * plane;
            gpu.kernels.launch(
                c"interleave",
                stream,
                &[from, image_pitch, images, count, input[0], input[1], 1, 1, x_data, images, wide],
            )?;
            let from = weights + (group * filters * channels + first) * window;
            gpu.kernels.launch(
                c"interleave",
                stream,
                &[
                    from,
                    channels * window,
                    filters,
                    count,
                    taps[0],
                    taps[1],
                    dilation[0],
                    dilation[1],
                    w_data,
                    many,
                    wide,
                ],
            )?;
            let [one, zero] = [&1f32, &0f32].map(|own| std::ptr::from_ref(own).cast());
            dnn::convolution_forward(
                handle,
                one,
                x,
                x_data as _,
                filter,
                w_data as _,
                convolution,
                ALGORITHM,
                spare as _,
                spare_bytes,
                zero,
                y,
                y_data as _,
            )?;
            let to = sums + 4 * group * filters * area;
            gpu.kernels.launch(
                c"add_parts",
                stream,
                &[y_data, many, images, filters, area, to, sums_pitch],
            )?;
        }
        lane.output.download(sums_bytes, stream)?;
        lane.wait()?;
        job.sums.cast::<u8>().copy_from(lane.output.host(sums_bytes)?.as_ptr(), sums_bytes);
    }
    Ok(())
}
