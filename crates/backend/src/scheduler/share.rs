//! One product on several members at once.
//!
//! The product is cut along the output's slowest axis, and each member gets as many indices as its
//! [measured cost](ProductCost) says that it can do in the common time. Those measurements are stored,
//! so the cut repeats from run to run. A scheduler that rebalances does the product in *rounds*
//! instead, and corrects each member's cost by its time in the last round.

use einstream_tensor::{Arithmetic, Layout, Operation, Region, Role, View, ViewMut};

use super::allot::{PartTime, allot, indices_per_second};
use super::{MemberRun, Scheduler};
use crate::product_cost::{ProductCost, ProductKind};
use crate::shape::{Matrices, points, sliced};
use crate::{Backend, DeviceKind, Resources, Task, Team, Unavailable, cpu};

/// A device that would take less of a product than this is left out: it could only delay it.
const MIN_SHARE: f64 = 0.04;

/// When rebalancing, a product is cut into rounds of about this many seconds.
const ROUND_SECONDS: f64 = 0.5;

/// A round has at least this many indices, since each moves one factor whole again.
const MIN_ROUND_INDICES: usize = 64;

/// A device gets one in so many of the processor's threads, to pack for it.
const THREADS_PER_PACKING_THREAD: usize = 4;

/// Each member's measured cost for one kind of product.
pub struct CostsByMember {
    kind: ProductKind,
    costs: Vec<ProductCost>,
}

/// A product that is shared among all of a scheduler's members.
pub struct SharedProduct<'a> {
    pub scheduler: &'a Scheduler,
    pub operation: &'a Operation,
    pub matrices: &'a Matrices<'a>,
    /// The axis that is cut. The output's stride along it is positive, and its largest.
    pub axis: usize,
}

/// One member's part of a round.
struct Part<'a> {
    member: usize,
    inputs: Vec<View<'a>>,
    output: ViewMut<'a>,
    threads: usize,
    workspace: &'a mut [u8],
}

impl SharedProduct<'_> {
    /// Runs the whole product. Returns the arithmetic that ran.
    pub fn run(&self, mut task: Task<'_>, mut resources: Resources<'_>) -> Arithmetic {
        let mut arithmetic = Arithmetic::Plain;
        let mut rest = Region::whole(&task.output.layout.shape);
        while rest.shape[self.axis] > 0 && (resources.watch)(0.0) {
            let times = self.part_times(&rest.shape, &mut resources);
            let inputs = &sliced(task.inputs, &rest);
            let rest_of_task = Task { inputs, output: task.output.slice(&rest), ..task };
            if indices_per_second(&times) == 0.0 {
                // No member can take any of it.
                let outcome = cpu::best().run(self.operation, rest_of_task, resources);
                return arithmetic.joined(outcome.arithmetic);
            }

            let round_len = self.round_len(rest.shape[self.axis], &times);
            let counts = allot(&times, round_len);
            for (member, run) in self.run_round(&counts, rest_of_task, resources.reborrow()) {
                arithmetic = arithmetic.joined(run.arithmetic);
                if self.scheduler.rebalances
                    && let Some(time) = times[member]
                {
                    let ratio = run.seconds / time.seconds(counts[member]);
                    self.scheduler.state().account.learn_slowness(member, ratio);
                }
            }
            rest.start[self.axis] += round_len;
            rest.shape[self.axis] -= round_len;
        }
        arithmetic
    }

    /// How many of the `left` indices the next round does.
    fn round_len(&self, left: usize, times: &[Option<PartTime>]) -> usize {
        if !self.scheduler.rebalances {
            return left;
        }
        let rounds = (left as f64 / indices_per_second(times) / ROUND_SECONDS).round() as usize;
        let most_rounds = (left / MIN_ROUND_INDICES).max(1);
        left.div_ceil(rounds.clamp(1, most_rounds))
    }

    /// How many of the processor's `threads` a member gets. Those that compute on the processor share
    /// them; a device gets a few besides.
    fn threads_of(&self, member: usize, threads: usize) -> usize {
        let members = &self.scheduler.members;
        let is_cpu = |backend: &dyn Backend| backend.capabilities().kind == DeviceKind::Cpu;
        let divisor = if is_cpu(members[member]) {
            members.iter().filter(|&&backend| is_cpu(backend)).count()
        } else {
            THREADS_PER_PACKING_THREAD
        };
        (threads / divisor).max(1)
    }

    /// By member: its cost for this kind of product, with the threads and the workspace that it gets.
    fn costs(&self, resources: &mut Resources<'_>) -> Vec<ProductCost> {
        let kind = ProductKind { dtype: self.matrices.dtype, rung: self.matrices.rung() };
        if let Some(known) = self.scheduler.state().costs.iter().find(|known| known.kind == kind) {
            return known.costs.clone();
        }
        let members = &self.scheduler.members;
        let workspace_bytes = resources.workspace.len() / members.len();
        let mut costs = Vec::new();
        for (member, &backend) in members.iter().enumerate() {
            let share = Resources {
                threads: self.threads_of(member, resources.threads),
                team: resources.team,
                workspace: &mut resources.workspace[..workspace_bytes],
                watch: resources.watch,
            };
            costs.push(ProductCost::of(backend, kind, share));
        }
        self.scheduler.state().costs.push(CostsByMember { kind, costs: costs.clone() });
        costs
    }

    /// Why `backend` can take no part, if it cannot.
    fn obstacle(&self, backend: &dyn Backend) -> Option<String> {
        if let Err(Unavailable::Faulty(why) | Unavailable::Absent(why)) = backend.availability() {
            return Some(why);
        }
        let has_arithmetic = cpu::is_built_in(backend)
            || backend
                .capabilities()
                .factor_type(self.matrices.dtype, self.matrices.rung())
                .is_some();
        (!has_arithmetic).then(|| self.matrices.missing_arithmetic())
    }

    /// By member: its time for a part of a box of `shape`, unless it can take no part.
    fn part_times(&self, shape: &[usize], resources: &mut Resources<'_>) -> Vec<Option<PartTime>> {
        let costs = self.costs(resources);
        let extents = self.matrices.extents(shape);
        let left_len = extents.left_len() as f64;
        let right_len = extents.right_len() as f64;
        // The factor that lacks the cut axis goes whole to every member. All else is cut with the axis.
        let uncut_len = if self.matrices.axes(Role::Column).contains(&self.axis) {
            left_len
        } else if self.matrices.axes(Role::Row).contains(&self.axis) {
            right_len
        } else {
            0.0
        };
        let cut_len = left_len + right_len + extents.sums_len() as f64 - uncut_len;
        let points = points(shape);
        let indices = shape[self.axis] as f64;

        let mut times = Vec::new();
        for (member, &backend) in self.scheduler.members.iter().enumerate() {
            if let Some(why) = self.obstacle(backend) {
                self.scheduler.note_fallback(member, Some(why));
                times.push(None);
                continue;
            }
            let slowness = self.scheduler.state().account.slowness(member);
            let min_points = backend.capabilities().min_flops / 2.0;
            times.push(Some(PartTime {
                fixed_seconds: slowness * costs[member].seconds(0.0, uncut_len),
                seconds_per_index: slowness * costs[member].seconds(points, cut_len) / indices,
                min_indices: indices * MIN_SHARE.max(min_points / points),
            }));
        }
        times
    }

    /// Gives each member its count of the first indices of the cut axis, and runs them all at once.
    /// Returns what each member that had a part did.
    fn run_round(
        &self,
        counts: &[usize],
        task: Task<'_>,
        resources: Resources<'_>,
    ) -> Vec<(usize, MemberRun)> {
        let Task { inputs, encodings, output, accumulate, last, .. } = task;
        let Resources { team, threads, workspace, watch } = resources;
        let run_part = |part: Part<'_>, team: &mut Team| {
            let Part { member, inputs, output, threads, workspace } = part;
            let task =
                Task { inputs: &inputs, encodings, output, accumulate, last, is_symmetric: false };
            let resources = Resources { team, threads, workspace, watch };
            (member, self.scheduler.run_on(member, self.operation, task, resources))
        };
        let mut parts = self.cut(counts, inputs, output, threads, workspace).into_iter();
        let first = parts.next().expect("a round has at least one index");
        std::thread::scope(|scope| {
            let spawn = |part| scope.spawn(|| run_part(part, &mut Team::default()));
            let others: Vec<_> = parts.map(spawn).collect();
            // The first part stays on the calling thread, which alone can tell the run's observer.
            let mut runs = vec![run_part(first, team)];
            for thread in others {
                runs.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            runs
        })
    }

    /// Cuts the operands, the threads and the workspace among the members whose count is not zero.
    fn cut<'a>(
        &self,
        counts: &[usize],
        inputs: &[View<'a>],
        output: ViewMut<'a>,
        threads: usize,
        workspace: &'a mut [u8],
    ) -> Vec<Part<'a>> {
        let working: Vec<usize> = (0..counts.len()).filter(|&member| counts[member] > 0).collect();
        let workspaces = workspace.chunks_exact_mut(workspace.len() / working.len());
        let ViewMut { bytes: mut unclaimed, layout: whole } = output;
        // The bytes of the output that earlier parts have, and `unclaimed` begins after.
        let mut claimed_bytes = 0;
        let mut region = Region::whole(&whole.shape);
        let mut parts = Vec::new();
        for (&member, workspace) in working.iter().zip(workspaces) {
            region.shape[self.axis] = counts[member];
            let layout = whole.slice(&region);
            let end = layout.offset.wrapping_add_signed(layout.reach().unwrap_or_default().end);
            let bytes = unclaimed
                .split_off_mut(..end - claimed_bytes)
                .expect("the output is in its memory");
            let layout = Layout { offset: layout.offset - claimed_bytes, ..layout };
            parts.push(Part {
                member,
                inputs: sliced(inputs, &region),
                output: ViewMut { bytes, layout },
                threads: if working.len() == 1 {
                    threads
                } else {
                    self.threads_of(member, threads)
                },
                workspace,
            });
            region.start[self.axis] += counts[member];
            claimed_bytes = end;
        }
        parts
    }
}
