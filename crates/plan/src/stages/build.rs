//! The plan for one set of cuts.

use einstream_tensor::{ArrayInfo, Medium};

use super::extract::{Extracted, extract};
use super::outline::Outline;
use super::threads::Threads;
use crate::effort::Effort;
use crate::forecast;
use crate::forest::Forest;
use crate::machine::Machine;
use crate::order::Slices;
use crate::plan::{ArrayId, Plan, Stage, Totals};
use crate::print;
use crate::request::Request;
use crate::tiling::{self, IoThreads, Model, Tiling};

/// A plan whose time is within this factor of doing everything once is not worth another search.
const NEAR_IDEAL: f64 = 1.1;

/// Temporaries in memory may take this share of what the threads leave. Tiles get the rest.
const TEMPORARIES_SHARE: f64 = 0.5;

/// They may take this share if then none goes to scratch.
pub const MAX_TEMPORARIES_SHARE: f64 = 0.8;

/// Makes plans for one forest, with one way of sharing out the budget.
pub struct Builder<'a> {
    pub forest: &'a Forest,
    pub request: &'a Request,
    threads: Threads,
    /// Whether temporaries may stay in memory.
    keeps_temporaries: bool,
    /// Whether stages are to share passes. A plan in which none do is then of no interest.
    has_riders: bool,
}

/// A plan, with what the search for cuts needs to know about it.
pub struct Candidate {
    pub plan: Plan,
    /// By term of the forest: whether it is stored.
    pub cuts: Vec<bool>,
    /// By class of the forest: the time that a cut there might save. It is more than zero for exactly
    /// those that a step reads.
    pub regrets: Vec<f64>,
    /// Whether two steps of one class are both computed in full.
    pub has_equal_steps: bool,
    /// By class of the forest: how many times over it is downloaded, if it is an array on a server.
    pub downloads: Vec<f64>,
}

impl Candidate {
    /// The predicted time.
    pub fn seconds(&self) -> f64 {
        self.plan.totals.seconds
    }

    /// The terms of the forest that a step of this plan reads.
    pub fn inner_terms(&self) -> impl Iterator<Item = usize> {
        (0..self.regrets.len()).filter(|&term| self.regrets[term] > 0.0)
    }
}

/// A stage with its tiles, and what else the cost model says of it.
struct TiledStage {
    stage: Stage,
    /// Its time if it did nothing twice.
    ideal_seconds: f64,
    /// The share of its result's tiles that are not known to be zero.
    stored_share: f64,
}

/// The stages so far.
#[derive(Default)]
struct Tally {
    stages: Vec<Stage>,
    totals: Totals,
    ideal_seconds: f64,
    /// The most that tiles and temporaries in memory take during any of them.
    peak_bytes: f64,
}

impl<'a> Builder<'a> {
    /// The builder that spends memory for speed, on threads and on temporaries.
    pub fn roomy(forest: &'a Forest, request: &'a Request) -> Self {
        Self {
            forest,
            request,
            threads: Threads::ample(forest, request),
            keeps_temporaries: true,
            has_riders: false,
        }
    }

    /// The builder that needs the least memory: one thread, and all temporaries in scratch if they may be.
    pub fn frugal(forest: &'a Forest, request: &'a Request) -> Self {
        let keeps_temporaries = request.restrictions.forbids_scratch;
        Self {
            forest,
            request,
            threads: Threads::least(forest, request),
            keeps_temporaries,
            has_riders: false,
        }
    }

    /// The same builder, for plans with shared passes.
    pub fn with_riders(self) -> Self {
        Self { has_riders: true, ..self }
    }

    /// The stages for these cuts, with their temporaries placed in `room_bytes`; or `None` if they cannot be.
    fn outline(&self, cuts: &[bool], room_bytes: f64) -> Option<Outline> {
        let placed = |share: f64| {
            let mut outline = Outline::new(
                self.forest,
                cuts,
                self.has_riders.then_some(room_bytes * TEMPORARIES_SHARE),
            );
            if outline.has_impossible_temporary() {
                return None;
            }
            if self.keeps_temporaries {
                outline.keep_in_memory(room_bytes * share);
            }
            Some(outline)
        };
        let mut outline = placed(TEMPORARIES_SHARE)?;
        if outline.spills() && self.keeps_temporaries {
            outline =
                placed(MAX_TEMPORARIES_SHARE).filter(|tight| !tight.spills()).unwrap_or(outline);
        }
        let is_allowed = !(outline.spills() && self.request.restrictions.forbids_scratch);
        (is_allowed && (!self.has_riders || outline.has_sound_riders())).then_some(outline)
    }

    /// The plan with these cuts, if it fits the budget.
    pub fn build(&self, cuts: &[bool], effort: &mut Effort) -> Option<Candidate> {
        let room_bytes = self.request.budget_bytes.checked_sub(self.fixed_bytes())? as f64;
        let mut outline = self.outline(cuts, room_bytes)?;

        let machine = Machine { threads: self.threads.compute, ..self.request.machine.clone() };
        let io =
            IoThreads { count: self.threads.io, workspace_bytes: self.threads.io_workspace_bytes };
        let mut tally = Tally::default();
        let mut regrets = vec![0.0; cuts.len()];
        let mut is_computed = vec![false; cuts.len()];
        let mut has_equal_steps = false;
        let mut downloads = vec![0.0; cuts.len()];
        // Stages are tiled in order, because the tiles of one become the chunks that later ones read.
        for (number, resident_bytes) in
            outline.bytes_by_stage(Medium::Memory).into_iter().enumerate()
        {
            let extracted = extract(self.forest, &outline, number, self.request);
            let mut model =
                Model::new(&extracted.tree, &machine, room_bytes - resident_bytes).with_io(io);
            let target = outline.goals[number].root.target;
            let tiled = self.tile_stage(&extracted, target, &mut model, effort)?;
            let class_of = |at: usize| self.forest.classes[extracted.forest_terms[at]];
            let stage = &tiled.stage;
            for at in (0..stage.result())
                .filter(|&at| stage.placements[at].is_live() && stage.rider(at).is_none())
            {
                regrets[class_of(at)] += model.regret(at);
            }
            for at in stage.live_steps().filter(|&at| stage.placements[at].orbit_class.is_none()) {
                has_equal_steps |= std::mem::replace(&mut is_computed[class_of(at)], true);
            }
            for (at, (term, placement)) in stage.terms.iter().zip(&stage.placements).enumerate() {
                if let Some(load) =
                    term.as_load().filter(|load| load.info.link.is_some() && placement.buffers > 0)
                {
                    downloads[class_of(at)] += model.bytes_read(at) / load.info.bytes();
                }
            }
            outline.chunk_like_tiles(&tiled.stage, tiled.stored_share);
            tally.add(tiled, resident_bytes);
        }
        Some(Candidate {
            plan: self.assemble(tally, outline),
            cuts: cuts.to_vec(),
            regrets,
            has_equal_steps,
            downloads,
        })
    }

    /// The least budget in which a plan with these cuts fits, if its temporaries are in scratch where they may be.
    pub fn least_bytes(&self, cuts: &[bool]) -> f64 {
        let outline = Outline::new(self.forest, cuts, None);
        let mut tile_bytes: f64 = 0.0;
        for number in 0..outline.goals.len() {
            let tree = extract(self.forest, &outline, number, self.request).tree;
            tile_bytes = tile_bytes.max(tiling::least_bytes(&tree, &self.request.machine));
        }
        if self.keeps_temporaries {
            let temporary_bytes =
                outline.bytes_by_stage(Medium::Plain).into_iter().fold(0.0, f64::max);
            tile_bytes =
                (tile_bytes + temporary_bytes).max(temporary_bytes / MAX_TEMPORARIES_SHARE);
        }
        tile_bytes + self.fixed_bytes() as f64
    }

    /// What every stage needs besides tiles and temporaries.
    fn fixed_bytes(&self) -> usize {
        self.request.outside_bytes().saturating_add(self.threads.bytes())
    }

    /// Chooses a stage's tiles, if any fit. `model` is left describing them.
    fn tile_stage(
        &self,
        extracted: &Extracted,
        target: ArrayId,
        model: &mut Model<'_>,
        effort: &mut Effort,
    ) -> Option<TiledStage> {
        let tree = &extracted.tree;
        let whole = model.estimate(&Tiling::whole(tree, self.threads.compute));
        let fits_whole = model.fits(&whole);
        if !fits_whole && model.budget_bytes() < self.request.machine.min_tile_bytes as f64 {
            return None;
        }
        let in_this_tree = |&(sliced, tile)| {
            Some((extracted.forest_labels.iter().position(|&label| label == sliced)?, tile))
        };
        let slices: Slices = self.forest.slices.iter().filter_map(in_this_tree).collect();
        let tiling = tiling::optimise(model, &slices, effort)?;
        let estimate = model.estimate(&tiling);
        // Where everything fits at once, what is repeated was chosen freely, and no cut can help.
        let ideal_seconds =
            if fits_whole { estimate.totals.seconds } else { model.ideal_seconds() };

        let mut stage = Stage {
            terms: tree.terms.clone(),
            placements: model.placements().to_vec(),
            extents: tree.extents.clone(),
            letters: print::letters(self.forest, &extracted.forest_labels, tree, &tiling.tiles),
            tiles: tiling.tiles,
            target,
            target_views: tree.target_views.clone(),
            target_axes: tree.target_axes.clone(),
            riders: tree.riders.clone(),
            unit_orbits: model.orbits().units.clone(),
            turn_orbits: model.orbits().turns.clone(),
            lanes: tiling.lanes,
            lane_bytes: 0,
            cache_bytes: 0,
            tile_bytes: 0,
            totals: estimate.totals,
        };
        let in_use_bytes = estimate.memory.comfortable.min(model.budget_bytes());
        // A lane does not know which tiles it will need again.
        let spare_bytes =
            if stage.lanes.is_single() { model.budget_bytes() - in_use_bytes } else { 0.0 };
        let cache_bytes = plan_cache(&mut stage, spare_bytes);
        stage.cache_bytes = cache_bytes as usize;
        stage.tile_bytes = (in_use_bytes + cache_bytes) as usize;
        stage.lane_bytes =
            (stage.tile_bytes - model.workspace_bytes() as usize) / stage.lanes.count;
        if estimate.memory.comfortable > model.budget_bytes() {
            let room_bytes = stage.lane_bytes as f64 - model.riders_bytes();
            tiling::match_sizes(&stage.terms, &stage.riders, &mut stage.placements, room_bytes);
        }
        Some(TiledStage { stage, ideal_seconds, stored_share: model.result_stored_share() })
    }

    /// The part of a plan's `seconds` by which a gain is judged to be worth having.
    ///
    /// The model's disk is slow and does not grow with the threads, so on a server the one pass that every plan
    /// makes over its files would hide any gain. Yet those files may well be in the page cache. So of that pass,
    /// only the share that it would have beside two threads is counted.
    pub fn avoidable(&self, seconds: f64) -> f64 {
        let is_local_file = |info: &&ArrayInfo| info.medium == Medium::Plain && info.link.is_none();
        let bytes: f64 = self.request.arrays().filter(is_local_file).map(ArrayInfo::bytes).sum();
        let pass_seconds = bytes / self.request.machine.disk_bytes_per_second as f64;
        let counted_share = (2.0 / self.threads.compute as f64).min(1.0);
        seconds - (1.0 - counted_share) * pass_seconds.min(seconds)
    }

    fn assemble(&self, tally: Tally, outline: Outline) -> Plan {
        let mut threads = self.threads;
        if !tally.stages.iter().any(touches_files) {
            threads.io = 0;
        }
        let outside_bytes = self.request.outside_bytes();
        let scratch_bytes = outline.bytes_by_stage(Medium::Plain).into_iter().fold(0.0, f64::max);
        let ideal_seconds = self.avoidable(tally.ideal_seconds);
        let is_near_ideal = self.avoidable(tally.totals.seconds) <= NEAR_IDEAL * ideal_seconds;
        let forecast_seconds = forecast::seconds_by_resource(
            &tally.stages,
            self.request.output.medium,
            &self.request.machine,
        );
        Plan {
            forecast_seconds,
            stages: tally.stages,
            temporaries: outline.into_temporaries(),
            threads: threads.compute,
            workspace_bytes: threads.workspace_bytes,
            block_sizes: self.request.machine.block_sizes,
            io_threads: threads.io,
            io_workspace_bytes: threads.io_workspace_bytes,
            window_bytes: threads.window_bytes,
            outside_bytes,
            peak_bytes: outside_bytes + threads.bytes() + tally.peak_bytes as usize,
            scratch_bytes,
            totals: tally.totals,
            path: Vec::new(),
            is_near_ideal,
        }
    }
}

impl Tally {
    /// Adds a stage, during which the temporaries in memory take `resident_bytes`.
    fn add(&mut self, tiled: TiledStage, resident_bytes: f64) {
        self.totals += tiled.stage.totals;
        self.ideal_seconds += tiled.ideal_seconds;
        self.peak_bytes = self.peak_bytes.max(tiled.stage.tile_bytes as f64 + resident_bytes);
        self.stages.push(tiled.stage);
    }
}

/// Gives up to `spare_bytes` to tiles that would otherwise be read again, and takes the reads that
/// this saves off the stage's totals. Returns the bytes that it gave.
fn plan_cache(stage: &mut Stage, spare_bytes: f64) -> f64 {
    let mut cache_bytes = 0.0;
    for (term, placement) in stage.terms.iter().zip(&stage.placements) {
        let Some(load) = term.as_load() else { continue };
        if placement.buffers == 0 || placement.passes <= 1.0 {
            continue;
        }
        let tile_bytes = placement.buffer_bytes as f64;
        let tiles = placement.turns / placement.passes;
        let cached_tiles = tiles.min(((spare_bytes - cache_bytes) / tile_bytes).floor());
        cache_bytes += cached_tiles * tile_bytes;
        // Every pass but the first finds the cached tiles in memory.
        let pass_bytes = load.info.bytes().min(tiles * tile_bytes);
        let saved_bytes =
            cached_tiles / tiles * (placement.passes - 1.0) * pass_bytes * load.info.stored_ratio();
        let totals = &mut stage.totals;
        totals.bytes_read -= saved_bytes;
        if load.info.link.is_some() && saved_bytes > 0.0 {
            totals.requests *=
                1.0 - saved_bytes / (totals.bytes_downloaded + totals.bytes_uploaded);
            totals.bytes_downloaded -= saved_bytes;
        }
    }
    cache_bytes
}

/// Whether a stage reads or writes a file. Only then does a load have buffers, or the result of a
/// single lane. Several lanes write their results to memory as they would to a file.
fn touches_files(stage: &Stage) -> bool {
    let has_array = |at: usize| at == stage.result() || stage.terms[at].as_load().is_some();
    (0..stage.terms.len()).any(|at| has_array(at) && stage.placements[at].buffers > 0)
}
