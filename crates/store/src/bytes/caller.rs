//! On whose behalf a thread sends requests to servers.
//!
//! A request is made deep within a format, which knows nothing of the job. So what the job has to say is kept
//! with the thread: how much memory its requests may hold, when to stop waiting, and where they are counted.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use super::window::{Room, Window};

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
    /// That of the request which is being started, if it has one.
    pub(crate) room: Option<Arc<Room>>,
    ending: Ending,
}

thread_local! {
    static CURRENT: RefCell<Caller> = RefCell::new(Caller {
        meter: Arc::default(),
        window: Window::new(DEFAULT_WINDOW_BYTES, 1),
        room: None,
        ending: Ending::Interrupt,
    });
}

impl Caller {
    /// This thread's.
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// The same, with a window of its own for the requests that so many `threads` have in flight.
    #[must_use]
    pub fn with_window(self, bytes: usize, threads: usize) -> Self {
        Self { window: Window::new(bytes, threads), ..self }
    }

    /// Has `start` start a request whose response is to wait for `room`.
    pub(crate) fn start_in<T>(room: &Arc<Room>, start: impl FnOnce() -> T) -> T {
        Self { room: Some(Arc::clone(room)), ..Self::current() }.enter(start)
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
