//! How a sweep is cut into patches: lanes, along which the loops are vectorised, by rows.

use einstream_tensor::{Binary, Dims, Op, Reduction};
use smallvec::SmallVec;

use super::Sweep;
use super::rows::Direction;
use crate::group::{Group, Wish};
use crate::nest::{Nest, Operand};

/// An axis this long fills vectors well enough to be the lanes by itself.
const LONG: usize = 24;

/// Bytes of one intermediate value of a patch. Smaller ones would stay in the first-level cache,
/// but memory streams in such short runs at two thirds of its speed.
const VALUE_BYTES: usize = 32 << 10;

/// A patch of fewer points does not repay its fixed cost.
const MIN_PATCH: usize = 1024;

/// Bytes of a patch that is transposed: enough for long runs both ways.
const TRANSPOSED_BYTES: usize = 128 << 10;

pub struct Patches {
    pub lanes: Group,
    pub rows: Group,
    /// Which way the reduction runs, if there is one.
    pub direction: Option<Direction>,
    /// The most elements that an intermediate value has.
    pub value_len: usize,
}

impl Patches {
    /// Cuts `nest` so that an intermediate value has at most `capacity` elements of `size` bytes.
    pub fn new(nest: &Nest, sweep: &Sweep<'_>, size: usize, capacity: usize) -> Self {
        let output = nest.output();
        let inputs = sweep.program.inputs().map(|input| &nest.operands[input]);
        let mut movers: SmallVec<[(&Operand, f64); 4]> =
            inputs.map(|o| (o, nest.len_of(o) as f64 * o.dtype.size() as f64)).collect();
        let lead = movers.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(output, |m| m.0);
        let (mut lanes, mut rows, direction) = choose_axes(nest, lead);
        if direction.is_none() {
            movers.push((output, nest.len_of(output) as f64 * output.dtype.size() as f64));
        }

        let first = lanes.axes.first().copied();
        let streams =
            |operand: &Operand| first.is_none_or(|a| operand.is_contiguous(a) || !operand.moves(a));
        let all_stream = movers.iter().all(|mover| streams(mover.0));
        let is_long =
            |group: &Group, long| group.axes.len() <= 1 || nest.extents[group.axes[0]] >= long;
        let first_extent = |group: &Group| group.axes.first().map_or(1, |&axis| nest.extents[axis]);
        let least_rows = (MIN_PATCH / first_extent(&lanes)).min(rows.len());
        if all_stream && is_long(&lanes, LONG) && is_long(&rows, least_rows) {
            let is_lean = sweep.program.inputs().next().is_some()
                && first.is_some_and(|axis| lead.moves(axis))
                && is_lean(nest, sweep, direction);
            let value_len =
                capacity.min(if is_lean { 2 * VALUE_BYTES } else { VALUE_BYTES } / size);
            lanes.cut_first(value_len, 16);
            let patch_len = if is_lean { 8 * value_len } else { value_len };
            rows.cut_first((patch_len / lanes.block_len()).min(value_len), 4);
            return Self { lanes, rows, direction, value_len };
        }

        let value_len =
            capacity.min(if all_stream { VALUE_BYTES } else { TRANSPOSED_BYTES } / size);
        let wants_rows =
            |m: &(&Operand, f64)| m.0.axes().first().is_some_and(|a| rows.axes.contains(a));
        let least_rows = if movers.iter().any(wants_rows) { value_len.isqrt() } else { 1 };
        let limit = value_len / least_rows.min(rows.len());
        let movers = &movers[..];
        lanes.cut(nest, &Wish { limit, quantum: 8, movers, settled: &[] });
        let limit = value_len / lanes.block_len();
        rows.cut(nest, &Wish { limit, quantum: 8, movers, settled: &[&lanes] });
        Self { lanes, rows, direction, value_len }
    }
}

/// Whether one loop does the whole sweep, so that operands read where they lie leave no
/// intermediate value, and a patch may be larger than a slot.
fn is_lean(nest: &Nest, sweep: &Sweep<'_>, direction: Option<Direction>) -> bool {
    let instructions = &sweep.program.instructions;
    let writes_through = !sweep.accumulate && nest.output().dtype == sweep.program.dtype();
    (direction.is_some() || writes_through)
        && instructions.iter().enumerate().all(|(at, instruction)| match instruction.op {
            Op::Input(input) => {
                nest.operands[input].dtype == instruction.dtype
                    && nest.operands[input].decoder.is_none()
            }
            Op::Constant(_) => true,
            _ if at + 1 < instructions.len() => false,
            Op::Binary(Binary::Multiply, ..) if sweep.reduction == Reduction::Sum => true,
            Op::Binary(..) | Op::Unary(..) => direction.is_none(),
            Op::Cast(..) => false,
        })
}

/// Lanes follow the fastest axis of the output, or for a reduction that of `lead`.
fn choose_axes(nest: &Nest, lead: &Operand) -> (Group, Group, Option<Direction>) {
    let output = nest.output();
    // Axes along which `lead` stands still come last.
    let speed = |axis: &usize| lead.strides[*axis].unsigned_abs().wrapping_sub(1);
    let mut kept = output.axes();
    let mut reduced: Dims<usize> = (0..nest.extents.len()).filter(|&a| !output.moves(a)).collect();
    if reduced.is_empty() {
        let mut len = 1;
        let short = |axis: &&usize| {
            let is_wanted = len >= 8 && lead.is_contiguous(**axis);
            let takes = len < LONG && !is_wanted;
            len *= nest.extents[**axis];
            takes
        };
        let count = kept.iter().take_while(short).count();
        let mut rest: Dims<usize> = kept.drain(count..).collect();
        if kept.first().is_some_and(|&axis| lead.moves(axis) && !lead.is_contiguous(axis)) {
            rest.sort_by_key(speed);
        }
        return (Group::new(nest, kept), Group::new(nest, rest), None);
    }
    kept.sort_by_key(speed);
    reduced.sort_by_key(speed);
    let prefers_across = kept.first().is_none_or(|axis| speed(&reduced[0]) < speed(axis));
    let (kept, reduced) = (Group::new(nest, kept), Group::new(nest, reduced));
    // A few lanes waste the vectors: transposing is cheaper.
    let (preferred, other) = if prefers_across { (&reduced, &kept) } else { (&kept, &reduced) };
    let turns = preferred.len() < 8 && other.len() > preferred.len();
    if prefers_across == turns {
        (kept, reduced, Some(Direction::Down))
    } else {
        (reduced, kept, Some(Direction::Across))
    }
}
