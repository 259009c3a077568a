//! A convolution as one product. All the output pixels are one run of a plane, with a few unwanted
//! ones at each line's end, so packing is a plain copy and the store leaves those out.

use einstream_tensor::DType;

use super::{Convolution, Method, Pass};
use crate::InstructionSet;
use crate::address::{Address, CACHE_LINE, odd_lines};
use crate::caches::CacheSizes;
use crate::context::Context;
use crate::isa::{WORD_BYTES, WordFormat};
use crate::offsets::Walk;
use crate::product::{BlockProduct, ImageLines, RowScale, Scales};

/// Items of work for each thread, so that a slow thread does not hold up the rest.
const ITEMS_PER_THREAD: usize = 4;

/// Words from one panel of `width` columns and `depth` rows to the next.
fn panel_len(depth: usize, width: usize) -> usize {
    depth * width + CACHE_LINE / WORD_BYTES
}

/// The most panels in a block: as many as fill half of the second-level cache.
fn max_panels(panel_len: usize) -> usize {
    (CacheSizes::detected().for_blocks().l2_bytes / 2 / WORD_BYTES / panel_len).max(1)
}

/// The most that [`run`] allocates, the packed filters included.
pub fn allocated_bytes(convolution: &Convolution<'_>, method: &Method, threads: usize) -> usize {
    /// For each column of a block: a scale, an offset, and at most one piece of a vector in a list
    /// that grows by doubling.
    const BYTES_PER_COLUMN: usize = 64;
    /// For each row of a block: its offsets in A and C, in lists that grow by doubling.
    const BYTES_PER_ROW: usize = 32;
    let [filters, _, taps_down, taps_across] = convolution.filters.shape;
    let depth = method.planes.layers * taps_down * taps_across;
    let width = method.kernel.width();
    let columns = convolution.output[0] * method.planes.pitch;
    let panels = max_panels(panel_len(depth, width)).min(columns.div_ceil(width));
    let packed_filters = filters * odd_lines(WORD_BYTES * depth);
    let shared_tables = 4 * depth * size_of::<usize>() + filters * size_of::<RowScale>();
    let per_thread = panels * (WORD_BYTES * panel_len(depth, width) + BYTES_PER_COLUMN * width)
        + BYTES_PER_ROW * filters;
    packed_filters + shared_tables + threads * per_thread
}

/// Computes `pass`. For each image and group, A is the filters and B the taps of every pixel.
///
/// # Safety
/// `pass.output` must be writable for an output image for each of `pass.grids`, and used by nothing
/// else. The processor must have the kernel's instruction set.
pub unsafe fn run(pass: &Pass<'_>, set: InstructionSet, mut context: Context<'_>) {
    let Pass { convolution, kernel, planes, .. } = *pass;
    let filters = convolution.filters;
    let packed = filters.packed(planes.words);
    // For each row of B, where its first pixel is among the planes of a group.
    let layer_taps = planes.taps();
    let taps: Vec<usize> = (0..planes.layers)
        .flat_map(|layer| layer_taps.iter().map(move |tap| layer * planes.layer_len() + tap))
        .collect();
    let row_scales: Vec<RowScale> = (0..filters.shape[0])
        .map(|filter| RowScale {
            offset: 0,
            scale: filters.scales[filter],
            bias: convolution.bias_of(filter),
            sum: filters.sums[filter],
        })
        .collect();

    let groups = convolution.groups();
    let products = pass.grids.len() * groups;
    let rows = filters.shape[0] / groups;
    let [output_height, output_width] = convolution.output;
    let pixels = output_height * output_width;
    let columns = (output_height - 1) * planes.pitch + output_width;
    let width = kernel.width();
    let panel_len = panel_len(taps.len(), width);
    let panels = columns.div_ceil(width);
    // Items are blocks of columns if there are enough of those, and else of rows too.
    let wanted_items = if context.threads() > 1 { ITEMS_PER_THREAD * context.threads() } else { 1 };
    let block_panels = max_panels(panel_len).min(panels.div_ceil(wanted_items.div_ceil(products)));
    let column_blocks = panels.div_ceil(block_panels);
    let block_rows = rows
        .div_ceil(wanted_items.div_ceil(products * column_blocks))
        .next_multiple_of(kernel.rows);
    let row_blocks = rows.div_ceil(block_rows);

    context.share(products * column_blocks * row_blocks, |mut solo, queue| {
        let mut product = BlockProduct::default();
        let block_len = block_panels * panel_len;
        let mut allocated = Vec::new();
        let block: &mut [u32] = if WORD_BYTES * block_len <= solo.workspace_bytes() {
            solo.take_slice(block_len)
        } else {
            allocated.resize(block_len, 0);
            &mut allocated
        };
        // The product and the block of columns that `block` holds.
        let mut held = None;
        while let Some(item) = queue.take_one() {
            let number = item / row_blocks / column_blocks;
            let column_block = item / row_blocks % column_blocks;
            let first_column = column_block * panels / column_blocks * width;
            let end_column = ((column_block + 1) * panels / column_blocks * width).min(columns);
            if held != Some((number, column_block)) {
                held = Some((number, column_block));
                let group = &pass.laid_out[number * planes.layers * planes.layer_len()..];
                let firsts = (first_column..end_column).step_by(width);
                for (panel, first) in block.chunks_mut(panel_len).zip(firsts) {
                    set.vectorised(
                        #[inline(always)]
                        || copy_panel(&group[first..], &taps, width, panel),
                    );
                }
            }

            let grid = pass.grids[number / groups];
            let is_unsigned = planes.words == WordFormat::Int8Quads;
            let offset = if is_unsigned { convolution.unsigned_zero(grid) } else { 0 };
            let column_scales = vec![grid.scale; block_panels * width];
            let column_offsets = vec![offset; block_panels * width];
            let first_row = item % row_blocks * block_rows;
            let count = block_rows.min(rows - first_row);
            let filter = number % groups * rows + first_row;

            product.depth = taps.len();
            product.a = Address::of(&packed.words[filter * packed.pitch..][..count * packed.pitch]);
            product.a_rows.set(Walk::new([(count, (WORD_BYTES * packed.pitch) as isize)]));
            product.a_step = WORD_BYTES as isize;
            product.b = Address::of(block);
            product.b_step = (WORD_BYTES * width) as isize;
            product.b_panel_pitch = WORD_BYTES * panel_len;
            product.c = pass.output.add(size_of::<f32>() * (number * rows + first_row) * pixels);
            product.c_rows.set(Walk::new([(count, (size_of::<f32>() * pixels) as isize)]));
            product.c_columns.set_lines(
                first_column..end_column,
                ImageLines { pitch: planes.pitch, width: output_width },
                size_of::<f32>(),
                kernel.lanes,
            );
            product.scales = Scales {
                sums: Address::NULL,
                rows: Address::of(&row_scales[filter..filter + count]),
                columns: Address::of(&column_scales),
                offsets: Address::of(&column_offsets),
                dtype: DType::F32,
            };
            // SAFETY: A is `count` packed filters and B this thread's panels. C's rows are whole
            // output images, of which these columns go to one thread.
            unsafe { (kernel.multiply)(&product) };
        }
    });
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
