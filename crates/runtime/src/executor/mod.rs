//! Runs one stage.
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
//! | `Restore` | Reads the partial sum that an interrupted run saved | `writes` |
//!
//! Tasks are done strictly in order, so the executor needs no graph of dependencies. It waits for a
//! read that has not arrived, for a write whose buffer it needs again, and at the end for all writes.
//! It never waits for memory, since the plan has counted every buffer. Now and then it stops to save
//! the partial sum of a long unit. And if a source must be read on the calling thread, as some of
//! Python's must, there are no I/O threads: the executor then does each transfer as it starts it.

mod known;
mod steps;
mod writes;

use std::collections::VecDeque;

use einstream_backend::{Scheduler, Team};
use einstream_plan::{Label, Stage, Task, Tasks, Term};
use einstream_store::Sink;
use einstream_tensor::{Dims, Region, Result, ViewMut};

use crate::event::Events;
use crate::io::{Io, Ticket};
use crate::journal::Journal;
use crate::pool::Pool;
use crate::recovery::Recovered;
use crate::tiles::{Loads, Tiles};
use crate::unit_set::UnitSet;
use known::KnownNow;
use steps::Turn;

/// How many tasks are drawn ahead, for each term: enough to reach every term's next read.
const WINDOW_PER_TERM: usize = 8;

/// What a stage writes to.
pub enum Target<'a> {
    /// An array in memory. Steps compute straight into it, so there is nothing to write.
    Memory(ViewMut<'a>),
    /// A file, to which each finished unit is written.
    Sink(&'a dyn Sink),
}

impl Target<'_> {
    /// Whether it reads as zero wherever nothing is written.
    fn starts_as_zeros(&self) -> bool {
        matches!(self, Self::Sink(sink) if sink.starts_as_zeros())
    }
}

/// What steps run on.
pub struct Compute<'a> {
    pub scheduler: &'a Scheduler,
    pub team: &'a mut Team,
    pub threads: usize,
    pub workspace: &'a mut [u8],
}

/// What earlier runs did of a stage, and where this one notes its own work.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub recovered: &'a Recovered,
    pub journal: Option<&'a Journal<'a>>,
}

/// A stage, and the things that it is run on.
pub struct StageRun<'a, 'observer> {
    pub stage: &'a Stage,
    pub loads: &'a Loads<'a>,
    pub target: Target<'a>,
    pub history: History<'a>,
    pub compute: Compute<'a>,
    pub pool: &'a Pool,
    pub events: &'a Events<'observer>,
    /// The number, among the plan's steps, of this stage's first.
    pub first_step: usize,
    /// Memory that counts against the budget but is outside the pool, for the timeline.
    pub outside_bytes: usize,
}

/// A stage in progress. What the I/O threads borrow lives for `'a`, and their queue for `'io`.
struct Executor<'a, 'io, 'observer> {
    stage: &'a Stage,
    target: Target<'a>,
    history: History<'a>,
    compute: Compute<'a>,
    pool: &'a Pool,
    events: &'a Events<'observer>,
    io: &'io Io<'a>,
    tiles: Tiles<'a, 'io>,
    /// The units that are being written, oldest first.
    writes: VecDeque<Ticket>,
    /// Whether an earlier run's partial sum is still to be taken up.
    awaits_restoring: bool,
    /// The units that turned out to be zero.
    zero_units: UnitSet,
    /// By term: its number among the plan's steps, if it is a step.
    step_numbers: Vec<Option<usize>>,
    outside_bytes: usize,
}

/// Runs a stage. Returns the units that are known to be zero, which later stages can skip.
pub fn run<'a>(stage_run: StageRun<'a, '_>, io: &Io<'a>) -> Result<UnitSet> {
    let stage = stage_run.stage;
    let known = KnownNow::of(&stage_run);
    let mut executor = Executor::new(stage_run, io);
    let mut tasks = Tasks::new(stage, &known);
    let mut window = VecDeque::new();
    let window_len = WINDOW_PER_TERM * stage.terms.len();
    loop {
        for task in tasks.by_ref().take(window_len - window.len()) {
            if let Task::Read { term, region, next_use } = &task {
                executor.tiles.announce(*term, region, *next_use)?;
            }
            window.push_back(task);
        }
        let Some(task) = window.pop_front() else { break };
        executor.perform(task)?;
    }
    executor.await_writes(0)?;
    Ok(executor.zero_units)
}

impl<'a, 'io, 'observer> Executor<'a, 'io, 'observer> {
    fn new(stage_run: StageRun<'a, 'observer>, io: &'io Io<'a>) -> Self {
        let StageRun { stage, loads, history, pool, .. } = stage_run;
        let mut numbers = stage_run.first_step..;
        let step_numbers =
            stage.terms.iter().map(|term| term.as_step().and_then(|_| numbers.next())).collect();
        Self {
            stage,
            target: stage_run.target,
            history,
            compute: stage_run.compute,
            pool,
            events: stage_run.events,
            io,
            tiles: Tiles::new(stage, loads, io, pool),
            writes: VecDeque::new(),
            awaits_restoring: history.recovered.partial.is_some(),
            zero_units: UnitSet::new(stage),
            step_numbers,
            outside_bytes: stage_run.outside_bytes,
        }
    }

    fn perform(&mut self, task: Task) -> Result<()> {
        match task {
            Task::Read { term, region, .. } => self.tiles.arrive(term, &region, self.events),
            Task::Run { term, region, accumulate, last, turns } => {
                self.run_step(Turn { term, region: &region, accumulate, last })?;
                if !last && term == self.stage.result() {
                    self.save_sum_if_due(&region, turns);
                }
                Ok(())
            }
            Task::Skip { term, region, clear, count } => self.skip(term, &region, clear, count),
            Task::Restore { region } => self.restore_sum(&region),
            Task::Write { region } => {
                self.start_writing(&region);
                Ok(())
            }
        }
    }

    /// By axis of the target: the loop of the result's nest that it follows.
    fn target_loops(&self) -> Dims<Option<usize>> {
        let result = &self.stage.terms[self.stage.result()];
        loops_of(result, self.stage.target_axes.iter().copied()).collect()
    }

    /// The number of the unit that `region`, a part of the result's nest, belongs to.
    fn unit_of(&self, region: &Region) -> usize {
        let mut corner = Region::default();
        for position in self.target_loops() {
            corner.start.push(position.map_or(0, |position| region.start[position]));
            corner.shape.push(1);
        }
        self.zero_units.number_of(&corner)
    }
}

/// For each of `axes`, given by its label: the position of that label's loop in the nest of `step`.
fn loops_of(
    step: &Term,
    axes: impl IntoIterator<Item = Option<Label>>,
) -> impl Iterator<Item = Option<usize>> {
    axes.into_iter().map(|axis| step.nest_labels().position(|&label| Some(label) == axis))
}
