//! Divides the forest into stages.
//!
//! By default every step streams its tiles to its reader, and a job is one stage. That needs no
//! room for intermediates, but may repeat work: in `(A·B)·C` under a tight budget, each tile of
//! `A·B` is computed again for each column of the result's tiles. A *cut* at `A·B` stores it whole in
//! a temporary instead, which a first stage writes and a second reads. A cut at a load copies a file
//! into better chunks.
//!
//! [`schedule`] starts from the fewest cuts that fit the budget, and `cuts` adds those that save time.
//! Each set of cuts is judged by the whole plan that `build` makes of it. `threads` sets their part of
//! the budget aside, `outline` lists the stages and places the temporaries, `passes` makes some of the stages
//! riders on others, `extract` takes each
//! stage's terms out of the forest, and its tiles get the memory that is left. If nothing fits,
//! `refusal` says what would.

mod build;
mod cuts;
mod extract;
mod outline;
mod passes;
mod refusal;
mod threads;

use einstream_tensor::{Error, Operation, Result};

pub use refusal::check_graph_fits;

use crate::effort::Effort;
use crate::forest::Forest;
use crate::lower::Manner;
use crate::plan::Plan;
use crate::request::Request;
use build::Builder;

/// The best plan found for `forest`, which was lowered in `manner`; or an error that names the budget it
/// needs.
pub fn schedule(
    forest: &Forest,
    manner: Manner,
    request: &Request,
    effort: &mut Effort,
) -> Result<Plan> {
    let roomy = Builder::roomy(forest, request);
    if matches!(manner, Manner::Riding | Manner::RidingOnSharedWork) {
        let builder = roomy.with_riders();
        let starts = starts_with_riders(forest, manner, request);
        let built = starts.iter().filter_map(|cuts| builder.build(cuts, effort));
        let start = built.min_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        let start = start.ok_or_else(|| Error::request("no results can share a pass"))?;
        return Ok(cuts::improve(&builder, start, effort).plan);
    }
    let starts = if manner == Manner::Recomputing {
        vec![
            cuts::with_final_sums(forest, &cuts::at_lesser_equal_steps(forest)),
            cuts::none(forest),
        ]
    } else {
        // Stages of one step each may fit where a long stage does not.
        vec![cuts::at_shared_steps(forest), cuts::at_all_steps(forest)]
    };
    let frugal = Builder::frugal(forest, request);
    for builder in [&roomy, &frugal] {
        for cuts in &starts {
            if let Some(start) = builder.build(cuts, effort) {
                return Ok(cuts::improve(builder, start, effort).plan);
            }
        }
    }
    let least_bytes =
        starts.iter().map(|cuts| frugal.least_bytes(cuts)).fold(f64::INFINITY, f64::min);
    Err(refusal::budget_too_small(request, least_bytes))
}

/// The sets of cuts from which a plan with riders may start.
fn starts_with_riders(forest: &Forest, manner: Manner, request: &Request) -> Vec<Vec<bool>> {
    if manner == Manner::Riding {
        return vec![cuts::for_riders(forest, request)];
    }
    let Some(ridden) = forest.ridden_class else { return Vec::new() };
    let mut starts = vec![cuts::for_riders(forest, request)];
    // In `(x - x.mean(0)) / x.std(0)`, one pass over some columns serves all. A stored sum would take another.
    if !matches!(forest.terms[ridden].operation(), Some(Operation::Product { .. })) {
        starts.push(cuts::none(forest));
    }
    starts.dedup();
    starts
}
