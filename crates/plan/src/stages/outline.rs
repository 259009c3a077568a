//! The stages that a set of cuts gives, and the temporaries between them: when each exists, and
//! whether it is in memory or in scratch.

use einstream_tensor::{ArrayInfo, Dims, Layout, Medium, checked_bytes};

use crate::forest::{Forest, Root};
use crate::plan::{ArrayId, Stage, Temporary};

/// What one stage computes, and where it goes.
pub struct StageGoal {
    pub root: Root,
    pub target: ArrayId,
}

/// A plan's stages and temporaries, before any stage has tiles.
pub struct Outline {
    /// By stage, in the order that they run.
    pub goals: Vec<StageGoal>,
    /// By number: first those that lowering needs, and then those of the cuts.
    pub temporaries: Vec<LiveTemporary>,
    /// By term of the forest: the number of its temporary, if it is cut.
    pub cut_numbers: Vec<Option<usize>>,
}

/// A temporary, and the stages during which it exists.
pub struct LiveTemporary {
    /// Its medium is `Plain` while it is meant for scratch.
    pub info: ArrayInfo,
    /// The stage that writes it.
    first_stage: usize,
    /// The last stage that reads it.
    last_stage: usize,
}

impl Outline {
    /// A stage for each root and each cut, with all temporaries in scratch.
    pub fn new(forest: &Forest, cuts: &[bool]) -> Self {
        let mut outline = Self {
            goals: Vec::new(),
            temporaries: Vec::new(),
            cut_numbers: vec![None; cuts.len()],
        };
        let Some((result, stored_roots)) = forest.roots.split_last() else { return outline };
        for root in stored_roots {
            outline.add_temporary(forest, root.clone());
        }
        for term in (0..cuts.len()).filter(|&term| cuts[term]) {
            let axes = forest.terms[term].labels.iter().copied().map(Some).collect();
            outline.cut_numbers[term] = Some(outline.add_temporary(forest, Root { term, axes }));
        }
        outline.goals.push(StageGoal { root: result.clone(), target: ArrayId::Output });
        // Terms come after their inputs, so in this order each temporary is written before it is read.
        outline.goals.sort_by_key(|goal| goal.root.term);
        for stage in 0..outline.goals.len() {
            outline.note_uses(forest, stage);
        }
        outline
    }

    /// Adds a temporary for `root`, and the stage that writes it. Returns its number.
    fn add_temporary(&mut self, forest: &Forest, root: Root) -> usize {
        let number = self.temporaries.len();
        let extent = |axis: &Option<usize>| axis.map_or(1, |label| forest.extents[label]);
        let shape: Dims<usize> = root.axes.iter().map(extent).collect();
        let info = ArrayInfo::new(forest.terms[root.term].dtype, &shape, Medium::Plain);
        self.temporaries.push(LiveTemporary { info, first_stage: 0, last_stage: 0 });
        self.goals.push(StageGoal { root, target: ArrayId::Temporary(number) });
        number
    }

    /// Begins the life of the temporary that `stage` writes, and extends those of the ones it reads.
    fn note_uses(&mut self, forest: &Forest, stage: usize) {
        let goal = &self.goals[stage];
        if let ArrayId::Temporary(number) = goal.target {
            self.temporaries[number].first_stage = stage;
            self.temporaries[number].last_stage = stage;
        }
        let mut stack = vec![goal.root.term];
        while let Some(at) = stack.pop() {
            let term = &forest.terms[at];
            let array = match self.cut_numbers[at] {
                Some(number) if at != goal.root.term => Some(ArrayId::Temporary(number)),
                _ => term.as_load().map(|load| load.array),
            };
            if let Some(ArrayId::Temporary(number)) = array {
                self.temporaries[number].last_stage = stage;
            } else {
                stack.extend(term.inputs());
            }
        }
    }

    /// Whether some temporary is larger than any file can be.
    pub fn has_impossible_temporary(&self) -> bool {
        let mut infos = self.temporaries.iter().map(|temporary| &temporary.info);
        infos.any(|info| checked_bytes(info.dtype, &info.shape).is_err())
    }

    /// Moves temporaries to memory, the smallest first, so long as those that exist during any one
    /// stage take no more than `room_bytes`.
    pub fn keep_in_memory(&mut self, room_bytes: f64) {
        let mut by_size: Vec<&mut LiveTemporary> = self.temporaries.iter_mut().collect();
        by_size.sort_by(|a, b| a.info.bytes().total_cmp(&b.info.bytes()));
        // This saves the sums by stage, which take quadratic time in a long unrolled loop.
        let all_fit = by_size.iter().map(|each| each.info.bytes()).sum::<f64>() <= room_bytes;
        let mut used_by_stage = vec![0.0; self.goals.len()];
        for LiveTemporary { info, first_stage, last_stage } in by_size {
            if !all_fit {
                let bytes = info.bytes();
                let used_in_life = &mut used_by_stage[*first_stage..=*last_stage];
                if used_in_life.iter().any(|used| used + bytes > room_bytes) {
                    continue;
                }
                for used in used_in_life {
                    *used += bytes;
                }
            }
            *info = ArrayInfo::strided(Layout::row_major(info.dtype, &info.shape), Medium::Memory);
        }
    }

    /// By stage: the bytes of the temporaries on `medium` that exist during it.
    pub fn bytes_by_stage(&self, medium: Medium) -> Vec<f64> {
        // Integers, so that what is added and later taken away leaves no rounding error behind.
        let mut changes = vec![0i128; self.goals.len() + 1];
        for temporary in self.temporaries.iter().filter(|each| each.info.medium == medium) {
            let bytes = temporary.info.bytes() as i128;
            changes[temporary.first_stage] += bytes;
            changes[temporary.last_stage + 1] -= bytes;
        }
        let mut totals = Vec::with_capacity(self.goals.len());
        let mut total = 0;
        for change in &changes[..self.goals.len()] {
            total += change;
            totals.push(total as f64);
        }
        totals
    }

    /// Chunks the temporary that `stage` writes, if it writes one, like its tiles. In scratch each
    /// tile is then one run of bytes, and later stages know those that are zero. `stored_share` is the
    /// predicted share of the others.
    pub fn chunk_like_tiles(&mut self, stage: &Stage, stored_share: f64) {
        let ArrayId::Temporary(number) = stage.target else { return };
        let info = &mut self.temporaries[number].info;
        info.set_stored_share(stored_share, &[0]);
        if info.medium != Medium::Memory || info.is_sparse() {
            let tile = |axis: &Option<usize>| axis.map_or(1, |label| stage.tiles[label]);
            info.chunks = Some(stage.target_axes.iter().map(tile).collect());
        }
    }

    /// The temporaries as the runtime gets them.
    pub fn into_temporaries(self) -> Vec<Temporary> {
        let temporaries = self.temporaries.into_iter();
        temporaries.map(|each| Temporary { info: each.info, last_use: each.last_stage }).collect()
    }
}
