//! A stage's tasks, drawn one at a time: a stage may have millions.

use einstream_tensor::{Dims, Operation, Region};

use crate::plan::Stage;
use crate::term::{Label, Step};

/// One thing to do. A task needs the latest tiles of its term's inputs, which earlier tasks made.
#[derive(Clone, Debug)]
pub enum Task {
    /// Get a box of a load's array.
    Read {
        /// The load.
        term: usize,
        /// The box.
        region: Region,
        /// When this box is needed again, as a share of the stage; `None` for never.
        next_use: Option<f64>,
    },
    /// Run a step on its inputs' tiles.
    Run {
        /// The step.
        term: usize,
        /// The part of its loop nest: its labels, then the reduced ones.
        region: Region,
        /// Whether an earlier task began this tile.
        accumulate: bool,
        /// Whether this task completes it.
        last: bool,
    },
    /// In place of a product with a factor that is zero, or a sum or copy of zeros.
    Skip {
        /// The step.
        term: usize,
        /// The part of its loop nest that is skipped.
        region: Region,
        /// Whether this completes a tile to which nothing was added, which must be cleared.
        clear: bool,
    },
    /// Write the result's tile, which ends a unit.
    Write {
        /// The box of the target.
        region: Region,
    },
}

/// A step that is under way.
struct Frame {
    term: usize,
    next_input: usize,
    accumulate: bool,
}

/// Whether a box of the load at some term is known to be zero.
pub type IsZero<'a> = &'a dyn Fn(usize, &Region) -> bool;

/// The tasks of a stage, in an order in which its memory model holds.
pub struct Tasks<'a> {
    stage: &'a Stage,
    is_zero: IsZero<'a>,
    /// By label: the number of its present tile.
    position: Vec<usize>,
    /// By term: where its tile begins, if it is kept.
    kept: Vec<Option<Dims<usize>>>,
    stack: Vec<Frame>,
    is_finished: bool,
}

impl<'a> Tasks<'a> {
    /// The tasks of all of `stage`.
    pub fn new(stage: &'a Stage, is_zero: IsZero<'a>) -> Self {
        let stack = vec![Frame { term: stage.terms.len() - 1, next_input: 0, accumulate: false }];
        let (position, kept) = (vec![0; stage.extents.len()], vec![None; stage.terms.len()]);
        Self { stage, is_zero, position, kept, stack, is_finished: false }
    }

    fn turns(&self, label: Label) -> usize {
        self.stage.extents[label].div_ceil(self.stage.tiles[label])
    }

    fn region(&self, axes: impl Iterator<Item = Option<Label>>) -> Region {
        let range = |label: Label| {
            let start = self.position[label] * self.stage.tiles[label];
            (start, self.stage.tiles[label].min(self.stage.extents[label] - start))
        };
        let (start, shape) = axes.map(|axis| axis.map_or((0, 1), range)).unzip();
        Region { start, shape }
    }

    /// Steps `loops` to their next turn. Returns false, with all at their start, after the last.
    fn advance(&mut self, loops: &[Label]) -> bool {
        loops.iter().rev().any(|&label| {
            self.position[label] = (self.position[label] + 1) % self.turns(label);
            self.position[label] > 0
        })
    }

    /// Whether a step adds up products, or copies, with a factor whose present tile is known to be zero.
    fn has_zero_factor(&self, at: usize) -> bool {
        let Stage { terms, placements, .. } = self.stage;
        let is_zero = |term: usize| {
            let load = terms[term].as_load().filter(|load| load.info.is_sparse());
            load.is_some_and(|load| (self.is_zero)(term, &self.region(load.axes.iter().copied())))
        };
        // The last task also runs `finish`, so it cannot be left out.
        let finishes = || {
            matches!(
                terms[at].as_step(),
                Some(Step { operation: Operation::Product { finish: Some(_), .. }, .. })
            ) && placements[at]
                .loops
                .iter()
                .all(|&label| self.position[label] + 1 == self.turns(label))
        };
        terms[at].factors().any(is_zero) && !finishes()
    }

    /// When the present tile of a load is next read: at the next turn of the innermost loop that
    /// it lacks. Loops inside all that it has do not count, since it is kept through them.
    fn next_use(&self, term: usize) -> Option<f64> {
        let Stage { terms, placements, .. } = self.stage;
        if placements[term].passes <= 1.0 {
            return None;
        }
        let inner = self.stack.iter().flat_map(|frame| &placements[frame.term].loops);
        let mut loops: Dims<Label> =
            placements[terms.len() - 1].outer_loops.iter().chain(inner).copied().collect();
        let has = |label: &Label| terms[term].labels.contains(label);
        loops.truncate(loops.iter().rposition(has)? + 1);
        let turning = loops
            .iter()
            .rposition(|label| !has(label) && self.position[*label] + 1 < self.turns(*label))?;
        let (mut time, mut unit) = (0.0, 1.0);
        for (depth, label) in loops.iter().enumerate() {
            unit /= self.turns(*label) as f64;
            if depth <= turning || has(label) {
                time += unit * (self.position[*label] + usize::from(depth == turning)) as f64;
            }
        }
        Some(time)
    }
}

impl Iterator for Tasks<'_> {
    type Item = Task;

    fn next(&mut self) -> Option<Task> {
        let Stage { terms, placements, target_axes, .. } = self.stage;
        while let Some(Frame { term: at, next_input, accumulate }) = self.stack.pop() {
            let is_skipped = next_input == 0 && self.has_zero_factor(at);
            let Some(&input) = terms[at].inputs().get(next_input).filter(|_| !is_skipped) else {
                let region = self
                    .region(terms[at].labels.iter().chain(terms[at].reduced()).copied().map(Some));
                let last = !self.advance(&placements[at].loops);
                if !last {
                    self.stack.push(Frame {
                        term: at,
                        next_input: 0,
                        accumulate: accumulate || !is_skipped,
                    });
                }
                return Some(match is_skipped {
                    true => Task::Skip { term: at, region, clear: last && !accumulate },
                    false => Task::Run { term: at, region, accumulate, last },
                });
            };
            self.stack.push(Frame { term: at, next_input: next_input + 1, accumulate });
            if placements[input].is_kept {
                let place: Dims<usize> =
                    terms[input].labels.iter().map(|&label| self.position[label]).collect();
                if self.kept[input].replace(place.clone()) == Some(place) {
                    continue;
                }
            }
            match terms[input].as_load() {
                Some(load) => {
                    let region = self.region(load.axes.iter().copied());
                    return Some(Task::Read {
                        term: input,
                        region,
                        next_use: self.next_use(input),
                    });
                }
                None => self.stack.push(Frame { term: input, next_input: 0, accumulate: false }),
            }
        }
        if self.is_finished {
            return None;
        }
        let (region, root) = (self.region(target_axes.iter().copied()), terms.len() - 1);
        self.is_finished = !self.advance(&placements[root].outer_loops);
        if !self.is_finished {
            self.stack.push(Frame { term: root, next_input: 0, accumulate: false });
        }
        Some(Task::Write { region })
    }
}
