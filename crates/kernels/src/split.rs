//! Long reductions into a small output. The reduced range is cut into parts, each part gets its own
//! copy of the output in the workspace, and the copies are joined in a fixed order. So the bits do
//! not depend on which thread took which part.

use einstream_tensor::{Program, Reduction, even_part};

use crate::context::{Context, MIN_SHARE_BYTES};
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep};

/// More parts than threads, so that a slow thread does not hold up the rest.
const PARTS_PER_THREAD: usize = 4;

/// The number of rows that one long run is read as.
const ROWS: usize = 1024;

/// With shorter rows than this, the run is reduced as it is.
const MIN_ROW_LEN: usize = 4096;

/// With more columns than this, a row of a matrix fills the vectors well enough as it is.
const MAX_FEW_COLUMNS: usize = 7;

/// So many rows of such a matrix are read as one.
const FOLDED_ROWS: usize = 256;

/// With fewer of those long rows than this, joining their totals would cost too large a share.
const MIN_FOLDS: usize = 16;

/// A sum over several axes keeps this many totals at least, if the axes allow...
const MIN_COLUMNS: usize = 64;

/// ...and at most this many.
const MAX_COLUMNS: usize = 4096;

/// Each of them must have this many terms, or joining them would cost too large a share.
const MIN_COLUMN_TERMS: usize = 16;

/// How partial results end up in the output.
#[derive(Clone, Copy)]
pub struct Joining {
    pub reduction: Reduction,
    /// Whether the output holds one more partial result.
    pub accumulate: bool,
}

/// Reduces one long run to a number by way of rows, several of which stream from memory at once.
/// Returns false, having done nothing, for any other nest.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn in_rows(nest: &Nest<'_>, sweep: &Sweep<'_>, mut context: Context<'_>) -> bool {
    let &[extent] = &nest.extents[..] else { return false };
    let output = nest.output();
    let row_len = extent / ROWS;
    let applies = !output.moves(0)
        && output.dtype == sweep.program.dtype()
        && row_len >= MIN_ROW_LEN
        && context.workspace_bytes() >= 4 * MIN_SHARE_BYTES * context.threads();
    if !applies {
        return false;
    }
    // One total for each row, and one for the rest of the run.
    let size = output.dtype.size();
    let totals = context.take((ROWS + 1) * size);

    let mut rows = nest.clone();
    rows.extents = [row_len, ROWS][..].into();
    for operand in &mut rows.operands {
        operand.strides.push(operand.strides[0] * row_len as isize);
    }
    *rows.output_mut() = Operand::new(totals, output.dtype, &[0, size as isize]);
    let mut rest = nest.clone();
    rest.narrow(0, ROWS * row_len, extent % ROWS);
    rest.output_mut().address = totals.add(ROWS * size);
    let totals = Operand::new(totals, output.dtype, &[size as isize]);

    let fresh = Sweep { accumulate: false, ..*sweep };
    let joining = Joining { reduction: sweep.reduction, accumulate: sweep.accumulate };
    // SAFETY: the rows and the rest are points of the valid nest, and their totals were set aside.
    unsafe {
        sweep::run_unsplit(&rows.simplified(), &fresh, context.reborrow());
        sweep::run_unsplit(&rest.simplified(), &fresh, context.reborrow());
        join(&Nest::of(&[ROWS + 1], [totals, output.clone()]), joining, context);
    }
    true
}

/// Reduces a tall matrix of a few columns down its rows, by reading many rows as one. Returns false,
/// having done nothing, for any other nest.
///
/// With two columns, `a b a b a b ...` is a row whose lanes are summed apart, each into a total of its
/// own. The totals are then a small matrix with the same two columns.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn in_folds(nest: &Nest<'_>, sweep: &Sweep<'_>, mut context: Context<'_>) -> bool {
    let output = nest.output();
    let (down, across) = match output.strides[..] {
        [0, stride] if stride != 0 => (0, 1),
        [stride, 0] if stride != 0 => (1, 0),
        _ => return false,
    };
    let rows = nest.extents[down];
    let columns = nest.extents[across];
    let folds = rows / FOLDED_ROWS;
    let has_no_gaps = |input: usize| {
        let strides = &nest.operands[input].strides;
        strides[down] == strides[across].wrapping_mul(columns as isize)
    };
    let applies = (1..=MAX_FEW_COLUMNS).contains(&columns)
        && folds >= MIN_FOLDS
        && sweep.program.inputs().all(has_no_gaps)
        && output.dtype == sweep.program.dtype()
        && context.workspace_bytes() >= 4 * MIN_SHARE_BYTES * context.threads();
    if !applies {
        return false;
    }
    // A row of totals for each row of a fold, and one for the rows that are left over.
    let row_bytes = columns * output.dtype.size();
    let address = context.take((FOLDED_ROWS + 1) * row_bytes);
    let totals_along =
        |extents: &[usize], axes: &[usize]| Operand::dense(address, output.dtype, extents, axes);

    let mut folded = nest.clone();
    folded.extents[down] = folds;
    folded.extents[across] = FOLDED_ROWS * columns;
    for operand in &mut folded.operands {
        operand.strides[down] = operand.strides[down].wrapping_mul(FOLDED_ROWS as isize);
    }
    *folded.output_mut() = totals_along(&folded.extents, &[across]);
    let mut rest = nest.clone();
    rest.narrow(down, folds * FOLDED_ROWS, rows % FOLDED_ROWS);
    *rest.output_mut() =
        totals_along(&rest.extents, &[across]).at(address.add(FOLDED_ROWS * row_bytes));
    let mut extents = nest.extents.clone();
    extents[down] = FOLDED_ROWS + 1;
    let totals = totals_along(&extents, &[across, down]);

    let fresh = Sweep { accumulate: false, ..*sweep };
    let joining = Joining { reduction: sweep.reduction, accumulate: sweep.accumulate };
    // SAFETY: in the inputs that the program reads, the folds and the rest are the points of the valid
    // nest, since those inputs have no gaps. Their totals were set aside.
    unsafe {
        sweep::run(&folded, &fresh, context.reborrow());
        sweep::run_unsplit(&rest.simplified(), &fresh, context.reborrow());
        join(&Nest::of(&extents, [totals, output.clone()]), joining, context);
    }
    true
}

/// Reduces operands that are transposes of each other to a number, by way of a total for each index of the
/// first one's fastest axes. Returns false, having done nothing, for any other nest.
///
/// With every axis reduced, a patch would be one row, and be gathered an element at a time. With some kept,
/// it is a matrix, and is transposed in squares.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn in_columns(nest: &Nest<'_>, sweep: &Sweep<'_>, mut context: Context<'_>) -> bool {
    let output = nest.output();
    let is_whole = |input: &&Operand| nest.len_of(input) as f64 == nest.points();
    let mut whole_inputs =
        sweep.program.inputs().map(|input| &nest.operands[input]).filter(is_whole);
    let Some(lead) = whole_inputs.next().filter(|_| nest.rank() > 1 && nest.len_of(output) == 1)
    else {
        return false;
    };
    let mut axes = lead.axes();
    let mut columns = 1;
    let mut count = 0;
    while count + 1 < axes.len()
        && columns < MIN_COLUMNS
        && columns * nest.extents[axes[count]] <= MAX_COLUMNS
    {
        columns *= nest.extents[axes[count]];
        count += 1;
    }
    let bytes = columns * output.dtype.size();
    let applies = count > 0
        && whole_inputs.any(|input| input.axes().first() != axes.first())
        && nest.points() >= (MIN_COLUMN_TERMS * columns) as f64
        && output.dtype == sweep.program.dtype()
        && context.workspace_bytes() >= 4 * MIN_SHARE_BYTES * context.threads() + 2 * bytes;
    if !applies {
        return false;
    }
    axes.truncate(count);
    let address = context.take(bytes);
    let mut by_column = nest.clone();
    *by_column.output_mut() = Operand::dense(address, output.dtype, &nest.extents, &axes);
    let totals = Operand::dense(address, output.dtype, &[columns], &[0]);
    let number = Operand::new(output.address, output.dtype, &[0]);

    let fresh = Sweep { accumulate: false, ..*sweep };
    let joining = Joining { reduction: sweep.reduction, accumulate: sweep.accumulate };
    // SAFETY: the inputs are those of the valid nest, and the totals were set aside.
    unsafe {
        sweep::run(&by_column, &fresh, context.reborrow());
        join(&Nest::of(&[columns], [totals, number]), joining, context);
    }
    true
}

/// Reduces the partial results, which are the nest's one input, into its output.
///
/// # Safety
/// The nest must be valid.
unsafe fn join(nest: &Nest<'_>, joining: Joining, mut context: Context<'_>) {
    let Joining { reduction, accumulate } = joining;
    let program = &Program::input(0, nest.output().dtype);
    // SAFETY: passed on to the caller.
    unsafe {
        sweep::run_unsplit(nest, &Sweep { program, reduction, accumulate }, context.uncounted())
    }
}

/// Cuts a reduced axis into parts for the threads, and joins their results in the output. Returns
/// false, having done nothing, if there is one thread, no reduced axis or too little room.
///
/// `run_part` is given a valid nest and one thread. It must overwrite that nest's output.
///
/// # Safety
/// The nest must be [valid](crate::nest#valid-nests).
pub unsafe fn reduce(
    nest: &Nest<'_>,
    joining: Joining,
    mut context: Context<'_>,
    run_part: impl Fn(&Nest<'_>, Context<'_>) + Sync,
) -> bool {
    let threads = context.threads();
    let output = nest.output();
    let copy_bytes = nest.len_of(output) * output.dtype.size();
    // The copies take at most half of what the threads can spare.
    let spare_bytes = context.workspace_bytes().saturating_sub(threads * 2 * MIN_SHARE_BYTES);
    let wanted_parts = (PARTS_PER_THREAD * threads).min(spare_bytes / 2 / copy_bytes);
    if threads == 1 || wanted_parts < threads {
        return false;
    }
    // Of the axes that give the most parts, the slowest: its parts lie furthest apart.
    let longest_stride = |axis: usize| {
        nest.operands.iter().map(|operand| operand.strides[axis].unsigned_abs()).max()
    };
    let merit = |&axis: &usize| (nest.extents[axis].min(wanted_parts), longest_stride(axis));
    let Some(axis) = nest.reduced_axes().max_by_key(merit) else { return false };

    let extent = nest.extents[axis];
    let parts = wanted_parts.min(extent);
    let address = context.take(parts * copy_bytes);
    let mut copies = Operand::dense(address, output.dtype, &nest.extents, &output.axes());
    context.share(parts, |mut solo, queue| {
        while let Some(number) = queue.take_one() {
            let indices = even_part(extent, number, parts);
            let mut part = nest.clone();
            part.narrow(axis, indices.start, indices.len());
            *part.output_mut() = copies.at(address.add(number * copy_bytes));
            run_part(&part, solo.reborrow());
        }
    });

    // The cut axis now counts the copies.
    let mut extents = nest.kept().extents;
    extents[axis] = parts;
    copies.strides[axis] = copy_bytes as isize;
    // SAFETY: the copies were set aside, and the output is that of the valid nest.
    unsafe { join(&Nest::of(&extents, [copies, output.clone()]), joining, context) };
    true
}
