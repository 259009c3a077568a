//! The transfers that wait for an I/O thread.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::timeline::Activity;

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
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let state = State { reads: VecDeque::new(), writes: VecDeque::new(), is_closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds reads or writes, and wakes threads for them.
    pub fn extend(&self, activity: Activity, items: impl ExactSizeIterator<Item = T>) {
        let is_one = items.len() == 1;
        let mut state = self.state();
        let line = if activity == Activity::Write { &mut state.writes } else { &mut state.reads };
        line.extend(items);
        drop(state);
        if is_one { self.changed.notify_one() } else { self.changed.notify_all() }
    }

    /// Waits for the next transfer, which is of the `preferred` kind if there is one. Returns `None`
    /// once the queue is closed.
    pub fn take(&self, preferred: Activity) -> Option<(Activity, T)> {
        let mut state = self.state();
        while !state.is_closed {
            let writes_next = !state.writes.is_empty()
                && (preferred == Activity::Write || state.reads.is_empty());
            if writes_next {
                return state.writes.pop_front().map(|item| (Activity::Write, item));
            }
            if let Some(item) = state.reads.pop_front() {
                return Some((Activity::Read, item));
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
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
