//! The one word through which a team's owner and one helper talk.
//!
//! ```text
//!          post             accept           finish
//! IDLE ----------> offer ----------> BUSY ----------> IDLE
//!   ^-----------------'
//!        withdraw
//! ```
//!
//! Each mailbox has cache lines of its own, so no word is ever contended by more than two threads,
//! however large the team. The lock is touched only to sleep and to wake a sleeper.

use std::hint::spin_loop;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Polls between two looks at the clock. More would delay threads that wait for the core.
const POLLS_PER_YIELD: usize = 64;

/// A mailbox for offers of type `T`. Processors fetch cache lines in pairs, hence the alignment.
#[repr(align(128))]
pub struct Mailbox<T> {
    /// One of the three constants below, or else the address of an offer.
    state: AtomicPtr<T>,
    /// How many of the two threads wait on `bell`.
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    bell: Condvar,
    /// The helper's time at work, while that is being kept.
    pub busy_nanoseconds: AtomicU64,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self {
            state: AtomicPtr::new(Self::IDLE),
            sleepers: AtomicUsize::new(0),
            lock: Mutex::new(()),
            bell: Condvar::new(),
            busy_nanoseconds: AtomicU64::new(0),
        }
    }
}

/// The owner's side.
impl<T> Mailbox<T> {
    const IDLE: *mut T = ptr::null_mut();
    const BUSY: *mut T = ptr::without_provenance_mut(1);
    const DISMISSED: *mut T = ptr::without_provenance_mut(2);

    /// Offers work to an idle helper. One that sleeps hears of it only after [`Self::wake`].
    pub fn post(&self, offer: &T) {
        self.state.store(ptr::from_ref(offer).cast_mut(), Release);
    }

    /// Takes back an offer that was not accepted.
    pub fn withdraw(&self, offer: &T) {
        let offer = ptr::from_ref(offer).cast_mut();
        _ = self.state.compare_exchange(offer, Self::IDLE, Relaxed, Relaxed);
    }

    /// Waits for the helper to finish, for about `patience` at most. Returns whether it has.
    pub fn await_idle(&self, polling: Duration, patience: Duration) -> bool {
        self.wait(polling, Some(patience), || self.state.load(Acquire) == Self::IDLE)
    }

    /// Tells an idle helper to end.
    pub fn dismiss(&self) {
        self.state.store(Self::DISMISSED, Release);
        self.wake();
    }
}

/// The helper's side.
impl<T> Mailbox<T> {
    /// Waits for an offer, and accepts it. The owner then keeps it alive until [`Self::finish`].
    /// Returns `None` once the helper is dismissed.
    pub fn accept(&self, polling: Duration) -> Option<*const T> {
        loop {
            self.wait(polling, None, || self.state.load(Relaxed) != Self::IDLE);
            let offer = self.state.load(Relaxed);
            if offer == Self::DISMISSED {
                return None;
            }
            // A later offer may lie at the same address, so it is the exchange that says which it is.
            if offer != Self::IDLE
                && let Ok(accepted) =
                    self.state.compare_exchange(offer, Self::BUSY, Acquire, Relaxed)
            {
                return Some(accepted);
            }
        }
    }

    /// Reports that the accepted offer is no longer used.
    pub fn finish(&self) {
        self.state.store(Self::IDLE, Release);
        self.wake();
    }
}

/// Sleeping and waking. Both sides write, pass a fence, and then read what the other wrote. So either
/// the sleeper sees the change, or the waker sees the sleeper.
impl<T> Mailbox<T> {
    /// Wakes whoever sleeps here.
    pub fn wake(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            drop(self.lock.lock());
            self.bell.notify_all();
        }
    }

    /// Waits until `is_done`, or for about `patience`: first by `polling` for so long, then asleep.
    /// Returns the last answer.
    fn wait(
        &self,
        polling: Duration,
        patience: Option<Duration>,
        is_done: impl Fn() -> bool,
    ) -> bool {
        if is_done() || poll_until(&is_done, polling) {
            return true;
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        match patience {
            Some(time) => drop(self.bell.wait_timeout_while(guard, time, |()| !is_done())),
            None => drop(self.bell.wait_while(guard, |()| !is_done())),
        }
        self.sleepers.fetch_sub(1, Relaxed);
        is_done()
    }
}

/// Polls `is_done` for at most `time`, offering the core to I/O threads meanwhile. Returns its
/// last answer.
fn poll_until(is_done: &impl Fn() -> bool, time: Duration) -> bool {
    let start = Instant::now();
    while start.elapsed() < time {
        for _ in 0..POLLS_PER_YIELD {
            if is_done() {
                return true;
            }
            spin_loop();
        }
        std::thread::yield_now();
    }
    is_done()
}
