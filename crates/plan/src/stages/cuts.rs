//! Which terms to store whole. A set of cuts is a flag for each term of the forest. That of the first term
//! of a [class](crate::classes) stands for all of it, and they share one temporary.

use einstream_tensor::Medium;

use super::build::{Builder, Candidate, MAX_TEMPORARIES_SHARE};
use crate::effort::Effort;
use crate::forest::Forest;
use crate::plan::ArrayId;
use crate::request::Request;

/// The most single cuts that are tried in one round. Each takes a whole plan to judge.
const MAX_SINGLE_CUTS: usize = 6;

/// A cut is kept only if the plan then takes under this share of its time before. The model is
/// rough, and a cut needs memory or scratch space, so a small predicted gain is not worth it.
const WINNING_SHARE: f64 = 0.9;

/// A step is *oversize* if all of it takes more than this share of the budget.
const OVERSIZE_SHARE: f64 = 0.25;

/// A plan that takes this long is always compared with one that stores its oversize steps.
const LONG_SECONDS: f64 = 60.0;

/// No cut is made for speed alone if it takes more scratch than this, which few machines have.
const MAX_SCRATCH_BYTES: f64 = 1e14;

/// Of the steps that are needed several times, those within this factor of the largest are recomputed.
const RECOMPUTED_SIZE_FACTOR: f64 = 4.0;

/// A step may be a rider if it takes at most this share of the budget.
const RIDER_SHARE: f64 = 0.3;

/// A sum of at most this size costs next to nothing to store.
const MAX_FINAL_SUM_BYTES: f64 = 65536.0;

/// An array that is downloaded this many times over is needed again, and not just read with some gaps.
const MIN_DOWNLOADS_TO_STAGE: f64 = 1.5;

pub fn none(forest: &Forest) -> Vec<bool> {
    vec![false; forest.terms.len()]
}

/// A cut at each step with several readers. A load with several readers is just read by each.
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
    let mut cuts = none(forest);
    for (at, term) in forest.terms.iter().enumerate() {
        cuts[forest.classes[at]] |= readers[at] > 1 && term.as_step().is_some();
    }
    cuts
}

/// A cut at each sum whose class is needed several times, if it has at most `max_bytes`.
fn at_equal_sums(forest: &Forest, max_bytes: f64) -> Vec<bool> {
    at_equal_sums_where(forest, |class| forest.bytes_of(class) <= max_bytes)
}

/// The same for the classes that `may_cut` allows.
fn at_equal_sums_where(forest: &Forest, may_cut: impl Fn(usize) -> bool) -> Vec<bool> {
    // By class: how often it is computed, given the cuts above it.
    let mut counts = vec![0usize; forest.terms.len()];
    for root in &forest.roots {
        counts[forest.classes[root.term]] += 1;
    }
    let mut cuts = none(forest);
    for (class, term) in forest.terms.iter().enumerate().rev() {
        cuts[class] = counts[class] > 1 && !term.reduced().is_empty() && may_cut(class);
        let count = if cuts[class] { 1 } else { counts[class] };
        for &input in term.inputs() {
            let input = forest.classes[input];
            counts[input] = counts[input].saturating_add(count);
        }
    }
    cuts
}

/// The same, for all but the largest of those sums, which are what recomputing is for.
pub fn at_lesser_equal_steps(forest: &Forest) -> Vec<bool> {
    let all = at_equal_sums(forest, f64::INFINITY);
    let sizes = (0..all.len()).filter(|&class| all[class]).map(|class| forest.bytes_of(class));
    at_equal_sums(forest, sizes.fold(0.0, f64::max) / RECOMPUTED_SIZE_FACTOR)
}

/// `cuts`, and one at each sum that takes all of a stage's work and leaves little to store, as in `sum / 3`.
/// Only a stage's result can go by orbits.
pub fn with_final_sums(forest: &Forest, cuts: &[bool]) -> Vec<bool> {
    let mut cuts = cuts.to_vec();
    let is_element_wise = |&at: &usize| forest.terms[at].reduced().is_empty();
    let mut below: Vec<usize> =
        forest.roots.iter().map(|root| root.term).filter(is_element_wise).collect();
    while let Some(at) = below.pop() {
        if is_element_wise(&at) {
            below.extend(
                forest.terms[at].inputs().iter().filter(|&&input| !cuts[forest.classes[input]]),
            );
        } else if forest.terms[at].reduced().len() > 1 && forest.bytes_of(at) <= MAX_FINAL_SUM_BYTES
        {
            cuts[forest.classes[at]] = true;
        }
    }
    cuts
}

/// The shared steps, and for each of several reads of one file, or of the ridden product, the small sum that it goes
/// into. Each such sum then has a stage of its own, and can ride on another's.
pub fn for_riders(forest: &Forest, request: &Request) -> Vec<bool> {
    let mut cuts = match forest.ridden_class {
        Some(_) => at_equal_sums_where(forest, |class| !forest.is_ridden(class)),
        None => at_shared_steps(forest),
    };
    let occurrences = forest.occurrences();
    let mut reads = vec![0usize; forest.terms.len()];
    // By term: its readers.
    let mut readers: Vec<Vec<usize>> = vec![Vec::new(); forest.terms.len()];
    for (at, term) in forest.terms.iter().enumerate().filter(|&(at, _)| occurrences[at] > 0) {
        reads[forest.classes[at]] = reads[forest.classes[at]].saturating_add(occurrences[at]);
        term.inputs().iter().for_each(|&input| readers[input].push(at));
    }
    let is_small_sum = |&at: &usize| {
        !forest.terms[at].reduced().is_empty()
            && !forest.is_ridden(at)
            && forest.bytes_of(at) <= RIDER_SHARE * request.budget_bytes as f64
    };
    let files = files_below(forest, RIDER_SHARE * request.budget_bytes as f64);
    for (at, term) in forest.terms.iter().enumerate() {
        let is_file = term.as_load().is_some() && files[at] != Files::None;
        let Some(slowest) = term
            .labels
            .first()
            .filter(|_| (is_file || forest.is_ridden(at)) && reads[forest.classes[at]] > 1)
        else {
            continue;
        };
        for &reader in readers[at].iter().filter(|&&reader| !forest.is_ridden(reader)) {
            let above =
                || std::iter::successors(Some(reader), |&below| readers[below].first().copied());
            // A pass loops over the file's slowest label, so a rider must still have that in its nest.
            let last_with_it = above().find(|&step| forest.terms[step].reduced().contains(slowest));
            // A sum over two files would have to wait for the pass over the other one.
            let suits = |step: &usize| is_small_sum(step) && files[*step] == files[at];
            // A rider on a product shares all of that one's labels, so it is the first sum.
            let last_with_it = last_with_it.filter(|_| is_file && forest.ridden_class.is_none());
            if let Some(sum) = last_with_it.filter(suits).or_else(|| above().find(is_small_sum))
                && !readers[sum].is_empty()
            {
                cuts[forest.classes[sum]] = true;
            }
        }
    }
    cuts
}

/// The files that a term is computed from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Files {
    None,
    One(ArrayId),
    Several,
}

/// By term. A temporary of up to `max_kept_bytes` is taken to be in memory.
fn files_below(forest: &Forest, max_kept_bytes: f64) -> Vec<Files> {
    let mut files: Vec<Files> = Vec::with_capacity(forest.terms.len());
    for term in &forest.terms {
        let own = match term.as_load() {
            Some(load)
                if matches!(load.array, ArrayId::Temporary(_))
                    && load.info.bytes() <= max_kept_bytes =>
            {
                Files::None
            }
            Some(load) if load.info.medium != Medium::Memory => Files::One(load.array),
            _ => Files::None,
        };
        files.push(term.inputs().iter().fold(own, |so_far, &input| match (so_far, files[input]) {
            (Files::None, only) | (only, Files::None) => only,
            (a, b) if a == b => a,
            _ => Files::Several,
        }));
    }
    files
}

/// A cut at every step that another reads.
pub fn at_all_steps(forest: &Forest) -> Vec<bool> {
    let mut cuts = none(forest);
    for term in &forest.terms {
        for &input in term.inputs() {
            cuts[forest.classes[input]] = forest.terms[input].as_step().is_some();
        }
    }
    cuts
}

/// Adds the cuts that save the most, for as long as some do and the job is worth the search.
pub fn improve(builder: &Builder<'_>, mut best: Candidate, effort: &mut Effort) -> Candidate {
    best = with_downloads_staged(builder, best, effort);
    // A plan does not know of the work that it would share or save by these cuts, so it may seem ideal.
    let mut trials = Vec::new();
    if best.has_equal_steps {
        let equal = at_equal_sums(builder.forest, f64::INFINITY);
        trials.push(
            best.cuts.iter().zip(equal).map(|(&is_cut, is_equal)| is_cut || is_equal).collect(),
        );
    }
    if may_have_orbits(builder.forest) && effort.allows_more(best.seconds()) {
        trials.push(with_final_sums(builder.forest, &best.cuts));
    }
    // The tiles of a large network can use up all the effort, and it may repeat its work a billion times.
    if !best.plan.is_near_ideal
        && best.seconds() >= LONG_SECONDS
        && !effort.allows_more(best.seconds())
    {
        let mut cuts = best.cuts.clone();
        oversize_steps(builder, &best).into_iter().for_each(|step| cuts[step] = true);
        trials.push(cuts);
    }
    trials.retain(|cuts| *cuts != best.cuts);
    for cuts in trials {
        if let Some(next) = builder.build(&cuts, effort)
            && next.seconds() < WINNING_SHARE * best.seconds()
            && may_fit_a_disk(&next, &best)
        {
            best = next;
        }
    }
    while !best.plan.is_near_ideal && is_worth_a_trial(builder, &best, effort) {
        let to_beat = WINNING_SHARE * builder.avoidable(best.seconds());
        match best_with_more_cuts(builder, &best, effort) {
            Some(next) if builder.avoidable(next.seconds()) < to_beat => best = next,
            _ => break,
        }
    }
    best
}

fn is_worth_a_trial(builder: &Builder<'_>, present: &Candidate, effort: &Effort) -> bool {
    effort.allows_more(present.seconds() * builder.request.machine.search_factor().max(1.0))
}

/// `best`, with each array that it would download again and again stored at the first time. A server charges for
/// every byte, so any predicted gain is enough for that.
fn with_downloads_staged(
    builder: &Builder<'_>,
    mut best: Candidate,
    effort: &mut Effort,
) -> Candidate {
    loop {
        let is_repeated = |&class: &usize| {
            // A copy of a quantized array would be much larger.
            let is_plain = builder.forest.terms[class]
                .as_load()
                .is_some_and(|load| load.info.encoded_millibytes.is_none());
            is_plain && best.downloads[class] >= MIN_DOWNLOADS_TO_STAGE && !best.cuts[class]
        };
        let mut cuts = best.cuts.clone();
        (0..cuts.len()).filter(is_repeated).for_each(|class| cuts[class] = true);
        if cuts == best.cuts {
            return best;
        }
        match builder.build(&cuts, effort) {
            Some(next) if next.seconds() < best.seconds() && may_fit_a_disk(&next, &best) => {
                best = next
            }
            _ => return best,
        }
    }
}

fn may_fit_a_disk(next: &Candidate, present: &Candidate) -> bool {
    next.plan.scratch_bytes <= present.plan.scratch_bytes.max(MAX_SCRATCH_BYTES)
}

/// Whether some array is unpacked, or is read under several sets of labels.
fn may_have_orbits(forest: &Forest) -> bool {
    let mut loads =
        forest.terms.iter().enumerate().filter_map(|(at, term)| Some((at, term.as_load()?)));
    loads.any(|(at, load)| load.packed.is_some() || forest.classes[at] != at)
}

/// One round: the fastest of a few plans that have more cuts than `present`.
fn best_with_more_cuts(
    builder: &Builder<'_>,
    present: &Candidate,
    effort: &mut Effort,
) -> Option<Candidate> {
    let oversize = oversize_steps(builder, present);
    let mut singles = promising_terms(builder.forest, present);
    // The effort may last for only a trial or two.
    singles.sort_by_key(|&term| spills_more_than_it_saves(builder, present, term));
    let mut trials: Vec<&[usize]> = Vec::new();
    // In a long chain, no single cut may gain enough, while storing all the large steps does.
    if oversize.len() > 1 {
        trials.push(&oversize);
    }
    trials.extend(singles.chunks(1));

    let mut best: Option<Candidate> = None;
    for added in trials {
        if !is_worth_a_trial(builder, present, effort) {
            break;
        }
        let mut cuts = present.cuts.clone();
        for &term in added {
            cuts[term] = true;
        }
        if let Some(trial) = builder.build(&cuts, effort)
            && may_fit_a_disk(&trial, present)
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

/// Whether the term at `at` is too large to keep, and takes longer to write than it is thought to waste.
fn spills_more_than_it_saves(builder: &Builder<'_>, present: &Candidate, at: usize) -> bool {
    let Request { budget_bytes, ref machine, .. } = *builder.request;
    let bytes = builder.forest.bytes_of(at);
    bytes > MAX_TEMPORARIES_SHARE * budget_bytes as f64
        && bytes / machine.write_bytes_per_second as f64 > present.regrets[at]
}

fn oversize_steps(builder: &Builder<'_>, present: &Candidate) -> Vec<usize> {
    let forest = builder.forest;
    let is_oversize = |&at: &usize| {
        forest.terms[at].as_step().is_some()
            && forest.bytes_of(at) > OVERSIZE_SHARE * builder.request.budget_bytes as f64
    };
    present.inner_terms().filter(is_oversize).collect()
}
