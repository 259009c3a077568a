//! Passing over tiles that are known to be zero. A sparse array may have billions, so they are not
//! tried one by one: a run of them is tried as one box, whose size is doubled for as long as it is zero.

use einstream_tensor::Region;

use super::Tasks;
use crate::term::{Label, Term};

/// Zeros are followed through this many steps, which bounds the recursion.
const MAX_SPARSE_DEPTH: usize = 32;

/// Turns of a nest of loops that follow each other and form a box: `count` turns of the loop at
/// `depth`, each with all the turns of the loops inside it.
#[derive(Clone, Copy)]
pub struct Stretch {
    depth: usize,
    count: usize,
}

/// By term: whether some of its tiles may be known to be zero.
pub fn sparse_terms(terms: &[Term]) -> Vec<bool> {
    // By term: the steps down to the nearest sparse load.
    let mut depths: Vec<usize> = Vec::with_capacity(terms.len());
    for term in terms {
        let below = term.inputs().iter().map(|&input| depths[input].saturating_add(1)).min();
        let is_sparse = term.as_load().is_some_and(|load| load.info.is_sparse());
        depths.push(if is_sparse { 0 } else { below.unwrap_or(usize::MAX) });
    }
    depths.into_iter().map(|depth| depth <= MAX_SPARSE_DEPTH).collect()
}

impl Tasks<'_> {
    /// Whether the present tile of a term is known to be zero. Its own loops must be at their start.
    pub(super) fn is_zero(&mut self, at: usize) -> bool {
        let term = &self.stage.terms[at];
        let loops = &self.stage.placements[at].loops;
        if !self.is_sparse[at] {
            return false;
        }
        if let Some(load) = term.as_load() {
            return self.known.is_zero(at, &self.region(load.axes.iter().copied()));
        }
        let adds_zero = |tasks: &mut Self| term.adds_zero(|input| tasks.is_zero(input));
        while adds_zero(self) {
            let stretch = self.longest_stretch(loops, adds_zero);
            self.pass(loops, stretch);
            if !self.advance(loops) {
                return term.keeps_zero(|input| self.is_zero(input));
            }
        }
        loops.iter().for_each(|&label| self.position[label] = 0);
        false
    }

    /// Whether all that a step takes in at its present turn is zero.
    pub(super) fn takes_zero(&mut self, at: usize) -> bool {
        self.is_sparse[at] && self.stage.terms[at].takes_zero(|input| self.is_zero(input))
    }

    /// Whether a turn that adds only zeros can be left out. The last one also runs `finish`.
    pub(super) fn is_needless(&mut self, at: usize, accumulate: bool) -> bool {
        let term = &self.stage.terms[at];
        !(term.finishes() && self.is_last_turn(&self.stage.placements[at].loops))
            || (!accumulate && term.keeps_zero(|input| self.is_zero(input)))
    }

    fn is_last_turn(&self, loops: &[Label]) -> bool {
        loops.iter().all(|&label| self.position[label] + 1 == self.turns(label))
    }

    /// Runs `body` with `stretch` of `loops` as the present tile.
    fn over<T>(
        &mut self,
        loops: &[Label],
        stretch: Stretch,
        body: impl FnOnce(&mut Self) -> T,
    ) -> T {
        for (depth, &label) in loops.iter().enumerate().skip(stretch.depth) {
            self.spans[label] =
                if depth == stretch.depth { stretch.count } else { self.turns(label) };
        }
        let outcome = body(self);
        loops.iter().for_each(|&label| self.spans[label] = 1);
        outcome
    }

    /// The longest stretch from the present turn of which `holds`, as it must of that turn. It stops
    /// short of the last turn of all, unless it is that turn alone.
    pub(super) fn longest_stretch(
        &mut self,
        loops: &[Label],
        holds: impl Fn(&mut Self) -> bool,
    ) -> Stretch {
        let mut longest = Stretch { depth: loops.len(), count: 1 };
        for (depth, &label) in loops.iter().enumerate().rev() {
            let spared = usize::from(self.is_last_turn(&loops[..depth]));
            let most = self.turns(label) - self.position[label] - spared;
            // One turn of this loop is the stretch so far. It is doubled, and then the gap is halved.
            let mut good = 1;
            let mut bad = most + 1;
            while good + 1 < bad {
                let count = if bad > most { most.min(2 * good) } else { good.midpoint(bad) };
                if self.over(loops, Stretch { depth, count }, &holds) {
                    good = count;
                } else {
                    bad = count;
                }
            }
            longest = Stretch { depth, count: good };
            if good < self.turns(label) {
                break;
            }
        }
        longest
    }

    /// Moves `loops` to the last turn of `stretch`.
    pub(super) fn pass(&mut self, loops: &[Label], stretch: Stretch) {
        for (depth, &label) in loops.iter().enumerate().skip(stretch.depth) {
            self.position[label] +=
                if depth == stretch.depth { stretch.count } else { self.turns(label) } - 1;
        }
    }

    /// The part of the nest of the step `at` that `stretch` of `loops` covers, and its number of turns.
    pub(super) fn measure(
        &mut self,
        at: usize,
        loops: &[Label],
        stretch: Stretch,
    ) -> (Region, u64) {
        self.over(loops, stretch, |tasks| {
            let turns =
                loops.iter().map(|&label| tasks.spans[label] as u64).fold(1, u64::saturating_mul);
            (tasks.nest_region(at), turns)
        })
    }
}
