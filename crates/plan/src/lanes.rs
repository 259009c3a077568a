//! Lanes: several executors that run one stage side by side.
//!
//! With one lane, all threads share each task. That suits large tiles, but a stage of small tiles would
//! spend its time at barriers, and decompress one chunk at a time. So a stage may have several lanes,
//! each with its own threads and its own tiles. They share it in one of two ways:
//!
//! ```text
//! by units     | portion 0 | portion 1 | portion 2 | ...     each lane draws the next from a counter
//!
//! by the sum   | round 0                 | round 1                 |    the turns of one unit's sum
//!              | lane 0 | lane 1 | lane 2 | lane 0 | lane 1 | lane 2 |    each lane's slice is fixed
//! ```
//!
//! After each round the lanes' sums are added in the order of the lanes. So the bits depend on the
//! plan alone, and a run can resume from the end of any round.

use std::ops::Range;

use einstream_tensor::even_part;

/// A lane with at least this many threads has I/O threads too, and reads ahead. A smaller one reads for
/// itself, into its own cache, while other lanes keep the cores busy.
const MIN_THREADS_TO_READ_AHEAD: usize = 4;

/// The units are cut into this many portions for each lane. More would balance the lanes better, and
/// read kept tiles again more often.
const PORTIONS_PER_LANE: usize = 8;

/// The most turns in a slice. Longer ones would lose more work to a crash, and shorter ones spend more
/// on adding up the lanes' sums.
const MAX_SLICE_TURNS: usize = 64;

/// What lanes divide among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The stage's units.
    Units,
    /// The turns of the result's own loops, for one unit after another.
    Sum,
}

/// The lanes of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    /// How many there are.
    pub count: usize,
    /// The compute threads of each.
    pub threads: usize,
    /// What they divide, if there are several.
    pub sharing: Sharing,
}

impl Lanes {
    /// One lane, with all `threads`.
    pub fn single(threads: usize) -> Self {
        Self { count: 1, threads, sharing: Sharing::Units }
    }

    /// Whether there is only one.
    pub fn is_single(self) -> bool {
        self.count == 1
    }

    /// Whether each has I/O threads, which read while it computes.
    pub fn reads_ahead(self) -> bool {
        self.is_single() || self.threads >= MIN_THREADS_TO_READ_AHEAD
    }

    /// How many transfers each does at once, and so has workspaces for, in a plan with `io_threads`.
    pub fn transfers_each(self, io_threads: usize) -> usize {
        if self.reads_ahead() { (io_threads / self.count).max(1) } else { 1 }
    }

    /// The workspaces that they need beyond those of the plan's `io_threads`.
    pub fn extra_workspaces(self, io_threads: usize) -> usize {
        if self.is_single() { 0 } else { self.count.saturating_sub(io_threads) }
    }

    /// How many portions `units` are cut into.
    pub fn portion_count(self, units: usize) -> usize {
        units.min(PORTIONS_PER_LANE * self.count)
    }

    /// The units of the portion `number`.
    pub fn portion(self, units: usize, number: usize) -> Range<usize> {
        even_part(units, number, self.portion_count(units))
    }

    /// How many rounds a sum of `turns` takes.
    pub fn round_count(self, turns: usize) -> usize {
        turns.div_ceil(MAX_SLICE_TURNS * self.count)
    }

    /// The turns of the round `number`. Only the last round may be uneven among the lanes.
    pub fn round(self, turns: usize, number: usize) -> Range<usize> {
        let waves = even_part(turns.div_ceil(self.count), number, self.round_count(turns));
        waves.start * self.count..turns.min(waves.end * self.count)
    }

    /// The turns that `lane` does of `round`. There are some, if the sum has a turn for each lane.
    pub fn slice(self, round: Range<usize>, lane: usize) -> Range<usize> {
        let part = even_part(round.len(), lane, self.count);
        round.start + part.start..round.start + part.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn portions_and_slices_cover_everything_in_order_and_none_is_empty() {
        for count in [2, 3, 7, 64] {
            let lanes = Lanes { count, threads: 1, sharing: Sharing::Sum };
            for total in (count..1000).chain([64 * 64 + 1, 100_003]) {
                let portions = (0..lanes.portion_count(total)).map(|at| lanes.portion(total, at));
                let rounds = (0..lanes.round_count(total)).map(|at| lanes.round(total, at));
                let slices = rounds
                    .flat_map(|round| (0..count).map(move |lane| lanes.slice(round.clone(), lane)));
                for ranges in [portions.collect::<Vec<_>>(), slices.collect()] {
                    assert!(ranges.iter().all(|range| !range.is_empty()), "{count}, {total}");
                    assert!(ranges.into_iter().flatten().eq(0..total), "{count}, {total}");
                }
            }
        }
    }
}
