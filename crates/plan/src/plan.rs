//! What the planner hands to the runtime.
//!
//! A plan accounts for every byte of its peak:
//!
//! ```text
//! peak_bytes = outside_bytes
//!            + workspace_bytes + io_threads × io_workspace_bytes + window_bytes and the allocator's slack on those
//!            + the most, over the stages, of tile_bytes and the temporaries that are in memory
//! ```
//!
//! A run's journal holds a hash of its plan's `Debug` text. After a change to that text, even of a
//! field's name, runs that an older build left unfinished are refused and must start afresh.

use einstream_tensor::{ArrayInfo, BlockSizes, Dims, IndexMap, Region};

use crate::lanes::Lanes;
use crate::machine::{ByResource, Resource};
use crate::orbits::Orbits;
use crate::term::{Label, Term};

/// An array that a stage reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ArrayId {
    /// The graph's source of this number.
    Source(usize),
    /// The plan's temporary of this number.
    Temporary(usize),
    /// The result.
    Output,
    /// The side result of this number, which is in memory.
    SideOutput(usize),
}

/// An array that one stage writes and later ones read.
#[derive(Clone, Debug)]
pub struct Temporary {
    /// Its type and shape, and whether it is in memory or spilled to a chunked scratch file.
    pub info: ArrayInfo,
    /// The last stage that reads it, after which it is freed.
    pub last_use: usize,
}

/// Predicted costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Arithmetic: 2 for a real multiply-add.
    pub flops: f64,
    /// Bytes read from files, scratch included.
    pub bytes_read: f64,
    /// Bytes written to files, scratch included.
    pub bytes_written: f64,
    /// The part of `bytes_read` that comes from servers.
    pub bytes_downloaded: f64,
    /// The part of `bytes_written` that goes to them.
    pub bytes_uploaded: f64,
    /// The requests that this takes.
    pub requests: f64,
    /// The time, in which I/O counts although it overlaps arithmetic.
    pub seconds: f64,
    /// The same time, split by what it goes into.
    pub seconds_by_resource: ByResource,
}

impl Totals {
    /// The part of the time that goes into reading files.
    pub fn read_seconds(&self) -> f64 {
        self.seconds_by_resource[Resource::Reading as usize]
    }

    /// The costs of a share of the work.
    pub(crate) fn scaled(self, share: f64) -> Self {
        Self {
            flops: self.flops * share,
            bytes_read: self.bytes_read * share,
            bytes_written: self.bytes_written * share,
            bytes_downloaded: self.bytes_downloaded * share,
            bytes_uploaded: self.bytes_uploaded * share,
            requests: self.requests * share,
            seconds: self.seconds * share,
            seconds_by_resource: self.seconds_by_resource.map(|seconds| seconds * share),
        }
    }

    /// Adds time that goes into `resource`.
    pub(crate) fn spend(&mut self, resource: Resource, seconds: f64) {
        self.seconds += seconds;
        self.seconds_by_resource[resource as usize] += seconds;
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.flops += other.flops;
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.bytes_downloaded += other.bytes_downloaded;
        self.bytes_uploaded += other.bytes_uploaded;
        self.requests += other.requests;
        self.seconds += other.seconds;
        for (seconds, more) in self.seconds_by_resource.iter_mut().zip(other.seconds_by_resource) {
            *seconds += more;
        }
    }
}

/// Where one term sits in its stage's loop nest, and how its tiles are held.
///
/// A label is *tiled* if its tile is shorter than its extent. Only tiled labels have loops.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The tiled labels that the term reduces, outermost first.
    pub loops: Dims<Label>,
    /// For the stage's result, its tiled labels, outermost first. Each turn of these is a unit.
    pub outer_loops: Dims<Label>,
    /// Bytes in one of its buffers: none for an array in memory, which is used where it lies.
    pub buffer_bytes: usize,
    /// How many buffers it has: more than one if tiles are read ahead or written behind.
    pub buffers: usize,
    /// Whether its tile stays in memory after use, because it does not depend on the innermost loop
    /// around it. In `ik,kj->ij` with `j` innermost, that is so of A's tile.
    pub is_kept: bool,
    /// A term of its class that always has the same tile, as the two factors of `X·Xᵀ` do if only the sum is
    /// tiled. That one's tile then serves, and nothing below this term is run.
    pub twin: Option<usize>,
    /// Whether it is some term's twin. Its tile then stays in memory until the next takes its place.
    pub is_shared: bool,
    /// If its tiles are [remembered](crate::orbits) for the rest of an orbit: the first of the terms that
    /// share them.
    pub orbit_class: Option<usize>,
    /// For that first term, how many tiles are remembered beyond all those terms' buffers.
    pub remembered_tiles: usize,
    /// Whether it is a matrix times its own transpose, and nothing else. Its partial sums are then symmetric
    /// wherever the two factors have the same tile.
    pub is_own_transpose: bool,
    /// The step whose tile it is computed into, and whose sums then start from it.
    pub owner: Option<usize>,
    /// How often each of its tiles is computed or read. Anything over 1 is repeated work, and anything
    /// under it is saved by symmetry.
    pub passes: f64,
    /// How many tiles of it are computed or read in all, repeats included. Where each of several lanes
    /// needs the same kept tile, this and `passes` are upper bounds.
    pub turns: f64,
    /// The share of the work in its own loops that is done, and not left to mirror images.
    pub sum_share: f64,
}

impl Placement {
    /// Bytes in all its buffers together.
    pub(crate) fn held_bytes(&self) -> f64 {
        self.buffer_bytes as f64 * (self.buffers + self.remembered_tiles) as f64
    }

    /// Whether its tiles are ever read or computed: it is no twin, nor below one.
    pub fn is_live(&self) -> bool {
        self.turns > 0.0
    }

    /// Whether its tile stays in memory after its reader has run.
    pub fn stays(&self) -> bool {
        self.is_kept || self.is_shared
    }
}

/// A step that a stage computes on the way, because it needs tiles that are read anyway. Its array is in
/// memory, and is added to in place.
///
/// It shares some labels with the stage's result, and runs in each turn of that where the labels that it
/// lacks are at their first tiles. It has loops of its own over its other labels, kept or reduced.
#[derive(Clone, Debug)]
pub struct Rider {
    /// Its position in the stage.
    pub term: usize,
    /// The array.
    pub target: ArrayId,
    /// The label on each of the array's axes.
    pub axes: Dims<Option<Label>>,
}

/// A tree of terms that runs as one nest of loops over tiles, and writes one array.
///
/// The outer loops run over the tiles of the last term, and each of their turns is a unit: a box of
/// the target that is computed from the stage's inputs alone, and written once. A step loops over
/// the tiles of the labels that it reduces, and asks its inputs for the boxes that it needs.
#[derive(Clone, Debug)]
pub struct Stage {
    /// The terms, each after its inputs and read by one other. The last is the result. The riders' trees
    /// come first.
    pub terms: Vec<Term>,
    /// By term: how it is held.
    pub placements: Vec<Placement>,
    /// By label: its extent. Each stage numbers its labels from zero.
    pub extents: Vec<usize>,
    /// By label: the extent of a tile.
    pub tiles: Vec<usize>,
    /// By label: a letter to print.
    pub letters: Vec<char>,
    /// The array that is written.
    pub target: ArrayId,
    /// The views through which it is written, the innermost first. Each unpacks a triangle.
    pub target_views: Vec<IndexMap>,
    /// The label on each axis of the outermost view; none on an axis of extent 1.
    pub target_axes: Dims<Option<Label>>,
    /// What else it computes.
    pub riders: Vec<Rider>,
    /// The order of its units.
    pub unit_orbits: Orbits,
    /// The order of the turns of the result's sum.
    pub turn_orbits: Orbits,
    /// The executors that share it. The placements' buffers are those of one of them.
    pub lanes: Lanes,
    /// Bytes of one lane's tiles, the cached ones included.
    pub lane_bytes: usize,
    /// Bytes of tiles that may stay in memory for a later use, beyond those in use.
    pub cache_bytes: usize,
    /// Bytes of all lanes together: their tiles, and any I/O workspaces beyond the plan's.
    pub tile_bytes: usize,
    /// Predicted costs.
    pub totals: Totals,
}

impl Stage {
    /// The position of the term that is written to the target.
    pub fn result(&self) -> usize {
        self.terms.len() - 1
    }

    /// The number of tiles that `label` is cut into, which is the number of turns of its loop.
    pub fn tile_count(&self, label: Label) -> usize {
        self.extents[label].div_ceil(self.tiles[label])
    }

    /// The positions of the steps that are run.
    pub fn live_steps(&self) -> impl Iterator<Item = usize> {
        (0..self.terms.len())
            .filter(|&at| self.terms[at].as_step().is_some() && self.placements[at].is_live())
    }

    /// The riders' arrays, and then the target.
    pub fn written_arrays(&self) -> impl Iterator<Item = ArrayId> {
        self.riders.iter().map(|rider| rider.target).chain([self.target])
    }

    /// The rider that is the term at `at`, if one is.
    pub fn rider(&self, at: usize) -> Option<&Rider> {
        self.riders.iter().find(|rider| rider.term == at)
    }

    /// Whether the target stores any of the unit `region`. One that is packed has no upper triangles.
    pub fn stores(&self, region: &Region) -> bool {
        let mut views = self.target_views.iter().rev();
        self.target_views.is_empty()
            || views.try_fold(region.clone(), |region, view| view.stored_box(region)).is_some()
    }

    /// Whether some turns of its loops may be passed over, because they mirror others or meet zeros.
    pub fn passes_over_turns(&self) -> bool {
        let has_orbits = !self.unit_orbits.is_trivial() || !self.turn_orbits.is_trivial();
        has_orbits || !self.target_views.is_empty() || self.terms.iter().any(Term::is_sparse_load)
    }

    /// The number of its units.
    pub fn unit_count(&self) -> usize {
        self.turns_of(&self.placements[self.result()].outer_loops)
    }

    /// The turns of the result's own loops, in each unit.
    pub fn sum_turns(&self) -> usize {
        self.turns_of(&self.placements[self.result()].loops)
    }

    fn turns_of(&self, loops: &[Label]) -> usize {
        loops.iter().map(|&label| self.tile_count(label)).fold(1, usize::saturating_mul)
    }
}

/// Stages to run in order.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The stages. An empty result has none.
    pub stages: Vec<Stage>,
    /// The arrays between them.
    pub temporaries: Vec<Temporary>,
    /// Compute threads.
    pub threads: usize,
    /// Bytes for the kernels' packed blocks.
    pub workspace_bytes: usize,
    /// The sizes of those blocks.
    pub block_sizes: BlockSizes,
    /// Threads that read and write; none if everything is in memory.
    pub io_threads: usize,
    /// Bytes of working memory for each I/O thread.
    pub io_workspace_bytes: usize,
    /// Bytes for the requests to servers that are in flight; none if all arrays are local.
    pub window_bytes: usize,
    /// The part of `peak_bytes` outside the pool: indexes of chunks, a long graph, and a result in
    /// memory.
    pub outside_bytes: usize,
    /// The most memory that the run holds at one time.
    pub peak_bytes: usize,
    /// The most scratch space that the run holds at one time.
    pub scratch_bytes: f64,
    /// Predicted costs.
    pub totals: Totals,
    /// The time to [expect](crate::forecast), by what it goes into. That of `totals` only ranks plans.
    pub forecast_seconds: ByResource,
    /// The order of its last einsum.
    pub path: crate::Path,
    /// Whether no other cut or order could be much faster.
    pub(crate) is_near_ideal: bool,
}

impl Plan {
    /// The number of the result's tiles.
    pub fn units(&self) -> u64 {
        self.output_stage().map_or(0, |stage| stage.unit_count() as u64)
    }

    /// For each of its [steps](Self::steps): whether the result needs it, and not only a side result.
    pub fn steps_of_result(&self) -> Vec<bool> {
        let mut needed_arrays = vec![ArrayId::Output];
        let mut last_first = Vec::new();
        for stage in self.stages.iter().rev() {
            let roots = stage.riders.iter().map(|rider| (rider.term, rider.target));
            let mut waiting: Vec<usize> = (roots.chain([(stage.result(), stage.target)]))
                .filter_map(|(at, array)| needed_arrays.contains(&array).then_some(at))
                .collect();
            let mut is_needed = vec![false; stage.terms.len()];
            while let Some(at) = waiting.pop() {
                is_needed[at] = true;
                waiting.extend(stage.terms[at].inputs().iter().chain(&stage.placements[at].twin));
                needed_arrays.extend(stage.terms[at].as_load().map(|load| load.array));
            }
            let steps: Vec<usize> = stage.live_steps().collect();
            last_first.extend(steps.into_iter().rev().map(|at| is_needed[at]));
        }
        last_first.into_iter().rev().collect()
    }

    /// The stage that writes the result. Only stages for side results come after it.
    pub fn output_stage(&self) -> Option<&Stage> {
        self.stages.iter().rev().find(|stage| stage.target == ArrayId::Output)
    }
}
