//! A few rows times weights of 4 bits. That is bound by memory, so the codes are read once, where
//! they lie, and never widened. The rows are rounded to bytes in blocks of their own.

use einstream_tensor::types::f16;
use einstream_tensor::{DType, Encoded, Integers, Program};

use crate::address::Address;
use crate::crew::Crew;
use crate::nest::{Nest, Operand};
use crate::product::Product;
use crate::sweep::{self, Sweep};

/// Elements that share a scale.
pub const BLOCK: usize = 32;
/// Elements that a kernel takes at a time.
pub const RUN: usize = 8 * BLOCK;

/// With more rows, packing the weights pays.
const MAX_ROWS: usize = 12;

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
    pub fn skip(self, blocks: usize) -> Self {
        match self {
            Self::Halves(halves) => Self::Halves(&halves[blocks..]),
            Self::Listed(lists) => Self::Listed(lists.map(|list| &list[blocks..])),
        }
    }
}

/// The sum of `row` times weights, whose `codes` are made unsigned by `flip`.
pub fn dot(row: &Row<'_>, codes: &[u8], flip: u8, grids: Grids<'_>) -> f32 {
    let mut total = 0.0;
    for (block, codes) in codes.chunks(BLOCK / 2).enumerate() {
        let bytes = &row.bytes[block / 2 * 2 * BLOCK + block % 2 * BLOCK / 2..];
        let products =
            codes.iter().zip(bytes).zip(&bytes[BLOCK..]).map(|((&code, &even), &odd)| {
                i32::from((code ^ flip) & 15) * i32::from(even)
                    + i32::from((code ^ flip) >> 4) * i32::from(odd)
            });
        let [scale, zero_point] = match grids {
            Grids::Halves(halves) => [f16::from_le_bytes(halves[block]).to_f32_const(), 8.0],
            Grids::Listed(lists) => lists.map(|list| list[block]),
        };
        total += (products.sum::<i32>() as f32 - zero_point * row.sums[block])
            * scale
            * row.scales[block];
    }
    total
}

/// The axes of such a product. `row` is absent for a single one.
struct Axes {
    depth: usize,
    column: usize,
    row: Option<usize>,
}

/// The weights that `program` reads, and the roles of the axes, if the product is of this kind.
fn recognise<'a>(
    nest: &'a Nest,
    weights: &Program,
    rows: &Program,
) -> Option<(&'a Operand, &'a dyn Encoded, Integers<'a>, Axes)> {
    let (operand, output) = (&nest.operands[weights.as_input()?], nest.output());
    let (encoded, axes) = (operand.encoded()?, || 0..nest.extents.len());
    let integers = encoded.integers().filter(|integers| integers.bits == 4)?;
    let has_rows = |axis: usize| rows.inputs().any(|input| nest.operands[input].moves(axis));
    let depth = axes().find(|&axis| !output.moves(axis) && operand.is_contiguous(axis))?;
    let column =
        axes().find(|&axis| output.moves(axis) && operand.moves(axis) && !has_rows(axis))?;
    let row = axes().find(|&axis| output.moves(axis) && !operand.moves(axis));
    let first = operand.index(operand.address) % integers.columns;
    let applies = output.dtype == DType::F32
        && operand.dtype == DType::F32
        && nest.extents.len() == 2 + usize::from(row.is_some())
        && row.is_none_or(|row| nest.extents[row] <= MAX_ROWS)
        && operand.strides[column] % (4 * integers.columns as isize) == 0
        && (integers.block.is_multiple_of(BLOCK) || integers.block >= integers.columns)
        && first.is_multiple_of(BLOCK)
        && first + nest.extents[depth] <= integers.columns;
    applies.then_some((operand, encoded, integers, Axes { depth, column, row }))
}

/// `len` numbers of the workspace, all zero.
fn zeros<'a, T: bytemuck::Pod>(crew: &mut Crew<'a>, len: usize) -> &'a mut [T] {
    let numbers = crew.take_slice(len);
    numbers.fill(T::zeroed());
    numbers
}

/// Runs the product, but for its `finish`, if it is of this kind. Returns whether it was.
pub fn run(nest: &Nest, product: &Product<'_>, mut crew: Crew<'_>) -> bool {
    let sides = [(product.right, product.left), (product.left, product.right)];
    let found =
        sides.into_iter().find_map(|(weights, rows)| Some((recognise(nest, weights, rows)?, rows)));
    let Some(((weights, encoded, integers, axes), program)) = found else { return false };
    let (depth, count) = (nest.extents[axes.depth], axes.row.map_or(1, |axis| nest.extents[axis]));
    let (padded, output) = (depth.next_multiple_of(RUN), nest.output());
    if depth == 0 || 8 * padded * count.max(crew.threads / 4) > crew.workspace_bytes / 2 {
        return false;
    }
    let values = zeros::<f32>(&mut crew, count * padded);
    let mut copy = nest.clone();
    copy.extents[axes.column] = 1;
    let mut staged = Operand::dense(
        Address(values.as_mut_ptr().cast()),
        DType::F32,
        &nest.extents,
        &[axes.depth],
    );
    axes.row.into_iter().for_each(|axis| staged.strides[axis] = 4 * padded as isize);
    *copy.output_mut() = staged;
    sweep::run(&copy, &Sweep::map(program), crew.uncounted());

    let (bytes, blocks) = (zeros::<i8>(&mut crew, count * padded), padded / BLOCK);
    let [scales, sums] = [(); 2].map(|()| zeros::<f32>(&mut crew, count * blocks));
    for (block, values) in values.chunks(BLOCK).enumerate() {
        let largest = f32::from_bits(values.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
        let (gain, start) =
            (127.0 / f64::from(largest), block / 2 * 2 * BLOCK + block % 2 * BLOCK / 2);
        let mut sum = 0;
        for (i, &value) in values.iter().enumerate() {
            let byte = (f64::from(value) * gain + 0.5f64.copysign(value.into())) as i8;
            (bytes[start + i % 2 * BLOCK + i / 2], sum) = (byte, sum + i32::from(byte));
        }
        (scales[block], sums[block]) = (largest / 127.0, sum as f32);
    }

    let (bytes, scales, sums) = (&*bytes, &*scales, &*sums);
    let (flip, row_bytes) =
        (if integers.min_code < 0 { 0x88 } else { 0 }, integers.columns.div_ceil(2));
    let (start, line_step) = (
        weights.index(weights.address),
        weights.strides[axes.column] / 4 / integers.columns as isize,
    );
    let (first_line, within, line_blocks) =
        (start / integers.columns, start % integers.columns, integers.columns.div_ceil(BLOCK));
    let halves = integers.halves.filter(|_| integers.block == BLOCK);
    let (crew, factor) = (crew.limited(nest.points(), 4e5), halves.map_or(1.0, |halves| halves.1));
    crew.share(nest.extents[axes.column], |mut solo, queue| {
        let [own_scales, zero_points] =
            [(); 2].map(|()| zeros::<f32>(&mut solo, depth.div_ceil(BLOCK)));
        while let Some(columns) = queue.take((4 << 20) / padded + 1) {
            for column in columns.clone().map(|column| column as isize) {
                let line = first_line.wrapping_add_signed(column * line_step);
                let grids = halves
                    .map(|halves| Grids::Halves(&halves.0[line * line_blocks + within / BLOCK..]))
                    .unwrap_or_else(|| {
                        encoded.grids(
                            line * integers.columns + within,
                            BLOCK,
                            own_scales,
                            zero_points,
                        );
                        zero_points
                            .iter_mut()
                            .for_each(|zero_point| *zero_point -= integers.min_code as f32);
                        Grids::Listed([own_scales, zero_points])
                    });
                let first = line * row_bytes + within / 2;
                let codes = &integers.codes[first..first + depth.div_ceil(2)];
                for at in 0..count {
                    let (scales, sums) =
                        (&scales[at * blocks..][..blocks], &sums[at * blocks..][..blocks]);
                    let row = Row { bytes: &bytes[at * padded..][..padded], scales, sums };
                    let down = axes.row.map_or(0, |axis| at as isize * output.strides[axis]);
                    let to = output
                        .address
                        .offset(column * output.strides[axes.column] + down)
                        .0
                        .cast::<f32>();
                    // SAFETY: the kernels were detected; one element of the output, whose column
                    // goes to one thread.
                    unsafe {
                        let sum = factor * (solo.kernels.nibbles)(&row, codes, flip, grids);
                        to.write_unaligned(if product.accumulate {
                            to.read_unaligned() + sum
                        } else {
                            sum
                        });
                    }
                }
            }
            if !solo.advance(columns.len() * count * depth) {
                return;
            }
        }
    });
    true
}
