//! What a piece of work runs with: kernels, threads, workspace, and a way to report progress.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use einstream_tensor::BlockSizes;

use crate::address::{Address, CACHE_LINE};
use crate::caches::CacheSizes;
use crate::isa::{InstructionSet, Kernels};
use crate::work_log::{self, Mark};
use crate::{Resources, Team, Watch};

/// The least workspace in which any task runs, on one thread.
pub const MIN_WORKSPACE_BYTES: usize = 32 << 10;

/// The least that a thread is left with when part of the workspace is set aside: half of
/// [`MIN_WORKSPACE_BYTES`], less what alignment may cost.
pub const MIN_SHARE_BYTES: usize = MIN_WORKSPACE_BYTES / 2 - 2 * CACHE_LINE;

/// Some threads, and the part of the workspace that is theirs.
///
/// A context borrows both mutably, so it cannot be copied. To hand it to a callee and use it again
/// afterwards, pass [`Self::reborrow`]. What the callee sets aside is free again when it returns.
pub struct Context<'a> {
    pub kernels: &'static Kernels,
    pub block_sizes: BlockSizes,
    pub caches: CacheSizes,
    pub progress: Progress<'a>,
    threads: usize,
    /// `None` inside [`Self::share`], where a context has one thread.
    team: Option<&'a mut Team>,
    /// Whole cache lines.
    workspace: &'a mut [u8],
}

/// Reports progress, and learns whether to go on.
#[derive(Clone, Copy)]
pub struct Progress<'a> {
    watch: Watch<'a>,
    /// False inside a larger operation, which counts the same points itself.
    is_counted: bool,
}

impl Progress<'_> {
    /// Reports `points` more done. Returns whether to go on.
    pub fn advance(self, points: usize) -> bool {
        (self.watch)(if self.is_counted { points as f64 } else { 0.0 })
    }
}

impl<'a> Context<'a> {
    /// Uses no more threads than can each have [`MIN_WORKSPACE_BYTES`].
    pub fn new(set: InstructionSet, resources: Resources<'a>) -> Self {
        let Resources { team, threads, workspace, watch } = resources;
        assert!(workspace.len() >= MIN_WORKSPACE_BYTES, "the workspace is too small");
        let threads = threads.clamp(1, workspace.len() / MIN_WORKSPACE_BYTES);
        let skip = workspace.as_ptr().align_offset(CACHE_LINE);
        let len = (workspace.len() - skip) / CACHE_LINE * CACHE_LINE;
        Self {
            kernels: set.kernels(),
            block_sizes: team.block_sizes,
            caches: team.caches.for_blocks(),
            progress: Progress { watch, is_counted: true },
            threads,
            team: Some(team),
            workspace: &mut workspace[skip..skip + len],
        }
    }

    /// The same context, for a while.
    pub fn reborrow(&mut self) -> Context<'_> {
        Context { team: self.team.as_deref_mut(), workspace: self.workspace, ..*self }
    }

    /// Like [`Self::reborrow`], for work whose points a larger operation counts.
    pub fn uncounted(&mut self) -> Context<'_> {
        let mut context = self.reborrow();
        context.progress.is_counted = false;
        context
    }

    /// The context with no more than `threads` threads, but at least one.
    pub fn with_at_most(self, threads: usize) -> Self {
        Self { threads: self.threads.min(threads).max(1), ..self }
    }

    /// The context with no more threads than can each have `grain` of `work`.
    pub fn limited(self, work: f64, grain: f64) -> Self {
        self.with_at_most((work / grain) as usize)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The bytes that are not set aside yet.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.len()
    }

    /// The bytes that [`Self::share`] would give each thread.
    pub fn bytes_per_thread(&self) -> usize {
        self.workspace.len() / self.threads / CACHE_LINE * CACHE_LINE
    }

    /// Sets `len` numbers of the workspace aside, at the start of a cache line. They hold whatever
    /// was there before.
    pub fn take_slice<T: bytemuck::Pod>(&mut self, len: usize) -> &'a mut [T] {
        let bytes = len * size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.take_lines(bytes)[..bytes])
    }

    /// Sets `bytes` aside, rounded up to whole cache lines. The address is good for as long as a
    /// slice from [`Self::take_slice`] would be.
    pub fn take(&mut self, bytes: usize) -> Address {
        Address::of_mut(self.take_lines(bytes))
    }

    fn take_lines(&mut self, bytes: usize) -> &'a mut [u8] {
        let lines = self.workspace.split_off_mut(..bytes.next_multiple_of(CACHE_LINE));
        lines.expect("the blocks outgrew the workspace")
    }

    /// Takes `bytes` of what the budget has left for memory that outlasts the run, if it has so many.
    pub fn claim_spare(&mut self, bytes: usize) -> bool {
        let Some(team) = self.team.as_mut().filter(|team| team.spare_bytes >= bytes) else {
            return false;
        };
        team.spare_bytes -= bytes;
        true
    }

    /// Calls `work` on each of `items`, on any of the threads.
    pub fn for_each<T>(
        &mut self,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        match &mut self.team {
            Some(team) => team.par_for_each(self.threads, items, work),
            None => items.for_each(work),
        }
    }

    /// Runs `work` on several threads at once. Each gets a context of that thread alone, with an
    /// equal part of the workspace, and the queue from which to take numbers below `items`.
    ///
    /// A thread that turns up late may never run `work`, so `work` must drain the queue.
    pub fn share(&mut self, items: usize, work: impl Fn(Context<'_>, &Queue) + Sync) {
        let Self { kernels, block_sizes, caches, progress, threads, .. } = *self;
        let queue = Queue::new(items, threads);
        let bytes = self.bytes_per_thread();
        let start = Address::of_mut(self.workspace);
        let run_member = |member: usize| {
            // SAFETY: `member` is below `threads`, so this part is within the workspace, which is
            // borrowed mutably. Each member is run at most once, so the parts are disjoint.
            let workspace =
                unsafe { std::slice::from_raw_parts_mut(start.add(member * bytes).0, bytes) };
            let solo = Context {
                kernels,
                block_sizes,
                caches,
                progress,
                threads: 1,
                team: None,
                workspace,
            };
            work(solo, &queue);
        };
        match (threads.min(items), &mut self.team) {
            (0, _) => {}
            (1, _) | (_, None) => run_member(0),
            (members, Some(team)) => team.run(members, &run_member, &|| _ = progress.advance(0)),
        }
    }
}

/// Numbered items of work that threads take in order. Each item is given out once.
pub struct Queue {
    next: AtomicUsize,
    items: usize,
    threads: usize,
}

impl Queue {
    pub fn new(items: usize, threads: usize) -> Self {
        Self { next: AtomicUsize::new(0), items, threads: threads.min(items) }
    }

    /// The next item.
    pub fn take_one(&self) -> Option<usize> {
        self.take(1).map(|items| items.start)
    }

    /// The next items, which lie between two consecutive multiples of `run`. Fewer are given as the
    /// queue drains, so that the threads finish together.
    pub fn take(&self, run: usize) -> Option<Range<usize>> {
        let end = |start: usize| {
            let left = self.items - start;
            let fair = if self.threads == 1 { left } else { left.div_ceil(2 * self.threads) };
            start + fair.min(run - start % run)
        };
        let step = |start| (start < self.items).then(|| end(start));
        let start = self.next.fetch_update(Relaxed, Relaxed, step).ok()?;
        if self.threads > 1 {
            work_log::mark(Mark::Item);
        }
        Some(start..end(start))
    }
}
