//! A stage's tasks, drawn one at a time: a stage may have millions.
//!
//! [`Tasks`] gives what this program would do, leaving out work on zeros and work that an earlier run
//! has done:
//!
//! ```text
//! for each turn of the outer loops:              (a unit)
//!     compute(result)
//!     Write
//!
//! compute(step):
//!     for each turn of the step's own loops:     (one turn, if no label that it reduces is tiled)
//!         for each rider, if this is the result and the rider is due: compute(rider)
//!         for each input, unless it is kept and its tile is still the same:
//!             Read, if it is a load; else compute(input)
//!         Run
//! ```
//!
//! An input that has a twin stands for that. Loops that go by orbits are in `orbits`.
//!
//! An iterator cannot stop in the middle of a recursion, so the calls of `compute` are kept as a stack
//! of frames, and the loops' counters in a `Cursor`. The memory model counts on exactly this order.
//!
//! # A worked example
//!
//! Take `C = einsum("ik,jk->ij", A, B)` with all extents 1000, and tiles of 500 along `i` and 250 along
//! `j`, as in the docs of `tiling`. There are 2 × 4 units and 26 tasks. The first two units are:
//!
//! ```text
//! Read  A   0..500,   0..1000
//! Read  B   0..250,   0..1000            needed again half way through, for the next tile of i
//! Run       0..500,   0..250,   0..1000
//! Write     0..500,   0..250
//! Read  B   250..500, 0..1000            A is kept, so it is not read
//! Run       0..500,   250..500, 0..1000
//! Write     0..500,   250..500
//! ```
//!
//! If only `k` is tiled instead, by 500, there is one unit, in which the product loops:
//!
//! ```text
//! Read  A   0..1000, 0..500
//! Read  B   0..1000, 0..500
//! Run       0..1000, 0..1000, 0..500     begins the sum
//! Read  A   0..1000, 500..1000
//! Read  B   0..1000, 500..1000
//! Run       0..1000, 0..1000, 500..1000  adds to it, and is the last
//! Write     0..1000, 0..1000
//! ```

mod cursor;
mod orbits;
mod task;
mod zeros;

use std::collections::HashMap;
use std::ops::Range;

use einstream_tensor::{Dims, Reduction, Region};

pub use task::{Known, Mirror, Task, UNIT_IS_WRITTEN};

use crate::plan::Stage;
use crate::term::Label;
use cursor::Cursor;
use orbits::{Arrival, OrbitWalk};

/// A step that is under way: one call of `compute` in the module's docs.
#[derive(Clone, Copy)]
struct Frame {
    /// The step's position in the stage.
    term: usize,
    /// How many of its riders, and then of its inputs, have been asked for in the present turn.
    inputs_asked: usize,
    /// Whether an earlier turn has put something in its tile.
    accumulate: bool,
    /// Whether turns of zeros are left out. In a sum they always are. A minimum or a maximum must run
    /// the first such turn, since a zero may be its answer.
    skips_zeros: bool,
}

/// Where the walk is among the units.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The cursor is at a unit that is not begun.
    BeforeUnit,
    /// A unit is begun, and not yet written.
    InUnit,
    Finished,
}

/// How far the walk goes. Lanes skip no units, and only one turn at a time, so no skip passes a limit.
#[derive(Clone, Copy)]
enum Limit {
    /// To the end of the stage.
    None,
    /// Up to the unit of this number.
    Unit(usize),
    /// Up to this turn of the result's sum, in one unit, which is not written.
    Turn(usize),
}

/// The tasks of a stage, in an order in which its memory model holds.
pub struct Tasks<'a> {
    stage: &'a Stage,
    known: &'a dyn Known,
    /// By term: whether some of its tiles may be known to be zero.
    may_be_zero: Vec<bool>,
    cursor: Cursor<'a>,
    /// By term: if it is kept, the cursor's position along its labels when it was last asked for.
    kept_tiles: Vec<Option<Dims<usize>>>,
    /// The steps that are under way: the result first, and each waiting for the next.
    stack: Vec<Frame>,
    phase: Phase,
    limit: Limit,
    unit_walk: OrbitWalk,
    turn_walk: OrbitWalk,
    /// By orbit class: the points of the tiles that it has made in the present orbit, in order.
    remembered: HashMap<usize, Vec<Dims<usize>>>,
    /// How many turns of the present unit are gone through for the riders alone, since they are done or
    /// not stored. It is [`UNIT_IS_WRITTEN`] if all are.
    idle_turns: usize,
}

impl Iterator for Tasks<'_> {
    type Item = Task;

    fn next(&mut self) -> Option<Task> {
        // Some moves give no task, such as beginning a step, or passing over a unit that is written.
        loop {
            let task = match self.phase {
                Phase::Finished => return None,
                Phase::BeforeUnit => self.begin_unit(),
                Phase::InUnit => match self.stack.pop() {
                    Some(frame) => self.resume_step(frame),
                    None if matches!(self.limit, Limit::Turn(_)) => return None,
                    None => self.end_unit(),
                },
            };
            if task.is_some() {
                return task;
            }
        }
    }
}

impl<'a> Tasks<'a> {
    /// The tasks of all of `stage`.
    pub fn new(stage: &'a Stage, known: &'a dyn Known) -> Self {
        Self {
            stage,
            known,
            may_be_zero: zeros::may_be_zero(&stage.terms),
            cursor: Cursor::new(stage),
            kept_tiles: vec![None; stage.terms.len()],
            stack: Vec::new(),
            phase: Phase::BeforeUnit,
            limit: Limit::None,
            unit_walk: OrbitWalk::default(),
            turn_walk: OrbitWalk::default(),
            remembered: HashMap::new(),
            idle_turns: 0,
        }
    }

    /// The tasks of a lane's portion: some `units`, which are numbered in the order that they run.
    pub fn of_units(stage: &'a Stage, known: &'a dyn Known, units: Range<usize>) -> Self {
        let mut tasks = Self { limit: Limit::Unit(units.end), ..Self::new(stage, known) };
        tasks.cursor.seek(tasks.outer_loops(), units.start);
        tasks
    }

    /// The tasks of a lane's slice: some `turns` of the sum of one `unit`. With `accumulate`, the first
    /// adds to a tile that the lane has already. Turns that an earlier run has done are only for the riders.
    pub fn of_turns(
        stage: &'a Stage,
        known: &'a dyn Known,
        unit: usize,
        turns: Range<usize>,
        accumulate: bool,
    ) -> Self {
        let limit = Limit::Turn(turns.end);
        let mut tasks = Self { limit, phase: Phase::InUnit, ..Self::new(stage, known) };
        tasks.cursor.seek(tasks.outer_loops(), unit);
        tasks.cursor.seek(tasks.loops_of(stage.result()), turns.start);
        tasks.begin_step(stage.result(), accumulate);
        tasks.idle_turns = tasks.turns_done();
        tasks
    }

    /// The loops over units.
    fn outer_loops(&self) -> &'a [Label] {
        &self.stage.placements[self.stage.result()].outer_loops
    }

    /// The loops of the step at `at`, over the labels that it reduces.
    fn loops_of(&self, at: usize) -> &'a [Label] {
        &self.stage.placements[at].loops
    }

    /// The box of the target that the present unit writes.
    pub fn unit_region(&self) -> Region {
        self.cursor.array_region(&self.stage.target_axes)
    }

    /// Begins the present unit, or passes over it if it is written or zero, or another stands for it.
    fn begin_unit(&mut self) -> Option<Task> {
        let result = self.stage.result();
        if !self.stage.unit_orbits.is_trivial() && self.unit_walk.mirrors.is_none() {
            return match self.unit_walk.arrive(
                &self.stage.unit_orbits,
                self.outer_loops(),
                &mut self.cursor,
            ) {
                Arrival::PassedOver => {
                    self.go_to_next_unit();
                    None
                }
                Arrival::NewOrbit => self.forget(),
                Arrival::SameOrbit => None,
            };
        }
        let turns_done = self.turns_done();
        let has_riders = !self.stage.riders.is_empty();
        if turns_done == UNIT_IS_WRITTEN && !has_riders {
            self.go_to_next_unit();
            return None;
        }
        // A stage's only unit is written even if it is zero.
        let may_skip = turns_done == 0 && !self.outer_loops().is_empty() && !has_riders;
        if may_skip && self.known.leaves_out_zeros() && self.is_zero(result) {
            return Some(self.skip_units());
        }

        self.phase = Phase::InUnit;
        self.begin_step(result, turns_done > 0);
        self.idle_turns = if has_riders { turns_done } else { 0 };
        if turns_done == 0 || turns_done == UNIT_IS_WRITTEN {
            return None;
        }
        self.cursor.seek(self.loops_of(result), turns_done - self.idle_turns);
        Some(Task::Restore { region: self.cursor.label_region(&self.stage.terms[result].labels) })
    }

    /// How many turns of the present unit's sum need no more work, or [`UNIT_IS_WRITTEN`].
    fn turns_done(&self) -> usize {
        let region = self.unit_region();
        if !self.stage.stores(&region) {
            return UNIT_IS_WRITTEN;
        }
        let turns_done = self.known.turns_done(&region);
        let is_written = |mirror: &Mirror| self.known.turns_done(&mirror.region) == UNIT_IS_WRITTEN;
        if turns_done == UNIT_IS_WRITTEN && !self.unit_mirrors().iter().all(is_written) {
            0
        } else {
            turns_done
        }
    }

    fn end_unit(&mut self) -> Option<Task> {
        let task = Task::Write { region: self.unit_region(), mirrors: self.unit_mirrors() };
        self.go_to_next_unit();
        (self.idle_turns != UNIT_IS_WRITTEN).then_some(task)
    }

    fn go_to_next_unit(&mut self) {
        self.phase = Phase::BeforeUnit;
        if !self.unit_walk.leave(self.outer_loops(), &mut self.cursor) {
            return;
        }
        let mut has_more = self.cursor.advance(self.outer_loops());
        if let Limit::Unit(end) = self.limit {
            has_more &= self.cursor.turns_before(self.outer_loops()) < end;
        }
        if !has_more {
            self.phase = Phase::Finished;
        }
    }

    fn begin_step(&mut self, term: usize, accumulate: bool) {
        let step = self.stage.terms[term].as_step();
        let is_sum = step.is_some_and(|step| step.reduction() == Some(Reduction::Sum));
        self.stack.push(Frame { term, inputs_asked: 0, accumulate, skips_zeros: is_sum });
    }

    /// Takes a step one move further. Its frame goes back on the stack unless its tile is complete.
    fn resume_step(&mut self, mut frame: Frame) -> Option<Task> {
        let is_result = frame.term == self.stage.result();
        if is_result && !self.stage.turn_orbits.is_trivial() && self.turn_walk.mirrors.is_none() {
            return self.go_to_next_point(frame);
        }
        let loops = self.loops_of(frame.term);
        let is_idle =
            is_result && self.idle_turns > 0 && self.cursor.turns_before(loops) < self.idle_turns;
        let begins_turn = frame.inputs_asked == 0;
        if begins_turn && !is_idle && self.takes_zero(frame.term) {
            let is_needless = frame.skips_zeros && self.can_skip_turn(frame);
            if is_needless && self.riders_add_zero(frame.term) {
                return Some(self.skip_turns(frame));
            }
            frame.skips_zeros = true;
        }

        let riders = if is_result { &self.stage.riders[..] } else { &[] };
        let inputs = if is_idle { &[] } else { self.stage.terms[frame.term].inputs() };
        let asked = frame.inputs_asked;
        if asked == riders.len() + inputs.len() {
            return self.end_turn(frame, is_idle);
        }
        self.stack.push(Frame { inputs_asked: asked + 1, ..frame });
        match riders.get(asked) {
            Some(rider) => self.begin_rider(rider.term),
            // What a sum starts from is in its tile after the first turn.
            None if frame.accumulate
                && self.stage.placements[inputs[asked - riders.len()]].owner.is_some() => {}
            None => return self.ask_for(inputs[asked - riders.len()]),
        }
        None
    }

    /// Takes the result's sum to its next point that is computed.
    fn go_to_next_point(&mut self, frame: Frame) -> Option<Task> {
        let loops = self.loops_of(frame.term);
        let arrival = self.turn_walk.arrive(&self.stage.turn_orbits, loops, &mut self.cursor);
        if arrival == Arrival::PassedOver {
            // The last turn of all is an orbit by itself, so this is not that one.
            self.cursor.advance(loops);
            if matches!(self.limit, Limit::Turn(end) if self.cursor.turns_before(loops) == end) {
                return None;
            }
        }
        self.stack.push(frame);
        if arrival == Arrival::NewOrbit { self.forget() } else { None }
    }

    /// Begins a rider, unless it has had the present tiles of the labels that it shares.
    fn begin_rider(&mut self, at: usize) {
        let rider = &self.stage.terms[at];
        let mut loops = self.outer_loops().iter().chain(self.loops_of(self.stage.result()));
        if loops.all(|label| {
            self.cursor.position(*label) == 0 || rider.nest_labels().any(|own| own == label)
        }) {
            self.begin_step(at, true);
        }
    }

    /// Sees to it that the present tile of the term at `at` gets into memory.
    fn ask_for(&mut self, at: usize) -> Option<Task> {
        let at = self.stage.placements[at].twin.unwrap_or(at);
        let term = &self.stage.terms[at];
        if self.stage.placements[at].stays() {
            let tile = Some(self.cursor.point(&term.labels));
            if self.kept_tiles[at] == tile {
                return None;
            }
            self.kept_tiles[at] = tile;
        }
        if let Some(task) = self.recall(at) {
            return Some(task);
        }
        let Some(load) = term.as_load() else {
            self.begin_step(at, false);
            return None;
        };
        let region = self.cursor.array_region(&load.axes);
        let has_moved_on = |label| self.cursor.position(label) > 0 && !term.labels.contains(&label);
        // Where turns are passed over, a box may be needed first in any of them.
        let is_repeat = self.stage.placements[at].passes > 1.0
            && !self.stage.passes_over_turns()
            && (0..self.stage.extents.len()).any(has_moved_on);
        Some(Task::Read { term: at, region, next_use: self.next_use(at), is_repeat })
    }

    /// Runs the present turn of a step whose inputs are ready, unless it is idle, and goes to its next.
    fn end_turn(&mut self, frame: Frame, is_idle: bool) -> Option<Task> {
        let Frame { term, .. } = frame;
        let is_result = term == self.stage.result();
        let loops = self.loops_of(term);
        let region = self.cursor.label_region(self.stage.terms[term].nest_labels());
        let mirrors = self.turn_walk.mirrors.as_ref().filter(|_| is_result).map_or(0, Vec::len);
        let goes_on = !is_result || self.turn_walk.leave(loops, &mut self.cursor);
        let turns = goes_on.then(|| self.cursor.turns_before(loops) + 1);
        let has_more = !goes_on || self.cursor.advance(loops);
        let ends_slice = is_result && matches!(self.limit, Limit::Turn(end) if turns == Some(end));
        if has_more && !ends_slice {
            self.stack.push(Frame { inputs_asked: 0, accumulate: true, ..frame });
        }
        let accumulate =
            frame.accumulate || self.stage.terms[term].starts_from_addend(&self.stage.placements);
        (!is_idle).then_some(Task::Run {
            term,
            region,
            accumulate,
            last: !has_more,
            turns,
            weight: 1 + mirrors,
        })
    }

    /// When the present tile of the load at `at` is next read, as a share of the stage.
    ///
    /// That is at the next turn of the innermost loop that it does not depend on and that has turns
    /// left. Inside that loop, those that it depends on are then where they are now, and the others
    /// are at their start.
    fn next_use(&self, at: usize) -> Option<f64> {
        if self.stage.placements[at].passes <= 1.0 {
            return None;
        }
        let depends_on = |label: &Label| self.stage.terms[at].labels.contains(label);
        let inner_loops = self.stack.iter().flat_map(|frame| self.loops_of(frame.term));
        let mut loops: Dims<Label> =
            self.outer_loops().iter().chain(inner_loops).copied().collect();
        // The tile is kept through the innermost loops that it does not depend on, and not read again.
        loops.truncate(loops.iter().rposition(depends_on)? + 1);
        let repeats = |label: &Label| !depends_on(label) && self.cursor.turns_left(*label) > 1;
        let repeating_depth = loops.iter().rposition(repeats)?;

        let mut time = 0.0;
        // The share of the stage that one turn of the loop at `depth` takes.
        let mut turn_share = 1.0;
        for (depth, &label) in loops.iter().enumerate() {
            turn_share /= self.stage.tile_count(label) as f64;
            let position = if depth == repeating_depth {
                self.cursor.position(label) + 1
            } else if depth < repeating_depth || depends_on(&label) {
                self.cursor.position(label)
            } else {
                0
            };
            time += turn_share * position as f64;
        }
        Some(time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::example;

    /// The example's tasks under these tiles, a line each.
    fn tasks_of(tiles: [usize; 3]) -> Vec<String> {
        let ranges = |region: &Region| {
            let range = |axis: usize| format!("{}..{}", region.start[axis], region.end(axis));
            (0..region.shape.len()).map(range).collect::<Vec<_>>().join(", ")
        };
        let describe = |task: Task| match &task {
            Task::Read { term, region, next_use, .. } => {
                let again = next_use.map(|time| format!(" again at {time}")).unwrap_or_default();
                format!("Read {} {}{again}", ["A", "B"][*term], ranges(region))
            }
            Task::Run { region, accumulate, last, .. } => {
                let verb = if *accumulate { "adds" } else { "begins" };
                format!("Run {} {verb}{}", ranges(region), if *last { ", last" } else { "" })
            }
            Task::Write { region, .. } => format!("Write {}", ranges(region)),
            _ => format!("{task:?}"),
        };
        Tasks::new(&example::product(tiles).stage, &()).map(describe).collect()
    }

    #[test]
    fn a_kept_tile_is_read_once_for_several_units() {
        let tasks = tasks_of(example::TILES);
        assert_eq!(tasks.len(), 26);
        let expected = [
            "Read A 0..500, 0..1000",
            "Read B 0..250, 0..1000 again at 0.5",
            "Run 0..500, 0..250, 0..1000 begins, last",
            "Write 0..500, 0..250",
            "Read B 250..500, 0..1000 again at 0.625",
            "Run 0..500, 250..500, 0..1000 begins, last",
            "Write 0..500, 250..500",
        ];
        assert_eq!(tasks[..expected.len()], expected);
    }

    #[test]
    fn a_tiled_sum_accumulates_within_one_unit() {
        let expected = [
            "Read A 0..1000, 0..500",
            "Read B 0..1000, 0..500",
            "Run 0..1000, 0..1000, 0..500 begins",
            "Read A 0..1000, 500..1000",
            "Read B 0..1000, 500..1000",
            "Run 0..1000, 0..1000, 500..1000 adds, last",
            "Write 0..1000, 0..1000",
        ];
        assert_eq!(tasks_of([1000, 1000, 500]), expected);
    }
}
