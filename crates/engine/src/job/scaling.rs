//! What a job would cost on many workers.

use std::collections::HashMap;
use std::fmt;

use einstream_plan::Totals;
use einstream_store::{Destination, WriteOptions};
use einstream_tensor::{ArrayInfo, Dims, Region, Result, format_size};
use serde::Serialize;

use super::PlannedJob;
use crate::accuracy::CheckedPlan;
use crate::session::OutputSpec;
use crate::shard::{ShardNumber, Shares};

/// The time to link one chunk into the result, on a shared file system.
const LINK_SECONDS: f64 = 1e-3;

/// A prediction, for a shard on each worker and a Zarr output.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/clusters.md explains the keys")]
pub struct Scaling {
    pub workers: usize,
    pub bandwidth: f64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes_read: f64,
    pub bytes_written: f64,
    pub efficiency: f64,
    pub limit: &'static str,
}

/// The chunks of `output`, or those that it would have by default in Zarr.
fn chunks_of(output: &ArrayInfo) -> Result<Dims<usize>> {
    // An option that needs chunks gets the default ones.
    let chunked = WriteOptions { drop_below: Some(0.0), ..WriteOptions::default() };
    let default = Destination::describe(output.dtype, &output.shape, &chunked)?.chunks;
    let chunks = output.chunks.as_ref().or(default.as_ref()).unwrap_or(&output.shape);
    Ok(chunks.iter().zip(&output.shape).map(|(&chunk, &extent)| chunk.min(extent).max(1)).collect())
}

/// What all the shards of a job are predicted to cost.
#[derive(Default)]
struct ShardCosts {
    /// Of all of them together.
    totals: Totals,
    slowest_seconds: f64,
    /// The number of shards that have work.
    busy: usize,
}

impl PlannedJob<'_> {
    /// The prediction for `workers` machines like this one, each with the plan's budget, on storage
    /// that moves `bandwidth` bytes a second in all.
    pub fn scaling(&self, workers: usize, bandwidth: f64) -> Result<Scaling> {
        ShardNumber { index: 0, count: workers }.check()?;
        let whole = &self.checked.bound;
        let chunks = chunks_of(&whole.output.info)?;
        let shares = Shares::new(&whole.computation, &chunks, workers, self.session.interrupt());
        let ShardCosts { totals, slowest_seconds, busy } = self.shard_costs(&shares, workers)?;

        let merge_seconds = if shares.slices_sum() {
            // One worker reads all the partial sums again.
            totals.bytes_written / bandwidth.min(self.machine().disk_bytes_per_second as f64)
        } else {
            LINK_SECONDS * Region::whole(whole.computation.shape()).cells(&chunks).len() as f64
        };
        let storage_seconds =
            |totals: &Totals| (totals.bytes_read + totals.bytes_written) / bandwidth;
        let work_seconds = slowest_seconds.max(storage_seconds(&totals));
        let limit = if merge_seconds > work_seconds {
            "the merge"
        } else if storage_seconds(&totals) > slowest_seconds {
            "storage bandwidth"
        } else if busy < workers {
            "too few chunks"
        } else {
            "the workers"
        };
        let seconds = work_seconds + merge_seconds;
        let alone_seconds = whole.plan.totals.seconds.max(storage_seconds(&whole.plan.totals));
        Ok(Scaling {
            workers,
            bandwidth,
            seconds,
            flops: totals.flops,
            bytes_read: totals.bytes_read,
            bytes_written: totals.bytes_written,
            efficiency: alone_seconds / seconds / workers as f64,
            limit,
        })
    }

    fn shard_costs(&self, shares: &Shares<'_>, count: usize) -> Result<ShardCosts> {
        let dtype = self.checked.bound.computation.dtype();
        let mut costs = ShardCosts::default();
        // Shards with boxes of one shape cost the same, so only the first of them is planned.
        let mut by_shape: HashMap<&[usize], Totals> = HashMap::new();
        for shard in 0..count {
            let Some(shape) = shares.index_ranges()[shard].as_ref().map(|region| &region.shape[..])
            else {
                continue;
            };
            if !by_shape.contains_key(shape) {
                let part = shares.part(shard, dtype)?.expect("a shard with a box has a part");
                let file = Destination::describe(dtype, part.shape(), &WriteOptions::default())?;
                let checked = CheckedPlan::new(&self.session, &part, &OutputSpec::new(file))?;
                by_shape.insert(shape, checked.bound.plan.totals);
            }
            let totals = by_shape[shape];
            costs.totals += totals;
            costs.slowest_seconds = costs.slowest_seconds.max(totals.seconds);
            costs.busy += 1;
        }
        Ok(costs)
    }
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [read, written, bandwidth] =
            [self.bytes_read, self.bytes_written, self.bandwidth].map(format_size);
        writeln!(f, "predicted for {} workers, on storage of {bandwidth}/s", self.workers)?;
        writeln!(
            f,
            "  {:.3} s, at an efficiency of {:.0}%, limited by {}",
            self.seconds,
            100.0 * self.efficiency,
            self.limit
        )?;
        write!(f, "  {read} read and {written} written")
    }
}
