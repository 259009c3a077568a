//! Compute threads that outlive a task, because tasks can be as short as a thread's start.
//!
//! The thread that owns a [`Team`] is member 0, and its *helpers* are members 1, 2 and so on. The
//! owner posts an [`Offer`] of work in each helper's [`Mailbox`], does its own share, and then withdraws
//! the offer and waits for the helpers that accepted it. That wait is the only barrier in the crate.
//!
//! Waking a thread takes a system call, so sleepers are woken along a tree: each member that begins
//! to work wakes the next few.

mod mailbox;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use einstream_tensor::BlockSizes;

use crate::caches::CacheSizes;
use crate::work_log::{self, GroupId, Mark};
use mailbox::Mailbox;

/// How many sleepers each member wakes. With four, 128 threads are awake after four steps.
const WAKES_PER_MEMBER: usize = 4;

/// How long a waiting member polls before it sleeps, for each doubling of the team: a few times what it takes
/// to wake them all. For 16 virtual cores that was 0.5 ms.
const POLLING_PER_DOUBLING: Duration = Duration::from_micros(250);

/// How often an owner that waits for its helpers looks up, so that a request to stop is heard.
const PATIENCE: Duration = Duration::from_millis(5);

/// What each member does, given its number.
type MemberWork<'a> = &'a (dyn Fn(usize) + Sync);

/// Work that the helpers may take part in.
struct Offer<'a> {
    work: MemberWork<'a>,
    /// Those of the helpers that it is posted to, from member 1 on.
    mailboxes: &'a [Arc<Mailbox<Posted>>],
    /// How long a member that waits polls before it sleeps.
    polling: Duration,
    is_timed: bool,
    group: GroupId,
    panicked: AtomicBool,
}

/// An offer as a mailbox has it. It is really borrowed only until it is withdrawn: see [`Team::run`].
struct Posted(Offer<'static>);

impl Offer<'_> {
    fn take_part(&self, member: usize) {
        for mailbox in self.mailboxes.iter().skip(member * WAKES_PER_MEMBER).take(WAKES_PER_MEMBER)
        {
            mailbox.wake();
        }
        work_log::mark(Mark::Enter(self.group));
        (self.work)(member);
        work_log::mark(Mark::Leave);
    }
}

/// The whole life of a helper.
fn help(member: usize, mailbox: &Mailbox<Posted>) {
    let mut polling = Duration::ZERO;
    while let Some(posted) = mailbox.accept(polling) {
        // SAFETY: the owner keeps an accepted offer alive until `finish`.
        let Posted(offer) = unsafe { &*posted };
        polling = offer.polling;
        let start = offer.is_timed.then(Instant::now);
        if catch_unwind(AssertUnwindSafe(|| offer.take_part(member))).is_err() {
            offer.panicked.store(true, Relaxed);
        }
        if let Some(start) = start {
            mailbox.busy_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
        mailbox.finish();
    }
}

/// The calling thread and its helpers, which start when a task first needs them.
#[derive(Default)]
pub struct Team {
    /// One for each helper that has been started.
    mailboxes: Vec<Arc<Mailbox<Posted>>>,
    is_timed: bool,
    /// The blocks that it packs products in.
    pub block_sizes: BlockSizes,
    /// The caches that those blocks are to fit: by default this machine's.
    pub caches: CacheSizes,
    /// Whether the run has more threads than cores. Members that wait then sleep at once, since polling
    /// would keep a core from one that has work.
    pub is_crowded: bool,
    /// What the budget has left for weights that are prepared, and then kept with their tensor.
    pub spare_bytes: usize,
}

impl Team {
    /// A team with the same settings, and no helpers yet.
    #[must_use]
    pub fn sibling(&self) -> Self {
        Self { mailboxes: Vec::new(), is_timed: false, spare_bytes: 0, ..*self }
    }

    /// Starts keeping each helper's time at work.
    pub fn start_timing(&mut self) {
        self.is_timed = true;
    }

    /// Stops keeping the helpers' times, and returns them as far as the last that worked.
    pub fn stop_timing(&mut self) -> Vec<Duration> {
        self.is_timed = false;
        let mut times = Vec::with_capacity(self.mailboxes.len());
        for mailbox in &self.mailboxes {
            times.push(Duration::from_nanos(mailbox.busy_nanoseconds.swap(0, Relaxed)));
        }
        while times.pop_if(|time| time.is_zero()).is_some() {}
        times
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
        self.par_for_each_watched(threads, items, work, &|| ());
    }

    /// The same for long items. This thread calls `while_waiting` now and then once it has none left.
    pub fn par_for_each_watched<T>(
        &mut self,
        threads: usize,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
        while_waiting: &dyn Fn(),
    ) {
        let members = threads.min(items.len());
        if members <= 1 {
            return items.for_each(work);
        }
        let items = Mutex::new(items);
        // A function of its own, so that the lock is released before the work begins.
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = |_member| {
            while let Some(item) = next() {
                work_log::mark(Mark::Item);
                work(item);
            }
        };
        self.run(members, &drain, while_waiting);
    }

    /// Calls `work(0)` here, and `work(member)` once on each helper below `members` that turns up
    /// before that returns. So `work` must share itself out dynamically. `while_waiting` is called
    /// now and then while helpers finish.
    pub(crate) fn run(&mut self, members: usize, work: MemberWork<'_>, while_waiting: &dyn Fn()) {
        self.start_helpers(members);
        let group = work_log::open(|group| Mark::Fork { group, members });
        let offer = Offer {
            work,
            mailboxes: &self.mailboxes[..self.mailboxes.len().min(members - 1)],
            polling: if self.is_crowded {
                Duration::ZERO
            } else {
                POLLING_PER_DOUBLING * members.ilog2()
            },
            is_timed: self.is_timed,
            group,
            panicked: AtomicBool::new(false),
        };
        // SAFETY: `Withdrawal` takes the offer back and waits for every helper inside it before this
        // function returns or unwinds, so no helper uses it after its borrows end. No other offer can
        // replace this one meanwhile, because the team is borrowed mutably.
        let posted = &Posted(unsafe { std::mem::transmute::<Offer<'_>, Offer<'static>>(offer) });
        let withdrawal = Withdrawal(posted);
        // The last first, so that a member's offer comes after those of the members that it wakes.
        for mailbox in posted.0.mailboxes.iter().rev() {
            mailbox.post(posted);
        }
        posted.0.take_part(0);
        work_log::mark(Mark::Await(group));
        withdrawal.complete(while_waiting);
        work_log::mark(Mark::Resume);
        assert!(!posted.0.panicked.load(Relaxed), "a compute thread panicked");
    }

    /// Starts those of the helpers below `members` that are not there yet.
    fn start_helpers(&mut self, members: usize) {
        for member in self.mailboxes.len() + 1..members {
            let mailbox = Arc::new(Mailbox::default());
            let helpers_end = Arc::clone(&mailbox);
            let builder = std::thread::Builder::new().name("einstream-compute".into());
            // A machine that refuses another thread gets the same result from fewer.
            if builder.spawn(move || help(member, &helpers_end)).is_err() {
                break;
            }
            self.mailboxes.push(mailbox);
        }
    }
}

/// An offer that must be taken back. If the owner panics, dropping this does it.
struct Withdrawal<'a>(&'a Posted);

impl Withdrawal<'_> {
    /// Takes the offer back, and waits until no helper is inside its work.
    fn complete(self, while_waiting: &dyn Fn()) {
        self.withdraw_and_wait(while_waiting);
        std::mem::forget(self);
    }

    fn withdraw_and_wait(&self, while_waiting: &dyn Fn()) {
        let Posted(offer) = self.0;
        for mailbox in offer.mailboxes {
            mailbox.withdraw(self.0);
        }
        for mailbox in offer.mailboxes {
            while !mailbox.await_idle(offer.polling, PATIENCE) {
                while_waiting();
            }
        }
    }
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.withdraw_and_wait(&|| ());
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        for mailbox in &self.mailboxes {
            mailbox.dismiss();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_sleeper_is_woken() {
        const THREADS: usize = 70;
        let mut team = Team::default();
        team.is_crowded = true;
        for _ in 0..20 {
            // No item ends until each thread has one.
            let all_there = Barrier::new(THREADS);
            let leaders = AtomicUsize::new(0);
            team.par_for_each(THREADS, 0..THREADS, |_| {
                leaders.fetch_add(usize::from(all_there.wait().is_leader()), Relaxed);
            });
            assert_eq!(leaders.into_inner(), 1);
        }
    }

    #[test]
    fn each_item_is_done_once_whoever_turns_up() {
        let rng = &mut fastrand::Rng::with_seed(0);
        let mut team = Team::default();
        for _ in 0..3000 {
            team.is_crowded = rng.bool();
            let mut counts = vec![0; rng.usize(..40)];
            team.par_for_each(rng.usize(1..20), counts.iter_mut(), |count| *count += 1);
            assert!(counts.iter().all(|&count| count == 1));
        }
    }

    #[test]
    fn a_team_outlives_a_panic_on_any_member() {
        let mut team = Team::default();
        for culprit in 0..4 {
            let all_there = Barrier::new(4);
            let work = |member| {
                all_there.wait();
                assert_ne!(member, culprit);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| team.run(4, &work, &|| ()))).is_err());
        }
    }
}
