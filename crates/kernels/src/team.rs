//! Compute threads that outlive a task, because tasks can be as short as a thread's start.

use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_tensor::BlockSizes;

/// How long an idle thread polls before it sleeps: a few times the cost of waking it.
const SPIN: Duration = Duration::from_micros(200);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Board {
    /// The job on offer, and how many threads may take part in it.
    job: Option<(Job<'static>, usize)>,
    sleepers: usize,
    dismissed: bool,
    /// By helper: its time at work, while that is being kept.
    worked: Option<Vec<Duration>>,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    posted: Condvar,
    /// Counts changes of the board, and changes only under its lock.
    epoch: AtomicU64,
    /// Helpers inside the job. Rises only under the board's lock, while the job is on offer.
    busy: AtomicUsize,
    panicked: AtomicBool,
}

impl Shared {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, change: impl FnOnce(&mut Board)) {
        let mut board = self.board();
        change(&mut board);
        self.epoch.fetch_add(1, Release);
        if board.sleepers > 0 {
            self.posted.notify_all();
        }
    }

    fn help(&self, member: usize) {
        let mut seen = 0;
        loop {
            spin_until(|| self.epoch.load(Acquire) != seen);
            let mut board = self.board();
            while self.epoch.load(Acquire) == seen {
                board.sleepers += 1;
                board = self.posted.wait(board).unwrap_or_else(PoisonError::into_inner);
                board.sleepers -= 1;
            }
            seen = self.epoch.load(Acquire);
            if board.dismissed {
                return;
            }
            let Some((job, _)) = board.job.filter(|&(_, members)| member < members) else {
                continue;
            };
            self.busy.fetch_add(1, AcqRel);
            let start = board.worked.is_some().then(Instant::now);
            drop(board);
            if catch_unwind(AssertUnwindSafe(|| job(member))).is_err() {
                self.panicked.store(true, Release);
            }
            if let Some(start) = start
                && let Some(worked) = &mut self.board().worked
            {
                worked.resize(worked.len().max(member), Duration::ZERO);
                worked[member - 1] += start.elapsed();
            }
            self.busy.fetch_sub(1, AcqRel);
        }
    }
}

/// Polls `done` for at most [`SPIN`], offering the core to I/O threads meanwhile.
fn spin_until(done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..64 {
            if done() {
                return true;
            }
            spin_loop();
        }
        std::thread::yield_now();
    }
    done()
}

/// The calling thread and its helpers, which start when a task first needs them.
#[derive(Default)]
pub struct Team {
    shared: Arc<Shared>,
    helpers: AtomicUsize,
    /// The blocks that it packs products in.
    pub block_sizes: BlockSizes,
}

impl Team {
    /// Starts keeping each helper's time at work.
    pub fn start_timing(&self) {
        self.shared.board().worked = Some(Vec::new());
    }

    /// Stops that, and gives the times.
    pub fn stop_timing(&self) -> Vec<Duration> {
        self.shared.board().worked.take().unwrap_or_default()
    }

    /// Calls `work` on each of `items`, on at most `threads` threads.
    pub fn par_for_each<T>(
        &mut self,
        threads: usize,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        self.for_each(threads, items, work);
    }

    // SHIM
    #[doc(hidden)]
    pub fn for_each<T>(
        &self,
        threads: usize,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let (members, items) = (threads.min(items.len()), Mutex::new(items));
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        let job = |_| std::iter::from_fn(next).for_each(&work);
        if members > 1 { self.run(members, &job, &|| ()) } else { job(0) }
    }

    /// Calls `job(0)` here, and `job(member)` on each helper below `members` that turns up before
    /// that returns. So a job must share out its work dynamically. `idle` is called now and then
    /// while helpers finish.
    pub(crate) fn run(&self, members: usize, job: Job<'_>, idle: &dyn Fn()) {
        for member in self.helpers.load(Relaxed) + 1..members {
            let shared = Arc::clone(&self.shared);
            let builder = std::thread::Builder::new().name("einstream-compute".into());
            // A machine that refuses another thread gets the same result from fewer.
            if builder.spawn(move || shared.help(member)).is_err() {
                break;
            }
            self.helpers.store(member, Relaxed);
        }
        // SAFETY: `Withdraw` takes the job off the board and waits for every helper inside it
        // before this function returns or unwinds, so no helper uses it after the borrow ends.
        let offer = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        self.shared.post(|board| board.job = Some((offer, members)));
        let withdraw = Withdraw(&self.shared);
        job(0);
        while !spin_until(|| self.shared.busy.load(Acquire) == 0) {
            idle();
        }
        drop(withdraw);
        assert!(!self.shared.panicked.swap(false, AcqRel), "a compute thread panicked");
    }
}

struct Withdraw<'a>(&'a Shared);

impl Drop for Withdraw<'_> {
    fn drop(&mut self) {
        self.0.board().job = None;
        while !spin_until(|| self.0.busy.load(Acquire) == 0) {}
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.post(|board| board.dismissed = true);
    }
}
