//! A convolution as one product. All the output pixels are one run of a plane, with a few unwanted
//! ones at each line's end, so packing is a plain copy and the store leaves those out.

use einstream_tensor::DType;

use super::Pass;
use crate::InstructionSet;
use crate::crew::{Address, Crew, LINE};
use crate::isa::{Words, l2_bytes};
use crate::product::{BlockProduct, RowScale, Scales};
use crate::table::Walk;

impl Pass<'_> {
    pub fn run(&self, set: InstructionSet, crew: Crew<'_>) {
        let Self { job, kernel, planes, .. } = *self;
        let (filters, packed, layer) =
            (job.filters, job.filters.packed(planes.words), planes.taps());
        let taps = (0..planes.layers)
            .flat_map(|at| layer.iter().map(move |tap| at * planes.layer_len() + tap));
        let (taps, groups, width, pitch): (&[usize], _, _, _) =
            (&taps.collect::<Vec<_>>(), job.groups(), kernel.width(), packed.pitch);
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
        let row_scale = |filter: usize| RowScale {
            scale: filters.scales[filter],
            bias: job.bias_of(filter),
            sum: filters.sums[filter],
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
                let offset = if planes.words == Words::Quads { job.unsigned_zero(grid) } else { 0 };
                let (scales, offsets) =
                    (vec![grid.scale; most * width], vec![offset; most * width]);
                product.a_rows.set(Walk::new([(count, 4 * pitch as isize)]));
                product.c_rows.set(Walk::new([(count, 4 * pixels as isize)]));
                product.c_columns.set_lines(own, [planes.pitch, job.output[1]], [4, kernel.lanes]);
                (product.depth, product.a_step) = (taps.len(), 4);
                (product.b_step, product.b_panel_pitch) = (4 * width as isize, 4 * panel_len);
                product.a =
                    address(packed.words[filter * pitch..(filter + count) * pitch].as_ptr().cast());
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
