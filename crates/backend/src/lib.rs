//! Back ends: what computes on tiles in memory.
//!
//! A [`Backend`] is either the built-in kernels for one instruction set, or a plugin: a shared library
//! with a C interface, which usually drives a device. The [`Registry`] finds them and chooses some for
//! a job, and that job's [`Scheduler`] places each task on them. No operation fails. What a plugin lacks
//! or gets wrong, the processor does instead, which is called a *fall-back*.
//!
//! # Reading order
//!
//! | Module | Its job |
//! |---|---|
//! | this file, `capabilities` | What a back end is, and what it says of itself |
//! | `cpu` | The built-in back ends, a thin layer over the crate `kernels` |
//! | `registry` | Finding back ends, and choosing among them |
//! | `shape` | A task as a batch of matrix products |
//! | `scheduler` | Placing tasks, sharing a product, and the machine that the planner is told of |
//! | `product_cost`, `cache` | Measured speeds, and where they are kept |
//! | `plugin`, `conformance` | Plugins, and the test that each must pass before it gets work |

mod cache;
mod capabilities;
mod conformance;
mod cpu;
mod plugin;
mod product_cost;
mod registry;
mod scheduler;
mod shape;
mod warnings;

use einstream_plan::ArithmeticRates;
use einstream_tensor::{Arithmetic, Operation};

pub use cache::{CACHE, Cache};
pub use capabilities::{Capabilities, DeviceKind};
pub use conformance::self_test;
pub use einstream_kernels::{
    CacheSizes, Convolution, Factor, Gauge, InstructionSet, Layer, LineStream, Loop,
    MAX_FILTER_LEN, MIN_REDUCED_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES, Pair, Resources, Task, Team,
    Weights, ideal_workspace_bytes, multiply_pair, work_log,
};
pub use registry::{Choice, Entry, Registry, register};
pub use scheduler::{DeviceUse, Scheduler};
pub use warnings::{fell_back, warn_once};

/// Why a back end cannot be used.
#[derive(Clone, Debug)]
pub enum Unavailable {
    /// Its device or a library is not there.
    Absent(String),
    /// It failed its self-test, or later.
    Faulty(String),
}

/// How much workspace a back end wants.
#[derive(Clone, Copy, Debug)]
pub struct WorkspaceNeeds {
    /// It cannot run in less.
    pub least_bytes: usize,
    /// It gets no faster with more.
    pub ideal_bytes: usize,
}

/// Why the processor's own kernels did some or all of the work, if they had to.
pub type Fallback = Option<String>;

/// How a back end ran a task.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The arithmetic that really ran. If parts of the task differed, the least accurate.
    pub arithmetic: Arithmetic,
    /// Why the processor took over, if it did.
    pub fallback: Fallback,
}

/// Something that computes on tiles in memory. No operation fails: it falls back.
pub trait Backend: Send + Sync {
    /// The name by which users choose it.
    fn name(&self) -> &str;

    /// Whether it can take work. The first call may start a device, and test it.
    fn availability(&self) -> Result<(), Unavailable>;

    /// What it is and can do.
    fn capabilities(&self) -> &Capabilities;

    /// Its nominal speed on large products, with `threads` of the processor's.
    fn arithmetic_rates(&self, threads: usize) -> ArithmeticRates;

    /// The working memory that it wants for a task on `threads` threads.
    fn workspace(&self, threads: usize) -> WorkspaceNeeds;

    /// Runs one task: a contraction of tiles, in floats or in 8-bit integers, or a sweep. It may
    /// allocate nothing large: `resources` has its working memory.
    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Outcome;

    /// The most that [`convolve`](Self::convolve) allocates on `threads` threads, besides its workspace.
    fn convolution_bytes(&self, convolution: &Convolution<'_>, threads: usize) -> usize;

    /// Computes a convolution of 8-bit integers into `output`.
    fn convolve(
        &self,
        convolution: &Convolution<'_>,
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
