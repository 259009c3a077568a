//! The search for tiles: halve until the stage fits, then trade one label's tile for another's.

use einstream_tensor::Medium;

use super::{Estimate, Model, Tiling, Tree};
use crate::Interrupt;
use crate::machine::Machine;
use crate::term::Label;

/// About what judging one term of one tiling costs.
const SECONDS_PER_TERM: f64 = 2.5e-7;

/// The share of a stage's time that may go into improving its tiles, and the limit in seconds.
const STAGE_SHARE: (f64, f64) = (0.004, 0.05);

/// The same for trying other cuts and orders of a whole job, which may always take `MIN_SECONDS`.
const JOB_SHARE: (f64, f64) = (0.01, 0.4);
const MIN_SECONDS: f64 = 0.004;

/// With more labels than this, only those of the largest tiles are tried.
const MAX_LABELS: usize = 24;

/// The thinnest panel that the kernels still run well on.
const THIN_TILE: usize = 128;

/// How much searching has been done, in terms judged. It is counted, not timed, so that plans repeat.
pub struct Effort {
    spent: f64,
    interrupt: Interrupt,
}

impl Effort {
    pub fn new(interrupt: Interrupt) -> Self {
        Self { spent: 0.0, interrupt }
    }

    /// Whether a job whose best plan takes `seconds` is worth more search.
    pub fn allows_more(&self, seconds: f64) -> bool {
        self.spent * SECONDS_PER_TERM < (seconds * JOB_SHARE.0).clamp(MIN_SECONDS, JOB_SHARE.1)
    }
}

#[derive(Clone)]
struct State {
    tiling: Tiling,
    estimate: Estimate,
}

impl State {
    fn beats(&self, other: &Self) -> bool {
        self.estimate.totals.seconds < other.estimate.totals.seconds * (1.0 - 1e-4)
    }
}

struct Search<'a, 'b> {
    model: &'b mut Model<'a>,
    /// By label: the tiles to choose from, largest first.
    choices: Vec<Vec<usize>>,
    spent: f64,
    interrupt: Interrupt,
}

/// The best tiling found that fits the model's budget. What the search cost is added to `effort`.
pub fn optimise(model: &mut Model<'_>, effort: &mut Effort) -> Option<Tiling> {
    if effort.interrupt.is_raised() {
        return None;
    }
    let tree = model.tree;
    let tiling = Tiling { tiles: tree.extents.clone(), writes_behind: false };
    let whole = State { estimate: model.estimate(&tiling), tiling };
    let limit = if effort.allows_more(f64::INFINITY) { STAGE_SHARE.1 } else { MIN_SECONDS / 4.0 };
    let worth = |state: &State| {
        (state.estimate.totals.seconds * STAGE_SHARE.0).min(limit) / SECONDS_PER_TERM
    };
    if whole.estimate.memory.peak <= model.budget && worth(&whole) < 20.0 * tree.terms.len() as f64
    {
        return Some(whole.tiling);
    }
    let choices = (0..tree.extents.len()).map(|label| choices(tree, label)).collect();
    let mut search = Search { model, choices, spent: 0.0, interrupt: effort.interrupt.clone() };
    let first = search.fit(whole.clone(), None)?;
    let allowance = search.spent + worth(&first);
    let mut best = search.improve(first, allowance);
    // A label that stays whole, or starts thin, leads to another resident block, which trading
    // seldom reaches.
    if whole.estimate.memory.peak > search.model.budget {
        for label in search.labels(&whole) {
            let thin = search.choices[label].iter().copied().find(|&tile| tile <= THIN_TILE);
            for tile in [tree.extents[label]]
                .into_iter()
                .chain(thin.filter(|&tile| tile < tree.extents[label]))
            {
                let start = search.with(&whole, label, tile);
                if search.spent < allowance
                    && let Some(start) = search.fit(start, Some(label))
                {
                    let other = search.improve(start, allowance);
                    best = if other.beats(&best) { other } else { best };
                }
            }
        }
    }
    // Tiles like the chunks of a sparse input skip the most, but no path of small changes leads there.
    let mut like_chunks = whole.tiling.clone();
    for load in
        tree.terms.iter().filter_map(|term| term.as_load()).filter(|load| load.info.is_sparse())
    {
        for (label, &chunk) in load
            .axes
            .iter()
            .zip(load.info.chunks.iter().flatten())
            .filter_map(|(axis, chunk)| Some(((*axis)?, chunk)))
        {
            like_chunks.tiles[label] =
                chunk.next_multiple_of(quantum(tree, label)).min(tree.extents[label]);
        }
    }
    if like_chunks != whole.tiling {
        best = search.restart(like_chunks, worth(&best) / 2.0, best);
    }
    // Last, because tiles that were chosen around a second buffer do not grow back into its room.
    if search.model.tree.target.medium != Medium::Memory {
        let behind = Tiling { writes_behind: true, ..best.tiling.clone() };
        best = search.restart(behind, worth(&best) / 2.0, best);
    }
    effort.spent += search.spent;
    Some(best.tiling)
}

/// The least memory in which a tree's tiles fit.
pub fn least_bytes(tree: &Tree, machine: &Machine) -> f64 {
    let mut model = Model::new(tree, machine, 0.0);
    let mut peak = |tiles| model.estimate(&Tiling { tiles, writes_behind: false }).memory.peak;
    let smallest = peak((0..tree.extents.len()).map(|label| quantum(tree, label)).collect());
    peak(tree.extents.clone()).min(smallest.max(machine.min_tile_bytes as f64))
}

/// A label's tiles are multiples of this: an encoded chunk of the target is written whole.
fn quantum(tree: &Tree, label: Label) -> usize {
    let chunks = tree.target.chunks.as_ref().filter(|_| tree.target.medium == Medium::Coded);
    let axis = tree.target_axes.iter().position(|&axis| axis == Some(label));
    chunks.zip(axis).map_or(1, |(chunks, axis)| chunks[axis].min(tree.extents[label]))
}

/// Tiles that cut a label evenly, or at the edges of stored chunks, or into powers of two.
fn choices(tree: &Tree, label: Label) -> Vec<usize> {
    let (extent, quantum) = (tree.extents[label], quantum(tree, label));
    let loads =
        tree.terms.iter().filter_map(|term| term.as_load()).map(|load| (&load.info, &load.axes));
    let chunks: Vec<usize> = (loads.chain([(&tree.target, &tree.target_axes)]))
        .filter_map(|(info, axes)| {
            Some(info.chunks.as_ref()?[axes.iter().position(|&a| a == Some(label))?])
        })
        .collect();
    let mut tiles = vec![extent, 1];
    let mut count = 2;
    while count < extent {
        let even = extent.div_ceil(count);
        tiles.push(if even >= 64 { even.next_multiple_of(8) } else { even });
        tiles.extend(chunks.iter().map(|&chunk| even.next_multiple_of(chunk.max(1))));
        tiles.push(1 << even.ilog2());
        count += count.div_ceil(6);
    }
    tiles.iter_mut().for_each(|tile| *tile = tile.next_multiple_of(quantum).min(extent));
    tiles.sort_unstable_by(|a, b| b.cmp(a));
    tiles.dedup();
    tiles
}

impl Search<'_, '_> {
    fn judge(&mut self, tiling: Tiling) -> State {
        // A term of many labels counts as several.
        self.spent +=
            self.model.tree.terms.iter().map(|term| 1 + term.labels.len() / 4).sum::<usize>()
                as f64;
        State { estimate: self.model.estimate(&tiling), tiling }
    }

    fn with(&mut self, state: &State, label: Label, tile: usize) -> State {
        let mut tiling = state.tiling.clone();
        tiling.tiles[label] = tile;
        self.judge(tiling)
    }

    fn fits(&self, state: &State) -> bool {
        state.estimate.memory.peak <= self.model.budget
    }

    /// The labels worth changing: all of a small tree, else those that span the most memory.
    fn labels(&self, state: &State) -> Vec<Label> {
        let (tree, tiles) = (self.model.tree, &state.tiling.tiles);
        let mut spans = vec![0.0f64; tiles.len()];
        for term in &tree.terms {
            let len: f64 = term.labels.iter().map(|&label| tiles[label] as f64).product();
            let can_shrink = |label: &&Label| self.choices[**label].last() != Some(&tiles[**label]);
            term.labels.iter().filter(can_shrink).for_each(|&label| spans[label] += len);
        }
        let mut labels: Vec<Label> = (0..tiles.len()).collect();
        labels.sort_by(|&a, &b| spans[b].total_cmp(&spans[a]));
        labels.truncate(MAX_LABELS);
        labels
    }

    /// The largest tile of at most half the present one, or else the smallest; `None` if it is that.
    fn half(&self, state: &State, label: Label) -> Option<usize> {
        let (tile, choices) = (state.tiling.tiles[label], &self.choices[label]);
        let half = choices.iter().find(|&&choice| choice <= tile.div_ceil(2) + tile / 16);
        half.or(choices.last()).copied().filter(|&half| half < tile)
    }

    /// Halves, again and again, the label that frees memory most cheaply.
    fn fit(&mut self, mut state: State, frozen: Option<Label>) -> Option<State> {
        while !self.fits(&state) {
            if self.interrupt.is_raised() {
                return None;
            }
            let mut best: Option<(f64, State)> = None;
            for label in self.labels(&state).into_iter().filter(|&label| Some(label) != frozen) {
                let Some(half) = self.half(&state, label) else { continue };
                let next = self.with(&state, label, half);
                let load = |state: &State| state.estimate.buffer_bytes + state.estimate.memory.peak;
                // The first cut frees nothing where a second buffer appears, but the next will.
                let freed = (load(&state) / load(&next)).ln().max(1e-3);
                let slowdown = (next.estimate.totals.seconds / state.estimate.totals.seconds).ln();
                let price = (slowdown.max(0.0) + 1e-3) / freed;
                if best.as_ref().is_none_or(|best| price < best.0) {
                    best = Some((price, next));
                }
            }
            state = best?.1;
        }
        Some(state)
    }

    /// The better of `best` and what `effort` more makes of `start`.
    fn restart(&mut self, start: Tiling, effort: f64, best: State) -> State {
        let start = self.judge(start);
        let other = self.fit(start, None).map(|start| self.improve(start, self.spent + effort));
        other.filter(|other| other.beats(&best)).unwrap_or(best)
    }

    /// `state` with the largest tile for `label` that makes it fit.
    fn repair(&mut self, state: &State, label: Label) -> Option<State> {
        let mut low =
            self.choices[label].partition_point(|&tile| tile >= state.tiling.tiles[label]);
        let (mut high, mut found) = (self.choices[label].len(), None);
        while low < high {
            let middle = (low + high) / 2;
            let next = self.with(state, label, self.choices[label][middle]);
            if self.fits(&next) {
                (high, found) = (middle, Some(next));
            } else {
                low = middle + 1;
            }
        }
        found
    }

    /// Takes the best of the neighbouring tilings until none is better.
    fn improve(&mut self, mut state: State, allowance: f64) -> State {
        loop {
            let mut labels = self.labels(&state);
            let tiled =
                (0..self.choices.len()).filter(|&l| state.tiling.tiles[l] < self.choices[l][0]);
            labels.extend(tiled.filter(|label| !labels.contains(label)).collect::<Vec<_>>());
            let before = state.clone();
            for &label in &labels {
                let origin = state.clone();
                let at = self.choices[label]
                    .partition_point(|&tile| tile > origin.tiling.tiles[label])
                    as isize;
                let steps = [1, -1, 2, -2, 5, -5, 11, -11, 23, 47].map(|step| at + step);
                let last = self.choices[label].len() as isize - 1;
                let mut moves: Vec<isize> =
                    steps.iter().chain(&[0]).map(|to| *to.clamp(&0, &last)).collect();
                moves.sort_unstable();
                moves.dedup();
                for to in moves.into_iter().filter(|&to| to != at) {
                    if self.spent >= allowance {
                        return state;
                    }
                    let next = self.with(&origin, label, self.choices[label][to as usize]);
                    state = self.best_of(state, next, &labels, label);
                }
            }
            if !state.beats(&before) {
                return state;
            }
        }
    }

    /// The better of `best` and `next`, where `next` may shrink one label but `changed` to fit.
    fn best_of(&mut self, mut best: State, next: State, labels: &[Label], changed: Label) -> State {
        if self.fits(&next) {
            return if next.beats(&best) { next } else { best };
        }
        for &label in labels.iter().filter(|&&label| label != changed) {
            if let Some(repaired) =
                self.repair(&next, label).filter(|repaired| repaired.beats(&best))
            {
                best = repaired;
            }
        }
        best
    }
}
