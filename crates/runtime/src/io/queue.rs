//! The transfers that wait for an I/O thread.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::timeline::Activity;

/// A thread that takes a transfer wakes up to this many more for those that are left.
const WAKES_PER_TAKER: usize = 4;

/// Reads and writes, each in the order that they came. Arithmetic waits for reads, so those need not
/// queue behind writes.
pub struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    reads: VecDeque<T>,
    writes: VecDeque<T>,
    is_closed: bool,
    /// The threads that wait for a transfer.
    sleepers: usize,
}

impl<T> State<T> {
    fn pop(&mut self, preferred: Activity) -> Option<(Activity, T)> {
        if !self.writes.is_empty() && (preferred == Activity::Write || self.reads.is_empty()) {
            self.writes.pop_front().map(|item| (Activity::Write, item))
        } else {
            self.reads.pop_front().map(|item| (Activity::Read, item))
        }
    }
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let state = State {
            reads: VecDeque::new(),
            writes: VecDeque::new(),
            is_closed: false,
            sleepers: 0,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds reads or writes, and wakes a thread for them. That one wakes others, since the executor has
    /// better things to do than to wake sixty.
    pub fn extend(&self, activity: Activity, items: impl Iterator<Item = T>) {
        let mut state = self.state();
        let line = if activity == Activity::Write { &mut state.writes } else { &mut state.reads };
        line.extend(items);
        drop(state);
        self.changed.notify_one();
    }

    /// Waits for the next transfer, which is of the `preferred` kind if there is one. Returns `None`
    /// once the queue is closed.
    pub fn take(&self, preferred: Activity) -> Option<(Activity, T)> {
        let mut state = self.state();
        while !state.is_closed {
            if let Some(next) = state.pop(preferred) {
                let left = state.reads.len() + state.writes.len();
                let wakes = left.min(state.sleepers).min(WAKES_PER_TAKER);
                drop(state);
                for _ in 0..wakes {
                    self.changed.notify_one();
                }
                return Some(next);
            }
            state.sleepers += 1;
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.sleepers -= 1;
        }
        None
    }

    /// Ends the threads, which leave what is still queued undone.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.changed.notify_all();
    }
}

#[test]
fn the_preferred_kind_goes_first_and_the_other_is_not_left_waiting() {
    let queue = Queue::new();
    queue.extend(Activity::Write, 0..2);
    queue.extend(Activity::Read, 2..4);
    let preferences = [Activity::Read, Activity::Write, Activity::Read, Activity::Read];
    assert_eq!(preferences.map(|preferred| queue.take(preferred).unwrap().1), [2, 0, 3, 1]);
    queue.extend(Activity::Read, 4..5);
    queue.close();
    assert!(queue.take(Activity::Read).is_none());
}

#[test]
fn as_many_threads_wake_as_there_are_transfers() {
    const THREADS: usize = 23;
    let queue = Queue::new();
    // No thread goes on until each has a transfer.
    let all_have_one = std::sync::Barrier::new(THREADS);
    std::thread::scope(|scope| {
        let take = || {
            let (_, item) = queue.take(Activity::Read).unwrap();
            all_have_one.wait();
            item
        };
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(take)).collect();
        while queue.state().sleepers < THREADS {
            std::thread::yield_now();
        }
        queue.extend(Activity::Read, 0..THREADS);
        let taken: usize = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
        assert_eq!(taken, THREADS * (THREADS - 1) / 2);
    });
}
