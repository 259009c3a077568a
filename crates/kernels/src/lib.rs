//! The arithmetic: packing, micro-kernels and blocked loops, for every instruction set.
//!
//! [`run`] checks a task's views once and turns them into a [`nest::Nest`] of raw pointers. Every
//! `unsafe` block below it rests on that check: a point of the nest is in bounds for each operand,
//! and two points give the same output element only if they differ in reduced axes alone.
#![allow(unsafe_code, reason = "SIMD and threads that write disjoint parts of one array")]
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused, reason = "some parts serve only its kernels")
)]

mod address;
mod convolve;
mod crew;
mod group;
mod isa;
mod nest;
mod pack;
mod peak;
mod product;
mod split;
mod sweep;
mod table;
mod team;

use einstream_tensor::{Arithmetic, Encoded, Operation, Program, View, ViewMut};

pub use convolve::{Convolution, Filters, MAX_FILTER_LEN, convolution_bytes, convolve};
pub use crew::MIN_WORKSPACE_BYTES;
pub use isa::{InstructionSet, NarrowSupport, keep_turns_apart};
pub use team::Team;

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

/// Runs one task.
///
/// # Panics
/// If the views disagree in shape or leave their memory, or the output overlaps itself.
pub fn run(
    set: InstructionSet,
    operation: &Operation,
    task: Task<'_>,
    resources: Resources<'_>,
) -> Arithmetic {
    let Task { inputs, encodings, mut output, accumulate, last } = task;
    let nest = nest::Nest::new(inputs, encodings, &mut output);
    let crew = crew::Crew::new(set, resources);
    match operation {
        Operation::Sweep { program, reduction } => {
            sweep::run(&nest, &sweep::Sweep { program, reduction: *reduction, accumulate }, crew);
            Arithmetic::Plain
        }
        Operation::Product { left, right, finish, precision, arithmetic, .. } => {
            let finish = finish.as_ref().filter(|_| last);
            product::run(
                &nest,
                &product::Product { left, right, finish, accumulate, precision: *precision },
                crew,
            );
            *arithmetic // SHIM
        }
    }
}

/// Does only the last part of a product: runs `finish` on the complete sums in the task's output.
///
/// # Panics
/// As [`run`] does.
pub fn finish(set: InstructionSet, finish: &Program, mut task: Task<'_>, resources: Resources<'_>) {
    let nest = nest::Nest::new(task.inputs, task.encodings, &mut task.output);
    product::finish_with(&nest, finish, crew::Crew::new(set, resources));
}

/// The workspace beyond which `threads` threads get no faster.
pub fn ideal_workspace_bytes(threads: usize) -> usize {
    (13 << 20) + threads * (3 << 19)
}

/// The workspace that each thread needs for products in reduced precision.
pub const MIN_REDUCED_WORKSPACE_BYTES: usize = 3 * product::reduced::MIN_REDUCED_BYTES;

/// Asks for the memory some way after each cache line of `bytes`, which are read from start to end.
#[inline(always)]
pub fn prefetch_ahead(bytes: &[u8]) {
    let start = address::Address::of(bytes).add(isa::PREFETCH_BYTES / 4);
    (0..bytes.len()).step_by(address::CACHE_LINE).for_each(|line| isa::prefetch(start.add(line)));
}
