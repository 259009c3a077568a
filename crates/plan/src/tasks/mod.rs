//! A stage's tasks, drawn one at a time: a stage may have millions.

mod zeros;

use einstream_tensor::{Dims, Reduction, Region};

use crate::plan::Stage;
use crate::term::Label;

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
        /// The turns that it stands for.
        count: u64,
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
#[derive(Clone, Copy)]
struct Frame {
    term: usize,
    next_input: usize,
    accumulate: bool,
    /// Whether zeros are left out: always in a sum, and in a minimum or a maximum once it has met one.
    skips_zeros: bool,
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

    /// Whether a unit that is zero needs no task at all.
    fn leaves_out_zeros(&self) -> bool {
        false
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
    /// By label: how many tiles from there count as one. It is 1 except while zeros are looked for.
    spans: Vec<usize>,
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
        let (position, kept) = (vec![0; stage.extents.len()], vec![None; stage.terms.len()]);
        Self {
            stage,
            known,
            is_sparse: zeros::sparse_terms(&stage.terms),
            spans: vec![1; stage.extents.len()],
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
            (
                start,
                (self.spans[label] * self.stage.tiles[label])
                    .min(self.stage.extents[label] - start),
            )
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

    /// The present part of a step's loop nest.
    fn nest_region(&self, at: usize) -> Region {
        let term = &self.stage.terms[at];
        self.region(term.labels.iter().chain(term.reduced()).copied().map(Some))
    }

    /// Puts a step on the stack, at the first turn that is left.
    fn begin_step(&mut self, term: usize, accumulate: bool) {
        let is_sum =
            self.stage.terms[term].as_step().is_some_and(|step| step.reduction() == Reduction::Sum);
        self.stack.push(Frame { term, next_input: 0, accumulate, skips_zeros: is_sum });
    }

    /// Passes over the turns of a step, from the present one, that take only zeros.
    fn skip_turns(&mut self, frame: Frame) -> Task {
        let Frame { term, accumulate, .. } = frame;
        let loops = &self.stage.placements[term].loops;
        let stretch = self.longest_stretch(loops, |tasks| tasks.takes_zero(term));
        let (region, count) = self.measure(term, loops, stretch);
        self.pass(loops, stretch);
        let is_last = !self.advance(loops);
        if !is_last {
            self.stack.push(frame);
        }
        Task::Skip { term, region, clear: is_last && !accumulate, count }
    }

    /// Passes over the units, from the present one, that are zero.
    fn skip_units(&mut self) -> Task {
        let root = self.stage.terms.len() - 1;
        let placement = &self.stage.placements[root];
        let stretch = self.longest_stretch(&placement.outer_loops, |tasks| tasks.is_zero(root));
        let loops: Dims<Label> =
            placement.outer_loops.iter().chain(&placement.loops).copied().collect();
        let (region, count) = self.measure(root, &loops, stretch);
        self.pass(&loops, stretch);
        self.is_finished = !self.advance(&loops);
        Task::Skip { term: root, region, clear: false, count }
    }

    /// Begins the next unit that is not written yet. Returns its first task, if that is to restore it,
    /// or the task that passes over units of zeros.
    fn begin_unit(&mut self) -> Option<Task> {
        let (stage, root) = (self.stage, self.stage.terms.len() - 1);
        while !self.is_finished {
            let done = self.known.turns_done(&self.region(stage.target_axes.iter().copied()));
            if done == usize::MAX {
                self.is_finished = !self.advance(&stage.placements[root].outer_loops);
                continue;
            }
            // A stage of one unit has no stretch of them.
            let has_units = !stage.placements[root].outer_loops.is_empty();
            if done == 0 && has_units && self.known.leaves_out_zeros() && self.is_zero(root) {
                return Some(self.skip_units());
            }
            (0..done).for_each(|_| _ = self.advance(&stage.placements[root].loops));
            self.begin_step(root, done > 0);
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
            && let Some(task) = self.begin_unit()
        {
            return Some(task);
        }
        while let Some(mut frame) = self.stack.pop() {
            let Frame { term: at, next_input, accumulate, skips_zeros } = frame;
            if next_input == 0 && self.takes_zero(at) {
                if skips_zeros && self.is_needless(at, accumulate) {
                    return Some(self.skip_turns(frame));
                }
                frame.skips_zeros = true;
            }
            let Some(&input) = terms[at].inputs().get(next_input) else {
                let region = self.nest_region(at);
                let turn = |turn, &label: &Label| turn * self.turns(label) + self.position[label];
                let turns = placements[at].loops.iter().fold(0, turn) + 1;
                let last = !self.advance(&placements[at].loops);
                if !last {
                    self.stack.push(Frame { next_input: 0, accumulate: true, ..frame });
                }
                return Some(Task::Run { term: at, region, accumulate, last, turns });
            };
            self.stack.push(Frame { next_input: next_input + 1, ..frame });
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
                None => self.begin_step(input, false),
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
