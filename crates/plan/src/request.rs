//! What the planner is asked.

use einstream_tensor::ArrayInfo;

use crate::graph::Graph;
use crate::machine::Machine;
use crate::rungs::Rungs;

/// The planner's own memory is not charged to the budget up to this size, which fits in what a
/// command may take beside its budget.
pub const UNCHARGED_PLANNING_BYTES: usize = 8 << 20;

/// A job with a tolerance holds about this many graphs and plans, since its check has its own.
const GRAPHS_UNDER_TOLERANCE: usize = 3;

/// What to plan. A plan depends on nothing else, so a request can be the key of a cache of plans.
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
    /// By side result of the graph: the memory that it goes to. It is among the reserved bytes.
    pub side_outputs: Vec<ArrayInfo>,
    /// What the plan must not do.
    pub restrictions: Restrictions,
}

/// What a plan must not do. By default it may do anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Restrictions {
    /// No temporary goes to scratch.
    pub forbids_scratch: bool,
    /// Each stage is a plain tree with one result, as an export needs.
    pub is_literal: bool,
}

impl Request {
    /// The part of the budget that is set aside for the graph and its plan. It is zero unless the
    /// graph has hundreds of nodes.
    pub(crate) fn graph_charge(&self) -> usize {
        let graphs = if self.rungs.has_tolerance { GRAPHS_UNDER_TOLERANCE } else { 1 };
        (graphs * self.graph.planning_bytes()).saturating_sub(UNCHARGED_PLANNING_BYTES)
    }

    /// The sources, and then the output.
    pub(crate) fn arrays(&self) -> impl Iterator<Item = &ArrayInfo> {
        self.graph.sources().iter().chain([&self.output])
    }

    /// The part of the budget that the runtime's pool never sees: what is reserved, the graph's
    /// charge, and the files' indexes of chunks.
    pub(crate) fn outside_bytes(&self) -> usize {
        let mut bytes = self.reserved_bytes.saturating_add(self.graph_charge());
        for array in self.arrays() {
            bytes = bytes.saturating_add(array.index_bytes);
        }
        bytes
    }
}
