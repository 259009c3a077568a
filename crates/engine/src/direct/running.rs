//! Whether work may run directly, and on which threads and workspace.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use einstream_backend::{
    Factor, InstructionSet, Pair, Resources, Team, ideal_workspace_bytes, multiply_pair,
};
use einstream_plan::UNCHARGED_PLANNING_BYTES;
use einstream_runtime::{PULSE, Pass};
use einstream_tensor::{DType, Error, MAX_RANK, Result, View};

use super::{Chain, PairLoops};
use crate::config;
use crate::options::Options;
use crate::session::Session;

/// Up to this many operands, the planner may find more than an order: a Gram matrix, equal parts, or sweeps to
/// fuse. It therefore gets their work if that has more multiply-adds than this, or more bytes.
const MAX_PLANNED_OPERANDS: usize = 10;
const MAX_POINTS: f64 = 2e9;
const MAX_RESULT_BYTES: usize = 32 << 20;
const MAX_ARENA_BYTES: usize = 8 << 20;

/// What a chain and the search for its order take for each operand. It is charged as a graph is.
const OPERAND_BYTES: usize = 3 << 9;

/// Work of at most this many multiply-adds is over before a second thread could help.
const MAX_INSTANT_POINTS: f64 = 3e5;

/// Among many items, one of at most this many goes to one thread.
const MAX_ITEM_POINTS: f64 = 2e7;

/// A thread takes items of at least this many multiply-adds at a time. Each counts some more for its start.
const TURN_POINTS: f64 = 4e5;
const START_POINTS: f64 = 1e4;

/// Each thread keeps a workspace of this size for work that it does alone. Half of it may be an arena.
const OWN_WORKSPACE_BYTES: usize = 256 << 10;

thread_local! {
    static OWN: RefCell<(Team, Vec<u8>)> = RefCell::new((Team::default(), vec![0; OWN_WORKSPACE_BYTES + 64]));
}

/// What is to be computed. The operands are all of one type.
#[allow(clippy::large_enum_variant, reason = "a box would cost a tenth of a tiny call")]
pub enum Work<'a> {
    /// Two operands, and their loops.
    Pair(PairLoops, [Factor<'a>; 2], DType),
    /// A chain, and operands that it [takes](Chain::takes).
    Chain(&'a Chain, &'a [View<'a>]),
}

impl<'a> Work<'a> {
    /// The product of `operands`, whose layouts gave `loops`.
    pub fn pair(loops: PairLoops, operands: [&View<'a>; 2]) -> Self {
        let factors = operands.map(|view| Factor { bytes: view.bytes, offset: view.layout.offset });
        Self::Pair(loops, factors, operands[0].layout.dtype)
    }

    /// The result's shape.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Pair(pair, ..) => &pair.shape,
            Self::Chain(chain, ..) => chain.shape(),
        }
    }

    /// The result's type.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Pair(.., dtype) => *dtype,
            Self::Chain(chain, ..) => chain.dtype,
        }
    }

    /// The result's size.
    pub fn result_bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().size()
    }

    fn points(&self) -> f64 {
        match self {
            Self::Pair(pair, ..) => pair.points,
            Self::Chain(chain, ..) => chain.points,
        }
    }

    fn arena_bytes(&self, threads: usize) -> usize {
        if let Self::Chain(chain, _) = self { chain.arena_bytes(threads) } else { 0 }
    }

    fn fits_one_thread(&self, max_points: f64) -> bool {
        self.points() <= max_points && self.arena_bytes(1) <= OWN_WORKSPACE_BYTES / 2
    }

    /// Whether it takes only microseconds.
    pub fn is_instant(&self) -> bool {
        self.fits_one_thread(MAX_INSTANT_POINTS)
    }

    fn run(
        &self,
        set: InstructionSet,
        output: &mut [u8],
        arenas: &mut [u8],
        resources: Resources<'_>,
    ) {
        match *self {
            Self::Pair(ref pair, factors, dtype) => {
                multiply_pair(set, &Pair { dtype, loops: &pair.loops, factors }, output, resources);
            }
            Self::Chain(chain, operands) => chain.run(set, operands, output, arenas, resources),
        }
    }

    fn run_alone(&self, output: &mut [u8]) {
        OWN.with_borrow_mut(|(team, memory)| {
            let skip = memory.as_ptr().align_offset(64);
            let (arenas, workspace) =
                memory[skip..skip + OWN_WORKSPACE_BYTES].split_at_mut(self.arena_bytes(1));
            let resources = Resources { team, threads: 1, workspace, watch: &|_| true };
            self.run(InstructionSet::available()[0], output, arenas, resources);
        });
    }
}

/// Hears the share of some work that is done, now and then, on the thread that began it.
pub type Progress<'a> = &'a (dyn Fn(f64) -> ControlFlow<()> + Sync);

/// The limits that direct work keeps to.
#[derive(Clone, Copy)]
pub struct Direct {
    /// What the results may take.
    spare_bytes: usize,
    threads: usize,
}

impl Direct {
    /// Under the configuration, or with a budget and threads of its own. `None` if every job needs a plan: to
    /// meet a tolerance, to use a chosen back end or precision, or to fit a tight budget.
    pub fn new(memory: Option<usize>, threads: Option<usize>) -> Result<Option<Self>> {
        let config = config::current()?;
        let Options { backend, precision, rtol, atol, .. } = &config.defaults;
        let threads = threads.unwrap_or(config.threads());
        let is_plain = backend.is_none() && precision.is_none() && rtol.is_none() && atol.is_none();
        if !is_plain || !(1..=config::MAX_THREADS).contains(&threads) {
            return Ok(None);
        }
        let held_bytes = ideal_workspace_bytes(threads) + threads * OWN_WORKSPACE_BYTES;
        let spare_bytes = memory.unwrap_or(config.memory()).checked_sub(held_bytes);
        Ok(spare_bytes.map(|spare_bytes| Self { spare_bytes, threads }))
    }

    /// Whether operands of this type can run directly.
    pub fn has_kernels_for(dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::F64 | DType::C64 | DType::C128)
    }

    /// Whether `work` is better off with no plan, and fits. If so, its result counts against the budget from now on.
    pub fn admits(&mut self, work: &Work<'_>) -> bool {
        let arena_bytes = work.arena_bytes(self.threads);
        let operands = if let Work::Chain(chain, _) = work { chain.operand_count() } else { 2 };
        let is_network = operands > MAX_PLANNED_OPERANDS;
        let chain_bytes = (operands * OPERAND_BYTES).saturating_sub(UNCHARGED_PLANNING_BYTES);
        let is_small = work.points() <= MAX_POINTS
            && work.result_bytes() <= MAX_RESULT_BYTES
            && arena_bytes <= MAX_ARENA_BYTES;
        let is_admitted = (is_network || is_small)
            && work.shape().len() <= MAX_RANK
            && work.result_bytes() + arena_bytes + chain_bytes <= self.spare_bytes;
        if is_admitted {
            self.spare_bytes -= work.result_bytes();
        }
        is_admitted
    }

    /// Computes `work` into `output`. Returns false if it needs a plan after all.
    pub fn run(&self, work: &Work<'_>, output: &mut [u8], progress: Progress<'_>) -> Result<bool> {
        if work.is_instant() {
            work.run_alone(output);
            return Ok(true);
        }
        // A plugin may be the fastest back end for such work.
        let session = Session::new(Options { threads: Some(self.threads), ..Options::default() })?;
        let Some(set) = session.scheduler(work.dtype())?.instruction_set() else {
            return Ok(false);
        };

        let owner = std::thread::current().id();
        let start = Instant::now();
        let done_points = AtomicU64::new(0);
        let pulses = AtomicU64::new(0);
        let is_stopped = AtomicBool::new(false);
        let watch = |points: f64| {
            let done = done_points.fetch_add(points as u64, Relaxed);
            if std::thread::current().id() == owner {
                let pulse = start.elapsed().div_duration_f64(PULSE) as u64;
                if pulses.swap(pulse, Relaxed) < pulse
                    && progress((done as f64 / work.points()).min(1.0)).is_break()
                {
                    is_stopped.store(true, Relaxed);
                }
            }
            !is_stopped.load(Relaxed)
        };
        let workspace_bytes = ideal_workspace_bytes(self.threads);
        let arena_bytes = work.arena_bytes(self.threads);
        // A pool with no room to spare would free the workspace that the last call has left.
        let pass = Pass::new(workspace_bytes + arena_bytes.max(self.spare_bytes), self.threads);
        // The workspace is kept between calls, so arenas in it need no fresh pages.
        let is_apart = arena_bytes > MAX_ARENA_BYTES;
        let mut apart =
            is_apart.then(|| pass.pool().take(arena_bytes, "results between steps")).transpose()?;
        pass.lend(workspace_bytes, |mut resources| {
            let arenas = match &mut apart {
                Some(buffer) => buffer,
                None => resources.workspace.split_off_mut(..arena_bytes).unwrap_or_default(),
            };
            work.run(set, output, arenas, Resources { watch: &watch, ..resources });
        })?;
        if is_stopped.into_inner() { Err(Error::stopped()) } else { Ok(true) }
    }

    /// Computes each item's work into its output: the small ones side by side, and the others in turn. Sets each
    /// item's flag to what [`run`](Self::run) would return.
    pub fn run_all(
        &self,
        items: &mut [(Work<'_>, &mut [u8], bool)],
        progress: Progress<'_>,
    ) -> Result<()> {
        let total_points: f64 = items.iter().map(|(work, ..)| work.points() + START_POINTS).sum();
        // One that would keep its thread busy long after the others have finished is shared too.
        let max_points =
            (total_points / (2 * self.threads) as f64).clamp(MAX_INSTANT_POINTS, MAX_ITEM_POINTS);
        let mut turns = vec![Vec::new()];
        let mut points = 0.0;
        for item in items {
            let (work, output, is_done) = item;
            if !work.fits_one_thread(max_points) {
                *is_done = self.run(work, output, progress)?;
                continue;
            }
            if points >= TURN_POINTS {
                turns.push(Vec::new());
                points = 0.0;
            }
            points += work.points() + START_POINTS;
            let last = turns.len() - 1;
            turns[last].push(item);
        }
        Pass::new(0, self.threads).for_each(turns.into_iter(), |turn| {
            for (work, output, is_done) in turn {
                work.run_alone(output);
                *is_done = true;
            }
        });
        Ok(())
    }
}
