//! The cost of a step: its arithmetic, and its traffic to the caches and to main memory.
//!
//! The kernel is *called* once for each turn of the step's own loops, for each tile of its result. All
//! calls are taken to be of the average size. `parallel` says how they share among the threads.

use einstream_tensor::{Arithmetic, Medium, Operation, Role};

use super::parallel::Parallelism;
use super::{Grid, Tree};
use crate::machine::{Machine, Resource};
use crate::plan::{Placement, Totals};
use crate::term::{Step, Term};

/// A sweep runs an instruction at a time over rows in memory, and so takes this many times as long
/// for each flop as a large product does.
const SWEEP_SLOWDOWN: f64 = 4.0;

/// A product with n rows, or n columns, is slower by this over n. Each packed element of the other
/// factor is used only n times, and the micro-kernel is partly idle at the edge.
const SIDE_OVERHEAD: f64 = 3.0;

/// On a rung it is this, since each packed element is scaled and rounded as well.
const ROUNDED_SIDE_OVERHEAD: f64 = 60.0;

/// A product of depth n is slower by this over n, and by the square of that too. The micro-kernel
/// sets up and stores its sums once for every n multiply-adds.
const DEPTH_OVERHEAD: f64 = 12.0;

/// Many threads that share one product each pack some of it again. With t of them on an n × n result,
/// that makes it slower by this over n, for each step that √(t/2) is above one.
const REPACKING_OVERHEAD: f64 = 16.0;

/// A product whose tile also serves its transposes is called for one small tile after another, and packs its
/// factors from main memory each time. Two threads that share such an n × n tile are slower by this over n,
/// as measured.
const SHARED_TILE_OVERHEAD: f64 = 80.0;

/// Matrices of a batch with up to this many multiply-adds each are read where they lie, and so are
/// spared that square.
const MAX_SMALL_MATRIX_POINTS: f64 = 1024.0;

/// By the number of Strassen's halvings: what they leave of the time, with the sums of parts, as measured.
const STRASSEN_SHARES: [f64; 3] = [1.0, 0.97, 0.84];

/// What 3M leaves of the time of a complex product: 3/4, and again the sums.
const THREE_M_SHARE: f64 = 0.82;

/// What is left of a matrix times its own transpose: one triangle, and copying it.
const SYMMETRIC_SHARE: f64 = 0.55;

/// The kernels use that symmetry only in sums of at least this depth.
const MIN_SYMMETRIC_DEPTH: f64 = 256.0;

/// The bytes of a tile from a file count as this much traffic: they are copied into a buffer and
/// read from there, and both miss the cache if the tile is large.
const FILE_TILE_TRAFFIC: f64 = 3.0;

/// The bytes of a partial sum count as this much, since each call reads it and writes it.
const PARTIAL_SUM_TRAFFIC: f64 = 2.0;

/// The size of the numbers that [`Machine::flops_per_second`] is for. Half the size is twice as fast.
const F64_BYTES: f64 = 8.0;

/// One step of a tree, under a tiling.
pub struct TiledStep<'a> {
    pub tree: &'a Tree,
    /// Those of all its terms.
    pub placements: &'a [Placement],
    pub term: &'a Term,
    pub step: &'a Step,
    pub placement: &'a Placement,
    pub grid: Grid<'a>,
    pub machine: &'a Machine,
    pub parallelism: Parallelism<'a>,
}

/// The time that one thread takes to move some bytes, and the level that they move through.
struct Traffic {
    resource: Resource,
    seconds: f64,
}

impl TiledStep<'_> {
    /// The cost of all its calls.
    pub fn cost(&self) -> Totals {
        let calls = self.placement.turns
            * self.grid.turns(&self.placement.loops)
            * self.placement.sum_share;
        let call_points =
            self.grid.mean_points(&self.term.labels) * self.grid.mean_points(&self.step.reduced);
        let call_flops = call_points * self.term.flops_per_point();

        let alone = self.call_cost(call_flops);
        let threads = self.parallelism.threads_for(alone.seconds);
        let mut totals = self.parallelism.cost_of_calls(&alone, calls, threads);
        totals.flops = (calls * call_flops).round();
        totals
    }

    /// The time of one call on one thread.
    fn call_cost(&self, flops: f64) -> Totals {
        let mut totals = Totals::default();
        for &input in &self.step.inputs {
            let reading = self.reading(input);
            totals.spend(reading.resource, reading.seconds);
        }
        let is_partial_sum = !self.placement.loops.is_empty();
        let storing =
            self.tile_traffic(self.term, if is_partial_sum { PARTIAL_SUM_TRAFFIC } else { 1.0 });
        match &self.step.operation {
            Operation::Sweep { .. } | Operation::Summary { .. } => {
                totals.spend(Resource::Arithmetic, SWEEP_SLOWDOWN * flops / self.plain_rate());
                totals.spend(storing.resource, storing.seconds);
            }
            Operation::Product { roles, arithmetic, .. } => {
                let computing = flops / self.product_rate(*arithmetic)
                    * self.slowdown(roles, *arithmetic)
                    * self.share_of_multiplications();
                // A product's stores hide behind its sums. Their hypotenuse is a smooth maximum of
                // the two, which is shared out between their resources.
                let both = computing.hypot(storing.seconds);
                totals.spend(Resource::Arithmetic, computing * (computing / both));
                totals.spend(storing.resource, storing.seconds * (storing.seconds / both));
            }
        }
        totals
    }

    /// One thread's flops per second in the step's own type.
    fn plain_rate(&self) -> f64 {
        let number_bytes = self.term.dtype.arithmetic().real().size() as f64;
        self.machine.flops_per_second as f64 * F64_BYTES / number_bytes
    }

    fn product_rate(&self, arithmetic: Arithmetic) -> f64 {
        match arithmetic.rung() {
            Some(rung) => self.machine.rate(rung),
            None => self.plain_rate(),
        }
    }

    /// How many times as long a product of these tiles takes for each flop as a large one.
    fn slowdown(&self, roles: &[Role], arithmetic: Arithmetic) -> f64 {
        let mut rows = 1.0;
        let mut columns = 1.0;
        let mut depth = 1.0;
        let mut batches = 1.0;
        // The multiply-adds for one matrix of the batch, had it no tiles.
        let mut matrix_points = 1.0;
        for (&label, role) in self.term.nest_labels().zip(roles) {
            let side = match role {
                Role::Batch => {
                    batches *= self.grid.mean_extent(label);
                    continue;
                }
                Role::Row => &mut rows,
                Role::Column => &mut columns,
                Role::Depth => &mut depth,
            };
            *side *= self.grid.mean_extent(label);
            matrix_points *= self.grid.extents[label] as f64;
        }
        let mut depth_overhead = DEPTH_OVERHEAD / depth;
        if matrix_points > MAX_SMALL_MATRIX_POINTS {
            depth_overhead *= 1.0 + depth_overhead;
        }
        let threads_per_matrix = self.parallelism.lanes.threads as f64 / batches;
        let repacks = ((threads_per_matrix / 2.0).sqrt() - 1.0).max(0.0);
        let is_shared = self.placement.is_shared && threads_per_matrix >= 2.0;
        let overhead =
            REPACKING_OVERHEAD * repacks + if is_shared { SHARED_TILE_OVERHEAD } else { 0.0 };
        let repacking = overhead / f64::sqrt(rows * columns);
        let is_rounded = matches!(arithmetic, Arithmetic::Reduced(_));
        let side_overhead = if is_rounded { ROUNDED_SIDE_OVERHEAD } else { SIDE_OVERHEAD };
        1.0 + (side_overhead / columns + side_overhead / rows + depth_overhead) + repacking
    }

    /// The share of a product's time that is left where the kernels need not do all its multiplications.
    fn share_of_multiplications(&self) -> f64 {
        let Operation::Product { left, right, roles, arithmetic, .. } = &self.step.operation else {
            return 1.0;
        };
        if left.as_input().is_none() || right.as_input().is_none() {
            return 1.0;
        }
        let side = |wanted: Role| -> f64 {
            let labels = self.term.nest_labels().zip(roles).filter(|&(_, &role)| role == wanted);
            labels.map(|(&label, _)| self.grid.mean_extent(label)).product()
        };
        let mut sides = self
            .term
            .nest_labels()
            .zip(roles)
            .filter(|(_, role)| matches!(role, Role::Row | Role::Column));
        // On a rung, a complex product is four real ones of different factors.
        if (arithmetic.rung().is_none() || !self.term.dtype.is_complex())
            && self.placement.is_own_transpose
            && sides.all(|(&label, _)| !self.grid.is_tiled(label))
            && side(Role::Depth) >= MIN_SYMMETRIC_DEPTH
        {
            return SYMMETRIC_SHARE;
        }
        if !matches!(arithmetic, Arithmetic::Fast { .. }) {
            return 1.0;
        }
        let shortest = side(Role::Row).min(side(Role::Column)).min(side(Role::Depth));
        let three_m = if self.term.dtype.is_complex() { THREE_M_SHARE } else { 1.0 };
        three_m * STRASSEN_SHARES[arithmetic.halvings(shortest as usize) as usize]
    }

    /// The traffic for one tile of an input.
    fn reading(&self, at: usize) -> Traffic {
        let input = &self.tree.terms[at];
        match input.as_load().map(|load| load.info.medium) {
            _ if self.placements[at].twin.is_some() => self.tile_traffic(input, 1.0),
            None => self.tile_traffic(input, 1.0),
            Some(Medium::Plain | Medium::Coded) => self.tile_traffic(input, FILE_TILE_TRAFFIC),
            // The load has paid for main memory; this is for packing.
            Some(Medium::Memory) => self.cache_traffic(self.tile_bytes(input)),
        }
    }

    /// The traffic for moving a tile of `term` so many times: in the cache, if it fits there.
    fn tile_traffic(&self, term: &Term, times: f64) -> Traffic {
        let tile_bytes = self.tile_bytes(term);
        if tile_bytes <= self.parallelism.cache_bytes() {
            return self.cache_traffic(times * tile_bytes);
        }
        let seconds = times * tile_bytes / self.machine.memory_bytes_per_second as f64;
        Traffic { resource: Resource::Memory, seconds }
    }

    fn cache_traffic(&self, bytes: f64) -> Traffic {
        let seconds = bytes / self.machine.cache_bytes_per_second as f64;
        Traffic { resource: Resource::Cache, seconds }
    }

    fn tile_bytes(&self, term: &Term) -> f64 {
        self.grid.mean_points(&term.labels) * term.dtype.size() as f64
    }
}
