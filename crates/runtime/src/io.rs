//! The threads that read and write.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Region, Result};

use crate::event::{Event, Events, PULSE};
use crate::pool::Buffer;
use crate::{Activity, Timeline};

/// A tile is moved in parts of about this size, which threads share, and between which a run stops.
const PART_BYTES: usize = 8 << 20;

/// A smaller part is not worth a thread of its own.
const MIN_PART_BYTES: usize = 256 << 10;

/// Work that is lent a workspace, and returns the bytes that it moved.
pub type Transfer<'a> = Box<dyn FnOnce(&mut [u8]) -> Result<u64> + Send + 'a>;

/// A transfer, which way it goes, and where its outcome does.
type Errand<'a> = (Transfer<'a>, Activity, Sender<Result<u64>>);

/// The queue of the I/O threads.
pub struct Io<'a> {
    queue: Option<Sender<Errand<'a>>>,
    threads: usize,
    /// The workspace of the calling thread, if it does the transfers itself.
    workspace: RefCell<Option<Buffer>>,
}

/// Transfers that are under way.
pub struct Ticket {
    results: Receiver<Result<u64>>,
    count: usize,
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
    let (queue, transfers) = mpsc::channel();
    let (transfers, is_over) = (&Mutex::new(transfers), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let io =
            Io { queue: Some(queue), threads: workspaces.len(), workspace: RefCell::default() };
        for (thread, workspace) in workspaces.iter_mut().enumerate() {
            let next = || transfers.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            let serve = move || {
                while let Some((transfer, activity, done)) =
                    next().filter(|_| !is_over.load(Relaxed))
                {
                    let start = Instant::now();
                    let result = catch_unwind(AssertUnwindSafe(|| transfer(workspace)));
                    if let Some(timeline) = timeline {
                        timeline.add((activity, thread, ""), start, start.elapsed().as_secs_f64());
                    }
                    _ = done.send(result.unwrap_or_else(|_| Err(lost())));
                }
            };
            let spawned =
                std::thread::Builder::new().name("einstream-io".into()).spawn_scoped(scope, serve);
            spawned.map_err(|cause| {
                Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}"))
            })?;
        }
        let outcome = body(&io);
        is_over.store(true, Relaxed);
        outcome
    })
}

/// Runs `body`, whose transfers are done on this thread as they are submitted.
pub fn without_threads<'a, T>(
    workspaces: &mut Vec<Buffer>,
    body: impl FnOnce(&Io<'a>) -> Result<T>,
) -> Result<T> {
    // As many parts as with threads, since a journal's checksums go by them.
    let threads = workspaces.len();
    let io = Io { queue: None, threads, workspace: RefCell::new(workspaces.pop()) };
    let outcome = body(&io);
    workspaces.extend(io.workspace.take());
    outcome
}

fn lost() -> Error {
    Error::new(ErrorKind::Io, "a read or a write ended in a panic")
}

impl<'a> Io<'a> {
    pub fn submit(
        &self,
        activity: Activity,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Ticket {
        let (done, results) = mpsc::channel();
        let mut count = 0;
        for transfer in transfers {
            if let Some(workspace) = &mut *self.workspace.borrow_mut() {
                _ = done.send(transfer(workspace));
            } else if let Some(queue) = &self.queue {
                // A transfer that cannot be sent shows as a lost one when it is waited for.
                _ = queue.send((transfer, activity, done.clone()));
            }
            count += 1;
        }
        Ticket { count, results }
    }

    /// The parts in which a box is moved.
    pub fn parts(&self, region: &Region, info: &ArrayInfo) -> Vec<Region> {
        parts(region, info, self.threads)
    }
}

/// Cuts a box of an array along its slowest axis, never within a chunk.
pub fn parts(region: &Region, info: &ArrayInfo, threads: usize) -> Vec<Region> {
    let bytes = region.len() * info.dtype.size();
    let count =
        bytes.div_ceil(PART_BYTES).next_multiple_of(threads.max(1)).min(bytes / MIN_PART_BYTES);
    let Some(&axis) = info.order.iter().find(|&&axis| region.shape[axis] > 1).filter(|_| count > 1)
    else {
        return vec![region.clone()];
    };
    let mut cell = info.shape.clone();
    cell[axis] = region.shape[axis]
        .div_ceil(count)
        .next_multiple_of(info.chunks.as_ref().map_or(1, |chunks| chunks[axis]));
    region.pieces(&cell).collect()
}

impl Ticket {
    /// Waits for all the transfers. Returns the bytes that they moved.
    pub fn wait(self, events: &Events<'_>) -> Result<u64> {
        let (mut total, mut left, start) = (0, self.count, Instant::now());
        while left > 0 {
            match self.results.recv_timeout(PULSE) {
                Ok(bytes) => (total, left) = (total + bytes?, left - 1),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(lost()),
            }
            events.advance(0.0);
            events.check()?;
        }
        let seconds = start.elapsed().as_secs_f64();
        events
            .timeline
            .into_iter()
            .for_each(|own| own.add((Activity::Wait, 0, ""), start, seconds));
        events.emit(Event::Waited(seconds)).map(|()| total)
    }
}
