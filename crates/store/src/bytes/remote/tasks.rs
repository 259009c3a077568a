//! The threads that requests run on, and waiting for one from any other thread.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

use super::failure::{Answer, Failure};
use crate::bytes::Caller;

/// A thread decrypts and copies about a gigabyte a second. The allocator gives each a heap of its own, in which
/// the responses that it has freed stay, so more would overrun the budget.
const MAX_THREADS: usize = 2;

/// How often a thread that waits asks whether it should stop.
const PULSE: Duration = Duration::from_millis(25);

/// The runtime of this process. A forked child has none of its parent's threads, and so starts another.
fn runtime() -> Answer<&'static Runtime> {
    static STARTED: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((process_id, runtime)) = *started
        && process_id == std::process::id()
    {
        return Ok(runtime);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let runtime = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("einstream-net")
        .enable_all()
        .build()
        .map_err(|cause| Failure::Broken(format!("cannot start a thread: {cause}")))?;
    Ok(started.insert((std::process::id(), Box::leak(Box::new(runtime)))).1)
}

/// A request that is under way. Dropping this abandons it.
pub struct Pending<T> {
    answer: Receiver<Answer<T>>,
    task: Option<AbortHandle>,
}

impl<T: Send + 'static> Pending<T> {
    pub fn start(request: impl Future<Output = Answer<T>> + Send + 'static) -> Self {
        let (sender, answer) = mpsc::sync_channel(1);
        let task = match runtime() {
            Ok(runtime) => Some(runtime.spawn(async move { _ = sender.send(request.await) })),
            Err(failure) => {
                _ = sender.send(Err(failure));
                None
            }
        };
        Self { answer, task: task.map(|task| task.abort_handle()) }
    }

    /// Waits for the answer, or until this thread's caller says to stop.
    pub fn wait(self) -> Answer<T> {
        loop {
            match self.answer.recv_timeout(PULSE) {
                Ok(answer) => return answer,
                Err(RecvTimeoutError::Timeout) if Caller::current().is_stopped() => {
                    return Err(Failure::Stopped);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Broken("the request ended in a panic".into()));
                }
            }
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}
