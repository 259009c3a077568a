//! A stage's tasks, drawn one at a time: a stage may have millions.

use einstream_tensor::{Dims, Region};

use crate::plan::Stage;
use crate::term::Label;

/// Zeros are followed through this many steps, which bounds the recursion.
const MAX_SPARSE_DEPTH: usize = 32;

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
        /// The turns of the tile's sum that are done after it.
        turns: usize,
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
    /// Take up the partial sum that an earlier run saved of the result's tile.
    Restore {
        /// The box of the result, along its labels.
        region: Region,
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

/// What only the runtime knows. By default, nothing.
pub trait Known {
    /// Whether a box of the load at `term` is zero.
    fn is_zero(&self, _term: usize, _region: &Region) -> bool {
        false
    }

    /// How many turns of the unit `region` an earlier run has done; `usize::MAX` if it is written.
    fn turns_done(&self, _region: &Region) -> usize {
        0
    }
}

impl Known for () {}

/// The tasks of a stage, in an order in which its memory model holds.
pub struct Tasks<'a> {
    stage: &'a Stage,
    known: &'a dyn Known,
    /// By term: whether some of its tiles may be known to be zero.
    is_sparse: Vec<bool>,
    /// By label: the number of its present tile.
    position: Vec<usize>,
    /// By term: where its tile begins, if it is kept.
    kept: Vec<Option<Dims<usize>>>,
    stack: Vec<Frame>,
    /// Whether a unit is begun and not yet written.
    is_in_unit: bool,
    is_finished: bool,
}

impl<'a> Tasks<'a> {
    /// The tasks of all of `stage`.
    pub fn new(stage: &'a Stage, known: &'a dyn Known) -> Self {
        // By term: the steps down to the nearest sparse load.
        let mut depths: Vec<usize> = Vec::with_capacity(stage.terms.len());
        for term in &stage.terms {
            let below = term.inputs().iter().map(|&input| depths[input].saturating_add(1)).min();
            depths.push(if term.as_load().is_some_and(|load| load.info.is_sparse()) {
                0
            } else {
                below.unwrap_or(usize::MAX)
            });
        }
        let is_sparse = depths.into_iter().map(|depth| depth <= MAX_SPARSE_DEPTH).collect();
        let (position, kept) = (vec![0; stage.extents.len()], vec![None; stage.terms.len()]);
        Self {
            stage,
            known,
            is_sparse,
            position,
            kept,
            stack: Vec::new(),
            is_in_unit: false,
            is_finished: false,
        }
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

    /// Whether the present tile of a term is known to be zero. Its own loops must be at their start.
    fn is_zero(&mut self, at: usize) -> bool {
        let (term, loops) = (&self.stage.terms[at], &self.stage.placements[at].loops);
        if !self.is_sparse[at] {
            return false;
        }
        if let Some(load) = term.as_load() {
            return self.known.is_zero(at, &self.region(load.axes.iter().copied()));
        }
        while term.adds_zero(|input| self.is_zero(input)) {
            if !self.advance(loops) {
                return term.keeps_zero(|input| self.is_zero(input));
            }
        }
        loops.iter().for_each(|&label| self.position[label] = 0);
        false
    }

    /// Whether a step's present turn changes nothing.
    fn is_idle(&mut self, at: usize, accumulate: bool) -> bool {
        let (term, loops) = (&self.stage.terms[at], &self.stage.placements[at].loops);
        if !self.is_sparse[at] || !term.adds_zero(|input| self.is_zero(input)) {
            return false;
        }
        // The last turn also runs `finish`.
        let is_last = loops.iter().all(|&label| self.position[label] + 1 == self.turns(label));
        !(is_last && term.finishes())
            || (!accumulate && term.keeps_zero(|input| self.is_zero(input)))
    }

    /// Begins the next unit that is not written yet. Returns its first task, if that is to restore it.
    fn begin_unit(&mut self) -> Option<Task> {
        let (stage, root) = (self.stage, self.stage.terms.len() - 1);
        while !self.is_finished {
            let done = self.known.turns_done(&self.region(stage.target_axes.iter().copied()));
            if done == usize::MAX {
                self.is_finished = !self.advance(&stage.placements[root].outer_loops);
                continue;
            }
            (0..done).for_each(|_| _ = self.advance(&stage.placements[root].loops));
            self.stack.push(Frame { term: root, next_input: 0, accumulate: done > 0 });
            self.is_in_unit = true;
            let labels = stage.terms[root].labels.iter().copied().map(Some);
            return (done > 0).then(|| Task::Restore { region: self.region(labels) });
        }
        None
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
        if !self.is_in_unit
            && let Some(restore) = self.begin_unit()
        {
            return Some(restore);
        }
        while let Some(Frame { term: at, next_input, accumulate }) = self.stack.pop() {
            let is_skipped = next_input == 0 && self.is_idle(at, accumulate);
            let Some(&input) = terms[at].inputs().get(next_input).filter(|_| !is_skipped) else {
                let region = self
                    .region(terms[at].labels.iter().chain(terms[at].reduced()).copied().map(Some));
                let turn = |turn, &label: &Label| turn * self.turns(label) + self.position[label];
                let turns = placements[at].loops.iter().fold(0, turn) + 1;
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
                    false => Task::Run { term: at, region, accumulate, last, turns },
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
        if !std::mem::take(&mut self.is_in_unit) {
            return None;
        }
        let region = self.region(target_axes.iter().copied());
        self.is_finished = !self.advance(&placements[terms.len() - 1].outer_loops);
        Some(Task::Write { region })
    }
}
