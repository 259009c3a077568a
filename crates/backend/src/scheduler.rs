//! Places a job's tasks on its back ends. With several, each product is cut along the result's
//! slowest axis, so that by their measured rates they all end together.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use einstream_tensor::{DType, Layout, Operation, Precision, Region, ViewMut};
use serde::{Deserialize, Serialize};

use crate::rates::Rates;
use crate::registry::fell_back;
use crate::shape::{BATCH, COLUMNS, DEPTH, Matrices, ROWS, points, sliced};
use crate::{Backend, Convolution, DeviceKind, Fallback, Resources, Task, Team, cpu};

/// A device that would take less of a product than this is left out: it could only delay it.
const MIN_SHARE: f64 = 0.04;

/// A product is shared only if it has this many multiply-adds, and each device this much workspace.
const MIN_SHARED: (f64, usize) = (4e6, 256 << 10);

/// When rebalancing, a product is cut into rounds of about this many seconds.
const ROUND_SECONDS: f64 = 0.5;

/// What one back end did in a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceUse {
    /// Its name.
    pub name: String,
    /// Its sort of hardware.
    pub kind: DeviceKind,
    /// The share of the products' arithmetic that it was given.
    pub share: f64,
    /// The time that it was at work.
    pub seconds: f64,
    /// That time over the time that the products took.
    pub efficiency: f64,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    points: f64,
    seconds: f64,
    /// The logarithm of how much longer than predicted it has lately taken.
    slowness: f64,
}

type Arithmetic = (DType, Option<Precision>);

#[derive(Default)]
struct State {
    /// By member.
    tallies: Vec<Tally>,
    /// Of all products together.
    total: Tally,
    fallbacks: Vec<String>,
    /// By arithmetic, then by member.
    rates: Vec<(Arithmetic, Vec<Rates>)>,
}

/// The back ends of one job, and what they have done.
pub struct Scheduler {
    members: Vec<&'static dyn Backend>,
    rebalance: bool,
    state: Mutex<State>,
}

/// A member's time for a product, by the number of indices that it takes of the cut axis.
#[derive(Clone, Copy)]
struct Line {
    fixed: f64,
    each: f64,
    /// The fewest indices that are worth giving it.
    least: f64,
}

/// How many of `count` indices each line takes, so that the last ends earliest.
fn allot(lines: &[Option<Line>], count: usize) -> Vec<usize> {
    let mut lines = lines.to_vec();
    loop {
        let sum = |of: fn(&Line) -> f64| lines.iter().flatten().map(of).sum::<f64>();
        let end = (count as f64 + sum(|line| line.fixed / line.each)) / sum(|line| 1.0 / line.each);
        let taken = |line: &Option<Line>| line.map_or(0.0, |line| (end - line.fixed) / line.each);
        let by_size = |a: &usize, b: &usize| taken(&lines[*a]).total_cmp(&taken(&lines[*b]));
        let largest = (0..lines.len()).max_by(by_size).unwrap_or(0);
        let is_idle = |at: &usize| {
            *at != largest && lines[*at].is_some_and(|line| taken(&lines[*at]) < line.least)
        };
        let Some(idle) = (0..lines.len()).filter(is_idle).min_by(by_size) else {
            let mut counts: Vec<usize> = lines.iter().map(|line| taken(line) as usize).collect();
            counts[largest] = 0;
            counts[largest] = count - counts.iter().sum::<usize>();
            return counts;
        };
        lines[idle] = None;
    }
}

impl Scheduler {
    pub(crate) fn new(
        members: Vec<&'static dyn Backend>,
        fallbacks: Vec<String>,
        rebalance: bool,
    ) -> Self {
        let state =
            State { tallies: vec![Tally::default(); members.len()], fallbacks, ..State::default() };
        Self { members, rebalance, state: Mutex::new(state) }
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
        self.members.iter().map(|member| member.name()).collect::<Vec<_>>().join(",")
    }

    /// What each member has done since this was last asked, and the fallbacks so far.
    pub fn take_account(&self) -> (Vec<DeviceUse>, Vec<String>) {
        let State { tallies, total, fallbacks, .. } = &mut *self.state();
        let (total, part) =
            (std::mem::take(total), |own: f64, all: f64| if all > 0.0 { own / all } else { 0.0 });
        let uses = self.members.iter().zip(tallies).map(|(member, tally)| {
            let Tally { points, seconds, .. } = std::mem::take(tally);
            let (name, kind) = (member.name().into(), member.capabilities().kind);
            DeviceUse {
                name,
                kind,
                share: part(points, total.points),
                seconds,
                efficiency: part(seconds, total.seconds),
            }
        });
        (uses.collect(), fallbacks.clone())
    }

    fn note(&self, member: usize, fallback: Fallback) {
        if let Some(warning) = fallback.map(|why| fell_back(self.members[member], &why)) {
            let fallbacks = &mut self.state().fallbacks;
            fallbacks.extend((!fallbacks.contains(&warning)).then_some(warning));
        }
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
    pub fn convolve(&self, job: &Convolution<'_>, output: &mut [f32], resources: Resources<'_>) {
        let member = self.convolving_member();
        self.note(member, self.members[member].convolve(job, output, resources));
    }

    /// Runs one task.
    pub fn run(&self, operation: &Operation, task: Task<'_>, resources: Resources<'_>) {
        let built_in = self.members.iter().position(|&member| cpu::is_built_in(member));
        let (start, points) = (Instant::now(), points(&task.output.layout.shape));
        let Some(matrices) = Matrices::of(operation, &task) else {
            built_in
                .map_or(cpu::best() as _, |member| self.members[member])
                .run(operation, task, resources);
            return;
        };
        let is_worth =
            |member: &usize| 2.0 * points >= self.members[*member].capabilities().min_flops;
        let output = &task.output.layout;
        let slowest = output
            .order()
            .into_iter()
            .find(|&axis| output.shape[axis] > 1 && output.strides[axis] != 0);
        let can_share = self.members.len() > 1
            && points >= MIN_SHARED.0
            && resources.workspace.len() >= self.members.len() * MIN_SHARED.1;
        match (
            slowest.filter(|&axis| can_share && output.strides[axis] > 0),
            built_in.or(Some(0)).filter(is_worth),
        ) {
            (Some(axis), _) => self.share((operation, &matrices, axis), task, resources),
            (None, Some(member)) => _ = self.run_on(member, operation, task, resources),
            (None, None) => _ = cpu::best().run(operation, task, resources),
        }
        let total = &mut self.state().total;
        (total.points, total.seconds) =
            (total.points + points, total.seconds + start.elapsed().as_secs_f64());
    }

    /// Returns the seconds that it took.
    fn run_on(
        &self,
        member: usize,
        operation: &Operation,
        task: Task<'_>,
        resources: Resources<'_>,
    ) -> f64 {
        let (start, points) = (Instant::now(), points(&task.output.layout.shape));
        self.note(member, self.members[member].run(operation, task, resources));
        let (tally, seconds) = (&mut self.state().tallies[member], start.elapsed().as_secs_f64());
        (tally.points, tally.seconds) = (tally.points + points, tally.seconds + seconds);
        seconds
    }

    /// The host's threads for a member. Those that compute on the processor share them; a device
    /// gets a few besides, to pack for it.
    fn threads_of(&self, member: usize, threads: usize) -> usize {
        let is_cpu = |member: &&dyn Backend| member.capabilities().kind == DeviceKind::Cpu;
        let sharers = if is_cpu(&self.members[member]) {
            self.members.iter().copied().filter(is_cpu).count()
        } else {
            4
        };
        (threads / sharers).max(1)
    }

    /// By member: its time for a part of the product, unless it cannot do one.
    fn lines(
        &self,
        matrices: &Matrices<'_>,
        shape: &[usize],
        axis: usize,
        resources: &mut Resources<'_>,
    ) -> Vec<Option<Line>> {
        let (arithmetic, bytes) =
            ((matrices.dtype, matrices.precision), resources.workspace.len() / self.members.len());
        let known =
            self.state().rates.iter().find(|own| own.0 == arithmetic).map(|own| own.1.clone());
        let rates = known.unwrap_or_else(|| {
            let of_member = |(at, &member): (usize, &&dyn Backend)| {
                let (threads, workspace) =
                    (self.threads_of(at, resources.threads), &mut resources.workspace[..bytes]);
                Rates::of(
                    member,
                    arithmetic,
                    Resources { team: resources.team, threads, workspace, watch: resources.watch },
                )
            };
            let rates: Vec<Rates> = self.members.iter().enumerate().map(of_member).collect();
            self.state().rates.push((arithmetic, rates.clone()));
            rates
        });
        let (extents, count) =
            (matrices.extents(shape).map(|extent| extent as f64), shape[axis] as f64);
        let lens = [[ROWS, DEPTH], [COLUMNS, DEPTH], [ROWS, COLUMNS]]
            .map(|[x, y]| extents[BATCH] * extents[x] * extents[y]);
        // The factor that lacks the axis goes whole to every device.
        let whole = [(COLUMNS, 0), (ROWS, 1)]
            .into_iter()
            .find(|own| matrices.groups[own.0].contains(&axis))
            .map_or(0.0, |own| lens[own.1]);
        let line = |(at, member): (usize, &&dyn Backend)| {
            let capabilities = member.capabilities();
            let why = match member.availability() {
                Err(crate::Unavailable::Faulty(why) | crate::Unavailable::Absent(why)) => why,
                Ok(())
                    if !cpu::is_built_in(*member)
                        && capabilities
                            .factor_type(matrices.dtype, matrices.precision)
                            .is_none() =>
                {
                    matrices.lack()
                }
                Ok(()) => {
                    let slowness = self.state().tallies[at].slowness.exp();
                    return Some(Line {
                        fixed: slowness * rates[at].seconds(0.0, whole),
                        each: slowness
                            * rates[at].seconds(points(shape), lens.iter().sum::<f64>() - whole)
                            / count,
                        least: count * MIN_SHARE.max(capabilities.min_flops / 2.0 / points(shape)),
                    });
                }
            };
            self.note(at, Some(why));
            None
        };
        self.members.iter().enumerate().map(line).collect()
    }

    /// Runs a product on all members at once, cut along `axis`.
    fn share(
        &self,
        (operation, matrices, axis): (&Operation, &Matrices<'_>, usize),
        mut task: Task<'_>,
        mut resources: Resources<'_>,
    ) {
        let mut rest = Region::whole(&task.output.layout.shape);
        while rest.shape[axis] > 0 && (resources.watch)(0.0) {
            let lines = self.lines(matrices, &rest.shape, axis, &mut resources);
            let per_second: f64 = lines.iter().flatten().map(|line| 1.0 / line.each).sum();
            let (inputs, output) = (&sliced(task.inputs, &rest), task.output.slice(&rest));
            let rest_of_task = Task { inputs, output, ..task };
            if per_second == 0.0 {
                cpu::best().run(operation, rest_of_task, resources);
                return;
            }
            let rounds = if self.rebalance {
                (rest.shape[axis] as f64 / per_second / ROUND_SECONDS).round() as usize
            } else {
                1
            };
            let count = rest.shape[axis].div_ceil(rounds.clamp(1, (rest.shape[axis] / 64).max(1)));
            let counts = allot(&lines, count);
            let seconds =
                self.run_round((operation, axis, &counts), rest_of_task, resources.reborrow());
            for (at, line) in
                lines.iter().enumerate().filter(|(at, _)| self.rebalance && counts[*at] > 0)
            {
                let predicted =
                    line.map_or(seconds[at], |line| line.fixed + line.each * counts[at] as f64);
                self.state().tallies[at].slowness += 0.6 * (seconds[at] / predicted).ln();
            }
            (rest.start[axis], rest.shape[axis]) =
                (rest.start[axis] + count, rest.shape[axis] - count);
        }
    }

    /// Gives each member its count of the first indices of `axis`. Returns the time of each.
    fn run_round(
        &self,
        (operation, axis, counts): (&Operation, usize, &[usize]),
        task: Task<'_>,
        resources: Resources<'_>,
    ) -> Vec<f64> {
        let Task { inputs, encodings, output: ViewMut { mut bytes, layout }, accumulate, last } =
            task;
        let Resources { team, threads, workspace, watch } = resources;
        let working = counts.iter().filter(|&&count| count > 0).count();
        let mut workspaces = workspace.chunks_exact_mut(workspace.len() / working);
        let (mut region, mut passed, mut parts) = (Region::whole(&layout.shape), 0, Vec::new());
        for (member, &count) in counts.iter().enumerate().filter(|own| *own.1 > 0) {
            region.shape[axis] = count;
            // Parts along the slowest axis lie apart in memory.
            let (part, inputs) = (layout.slice(&region), sliced(inputs, &region));
            let end = part.offset.wrapping_add_signed(part.reach().unwrap_or_default().end);
            let own = bytes.split_off_mut(..end - passed).expect("the output is in its memory");
            let output =
                ViewMut { bytes: own, layout: Layout { offset: part.offset - passed, ..part } };
            let workspace = workspaces.next().expect("each has a part of the workspace");
            let threads = if working == 1 { threads } else { self.threads_of(member, threads) };
            parts.push(move |team: &mut Team| {
                let task = Task { inputs: &inputs, encodings, output, accumulate, last };
                (
                    member,
                    self.run_on(
                        member,
                        operation,
                        task,
                        Resources { team, threads, workspace, watch },
                    ),
                )
            });
            (region.start[axis], passed) = (region.end(axis), end);
        }
        let (mut seconds, mut parts) = (vec![0.0; counts.len()], parts.into_iter());
        std::thread::scope(|scope| {
            let first = parts.next();
            let others: Vec<_> =
                parts.map(|part| scope.spawn(|| part(&mut Team::default()))).collect();
            let first = first.map(|part| part(team));
            let others = others.into_iter().map(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            first.into_iter().chain(others).for_each(|(member, own)| seconds[member] = own);
        });
        seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(fixed: f64, each: f64) -> Option<Line> {
        Some(Line { fixed, each, least: 40.0 })
    }

    #[test]
    fn devices_end_together() {
        assert_eq!(allot(&[line(0.0, 1.0), line(0.0, 3.0), None], 1000), [750, 250, 0]);
        assert_eq!(allot(&[line(0.0, 1.0), line(200.0, 1.0)], 1000), [600, 400]);
    }

    #[test]
    fn a_device_that_adds_little_gets_nothing() {
        assert_eq!(allot(&[line(0.0, 100.0), line(0.0, 1.0)], 1000), [0, 1000]);
        assert_eq!(allot(&[line(0.0, 1.0), line(5000.0, 0.01)], 1000), [1000, 0]);
        assert_eq!(allot(&[line(0.0, 1.0), line(0.0, 1.0)], 1).iter().sum::<usize>(), 1);
    }
}
