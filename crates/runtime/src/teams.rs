//! Compute threads that outlive a run, because starting them costs more than a small job.
//!
//! Each calling thread keeps its own idle teams, so callers on different threads share nothing.

use std::cell::Cell;
use std::sync::OnceLock;

use einstream_backend::Team;

/// The teams of one calling thread that no run is using.
struct IdleTeams {
    /// The process that started their threads.
    process_id: u32,
    teams: Vec<Team>,
}

impl IdleTeams {
    const NONE: Self = Self { process_id: 0, teams: Vec::new() };
}

thread_local! {
    static IDLE: Cell<IdleTeams> = const { Cell::new(IdleTeams::NONE) };
}

/// How many threads of this process can run at once.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Whether `threads` are more than can run at once. Asking the system takes longer than a small job, so
/// that is done once.
pub fn is_crowd(threads: usize) -> bool {
    static PROCESSORS: OnceLock<usize> = OnceLock::new();
    threads > *PROCESSORS.get_or_init(processors)
}

/// Lends `body` this thread's team. Calls may nest, as when an operand is a function that runs a job
/// of its own: the inner call then gets another team.
pub fn with_team<T>(body: impl FnOnce(&mut Team) -> T) -> T {
    let process_id = std::process::id();
    let mut team = with_idle(process_id, Vec::pop).unwrap_or_default();
    let outcome = body(&mut team);
    with_idle(process_id, |teams| teams.push(team));
    outcome
}

fn with_idle<T>(process_id: u32, change: impl FnOnce(&mut Vec<Team>) -> T) -> T {
    let mut idle = IDLE.replace(IdleTeams::NONE);
    if idle.process_id != process_id {
        // After a fork the teams' threads are gone, and may have left a lock held that dropping takes.
        std::mem::forget(std::mem::take(&mut idle.teams));
        idle.process_id = process_id;
    }
    let outcome = change(&mut idle.teams);
    IDLE.set(idle);
    outcome
}
