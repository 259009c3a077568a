//! Products that fit the first-level cache or two, with no blocks.
//!
//! The loops of each role are flattened into a table of offsets, so any number of axes at any strides costs the
//! same. A is read where it lies. B is too if its columns are neighbours, and is otherwise copied so that they
//! are. Likewise the sums go straight into C, or into a copy that is then scattered.
//!
//! Complex numbers use the real micro-kernel. A's two parts count as two summed indices, which meet the rows
//! `(re, im)` and `(−im, re)` of the copy of B.

use std::marker::PhantomData;
use std::ops::Neg;

use einstream_tensor::{DType, Role};

use super::{LEFT, OUTPUT, Pair, RIGHT};
use crate::address::{Address, CACHE_LINE, read, write};
use crate::isa::{Kernels, MultiplyAdd, Routine};

/// Rows of a micro-tile, and the most vectors across it.
const ROWS: usize = 4;
const VECTORS: usize = 3;

/// Cycles, roughly, that the general kernels take to begin.
const GENERAL_START_CYCLES: f64 = 6000.0;

/// They then take this many times as long as the arithmetic alone would.
const GENERAL_SLOWDOWN: f64 = 1.5;

/// A longer product repays their blocks and their threads.
const MAX_CYCLES: f64 = 60_000.0;

/// Offsets in A, B and C.
type Offsets = [isize; 3];
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// One matrix product in real numbers, in which the columns of B and of C are neighbours.
pub struct SmallProduct<'a> {
    corners: [Address; 3],
    rows: &'a [Offsets],
    depth: &'a [Offsets],
    columns: usize,
}

/// Computes a [`SmallProduct`] with vectors `V`.
pub struct SmallTiles<V>(PhantomData<V>);

impl<V: MultiplyAdd> SmallTiles<V> {
    /// All the rows, by `N` vectors from `column` on. Only the last vector may be partial.
    #[inline(always)]
    unsafe fn strip<const N: usize>(product: &SmallProduct<'_>, column: usize) {
        let &SmallProduct { corners: [a, b, c], rows, depth, columns } = product;
        let vector_bytes = V::LANES * V::SIZE;
        let b = b.add(column * V::SIZE);
        let c = c.add(column * V::SIZE);
        // SAFETY: the caller vouches for every element that the tables reach.
        unsafe {
            let mask = V::mask(0, (columns - column - (N - 1) * V::LANES).min(V::LANES));
            for tile in rows.chunks(ROWS) {
                // A short tile computes its last row again.
                let mut a_rows = [a; ROWS];
                for (row, start) in a_rows.iter_mut().enumerate() {
                    *start = a.offset(tile[row.min(tile.len() - 1)][A]);
                }
                let mut sums = [[V::zero(); N]; ROWS];
                for offsets in depth {
                    let mut b_row = [V::zero(); N];
                    for (number, vector) in b_row.iter_mut().enumerate() {
                        let from = b.offset(offsets[B]).add(number * vector_bytes);
                        *vector =
                            if number + 1 < N { V::load(from) } else { V::load_masked(from, mask) };
                    }
                    for (sums, a_row) in sums.iter_mut().zip(a_rows) {
                        let value = V::splat(a_row.offset(offsets[A]));
                        for (sum, &vector) in sums.iter_mut().zip(&b_row) {
                            *sum = sum.add_product(value, vector);
                        }
                    }
                }
                for (row, sums) in sums.iter().enumerate() {
                    let Some(offsets) = tile.get(row) else { break };
                    for (number, sum) in sums.iter().enumerate() {
                        let to = c.offset(offsets[C]).add(number * vector_bytes);
                        if number + 1 < N { sum.store(to) } else { sum.store_masked(to, mask) }
                    }
                }
            }
        }
    }
}

impl<V: MultiplyAdd> Routine for SmallTiles<V> {
    type Arguments = SmallProduct<'static>;

    #[inline(always)]
    unsafe fn run(product: &SmallProduct<'static>) {
        let mut column = 0;
        while column < product.columns {
            // Four vectors go as two and two, since one alone has too few sums in flight.
            let left = (product.columns - column).div_ceil(V::LANES);
            let vectors = if left == VECTORS + 1 { 2 } else { left.min(VECTORS) };
            // SAFETY: passed on to the caller.
            unsafe {
                match vectors {
                    1 => Self::strip::<1>(product, column),
                    2 => Self::strip::<2>(product, column),
                    _ => Self::strip::<VECTORS>(product, column),
                }
            }
            column += vectors * V::LANES;
        }
    }
}

/// The loops of one role, taken together.
#[derive(Clone, Copy)]
struct Group {
    len: usize,
    /// By array of the pair: whether its elements follow each other as the group's indices do.
    is_dense: [bool; 3],
}

/// A pair with the vectors along one factor's own axes, which makes that factor B.
#[derive(Clone, Copy)]
struct Form {
    /// The arrays of the pair that are A, B and C.
    arrays: [usize; 3],
    batches: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Real numbers in an element.
    parts: usize,
    copies_b: bool,
    copies_c: bool,
}

impl Form {
    fn both(pair: &Pair<'_>) -> [Self; 2] {
        let size = pair.dtype.size();
        let mut groups = [Group { len: 1, is_dense: [true; 3] }; 4];
        for own in pair.loops {
            let group = &mut groups[own.role() as usize];
            for (is_dense, stride) in group.is_dense.iter_mut().zip(own.strides) {
                *is_dense &= stride as usize == group.len.wrapping_mul(size);
            }
            group.len = group.len.saturating_mul(own.extent);
        }
        let of = |role: Role| groups[role as usize];
        let parts = size / pair.dtype.real().size();
        let form = |[a, b]: [usize; 2], rows: Group, columns: Group| Self {
            arrays: [a, b, OUTPUT],
            batches: of(Role::Batch).len,
            rows: rows.len,
            columns: columns.len,
            depth: of(Role::Depth).len,
            parts,
            copies_b: parts > 1 || !columns.is_dense[b],
            copies_c: !columns.is_dense[OUTPUT],
        };
        [
            form([LEFT, RIGHT], of(Role::Row), of(Role::Column)),
            form([RIGHT, LEFT], of(Role::Column), of(Role::Row)),
        ]
    }

    /// Roughly: two multiply-adds of vectors take a cycle, as does copying a number or filling in an offset.
    fn cycles(&self, lanes: usize) -> f64 {
        let [batches, rows, columns, depth, parts] =
            [self.batches, self.rows, self.columns, self.depth, self.parts].map(|len| len as f64);
        let vectors = (columns * parts / lanes as f64).ceil();
        let tiles = (rows / ROWS as f64).ceil();
        // The sums of one vector's width wait for each other.
        let arithmetic = tiles * (depth * parts + 4.0) * vectors.max(2.0) * ROWS as f64 / 2.0;
        let copy_of_b = if self.copies_b { depth * columns * parts * parts } else { 0.0 };
        let copy_of_c = if self.copies_c { rows * columns } else { 0.0 };
        batches * (arithmetic + copy_of_b + copy_of_c + 20.0) + 2.0 * (rows + columns + depth)
    }

    /// The same for the general kernels.
    fn general_cycles(&self, lanes: usize) -> f64 {
        let lens = [self.batches, self.rows, self.columns, self.depth, self.parts, self.parts];
        let points: f64 = lens.iter().map(|&len| len as f64).product();
        GENERAL_START_CYCLES + GENERAL_SLOWDOWN * points / lanes as f64 / 2.0
    }

    /// Entries in the tables of batches, rows, columns and depth, and in the rows and the depth of the copies.
    fn table_lens(&self) -> [usize; 6] {
        let &Self { batches, rows, columns, depth, .. } = self;
        let copy_rows = if self.copies_c { rows } else { 0 };
        let copy_depth = if self.copies_b { depth * self.parts } else { 0 };
        [batches, rows, columns, depth, copy_rows, copy_depth]
    }
}

/// Fills `table` with the offsets of each index of the loops with `role`, the first loop fastest.
fn fill(table: &mut [Offsets], pair: &Pair<'_>, role: Role, arrays: [usize; 3]) {
    table[0] = [0; 3];
    let mut len = 1;
    for own in pair.loops.iter().filter(|own| own.role() == role) {
        let steps = arrays.map(|array| own.strides[array]);
        if len == 1 {
            for (index, offsets) in (0..).zip(&mut table[..own.extent]) {
                *offsets = steps.map(|step| index * step);
            }
        } else {
            for at in len..len * own.extent {
                let [a, b, c] = table[at - len];
                table[at] = [a + steps[A], b + steps[B], c + steps[C]];
            }
        }
        len *= own.extent;
    }
}

/// Whether every element of one array of `pair` lies within `len` bytes.
fn fits(pair: &Pair<'_>, array: usize, offset: usize, len: usize) -> bool {
    let mut first = offset as i128;
    let mut end = first + pair.dtype.size() as i128;
    for own in pair.loops {
        let span = (own.extent as i128 - 1) * own.strides[array] as i128;
        *if span < 0 { &mut first } else { &mut end } += span;
    }
    first >= 0 && end <= len as i128
}

/// Computes `pair` if it is small. Returns whether it is.
///
/// # Panics
/// As [`super::multiply_pair`].
pub fn run(kernels: &Kernels, pair: &Pair<'_>, output: &mut [u8], workspace: &mut [u8]) -> bool {
    let kernel = kernels.micro_kernel(pair.dtype);
    assert!(matches!(pair.dtype.real(), DType::F32 | DType::F64), "a pair must be of floats");
    let Some(multiply) = kernel.small else { return false };
    let [plain, swapped] = Form::both(pair).map(|form| (form, form.cycles(kernel.lanes)));
    let (form, cycles) = if swapped.1 < plain.1 { swapped } else { plain };
    if cycles > form.general_cycles(kernel.lanes).min(MAX_CYCLES) {
        return false;
    }

    let size = pair.dtype.size();
    let line_bytes = form.columns * size;
    let table_lens = form.table_lens();
    let [.., copy_rows, copy_depth] = table_lens;
    let table_bytes = table_lens.iter().sum::<usize>() * size_of::<Offsets>();
    let copy_bytes = ((copy_rows + copy_depth) * line_bytes).next_multiple_of(CACHE_LINE);
    let skip = workspace.as_ptr().align_offset(CACHE_LINE);
    let Some(room) = workspace.get_mut(skip..skip + copy_bytes + table_bytes) else { return false };
    let (copies, tables) = room.split_at_mut(copy_bytes);
    let mut tables: &mut [Offsets] = bytemuck::cast_slice_mut(tables);
    let [batches, rows, columns, depth, copy_rows, copy_depth] =
        table_lens.map(|len| tables.split_off_mut(..len).unwrap_or_default());

    assert!(pair.loops.iter().all(|own| own.extent > 0), "a pair is empty");
    assert!(fits(pair, OUTPUT, 0, output.len()), "the output leaves its memory");
    let [a, b] = [A, B].map(|side| {
        let array = form.arrays[side];
        let factor = pair.factors[array];
        assert!(fits(pair, array, factor.offset, factor.bytes.len()), "a factor leaves its memory");
        Address::of(factor.bytes).add(factor.offset)
    });
    let [row_role, column_role] =
        if form.arrays[A] == LEFT { [Role::Row, Role::Column] } else { [Role::Column, Role::Row] };
    fill(batches, pair, Role::Batch, form.arrays);
    fill(rows, pair, row_role, form.arrays);
    fill(depth, pair, Role::Depth, form.arrays);
    if form.copies_b || form.copies_c {
        fill(columns, pair, column_role, form.arrays);
    }
    for (number, (copy, own)) in copy_rows.iter_mut().zip(&*rows).enumerate() {
        *copy = [own[A], 0, (number * line_bytes) as isize];
    }
    for (number, copy) in copy_depth.iter_mut().enumerate() {
        let (index, part) = if form.parts == 1 { (number, 0) } else { (number / 2, number % 2) };
        *copy = [depth[index][A] + (part * size / 2) as isize, (number * line_bytes) as isize, 0];
    }

    let b_copy = Address::of_mut(copies);
    let c_copy = b_copy.add(copy_depth.len() * line_bytes);
    let c = Address::of_mut(output);
    for offsets in &*batches {
        let b = b.offset(offsets[B]);
        let c = c.offset(offsets[C]);
        let product = SmallProduct {
            corners: [
                a.offset(offsets[A]),
                if form.copies_b { b_copy } else { b },
                if form.copies_c { c_copy } else { c },
            ],
            rows: if form.copies_c { copy_rows } else { rows },
            depth: if form.copies_b { copy_depth } else { depth },
            columns: form.columns * form.parts,
        };
        // SAFETY: the three arrays were checked to hold all that the tables reach, and the copies have a line
        // for each entry of theirs. The kernel was detected, and does not keep the product.
        unsafe {
            if form.copies_b {
                match pair.dtype {
                    DType::F32 => gather::<f32>(b, depth, columns, b_copy),
                    DType::F64 => gather::<f64>(b, depth, columns, b_copy),
                    DType::C64 => gather_complex::<f32>(b, depth, columns, b_copy),
                    _ => gather_complex::<f64>(b, depth, columns, b_copy),
                }
            }
            multiply(std::mem::transmute::<&SmallProduct<'_>, &SmallProduct<'static>>(&product));
            if form.copies_c {
                match size {
                    4 => scatter::<4>(c_copy, rows, columns, c),
                    8 => scatter::<8>(c_copy, rows, columns, c),
                    _ => scatter::<16>(c_copy, rows, columns, c),
                }
            }
        }
    }
    true
}

/// Copies B into dense lines.
unsafe fn gather<T>(b: Address, depth: &[Offsets], columns: &[Offsets], mut to: Address) {
    for line in depth {
        for (number, column) in columns.iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { write(to, number, read::<T, 1>(b.offset(line[B] + column[B]), 0)) };
        }
        to = to.add(columns.len() * size_of::<T>());
    }
}

/// The same with two lines for each: the numbers, and the numbers times `i`.
unsafe fn gather_complex<T: Copy + Neg<Output = T>>(
    b: Address,
    depth: &[Offsets],
    columns: &[Offsets],
    mut to: Address,
) {
    let line_bytes = columns.len() * size_of::<[T; 2]>();
    for line in depth {
        for (number, column) in columns.iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe {
                let [real, imaginary] = read::<T, 2>(b.offset(line[B] + column[B]), 0);
                write(to, 2 * number, [real, imaginary]);
                write(to.add(line_bytes), 2 * number, [-imaginary, real]);
            }
        }
        to = to.add(2 * line_bytes);
    }
}

/// Copies dense lines of elements of `SIZE` bytes into C.
unsafe fn scatter<const SIZE: usize>(
    mut from: Address,
    rows: &[Offsets],
    columns: &[Offsets],
    c: Address,
) {
    for row in rows {
        for column in columns {
            // SAFETY: passed on to the caller.
            unsafe { write(c.offset(row[C] + column[C]), 0, read::<u8, SIZE>(from, 0)) };
            from = from.add(SIZE);
        }
    }
}
