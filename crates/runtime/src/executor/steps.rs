//! Running a step: from its inputs' tiles to a task for the kernels.
//!
//! The kernels want all arrays of a task as views along one loop nest. For `ik,kj->ij` that nest is
//! `i, j, k`. A's tile gets stride zero along `j`, B's along `i`, and the result's along `k`. No element
//! is copied for this.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use einstream_backend::work_log::{self, Mark};
use einstream_backend::{self as backend, Resources, Scheduler};
use einstream_plan::{ArrayId, Stage, Step, Term};
use einstream_tensor::{
    Arithmetic, ArrayInfo, Dims, Layout, Medium, Op, Operation, Program, Reduction, Region, Result,
    Scalar, View, ViewMut,
};
use smallvec::SmallVec;

use super::{Executor, Target, loops_of, traffic};
use crate::event::{Event, work_per_point};
use crate::io::{Cuts, parts};
use crate::tiles::{StepTile, Tiles};
use crate::timeline::{Activity, Timeline, Track};

/// One turn of a step's loops.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// The step's position in the stage.
    pub term: usize,
    /// The part of its loop nest.
    pub region: &'a Region,
    /// Whether an earlier turn began the step's tile.
    pub accumulate: bool,
    /// Whether this turn completes it.
    pub last: bool,
}

/// How a task went on the compute threads.
struct Computed {
    arithmetic: Arithmetic,
    seconds: f64,
    /// How many points of its nest it has computed.
    points: f64,
}

impl Executor<'_, '_, '_> {
    /// Runs one turn of a step, which counts `weight` times, and frees the tiles that it has used up.
    pub(super) fn run_step(&mut self, turn: Turn<'_>, weight: usize) -> Result<()> {
        let term = &self.stage.terms[turn.term];
        let step = &*step_as_run(self.stage, turn, weight);
        let event = if self.adds_nothing(term, step, turn.last) {
            self.events.advance(points(turn.region) * work_per_point(term));
            if !turn.accumulate {
                self.clear(turn.term, turn.region)?;
            }
            Event::Skipped(1)
        } else {
            let Computed { arithmetic, seconds, points } = if self.can_hand_over(turn, step) {
                self.hand_over(turn, step.inputs[0])?
            } else {
                self.compute(turn, step, work_per_point(term))?
            };
            Event::Computed {
                step: self.step_numbers[turn.term].expect("only steps are run"),
                flops: points * term.flops_per_point(),
                arithmetic,
                seconds,
            }
        };
        for &input in &step.inputs {
            if !self.stage.placements[input].stays() {
                self.tiles.release(input)?;
            }
        }
        if turn.last {
            self.tiles.remember(turn.term);
        }
        self.events.emit(event)
    }

    /// Whether a turn of a product can be left out because a tile that was read turned out to be zero.
    /// The file did not say so, or the planner's tasks would have skipped the turn already.
    ///
    /// The result must stay the same, and 0 × ∞ is NaN. So the other factor must be a tile as it is,
    /// with no program that could overflow, and hold only finite numbers.
    fn adds_nothing(&mut self, term: &Term, step: &Step, last: bool) -> bool {
        let Operation::Product { left, right, finish, .. } = &step.operation else { return false };
        let has_plain_factors = left.as_input().is_some() && right.as_input().is_some();
        let must_finish = last && finish.is_some();
        has_plain_factors
            && !must_finish
            && term.adds_zero(|input| self.tiles.is_zero(input))
            && step.inputs.iter().all(|&input| self.tiles.is_zero(input) || self.is_finite(input))
    }

    /// Whether a turn would only copy a tile that was read, as it lies, into the result's buffer. Every turn of a
    /// change of format or of chunks does.
    fn can_hand_over(&self, turn: Turn<'_>, step: &Step) -> bool {
        let Stage { terms, placements, .. } = self.stage;
        let (Operation::Sweep { program, .. }, &[input]) = (&step.operation, &step.inputs[..])
        else {
            return false;
        };
        let term = &terms[turn.term];
        let is_copy = turn.term == self.stage.result()
            && step.reduced.is_empty()
            && program.as_input().is_some()
            && self.stage.target_views.is_empty()
            && self.run.gauges.for_kernel(input).is_none();
        let has_like_buffers = placements[turn.term].buffers > 0
            && placements[turn.term].buffer_bytes == placements[input].buffer_bytes
            && !placements[input].stays();
        is_copy
            && has_like_buffers
            && self.tiles.is_last_use_of_buffer(input)
            && view_along(&self.tiles, input, terms, term, turn.region).layout
                == Layout::row_major(term.dtype, &turn.region.shape)
    }

    /// Makes the buffer of the load at `input` the result's tile, in place of a copy.
    fn hand_over(&mut self, turn: Turn<'_>, input: usize) -> Result<Computed> {
        let term = &self.stage.terms[turn.term];
        // The result holds no more buffers than it would have.
        self.await_writes(self.stage.placements[turn.term].buffers - 1)?;
        let StepTile { buffer, .. } = self.tiles.take(input).expect("the tile has a buffer");
        let layout = Layout::row_major(term.dtype, &turn.region.shape);
        self.tiles.put(turn.term, StepTile { buffer, layout });
        let points = points(turn.region);
        self.events.advance(points * work_per_point(term));
        self.events.check()?;
        Ok(Computed { arithmetic: Arithmetic::Plain, seconds: 0.0, points })
    }

    /// Whether the present tile of `term` is known to hold only finite numbers. All threads look.
    fn is_finite(&mut self, term: usize) -> bool {
        if self.tiles.encoding(term).is_some() {
            return false;
        }
        let tile = self.tiles.view(term);
        let threads = self.stage.lanes.threads;
        let info = ArrayInfo::strided(tile.layout.clone(), Medium::Memory);
        let parts = parts(&Region::whole(&info.shape), &info, threads, Cuts::Contiguous);
        let is_finite = AtomicBool::new(true);
        self.compute.team.par_for_each(threads, parts.iter(), |part| {
            is_finite.fetch_and(tile.slice(part).is_finite(), Relaxed);
        });
        is_finite.into_inner()
    }

    /// Accounts for `count` turns of the step `term` that are known to add nothing. With `clear`, they
    /// are all the turns of their tile, which is therefore zero.
    pub(super) fn skip(
        &mut self,
        term: usize,
        region: &Region,
        clear: bool,
        count: u64,
    ) -> Result<()> {
        self.events.advance(points(region) * work_per_point(&self.stage.terms[term]));
        if clear {
            let is_result = term == self.stage.result();
            if is_result && self.stage.target != ArrayId::Output {
                self.zero_units.insert(self.unit_of(region));
            }
            // A unit that gets no tile is not written, which is right if the target is zero anyway.
            if !(is_result && self.target.starts_as_zeros()) {
                self.clear(term, region)?;
            }
        }
        self.events.emit(Event::Skipped(count))
    }

    /// Gives the step `term` a tile of zeros, for the part `region` of its nest.
    fn clear(&mut self, term: usize, region: &Region) -> Result<()> {
        self.fill(term, region, Scalar::Int(0))
    }

    /// Fills each rider's array with what its reduction starts from.
    pub fn start_riders(&mut self) -> Result<()> {
        for rider in &self.stage.riders {
            let term = &self.stage.terms[rider.term];
            let shape: Dims<usize> =
                term.labels.iter().map(|&label| self.stage.extents[label]).collect();
            let reduction = term.as_step().and_then(Step::reduction).expect("a rider reduces");
            self.fill(rider.term, &Region::whole(&shape), reduction.identity(term.dtype))?;
        }
        Ok(())
    }

    /// Gives the step `term` a tile that is all `value`, for the part `region` of its nest.
    fn fill(&mut self, term: usize, region: &Region, value: Scalar) -> Result<()> {
        let Term { dtype, labels, .. } = &self.stage.terms[term];
        let mut program = Program::default();
        program.push(Op::Constant(value), dtype.arithmetic());
        let operation = Operation::Sweep { program, reduction: Reduction::Sum };
        let fill = Step { operation, inputs: Dims::new(), reduced: Dims::new() };
        let region = &Region::new(&region.start[..labels.len()], &region.shape[..labels.len()]);
        self.compute(Turn { term, region, accumulate: false, last: true }, &fill, 0.0)?;
        Ok(())
    }

    /// Runs `step` into the tile of the turn's term. Each point counts as `work_per_point` of progress.
    fn compute(&mut self, turn: Turn<'_>, step: &Step, work_per_point: f64) -> Result<Computed> {
        let Turn { region, accumulate, last, .. } = turn;
        let terms = &self.stage.terms;
        let term = &terms[turn.term];
        let is_result = self.owner_of(turn.term) == self.stage.result();
        let mut tile = self.tile_to_compute(turn)?;
        let rider = self.stage.riders.iter().position(|rider| rider.term == turn.term);
        let output = match (&mut tile, rider, &mut self.target) {
            (Some(StepTile { buffer, layout }), ..) => {
                let loops = (0..term.labels.len()).map(Some);
                ViewMut { bytes: buffer, layout: layout.along(loops, &region.shape) }
            }
            (None, Some(rider), _) => box_along(
                &mut self.rider_targets[rider],
                &self.stage.riders[rider].axes,
                term,
                region,
            ),
            (None, None, Target::Memory(array)) => {
                box_along(array, &self.stage.target_axes, term, region)
            }
            (None, None, Target::Sink(_)) => unreachable!("a result that is written has a buffer"),
        };
        let input_view = |&input: &usize| view_along(&self.tiles, input, terms, term, region);
        let inputs: SmallVec<[View<'_>; 2]> = step.inputs.iter().map(input_view).collect();
        let decoders: SmallVec<[_; 2]> =
            step.inputs.iter().map(|&input| self.tiles.decoder_of_codes(input)).collect();
        let encodings: Dims<_> = (step.inputs.iter().zip(&decoders))
            .map(|(&input, decoder)| decoder.as_deref().or(self.tiles.encoding(input)))
            .collect();
        let is_symmetric = self.stage.placements[turn.term].is_own_transpose;
        let task = backend::Task {
            inputs: &inputs,
            encodings: &encodings,
            output,
            accumulate,
            last,
            is_symmetric,
        };
        let bands = if is_result { self.stage.stored_bands(term, region) } else { None };

        if work_log::is_on() {
            work_log::mark(Mark::Traffic(traffic::bytes(self.stage, turn.term, step, &task)));
        }
        let events = self.events;
        if let Some(timeline) = events.timeline {
            timeline.hold(self.compute.pool.held_bytes() + self.compute.outside_bytes);
            self.compute.team.start_timing();
        }
        let resources = Resources {
            team: self.compute.team,
            threads: self.stage.lanes.threads,
            workspace: self.compute.workspace,
            watch: &|points| events.advance(points * work_per_point),
        };
        let start = Instant::now();
        let operands = step.inputs.iter().chain([&turn.term]);
        let gauges: Dims<_> = operands.map(|&term| self.run.gauges.for_kernel(term)).collect();
        let arithmetic = if gauges.iter().any(Option::is_some) {
            self.run.scheduler.run_gauged(&step.operation, task, &gauges, resources)
        } else if let Some(bands) = &bands {
            run_in_bands(self.run.scheduler, &step.operation, task, bands, resources)
        } else {
            self.run.scheduler.run(&step.operation, task, resources)
        };
        work_log::mark(Mark::TrafficEnd);
        let seconds = start.elapsed().as_secs_f64();
        drop(inputs);
        drop(encodings);
        drop(decoders);

        if let Some(timeline) = events.timeline {
            self.note_compute_spans(timeline, turn.term, start, seconds);
        }
        if let Some(tile) = tile {
            self.tiles.put(self.owner_of(turn.term), tile);
        }
        // A task that was asked to stop has left its output undefined.
        events.check()?;
        let points = bands.map_or(points(region), |bands| bands.iter().map(points).sum());
        Ok(Computed { arithmetic, seconds, points })
    }

    /// The step whose tile the step `term` is computed into.
    fn owner_of(&self, term: usize) -> usize {
        self.stage.placements[term].owner.unwrap_or(term)
    }

    /// The tile that a turn adds to, or else a new one. There is none for a result that is computed
    /// straight into a target in memory.
    fn tile_to_compute(&mut self, turn: Turn<'_>) -> Result<Option<StepTile>> {
        let term = &self.stage.terms[turn.term];
        let owner = self.owner_of(turn.term);
        let placement = &self.stage.placements[owner];
        // A tile that is not added to goes back to the pool here, before its successor is taken.
        let begun = self.tiles.take(owner).filter(|_| turn.accumulate);
        if begun.is_some() || placement.buffers == 0 {
            return Ok(begun);
        }
        if owner == self.stage.result() {
            // The result's other buffers may still be on their way to the file.
            self.await_writes(placement.buffers - 1)?;
        }
        Ok(Some(StepTile {
            buffer: self.compute.pool.take(placement.buffer_bytes, "a step's tile")?,
            layout: Layout::row_major(term.dtype, &turn.region.shape[..term.labels.len()]),
        }))
    }

    /// Notes how long each compute thread worked on a task that took this one `seconds`.
    fn note_compute_spans(
        &mut self,
        timeline: &Timeline,
        term: usize,
        start: Instant,
        seconds: f64,
    ) {
        let step = self.stage.summary(term, 0).map(|step| step.expr).unwrap_or_default();
        let others = self.compute.team.stop_timing().into_iter().map(|time| time.as_secs_f64());
        let first_thread = self.compute.lane * self.stage.lanes.threads;
        for (thread, seconds) in (first_thread..).zip([seconds].into_iter().chain(others)) {
            let track = Track { activity: Activity::Compute, thread, step: step.clone() };
            timeline.add(track, start, seconds);
        }
    }
}

/// The step of `turn` as the kernels get it: without the input that is in its tile already, if one is, with
/// what it sums taken `weight` times, and with a summary's indices counted from where the turn begins.
fn step_as_run<'s>(stage: &'s Stage, turn: Turn<'_>, weight: usize) -> Cow<'s, Step> {
    let at = turn.term;
    let mut step = Cow::Borrowed(stage.terms[at].as_step().expect("only steps are run"));
    if stage.terms[at].starts_from_addend(&stage.placements) {
        let Step { operation, inputs, .. } = step.to_mut();
        inputs.pop();
        if let Operation::Product { finish, .. } = operation {
            *finish = None;
        }
    }
    if stage.terms[at].summary().is_some()
        && let Operation::Summary { numbering, .. } = &mut step.to_mut().operation
    {
        *numbering = numbering.starting_at(&turn.region.start);
    }
    if weight > 1 && step.reduction() == Some(Reduction::Sum) {
        let (Operation::Sweep { program, .. }
        | Operation::Summary { program, .. }
        | Operation::Product { right: program, .. }) = &mut step.to_mut().operation;
        program.scale(Scalar::Int(weight as i64));
    }
    step
}

/// Runs those boxes of `task` that are `bands`.
fn run_in_bands(
    scheduler: &Scheduler,
    operation: &Operation,
    mut task: backend::Task<'_>,
    bands: &[Region],
    mut resources: Resources<'_>,
) -> Arithmetic {
    let mut arithmetic = Arithmetic::Plain;
    for band in bands {
        let inputs: SmallVec<[View<'_>; 2]> =
            task.inputs.iter().map(|input| input.slice(band)).collect();
        let output = task.output.slice(band);
        let part = backend::Task { inputs: &inputs, output, is_symmetric: false, ..task };
        arithmetic = arithmetic.joined(scheduler.run(operation, part, resources.reborrow()));
    }
    arithmetic
}

/// The box of `array`, which has these `axes`, that the part `region` of the nest of `step` goes to.
fn box_along<'v>(
    array: &'v mut ViewMut<'_>,
    axes: &[Option<usize>],
    step: &Term,
    region: &Region,
) -> ViewMut<'v> {
    let mut layout = array.layout.along(loops_of(step, axes.iter().copied()), &region.shape);
    layout.offset = layout.position(&region.start);
    ViewMut { bytes: array.bytes, layout }
}

/// The present tile of the term `input`, as a view along the part `region` of the nest of `step`.
fn view_along<'t>(
    tiles: &'t Tiles<'_, '_>,
    input: usize,
    terms: &[Term],
    step: &Term,
    region: &Region,
) -> View<'t> {
    let View { bytes, layout } = tiles.view(input);
    let layout = match terms[input].as_load() {
        // A load's tile has the axes of its array, and a step's has one for each of its labels.
        Some(load) => layout.along(loops_of(step, load.axes.iter().copied()), &region.shape),
        None => {
            let axes = terms[input].labels.iter().copied().map(Some);
            layout.along(loops_of(step, axes), &region.shape)
        }
    };
    View { bytes, layout }
}

/// As a float, since the part of a nest that is skipped may have more points than a `usize` counts.
fn points(region: &Region) -> f64 {
    region.shape.iter().map(|&extent| extent as f64).product()
}
