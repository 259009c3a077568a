//! Riders on a stage with several lanes. Each lane adds to arrays of its own, and those are joined at the end
//! in the order of the lanes.

use einstream_backend::{Resources, Task};
use einstream_plan::{Stage, Step};
use einstream_tensor::{Dims, Layout, Operation, Program, Result, View, ViewMut};

use super::{Lane, LanesRun};
use crate::pool::{Buffer, Pool};

/// One lane's array for each rider.
pub struct RiderSums {
    arrays: Vec<(Buffer, Layout)>,
    /// Whether they hold what the reductions start from, or more.
    pub is_begun: bool,
}

impl RiderSums {
    pub fn new(stage: &Stage, pool: &Pool) -> Result<Self> {
        let mut arrays = Vec::new();
        for rider in &stage.riders {
            let dtype = stage.terms[rider.term].dtype;
            let shape: Dims<usize> = rider
                .axes
                .iter()
                .map(|axis| axis.map_or(1, |label| stage.extents[label]))
                .collect();
            let bytes = shape.iter().product::<usize>() * dtype.size();
            arrays.push((pool.take(bytes, "a rider's sum")?, Layout::row_major(dtype, &shape)));
        }
        Ok(Self { arrays, is_begun: false })
    }

    pub fn views(&mut self) -> Vec<ViewMut<'_>> {
        self.arrays
            .iter_mut()
            .map(|(bytes, layout)| ViewMut { bytes, layout: layout.clone() })
            .collect()
    }
}

impl LanesRun<'_, '_> {
    /// Joins all the lanes' arrays for each rider in its one of `targets`.
    pub(super) fn join_riders(&mut self, targets: Vec<ViewMut<'_>>) {
        let stage = self.run.stage;
        for (number, (rider, mut target)) in stage.riders.iter().zip(targets).enumerate() {
            let term = &stage.terms[rider.term];
            let reduction = term.as_step().and_then(Step::reduction).expect("a rider reduces");
            let join = Operation::Sweep { program: Program::input(0, term.dtype), reduction };
            for Lane { number: lane, workspace, riders, .. } in &mut self.lanes {
                let (bytes, layout) = &riders.arrays[number];
                let task = Task {
                    inputs: &[View { bytes, layout: layout.clone() }],
                    encodings: &[],
                    output: target.reborrow(),
                    accumulate: *lane > 0,
                    last: false,
                    is_symmetric: false,
                };
                let resources = Resources {
                    team: self.leaders,
                    threads: stage.lanes.threads,
                    workspace,
                    watch: &|_| true,
                };
                self.run.scheduler.run(&join, task, resources);
            }
        }
    }
}
