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

use crate::crew::{Address, Crew};
use crate::isa::Words;
use crate::product::MicroKernel;
use crate::{InstructionSet, Resources};
use planes::{Planes, Windows};

/// The most elements in a filter, whose sum then fits 32 bits.
pub const MAX_FILTER_LEN: usize = i32::MAX as usize / (255 * 255);

/// Images are laid out so many at a time that their planes take about this.
const PLANE_BYTES: usize = 2 << 20;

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

/// Computes the convolution into `output`, in NCHW order. It allocates its own planes and panels.
///
/// # Panics
/// If the lengths do not agree with the shapes, or an extent is zero.
pub fn convolve(
    set: InstructionSet,
    job: &Convolution<'_>,
    output: &mut [f32],
    resources: Resources<'_>,
) {
    let (crew, filters, [channels, height, width]) =
        (Crew::new(set, resources), job.filters, job.shape);
    let (groups, pixels) = (job.groups(), job.output[0] * job.output[1]);
    assert_eq!(output.len(), job.grids.len() * filters.shape[0] * pixels);
    assert!(
        filters.shape[0].is_multiple_of(groups)
            && job.codes.len() == job.grids.len() * channels * height * width
    );
    let quads = (crew.kernels.words)(Words::Quads).filter(|_| filters.fits_bytes);
    let words = if quads.is_some() { Words::Quads } else { Words::Pairs };
    let transformed = crew.kernels.winograd.filter(|_| quads.is_none()).zip(winograd::windows(job));
    let plain = Windows {
        taps: [filters.shape[2], filters.shape[3]],
        stride: job.stride,
        dilation: job.dilation,
        count: job.output,
    };
    let (kernel, windows) =
        (crew.kernels.word_kernel(words), transformed.map_or(plain, |own| own.1));
    let planes = &Planes::new(job, windows, words);
    let crew = crew
        .limited(output.len() as f64 * (planes.layers * plain.taps[0] * plain.taps[1]) as f64, 2e5);
    let image_len = groups * planes.layers * planes.layer_len();
    let batch = (PLANE_BYTES / (4 * image_len)).clamp(1, job.grids.len());
    // The last panel reads on past the last plane.
    let mut laid_out = vec![0u32; batch * image_len + kernel.width()];
    for (turn, output) in output.chunks_mut(batch * filters.shape[0] * pixels).enumerate() {
        let images = turn * batch..job.grids.len().min((turn + 1) * batch);
        let layers =
            laid_out[..images.len() * image_len].chunks_mut(planes.layer_len()).enumerate();
        crew.for_each(layers, |(number, into)| {
            let (group, layer) = (number / planes.layers, number % planes.layers * words.group());
            let first = images.start * channels + group * filters.shape[1] + layer;
            let count = words.group().min(filters.shape[1] - layer);
            let codes = &job.codes[first * height * width..][..count * height * width];
            set.vectorised(
                #[inline(always)]
                || planes.fill(job, codes, job.grids[images.start + group / groups], into),
            );
        });
        let output = Address(output.as_mut_ptr().cast());
        let pass =
            Pass { job, kernel, planes, laid_out: &laid_out, grids: &job.grids[images], output };
        match transformed {
            Some((multiply, _)) => winograd::run(&pass, multiply, set, crew),
            None => pass.run(set, crew),
        }
    }
}

/// The products for some images that are laid out.
struct Pass<'a> {
    job: &'a Convolution<'a>,
    kernel: &'a MicroKernel,
    planes: &'a Planes,
    laid_out: &'a [u32],
    grids: &'a [Grid],
    output: Address,
}
