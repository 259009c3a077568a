//! Runs one stage. Tasks are drawn from the plan into a bounded window; reads start as soon as they
//! are in it, steps run in order once their inputs have arrived, and writes finish behind them.

use std::collections::VecDeque;
use std::sync::Arc;

use einstream_backend::{self as backend, Backend, Resources, Team};
use einstream_plan::{Label, Stage, Task, Tasks, Term};
use einstream_store::Sink;
use einstream_tensor::{
    Dims, Layout, Op, Operation, Program, Reduction, Region, Result, Scalar, View, ViewMut,
};
use smallvec::SmallVec;

use crate::event::{Event, Events};
use crate::io::{Io, Ticket, Transfer};
use crate::pool::Pool;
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
    pub backend: &'a dyn Backend,
    pub team: &'a mut Team,
    pub threads: usize,
    pub workspace: &'a mut [u8],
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
}

pub fn run<'a, 'io>(
    stage: &'a Stage,
    loads: &'a Loads<'a>,
    target: Target<'a>,
    compute: Compute<'io>,
    (io, pool, events): (&'io Io<'a>, &'io Pool, &'io Events<'_>),
) -> Result<()> {
    let tiles = Tiles::new(stage, loads, io, pool);
    let mut executor =
        Executor { stage, tiles, target, compute, io, pool, events, writes: VecDeque::new() };
    let is_zero = |term: usize, region: &Region| {
        loads[term].as_ref().is_some_and(|source| source.is_zero(region))
    };
    let (mut tasks, mut window) = (Tasks::new(stage, &is_zero), VecDeque::new());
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
            Some(Task::Run { term, region, accumulate, last }) => {
                executor.run_step(term, &region, accumulate, last)?
            }
            Some(Task::Skip { term, region, clear }) => executor.skip(term, &region, clear)?,
            Some(Task::Write { region }) => executor.write(&region),
            None => return executor.await_writes(0),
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
        self.compute(
            at,
            (&step.operation, &step.inputs),
            region,
            (accumulate, last),
            term.flops_per_point().max(1.0),
        )?;
        for &input in step.inputs.iter().filter(|&&input| !self.stage.placements[input].is_kept) {
            self.tiles.release(input)?;
        }
        self.events.emit(Event::Computed(points(region) * term.flops_per_point()))
    }

    fn skip(&mut self, at: usize, region: &Region, clear: bool) -> Result<()> {
        let term = &self.stage.terms[at];
        self.events.advance(points(region) * term.flops_per_point().max(1.0));
        // A unit that has no tile is not written.
        let is_result = at + 1 == self.stage.terms.len();
        if clear
            && !(is_result && matches!(self.target, Target::Sink(sink) if sink.starts_as_zeros()))
        {
            let mut program = Program::default();
            program.push(Op::Constant(Scalar::Int(0)), term.dtype.arithmetic());
            let kept = term.labels.len();
            let region = Region::new(&region.start[..kept], &region.shape[..kept]);
            self.compute(
                at,
                (&Operation::Sweep { program, reduction: Reduction::Sum }, &[]),
                &region,
                (false, true),
                0.0,
            )?;
        }
        self.events.emit(Event::Skipped)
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
        let inputs: SmallVec<[View<'_>; 2]> = inputs.iter().map(view).collect();
        let (Compute { backend, team, threads, workspace }, events) =
            (&mut self.compute, self.events);
        let resources = Resources {
            team,
            threads: *threads,
            workspace,
            watch: &|points| events.advance(points * weight),
        };
        backend.run(
            operation,
            backend::Task { inputs: &inputs, output, accumulate, last },
            resources,
        )?;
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
        let transfers: Vec<Transfer<'a>> = (self.io.parts(region, sink.info()).into_iter())
            .map(|part| {
                let (buffer, layout) =
                    (Arc::clone(&buffer), layout.slice(&part.relative_to(region)));
                Box::new(move |workspace: &mut [u8]| {
                    sink.write(&part, &View { bytes: &buffer, layout }, workspace)
                }) as _
            })
            .collect();
        self.writes.push_back(self.io.submit(transfers));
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
