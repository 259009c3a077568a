//! Threads and workspace, and how work is shared out among them.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::address::{Address, CACHE_LINE};
use crate::isa::{InstructionSet, Kernels};
use crate::{Resources, Team, Watch};

/// The least workspace in which any task runs, on one thread.
pub const MIN_WORKSPACE_BYTES: usize = 32 << 10;

/// The least that a thread is left with when part of the workspace is set aside.
pub const MIN_SHARE_BYTES: usize = MIN_WORKSPACE_BYTES / 2 - 2 * CACHE_LINE;

/// Some threads, and the part of the workspace that is theirs.
#[derive(Clone, Copy)]
pub struct Crew<'a> {
    pub kernels: &'static Kernels,
    pub threads: usize,
    team: &'a Team,
    workspace: Address,
    pub workspace_bytes: usize,
    watch: Watch<'a>,
    /// False inside another operation, which counts the same points itself.
    counts: bool,
}

impl<'a> Crew<'a> {
    pub fn new(set: InstructionSet, resources: Resources<'a>) -> Self {
        let Resources { team, threads, workspace, watch } = resources;
        assert!(workspace.len() >= MIN_WORKSPACE_BYTES, "the workspace is too small");
        let skip = workspace.as_ptr().align_offset(CACHE_LINE);
        Self {
            kernels: set.kernels(),
            threads: threads.clamp(1, workspace.len() / MIN_WORKSPACE_BYTES),
            team,
            workspace: Address(workspace.as_mut_ptr()).add(skip),
            workspace_bytes: (workspace.len() - skip) / CACHE_LINE * CACHE_LINE,
            watch,
            counts: true,
        }
    }

    /// Sets `bytes` of the workspace aside, at the start of a cache line.
    pub fn take(&mut self, bytes: usize) -> Address {
        let bytes = bytes.next_multiple_of(CACHE_LINE);
        assert!(bytes <= self.workspace_bytes, "the blocks outgrew the workspace");
        let start = self.workspace;
        self.workspace = start.add(bytes);
        self.workspace_bytes -= bytes;
        start
    }

    /// Sets `len` numbers of the workspace aside. Copies of the crew that were made before must not
    /// be used while they are.
    pub fn take_slice<T: bytemuck::Pod>(&mut self, len: usize) -> &'a mut [T] {
        // SAFETY: the bytes are set aside, aligned and initialised, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts_mut(self.take(len * size_of::<T>()).0.cast(), len) }
    }

    /// Calls `work` on each of `items`, on any of the threads.
    pub fn for_each<T>(
        &self,
        items: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        self.team.for_each(self.threads, items, work);
    }

    pub fn block_sizes(&self) -> einstream_tensor::BlockSizes {
        self.team.block_sizes
    }

    /// The crew with no more threads than can each have `grain` of `work`.
    pub fn limited(self, work: f64, grain: f64) -> Self {
        Self { threads: self.threads.min((work / grain) as usize).max(1), ..self }
    }

    /// The crew for work that is part of a larger operation.
    pub fn uncounted(self) -> Self {
        Self { counts: false, ..self }
    }

    /// Reports `points` more done. Returns whether to go on.
    pub fn advance(&self, points: usize) -> bool {
        (self.watch)(if self.counts { points as f64 } else { 0.0 })
    }

    /// Runs `work` on each thread, with a crew of that thread alone and a queue of `items`.
    pub fn share(&self, items: usize, work: impl Fn(Crew<'a>, &Queue) + Sync) {
        let queue = Queue { next: AtomicUsize::new(0), items, threads: self.threads };
        let workspace_bytes = self.workspace_bytes / self.threads / CACHE_LINE * CACHE_LINE;
        let job = |member: usize| {
            let workspace = self.workspace.add(member * workspace_bytes);
            work(Self { threads: 1, workspace, workspace_bytes, ..*self }, &queue);
        };
        match self.threads.min(items) {
            0 => {}
            1 => job(0),
            members => self.team.run(members, &job, &|| _ = self.advance(0)),
        }
    }
}

/// Numbered items of work that threads take in order.
pub struct Queue {
    next: AtomicUsize,
    items: usize,
    threads: usize,
}

impl Queue {
    /// The next items, from within one aligned run of `run`. Fewer are given as the queue drains,
    /// so that the threads finish together.
    pub fn take(&self, run: usize) -> Option<Range<usize>> {
        let end = |start: usize| {
            let left = self.items - start;
            let fair = if self.threads == 1 { left } else { left.div_ceil(2 * self.threads) };
            start + fair.min(run - start % run)
        };
        let step = |start| (start < self.items).then(|| end(start));
        self.next.fetch_update(Relaxed, Relaxed, step).ok().map(|start| start..end(start))
    }
}
