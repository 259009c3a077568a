//! A little memory that outlives its pool, so that a small job that is repeated does not fault the
//! same pages in each time.
//!
//! The stash's lock is only ever tried, never waited for: a fork may have copied it while another
//! thread held it. Whoever misses the lock does without the stash.

use std::sync::Mutex;

use einstream_tensor::Allocation;

use super::remove_sized;

/// The least recently used first.
static STASH: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

/// The most that the process keeps between runs. It has room for the kernels' workspace on two
/// threads, which is 16 MiB, and a few small tiles.
const MAX_BYTES: usize = 17 << 20;

/// Keeps the search for a size short.
const MAX_ALLOCATIONS: usize = 32;

/// Stashed memory of exactly `len` bytes, if there is any.
pub fn take(len: usize) -> Option<Allocation> {
    let mut stash = STASH.try_lock().ok()?;
    remove_sized(&mut stash, len)
}

/// Stashes `allocations`, and frees the oldest memory that there is then no room for.
pub fn keep(allocations: Vec<Allocation>) {
    let Ok(mut stash) = STASH.try_lock() else { return };
    stash.extend(allocations.into_iter().filter(|allocation| allocation.len() <= MAX_BYTES));
    free_oldest(&mut stash, MAX_BYTES);
}

/// Frees stashed memory beyond `max_bytes`.
pub fn shrink_to(max_bytes: usize) {
    if let Ok(mut stash) = STASH.try_lock() {
        free_oldest(&mut stash, max_bytes);
    }
}

fn free_oldest(stash: &mut Vec<Allocation>, max_bytes: usize) {
    let mut bytes: usize = stash.iter().map(|allocation| allocation.len()).sum();
    while stash.len() > MAX_ALLOCATIONS || bytes > max_bytes {
        bytes -= stash.remove(0).len();
    }
}
