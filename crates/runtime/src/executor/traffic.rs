//! An estimate, for the work log, of the bytes that a task moves to and from main memory.

use einstream_backend::Task;
use einstream_plan::{Stage, Step};
use einstream_tensor::{Layout, Operation};

/// A lane whose tiles take at most this much for each of its threads keeps them in cache.
const CACHE_BYTES_PER_THREAD: usize = 2 << 20;

/// A product adds to its result once for each so many summed indices.
const BLOCK_DEPTH: f64 = 384.0;

/// Each operand counts once, unless it is a tile in cache. A result is read before it is written.
pub fn bytes(stage: &Stage, term: usize, step: &Step, task: &Task<'_>) -> f64 {
    let is_cached = |term: usize| {
        stage.placements[term].buffers > 0
            && stage.lane_bytes <= CACHE_BYTES_PER_THREAD * stage.lanes.threads
    };
    let mut bytes = 0.0;
    for (&input, view) in step.inputs.iter().zip(task.inputs) {
        if !is_cached(input) {
            bytes += len(&view.layout, true) * view.layout.dtype.size() as f64;
        }
    }
    if !is_cached(term) {
        let output = &task.output.layout;
        let is_product = matches!(step.operation, Operation::Product { .. });
        let passes = if is_product { (len(output, false) / BLOCK_DEPTH).ceil() } else { 1.0 };
        bytes += 2.0 * passes * len(output, true) * output.dtype.size() as f64;
    }
    bytes
}

/// The points along the axes on which an array `moves`, or else along those on which it stands still.
fn len(layout: &Layout, moves: bool) -> f64 {
    let axes = layout.shape.iter().zip(&layout.strides);
    axes.filter(|&(_, &stride)| (stride != 0) == moves).map(|(&extent, _)| extent as f64).product()
}
