//! What each shard notes of its run, and the one report that comes of all the notes.
//!
//! A note is JSON, which shards of another build may read. Its groups of numbers are stored as arrays.
//! serde reads a struct from an array too, so each group only says how it is written.

use einstream_store::Traffic;
use einstream_tensor::Precision;
use serde::{Deserialize, Serialize, Serializer};

use crate::accuracy::Verdict;
use crate::report::{ErrorFigures, Report, Step};
use crate::resume::Witness;

#[derive(Serialize, Deserialize)]
pub struct Account {
    seconds: Times,
    flops: f64,
    counts: Counts,
    peak_memory: u64,
    fallbacks: Vec<String>,
    steps: Vec<StepNote>,
    errors: ErrorBits,
    #[serde(default, skip_serializing_if = "is_zero")]
    chunks_dropped: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    dropped_norm: f64,
    #[serde(default, skip_serializing_if = "is_zero")]
    traffic: Traffic,
    /// Of the whole job's operands, as this shard saw them.
    #[serde(default)]
    pub witness: Witness,
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

#[derive(Deserialize)]
struct Times {
    in_all: f64,
    waiting: f64,
}

#[derive(Deserialize)]
struct Counts {
    bytes_read: u64,
    bytes_written: u64,
    tiles_skipped: u64,
    tiles_reused: u64,
    retries: u32,
}

#[derive(Deserialize)]
struct StepNote {
    expr: String,
    precision: String,
    stage: usize,
    flops: f64,
    seconds: f64,
}

/// The part's [`ErrorFigures`] as bits, since JSON has no infinity.
#[derive(Deserialize)]
struct ErrorBits {
    norm: u64,
    estimate: u64,
    bound: u64,
}

macro_rules! written_as_array {
    ($group:ty: $($field:ident),+) => {
        impl Serialize for $group {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                ($(&self.$field),+).serialize(serializer)
            }
        }
    };
}

written_as_array!(Times: in_all, waiting);
written_as_array!(Counts: bytes_read, bytes_written, tiles_skipped, tiles_reused, retries);
written_as_array!(StepNote: expr, precision, stage, flops, seconds);
written_as_array!(ErrorBits: norm, estimate, bound);

impl Account {
    /// Of the `run` of a shard that saw `witness`.
    pub fn new(run: &Report, witness: Witness) -> Self {
        let note_step = |step: &Step| StepNote {
            expr: step.expr.clone(),
            precision: step.precision.into(),
            stage: step.stage,
            flops: step.flops,
            seconds: step.seconds.unwrap_or(0.0),
        };
        let ErrorFigures { norm, estimate, bound } = run.error_figures;
        Self {
            seconds: Times { in_all: run.seconds, waiting: run.wait_seconds },
            flops: run.flops,
            counts: Counts {
                bytes_read: run.bytes_read,
                bytes_written: run.bytes_written,
                tiles_skipped: run.tiles_skipped,
                tiles_reused: run.tiles_reused,
                retries: run.retries,
            },
            peak_memory: run.peak_memory,
            fallbacks: run.fallbacks.clone(),
            steps: run.steps.iter().map(note_step).collect(),
            errors: ErrorBits {
                norm: norm.to_bits(),
                estimate: estimate.to_bits(),
                bound: bound.to_bits(),
            },
            chunks_dropped: run.chunks_dropped,
            dropped_norm: run.dropped_norm,
            traffic: run.traffic(),
            witness,
        }
    }

    /// Adds it to the report of the `whole`, whose time becomes that of the slowest shard.
    pub fn add_to(&self, whole: &mut Report) {
        whole.seconds = whole.seconds.max(self.seconds.in_all);
        whole.wait_seconds = whole.wait_seconds.max(self.seconds.waiting);
        whole.peak_memory = whole.peak_memory.max(self.peak_memory);
        whole.flops += self.flops;
        whole.bytes_read += self.counts.bytes_read;
        whole.bytes_written += self.counts.bytes_written;
        whole.tiles_skipped += self.counts.tiles_skipped;
        whole.tiles_reused += self.counts.tiles_reused;
        whole.retries += self.counts.retries;
        whole.add_traffic(self.traffic);
        whole.add_dropped(self.chunks_dropped, self.dropped_norm);
        for fallback in &self.fallbacks {
            if !whole.fallbacks.contains(fallback) {
                whole.fallbacks.push(fallback.clone());
            }
        }
        for note in &self.steps {
            note.add_to(&mut whole.steps);
        }
    }
}

impl StepNote {
    /// Adds it to the same step of other shards, or else as a new one.
    fn add_to(&self, steps: &mut Vec<Step>) {
        let &Self { stage, flops, seconds, .. } = self;
        // The only arithmetic that is not a rung is that of integers.
        let precision = self.precision.parse().map_or("i64", Precision::name);
        let is_same = |step: &&mut Step| {
            step.expr == self.expr && step.precision == precision && step.stage == stage
        };
        if let Some(step) = steps.iter_mut().find(is_same) {
            step.flops += flops;
            step.seconds = step.seconds.map(|so_far| so_far + seconds);
        } else {
            let expr = self.expr.clone();
            steps.push(Step { expr, precision, flops, stage, seconds: Some(seconds) });
        }
    }
}

/// The errors of the whole. Those of boxes add in squares. Those of partial sums may add outright, and
/// the norm of their sum must be measured.
pub fn verdict(accounts: &[Account], norm_of_sum: Option<f64>) -> Verdict {
    let combined = |figure: fn(&ErrorBits) -> u64| -> f64 {
        let figures = accounts.iter().map(|account| f64::from_bits(figure(&account.errors)));
        if norm_of_sum.is_some() { figures.sum() } else { figures.fold(0.0, f64::hypot) }
    };
    let norms = combined(|errors| errors.norm);
    // Adding up the parts rounds too.
    let rounding = norm_of_sum.map_or(0.0, |_| accounts.len() as f64 * f64::EPSILON / 2.0 * norms);
    let estimate = combined(|errors| errors.estimate) + rounding;
    let bound = combined(|errors| errors.bound) + rounding;
    Verdict::of(norm_of_sum.unwrap_or(norms), estimate, bound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_note_is_read_and_written_unchanged() {
        let note = concat!(
            r#"{"seconds":[2.5,0.5],"flops":48.0,"counts":[1,2,3,4,5],"peak_memory":64,"#,
            r#""fallbacks":["why"],"steps":[["ik,kj->ij","f32",0,48.0,1.5]],"errors":[7,8,9],"#,
            r#""witness":[[10,11]]}"#
        );
        let account: Account = serde_json::from_str(note).unwrap();
        assert_eq!(serde_json::to_string(&account).unwrap(), note);

        let mut whole = Report::new();
        account.add_to(&mut whole);
        account.add_to(&mut whole);
        assert_eq!((whole.seconds, whole.bytes_written, whole.retries), (2.5, 4, 10));
        assert_eq!((whole.steps.len(), whole.steps[0].seconds), (1, Some(3.0)));
    }
}
