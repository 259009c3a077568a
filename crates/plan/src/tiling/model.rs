//! The cost of a stage under one tiling.

use einstream_tensor::{ArrayInfo, Dims, Medium, Operation, Program};

use super::memory::{self, Memory};
use super::transfer::{Transfer, transfer};
use super::{Placement, Tiling, Tree};
use crate::machine::{Machine, Resource};
use crate::plan::Totals;
use crate::term::{Label, Load, Step, Term, TermKind};

/// I/O always counts once, since others share the disk. That which arithmetic must wait for counts
/// this much more.
const WAIT_WEIGHT: f64 = 0.5;

/// A tile that is decoded from quantized codes counts as too large beyond this, whatever the budget.
const MAX_DECODED_BYTES: f64 = (4 << 20) as f64;

/// Batches of up to this many multiply-adds are read where they lie, so a short sum costs them less.
const SMALL_POINTS: f64 = 1024.0;

/// The time and memory of a tiling.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub totals: Totals,
    pub memory: Memory,
    /// All buffers together: a smooth measure for the search, which no maximum flattens.
    pub buffer_bytes: f64,
}

/// Judges tilings of one tree.
pub struct Model<'a> {
    pub tree: &'a Tree,
    machine: &'a Machine,
    /// Bytes for tiles.
    pub budget: f64,
    /// By label: loops of greater weight go further in.
    weights: Vec<f64>,
    /// By term, for the tiling that was judged last.
    pub placements: Vec<Placement>,
    /// By term: the loops that its inputs are computed in, outermost first.
    nests: Vec<Vec<Label>>,
    /// By term: the last pass that was worked out, with its tile.
    transfers: Vec<(Dims<usize>, Transfer)>,
    /// By term: the share of its turns that are not skipped for a tile of zeros.
    shares: Vec<f64>,
    /// By term: the share of its tiles that are not known to be zero.
    pub stored: Vec<f64>,
    /// By term: its time.
    seconds: Vec<f64>,
    peaks: Vec<f64>,
}

impl<'a> Model<'a> {
    pub fn new(tree: &'a Tree, machine: &'a Machine, budget: f64) -> Self {
        // What lacks the innermost loop's label is kept through it, so the label that the most work
        // lacks goes innermost. Otherwise loops follow the order of the largest arrays.
        let mut weights = vec![0.0; tree.extents.len()];
        let mut total = 0.0;
        for term in &tree.terms {
            let len =
                |labels: &[Label]| labels.iter().map(|&l| tree.extents[l] as f64).product::<f64>();
            let work = match term.as_load() {
                Some(load) if load.info.medium == Medium::Memory => 0.0,
                Some(load) => load.info.bytes() / machine.disk_bytes_per_second as f64,
                None => len(&term.labels) * len(term.reduced()) / machine.flops_per_second as f64,
            };
            total += work;
            for (rank, &label) in term.labels.iter().enumerate() {
                weights[label] -= work * (1.0 - 1e-3 * rank as f64);
            }
        }
        weights.iter_mut().for_each(|weight| *weight += total);
        let count = tree.terms.len();
        Self {
            tree,
            machine,
            budget,
            weights,
            placements: vec![Placement::default(); count],
            nests: vec![Vec::new(); count],
            transfers: vec![Default::default(); count],
            shares: vec![1.0; count],
            stored: vec![1.0; count],
            seconds: vec![0.0; count],
            peaks: Vec::new(),
        }
    }

    pub fn estimate(&mut self, tiling: &Tiling) -> Estimate {
        self.place(tiling);
        self.weigh_sparsity(&tiling.tiles);
        let mut memory = memory::measure(&self.tree.terms, &self.placements, &mut self.peaks);
        for (term, placement) in self.tree.terms.iter().zip(&self.placements) {
            let excess = placement.buffer_bytes as f64 / MAX_DECODED_BYTES;
            if excess > 1.0
                && term.as_load().is_some_and(|load| load.info.encoded_millibytes.is_some())
            {
                memory.peak += excess * self.budget;
            }
        }
        let mut estimate = Estimate { memory, ..Estimate::default() };
        let is_cramped = memory.comfortable > self.budget;
        for (at, term) in self.tree.terms.iter().enumerate() {
            let Placement { buffer_bytes, buffers, turns, .. } = self.placements[at];
            let bytes = buffer_bytes as f64 * buffers as f64;
            let mappings =
                if is_cramped && term.as_step().is_some() { 1.0 + turns / 4.0 } else { 1.0 };
            estimate.buffer_bytes += bytes;
            let mut totals = match &term.kind {
                TermKind::Load(load) => self.load_cost(at, load, &tiling.tiles),
                TermKind::Step(step) => self.step_cost(at, term, step, &tiling.tiles),
            };
            totals = totals.scaled(self.shares[at]);
            if at + 1 == self.seconds.len() {
                totals += self.write_cost(tiling).scaled(self.stored[at]);
            }
            totals.spend(
                Resource::FreshMemory,
                mappings * bytes / self.machine.fresh_bytes_per_second as f64,
            );
            self.seconds[at] = totals.seconds;
            estimate.totals += totals;
        }
        estimate
    }

    /// A bound from below: the tiling that was judged last, had it done nothing twice.
    pub fn ideal_seconds(&self) -> f64 {
        (0..self.seconds.len()).map(|at| self.seconds[at] - self.waste(at)).sum()
    }

    /// The part of a term's time that goes into repeats, and into bytes that are not wanted.
    fn waste(&self, at: usize) -> f64 {
        let once = match self.tree.terms[at].as_load() {
            Some(load) if load.info.medium != Medium::Memory => {
                transfer(&load.info, &load.info.shape, false, self.machine).seconds
            }
            _ => self.seconds[at] / self.placements[at].passes,
        };
        (self.seconds[at] - once).max(0.0)
    }

    /// How promising it is to store a term: the time that it and its inputs waste.
    pub fn regret(&self, at: usize) -> f64 {
        let inputs = self.tree.terms[at].inputs().iter().map(|&input| self.waste(input));
        self.waste(at) + inputs.sum::<f64>() + f64::MIN_POSITIVE
    }

    /// Works out each term's loops and buffers, from the result down.
    fn place(&mut self, tiling: &Tiling) {
        let Tree { terms, extents, target, .. } = self.tree;
        let (tiles, root, prefetch_depth) =
            (&tiling.tiles, terms.len() - 1, self.machine.prefetch_depth);
        let count = |label: &Label| extents[*label].div_ceil(tiles[*label]) as f64;
        let ordered = |labels: &[Label]| {
            let mut loops: Dims<Label> =
                labels.iter().copied().filter(|&l| tiles[l] < extents[l]).collect();
            loops.sort_by(|&a, &b| self.weights[a].total_cmp(&self.weights[b]));
            loops
        };
        let place = |term: &Term, around: &[Label]| {
            let depth =
                around.iter().rposition(|label| term.labels.contains(label)).map_or(0, |at| at + 1);
            let (own, is_kept) = (&around[..depth], depth < around.len());
            let tile = |label: &Label| tiles[*label] as f64;
            let (len, buffers) = match term.as_load() {
                Some(load) if load.info.medium == Medium::Memory => (0.0, 0),
                Some(load) => (
                    load.axes.iter().flatten().map(tile).product(),
                    if is_kept || depth == 0 { 1 } else { 1 + prefetch_depth },
                ),
                None => (term.labels.iter().map(tile).product(), 1),
            };
            let placement = Placement {
                loops: ordered(term.reduced()),
                buffer_bytes: (len * term.dtype.size() as f64) as usize,
                buffers,
                is_kept,
                passes: own
                    .iter()
                    .filter(|label| !term.labels.contains(label))
                    .map(count)
                    .product(),
                turns: own.iter().map(count).product(),
                ..Placement::default()
            };
            (placement, depth)
        };

        let outer_loops = ordered(&terms[root].labels);
        let (mut placement, _) = place(&terms[root], &outer_loops);
        if target.medium == Medium::Memory {
            (placement.buffer_bytes, placement.buffers) = (0, 0);
        } else if tiling.writes_behind && placement.turns > 1.0 {
            placement.buffers = 2;
        }
        self.nests[root].clear();
        self.nests[root].extend(outer_loops.iter().chain(&placement.loops));
        self.placements[root] = Placement { outer_loops, ..placement };
        for (at, term) in terms.iter().enumerate().rev() {
            let (before, rest) = self.nests.split_at_mut(at);
            for (position, &input) in term.inputs().iter().enumerate() {
                let (mut placement, depth) = place(&terms[input], &rest[0]);
                let is_twin =
                    |other: &&usize| are_twins(&terms[**other], &terms[input], tiles, extents);
                placement.twin = term.inputs()[..position].iter().find(is_twin).copied();
                if placement.twin.is_some() {
                    placement.buffers = 0;
                }
                before[input].clear();
                before[input].extend(rest[0][..depth].iter().chain(&placement.loops));
                self.placements[input] = placement;
            }
        }
    }

    /// Works out `shares`, taking stored chunks to be scattered at random.
    fn weigh_sparsity(&mut self, tiles: &[usize]) {
        let Tree { terms, extents, .. } = self.tree;
        if !terms.iter().filter_map(Term::as_load).any(|load| load.info.is_sparse()) {
            return;
        }
        let stored = |load: &Load| {
            let chunks = load.info.chunks.iter().flatten().zip(&load.axes);
            // A tile that is out of step with the chunks touches one more.
            let touched = |(&chunk, axis): (&usize, &Option<Label>)| {
                let tile = axis.map_or(1, |label| tiles[label]);
                let is_in_step = tile.is_multiple_of(chunk) || chunk.is_multiple_of(tile);
                (tile as f64 / chunk as f64 + f64::from(!is_in_step)).max(1.0)
            };
            1.0 - (f64::from(load.info.absent_millionths) / 1e6)
                .min(1.0 - 1e-9)
                .powf(chunks.map(touched).product())
        };
        for (at, term) in terms.iter().enumerate() {
            self.shares[at] = term.stored_share(|input| self.stored[input]);
            let sums: f64 = self.placements[at]
                .loops
                .iter()
                .map(|&l| extents[l].div_ceil(tiles[l]) as f64)
                .product();
            self.stored[at] = match term.as_load() {
                Some(load) if load.info.is_sparse() => stored(load),
                None if term.keeps_zero(|_| false) => {
                    (1.0 - (1.0 - self.shares[at]).powf(sums)).max(1e-12)
                }
                _ => 1.0,
            };
        }
        // An input is asked for when its step runs, and is then known not to be zero.
        for (at, term) in terms.iter().enumerate().rev() {
            for &input in term.inputs() {
                let is_factor =
                    term.adds_zero(|other| other == input) && terms[input].as_step().is_some();
                let asked = if self.placements[input].is_kept {
                    self.stored[input]
                } else {
                    self.shares[at]
                };
                self.shares[input] = (self.shares[input] * asked
                    / if is_factor { self.stored[input] } else { 1.0 })
                .min(1.0);
            }
        }
    }

    /// One pass over an array. The search changes a label or two at a time, so most are known.
    fn pass(
        &mut self,
        at: usize,
        info: &ArrayInfo,
        axes: &[Option<Label>],
        tiles: &[usize],
    ) -> Transfer {
        let tile: Dims<usize> =
            axes.iter().map(|axis| axis.map_or(1, |label| tiles[label])).collect();
        if self.transfers[at].0 != tile || tile.is_empty() {
            let pass = transfer(info, &tile, at + 1 == self.transfers.len(), self.machine);
            self.transfers[at] = (tile, pass);
        }
        self.transfers[at].1
    }

    fn load_cost(&mut self, at: usize, load: &Load, tiles: &[usize]) -> Totals {
        let Placement { passes, turns, buffers, twin, .. } = self.placements[at];
        if twin.is_some() {
            return Totals::default();
        }
        let pass = self.pass(at, &load.info, &load.axes, tiles);
        // A diagonal needs only the tiles that it crosses.
        let extents = &self.tree.extents;
        let all: f64 =
            load.axes.iter().flatten().map(|&l| extents[l].div_ceil(tiles[l]) as f64).product();
        let share = turns / all;
        debug_assert!(share <= passes * 1.001);
        let waited = match buffers {
            0 => 0.0,
            1 => 1.0,
            _ => 1.0 / turns,
        };
        let seconds = share * pass.seconds * (1.0 + WAIT_WEIGHT * waited);
        Totals { bytes_read: share * pass.bytes, ..self.moving(at, Resource::Reading, seconds) }
    }

    /// The time of a term's transfers: to or from a file, unless it has no buffers.
    fn moving(&self, at: usize, resource: Resource, seconds: f64) -> Totals {
        let (Placement { turns, buffers, .. }, mut totals) =
            (&self.placements[at], Totals::default());
        if *buffers > 0 {
            totals.spend(Resource::Tasks, turns * 2e-9 * self.machine.task_nanoseconds as f64);
        }
        totals.spend(if *buffers > 0 { resource } else { Resource::Memory }, seconds);
        totals
    }

    fn write_cost(&mut self, tiling: &Tiling) -> Totals {
        let (tree, root) = (self.tree, self.tree.terms.len() - 1);
        let pass = self.pass(root, &tree.target, &tree.target_axes, &tiling.tiles);
        let Placement { turns, buffers, .. } = self.placements[root];
        let waited = [0.0, 1.0, 1.0 / turns][buffers];
        let seconds = pass.seconds * (1.0 + WAIT_WEIGHT * waited);
        Totals { bytes_written: pass.bytes, ..self.moving(root, Resource::Writing, seconds) }
    }

    fn step_cost(&self, at: usize, term: &Term, step: &Step, tiles: &[usize]) -> Totals {
        let (Tree { terms, extents, .. }, machine) = (self.tree, self.machine);
        let placement = &self.placements[at];
        let count = |label: &Label| extents[*label].div_ceil(tiles[*label]) as f64;
        let mean = |label: &Label| extents[*label] as f64 / count(label);
        let len = |labels: &[Label]| labels.iter().map(mean).product::<f64>();
        let calls = placement.turns * placement.loops.iter().map(count).product::<f64>();
        let points = len(&term.labels) * len(&step.reduced);
        let flops = points * term.flops_per_point();

        let bytes_of = |term: &Term| len(&term.labels) * term.dtype.size() as f64;
        let traffic = |bytes: f64, is_cached: bool| match is_cached {
            true => (Resource::Cache, bytes / machine.cache_bytes_per_second as f64),
            false => (Resource::Memory, bytes / machine.memory_bytes_per_second as f64),
        };
        let moving = |term: &Term, passes: f64| {
            traffic(passes * bytes_of(term), bytes_of(term) <= machine.cache_bytes as f64)
        };
        let mut totals = Totals::default();
        for input in step.inputs.iter().map(|&input| &terms[input]) {
            let (resource, seconds) = match input.as_load().map(|load| load.info.medium) {
                None => moving(input, 1.0),
                // A tile from a file is written and read again, and both miss if it is large.
                Some(Medium::Plain | Medium::Coded) => moving(input, 3.0),
                // The load has paid for main memory; this is for packing.
                Some(Medium::Memory) => traffic(bytes_of(input), true),
            };
            totals.spend(resource, seconds);
        }
        let (store, storing) = moving(term, if placement.loops.is_empty() { 1.0 } else { 2.0 });
        let rate =
            machine.flops_per_second as f64 * 8.0 / term.dtype.arithmetic().real().size() as f64;
        let [computing, storing] = match &step.operation {
            Operation::Sweep { .. } => [4.0 * flops / rate, storing],
            Operation::Product { left, right, precision, .. } => {
                let rate = precision.map_or(rate, |precision| machine.rate(precision));
                let has = |program: &Program, label| {
                    program.inputs().any(|i| terms[step.inputs[i]].labels.contains(label))
                };
                let side = |other: &Program| {
                    term.labels.iter().filter(|label| !has(other, label)).map(mean).product::<f64>()
                };
                // Thin tiles leave the micro-kernel partly idle. Its stores hide behind its sums.
                let thinness = 12.0 / len(&step.reduced);
                let each =
                    term.labels.iter().filter(|label| !has(left, label) || !has(right, label));
                let each: f64 = each.chain(&step.reduced).map(|&l| extents[l] as f64).product();
                let shallowness =
                    thinness * if each <= SMALL_POINTS { 1.0 } else { 1.0 + thinness };
                let idle = 3.0 / side(left) + 3.0 / side(right) + shallowness;
                let parts = [flops / rate * (1.0 + idle), storing];
                let both = parts[0].hypot(parts[1]);
                parts.map(|part| part * (part / both))
            }
        };
        totals.spend(Resource::Arithmetic, computing);
        totals.spend(store, storing);
        totals = totals.scaled(calls / machine.threads as f64);
        totals.spend(Resource::Tasks, calls * machine.task_nanoseconds as f64 * 1e-9);
        Totals { flops: (calls * flops).round(), ..totals }
    }
}

/// Whether two terms always read the same box of the same file.
fn are_twins(a: &Term, b: &Term, tiles: &[usize], extents: &[usize]) -> bool {
    let (Some(a), Some(b)) = (a.as_load(), b.as_load()) else { return false };
    let is_whole = |axis: &Option<Label>| axis.is_none_or(|label| tiles[label] == extents[label]);
    a.array == b.array
        && a.info.medium != Medium::Memory
        && a.views == b.views
        && a.axes.iter().zip(&b.axes).all(|(x, y)| x == y || (is_whole(x) && is_whole(y)))
}
