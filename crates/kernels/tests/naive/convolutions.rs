//! Convolutions of 8-bit integers.

use einstream_kernels::{Convolution, Filters, Resources, Team, convolve};
use einstream_tensor::{Grid, Region};
use fastrand::Rng;

use crate::guarded::{Flush, Guarded};
use crate::{seeds, sets};

/// One element of a convolution's result, at `[image, filter, y, x]`.
fn convolved(job: &Convolution<'_>, weights: &[i16], index: &[usize]) -> f64 {
    let &[image, filter, y, x] = index else { panic!("a result has four axes") };
    let [all_channels, height, width] = job.shape;
    let [filters, channels, taps_down, taps_across] = job.filters.shape();
    let first_channel = filter / (filters / job.groups()) * channels;
    let filter_weights = &weights[filter * channels * taps_down * taps_across..];
    let mut sum = 0;
    for (tap, &weight) in Region::whole(&job.filters.shape()[1..]).indices().zip(filter_weights) {
        let row = (y * job.stride[0] + tap[1] * job.dilation[0]).wrapping_sub(job.padding[0]);
        let column = (x * job.stride[1] + tap[2] * job.dilation[1]).wrapping_sub(job.padding[1]);
        if row < height && column < width {
            let plane = image * all_channels + first_channel + tap[0];
            let byte = job.codes[(plane * height + row) * width + column];
            let code = if job.is_signed { i32::from(byte as i8) } else { i32::from(byte) };
            sum += (code - job.grids[image].zero_point) * i32::from(weight);
        }
    }
    f64::from(sum) * job.filters.scales()[filter] * job.grids[image].scale + job.bias_of(filter)
}

#[test]
fn convolutions() {
    for seed in seeds(200) {
        let rng = &mut Rng::with_seed(seed);
        // Winograd's transform takes plain 3 × 3 filters over many channels.
        let is_plain = seed % 4 == 0;
        let mut pair = |most: usize, plain: usize| {
            [(); 2].map(|()| if is_plain { plain } else { rng.usize(1..=most) })
        };
        let taps = pair(4, 3);
        let stride = pair(3, 1);
        let dilation = pair(2, 1);
        let padding = [rng.usize(..3), rng.usize(..3)];
        let reach = [0, 1].map(|axis| (taps[axis] - 1) * dilation[axis] + 1);
        // Narrow images put several lines into one vector.
        let [height, width] = [reach[0] + rng.usize(..9), reach[1] + rng.usize(..20)];
        let output = [0, 1].map(|axis| {
            ([height, width][axis] + 2 * padding[axis] - reach[axis]) / stride[axis] + 1
        });
        let images = rng.usize(1..3);
        let groups = rng.usize(1..3);
        let channels = if is_plain { rng.usize(30..70) } else { rng.usize(1..12) };
        let filter_count = groups * if is_plain { rng.usize(30..40) } else { rng.usize(1..12) };

        let shape = [filter_count, channels, taps[0], taps[1]];
        let largest = if rng.u8(..4) == 0 { 255 } else { 127 };
        let weights: Vec<i16> =
            (0..shape.iter().product()).map(|_| rng.i16(-largest..=largest)).collect();
        let scales = (0..filter_count).map(|_| 0.1 + rng.f64()).collect();
        let bias: Vec<f64> = (0..filter_count).map(|_| rng.f64()).collect();
        let code_count = images * groups * channels * height * width;
        let mut codes = Guarded::filled(code_count, 0, Flush::End);
        rng.fill(&mut codes);
        let is_signed = rng.bool();
        let zero_points = if is_signed { -128..128 } else { 0..256 };
        let grids: Vec<Grid> = (0..images)
            .map(|_| Grid { scale: 0.1 + rng.f64(), zero_point: rng.i32(zero_points.clone()) })
            .collect();
        let job = Convolution {
            codes: &codes,
            is_signed,
            grids: &grids,
            shape: [groups * channels, height, width],
            filters: &Filters::new(shape, weights.clone(), scales),
            bias: &bias,
            stride,
            padding,
            dilation,
            output,
        };

        let whole = Region::whole(&[images, filter_count, output[0], output[1]]);
        let expected: Vec<f64> =
            whole.indices().map(|index| convolved(&job, &weights, &index)).collect();
        for set in sets() {
            // These bytes are NaNs.
            let mut bytes =
                Guarded::filled(size_of::<f32>() * whole.len(), 0xff, Flush::random(rng));
            let found: &mut [f32] = bytemuck::cast_slice_mut(&mut bytes);
            let resources = Resources {
                team: &mut Team::default(),
                threads: if rng.u8(..4) == 0 { 64 } else { rng.usize(1..4) },
                workspace: &mut Guarded::filled(2 << 20, 0xff, Flush::random(rng)),
                watch: &|_| true,
            };
            convolve(set, &job, found, resources);
            for (&found, &expected) in found.iter().zip(&expected) {
                let is_close = (f64::from(found) - expected).abs() <= 2e-7 * expected.abs() + 1e-6;
                assert!(is_close, "seed {seed} on {}: {found} for {expected}", set.name());
            }
        }
    }
}
