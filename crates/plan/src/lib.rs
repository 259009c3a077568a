//! The planner: from a graph of operations and a memory budget to loop nests over tiles.
//!
//! It sees shapes and never data, and does no I/O. [`Graph`] is lowered to labelled terms, with a
//! contraction order and fused element-wise work; the terms are cut into stages; and each stage
//! gets the tiles that a cost model likes best.
#![forbid(unsafe_code)]

mod graph;
mod lower;
mod machine;
mod order;
mod parse;
mod plan;
mod print;
mod rungs;
mod shards;
mod stages;
mod subscripts;
mod tasks;
mod term;
mod tiling;

use einstream_tensor::{ArrayInfo, Result};

pub use graph::{Function, Graph, Node, NodeId, NodeKind};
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

/// Plans `request`, or says what budget it needs.
pub fn plan(request: &Request) -> Result<Plan> {
    plan_with(request, |_, search| search())
}

/// The same, with long searches for an order going through `remembered`.
pub fn plan_with(request: &Request, remembered: Remembered) -> Result<Plan> {
    let (orders, effort) = (&mut order::Orders::new(remembered), &mut tiling::Effort::default());
    let mut best = stages::schedule(&lower::lower(request, orders), request, effort);
    // Orders of equal arithmetic differ in what they read, once the operands do not fit.
    for variant in 1.. {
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
    best
}
