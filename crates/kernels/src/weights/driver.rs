//! The loops around the micro-kernels.
//!
//! ```text
//! for each block of rows            prepared by all threads, into the shared workspace
//!   for each strip of 64 lines      one thread's: it stays in the second-level cache
//!     for each run of 90 rows       its totals stay in the first-level cache
//!       for each tile of 5 or 6 rows, and each panel: the micro-kernel
//! ```
//!
//! So the weights come from memory once for each block, however many rows it has.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einstream_tensor::{Allocation, Encoded, LineCodes, LineFormat, even_part};

use super::Weights;
use super::expand::{self, Levels, OutlierProduct};
use super::micro::{FloatTile, RoundedKernel, RoundedTile, TILE_ROWS, TOTALS_ROW_BYTES};
use super::panel::{
    MAX_SEGMENT, PANEL_LINES, PanelLayout, PanelMaker, STEP_BYTES, STRIP_LINES, STRIP_PANELS,
    prepared_bytes,
};
use super::rows::{self, RowLayout, RowMaker, SegmentGrid};
use crate::address::{Address, CACHE_LINE, write};
use crate::context::{Context, MIN_WORKSPACE_BYTES};
use crate::isa::Kernels;

/// Rows whose totals a thread holds at a time: whole tiles of 5 or of 6.
const RUN_ROWS: usize = 90;

/// The most for a block of prepared rows, which every strip goes through: a part of a last-level cache.
const MAX_BLOCK_BYTES: usize = 6 << 20;

/// Multiply-adds that repay handing work to another thread. Reading the codes counts as one more row.
const THREAD_GRAIN: f64 = 3e5;

/// The same in values of rows to prepare.
const PREPARING_GRAIN: f64 = 4e3;

/// Whole strips are fetched at once, up to this size: a read has a cost of its own, but the codes should stay in
/// the second-level cache.
const FETCHED_BYTES: usize = 256 << 10;

/// A product with streamed weights is small if it has no more than these.
const FEW_ROWS: usize = 16;
const FEW_FETCHES_PER_THREAD: usize = 4;

/// Plain arithmetic on rotated weights leaves rows with larger values to the general product. Rotating them
/// might overflow, and would turn an infinity into NaN.
const MAX_ROTATED_VALUE: f32 = 1e30;

/// Where the results go.
pub struct Output<'a> {
    /// That of the first row and the first of the lines that are multiplied.
    pub address: Address,
    pub row_stride: isize,
    pub line_stride: isize,
    /// Whether they are added to what is there.
    pub accumulate: bool,
    /// A number to add for each line of the weights, or none.
    pub bias: &'a [f32],
}

/// One product.
pub struct Work<'a> {
    pub weights: Weights<'a>,
    pub format: &'a LineFormat,
    /// The lines that are multiplied, and the part of each.
    pub lines: Range<usize>,
    pub depth: Range<usize>,
    pub row_count: usize,
    /// Gives the row with a number, which is as long as `depth`.
    pub read_row: &'a (dyn Fn(usize, &mut [f32], Context<'_>) + Sync),
    pub output: Output<'a>,
    pub is_rounded: bool,
}

/// What all threads know of a product.
struct Driver<'a> {
    work: &'a Work<'a>,
    kernels: &'static Kernels,
    panel: PanelLayout,
    row: RowLayout,
    rounding: Option<&'static RoundedKernel>,
    levels: Option<Levels<'a>>,
    /// Those that the depth touches. The rows are zero in the rest of them.
    segments: Range<usize>,
    /// All the weights' panels, if they are kept with the tensor.
    prepared: Option<&'a [u8]>,
}

/// Does `work`. Returns false, having done nothing, if it cannot.
///
/// # Safety
/// The output must have an element for each row and line, which nothing else uses meanwhile.
pub unsafe fn run(work: &Work<'_>, context: Context<'_>) -> bool {
    let panel = PanelLayout::of(work.format);
    let rounding = work.is_rounded.then(|| (context.kernels.weights.rounded)(panel.bits));
    let mut driver = Driver {
        work,
        kernels: context.kernels,
        panel,
        row: RowLayout::new(&panel, rounding),
        rounding,
        levels: match &work.format.codes {
            LineCodes::Rotated(rotation) => Some(Levels::new(rotation)),
            _ => None,
        },
        segments: work.depth.start / panel.segment..work.depth.end.div_ceil(panel.segment),
        prepared: None,
    };

    // The rows get at least a tile, and up to half of the workspace.
    let row_bytes = driver.row.bytes;
    let rows_with_room = (context.workspace_bytes() / 2).min(MAX_BLOCK_BYTES) / row_bytes;
    let blocks = work.row_count.div_ceil(rows_with_room.max(TILE_ROWS));
    let block_rows = work.row_count.div_ceil(blocks);
    let spare_bytes = context.workspace_bytes().saturating_sub(block_rows * row_bytes);
    let threads_with_room = spare_bytes / driver.thread_bytes();
    if threads_with_room == 0 {
        return false;
    }
    let points = work.lines.len() as f64 * work.depth.len() as f64 * (work.row_count + 1) as f64;
    let mut context = context.with_at_most(threads_with_room).limited(points, THREAD_GRAIN);
    if driver.levels.is_some() && !work.is_rounded && !driver.can_rotate_rows(context.reborrow()) {
        return false;
    }
    if let Weights::Held(decoder) = work.weights {
        driver.prepared = driver.prepared_panels(decoder, &mut context);
    }
    let block = context.take_slice::<u8>(block_rows * row_bytes);
    for start in (0..work.row_count).step_by(block_rows) {
        let rows = start..work.row_count.min(start + block_rows);
        driver.prepare_rows(rows.clone(), block, context.reborrow());
        // SAFETY: passed on to the caller.
        unsafe { driver.multiply_block(rows, block, &mut context) };
        if !context.progress.advance(0) {
            break;
        }
    }
    true
}

impl<'a> Driver<'a> {
    /// The most lines that are fetched at a time.
    fn fetched_lines(&self) -> usize {
        STRIP_LINES * (FETCHED_BYTES / (STRIP_LINES * self.work.format.code_bytes())).max(1)
    }

    fn fetch_bytes(&self) -> usize {
        match self.work.weights {
            Weights::Held(_) => 0,
            Weights::Streamed(stream) => stream.workspace_bytes(self.fetched_lines()),
        }
    }

    /// The most workspace that a thread takes.
    fn thread_bytes(&self) -> usize {
        let to_prepare_rows = self.panel.depth * size_of::<f32>() + MIN_WORKSPACE_BYTES;
        let to_multiply = RUN_ROWS.min(self.work.row_count) * TOTALS_ROW_BYTES
            + MAX_SEGMENT * STEP_BYTES
            + self.panel.strip_bytes()
            + PanelMaker::workspace_bytes(self.work.format)
            + self.fetch_bytes();
        to_prepare_rows.max(to_multiply) + 4 * CACHE_LINE
    }

    /// The panels that are kept with the tensor. They are made now if the budget has room for them.
    fn prepared_panels(
        &self,
        decoder: &'a dyn Encoded,
        context: &mut Context<'_>,
    ) -> Option<&'a [u8]> {
        let slot = decoder.prepared()?;
        let format = self.work.format;
        let lines = decoder.count() / format.len;
        let bytes = prepared_bytes(format, lines);
        if slot.get().is_none() && context.claim_spare(bytes) {
            let mut panels = Allocation::new(bytes).ok()?;
            let start = Address::of_mut(&mut panels);
            let strip_bytes = self.panel.strip_bytes();
            context.share(lines.div_ceil(STRIP_LINES), |mut solo, queue| {
                let mut maker = PanelMaker::new(format, &mut solo);
                while let Some(strip) = queue.take_one() {
                    let to = start.add(strip * strip_bytes).0;
                    // SAFETY: the strip lies within `panels`, and goes to one thread.
                    let to = unsafe { std::slice::from_raw_parts_mut(to, strip_bytes) };
                    let first = strip * STRIP_LINES;
                    maker.make(decoder, first..lines.min(first + STRIP_LINES), to);
                }
            });
            // Another call may have been quicker.
            _ = slot.set(panels);
        }
        slot.get().map(|panels| &panels[..]).filter(|panels| panels.len() == bytes)
    }

    /// Calls `visit` with each of `rows`, which zeros fill up to the panels' depth.
    fn for_each_row(
        &self,
        rows: Range<usize>,
        context: Context<'_>,
        visit: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let depth = &self.work.depth;
        let mut context = context.limited((rows.len() * self.panel.depth) as f64, PREPARING_GRAIN);
        context.share(rows.len(), |mut solo, queue| {
            let values = solo.take_slice::<f32>(self.panel.depth);
            while let Some(numbers) = queue.take(TILE_ROWS) {
                for row in numbers.map(|number| rows.start + number) {
                    values[..depth.start].fill(0.0);
                    values[depth.end..].fill(0.0);
                    (self.work.read_row)(row, &mut values[depth.clone()], solo.reborrow());
                    visit(row, values);
                }
            }
        });
    }

    fn can_rotate_rows(&self, context: Context<'_>) -> bool {
        let can = AtomicBool::new(true);
        self.for_each_row(0..self.work.row_count, context, |_, values| {
            let largest = self.kernels.vectorised(
                #[inline(always)]
                || rows::largest(values),
            );
            if largest.is_nan() || largest > MAX_ROTATED_VALUE {
                can.store(false, Relaxed);
            }
        });
        can.into_inner()
    }

    fn prepare_rows(&self, rows: Range<usize>, block: &mut [u8], context: Context<'_>) {
        let Self { panel, row: layout, rounding, .. } = *self;
        let maker = RowMaker { format: self.work.format, panel, layout, rounding };
        let start = Address::of_mut(&mut block[..rows.len() * layout.bytes]);
        self.for_each_row(rows.clone(), context, |row, values| {
            let to = start.add((row - rows.start) * layout.bytes).0;
            // SAFETY: the row lies within `block`, which is borrowed mutably, and goes to one thread.
            let to = unsafe { std::slice::from_raw_parts_mut(to, layout.bytes) };
            self.kernels.vectorised(
                #[inline(always)]
                || maker.make(values, to),
            );
        });
    }

    /// Multiplies `rows`, which `block` has, with all the lines.
    ///
    /// # Safety
    /// As for [`run`].
    unsafe fn multiply_block(&self, rows: Range<usize>, block: &[u8], context: &mut Context<'_>) {
        let lines = &self.work.lines;
        let strips = lines.start / STRIP_LINES..lines.end.div_ceil(STRIP_LINES);
        let runs = rows.len().div_ceil(RUN_ROWS);
        let tile_rows = self.rounding.map_or(TILE_ROWS, |kernel| kernel.max_rows);
        let run_rows = rows.len().div_ceil(runs).next_multiple_of(tile_rows).min(rows.len());
        // Threads finish closer together if they can share a strip, but each would have to make its panels.
        let is_ready =
            self.prepared.is_some() && (self.levels.is_none() || self.rounding.is_none());
        let items_per_strip = if is_ready { runs } else { 1 };
        let item_rows = if is_ready { run_rows } else { rows.len() };
        let items_per_turn = if runs == 1 { strips.len() } else { items_per_strip };

        // A fetch has a cost of its own. In a small product that outweighs finishing together, so threads take
        // equal, whole fetches.
        let least_fetches = strips.len().div_ceil(self.fetched_lines() / STRIP_LINES);
        let takes_fetches = self.fetch_bytes() > 0
            && rows.len() <= FEW_ROWS
            && least_fetches <= FEW_FETCHES_PER_THREAD * context.threads();
        let fetches = least_fetches.next_multiple_of(context.threads()).min(strips.len());
        let queue_len = if takes_fetches { fetches } else { strips.len() * items_per_strip };

        context.share(queue_len, |mut solo, queue| {
            let next_items = || {
                if takes_fetches {
                    queue.take_one().map(|fetch| even_part(strips.len(), fetch, fetches))
                } else {
                    queue.take(items_per_turn)
                }
            };
            let mut worker = Worker {
                driver: self,
                totals: solo.take_slice(run_rows),
                floats: solo.take(MAX_SEGMENT * STEP_BYTES),
            };
            let mut supply = PanelSupply {
                driver: self,
                strip: solo.take_slice(self.panel.strip_bytes()),
                maker: PanelMaker::new(self.work.format, &mut solo),
                fetched: solo.take_slice(self.fetch_bytes()),
                fetched_lines: 0..0,
            };
            while let Some(items) = next_items() {
                let mut points = 0;
                let last_strip = strips.start + (items.end - 1) / items_per_strip;
                for item in items {
                    let strip = strips.start + item / items_per_strip;
                    let first = item % items_per_strip * item_rows;
                    let end = rows.len().min(first + item_rows);
                    let panels = supply.panels_of(strip, last_strip);
                    for start in (first..end).step_by(run_rows) {
                        let count = run_rows.min(end - start);
                        let prepared = &block[start * self.row.bytes..][..count * self.row.bytes];
                        // SAFETY: these rows of this strip's output go to this thread alone.
                        unsafe { worker.multiply(strip, panels, rows.start + start, prepared) };
                        points += count * self.lines_in(strip).len() * self.work.depth.len();
                    }
                }
                if !solo.progress.advance(points) {
                    return;
                }
            }
        });
    }

    /// The lines of `strip` that are multiplied.
    fn lines_in(&self, strip: usize) -> Range<usize> {
        let lines = &self.work.lines;
        lines.start.max(strip * STRIP_LINES)..lines.end.min((strip + 1) * STRIP_LINES)
    }
}

/// Gives one thread the panels of each strip, as the micro-kernels take them.
struct PanelSupply<'a> {
    driver: &'a Driver<'a>,
    strip: &'a mut [u8],
    maker: PanelMaker<'a>,
    /// For weights that are streamed: what has been read, and which lines that is.
    fetched: &'a mut [u8],
    fetched_lines: Range<usize>,
}

impl PanelSupply<'_> {
    /// They are good until the next call. The strips up to `last_strip` are asked for next.
    fn panels_of(&mut self, strip: usize, last_strip: usize) -> Address {
        let Driver { kernels, panel, prepared, .. } = *self.driver;
        let panels = match prepared {
            Some(all) => Address::of(&all[strip * panel.strip_bytes()..][..panel.strip_bytes()]),
            None => {
                self.make(strip, last_strip);
                Address::of_mut(self.strip)
            }
        };
        let (Some(levels), Some(_)) = (&self.driver.levels, self.driver.rounding) else {
            return panels;
        };
        let bytes = if prepared.is_some() { Address::of_mut(self.strip) } else { panels };
        for at in (0..STRIP_PANELS).map(|number| number * panel.bytes) {
            // SAFETY: both are strips of panels.
            unsafe { levels.to_bytes(kernels, &panel, panels.add(at), bytes.add(at)) };
        }
        bytes
    }

    fn make(&mut self, strip: usize, last_strip: usize) {
        let driver = self.driver;
        let lines = strip * STRIP_LINES..driver.lines_in(strip).end;
        let stream = match driver.work.weights {
            Weights::Held(decoder) => return self.maker.make(decoder, lines, self.strip),
            Weights::Streamed(stream) => stream,
        };
        if !self.fetched_lines.contains(&lines.start) {
            let end = driver.lines_in(last_strip).end.min(lines.start + driver.fetched_lines());
            self.fetched_lines = lines.start..end;
            stream.fetch(self.fetched_lines.clone(), self.fetched);
        }
        let decoder = stream.decoder(self.fetched_lines.clone(), self.fetched);
        let first = self.fetched_lines.start;
        self.maker.make(&*decoder, lines.start - first..lines.end - first, self.strip);
    }
}

/// Multiplies strips with runs of rows, on one thread.
struct Worker<'a> {
    driver: &'a Driver<'a>,
    /// By row of the run, and line of the strip.
    totals: &'a mut [[f32; STRIP_LINES]],
    /// Room for [`MAX_SEGMENT`] positions of a panel as floats.
    floats: Address,
}

/// `count` rows in tiles that are as equal as can be, since a short one keeps fewer sums in flight.
fn tiles(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let tiles = count.div_ceil(most);
    let least = count / tiles;
    let longer = count % tiles;
    let start = move |tile: usize| tile * least + tile.min(longer);
    (0..tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// What the micro-kernels work on for one run and one strip.
#[derive(Clone, Copy)]
struct Operands {
    panels: Address,
    /// How many of the strip's panels have lines that are multiplied.
    panel_count: usize,
    rows: Address,
    row_count: usize,
    totals: Address,
}

impl Operands {
    fn totals_at(&self, row: usize, panel: usize) -> Address {
        self.totals.add(row * TOTALS_ROW_BYTES + panel * STEP_BYTES)
    }
}

impl Worker<'_> {
    /// Multiplies the `panels` of `strip` with prepared `rows` from `first_row` on, into the output.
    ///
    /// # Safety
    /// The panels must be good, and that part of the output be this thread's alone.
    unsafe fn multiply(&mut self, strip: usize, panels: Address, first_row: usize, rows: &[u8]) {
        let driver = self.driver;
        let row_count = rows.len() / driver.row.bytes;
        let lines = driver.lines_in(strip);
        let totals = &mut self.totals[..row_count];
        totals.as_flattened_mut().fill(0.0);
        let operands = Operands {
            panels,
            panel_count: (lines.end - strip * STRIP_LINES).div_ceil(PANEL_LINES),
            rows: Address::of(rows),
            row_count,
            totals: Address::of_mut(totals),
        };
        // SAFETY: the operands were just made of slices that are long enough. The rest is the caller's.
        unsafe {
            match driver.rounding {
                Some(kernel) => self.multiply_rounded(kernel, operands),
                None => self.multiply_plain(operands),
            }
            if driver.panel.kept > 0 {
                for panel in 0..operands.panel_count {
                    let kept = panels.add(panel * driver.panel.bytes + driver.panel.kept_at);
                    self.add_floats(operands, panel, kept, driver.row.kept_at, driver.panel.kept);
                }
            }
            if driver.rounding.is_some() {
                self.add_outliers(panels, rows);
            }
            driver.kernels.vectorised(
                #[inline(always)]
                || self.store(lines, first_row..first_row + row_count),
            );
        }
    }

    unsafe fn multiply_rounded(&self, kernel: &RoundedKernel, operands: Operands) {
        let Driver { panel: layout, row, ref segments, .. } = *self.driver;
        let positions = layout.positions(segments.clone());
        for tile in tiles(operands.row_count, kernel.max_rows) {
            let (multiply, panels_at_once) = kernel.by_rows[tile.len() - 1];
            let rows = operands.rows.add(tile.start * row.bytes);
            for number in (0..operands.panel_count).step_by(panels_at_once) {
                let panel = operands.panels.add(number * layout.bytes);
                let scales = panel.add(segments.start * STEP_BYTES);
                let tile = RoundedTile {
                    scales,
                    offsets: layout.offsets_at.map(|start| scales.add(start)),
                    codes: panel.add(layout.codes_from(positions.start)),
                    panel_bytes: layout.bytes,
                    row_codes: rows.add(positions.start * row.value_bytes),
                    row_grids: rows.add(row.grids_at + segments.start * size_of::<SegmentGrid>()),
                    row_bytes: row.bytes,
                    steps: positions.len() * layout.bits / 32,
                    segment_steps: layout.segment * layout.bits / 32,
                    totals: operands.totals_at(tile.start, number),
                };
                // SAFETY: the kernel was detected. A strip has all its panels, whose number each
                // kernel's span divides.
                unsafe { multiply(&tile) };
            }
        }
    }

    unsafe fn multiply_plain(&self, operands: Operands) {
        let Driver { kernels, panel: ref layout, ref levels, ref segments, .. } = *self.driver;
        let at_once = MAX_SEGMENT / layout.segment;
        for number in 0..operands.panel_count {
            let panel = operands.panels.add(number * layout.bytes);
            for first in segments.clone().step_by(at_once) {
                let some = first..segments.end.min(first + at_once);
                let positions = layout.positions(some.clone());
                let start = positions.start * size_of::<f32>();
                let lone_row = [operands.rows.add(start), operands.totals_at(0, number)];
                // SAFETY: the panel has these segments, which `floats` has room for. Rotated codes have
                // segments of the greatest length.
                unsafe {
                    match levels {
                        Some(levels)
                            if operands.row_count == 1
                                && levels.add_product(kernels, layout, panel, first, lone_row) =>
                        {
                            continue;
                        }
                        Some(levels) => {
                            levels.to_floats(kernels, layout, panel, first, self.floats)
                        }
                        None => kernels.vectorised(
                            #[inline(always)]
                            || expand::integers_to_floats(layout, panel, some.clone(), self.floats),
                        ),
                    }
                    self.add_floats(operands, number, self.floats, start, positions.len());
                }
            }
        }
    }

    /// Adds `depth` positions of `weights`, times the floats from the byte `start` of each row on.
    unsafe fn add_floats(
        &self,
        operands: Operands,
        panel: usize,
        weights: Address,
        start: usize,
        depth: usize,
    ) {
        let row_bytes = self.driver.row.bytes;
        for tile in tiles(operands.row_count, TILE_ROWS) {
            let rows = operands.rows.add(tile.start * row_bytes + start);
            let totals = operands.totals_at(tile.start, panel);
            let multiply = self.driver.kernels.weights.floats[tile.len() - 1];
            // SAFETY: the kernel was detected, and the rest is passed on to the caller.
            unsafe { multiply(&FloatTile { weights, rows, row_bytes, depth, totals }) };
        }
    }

    unsafe fn add_outliers(&mut self, panels: Address, rows: &[u8]) {
        let Driver { kernels, panel: layout, row, .. } = *self.driver;
        for (prepared, totals) in rows.chunks(row.bytes).zip(&mut *self.totals) {
            let outliers = row.outliers(prepared);
            if outliers.is_empty() {
                continue;
            }
            let product = OutlierProduct {
                layout,
                panels,
                outliers: Address::of(outliers),
                count: outliers.len(),
                totals: Address::of_mut(totals),
            };
            // SAFETY: the kernel was detected, a strip has all its panels, and the row was made for them.
            unsafe { (kernels.weights.add_outliers)(&product) };
        }
    }

    #[inline(always)]
    unsafe fn store(&mut self, lines: Range<usize>, rows: Range<usize>) {
        let work = self.driver.work;
        let Output { address, row_stride, line_stride, accumulate, bias } = work.output;
        let first = address.offset((lines.start - work.lines.start) as isize * line_stride);
        let bias = bias.get(lines.clone()).unwrap_or_default();
        for (row, totals) in rows.zip(&mut *self.totals) {
            let totals = &mut totals[lines.start % STRIP_LINES..][..lines.len()];
            for (total, &term) in totals.iter_mut().zip(bias) {
                *total += term;
            }
            let to = first.offset(row as isize * row_stride);
            // SAFETY: these are elements of the output, which the caller vouches for.
            unsafe {
                if line_stride == size_of::<f32>() as isize && !accumulate {
                    // A copy of a known length is a few moves, and no call.
                    if let Some(&whole) = totals.first_chunk::<STRIP_LINES>() {
                        write(to, 0, whole);
                        continue;
                    }
                    to.0.copy_from_nonoverlapping(totals.as_ptr().cast(), size_of_val(totals));
                    continue;
                }
                for (line, &total) in totals.iter().enumerate() {
                    let to = to.offset(line as isize * line_stride).0.cast::<f32>();
                    to.write_unaligned(if accumulate {
                        to.read_unaligned() + total
                    } else {
                        total
                    });
                }
            }
        }
    }
}
