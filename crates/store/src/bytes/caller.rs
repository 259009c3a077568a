//! On whose behalf a thread sends requests to servers.
//!
//! A request is made deep within a format, which knows nothing of the job. So what the job has to say is kept
//! with the thread: how much memory its requests may hold, when to stop waiting, and where they are counted.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use einstream_tensor::Link;

/// Each tells whether the user has interrupted the program.
static INTERRUPT_CHECKS: RwLock<Vec<fn() -> bool>> = RwLock::new(Vec::new());

/// For a front end that catches Ctrl-C. A thread that waits for a server asks `is_interrupted` many times a second.
pub fn add_interrupt_check(is_interrupted: fn() -> bool) {
    INTERRUPT_CHECKS.write().unwrap_or_else(PoisonError::into_inner).push(is_interrupted);
}

fn is_interrupted() -> bool {
    let checks = INTERRUPT_CHECKS.read().unwrap_or_else(PoisonError::into_inner).clone();
    checks.iter().any(|is_interrupted| is_interrupted())
}

/// The window of work that has no plan, such as reading a header.
const DEFAULT_WINDOW_BYTES: usize = 4 << 20;

/// A window has room for this many of its longest requests.
const LONG_REQUESTS_PER_WINDOW: usize = 16;

/// However small the window, a request may be this long.
const MIN_REQUEST_BYTES: usize = 64 << 10;

/// What a connection takes with no body: its task, its headers and its records of TLS.
const CONNECTION_BYTES: usize = 32 << 10;

/// A connection also buffers the body that it receives, up to this much.
const CONNECTION_BUFFER_BYTES: usize = 408 << 10;

/// What has gone to and from servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Traffic {
    /// Requests, with those that were sent again.
    pub requests: u64,
    /// Bytes of objects that were received.
    pub bytes_downloaded: u64,
    /// Bytes that were sent.
    pub bytes_uploaded: u64,
}

impl Traffic {
    /// Runs `body`, and counts the traffic of this thread meanwhile, and of those that work for it.
    pub fn of<T>(body: impl FnOnce() -> T) -> (T, Self) {
        let so_far = || CURRENT.with_borrow(|caller| caller.meter.reading());
        let before = so_far();
        let outcome = body();
        let after = so_far();
        let traffic = Self {
            requests: after.requests - before.requests,
            bytes_downloaded: after.bytes_downloaded - before.bytes_downloaded,
            bytes_uploaded: after.bytes_uploaded - before.bytes_uploaded,
        };
        (outcome, traffic)
    }
}

/// Running totals of [`Traffic`].
#[derive(Default)]
pub struct Meter {
    pub requests: AtomicU64,
    pub bytes_downloaded: AtomicU64,
    pub bytes_uploaded: AtomicU64,
}

impl Meter {
    fn reading(&self) -> Traffic {
        Traffic {
            requests: self.requests.load(Relaxed),
            bytes_downloaded: self.bytes_downloaded.load(Relaxed),
            bytes_uploaded: self.bytes_uploaded.load(Relaxed),
        }
    }
}

/// The memory for requests that are in flight, which all the threads of a run share.
pub struct Window {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
}

/// The room of one request in a window. It is given back when this is dropped.
pub struct Room {
    window: Arc<Window>,
    bytes: usize,
}

impl Window {
    fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used_bytes: AtomicUsize::new(0) })
    }

    /// The most bytes that one request should ask for.
    pub fn request_bytes(&self) -> usize {
        (self.limit_bytes / LONG_REQUESTS_PER_WINDOW)
            .clamp(MIN_REQUEST_BYTES, Link::MAX_REQUEST_BYTES)
    }

    /// Room for a request with a body of `len` bytes, if there is any. One that `is_awaited` always gets it,
    /// or threads could wait for each other. An eighth of the window is left free for those.
    pub fn take(self: &Arc<Self>, len: usize, is_awaited: bool) -> Option<Room> {
        let bytes = (len + len.min(CONNECTION_BUFFER_BYTES) + CONNECTION_BYTES)
            .max(self.limit_bytes / Link::MAX_IN_FLIGHT);
        let used_bytes = self.used_bytes.fetch_add(bytes, Relaxed) + bytes;
        let room = Room { window: Arc::clone(self), bytes };
        (is_awaited || used_bytes <= self.limit_bytes - self.limit_bytes / 8).then_some(room)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.window.used_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// What ends a wait for a server, besides its answer.
#[derive(Clone)]
enum Ending {
    /// The user's interrupt.
    Interrupt,
    /// This flag.
    Flag(Arc<AtomicBool>),
    /// A short time alone.
    Haste,
}

/// The terms on which a thread sends requests.
#[derive(Clone)]
pub struct Caller {
    pub(crate) meter: Arc<Meter>,
    pub(crate) window: Arc<Window>,
    ending: Ending,
}

thread_local! {
    static CURRENT: RefCell<Caller> = RefCell::new(Caller {
        meter: Arc::default(),
        window: Window::new(DEFAULT_WINDOW_BYTES),
        ending: Ending::Interrupt,
    });
}

impl Caller {
    /// This thread's.
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// The same, with a window of its own for requests in flight.
    #[must_use]
    pub fn with_window(self, bytes: usize) -> Self {
        Self { window: Window::new(bytes), ..self }
    }

    /// The same, which stops waiting once `flag` is set.
    #[must_use]
    pub fn stopped_by(self, flag: Arc<AtomicBool>) -> Self {
        Self { ending: Ending::Flag(flag), ..self }
    }

    /// The same for clearing up after a run, which goes on after an interrupt but soon gives up.
    #[must_use]
    pub(crate) fn in_haste(self) -> Self {
        Self { ending: Ending::Haste, ..self }
    }

    /// Runs `body` on these terms.
    pub fn enter<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Before(Caller);
        impl Drop for Before {
            fn drop(&mut self) {
                CURRENT.set(self.0.clone());
            }
        }
        let _before = Before(CURRENT.replace(self.clone()));
        body()
    }

    pub(crate) fn is_in_haste(&self) -> bool {
        matches!(self.ending, Ending::Haste)
    }

    /// Whether to stop waiting.
    pub(crate) fn is_stopped(&self) -> bool {
        match &self.ending {
            Ending::Interrupt => is_interrupted(),
            Ending::Flag(flag) => flag.load(Relaxed),
            Ending::Haste => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_only_awaited_requests_beyond_its_limit() {
        let window = Window::new(16 << 20);
        let rooms: Vec<Room> = std::iter::from_fn(|| window.take(1 << 20, false)).collect();
        assert_eq!(rooms.len(), 9);
        assert!(window.take(1 << 20, true).is_some());
        drop(rooms);
        let tiny: Vec<Room> = std::iter::from_fn(|| window.take(1, false)).collect();
        assert!((64..=Link::MAX_IN_FLIGHT).contains(&tiny.len()));
    }
}
