//! How many threads a stage keeps busy.
//!
//! Three things stand between the threads and a perfect share: a call that is too small for all of a
//! lane's threads, lanes that have nothing left while others finish, and main memory, whose bandwidth
//! all share. The figures for barriers and NUMA nodes are nominal.

use einstream_tensor::Medium;

use super::Tree;
use crate::lanes::{Lanes, Sharing};
use crate::machine::{Machine, Resource};
use crate::plan::Totals;

/// Fewer threads than this gain nothing from lanes, unless decoding or unpacking is much of their
/// work, or orbits keep their tiles small.
const MIN_THREADS_FOR_LANES: usize = 4;

/// For compressed inputs, the number of lanes goes down in steps of itself over this...
const COUNT_STEP_DIVISOR: usize = 10;

/// ...until there is only one for so many threads.
const MAX_THREADS_PER_DECODER: usize = 8;

/// The kernels give a call one thread for about this much work.
const THREAD_GRAIN_SECONDS: f64 = 10e-6;

/// The fixed cost of a task includes the barriers of two threads. Each doubling adds this share of it.
const BARRIER_SHARE: f64 = 0.75;

/// Lanes end unevenly and map their tiles afresh, so they must promise to be this much faster.
const LANE_SLOWDOWN: f64 = 1.05;

/// How much longer traffic takes for a lane that spans NUMA nodes, where much of it is remote.
const REMOTE_TRAFFIC_SLOWDOWN: f64 = 1.6;

/// The same for arithmetic, whose packed blocks are then shared between the nodes.
const REMOTE_ARITHMETIC_SLOWDOWN: f64 = 1.15;

/// The I/O threads of a plan.
#[derive(Clone, Copy)]
pub struct IoThreads {
    pub count: usize,
    /// The working memory of each.
    pub workspace_bytes: usize,
}

/// The threads of a stage under one tiling.
#[derive(Clone, Copy)]
pub struct Parallelism<'a> {
    machine: &'a Machine,
    pub lanes: Lanes,
    /// How many lanes have work, on average.
    pub busy_lanes: f64,
}

impl<'a> Parallelism<'a> {
    /// For `lanes` that divide `items`, which are units or turns of a sum, among them.
    pub fn new(machine: &'a Machine, lanes: Lanes, items: f64) -> Self {
        let busy_lanes = if lanes.is_single() {
            1.0
        } else {
            items / (items / lanes.count as f64).ceil() / LANE_SLOWDOWN
        };
        Self { machine, lanes, busy_lanes }
    }

    /// How large a tile may be and still be in a lane's cache for the next step.
    pub fn cache_bytes(self) -> f64 {
        self.machine.cache_bytes as f64 / self.lanes.count as f64
    }

    /// How many of a lane's threads work on a call that would take one of them `seconds`.
    pub fn threads_for(self, seconds: f64) -> f64 {
        let threads = self.lanes.threads as f64;
        (seconds / THREAD_GRAIN_SECONDS).clamp(threads.min(2.0), threads)
    }

    /// The time of `calls` calls on `threads` threads each, if one takes one thread the time `alone`.
    pub fn cost_of_calls(self, alone: &Totals, calls: f64, threads: f64) -> Totals {
        let busy_threads = threads * self.busy_lanes;
        let spans_nodes = !self.lanes.count.is_multiple_of(self.machine.remote_nodes + 1);
        let mut totals = Totals::default();
        for (resource, streams, remote_slowdown) in [
            (Resource::Arithmetic, busy_threads, REMOTE_ARITHMETIC_SLOWDOWN),
            (Resource::Cache, busy_threads, REMOTE_TRAFFIC_SLOWDOWN),
            (Resource::Memory, self.memory_streams(busy_threads), REMOTE_TRAFFIC_SLOWDOWN),
        ] {
            let seconds = alone.seconds_by_resource[resource as usize] * calls / streams;
            totals.spend(resource, if spans_nodes { seconds * remote_slowdown } else { seconds });
        }
        let doublings = if threads > 2.0 { (threads / 2.0).log2() } else { 0.0 };
        totals.spend(Resource::Tasks, self.task_seconds(calls * (1.0 + BARRIER_SHARE * doublings)));
        totals
    }

    /// How many threads' bandwidth `threads` threads get from main memory.
    pub fn memory_streams(self, threads: f64) -> f64 {
        threads.min(self.machine.memory_streams())
    }

    /// The time that it takes to start `tasks` tasks.
    pub fn task_seconds(self, tasks: f64) -> f64 {
        tasks * self.machine.task_nanoseconds as f64 * 1e-9 / self.busy_lanes
    }
}

/// The lanes that are worth trying for `tree`, the most first. Their counts halve, down to one for each
/// NUMA node.
pub fn lanes_to_try(tree: &Tree, uses_orbits: bool, machine: &Machine) -> Vec<Lanes> {
    // Skipping goes through the tiles in order, and so does a compressed stream without chunks.
    let needs_order = tree.loads().any(|load| {
        // The zeros of a half are few to pass over one by one.
        let stored = load.packed.as_ref().unwrap_or(&load.info);
        stored.is_sparse() || (load.info.medium == Medium::Coded && load.info.chunks.is_none())
    });
    let unpacks = tree.loads().any(|load| load.packed.is_some());
    let decodes = tree.loads().any(|load| load.info.medium == Medium::Coded);
    let min_threads = if unpacks || decodes || uses_orbits { 2 } else { MIN_THREADS_FOR_LANES };
    // A lane's few threads would spend their time waiting for a server.
    let has_server =
        tree.target.link.is_some() || tree.loads().any(|load| load.info.link.is_some());
    if !machine.is_built_in || machine.threads < min_threads || needs_order || has_server {
        return Vec::new();
    }
    let result = &tree.terms[tree.result()];
    let mut sharings = Vec::new();
    if !result.labels.is_empty() {
        sharings.push(Sharing::Units);
    }
    // No lane has the complete sums that a product's `finish` needs.
    if result.has_joinable_parts() && tree.target_views.is_empty() {
        sharings.push(Sharing::Sum);
    }

    let nodes = machine.remote_nodes + 1;
    let node_threads = (machine.threads / nodes).max(1);
    let mut counts: Vec<usize> =
        (0..=node_threads.ilog2()).map(|halvings| nodes * (node_threads >> halvings)).collect();
    counts.retain(|&count| (2..=machine.threads).contains(&count));
    let mut shapes: Vec<(usize, usize)> =
        counts.into_iter().map(|count| (count, machine.threads / count)).collect();
    // Where decoding is most of the work, as many lanes as have room for a chunk may be best, even
    // though some threads are then left over.
    if decodes {
        let fewer = |&count: &usize| Some(count - count.div_ceil(COUNT_STEP_DIVISOR));
        let counts = std::iter::successors(Some(machine.threads), fewer).skip(1);
        let least = (machine.threads / MAX_THREADS_PER_DECODER).max(2);
        shapes.extend(counts.take_while(|&count| count >= least).map(|count| (count, 1)));
    }
    let mut candidates = Vec::new();
    for (count, threads) in shapes {
        candidates.extend(sharings.iter().map(|&sharing| Lanes { count, threads, sharing }));
    }
    candidates
}
