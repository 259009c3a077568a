//! The entry point, and the outermost of the three searches: the one over the forms of the graph, the
//! manners of lowering it, and contraction orders.

use einstream_tensor::{ArrayInfo, Error, Medium, Result};

use crate::effort::Effort;
use crate::forest::Forest;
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

/// Scratch of over this many times a plan's memory may be more than the disk has, however well its time hides
/// behind the arithmetic...
const MUCH_SCRATCH: f64 = 16.0;

/// ...so a plan with none is preferred, unless it takes this many times as long.
const SLOWDOWN_FOR_NO_SCRATCH: f64 = 1.2;

/// A graph of more nodes than this is planned in its plain form alone. It is an unrolled loop, and planning it again would take long.
const MAX_NODES_FOR_FORMS: usize = 400;

/// Recomputing is tried only if the stages' trees then have at most this many terms.
const MAX_RECOMPUTED_TERMS: usize = 2000;

/// In the first round, all forms together get the search of this many.
const FIRST_ROUND_PLANS: f64 = 1.5;

/// Until one has a plan, a job is taken to need this many times as long as its arithmetic and one read would.
const PRESUMED_SLOWDOWN: f64 = 2.0;

/// A quicker job than this would get no longer a search the second time.
const MIN_SECONDS_TO_PLAN_AGAIN: f64 = 2e-3;

/// A quicker job than this is not worth the search for another order that suits its slices.
const MIN_SECONDS_TO_SLICE: f64 = 0.2;

/// That search allows a result one element for this much of the budget: room for a few, in `f64`.
const BUDGET_BYTES_PER_SLICE_ELEMENT: f64 = 32.0;

/// One way to go about a job.
#[derive(Clone, Copy)]
struct Form<'a> {
    graph: &'a Graph,
    manner: Manner,
}

/// The plan for a form, or why there is none.
struct Attempt<'a> {
    plan: Result<Plan>,
    form: Form<'a>,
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
    let mut effort = Effort::new(interrupt.clone());
    let tries_forms = tries_forms(request);
    let graphs = if tries_forms { other_forms(&request.graph) } else { Vec::new() };
    let mut forms = Vec::new();
    for graph in [&request.graph].into_iter().chain(&graphs) {
        forms.push(Form { graph, manner: Manner::Storing });
        if tries_forms && graph.has_shared_arrays() {
            forms.push(Form { graph, manner: Manner::Riding });
        }
        if tries_forms && graph.has_shared_work() {
            forms.push(Form { graph, manner: Manner::Recomputing });
            if !graph.side_results().is_empty() {
                forms.push(Form { graph, manner: Manner::RidingOnSharedWork });
            }
        }
    }
    let mut best = match forms[..] {
        [only] => only.attempt(&only.lower(request, &mut orders), request, &mut effort),
        _ => best_of(&forms, request, &mut orders, &mut effort),
    };

    // That was the order of fewest flops. When the operands do not fit in memory, the runners-up
    // may read much less, or fit where it does not.
    for rank in 1.. {
        if interrupt.is_raised()
            || best.plan.as_ref().is_ok_and(|plan| is_good_enough(plan, &effort))
        {
            break;
        }
        orders.ask_for_rank(rank);
        let forest = best.form.lower(request, &mut orders);
        if !orders.has_found_rank() {
            break;
        }
        best.keep_better(best.form.attempt(&forest, request, &mut effort));
    }
    let max_len = (request.budget_bytes as f64 / BUDGET_BYTES_PER_SLICE_ELEMENT) as usize;
    if best.plan.as_ref().is_ok_and(wants_slices) && orders.ask_for_slices(max_len) {
        orders.ask_for_rank(0);
        let forest = best.form.lower(request, &mut orders);
        if !forest.slices.is_empty() {
            effort.start_over(f64::INFINITY);
            best.keep_better(best.form.attempt(&forest, request, &mut effort));
        }
    }
    if interrupt.is_raised() { Err(Error::stopped()) } else { best.plan }
}

/// The graphs that give the same results as `graph`, and may take less work.
fn other_forms(graph: &Graph) -> Vec<Graph> {
    let mut forms = packing::forms(graph);
    if let Some(merged) = graph.with_renamings_merged() {
        forms.extend(packing::forms(&merged));
        forms.push(merged);
    }
    forms
}

/// Plans each of `forms` with a short search, and then the best of them with a full one.
fn best_of<'a>(
    forms: &[Form<'a>],
    request: &Request,
    orders: &mut Orders,
    effort: &mut Effort,
) -> Attempt<'a> {
    let forests: Vec<Forest> = forms.iter().map(|form| form.lower(request, orders)).collect();
    let least_seconds =
        forests.iter().map(|forest| least_seconds(forest, request)).fold(f64::INFINITY, f64::min);
    let mut best: Option<Attempt<'a>> = None;
    for (form, forest) in forms.iter().zip(&forests) {
        let term_count = || forest.occurrences().into_iter().fold(0, usize::saturating_add);
        if form.manner.recomputes() && term_count() > MAX_RECOMPUTED_TERMS {
            continue;
        }
        effort
            .start_over(PRESUMED_SLOWDOWN * least_seconds * FIRST_ROUND_PLANS / forms.len() as f64);
        let attempt = form.attempt(forest, request, effort);
        match &mut best {
            Some(best) => best.keep_better(attempt),
            None => best = Some(attempt),
        }
    }
    let mut best = best.expect("the first form is always tried");
    effort.start_over(f64::INFINITY);
    if best.plan.as_ref().is_ok_and(|plan| plan.totals.seconds >= MIN_SECONDS_TO_PLAN_AGAIN) {
        best.keep_better(best.form.attempt(&best.form.lower(request, orders), request, effort));
    }
    best
}

/// About how long it takes to compute each class of `forest` once, and to read each file once.
fn least_seconds(forest: &Forest, request: &Request) -> f64 {
    let machine = &request.machine;
    let classes = forest.terms.iter().enumerate().filter(|&(at, _)| forest.classes[at] == at);
    let flops: f64 =
        classes.map(|(_, term)| forest.len_of(term.nest_labels()) * term.flops_per_point()).sum();
    let file_bytes: f64 =
        request.arrays().filter(|info| info.medium != Medium::Memory).map(ArrayInfo::bytes).sum();
    flops / (machine.flops_per_second as f64 * machine.threads as f64)
        + file_bytes / machine.disk_bytes_per_second as f64
}

fn tries_forms(request: &Request) -> bool {
    let graph = &request.graph;
    let Restrictions { forbids_scratch, is_literal } = request.restrictions;
    !is_literal
        && graph.nodes().len() <= MAX_NODES_FOR_FORMS
        && (!graph.is_tiny() || forbids_scratch)
}

impl<'a> Form<'a> {
    fn lower(self, request: &Request, orders: &mut Orders) -> Forest {
        lower(request, self.graph, self.manner, orders)
    }

    fn attempt(self, forest: &Forest, request: &Request, effort: &mut Effort) -> Attempt<'a> {
        let plan = schedule(forest, self.manner, request, effort);
        Attempt { plan: plan.map(|plan| Plan { path: forest.path.clone(), ..plan }), form: self }
    }
}

impl Attempt<'_> {
    fn keep_better(&mut self, other: Self) {
        let wins = match (&other.plan, &self.plan) {
            (Ok(other), Ok(best)) => is_better(other, best),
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

/// Whether the budget makes `plan` so slow that an order which is found for slices might do better.
fn wants_slices(plan: &Plan) -> bool {
    (!plan.is_near_ideal || plan.scratch_bytes > 0.0) && plan.totals.seconds >= MIN_SECONDS_TO_SLICE
}

fn is_good_enough(plan: &Plan, effort: &Effort) -> bool {
    plan.is_near_ideal || !effort.allows_more(plan.totals.seconds)
}

fn is_better(candidate: &Plan, best: &Plan) -> bool {
    let spares_much = |plan: &Plan, other: &Plan| {
        plan.scratch_bytes == 0.0
            && other.scratch_bytes > MUCH_SCRATCH * other.peak_bytes as f64
            && plan.totals.seconds < SLOWDOWN_FOR_NO_SCRATCH * other.totals.seconds
    };
    spares_much(candidate, best)
        || (!spares_much(best, candidate) && is_clearly_faster(&candidate.totals, &best.totals))
}

fn is_clearly_faster(candidate: &Totals, best: &Totals) -> bool {
    let has_more_flops = candidate.flops > SAME_FLOPS * best.flops;
    let share = if has_more_flops { WINNING_SHARE_WITH_MORE_FLOPS } else { WINNING_SHARE };
    candidate.seconds < share * best.seconds
}
