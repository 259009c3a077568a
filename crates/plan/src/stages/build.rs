//! The plan for one set of cuts.

use einstream_tensor::{ArrayInfo, Dims, Layout, Medium, checked_bytes};

use super::extract::{Extracted, extract};
use super::threads::Threads;
use crate::Request;
use crate::plan::{ArrayId, Plan, Stage, Temporary, Totals};
use crate::print;
use crate::term::{Forest, Label, Root};
use crate::tiling::{self, Effort, Estimate, Model, Tiling, Tree};

/// A plan within this factor of doing everything once is not worth another search.
const NEAR_IDEAL: f64 = 1.1;

#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub forest: &'a Forest,
    pub request: &'a Request,
    pub threads: Threads,
    /// Whether temporaries may stay in memory.
    pub keeps_temporaries: bool,
}

pub struct Built {
    pub plan: Plan,
    /// By term: whether it is stored.
    pub cuts: Vec<bool>,
    /// By term: how promising a cut there is; zero for none.
    pub regrets: Vec<f64>,
}

/// The arrays that the stages write, in the order of the stages.
struct Targets {
    roots: Vec<(ArrayId, Root)>,
    /// By term: the temporary that a cut put it in.
    numbers: Vec<Option<usize>>,
    temporaries: Vec<ArrayInfo>,
    /// By temporary: the stages that write it and that read it last.
    lives: Vec<(usize, usize)>,
}

impl Targets {
    /// By stage: the bytes of the temporaries on `medium` that exist during it.
    fn bytes_by_stage(&self, medium: Medium) -> Vec<f64> {
        let mut changes = vec![0i128; self.roots.len() + 1];
        for (info, &(first, last)) in self.temporaries.iter().zip(&self.lives) {
            if info.medium == medium {
                changes[first] += info.bytes() as i128;
                changes[last + 1] -= info.bytes() as i128;
            }
        }
        let mut alive = 0;
        let after = |change: i128| {
            alive += change;
            alive as f64
        };
        changes.into_iter().map(after).collect()
    }
}

impl Builder<'_> {
    fn outside_bytes(&self) -> usize {
        let arrays = self.request.graph.sources.iter().chain([&self.request.output]);
        let taken = self.request.reserved_bytes.saturating_add(self.request.graph_charge());
        arrays.fold(taken, |sum, info| sum.saturating_add(info.index_bytes))
    }

    /// What every stage needs besides tiles and temporaries.
    pub fn fixed_bytes(&self) -> usize {
        self.outside_bytes().saturating_add(self.threads.bytes())
    }

    fn targets(&self, cuts: &[bool]) -> Targets {
        let forest = self.forest;
        let mut roots: Vec<_> = forest
            .roots
            .iter()
            .cloned()
            .enumerate()
            .map(|(i, r)| (ArrayId::Temporary(i), r))
            .collect();
        let result = roots.pop().map(|(_, root)| (ArrayId::Output, root));
        let mut numbers = vec![None; cuts.len()];
        for term in (0..cuts.len()).filter(|&term| cuts[term]) {
            numbers[term] = Some(roots.len());
            let axes = forest.terms[term].labels.iter().copied().map(Some).collect();
            roots.push((ArrayId::Temporary(roots.len()), Root { term, axes }));
        }
        let describe = |(_, root): &(ArrayId, Root)| {
            let shape: Dims<usize> =
                root.axes.iter().map(|a| a.map_or(1, |l| forest.extents[l])).collect();
            ArrayInfo::new(forest.terms[root.term].dtype, &shape, Medium::Plain)
        };
        let temporaries: Vec<_> = roots.iter().map(describe).collect();
        roots.extend(result);
        roots.sort_by_key(|(_, root)| root.term);

        let mut lives = vec![(0, 0); temporaries.len()];
        for (stage, (array, root)) in roots.iter().enumerate() {
            if let ArrayId::Temporary(number) = *array {
                lives[number] = (stage, stage);
            }
            let mut stack = vec![root.term];
            while let Some(at) = stack.pop() {
                match (
                    numbers[at].filter(|_| at != root.term),
                    forest.terms[at].as_load().map(|load| load.array),
                ) {
                    (Some(number), _) | (_, Some(ArrayId::Temporary(number))) => {
                        lives[number].1 = stage
                    }
                    _ => stack.extend(forest.terms[at].inputs()),
                }
            }
        }
        let mut targets = Targets { roots, numbers, temporaries, lives };
        if self.keeps_temporaries {
            self.keep_in_memory(&mut targets);
        }
        targets
    }

    /// Gives temporaries, the smallest first, up to half of the memory for tiles.
    fn keep_in_memory(&self, targets: &mut Targets) {
        let room = self.request.budget_bytes.saturating_sub(self.fixed_bytes()) as f64 / 2.0;
        let mut used = vec![0.0; targets.roots.len()];
        let mut by_size: Vec<_> = targets.temporaries.iter_mut().zip(&targets.lives).collect();
        by_size.sort_by(|a, b| a.0.bytes().total_cmp(&b.0.bytes()));
        let all_fit = by_size.iter().map(|(info, _)| info.bytes()).sum::<f64>() <= room;
        for (info, &(first, last)) in by_size {
            if !all_fit {
                if used[first..=last].iter().any(|used| used + info.bytes() > room) {
                    continue;
                }
                used[first..=last].iter_mut().for_each(|used| *used += info.bytes());
            }
            *info = ArrayInfo::strided(Layout::row_major(info.dtype, &info.shape), Medium::Memory);
        }
    }

    fn extract(&self, targets: &Targets, stage: usize) -> Extracted {
        let (array, root) = &targets.roots[stage];
        let target = match *array {
            ArrayId::Temporary(number) => targets.temporaries[number].clone(),
            _ => self.request.output.clone(),
        };
        extract(self.forest, root, target, &targets.numbers, &targets.temporaries)
    }

    /// The trees of the stages, before any has tiles.
    pub fn trees(&self, cuts: &[bool]) -> Vec<Tree> {
        let targets = self.targets(cuts);
        (0..targets.roots.len()).map(|stage| self.extract(&targets, stage).tree).collect()
    }

    /// The plan with these cuts, if it fits.
    pub fn build(&self, cuts: &[bool], effort: &mut Effort) -> Option<Built> {
        let machine =
            &crate::Machine { threads: self.threads.compute, ..self.request.machine.clone() };
        let room = self.request.budget_bytes.checked_sub(self.fixed_bytes())? as f64;
        let mut targets = self.targets(cuts);
        if targets.temporaries.iter().any(|info| checked_bytes(info.dtype, &info.shape).is_err()) {
            return None;
        }
        let (mut stages, mut totals, mut ideal_seconds) = (Vec::new(), Totals::default(), 0.0);
        let (mut peak_bytes, mut scratch_bytes) = (0.0f64, 0.0f64);
        let mut regrets = vec![0.0; cuts.len()];
        let in_memory = targets.bytes_by_stage(Medium::Memory);
        let in_scratch = targets.bytes_by_stage(Medium::Plain);
        for index in 0..targets.roots.len() {
            let Extracted { tree, origins, labels } = self.extract(&targets, index);
            let resident = in_memory[index];
            let model = &mut Model::new(&tree, machine, room - resident);
            let whole =
                model.estimate(&Tiling { tiles: tree.extents.clone(), writes_behind: false });
            if whole.memory.peak > model.budget && model.budget < machine.min_tile_bytes as f64 {
                return None;
            }
            let tiling = tiling::optimise(model, effort)?;
            let estimate = model.estimate(&tiling);
            let fits_whole = whole.memory.peak <= model.budget;
            ideal_seconds +=
                if fits_whole { estimate.totals.seconds } else { model.ideal_seconds() };
            for at in 0..tree.terms.len() - 1 {
                regrets[origins[at]] += model.regret(at);
            }
            let stage = self.stage(model, &tiling, estimate, targets.roots[index].0, &labels);
            chunk_temporary(&stage, model.stored[tree.terms.len() - 1], &mut targets.temporaries);
            peak_bytes = peak_bytes.max(stage.tile_bytes as f64 + resident);
            scratch_bytes = scratch_bytes.max(in_scratch[index]);
            totals += stage.totals;
            stages.push(stage);
        }

        let touches_files = |stage: &Stage| {
            let last = stage.placements.len() - 1;
            (0..=last).any(|at| {
                stage.placements[at].buffers > 0
                    && (at == last || stage.terms[at].as_load().is_some())
            })
        };
        let threads = Threads {
            io: if stages.iter().any(touches_files) { self.threads.io } else { 0 },
            ..self.threads
        };
        let temporaries = targets.temporaries.into_iter().zip(targets.lives);
        let plan = Plan {
            stages,
            temporaries: temporaries
                .map(|(info, life)| Temporary { info, last_use: life.1 })
                .collect(),
            threads: threads.compute,
            workspace_bytes: threads.workspace_bytes,
            block_sizes: machine.block_sizes,
            io_threads: threads.io,
            io_workspace_bytes: threads.io_workspace_bytes,
            outside_bytes: self.outside_bytes(),
            peak_bytes: self.outside_bytes() + threads.bytes() + peak_bytes as usize,
            scratch_bytes,
            is_near_ideal: totals.seconds <= NEAR_IDEAL * ideal_seconds,
            totals,
        };
        Some(Built { plan, cuts: cuts.to_vec(), regrets })
    }

    fn stage(
        &self,
        model: &Model<'_>,
        tiling: &Tiling,
        estimate: Estimate,
        target: ArrayId,
        labels: &[Label],
    ) -> Stage {
        let (tree, mut totals) = (model.tree, estimate.totals);
        let in_use = estimate.memory.comfortable.min(model.budget);
        // Memory that the tiles leave over holds some of those that would be read again.
        let mut cache_bytes = 0.0;
        for (term, placement) in tree.terms.iter().zip(&model.placements) {
            if let Some(load) =
                term.as_load().filter(|_| placement.buffers > 0 && placement.passes > 1.0)
            {
                let (bytes, tiles) =
                    (placement.buffer_bytes as f64, placement.turns / placement.passes);
                let held = tiles.min(((model.budget - in_use - cache_bytes) / bytes).floor());
                cache_bytes += held * bytes;
                totals.bytes_read -= held / tiles
                    * (placement.passes - 1.0)
                    * load.info.bytes().min(tiles * bytes)
                    * load.info.stored_ratio();
            }
        }
        Stage {
            terms: tree.terms.clone(),
            placements: model.placements.clone(),
            extents: tree.extents.clone(),
            tiles: tiling.tiles.clone(),
            letters: print::letters(self.forest, labels),
            target,
            target_axes: tree.target_axes.clone(),
            cache_bytes: cache_bytes as usize,
            tile_bytes: (in_use + cache_bytes) as usize,
            totals,
        }
    }
}

/// Chunks a temporary like the tiles of the stage that writes it: in scratch each is then one run,
/// and those that are zero are known. `stored` is the share of the others.
fn chunk_temporary(stage: &Stage, stored: f64, temporaries: &mut [ArrayInfo]) {
    let ArrayId::Temporary(number) = stage.target else { return };
    let info = &mut temporaries[number];
    info.set_stored_share(stored, &[0]);
    if info.medium != Medium::Memory || info.is_sparse() {
        let tile = stage.target_axes.iter().map(|axis| axis.map_or(1, |label| stage.tiles[label]));
        info.chunks = Some(tile.collect());
    }
}
