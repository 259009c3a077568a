//! Cuts the forest into stages: where streaming through a step would repeat too much work or read
//! a file against its grain, the tensor is stored whole instead, in memory or in scratch.

mod build;
mod extract;
mod threads;

use einstream_tensor::{Error, Medium, Result};

use crate::Request;
use crate::plan::Plan;
use crate::term::Forest;
use crate::tiling::{self, Effort};
use build::{Builder, Built};
use threads::Threads;

/// The most cuts that are tried in one round.
const MAX_CANDIDATES: usize = 6;

pub fn schedule(forest: &Forest, request: &Request, effort: &mut Effort) -> Result<Plan> {
    let forced = forced_cuts(forest);
    let mut everywhere = forced.clone();
    for term in forest.terms.iter().flat_map(|term| term.inputs()) {
        everywhere[*term] |= forest.terms[*term].as_step().is_some();
    }
    let roomy = Builder {
        forest,
        request,
        threads: Threads::share(forest, request),
        keeps_temporaries: true,
    };
    let frugal =
        Builder { threads: Threads::least(forest, request), keeps_temporaries: false, ..roomy };
    for builder in [&roomy, &frugal] {
        let fused = builder.build(&forced, effort);
        if let Some(built) = fused.or_else(|| builder.build(&everywhere, effort)) {
            return Ok(add_cuts(builder, built, effort).plan);
        }
    }
    let least = [&forced, &everywhere].map(|cuts| {
        let needs =
            frugal.trees(cuts).into_iter().map(|tree| tiling::least_bytes(&tree, &request.machine));
        needs.fold(0.0, f64::max)
    });
    let least = least[0].min(least[1]) + frugal.fixed_bytes() as f64;
    // A chunk that is coded is held whole, several times.
    let is_bound_by_chunks = request.output.chunks.is_some()
        && 2 * request.output.workspace_bytes > request.budget_bytes;
    let advice = if is_bound_by_chunks { ", or an output with smaller --chunks" } else { "" };
    Err(Error::over_budget(request.budget_bytes, least, advice))
}

/// Refuses a graph whose planning alone would break the budget. What its tiles need is then not known,
/// so the budget that is named leaves ample room for them.
pub fn check_graph_fits(request: &Request) -> Result<()> {
    const ROOM_BYTES: usize = 16 << 20;
    let charge = request.graph_charge();
    if charge <= request.budget_bytes {
        return Ok(());
    }
    let arrays = request.graph.sources.iter().chain([&request.output]);
    let held: f64 = arrays.clone().map(|info| info.index_bytes as f64).sum();
    let workspace = arrays.map(|info| info.workspace_bytes).max().unwrap_or(0);
    let least = (2 * charge + ROOM_BYTES) as f64
        + request.reserved_bytes as f64
        + held
        + 4.0 * workspace as f64;
    let advice = ", because it has so many operations; or compute it in parts";
    Err(Error::over_budget(request.budget_bytes, least, advice).settled(request.budget_bytes))
}

/// By term: whether it must be stored, being a step that several others read.
fn forced_cuts(forest: &Forest) -> Vec<bool> {
    let mut readers = vec![0; forest.terms.len()];
    forest.roots.iter().for_each(|root| readers[root.term] = 1);
    for (at, term) in forest.terms.iter().enumerate().rev() {
        if readers[at] > 0 {
            term.inputs().iter().for_each(|&input| readers[input] += 1);
        }
    }
    (forest.terms.iter().zip(readers))
        .map(|(term, readers)| readers > 1 && term.as_step().is_some())
        .collect()
}

/// Adds the cut that saves the most, for as long as one does.
fn add_cuts(builder: &Builder<'_>, mut best: Built, effort: &mut Effort) -> Built {
    let forest = builder.forest;
    while !best.plan.is_near_ideal && effort.allows_more(best.plan.totals.seconds) {
        let mut candidates: Vec<usize> =
            (0..forest.terms.len()).filter(|&term| best.regrets[term] > 0.0).collect();
        candidates.retain(|&term| {
            !best.cuts[term]
                && forest.terms[term].as_load().is_none_or(|load| {
                    load.info.medium != Medium::Memory && load.info.encoded_millibytes.is_none()
                })
        });
        candidates.sort_by(|&a, &b| best.regrets[b].total_cmp(&best.regrets[a]));
        candidates.truncate(MAX_CANDIDATES);
        // Storing every step that is larger than the budget is a cut that no single one leads to.
        let is_oversize = |term: &usize| {
            let term = &forest.terms[*term];
            let bytes = forest.len_of(&term.labels) * term.dtype.size() as f64;
            term.as_step().is_some() && 4.0 * bytes > builder.request.budget_bytes as f64
        };
        let oversize: Vec<usize> = (0..forest.terms.len())
            .filter(|&term| best.regrets[term] > 0.0)
            .filter(is_oversize)
            .collect();
        let trials = (oversize.len() > 1)
            .then_some(&oversize[..])
            .into_iter()
            .chain(candidates.iter().map(std::slice::from_ref));
        let built = trials.filter_map(|terms| {
            effort.allows_more(best.plan.totals.seconds).then_some(())?;
            let mut cuts = best.cuts.clone();
            terms.iter().for_each(|&term| cuts[term] = true);
            builder.build(&cuts, effort)
        });
        match built.min_by(|a, b| a.plan.totals.seconds.total_cmp(&b.plan.totals.seconds)) {
            Some(other) if other.plan.totals.seconds < 0.9 * best.plan.totals.seconds => {
                best = other
            }
            _ => break,
        }
    }
    best
}
