//! What the planner hands to the runtime.

use einstream_tensor::{ArrayInfo, BlockSizes, Dims};

use crate::machine::{ByResource, Resource};
use crate::term::{Label, Term};
use crate::tiling::Placement;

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
    /// The last stage that reads it.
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
    /// What that is made of.
    pub seconds_by_resource: ByResource,
}

impl Totals {
    /// The costs of a share of the work.
    pub(crate) fn scaled(self, share: f64) -> Self {
        let [flops, bytes_read, bytes_written, seconds] =
            [self.flops, self.bytes_read, self.bytes_written, self.seconds]
                .map(|cost| cost * share);
        let seconds_by_resource = self.seconds_by_resource.map(|cost| cost * share);
        Self { flops, bytes_read, bytes_written, seconds, seconds_by_resource }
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
        self.seconds_by_resource
            .iter_mut()
            .zip(other.seconds_by_resource)
            .for_each(|(own, more)| *own += more);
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
    /// By label.
    pub extents: Vec<usize>,
    /// By label: the extent of a tile.
    pub tiles: Vec<usize>,
    /// By label: a letter to print.
    pub letters: Vec<char>,
    /// The array that is written.
    pub target: ArrayId,
    /// The label on each of its axes.
    pub target_axes: Dims<Option<Label>>,
    /// Bytes of tiles that may stay in memory for a later use, beyond those in use.
    pub cache_bytes: usize,
    /// Bytes of all tiles together, the cached ones included.
    pub tile_bytes: usize,
    /// Predicted costs.
    pub totals: Totals,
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
    /// Their sizes.
    pub block_sizes: BlockSizes,
    /// Threads that read and write; none if everything is in memory.
    pub io_threads: usize,
    /// Bytes of working memory for each of them.
    pub io_workspace_bytes: usize,
    /// The part of `peak_bytes` that others hold: indexes, and a result in memory.
    pub outside_bytes: usize,
    /// The most memory that the run holds at one time.
    pub peak_bytes: usize,
    /// The most scratch space that it holds at one time.
    pub scratch_bytes: f64,
    /// Predicted costs.
    pub totals: Totals,
    /// Whether no other cut or order could be much faster.
    pub(crate) is_near_ideal: bool,
}

impl Plan {
    /// The number of the result's tiles.
    pub fn units(&self) -> u64 {
        self.stages
            .last()
            .and_then(|stage| stage.placements.last())
            .map_or(0, |result| result.turns as u64)
    }
}
