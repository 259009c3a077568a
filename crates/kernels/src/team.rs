//! Compute threads that outlive a task, because tasks can be as short as a thread's start.
//!
//! The thread that owns a [`Team`] is member 0, and its *helpers* are members 1, 2 and so on. The
//! owner posts an [`Offer`] of work, does its own share, and then withdraws the offer and waits for
//! the helpers that took it up. That wait is the only barrier in the crate.

use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_tensor::BlockSizes;

use crate::caches::CacheSizes;

/// How long an idle thread polls before it sleeps: a few times the cost of waking it.
const SPIN: Duration = Duration::from_micros(200);

/// Polls between two looks at the clock. More would delay threads that wait for the core.
const POLLS_PER_YIELD: usize = 64;

/// What each member does, given its number.
type MemberWork<'a> = &'a (dyn Fn(usize) + Sync);

/// Work that the helpers may take part in.
#[derive(Clone, Copy)]
struct Offer {
    /// Really borrowed only until the offer is withdrawn: see [`Team::run`].
    work: MemberWork<'static>,
    /// Only members below this number take part.
    members: usize,
}

/// What the members share under the lock.
#[derive(Default)]
struct State {
    offer: Option<Offer>,
    /// Helpers that wait on [`Shared::posted`].
    sleepers: usize,
    /// Whether the team is gone, so that the helpers are to end.
    is_dismissed: bool,
    /// By helper: its time at work, while that is being kept.
    times: Option<Vec<Duration>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    posted: Condvar,
    /// Counts calls of [`Self::post`], so that helpers can poll without the lock. It changes only
    /// under the lock.
    epoch: AtomicU64,
    /// Helpers inside the work. It rises only under the lock, while the work is on offer.
    busy: AtomicUsize,
    panicked: AtomicBool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state and wakes the helpers.
    fn post(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        self.epoch.fetch_add(1, Release);
        if state.sleepers > 0 {
            self.posted.notify_all();
        }
    }

    /// Waits until the epoch is no longer `seen`: first by polling, then asleep.
    fn await_post(&self, seen: u64) -> MutexGuard<'_, State> {
        spin_until(|| self.epoch.load(Acquire) != seen);
        let mut state = self.lock();
        while self.epoch.load(Acquire) == seen {
            state.sleepers += 1;
            state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.sleepers -= 1;
        }
        state
    }

    /// The whole life of a helper. It takes up each offer at most once.
    fn help(&self, member: usize) {
        let mut seen = 0;
        loop {
            let state = self.await_post(seen);
            seen = self.epoch.load(Acquire);
            if state.is_dismissed {
                return;
            }
            let Some(offer) = state.offer.filter(|offer| member < offer.members) else { continue };
            self.busy.fetch_add(1, AcqRel);
            let start = state.times.is_some().then(Instant::now);
            drop(state);
            if catch_unwind(AssertUnwindSafe(|| (offer.work)(member))).is_err() {
                self.panicked.store(true, Release);
            }
            if let Some(start) = start
                && let Some(times) = &mut self.lock().times
            {
                times.resize(times.len().max(member), Duration::ZERO);
                times[member - 1] += start.elapsed();
            }
            self.busy.fetch_sub(1, AcqRel);
        }
    }

    fn is_idle(&self) -> bool {
        self.busy.load(Acquire) == 0
    }
}

/// Polls `is_done` for at most [`SPIN`], offering the core to I/O threads meanwhile. Returns its
/// last answer.
fn spin_until(is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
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

/// The calling thread and its helpers, which start when a task first needs them.
#[derive(Default)]
pub struct Team {
    shared: Arc<Shared>,
    /// How many have been started.
    helpers: usize,
    /// The blocks that it packs products in.
    pub block_sizes: BlockSizes,
    /// The caches that those blocks are to fit: by default this machine's.
    pub caches: CacheSizes,
}

impl Team {
    /// Starts keeping each helper's time at work.
    pub fn start_timing(&self) {
        self.shared.lock().times = Some(Vec::new());
    }

    /// Stops keeping the helpers' times, and returns them.
    pub fn stop_timing(&self) -> Vec<Duration> {
        self.shared.lock().times.take().unwrap_or_default()
    }

    /// Calls `work` on each of `items`, on at most `threads` threads.
    ///
    /// ```
    /// let mut team = einstream_kernels::Team::default();
    /// let mut numbers = [1, 2, 3];
    /// team.par_for_each(2, numbers.iter_mut(), |number| *number *= 2);
    /// assert_eq!(numbers, [2, 4, 6]);
    /// ```
    ///
    /// A team does one piece of work at a time, so it cannot be used through a shared reference,
    /// from two threads or from inside `work`:
    ///
    /// ```compile_fail,E0596
    /// let team = &einstream_kernels::Team::default();
    /// team.par_for_each(2, 0..3, |_| ());
    /// ```
    ///
    /// # Panics
    /// If `work` does.
    pub fn par_for_each<T>(
        &mut self,
        threads: usize,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let members = threads.min(items.len());
        let items = Mutex::new(items);
        // A function of its own, so that the lock is released before the work begins.
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = |_member| {
            while let Some(item) = next() {
                work(item);
            }
        };
        if members > 1 { self.run(members, &drain, &|| ()) } else { drain(0) }
    }

    /// Calls `work(0)` here, and `work(member)` once on each helper below `members` that turns up
    /// before that returns. So `work` must share itself out dynamically. `while_waiting` is called
    /// now and then while helpers finish.
    pub(crate) fn run(&mut self, members: usize, work: MemberWork<'_>, while_waiting: &dyn Fn()) {
        self.start_helpers(members);
        // Still set if the owner panicked too, in the last work.
        self.shared.panicked.store(false, Release);
        // SAFETY: `Withdrawal` takes the offer back and waits for every helper inside it before this
        // function returns or unwinds, so no helper uses `work` after its borrow ends. No other
        // offer can replace this one meanwhile, because the team is borrowed mutably.
        let offered = unsafe { std::mem::transmute::<MemberWork<'_>, MemberWork<'static>>(work) };
        self.shared.post(|state| state.offer = Some(Offer { work: offered, members }));
        let withdrawal = Withdrawal(&self.shared);
        work(0);
        while !spin_until(|| self.shared.is_idle()) {
            while_waiting();
        }
        drop(withdrawal);
        assert!(!self.shared.panicked.load(Acquire), "a compute thread panicked");
    }

    /// Starts those of the helpers below `members` that are not there yet.
    fn start_helpers(&mut self, members: usize) {
        for member in self.helpers + 1..members {
            let shared = Arc::clone(&self.shared);
            let builder = std::thread::Builder::new().name("einstream-compute".into());
            // A machine that refuses another thread gets the same result from fewer.
            if builder.spawn(move || shared.help(member)).is_err() {
                break;
            }
            self.helpers = member;
        }
    }
}

/// When dropped, takes the offer back and waits until no helper is inside its work.
struct Withdrawal<'a>(&'a Shared);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.lock().offer = None;
        while !spin_until(|| self.0.is_idle()) {}
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.post(|state| state.is_dismissed = true);
    }
}
