//! Back ends run the tasks that a plan is made of. The registry finds them by name.
#![forbid(unsafe_code)]

mod cpu;
mod registry;

use einstream_tensor::{Operation, Precision, Result};

pub use einstream_kernels::{
    Convolution, MAX_FILTER_LEN, MIN_REDUCED_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES, Resources, Task,
    Team, ideal_workspace_bytes,
};
pub use registry::{available, select};

/// Something that computes on tiles in memory.
pub trait Backend: Send + Sync {
    /// The name by which users choose it.
    fn name(&self) -> &str;

    /// A nominal rate of one thread on large `f64` products, for the planner.
    fn flops_per_second(&self) -> f64;

    /// How many times as fast as that it is in `precision`.
    fn speedup(&self, precision: Precision) -> f64;

    /// Computes a convolution of 8-bit integers into `output`.
    fn convolve(
        &self,
        job: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Result<()>;

    /// Does `rounds` of `f64` arithmetic at its peak rate on this thread. Returns the flops.
    fn exercise(&self, rounds: usize) -> f64;

    /// Runs one task. It may allocate nothing large: `resources` has its working memory.
    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Result<()>;
}
