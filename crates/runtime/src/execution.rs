//! Runs a whole plan: what all stages share, and the temporaries that pass between them.

use std::path::Path;

use einstream_backend::{Scheduler, Team};
use einstream_plan::{ArrayId, Plan, Stage};
use einstream_store::{Caller, Sink, Source, unpacked};
use einstream_tensor::{Result, ViewMut};

use crate::event::{Event, Events, Observer};
use crate::executor::{self, Compute, History, StageRun, Target};
use crate::gauge::{Gauges, Norms};
use crate::io::IoSetup;
use crate::journal::Journal;
use crate::lanes;
use crate::pool::{Buffer, Pool};
use crate::recovery::{Recovered, Recovery};
use crate::striped::StripedMemory;
use crate::teams::{is_crowd, with_team};
use crate::temporary::Temporary;
use crate::timeline::Timeline;
use crate::unit_set::UnitSet;

/// Where the result goes.
pub enum Output<'a> {
    /// Memory, into which it is computed directly.
    Memory(ViewMut<'a>),
    /// A sink, which the caller commits, and the journal of what is written to it.
    Sink(&'a dyn Sink, Option<&'a Journal<'a>>),
}

/// A plan, and the things that it is run on.
pub struct Execution<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// The graph's sources, by number.
    pub sources: &'a [&'a dyn Source],
    /// Where the result goes.
    pub output: Output<'a>,
    /// Where the side results go, by number.
    pub side_outputs: Vec<ViewMut<'a>>,
    /// What computes.
    pub scheduler: &'a Scheduler,
    /// What the budget has beyond the plan's peak. The kernels may prepare weights in it, which outlast the run.
    pub spare_bytes: usize,
    /// The most threads that any run of the job has. A small plan uses fewer.
    pub job_threads: usize,
    /// The folder for scratch files.
    pub scratch: &'a Path,
    /// Hears what happens, on the calling thread.
    pub observer: Observer<'a>,
    /// Where to note what each thread does.
    pub timeline: Option<&'a Timeline>,
    /// Where to note the norms of the sources and the output, if they are wanted.
    pub norms: Option<&'a mut Norms>,
}

/// Runs a plan to its end, or to its first error.
pub fn run(execution: Execution<'_>) -> Result<()> {
    let Execution {
        plan,
        sources,
        output,
        side_outputs,
        scheduler,
        mut spare_bytes,
        job_threads,
        scratch,
        observer,
        timeline,
        norms,
    } = execution;
    let events = Events::new(plan, observer, timeline);
    let pool = Pool::for_plan(plan.peak_bytes - plan.outside_bytes);
    let workspace = pool.take_workspace(plan.workspace_bytes, job_threads, &mut spare_bytes)?;
    let _window = pool.reserve(plan.window_bytes, "requests in flight")?;
    let mut io_workspaces = Vec::with_capacity(plan.io_threads);
    for _ in 0..plan.io_threads {
        io_workspaces.push(pool.take(plan.io_workspace_bytes, "reading and writing")?);
    }
    let mut run = PlanRun {
        plan,
        sources,
        output,
        side_outputs,
        scheduler,
        scratch,
        events,
        pool,
        workspace,
        io_workspaces,
        temporaries: plan.temporaries.iter().map(|_| None).collect(),
        steps_done: 0,
        norms,
    };
    let stages = |team: &mut Team| {
        team.block_sizes = plan.block_sizes;
        team.spare_bytes = spare_bytes;
        team.is_crowded = is_crowd(plan.threads);
        run.all_stages(team)
    };
    if plan.window_bytes == 0 {
        with_team(stages)?;
    } else {
        Caller::current()
            .with_window(plan.window_bytes, plan.io_threads)
            .enter(|| with_team(stages))?;
    }
    // A file is about to be replaced, so a request to stop that came since the last pulse must be heard.
    if matches!(run.output, Output::Sink { .. }) {
        run.events.tell_progress();
    }
    run.events.emit(Event::PeakMemory(run.pool.peak_bytes() + plan.outside_bytes))
}

/// A run of a plan, between its stages.
struct PlanRun<'a> {
    plan: &'a Plan,
    sources: &'a [&'a dyn Source],
    output: Output<'a>,
    side_outputs: Vec<ViewMut<'a>>,
    scheduler: &'a Scheduler,
    scratch: &'a Path,
    events: Events<'a>,
    pool: Pool,
    /// One for each I/O thread, to decode and encode chunks in.
    io_workspaces: Vec<Buffer>,
    /// By number: those that are written, and that a stage will still read.
    temporaries: Vec<Option<Temporary>>,
    /// How many of the plan's steps belong to the stages that are done.
    steps_done: usize,
    norms: Option<&'a mut Norms>,
    /// For the kernels' packed blocks. It is the last field, and so the last buffer to be dropped.
    workspace: Buffer,
}

impl<'a> PlanRun<'a> {
    fn all_stages(&mut self, team: &mut Team) -> Result<()> {
        let Some(output_stage) = self.plan.output_stage() else { return Ok(()) };
        // Only that stage writes something that outlives a run, so only it can be resumed.
        let recovered = self.recover(output_stage)?;
        if recovered.is_complete() && self.side_outputs.is_empty() {
            return Ok(());
        }
        for (number, stage) in self.plan.stages.iter().enumerate() {
            let history = if stage.target == ArrayId::Output {
                History { recovered: &recovered, journal: self.journal() }
            } else {
                History { recovered: &Recovered::nothing(stage), journal: None }
            };
            self.stage(stage, history, team)?;
            self.free_temporaries_after(number);
        }
        Ok(())
    }

    fn journal(&self) -> Option<&'a Journal<'a>> {
        match self.output {
            // Only the I/O threads' writes are recorded.
            Output::Sink(_, journal) if self.plan.io_threads > 0 => journal,
            _ => None,
        }
    }

    /// What earlier runs have done of the output's stage.
    fn recover(&mut self, stage: &Stage) -> Result<Recovered> {
        let (Output::Sink(sink, _), Some(journal)) = (&self.output, self.journal()) else {
            return Ok(Recovered::nothing(stage));
        };
        if journal.is_empty() {
            return Ok(Recovered::nothing(stage));
        }
        Recovery {
            stage,
            journal,
            sink: &unpacked(*sink, &stage.target_views),
            io_threads: self.plan.io_threads,
            io_workspace: &mut self.io_workspaces[0],
            events: &self.events,
        }
        .check(&self.pool)
    }

    fn stage(&mut self, stage: &Stage, history: History<'_>, team: &mut Team) -> Result<()> {
        let mut new_temporaries = Vec::new();
        for array in stage.written_arrays() {
            if let ArrayId::Temporary(number) = array {
                let info = &self.plan.temporaries[number].info;
                new_temporaries.push((number, Temporary::create(info, &self.pool, self.scratch)?));
            }
        }
        let zero_units = self.run_stage(stage, &mut new_temporaries, history, team)?;
        for (number, temporary) in new_temporaries {
            self.temporaries[number] = Some(temporary);
        }
        if let ArrayId::Temporary(number) = stage.target
            && let Some(temporary) = &mut self.temporaries[number]
            && stage.target_views.is_empty()
        {
            temporary.zero_units = Some(zero_units);
        }
        Ok(())
    }

    /// Runs a stage, whose `new_temporaries` come with their numbers. Returns its units that are zero.
    fn run_stage(
        &mut self,
        stage: &Stage,
        new_temporaries: &mut [(usize, Temporary)],
        history: History<'_>,
        team: &mut Team,
    ) -> Result<UnitSet> {
        let mut targets = targets(stage, new_temporaries, &mut self.output, &mut self.side_outputs);
        let target = targets.pop().expect("a stage has a target");
        let rider_targets = targets.into_iter().filter_map(Target::into_memory).collect();
        // A result that has buffers is written from them, to an array in memory too.
        let striped;
        let target = match target {
            Target::Memory(array) if stage.placements[stage.result()].buffers > 0 => {
                striped = StripedMemory::new(array);
                Target::Sink(&striped)
            }
            other => other,
        };
        let unpacked_sink;
        let target = match target {
            Target::Sink(sink) if !stage.target_views.is_empty() => {
                unpacked_sink = unpacked(sink, &stage.target_views);
                Target::Sink(&unpacked_sink)
            }
            other => other,
        };

        let array = |id: ArrayId| match id {
            ArrayId::Source(number) => self.sources[number],
            ArrayId::Temporary(number) => {
                self.temporaries[number].as_ref().expect("an earlier stage wrote it")
            }
            ArrayId::Output | ArrayId::SideOutput(_) => unreachable!("an output is never read"),
        };
        let mut loads = Vec::with_capacity(stage.terms.len());
        for term in &stage.terms {
            let load = term.as_load();
            loads.push(load.map(|load| einstream_store::view(array(load.array), &load.views)));
        }

        let gauges = match &self.norms {
            Some(norms) => Gauges::new(stage, self.sources, self.scheduler, norms),
            None => Gauges::default(),
        };
        let stage_run = StageRun {
            stage,
            gauges: &gauges,
            loads: &loads,
            history,
            scheduler: self.scheduler,
            events: &self.events,
            first_step: self.steps_done,
            io_threads: self.plan.io_threads,
        };
        for _ in 0..stage.lanes.extra_workspaces(self.plan.io_threads) {
            self.io_workspaces
                .push(self.pool.take(self.plan.io_workspace_bytes, "a lane's reads")?);
        }
        let io = IoSetup {
            workspaces: &mut self.io_workspaces,
            has_threads: !self.sources.iter().any(|source| source.needs_calling_thread()),
            timeline: self.events.timeline,
            first_track: 0,
            goes_on: &|| self.events.advance(0.0),
        };
        let compute = Compute {
            team,
            workspace: &mut self.workspace,
            pool: &self.pool,
            lane: 0,
            outside_bytes: self.plan.outside_bytes,
        };
        let zero_units = if stage.lanes.is_single() {
            io.run(|io| executor::run(stage_run, target, rider_targets, compute, io))?
        } else {
            let Target::Sink(sink) = target else { unreachable!("lanes compute into buffers") };
            lanes::run(stage_run, sink, rider_targets, compute, io)?;
            UnitSet::new(stage)
        };
        self.io_workspaces.truncate(self.plan.io_threads);
        drop(loads);
        if let Some(norms) = &mut self.norms {
            gauges.note(stage, norms);
        }

        self.steps_done += stage.live_steps().count();
        Ok(zero_units)
    }

    /// Frees the temporaries that the stage `number` was the last to use. Only its own arrays are
    /// looked at, since a plan may have thousands of stages and as many temporaries.
    fn free_temporaries_after(&mut self, number: usize) {
        let stage = &self.plan.stages[number];
        let loads = stage.terms.iter().filter_map(|term| term.as_load());
        for array in loads.map(|load| load.array).chain(stage.written_arrays()) {
            if let ArrayId::Temporary(temporary) = array
                && self.plan.temporaries[temporary].last_use <= number
            {
                self.temporaries[temporary] = None;
            }
        }
    }
}

/// The arrays that `stage` writes: the riders', and then its own.
fn targets<'t>(
    stage: &Stage,
    new_temporaries: &'t mut [(usize, Temporary)],
    output: &'t mut Output<'_>,
    side_outputs: &'t mut [ViewMut<'_>],
) -> Vec<Target<'t>> {
    let in_memory = |view: &'t mut ViewMut<'_>| Target::Memory(view.reborrow());
    let mut offered = vec![(
        ArrayId::Output,
        match output {
            Output::Memory(view) => in_memory(view),
            Output::Sink(sink, _) => Target::Sink(*sink),
        },
    )];
    offered.extend((0..).map(ArrayId::SideOutput).zip(side_outputs.iter_mut().map(in_memory)));
    offered.extend(
        new_temporaries
            .iter_mut()
            .map(|(number, temporary)| (ArrayId::Temporary(*number), temporary.target())),
    );
    let take = |array| {
        let at = offered
            .iter()
            .position(|(id, _)| *id == array)
            .expect("each array that is written is on offer");
        offered.swap_remove(at).1
    };
    stage.written_arrays().map(take).collect()
}
