//! Shared passes: stages that read the same file become one, in which all but one of them are
//! [riders](crate::Rider).
//!
//! For `A·x` and `Aᵀ·y`, one stage loops over the tiles of A for the first, and adds to the second whenever
//! it has a tile. Here the stages are only grouped. `extract` matches their labels, and the search for tiles
//! finds those with which the loads are twins.

use einstream_tensor::Medium;

use super::outline::{Outline, StageGoal};
use crate::forest::{Forest, Root};
use crate::plan::ArrayId;

/// With more stages than this, none are joined: finding which depend on which takes cubic time.
const MAX_STAGES: usize = 64;

impl Outline {
    /// Joins stages that read the same view of a file, and do not need each other's results. The riders'
    /// temporaries take at most `room_bytes` in each stage.
    pub(super) fn share_passes(&mut self, forest: &Forest, room_bytes: f64) {
        if self.goals.len() > MAX_STAGES {
            return;
        }
        let mut files: Vec<usize> =
            self.goals.iter().flat_map(|goal| self.files_of(forest, &goal.root)).collect();
        files.sort_by(|&a, &b| forest.bytes_of(b).total_cmp(&forest.bytes_of(a)).then(a.cmp(&b)));
        files.dedup();
        for file in files {
            while let Some((host, rider)) = self.next_match(forest, file, room_bytes) {
                let root = self.goals[rider].root.clone();
                self.goals[host].riders.push(root);
                self.goals.remove(rider);
                self.order_by_needs(forest);
            }
        }
    }

    /// The classes of the loads of `root` that are not plainly in memory, and that of the ridden product if it
    /// computes that. Its tiles are shared as those of a file are.
    fn files_of(&self, forest: &Forest, root: &Root) -> Vec<usize> {
        let is_file = |&(at, array): &(usize, Option<ArrayId>)| {
            (array.is_none() && forest.is_ridden(at))
                || forest.terms[at].as_load().is_some_and(|load| {
                    load.info.medium != Medium::Memory && Some(load.array) == array
                })
        };
        self.tree_of(forest, root).filter(is_file).map(|(at, _)| forest.classes[at]).collect()
    }

    /// A stage that reads `file`, and another that can ride on it.
    fn next_match(&self, forest: &Forest, file: usize, room_bytes: f64) -> Option<(usize, usize)> {
        let temporary_bytes = |root: &Root| match root.target {
            ArrayId::Temporary(_) => root.stored.bytes(),
            ArrayId::SideOutput(_) => 0.0,
            ArrayId::Output | ArrayId::Source(_) => f64::INFINITY,
        };
        let can_ride = |stage: usize| {
            let StageGoal { root, riders } = &self.goals[stage];
            let term = &forest.terms[root.term];
            let is_plain_sum = term.has_joinable_parts() && root.views.is_empty();
            is_plain_sum && riders.is_empty() && temporary_bytes(root) <= room_bytes
        };
        let work = |stage: usize| -> f64 {
            let terms = self.tree_of(forest, &self.goals[stage].root);
            terms.map(|(at, _)| forest.len_of(forest.terms[at].nest_labels())).sum()
        };
        let reads_file =
            |&stage: &usize| self.files_of(forest, &self.goals[stage].root).contains(&file);
        let mut stages: Vec<usize> = (0..self.goals.len()).filter(reads_file).collect();
        // The loops are the host's, so the host is the stage that cannot ride, or that has the most to do.
        stages.sort_by(|&a, &b| can_ride(a).cmp(&can_ride(b)).then(work(b).total_cmp(&work(a))));
        let needs = self.needs(forest);
        for &host in &stages {
            let taken_bytes: f64 = self.goals[host].riders.iter().map(temporary_bytes).sum();
            let suits = |&&rider: &&usize| {
                let is_independent = (needs[host] >> rider | needs[rider] >> host) & 1 == 0;
                let fits = taken_bytes + temporary_bytes(&self.goals[rider].root) <= room_bytes;
                rider != host && can_ride(rider) && is_independent && fits
            };
            if let Some(&rider) = stages.iter().find(suits) {
                return Some((host, rider));
            }
        }
        None
    }

    /// By stage: a bit for each stage whose results it needs, directly or not.
    fn needs(&self, forest: &Forest) -> Vec<u64> {
        let writer = |array| {
            self.goals.iter().position(|goal| goal.roots().any(|root| root.target == array))
        };
        let mut needs: Vec<u64> = Vec::with_capacity(self.goals.len());
        for goal in &self.goals {
            let arrays = goal
                .roots()
                .flat_map(|root| self.tree_of(forest, root))
                .filter_map(|(_, array)| array);
            needs.push(arrays.filter_map(writer).fold(0, |bits, stage| bits | 1 << stage));
        }
        for through in 0..needs.len() {
            let further = needs[through];
            needs
                .iter_mut()
                .filter(|bits| **bits >> through & 1 == 1)
                .for_each(|bits| *bits |= further);
        }
        needs
    }

    /// Puts each stage after those that it needs, and otherwise keeps their order.
    fn order_by_needs(&mut self, forest: &Forest) {
        let needs = self.needs(forest);
        let mut waiting: Vec<Option<StageGoal>> = self.goals.drain(..).map(Some).collect();
        let mut done = 0u64;
        while let Some(next) =
            (0..waiting.len()).find(|&stage| waiting[stage].is_some() && needs[stage] & !done == 0)
        {
            self.goals.extend(waiting[next].take());
            done |= 1 << next;
        }
    }
}
