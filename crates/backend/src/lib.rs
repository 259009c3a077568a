//! Back ends compute on tiles in memory. The registry finds them, and a scheduler shares a job's
//! tasks among those that were chosen for it.

mod cache;
mod capabilities;
mod conformance;
mod cpu;
mod machine;
mod plugin;
mod rates;
mod registry;
mod scheduler;
mod shape;

use einstream_plan::ArithmeticRates;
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

    // SHIM
    #[allow(missing_docs)]
    fn flops_per_second(&self, threads: usize) -> f64 {
        self.arithmetic_rates(threads).rate(Precision::F64)
    }
    // SHIM
    #[allow(missing_docs)]
    fn speedup(&self, precision: Precision) -> f64 {
        self.arithmetic_rates(1).speedup(precision)
    }
    // SHIM
    #[allow(missing_docs)]
    fn workspace_bytes(&self, threads: usize) -> [usize; 2] {
        [self.workspace(threads).least_bytes, self.workspace(threads).ideal_bytes]
    }

    /// Runs one task: a contraction of tiles, in floats or in 8-bit integers, or a sweep. It may
    /// allocate nothing large: `resources` has its working memory.
    fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) -> Fallback;

    /// The most that [`convolve`](Self::convolve) allocates on `threads` threads, besides its workspace.
    fn convolution_bytes(&self, convolution: &Convolution<'_>, threads: usize) -> usize;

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
