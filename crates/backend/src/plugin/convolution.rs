//! A convolution on a plugin, which sees only signed bytes: the padding, the zero points and the
//! scales are dealt with here.

use super::Plugin;
use crate::{Backend, Convolution};

/// Images are sent so many at a time that they or their sums have about this many elements.
const BATCH_ELEMENTS: usize = 16 << 20;

pub fn run(
    plugin: &Plugin,
    job: &Convolution<'_>,
    output: &mut [f32],
    threads: usize,
) -> Result<(), String> {
    if !plugin.capabilities().int8_convolution {
        return Err("has no int8 convolution".into());
    }
    let weights = job.filters.bytes().ok_or("takes no filters with a zero point")?;
    let ([channels, height, width], [top, left]) = (job.shape, job.padding);
    let (input, area) = ([height + 2 * top, width + 2 * left], job.output[0] * job.output[1]);
    let (padded_len, sums_len) = (channels * input[0] * input[1], job.filters.shape[0] * area);
    plugin.holds(padded_len.max(sums_len).max(weights.len()))?;
    let limit = plugin.capabilities().max_elements.unwrap_or(usize::MAX).min(BATCH_ELEMENTS);
    let count = (limit / padded_len.max(sums_len)).max(1);
    let flip = if job.is_signed { 0 } else { 0x80 };
    let batches = job.codes.chunks(count * channels * height * width).zip(job.grids.chunks(count));
    for ((codes, grids), output) in batches.zip(output.chunks_mut(count * sums_len)) {
        let zero = |image: usize| job.unsigned_zero(grids[image]) - 128;
        let mut pixels = vec![0; grids.len() * padded_len];
        let planes = pixels.chunks_mut(input[0] * input[1]).zip(codes.chunks(height * width));
        for (number, (plane, codes)) in planes.enumerate() {
            plane.fill(zero(number / channels) as i8);
            for (line, codes) in plane.chunks_mut(input[1]).skip(top).zip(codes.chunks(width)) {
                line[left..].iter_mut().zip(codes).for_each(|(to, code)| *to = (code ^ flip) as i8);
            }
        }
        let mut sums = vec![0; output.len()];
        plugin.attempt(|device| {
            device.convolve(job, (&pixels, input), &weights, &mut sums, threads)
        })?;
        for (number, (output, sums)) in output.chunks_mut(area).zip(sums.chunks(area)).enumerate() {
            let (image, filter) = (number / job.filters.shape[0], number % job.filters.shape[0]);
            let offset = zero(image).wrapping_mul(job.filters.sums[filter]);
            let (scale, bias) =
                (job.filters.scales[filter] * grids[image].scale, job.bias_of(filter));
            for (to, sum) in output.iter_mut().zip(sums) {
                *to = (f64::from(sum.wrapping_sub(offset)) * scale + bias) as f32;
            }
        }
    }
    Ok(())
}
