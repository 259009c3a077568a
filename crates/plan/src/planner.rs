//! The entry point, and the outermost of the three searches: the one over contraction orders.

use einstream_tensor::{Error, Result};

use crate::effort::Effort;
use crate::interrupt::Interrupt;
use crate::lower::lower;
use crate::order::{OrderCache, Orders, no_cache};
use crate::plan::{Plan, Totals};
use crate::request::Request;
use crate::stages::{check_graph_fits, schedule};

/// Two plans do the same arithmetic if their flops differ by no more than this factor.
const SAME_FLOPS: f64 = 1.001;

/// Another order replaces the best so far if its predicted time is under this share of the best's.
const WINNING_SHARE: f64 = 0.98;

/// The same for an order with more flops. Flops are counted, while the time of I/O is only
/// estimated, so a trade of the one for the other must promise much.
const WINNING_SHARE_WITH_MORE_FLOPS: f64 = 0.8;

/// Plans `request`, or says what budget it needs.
pub fn plan(request: &Request) -> Result<Plan> {
    plan_with(request, no_cache, &Interrupt::default())
}

/// Like [`plan`], but long searches for a contraction order go through `cache`, and planning ends
/// with an error once `interrupt` is raised.
pub fn plan_with(request: &Request, cache: OrderCache, interrupt: &Interrupt) -> Result<Plan> {
    check_graph_fits(request)?;
    let mut orders = Orders::new(cache, interrupt.clone());
    let mut effort = Effort::new(interrupt.clone());
    let mut best = schedule(&lower(request, &mut orders), request, &mut effort);

    // That was the order of fewest flops. When the operands do not fit in memory, the runners-up
    // may read much less, or fit where it does not.
    for rank in 1.. {
        if interrupt.is_raised() || best.as_ref().is_ok_and(|plan| is_good_enough(plan, &effort)) {
            break;
        }
        orders.ask_for_rank(rank);
        let forest = lower(request, &mut orders);
        if !orders.has_found_rank() {
            break;
        }
        let Ok(candidate) = schedule(&forest, request, &mut effort) else { continue };
        let wins = match &best {
            Ok(best) => is_clearly_faster(&candidate.totals, &best.totals),
            Err(_) => true,
        };
        if wins {
            best = Ok(candidate);
        }
    }
    if interrupt.is_raised() { Err(Error::stopped()) } else { best }
}

fn is_good_enough(plan: &Plan, effort: &Effort) -> bool {
    plan.is_near_ideal || !effort.allows_more(plan.totals.seconds)
}

fn is_clearly_faster(candidate: &Totals, best: &Totals) -> bool {
    let has_more_flops = candidate.flops > SAME_FLOPS * best.flops;
    let share = if has_more_flops { WINNING_SHARE_WITH_MORE_FLOPS } else { WINNING_SHARE };
    candidate.seconds < share * best.seconds
}
