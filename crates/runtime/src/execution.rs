//! Runs a whole plan: what all stages share, and the temporaries that pass between them.

use std::path::Path;

use einstream_backend::{Scheduler, Team};
use einstream_plan::{ArrayId, Plan, Stage};
use einstream_store::{Sink, Source};
use einstream_tensor::{Result, ViewMut};

use crate::event::{Event, Events, Observer};
use crate::executor::{self, Compute, History, StageRun, Target};
use crate::gauge::{Gauges, Norms};
use crate::io::IoSetup;
use crate::journal::Journal;
use crate::lanes;
use crate::pool::{Buffer, Pool};
use crate::recovery::{Recovered, Recovery};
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
    /// What computes.
    pub scheduler: &'a Scheduler,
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
    let Execution { plan, sources, output, scheduler, scratch, observer, timeline, norms } =
        execution;
    let events = Events::new(plan, observer, timeline);
    let pool = Pool::for_plan(plan.peak_bytes - plan.outside_bytes);
    let workspace = pool.take_workspace(plan.workspace_bytes, plan.threads)?;
    let mut io_workspaces = Vec::with_capacity(plan.io_threads);
    for _ in 0..plan.io_threads {
        io_workspaces.push(pool.take(plan.io_workspace_bytes, "reading and writing")?);
    }
    let mut run = PlanRun {
        plan,
        sources,
        output,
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
    with_team(|team| {
        team.block_sizes = plan.block_sizes;
        team.is_crowded = is_crowd(plan.threads);
        run.all_stages(team)
    })?;
    run.events.emit(Event::PeakMemory(run.pool.peak_bytes() + plan.outside_bytes))
}

/// A run of a plan, between its stages.
struct PlanRun<'a> {
    plan: &'a Plan,
    sources: &'a [&'a dyn Source],
    output: Output<'a>,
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
        let Some((last, earlier)) = self.plan.stages.split_last() else { return Ok(()) };
        // Only the last stage writes something that outlives a run, so only it can be resumed.
        let recovered = self.recover(last)?;
        if recovered.is_complete() {
            return Ok(());
        }
        for (number, stage) in earlier.iter().enumerate() {
            let history = History { recovered: &Recovered::nothing(stage), journal: None };
            self.stage(stage, history, team)?;
            self.free_temporaries_after(number);
        }
        let history = History { recovered: &recovered, journal: self.journal() };
        self.stage(last, history, team)
    }

    fn journal(&self) -> Option<&'a Journal<'a>> {
        match self.output {
            // Only the I/O threads' writes are recorded.
            Output::Sink(_, journal) if self.plan.io_threads > 0 => journal,
            _ => None,
        }
    }

    /// What earlier runs have done of the last stage.
    fn recover(&mut self, stage: &Stage) -> Result<Recovered> {
        let (Output::Sink(sink, _), Some(journal)) = (&self.output, self.journal()) else {
            return Ok(Recovered::nothing(stage));
        };
        if journal.is_empty() {
            return Ok(Recovered::nothing(stage));
        }
        let recovery = Recovery {
            stage,
            journal,
            sink: *sink,
            io_threads: self.plan.io_threads,
            io_workspace: &mut self.io_workspaces[0],
            events: &self.events,
        };
        recovery.check(&self.pool)
    }

    fn stage(&mut self, stage: &Stage, history: History<'_>, team: &mut Team) -> Result<()> {
        let mut temporary = None;
        let target = match (stage.target, &mut self.output) {
            (ArrayId::Temporary(number), _) => {
                let info = &self.plan.temporaries[number].info;
                temporary.insert(Temporary::create(info, &self.pool, self.scratch)?).target()
            }
            (_, Output::Memory(view)) => {
                Target::Memory(ViewMut { bytes: view.bytes, layout: view.layout.clone() })
            }
            (_, Output::Sink(sink, _)) => Target::Sink(*sink),
        };

        let array = |id: ArrayId| match id {
            ArrayId::Source(number) => self.sources[number],
            ArrayId::Temporary(number) => {
                self.temporaries[number].as_ref().expect("an earlier stage wrote it")
            }
            ArrayId::Output => unreachable!("the output is never read"),
        };
        let mut loads = Vec::with_capacity(stage.terms.len());
        for term in &stage.terms {
            let load = term.as_load();
            loads.push(load.map(|load| einstream_store::view(array(load.array), &load.views)));
        }

        let gauges = match self.norms {
            Some(_) => Gauges::new(stage, self.sources, self.scheduler),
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
            io.run(|io| executor::run(stage_run, target, compute, io))?
        } else {
            lanes::run(stage_run, target, compute, io)?;
            UnitSet::new(stage)
        };
        self.io_workspaces.truncate(self.plan.io_threads);
        drop(loads);
        if let Some(norms) = &mut self.norms {
            gauges.note(stage, norms);
        }

        self.steps_done += stage.terms.iter().filter(|term| term.as_step().is_some()).count();
        if let (ArrayId::Temporary(number), Some(mut temporary)) = (stage.target, temporary) {
            temporary.zero_units = Some(zero_units);
            self.temporaries[number] = Some(temporary);
        }
        Ok(())
    }

    /// Frees the temporaries that the stage `number` was the last to use. Only its own arrays are
    /// looked at, since a plan may have thousands of stages and as many temporaries.
    fn free_temporaries_after(&mut self, number: usize) {
        let stage = &self.plan.stages[number];
        let loads = stage.terms.iter().filter_map(|term| term.as_load());
        for array in loads.map(|load| load.array).chain([stage.target]) {
            if let ArrayId::Temporary(temporary) = array
                && self.plan.temporaries[temporary].last_use <= number
            {
                self.temporaries[temporary] = None;
            }
        }
    }
}
