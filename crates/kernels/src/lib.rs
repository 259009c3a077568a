//! The arithmetic: computes one task on tiles in memory, on any instruction set and many threads.
//!
//! A task is an [`Operation`] on strided views. It is a *product* (a batched matrix product,
//! blocked for the caches as in BLIS), a *sweep* (an element-wise program, perhaps reduced), or a *summary*
//! (a sweep that keeps several numbers for each element, such as the ten greatest). This
//! crate reads no files and chooses no tiles, and follows the roles and the arithmetic that the plan
//! wrote into the operation.
//!
//! # Reading order
//! 1. [`run`], below: the entry. `check` has what it verifies of a task's programs.
//! 2. `nest`: loops over raw operands, and the one contract that all `unsafe` code refers to.
//! 3. `context`, `team` and `caches`: the workspace, the threads and the processor's caches.
//!    `work_log` records what the threads do, for a benchmark.
//! 4. `group`, `offsets` and `pack`: how axes are cut into blocks, and how a block is copied.
//! 5. `product` and `sweep`: the operations. Each `mod.rs` has a reading order of its own.
//!    `split` shares a long reduction among threads for both.
//! 6. `isa`: the vectors and the micro-kernels' shapes, a folder for each instruction set.
//! 7. `convolve`: 8-bit convolutions on the products' micro-kernels.
//! 8. `weights`: rows of floats times quantized weights, on micro-kernels of their own.
//! 9. `pair`: two whole arrays with no plan, and loops for those that are small or thin.
//!
//! To add an element-wise function, see `sweep/functions.rs`.
//!
//! # Where `unsafe` begins and ends
//! Everything public is safe. [`run`] checks a task's programs and views once, and turns the views
//! into a nest of raw addresses. Below it, computing with addresses is safe, and every function that
//! reads or writes through one is an `unsafe fn` that says what it needs.
//!
//! What the checks cannot see, the borrows rule out. This task doubles a number:
//!
//! ```
//! use einstream_kernels::{InstructionSet, MIN_WORKSPACE_BYTES, Resources, Task, Team, run};
//! use einstream_tensor::{DType, Layout, Operation, Program, Reduction, View, ViewMut};
//!
//! let input = 1.5f64.to_ne_bytes();
//! let mut sum = input;
//! let layout = Layout::row_major(DType::F64, &[1]);
//! let inputs = &[View { bytes: &input, layout: layout.clone() }];
//! let output = ViewMut { bytes: &mut sum, layout };
//! let task = Task { inputs, encodings: &[], output, accumulate: true, last: true, is_symmetric: false };
//! let workspace = &mut vec![0; MIN_WORKSPACE_BYTES];
//! let resources = Resources { team: &mut Team::default(), threads: 1, workspace, watch: &|_| true };
//! let add = Operation::Sweep { program: Program::input(0, DType::F64), reduction: Reduction::Sum };
//! run(InstructionSet::available()[0], &add, task, resources);
//! assert_eq!(f64::from_ne_bytes(sum), 3.0);
//! ```
//!
//! Its output cannot be one of its inputs:
//!
//! ```compile_fail,E0502
//! # use einstream_kernels::Task;
//! # use einstream_tensor::{DType, Layout, View, ViewMut};
//! # let layout = Layout::row_major(DType::F64, &[1]);
//! let mut bytes = [0; 8];
//! let inputs = &[View { bytes: &bytes, layout: layout.clone() }];
//! let output = ViewMut { bytes: &mut bytes, layout };
//! let task = Task { inputs, encodings: &[], output, accumulate: true, last: true, is_symmetric: false };
//! ```
//!
//! Two tasks cannot have one team, or one workspace, at the same time:
//!
//! ```compile_fail,E0499
//! # use einstream_kernels::{Resources, Team};
//! let mut team = Team::default();
//! let first = Resources { team: &mut team, threads: 2, workspace: &mut [], watch: &|_| true };
//! let second = Resources { team: &mut team, threads: 2, workspace: &mut [], watch: &|_| true };
//! drop((first, second));
//! ```
//!
//! ```compile_fail,E0499
//! # fn lend_twice(mut resources: einstream_kernels::Resources<'_>) {
//! let first = resources.reborrow();
//! let second = resources.reborrow();
//! drop((first, second));
//! # }
//! ```
//!
//! And nobody can name an instruction set that the processor lacks:
//!
//! ```compile_fail,E0423
//! let set = einstream_kernels::InstructionSet(todo!());
//! ```
#![allow(unsafe_code, reason = "SIMD and threads that write disjoint parts of one array")]
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused, reason = "some parts serve only its kernels")
)]

mod address;
mod caches;
mod check;
mod context;
mod convolve;
mod group;
mod isa;
mod nest;
mod offsets;
mod pack;
mod pair;
mod peak;
mod product;
mod split;
mod sweep;
mod team;
mod weights;
pub mod work_log;

use einstream_tensor::{Arithmetic, Encoded, Operation, Program, View, ViewMut};

pub use caches::CacheSizes;
pub use context::MIN_WORKSPACE_BYTES;
pub use convolve::{Convolution, Filters, MAX_FILTER_LEN, convolution_bytes, convolve};
pub use isa::{InstructionSet, NarrowSupport, keep_turns_apart};
pub use pair::{Factor, Loop, Pair, multiply_pair};
pub use sweep::Gauge;
pub use team::Team;
pub use weights::{Layer, LineStream, Weights, multiply_layer};

use address::{Address, CACHE_LINE};
use context::Context;
use nest::Nest;
use product::Product;
use sweep::Sweep;

/// The arrays of one run of an [`Operation`]. All have the shape of its loop nest.
pub struct Task<'a> {
    /// The arrays that the programs read.
    pub inputs: &'a [View<'a>],
    /// By input, as far as it goes: the decoder that stands in for its bytes.
    pub encodings: &'a [Option<&'a dyn Encoded>],
    /// The result, with stride zero along the reduced axes.
    pub output: ViewMut<'a>,
    /// Whether the output holds a partial result that this one joins.
    pub accumulate: bool,
    /// Whether the sums are complete after this task, so that a product's `finish` runs.
    pub last: bool,
    /// Whether, if a product's factors are one matrix and its transpose, the partial result is symmetric too.
    /// Only one triangle is then added to.
    pub is_symmetric: bool,
}

impl<'a> Task<'a> {
    /// The task that computes all of `output` at once, from `inputs` that are not encoded.
    pub fn whole(inputs: &'a [View<'a>], output: ViewMut<'a>) -> Self {
        Self { inputs, encodings: &[], output, accumulate: false, last: true, is_symmetric: false }
    }
}

/// Told, from any thread, how many more points of the nest are done. Returns false to abandon
/// the task, which leaves the output undefined.
pub type Watch<'a> = &'a (dyn Fn(f64) -> bool + Sync);

/// What a task runs on.
pub struct Resources<'a> {
    /// The threads.
    pub team: &'a mut Team,
    /// The most threads to use.
    pub threads: usize,
    /// Memory for packed blocks: at least [`MIN_WORKSPACE_BYTES`].
    pub workspace: &'a mut [u8],
    /// Hears of progress.
    pub watch: Watch<'a>,
}

impl Resources<'_> {
    /// The same resources, for a while.
    pub fn reborrow(&mut self) -> Resources<'_> {
        Resources { team: self.team, workspace: self.workspace, ..*self }
    }
}

/// Runs one task, and returns the arithmetic that it really ran in.
///
/// That is the operation's own, or [`Arithmetic::Plain`] where the task cannot use it: if the
/// workspace is too small (see [`MIN_REDUCED_WORKSPACE_BYTES`]), or the task is an edge of its product
/// with a single row, column or summed index. A sweep is always plain.
///
/// # Panics
/// If a program is malformed, the views disagree in shape or leave their memory, the output overlaps
/// itself, or a product's roles do not fit its strides.
pub fn run(
    set: InstructionSet,
    operation: &Operation,
    task: Task<'_>,
    resources: Resources<'_>,
) -> Arithmetic {
    run_gauged(set, operation, task, &[], resources)
}

/// [`run`], which adds to `gauges` the squares of its operands: the inputs, and then the output.
///
/// An element counts once for each point at which a sweep reads it, or writes it without reducing. So a
/// gauge gives a norm only for an operand that moves along every axis of a sweep. A product measures each
/// element at most once, and [counts](Gauge::elements) them.
///
/// # Panics
/// As [`run`] does, or if a gauge does not [suit](Gauge::suits) its operand.
pub fn run_gauged(
    set: InstructionSet,
    operation: &Operation,
    task: Task<'_>,
    gauges: &[Option<&Gauge>],
    resources: Resources<'_>,
) -> Arithmetic {
    check::operation(operation, &task);
    let Task { inputs, encodings, mut output, accumulate, last, is_symmetric } = task;
    let nest = Nest::new(inputs, encodings, &mut output);
    let context = Context::new(set, resources);
    match operation {
        Operation::Sweep { program, reduction } => {
            let sweep = Sweep { program, reduction: *reduction, accumulate };
            // SAFETY: the programs are checked, and so are the views, which the nest keeps borrowed.
            unsafe { sweep::run(&nest.with_gauges(gauges), &sweep, context) };
            Arithmetic::Plain
        }
        Operation::Product { left, right, finish, roles, arithmetic } => {
            let finish = finish.as_ref().filter(|_| last);
            // The output is measured when its sums are complete.
            let measured = if last { gauges.len() } else { inputs.len().min(gauges.len()) };
            let gauges = if *arithmetic == Arithmetic::Plain { &gauges[..measured] } else { &[] };
            let product = Product {
                gauges,
                left,
                right,
                finish,
                roles,
                arithmetic: *arithmetic,
                accumulate,
                is_symmetric,
            };
            // SAFETY: as above.
            unsafe { product::run(&nest, &product, context) }
        }
        &Operation::Summary { ref program, summary, ref numbering } => {
            let request = sweep::summary::Request { program, summary, numbering, accumulate, last };
            // SAFETY: as above.
            unsafe { sweep::summary::run(set, &nest, &request, context) };
            Arithmetic::Plain
        }
    }
}

/// Does only the last part of a product: runs `finish` on the complete sums in the task's output.
///
/// # Panics
/// As [`run`] does.
pub fn finish(set: InstructionSet, finish: &Program, mut task: Task<'_>, resources: Resources<'_>) {
    check::finish(finish, &task);
    let nest = Nest::new(task.inputs, task.encodings, &mut task.output);
    // SAFETY: the programs are checked, and so are the views, which the nest keeps borrowed.
    unsafe { product::finish(&nest, Some(finish), Context::new(set, resources)) };
}

/// The workspace beyond which `threads` threads get no faster.
pub fn ideal_workspace_bytes(threads: usize) -> usize {
    /// For the packed blocks that all threads share. With less, the other factor is packed more often.
    const SHARED_BYTES: usize = 13 << 20;
    /// For each thread's own blocks: one and a half times a second-level cache of 1 MiB.
    const THREAD_BYTES: usize = 3 << 19;
    /// Threads wait for each other whenever the shared blocks are packed anew, so more threads want more of
    /// those at a time. This, for each beyond two, gained 5 to 10% on 16 cores.
    const EXTRA_BYTES_PER_THREAD: usize = 7 << 19;
    /// More would outgrow any last-level cache.
    const MAX_EXTRA_BYTES: usize = 96 << 20;
    let extra_bytes = (threads.saturating_sub(2) * EXTRA_BYTES_PER_THREAD).min(MAX_EXTRA_BYTES);
    SHARED_BYTES + threads * THREAD_BYTES + extra_bytes
}

/// The workspace that each thread needs for products in reduced precision.
pub const MIN_REDUCED_WORKSPACE_BYTES: usize = 3 * product::reduced::MIN_REDUCED_BYTES;

/// Asks for the memory some way after each cache line of `bytes`, which are read from start to end.
#[inline(always)]
pub fn prefetch_ahead(bytes: &[u8]) {
    let start = Address::of(bytes).add(isa::PREFETCH_BYTES / 4);
    for line in (0..bytes.len()).step_by(CACHE_LINE) {
        isa::prefetch(start.add(line));
    }
}
