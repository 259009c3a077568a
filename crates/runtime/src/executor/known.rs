//! What the runtime tells the planner's tasks, so that they leave out needless work.

use einstream_plan::{ArrayId, Known, UNIT_IS_WRITTEN};
use einstream_tensor::Region;

use super::StageRun;
use crate::recovery::Recovered;
use crate::tiles::Loads;

/// Which boxes of the inputs are zero, and which units an earlier run has done.
pub struct KnownNow<'a> {
    loads: &'a Loads<'a>,
    recovered: &'a Recovered,
    leaves_out_zeros: bool,
}

impl<'a> KnownNow<'a> {
    pub fn of(stage_run: &StageRun<'a, '_>, target_starts_as_zeros: bool) -> Self {
        // A temporary's units of zeros must still come by as tasks, so that it learns of them.
        let is_output = stage_run.stage.target == ArrayId::Output;
        Self {
            loads: stage_run.loads,
            recovered: stage_run.history.recovered,
            leaves_out_zeros: is_output && target_starts_as_zeros,
        }
    }
}

impl Known for KnownNow<'_> {
    fn is_zero(&self, term: usize, region: &Region) -> bool {
        self.loads[term].as_ref().is_some_and(|source| source.is_zero(region))
    }

    fn weight(&self, term: usize, region: &Region) -> f64 {
        self.loads[term].as_ref().map_or(f64::INFINITY, |source| source.weight(region))
    }

    fn leaves_out_zeros(&self) -> bool {
        self.leaves_out_zeros
    }

    fn turns_done(&self, region: &Region) -> usize {
        let Recovered { units, partial } = self.recovered;
        let unit = units.number_of(region);
        match partial {
            _ if units.contains(unit) => UNIT_IS_WRITTEN,
            Some(record) if record.unit == unit as u64 => record.turns as usize,
            _ => 0,
        }
    }
}
