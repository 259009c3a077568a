//! What the planner hands to the runtime.
//!
//! A plan accounts for every byte of its peak:
//!
//! ```text
//! peak_bytes = outside_bytes
//!            + workspace_bytes + io_threads × io_workspace_bytes
//!            + the most, over the stages, of tile_bytes and the temporaries that are in memory
//! ```
//!
//! A run's journal holds a hash of its plan's `Debug` text. After a change to that text, even of a
//! field's name, runs that an older build left unfinished are refused and must start afresh.

use einstream_tensor::{ArrayInfo, BlockSizes, Dims};

use crate::lanes::Lanes;
use crate::machine::{ByResource, Resource};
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
    /// The time, in which I/O counts although it overlaps arithmetic.
    pub seconds: f64,
    /// The same time, split by what it goes into.
    pub seconds_by_resource: ByResource,
}

impl Totals {
    /// The costs of a share of the work.
    pub(crate) fn scaled(self, share: f64) -> Self {
        Self {
            flops: self.flops * share,
            bytes_read: self.bytes_read * share,
            bytes_written: self.bytes_written * share,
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
    /// An earlier input of the same step that always reads the same box of the same file, as in
    /// `X·Xᵀ`. The two then share that input's buffers.
    pub twin: Option<usize>,
    /// How often each of its tiles is computed or read. Anything over 1 is repeated work.
    pub passes: f64,
    /// How many tiles of it are computed or read in all, repeats included. Where each of several lanes
    /// needs the same kept tile, this and `passes` are upper bounds.
    pub turns: f64,
}

impl Placement {
    /// Bytes in all its buffers together.
    pub(crate) fn held_bytes(&self) -> f64 {
        self.buffer_bytes as f64 * self.buffers as f64
    }
}

/// A tree of terms that runs as one nest of loops over tiles, and writes one array.
///
/// The outer loops run over the tiles of the last term, and each of their turns is a unit: a box of
/// the target that is computed from the stage's inputs alone, and written once. A step loops over
/// the tiles of the labels that it reduces, and asks its inputs for the boxes that it needs.
#[derive(Clone, Debug)]
pub struct Stage {
    /// The terms, each after its inputs and read by one other. The last is the result.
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
    /// The label on each of the target's axes; none on an axis of extent 1.
    pub target_axes: Dims<Option<Label>>,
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
    /// The part of `peak_bytes` outside the pool: indexes of chunks, a long graph, and a result in
    /// memory.
    pub outside_bytes: usize,
    /// The most memory that the run holds at one time.
    pub peak_bytes: usize,
    /// The most scratch space that the run holds at one time.
    pub scratch_bytes: f64,
    /// Predicted costs.
    pub totals: Totals,
    /// Whether no other cut or order could be much faster.
    pub(crate) is_near_ideal: bool,
}

impl Plan {
    /// The number of the result's tiles.
    pub fn units(&self) -> u64 {
        self.stages.last().map_or(0, |stage| stage.unit_count() as u64)
    }
}
