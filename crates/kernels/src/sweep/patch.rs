//! How a sweep is cut into patches: lanes, along which the loops are vectorised, by rows.
//!
//! In a reduction one of the two is kept and the other reduced. For a row-major matrix the lanes are
//! `j` either way: `ij->i` reduces *across* the lanes of each row, and `ij->j` *down* the rows.

use einstream_tensor::{Binary, DType, Dims, Op, Program, Reduction, Unary};
use smallvec::SmallVec;

use super::Sweep;
use super::few::FEW_LANES;
use super::rows::Direction;
use super::slots::{Slots, Treatment};
use crate::group::{Block, BlockGoal, Group, Traffic};
use crate::nest::{Nest, Operand};

/// An axis this long fills vectors well enough to be the lanes by itself.
const LONG_LANES: usize = 24;

/// Gathering one row costs little beside the work on this many.
const MANY_ROWS: usize = 32;

/// Fewer lanes than this waste the vectors, so that transposing is cheaper.
const MIN_LANES: usize = 8;

/// Bytes of one intermediate value of a patch. Smaller ones would stay in the first-level cache,
/// but memory streams in such short runs at two thirds of its speed.
pub const VALUE_BYTES: usize = 32 << 10;

/// Bytes of a patch that is transposed: enough for long runs both ways.
const TRANSPOSED_BYTES: usize = 128 << 10;

/// Bytes in a row of a patch that has no intermediate values to keep in cache.
const SINGLE_LOOP_ROW_BYTES: usize = 2 * VALUE_BYTES;

/// Such a patch is as large as this many of its longest rows. More would spread the fixed cost of a
/// patch further, and share out less evenly.
const SINGLE_LOOP_ROWS: usize = 8;

/// A patch whose norm is measured is read twice, and so must stay in the second-level cache. It is as
/// large as this many intermediate values.
const GAUGED_PATCH_VALUES: usize = 4;

/// A sum down the rows adds to each total once for every four of them. The check of a tolerance counts on
/// chains of at most 1024 additions, so a fresh subtotal begins after this many rows.
pub const MAX_ROWS_IN_SUBTOTAL: usize = 2048;

/// Threads that share the rows of a sum down them each read at least so many bytes of a row.
const MIN_SHARED_ROW_BYTES: usize = 1024;

/// A patch of fewer points does not repay its fixed cost.
const MIN_PATCH_LEN: usize = 1024;

/// The most lanes that one turn of an element-wise loop takes.
const LANE_MULTIPLE: usize = 16;

/// The rows that a reducing loop takes at a time.
const ROW_MULTIPLE: usize = 4;

/// The side of the squares in which a gathered patch is transposed.
const SQUARE_MULTIPLE: usize = 8;

/// One patch: a block of the lanes by a block of the rows.
#[derive(Clone, Copy)]
pub struct Patch<'a> {
    pub lanes: &'a Block,
    pub rows: &'a Block,
}

/// All the patches of a sweep.
pub struct Patches {
    pub lanes: Group,
    pub rows: Group,
    /// Which way the reduction runs, if there is one.
    pub direction: Option<Direction>,
    /// The most elements that an intermediate value has.
    pub value_len: usize,
}

impl Patches {
    /// Cuts `nest` so that an intermediate value has at most `capacity` elements.
    pub fn new(nest: &Nest<'_>, sweep: &Sweep<'_>, slots: &Slots, capacity: usize) -> Self {
        let size = slots.element_bytes;
        let traffic_of = |operand| Traffic {
            operand,
            weight: nest.len_of(operand) as f64 * operand.dtype.size() as f64,
        };
        let mut traffic: SmallVec<[Traffic<'_>; 4]> =
            sweep.program.inputs().map(|input| traffic_of(&nest.operands[input])).collect();
        // The first of the largest inputs.
        let heaviest = traffic.iter().rev().max_by(|a, b| a.weight.total_cmp(&b.weight));
        let lead = heaviest.map_or(nest.output(), |traffic| traffic.operand);
        let mut patches = if nest.reduced_axes().next().is_none() {
            traffic.push(traffic_of(nest.output()));
            Self::for_map(nest, lead)
        } else {
            Self::for_reduction(nest, lead, has_loops_for_few(nest, sweep))
        };

        let first_lane_axis = patches.lanes.axes.first().copied();
        let first_row_axis = patches.rows.axes.first().copied();
        let streams = |traffic: &Traffic<'_>| {
            let operand = traffic.operand;
            // One row that serves many is gathered once for them all.
            let is_one_row = patches.direction.is_some()
                && first_row_axis
                    .is_some_and(|axis| !operand.moves(axis) && nest.extents[axis] >= MANY_ROWS);
            is_one_row
                || first_lane_axis
                    .is_none_or(|axis| operand.is_contiguous(axis) || !operand.moves(axis))
        };
        if !traffic.iter().all(streams) {
            patches.cut_into_boxes(nest, &traffic, capacity.min(TRANSPOSED_BYTES / size));
        } else if !patches.has_long_first_axes(nest) {
            patches.cut_into_boxes(nest, &traffic, capacity.min(VALUE_BYTES / size));
        } else if first_lane_axis.is_some_and(|axis| lead.moves(axis))
            && is_single_loop(nest, sweep, slots, patches.direction)
        {
            // A sum of values or products measures one operand in its own loop.
            let has_gauged_loop = patches.direction.is_some()
                && sweep.reduction == Reduction::Sum
                && !matches!(slots.treatments.last(), Some(Treatment::SquareTerm { .. }));
            let gauged = nest.operands.iter().filter(|operand| operand.gauge.is_some()).count();
            let is_read_twice = gauged > usize::from(has_gauged_loop);
            let (row_bytes, rows) = if is_read_twice {
                (VALUE_BYTES, GAUGED_PATCH_VALUES)
            } else {
                (SINGLE_LOOP_ROW_BYTES, SINGLE_LOOP_ROWS)
            };
            let value_len = capacity.min(row_bytes / size);
            patches.cut_first_axes(value_len, rows * value_len);
        } else {
            let value_len = capacity.min(VALUE_BYTES / size);
            patches.cut_first_axes(value_len, value_len);
        }
        patches
    }

    /// Cuts the lanes of a sum down the rows so finely that each of `threads` has a block of the output.
    pub fn share_lanes(&mut self, threads: usize, element_bytes: usize) {
        let is_one_axis = self.direction == Some(Direction::Down) && self.lanes.axes.len() == 1;
        let share = self.lanes.len().div_ceil(threads).max(MIN_SHARED_ROW_BYTES / element_bytes);
        if is_one_axis && share < self.lanes.block_len() {
            self.lanes.cut_first(share, LANE_MULTIPLE);
        }
    }

    /// Cuts the nest of a summary into patches of one axis by one, which `threads` threads share by their kept
    /// axes. If it `writes_rows`, the lanes are neighbours in the output.
    pub fn for_summary(
        nest: &Nest<'_>,
        program: &Program,
        value_len: usize,
        threads: usize,
        writes_rows: bool,
    ) -> Self {
        /// A summary looks up its state once for each lane of a patch, so patches that run down are tall.
        const MAX_LANES_WITH_STATE: usize = 128;
        const MAX_LANES_WRITTEN: usize = 1024;
        let output = nest.output();
        let inputs = program.inputs().map(|input| &nest.operands[input]);
        let lead = inputs.max_by_key(|input| nest.len_of(input)).unwrap_or(output);
        let mut patches = if writes_rows || nest.reduced_axes().next().is_none() {
            let lanes = Group::new(nest, output.axes());
            let rows = Group::new(nest, nest.reduced_axes().collect());
            Self { lanes, rows, direction: Some(Direction::Down), value_len }
        } else {
            Self { value_len, ..Self::for_reduction(nest, lead, false) }
        };
        if patches.direction == Some(Direction::Across) {
            patches.lanes.cut_first(value_len, LANE_MULTIPLE);
            let share = patches.rows.len().div_ceil(threads);
            patches.rows.cut_first(share.min(value_len / patches.lanes.block_len()), 1);
            return patches;
        }
        let most = match patches.lanes.axes.first() {
            _ if !writes_rows => MAX_LANES_WITH_STATE,
            Some(&axis) if output.is_contiguous(axis) => MAX_LANES_WRITTEN,
            _ => 1,
        };
        let share = patches.lanes.len().div_ceil(threads).next_multiple_of(LANE_MULTIPLE);
        patches.lanes.cut_first(most.min(share).min(value_len), LANE_MULTIPLE);
        patches.rows.cut_first(value_len / patches.lanes.block_len(), ROW_MULTIPLE);
        patches
    }

    /// The axes that the output has.
    pub fn kept(&self, direction: Direction) -> &Group {
        match direction {
            Direction::Down => &self.lanes,
            Direction::Across => &self.rows,
        }
    }

    /// The axes that the output lacks.
    pub fn reduced(&self, direction: Direction) -> &Group {
        match direction {
            Direction::Down => &self.rows,
            Direction::Across => &self.lanes,
        }
    }

    /// Uncut patches for a sweep that reduces nothing. The lanes are the output's fastest axes.
    fn for_map(nest: &Nest<'_>, lead: &Operand) -> Self {
        let mut lanes = nest.output().axes();
        let mut lane_axes = 0;
        let mut lane_count = 1;
        for &axis in &lanes {
            // Where `lead` is contiguous, an axis is better as the rows, which are then transposed.
            let is_better_as_rows = lane_count >= MIN_LANES && lead.is_contiguous(axis);
            if lane_count >= LONG_LANES || is_better_as_rows {
                break;
            }
            lane_axes += 1;
            lane_count *= nest.extents[axis];
        }
        let mut rows: Dims<usize> = lanes.drain(lane_axes..).collect();
        let transposes =
            lanes.first().is_some_and(|&axis| lead.moves(axis) && !lead.is_contiguous(axis));
        if transposes {
            rows.sort_by_key(|&axis| lead.slowness(axis));
        }
        Self {
            lanes: Group::new(nest, lanes),
            rows: Group::new(nest, rows),
            direction: None,
            value_len: 0,
        }
    }

    /// Uncut patches for a reduction. The lanes have the fastest axis of `lead`, unless that makes
    /// them too few.
    fn for_reduction(nest: &Nest<'_>, lead: &Operand, has_loops_for_few: bool) -> Self {
        let mut kept = nest.output().axes();
        let mut reduced: Dims<usize> = nest.reduced_axes().collect();
        kept.sort_by_key(|&axis| lead.slowness(axis));
        reduced.sort_by_key(|&axis| lead.slowness(axis));
        let is_reduced_fastest =
            kept.first().is_none_or(|&axis| lead.slowness(reduced[0]) < lead.slowness(axis));
        let kept = Group::new(nest, kept);
        let reduced = Group::new(nest, reduced);
        let suits_few = |lanes: &Group| {
            has_loops_for_few
                && FEW_LANES.contains(&lanes.len())
                && lead.is_contiguous(lanes.axes[0])
        };
        let is_too_short = |lanes: &Group, rows: &Group| {
            lanes.len() < MIN_LANES && rows.len() > lanes.len() && !suits_few(lanes)
        };
        let runs_across = if is_reduced_fastest {
            !is_too_short(&reduced, &kept)
        } else {
            is_too_short(&kept, &reduced)
        };
        if runs_across {
            Self { lanes: reduced, rows: kept, direction: Some(Direction::Across), value_len: 0 }
        } else {
            Self { lanes: kept, rows: reduced, direction: Some(Direction::Down), value_len: 0 }
        }
    }

    /// Whether the first axis of the lanes and that of the rows make a large enough patch alone.
    fn has_long_first_axes(&self, nest: &Nest<'_>) -> bool {
        let first_extent = |group: &Group| group.axes.first().map_or(1, |&axis| nest.extents[axis]);
        let suffices = |group: &Group, least| group.axes.len() <= 1 || first_extent(group) >= least;
        let least_rows = (MIN_PATCH_LEN / first_extent(&self.lanes)).min(self.rows.len());
        suffices(&self.lanes, LONG_LANES) && suffices(&self.rows, least_rows)
    }

    /// Cuts into patches of one axis by one, so that operands are read where they lie.
    fn cut_first_axes(&mut self, value_len: usize, patch_len: usize) {
        self.value_len = value_len;
        self.lanes.cut_first(value_len, LANE_MULTIPLE);
        let max_rows = (patch_len / self.lanes.block_len()).min(value_len).min(self.max_rows());
        self.rows.cut_first(max_rows, ROW_MULTIPLE);
    }

    fn max_rows(&self) -> usize {
        if self.direction == Some(Direction::Down) { MAX_ROWS_IN_SUBTOTAL } else { usize::MAX }
    }

    /// Cuts into patches that span several axes, so that every operand is gathered in long runs.
    fn cut_into_boxes(&mut self, nest: &Nest<'_>, traffic: &[Traffic<'_>], value_len: usize) {
        self.value_len = value_len;
        // An operand whose fastest axis is among the rows wants a square patch.
        let runs_along_rows = |traffic: &Traffic<'_>| {
            traffic.operand.axes().first().is_some_and(|axis| self.rows.axes.contains(axis))
        };
        let least_rows = if traffic.iter().any(runs_along_rows) { value_len.isqrt() } else { 1 };
        let multiple = SQUARE_MULTIPLE;
        let max_len = value_len / least_rows.min(self.rows.len());
        self.lanes.cut(nest, &BlockGoal { max_len, multiple, traffic, settled: &[] });
        let max_len = (value_len / self.lanes.block_len()).min(self.max_rows());
        self.rows.cut(nest, &BlockGoal { max_len, multiple, traffic, settled: &[&self.lanes] });
    }
}

/// Whether the sweep is a sum of real inputs as they are stored, or of their products.
fn has_loops_for_few(nest: &Nest<'_>, sweep: &Sweep<'_>) -> bool {
    let dtype = sweep.program.dtype();
    let is_plain = |op: Op| match op {
        Op::Input(input) => nest.operands[input].dtype == dtype,
        Op::Binary(Binary::Multiply, ..) | Op::Unary(Unary::AbsSquared, _) => true,
        Op::Binary(..) | Op::Unary(..) | Op::Ternary(..) | Op::Constant(_) | Op::Cast(..) => false,
    };
    let instructions = &sweep.program.instructions;
    sweep.reduction == Reduction::Sum
        && matches!(dtype, DType::F32 | DType::F64)
        && instructions.iter().filter(|instruction| !matches!(instruction.op, Op::Input(_))).count()
            <= 1
        && instructions.iter().all(|instruction| is_plain(instruction.op))
}

/// Whether one loop does the whole sweep. Operands that are read where they lie then leave no
/// intermediate value, and a patch may be larger than a slot.
fn is_single_loop(
    nest: &Nest<'_>,
    sweep: &Sweep<'_>,
    slots: &Slots,
    direction: Option<Direction>,
) -> bool {
    let instructions = &sweep.program.instructions;
    let is_map = direction.is_none();
    let overwrites = !sweep.accumulate && nest.output().dtype == sweep.program.dtype();
    if (is_map && !overwrites) || sweep.program.inputs().next().is_none() {
        return false;
    }
    instructions.iter().enumerate().all(|(at, instruction)| {
        let is_last = at + 1 == instructions.len();
        match instruction.op {
            Op::Input(input) => {
                let operand = &nest.operands[input];
                (operand.dtype == instruction.dtype || slots.widens_in_sum)
                    && operand.decoder.is_none()
            }
            Op::Constant(_) => true,
            // A sum of products has a loop of its own, and so has one of squares.
            Op::Binary(Binary::Multiply, ..) if sweep.reduction == Reduction::Sum => is_last,
            Op::Unary(..) if matches!(slots.treatments[at], Treatment::SquareTerm { .. }) => {
                is_last
            }
            Op::Binary(..) | Op::Unary(..) => is_last && is_map,
            Op::Ternary(..) | Op::Cast(..) => false,
        }
    })
}
