//! Places each of a job's tasks on its back ends, the scheduler's *members*.
//!
//! | The task | Runs on |
//! |---|---|
//! | A sweep, or a product without rows, columns or depth | The built-in member, or else the best built-in kernels |
//! | A large product, if there are several members | All of them at once ([`share`]) |
//! | Any other product | The built-in member, or else the first, if the product is worth sending to it |
//!
//! [`account`] keeps what each member did, and [`machine`] describes them to the planner.

mod account;
mod allot;
mod machine;
mod share;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use einstream_tensor::{Arithmetic, Layout, Operation};

use crate::shape::{Matrices, points};
use crate::{
    Backend, Convolution, Fallback, Gauge, InstructionSet, Layer, Resources, Task, cpu, fell_back,
};
use account::Account;
pub use account::DeviceUse;
use share::{CostsByMember, SharedProduct};

/// A product is shared only if it has this many multiply-adds: each round starts threads.
const MIN_SHARED_POINTS: f64 = 4e6;

/// A product is shared only if each member can have this much of the workspace.
const MIN_MEMBER_WORKSPACE_BYTES: usize = 256 << 10;

/// The back ends of one job, and what they have done.
pub struct Scheduler {
    members: Vec<&'static dyn Backend>,
    /// Whether shares follow the members' speeds during a run. Results then vary in rounding.
    rebalances: bool,
    /// Never held while a member works.
    state: Mutex<State>,
}

struct State {
    account: Account,
    /// For each arithmetic that a shared product has used.
    costs: Vec<CostsByMember>,
}

/// What a member did with a product, or with its part of one.
#[derive(Clone, Copy)]
struct MemberRun {
    arithmetic: Arithmetic,
    seconds: f64,
}

impl Scheduler {
    /// `fallbacks` are the warnings about back ends that were asked for, and are not among `members`.
    pub(crate) fn new(
        members: Vec<&'static dyn Backend>,
        fallbacks: Vec<String>,
        rebalances: bool,
    ) -> Self {
        let state = State { account: Account::new(members.len(), fallbacks), costs: Vec::new() };
        Self { members, rebalances, state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The back ends.
    pub fn members(&self) -> &[&'static dyn Backend] {
        &self.members
    }

    /// Their names, with commas between.
    pub fn name(&self) -> String {
        let names: Vec<&str> = self.members.iter().map(|member| member.name()).collect();
        names.join(",")
    }

    /// What each member has done since this was last asked, and the warnings of all fall-backs so far.
    pub fn take_account(&self) -> (Vec<DeviceUse>, Vec<String>) {
        let account = &mut self.state().account;
        (account.take_uses(&self.members), account.fallbacks().to_vec())
    }

    /// Runs one task. Returns the arithmetic that really ran, which is not the planned one if a
    /// member lacks that or had no room for it.
    pub fn run(
        &self,
        operation: &Operation,
        task: Task<'_>,
        resources: Resources<'_>,
    ) -> Arithmetic {
        let built_in = self.members.iter().position(|&member| cpu::is_built_in(member));
        let Some(matrices) = Matrices::of(operation, &task) else {
            let backend = match built_in {
                Some(member) => self.members[member],
                None => cpu::best(),
            };
            return backend.run(operation, task, resources).arithmetic;
        };

        let start = Instant::now();
        let points = points(&task.output.layout.shape);
        let lone_member = built_in.unwrap_or(0);
        let arithmetic = if let Some(axis) = self.axis_to_share(&task.output.layout, &resources) {
            let product = SharedProduct { scheduler: self, operation, matrices: &matrices, axis };
            product.run(task, resources)
        } else if 2.0 * points >= self.members[lone_member].capabilities().min_flops {
            self.run_on(lone_member, operation, task, resources).arithmetic
        } else {
            cpu::best().run(operation, task, resources).arithmetic
        };
        self.state().account.add_product(points, start.elapsed().as_secs_f64());
        arithmetic
    }

    /// [`Self::run`], in which the built-in kernels have `gauges` measure the task's operands.
    /// See [`einstream_kernels::run_gauged`].
    pub fn run_gauged(
        &self,
        operation: &Operation,
        task: Task<'_>,
        gauges: &[Option<&Gauge>],
        resources: Resources<'_>,
    ) -> Arithmetic {
        let is_product = matches!(operation, Operation::Product { .. });
        if is_product && self.instruction_set().is_none() {
            return self.run(operation, task, resources);
        }
        let member = self.members.iter().find_map(|&member| cpu::as_built_in(member));
        let set = member.unwrap_or(cpu::best()).instruction_set;
        let start = Instant::now();
        let points = points(&task.output.layout.shape);
        let arithmetic = einstream_kernels::run_gauged(set, operation, task, gauges, resources);
        if is_product {
            let seconds = start.elapsed().as_secs_f64();
            let account = &mut self.state().account;
            account.add_member_work(0, points, seconds);
            account.add_product(points, seconds);
        }
        arithmetic
    }

    /// The axis along which to cut a product into `output`, if it is to be shared. That is the output's
    /// slowest, so that the members' parts are separate pieces of memory.
    fn axis_to_share(&self, output: &Layout, resources: &Resources<'_>) -> Option<usize> {
        let is_worth_sharing = self.members.len() > 1
            && points(&output.shape) >= MIN_SHARED_POINTS
            && resources.workspace.len() >= self.members.len() * MIN_MEMBER_WORKSPACE_BYTES;
        if !is_worth_sharing {
            return None;
        }
        let moves = |&axis: &usize| output.shape[axis] > 1 && output.strides[axis] != 0;
        let slowest = output.order().into_iter().find(moves)?;
        (output.strides[slowest] > 0).then_some(slowest)
    }

    /// Runs a product on one member, and enters it in the account.
    fn run_on(
        &self,
        member: usize,
        operation: &Operation,
        task: Task<'_>,
        resources: Resources<'_>,
    ) -> MemberRun {
        let start = Instant::now();
        let points = points(&task.output.layout.shape);
        let outcome = self.members[member].run(operation, task, resources);
        self.note_fallback(member, outcome.fallback);
        let seconds = start.elapsed().as_secs_f64();
        self.state().account.add_member_work(member, points, seconds);
        MemberRun { arithmetic: outcome.arithmetic, seconds }
    }

    fn note_fallback(&self, member: usize, fallback: Fallback) {
        if let Some(why) = fallback {
            let warning = fell_back(self.members[member], &why);
            self.state().account.add_fallback(warning);
        }
    }

    /// Computes a lone layer, if the only member is built in. See [`einstream_kernels::multiply_layer`].
    pub fn multiply_layer(
        &self,
        layer: &Layer<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) -> bool {
        self.instruction_set()
            .is_some_and(|set| einstream_kernels::multiply_layer(set, layer, output, resources))
    }

    /// The kernels of its only member, if that is built in.
    pub fn instruction_set(&self) -> Option<InstructionSet> {
        let [member] = self.members[..] else { return None };
        Some(cpu::as_built_in(member)?.instruction_set)
    }

    /// The first member that has a convolution. If none has, the first falls back.
    fn convolving_member(&self) -> usize {
        self.members.iter().position(|member| member.capabilities().int8_convolution).unwrap_or(0)
    }

    /// The most that [`convolve`](Self::convolve) allocates on `threads` threads, besides its workspace.
    pub fn convolution_bytes(&self, convolution: &Convolution<'_>, threads: usize) -> usize {
        self.members[self.convolving_member()].convolution_bytes(convolution, threads)
    }

    /// Computes a convolution on the first member that can.
    pub fn convolve(
        &self,
        convolution: &Convolution<'_>,
        output: &mut [f32],
        resources: Resources<'_>,
    ) {
        let member = self.convolving_member();
        let fallback = self.members[member].convolve(convolution, output, resources);
        self.note_fallback(member, fallback);
    }
}
