//! Threads that share a walk through a tree of folders.
//!
//! A Zarr array may have a folder for each chunk. A look at one takes some microseconds on a local disk,
//! and a round trip on a network's. With many cores, or over a network, one thread would take longer to
//! look through the array than all of them take to read it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use einstream_kernels::Team;
use einstream_tensor::{ErrorKind, Result};

use super::Caller;

/// They mostly wait, so their number does not follow the cores.
const THREADS: usize = 8;

/// Fewer entries than this take less time than the threads do to start.
const MIN_SHARED_ENTRIES: usize = 128;

/// Entries are held this many at a time, so that a vast folder takes little memory.
pub const ENTRIES_PER_BATCH: usize = 1024;

/// The threads of one walk. They start when a folder first has many entries.
pub struct Walkers {
    /// `None` below a folder whose entries are being shared already.
    team: Option<Team>,
}

impl Walkers {
    pub fn new() -> Self {
        let mut team = Team::default();
        team.is_crowded = true;
        Self { team: Some(team) }
    }

    /// What `visit` gives for each of `entries`, in their order. It is lent the walkers for what is below.
    pub fn visit_all<Entry: Sync, Found: Send>(
        &mut self,
        entries: &[Entry],
        visit: impl Fn(&Entry, &mut Self) -> Found + Sync,
    ) -> Vec<Found> {
        let Some(team) = self.team.as_mut().filter(|_| entries.len() >= MIN_SHARED_ENTRIES) else {
            return entries.iter().map(|entry| visit(entry, self)).collect();
        };
        let mut found: Vec<Option<Found>> = entries.iter().map(|_| None).collect();
        team.par_for_each(THREADS, entries.iter().zip(&mut found), |(entry, found)| {
            *found = Some(visit(entry, &mut Self { team: None }));
        });
        found.into_iter().flatten().collect()
    }
}

/// What `visit` gives for each of `items`, in their order, or the first error. If they `are_remote`, each visit
/// mostly waits for a server, so many are made at once.
pub fn visit_together<Item: Sync, Found: Send>(
    items: &[Item],
    are_remote: bool,
    visit: impl Fn(&Item) -> Result<Found> + Sync,
) -> Result<Vec<Found>> {
    const REMOTE_THREADS: usize = 16;
    if !are_remote || items.len() < 2 {
        return items.iter().map(visit).collect();
    }
    let next = AtomicUsize::new(0);
    let has_failed = Arc::new(AtomicBool::new(false));
    let outcomes = Mutex::new(Vec::new());
    let work = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for number in
            numbers.take_while(|&number| number < items.len() && !has_failed.load(Relaxed))
        {
            let outcome = visit(&items[number]);
            has_failed.fetch_or(outcome.is_err(), Relaxed);
            outcomes.lock().unwrap_or_else(PoisonError::into_inner).push((number, outcome));
        }
    };
    let caller = Caller::current().stopped_by(Arc::clone(&has_failed));
    std::thread::scope(|scope| {
        for _ in 1..REMOTE_THREADS.min(items.len()) {
            // This thread does what a helper that cannot be started would have.
            _ = std::thread::Builder::new().spawn_scoped(scope, || caller.enter(work));
        }
        work();
    });
    let mut outcomes = outcomes.into_inner().unwrap_or_else(PoisonError::into_inner);
    // Visits that were stopped by another's failure come last, so that the cause is what is reported.
    let was_stopped = |outcome: &Result<Found>| {
        outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stopped)
    };
    outcomes.sort_by_key(|(number, outcome)| (was_stopped(outcome), *number));
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

#[test]
fn every_entry_is_visited_at_every_depth() {
    for count in [0, 3, MIN_SHARED_ENTRIES, 500] {
        let entries: Vec<usize> = (0..count).collect();
        let found = Walkers::new().visit_all(&entries, |&outer, walkers| {
            walkers.visit_all(&entries, |&inner, _| outer * count + inner)
        });
        assert!(found.into_iter().flatten().eq(0..count * count));
    }
}
