//! How much of a stage's work is left out for tiles of zeros.
//!
//! The planner knows what share of a sparse array's chunks is absent, but not which. So it takes the
//! stored chunks to be scattered at random. If 90% are absent, a tile of one chunk is zero 90% of the
//! time, but a tile of four only 0.9⁴ = 66% of the time. That is what draws tiles towards the chunks.

use einstream_tensor::{Dims, Triangle};

use super::Grid;
use super::triangles::lower_share;
use crate::plan::Placement;
use crate::term::{Load, Term};

/// An array counts as at most this empty, and a step's result as at least this full. Costs then never
/// vanish, so tilings can still be compared, and shares can be divided by.
const MAX_ABSENT_SHARE: f64 = 1.0 - 1e-9;
const MIN_STORED_SHARE: f64 = 1e-12;

/// Shares for each term of a tree. All are 1 unless an input is sparse.
pub struct Sparsity {
    /// By term: the share of its turns that are run, and not skipped.
    pub run_shares: Vec<f64>,
    /// By term: the share of its tiles that are not known to be zero.
    pub stored_shares: Vec<f64>,
}

impl Sparsity {
    /// The shares of so many terms without zeros.
    pub fn dense(terms: usize) -> Self {
        Self { run_shares: vec![1.0; terms], stored_shares: vec![1.0; terms] }
    }

    /// Works out the shares under a new tiling.
    pub fn update(&mut self, terms: &[Term], placements: &[Placement], grid: Grid<'_>) {
        if terms.iter().any(Term::is_sparse_load) {
            self.follow_zeros_up(terms, placements, grid);
            self.follow_skips_down(terms, placements);
        }
    }

    /// From the loads to the result: a step skips the turns that add only zeros, and its tile is
    /// zero if it skips them all.
    fn follow_zeros_up(&mut self, terms: &[Term], placements: &[Placement], grid: Grid<'_>) {
        for (at, term) in terms.iter().enumerate() {
            let run_share = term.stored_share(|input| self.stored_shares[input]);
            self.run_shares[at] = run_share;
            self.stored_shares[at] = match term.as_load() {
                Some(load) if load.info.is_sparse() => stored_share_of_tiles(load, grid),
                None if term.keeps_zero(|_| false) => {
                    let turns = grid.turns(&placements[at].loops);
                    (1.0 - (1.0 - run_share).powf(turns)).max(MIN_STORED_SHARE)
                }
                _ => 1.0,
            };
        }
    }

    /// From the result to the loads: a turn that is skipped does not ask for its inputs.
    fn follow_skips_down(&mut self, terms: &[Term], placements: &[Placement]) {
        for (reader, term) in terms.iter().enumerate().rev() {
            for &input in term.inputs() {
                let stored_share = self.stored_shares[input];
                // A kept tile serves many turns, and one of them is likely to run.
                let asked_share =
                    if placements[input].is_kept { stored_share } else { self.run_shares[reader] };
                let mut run_share = self.run_shares[input] * asked_share;
                // A factor is asked for only when it is not zero. A step's own share has counted
                // that chance already, so it is taken out once.
                let is_factor = term.adds_zero(|other| other == input);
                if is_factor && terms[input].as_step().is_some() {
                    run_share /= stored_share;
                }
                // Whatever its reader does with a tile of zeros, that tile is not read.
                let most = if terms[input].as_load().is_some() { stored_share } else { 1.0 };
                self.run_shares[input] = run_share.min(most);
            }
        }
    }
}

/// The share of a sparse load's tiles that touch a stored chunk.
fn stored_share_of_tiles(load: &Load, grid: Grid<'_>) -> f64 {
    let tile: Dims<usize> = load.axes.iter().map(|&axis| grid.tile_along(axis)).collect();
    let half_share =
        lower_share(&load.views, &load.info.shape, &tile, |triangle| triangle == Triangle::Half);
    // The zeros of a half are where they are, and not scattered.
    let absent_millionths = load.packed.as_ref().unwrap_or(&load.info).absent_millionths;
    let mut touched_chunks = 1.0;
    for (&chunk, &axis) in load.info.chunks.iter().flatten().zip(&load.axes) {
        let tile = grid.tile_along(axis);
        // A tile that is out of step with the chunks touches one more.
        let is_in_step = tile.is_multiple_of(chunk) || chunk.is_multiple_of(tile);
        let straddled = if is_in_step { 0.0 } else { 1.0 };
        touched_chunks *= (tile as f64 / chunk as f64 + straddled).max(1.0);
    }
    let absent_share = (f64::from(absent_millionths) / 1e6).min(MAX_ABSENT_SHARE);
    half_share * (1.0 - absent_share.powf(touched_chunks))
}
