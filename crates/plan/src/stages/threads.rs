//! The threads, and the part of the budget that they need before any tile.

use einstream_tensor::{ArrayInfo, Medium, Operation, SIEVE_BYTES};

use crate::forest::Forest;
use crate::request::Request;
use crate::term::{Term, viewed};

/// Every I/O thread gets this much beyond what the job's arrays ask for. Scratch files are read
/// through a sieve too, and a view of one adds its own needs to that.
const SCRATCH_SIEVE_BYTES: usize = SIEVE_BYTES / 16;

/// Files that are smaller than this together get one I/O thread: more would cost more to start than
/// they save.
const MIN_THREADED_IO_BYTES: f64 = 65536.0;

/// Larger files get at least this many, so that a read and a write can overlap.
const MIN_IO_THREADS: usize = 2;

/// Each compute thread beyond two may have this much workspace on top of the machine's share of the
/// budget. With less, its blocks are far smaller than its cache.
const WORKSPACE_BYTES_PER_THREAD: f64 = (512 << 10) as f64;

/// That stops at this share of the budget.
const MAX_WORKSPACE_SHARE: f64 = 0.25;

/// With fewer threads than this, reading ahead keeps them all decoding.
const MIN_THREADS_TO_STAGE: usize = 4;

/// The I/O threads' workspaces take at most the budget divided by this.
const IO_BUDGET_DIVISOR: usize = 3;

/// The kernels have no use for more workspace than this for each element of the largest term.
const USEFUL_BYTES_PER_ELEMENT: f64 = 64.0;

/// Small terms may still take much arithmetic, and workspace limits the threads. So each thread may
/// have up to this many times its least workspace, at a byte for each point of the largest step.
const USEFUL_WORKSPACES_PER_THREAD: usize = 4;

/// The threads of a run, with their working memory.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    /// Threads that compute.
    pub compute: usize,
    /// Bytes for the kernels' packed blocks, for all compute threads together.
    pub workspace_bytes: usize,
    /// Threads that read and write.
    pub io: usize,
    /// Bytes of working memory for each I/O thread.
    pub io_workspace_bytes: usize,
}

impl Threads {
    /// One thread of each kind, with the least that they work in.
    pub fn least(forest: &Forest, request: &Request) -> Self {
        let targets =
            forest.roots.iter().map(|root| viewed(&root.stored, &root.views).workspace_bytes);
        let most_wanted =
            arrays(forest, request).map(|info| info.workspace_bytes).chain(targets).max();
        Self {
            compute: 1,
            workspace_bytes: request.machine.min_workspace_bytes,
            io: 1,
            io_workspace_bytes: most_wanted.unwrap_or(0) + SCRATCH_SIEVE_BYTES,
        }
    }

    /// As many threads and as much workspace as help, within a modest share of the budget.
    pub fn ample(forest: &Forest, request: &Request) -> Self {
        let machine = &request.machine;
        let least = Self::least(forest, request);
        let budget_bytes = request.budget_bytes.saturating_sub(request.reserved_bytes);
        let usual_bytes = budget_bytes as f64 * machine.workspace_percent as f64 / 100.0;
        let is_product = |term: &Term| matches!(term.operation(), Some(Operation::Product { .. }));
        let packing_threads = if forest.terms.iter().any(is_product) { machine.threads } else { 0 };
        let extra_bytes = packing_threads.saturating_sub(2) as f64 * WORKSPACE_BYTES_PER_THREAD;
        let most_bytes = usual_bytes.max(budget_bytes as f64 * MAX_WORKSPACE_SHARE);
        let affordable_bytes = most_bytes.min(usual_bytes + extra_bytes);
        let workspace_bytes = (machine.ideal_workspace_bytes)
            .min(affordable_bytes as usize)
            .min(useful_workspace_bytes(forest, request))
            .max(least.workspace_bytes);
        let io_workspace_bytes = least.io_workspace_bytes + staging_bytes(forest, request);
        let affordable_io_threads = budget_bytes / IO_BUDGET_DIVISOR / io_workspace_bytes;
        Self {
            compute: machine.threads.min(workspace_bytes / least.workspace_bytes),
            workspace_bytes,
            io: useful_io_threads(forest, request).min(affordable_io_threads).max(1),
            io_workspace_bytes,
        }
    }

    /// All their working memory.
    pub fn bytes(&self) -> usize {
        self.workspace_bytes.saturating_add(self.io.saturating_mul(self.io_workspace_bytes))
    }
}

/// The workspace beyond which this job, if it is small, gets no faster.
fn useful_workspace_bytes(forest: &Forest, request: &Request) -> usize {
    let mut largest_term: f64 = 0.0;
    let mut largest_nest: f64 = 0.0;
    for term in &forest.terms {
        largest_term = largest_term.max(forest.len_of(&term.labels));
        if term.as_step().is_some() {
            largest_nest = largest_nest.max(forest.len_of(term.nest_labels()));
        }
    }
    let machine = &request.machine;
    let for_packing = USEFUL_BYTES_PER_ELEMENT * largest_term;
    let for_threads = USEFUL_WORKSPACES_PER_THREAD * machine.threads * machine.min_workspace_bytes;
    for_packing.max(largest_nest.min(for_threads as f64)) as usize
}

fn useful_io_threads(forest: &Forest, request: &Request) -> usize {
    let files = || arrays(forest, request).filter(|info| info.medium != Medium::Memory);
    if files().map(ArrayInfo::bytes).sum::<f64>() < MIN_THREADED_IO_BYTES {
        return 1;
    }
    // They decompress, or copy from the page cache, and either can keep every core busy.
    request.machine.threads.max(MIN_IO_THREADS)
}

/// Room for each I/O thread to decode a chunk aside. Many threads need that to share a tile which is
/// only a few chunks high, since their parts of its buffer then interleave.
fn staging_bytes(forest: &Forest, request: &Request) -> usize {
    let budget_bytes = request.budget_bytes.saturating_sub(request.reserved_bytes);
    let mut most = 0;
    for load in forest.terms.iter().filter_map(|term| term.as_load()) {
        let info = &load.info;
        let (Medium::Coded, Some(chunk)) = (info.medium, &info.chunks) else { continue };
        let has_chunks_across =
            info.order.iter().skip(1).any(|&axis| chunk[axis] < info.shape[axis]);
        // The I/O threads' share of the budget must still have room for enough of them.
        let is_affordable = info.staged_workspace_bytes()
            <= Some(budget_bytes / IO_BUDGET_DIVISOR / MIN_THREADS_TO_STAGE);
        if request.machine.threads >= MIN_THREADS_TO_STAGE && is_affordable && has_chunks_across {
            most = most.max(info.chunk_bytes().unwrap_or(0));
        }
    }
    most
}

/// The arrays as the loads see them, through their views, and then the output.
fn arrays<'a>(forest: &'a Forest, request: &'a Request) -> impl Iterator<Item = &'a ArrayInfo> {
    let loads = forest.terms.iter().filter_map(|term| term.as_load());
    loads.map(|load| &load.info).chain([&request.output])
}
