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

use std::cell::OnceCell;

use einstream_tensor::{Dims, Link, Medium};

use super::groups::{ByNest, Group};
use super::sharing::{Holders, leave_out_turns};
use super::{Grid, Tiling, Tree};
use crate::lanes::{Lanes, Sharing};
use crate::machine::Machine;
use crate::orbits::Orbits;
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
    holders: Holders,
    /// Found when they are first asked for.
    groups: OnceCell<ByNest<Group>>,
    /// Those of the tiling that was placed last.
    pub orbits: ByNest<Orbits>,
    /// Whether a sum may start from another step's tile. Skipping zeros would leave that out too.
    adds_in_place: bool,
    /// The terms that are a matrix times its own transpose.
    own_transposes: Vec<usize>,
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
            own_transposes: (0..tree.terms.len()).filter(|&at| tree.is_own_transpose(at)).collect(),
            holders: Holders::new(tree),
            groups: OnceCell::new(),
            orbits: ByNest::default(),
            adds_in_place: !tree.is_literal && !tree.terms.iter().any(Term::is_sparse_load),
        }
    }

    pub fn groups(&self) -> &ByNest<Group> {
        self.groups.get_or_init(|| ByNest::of(self.tree))
    }

    /// Sets each term's placement under `tiling`, from the result down.
    pub fn place_all(&mut self, tiling: &Tiling, placements: &mut [Placement]) {
        let tree = self.tree;
        let grid = Grid { extents: &tree.extents, tiles: &tiling.tiles };
        self.lanes = tiling.lanes;
        self.holders.clear();
        placements[tree.result()] = self.place_result(grid, tiling);
        for rider in &tree.riders {
            placements[rider.term] = self.place_rider(grid, rider.term);
        }
        for (reader, term) in tree.terms.iter().enumerate().rev() {
            for &input in term.inputs() {
                placements[input] = if !placements[reader].is_live() {
                    Placement::default()
                } else if self.adds_in_place && self.is_addend(input, term) {
                    self.place_addend(grid, input, reader, &placements[reader])
                } else if let Some(twin) = self.holders.twin_of(tree, input, grid) {
                    placements[twin].is_shared = true;
                    Placement { twin: Some(twin), ..Placement::default() }
                } else {
                    self.place_input(grid, input, reader, &placements[tree.result()])
                };
            }
        }
        for &at in &self.own_transposes {
            placements[at].is_own_transpose = true;
        }
        if !self.lanes.is_single() {
            self.add_repeats_of_lanes(grid, placements);
        }
        if tiling.uses_orbits || !tree.target_views.is_empty() {
            self.follow_orbits(grid, placements);
        }
    }

    /// Whether `reader` does nothing with the step at `input` but add it to its sums, and has its layout.
    fn is_addend(&self, input: usize, reader: &Term) -> bool {
        let term = &self.tree.terms[input];
        reader.addend() == Some(input)
            && term.as_step().is_some()
            && term.labels == reader.labels
            && term.dtype == reader.dtype
    }

    /// Places a step that is computed into the tile of its reader, before that one's first turn.
    fn place_addend(
        &mut self,
        grid: Grid<'_>,
        input: usize,
        reader: usize,
        of_reader: &Placement,
    ) -> Placement {
        let depth = self.nests[reader].len() - of_reader.loops.len();
        let placement = self.place_at_depth(grid, input, reader, depth);
        Placement {
            buffers: 0,
            is_kept: false,
            owner: of_reader.owner.or(Some(reader)),
            ..placement
        }
    }

    /// Places a rider in those of the result's loops that it shares.
    fn place_rider(&mut self, grid: Grid<'_>, at: usize) -> Placement {
        let term = &self.tree.terms[at];
        let result_nest = &self.nests[self.tree.result()];
        let around: Dims<Label> = result_nest
            .iter()
            .copied()
            .filter(|label| term.nest_labels().any(|own| own == label))
            .collect();
        let mut loops = self.loops_over(&term.labels, grid);
        loops.extend(self.loops_over(term.reduced(), grid));
        loops.retain(|label| !around.contains(label));
        self.nests[at].clear();
        self.nests[at].extend(around.iter().chain(&loops));
        self.divided_depths[at] = self.divided_depths[self.tree.result()];
        Placement {
            loops,
            passes: 1.0,
            turns: grid.turns(&around),
            sum_share: 1.0,
            ..Placement::default()
        }
    }

    /// Finds the tiles to remember, and takes what is saved off each term's turns.
    fn follow_orbits(&self, grid: Grid<'_>, placements: &mut [Placement]) {
        let result = self.tree.result();
        let depths: Vec<usize> = self
            .nests
            .iter()
            .zip(&*placements)
            .map(|(nest, placement)| nest.len().saturating_sub(placement.loops.len()))
            .collect();
        let around = |at: usize| &self.nests[at][..depths[at]];
        let (orbits, loops) = if self.orbits.turns.is_trivial() {
            (&self.orbits.units, around(result))
        } else {
            (&self.orbits.turns, &self.nests[result][..])
        };
        if !orbits.is_trivial() {
            self.holders.remember(
                self.tree,
                grid,
                (orbits, loops),
                |at| around(at) == loops,
                placements,
            );
        }
        leave_out_turns(self.tree, grid, &self.orbits, around, placements);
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
            if depth < divided.len() && placement.is_live() {
                let needed = grid.turns(&divided[..depth]);
                let made = (needed + starts - 1.0).min(divided_turns);
                placement.turns = (placement.turns * made / needed).round();
                placement.passes *= made / needed;
            }
        }
    }

    fn place_result(&mut self, grid: Grid<'_>, tiling: &Tiling) -> Placement {
        let result = self.tree.result();
        let term = &self.tree.terms[result];
        let outer_loops = self.loops_over(&term.labels, grid);
        let mut placement = self.place(grid, term, &outer_loops, false);
        self.orbits = ByNest::default();
        if tiling.uses_orbits {
            let ByNest { units, turns } = self.groups();
            self.orbits = ByNest {
                units: units.orbits(&outer_loops, grid.tiles),
                turns: turns.orbits(&placement.loops, grid.tiles),
            };
        }
        if self.tree.target.medium == Medium::Memory
            && self.lanes.is_single()
            && !self.orbits.units.has_mirrors()
        {
            // The step writes straight into the target.
            placement.buffer_bytes = 0;
            placement.buffers = 0;
        } else if tiling.writes_behind && placement.turns > 1.0 {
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
    fn place_input(
        &mut self,
        grid: Grid<'_>,
        input: usize,
        reader: usize,
        of_result: &Placement,
    ) -> Placement {
        let term = &self.tree.terms[input];
        let around = &self.nests[reader];
        // It is lifted out of the innermost loops, as far as it does not depend on them.
        let innermost_needed = around.iter().rposition(|label| term.labels.contains(label));
        let mut depth = innermost_needed.map_or(0, |depth| depth + 1);
        // But an orbit's points differ along all the labels that it moves, so nothing is kept through those.
        let unit_depth = of_result.outer_loops.len();
        for (orbits, end) in [
            (&self.orbits.units, unit_depth),
            (&self.orbits.turns, unit_depth + of_result.loops.len()),
        ] {
            if orbits.visit_count() > 1 && around[..depth].iter().any(|&label| orbits.moves(label))
            {
                depth = depth.max(end.min(around.len()));
            }
        }
        self.place_at_depth(grid, input, reader, depth)
    }

    /// Places the term at `input` within the first `depth` loops of the nest of its reader.
    fn place_at_depth(
        &mut self,
        grid: Grid<'_>,
        input: usize,
        reader: usize,
        depth: usize,
    ) -> Placement {
        let around = &self.nests[reader];
        let placement =
            self.place(grid, &self.tree.terms[input], &around[..depth], depth < around.len());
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
                let buffers = match load.info.link {
                    _ if !is_read_ahead => 1,
                    Some(_) => Link::TILES_IN_FLIGHT,
                    None => 1 + self.prefetch_depth,
                };
                // Axes and not labels, since a diagonal is read as the square around it.
                (points(load.axes.iter().flatten(), grid.tiles), buffers)
            }
            None => (points(&term.labels, grid.tiles), 1),
        };
        Placement {
            loops: self.loops_over(term.reduced(), grid),
            buffer_bytes: (tile_len * term.dtype.size() as f64) as usize,
            buffers,
            is_kept,
            passes: grid.turns(around.iter().filter(|label| !term.labels.contains(label))),
            turns: grid.turns(around),
            sum_share: 1.0,
            ..Placement::default()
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
