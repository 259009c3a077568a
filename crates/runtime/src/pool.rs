//! The pool: where large memory comes from, and what holds it to a limit.
//!
//! A [`Pool`] gives out two things, and counts both against its limit until they are dropped:
//!
//! - a [`Buffer`], which is bytes. When it is dropped its memory stays in the pool, *idle*, so that the
//!   next tile of that size needs no fresh pages. Idle memory is freed as soon as its room is needed.
//! - a [`Reservation`], which is only room. It stands for memory that other code allocates, such as a
//!   table of scales.
//!
//! Each request says what it is for, and a refusal repeats that.

mod filling;
mod stash;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Allocation, Error, ErrorKind, OptionName, Result, format_size, message};

pub(crate) use filling::Filling;

/// Memory up to a limit. A clone is another handle to the same pool.
#[derive(Clone)]
pub struct Pool {
    limit_bytes: usize,
    limit_kind: LimitKind,
    ledger: Arc<Mutex<Ledger>>,
}

/// Where a pool's limit comes from, which decides whose fault a refusal is.
#[derive(Clone, Copy)]
enum LimitKind {
    /// The planner promised that the run needs no more, so a refusal is a bug in its memory model.
    PlannedPeak,
    /// The user allows no more, and can raise that. The limit may be a little over this budget.
    Budget { budget_bytes: usize },
}

/// What a pool holds.
#[derive(Default)]
struct Ledger {
    /// Bytes in buffers, in reservations and in `idle`.
    held_bytes: usize,
    /// The most that `held_bytes` has been.
    peak_bytes: usize,
    /// Memory that waits to be used again, the least recently used first.
    idle: Vec<Allocation>,
    /// If this pool is a part of another: its room there. It is given back after `idle` is freed.
    room: Option<Reservation>,
    /// So much is stashed when it ends, if that is more than usual.
    kept_bytes: usize,
}

impl Ledger {
    fn idle_bytes(&self) -> usize {
        self.idle.iter().map(|allocation| allocation.len()).sum()
    }

    fn add(&mut self, bytes: usize) {
        self.held_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.held_bytes);
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // What a part stashed would be outside the budget while the run goes on.
        if self.room.is_none() {
            stash::keep(std::mem::take(&mut self.idle), self.kept_bytes.max(stash::USUAL_BYTES));
        }
    }
}

/// Takes the most recently used allocation of exactly `len` bytes out of `allocations`.
fn remove_sized(allocations: &mut Vec<Allocation>, len: usize) -> Option<Allocation> {
    let position = allocations.iter().rposition(|allocation| allocation.len() == len)?;
    Some(allocations.remove(position))
}

impl Pool {
    /// A pool for work that has no plan. To ask for more than `budget_bytes` is an error of the kind
    /// [`ErrorKind::Memory`], which tells the user to allow more.
    pub fn for_budget(budget_bytes: usize) -> Self {
        Self {
            limit_bytes: budget_bytes,
            limit_kind: LimitKind::Budget { budget_bytes },
            ledger: Arc::default(),
        }
    }

    /// The same pool, with `bytes` added to its limit.
    pub(crate) fn with_allowance(self, bytes: usize) -> Self {
        Self { limit_bytes: self.limit_bytes.saturating_add(bytes), ..self }
    }

    /// A pool for a run whose plan says that it holds at most `peak_bytes`.
    pub(crate) fn for_plan(peak_bytes: usize) -> Self {
        Self { limit_bytes: peak_bytes, limit_kind: LimitKind::PlannedPeak, ledger: Arc::default() }
    }

    /// A pool for one lane, which takes `bytes` of this one for as long as it or its buffers live. Lanes
    /// then share no lock, and each touches its memory first, which puts that on its NUMA node.
    pub(crate) fn part(&self, bytes: usize) -> Result<Self> {
        let part = Self::for_plan(bytes);
        part.ledger().room = Some(self.reserve(bytes, "a lane's tiles")?);
        Ok(part)
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `len` bytes that start on a cache line. They may hold anything: they are not zeroed.
    pub fn take(&self, len: usize, purpose: &str) -> Result<Buffer> {
        let mut ledger = self.ledger();
        let allocation = match remove_sized(&mut ledger.idle, len) {
            Some(allocation) => allocation,
            None => {
                self.make_room(&mut ledger, len, purpose)?;
                let allocation = match stash::take(len) {
                    Some(allocation) => allocation,
                    None => Allocation::new(len)?,
                };
                ledger.add(len);
                allocation
            }
        };
        Ok(Buffer { allocation: Some(allocation), pool: self.clone() })
    }

    /// `len` bytes for the kernels of a job on `threads` threads to pack blocks in. If the buffer is the
    /// last to be dropped, the next run gets it again. On 64 cores, freeing it would take a sixth of a
    /// 10 ms job.
    ///
    /// A small run between two large ones, such as a check, keeps their workspace too, if the job's
    /// `spare_bytes` have room for it. They are lessened by that room.
    pub(crate) fn take_workspace(
        &self,
        len: usize,
        threads: usize,
        spare_bytes: &mut usize,
    ) -> Result<Buffer> {
        let kept_bytes = stash::bytes_for(threads);
        let borrowed_bytes = (kept_bytes - stash::USUAL_BYTES).min(*spare_bytes);
        *spare_bytes -= borrowed_bytes;
        let mut ledger = self.ledger();
        self.make_room(&mut ledger, len, "packing")?;
        let allocation = match stash::take_workspace(len, stash::USUAL_BYTES + borrowed_bytes) {
            Some(allocation) => allocation,
            None => Allocation::new(len)?,
        };
        ledger.add(len);
        ledger.kept_bytes = kept_bytes;
        Ok(Buffer { allocation: Some(allocation), pool: self.clone() })
    }

    /// Room for `bytes` that the caller allocates itself, and frees before it drops the reservation.
    pub fn reserve(&self, bytes: usize, purpose: &str) -> Result<Reservation> {
        let mut ledger = self.ledger();
        self.make_room(&mut ledger, bytes, purpose)?;
        ledger.add(bytes);
        Ok(Reservation { bytes, pool: self.clone() })
    }

    /// Frees idle memory until `bytes` more are within the limit.
    fn make_room(&self, ledger: &mut Ledger, bytes: usize, purpose: &str) -> Result<()> {
        while bytes > self.limit_bytes - ledger.held_bytes {
            if ledger.idle.is_empty() {
                return Err(self.refusal(bytes, ledger.held_bytes, purpose));
            }
            let oldest = ledger.idle.remove(0);
            ledger.held_bytes -= oldest.len();
        }
        // Work under a budget is many runs, and what the earlier ones have stashed counts too.
        if matches!(self.limit_kind, LimitKind::Budget { .. }) {
            stash::shrink_to(self.limit_bytes - ledger.held_bytes - bytes);
        }
        Ok(())
    }

    fn refusal(&self, wanted: usize, held: usize, purpose: &str) -> Error {
        let limit = self.limit_bytes;
        match self.limit_kind {
            LimitKind::PlannedPeak => Error::new(
                ErrorKind::Io,
                format!(
                    "a fault in einstream: {wanted} bytes for {purpose} beside {held} exceed the planned {limit}"
                ),
            ),
            LimitKind::Budget { budget_bytes } => {
                let [limit, wanted, held] =
                    [budget_bytes, wanted, held].map(|bytes| format_size(bytes as f64));
                let refusal = message!(
                    "a memory budget of {limit} has no room for {purpose} ({wanted}, beside {held} in use); give a larger ",
                    OptionName::Memory
                );
                Error::of_kind(ErrorKind::Memory, refusal)
            }
        }
    }

    /// Frees its idle memory.
    pub(crate) fn free_idle(&self) {
        let mut ledger = self.ledger();
        ledger.held_bytes -= ledger.idle_bytes();
        ledger.idle.clear();
    }

    /// The most bytes that it may hold.
    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// The bytes in buffers and reservations that are alive.
    pub fn used_bytes(&self) -> usize {
        let ledger = self.ledger();
        ledger.held_bytes - ledger.idle_bytes()
    }

    /// The bytes that it holds now, idle memory included.
    pub fn held_bytes(&self) -> usize {
        self.ledger().held_bytes
    }

    /// The most bytes that it has held at one time.
    pub fn peak_bytes(&self) -> usize {
        self.ledger().peak_bytes
    }
}

/// Bytes from a [`Pool`], which go back to it when this is dropped.
pub struct Buffer {
    /// `None` only while the buffer is being dropped.
    allocation: Option<Allocation>,
    pool: Pool,
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.allocation.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.allocation.as_deref_mut().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.ledger().idle.extend(self.allocation.take());
    }
}

/// Room in a [`Pool`] for memory that is allocated elsewhere. It is given back when this is dropped.
#[must_use = "the room is given back at once unless this is kept"]
pub struct Reservation {
    bytes: usize,
    pool: Pool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.ledger().held_bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_memory_makes_room_and_buffers_in_use_do_not() {
        let pool = Pool::for_plan(1000);
        let first = pool.take(600, "a test").unwrap();
        assert_eq!(first.as_ptr().addr() % 64, 0);
        assert!(pool.take(500, "a test").is_err());
        drop(first);
        assert_eq!(pool.take(500, "a test").unwrap().len(), 500);
        assert_eq!(pool.peak_bytes(), 600);
    }

    #[test]
    fn a_reservation_takes_room_until_it_is_dropped() {
        let pool = Pool::for_budget(1000);
        drop(pool.take(600, "a test").unwrap());
        assert_eq!((pool.held_bytes(), pool.used_bytes()), (600, 0));

        let reservation = pool.reserve(700, "a table").unwrap();
        assert_eq!((pool.held_bytes(), pool.used_bytes()), (700, 700));
        assert!(pool.take(301, "a test").is_err());
        assert!(pool.reserve(usize::MAX, "a test").is_err());

        drop(reservation);
        assert!(pool.take(1000, "a test").is_ok());
    }

    #[test]
    fn a_refusal_blames_the_plan_or_asks_for_a_larger_budget() {
        let fault = Pool::for_plan(10).take(11, "a tile").err().unwrap();
        assert_eq!(fault.kind(), ErrorKind::Io);
        assert!(fault.to_string().starts_with("a fault in einstream: 11 bytes for a tile"));

        let refusal = Pool::for_budget(10).take(11, "a slab").err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::Memory);
        assert!(refusal.to_string().contains("no room for a slab"));
        assert!(refusal.to_string().ends_with("give a larger --memory"));
    }
}
