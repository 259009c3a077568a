//! Lanes that share the sum of each unit, a round at a time.
//!
//! The first lane's tile holds the sum so far. In a round it adds its own slice to that, while each other
//! lane begins a sum of its own. Those are then added to the first, in the order of the lanes.

use std::ops::Range;

use einstream_backend::{Resources, Task};
use einstream_plan::{Known, Tasks, UNIT_IS_WRITTEN};
use einstream_tensor::{Dims, Layout, Operation, Program, Region, Result, View, ViewMut};

use super::{Lane, LanesRun};
use crate::event::Event;
use crate::executor::{FinishedTile, KnownNow};
use crate::io::IoSetup;
use crate::tiles::StepTile;
use crate::timeline::Activity;
use crate::unit_set::UnitSet;

/// A thread adds up at least this many elements of the lanes' sums.
const MIN_STRETCH_LEN: usize = 1024;

impl LanesRun<'_, '_> {
    pub(super) fn share_sums(&mut self) -> Result<()> {
        let run = self.run;
        let stage = run.stage;
        let known = KnownNow::of(&run, false);
        let numbering = UnitSet::new(stage);
        let turns = stage.sum_turns();
        // The sum that an earlier run saved must stay until it is taken up.
        let mut awaits_restoring = run.history.recovered.partial.is_some();
        for unit in 0..stage.unit_count() {
            let region = Tasks::of_units(stage, &known, unit..unit + 1).unit_region();
            let number = numbering.number_of(&region);
            let turns_done = known.turns_done(&region);
            let is_written = turns_done == UNIT_IS_WRITTEN;
            if turns_done > 0 && !is_written {
                let shape = self.tile_shape(&region);
                self.lanes[0].sum = Some(run.saved_sum(&self.lanes[0].pool, &shape)?);
                awaits_restoring = false;
            }
            let rounds = (0..stage.lanes.round_count(turns)).map(|at| stage.lanes.round(turns, at));
            // The riders need every turn, done or not.
            for round in
                rounds.filter(|round| round.start >= turns_done || !stage.riders.is_empty())
            {
                self.run_round(unit, round.clone())?;
                if let (Some(journal), Some(sum)) = (run.history.journal, &self.lanes[0].sum)
                    && (turns_done..turns).contains(&round.end)
                    && !awaits_restoring
                    && journal.is_sum_due(sum.buffer.len())
                {
                    journal.save_sum(number, round.end, &sum.buffer);
                }
            }
            self.write(&region, number)?;
        }
        Ok(())
    }

    /// The shape, along the result's labels, of the tile that is `region` of the target.
    fn tile_shape(&self, region: &Region) -> Dims<usize> {
        let stage = self.run.stage;
        let extent = |&label| {
            let axis = stage.target_axes.iter().position(|&axis| axis == Some(label));
            region.shape[axis.expect("each label of the result is an axis of the target")]
        };
        stage.terms[stage.result()].labels.iter().map(extent).collect()
    }

    /// Adds the turns `round` of the sum of `unit` to the first lane's tile.
    fn run_round(&mut self, unit: usize, round: Range<usize>) -> Result<()> {
        let stage = self.run.stage;
        let known = &KnownNow::of(&self.run, false);
        let is_last = unit + 1 == stage.unit_count() && round.end == stage.sum_turns();
        let slices = stage.slices(round);
        self.on_each_lane(is_last, |executor, lane, sum| {
            let slice = slices[lane].clone();
            let tasks = Tasks::of_turns(stage, known, unit, slice, sum.is_some());
            *sum = executor.sum_slice(tasks, sum.take())?;
            Ok(())
        })?;
        let mut sums = self.lanes.iter_mut().filter_map(|lane| lane.sum.take());
        // All the turns may have been left out.
        let Some(mut total) = sums.next() else { return Ok(()) };
        let others: Vec<StepTile> = sums.collect();
        self.add_up(&mut total, &others);
        self.lanes[0].sum = Some(total);
        Ok(())
    }

    /// Joins each of `others` with `total`, in order. Each lane does one stretch of the elements.
    fn add_up(&mut self, total: &mut StepTile, others: &[StepTile]) {
        let stage = self.run.stage;
        let scheduler = self.run.scheduler;
        let step = stage.terms[stage.result()].as_step().expect("the result is a step");
        let dtype = total.layout.dtype;
        let reduction = step.reduction().expect("lanes share only what can be joined");
        let join = Operation::Sweep { program: Program::input(0, dtype), reduction };
        let len: usize = total.layout.shape.iter().product();
        let stretch_bytes = len.div_ceil(self.lanes.len()).max(MIN_STRETCH_LEN) * dtype.size();
        let stretches = total.buffer[..len * dtype.size()].chunks_mut(stretch_bytes);
        let join_stretch = |(lane, stretch): (&mut Lane<'_>, &mut [u8])| {
            let layout = Layout::row_major(dtype, &[stretch.len() / dtype.size()]);
            for other in others {
                let bytes = &other.buffer[lane.number * stretch_bytes..];
                let task = Task {
                    inputs: &[View { bytes, layout: layout.clone() }],
                    encodings: &[],
                    output: ViewMut { bytes: stretch, layout: layout.clone() },
                    accumulate: true,
                    last: false,
                    is_symmetric: false,
                };
                let Lane { team, workspace, .. } = lane;
                let threads = stage.lanes.threads;
                scheduler.run(
                    &join,
                    task,
                    Resources { team, threads, workspace, watch: &|_| true },
                );
            }
        };
        let threads = self.lanes.len();
        self.leaders.par_for_each(threads, self.lanes.iter_mut().zip(stretches), join_stretch);
    }

    /// Writes the complete sum to `region` of the target, as the unit `number`, with all I/O workspaces.
    fn write(&mut self, region: &Region, number: usize) -> Result<()> {
        let events = self.run.events;
        // There is none if the unit is written already, or is zero as the target is.
        let Some(tile) = self.lanes[0].sum.take() else { return Ok(()) };
        let transfers = self.run.unit_transfers(
            self.sink,
            region,
            number,
            &FinishedTile::new(self.run.stage, tile),
        );
        let threads = transfers.len().min(self.io_workspaces.len());
        let io = IoSetup {
            workspaces: &mut self.io_workspaces[..threads],
            has_threads: threads > 1 && !self.needs_calling_thread,
            timeline: events.timeline,
            first_track: 0,
            goes_on: &|| events.advance(0.0),
        };
        let bytes_written = io.run(|io| io.submit(Activity::Write, transfers).wait(events))?;
        events.emit(Event::Wrote(bytes_written))
    }
}
