//! What each thread did when, for reports and traces. However long the run, it stays small: spans
//! that are close are joined.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

const MAX_SPANS: usize = 20_000;
const MAX_SAMPLES: usize = 2000;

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

/// All that is recorded. Times are in seconds from the start.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// When each track's spans began and ended.
    pub spans: BTreeMap<Track, Vec<[f64; 2]>>,
    /// The bytes that were held at some times.
    pub memory: Vec<(f64, usize)>,
    count: usize,
    /// Spans with a shorter gap between them are one.
    resolution: f64,
}

impl Recording {
    /// Joins the closest spans, until there are at most `limit` besides one for each track.
    pub fn coarsen(&mut self, limit: usize) {
        while self.count > limit + self.spans.len() {
            self.resolution = (2.0 * self.resolution).max(1e-6);
            for spans in self.spans.values_mut() {
                spans.dedup_by(|next, last| {
                    (next[0] - last[1] < self.resolution).then(|| last[1] = next[1]).is_some()
                });
            }
            self.count = self.spans.values().map(Vec::len).sum();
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

    /// Notes that `thread` was at `activity` for `seconds` from `start`.
    pub fn add(
        &self,
        (activity, thread, step): (Activity, usize, &str),
        start: Instant,
        seconds: f64,
    ) {
        let start = (start - self.origin).as_secs_f64();
        let mut recording = self.recording();
        let track = Track { activity, thread, step: step.into() };
        recording.spans.entry(track).or_default().push([start, start + seconds]);
        recording.count += 1;
        if recording.count > MAX_SPANS + 2 * recording.spans.len() {
            recording.coarsen(MAX_SPANS / 2);
        }
    }

    /// Notes that `bytes` are held now.
    pub fn hold(&self, bytes: usize) {
        let memory = &mut self.recording().memory;
        if memory.last().is_none_or(|last| last.1 != bytes) {
            memory.push((self.seconds(), bytes));
        }
        if memory.len() > MAX_SAMPLES {
            *memory = memory
                .chunks(2)
                .map(|pair| (pair[0].0, pair[0].1.max(pair[pair.len() - 1].1)))
                .collect();
        }
    }
}

#[test]
fn a_long_run_stays_small_and_loses_no_time() {
    let timeline = Timeline::default();
    for turn in 0..100_000 {
        timeline.add(
            (Activity::Read, 0, ""),
            timeline.origin + std::time::Duration::from_millis(turn * turn),
            1e-4,
        );
        timeline.hold(turn as usize % 1000);
    }
    let Recording { spans, memory, .. } = timeline.recording().clone();
    let spans = spans.into_values().next().unwrap();
    assert!(spans.len() <= MAX_SPANS + 2 && memory.len() <= MAX_SAMPLES);
    assert!(spans[0][0] == 0.0 && spans[spans.len() - 1][1] > 99_999f64.powi(2) / 1e3);
    assert_eq!(memory[0].1, 999);
}
