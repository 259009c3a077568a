//! The order of each result's axes, and the labels that a group slices.
//!
//! A step is fastest if vectors can run along labels that are the fastest both in its larger factor and in its
//! result. So those are handed on from step to step for as long as they last. When too few are left, one step
//! gathers its factor, and gives its result the labels that will last longest.
//!
//! Large tensors that are multiplied element by element all get one order instead.

use std::cmp::Reverse;
use std::iter::successors;

use einstream_plan::Label;
use einstream_tensor::Dims;

use super::groups::Group;
use super::tree::Tree;

/// Labels with so many indices together are enough for vectors to run along...
const MIN_LANES: f64 = 16.0;

/// ...and more than this many gain nothing.
const AMPLE_LANES: f64 = 64.0;

/// A series of element-wise steps is followed this far.
const MAX_ELEMENT_WISE_STEPS: usize = 64;

/// A label is cut into pieces of a multiple of this, if they are longer.
const PIECE_UNIT: usize = 16;

/// How a group is sliced.
#[derive(Default)]
pub struct Slicing {
    /// The slowest first. A slice has one index of each but the last.
    pub labels: Dims<Label>,
    /// How many indices it has of the last.
    pub piece: usize,
}

impl Slicing {
    /// `axes` has the labels of each of the group's inputs, the slowest first.
    pub fn of(group: &Group, tree: &Tree<'_>, axes: &[Dims<Label>]) -> Self {
        if group.slices <= 1.0 {
            return Self::default();
        }
        let mut candidates = group.sliceable.clone();
        if group.result() != tree.root() {
            let largest = group.inputs(tree).max_by(|&a, &b| tree.len(a).total_cmp(&tree.len(b)));
            let input_axes = &axes[largest.expect("a group has inputs")];
            let fastest = first_lanes(tree, input_axes.iter().rev().copied(), AMPLE_LANES);
            // Slicing the fastest labels would waste cache lines, and those that last are the best lanes.
            candidates.sort_by_cached_key(|label| {
                let place = input_axes.iter().position(|other| other == label);
                (
                    group.len_without(*label, tree),
                    fastest.contains(label),
                    tree.fate(group.steps[0], *label),
                    place,
                )
            });
        }
        let mut slicing = Self::default();
        let mut wanted = group.slices;
        for label in candidates {
            let extent = tree.extents[label];
            slicing.labels.push(label);
            slicing.piece = ((extent as f64 / wanted) as usize).max(1);
            wanted /= extent as f64;
            if wanted <= 1.0 {
                break;
            }
        }
        if slicing.piece > PIECE_UNIT {
            slicing.piece -= slicing.piece % PIECE_UNIT;
        }
        slicing
    }

    /// The labels of which a slice has one index.
    pub fn single(&self) -> &[Label] {
        &self.labels[..self.labels.len() - usize::from(self.piece > 1)]
    }
}

/// The first of `labels`, until they have `lanes` indices together.
fn first_lanes(tree: &Tree<'_>, labels: impl Iterator<Item = Label>, lanes: f64) -> Dims<Label> {
    let mut first = Dims::new();
    for label in labels {
        if tree.span(&first) >= lanes {
            break;
        }
        first.push(label);
    }
    first
}

/// The labels of `step`'s result from the slowest to the fastest, with `slowest` before all others. `axes` has
/// those of its factors.
pub fn order(step: usize, slowest: &[Label], tree: &Tree<'_>, axes: &[Dims<Label>]) -> Dims<Label> {
    let factors = tree.factors_of(step);
    let role = |label: Label| factors.map(|factor| tree.has(factor, label));
    let is_free = |label: &Label| tree.extents[*label] > 1 && !slowest.contains(label);
    let fastest_first = |factor: usize| axes[factor].iter().rev().copied().filter(is_free);

    // The fastest first, as in all that follows.
    let mut by_fate = Dims::<Label>::new();
    for label in factors.into_iter().flat_map(fastest_first) {
        if tree.has(step, label) && !by_fate.contains(&label) {
            by_fate.push(label);
        }
    }
    let readers =
        successors(tree.element_wise_reader(step), |&reader| tree.element_wise_reader(reader));
    if let Some(last) = readers.take(MAX_ELEMENT_WISE_STEPS).last() {
        // The other factors of those steps come to the same order, since it depends on `last` alone.
        by_fate.sort_by_cached_key(|&label| (tree.fate(last, label), label));
        return slowest.iter().copied().chain(by_fate).collect();
    }
    by_fate.sort_by_cached_key(|&label| Reverse(tree.fate(step, label)));

    let lasts = |label: Label| tree.has(step, label) && tree.fate(step, label).steps > 0;
    let handed_on = |factor: usize| {
        let own_role = fastest_first(factor).next().map(role);
        let labels = fastest_first(factor)
            .take_while(|&label| Some(role(label)) == own_role && lasts(label));
        first_lanes(tree, labels, AMPLE_LANES)
    };
    let chosen_anew = |own_role: [bool; 2]| {
        let labels =
            by_fate.iter().copied().filter(|&label| role(label) == own_role && lasts(label));
        first_lanes(tree, labels, AMPLE_LANES)
    };
    let candidates = [
        handed_on(factors[0]),
        chosen_anew([true, false]),
        handed_on(factors[1]),
        chosen_anew([false, true]),
    ];
    let ample = candidates.into_iter().find(|lanes| tree.span(lanes) >= MIN_LANES);
    // If none last, they should at least suit this step: scattered reads cost less than scattered writes.
    let mut labels = ample.unwrap_or_else(|| {
        let is_batch = |&label: &Label| role(label) == [true, true];
        let is_kept = |&label: &Label| tree.has(step, label);
        let batch = first_lanes(
            tree,
            fastest_first(factors[0]).take_while(is_batch).filter(is_kept),
            AMPLE_LANES,
        );
        if tree.span(&batch) >= MIN_LANES {
            return batch;
        }
        let unshared_labels = |factor: usize| {
            by_fate
                .iter()
                .copied()
                .filter(move |label| tree.has(factor, *label) && !is_batch(label))
        };
        first_lanes(tree, factors.into_iter().flat_map(unshared_labels), AMPLE_LANES)
    });
    by_fate.retain(|label| !labels.contains(label));
    labels.extend(by_fate);
    labels.extend(slowest.iter().rev().copied());
    labels.reverse();
    labels
}
