//! Runs one stage. Tasks are drawn from the plan into a bounded window; reads start as soon as they
//! are in it, steps run in order once their inputs have arrived, and writes finish behind them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use einstream_backend::{self as backend, Resources, Scheduler, Team};
use einstream_plan::{ArrayId, Known, Label, Stage, Task, Tasks, Term};
use einstream_store::Sink;
use einstream_tensor::{
    Dims, Error, ErrorKind, Layout, Op, Operation, Program, Reduction, Region, Result, Scalar,
    View, ViewMut,
};
use smallvec::SmallVec;

use crate::Activity;
use crate::event::{Event, Events};
use crate::io::{Io, Ticket, Transfer};
use crate::journal::{self, Journal};
use crate::pool::Pool;
use crate::recovery::Recovered;
use crate::tile_map::TileMap;
use crate::tiles::{Loads, Tiles};

/// How many tasks are drawn ahead, for each term: enough to reach every term's next read.
const WINDOW_PER_TERM: usize = 8;

/// What a stage writes to.
pub enum Target<'a> {
    Memory(ViewMut<'a>),
    Sink(&'a dyn Sink),
}

/// What steps run on.
pub struct Compute<'a> {
    pub backend: &'a Scheduler,
    pub team: &'a mut Team,
    pub threads: usize,
    pub workspace: &'a mut [u8],
    /// The steps of earlier stages.
    pub steps_before: usize,
    /// Memory that counts against the budget, outside the pool.
    pub outside_bytes: usize,
}

struct Executor<'a, 'io, 'events> {
    stage: &'a Stage,
    tiles: Tiles<'a, 'io>,
    target: Target<'a>,
    compute: Compute<'io>,
    io: &'io Io<'a>,
    pool: &'io Pool,
    events: &'io Events<'events>,
    writes: VecDeque<Ticket>,
    history: History<'a>,
    awaits_restoring: bool,
    /// The time of the last task on the compute threads.
    last_seconds: f64,
    /// The units that are zero.
    zeros: TileMap,
    /// By term: its place among the plan's steps.
    step_numbers: Vec<Option<usize>>,
}

/// What earlier runs did of a stage, and where this one notes its own work.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub recovered: &'a Recovered,
    pub journal: Option<&'a Journal<'a>>,
}

struct Knowledge<'a> {
    loads: &'a Loads<'a>,
    recovered: &'a Recovered,
    leaves_out_zeros: bool,
}

impl Known for Knowledge<'_> {
    fn is_zero(&self, term: usize, region: &Region) -> bool {
        self.loads[term].as_ref().is_some_and(|source| source.is_zero(region))
    }

    fn leaves_out_zeros(&self) -> bool {
        self.leaves_out_zeros
    }

    fn turns_done(&self, region: &Region) -> usize {
        let Recovered { units, partial } = self.recovered;
        let unit = units.number(region);
        let partial = partial.filter(|record| record.unit == unit as u64);
        if units.contains(unit) {
            usize::MAX
        } else {
            partial.map_or(0, |record| record.turns as usize)
        }
    }
}

/// Runs `stage`. Returns the units that are known to be zero.
pub fn run<'a, 'io>(
    (stage, loads): (&'a Stage, &'a Loads<'a>),
    (target, history): (Target<'a>, History<'a>),
    compute: Compute<'io>,
    (io, pool, events): (&'io Io<'a>, &'io Pool, &'io Events<'_>),
) -> Result<TileMap> {
    let (tiles, writes, zeros) =
        (Tiles::new(stage, loads, io, pool), VecDeque::new(), TileMap::new(stage));
    // A temporary has to know which of its units are zero.
    let leaves_out_zeros = stage.target == ArrayId::Output
        && matches!(target, Target::Sink(sink) if sink.starts_as_zeros());
    let mut steps = compute.steps_before..;
    let step_numbers =
        stage.terms.iter().map(|term| term.as_step().and_then(|_| steps.next())).collect();
    let mut executor = Executor {
        step_numbers,
        stage,
        tiles,
        target,
        compute,
        io,
        pool,
        events,
        writes,
        history,
        zeros,
        last_seconds: 0.0,
        awaits_restoring: history.recovered.partial.is_some(),
    };
    let known = Knowledge { loads, recovered: history.recovered, leaves_out_zeros };
    let (mut tasks, mut window) = (Tasks::new(stage, &known), VecDeque::new());
    loop {
        for task in tasks.by_ref().take(WINDOW_PER_TERM * stage.terms.len() - window.len()) {
            if let Task::Read { term, region, next_use } = &task {
                executor.tiles.announce(*term, region, *next_use)?;
            }
            window.push_back(task);
        }
        match window.pop_front() {
            Some(Task::Read { term, region, .. }) => {
                executor.tiles.arrive(term, &region, events)?
            }
            Some(Task::Run { term, region, accumulate, last, turns }) => {
                executor.run_step(term, &region, accumulate, last)?;
                if !last && term + 1 == stage.terms.len() {
                    executor.save_sum(&region, turns);
                }
            }
            Some(Task::Skip { term, region, clear, count }) => {
                executor.skip(term, &region, clear)?;
                events.emit(Event::Skipped(count))?;
            }
            Some(Task::Restore { region }) => executor.restore(&region)?,
            Some(Task::Write { region }) => executor.write(&region),
            None => return executor.await_writes(0).map(|()| executor.zeros),
        }
    }
}

/// The loop of `term`'s nest that each of `axes` follows.
fn loops_of(
    term: &Term,
    axes: impl IntoIterator<Item = Option<Label>>,
) -> impl Iterator<Item = Option<usize>> {
    axes.into_iter()
        .map(|axis| term.labels.iter().chain(term.reduced()).position(|&label| Some(label) == axis))
}

impl<'a> Executor<'a, '_, '_> {
    fn run_step(&mut self, at: usize, region: &Region, accumulate: bool, last: bool) -> Result<()> {
        let term = &self.stage.terms[at];
        let step = term.as_step().expect("only steps are run");
        let work = points(region) * term.flops_per_point().max(1.0);
        // A tile that turned out to be zero spares a product only where the result stays the same.
        let is_idle = matches!(&step.operation, Operation::Product { left, right, .. } if left.as_input().and(right.as_input()).is_some())
            && !(last && term.finishes())
            && term.adds_zero(|input| self.tiles.is_zero(input))
            && step.inputs.iter().all(|&input| {
                self.tiles.is_zero(input)
                    || (self.tiles.encoding(input).is_none() && self.tiles.view(input).is_finite())
            });
        if is_idle {
            self.events.advance(work);
            if !accumulate {
                self.clear(at, region)?;
            }
        } else {
            self.compute(
                at,
                (&step.operation, &step.inputs),
                region,
                (accumulate, last),
                work / points(region),
            )?;
        }
        for &input in step.inputs.iter().filter(|&&input| !self.stage.placements[input].is_kept) {
            self.tiles.release(input)?;
        }
        self.events.emit(if is_idle {
            Event::Skipped(1)
        } else {
            let step = self.step_numbers[at].expect("only steps are run");
            let flops = points(region) * term.flops_per_point();
            Event::Computed { step, flops, seconds: self.last_seconds }
        })
    }

    fn skip(&mut self, at: usize, region: &Region, clear: bool) -> Result<()> {
        let term = &self.stage.terms[at];
        self.events.advance(points(region) * term.flops_per_point().max(1.0));
        let is_result = at + 1 == self.stage.terms.len();
        if clear && is_result && self.stage.target != ArrayId::Output {
            self.zeros.insert(self.unit_of(region));
        }
        // A unit that has no tile is not written.
        if clear
            && !(is_result && matches!(self.target, Target::Sink(sink) if sink.starts_as_zeros()))
        {
            self.clear(at, region)?;
        }
        Ok(())
    }

    /// Gives the term `at` a tile of zeros.
    fn clear(&mut self, at: usize, region: &Region) -> Result<()> {
        let (term, mut program) = (&self.stage.terms[at], Program::default());
        program.push(Op::Constant(Scalar::Int(0)), term.dtype.arithmetic());
        let kept = term.labels.len();
        let region = Region::new(&region.start[..kept], &region.shape[..kept]);
        let operation = Operation::Sweep { program, reduction: Reduction::Sum };
        self.compute(at, (&operation, &[]), &region, (false, true), 0.0)
    }

    /// The number of the unit that a part of the last step's nest belongs to.
    fn unit_of(&self, region: &Region) -> usize {
        let result = &self.stage.terms[self.stage.terms.len() - 1];
        let loops = loops_of(result, self.stage.target_axes.iter().copied());
        let (start, shape) = loops.map(|at| (at.map_or(0, |at| region.start[at]), 1)).unzip();
        self.zeros.number(&Region { start, shape })
    }

    /// Saves the result's partial sum, if much work would be lost without.
    fn save_sum(&self, region: &Region, turns: usize) {
        // The one that an earlier run saved stays until it is taken up.
        if let Some(journal) = self.history.journal.filter(|_| !self.awaits_restoring) {
            let bytes = self.tiles.view(self.stage.terms.len() - 1).bytes;
            if journal.is_sum_due(bytes.len()) {
                journal.save_sum(self.unit_of(region), turns, bytes);
            }
        }
    }

    fn restore(&mut self, region: &Region) -> Result<()> {
        let (result, History { recovered, journal }) = (self.stage.terms.len() - 1, self.history);
        self.await_writes(0)?;
        self.awaits_restoring = false;
        let mut buffer =
            self.pool.take(self.stage.placements[result].buffer_bytes, "a saved sum")?;
        if !journal
            .zip(recovered.partial)
            .is_some_and(|(journal, record)| journal.load_sum(&record, &mut buffer))
        {
            return Err(Error::new(
                ErrorKind::Io,
                "a saved sum changed while the run was resuming",
            ));
        }
        self.tiles.put(
            result,
            buffer,
            Layout::row_major(self.stage.terms[result].dtype, &region.shape),
        );
        Ok(())
    }

    /// Runs `operation` on `inputs` into the tile of the term `at`. Each point is `weight` of work.
    fn compute(
        &mut self,
        at: usize,
        (operation, inputs): (&Operation, &[usize]),
        region: &Region,
        (accumulate, last): (bool, bool),
        weight: f64,
    ) -> Result<()> {
        let Stage { terms, placements, target_axes, .. } = self.stage;
        let (term, is_result) = (&terms[at], at + 1 == terms.len());
        let mut own = self.tiles.take(at).filter(|_| accumulate);
        if own.is_none() && placements[at].buffers > 0 {
            if is_result {
                self.await_writes(placements[at].buffers - 1)?;
            }
            let layout = Layout::row_major(term.dtype, &region.shape[..term.labels.len()]);
            own = Some((self.pool.take(placements[at].buffer_bytes, "a step's tile")?, layout));
        }
        let output = match (&mut own, &mut self.target) {
            (Some((buffer, layout)), _) => ViewMut {
                layout: layout.along((0..term.labels.len()).map(Some), &region.shape),
                bytes: buffer,
            },
            (None, Target::Memory(view)) => {
                let loops: Dims<Option<usize>> =
                    loops_of(term, target_axes.iter().copied()).collect();
                let layout = view.layout.along(loops, &region.shape);
                ViewMut {
                    layout: Layout { offset: layout.position(&region.start), ..layout },
                    bytes: view.bytes,
                }
            }
            (None, Target::Sink(_)) => unreachable!("a result that is written has a buffer"),
        };
        let view = |&input: &usize| {
            let View { bytes, layout } = self.tiles.view(input);
            let layout = match terms[input].as_load() {
                Some(load) => {
                    layout.along(loops_of(term, load.axes.iter().copied()), &region.shape)
                }
                None => layout.along(
                    loops_of(term, terms[input].labels.iter().copied().map(Some)),
                    &region.shape,
                ),
            };
            View { bytes, layout }
        };
        let encodings: Dims<_> = inputs.iter().map(|&input| self.tiles.encoding(input)).collect();
        let inputs: SmallVec<[View<'_>; 2]> = inputs.iter().map(view).collect();
        let (Compute { backend, team, threads, workspace, outside_bytes, .. }, events) =
            (&mut self.compute, self.events);
        if let Some(timeline) = events.timeline {
            timeline.hold(self.pool.held_bytes() + *outside_bytes);
            team.start_timing();
        }
        let start = Instant::now();
        let resources = Resources {
            team,
            threads: *threads,
            workspace,
            watch: &|points| events.advance(points * weight),
        };
        backend.run(
            operation,
            backend::Task { inputs: &inputs, encodings: &encodings, output, accumulate, last },
            resources,
        );
        self.last_seconds = start.elapsed().as_secs_f64();
        if let Some(timeline) = events.timeline {
            let step = self.stage.summary(at, 0).map(|step| step.expr).unwrap_or_default();
            let helpers = team.stop_timing().into_iter().map(|time| time.as_secs_f64());
            for (thread, seconds) in [self.last_seconds].into_iter().chain(helpers).enumerate() {
                timeline.add((Activity::Compute, thread, &step), start, seconds);
            }
        }
        drop(inputs);
        if let Some((buffer, layout)) = own {
            self.tiles.put(at, buffer, layout);
        }
        events.check()
    }

    /// Hands the result's tile to the I/O threads.
    fn write(&mut self, region: &Region) {
        let result = self.stage.terms.len() - 1;
        let (&Target::Sink(sink), Some((buffer, layout))) = (&self.target, self.tiles.take(result))
        else {
            return;
        };
        let mut strides = Dims::from_elem(0, region.shape.len());
        for (stride, axis) in strides
            .iter_mut()
            .zip(loops_of(&self.stage.terms[result], self.stage.target_axes.iter().copied()))
        {
            *stride = axis.map_or(0, |axis| layout.strides[axis]);
        }
        let (buffer, layout) =
            (Arc::new(buffer), Layout { shape: region.shape.clone(), strides, ..layout });
        let (parts, journal, unit) =
            (self.io.parts(region, sink.info()), self.history.journal, self.zeros.number(region));
        // The unit's checksum so far, and the parts that are not written yet.
        let tally = Arc::new((AtomicU32::new(0), AtomicUsize::new(parts.len())));
        let transfers = parts.into_iter().enumerate().map(|(index, part)| {
            let (buffer, tally, layout) =
                (Arc::clone(&buffer), Arc::clone(&tally), layout.slice(&part.relative_to(region)));
            Box::new(move |workspace: &mut [u8]| {
                let data = View { bytes: &buffer, layout };
                let bytes = sink.write(&part, &data, workspace)?;
                if let Some(journal) = journal {
                    tally.0.fetch_add(journal::checksum(index, &data), SeqCst);
                    if tally.1.fetch_sub(1, SeqCst) == 1 {
                        journal.record(unit, tally.0.load(SeqCst))?;
                    }
                }
                Ok(bytes)
            }) as Transfer<'a>
        });
        let transfers: Vec<_> = transfers.collect();
        drop(buffer);
        self.writes.push_back(self.io.submit(Activity::Write, transfers));
    }

    /// Waits until at most `allowed` units are still being written.
    fn await_writes(&mut self, allowed: usize) -> Result<()> {
        while self.writes.len() > allowed
            && let Some(ticket) = self.writes.pop_front()
        {
            self.events.emit(Event::Wrote(ticket.wait(self.events)?))?;
        }
        Ok(())
    }
}

fn points(region: &Region) -> f64 {
    region.shape.iter().map(|&extent| extent as f64).product()
}
