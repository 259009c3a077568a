//! One stream of what happened. Progress bars and reports are made from it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_backend::work_log::thread_number;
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
    /// A task was run, or several of one step.
    Computed {
        /// Its place among the plan's steps.
        step: usize,
        /// Its flops.
        flops: f64,
        /// The arithmetic that really ran, which is not always the planned one.
        arithmetic: Arithmetic,
        /// Its time, divided by the lanes that work side by side.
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

impl Event {
    /// Adds `other` to this event, if they count the same thing. Returns whether they do.
    fn absorb(&mut self, other: Self) -> bool {
        match (self, other) {
            (Self::Read(count), Self::Read(more))
            | (Self::Wrote(count), Self::Wrote(more))
            | (Self::Skipped(count), Self::Skipped(more)) => *count = count.saturating_add(more),
            (Self::Waited(seconds), Self::Waited(more)) => *seconds += more,
            (
                Self::Computed { step, flops, arithmetic, seconds },
                Self::Computed { step: other_step, flops: more, arithmetic: also, seconds: longer },
            ) if *step == other_step => {
                *flops += more;
                *arithmetic = arithmetic.joined(also);
                *seconds += longer;
            }
            _ => return false,
        }
        true
    }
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

/// A run's link to its observer. Any thread may report to it, but only the calling thread tells the
/// observer, which may be a Python function that must see signals.
pub struct Events<'a> {
    /// Only the calling thread takes this lock. It is there so that all threads can share `Events`.
    listener: Mutex<Listener<'a>>,
    /// The number of the calling thread.
    caller: usize,
    total_work: f64,
    /// About one for each compute thread, so that threads seldom write to the same cache line.
    tallies: Vec<Tally>,
    /// How many lanes the present stage has.
    lanes: AtomicUsize,
    is_stopped: AtomicBool,
    pub timeline: Option<&'a Timeline>,
}

struct Listener<'a> {
    observer: Observer<'a>,
    last_progress: Instant,
}

/// What some threads have reported. Processors fetch cache lines in pairs, hence the alignment.
#[derive(Default)]
#[repr(align(128))]
struct Tally {
    /// The bits of an `f64`.
    work_done: AtomicU64,
    /// Events that the observer has not heard yet, with those of one kind added up.
    untold: Mutex<Vec<Event>>,
}

impl Tally {
    fn untold(&self) -> MutexGuard<'_, Vec<Event>> {
        self.untold.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<'a> Events<'a> {
    pub fn new(plan: &Plan, observer: Observer<'a>, timeline: Option<&'a Timeline>) -> Self {
        Self {
            listener: Mutex::new(Listener { observer, last_progress: Instant::now() }),
            caller: thread_number(),
            total_work: plan.stages.iter().map(work_of).sum(),
            tallies: (0..plan.threads.max(1)).map(|_| Tally::default()).collect(),
            lanes: AtomicUsize::new(1),
            is_stopped: AtomicBool::new(false),
            timeline,
        }
    }

    fn listener(&self) -> MutexGuard<'_, Listener<'a>> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tally(&self) -> &Tally {
        &self.tallies[thread_number() % self.tallies.len()]
    }

    pub fn is_on_calling_thread(&self) -> bool {
        thread_number() == self.caller
    }

    /// From now on, so many lanes report side by side.
    pub fn set_lanes(&self, lanes: usize) {
        self.lanes.store(lanes, Relaxed);
    }

    /// Reports `event`, and fails if the run is to stop. From any thread but the calling one, the
    /// observer hears of it at the next [`Self::flush`].
    pub fn emit(&self, mut event: Event) -> Result<()> {
        if let Event::Computed { seconds, .. } | Event::Waited(seconds) = &mut event {
            *seconds /= self.lanes.load(Relaxed) as f64;
        }
        if self.is_on_calling_thread() {
            self.tell(event);
        } else {
            let mut untold = self.tally().untold();
            if !untold.iter_mut().any(|earlier| earlier.absorb(event)) {
                untold.push(event);
            }
        }
        self.check()
    }

    /// Tells the observer what other threads have reported. Only the calling thread may.
    pub fn flush(&self) -> Result<()> {
        for tally in &self.tallies {
            let events = std::mem::take(&mut *tally.untold());
            events.into_iter().for_each(|event| self.tell(event));
        }
        self.check()
    }

    fn tell(&self, event: Event) {
        if (self.listener().observer)(event).is_break() {
            self.stop();
        }
    }

    /// Has all threads give up their work.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// An error if the run is to stop.
    pub fn check(&self) -> Result<()> {
        if self.is_stopped.load(Relaxed) { Err(Error::stopped()) } else { Ok(()) }
    }

    /// Counts `work` as done, from any thread, and tells the observer when that is due. Returns
    /// whether to go on.
    pub fn advance(&self, work: f64) -> bool {
        let add = |bits| Some((f64::from_bits(bits) + work).to_bits());
        _ = self.tally().work_done.fetch_update(Relaxed, Relaxed, add);
        if self.is_on_calling_thread() && self.claim_pulse() {
            self.tell_progress();
        }
        !self.is_stopped.load(Relaxed)
    }

    /// Tells the observer how much is done, and so lets it stop the run. Only the calling thread may.
    pub fn tell_progress(&self) {
        let work_done = |tally: &Tally| f64::from_bits(tally.work_done.load(Relaxed));
        let share = self.tallies.iter().map(work_done).sum::<f64>() / self.total_work;
        self.tell(Event::Progress(share.min(1.0)));
        // A request to stop is in `is_stopped` afterwards.
        _ = self.flush();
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
