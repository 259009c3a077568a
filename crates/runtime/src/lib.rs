//! Runs a plan within its memory: I/O threads read ahead and write behind while the compute
//! threads work.

mod event;
mod executor;
mod io;
mod journal;
mod pass;
mod pool;
mod recovery;
mod registry;
mod teams;
mod temporary;
mod tile_map;
mod tiles;
mod timeline;

use std::path::Path;

use einstream_backend::{Scheduler, Team};
use einstream_plan::{ArrayId, Plan};
use einstream_store::{Sink, Source};
use einstream_tensor::{Result, ViewMut};

pub use event::{Event, Observer};
pub use journal::Journal;
pub use pass::{ComputeBox, Elements, Pass, Slab};
pub use pool::{Buffer, Pool, Reservation};
pub use teams::with_team; // SHIM: callers use `Pass`.
pub use timeline::{Activity, Recording, Timeline, Track};

use event::Events;
use executor::{Compute, History, Target};
use recovery::Recovered;
use temporary::Temporary;

/// Where the result goes.
pub enum Output<'a> {
    /// Memory, into which it is computed directly.
    Memory(ViewMut<'a>),
    /// A sink, which the caller commits, and the journal of what is written to it.
    Sink(&'a dyn Sink, Option<&'a Journal<'a>>),
}

// SHIM
/// The same as [`Execution`].
pub type Job<'a> = Execution<'a>;

/// A plan, and the things that it is run on.
pub struct Execution<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// The graph's sources, by number.
    pub sources: &'a [&'a dyn Source],
    /// Where the result goes.
    pub output: Output<'a>,
    /// What computes.
    pub backend: &'a Scheduler,
    /// The folder for scratch files.
    pub scratch: &'a Path,
    /// Hears what happens, on the calling thread.
    pub observer: Observer<'a>,
    /// Where to note what each thread does.
    pub timeline: Option<&'a Timeline>,
}

// SHIM: callers use `Pass::convolve`.
/// Lends `body` working memory that a later call can have again without faulting it in.
pub fn with_workspace<T>(bytes: usize, body: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<T> {
    body(&mut Pool::for_plan(bytes).take(bytes, "packing")?)
}

/// Runs `job` to its end, or to its first error.
pub fn run(job: Execution<'_>) -> Result<()> {
    with_team(|team| run_stages(job, team))
}

fn run_stages(job: Execution<'_>, team: &mut Team) -> Result<()> {
    let Execution { plan, sources, mut output, backend, scratch, observer, timeline } = job;
    let (events, mut steps_before) = (&Events::new(plan, observer, timeline), 0);
    team.block_sizes = plan.block_sizes;
    let pool = &Pool::for_plan(plan.peak_bytes - plan.outside_bytes);
    let mut workspace = pool.take(plan.workspace_bytes, "packing")?;
    let mut io_workspaces = (0..plan.io_threads)
        .map(|_| pool.take(plan.io_workspace_bytes, "reading and writing"))
        .collect::<Result<Vec<_>>>()?;
    let mut temporaries: Vec<Option<Temporary>> = plan.temporaries.iter().map(|_| None).collect();
    let (mut recovered, mut journal) = (None, None);
    if let (&Output::Sink(sink, Some(own)), Some(stage), [workspace, ..]) =
        (&output, plan.stages.last(), &mut io_workspaces[..])
    {
        let check = || Recovered::check((plan, stage), (own, sink), workspace, (pool, events));
        (recovered, journal) = ((!own.is_empty()).then(check).transpose()?, Some(own));
    }
    let is_on_caller = sources.iter().any(|source| source.needs_calling_thread());
    let is_whole =
        recovered.as_ref().is_some_and(|done| done.units.count() == done.units.capacity());
    for (index, stage) in plan.stages.iter().enumerate().filter(|_| !is_whole) {
        let is_last = index + 1 == plan.stages.len();
        let recovered =
            &recovered.take_if(|_| is_last).unwrap_or_else(|| Recovered::nothing(stage));
        let history = History { recovered, journal: journal.filter(|_| is_last) };
        let mut fresh = match stage.target {
            ArrayId::Temporary(number) => {
                Some(Temporary::create(&plan.temporaries[number].info, pool, scratch)?)
            }
            _ => None,
        };
        let target = match (&mut fresh, &mut output) {
            (Some(temporary), _) => temporary.target(),
            (None, Output::Memory(view)) => {
                Target::Memory(ViewMut { bytes: view.bytes, layout: view.layout.clone() })
            }
            (None, Output::Sink(sink, _)) => Target::Sink(*sink),
        };
        let array = |id: ArrayId| match id {
            ArrayId::Source(number) => sources[number],
            ArrayId::Temporary(number) => {
                temporaries[number].as_ref().expect("an earlier stage wrote it")
            }
            ArrayId::Output => unreachable!("the output is never read"),
        };
        let loads = stage.terms.iter().map(|term| {
            term.as_load().map(|load| einstream_store::view(array(load.array), &load.views))
        });
        let loads: Vec<_> = loads.collect();
        let compute = Compute {
            backend,
            team: &mut *team,
            threads: plan.threads,
            workspace: &mut workspace,
            steps_before,
            outside_bytes: plan.outside_bytes,
        };
        steps_before += stage.terms.iter().filter(|term| term.as_step().is_some()).count();
        let run =
            |io: &_| executor::run((stage, &loads), (target, history), compute, (io, pool, events));
        let zeros = if is_on_caller {
            io::without_threads(&mut io_workspaces, run)?
        } else {
            io::with_threads(&mut io_workspaces, timeline, run)?
        };
        drop(loads);

        if let ArrayId::Temporary(number) = stage.target {
            temporaries[number] = fresh.map(|mut fresh| {
                fresh.zeros = Some(zeros);
                fresh
            });
        }
        let read = stage.terms.iter().filter_map(|term| Some(term.as_load()?.array));
        for array in read.chain([stage.target]) {
            if let ArrayId::Temporary(number) = array {
                temporaries[number].take_if(|_| plan.temporaries[number].last_use <= index);
            }
        }
    }
    events.emit(Event::PeakMemory(pool.peak_bytes() + plan.outside_bytes))
}
