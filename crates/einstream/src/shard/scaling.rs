//! What a job would cost on many workers.

use std::collections::HashMap;
use std::fmt;

use einstream_store::{Destination, WriteOptions};
use einstream_tensor::{ArrayInfo, Dims, format_size};
use serde::Serialize;

use super::cut::Shares;
use crate::{Plan, Result};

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

impl Plan<'_> {
    /// The prediction for `workers` machines like this one, each with the plan's budget, on storage
    /// that moves `bandwidth` bytes a second in all.
    #[doc(hidden)]
    pub fn scaling(&self, workers: usize, bandwidth: f64) -> Result<Scaling> {
        super::check_count(0, workers)?;
        let (whole, dtype) = (&self.planned, self.planned.result.dtype());
        let chunks = chunks_of(&whole.output)?;
        let (shares, mut known) = (
            Shares::new(&whole.result, &chunks, workers, &self.settings.interrupt),
            HashMap::new(),
        );
        let (mut all, mut slowest, mut busy) = (einstream_plan::Totals::default(), 0.0f64, 0);
        for (shard, own) in
            shares.cut.boxes.iter().enumerate().filter_map(|(at, own)| Some((at, own.as_ref()?)))
        {
            if let Some(part) =
                shares.part(shard, dtype)?.filter(|_| !known.contains_key(&own.shape))
            {
                let output = Destination::describe(dtype, part.shape(), &WriteOptions::default())?;
                known
                    .insert(own.shape.clone(), self.settings.plan(&part, output, 0)?.stages.totals);
            }
            all += known[&own.shape];
            (slowest, busy) = (slowest.max(known[&own.shape].seconds), busy + 1);
        }
        let merging = match shares.cut.slices_sum {
            true => all.bytes_written / bandwidth.min(self.machine().disk_bytes_per_second as f64),
            false => {
                LINK_SECONDS
                    * einstream_tensor::Region::whole(whole.result.shape()).cells(&chunks).len()
                        as f64
            }
        };
        let (storage, alone) =
            ((all.bytes_read + all.bytes_written) / bandwidth, whole.stages.totals);
        let seconds = slowest.max(storage) + merging;
        let limit = match () {
            () if merging > slowest.max(storage) => "the merge",
            () if storage > slowest => "storage bandwidth",
            () if busy < workers => "too few chunks",
            () => "the workers",
        };
        let efficiency = alone.seconds.max((alone.bytes_read + alone.bytes_written) / bandwidth)
            / seconds
            / workers as f64;
        Ok(Scaling {
            workers,
            bandwidth,
            seconds,
            flops: all.flops,
            bytes_read: all.bytes_read,
            bytes_written: all.bytes_written,
            efficiency,
            limit,
        })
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
