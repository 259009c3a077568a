//! The threads that read and write.
//!
//! They share one [`Queue`], and take *transfers* from it. A tile is moved by several transfers, its
//! [`parts`], so that threads can decode it together.

mod parts;
mod queue;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Instant;

use einstream_backend::work_log::{self, GroupId, Mark};
use einstream_store::Caller;
use einstream_tensor::{Error, ErrorKind, Result};

use crate::event::{Event, Events, PULSE};
use crate::pool::Buffer;
use crate::timeline::{Activity, Timeline, Track};
pub use parts::{Cuts, parts, parts_on_server, parts_to_write};
use queue::Queue;

/// Work that is lent a workspace, and returns the bytes that it moved.
pub type Transfer<'a> = Box<dyn FnOnce(&mut [u8]) -> Result<u64> + Send + 'a>;

struct QueuedTransfer<'a> {
    transfer: Transfer<'a>,
    group: GroupId,
    /// The way to its ticket.
    outcome: Sender<Result<u64>>,
}

/// What transfers are done with.
pub struct IoSetup<'s> {
    /// One for each thread, to decode and encode chunks in. A plan that moves nothing has none.
    pub workspaces: &'s mut [Buffer],
    /// Whether there are threads. If not, the executor does each transfer as it submits it.
    pub has_threads: bool,
    pub timeline: Option<&'s Timeline>,
    /// The number, on the timeline, of the first thread.
    pub first_track: usize,
    /// Asked before each transfer that the executor does itself.
    pub goes_on: &'s dyn Fn() -> bool,
}

/// Where transfers are handed in.
pub struct Io<'a, 's> {
    worker: Worker<'a, 's>,
    timeline: Option<&'s Timeline>,
    first_track: usize,
    /// How many transfers are done at once.
    pub threads: usize,
    /// The bytes in each one's workspace.
    pub workspace_bytes: usize,
}

/// Who does the transfers.
enum Worker<'a, 's> {
    Threads(&'s Queue<QueuedTransfer<'a>>),
    /// The calling thread, at once, by this function.
    Caller(&'s dyn Fn(Transfer<'a>) -> Result<u64>),
}

/// Transfers that are under way.
pub struct Ticket {
    outcomes: Receiver<Result<u64>>,
    count: usize,
    group: GroupId,
    /// The time that the executor has spent on doing them itself.
    own_seconds: f64,
}

/// Closes a queue when it is dropped, which ends its threads, also after a panic.
struct Closer<'q, T> {
    queue: &'q Queue<T>,
    /// Set for those that are waiting for a server.
    is_closed: Arc<AtomicBool>,
}

impl<T> Drop for Closer<'_, T> {
    fn drop(&mut self) {
        self.queue.close();
        self.is_closed.store(true, Relaxed);
    }
}

impl IoSetup<'_> {
    /// Runs `body` with the I/O threads. Transfers still queued at its end are dropped.
    pub fn run<'a, T>(self, body: impl FnOnce(&Io<'a, '_>) -> Result<T>) -> Result<T> {
        let Self { workspaces, has_threads, timeline, first_track, goes_on } = self;
        let workspace_bytes = workspaces.first().map_or(0, |workspace| workspace.len());
        if !has_threads || workspaces.is_empty() {
            let workspace = workspaces.first_mut().map(|buffer| &mut **buffer).unwrap_or_default();
            let workspace = RefCell::new(workspace);
            let worker = Worker::Caller(&|transfer| {
                if goes_on() {
                    perform(transfer, &mut workspace.borrow_mut())
                } else {
                    Err(Error::stopped())
                }
            });
            return body(&Io { worker, timeline, first_track, threads: 1, workspace_bytes });
        }
        let threads = workspaces.len();
        let queue = &Queue::new();
        let is_closed = Arc::new(AtomicBool::new(false));
        let caller = &Caller::current().stopped_by(Arc::clone(&is_closed));
        std::thread::scope(|scope| {
            let _closer = Closer { queue, is_closed };
            for (thread, workspace) in workspaces.iter_mut().enumerate() {
                // One thread in four keeps the disk writing, however much there is to read.
                let preferred = if thread % 4 == 1 { Activity::Write } else { Activity::Read };
                let life = move || {
                    caller.enter(|| {
                        serve(queue, preferred, workspace, timeline, first_track + thread)
                    })
                };
                let builder = std::thread::Builder::new().name("einstream-io".into());
                if let Err(cause) = builder.spawn_scoped(scope, life) {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format!("cannot start a thread: {cause}"),
                    ));
                }
            }
            let worker = Worker::Threads(queue);
            body(&Io { worker, timeline, first_track, threads, workspace_bytes })
        })
    }
}

/// The life of an I/O thread.
fn serve(
    queue: &Queue<QueuedTransfer<'_>>,
    preferred: Activity,
    workspace: &mut [u8],
    timeline: Option<&Timeline>,
    track: usize,
) {
    while let Some((activity, QueuedTransfer { transfer, group, outcome })) = queue.take(preferred)
    {
        let start = Instant::now();
        work_log::mark(Mark::Enter(group));
        work_log::mark(Mark::Item);
        let result = perform(transfer, workspace);
        work_log::mark(Mark::Leave);
        if let Some(timeline) = timeline {
            timeline.add(Track::new(activity, track), start, start.elapsed().as_secs_f64());
        }
        // Nobody waits for the outcome if the run has failed meanwhile.
        _ = outcome.send(result);
    }
}

fn perform(transfer: Transfer<'_>, workspace: &mut [u8]) -> Result<u64> {
    catch_unwind(AssertUnwindSafe(|| transfer(workspace))).unwrap_or_else(|_| Err(lost_transfer()))
}

fn lost_transfer() -> Error {
    Error::new(ErrorKind::Io, "a read or a write ended in a panic")
}

/// `transfer`, of a part of `bytes`, with its traffic noted in the work log: a copy reads and writes.
pub fn logged<'a>(
    bytes: usize,
    transfer: impl FnOnce(&mut [u8]) -> Result<u64> + Send + 'a,
) -> Transfer<'a> {
    Box::new(move |workspace| {
        work_log::mark(Mark::Traffic(2.0 * bytes as f64));
        let outcome = transfer(workspace);
        work_log::mark(Mark::TrafficEnd);
        outcome
    })
}

impl<'a> Io<'a, '_> {
    /// Starts `transfers`.
    pub fn submit(&self, activity: Activity, transfers: Vec<Transfer<'a>>) -> Ticket {
        let (outcome, outcomes) = mpsc::channel();
        let mut ticket = Ticket { outcomes, count: transfers.len(), group: 0, own_seconds: 0.0 };
        match &self.worker {
            Worker::Threads(queue) => {
                let group = work_log::open(|group| Mark::Submit { group, threads: self.threads });
                let queued =
                    |transfer| QueuedTransfer { transfer, group, outcome: outcome.clone() };
                queue.extend(activity, transfers.into_iter().map(queued));
                ticket.group = group;
            }
            Worker::Caller(perform) => {
                let start = Instant::now();
                for transfer in transfers {
                    let result = perform(transfer);
                    let has_failed = result.is_err();
                    _ = outcome.send(result);
                    if has_failed {
                        break;
                    }
                }
                ticket.own_seconds = start.elapsed().as_secs_f64();
                if let Some(timeline) = self.timeline {
                    timeline.add(Track::new(activity, self.first_track), start, ticket.own_seconds);
                }
            }
        }
        ticket
    }
}

impl Ticket {
    /// Waits for all the transfers. Returns the bytes that they moved.
    pub fn wait(self, events: &Events<'_>) -> Result<u64> {
        let start = Instant::now();
        let mut bytes_moved = 0;
        let mut left = self.count;
        work_log::mark(Mark::Await(self.group));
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
        work_log::mark(Mark::Resume);
        let seconds = start.elapsed().as_secs_f64();
        if let Some(timeline) = events.timeline.filter(|_| events.is_on_calling_thread()) {
            timeline.add(Track::new(Activity::Wait, 0), start, seconds);
        }
        events.emit(Event::Waited(seconds + self.own_seconds))?;
        Ok(bytes_moved)
    }
}
