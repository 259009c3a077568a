//! What each shard notes of its run, and the one report that comes of all the notes.

use serde::{Deserialize, Serialize};

use crate::accuracy::Verdict;
use crate::witness::Witness;
use crate::{Precision, Report, Step};

#[derive(Default, Serialize, Deserialize)]
pub struct Account {
    seconds: [f64; 2],
    flops: f64,
    /// Bytes read and written, tiles skipped and reused, and retries.
    counts: [u64; 5],
    peak_memory: u64,
    fallbacks: Vec<String>,
    /// Each one's expression, precision, stage, flops and seconds.
    steps: Vec<(String, String, usize, f64, f64)>,
    /// As bits, since JSON has no infinity: the part's norm, its likely error, and a bound on that.
    errors: [u64; 3],
    /// Of the whole job's operands, as this shard saw them.
    #[serde(default)]
    pub witness: Witness,
}

impl Account {
    /// The same, from a shard that saw `witness`.
    pub fn seeing(self, witness: &Witness) -> Self {
        Self { witness: witness.clone(), ..self }
    }

    pub fn of(run: &Report) -> Self {
        let step = |own: &Step| {
            (
                own.expr.clone(),
                own.precision.into(),
                own.stage,
                own.flops,
                own.seconds.unwrap_or(0.0),
            )
        };
        Self {
            seconds: [run.seconds, run.wait_seconds],
            flops: run.flops,
            counts: [
                run.bytes_read,
                run.bytes_written,
                run.tiles_skipped,
                run.tiles_reused,
                run.retries.into(),
            ],
            peak_memory: run.peak_memory,
            fallbacks: run.fallbacks.clone(),
            steps: run.steps.iter().map(step).collect(),
            errors: run.errors.map(f64::to_bits),
            witness: Witness::default(),
        }
    }

    /// Adds it to `all`, whose time becomes that of the slowest.
    pub fn add_to(&self, all: &mut Report) {
        let [read, written, skipped, reused, retries] = self.counts;
        (all.seconds, all.wait_seconds) =
            (all.seconds.max(self.seconds[0]), all.wait_seconds.max(self.seconds[1]));
        (all.flops, all.peak_memory) =
            (all.flops + self.flops, all.peak_memory.max(self.peak_memory));
        (all.bytes_read, all.bytes_written) = (all.bytes_read + read, all.bytes_written + written);
        (all.tiles_skipped, all.tiles_reused) =
            (all.tiles_skipped + skipped, all.tiles_reused + reused);
        all.retries += retries as u32;
        let new: Vec<_> =
            self.fallbacks.iter().filter(|own| !all.fallbacks.contains(own)).cloned().collect();
        all.fallbacks.extend(new);
        for (expr, precision, stage, flops, seconds) in self.steps.iter().cloned() {
            let precision = precision.parse().map_or("i64", Precision::name);
            match all
                .steps
                .iter_mut()
                .find(|own| (&own.expr, own.precision, own.stage) == (&expr, precision, stage))
            {
                Some(own) => {
                    (own.flops, own.seconds) =
                        (own.flops + flops, own.seconds.map(|own| own + seconds))
                }
                None => {
                    all.steps.push(Step { expr, precision, flops, stage, seconds: Some(seconds) })
                }
            }
        }
    }
}

/// The errors of the whole. Those of blocks add in squares; those of partial sums may add outright,
/// and their norm must be measured.
pub fn verdict(accounts: &[Account], norm_of_sum: Option<f64>) -> Verdict {
    let [norm, estimate, bound] = [0, 1, 2].map(|at| {
        let each = accounts.iter().map(|own| f64::from_bits(own.errors[at]));
        if norm_of_sum.is_some() { each.sum() } else { each.fold(0.0, f64::hypot) }
    });
    // Adding up the parts rounds too.
    let rounding = norm_of_sum.map_or(0.0, |_| accounts.len() as f64 * f64::EPSILON / 2.0 * norm);
    Verdict::of(norm_of_sum.unwrap_or(norm), estimate + rounding, bound + rounding)
}
