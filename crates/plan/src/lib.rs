//! The planner: from a graph of operations and a memory budget to loop nests over tiles.
//!
//! It sees shapes and never data, and does no I/O. [`Graph`] is lowered to labelled terms, with a
//! contraction order and fused element-wise work; the terms are cut into stages; and each stage
//! gets the tiles that a cost model likes best.
#![forbid(unsafe_code)]

mod graph;
mod interrupt;
mod lower;
mod machine;
mod order;
mod parse;
mod plan;
mod print;
pub mod rewrite;
mod rungs;
mod shards;
mod stages;
mod subscripts;
mod tasks;
mod term;
mod tiling;

use einstream_tensor::{ArrayInfo, Error, Result};

pub use graph::{Function, Graph, Node, NodeId, NodeKind};
pub use interrupt::Interrupt;
pub use machine::rates::{ArithmeticRates, Bf16Kernel, IntegerKernels};
pub use machine::{ByResource, Machine, Resource};
pub use order::{Path, Remembered, path_from_positions};
pub use parse::{Expression, Subscript};
pub use plan::{ArrayId, Plan, Stage, Temporary, Totals};
pub use print::StepSummary;
pub use rungs::Rungs;
pub use shards::{Cut, Space};
pub use tasks::{Known, Task, Tasks};
pub use term::{Label, Load, Step, Term, TermKind};
pub use tiling::Placement;

/// What to plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// The computation, whose last node is the result.
    pub graph: Graph,
    /// Where the result goes. It is converted to this type.
    pub output: ArrayInfo,
    /// Bytes that the run may allocate.
    pub budget_bytes: usize,
    /// The part of the budget that is taken already, as by a result in memory.
    pub reserved_bytes: usize,
    /// What it runs on.
    pub machine: Machine,
    /// The arithmetic.
    pub rungs: Rungs,
}

impl Request {
    /// The part of the budget that is set aside for the graph and its plan.
    fn graph_charge(&self) -> usize {
        /// What a command may take beside its budget leaves room for this much.
        const FREE_BYTES: usize = 8 << 20;
        // A check has graphs and plans of its own.
        let copies = if self.rungs.has_tolerance { 3 } else { 1 };
        (copies * self.graph.planning_bytes()).saturating_sub(FREE_BYTES)
    }
}

/// Plans `request`, or says what budget it needs.
pub fn plan(request: &Request) -> Result<Plan> {
    plan_with(request, |_, search| search(), &Interrupt::default())
}

/// The same, with long searches for an order going through `remembered`, until `interrupt` is raised.
pub fn plan_with(request: &Request, remembered: Remembered, interrupt: &Interrupt) -> Result<Plan> {
    stages::check_graph_fits(request)?;
    let orders = &mut order::Orders::new(remembered, interrupt.clone());
    let effort = &mut tiling::Effort::new(interrupt.clone());
    let mut best = stages::schedule(&lower::lower(request, orders), request, effort);
    // Orders of equal arithmetic differ in what they read, once the operands do not fit.
    for variant in 1.. {
        if interrupt.is_raised() {
            return Err(Error::stopped());
        }
        if best
            .as_ref()
            .is_ok_and(|plan| plan.is_near_ideal || !effort.allows_more(plan.totals.seconds))
        {
            break;
        }
        (orders.variant, orders.has_variant) = (variant, false);
        let forest = lower::lower(request, orders);
        if !orders.has_variant {
            break;
        }
        let Ok(other) = stages::schedule(&forest, request, effort) else { continue };
        let wins = |best: &Plan| {
            let margin = if other.totals.flops > 1.001 * best.totals.flops { 0.8 } else { 0.98 };
            other.totals.seconds < margin * best.totals.seconds
        };
        if best.as_ref().map_or(true, wins) {
            best = Ok(other);
        }
    }
    if interrupt.is_raised() { Err(Error::stopped()) } else { best }
}
