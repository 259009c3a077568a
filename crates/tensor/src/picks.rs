//! Any list of indices of one axis, such as an index array or a mask gives.
//!
//! The list is kept as *runs* of evenly spaced indices, so `[5, 6, 7, 2, 2]` is two. It may have *gaps*, where
//! no index is picked. A view reads zeros there, which is how an array is padded.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::Stride;

/// A list of indices. Cloning, hashing and comparing are cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Picks {
    /// A hash of the runs. It comes first, so that unequal lists are seldom compared in full.
    digest: u64,
    runs: Arc<[Run]>,
}

/// A stretch of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// Where in the list it begins.
    pub position: usize,
    /// Its indices, which may repeat with a step of zero. Of a gap only the number counts.
    pub indices: Stride,
    /// Whether it picks nothing.
    pub is_gap: bool,
}

impl Run {
    /// A run of these indices, whose position is still open.
    pub fn of(indices: Stride) -> Self {
        Self { position: 0, indices, is_gap: false }
    }

    /// The same for a gap.
    pub fn gap(len: usize) -> Self {
        Self { position: 0, indices: Stride { start: 0, step: 0, len }, is_gap: true }
    }

    fn end(&self) -> usize {
        self.position + self.indices.len
    }

    /// Takes in `next`, if that goes on in the same way. Returns whether it did.
    fn absorb(&mut self, next: &Self) -> bool {
        let Stride { start, step, len } = self.indices;
        let distance = next.indices.start as isize - start as isize;
        // Any two indices are evenly spaced, but only neighbours and repeats are worth reading together.
        let step = if len == 1 && distance == 0 { 0 } else { step };
        let goes_on =
            distance == step * len as isize && (next.indices.len == 1 || next.indices.step == step);
        let joins = self.is_gap == next.is_gap && (self.is_gap || goes_on);
        if joins {
            self.indices = Stride { start, step, len: len + next.indices.len };
        }
        joins
    }
}

impl FromIterator<Run> for Picks {
    /// The runs one after another, wherever they say that they begin.
    fn from_iter<I: IntoIterator<Item = Run>>(given: I) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for mut run in given.into_iter().filter(|run| run.indices.len > 0) {
            run.position = runs.last().map_or(0, Run::end);
            if run.is_gap {
                run.indices = Run::gap(run.indices.len).indices;
            } else if run.indices.len == 1 {
                run.indices.step = 1;
            }
            if !runs.last_mut().is_some_and(|last| last.absorb(&run)) {
                runs.push(run);
            }
        }
        // Its keys are fixed, so every process gets the same digest.
        let mut hasher = DefaultHasher::new();
        runs.hash(&mut hasher);
        Self { digest: hasher.finish(), runs: runs.into() }
    }
}

impl Picks {
    /// The list of these indices.
    pub fn of(indices: impl IntoIterator<Item = usize>) -> Self {
        indices.into_iter().map(|start| Run::of(Stride { start, step: 1, len: 1 })).collect()
    }

    /// `indices`, with gaps `before` and `after` them.
    pub fn padded(before: usize, indices: Stride, after: usize) -> Self {
        [Run::gap(before), Run::of(indices), Run::gap(after)].into_iter().collect()
    }

    /// The length of the list.
    pub fn len(&self) -> usize {
        self.runs.last().map_or(0, Run::end)
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// All its runs, in order.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The indices of each run that is no gap.
    pub fn picked(&self) -> impl Iterator<Item = Stride> {
        self.runs.iter().filter(|run| !run.is_gap).map(|run| run.indices)
    }

    /// The number of its entries that are no gaps.
    pub fn picked_len(&self) -> usize {
        self.picked().map(|indices| indices.len).sum()
    }

    /// The list as a slice, if it is one.
    pub fn as_stride(&self) -> Option<Stride> {
        match self.runs[..] {
            [] => Some(Stride::whole(0)),
            [Run { indices, is_gap: false, .. }] if indices.step != 0 => Some(indices),
            _ => None,
        }
    }

    /// The runs, cut to the `positions` of the list.
    pub fn runs_in(&self, positions: Range<usize>) -> impl DoubleEndedIterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.end() <= positions.start);
        let count = self.runs[first..].partition_point(|run| run.position < positions.end);
        self.runs[first..first + count].iter().map(move |run| {
            let position = run.position.max(positions.start);
            let len = run.end().min(positions.end) - position;
            let start = run.indices.at(position - run.position);
            Run { position, indices: Stride { start, len, ..run.indices }, ..*run }
        })
    }

    /// The entries at the positions that `inner` lists. Its gaps stay.
    #[must_use]
    pub fn then(&self, inner: &Self) -> Self {
        let mut runs = Vec::new();
        for wanted in inner.runs() {
            if wanted.is_gap {
                runs.push(*wanted);
            } else {
                self.push_entries(wanted.indices, &mut runs);
            }
        }
        runs.into_iter().collect()
    }

    /// Adds the entries at `positions` to `runs`.
    fn push_entries(&self, mut positions: Stride, runs: &mut Vec<Run>) {
        while positions.len > 0 {
            let run = self.runs[self.runs.partition_point(|run| run.end() <= positions.start)];
            let offset = positions.start - run.position;
            let room = if positions.step < 0 { offset } else { run.indices.len - 1 - offset };
            let steps = room.checked_div(positions.step.unsigned_abs());
            let len = steps.map_or(positions.len, |steps| positions.len.min(steps + 1));
            let indices = run.indices.then(&Stride { start: offset, step: positions.step, len });
            runs.push(Run { indices, ..run });
            positions = Stride { start: positions.at(len), len: positions.len - len, ..positions };
        }
    }
}

impl From<Stride> for Picks {
    fn from(indices: Stride) -> Self {
        [Run::of(indices)].into_iter().collect()
    }
}

impl Hash for Picks {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl fmt::Debug for Picks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picks({}, {:016x})", self.len(), self.digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(runs: impl Iterator<Item = Run>) -> Vec<Option<usize>> {
        let of = |run: Run| {
            (0..run.indices.len).map(move |at| (!run.is_gap).then(|| run.indices.at(at)))
        };
        runs.flat_map(of).collect()
    }

    /// Lists of three runs over an axis of at least 9 indices.
    fn lists() -> Vec<Vec<Run>> {
        let mut kinds = vec![Run::gap(3)];
        for (start, step) in [(0, 1), (3, 1), (4, 0), (8, -3), (1, 2), (2, -1)] {
            kinds.push(Run::of(Stride { start, step, len: 3 }));
        }
        let count = kinds.len();
        let list =
            |at: usize| [at % count, at / count % count, at / count / count].map(|at| kinds[at]);
        (0..count.pow(3)).map(|at| list(at).to_vec()).collect()
    }

    #[test]
    fn neighbours_and_repeats_become_runs() {
        let picks = Picks::of([5, 6, 7, 2, 2, 9, 4]);
        assert_eq!(picks.runs().len(), 4);
        assert_eq!(entries(picks.runs_in(1..6)), [6, 7, 2, 2, 9].map(Some));
        assert_eq!(Picks::of([3, 4]).as_stride(), Some(Stride { start: 3, step: 1, len: 2 }));
        assert_eq!(Picks::of([3, 3]).as_stride(), None);
    }

    #[test]
    fn lists_compose_entry_by_entry() {
        for outer in lists().into_iter().step_by(5) {
            let expected = entries(outer.iter().copied());
            let outer: Picks = outer.into_iter().collect();
            for inner in lists() {
                let wanted = entries(inner.iter().copied());
                let composed = outer.then(&inner.into_iter().collect());
                let expected: Vec<_> = wanted.iter().map(|&at| expected[at?]).collect();
                assert_eq!(entries(composed.runs_in(0..9)), expected);
            }
        }
    }
}
