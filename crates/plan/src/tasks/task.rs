//! What the runtime is told to do, and what it is asked in return.

use einstream_tensor::{Dims, Region};

/// One thing to do. A task needs the latest tiles of its term's inputs, which earlier tasks made.
#[derive(Clone, Debug)]
pub enum Task {
    /// Get a box of a load's array.
    Read {
        /// The load's position in the stage.
        term: usize,
        /// The box, along the axes of the load's outermost view.
        region: Region,
        /// When this box is needed again, from 0 at the stage's start to 1 at its end; `None` for
        /// never. The runtime's cache evicts the tile that is needed last.
        next_use: Option<f64>,
        /// Whether an earlier turn of the loops is known to have needed this box too.
        is_repeat: bool,
    },
    /// Run a step on its inputs' tiles.
    Run {
        /// The step's position in the stage.
        term: usize,
        /// The part of its loop nest: its labels, then the reduced ones.
        region: Region,
        /// Whether an earlier task began this tile, so that this one adds to it.
        accumulate: bool,
        /// Whether this task completes it.
        last: bool,
        /// How many turns of the tile's sum are done once this task is, skipped ones included; `None` in
        /// the middle of an orbit.
        turns: Option<usize>,
        /// How many turns it stands for, which by symmetry add the same.
        weight: usize,
    },
    /// Take up a tile that a term of the same orbit class has made in the present orbit.
    Recall {
        /// The term's position in the stage.
        term: usize,
        /// How many tiles that class had made before it.
        number: usize,
    },
    /// Free the tiles of the last orbit.
    Forget,
    /// Stands for turns of a step that are left out, because all that they take in is zero.
    Skip {
        /// The step's position in the stage.
        term: usize,
        /// The part of its loop nest that is skipped.
        region: Region,
        /// Whether this completes a tile to which nothing was added, which must be cleared.
        clear: bool,
        /// The turns that it stands for.
        count: u64,
    },
    /// Take up the partial sum that an earlier run saved of the result's tile.
    Restore {
        /// The box of the result, along its labels.
        region: Region,
    },
    /// Write the result's tile, which ends a unit.
    Write {
        /// The box of the target.
        region: Region,
        /// The other units that it is, transposed.
        mirrors: Vec<Mirror>,
    },
}

/// A unit that is a transpose of another.
#[derive(Clone, Debug)]
pub struct Mirror {
    /// Its box of the target.
    pub region: Region,
    /// By axis of the target: the other unit's axis that it is.
    pub axes: Dims<usize>,
}

/// The answer of [`Known::turns_done`] for a unit that needs no more work.
pub const UNIT_IS_WRITTEN: usize = usize::MAX;

/// What only the runtime knows, and that makes tasks needless. `()` knows nothing.
pub trait Known {
    /// Whether a box of the load at `term` is known to be zero. The box may span many tiles.
    fn is_zero(&self, _term: usize, _region: &Region) -> bool {
        false
    }

    /// How much a box of the load at `term` matters. A product of two boxes counts as zero if the product of
    /// their weights is under 1.
    fn weight(&self, _term: usize, _region: &Region) -> f64 {
        f64::INFINITY
    }

    /// How many turns of its sum an earlier run has saved for the unit that writes `region` of the
    /// target, or [`UNIT_IS_WRITTEN`].
    fn turns_done(&self, _region: &Region) -> usize {
        0
    }

    /// Whether the target reads as zero where it is not written, so that a unit of zeros needs no work.
    fn leaves_out_zeros(&self) -> bool {
        false
    }
}

impl Known for () {}
