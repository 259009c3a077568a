//! Memory that outlives its pool, so that a small job that is repeated does not fault the same pages in
//! each time. That is [`USUAL_BYTES`], or after a run on many threads a little over their workspace: 87 MiB for 16.
//!
//! The stash's lock is only ever tried, never waited for: a fork may have copied it while another
//! thread held it. Whoever misses the lock does without the stash.

use std::sync::Mutex;

use einstream_tensor::Allocation;

use super::remove_sized;

/// The least recently used first.
static STASH: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

/// What may be kept outside any budget. It has room for the kernels' workspace on two threads, which is
/// 16 MiB, and a few small tiles.
pub const USUAL_BYTES: usize = 17 << 20;

/// Keeps the search for a size short.
const MAX_ALLOCATIONS: usize = 32;

/// Stashed memory of exactly `len` bytes, if there is any.
pub fn take(len: usize) -> Option<Allocation> {
    let mut stash = STASH.try_lock().ok()?;
    remove_sized(&mut stash, len)
}

/// What is kept between the runs of a job on `threads` threads: their workspace, and a few small tiles.
pub fn bytes_for(threads: usize) -> usize {
    const SMALL_TILES_BYTES: usize = 1 << 20;
    USUAL_BYTES.max(einstream_backend::ideal_workspace_bytes(threads) + SMALL_TILES_BYTES)
}

/// Stashed memory for a workspace of `len` bytes. It may be the start of a larger one: the runs of one job
/// differ in their workspaces, and would otherwise push each other's out. Whatever is then left or unused
/// is outside the run's pool, so no more than `max_unused_bytes` is.
pub fn take_workspace(len: usize, max_unused_bytes: usize) -> Option<Allocation> {
    let mut stash = STASH.try_lock().ok()?;
    let suits = |&at: &usize| (len..=len.max(max_unused_bytes)).contains(&stash[at].len());
    let best = (0..stash.len()).filter(suits).min_by_key(|&at| stash[at].len());
    let mut workspace = best.map(|at| stash.remove(at));
    let surplus = workspace.as_ref().map_or(0, |workspace| workspace.len() - len);
    free_oldest(&mut stash, max_unused_bytes - surplus);
    if let Some(workspace) = &mut workspace {
        workspace.set_len(len);
    }
    workspace
}

/// Stashes `allocations`, and frees the oldest memory beyond `max_bytes`.
pub fn keep(allocations: Vec<Allocation>, max_bytes: usize) {
    let Ok(mut stash) = STASH.try_lock() else { return };
    for mut allocation in allocations {
        allocation.set_len(allocation.capacity());
        if allocation.len() <= max_bytes {
            stash.push(allocation);
        }
    }
    free_oldest(&mut stash, max_bytes);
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
