//! A large matrix of `f32` times a few columns, in `f64`. That is what a probe of a job in `f32` comes to.
//!
//! Each element of the large matrix takes part in so few multiplications that converting it into a slot would cost
//! more than they do. So it is read where it lies, and widened in registers. Only the thin factor is packed, a
//! stretch of the depth at a time, with each of its columns in one run.

use std::marker::PhantomData;
use std::ops::Range;

use einstream_tensor::{DType, even_part};

use super::Product;
use super::form::{MatrixForm, Side};
use crate::MIN_WORKSPACE_BYTES;
use crate::address::{Address, CACHE_LINE, read, write};
use crate::context::Context;
use crate::isa::{MultiplyAdd, Routine, TargetFeatures, keep_turns_apart, prefetch};
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep, Tallies};

/// With more columns than this, converting into a slot pays.
const MAX_COLUMNS: usize = 32;

/// The columns whose sums are in registers at a time.
const GROUP: usize = 4;

/// The most lanes in a vector of any instruction set.
const MAX_LANES: usize = 8;

/// The packed stretch of the thin factor stays in the second-level cache.
const MAX_PACKED_BYTES: usize = 256 << 10;

/// Bounds on the length of that stretch. With a longer one, a lane would add more terms in a row than the check of a
/// tolerance allows for. A shorter one would add to the result more often than it allows for.
const STRETCH: Range<usize> = 256..2048;

/// A thread's sums of a block stay in the first-level cache, or nearly.
const MAX_SUMS_BYTES: usize = 64 << 10;

/// The rows of a block, if the large matrix runs along the depth.
const ROWS_ALONG_DEPTH: usize = 96;

/// If it runs along its rows, so many indices of the depth are streamed side by side.
const STREAMS: usize = 16;

/// How far ahead in each of those streams memory is asked for.
const AHEAD_BYTES: usize = 512;

/// One instruction set's loops.
pub struct ThinKernel {
    /// For a large matrix that is contiguous along the depth.
    along_depth: unsafe fn(&ThinBlock),
    /// For one that is contiguous along its rows.
    along_rows: unsafe fn(&ThinBlock),
    /// The rows that the second takes at a time. The first takes a divisor of that.
    tile_rows: usize,
}

impl ThinKernel {
    /// The loops on vectors `V` of `N` doubles, with `R` times [`GROUP`] of them for sums.
    pub const fn new<T: TargetFeatures, V: MultiplyAdd, const N: usize, const R: usize>() -> Self {
        assert!(V::LANES == N && N <= MAX_LANES);
        Self {
            along_depth: T::enter::<AlongDepth<V, N, R>>,
            along_rows: T::enter::<AlongRows<V, N, R>>,
            tile_rows: R * N,
        }
    }
}

/// Some rows of the large matrix, by one stretch of the depth. Steps are in bytes.
#[derive(Clone, Copy)]
pub struct ThinBlock {
    large: Address,
    row_step: isize,
    depth_step: isize,
    /// At least a tile's, and a multiple of those or else the last ones of the matrix.
    rows: usize,
    depth: usize,
    /// The packed columns, of `depth` doubles each.
    thin: Address,
    thin_pitch: usize,
    columns: usize,
    /// Where the sums are written: for each column, up to a multiple of [`GROUP`], `rows` doubles.
    sums: Address,
    sums_pitch: usize,
}

impl ThinBlock {
    /// The packed columns from `first` on. Those past the last repeat it.
    #[inline(always)]
    fn group(&self, first: usize) -> [Address; GROUP] {
        std::array::from_fn(|i| self.thin.add((first + i).min(self.columns - 1) * self.thin_pitch))
    }

    #[inline(always)]
    fn sum_at(&self, row: usize, column: usize) -> Address {
        self.sums.add(column * self.sums_pitch + row * size_of::<f64>())
    }
}

/// Runs the product if it is of this kind, and returns whether it was.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests), and `form` be made from it.
pub unsafe fn run(
    nest: &Nest<'_>,
    product: &Product<'_>,
    form: &MatrixForm<'_>,
    mut context: Context<'_>,
) -> bool {
    let side = if form.rows.len() >= form.columns.len() { Side::A } else { Side::B };
    let (&[row_axis], &[column_axis], &[depth_axis], [], Some(kernel)) = (
        &form.outer(side).axes[..],
        &form.outer(side.other()).axes[..],
        &form.depth.axes[..],
        &form.batch.axes[..],
        &context.kernels.thin,
    ) else {
        return false;
    };
    let Some(input) = form.factor(side).program.as_input() else { return false };
    let large = &nest.operands[input];
    let output = nest.output();
    let [rows, columns, depth] = [row_axis, column_axis, depth_axis].map(|axis| nest.extents[axis]);
    let is_along_depth = large.is_contiguous(depth_axis);
    let applies = (large.dtype, output.dtype) == (DType::F32, DType::F64)
        && large.decoder.is_none()
        && form.words.is_none()
        && (is_along_depth || large.is_contiguous(row_axis))
        && columns <= MAX_COLUMNS
        && rows >= kernel.tile_rows.max(2 * columns)
        && depth >= 2 * STREAMS;
    if !applies {
        return false;
    }

    // Half of the workspace is for the thin factor, and half for the threads' sums.
    let packed_bytes = MAX_PACKED_BYTES.min(context.workspace_bytes() / 2);
    let stretch = (packed_bytes / columns / size_of::<f64>()).min(STRETCH.end) / STREAMS * STREAMS;
    let row_bytes = columns.next_multiple_of(GROUP) * size_of::<f64>();
    let sums_bytes = MAX_SUMS_BYTES.min(context.bytes_per_thread() / 4);
    // The last block also takes the rows that are left over, which are fewer than a tile's.
    let most_tiles = (sums_bytes / row_bytes / kernel.tile_rows).saturating_sub(1);
    let has_room_to_pack = context.bytes_per_thread() >= 4 * MIN_WORKSPACE_BYTES;
    if stretch < STRETCH.start || most_tiles == 0 || !has_room_to_pack {
        return false;
    }
    let tiles = rows / kernel.tile_rows;
    let wanted_tiles = if is_along_depth {
        ROWS_ALONG_DEPTH / kernel.tile_rows
    } else {
        tiles / context.threads()
    };
    let blocks = tiles.div_ceil(wanted_tiles.clamp(1, most_tiles));
    let blocks = blocks.next_multiple_of(context.threads()).min(tiles);
    let sums_pitch = (tiles.div_ceil(blocks) + 1) * kernel.tile_rows * size_of::<f64>();
    // With a power of two for their pitch, the columns would share a few sets of the cache.
    let thin_pitch = stretch.min(depth).next_multiple_of(MAX_LANES) * size_of::<f64>() + CACHE_LINE;
    let thin = context.take(columns * thin_pitch);
    let multiply = if is_along_depth { kernel.along_depth } else { kernel.along_rows };

    for start in (0..depth).step_by(stretch) {
        let len = stretch.min(depth - start);
        let mut packing = nest.clone();
        packing.pin(&[row_axis]);
        packing.narrow(depth_axis, start, len);
        let mut packed = Operand::dense(thin, DType::F64, &packing.extents, &[depth_axis]);
        packed.strides[column_axis] = thin_pitch as isize;
        *packing.output_mut() = packed;
        let program = form.factor(side.other()).program;
        // SAFETY: a box of the nest's inputs, into memory that was set aside for it.
        unsafe { sweep::run(&packing, &Sweep::map(program), context.uncounted()) };

        context.share(blocks, |mut solo, queue| {
            let sums = solo.take(columns.next_multiple_of(GROUP) * sums_pitch);
            let mut tallies = Tallies::of(nest, product.gauges, solo.kernels);
            while let Some(number) = queue.take_one() {
                let of_tiles = even_part(tiles, number, blocks);
                let first = of_tiles.start * kernel.tile_rows;
                let end = if number + 1 == blocks { rows } else { of_tiles.end * kernel.tile_rows };
                let [row_step, depth_step] = [row_axis, depth_axis].map(|axis| large.strides[axis]);
                let block = ThinBlock {
                    large: large
                        .address
                        .offset(first as isize * row_step + start as isize * depth_step),
                    row_step,
                    depth_step,
                    rows: end - first,
                    depth: len,
                    thin,
                    thin_pitch,
                    columns,
                    sums,
                    sums_pitch,
                };
                let steps = [row_axis, column_axis].map(|axis| output.strides[axis]);
                let corner = output.address.offset(first as isize * steps[0]);
                // SAFETY: the block lies within the nest, and the queue gives its rows to one thread.
                unsafe {
                    multiply(&block);
                    store(&block, corner, steps, product.accumulate || start > 0);
                    if is_along_depth {
                        tallies.add_matrix(input, block.large, row_step, block.rows, len);
                    }
                }
                if !solo.progress.advance(block.rows * columns * len) {
                    return;
                }
            }
        });
        if !context.progress.advance(0) {
            return true;
        }
    }
    // SAFETY: passed on to the caller.
    unsafe { super::finish(nest, product.finish, context) };
    true
}

/// Writes the sums of `block` to the output, or adds them to it. `steps` are those of its rows and its columns.
///
/// # Safety
/// The block's part of the output must begin at `corner`, and be this thread's alone.
unsafe fn store(block: &ThinBlock, corner: Address, steps: [isize; 2], accumulate: bool) {
    for row in 0..block.rows {
        for column in 0..block.columns {
            let to = corner.offset(row as isize * steps[0] + column as isize * steps[1]);
            // SAFETY: passed on to the caller, and a kernel has written the sum.
            unsafe {
                let [sum] = read::<f64, 1>(block.sum_at(row, column), 0);
                let [before] = if accumulate { read::<f64, 1>(to, 0) } else { [0.0] };
                write(to, 0, [before + sum]);
            }
        }
    }
}

/// The `N` floats at `from`, as doubles.
#[inline(always)]
unsafe fn load_widened<V: MultiplyAdd, const N: usize>(from: Address) -> V {
    // SAFETY: the caller vouches for them, and `V` has `N` lanes.
    unsafe {
        let narrow: [f32; N] = read(from, 0);
        let mut wide = [0f64; N];
        for lane in 0..N {
            wide[lane] = narrow[lane].into();
        }
        V::load(Address::of(&wide))
    }
}

/// Vectors run along the depth, and their lanes are added up at the end.
struct AlongDepth<V, const N: usize, const R: usize>(PhantomData<V>);

impl<V: MultiplyAdd, const N: usize, const R: usize> Routine for AlongDepth<V, N, R> {
    type Arguments = ThinBlock;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn run(&block: &ThinBlock) {
        let whole_depth = block.depth / N * N;
        let groups = block.columns.div_ceil(GROUP);
        for first_row in (0..block.rows).step_by(R) {
            // The last tile moves back to fit, and computes some rows again.
            let first_row = first_row.min(block.rows - R);
            let rows: [Address; R] = std::array::from_fn(|i| {
                block.large.offset((first_row + i) as isize * block.row_step)
            });
            for first_column in (0..block.columns).step_by(GROUP) {
                let columns = block.group(first_column);
                // Each group asks for its share of the next tile's rows, so that memory is never idle.
                let is_share = |i: usize| i % groups == first_column / GROUP;
                let ahead: [isize; R] =
                    std::array::from_fn(
                        |i| if is_share(i) { R as isize * block.row_step } else { 0 },
                    );
                // SAFETY: every row, column and index of the depth is within the block.
                unsafe {
                    let mut sums = [[V::zero(); GROUP]; R];
                    let mut k = 0;
                    while k < whole_depth {
                        let mut thin = [V::zero(); GROUP];
                        for j in 0..GROUP {
                            thin[j] = V::load(columns[j].add(k * size_of::<f64>()));
                        }
                        for i in 0..R {
                            let from = rows[i].add(k * size_of::<f32>());
                            prefetch(from.offset(ahead[i]));
                            let large = load_widened::<V, N>(from);
                            for j in 0..GROUP {
                                sums[i][j] = sums[i][j].add_product(large, thin[j]);
                            }
                        }
                        k += N;
                        keep_turns_apart();
                    }
                    let mut lanes = [[[0f64; N]; GROUP]; R];
                    for i in 0..R {
                        for j in 0..GROUP {
                            sums[i][j].store(Address::of_mut(&mut lanes[i][j]));
                        }
                    }
                    // Hidden from the optimiser, which would otherwise take the vectors apart inside the loop.
                    let lanes = std::hint::black_box(&lanes);
                    for i in 0..R {
                        for j in 0..GROUP {
                            let mut sum: f64 = lanes[i][j].iter().sum();
                            for k in whole_depth..block.depth {
                                sum += f64::from(read::<f32, 1>(rows[i], k)[0])
                                    * read::<f64, 1>(columns[j], k)[0];
                            }
                            write(block.sum_at(first_row + i, first_column + j), 0, [sum]);
                        }
                    }
                }
            }
        }
    }
}

/// Vectors run along the rows, and the sums wait in memory between a few indices of the depth and the next.
struct AlongRows<V, const N: usize, const R: usize>(PhantomData<V>);

impl<V: MultiplyAdd, const N: usize, const R: usize> Routine for AlongRows<V, N, R> {
    type Arguments = ThinBlock;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn run(&block: &ThinBlock) {
        let tile_rows = R * N;
        for first_k in (0..block.depth).step_by(STREAMS) {
            let depth = first_k..block.depth.min(first_k + STREAMS);
            for place in (0..block.rows).step_by(tile_rows) {
                // The last tile moves back to fit, but its sums have a place of their own until the end.
                let first_row = place.min(block.rows - tile_rows);
                let tile = block.large.add(first_row * size_of::<f32>());
                for first_column in (0..block.columns).step_by(GROUP) {
                    let columns = block.group(first_column);
                    // SAFETY: every row, column and index of the depth is within the block, and the sums have
                    // room for whole tiles.
                    unsafe {
                        let mut sums = [[V::zero(); GROUP]; R];
                        for k in depth.clone() {
                            let from = tile.offset(k as isize * block.depth_step);
                            let mut thin = [V::zero(); GROUP];
                            for j in 0..GROUP {
                                thin[j] = V::splat(columns[j].add(k * size_of::<f64>()));
                            }
                            for i in 0..R {
                                let from = from.add(i * N * size_of::<f32>());
                                if (i * N * size_of::<f32>()).is_multiple_of(CACHE_LINE) {
                                    prefetch(from.add(AHEAD_BYTES));
                                }
                                let large = load_widened::<V, N>(from);
                                for j in 0..GROUP {
                                    sums[i][j] = sums[i][j].add_product(large, thin[j]);
                                }
                            }
                            keep_turns_apart();
                        }
                        for i in 0..R {
                            for j in 0..GROUP {
                                let to = block.sum_at(place + i * N, first_column + j);
                                let before = if first_k == 0 { V::zero() } else { V::load(to) };
                                sums[i][j].add(before).store(to);
                            }
                        }
                    }
                }
            }
        }
        let left_over = block.rows % tile_rows;
        for column in (0..block.columns).filter(|_| left_over > 0) {
            let to = block.sum_at(block.rows - left_over, column);
            let from = to.add((tile_rows - left_over) * size_of::<f64>());
            // SAFETY: both lie in the place of the last tile.
            unsafe { std::ptr::copy(from.0, to.0, left_over * size_of::<f64>()) };
        }
    }
}
