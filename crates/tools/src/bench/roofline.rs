//! The machine's two limits.

use std::time::Instant;

use einstream_backend::exercise;
use einstream_engine::{Options, Tensor};
use einstream_tensor::{DType, Result};
use serde::{Deserialize, Serialize};

use super::Bench;
use super::cases::filled;

/// Each limit is the best of this many tries: noise only ever slows a machine down.
const TRIES: usize = 7;

/// The limits of all threads together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Roofline {
    /// `f64` multiply-adds in registers, at 2 flops each.
    pub flops_per_second: f64,
    /// The rate at which an array far larger than the caches is summed.
    pub bytes_per_second: f64,
}

impl Roofline {
    pub(super) fn measure(bench: &Bench<'_>, backend: &str, threads: usize) -> Result<Self> {
        let (block, layout) = filled(DType::F64, &[8192, 8192])?;
        let bytes = block.len() as f64;
        let array = Tensor::from_bytes(block, layout)?;
        let mut best = Self { flops_per_second: 0.0, bytes_per_second: 0.0 };
        for _ in 0..TRIES {
            let mut job = bench.job("ij->i", Options::default())?;
            job.contraction.operands.push(array.clone().into());
            let seconds = job.plan_in_memory()?.execute()?.seconds;
            best.bytes_per_second = best.bytes_per_second.max(bytes / seconds);
            let start = Instant::now();
            let flops: f64 = std::thread::scope(|scope| {
                let workers: Vec<_> =
                    (0..threads).map(|_| scope.spawn(|| exercise(backend, 20_000_000))).collect();
                workers.into_iter().filter_map(|worker| worker.join().ok()).sum()
            });
            best.flops_per_second =
                best.flops_per_second.max(flops / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// The time in which the machine could at best do `flops` in `dtype`, and move `bytes`.
    pub(super) fn least_seconds(&self, flops: f64, dtype: DType, bytes: f64) -> f64 {
        let rate = self.flops_per_second * size_of::<f64>() as f64 / dtype.real().size() as f64;
        (flops / rate).max(bytes / self.bytes_per_second)
    }
}
