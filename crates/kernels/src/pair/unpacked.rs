//! Products that are small, or in which one factor is: they have no blocks, and pack nothing.
//!
//! The loops of each role are flattened into a table of offsets, so any number of axes at any strides costs the
//! same. A [`Variant`] says which loops the vectors run along. The threads share the loops that are left.

use std::ops::Range;

use einstream_tensor::Role;

use super::tiles::TileProducts;
use super::variant::{Loops, MatrixSizes, Processor, Reading, Variant};
use super::{A, B, C, Loop, OUTPUT, Offsets, Pair};
use crate::address::{Address, CACHE_LINE, odd_lines, read, write};
use crate::context::Context;

/// A thread is worth waking for this many cycles of work.
const THREAD_CYCLES: f64 = 20_000.0;

/// A thread takes work of at most this many cycles at a time.
const TURN_CYCLES: f64 = 200_000.0;

/// The micro-kernel is given at most so many products at once.
const MAX_CORNERS: usize = 32;

/// Fills `table` with the offsets of the first indices of `loops`, the first loop fastest.
fn fill<'a>(table: &mut [Offsets], loops: impl Iterator<Item = &'a Loop>, arrays: [usize; 3]) {
    let Some(first) = table.first_mut() else { return };
    *first = [0; 3];
    let mut len = 1;
    for axis in loops {
        let steps = arrays.map(|array| axis.strides[array]);
        let end = (len * axis.extent).min(table.len());
        if len == 1 {
            for (index, offsets) in (0..).zip(&mut table[..end]) {
                *offsets = steps.map(|step| index * step);
            }
        } else {
            for at in len..end {
                let [a, b, c] = table[at - len];
                table[at] = [a + steps[A], b + steps[B], c + steps[C]];
            }
        }
        len = end;
    }
}

/// Whether every element of one array of `pair` lies within `len` bytes.
fn fits(pair: &Pair<'_>, array: usize, offset: usize, len: usize) -> bool {
    let mut first = offset as i128;
    let mut end = first + pair.dtype.size() as i128;
    for axis in pair.loops {
        let span = (axis.extent as i128 - 1) * axis.strides[array] as i128;
        first += span.min(0);
        end += span.max(0);
    }
    first >= 0 && end <= len as i128
}

/// Whether the output is dense, so that no two points write one element.
fn has_dense_output(pair: &Pair<'_>) -> bool {
    let mut stride = pair.dtype.size();
    pair.loops.iter().filter(|axis| axis.role() != Role::Depth).all(|axis| {
        let follows = axis.strides[OUTPUT] as usize == stride;
        stride = stride.saturating_mul(axis.extent);
        follows
    })
}

/// Computes `pair`, unless the general kernels would be faster. Returns whether it did.
///
/// # Panics
/// As [`super::multiply_pair`].
pub fn run(
    pair: &Pair<'_>,
    sizes: MatrixSizes,
    output: &mut [u8],
    mut context: Context<'_>,
) -> bool {
    let kernel = context.kernels.micro_kernel(pair.dtype);
    let Some(multiply) = kernel.unpacked else { return false };
    let processor = Processor { vector_lanes: kernel.lanes, caches: context.caches };
    let Some(variant) = Variant::best(pair, sizes, processor) else { return false };
    let outer = variant.outer_loops(pair);
    let count: usize = outer.iter().map(|axis| axis.extent).product();
    let size = pair.dtype.size();
    let parts = size / pair.dtype.real().size();
    let threads = context.threads().min((variant.cycles / THREAD_CYCLES) as usize).max(1);
    let waves = count.div_ceil(threads);
    let unpacked_cycles = variant.cycles * waves as f64 / count as f64;
    let general_cycles = sizes.general_cycles(parts, kernel.lanes) / threads as f64;
    if unpacked_cycles > general_cycles {
        return false;
    }

    let MatrixSizes { rows, columns, depth, .. } = variant.sizes;
    let copy_rows = if variant.scatters_c { rows } else { 0 };
    let copy_depth = if variant.reading == Reading::InPlace { 0 } else { depth };
    let columns = if variant.is_along_batch { columns } else { 0 };
    let lanes =
        if variant.scatters_c || variant.reading == Reading::Gathered { variant.piece } else { 0 };
    let table_lens = [rows, depth, columns, lanes, copy_rows, copy_depth];
    let table_len = table_lens.iter().fold(0usize, |sum, &len| sum.saturating_add(len));
    let line_bytes = odd_lines(variant.piece * size);
    let copy_bytes = (copy_rows + copy_depth) * line_bytes;
    let table_bytes = table_len.saturating_mul(size_of::<Offsets>()).saturating_add(CACHE_LINE);
    if table_bytes.saturating_add(threads * (copy_bytes + CACHE_LINE)) > context.workspace_bytes() {
        return false;
    }

    assert!(pair.loops.iter().all(|axis| axis.extent > 0), "a pair is empty");
    assert!(
        has_dense_output(pair) && fits(pair, OUTPUT, 0, output.len()),
        "the output is not dense in its memory"
    );
    let [a, b] = [A, B].map(|side| {
        let array = variant.arrays[side];
        let factor = pair.factors[array];
        assert!(fits(pair, array, factor.offset, factor.bytes.len()), "a factor leaves its memory");
        Address::of(factor.bytes).add(factor.offset)
    });
    let mut tables: &mut [Offsets] = context.take_slice(table_len);
    let [rows, depth, columns, lanes, copy_rows, copy_depth] =
        table_lens.map(|len| tables.split_off_mut(..len).unwrap_or_default());
    let with_role = |role: Role| pair.loops.iter().filter(move |axis| axis.role() == role);
    let [row_role, column_role] = variant.roles();
    fill(rows, with_role(row_role), variant.arrays);
    fill(depth, with_role(Role::Depth), variant.arrays);
    fill(columns, with_role(column_role), variant.arrays);
    fill(lanes, variant.lane_loops.iter().map(|&at| &pair.loops[at]), variant.arrays);
    for (number, (copy, row)) in copy_rows.iter_mut().zip(&*rows).enumerate() {
        *copy = [row[A], 0, (number * line_bytes) as isize];
    }
    for (number, (copy, term)) in copy_depth.iter_mut().zip(&*depth).enumerate() {
        *copy = [term[A], (number * line_bytes) as isize, 0];
    }

    let starts = [a, b, Address::of_mut(output)];
    let is_complex = parts == 2;
    let in_place =
        TileProducts { starts, corners: &[], rows, depth, columns, lanes: 0, is_complex };
    let driver = Driver {
        variant: &variant,
        outer,
        in_place,
        lanes,
        copy_rows,
        copy_depth,
        line_bytes,
        size,
        multiply,
    };
    let points_each = sizes.points() / count as f64;
    let turn = ((TURN_CYCLES * count as f64 / variant.cycles) as usize).max(1);
    context.with_at_most(threads).share(count, |mut solo, queue| {
        let copies = solo.take(copy_bytes);
        while let Some(numbers) = queue.take(turn) {
            let points = numbers.len() as f64 * points_each;
            // SAFETY: the three arrays were checked to hold all that the tables reach, and the copies have a line
            // for each entry of theirs. The output is dense, so different products write different elements.
            unsafe { driver.run(numbers, copies) };
            if !solo.progress.advance(points as usize) {
                break;
            }
        }
    });
    true
}

/// What all the threads share.
struct Driver<'a> {
    variant: &'a Variant,
    outer: Loops,
    /// The tables of the arrays themselves.
    in_place: TileProducts<'a>,
    /// The offsets of a piece's lanes, if some array is not dense along them.
    lanes: &'a [Offsets],
    /// The tables that stand in where C or B is a copy.
    copy_rows: &'a [Offsets],
    copy_depth: &'a [Offsets],
    /// From one line of a copy to the next.
    line_bytes: usize,
    /// Of an element.
    size: usize,
    multiply: unsafe fn(&TileProducts<'static>),
}

impl Driver<'_> {
    /// Computes the products with these numbers.
    unsafe fn run(&self, numbers: Range<usize>, copies: Address) {
        let Variant { arrays, lanes, piece, .. } = *self.variant;
        let mut indices = smallvec::SmallVec::<[usize; 8]>::new();
        let mut corner: Offsets = [0; 3];
        let advance = |corner: &mut Offsets, axis: &Loop, turns: isize| {
            for (offset, array) in corner.iter_mut().zip(arrays) {
                *offset += turns * axis.strides[array];
            }
        };
        let mut rest = numbers.start;
        for axis in &self.outer {
            indices.push(rest % axis.extent);
            advance(&mut corner, axis, (rest % axis.extent) as isize);
            rest /= axis.extent;
        }

        let has_copy = !(self.copy_rows.is_empty() && self.copy_depth.is_empty());
        let most = if has_copy || lanes > piece { 1 } else { MAX_CORNERS };
        let mut corners = smallvec::SmallVec::<[Offsets; MAX_CORNERS]>::new();
        for number in numbers.clone() {
            corners.push(corner);
            if corners.len() == most || number + 1 == numbers.end {
                // SAFETY: passed on to the caller.
                unsafe { self.products(&corners, piece.min(lanes - indices[0] * piece), copies) };
                corners.clear();
            }
            for (index, axis) in indices.iter_mut().zip(&self.outer) {
                *index += 1;
                if *index < axis.extent {
                    advance(&mut corner, axis, 1);
                    break;
                }
                *index = 0;
                advance(&mut corner, axis, 1 - axis.extent as isize);
            }
        }
    }

    /// Computes products of `len` lanes. There is only one if it goes through `copies`.
    unsafe fn products(&self, corners: &[Offsets], len: usize, copies: Address) {
        let TileProducts { starts, rows, depth, is_complex, .. } = self.in_place;
        let mut products =
            TileProducts { corners, lanes: len << usize::from(is_complex), ..self.in_place };
        let b = starts[B].offset(corners[0][B]);
        let c = starts[C].offset(corners[0][C]);
        let c_copy = copies.add(self.copy_depth.len() * self.line_bytes);
        // The micro-kernel adds the corner's offset, which a copy does not have.
        if self.variant.reading != Reading::InPlace {
            products.starts[B] = copies.offset(-corners[0][B]);
            products.depth = self.copy_depth;
        }
        if self.variant.scatters_c {
            products.starts[C] = c_copy.offset(-corners[0][C]);
            products.rows = self.copy_rows;
        }
        // SAFETY: passed on to the caller. The kernel was detected, and does not keep the products.
        unsafe {
            for (line, copy) in depth.iter().zip(self.copy_depth) {
                let [from, to] = [b.offset(line[B]), copies.offset(copy[B])];
                match (self.variant.reading, self.size) {
                    (Reading::Lines, size) => {
                        std::ptr::copy_nonoverlapping(from.0, to.0, len * size)
                    }
                    (_, 4) => gather::<4>(from, &self.lanes[..len], to),
                    (_, 8) => gather::<8>(from, &self.lanes[..len], to),
                    _ => gather::<16>(from, &self.lanes[..len], to),
                }
            }
            (self.multiply)(std::mem::transmute::<&TileProducts<'_>, &TileProducts<'static>>(
                &products,
            ));
            for (row, copy) in rows.iter().zip(self.copy_rows) {
                let [from, to] = [c_copy.offset(copy[C]), c.offset(row[C])];
                match self.size {
                    4 => scatter::<4>(from, &self.lanes[..len], to),
                    8 => scatter::<8>(from, &self.lanes[..len], to),
                    _ => scatter::<16>(from, &self.lanes[..len], to),
                }
            }
        }
    }
}

/// Copies the `lanes` of B, which have `SIZE` bytes each, into a dense line.
unsafe fn gather<const SIZE: usize>(from: Address, lanes: &[Offsets], to: Address) {
    for (number, lane) in lanes.iter().enumerate() {
        // SAFETY: passed on to the caller.
        unsafe { write(to, number * SIZE, read::<u8, SIZE>(from.offset(lane[B]), 0)) };
    }
}

/// Copies a dense line into the `lanes` of C.
unsafe fn scatter<const SIZE: usize>(from: Address, lanes: &[Offsets], to: Address) {
    for (number, lane) in lanes.iter().enumerate() {
        // SAFETY: passed on to the caller.
        unsafe { write(to.offset(lane[C]), 0, read::<u8, SIZE>(from, number * SIZE)) };
    }
}
