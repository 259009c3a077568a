//! What quantizing borrows from its caller: threads, and room in a memory budget.
//!
//! Whatever this crate allocates in proportion to the input is first declared with
//! [`Host::reserve`], so the caller's pool can refuse it. Only results that the caller keeps are not:
//! the codes of a tensor that is quantized into memory, and a calibrator's statistics.

use einstream_kernels::Team;
use einstream_tensor::Result;

/// The caller's threads and memory budget.
pub trait Host {
    /// The most threads to use.
    fn threads(&self) -> usize;

    /// The size of the whole budget.
    fn budget_bytes(&self) -> usize;

    /// Calls `work` once, with the compute threads.
    fn with_team(&self, work: &mut dyn FnMut(&mut Team));

    /// Counts `bytes` against the budget until the room is dropped, or refuses.
    fn reserve(&self, bytes: usize, purpose: &str) -> Result<Room>;
}

/// Room in a [`Host`]'s budget, which is given back when this is dropped.
#[must_use = "the room is given back at once unless this is kept"]
pub struct Room {
    _reservation: Box<dyn Send + Sync>,
}

impl Room {
    /// Room that lasts as long as the host's own `reservation`.
    pub fn new(reservation: impl Send + Sync + 'static) -> Self {
        Self { _reservation: Box::new(reservation) }
    }
}

/// Calls `work` on each of `items` on the host's threads, each of which allocates at most
/// `thread_bytes` meanwhile.
pub(crate) fn for_each<T>(
    host: &dyn Host,
    thread_bytes: usize,
    mut items: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) -> Result<()> {
    let mut threads = host.threads().min(items.len()).max(1);
    // No code depends on the threads, so fewer do if the budget has no room for all.
    let _room = loop {
        match host.reserve(threads * thread_bytes, "the threads that quantize") {
            Ok(room) => break room,
            Err(_) if threads > 1 => threads /= 2,
            Err(refusal) => return Err(refusal),
        }
    };
    host.with_team(&mut |team| team.par_for_each(threads, &mut items, &work));
    Ok(())
}
