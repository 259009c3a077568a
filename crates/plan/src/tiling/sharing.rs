//! What a tiling saves where terms of one [class](crate::classes) share tiles, and where tiles are left out
//! that mirror others.

use einstream_tensor::Dims;

use super::groups::ByNest;
use super::triangles::lower_share;
use super::{Grid, Tree};
use crate::bands::{banded_labels, banded_share};
use crate::orbits::Orbits;
use crate::plan::Placement;
use crate::term::{Label, Term};

/// A term is compared with at most this many others of its class.
const MAX_HOLDERS: usize = 64;

/// The terms that have tiles of their own, among which a twin is looked for.
pub struct Holders {
    /// By class; `None` if it has one term, or no tiles to share.
    by_class: Vec<Option<Vec<usize>>>,
}

impl Holders {
    pub fn new(tree: &Tree) -> Self {
        let mut by_class = vec![None; tree.terms.len()];
        for (at, &class) in tree.classes.iter().enumerate() {
            if class != at && tree.can_share(at) {
                by_class[class] = Some(Vec::new());
            }
        }
        Self { by_class }
    }

    pub fn clear(&mut self) {
        self.by_class.iter_mut().flatten().for_each(Vec::clear);
    }

    /// The term that always has the same tile as the one at `at`. If there is none, that one is noted.
    pub fn twin_of(&mut self, tree: &Tree, at: usize, grid: Grid<'_>) -> Option<usize> {
        let holders = self.by_class[tree.classes[at]].as_mut()?;
        let is_twin = |&holder: &usize| {
            tiled_pairs(&tree.terms[holder], &tree.terms[at], grid).all(|(a, b)| a == b)
        };
        let twin = holders.iter().copied().find(is_twin);
        if twin.is_none() && holders.len() < MAX_HOLDERS {
            holders.push(at);
        }
        twin
    }

    /// Has those holders remember their tiles that `orbits` take to each other, and that `is_in_nest` says are
    /// made once at each point of the orbits' `loops`.
    pub fn remember(
        &self,
        tree: &Tree,
        grid: Grid<'_>,
        (orbits, loops): (&Orbits, &[Label]),
        is_in_nest: impl Fn(usize) -> bool,
        placements: &mut [Placement],
    ) {
        // Each box of such a term is needed in one orbit alone.
        let has_moved_labels = |at: usize| {
            loops.iter().all(|label| !orbits.moves(*label) || tree.terms[at].labels.contains(label))
        };
        for holders in self.by_class.iter().flatten() {
            let mut members: Dims<usize> = holders
                .iter()
                .copied()
                .filter(|&at| is_in_nest(at) && has_moved_labels(at))
                .collect();
            let Some(&first) = members.first() else { continue };
            members.retain(|at| {
                let (labels, images): (Dims<Label>, Dims<Label>) =
                    tiled_pairs(&tree.terms[first], &tree.terms[*at], grid).unzip();
                orbits.relates(&labels, &images)
            });
            if members.len() < 2 {
                continue;
            }
            for &at in &members {
                placements[at].orbit_class = Some(first);
            }
            // A step's own buffer becomes a remembered one. A load's are filled again meanwhile.
            let own = if tree.terms[first].as_step().is_some() { members.len() } else { 0 };
            placements[first].remembered_tiles =
                orbits.len().min(members.len() * orbits.visit_count()).saturating_sub(own);
        }
    }
}

/// The corresponding labels of two terms of a class, but for those that are both whole.
fn tiled_pairs<'a>(
    a: &'a Term,
    b: &'a Term,
    grid: Grid<'a>,
) -> impl Iterator<Item = (Label, Label)> {
    let pairs = a.labels.iter().copied().zip(b.labels.iter().copied());
    pairs.filter(move |&(a, b)| grid.is_tiled(a) || grid.is_tiled(b))
}

/// Takes off each term's turns those that are passed over, and those whose tiles are remembered.
/// `around(at)` gives the loops that a term is made in.
pub fn leave_out_turns<'a>(
    tree: &Tree,
    grid: Grid<'_>,
    orbits: &ByNest<Orbits>,
    around: impl Fn(usize) -> &'a [Label],
    placements: &mut [Placement],
) {
    let result = tree.result();
    let unit_depth = placements[result].outer_loops.len();
    let sum_loops = placements[result].loops.clone();
    let tile: Dims<usize> = tree.target_axes.iter().map(|&axis| grid.tile_along(axis)).collect();
    let stored_share = lower_share(&tree.target_views, &tree.target.shape, &tile, |_| true);
    let computed_share = |loops: &[Label]| {
        let (outer, inner) = loops.split_at(unit_depth.min(loops.len()));
        let sum_depth = inner.iter().take_while(|label| sum_loops.contains(label)).count();
        let tile_count = |label| grid.tile_count(label);
        let stored_share = if outer.len() == unit_depth { stored_share } else { 1.0 };
        stored_share
            * orbits.units.computed_share(outer, tile_count)
            * orbits.turns.computed_share(&inner[..sum_depth], tile_count)
    };
    let first_of_host = tree.riders.last().map_or(0, |rider| rider.term + 1);
    // By term: the share of the times that it is asked for, in which its reader's tile is not remembered.
    let mut asked_shares = vec![1.0; placements.len()];
    for at in (first_of_host..=result).rev() {
        if !placements[at].is_live() {
            continue;
        }
        let computed_share = computed_share(around(at));
        let mut share = computed_share * asked_shares[at];
        if let Some(class) = placements[at].orbit_class {
            let members =
                placements.iter().filter(|other| other.orbit_class == Some(class)).count();
            share = share.min(1.0 / members as f64);
        }
        for &input in tree.terms[at].inputs() {
            asked_shares[input] =
                if placements[input].is_kept { 1.0 } else { share / computed_share };
        }
        placements[at].turns *= share;
        placements[at].passes *= share;
    }
    placements[result].sum_share =
        orbits.turns.computed_share(&sum_loops, |label| grid.tile_count(label));
    if let Some([rows, columns]) =
        banded_labels(&tree.terms[result], &tree.target_views, &tree.target_axes)
    {
        placements[result].sum_share *=
            banded_share(tree.extents[rows], grid.tiles[rows], grid.tiles[columns]);
    }
    placements[result].passes *= placements[result].sum_share;
}
