//! One stream of what happened. Progress bars and reports are made from it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use einstream_plan::{Plan, Stage, Term};
use einstream_tensor::{Arithmetic, Error, Result};

use crate::timeline::Timeline;

/// The time between two progress events, and so how soon a request to stop is heard.
pub const PULSE: Duration = Duration::from_millis(40);

/// Something that happened in a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// This share of the work is done. Comes many times a second, also when nothing has moved.
    Progress(f64),
    /// This many bytes were read from files.
    Read(u64),
    /// This many bytes were written to files.
    Wrote(u64),
    /// A task was run.
    Computed {
        /// Its place among the plan's steps.
        step: usize,
        /// Its flops.
        flops: f64,
        /// The arithmetic that really ran, which is not always the planned one.
        arithmetic: Arithmetic,
        /// Its time.
        seconds: f64,
    },
    /// The compute threads waited this many seconds for a read or a write.
    Waited(f64),
    /// This many products of tiles were left out, because one of them is zero.
    Skipped(u64),
    /// This many units of an earlier run are taken over.
    Reused(u64),
    /// The run is over, and held at most this many bytes.
    PeakMemory(usize),
}

/// Hears events, and can stop the run.
pub type Observer<'a> = &'a mut (dyn FnMut(Event) -> ControlFlow<()> + Send);

/// How much each point of a step's nest counts toward progress: its flops, but at least 1, so that a
/// copy advances too.
pub fn work_per_point(step: &Term) -> f64 {
    step.flops_per_point().max(1.0)
}

/// All the work in a stage, repeats included.
pub fn work_of(stage: &Stage) -> f64 {
    let mut work = 0.0;
    for (term, placement) in stage.terms.iter().zip(&stage.placements) {
        if term.as_step().is_some() {
            let points: f64 =
                term.nest_labels().map(|&label| stage.extents[label] as f64).product();
            work += points * placement.passes * work_per_point(term);
        }
    }
    work
}

/// A run's link to its observer. Any thread may count work, but only the calling thread tells the
/// observer, which may be a Python function that must see signals.
pub struct Events<'a> {
    /// Only the calling thread takes this lock. It is there so that all threads can share `Events`.
    listener: Mutex<Listener<'a>>,
    caller: ThreadId,
    total_work: f64,
    /// The bits of an `f64`.
    work_done: AtomicU64,
    is_stopped: AtomicBool,
    pub timeline: Option<&'a Timeline>,
}

struct Listener<'a> {
    observer: Observer<'a>,
    last_progress: Instant,
}

impl<'a> Events<'a> {
    pub fn new(plan: &Plan, observer: Observer<'a>, timeline: Option<&'a Timeline>) -> Self {
        Self {
            listener: Mutex::new(Listener { observer, last_progress: Instant::now() }),
            caller: thread::current().id(),
            total_work: plan.stages.iter().map(work_of).sum(),
            work_done: AtomicU64::new(0),
            is_stopped: AtomicBool::new(false),
            timeline,
        }
    }

    fn listener(&self) -> MutexGuard<'_, Listener<'a>> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the observer, and fails if it has asked to stop. Only the calling thread may.
    pub fn emit(&self, event: Event) -> Result<()> {
        if (self.listener().observer)(event).is_break() {
            self.is_stopped.store(true, Relaxed);
        }
        self.check()
    }

    /// An error if the observer has asked to stop.
    pub fn check(&self) -> Result<()> {
        if self.is_stopped.load(Relaxed) { Err(Error::stopped()) } else { Ok(()) }
    }

    /// Counts `work` as done, from any thread, and tells the observer when that is due. Returns
    /// whether to go on.
    pub fn advance(&self, work: f64) -> bool {
        let add = |bits| Some((f64::from_bits(bits) + work).to_bits());
        let before = self.work_done.fetch_update(Relaxed, Relaxed, add).map_or(0.0, f64::from_bits);
        if thread::current().id() == self.caller && self.claim_pulse() {
            let share = ((before + work) / self.total_work).min(1.0);
            // A request to stop is in `is_stopped` afterwards.
            _ = self.emit(Event::Progress(share));
        }
        !self.is_stopped.load(Relaxed)
    }

    /// Whether a progress event is due. If so, the next is due a [`PULSE`] from now.
    fn claim_pulse(&self) -> bool {
        let mut listener = self.listener();
        let is_due = listener.last_progress.elapsed() >= PULSE;
        if is_due {
            listener.last_progress = Instant::now();
        }
        is_due
    }
}
