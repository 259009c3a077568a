//! Which terms to store whole. A set of cuts is a flag for each term of the forest.

use einstream_tensor::Medium;

use super::build::{Builder, Candidate};
use crate::effort::Effort;
use crate::forest::Forest;

/// The most single cuts that are tried in one round. Each takes a whole plan to judge.
const MAX_SINGLE_CUTS: usize = 6;

/// A cut is kept only if the plan then takes under this share of its time before. The model is
/// rough, and a cut needs memory or scratch space, so a small predicted gain is not worth it.
const WINNING_SHARE: f64 = 0.9;

/// A step is *oversize* if all of it takes more than this share of the budget.
const OVERSIZE_SHARE: f64 = 0.25;

/// The cuts that every plan needs: a stage is a tree, so a step with several readers is stored. A
/// load with several readers is just read by each.
pub fn at_shared_steps(forest: &Forest) -> Vec<bool> {
    // By term: its readers, among the terms that a root reaches.
    let mut readers = vec![0; forest.terms.len()];
    for root in &forest.roots {
        readers[root.term] = 1;
    }
    for (at, term) in forest.terms.iter().enumerate().rev() {
        if readers[at] > 0 {
            for &input in term.inputs() {
                readers[input] += 1;
            }
        }
    }
    let terms = forest.terms.iter().zip(readers);
    terms.map(|(term, readers)| readers > 1 && term.as_step().is_some()).collect()
}

/// A cut at every step that another reads.
pub fn at_all_steps(forest: &Forest) -> Vec<bool> {
    let mut cuts = vec![false; forest.terms.len()];
    for term in &forest.terms {
        for &input in term.inputs() {
            cuts[input] = forest.terms[input].as_step().is_some();
        }
    }
    cuts
}

/// Adds the cuts that save the most, for as long as some do and the job is worth the search.
pub fn improve(builder: &Builder<'_>, mut best: Candidate, effort: &mut Effort) -> Candidate {
    while !best.plan.is_near_ideal && effort.allows_more(best.seconds()) {
        match best_with_more_cuts(builder, &best, effort) {
            Some(next) if next.seconds() < WINNING_SHARE * best.seconds() => best = next,
            _ => break,
        }
    }
    best
}

/// One round: the fastest of a few plans that have more cuts than `present`.
fn best_with_more_cuts(
    builder: &Builder<'_>,
    present: &Candidate,
    effort: &mut Effort,
) -> Option<Candidate> {
    let oversize = oversize_steps(builder, present);
    let singles = promising_terms(builder.forest, present);
    let mut trials: Vec<&[usize]> = Vec::new();
    // In a long chain, no single cut may gain enough, while storing all the large steps does.
    if oversize.len() > 1 {
        trials.push(&oversize);
    }
    trials.extend(singles.chunks(1));

    let mut best: Option<Candidate> = None;
    for added in trials {
        if !effort.allows_more(present.seconds()) {
            break;
        }
        let mut cuts = present.cuts.clone();
        for &term in added {
            cuts[term] = true;
        }
        if let Some(trial) = builder.build(&cuts, effort)
            && best.as_ref().is_none_or(|best| trial.seconds() < best.seconds())
        {
            best = Some(trial);
        }
    }
    best
}

/// The few terms at which one more cut promises the most, the best first.
fn promising_terms(forest: &Forest, present: &Candidate) -> Vec<usize> {
    let can_gain = |at: usize| match forest.terms[at].as_load() {
        // An array in memory needs no copy, and a copy of a quantized one would be much larger.
        Some(load) => load.info.medium != Medium::Memory && load.info.encoded_millibytes.is_none(),
        None => true,
    };
    let mut terms: Vec<usize> =
        present.inner_terms().filter(|&at| !present.cuts[at] && can_gain(at)).collect();
    terms.sort_by(|&a, &b| present.regrets[b].total_cmp(&present.regrets[a]));
    terms.truncate(MAX_SINGLE_CUTS);
    terms
}

fn oversize_steps(builder: &Builder<'_>, present: &Candidate) -> Vec<usize> {
    let forest = builder.forest;
    let is_oversize = |&at: &usize| {
        let term = &forest.terms[at];
        let bytes = forest.len_of(&term.labels) * term.dtype.size() as f64;
        term.as_step().is_some() && bytes > OVERSIZE_SHARE * builder.request.budget_bytes as f64
    };
    present.inner_terms().filter(is_oversize).collect()
}
