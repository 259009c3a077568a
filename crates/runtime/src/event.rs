//! One stream of what happened. Progress bars and reports are made from it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use einstream_plan::{Plan, Stage};
use einstream_tensor::{Error, Result};

use crate::Timeline;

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
        /// Its arithmetic.
        flops: f64,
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

pub struct Events<'a> {
    /// With the time of the last progress event.
    observer: Mutex<(Observer<'a>, Instant)>,
    caller: ThreadId,
    /// Work is counted in flops, but at least one for each point, so that copies advance too.
    total_work: f64,
    /// The bits of an `f64`.
    work_done: AtomicU64,
    is_stopped: AtomicBool,
    pub timeline: Option<&'a Timeline>,
}

impl<'a> Events<'a> {
    /// The work in a stage.
    pub fn work_of(stage: &Stage) -> f64 {
        let steps =
            stage.terms.iter().zip(&stage.placements).filter(|(term, _)| term.as_step().is_some());
        let work = steps.map(|(term, placement)| {
            let labels = term.labels.iter().chain(term.reduced());
            let points: f64 = labels.map(|&label| stage.extents[label] as f64).product();
            points * placement.passes * term.flops_per_point().max(1.0)
        });
        work.sum()
    }

    pub fn new(plan: &Plan, observer: Observer<'a>, timeline: Option<&'a Timeline>) -> Self {
        Self {
            observer: Mutex::new((observer, Instant::now())),
            caller: thread::current().id(),
            total_work: plan.stages.iter().map(Self::work_of).sum(),
            work_done: AtomicU64::new(0),
            is_stopped: AtomicBool::new(false),
            timeline,
        }
    }

    /// Tells the observer. Only the calling thread may.
    pub fn emit(&self, event: Event) -> Result<()> {
        if self.observer.lock().unwrap_or_else(PoisonError::into_inner).0(event).is_break() {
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
        if thread::current().id() == self.caller {
            let mut observer = self.observer.lock().unwrap_or_else(PoisonError::into_inner);
            if observer.1.elapsed() >= PULSE {
                observer.1 = Instant::now();
                drop(observer);
                _ = self.emit(Event::Progress(((before + work) / self.total_work).min(1.0)));
            }
        }
        !self.is_stopped.load(Relaxed)
    }
}
