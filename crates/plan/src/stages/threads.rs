//! The threads, and the part of the budget that they need before any tile.

use einstream_tensor::{ArrayInfo, Link, Medium, Operation, SIEVE_BYTES};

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

/// An uncompressed chunk is gathered and written in pieces of up to this size, if all threads' pieces then take at most the
/// budget divided by that. The system needs a quarter less time for such pieces than for those of a sieve.
const MAX_GATHERED_BYTES: usize = 1 << 20;
const GATHERING_BUDGET_DIVISOR: usize = 32;

/// A job on a server has up to this many, within that share of the budget. They mostly wait, each for the many
/// requests of one tile.
const REMOTE_IO_THREADS: usize = Link::TILES_IN_FLIGHT;
const REMOTE_IO_BUDGET_DIVISOR: usize = 8;

/// The requests in flight may take this share of the budget. They land in tiles, which must be about as large.
const WINDOW_SHARE: f64 = 0.5;

/// The same in a job with products, which need their tiles to be large, and read less for each second.
const WINDOW_SHARE_WITH_PRODUCTS: f64 = 0.125;

/// With less of that for each I/O thread, chunks of the usual sizes would take several requests.
const WINDOW_BYTES_PER_THREAD: usize = 6 << 20;

/// They take at least this much, and gain nothing from more than that.
const MIN_WINDOW_BYTES: usize = 1 << 20;
const MAX_WINDOW_BYTES: usize = 512 << 20;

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
    /// Bytes for the requests to servers that are in flight.
    pub window_bytes: usize,
    /// Bytes that the allocator keeps beyond those: a quarter as much in gaps between responses, and half as much
    /// again if other threads upload, since each has a heap of its own.
    pub idle_bytes: usize,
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
            window_bytes: if remote_bytes(forest, request).is_some() {
                MIN_WINDOW_BYTES
            } else {
                0
            },
            idle_bytes: 0,
        }
    }

    /// As many threads and as much workspace as help, within a modest share of the budget.
    pub fn ample(forest: &Forest, request: &Request) -> Self {
        let machine = &request.machine;
        let least = Self::least(forest, request);
        let budget_bytes = request.budget_bytes.saturating_sub(request.reserved_bytes);
        let usual_bytes = budget_bytes as f64 * machine.workspace_percent as f64 / 100.0;
        let is_product = |term: &Term| matches!(term.operation(), Some(Operation::Product { .. }));
        let has_products = forest.terms.iter().any(is_product);
        let packing_threads = if has_products { machine.threads } else { 0 };
        let extra_bytes = packing_threads.saturating_sub(2) as f64 * WORKSPACE_BYTES_PER_THREAD;
        let most_bytes = usual_bytes.max(budget_bytes as f64 * MAX_WORKSPACE_SHARE);
        let affordable_bytes = most_bytes.min(usual_bytes + extra_bytes);
        let workspace_bytes = (machine.ideal_workspace_bytes)
            .min(affordable_bytes as usize)
            .min(useful_workspace_bytes(forest, request))
            .max(least.workspace_bytes);
        let io_workspace_bytes = (least.io_workspace_bytes + staging_bytes(forest, request))
            .max(gathering_bytes(request));
        let affordable_io_threads = budget_bytes / IO_BUDGET_DIVISOR / io_workspace_bytes;
        let mut io = useful_io_threads(forest, request).min(affordable_io_threads).max(1);
        let mut window_bytes = 0;
        if let Some(bytes) = remote_bytes(forest, request) {
            let share = if has_products { WINDOW_SHARE_WITH_PRODUCTS } else { WINDOW_SHARE };
            // A request takes up to twice its length, with its connection's buffer.
            let useful_bytes = (share * budget_bytes as f64).min(2.0 * bytes) as usize;
            window_bytes = useful_bytes.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
            let affordable = budget_bytes / REMOTE_IO_BUDGET_DIVISOR / io_workspace_bytes;
            io = io.max(
                affordable
                    .min(REMOTE_IO_THREADS)
                    .min((window_bytes / WINDOW_BYTES_PER_THREAD).max(2)),
            );
        }
        Self {
            compute: machine.threads.min(workspace_bytes / least.workspace_bytes),
            workspace_bytes,
            io,
            io_workspace_bytes,
            window_bytes,
            idle_bytes: window_bytes / 4 * if request.output.link.is_some() { 3 } else { 1 },
        }
    }

    /// All their working memory.
    pub fn bytes(&self) -> usize {
        let io_bytes = self.io.saturating_mul(self.io_workspace_bytes);
        self.workspace_bytes
            .saturating_add(io_bytes)
            .saturating_add(self.window_bytes + self.idle_bytes)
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

/// The size of the arrays that are on servers, if any is.
fn remote_bytes(forest: &Forest, request: &Request) -> Option<f64> {
    let remote = arrays(forest, request).filter(|info| info.link.is_some());
    remote.map(ArrayInfo::bytes).reduce(|sum, bytes| sum + bytes)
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

/// The room in which each I/O thread would best gather its pieces of the output's chunks, if those are uncompressed.
fn gathering_bytes(request: &Request) -> usize {
    let output = &request.output;
    let chunk_bytes = output.chunk_bytes().filter(|_| output.medium == Medium::Plain).unwrap_or(0);
    let budget_bytes = request.budget_bytes.saturating_sub(request.reserved_bytes);
    let threads = request.machine.threads.max(MIN_IO_THREADS);
    chunk_bytes.min(MAX_GATHERED_BYTES).min(budget_bytes / GATHERING_BUDGET_DIVISOR / threads)
}

/// The arrays as the loads see them, through their views, and then the output.
fn arrays<'a>(forest: &'a Forest, request: &'a Request) -> impl Iterator<Item = &'a ArrayInfo> {
    let loads = forest.terms.iter().filter_map(|term| term.as_load());
    loads.map(|load| &load.info).chain([&request.output])
}
