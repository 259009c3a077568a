//! The search for tiles.
//!
//! It has two moves. *Fitting* halves tiles until the stage fits the budget. *Improving* then changes
//! one label's tile at a time, and shrinks another's to make room if it must. That finds a local
//! optimum, so both are run from several starts: the untiled stage, each label pinned whole or thin,
//! the slices of its order, the chunks of sparse inputs, the rows of the largest file, and the best so far with its result written
//! behind, or on lanes.
//!
//! Some labels are *tied*, and always have equal tiles: those that the steps of one class reduce. If the tree
//! has orbits, a second search also ties the labels that they move.

use einstream_tensor::{ArrayInfo, Medium};

use super::choices::{least_tile, tile_choices};
use super::model::{Estimate, Model};
use super::parallel::lanes_to_try;
use super::{Tiling, Tree};
use crate::effort::Effort;
use crate::lanes::{Lanes, Sharing};
use crate::machine::Machine;
use crate::term::{Label, Load, Term, points};

/// A stage that fits whole is left whole, unless it is worth judging at least this many tilings.
const MIN_TILINGS: f64 = 20.0;

/// Judging a term counts as one estimate of effort, and one more for this many of its labels.
const LABELS_PER_ESTIMATE: usize = 4;

/// So many later terms of a class count as one estimate.
const REPEATS_PER_ESTIMATE: usize = 3;

/// With more labels than this, only those of the largest tiles are tried.
const MAX_LABELS: usize = 24;

/// The thinnest panel that the kernels still run well on.
const THIN_TILE: usize = 128;

/// A tiling beats another only if it saves this share of the time, so that the search comes to an end.
const MIN_GAIN: f64 = 1e-4;

/// A late start gets this share of the stage's allowance, on top of what was spent before.
const RESTART_SHARE: f64 = 0.5;

/// Lanes that share units save no partial sums, so none of their units may take longer than this.
const MAX_LANE_UNIT_SECONDS: f64 = 60.0;

/// Lanes count their items, which a float does exactly up to here.
const MAX_LANE_ITEMS: f64 = (1u64 << 53) as f64;

/// Of the lanes that fit, this many of the most promising are improved.
const LANES_TO_IMPROVE: usize = 3;

/// A tile counts as half of another even if it is larger than that by the other over this. Choices are
/// rounded up, and the next smaller one may be far below a half.
const HALF_SLACK_DIVISOR: usize = 16;

/// In fitting, a halving counts as freeing at least this, and as losing this much more than it does.
/// Both are logarithms of ratios. Of halvings that lose nothing, the one that frees most then wins.
const MIN_LOG_CHANGE: f64 = 1e-3;

/// How far improving jumps in a label's list of choices, which has the largest tile first. The long
/// jumps get past tiles that are worse than both their neighbours, and the first always reaches the whole
/// extent, which needs no loop.
const JUMPS: [isize; 11] = [isize::MIN, -11, -5, -2, -1, 1, 2, 5, 11, 23, 47];

/// The best tiling found that fits the model's budget. What the search cost is added to `effort`.
/// `slices` are those that the tree's order was found for, if any.
pub fn optimise(
    model: &mut Model<'_>,
    slices: &[(Label, usize)],
    effort: &mut Effort,
) -> Option<Tiling> {
    if effort.is_interrupted() {
        return None;
    }
    let tree = model.tree();
    let tiling = Tiling::whole(tree, model.machine().threads);
    let whole = Judged { estimate: model.estimate(&tiling), tiling };
    let is_worth_search = effort.stage_allowance(whole.seconds())
        >= MIN_TILINGS * distinct_terms(tree).count() as f64;
    if model.fits(&whole.estimate) && !is_worth_search {
        return Some(whole.tiling);
    }
    let ties = ties_of_classes(tree);
    let groups = model.groups();
    let orbit_ties: Vec<_> = groups.units.ties().chain(groups.turns.ties()).collect();
    let mut starts = vec![(whole.clone(), ties.clone())];
    if !orbit_ties.is_empty() {
        let tiling = Tiling { uses_orbits: true, ..whole.tiling };
        starts.push((Judged { tiling, ..whole }, [ties, orbit_ties].concat()));
    }
    let mut best: Option<Judged> = None;
    for (start, ties) in starts {
        let mut search = Search::new(model, effort, &ties);
        let found = search.try_all_starts(&start, slices);
        let spent = search.spent;
        effort.spend(spent);
        best = best.into_iter().chain(found).reduce(|a, b| if b.beats(&a) { b } else { a });
    }
    Some(best?.tiling)
}

/// The corresponding labels that steps of one class reduce.
fn ties_of_classes(tree: &Tree) -> Vec<(Label, Label)> {
    let mut ties = Vec::new();
    for (at, &class) in tree.classes.iter().enumerate() {
        // The riders' labels are matched with the result's in another way.
        if class != at && at != tree.result() && tree.riders.is_empty() {
            ties.extend(
                tree.terms[class]
                    .reduced()
                    .iter()
                    .copied()
                    .zip(tree.terms[at].reduced().iter().copied()),
            );
        }
    }
    ties
}

/// The first term of each class. The others are cheap to judge, being twins as a rule.
fn distinct_terms(tree: &Tree) -> impl Iterator<Item = &Term> {
    tree.terms
        .iter()
        .zip(&tree.classes)
        .enumerate()
        .filter(|&(at, (_, &class))| at == class)
        .map(|(_, (term, _))| term)
}

/// The least memory in which a tree's tiles fit.
pub fn least_bytes(tree: &Tree, machine: &Machine) -> f64 {
    let mut model = Model::new(tree, machine, 0.0);
    let tiles = (0..tree.extents.len()).map(|label| least_tile(tree, label)).collect();
    let smallest_bytes = model.estimate(&Tiling::plain(tiles, machine.threads)).memory.peak;
    let whole_bytes = model.estimate(&Tiling::whole(tree, machine.threads)).memory.peak;
    whole_bytes.min(smallest_bytes.max(machine.min_tile_bytes as f64))
}

/// A tiling, and what the model says of it.
#[derive(Clone)]
struct Judged {
    tiling: Tiling,
    estimate: Estimate,
}

impl Judged {
    fn seconds(&self) -> f64 {
        self.estimate.totals.seconds
    }

    fn beats(&self, other: &Self) -> bool {
        self.seconds() < other.seconds() * (1.0 - MIN_GAIN)
    }

    /// Whether each of several lanes has work, and little of it would be lost in a crash.
    fn suits_its_lanes(&self) -> bool {
        let Lanes { count, sharing, .. } = self.tiling.lanes;
        let items = self.estimate.lane_items;
        let item_seconds = self.seconds() * count as f64 / items;
        (count as f64..MAX_LANE_ITEMS).contains(&items)
            && (sharing == Sharing::Sum || item_seconds <= MAX_LANE_UNIT_SECONDS)
    }

    /// Becomes `other`, if that is better.
    fn keep_better(&mut self, other: Self) {
        if other.beats(self) {
            *self = other;
        }
    }

    /// What going from this tiling to `smaller` loses in time, for what it frees in memory.
    fn price_of(&self, smaller: &Self) -> f64 {
        let footprint = |judged: &Self| judged.estimate.buffer_bytes + judged.estimate.memory.peak;
        // A label's first halving frees nothing where a second buffer appears, but the next will.
        let freed = (footprint(self) / footprint(smaller)).ln().max(MIN_LOG_CHANGE);
        let lost = (smaller.seconds() / self.seconds()).ln().max(0.0) + MIN_LOG_CHANGE;
        lost / freed
    }
}

/// The search for one stage. Its effort is counted in estimates, as in [`Effort`].
struct Search<'a, 'b> {
    tree: &'a Tree,
    model: &'b mut Model<'a>,
    /// The job's effort before this stage.
    effort: &'b Effort,
    /// By label: the least of the labels that it is tied to, which stands for them all.
    leaders: Vec<Label>,
    /// By label: the tiles to choose from, largest first.
    choices: Vec<Vec<usize>>,
    /// The effort of judging one tiling.
    tiling_effort: f64,
    spent: f64,
}

impl<'a, 'b> Search<'a, 'b> {
    fn new(model: &'b mut Model<'a>, effort: &'b Effort, ties: &[(Label, Label)]) -> Self {
        let tree = model.tree();
        let labels = 0..tree.extents.len();
        let mut leaders: Vec<Label> = labels.clone().collect();
        for &(a, b) in ties {
            let [kept, dropped] = [leaders[a].min(leaders[b]), leaders[a].max(leaders[b])];
            leaders
                .iter_mut()
                .filter(|leader| **leader == dropped)
                .for_each(|leader| *leader = kept);
        }
        let mut choices: Vec<Vec<usize>> = Vec::with_capacity(leaders.len());
        for label in labels {
            let leader = leaders[label];
            choices.push(if leader == label { tile_choices(tree, label) } else { Vec::new() });
            let least = least_tile(tree, label);
            choices[leader]
                .retain(|&tile| tile.is_multiple_of(least) || tile == tree.extents[label]);
        }
        let term_efforts =
            distinct_terms(tree).map(|term| 1 + term.labels.len() / LABELS_PER_ESTIMATE);
        let tiling_effort = (term_efforts.sum::<usize>()
            + (tree.terms.len() - distinct_terms(tree).count()) / REPEATS_PER_ESTIMATE)
            as f64;
        Self { tree, model, effort, leaders, choices, tiling_effort, spent: 0.0 }
    }

    /// The best tiling from all starts, or `None` if not even the smallest tiles fit.
    fn try_all_starts(&mut self, whole: &Judged, slices: &[(Label, usize)]) -> Option<Judged> {
        let first = self.fit(whole.clone(), None)?;
        let limit = self.spent + self.effort.stage_allowance(first.seconds());
        let mut best = self.improve(first, limit);
        if !self.fits(whole) {
            self.try_pinned_labels(whole, limit, &mut best);
        }
        if !slices.is_empty() {
            let sliced = self.with_slices(whole, slices);
            self.restart(sliced.tiling, &mut best);
        }
        // Tiles like the chunks of a sparse input skip the most, but no path of small changes leads there.
        let like_chunks = like_chunks_of(self.tree, &whole.tiling, ArrayInfo::is_sparse);
        if like_chunks != whole.tiling {
            self.restart(like_chunks, &mut best);
        }
        if let Some(like_rows) = self.like_rows_of_file(&best.tiling) {
            self.restart(like_rows, &mut best);
        }
        // Last, because tiles that were chosen around a second buffer do not grow back into its room.
        if self.tree.target.medium != Medium::Memory {
            self.restart(Tiling { writes_behind: true, ..best.tiling.clone() }, &mut best);
        }
        self.try_lanes(&mut best);
        Some(best)
    }

    /// `whole` with the choices that come nearest to `slices`.
    fn with_slices(&mut self, whole: &Judged, slices: &[(Label, usize)]) -> Judged {
        let mut sliced = whole.clone();
        for &(label, most) in slices {
            let label = self.leaders[label];
            if let Some(&tile) = self.choices[label].iter().find(|&&tile| tile <= most) {
                sliced = self.with_tile(&sliced, label, tile);
            }
        }
        sliced
    }

    /// `present` with tiles that are one run of the largest plain file, and no larger than before; `None` if
    /// they are that already. To get there one tile must grow as another shrinks, and either alone is worse.
    fn like_rows_of_file(&self, present: &Tiling) -> Option<Tiling> {
        let is_contiguous =
            |load: &&Load| load.info.medium == Medium::Plain && load.info.chunks.is_none();
        let files = self.tree.loads().filter(is_contiguous);
        let file = files.max_by(|a, b| a.info.bytes().total_cmp(&b.info.bytes()))?;
        let labels = file.info.order.iter().rev().filter_map(|&axis| file.axes[axis]);
        let mut room: f64 = labels.clone().map(|label| present.tiles[label] as f64).product();
        let mut tiling = present.clone();
        for label in labels {
            let choices = &self.choices[self.leaders[label]];
            let tile = *choices.iter().find(|&&tile| tile as f64 <= room).or(choices.last())?;
            tiling.tiles[label] = tile;
            room /= tile as f64;
        }
        (tiling != *present).then_some(tiling)
    }

    /// Fits the best tiling on one lane to each way of running several, and improves the best few.
    fn try_lanes(&mut self, best: &mut Judged) {
        let allowance =
            self.effort.stage_allowance(best.seconds() * self.model.machine().search_factor());
        if allowance < MIN_TILINGS * self.tiling_effort {
            return;
        }
        // Halving seldom ends at the edges of compressed chunks, and a lane has room for few of them.
        let like_chunks =
            like_chunks_of(self.tree, &best.tiling, |info| info.medium == Medium::Coded);
        let mut starts = Vec::new();
        for lanes in lanes_to_try(self.tree, best.tiling.uses_orbits, self.model.machine()) {
            starts.extend(self.start_on(lanes, &like_chunks));
        }
        starts.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        for start in starts.into_iter().take(LANES_TO_IMPROVE) {
            let improved = self.improve(start, self.spent + allowance * RESTART_SHARE);
            if improved.suits_its_lanes() {
                best.keep_better(improved);
            }
        }
    }

    /// `present` on `lanes`, with tiles so small that each lane has work, and that all fit.
    fn start_on(&mut self, lanes: Lanes, present: &Tiling) -> Option<Judged> {
        let writes_behind = lanes.reads_ahead() && lanes.sharing == Sharing::Units;
        let tiles = present.tiles.clone();
        let mut start =
            self.judge(Tiling { tiles, writes_behind, uses_orbits: present.uses_orbits, lanes });
        let result = &self.tree.terms[self.tree.result()];
        let divided = match lanes.sharing {
            Sharing::Units => &result.labels[..],
            Sharing::Sum => result.reduced(),
        };
        while start.estimate.lane_items < lanes.count as f64 {
            let mut halvings = Vec::new();
            for &label in divided.iter().take(MAX_LABELS) {
                let label = self.leaders[label];
                let Some(half) = self.half_tile(&start, label) else { continue };
                halvings.push(self.with_tile(&start, label, half));
            }
            start = halvings.into_iter().min_by(|a, b| a.seconds().total_cmp(&b.seconds()))?;
        }
        self.fit(start, None)
    }

    /// Starts with each label in turn kept whole, and kept thin, while the others are fitted. That
    /// changes which term is resident, which improving alone seldom does.
    fn try_pinned_labels(&mut self, whole: &Judged, limit: f64, best: &mut Judged) {
        for label in self.largest_labels(whole) {
            let extent = self.tree.extents[label];
            let thin = self.choices[label].iter().copied().find(|&tile| tile <= THIN_TILE);
            for tile in [Some(extent), thin.filter(|&tile| tile < extent)].into_iter().flatten() {
                let start = self.with_tile(whole, label, tile);
                if self.spent < limit
                    && let Some(fitted) = self.fit(start, Some(label))
                {
                    best.keep_better(self.improve(fitted, limit));
                }
            }
        }
    }

    /// Fits and improves `start`, with an allowance of its own.
    fn restart(&mut self, start: Tiling, best: &mut Judged) {
        let start = self.judge(start);
        if let Some(fitted) = self.fit(start, None) {
            let limit = self.spent + self.effort.stage_allowance(best.seconds()) * RESTART_SHARE;
            best.keep_better(self.improve(fitted, limit));
        }
    }

    /// Halves, again and again, the tile that frees memory most cheaply, but never that of `pinned`.
    /// It takes whatever effort it needs.
    fn fit(&mut self, mut present: Judged, pinned: Option<Label>) -> Option<Judged> {
        while !self.fits(&present) {
            if self.effort.is_interrupted() {
                return None;
            }
            present = self.cheapest_halving(&present, pinned)?;
        }
        Some(present)
    }

    fn cheapest_halving(&mut self, present: &Judged, pinned: Option<Label>) -> Option<Judged> {
        let mut cheapest = None;
        let mut least_price = f64::INFINITY;
        for label in self.largest_labels(present) {
            if Some(label) == pinned {
                continue;
            }
            let Some(half) = self.half_tile(present, label) else { continue };
            let halved = self.with_tile(present, label, half);
            let price = present.price_of(&halved);
            if cheapest.is_none() || price < least_price {
                cheapest = Some(halved);
                least_price = price;
            }
        }
        cheapest
    }

    /// The largest choice of at most about half the present tile, or else the smallest choice.
    /// `None` if the present tile is the smallest.
    fn half_tile(&self, present: &Judged, label: Label) -> Option<usize> {
        let tile = present.tiling.tiles[label];
        let choices = &self.choices[label];
        let about_half = tile.div_ceil(2) + tile / HALF_SLACK_DIVISOR;
        let half = *choices.iter().find(|&&choice| choice <= about_half).or(choices.last())?;
        if half < tile { Some(half) } else { None }
    }

    /// Goes to the best neighbour along each label in turn, until a round over the labels gains
    /// nothing or the effort spent reaches `limit`. `best` must fit.
    fn improve(&mut self, mut best: Judged, limit: f64) -> Judged {
        loop {
            let labels = self.labels_to_improve(&best);
            let before_round = best.clone();
            for &label in &labels {
                let origin = best.clone();
                for tile in self.neighbouring_tiles(&origin, label).into_iter().flatten() {
                    if self.spent >= limit {
                        return best;
                    }
                    let neighbour = self.with_tile(&origin, label, tile);
                    if self.fits(&neighbour) {
                        best.keep_better(neighbour);
                        continue;
                    }
                    for &other in labels.iter().filter(|&&other| other != label) {
                        if let Some(shrunk) = self.shrink_to_fit(&neighbour, other) {
                            best.keep_better(shrunk);
                        }
                    }
                }
            }
            if !best.beats(&before_round) {
                return best;
            }
        }
    }

    /// By jump: the tile that it leads to from the present one of `label`. Jumps stop at the ends of
    /// the list, and one that leads nowhere new gives `None`.
    fn neighbouring_tiles(&self, present: &Judged, label: Label) -> [Option<usize>; JUMPS.len()] {
        let choices = &self.choices[label];
        let from = choices.partition_point(|&tile| tile > present.tiling.tiles[label]);
        let mut previous = None;
        JUMPS.map(|jump| {
            let to = from.saturating_add_signed(jump).min(choices.len() - 1);
            let is_new = to != from && previous != Some(to);
            previous = Some(to);
            is_new.then_some(choices[to])
        })
    }

    /// `too_large` with the largest smaller tile for `label` that makes it fit, by bisection.
    fn shrink_to_fit(&mut self, too_large: &Judged, label: Label) -> Option<Judged> {
        let tile = too_large.tiling.tiles[label];
        let mut low = self.choices[label].partition_point(|&choice| choice >= tile);
        let mut high = self.choices[label].len();
        let mut found = None;
        while low < high {
            let middle = low.midpoint(high);
            let shrunk = self.with_tile(too_large, label, self.choices[label][middle]);
            if self.fits(&shrunk) {
                high = middle;
                found = Some(shrunk);
            } else {
                low = middle + 1;
            }
        }
        found
    }

    /// Up to [`MAX_LABELS`] labels, by how much memory shrinking each could free, the most first.
    fn largest_labels(&self, present: &Judged) -> Vec<Label> {
        let tiles = &present.tiling.tiles;
        // By label: the elements of the tiles that have it, or none if it cannot shrink.
        let mut elements = vec![0.0f64; tiles.len()];
        for term in &self.tree.terms {
            let tile_len = points(&term.labels, tiles);
            for label in term.labels.iter().map(|&label| self.leaders[label]) {
                if self.choices[label].last() != Some(&tiles[label]) {
                    elements[label] += tile_len;
                }
            }
        }
        let mut labels: Vec<Label> =
            (0..tiles.len()).filter(|&label| self.leaders[label] == label).collect();
        labels.sort_by(|&a, &b| elements[b].total_cmp(&elements[a]));
        labels.truncate(MAX_LABELS);
        labels
    }

    /// The largest labels, and any other that is tiled and so might grow back.
    fn labels_to_improve(&self, present: &Judged) -> Vec<Label> {
        let mut labels = self.largest_labels(present);
        for (label, &extent) in self.tree.extents.iter().enumerate() {
            if present.tiling.tiles[label] < extent
                && self.leaders[label] == label
                && !labels.contains(&label)
            {
                labels.push(label);
            }
        }
        labels
    }

    /// `present` with another tile for `label`.
    fn with_tile(&mut self, present: &Judged, label: Label, tile: usize) -> Judged {
        let mut tiling = present.tiling.clone();
        tiling.tiles[label] = tile;
        self.judge(tiling)
    }

    /// Gives each label the tile of its leader first.
    fn judge(&mut self, mut tiling: Tiling) -> Judged {
        for (label, &leader) in
            self.leaders.iter().enumerate().filter(|&(label, &leader)| label != leader)
        {
            // A start that was made for the leader alone may not suit the others.
            if !self.choices[leader].contains(&tiling.tiles[leader]) {
                let larger =
                    self.choices[leader].iter().rfind(|&&tile| tile > tiling.tiles[leader]);
                tiling.tiles[leader] = larger.copied().unwrap_or(self.tree.extents[leader]);
            }
            tiling.tiles[label] = tiling.tiles[leader];
        }
        self.spent += self.tiling_effort;
        let mut estimate = self.model.estimate(&tiling);
        // Lanes that share a sum go through the units in order.
        if tiling.lanes.sharing == Sharing::Sum && !self.model.orbits().units.is_trivial() {
            estimate.lane_items = 0.0;
        }
        Judged { estimate, tiling }
    }

    fn fits(&self, judged: &Judged) -> bool {
        self.model.fits(&judged.estimate)
    }
}

/// `present` with the tiles that are the chunks of the loads that `count`, along their labels.
fn like_chunks_of(tree: &Tree, present: &Tiling, count: fn(&ArrayInfo) -> bool) -> Tiling {
    let mut tiling = present.clone();
    for load in tree.loads().filter(|load| count(&load.info)) {
        for (&axis, &chunk) in load.axes.iter().zip(load.info.chunks.iter().flatten()) {
            if let Some(label) = axis {
                let tile = chunk.next_multiple_of(least_tile(tree, label));
                tiling.tiles[label] = tile.min(tree.extents[label]);
            }
        }
    }
    tiling
}
