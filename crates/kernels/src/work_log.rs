//! A log of each item of work and of what it waits for, from which `benchmarks/replay.py` predicts a
//! run on more cores than the machine has.
//!
//! Threads leave [`Mark`]s, stamped with their own processor time. So the time between two marks of a
//! thread is work, however often it lost its core meanwhile. The log is off unless a benchmark starts
//! it, and a mark then costs one load.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Names some items that are handed out together: the work of a team, or the parts of a tile.
pub type GroupId = usize;

/// What a thread is about to do.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Mark {
    /// It offers a group to so many members of its team, itself included.
    Fork { group: GroupId, members: usize },
    /// It hands a group to its so many I/O threads, and goes on.
    Submit { group: GroupId, threads: usize },
    /// It begins to work on a group.
    Enter(GroupId),
    /// It takes another item of that group.
    Item,
    /// It has no more to do for that group.
    Leave,
    /// It waits until a group is done.
    Await(GroupId),
    /// It has done waiting.
    Resume,
    /// It begins work that moves this many bytes to or from main memory, with the groups that it forks.
    Traffic(f64),
    /// That work is over.
    TrafficEnd,
}

/// A line of the log.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The number of the thread.
    pub thread: usize,
    /// The processor time that it has used.
    pub seconds: f64,
    /// What it does next.
    pub mark: Mark,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static GROUPS: AtomicUsize = AtomicUsize::new(0);

fn entries() -> MutexGuard<'static, Vec<Entry>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the log. Its first entry is of this thread.
pub fn start() {
    entries().clear();
    IS_ON.store(true, Relaxed);
    mark(Mark::Resume);
}

/// Stops the log, and returns it.
pub fn stop() -> Vec<Entry> {
    mark(Mark::Leave);
    IS_ON.store(false, Relaxed);
    std::mem::take(&mut entries())
}

/// Whether the log is being kept.
#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Logs `mark`, if the log is being kept.
#[inline]
pub fn mark(mark: Mark) {
    if is_on() {
        append(mark);
    }
}

/// Names a new group, and logs the mark that hands it out.
#[inline]
pub fn open(handing_out: impl FnOnce(GroupId) -> Mark) -> GroupId {
    if !is_on() {
        return 0;
    }
    let group = GROUPS.fetch_add(1, Relaxed) + 1;
    append(handing_out(group));
    group
}

#[cold]
fn append(mark: Mark) {
    let seconds = cpu_time::ThreadTime::now().as_duration().as_secs_f64();
    entries().push(Entry { thread: thread_number(), seconds, mark });
}

/// A number of this thread's own. They count up from zero, in the order that threads first ask.
pub fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static NUMBER: usize = THREADS.fetch_add(1, Relaxed);
    }
    NUMBER.with(|&number| number)
}
