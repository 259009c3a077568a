//! Passing over tiles that are known to be zero.
//!
//! A sparse array may have billions, so they are not tried one by one. A [`Stretch`] of turns is tried
//! as one box, whose length is doubled for as long as it is zero, and then found by bisection. To
//! pass 100 tiles of zeros, it tries 2, 4, … 128, and then 96, 112, 104, 100, 102 and 101.

use einstream_tensor::{Dims, Operation, Program};

use super::cursor::Stretch;
use super::{Frame, Limit, Phase, Task, Tasks};
use crate::term::{Label, Term};

/// Zeros are followed through this many steps, which bounds the recursion.
const MAX_SPARSE_DEPTH: usize = 32;

/// By term: whether some of its tiles may be known to be zero.
pub fn may_be_zero(terms: &[Term]) -> Vec<bool> {
    const NO_SPARSE_LOAD: usize = usize::MAX;
    // By term: the steps down to the nearest sparse load.
    let mut depths: Vec<usize> = Vec::with_capacity(terms.len());
    for term in terms {
        let through_inputs = term.inputs().iter().map(|&input| depths[input].saturating_add(1));
        let depth = through_inputs.min().unwrap_or(NO_SPARSE_LOAD);
        depths.push(if term.is_sparse_load() { 0 } else { depth });
    }
    depths.into_iter().map(|depth| depth <= MAX_SPARSE_DEPTH).collect()
}

impl Tasks<'_> {
    /// Whether the present tile of the term at `at` is known to be zero. Its own loops must be at
    /// their start, and are left there.
    pub(super) fn is_zero(&mut self, at: usize) -> bool {
        let at = self.stage.placements[at].twin.unwrap_or(at);
        if !self.may_be_zero[at] {
            return false;
        }
        let term = &self.stage.terms[at];
        if let Some(load) = term.as_load() {
            return self.known.is_zero(at, &self.cursor.array_region(&load.axes));
        }
        // A step's tile is zero if every turn of its sum adds zero, and its `finish` keeps that.
        let loops = self.loops_of(at);
        let adds_zero = |tasks: &mut Self| {
            term.adds_zero(|input| tasks.is_zero(input)) || tasks.is_negligible(at)
        };
        while adds_zero(self) {
            let stretch = self.longest_stretch(loops, adds_zero);
            if !self.cursor.advance_past(loops, stretch) {
                return term.keeps_zero(|input| self.is_zero(input));
            }
        }
        self.cursor.rewind(loops);
        false
    }

    /// Whether all that the step at `at` takes in at its present turn is zero.
    pub(super) fn takes_zero(&mut self, at: usize) -> bool {
        let term = &self.stage.terms[at];
        if self.stage.rider(at).is_some() {
            // Its turns go to different elements, so no zero may be left out of a minimum or a maximum.
            return self.may_be_zero[at] && term.adds_zero(|input| self.is_zero(input));
        }
        self.may_be_zero[at]
            && (term.takes_zero(|input| self.is_zero(input)) || self.is_negligible(at))
    }

    /// Whether the step at `at` multiplies two tiles as they are read, which together are too small to matter.
    fn is_negligible(&self, at: usize) -> bool {
        let term = &self.stage.terms[at];
        let Some(Operation::Product { left, right, .. }) = term.operation() else { return false };
        let weight = |factor: &Program| {
            let input = term.inputs()[factor.as_input()?];
            let load = self.stage.terms[input].as_load()?;
            Some(self.known.weight(input, &self.cursor.array_region(&load.axes)))
        };
        weight(left).zip(weight(right)).is_some_and(|(left, right)| left * right < 1.0)
    }

    /// Whether any riders on the step at `at` would add only zeros in its present turn.
    pub(super) fn riders_add_zero(&mut self, at: usize) -> bool {
        at != self.stage.result() || self.stage.riders.iter().all(|rider| self.is_zero(rider.term))
    }

    /// Whether the present turn of a step, which takes in only zeros, can be left out.
    pub(super) fn can_skip_turn(&mut self, frame: Frame) -> bool {
        let term = &self.stage.terms[frame.term];
        let runs_finish = term.finishes() && self.cursor.is_at_last_turn(self.loops_of(frame.term));
        if !runs_finish {
            return true;
        }
        // The last turn also runs `finish`, which is needless only if it turns a zero into a zero.
        !frame.accumulate && term.keeps_zero(|input| self.is_zero(input))
    }

    /// Passes over turns of a step that take in only zeros, from the present one, which does.
    pub(super) fn skip_turns(&mut self, frame: Frame) -> Task {
        let loops = self.loops_of(frame.term);
        let adds_zero =
            |tasks: &mut Self| tasks.takes_zero(frame.term) && tasks.riders_add_zero(frame.term);
        let slice_end = match self.limit {
            Limit::Turn(end) if frame.term == self.stage.result() => Some(end),
            _ => None,
        };
        let one_turn = Stretch { depth: loops.len(), count: 1 };
        let stretch =
            if slice_end.is_some() { one_turn } else { self.longest_stretch(loops, adds_zero) };
        let is_untouched_at_end = self.cursor.is_at_last_turn(loops) && !frame.accumulate;
        let task = self.skip_task(frame.term, loops, stretch, is_untouched_at_end);
        if self.cursor.advance_past(loops, stretch)
            && slice_end != Some(self.cursor.turns_before(loops))
        {
            self.stack.push(frame);
        }
        task
    }

    /// Passes over units that are zero, from the present one, which is.
    pub(super) fn skip_units(&mut self) -> Task {
        let result = self.stage.result();
        let stretch = self.longest_stretch(self.outer_loops(), |tasks| tasks.is_zero(result));
        // With the result's own loops inside it, the stretch covers all the turns of those units.
        let loops: Dims<Label> =
            self.outer_loops().iter().chain(self.loops_of(result)).copied().collect();
        let task = self.skip_task(result, &loops, stretch, false);
        if !self.cursor.advance_past(&loops, stretch) {
            self.phase = Phase::Finished;
        }
        task
    }

    /// The task that stands for a stretch of the turns of the step at `at`.
    fn skip_task(&mut self, at: usize, loops: &[Label], stretch: Stretch, clear: bool) -> Task {
        self.cursor.widen(loops, stretch);
        let region = self.cursor.label_region(self.stage.terms[at].nest_labels());
        let count = self.cursor.covered_turns(loops);
        self.cursor.narrow(loops);
        Task::Skip { term: at, region, clear, count }
    }

    /// The longest stretch of `loops` from the present turn of which `holds` is true, as it must be of
    /// that turn. The last turn of all may have more to do, so it is only ever a stretch by itself.
    fn longest_stretch(&mut self, loops: &[Label], holds: impl Fn(&mut Self) -> bool) -> Stretch {
        let mut longest = Stretch { depth: loops.len(), count: 1 };
        for (depth, &label) in loops.iter().enumerate().rev() {
            // One turn of this loop is the stretch so far.
            longest = Stretch { depth, count: self.longest_count(loops, depth, &holds) };
            // Only if it covers all of this loop can it grow along the next one out and stay a box.
            if longest.count < self.stage.tile_count(label) {
                break;
            }
        }
        longest
    }

    /// The most turns of the loop at `depth` of which `holds` is true, as it is of the first.
    fn longest_count(
        &mut self,
        loops: &[Label],
        depth: usize,
        holds: &impl Fn(&mut Self) -> bool,
    ) -> usize {
        let mut most = self.cursor.turns_left(loops[depth]);
        if self.cursor.is_at_last_turn(&loops[..depth]) {
            // This loop ends with the last turn of all.
            most -= 1;
        }
        // `holds` is true of `good` turns. It is false of `bad` turns, or there are not that many.
        let mut good = 1;
        let mut bad = most + 1;
        while good + 1 < bad {
            let has_failed = bad <= most;
            let count = if has_failed { good.midpoint(bad) } else { most.min(2 * good) };
            self.cursor.widen(loops, Stretch { depth, count });
            if holds(self) {
                good = count;
            } else {
                bad = count;
            }
            self.cursor.narrow(loops);
        }
        good
    }
}
