//! Back ends compute on tiles in memory. The registry finds them, and a scheduler shares a job's
//! tasks among those that were chosen for it.

mod cache;
mod capabilities;
mod conformance;
mod cpu;
mod plugin;
mod rates;
mod registry;
mod scheduler;
mod shape;

use einstream_tensor::{Operation, Precision};

pub use cache::{CACHE, Cache};
pub use capabilities::{Capabilities, DeviceKind};
pub use conformance::self_test;
pub use einstream_kernels::{
    Convolution, MAX_FILTER_LEN, MIN_REDUCED_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES, Resources, Task,
    Team,
};
pub use registry::{Choice, Entry, Registry, fell_back, register, warn_once};
pub use scheduler::{DeviceUse, Scheduler};

/// Why a back end cannot be used.
#[derive(Clone, Debug)]
pub enum Unavailable {
    /// Its device or a library is not there.
    Absent(String),
    /// It failed its self-test, or later.
    Faulty(String),
}

/// Why the processor's own kernels did some or all of the work, if they had to.
pub type Fallback = Option<String>;

/// Something that computes on tiles in memory. No operation fails: it falls back.
pub trait Backend: Send + Sync {
    /// The name by which users choose it.
    fn name(&self) -> &str;

    /// Whether it can take work. The first call may start a device, and test it.
    fn availability(&self) -> Result<(), Unavailable>;

    /// What it is and can do.
    fn capabilities(&self) -> &Capabilities;

    /// A nominal rate on large `f64` products, for the planner.
    fn flops_per_second(&self, threads: usize) -> f64;

    /// How many times as fast as that it is in `precision`.
    fn speedup(&self, precision: Precision) -> f64;

    /// The least workspace that it runs in, and that beyond which it gets no faster.
    fn workspace_bytes(&self, threads: usize) -> [usize; 2];

    /// Runs one task: a contraction of tiles, in floats or in 8-bit integers, or a sweep. It may
    /// allocate nothing large: `resources` has its working memory.
    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Fallback;

    /// Computes a convolution of 8-bit integers into `output`.
    fn convolve(
        &self,
        job: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> Fallback;

    /// Rounds rows of finite `values` to `codes`, with one of `scales` each: the row's largest
    /// absolute value over 127.
    fn quantize(&self, values: &[f32], codes: &mut [i8], scales: &mut [f32]) -> Fallback;

    /// Multiplies rows of `codes` by their `scales`.
    fn dequantize(&self, codes: &[i8], scales: &[f32], values: &mut [f32]) -> Fallback;
}

/// Does `rounds` of `f64` arithmetic on this thread, at the peak rate of the built-in back end
/// `name`, or else of the best. Returns the flops.
pub fn exercise(name: &str, rounds: usize) -> f64 {
    let sets = einstream_kernels::InstructionSet::available();
    sets.iter().find(|set| set.name() == name).unwrap_or(&sets[0]).exercise(rounds)
}
