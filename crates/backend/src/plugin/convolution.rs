//! A convolution on a plugin, which sees only signed bytes: the padding, the zero points and the
//! scales are dealt with here.

use einstream_tensor::Grid;

use super::Plugin;
use crate::{Backend, Convolution};

/// Images are sent so many at a time that they or their sums have about this many elements.
const BATCH_ELEMENTS: usize = 16 << 20;

/// How a convolution's images are sent to a device.
struct Batches {
    /// The height and the width of an image with its padding.
    padded: [usize; 2],
    /// The bytes of one padded image, over all its channels.
    image_len: usize,
    /// The sums of one image, over all filters.
    sums_len: usize,
    /// The images in one call.
    images: usize,
}

impl Batches {
    fn new(plugin: &Plugin, convolution: &Convolution<'_>) -> Self {
        let [channels, height, width] = convolution.shape;
        let [top, left] = convolution.padding;
        let padded = [height + 2 * top, width + 2 * left];
        let image_len = channels * padded[0] * padded[1];
        let sums_len =
            convolution.filters.shape()[0] * convolution.output[0] * convolution.output[1];
        let limit = plugin.capabilities().max_elements.unwrap_or(usize::MAX).min(BATCH_ELEMENTS);
        let images = (limit / image_len.max(sums_len)).max(1);
        Self { padded, image_len, sums_len, images }
    }
}

/// The most that [`run`] allocates: the filters as bytes, and one batch's pixels and sums.
pub fn staging_bytes(plugin: &Plugin, convolution: &Convolution<'_>) -> usize {
    if !plugin.capabilities().int8_convolution {
        return 0;
    }
    let batches = Batches::new(plugin, convolution);
    let images = batches.images.min(convolution.grids.len());
    let filter_bytes: usize = convolution.filters.shape().iter().product();
    filter_bytes + images * (batches.image_len + batches.sums_len * size_of::<i32>())
}

/// Computes the convolution on the device. An error is the reason for falling back.
pub fn run(
    plugin: &Plugin,
    convolution: &Convolution<'_>,
    output: &mut [f32],
    threads: usize,
) -> Result<(), String> {
    if !plugin.capabilities().int8_convolution {
        return Err("has no int8 convolution".into());
    }
    let weights = convolution.filters.bytes().ok_or("takes no filters with a zero point")?;
    let batches = Batches::new(plugin, convolution);
    plugin.holds(batches.image_len.max(batches.sums_len).max(weights.len()))?;
    let codes_len: usize = convolution.shape.iter().product();
    let codes = convolution.codes.chunks(batches.images * codes_len);
    let grids = convolution.grids.chunks(batches.images);
    let outputs = output.chunks_mut(batches.images * batches.sums_len);
    for ((codes, grids), output) in codes.zip(grids).zip(outputs) {
        let pixels = padded_pixels(convolution, &batches, codes, grids);
        let mut sums = vec![0; output.len()];
        plugin.attempt(|device| {
            device.convolve(convolution, (&pixels, batches.padded), &weights, &mut sums, threads)
        })?;
        scale_sums(convolution, grids, &sums, output);
    }
    Ok(())
}

/// The code that stands for zero in an image whose codes are made signed.
fn signed_zero(convolution: &Convolution<'_>, grid: Grid) -> i32 {
    convolution.unsigned_zero(grid) - 128
}

/// A batch of images as signed bytes, each padded with its own code for zero.
fn padded_pixels(
    convolution: &Convolution<'_>,
    batches: &Batches,
    codes: &[u8],
    grids: &[Grid],
) -> Vec<i8> {
    let [channels, height, width] = convolution.shape;
    let [top, left] = convolution.padding;
    let [padded_height, padded_width] = batches.padded;
    let sign_flip = if convolution.is_signed { 0 } else { 0x80 };
    let mut pixels = vec![0; grids.len() * batches.image_len];
    let planes = pixels.chunks_mut(padded_height * padded_width).zip(codes.chunks(height * width));
    for (number, (plane, codes)) in planes.enumerate() {
        plane.fill(signed_zero(convolution, grids[number / channels]) as i8);
        for (line, codes) in plane.chunks_mut(padded_width).skip(top).zip(codes.chunks(width)) {
            for (pixel, code) in line[left..].iter_mut().zip(codes) {
                *pixel = (code ^ sign_flip) as i8;
            }
        }
    }
    pixels
}

/// Turns a batch's sums of codes into values: takes off the zero point's share, scales, and adds the bias.
fn scale_sums(convolution: &Convolution<'_>, grids: &[Grid], sums: &[i32], output: &mut [f32]) {
    let filters = convolution.filters;
    let area = convolution.output[0] * convolution.output[1];
    for (number, (output, sums)) in output.chunks_mut(area).zip(sums.chunks(area)).enumerate() {
        let grid = grids[number / filters.shape()[0]];
        let filter = number % filters.shape()[0];
        let offset = signed_zero(convolution, grid).wrapping_mul(filters.sums()[filter]);
        let scale = filters.scales()[filter] * grid.scale;
        let bias = convolution.bias_of(filter);
        for (value, sum) in output.iter_mut().zip(sums) {
            *value = (f64::from(sum.wrapping_sub(offset)) * scale + bias) as f32;
        }
    }
}
