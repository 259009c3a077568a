//! The threads that read and write.
//!
//! They share one queue, and take *transfers* from it in order. A tile is moved by several transfers,
//! its *parts*, so that threads can decode it together.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Region, Result};

use crate::event::{Event, Events, PULSE};
use crate::pool::Buffer;
use crate::timeline::{Activity, Timeline, Track};

/// A tile is moved in parts of at most about this size. A run can stop only between parts, and a disk
/// moves this much in some tens of milliseconds.
const PART_BYTES: usize = 8 << 20;

/// A smaller part takes less time to move than another thread takes to wake.
const MIN_PART_BYTES: usize = 256 << 10;

/// Work that is lent a workspace, and returns the bytes that it moved.
pub type Transfer<'a> = Box<dyn FnOnce(&mut [u8]) -> Result<u64> + Send + 'a>;

struct QueuedTransfer<'a> {
    transfer: Transfer<'a>,
    /// Whether it reads or writes, for the timeline.
    activity: Activity,
    /// The way to its ticket.
    outcome: Sender<Result<u64>>,
}

/// Where transfers are handed in.
pub struct Io<'a> {
    worker: Worker<'a>,
    /// How many I/O threads the plan has, which decides how boxes are cut.
    threads: usize,
}

/// Who does the transfers.
enum Worker<'a> {
    Threads(Sender<QueuedTransfer<'a>>),
    /// The calling thread, at once, in this workspace. A plan that moves nothing has none.
    Caller(RefCell<Option<Buffer>>),
}

/// Transfers that are under way.
pub struct Ticket {
    outcomes: Receiver<Result<u64>>,
    count: usize,
}

/// What the I/O threads share.
struct IoThreads<'a, 't> {
    queue: Mutex<Receiver<QueuedTransfer<'a>>>,
    /// Set when the stage is over, so that a failed run does not wait for what is still queued.
    is_over: AtomicBool,
    timeline: Option<&'t Timeline>,
}

impl IoThreads<'_, '_> {
    /// The life of the I/O thread number `thread`.
    fn serve(&self, thread: usize, workspace: &mut [u8]) {
        loop {
            let next = self.queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
            let Ok(QueuedTransfer { transfer, activity, outcome }) = next else { return };
            if self.is_over.load(Relaxed) {
                return;
            }
            let start = Instant::now();
            let result = catch_unwind(AssertUnwindSafe(|| transfer(workspace)));
            if let Some(timeline) = self.timeline {
                timeline.add(Track::new(activity, thread), start, start.elapsed().as_secs_f64());
            }
            // Nobody waits for the outcome if the run has failed meanwhile.
            _ = outcome.send(result.unwrap_or_else(|_| Err(lost_transfer())));
        }
    }
}

/// Runs `body` with an I/O thread for each workspace. Transfers still queued at its end are dropped.
pub fn with_threads<'a, T>(
    workspaces: &mut Vec<Buffer>,
    timeline: Option<&Timeline>,
    body: impl FnOnce(&Io<'a>) -> Result<T>,
) -> Result<T> {
    if workspaces.is_empty() {
        return without_threads(workspaces, body);
    }
    let (sender, receiver) = mpsc::channel();
    let shared =
        &IoThreads { queue: Mutex::new(receiver), is_over: AtomicBool::new(false), timeline };
    std::thread::scope(|scope| {
        // Dropping `io` closes the queue, which ends the threads before the scope joins them.
        let io = Io { worker: Worker::Threads(sender), threads: workspaces.len() };
        for (thread, workspace) in workspaces.iter_mut().enumerate() {
            let builder = std::thread::Builder::new().name("einstream-io".into());
            if let Err(cause) = builder.spawn_scoped(scope, move || shared.serve(thread, workspace))
            {
                return Err(Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")));
            }
        }
        let outcome = body(&io);
        shared.is_over.store(true, Relaxed);
        outcome
    })
}

/// Runs `body`, whose transfers are done on this thread as they are submitted.
pub fn without_threads<'a, T>(
    workspaces: &mut Vec<Buffer>,
    body: impl FnOnce(&Io<'a>) -> Result<T>,
) -> Result<T> {
    // Boxes are cut as they would be with threads, since a journal's checksums go by the parts.
    let threads = workspaces.len();
    let io = Io { worker: Worker::Caller(RefCell::new(workspaces.pop())), threads };
    let outcome = body(&io);
    if let Worker::Caller(workspace) = io.worker {
        workspaces.extend(workspace.into_inner());
    }
    outcome
}

fn lost_transfer() -> Error {
    Error::new(ErrorKind::Io, "a read or a write ended in a panic")
}

impl<'a> Io<'a> {
    /// Starts `transfers`. One that cannot be started shows as lost when its ticket is waited for.
    pub fn submit(&self, activity: Activity, transfers: Vec<Transfer<'a>>) -> Ticket {
        let (outcome, outcomes) = mpsc::channel();
        let count = transfers.len();
        for transfer in transfers {
            match &self.worker {
                Worker::Threads(queue) => {
                    _ = queue.send(QueuedTransfer { transfer, activity, outcome: outcome.clone() });
                }
                Worker::Caller(workspace) => {
                    if let Some(workspace) = &mut *workspace.borrow_mut() {
                        _ = outcome.send(transfer(workspace));
                    }
                }
            }
        }
        Ticket { outcomes, count }
    }

    /// The parts in which a box is moved.
    pub fn parts(&self, region: &Region, info: &ArrayInfo) -> Vec<Region> {
        parts(region, info, self.threads)
    }
}

/// Cuts a box of an array into parts for `threads` threads: along its slowest axis, so that each part
/// is one piece of the tile's buffer, and never within a chunk, so that none is decoded twice.
pub fn parts(region: &Region, info: &ArrayInfo, threads: usize) -> Vec<Region> {
    let bytes = region.len() * info.dtype.size();
    let wanted = bytes.div_ceil(PART_BYTES).next_multiple_of(threads.max(1));
    let count = wanted.min(bytes / MIN_PART_BYTES);
    let slowest = info.order.iter().find(|&&axis| region.shape[axis] > 1);
    let Some(&axis) = slowest.filter(|_| count > 1) else {
        return vec![region.clone()];
    };
    let chunk_extent = info.chunks.as_ref().map_or(1, |chunks| chunks[axis]);
    let mut cell = info.shape.clone();
    cell[axis] = region.shape[axis].div_ceil(count).next_multiple_of(chunk_extent);
    region.pieces(&cell).collect()
}

impl Ticket {
    /// Waits for all the transfers. Returns the bytes that they moved.
    pub fn wait(self, events: &Events<'_>) -> Result<u64> {
        let start = Instant::now();
        let mut bytes_moved = 0;
        let mut left = self.count;
        while left > 0 {
            match self.outcomes.recv_timeout(PULSE) {
                Ok(bytes) => {
                    bytes_moved += bytes?;
                    left -= 1;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(lost_transfer()),
            }
            // The observer is heard during a long wait too, so that it can stop the run.
            events.advance(0.0);
            events.check()?;
        }
        let seconds = start.elapsed().as_secs_f64();
        if let Some(timeline) = events.timeline {
            timeline.add(Track::new(Activity::Wait, 0), start, seconds);
        }
        events.emit(Event::Waited(seconds))?;
        Ok(bytes_moved)
    }
}
