//! The cost model: the time and the memory of a stage under one tiling.
//!
//! The time is a plain sum over the terms, of their reads, their arithmetic and their writes. I/O
//! counts in full although it overlaps arithmetic, since others share the disk.
//!
//! # A worked example
//!
//! This is the example of the parent module, `ik,jk->ij` in 2 × 4 units, on [`Machine::typical`] with
//! two threads. Its disk moves 1 GB/s, a write takes 4 µs more, and a thread does 50 Gflop/s.
//!
//! | Resource | What | ms |
//! |---|---|---|
//! | Reading | A, once: 8 ms, × 1.5 since with one buffer all of it is waited for | 12.0 |
//! | | B, twice: 16 ms, × (1 + 0.5 / 8) since only the first of 8 tiles is waited for | 17.0 |
//! | Writing | C: 8 ms, and 16 ms for 4,000 short rows, × 1.5 for the wait | 36.0 |
//! | Arithmetic | 2 Gflop on two threads: 20 ms, × 1.03 for the size of the tiles | 20.6 |
//! | Memory | 8 calls move A's tile, which is too large for the cache: 3 × 4 MB each | 4.0 |
//! | Cache | 8 calls move B's tile: 3 × 2 MB each | 0.6 |
//! | Fresh memory | 9 MB of buffers are mapped | 3.0 |
//! | Tasks | 8 calls at 8 µs, and 18 reads and writes at twice that | 0.4 |
//! | | **In all** | **93.6** |
//!
//! The short rows of C cost the most, so the search would make `j` whole if memory allowed.
//!
//! A search estimates up to some hundred thousand terms, so [`Model::estimate`] reuses its tables, and
//! allocates nothing for terms of ordinary rank.

use einstream_tensor::{ArrayInfo, Dims, Medium};

use super::groups::{ByNest, Group};
use super::memory::{self, Memory};
use super::parallel::{IoThreads, Parallelism};
use super::placement::Placer;
use super::sparsity::Sparsity;
use super::step_cost::TiledStep;
use super::transfer::{Direction, Transfer, transfer};
use super::triangles::{ViewedPass, levels};
use super::{Grid, Tiling, Tree};
use crate::lanes::{Lanes, Sharing};
use crate::machine::{Machine, Resource};
use crate::orbits::Orbits;
use crate::plan::{Placement, Totals};
use crate::term::{Label, Load, TermKind, points};

/// I/O that arithmetic must wait for counts this much more than I/O that it overlaps.
const WAIT_WEIGHT: f64 = 0.5;

/// Nothing can be decoded into a buffer while arithmetic uses it. In a sum over compressed chunks, one of a
/// load's buffers is in use for this share of the time, as measured.
const BUFFER_IN_USE_SHARE: f64 = 0.3;

/// A read or a write costs this many tasks, since it goes to an I/O thread and comes back.
const TASKS_PER_TRANSFER: f64 = 2.0;

/// Starting the lanes on a stage, or on a round of a sum, costs this many tasks.
const TASKS_PER_START: f64 = 25.0;

/// Where memory is too tight for every step to keep its buffer, a step is taken to map a fresh one
/// once in this many turns.
const TURNS_PER_MAPPING: f64 = 4.0;

/// Writing a tile to its mirror image takes as long as streaming this many times its bytes, since it is
/// copied an element at a time.
const MIRRORING_TRAFFIC: f64 = 8.0;

/// Handing unpacked tiles from one thread to others costs this many times the time to make them.
const HANDOVER_COST: f64 = 2.0;

/// Decoding tiles for other cores takes this share longer, since each line moves between their caches. It was up
/// to a fifth, and most for the quickest codec.
const DECODING_HANDOVER_COST: f64 = 0.25;

/// In a lane of so many threads, as many I/O threads copy from the page cache. The two kinds contend for the
/// cores, and each tile moves from the cache of one to that of another.
const MIN_THREADS_TO_CONTEND: usize = 4;

/// That takes as long as streaming the bytes this many times. On 16 cores, a sum over 1.35 GB took 65 ms
/// in one lane, and 19 ms in 16.
const CONTENTION_TRAFFIC: f64 = 2.0;

/// A lane takes whole orbits, so lanes that share them out are only this busy.
const ORBIT_BALANCE: f64 = 0.95;

/// A tile that is decoded from quantized codes counts as too large beyond this, whatever the budget.
/// Decoding much at once would give up the memory that quantizing saved.
const MAX_DECODED_BYTES: f64 = (4 << 20) as f64;

/// The time and memory of a tiling.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub totals: Totals,
    /// Of all lanes together.
    pub memory: Memory,
    /// What the lanes divide among them: units, or the turns of a unit's sum.
    pub lane_items: f64,
    /// All buffers together. Unlike the peak, it falls whenever any tile shrinks, which guides the search.
    pub buffer_bytes: f64,
}

/// Judges tilings of one tree. Between estimates, its tables describe the tiling that it judged last.
pub struct Model<'a> {
    tree: &'a Tree,
    machine: &'a Machine,
    budget_bytes: f64,
    io: IoThreads,
    parallelism: Parallelism<'a>,
    placer: Placer<'a>,
    /// By term.
    placements: Vec<Placement>,
    sparsity: Sparsity,
    /// By term: its time.
    seconds: Vec<f64>,
    /// By term: the last pass over its array. The search changes only a label or two at a time, so
    /// most are still right.
    last_passes: Vec<Option<KnownPass>>,
    /// By term: the levels of its array, once they are needed for a triangle.
    levels: Vec<Option<Vec<ArrayInfo>>>,
    /// Working space for the memory model.
    peaks: Vec<f64>,
}

/// The cost of a pass over an array, and the shape of the tiles that it is for.
#[derive(Clone)]
struct KnownPass {
    tile: Dims<usize>,
    cost: Transfer,
}

impl<'a> Model<'a> {
    /// A model of `tree`, whose tiles may take `budget_bytes`.
    pub fn new(tree: &'a Tree, machine: &'a Machine, budget_bytes: f64) -> Self {
        let count = tree.terms.len();
        Self {
            tree,
            machine,
            budget_bytes,
            io: IoThreads { count: machine.threads, workspace_bytes: 0 },
            parallelism: Parallelism::new(machine, Lanes::single(machine.threads), 1.0),
            placer: Placer::new(tree, machine),
            placements: vec![Placement::default(); count],
            sparsity: Sparsity::dense(count),
            seconds: vec![0.0; count],
            last_passes: vec![None; count],
            levels: vec![None; count],
            peaks: Vec::new(),
        }
    }

    /// The same model, for a plan with these I/O threads.
    pub fn with_io(self, io: IoThreads) -> Self {
        Self { io, ..self }
    }

    pub fn machine(&self) -> &'a Machine {
        self.machine
    }

    pub fn tree(&self) -> &'a Tree {
        self.tree
    }

    /// Bytes for tiles.
    pub fn budget_bytes(&self) -> f64 {
        self.budget_bytes
    }

    /// Whether the tiling that got this estimate fits the budget.
    pub fn fits(&self, estimate: &Estimate) -> bool {
        estimate.memory.peak <= self.budget_bytes
    }

    /// The time and memory of `tiling`.
    pub fn estimate(&mut self, tiling: &Tiling) -> Estimate {
        let tree = self.tree;
        let grid = Grid { extents: &tree.extents, tiles: &tiling.tiles };
        self.placer.place_all(tiling, &mut self.placements);
        self.sparsity.update(&tree.terms, &self.placements, grid);
        let result = &self.placements[tree.result()];
        let lane_items = match tiling.lanes.sharing {
            Sharing::Units => result.turns,
            Sharing::Sum => grid.turns(&result.loops) * result.sum_share,
        };
        self.parallelism = Parallelism::new(self.machine, tiling.lanes, lane_items);
        if tiling.lanes.sharing == Sharing::Sum && !self.placer.orbits.turns.is_trivial() {
            self.parallelism.busy_lanes *= ORBIT_BALANCE;
        }
        let mut estimate = Estimate { memory: self.memory(), lane_items, ..Estimate::default() };
        let is_cramped = estimate.memory.comfortable > self.budget_bytes;
        for at in 0..tree.terms.len() {
            if !self.placements[at].is_live() {
                self.seconds[at] = 0.0;
                continue;
            }
            let mut totals = self.work_cost(at, grid).scaled(self.sparsity.run_shares[at]);
            if at == tree.result() {
                totals += self.write_cost(grid).scaled(self.result_stored_share());
                totals += self.lanes_cost(lane_items);
            }
            totals.spend(Resource::FreshMemory, self.mapping_seconds(at, is_cramped));
            self.seconds[at] = totals.seconds;
            estimate.totals += totals;
            estimate.buffer_bytes += self.placements[at].held_bytes();
        }
        estimate
    }

    /// The memory model's figures, with the peak pushed past the budget for each decoded tile that
    /// is too large. It is pushed in proportion, so that the search sees which way to go.
    fn memory(&mut self) -> Memory {
        let lane =
            memory::measure(&self.tree.terms, &self.tree.riders, &self.placements, &mut self.peaks);
        let of_all = |bytes| {
            self.parallelism.lanes.count as f64 * (bytes + self.riders_bytes())
                + self.workspace_bytes()
        };
        let mut memory = Memory { peak: of_all(lane.peak), comfortable: of_all(lane.comfortable) };
        for (term, placement) in self.tree.terms.iter().zip(&self.placements) {
            let is_decoded =
                term.as_load().is_some_and(|load| load.info.encoded_millibytes.is_some());
            let excess = placement.buffer_bytes as f64 / MAX_DECODED_BYTES;
            if is_decoded && excess > 1.0 {
                memory.peak += excess * self.budget_bytes;
            }
        }
        memory
    }

    /// What each of several lanes holds for the riders: a whole array for each, which it alone adds to.
    pub fn riders_bytes(&self) -> f64 {
        if self.parallelism.lanes.is_single() {
            return 0.0;
        }
        let terms = self.tree.riders.iter().map(|rider| &self.tree.terms[rider.term]);
        terms.map(|term| points(&term.labels, &self.tree.extents) * term.dtype.size() as f64).sum()
    }

    /// The cost of reading or computing a term, were none of its turns skipped.
    fn work_cost(&mut self, at: usize, grid: Grid<'_>) -> Totals {
        let tree = self.tree;
        let term = &tree.terms[at];
        match &term.kind {
            TermKind::Load(load) => self.load_cost(at, load, grid),
            TermKind::Step(step) => {
                let placement = &self.placements[at];
                let Self { machine, parallelism, .. } = *self;
                let placements = &self.placements;
                TiledStep { tree, placements, term, step, placement, grid, machine, parallelism }
                    .cost()
            }
        }
    }

    fn load_cost(&mut self, at: usize, load: &Load, grid: Grid<'_>) -> Totals {
        let pass = self.pass_cost(at, &load.info, &load.axes, grid);
        let placement = &self.placements[at];
        // This is the placement's passes, but for a diagonal, which needs only the tiles that it crosses.
        let passes = placement.turns / grid.turns(load.axes.iter().flatten());
        debug_assert!(passes <= placement.passes * 1.001);
        let mut totals = self.moving_cost(placement, &load.info, Resource::Reading, pass, passes);
        if self.parallelism.lanes.reads_ahead() {
            // The I/O threads that unpack or decode take turns with the compute threads, which then wait for
            // each other, and find the tile in another core's cache.
            let cost = match load.info.medium {
                _ if load.packed.is_some() => HANDOVER_COST,
                Medium::Coded => DECODING_HANDOVER_COST,
                Medium::Memory | Medium::Plain => 0.0,
            };
            totals.spend(
                Resource::Reading,
                passes * cost * pass.thread_seconds / self.machine.threads as f64,
            );
        }
        let bytes_read = passes * pass.bytes;
        let lanes = self.parallelism.lanes;
        if load.info.medium == Medium::Plain && lanes.threads >= MIN_THREADS_TO_CONTEND {
            let seconds = CONTENTION_TRAFFIC * bytes_read / self.machine.memory_bandwidth();
            totals.spend(Resource::Memory, seconds);
        }
        let bytes_downloaded = if load.info.link.is_some() { bytes_read } else { 0.0 };
        Totals { bytes_read, bytes_downloaded, requests: passes * pass.requests, ..totals }
    }

    fn write_cost(&mut self, grid: Grid<'_>) -> Totals {
        let tree = self.tree;
        let pass = self.pass_cost(tree.result(), &tree.target, &tree.target_axes, grid);
        let placement = &self.placements[tree.result()];
        let mut totals = self.moving_cost(placement, &tree.target, Resource::Writing, pass, 1.0);
        if self.placer.orbits.units.has_mirrors() {
            let mirrored_bytes =
                tree.target.bytes() * (1.0 - placement.passes / placement.sum_share);
            totals.spend(
                Resource::Memory,
                MIRRORING_TRAFFIC * mirrored_bytes / self.machine.memory_bandwidth(),
            );
        }
        let bytes_uploaded = if tree.target.link.is_some() { pass.bytes } else { 0.0 };
        Totals { bytes_written: pass.bytes, bytes_uploaded, requests: pass.requests, ..totals }
    }

    /// One pass over the array of the term at `at`: the target's for the result, and else a load's.
    fn pass_cost(
        &mut self,
        at: usize,
        info: &ArrayInfo,
        axes: &[Option<Label>],
        grid: Grid<'_>,
    ) -> Transfer {
        let tile: Dims<usize> = axes.iter().map(|&axis| grid.tile_along(axis)).collect();
        if let Some(known) = &self.last_passes[at]
            && known.tile == tile
        {
            return known.cost;
        }
        let (direction, packed, views) = match self.tree.terms[at].as_load() {
            Some(load) => (Direction::Read, &load.packed, &load.views),
            None => (Direction::Write, &self.tree.packed_target, &self.tree.target_views),
        };
        let cost = match packed {
            Some(stored) => {
                let levels = self.levels[at].get_or_insert_with(|| levels(stored, views));
                ViewedPass { levels, views, direction, machine: self.machine }.cost(&tile)
            }
            None => transfer(info, &tile, direction, self.machine),
        };
        self.last_passes[at] = Some(KnownPass { tile, cost });
        cost
    }

    /// The cost of `passes` over the array `info`, with their tasks and the waiting for them. They use
    /// `file_resource`, unless the array lies in memory.
    fn moving_cost(
        &self,
        placement: &Placement,
        info: &ArrayInfo,
        file_resource: Resource,
        pass: Transfer,
        passes: f64,
    ) -> Totals {
        let mut totals = Totals::default();
        if info.medium == Medium::Memory {
            // A result that lanes compute into buffers is copied from there.
            totals.spend(Resource::Memory, passes * pass.seconds * (1 + placement.buffers) as f64);
            return totals;
        }
        let Parallelism { lanes, busy_lanes, .. } = self.parallelism;
        let tasks = placement.turns * TASKS_PER_TRANSFER;
        totals.spend(Resource::Tasks, self.parallelism.task_seconds(tasks));

        // Lanes run short slices, at whose ends a second buffer is idle.
        let buffers = placement.buffers as f64;
        let buffers = if lanes.is_single() { buffers } else { buffers.midpoint(1.0) };
        let is_decoded_ahead = lanes.is_single() && buffers > 1.0 && info.medium == Medium::Coded;
        let buffers = if is_decoded_ahead { buffers - BUFFER_IN_USE_SHARE } else { buffers };
        let parts_in_flight = pass.parts * buffers;
        let movers = busy_lanes * parts_in_flight.min(lanes.transfers_each(self.io.count) as f64);
        let idle_share = (1.0 / movers - 1.0 / self.machine.threads as f64).max(0.0);
        // With a second buffer, only the first read or the last write is waited for. And while one lane
        // waits, the others go on.
        let waited_share = if placement.buffers == 1 { 1.0 } else { 1.0 / placement.turns };
        let waited_share = waited_share / (lanes.count * lanes.count) as f64;
        // A lane that packs or unpacks for itself is at work meanwhile, and that is counted.
        let is_own_work = !lanes.reads_ahead() && !info.paired_axes.is_empty();
        let waited_share = if is_own_work { 0.0 } else { waited_share };
        // So is one that decodes for itself, which waits only for the disk.
        let decodes_itself = !lanes.reads_ahead() && info.medium == Medium::Coded;
        let decoding_seconds =
            if decodes_itself { pass.thread_seconds / self.machine.threads as f64 } else { 0.0 };
        let waited_seconds = waited_share * (pass.seconds - decoding_seconds);
        let seconds =
            pass.seconds + WAIT_WEIGHT * waited_seconds + idle_share * pass.thread_seconds;
        totals.spend(file_resource, passes * seconds);
        totals
    }

    /// The cost of starting the lanes, and of adding up their sums after each round of `lane_items`.
    fn lanes_cost(&self, lane_items: f64) -> Totals {
        let mut totals = Totals::default();
        let lanes = self.parallelism.lanes;
        if lanes.is_single() {
            return totals;
        }
        let result = &self.placements[self.tree.result()];
        let mut starts = 1.0;
        if lanes.sharing == Sharing::Sum {
            starts = result.turns * lanes.round_count(lane_items as usize) as f64;
            let bytes = starts * lanes.count as f64 * result.buffer_bytes as f64;
            totals.spend(Resource::Memory, bytes / self.machine.memory_bandwidth());
        }
        totals.spend(
            Resource::FreshMemory,
            lanes.count as f64 * self.riders_bytes() / self.machine.fresh_bytes_per_second as f64,
        );
        let task_seconds = self.machine.task_nanoseconds as f64 * 1e-9;
        totals.spend(Resource::Tasks, starts * TASKS_PER_START * task_seconds);
        totals
    }

    /// The time to map a term's buffers and touch them for the first time.
    fn mapping_seconds(&self, at: usize, is_cramped: bool) -> f64 {
        let placement = &self.placements[at];
        let is_remapped = is_cramped && self.tree.terms[at].as_step().is_some();
        let mappings = if is_remapped { 1.0 + placement.turns / TURNS_PER_MAPPING } else { 1.0 };
        let bytes = placement.held_bytes() * self.parallelism.lanes.count as f64;
        // The machine's rate is that of two threads.
        let speedup = (self.machine.memory_streams() / 2.0).max(1.0);
        mappings * bytes / speedup / self.machine.fresh_bytes_per_second as f64
    }
}

/// More about the tiling that was judged last.
impl Model<'_> {
    /// By term.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// The orbits that it goes by.
    pub fn orbits(&self) -> &ByNest<Orbits> {
        &self.placer.orbits
    }

    /// The permutations that some tiling of the tree could follow.
    pub(super) fn groups(&self) -> &ByNest<Group> {
        self.placer.groups()
    }

    /// The I/O workspaces that its lanes need beyond the plan's.
    pub fn workspace_bytes(&self) -> f64 {
        (self.parallelism.lanes.extra_workspaces(self.io.count) * self.io.workspace_bytes) as f64
    }

    /// The bytes that the load at `at` reads in all its passes.
    pub fn bytes_read(&self, at: usize) -> f64 {
        let pass = self.last_passes[at].as_ref().filter(|_| self.placements[at].is_live());
        pass.map_or(0.0, |pass| pass.cost.bytes * self.placements[at].passes)
    }

    /// The share of the result's tiles that are not known to be zero.
    pub fn result_stored_share(&self) -> f64 {
        self.sparsity.stored_shares[self.tree.result()]
    }

    /// Its time, had it done nothing twice. No cut can bring the stage much below this.
    pub fn ideal_seconds(&self) -> f64 {
        (0..self.seconds.len()).map(|at| self.seconds[at] - self.wasted_seconds(at)).sum()
    }

    /// How promising it is to store the term at `at`: the time that it and its inputs waste. It is
    /// never zero, since a cut may also help by leaving more memory to each stage.
    pub fn regret(&self, at: usize) -> f64 {
        let inputs = self.tree.terms[at].inputs();
        let in_inputs: f64 = inputs.iter().map(|&input| self.wasted_seconds(input)).sum();
        self.wasted_seconds(at) + in_inputs + f64::MIN_POSITIVE
    }

    /// The part of a term's time that goes into repeats, and into bytes that are not wanted.
    fn wasted_seconds(&self, at: usize) -> f64 {
        let once = match self.tree.terms[at].as_load() {
            _ if !self.placements[at].is_live() => 0.0,
            Some(load) if load.info.medium != Medium::Memory => {
                let info = load
                    .packed
                    .as_ref()
                    .filter(|packed| packed.bytes() < load.info.bytes())
                    .unwrap_or(&load.info);
                transfer(info, &info.shape, Direction::Read, self.machine).seconds
            }
            _ => self.seconds[at] / self.placements[at].passes,
        };
        (self.seconds[at] - once).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::example;

    #[test]
    fn the_example_costs_what_the_docs_say() {
        let totals = example::product(example::TILES).estimate.totals;
        let milliseconds = |seconds: f64| (seconds * 1e4).round() / 10.0;
        for (resource, expected) in [
            (Resource::Reading, 12.0 + 17.0),
            (Resource::Writing, 36.0),
            (Resource::Arithmetic, 20.6),
            (Resource::Memory, 4.0),
            (Resource::Cache, 0.6),
            (Resource::FreshMemory, 3.0),
            (Resource::Tasks, 0.4),
        ] {
            let seconds = totals.seconds_by_resource[resource as usize];
            assert_eq!(milliseconds(seconds), expected, "{resource:?}");
        }
        assert_eq!(milliseconds(totals.seconds), 93.6);
        assert_eq!([totals.flops, totals.bytes_read, totals.bytes_written], [2e9, 24e6, 8e6]);
    }
}
