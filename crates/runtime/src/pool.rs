//! The buffer pool, from which a run takes all its large memory, and which enforces the plan's peak.
#![allow(unsafe_code, reason = "several I/O threads fill disjoint parts of one buffer")]

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Block, Error, ErrorKind, Result};

/// Memory that outlives a run, so that a repeated small job does not fault it in again.
static STASH: Mutex<Vec<Block>> = Mutex::new(Vec::new());
const MAX_STASH_BYTES: usize = 17 << 20;
const MAX_STASH_BLOCKS: usize = 32;

#[derive(Default)]
struct State {
    /// Bytes in blocks, the idle ones included.
    held: usize,
    peak: usize,
    /// Blocks that wait to be used again, the least recently used first.
    idle: Vec<Block>,
}

impl Drop for State {
    fn drop(&mut self) {
        // Never waiting for this lock keeps the pool safe after a fork.
        let Ok(mut stash) = STASH.try_lock() else { return };
        stash.extend(self.idle.drain(..).filter(|block| block.len() <= MAX_STASH_BYTES));
        while stash.len() > MAX_STASH_BLOCKS
            || stash.iter().map(|block| block.len()).sum::<usize>() > MAX_STASH_BYTES
        {
            stash.remove(0);
        }
    }
}

/// A handle to the pool.
#[derive(Clone)]
pub struct Pool {
    limit: usize,
    state: Arc<Mutex<State>>,
}

fn remove_sized(blocks: &mut Vec<Block>, len: usize) -> Option<Block> {
    Some(blocks.remove(blocks.iter().rposition(|block| block.len() == len)?))
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Arc::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `len` bytes of any content, for `purpose`. Frees idle blocks to make room.
    pub fn take(&self, len: usize, purpose: &str) -> Result<Buffer> {
        let mut state = self.state();
        if let Some(block) = remove_sized(&mut state.idle, len) {
            return Ok(Buffer { block: Some(block), pool: self.clone() });
        }
        while state.held.saturating_add(len) > self.limit {
            if state.idle.is_empty() {
                let (held, limit) = (state.held, self.limit);
                let message = format!(
                    "a fault in einstream: {len} bytes for {purpose} beside {held} exceed the planned {limit}"
                );
                return Err(Error::new(ErrorKind::Io, message));
            }
            state.held -= state.idle.remove(0).len();
        }
        let stashed = STASH.try_lock().ok().and_then(|mut stash| remove_sized(&mut stash, len));
        let block = stashed.map_or_else(|| Block::new(len), Ok)?;
        state.held += len;
        state.peak = state.peak.max(state.held);
        Ok(Buffer { block: Some(block), pool: self.clone() })
    }

    pub fn held_bytes(&self) -> usize {
        self.state().held
    }

    pub fn peak_bytes(&self) -> usize {
        self.state().peak
    }
}

/// A block that is pinned: it goes back to the pool when this drops.
pub struct Buffer {
    block: Option<Block>,
    pool: Pool,
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.block.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.block.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.state().idle.extend(self.block.take());
    }
}

/// A buffer that is being filled in parts, and cannot be read until they are all dropped.
pub struct Filling {
    buffer: Arc<Buffer>,
    /// The bytes that no part has yet.
    rest: Part,
}

/// Bytes of a buffer that one thread has to itself.
pub struct Part {
    _owner: Arc<Buffer>,
    start: *mut u8,
    len: usize,
}

// SAFETY: a part is like a `&mut [u8]`, kept alive by its owner.
unsafe impl Send for Part {}

impl Filling {
    pub fn new(mut buffer: Buffer) -> Self {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        let buffer = Arc::new(buffer);
        Self { rest: Part { _owner: Arc::clone(&buffer), start, len }, buffer }
    }

    /// The next `len` bytes.
    pub fn part(&mut self, len: usize) -> Part {
        assert!(len <= self.rest.len, "a part reaches past its buffer");
        let start = self.rest.start;
        (self.rest.start, self.rest.len) = (start.wrapping_add(len), self.rest.len - len);
        Part { _owner: Arc::clone(&self.buffer), start, len }
    }

    /// The buffer, if no part is left.
    pub fn finish(self) -> Option<Buffer> {
        drop(self.rest);
        Arc::into_inner(self.buffer)
    }
}

impl Part {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: parts never overlap, the owner keeps the bytes alive and in place, and nothing
        // reads the buffer until `Filling::finish` has seen that no part is left.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_blocks_make_room_and_pinned_ones_do_not() {
        let pool = Pool::new(1000);
        let first = pool.take(600, "a test").unwrap();
        assert_eq!(first.as_ptr().addr() % 64, 0);
        assert!(pool.take(500, "a test").is_err());
        drop(first);
        assert_eq!(pool.take(500, "a test").unwrap().len(), 500);
        assert_eq!(pool.peak_bytes(), 600);
    }
}
