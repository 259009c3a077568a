//! What each thread did when, for reports and traces. However long the run, it stays small: spans
//! that are close are joined.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// More spans than a wide screen has pixels for ten threads, in a third of a mebibyte.
const MAX_SPANS: usize = 20_000;

/// About as many samples of the memory as a wide screen has pixels.
const MAX_SAMPLES: usize = 2000;

/// The first gap, in seconds, below which spans are joined.
const FINEST_RESOLUTION: f64 = 1e-6;

/// What a thread did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Activity {
    Compute,
    /// The compute threads waited for a read or a write.
    Wait,
    Read,
    Write,
}

/// One thread at one thing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Track {
    /// What it did.
    pub activity: Activity,
    /// Its number among the compute threads, or among those that read and write.
    pub thread: usize,
    /// The step that it computed, if any.
    pub step: String,
}

impl Track {
    /// A track of anything but computing, which has no step.
    pub fn new(activity: Activity, thread: usize) -> Self {
        Self { activity, thread, step: String::new() }
    }
}

/// A stretch of time, in seconds from the start of the recording.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Span {
    pub start: f64,
    pub end: f64,
}

/// The memory that a run held from some time on.
#[derive(Clone, Copy, Debug)]
pub struct MemorySample {
    /// From the start of the recording.
    pub seconds: f64,
    /// The most that was held until the next sample.
    pub bytes: usize,
}

/// All that is recorded.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// When each track was busy.
    pub spans: BTreeMap<Track, Vec<Span>>,
    /// How the memory changed.
    pub memory: Vec<MemorySample>,
    /// The spans of all tracks.
    span_count: usize,
    /// Spans with a gap of fewer seconds between them are one.
    resolution: f64,
}

impl Recording {
    /// Joins the closest spans, until there are at most `limit` besides one for each track.
    pub fn coarsen(&mut self, limit: usize) {
        while self.span_count > limit + self.spans.len() {
            self.resolution = (2.0 * self.resolution).max(FINEST_RESOLUTION);
            for spans in self.spans.values_mut() {
                spans.dedup_by(|next, kept| {
                    let is_close = next.start - kept.end < self.resolution;
                    if is_close {
                        kept.end = next.end;
                    }
                    is_close
                });
            }
            self.span_count = self.spans.values().map(Vec::len).sum();
        }
    }
}

/// A recording that several threads add to.
pub struct Timeline {
    origin: Instant,
    recording: Mutex<Recording>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { origin: Instant::now(), recording: Mutex::default() }
    }
}

impl Timeline {
    /// The recording so far.
    pub fn recording(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The seconds since it began.
    pub fn seconds(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    /// Notes that `track` was busy for `seconds` from `start`.
    pub fn add(&self, track: Track, start: Instant, seconds: f64) {
        let start = (start - self.origin).as_secs_f64();
        let mut recording = self.recording();
        recording.spans.entry(track).or_default().push(Span { start, end: start + seconds });
        recording.span_count += 1;
        if recording.span_count > MAX_SPANS + 2 * recording.spans.len() {
            recording.coarsen(MAX_SPANS / 2);
        }
    }

    /// Notes that `bytes` are held now.
    pub fn hold(&self, bytes: usize) {
        let samples = &mut self.recording().memory;
        if samples.last().is_none_or(|last| last.bytes != bytes) {
            samples.push(MemorySample { seconds: self.seconds(), bytes });
        }
        if samples.len() > MAX_SAMPLES {
            // Each pair becomes its larger, so that no peak is lost.
            let larger = |pair: &[MemorySample]| MemorySample {
                seconds: pair[0].seconds,
                bytes: pair[0].bytes.max(pair[pair.len() - 1].bytes),
            };
            *samples = samples.chunks(2).map(larger).collect();
        }
    }
}

#[test]
fn a_long_run_stays_small_and_loses_no_time() {
    let timeline = Timeline::default();
    for turn in 0..100_000 {
        let start = timeline.origin + std::time::Duration::from_millis(turn * turn);
        timeline.add(Track::new(Activity::Read, 0), start, 1e-4);
        timeline.hold(turn as usize % 1000);
    }
    let Recording { spans, memory, .. } = timeline.recording().clone();
    let spans = spans.into_values().next().unwrap();
    assert!(spans.len() <= MAX_SPANS + 2 && memory.len() <= MAX_SAMPLES);
    assert!(spans[0].start == 0.0 && spans[spans.len() - 1].end > 99_999f64.powi(2) / 1e3);
    assert_eq!(memory[0].bytes, 999);
}
