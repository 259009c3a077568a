//! Convolution of 8-bit images with 8-bit filters, on the products' micro-kernels.
//!
//! An image is first laid out as planes of words, each of two or four channels, with its padding
//! and with one plane for each phase of the stride. Every tap of a filter then sees all the output
//! pixels as one run of a plane, with a few unwanted ones at each line's end. So packing is a plain
//! copy, and the store leaves those out.

use std::sync::OnceLock;

use einstream_tensor::{DType, Grid};

use crate::crew::{Address, Crew, LINE};
use crate::isa::{Words, l2_bytes};
use crate::product::{BlockProduct, MicroKernel, RowScale, Scales};
use crate::table::Walk;
use crate::{InstructionSet, Resources};

/// The most elements in a filter, whose sum then fits 32 bits.
pub const MAX_FILTER_LEN: usize = i32::MAX as usize / (255 * 255);

/// Images are laid out so many at a time that their planes take about this.
const PLANE_BYTES: usize = 2 << 20;

/// Filters as small integers, which are laid out for a kernel when it first needs them.
pub struct Filters {
    shape: [usize; 4],
    /// Each code less its zero point, in row-major order.
    values: Vec<i16>,
    scales: Vec<f64>,
    fits_bytes: bool,
    /// In pairs and in quads: a row of words for each filter, and its sum.
    packed: [OnceLock<(Vec<u32>, Vec<i32>)>; 2],
}

impl Filters {
    /// Filters of `shape` (out, in, height, width), with a scale each and values within ±255.
    pub fn new(shape: [usize; 4], values: Vec<i16>, scales: Vec<f64>) -> Self {
        assert!(values.len() == shape.iter().product() && scales.len() == shape[0]);
        let fits_bytes = values.iter().all(|&value| i8::try_from(value).is_ok());
        Self { shape, values, scales, fits_bytes, packed: Default::default() }
    }

    /// Words in a filter.
    fn depth(&self, words: Words) -> usize {
        self.shape[1].div_ceil(words.group()) * self.shape[2] * self.shape[3]
    }

    /// Words from one packed filter to the next: an odd number of lines.
    fn pitch(&self, words: Words) -> usize {
        ((4 * self.depth(words)).next_multiple_of(LINE) | LINE) / 4
    }

    fn packed(&self, words: Words) -> &(Vec<u32>, Vec<i32>) {
        self.packed[usize::from(words == Words::Quads)].get_or_init(|| {
            let (taps, group, pitch) =
                (self.shape[2] * self.shape[3], words.group(), self.pitch(words));
            let (mut packed, filters) =
                (vec![0; self.shape[0] * pitch], self.values.chunks(self.shape[1] * taps));
            for (filter, row) in filters.clone().zip(packed.chunks_mut(pitch)) {
                for (channel, values) in filter.chunks(taps).enumerate() {
                    for (word, &value) in row[channel / group * taps..].iter_mut().zip(values) {
                        *word |= place(value.into(), channel % group, words);
                    }
                }
            }
            (
                packed,
                filters.map(|filter| filter.iter().map(|&value| i32::from(value)).sum()).collect(),
            )
        })
    }
}

/// `value` as the part number `at` of a word.
#[inline(always)]
fn place(value: i32, at: usize, words: Words) -> u32 {
    if words == Words::Quads {
        u32::from(value as u8) << (8 * at)
    } else {
        u32::from(value as u16) << (16 * at)
    }
}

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

/// How the images lie as planes.
struct Planes {
    words: Words,
    /// Words of channels in a group of the convolution.
    layers: usize,
    /// The phases of the stride that some tap uses, down and across.
    phases: [Vec<usize>; 2],
    lines: usize,
    pitch: usize,
    /// Words in a plane.
    len: usize,
}

impl Planes {
    fn new(job: &Convolution<'_>, words: Words) -> Self {
        let taps =
            |axis: usize| (0..job.filters.shape[2 + axis]).map(move |tap| tap * job.dilation[axis]);
        let [lines, mut pitch] =
            [0, 1].map(|axis| job.output[axis] + taps(axis).max().unwrap_or(0) / job.stride[axis]);
        if job.stride[1] == 1 {
            // One line's padding on the right is the next one's on the left.
            pitch = job.output[1].max(job.shape[2] + job.padding[1]);
        }
        let phases = [0, 1].map(|axis| {
            let mut phases: Vec<usize> = taps(axis).map(|at| at % job.stride[axis]).collect();
            phases.sort_unstable();
            phases.dedup();
            phases
        });
        let layers = job.filters.shape[1].div_ceil(words.group());
        Self { words, layers, phases, lines, pitch, len: lines * pitch + job.padding[1] }
    }

    /// Words in the planes of one layer.
    fn layer_len(&self) -> usize {
        self.phases[0].len() * self.phases[1].len() * self.len
    }

    /// For each word of a filter, where its first pixel is among a group's planes.
    fn taps(&self, job: &Convolution<'_>) -> Vec<usize> {
        let along = |axis: usize| {
            (0..job.filters.shape[2 + axis]).map(move |tap| {
                let at = tap * job.dilation[axis];
                (
                    self.phases[axis].partition_point(|&phase| phase < at % job.stride[axis]),
                    at / job.stride[axis],
                )
            })
        };
        let layer: Vec<usize> = along(0)
            .flat_map(|(down, y)| {
                along(1).map(move |(across, x)| {
                    (down * self.phases[1].len() + across) * self.len + y * self.pitch + x
                })
            })
            .collect();
        (0..self.layers)
            .flat_map(|at| layer.iter().map(move |tap| at * self.layer_len() + tap))
            .collect()
    }

    /// Lays out `channels`, which are at most a word's, of an image on `grid`. Quads hold unsigned
    /// codes, and pairs hold codes less the zero point.
    #[inline(always)]
    fn fill(&self, job: &Convolution<'_>, channels: &[u8], grid: Grid, into: &mut [u32]) {
        let ([_, height, width], group) = (job.shape, self.words.group());
        let (flip, zero) = (u8::from(job.is_signed) << 7, unsigned_zero(job, grid));
        let is_quads = self.words == Words::Quads;
        into.fill(if is_quads { u32::from_ne_bytes([zero as u8; 4]) } else { 0 });
        // A missing channel repeats the last, and meets zeros in the filters.
        let last = channels.len() / (height * width) - 1;
        let channel = |at: usize| &channels[at.min(last) * height * width..][..height * width];
        let sources = [0, 1, 2 % group, 3 % group].map(channel);
        let phases = self.phases[0]
            .iter()
            .flat_map(|&down| self.phases[1].iter().map(move |&across| (down, across)));
        for (plane, (down, across)) in into.chunks_mut(self.len).zip(phases) {
            let first = job.padding[1].saturating_sub(across).div_ceil(job.stride[1]);
            let x = first * job.stride[1] + across - job.padding[1];
            for (line, to) in plane.chunks_mut(self.pitch).take(self.lines).enumerate() {
                let y = (line * job.stride[0] + down).wrapping_sub(job.padding[0]);
                if y >= height || x >= width || first >= to.len() {
                    continue;
                }
                let count = (width - x).div_ceil(job.stride[1]).min(to.len() - first);
                let (to, span) = (&mut to[first..first + count], y * width + x..(y + 1) * width);
                let [a, b, c, d] = sources.map(|source| &source[span.clone()]);
                let word = |i: usize| match is_quads {
                    true => u32::from_le_bytes([a[i], b[i], c[i], d[i]].map(|code| code ^ flip)),
                    false => {
                        let value = |code: u8| i32::from(code ^ flip) - zero;
                        place(value(a[i]), 0, Words::Pairs) | place(value(b[i]), 1, Words::Pairs)
                    }
                };
                match job.stride[1] {
                    1 => (0..count.min(a.len())).for_each(|i| to[i] = word(i)),
                    stride => (0..count).for_each(|i| to[i] = word(i * stride)),
                }
            }
        }
    }
}

/// The zero point of codes that are made unsigned.
fn unsigned_zero(job: &Convolution<'_>, grid: Grid) -> i32 {
    grid.zero_point + if job.is_signed { 128 } else { 0 }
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
    let (groups, pixels) = (channels / filters.shape[1], job.output[0] * job.output[1]);
    assert_eq!(output.len(), job.grids.len() * filters.shape[0] * pixels);
    assert!(
        filters.shape[0].is_multiple_of(groups)
            && job.codes.len() == job.grids.len() * channels * height * width
    );
    let quads = (crew.kernels.words)(Words::Quads).filter(|_| filters.fits_bytes);
    let words = if quads.is_some() { Words::Quads } else { Words::Pairs };
    let (kernel, planes) = (crew.kernels.word_kernel(words), &Planes::new(job, words));
    let crew = crew.limited((output.len() * filters.depth(words)) as f64, 2e5);
    let (image_len, taps) = (groups * planes.layers * planes.layer_len(), &planes.taps(job));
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
        Pass { job, kernel, planes, taps, laid_out: &laid_out, grids: &job.grids[images], output }
            .run(set, crew);
    }
}

/// The products for some images that are laid out.
struct Pass<'a> {
    job: &'a Convolution<'a>,
    kernel: &'a MicroKernel,
    planes: &'a Planes,
    taps: &'a [usize],
    laid_out: &'a [u32],
    grids: &'a [Grid],
    output: Address,
}

impl Pass<'_> {
    fn run(&self, set: InstructionSet, crew: Crew<'_>) {
        let Self { job, kernel, planes, taps, .. } = *self;
        let (filters, (packed, sums)) = (job.filters, job.filters.packed(planes.words));
        let (groups, width, pitch) =
            (job.shape[0] / filters.shape[1], kernel.width(), filters.pitch(planes.words));
        let (rows, pixels) = (filters.shape[0] / groups, job.output[0] * job.output[1]);
        let columns = (job.output[0] - 1) * planes.pitch + job.output[1];
        let (products, panel_len) = (self.grids.len() * groups, taps.len() * width + LINE / 4);
        // A few items for each thread: blocks of columns if there are enough, and else of rows too.
        let (panels, wanted) =
            (columns.div_ceil(width), if crew.threads > 1 { 4 * crew.threads } else { 1 });
        let most =
            (l2_bytes() / 8 / panel_len).min(panels.div_ceil(wanted.div_ceil(products))).max(1);
        let across = panels.div_ceil(most);
        let height =
            rows.div_ceil(wanted.div_ceil(products * across)).next_multiple_of(kernel.rows);
        let down = rows.div_ceil(height);
        let row_scale = |filter: usize| {
            let bias = job.bias.get(filter).copied().unwrap_or(0.0);
            RowScale { scale: filters.scales[filter], bias, sum: sums[filter] }
        };
        let row_scales: &[RowScale] = &(0..filters.shape[0]).map(row_scale).collect::<Vec<_>>();
        let address = |numbers: *const u8| Address(numbers.cast_mut());
        crew.share(products * across * down, |mut solo, queue| {
            let (mut product, mut spare, mut packed_block) =
                (BlockProduct::default(), Vec::new(), None);
            let block: &mut [u32] = if 4 * most * panel_len <= solo.workspace_bytes {
                solo.take_slice(most * panel_len)
            } else {
                spare.resize(most * panel_len, 0);
                &mut spare
            };
            while let Some(item) = queue.take(1) {
                let (number, part) = (item.start / down / across, item.start / down % across);
                let own = part * panels / across * width
                    ..((part + 1) * panels / across * width).min(columns);
                if packed_block.replace((number, part)) != Some((number, part)) {
                    let group = &self.laid_out[number * planes.layers * planes.layer_len()..];
                    for (panel, first) in
                        block.chunks_mut(panel_len).zip(own.clone().step_by(width))
                    {
                        set.vectorised(
                            #[inline(always)]
                            || copy_panel(&group[first..], taps, width, panel),
                        );
                    }
                }
                let (grid, row) = (self.grids[number / groups], item.start % down * height);
                let (filter, count) = (number % groups * rows + row, height.min(rows - row));
                let offset =
                    if planes.words == Words::Quads { unsigned_zero(job, grid) } else { 0 };
                let (scales, offsets) =
                    (vec![grid.scale; most * width], vec![offset; most * width]);
                product.a_rows.set(Walk::new([(count, 4 * pitch as isize)]));
                product.c_rows.set(Walk::new([(count, 4 * pixels as isize)]));
                product.c_columns.set_lines(own, [planes.pitch, job.output[1]], [4, kernel.lanes]);
                (product.depth, product.a_step) = (taps.len(), 4);
                (product.b_step, product.b_panel_pitch) = (4 * width as isize, 4 * panel_len);
                product.a =
                    address(packed[filter * pitch..(filter + count) * pitch].as_ptr().cast());
                product.b = address(block.as_ptr().cast());
                product.c = self.output.add(4 * (number * rows + row) * pixels);
                product.scales = Scales {
                    rows: address(row_scales[filter..filter + count].as_ptr().cast()),
                    columns: address(scales.as_ptr().cast()),
                    offsets: address(offsets.as_ptr().cast()),
                    dtype: DType::F32,
                };
                // SAFETY: A is `count` packed filters and B this thread's panels. C's rows are
                // whole output images, of which these columns go to one thread.
                unsafe { (kernel.multiply)(&product) };
            }
        });
    }
}

/// Copies `width` words from each of `taps` on.
#[inline(always)]
fn copy_panel(planes: &[u32], taps: &[usize], width: usize, panel: &mut [u32]) {
    for (to, &tap) in panel.chunks_exact_mut(width).zip(taps) {
        for (to, from) in
            to.as_chunks_mut::<8>().0.iter_mut().zip(planes[tap..tap + width].as_chunks::<8>().0)
        {
            *to = *from;
            crate::isa::keep_turns_apart();
        }
    }
}
