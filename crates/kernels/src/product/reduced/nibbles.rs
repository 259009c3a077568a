//! A few rows times weights of 4 bits. That is bound by memory, so the codes are read once, where
//! they lie, and never widened. The rows are rounded to bytes in blocks of their own.

use einstream_tensor::types::f16;
use einstream_tensor::{DType, Encoded, Integers, Program};

use crate::address::Address;
use crate::context::Context;
use crate::nest::{Nest, Operand};
use crate::product::Product;
use crate::sweep::{self, Sweep};

/// Elements that share a scale.
pub const BLOCK: usize = 32;
/// Elements that a kernel takes at a time.
pub const RUN: usize = 8 * BLOCK;

/// With more rows, packing the weights pays.
const MAX_ROWS: usize = 12;

/// Workspace for an element of a row, with room to spare: its value, its byte and its share of its
/// block's scale and sum.
const BYTES_PER_ELEMENT: usize = 8;

/// Multiply-adds that repay handing work to another thread.
const THREAD_GRAIN: f64 = 4e5;

/// Codes between two looks at the queue and the watch.
const CODES_PER_TURN: usize = 4 << 20;

/// A row in bytes, filled up to whole runs. Of each 64 the even ones come first, as the low halves
/// of the weights' bytes do.
pub struct Row<'a> {
    pub bytes: &'a [i8],
    /// By block: its scale, and the sum of its bytes.
    pub scales: &'a [f32],
    pub sums: &'a [f32],
}

/// The grids of some weights, by block. Zero points count from the least code.
#[derive(Clone, Copy)]
pub enum Grids<'a> {
    /// Half-precision scales, with zero at 8.
    Halves(&'a [[u8; 2]]),
    /// Scales, and zero points.
    Listed([&'a [f32]; 2]),
}

impl Grids<'_> {
    /// The grids from block number `blocks` on.
    pub fn skip(self, blocks: usize) -> Self {
        match self {
            Self::Halves(halves) => Self::Halves(&halves[blocks..]),
            Self::Listed(lists) => Self::Listed(lists.map(|list| &list[blocks..])),
        }
    }
}

/// Where the even elements of `block` begin in a [`Row`]'s bytes. The odd ones are [`BLOCK`] further.
fn block_start(block: usize) -> usize {
    block / 2 * 2 * BLOCK + block % 2 * BLOCK / 2
}

/// The sum of `row` times weights, whose `codes` are made unsigned by an exclusive or with `flip`.
/// This defines what the vectorised kernels compute.
pub fn dot(row: &Row<'_>, codes: &[u8], flip: u8, grids: Grids<'_>) -> f32 {
    let mut total = 0.0;
    for (block, codes) in codes.chunks(BLOCK / 2).enumerate() {
        let bytes = &row.bytes[block_start(block)..];
        let mut sum = 0;
        for ((&pair, &even), &odd) in codes.iter().zip(bytes).zip(&bytes[BLOCK..]) {
            sum += i32::from((pair ^ flip) & 15) * i32::from(even)
                + i32::from((pair ^ flip) >> 4) * i32::from(odd);
        }
        let [scale, zero_point] = match grids {
            Grids::Halves(halves) => [f16::from_le_bytes(halves[block]).to_f32_const(), 8.0],
            Grids::Listed(lists) => lists.map(|list| list[block]),
        };
        total += (sum as f32 - zero_point * row.sums[block]) * scale * row.scales[block];
    }
    total
}

/// A product of this kind. The codes are stored as *lines*, one for each column of the result.
struct NibbleProduct<'a> {
    weights: &'a Operand,
    decoder: &'a dyn Encoded,
    integers: Integers<'a>,
    /// The other factor.
    rows: &'a Program,
    depth_axis: usize,
    column_axis: usize,
    /// `None` for a single row.
    row_axis: Option<usize>,
}

impl<'a> NibbleProduct<'a> {
    /// The product of `weights` and `rows`, if their types and strides suit the kernel.
    fn recognise(nest: &'a Nest<'a>, weights: &Program, rows: &'a Program) -> Option<Self> {
        let weights = &nest.operands[weights.as_input()?];
        let decoder = nest.decoder(weights)?;
        let integers = decoder.integers().filter(|integers| integers.bits == 4)?;
        let output = nest.output();
        let moves_rows = |axis: usize| rows.inputs().any(|input| nest.operands[input].moves(axis));
        let depth_axis = nest.reduced_axes().find(|&axis| weights.is_contiguous(axis))?;
        let kept_axes = || (0..nest.rank()).filter(|&axis| output.moves(axis));
        let column_axis = kept_axes().find(|&axis| weights.moves(axis) && !moves_rows(axis))?;
        let row_axis = kept_axes().find(|&axis| !weights.moves(axis));

        let line_bytes = (size_of::<f32>() * integers.columns) as isize;
        let start_in_line = weights.index(weights.address) % integers.columns;
        let applies = output.dtype == DType::F32
            && weights.dtype == DType::F32
            && nest.rank() == 2 + usize::from(row_axis.is_some())
            && row_axis.is_none_or(|axis| nest.extents[axis] <= MAX_ROWS)
            && weights.strides[column_axis] % line_bytes == 0
            && (integers.block.is_multiple_of(BLOCK) || integers.block >= integers.columns)
            && start_in_line.is_multiple_of(BLOCK)
            && start_in_line + nest.extents[depth_axis] <= integers.columns;
        applies.then_some(Self {
            weights,
            decoder,
            integers,
            rows,
            depth_axis,
            column_axis,
            row_axis,
        })
    }

    fn row_count(&self, nest: &Nest<'_>) -> usize {
        self.row_axis.map_or(1, |axis| nest.extents[axis])
    }

    /// Evaluates the rows into the workspace, each filled up with zeros to `padded_len`.
    ///
    /// # Safety
    /// The nest must be valid, and the one that this was recognised in.
    unsafe fn evaluate_rows<'w>(
        &self,
        nest: &Nest<'_>,
        padded_len: usize,
        context: &mut Context<'w>,
    ) -> &'w [f32] {
        let values = zeros::<f32>(context, self.row_count(nest) * padded_len);
        let mut staged =
            Operand::dense(Address::of_mut(values), DType::F32, &nest.extents, &[self.depth_axis]);
        if let Some(axis) = self.row_axis {
            staged.strides[axis] = (size_of::<f32>() * padded_len) as isize;
        }
        let mut copy = nest.clone();
        copy.pin(&[self.column_axis]);
        *copy.output_mut() = staged;
        // SAFETY: a box of the inputs, into memory that was just set aside for it.
        unsafe { sweep::run(&copy, &Sweep::map(self.rows), context.uncounted()) };
        values
    }
}

/// All the rows in bytes: the lists of a [`Row`], for one row after another.
struct RoundedRows<'a> {
    all: Row<'a>,
    /// Elements in each, a multiple of [`RUN`].
    padded_len: usize,
}

impl<'a> RoundedRows<'a> {
    /// Rounds `values` so that the largest of each block becomes ±127.
    fn new(values: &[f32], padded_len: usize, context: &mut Context<'a>) -> Self {
        let bytes = zeros::<i8>(context, values.len());
        let scales = zeros::<f32>(context, values.len() / BLOCK);
        let sums = zeros::<f32>(context, values.len() / BLOCK);
        for (block, values) in values.chunks(BLOCK).enumerate() {
            // Absolute values order as their bits do, with NaN last.
            let largest =
                f32::from_bits(values.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
            let gain = 127.0 / f64::from(largest);
            let start = block_start(block);
            let mut sum = 0;
            for (i, &value) in values.iter().enumerate() {
                let byte = (f64::from(value) * gain + 0.5f64.copysign(value.into())) as i8;
                bytes[start + i % 2 * BLOCK + i / 2] = byte;
                sum += i32::from(byte);
            }
            scales[block] = largest / 127.0;
            sums[block] = sum as f32;
        }
        Self { all: Row { bytes, scales, sums }, padded_len }
    }

    #[inline]
    fn row(&self, index: usize) -> Row<'_> {
        let blocks = self.padded_len / BLOCK;
        Row {
            bytes: &self.all.bytes[index * self.padded_len..][..self.padded_len],
            scales: &self.all.scales[index * blocks..][..blocks],
            sums: &self.all.sums[index * blocks..][..blocks],
        }
    }
}

/// `len` numbers of the workspace, all zero.
fn zeros<'a, T: bytemuck::Pod>(context: &mut Context<'a>, len: usize) -> &'a mut [T] {
    let numbers = context.take_slice(len);
    numbers.fill(T::zeroed());
    numbers
}

/// Runs the product, but for its `finish`, if it is of this kind. Returns whether it was.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn run(nest: &Nest<'_>, product: &Product<'_>, mut context: Context<'_>) -> bool {
    let found = NibbleProduct::recognise(nest, product.right, product.left)
        .or_else(|| NibbleProduct::recognise(nest, product.left, product.right));
    let Some(found) = found else { return false };
    let depth = nest.extents[found.depth_axis];
    let padded_len = depth.next_multiple_of(RUN);
    // The grids that four threads list need less than one row does.
    let row_equivalents = found.row_count(nest).max(context.threads() / 4);
    if depth == 0
        || BYTES_PER_ELEMENT * padded_len * row_equivalents > context.workspace_bytes() / 2
    {
        return false;
    }
    // SAFETY: passed on to the caller.
    unsafe {
        let values = found.evaluate_rows(nest, padded_len, &mut context);
        let rows = RoundedRows::new(values, padded_len, &mut context);
        multiply(
            nest,
            &found,
            &rows,
            product.accumulate,
            context.limited(nest.points(), THREAD_GRAIN),
        );
    }
    true
}

/// Multiplies each line of codes with all the rows, while it is in cache.
///
/// # Safety
/// The nest must be valid, and the one that `product` was recognised in.
unsafe fn multiply(
    nest: &Nest<'_>,
    product: &NibbleProduct<'_>,
    rows: &RoundedRows<'_>,
    accumulate: bool,
    mut context: Context<'_>,
) {
    let NibbleProduct { weights, decoder, integers, column_axis, .. } = *product;
    let depth = nest.extents[product.depth_axis];
    let row_count = product.row_count(nest);
    let output = nest.output();
    let output_row_step = product.row_axis.map_or(0, |axis| output.strides[axis]);
    // Flipping the sign bit of each half makes two's complement count from the least code.
    let flip = if integers.min_code < 0 { 0x88 } else { 0 };
    let line_len = integers.columns;
    let line_bytes = line_len.div_ceil(2);
    let line_blocks = line_len.div_ceil(BLOCK);
    let first_line = weights.index(weights.address) / line_len;
    let start_in_line = weights.index(weights.address) % line_len;
    let line_step = weights.strides[column_axis] / (size_of::<f32>() * line_len) as isize;
    // Scales that are stored as the kernel wants them need not be listed.
    let stored_halves = integers.halves.filter(|_| integers.block == BLOCK);
    let factor = stored_halves.map_or(1.0, |(_, factor)| factor);

    context.share(nest.extents[column_axis], |mut solo, queue| {
        let scales = zeros::<f32>(&mut solo, depth.div_ceil(BLOCK));
        let zero_points = zeros::<f32>(&mut solo, depth.div_ceil(BLOCK));
        while let Some(columns) = queue.take(CODES_PER_TURN / rows.padded_len + 1) {
            for column in columns.start as isize..columns.end as isize {
                let line = first_line.wrapping_add_signed(column * line_step);
                let grids = if let Some((halves, _)) = stored_halves {
                    Grids::Halves(&halves[line * line_blocks + start_in_line / BLOCK..])
                } else {
                    decoder.grids(line * line_len + start_in_line, BLOCK, scales, zero_points);
                    for zero_point in zero_points.iter_mut() {
                        *zero_point -= integers.min_code as f32;
                    }
                    Grids::Listed([scales, zero_points])
                };
                let codes =
                    &integers.codes[line * line_bytes + start_in_line / 2..][..depth.div_ceil(2)];
                let top = output.address.offset(column * output.strides[column_axis]);
                for row in 0..row_count {
                    let to = top.offset(row as isize * output_row_step).0.cast::<f32>();
                    // SAFETY: the kernels were detected. `to` is one element of the output, whose
                    // column goes to one thread.
                    unsafe {
                        let sum =
                            factor * (solo.kernels.nibbles)(&rows.row(row), codes, flip, grids);
                        to.write_unaligned(if accumulate {
                            to.read_unaligned() + sum
                        } else {
                            sum
                        });
                    }
                }
            }
            if !solo.progress.advance(columns.len() * row_count * depth) {
                return;
            }
        }
    });
}
