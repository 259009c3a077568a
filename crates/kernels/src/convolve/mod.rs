//! Convolution of 8-bit images with 8-bit filters, on the products' micro-kernels.

mod direct;
mod filters;
mod planes;
mod strip;
mod winograd;

use einstream_tensor::Grid;

pub use filters::Filters;
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_imports, reason = "only AVX2 has the kernel")
)]
pub use strip::{Points, Strip};

use crate::address::Address;
use crate::context::Context;
use crate::isa::{WORD_BYTES, WordFormat};
use crate::product::MicroKernel;
use crate::{InstructionSet, Resources};
use planes::{Planes, Windows};

/// The most elements in a filter, whose sum then fits 32 bits.
pub const MAX_FILTER_LEN: usize = i32::MAX as usize / (255 * 255);

/// Images are laid out so many at a time that their planes take about this.
const PLANE_BYTES: usize = 2 << 20;

/// Products of words that repay handing work to another thread.
const THREAD_GRAIN: f64 = 2e5;

/// An allowance for each thread's lists of a few entries, which are not counted one by one.
const SMALL_TABLE_BYTES: usize = 4096;

/// A convolution of images in NCHW order. Each pair is for height and width.
pub struct Convolution<'a> {
    /// The images' codes.
    pub codes: &'a [u8],
    /// Whether those are signed.
    pub is_signed: bool,
    /// The grid of each image.
    pub grids: &'a [Grid],
    /// Channels, height and width of an image.
    pub shape: [usize; 3],
    /// The filters, of at most [`MAX_FILTER_LEN`] elements.
    pub filters: &'a Filters,
    /// A number for each filter, or none.
    pub bias: &'a [f64],
    /// From one output pixel to the next.
    pub stride: [usize; 2],
    /// Zeros on each side.
    pub padding: [usize; 2],
    /// From one tap to the next.
    pub dilation: [usize; 2],
    /// Height and width of an output image.
    pub output: [usize; 2],
}

impl Convolution<'_> {
    /// The number of groups of channels.
    pub fn groups(&self) -> usize {
        self.shape[0] / self.filters.shape[1]
    }

    /// What is added to the sums of a filter.
    pub fn bias_of(&self, filter: usize) -> f64 {
        self.bias.get(filter).copied().unwrap_or(0.0)
    }

    /// The zero point of codes that are made unsigned.
    pub fn unsigned_zero(&self, grid: Grid) -> i32 {
        grid.zero_point + if self.is_signed { 128 } else { 0 }
    }
}

/// How a convolution is computed on one instruction set.
struct Method {
    kernel: &'static MicroKernel,
    /// The kernel for Winograd's transform, if that is used.
    winograd: Option<unsafe fn(&Strip)>,
    planes: Planes,
    /// Words in the planes of one image.
    image_len: usize,
    /// Images that are laid out at a time.
    images_per_pass: usize,
}

impl Method {
    fn choose(set: InstructionSet, convolution: &Convolution<'_>) -> Self {
        let kernels = set.kernels();
        let filters = convolution.filters;
        let uses_bytes = filters.fits_bytes && (kernels.words)(WordFormat::Int8Quads).is_some();
        let format = if uses_bytes { WordFormat::Int8Quads } else { WordFormat::Int16Pairs };
        let mut windows = Windows {
            taps: [filters.shape[2], filters.shape[3]],
            stride: convolution.stride,
            dilation: convolution.dilation,
            count: convolution.output,
        };
        let mut winograd = None;
        if !uses_bytes
            && kernels.winograd.is_some()
            && let Some(tiles) = winograd::windows(convolution)
        {
            winograd = kernels.winograd;
            windows = tiles;
        }
        let planes = Planes::new(convolution, windows, format);
        let image_len = convolution.groups() * planes.layers * planes.layer_len();
        let images_per_pass =
            (PLANE_BYTES / (WORD_BYTES * image_len)).clamp(1, convolution.grids.len().max(1));
        Self { kernel: kernels.word_kernel(format), winograd, planes, image_len, images_per_pass }
    }

    /// Words for the planes of one pass. The last panel reads on past the last plane.
    fn laid_out_len(&self) -> usize {
        self.images_per_pass * self.image_len + self.kernel.width()
    }
}

/// The most that [`convolve`] allocates on `threads` threads, besides its workspace. That includes
/// the packed filters, which stay with the [`Filters`] afterwards.
pub fn convolution_bytes(
    set: InstructionSet,
    convolution: &Convolution<'_>,
    threads: usize,
) -> usize {
    let method = Method::choose(set, convolution);
    let [_, height, width] = convolution.shape;
    let laying_out = threads * WORD_BYTES * (height * width + 1);
    let multiplying = match method.winograd {
        Some(_) => winograd::allocated_bytes(convolution, &method.planes, threads),
        None => direct::allocated_bytes(convolution, &method, threads),
    };
    WORD_BYTES * method.laid_out_len() + laying_out + multiplying + threads * SMALL_TABLE_BYTES
}

/// Computes the convolution into `output`, in NCHW order. It allocates its own planes and panels:
/// see [`convolution_bytes`].
///
/// # Panics
/// If the lengths do not agree with the shapes, or an extent is zero.
pub fn convolve(
    set: InstructionSet,
    convolution: &Convolution<'_>,
    output: &mut [f32],
    resources: Resources<'_>,
) {
    let [channels, height, width] = convolution.shape;
    let [filter_count, group_channels, taps_down, taps_across] = convolution.filters.shape;
    let image_count = convolution.grids.len();
    let groups = convolution.groups();
    let output_image_len = filter_count * convolution.output[0] * convolution.output[1];
    assert_eq!(output.len(), image_count * output_image_len);
    assert_eq!(convolution.codes.len(), image_count * channels * height * width);
    assert!(filter_count.is_multiple_of(groups));

    let method = Method::choose(set, convolution);
    let Method { kernel, ref planes, image_len, images_per_pass, .. } = method;
    let channels_per_word = planes.words.indices_per_word();
    let word_products = output.len() as f64 * (planes.layers * taps_down * taps_across) as f64;
    let mut context = Context::new(set, resources).limited(word_products, THREAD_GRAIN);
    let mut laid_out = vec![0u32; method.laid_out_len()];
    for (turn, output) in output.chunks_mut(images_per_pass * output_image_len).enumerate() {
        let images = turn * images_per_pass..image_count.min((turn + 1) * images_per_pass);
        let layers = laid_out[..images.len() * image_len].chunks_mut(planes.layer_len());
        context.for_each(layers.enumerate(), |(number, into)| {
            // Groups are counted on through the images of the pass.
            let group = number / planes.layers;
            let channel_in_group = number % planes.layers * channels_per_word;
            let first = images.start * channels + group * group_channels + channel_in_group;
            let count = channels_per_word.min(group_channels - channel_in_group);
            let codes = &convolution.codes[first * height * width..][..count * height * width];
            let grid = convolution.grids[images.start + group / groups];
            set.vectorised(
                #[inline(always)]
                || planes.fill(convolution, codes, grid, into),
            );
        });
        let pass = Pass {
            convolution,
            kernel,
            planes,
            laid_out: &laid_out,
            grids: &convolution.grids[images],
            output: Address::of_mut(output),
        };
        // SAFETY: `output` has an output image for each of the pass's grids and is borrowed
        // mutably, and the kernels are those of a set that was detected.
        unsafe {
            match method.winograd {
                Some(multiply) => winograd::run(&pass, multiply, set, context.reborrow()),
                None => direct::run(&pass, set, context.reborrow()),
            }
        }
    }
}

/// The products for some images that are laid out.
struct Pass<'a> {
    convolution: &'a Convolution<'a>,
    kernel: &'a MicroKernel,
    planes: &'a Planes,
    laid_out: &'a [u32],
    /// By image.
    grids: &'a [Grid],
    /// The first of the output images.
    output: Address,
}
