//! The loops that a tiling gives, and where each term sits in them.
//!
//! The outer loops run over the result's tiled labels. Inside those, each step loops over the tiled
//! labels that it reduces, and its inputs are computed inside that. But a tile that does not depend
//! on the innermost loop around it is *kept*: it stays in memory while that loop runs. This one rule
//! gives the resident panel of a product, the streamed chain and the sliced network.
//!
//! In the example of the parent module, the loops are `i` and then `j`:
//!
//! | Term | Is read or computed in | Kept | Turns | Passes | Buffers |
//! |---|---|---|---|---|---|
//! | A | `i` | yes | 2 | 1 | 1 × 4 MB |
//! | B | `i`, `j` | no | 8 | 2, one for each tile of `i` | 2 × 2 MB |
//! | C | `i`, `j` | no | 8 | 1 | 1 × 1 MB |

use einstream_tensor::{Dims, Medium};

use super::{Grid, Tiling, Tree};
use crate::lanes::{Lanes, Sharing};
use crate::machine::Machine;
use crate::plan::Placement;
use crate::term::{Label, Term, points};

/// How much a label's place in memory counts in the order of loops. It is small, and so decides only
/// between labels that about the same work depends on.
const MEMORY_ORDER_WEIGHT: f64 = 1e-3;

/// Places the terms of one tree, under one tiling after another.
pub struct Placer<'a> {
    tree: &'a Tree,
    prefetch_depth: usize,
    /// By label: loops of greater weight go further in.
    weights: Vec<f64>,
    /// By term: the loops that its inputs are computed in, outermost first. These are only kept
    /// between tilings to save allocating them.
    nests: Vec<Vec<Label>>,
    /// Those of the tiling that is being placed.
    lanes: Lanes,
    /// By term: how many of the loops around it are among those that the lanes divide.
    divided_depths: Vec<usize>,
}

impl<'a> Placer<'a> {
    pub fn new(tree: &'a Tree, machine: &Machine) -> Self {
        Self {
            tree,
            prefetch_depth: machine.prefetch_depth,
            weights: loop_weights(tree, machine),
            nests: vec![Vec::new(); tree.terms.len()],
            lanes: Lanes::single(machine.threads),
            divided_depths: vec![0; tree.terms.len()],
        }
    }

    /// Sets each term's placement under `tiling`, from the result down.
    pub fn place_all(&mut self, tiling: &Tiling, placements: &mut [Placement]) {
        let tree = self.tree;
        let grid = Grid { extents: &tree.extents, tiles: &tiling.tiles };
        self.lanes = tiling.lanes;
        placements[tree.result()] = self.place_result(grid, tiling.writes_behind);
        for (reader, term) in tree.terms.iter().enumerate().rev() {
            for (number, &input) in term.inputs().iter().enumerate() {
                let mut placement = self.place_input(grid, input, reader);
                let mut earlier_inputs = term.inputs()[..number].iter().copied();
                placement.twin = earlier_inputs
                    .find(|&earlier| are_twins(&tree.terms[earlier], &tree.terms[input], grid));
                if placement.twin.is_some() {
                    placement.buffers = 0;
                }
                placements[input] = placement;
            }
        }
        if !self.lanes.is_single() {
            self.add_repeats_of_lanes(grid, placements);
        }
    }

    /// A tile that is kept through a loop which the lanes divide is made anew in each portion or slice.
    fn add_repeats_of_lanes(&self, grid: Grid<'_>, placements: &mut [Placement]) {
        let result = self.tree.result();
        let units = placements[result].turns;
        let starts = match self.lanes.sharing {
            Sharing::Units => self.lanes.portion_count(units as usize) as f64,
            Sharing::Sum => {
                let rounds = self.lanes.round_count(grid.turns(&placements[result].loops) as usize);
                units * rounds as f64 * self.lanes.count as f64
            }
        };
        let divided = &self.nests[result][..self.divided_depths[result]];
        let divided_turns = grid.turns(divided);
        for (placement, &depth) in placements[..result].iter_mut().zip(&self.divided_depths) {
            if depth < divided.len() {
                let needed = grid.turns(&divided[..depth]);
                let made = (needed + starts - 1.0).min(divided_turns);
                placement.turns = (placement.turns * made / needed).round();
                placement.passes *= made / needed;
            }
        }
    }

    fn place_result(&mut self, grid: Grid<'_>, writes_behind: bool) -> Placement {
        let result = self.tree.result();
        let term = &self.tree.terms[result];
        let outer_loops = self.loops_over(&term.labels, grid);
        let mut placement = self.place(grid, term, &outer_loops, false);
        if self.tree.target.medium == Medium::Memory && self.lanes.is_single() {
            // The step writes straight into the target.
            placement.buffer_bytes = 0;
            placement.buffers = 0;
        } else if writes_behind && placement.turns > 1.0 {
            placement.buffers = 2;
        }
        self.nests[result].clear();
        self.nests[result].extend(outer_loops.iter().chain(&placement.loops));
        self.divided_depths[result] = match self.lanes.sharing {
            Sharing::Units => outer_loops.len(),
            Sharing::Sum => self.nests[result].len(),
        };
        Placement { outer_loops, ..placement }
    }

    /// Places the term at `input` within the nest of its reader, which is placed already.
    fn place_input(&mut self, grid: Grid<'_>, input: usize, reader: usize) -> Placement {
        let term = &self.tree.terms[input];
        let around = &self.nests[reader];
        // It is lifted out of the innermost loops, as far as it does not depend on them.
        let innermost_needed = around.iter().rposition(|label| term.labels.contains(label));
        let depth = innermost_needed.map_or(0, |depth| depth + 1);
        let placement = self.place(grid, term, &around[..depth], depth < around.len());
        self.divided_depths[input] = self.divided_depths[reader].min(depth);

        let (before_reader, from_reader) = self.nests.split_at_mut(reader);
        let nest = &mut before_reader[input];
        nest.clear();
        nest.extend(from_reader[0][..depth].iter().chain(&placement.loops));
        placement
    }

    /// The placement of a term that is read or computed at each turn of the loops `around`.
    fn place(&self, grid: Grid<'_>, term: &Term, around: &[Label], is_kept: bool) -> Placement {
        let (tile_len, buffers) = match term.as_load() {
            Some(load) if load.info.medium == Medium::Memory => (0.0, 0),
            Some(load) => {
                // A kept tile is seldom read, so its room is better spent on making it large.
                let is_read_ahead = !is_kept && !around.is_empty() && self.lanes.reads_ahead();
                let buffers = if is_read_ahead { 1 + self.prefetch_depth } else { 1 };
                // Axes and not labels, since a diagonal is read as the square around it.
                (points(load.axes.iter().flatten(), grid.tiles), buffers)
            }
            None => (points(&term.labels, grid.tiles), 1),
        };
        Placement {
            loops: self.loops_over(term.reduced(), grid),
            outer_loops: Dims::new(),
            buffer_bytes: (tile_len * term.dtype.size() as f64) as usize,
            buffers,
            is_kept,
            twin: None,
            passes: grid.turns(around.iter().filter(|label| !term.labels.contains(label))),
            turns: grid.turns(around),
        }
    }

    /// The tiled ones of `labels`, outermost first.
    fn loops_over(&self, labels: &[Label], grid: Grid<'_>) -> Dims<Label> {
        let mut loops: Dims<Label> =
            labels.iter().copied().filter(|&label| grid.is_tiled(label)).collect();
        loops.sort_by(|&a, &b| self.weights[a].total_cmp(&self.weights[b]));
        loops
    }
}

/// By label: the time of the terms that do not depend on it. With the heaviest label innermost, the
/// most work is kept and not repeated. Where that ties, loops follow the order of the largest arrays.
fn loop_weights(tree: &Tree, machine: &Machine) -> Vec<f64> {
    let mut weights = vec![0.0; tree.extents.len()];
    let mut total_seconds = 0.0;
    for term in &tree.terms {
        let seconds = rough_seconds(term, tree, machine);
        total_seconds += seconds;
        for (slower_labels, &label) in term.labels.iter().enumerate() {
            weights[label] -= seconds * (1.0 - MEMORY_ORDER_WEIGHT * slower_labels as f64);
        }
    }
    for weight in &mut weights {
        *weight += total_seconds;
    }
    weights
}

/// About how long it takes to read or compute all of a term once.
fn rough_seconds(term: &Term, tree: &Tree, machine: &Machine) -> f64 {
    match term.as_load() {
        Some(load) if load.info.medium == Medium::Memory => 0.0,
        Some(load) => load.info.bytes() / machine.disk_bytes_per_second as f64,
        None => {
            points(&term.labels, &tree.extents) * points(term.reduced(), &tree.extents)
                / machine.flops_per_second as f64
        }
    }
}

/// Whether two terms always read the same box of the same file. In `ki,kj->ij` of one X, they do if
/// only `k` is tiled.
fn are_twins(a: &Term, b: &Term, grid: Grid<'_>) -> bool {
    let (Some(a), Some(b)) = (a.as_load(), b.as_load()) else { return false };
    let is_whole = |axis: &Option<Label>| axis.is_none_or(|label| !grid.is_tiled(label));
    a.array == b.array
        && a.info.medium != Medium::Memory
        && a.views == b.views
        && a.axes.iter().zip(&b.axes).all(|(x, y)| x == y || (is_whole(x) && is_whole(y)))
}

#[cfg(test)]
mod tests {
    use crate::example;

    #[test]
    fn the_example_is_placed_as_the_docs_say() {
        let stage = example::product(example::TILES).stage;
        let [a, b, c] = &stage.placements[..] else { panic!("{:?}", stage.placements) };
        let loops: String = c.outer_loops.iter().map(|&label| stage.letters[label]).collect();
        assert_eq!(loops, "ij");
        let terms = [a, b, c];
        assert_eq!(terms.map(|term| term.is_kept), [true, false, false]);
        assert_eq!(terms.map(|term| term.turns), [2.0, 8.0, 8.0]);
        assert_eq!(terms.map(|term| term.passes), [1.0, 2.0, 1.0]);
        assert_eq!(terms.map(|term| term.buffers), [1, 2, 1]);
        assert_eq!(terms.map(|term| term.buffer_bytes), [4_000_000, 2_000_000, 1_000_000]);
    }
}
