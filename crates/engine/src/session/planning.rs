//! From a computation to a plan.

use std::sync::Arc;

use einstream_plan::{Graph, Plan, Request, Restrictions, Rungs};
use einstream_tensor::{ArrayInfo, Error, ErrorKind, Layout, Medium, Result};

use super::{Platform, Session};
use crate::cache;
use crate::computation::{Computation, SourceCopy};

/// The most budgets that are tried in search of one that is enough.
const MAX_BUDGET_TRIES: usize = 24;

/// How much a budget is raised when planning under it is refused without naming a larger one.
const BUDGET_GROWTH: f64 = 1.25;

/// Where a result goes, as far as planning needs to know.
#[derive(Clone, Debug)]
pub struct OutputSpec {
    /// The array that takes it.
    pub info: ArrayInfo,
    /// The part of the budget that is taken already, as by that array if the job allocates it.
    pub reserved_bytes: usize,
    /// Whether that array is memory which the computation also reads, and so loses by being written.
    pub is_also_read: bool,
    /// The memory for each of the computation's side results.
    pub side_outputs: Vec<ArrayInfo>,
}

impl OutputSpec {
    /// The array `info`, which takes nothing of the budget.
    pub fn new(info: ArrayInfo) -> Self {
        Self { info, reserved_bytes: 0, is_also_read: false, side_outputs: Vec::new() }
    }

    /// Memory that is laid out as `layout`, while `reserved_bytes` of the budget are taken.
    pub fn in_memory(layout: Layout, reserved_bytes: usize) -> Self {
        Self { reserved_bytes, ..Self::new(ArrayInfo::strided(layout, Medium::Memory)) }
    }
}

/// The planner's plan, bound to the arrays that it reads and the back end that it runs on.
pub struct BoundPlan<'a> {
    /// The stages and their tiles.
    pub plan: Arc<Plan>,
    /// What it runs on.
    pub platform: Platform,
    /// What it computes.
    pub computation: Computation<'a>,
    /// Where the result goes.
    pub output: OutputSpec,
    /// The sources that the plan reads as others.
    pub(super) copies: Vec<SourceCopy>,
    request: Request,
}

/// A plan, and the request that it answers.
pub(super) struct KeptPlan {
    request: Request,
    plan: Arc<Plan>,
}

impl Session {
    /// Plans `computation` in the arithmetic that `rungs` give. Reads no data.
    ///
    /// If the platform's budget is too small, the error names one that gets past this refusal, but
    /// perhaps not past the next; see [`within_budget`](Self::within_budget).
    pub fn plan<'a>(
        &self,
        platform: &Platform,
        computation: &Computation<'a>,
        output: OutputSpec,
        mut rungs: Rungs,
    ) -> Result<BoundPlan<'a>> {
        let mut machine = platform.basis.machine.clone();
        if rungs.products.is_some() {
            machine.min_workspace_bytes = einstream_backend::MIN_REDUCED_WORKSPACE_BYTES;
        }
        machine.ideal_workspace_bytes += rungs.extra_workspace_bytes();
        rungs.has_tolerance = self.options.tolerance().is_some();
        // Headers are read one after the other, so only the largest counts.
        let files = computation.leaves().filter_map(|array| array.file());
        let header_bytes = files.map(|file| file.header_bytes).max().unwrap_or(0);
        let mut graph = Graph::clone(&computation.graph);
        let copies = computation.copies();
        for SourceCopy { copy, original, axes } in &copies {
            graph.identify_sources(*copy, *original, axes.clone());
        }
        graph.forget_unsound_zeros();
        let request = Request {
            graph,
            side_outputs: output.side_outputs.clone(),
            restrictions: Restrictions {
                forbids_scratch: self.options.forbids_scratch,
                is_literal: false,
            },
            output: output.info.clone(),
            budget_bytes: platform.basis.budget_bytes,
            reserved_bytes: output.reserved_bytes + header_bytes,
            machine,
            rungs,
        };
        let plan = match &self.earlier_plan {
            Some(kept) if kept.request == request => Arc::clone(&kept.plan),
            _ => cache::plan(&request, &self.interrupt)?,
        };
        let platform = platform.clone();
        Ok(BoundPlan { plan, platform, computation: computation.clone(), output, copies, request })
    }

    /// The plan of `bound` for an export: one in which each operand stands for itself, and each step has
    /// plain inputs and a plain result.
    pub fn literal_plan(&self, bound: &BoundPlan<'_>) -> Result<Arc<Plan>> {
        let graph = Graph::clone(&bound.computation.graph);
        let restrictions = Restrictions { forbids_scratch: false, is_literal: true };
        cache::plan(&Request { graph, restrictions, ..bound.request.clone() }, &self.interrupt)
    }

    /// Plans `computation` into memory of `layout`, with no check, while `reserved_bytes` of the budget
    /// are taken.
    pub fn plan_into<'a>(
        &self,
        computation: &Computation<'a>,
        layout: &Layout,
        reserved_bytes: usize,
    ) -> Result<BoundPlan<'a>> {
        self.within_budget(|budget_bytes| {
            let platform = self.platform(computation.dtype(), budget_bytes)?;
            let output = OutputSpec::in_memory(layout.clone(), reserved_bytes);
            self.plan(&platform, computation, output, self.plain_rungs())
        })
    }

    /// The arithmetic that the options ask for, with no check.
    pub fn plain_rungs(&self) -> Rungs {
        self.options.precision.map_or_else(Rungs::default, Rungs::forced)
    }

    /// Has `attempt` plan a job under the session's budget, which it is given.
    ///
    /// A job may be several plans, and the first to be refused need not be the largest. So the budget
    /// that a refusal names is tried, and raised until it is enough, before the user hears of it.
    pub fn within_budget<T>(&self, mut attempt: impl FnMut(usize) -> Result<T>) -> Result<T> {
        let budget_bytes = self.budget_bytes();
        let mut refusal = match attempt(budget_bytes) {
            Err(error) if error.least_budget().is_some() => error,
            outcome => return outcome,
        };
        for _ in 0..MAX_BUDGET_TRIES {
            let Some(tried_bytes) = refusal.least_budget() else { break };
            let Err(error) = attempt(tried_bytes) else { break };
            refusal = match error.least_budget() {
                Some(needed_bytes) if needed_bytes > tried_bytes => error,
                Some(_) => Error::over_budget(budget_bytes, BUDGET_GROWTH * tried_bytes as f64, ""),
                None if error.kind() == ErrorKind::Stopped => return Err(error),
                None => break,
            };
        }
        Err(refusal.settled(budget_bytes))
    }

    /// A session that answers the same computation with the very plan of `bound`, whatever becomes of
    /// the configuration meanwhile. It plans anew only if an array is no longer stored as it was.
    #[must_use]
    pub fn repeating(&self, bound: &BoundPlan<'_>) -> Self {
        let kept = KeptPlan { request: bound.request.clone(), plan: Arc::clone(&bound.plan) };
        let session = self.clone().following(bound.platform.basis.clone());
        Self { earlier_plan: Some(Arc::new(kept)), ..session }
    }
}
