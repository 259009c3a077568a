//! Runs a plan within its memory: I/O threads read ahead and write behind while the compute
//! threads work.

mod event;
mod executor;
mod io;
mod pool;
mod registry;
mod temporary;
mod tiles;

use std::cell::Cell;
use std::path::Path;

use einstream_backend::{Backend, Team};
use einstream_plan::{ArrayId, Plan};
use einstream_store::{Sink, Source};
use einstream_tensor::{Result, ViewMut};

pub use event::{Event, Observer};
pub use pool::Block;

use event::Events;
use executor::{Compute, Target};
use pool::Pool;
use temporary::Temporary;

/// Where the result goes.
pub enum Output<'a> {
    /// Memory, into which it is computed directly.
    Memory(ViewMut<'a>),
    /// A sink, which the caller commits.
    Sink(&'a dyn Sink),
}

/// A plan, and the things that it is run on.
pub struct Job<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// The graph's sources, by number.
    pub sources: &'a [&'a dyn Source],
    /// Where the result goes.
    pub output: Output<'a>,
    /// What computes.
    pub backend: &'a dyn Backend,
    /// The folder for scratch files.
    pub scratch: &'a Path,
    /// Hears what happens, on the calling thread.
    pub observer: Observer<'a>,
}

thread_local! {
    /// This thread's helpers between runs, with the process that started them.
    static TEAM: Cell<Option<(u32, Team)>> = const { Cell::new(None) };
}

/// Runs `job` to its end, or to its first error.
pub fn run(job: Job<'_>) -> Result<()> {
    let process = std::process::id();
    let mut team = match TEAM.take() {
        Some((owner, team)) if owner == process => team,
        // After a fork the helpers are gone, and may have left their lock held.
        inherited => {
            std::mem::forget(inherited);
            Team::default()
        }
    };
    let outcome = run_stages(job, &mut team);
    TEAM.set(Some((process, team)));
    outcome
}

fn run_stages(job: Job<'_>, team: &mut Team) -> Result<()> {
    let Job { plan, sources, mut output, backend, scratch, observer } = job;
    let events = &Events::new(plan, observer);
    let pool = &Pool::new(plan.peak_bytes - plan.outside_bytes);
    let mut workspace = pool.take(plan.workspace_bytes, "packing")?;
    let mut io_workspaces = (0..plan.io_threads)
        .map(|_| pool.take(plan.io_workspace_bytes, "reading and writing"))
        .collect::<Result<Vec<_>>>()?;
    let mut temporaries: Vec<Option<Temporary>> = plan.temporaries.iter().map(|_| None).collect();
    for (index, stage) in plan.stages.iter().enumerate() {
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
            (None, Output::Sink(sink)) => Target::Sink(*sink),
        };
        let array = |id: ArrayId| match id {
            ArrayId::Source(number) => sources[number],
            ArrayId::Temporary(number) => {
                temporaries[number].as_ref().expect("an earlier stage wrote it").source()
            }
            ArrayId::Output => unreachable!("the output is never read"),
        };
        let loads = stage.terms.iter().map(|term| {
            term.as_load().map(|load| einstream_store::view(array(load.array), &load.views))
        });
        let loads: Vec<_> = loads.collect();
        let compute =
            Compute { backend, team: &mut *team, threads: plan.threads, workspace: &mut workspace };
        io::with_threads(&mut io_workspaces, |io| {
            executor::run(stage, &loads, target, compute, (io, pool, events))
        })?;
        drop(loads);

        if let ArrayId::Temporary(number) = stage.target {
            temporaries[number] = fresh;
        }
        for (temporary, planned) in temporaries.iter_mut().zip(&plan.temporaries) {
            temporary.take_if(|_| planned.last_use <= index);
        }
    }
    events.emit(Event::PeakMemory(pool.peak_bytes() + plan.outside_bytes))
}
