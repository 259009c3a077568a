//! Threads for a long reduction into a small output: each part of the range gets its own copy of
//! the output, and the copies are joined in a fixed order.

use einstream_tensor::{Dims, Program, Reduction};

use crate::crew::{Crew, MIN_SHARE_BYTES};
use crate::nest::{Nest, Operand};
use crate::sweep::{self, Sweep};

/// More parts than threads, so that a slow thread does not hold up the rest.
const PARTS_PER_THREAD: usize = 4;

/// The rows that one long run is read as, and the least length of each.
const ROWS: usize = 1024;
const MIN_ROW_LEN: usize = 4096;

/// Reduces one long run to a number by way of rows, several of which stream from memory at once.
/// The output must be of the sweep's type. Returns false, having done nothing, for any other nest.
pub fn in_rows(nest: &Nest, sweep: &Sweep<'_>, mut crew: Crew<'_>) -> bool {
    let (&[extent], output) = (&nest.extents[..], nest.output()) else { return false };
    let (len, size) = (extent / ROWS, output.dtype.size());
    if output.moves(0)
        || len < MIN_ROW_LEN
        || crew.workspace_bytes < 4 * MIN_SHARE_BYTES * crew.threads
    {
        return false;
    }
    let totals = Operand::dense(crew.take((ROWS + 1) * size), output.dtype, &[ROWS + 1], &[0]);
    let (mut rows, mut rest) = (nest.clone(), nest.clone());
    rows.extents = [len, ROWS][..].into();
    rows.operands.iter_mut().for_each(|own| own.strides.push(own.strides[0] * len as isize));
    (rows.output_mut().address, rows.output_mut().strides[1]) = (totals.address, size as isize);
    rest.narrow(0, ROWS * len, extent % ROWS);
    rest.output_mut().address = totals.address.add(ROWS * size);
    for part in [rows, rest] {
        sweep::run_unsplit(&part.simplified(), &Sweep { accumulate: false, ..*sweep }, crew);
    }
    join([ROWS + 1][..].into(), [totals, output.clone()], sweep.reduction, sweep.accumulate, crew);
    true
}

/// Reduces partial results into the output. They are the first operand, and it is the second.
fn join(
    extents: Dims<usize>,
    operands: [Operand; 2],
    reduction: Reduction,
    accumulate: bool,
    crew: Crew<'_>,
) {
    let nest = Nest { extents, operands: operands.into_iter().collect() };
    let program = &Program::input(0, nest.output().dtype);
    sweep::run_unsplit(&nest, &Sweep { program, reduction, accumulate }, crew.uncounted());
}

/// Runs `part` on parts of the nest and joins the results in the output, which must be of the type
/// that `part` computes in. Returns false, having done nothing, if the nest cannot be split.
pub fn reduce<'a>(
    nest: &Nest,
    reduction: Reduction,
    accumulate: bool,
    mut crew: Crew<'a>,
    part: impl Fn(&Nest, Crew<'a>) + Sync,
) -> bool {
    let output = nest.output();
    let bytes = nest.len_of(output) * output.dtype.size();
    let spare = crew.workspace_bytes.saturating_sub(crew.threads * 2 * MIN_SHARE_BYTES);
    let wanted = (PARTS_PER_THREAD * crew.threads).min(spare / 2 / bytes);
    let slowness = |axis: usize| nest.operands.iter().map(|o| o.strides[axis].unsigned_abs()).max();
    let axis = (0..nest.extents.len())
        .filter(|&axis| !output.moves(axis))
        .max_by_key(|&axis| (nest.extents[axis].min(wanted), slowness(axis)));
    let Some(axis) = axis.filter(|_| crew.threads > 1 && wanted >= crew.threads) else {
        return false;
    };
    let extent = nest.extents[axis];
    let parts = wanted.min(extent);
    let mut partial =
        Operand::dense(crew.take(parts * bytes), output.dtype, &nest.extents, &output.axes());
    crew.share(parts, |solo, queue| {
        while let Some(item) = queue.take(1) {
            let (start, end) = (extent * item.start / parts, extent * item.end / parts);
            let mut nest = nest.clone();
            nest.narrow(axis, start, end - start);
            let address = partial.address.add(item.start * bytes);
            *nest.output_mut() = Operand { address, ..partial.clone() };
            part(&nest, solo);
        }
    });
    let mut extents = nest.kept().extents;
    (extents[axis], partial.strides[axis]) = (parts, bytes as isize);
    join(extents, [partial, output.clone()], reduction, accumulate, crew);
    true
}
