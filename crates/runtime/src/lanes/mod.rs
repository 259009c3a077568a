//! Runs a stage on several lanes: executors side by side, each with threads, a pool and workspaces of
//! its own. The planner's [`Lanes`](einstream_plan::Lanes) says how they share the stage.
//!
//! | File | Its job |
//! |---|---|
//! | this one | Sets the lanes up, and has them draw portions of the units |
//! | `sum` | Has them share the sum of each unit |
//! | `riders` | Gives each an array of its own for each rider, and joins those at the end |
//! | `numa` | Keeps each on one NUMA node |
//!
//! The members of the run's own team lead the lanes. Which thread leads which lane makes no difference
//! to the result, so one thread can also run them all in turn.

mod numa;
mod riders;
mod sum;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use einstream_backend::Team;
use einstream_backend::work_log::{self, Mark};
use einstream_plan::{ArrayId, Load, Sharing, Tasks, Term};
use einstream_store::Sink;
use einstream_tensor::{Error, Result, ViewMut};

use crate::event::Events;
use crate::executor::{Compute, Executor, KnownNow, StageRun, Target};
use crate::io::IoSetup;
use crate::pool::{Buffer, Pool};
use crate::tiles::StepTile;
pub use numa::memory_nodes;
use riders::RiderSums;

/// The lanes of a stage, and what they share.
struct LanesRun<'a, 'observer> {
    run: StageRun<'a, 'observer>,
    sink: &'a dyn Sink,
    /// Its members lead the lanes.
    leaders: &'a mut Team,
    lanes: Vec<Lane<'a>>,
    /// An equal number for each lane, and perhaps a few over.
    io_workspaces: &'a mut [Buffer],
    /// Whether a source must be read on the calling thread, which then does everything.
    needs_calling_thread: bool,
    /// Memory that counts against the budget but is outside a lane's pool, for the timeline.
    outside_bytes: usize,
}

/// What one lane keeps for the whole stage.
struct Lane<'a> {
    number: usize,
    team: Team,
    pool: Pool,
    workspace: &'a mut [u8],
    /// Its partial sum, if the lanes share a sum.
    sum: Option<StepTile>,
    riders: RiderSums,
}

/// Stops the other lanes if its own panics.
struct StopOnPanic<'a, 'observer>(&'a Events<'observer>);

impl Drop for StopOnPanic<'_, '_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.stop();
        }
    }
}

/// Runs a stage that has several lanes. They divide up what `compute` and `io` have.
pub fn run(
    run: StageRun<'_, '_>,
    sink: &dyn Sink,
    rider_targets: Vec<ViewMut<'_>>,
    compute: Compute<'_>,
    io: IoSetup<'_>,
) -> Result<()> {
    let Compute { team, workspace, pool, outside_bytes, .. } = compute;
    let count = run.stage.lanes.count;
    let mut lanes = Vec::with_capacity(count);
    for (number, workspace) in (0..count).zip(workspace.chunks_exact_mut(workspace.len() / count)) {
        let pool = pool.part(run.stage.lane_bytes)?;
        let riders = RiderSums::new(run.stage, &pool)?;
        lanes.push(Lane { number, team: team.sibling(), pool, workspace, sum: None, riders });
    }
    let mut lanes_run = LanesRun {
        run,
        sink,
        leaders: team,
        lanes,
        io_workspaces: io.workspaces,
        needs_calling_thread: !io.has_threads,
        outside_bytes: outside_bytes + pool.held_bytes() - run.stage.lane_bytes,
    };
    match run.stage.lanes.sharing {
        Sharing::Units => lanes_run.share_units()?,
        Sharing::Sum => lanes_run.share_sums()?,
    }
    lanes_run.join_riders(rider_targets);
    Ok(())
}

impl LanesRun<'_, '_> {
    fn share_units(&mut self) -> Result<()> {
        let stage = self.run.stage;
        let run = self.run;
        let units = stage.unit_count();
        let portions = stage.lanes.portion_count(units);
        let next_portion = AtomicUsize::new(0);
        self.on_each_lane(true, |mut executor, lane, _| {
            let known = KnownNow::of(&run, false);
            // What a lane adds up for the riders must not depend on which thread is quicker.
            let mut fixed_portions =
                (lane..).step_by(stage.lanes.count).take_while(|_| !stage.riders.is_empty());
            loop {
                let portion =
                    fixed_portions.next().unwrap_or_else(|| next_portion.fetch_add(1, Relaxed));
                if portion >= portions {
                    return executor.await_writes(0);
                }
                work_log::mark(Mark::Item);
                let units = stage.lanes.portion(units, portion);
                executor.perform_all(Tasks::of_units(stage, &known, units))?;
            }
        })
    }

    /// Calls `work` for all lanes at once, with a new executor, the lane's number and its partial sum.
    /// The first error stops the others. If this work `is_last`, each lane frees its tiles as it ends, while
    /// slower ones still run.
    fn on_each_lane(
        &mut self,
        is_last: bool,
        work: impl Fn(Executor<'_, '_, '_>, usize, &mut Option<StepTile>) -> Result<()> + Sync,
    ) -> Result<()> {
        let Self { run, sink, needs_calling_thread, outside_bytes, .. } = *self;
        let StageRun { stage, events, .. } = run;
        let transfers_each = stage.lanes.transfers_each(run.io_threads);
        let is_plain = |load: &Load| {
            load.packed.as_ref().unwrap_or(&load.info).layout.is_some()
                || matches!(load.array, ArrayId::Temporary(_))
        };
        let has_only_plain_reads = stage.terms.iter().filter_map(Term::as_load).all(is_plain);
        let first_error: OnceLock<Error> = OnceLock::new();
        let run_lane = |(lane, workspaces): (&mut Lane<'_>, &mut [Buffer])| {
            let Lane { number, team, pool, workspace, sum, riders } = lane;
            let _binding = numa::bind(*number, stage.lanes);
            let _on_panic = StopOnPanic(events);
            // The calling thread stays free to hear the observer while chunks are decoded, and runs no
            // function of the user's.
            let wants_threads = stage.lanes.reads_ahead()
                || (events.is_on_calling_thread() && !has_only_plain_reads);
            let io = IoSetup {
                workspaces,
                has_threads: wants_threads && !needs_calling_thread,
                timeline: events.timeline,
                first_track: *number * transfers_each,
                goes_on: &|| events.advance(0.0),
            };
            let outcome = io.run(|io| {
                let compute = Compute { team, workspace, pool, lane: *number, outside_bytes };
                let is_new = !std::mem::replace(&mut riders.is_begun, true);
                let mut executor =
                    Executor::new(run, Target::Sink(sink), riders.views(), compute, io);
                if is_new {
                    executor.start_riders()?;
                }
                work(executor, *number, sum)
            });
            if let Err(error) = outcome {
                _ = first_error.set(error);
                events.stop();
            }
            if is_last {
                pool.free_idle();
            }
        };
        let leaders = if needs_calling_thread { 1 } else { stage.lanes.count };
        let lanes = self.lanes.iter_mut().zip(self.io_workspaces.chunks_mut(transfers_each));
        events.set_lanes(leaders);
        self.leaders.par_for_each_watched(leaders, lanes, run_lane, &|| _ = events.advance(0.0));
        events.set_lanes(1);
        match first_error.into_inner() {
            Some(error) => Err(error),
            None => events.flush(),
        }
    }
}
