//! What the planner is told of a job's back ends.

use einstream_plan::Machine;

use crate::{Scheduler, cpu};

impl Scheduler {
    /// The nominal machine that these back ends make with `threads` compute threads.
    /// [`Machine::corrected`] then applies what was measured.
    pub fn machine(&self, threads: usize) -> Machine {
        let mut rates = Vec::new();
        let mut min_workspace_bytes = 0;
        let mut ideal_workspace_bytes = 0;
        for member in self.members() {
            rates.push(member.arithmetic_rates(threads));
            let needs = member.workspace(threads);
            // In a small workspace one member works alone; in a large one each has a part.
            min_workspace_bytes = needs.least_bytes.max(min_workspace_bytes);
            ideal_workspace_bytes += needs.ideal_bytes;
        }
        let is_built_in = matches!(self.members(), &[member] if cpu::is_built_in(member));
        let has_fast_streams = self.instruction_set().is_some_and(|set| set.has_fast_streams());
        let typical = Machine::typical(threads);
        Machine {
            min_workspace_bytes,
            ideal_workspace_bytes,
            is_built_in,
            has_fast_streams,
            ..typical
        }
        .with_arithmetic(&rates)
    }
}
