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
//! the budget aside, `outline` lists the stages and places the temporaries, `extract` takes each
//! stage's terms out of the forest, and its tiles get the memory that is left. If nothing fits,
//! `refusal` says what would.

mod build;
mod cuts;
mod extract;
mod outline;
mod refusal;
mod threads;

use einstream_tensor::Result;

pub use refusal::check_graph_fits;

use crate::effort::Effort;
use crate::forest::Forest;
use crate::plan::Plan;
use crate::request::Request;
use build::Builder;

/// The best plan found for `forest`, or an error that names the budget it needs.
pub fn schedule(forest: &Forest, request: &Request, effort: &mut Effort) -> Result<Plan> {
    let fewest_cuts = cuts::at_shared_steps(forest);
    // Stages of one step each may fit where a long stage does not.
    let most_cuts = cuts::at_all_steps(forest);
    let roomy = Builder::roomy(forest, request);
    let frugal = Builder::frugal(forest, request);
    for builder in [&roomy, &frugal] {
        for cuts in [&fewest_cuts, &most_cuts] {
            if let Some(start) = builder.build(cuts, effort) {
                return Ok(cuts::improve(builder, start, effort).plan);
            }
        }
    }
    let least_bytes = frugal.least_bytes(&fewest_cuts).min(frugal.least_bytes(&most_cuts));
    Err(refusal::budget_too_small(request, least_bytes))
}
