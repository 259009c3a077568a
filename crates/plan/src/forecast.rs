//! The time that a plan is expected to take.
//!
//! The cost model adds up all that a stage does, which is enough to rank its tilings. A forecast must
//! also know what is the same for all of them: which work overlaps, what transposing costs, and how long
//! it takes to put a file in place.

use einstream_tensor::Medium;

use crate::machine::{ByResource, Machine, Resource};
use crate::plan::Stage;
use crate::term::{Term, points};

/// Syncing a file and renaming it take as long as writing this many bytes: 10 ms on a typical disk.
const COMMIT_BYTES: f64 = 10e6;

/// The time of `stages`, by what it goes into. Their result is stored in `output`.
pub fn seconds_by_resource(stages: &[Stage], output: Medium, machine: &Machine) -> ByResource {
    let mut total = ByResource::default();
    for stage in stages {
        for (total, seconds) in total.iter_mut().zip(of_stage(stage, machine)) {
            *total += seconds;
        }
    }
    if output != Medium::Memory {
        total[Resource::Writing as usize] += COMMIT_BYTES / machine.write_bytes_per_second as f64;
    }
    total
}

fn of_stage(stage: &Stage, machine: &Machine) -> ByResource {
    let mut seconds = stage.totals.seconds_by_resource;
    // The processor fetches and stores while it computes. The hypotenuse is a smooth maximum of the two
    // times, which is shared out between them.
    let overlapping = [Resource::Arithmetic as usize, Resource::Memory as usize];
    let both = seconds[overlapping[0]].hypot(seconds[overlapping[1]]);
    if both.is_normal() {
        for resource in overlapping {
            seconds[resource] *= seconds[resource] / both;
        }
    }
    // Reading across the lines of the cache takes about as long as one more pass.
    seconds[Resource::Memory as usize] += transposed_bytes(stage) / machine.memory_bandwidth();
    seconds
}

/// The bytes of the arrays in memory whose fastest axis a step swaps for another of theirs.
fn transposed_bytes(stage: &Stage) -> f64 {
    let mut bytes = 0.0;
    for step in stage.live_steps().map(|at| &stage.terms[at]) {
        for input in step.inputs().iter().map(|&at| &stage.terms[at]) {
            let is_in_memory =
                input.as_load().is_some_and(|load| load.info.medium == Medium::Memory);
            if is_in_memory && is_transposed(input, step) {
                bytes += points(&input.labels, &stage.extents) * input.dtype.size() as f64;
            }
        }
    }
    bytes
}

fn is_transposed(input: &Term, step: &Term) -> bool {
    let (Some(read_along), Some(written_along)) = (input.labels.last(), step.labels.last()) else {
        return false;
    };
    read_along != written_along
        && step.labels.contains(read_along)
        && input.labels.contains(written_along)
}
