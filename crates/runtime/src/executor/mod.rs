//! Runs one stage, or one [lane](crate::lanes) of it.
//!
//! The planner's [`Tasks`] yields the stage's tasks in order, lazily. The executor keeps a *window* of
//! the next few, and repeats two things until none is left:
//!
//! 1. It fills the window. Each read that enters it is *announced* to [`Tiles`], which hands it to the
//!    I/O threads as soon as its term has a buffer free. That is how reading gets ahead.
//! 2. It takes the oldest task out of the window, and does it:
//!
//! | Task | What the executor does | Where |
//! |---|---|---|
//! | `Read` | Waits for the announced read, and makes it the term's present tile | `tiles` |
//! | `Run` | Runs a step on its inputs' present tiles, on all compute threads. Then frees them | `steps` |
//! | `Skip` | Counts the work as done, and clears the tile if nothing was added to it | `steps` |
//! | `Write` | Hands the result's tile to the I/O threads, and goes on without waiting | `writes` |
//! | `Recall`, `Forget` | Takes up a tile that was made earlier in the same orbit, or frees all such | `tiles` |
//! | `Restore` | Reads the partial sum that an interrupted run saved | `writes` |
//!
//! Tasks are done strictly in order, so the executor needs no graph of dependencies. It waits for a
//! read that has not arrived, for a write whose buffer it needs again, and at the end for all writes.
//! It never waits for memory, since the plan has counted every buffer. Now and then it stops to save
//! the partial sum of a long unit. A small lane has no I/O threads, and nor has a run whose source must
//! be read on the calling thread, as some of Python's must. The executor then does each transfer as it
//! starts it.

mod known;
mod steps;
mod traffic;
mod writes;

use std::collections::VecDeque;

use einstream_backend::{Scheduler, Team};
use einstream_plan::{Label, Stage, Task, Tasks, Term};
use einstream_store::Sink;
use einstream_tensor::{Dims, Link, Region, Result, ViewMut};

use crate::event::Events;
use crate::gauge::Gauges;
use crate::io::{Io, Ticket};
use crate::journal::Journal;
use crate::pool::Pool;
use crate::recovery::Recovered;
use crate::tiles::{Loads, StepTile, Tiles};
use crate::unit_set::UnitSet;
pub use known::KnownNow;
use steps::Turn;
pub use writes::FinishedTile;

/// How many tasks are drawn ahead, for each term: enough to reach every term's next read.
const WINDOW_PER_TERM: usize = 8;

/// What a stage writes to.
pub enum Target<'a> {
    /// An array in memory. Steps compute straight into it, so there is nothing to write.
    Memory(ViewMut<'a>),
    /// A file, to which each finished unit is written.
    Sink(&'a dyn Sink),
}

impl<'a> Target<'a> {
    /// The array, if it is in memory.
    pub fn into_memory(self) -> Option<ViewMut<'a>> {
        if let Self::Memory(array) = self { Some(array) } else { None }
    }

    /// Whether it reads as zero wherever nothing is written.
    fn starts_as_zeros(&self) -> bool {
        matches!(self, Self::Sink(sink) if sink.starts_as_zeros())
    }
}

/// What earlier runs did of a stage, and where this one notes its own work.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub recovered: &'a Recovered,
    pub journal: Option<&'a Journal<'a>>,
}

/// A stage, and what all its lanes share.
#[derive(Clone, Copy)]
pub struct StageRun<'a, 'observer> {
    pub stage: &'a Stage,
    pub loads: &'a Loads<'a>,
    pub gauges: &'a Gauges<'a>,
    pub history: History<'a>,
    pub scheduler: &'a Scheduler,
    pub events: &'a Events<'observer>,
    /// The number, among the plan's steps, of this stage's first.
    pub first_step: usize,
    /// The plan's I/O threads. They decide the parts that a unit is written in, and so its checksum.
    pub io_threads: usize,
}

/// What one executor has to itself.
pub struct Compute<'a> {
    pub team: &'a mut Team,
    pub workspace: &'a mut [u8],
    pub pool: &'a Pool,
    /// The number of its lane.
    pub lane: usize,
    /// Memory that counts against the budget but is outside that pool, for the timeline.
    pub outside_bytes: usize,
}

/// A stage in progress on one lane. What the I/O threads borrow lives for `'a`, and their queue for `'io`.
pub struct Executor<'a, 'io, 'observer> {
    run: StageRun<'a, 'observer>,
    stage: &'a Stage,
    events: &'a Events<'observer>,
    target: Target<'a>,
    /// By rider of the stage: its array.
    rider_targets: Vec<ViewMut<'io>>,
    compute: Compute<'io>,
    io: &'io Io<'a, 'io>,
    tiles: Tiles<'a, 'io>,
    /// The units that are being written, oldest first.
    writes: VecDeque<Ticket>,
    /// Whether an earlier run's partial sum is still to be taken up.
    awaits_restoring: bool,
    /// The units that turned out to be zero.
    zero_units: UnitSet,
    /// By term: its number among the plan's steps, if it is a step.
    step_numbers: Vec<Option<usize>>,
}

/// Runs a whole stage on one lane. Returns the units that are known to be zero, which later stages can
/// skip.
pub fn run<'a, 'io>(
    stage_run: StageRun<'a, '_>,
    target: Target<'a>,
    rider_targets: Vec<ViewMut<'io>>,
    compute: Compute<'io>,
    io: &'io Io<'a, 'io>,
) -> Result<UnitSet> {
    let known = KnownNow::of(&stage_run, target.starts_as_zeros());
    let mut executor = Executor::new(stage_run, target, rider_targets, compute, io);
    executor.start_riders()?;
    executor.perform_all(Tasks::new(stage_run.stage, &known))?;
    executor.await_writes(0)?;
    Ok(executor.zero_units)
}

impl<'a, 'io, 'observer> Executor<'a, 'io, 'observer> {
    pub fn new(
        run: StageRun<'a, 'observer>,
        target: Target<'a>,
        rider_targets: Vec<ViewMut<'io>>,
        compute: Compute<'io>,
        io: &'io Io<'a, 'io>,
    ) -> Self {
        let StageRun { stage, loads, history, events, .. } = run;
        let mut step_numbers = vec![None; stage.terms.len()];
        for (at, number) in stage.live_steps().zip(run.first_step..) {
            step_numbers[at] = Some(number);
        }
        Self {
            run,
            stage,
            events,
            target,
            rider_targets,
            tiles: Tiles::new(stage, loads, run.gauges, io, compute.pool),
            compute,
            io,
            writes: VecDeque::new(),
            awaits_restoring: history.recovered.partial.is_some(),
            zero_units: UnitSet::new(stage),
            step_numbers,
        }
    }

    /// Does `tasks` in order. The last writes may still be under way afterwards.
    pub fn perform_all(&mut self, mut tasks: Tasks<'_>) -> Result<()> {
        let mut window = VecDeque::new();
        let has_server = self
            .stage
            .terms
            .iter()
            .filter_map(|term| term.as_load())
            .any(|load| load.info.link.is_some());
        let per_term = if has_server { Link::MAX_IN_FLIGHT } else { WINDOW_PER_TERM };
        let window_len = per_term * self.stage.terms.len();
        loop {
            for task in tasks.by_ref().take(window_len - window.len()) {
                if let Task::Read { term, region, next_use, is_repeat } = &task {
                    self.tiles.announce(*term, region, *next_use, *is_repeat)?;
                }
                window.push_back(task);
            }
            let Some(task) = window.pop_front() else { return Ok(()) };
            self.perform(task)?;
        }
    }

    /// Does the tasks of a slice, which add to `sum` if there is one. Returns the sum, unless it has no turn yet.
    pub fn sum_slice(
        mut self,
        tasks: Tasks<'_>,
        sum: Option<StepTile>,
    ) -> Result<Option<StepTile>> {
        let result = self.stage.result();
        if let Some(sum) = sum {
            self.tiles.put(result, sum);
        }
        self.perform_all(tasks)?;
        Ok(self.tiles.take(result))
    }

    fn perform(&mut self, task: Task) -> Result<()> {
        match task {
            Task::Read { term, region, .. } => self.tiles.arrive(term, &region, self.events),
            Task::Run { term, region, accumulate, last, turns, weight } => {
                self.run_step(Turn { term, region: &region, accumulate, last }, weight)?;
                // Lanes that share a sum save it between rounds, and those that share units save none.
                if let Some(turns) = turns
                    && !last
                    && term == self.stage.result()
                    && self.stage.lanes.is_single()
                {
                    self.save_sum_if_due(&region, turns);
                }
                Ok(())
            }
            Task::Recall { term, number } => self.tiles.recall(term, number),
            Task::Forget => self.tiles.forget(),
            Task::Skip { term, region, clear, count } => self.skip(term, &region, clear, count),
            Task::Restore { region } => self.restore_sum(&region),
            Task::Write { region, mirrors } => {
                self.start_writing(&region, &mirrors);
                Ok(())
            }
        }
    }

    /// The number of the unit that `region`, a part of the result's nest, belongs to.
    fn unit_of(&self, region: &Region) -> usize {
        let mut corner = Region::default();
        for position in target_loops(self.stage) {
            corner.start.push(position.map_or(0, |position| region.start[position]));
            corner.shape.push(1);
        }
        self.zero_units.number_of(&corner)
    }
}

/// By axis of a stage's target: the loop of the result's nest that it follows.
fn target_loops(stage: &Stage) -> Dims<Option<usize>> {
    loops_of(&stage.terms[stage.result()], stage.target_axes.iter().copied()).collect()
}

/// For each of `axes`, given by its label: the position of that label's loop in the nest of `step`.
fn loops_of(
    step: &Term,
    axes: impl IntoIterator<Item = Option<Label>>,
) -> impl Iterator<Item = Option<usize>> {
    axes.into_iter().map(|axis| step.nest_labels().position(|&label| Some(label) == axis))
}
