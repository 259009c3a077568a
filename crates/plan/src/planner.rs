//! The entry point, and the outermost of the three searches: the one over the forms of the graph, the
//! manners of lowering it, and contraction orders.

use einstream_tensor::{Error, Result};

use crate::effort::Effort;
use crate::graph::Graph;
use crate::interrupt::Interrupt;
use crate::lower::{Manner, lower};
use crate::order::{OrderCache, Orders, no_cache};
use crate::packing;
use crate::plan::{Plan, Totals};
use crate::request::{Request, Restrictions};
use crate::stages::{check_graph_fits, schedule};

/// Two plans do the same arithmetic if their flops differ by no more than this factor.
const SAME_FLOPS: f64 = 1.001;

/// Another order replaces the best so far if its predicted time is under this share of the best's.
const WINNING_SHARE: f64 = 0.98;

/// The same for an order with more flops. Flops are counted, while the time of I/O is only
/// estimated, so a trade of the one for the other must promise much.
const WINNING_SHARE_WITH_MORE_FLOPS: f64 = 0.8;

/// A job with no node of this many elements is planned in its plain form alone.
const MIN_LEN_FOR_FORMS: usize = 4096;

/// So is a graph of more nodes than this. It is an unrolled loop, and planning it again would take long.
const MAX_NODES_FOR_FORMS: usize = 400;

/// Recomputing is tried only if the stages' trees then have at most this many terms.
const MAX_RECOMPUTED_TERMS: usize = 2000;

/// A plan, or why there is none, with the form of the job that it is for.
struct Attempt<'a> {
    plan: Result<Plan>,
    graph: &'a Graph,
    manner: Manner,
}

/// Plans `request`, or says what budget it needs.
pub fn plan(request: &Request) -> Result<Plan> {
    plan_with(request, no_cache, &Interrupt::default())
}

/// Like [`plan`], but long searches for a contraction order go through `cache`, and planning ends
/// with an error once `interrupt` is raised.
pub fn plan_with(request: &Request, cache: OrderCache, interrupt: &Interrupt) -> Result<Plan> {
    check_graph_fits(request)?;
    let mut orders = Orders::new(cache, interrupt.clone());
    let tries_forms = tries_forms(request);
    let forms = if tries_forms { packing::forms(&request.graph) } else { Vec::new() };
    let mut best: Option<Attempt<'_>> = None;
    let mut effort = Effort::new(interrupt.clone());
    // The plain form comes last, since it is the slowest as a rule, and a slow plan gets a long search.
    for graph in forms.iter().chain([&request.graph]) {
        let mut manners = vec![Manner::Storing];
        if tries_forms && graph.has_shared_arrays() {
            manners.push(Manner::Riding);
        }
        if tries_forms && graph.has_shared_work() {
            manners.push(Manner::Recomputing);
        }
        for manner in manners {
            let forest = lower(request, graph, manner, &mut orders);
            let term_count = || forest.occurrences().into_iter().fold(0, usize::saturating_add);
            if manner == Manner::Recomputing && term_count() > MAX_RECOMPUTED_TERMS {
                continue;
            }
            effort.start_over(best.as_ref().map_or(f64::INFINITY, Attempt::seconds));
            let attempt =
                Attempt { plan: schedule(&forest, manner, request, &mut effort), graph, manner };
            match &mut best {
                Some(best) => best.keep_better(attempt),
                None => best = Some(attempt),
            }
        }
    }
    let mut best = best.expect("the plain form is tried");

    // That was the order of fewest flops. When the operands do not fit in memory, the runners-up
    // may read much less, or fit where it does not.
    for rank in 1.. {
        if interrupt.is_raised()
            || best.plan.as_ref().is_ok_and(|plan| is_good_enough(plan, &effort))
        {
            break;
        }
        orders.ask_for_rank(rank);
        let Attempt { graph, manner, .. } = best;
        let forest = lower(request, graph, manner, &mut orders);
        if !orders.has_found_rank() {
            break;
        }
        best.keep_better(Attempt {
            plan: schedule(&forest, manner, request, &mut effort),
            graph,
            manner,
        });
    }
    if interrupt.is_raised() { Err(Error::stopped()) } else { best.plan }
}

fn tries_forms(request: &Request) -> bool {
    let nodes = request.graph.nodes();
    let is_large = nodes.iter().any(|(node, _)| {
        node.shape.iter().copied().fold(1, usize::saturating_mul) >= MIN_LEN_FOR_FORMS
    });
    let Restrictions { forbids_scratch, is_literal } = request.restrictions;
    !is_literal && nodes.len() <= MAX_NODES_FOR_FORMS && (is_large || forbids_scratch)
}

impl Attempt<'_> {
    fn seconds(&self) -> f64 {
        self.plan.as_ref().map_or(f64::INFINITY, |plan| plan.totals.seconds)
    }

    fn keep_better(&mut self, other: Self) {
        let wins = match (&other.plan, &self.plan) {
            (Ok(other), Ok(best)) => is_clearly_faster(&other.totals, &best.totals),
            (Ok(_), Err(_)) => true,
            // The refusal to give is the one that asks for the least.
            (Err(other), Err(best)) => {
                other.least_budget().is_some_and(|bytes| Some(bytes) < best.least_budget())
            }
            (Err(_), Ok(_)) => false,
        };
        if wins {
            *self = other;
        }
    }
}

fn is_good_enough(plan: &Plan, effort: &Effort) -> bool {
    plan.is_near_ideal || !effort.allows_more(plan.totals.seconds)
}

fn is_clearly_faster(candidate: &Totals, best: &Totals) -> bool {
    let has_more_flops = candidate.flops > SAME_FLOPS * best.flops;
    let share = if has_more_flops { WINNING_SHARE_WITH_MORE_FLOPS } else { WINNING_SHARE };
    candidate.seconds < share * best.seconds
}
