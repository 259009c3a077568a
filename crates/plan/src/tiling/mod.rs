//! Tiles for one stage: a model of memory and time, and a search over it.

mod memory;
mod model;
mod search;
mod transfer;

use einstream_tensor::{ArrayInfo, Dims};

pub use model::{Estimate, Model};
pub use search::{Effort, least_bytes, optimise};

use crate::term::{Label, Term};

/// A stage before it has tiles. Its labels are numbered from zero.
#[derive(Clone, Debug)]
pub struct Tree {
    pub terms: Vec<Term>,
    pub extents: Vec<usize>,
    pub target: ArrayInfo,
    pub target_axes: Dims<Option<Label>>,
}

/// The choices that the search makes.
#[derive(Clone, Debug, PartialEq)]
pub struct Tiling {
    /// By label.
    pub tiles: Vec<usize>,
    /// Whether a unit is written while the next is computed, which takes a second buffer.
    pub writes_behind: bool,
}

/// How one term of a stage is held.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The tiled labels that it reduces, outermost first.
    pub loops: Dims<Label>,
    /// For the last term, the tiled labels of the result, outermost first.
    pub outer_loops: Dims<Label>,
    /// Bytes in its buffer: none for an array that is used where it lies.
    pub buffer_bytes: usize,
    /// How many such buffers it has: two if one is read or written while the other is used.
    pub buffers: usize,
    /// Whether its tile outlives its consumer's turn, because the innermost loops leave it alone.
    pub is_kept: bool,
    /// An earlier load whose tile is always the same, and is shared.
    pub twin: Option<usize>,
    /// How often each of its tiles is computed or read.
    pub passes: f64,
    /// How often it is computed or read in all.
    pub turns: f64,
}
