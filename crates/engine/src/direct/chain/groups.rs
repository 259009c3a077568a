//! Which steps one thread does together, with the results between them in its cache.
//!
//! There are two kinds of group. Steps on large tensors that all keep some labels can be done a *slice* of those
//! labels at a time: gates leave most of a state's qubits alone, and no step sums a batch. And a *branch* is a
//! subtree of small steps, which needs nothing that another branch makes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use einstream_plan::Label;
use einstream_tensor::Dims;

use super::tree::Tree;

/// A slice must keep this many indices of the labels that all its steps have, for vectors to run along.
const MIN_LANES: f64 = 32.0;

/// The threads want at least so many slices...
const MIN_SLICES: f64 = 4.0;

/// ...and get more while each has this many multiply-adds.
const AMPLE_SLICE_POINTS: f64 = 4e6;

/// A tensor with fewer elements is in the first-level cache anyway.
const SMALL_LEN: f64 = 4096.0;

/// A sliced group has at most this many steps, which bounds the time that it takes to find one.
const MAX_STEPS: usize = 128;

/// A step of more multiply-adds is in no branch, since several threads can share it.
const MAX_BRANCH_STEP_POINTS: f64 = 1e7;

/// Branches with less work than this in all are over before a second thread could help.
const MIN_BRANCHES_POINTS: f64 = 1e6;

/// Starting a step counts as this many multiply-adds.
const START_POINTS: f64 = 5e3;

/// No branch has more than this share of the work of all.
const MAX_BRANCH_SHARE: f64 = 0.6;

pub struct Group {
    /// In rising order. Only the last one's result is read outside.
    pub steps: Vec<usize>,
    /// The labels that may be sliced, which all its results have.
    pub sliceable: Dims<Label>,
    /// How many slices it should have, at least.
    pub slices: f64,
}

impl Group {
    fn whole(steps: Vec<usize>) -> Self {
        Self { steps, sliceable: Dims::new(), slices: 1.0 }
    }

    pub fn result(&self) -> usize {
        self.steps[self.steps.len() - 1]
    }

    /// The tensors that its steps read and do not make.
    pub fn inputs<'a>(&'a self, tree: &'a Tree<'_>) -> impl Iterator<Item = usize> + 'a {
        let factors = self.steps.iter().flat_map(|&step| tree.factors[step]).flatten();
        factors.filter(|factor| self.steps.binary_search(factor).is_err())
    }

    /// The elements of the large inputs that lack `label`. They are read again for each slice of it.
    pub fn len_without(&self, label: Label, tree: &Tree<'_>) -> u64 {
        let lens =
            self.inputs(tree).filter(|&input| !tree.has(input, label)).map(|input| tree.len(input));
        lens.filter(|&len| len > SMALL_LEN).sum::<f64>() as u64
    }

    /// The elements of its inputs that so many slices read once more, or several times.
    fn read_again(&self, slices: f64, tree: &Tree<'_>) -> f64 {
        let mut labels = self.sliceable.clone();
        if self.result() != tree.root() {
            labels.sort_by_cached_key(|&label| self.len_without(label, tree));
        }
        let of_input = |input: usize| {
            let mut wanted = slices;
            let mut reads = 1.0;
            for &label in &labels {
                let pieces = wanted.min(tree.extents[label] as f64);
                reads *= if tree.has(input, label) { 1.0 } else { pieces };
                wanted /= pieces;
            }
            tree.len(input) * (reads - 1.0)
        };
        self.inputs(tree).filter(|&input| tree.len(input) > SMALL_LEN).map(of_input).sum()
    }

    /// The same group with `step` too, if slices of at most `max_len` elements would then save traffic.
    fn with(&self, step: usize, tree: &Tree<'_>, max_len: f64) -> Option<Self> {
        let mut steps = self.steps.clone();
        steps.insert(steps.partition_point(|&other| other < step), step);
        let mut sliceable = self.sliceable.clone();
        if self.result() == tree.root() {
            // The caller chose this layout, and a slice must be one piece of it.
            sliceable
                .truncate(sliceable.iter().take_while(|&&label| tree.has(step, label)).count());
        } else {
            sliceable.retain(|label| tree.has(step, *label));
        }
        let inner_lens = steps[..steps.len() - 1].iter().map(|&step| tree.len(step));
        let needed = (inner_lens.clone().fold(0.0, f64::max) / max_len).ceil().max(MIN_SLICES);
        let common = tree.labels[self.result()]
            .iter()
            .filter(|&&label| steps.iter().all(|&step| tree.has(step, label)));
        let most = tree.span(&sliceable).min(tree.span(common) / MIN_LANES);
        if needed > most {
            return None;
        }
        let saved = 2.0 * inner_lens.sum::<f64>();
        let points: f64 = steps.iter().map(|&step| tree.points(step)).sum();
        let group = Self { steps, sliceable, slices: needed };
        let ample = (points / AMPLE_SLICE_POINTS).clamp(needed, most).floor();
        let slices =
            [ample, needed].into_iter().find(|&slices| group.read_again(slices, tree) <= saved)?;
        Some(Self { slices, ..group })
    }

    /// The group that ends with `last`. It takes in the largest of its inputs first.
    fn ending_with(last: usize, tree: &Tree<'_>, max_len: f64) -> Self {
        let mut group = Self { sliceable: tree.labels[last].clone(), ..Self::whole(vec![last]) };
        let large_steps_below = |step: usize| {
            let factors = tree.factors[step].into_iter().flatten();
            let large =
                factors.filter(|&factor| factor > tree.one && tree.len(factor) >= SMALL_LEN);
            large.map(|factor| (tree.len(factor) as u64, factor))
        };
        let mut candidates: BinaryHeap<_> = large_steps_below(last).collect();
        while let Some((_, step)) = candidates.pop().filter(|_| group.steps.len() < MAX_STEPS) {
            if let Some(larger) = group.with(step, tree, max_len) {
                group = larger;
                candidates.extend(large_steps_below(step));
            }
        }
        group
    }
}

/// All the steps of `tree`, in phases that follow each other. The groups of one phase can run side by side. A
/// result within a group has at most about `max_len` elements at a time.
pub fn phases(tree: &Tree<'_>, max_len: f64) -> Vec<Vec<Group>> {
    let mut is_taken = vec![false; tree.labels.len()];
    let mut groups = Vec::new();
    for step in tree.steps().rev() {
        if !is_taken[step] {
            let group = Group::ending_with(step, tree, max_len);
            if group.steps.len() > 1 {
                group.steps.iter().for_each(|&step| is_taken[step] = true);
                groups.push(group);
            }
        }
    }
    let branches = branches(tree, &is_taken, max_len);
    branches.iter().flat_map(|branch| &branch.steps).for_each(|&step| is_taken[step] = true);
    groups
        .extend(tree.steps().filter(|&step| !is_taken[step]).map(|step| Group::whole(vec![step])));
    groups.sort_by_key(Group::result);
    let first = Some(branches).filter(|branches| !branches.is_empty());
    first.into_iter().chain(groups.into_iter().map(|group| vec![group])).collect()
}

/// The branches among the steps that are not taken, the heaviest first; or none, if they are not worth it.
fn branches(tree: &Tree<'_>, is_taken: &[bool], max_len: f64) -> Vec<Group> {
    // By tensor: the work of its subtree, if all of that is small.
    let mut work: Vec<Option<f64>> = vec![Some(0.0); tree.one + 1];
    let mut tops = BinaryHeap::new();
    let small_steps_below = |step: usize, work: &[Option<f64>]| {
        let steps = tree.factors[step].into_iter().flatten().filter(|&factor| factor > tree.one);
        steps
            .filter_map(|factor| Some((work[factor]? as u64, Reverse(factor))))
            .collect::<Dims<_>>()
    };
    for step in tree.steps() {
        let is_small =
            tree.points(step) <= MAX_BRANCH_STEP_POINTS && tree.len(step) <= 2.0 * max_len;
        let below: Option<f64> = tree.factors_of(step).iter().map(|&factor| work[factor]).sum();
        let small_work_below = below.filter(|_| is_small && !is_taken[step] && step != tree.root());
        work.push(small_work_below.map(|below| below + tree.points(step) + START_POINTS));
        if small_work_below.is_none() {
            tops.extend(small_steps_below(step, &work));
        }
    }
    // A branch that the others would wait for gives up its last step, which the threads then share.
    let mut total: u64 = tops.iter().map(|top| top.0).sum();
    while let Some(&(heaviest, Reverse(step))) = tops.peek()
        && heaviest as f64 > MAX_BRANCH_SHARE * total as f64
    {
        tops.pop();
        let below = small_steps_below(step, &work);
        total = total - heaviest + below.iter().map(|top| top.0).sum::<u64>();
        tops.extend(below);
    }
    if (total as f64) < MIN_BRANCHES_POINTS {
        return Vec::new();
    }
    let subtree = |(_, Reverse(top)): (u64, Reverse<usize>)| {
        let mut steps = vec![top];
        let mut at = 0;
        while let Some(&step) = steps.get(at) {
            steps.extend(tree.factors_of(step).into_iter().filter(|&factor| factor > tree.one));
            at += 1;
        }
        steps.sort_unstable();
        Group::whole(steps)
    };
    tops.into_sorted_vec().into_iter().rev().map(subtree).collect()
}
