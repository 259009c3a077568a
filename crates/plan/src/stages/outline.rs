//! The stages that a set of cuts gives, and the temporaries between them: when each exists, and
//! whether it is in memory or in scratch.

use einstream_tensor::{ArrayInfo, Dims, IndexMap, Layout, Medium, checked_bytes};

use crate::forest::{Forest, Root};
use crate::plan::{ArrayId, Stage, Temporary};

/// What one stage computes, and where it goes.
pub struct StageGoal {
    pub root: Root,
    /// What else it computes on the way.
    pub riders: Vec<Root>,
}

impl StageGoal {
    /// The riders, and then its own root.
    pub fn roots(&self) -> impl Iterator<Item = &Root> {
        self.riders.iter().chain([&self.root])
    }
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
    /// Whether a rider writes it, so that it must be in memory.
    is_riders: bool,
}

impl Outline {
    /// A stage for each root and each cut, with all temporaries in scratch. Those that take up to
    /// `riders_bytes` together may be riders instead.
    pub fn new(forest: &Forest, cuts: &[bool], riders_bytes: Option<f64>) -> Self {
        let mut outline = Self {
            goals: Vec::new(),
            temporaries: Vec::new(),
            cut_numbers: vec![None; cuts.len()],
        };
        for root in &forest.roots {
            outline.add_goal(root.clone());
        }
        for (at, term) in forest.terms.iter().enumerate() {
            outline.cut_numbers[at] = outline.cut_numbers[forest.classes[at]];
            if cuts[at] {
                let number = outline.temporaries.len();
                let shape: Dims<usize> =
                    term.labels.iter().map(|&label| forest.extents[label]).collect();
                outline.add_goal(Root {
                    term: at,
                    target: ArrayId::Temporary(number),
                    stored: ArrayInfo::new(term.dtype, &shape, Medium::Plain),
                    views: Vec::new(),
                    axes: term.labels.iter().copied().map(Some).collect(),
                });
                outline.cut_numbers[at] = Some(number);
            }
        }
        // Terms come after their inputs, so in this order each temporary is written before it is read.
        outline.goals.sort_by_key(|goal| goal.root.term);
        if let Some(bytes) = riders_bytes {
            outline.share_passes(forest, bytes);
        }
        for stage in 0..outline.goals.len() {
            outline.note_uses(forest, stage);
        }
        outline
    }

    /// Adds the stage that writes `root`, and its target if that is a temporary.
    fn add_goal(&mut self, root: Root) {
        if let ArrayId::Temporary(_) = root.target {
            let info = root.stored.clone();
            self.temporaries.push(LiveTemporary {
                info,
                first_stage: 0,
                last_stage: 0,
                is_riders: false,
            });
        }
        self.goals.push(StageGoal { root, riders: Vec::new() });
    }

    /// The terms of the tree of `root`, each with the array that it is read from if it is no step there.
    pub fn tree_of<'a>(
        &'a self,
        forest: &'a Forest,
        root: &'a Root,
    ) -> impl Iterator<Item = (usize, Option<ArrayId>)> {
        let mut stack = vec![root.term];
        std::iter::from_fn(move || {
            let at = stack.pop()?;
            let array = match self.cut_numbers[at] {
                Some(number) if at != root.term => Some(ArrayId::Temporary(number)),
                _ => forest.terms[at].as_load().map(|load| load.array),
            };
            if array.is_none() {
                stack.extend(forest.terms[at].inputs());
            }
            Some((at, array))
        })
    }

    /// Begins the lives of the temporaries that `stage` writes, and extends those of the ones it reads.
    fn note_uses(&mut self, forest: &Forest, stage: usize) {
        let goal = &self.goals[stage];
        let read =
            goal.roots().flat_map(|root| self.tree_of(forest, root)).filter_map(|(_, array)| array);
        for array in read.collect::<Vec<_>>() {
            if let ArrayId::Temporary(number) = array {
                self.temporaries[number].last_stage = stage;
            }
        }
        for root in goal.roots() {
            if let ArrayId::Temporary(number) = root.target {
                let temporary = &mut self.temporaries[number];
                temporary.first_stage = stage;
                temporary.last_stage = stage;
                temporary.is_riders = root.target != goal.root.target;
            }
        }
    }

    /// Whether some temporary is in scratch.
    pub fn spills(&self) -> bool {
        self.temporaries.iter().any(|temporary| temporary.info.medium != Medium::Memory)
    }

    /// Whether some stage has riders, and all their temporaries are in memory.
    pub fn has_sound_riders(&self) -> bool {
        let is_placed =
            |each: &LiveTemporary| !each.is_riders || each.info.medium == Medium::Memory;
        self.goals.iter().any(|goal| !goal.riders.is_empty())
            && self.temporaries.iter().all(is_placed)
    }

    /// Whether some temporary is larger than any file can be.
    pub fn has_impossible_temporary(&self) -> bool {
        let mut infos = self.temporaries.iter().map(|temporary| &temporary.info);
        infos.any(|info| checked_bytes(info.dtype, &info.shape).is_err())
    }

    /// Moves temporaries to memory, the riders' and then the smallest first, so long as those that exist during any one
    /// stage take no more than `room_bytes`.
    pub fn keep_in_memory(&mut self, room_bytes: f64) {
        let mut by_size: Vec<&mut LiveTemporary> = self.temporaries.iter_mut().collect();
        by_size.sort_by(|a, b| {
            b.is_riders.cmp(&a.is_riders).then(a.info.bytes().total_cmp(&b.info.bytes()))
        });
        // This saves the sums by stage, which take quadratic time in a long unrolled loop.
        let all_fit = by_size.iter().map(|each| each.info.bytes()).sum::<f64>() <= room_bytes;
        let mut used_by_stage = vec![0.0; self.goals.len()];
        for LiveTemporary { info, first_stage, last_stage, .. } in by_size {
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
        // Which units are zero is of no use for an array that is read with other axes than it is written.
        if stage.target_views.is_empty() {
            info.set_stored_share(stored_share, &[0]);
        }
        if info.medium != Medium::Memory || info.is_sparse() {
            let tile = |axis: &Option<usize>| axis.map_or(1, |label| stage.tiles[label]);
            let mut chunks: Dims<usize> = stage.target_axes.iter().map(tile).collect();
            for view in stage.target_views.iter().rev() {
                if let &IndexMap::UnpackTril(axis, _) = view {
                    // No tile is a box of a packed axis, unless it is all of it.
                    chunks.remove(axis + 1);
                    chunks[axis] = usize::MAX;
                }
            }
            info.chunks = Some(
                chunks.iter().zip(&info.shape).map(|(&chunk, &extent)| chunk.min(extent)).collect(),
            );
        }
    }

    /// The temporaries as the runtime gets them.
    pub fn into_temporaries(self) -> Vec<Temporary> {
        let temporaries = self.temporaries.into_iter();
        temporaries.map(|each| Temporary { info: each.info, last_use: each.last_stage }).collect()
    }
}
