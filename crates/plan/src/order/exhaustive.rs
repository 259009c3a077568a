//! The best orders of a few operands, by dynamic programming over their subsets.

use super::{Network, Path};

/// How many orders are offered to the tiling, and up to how many operands.
const VARIANTS: usize = 8;
const MAX_OPERANDS_WITH_VARIANTS: usize = 6;

/// One way to contract a subset: its cost, one part of it, and which way each part is done.
#[derive(Clone, Copy)]
struct Way {
    flops: f64,
    part: usize,
    ranks: (usize, usize),
}

/// Sizes for each subset of the operands, written as a bit mask.
pub struct Subsets {
    operands: usize,
    /// The product of the extents of the labels on any operand of the subset.
    touched: Vec<f64>,
    /// The same for the labels that are summed within the subset.
    summed: Vec<f64>,
    /// How slow those labels are in their operands' memory, added up.
    slowness: Vec<f64>,
}

impl Subsets {
    pub fn new(network: &Network<'_>) -> Self {
        let operands = network.inputs.len();
        let mut labels: Vec<_> = network.inputs.iter().flatten().copied().collect();
        labels.sort_unstable();
        labels.dedup();
        let (mut touched, mut summed) = (vec![1.0; 1 << operands], vec![1.0; 1 << operands]);
        let mut slowness = vec![0.0; 1 << operands];
        for label in labels {
            let holders = network.inputs.iter().enumerate().filter(|(_, own)| own.contains(&label));
            let mask: usize = holders.map(|(operand, _)| 1 << operand).sum();
            let (extent, is_summed) =
                (network.extents[label] as f64, !network.output.contains(&label));
            let faster = network
                .inputs
                .iter()
                .filter_map(|own| own.iter().rev().position(|&other| other == label));
            let faster = faster.max().unwrap_or(0) as f64;
            for subset in (1..1 << operands).filter(|subset| subset & mask != 0) {
                touched[subset] *= extent;
                if is_summed && subset & mask == mask {
                    summed[subset] *= extent;
                    slowness[subset] += faster;
                }
            }
        }
        Self { operands, touched, summed, slowness }
    }

    /// The `variant`th best order and true; or the best and false, if there is no such order within
    /// twice the least flops.
    pub fn nth_best(&self, variant: usize) -> (Path, bool) {
        let offers_more = variant > 0 && self.operands <= MAX_OPERANDS_WITH_VARIANTS;
        let keep = if offers_more { VARIANTS } else { 1 };
        let mut ways: Vec<Vec<Way>> = vec![Vec::new(); 1 << self.operands];
        for subset in 1..ways.len() {
            let mut best = Vec::with_capacity(keep + 1);
            if subset.is_power_of_two() {
                best.push(Way { flops: 0.0, part: 0, ranks: (0, 0) });
            }
            // Parts without the lowest operand, so that each split is met once.
            let rest = subset & (subset - 1);
            let mut part = rest;
            while part > 0 {
                let other = subset ^ part;
                let inner = self.summed[part] * self.summed[other];
                let own = self.touched[subset] / inner
                    * if self.summed[subset] > inner { 2.0 } else { 1.0 };
                // Of equal orders, the one that leaves an operand's slow labels for last streams best.
                let own = own
                    * (1.0
                        + 1e-12
                            * (self.slowness[subset] - self.slowness[part] - self.slowness[other]));
                for (i, a) in ways[part].iter().enumerate() {
                    for (j, b) in ways[other].iter().enumerate() {
                        let flops = own + a.flops + b.flops;
                        let at = best.partition_point(|way: &Way| way.flops <= flops);
                        if at < keep {
                            best.insert(at, Way { flops, part, ranks: (i, j) });
                            best.truncate(keep);
                        }
                    }
                }
                part = (part - 1) & rest;
            }
            ways[subset] = best;
        }
        let all = &ways[ways.len() - 1];
        let exists = all.get(variant).is_some_and(|way| way.flops <= 2.0 * all[0].flops);
        let mut path = Path::new();
        self.emit(&ways, ways.len() - 1, if exists { variant } else { 0 }, &mut path);
        (path, exists)
    }

    /// Adds the pairs of a subset's way of this rank to `path`. Returns the number of its result.
    fn emit(&self, ways: &[Vec<Way>], subset: usize, rank: usize, path: &mut Path) -> usize {
        if subset.is_power_of_two() {
            return subset.ilog2() as usize;
        }
        let Way { part, ranks, .. } = ways[subset][rank];
        let pair =
            (self.emit(ways, subset ^ part, ranks.1, path), self.emit(ways, part, ranks.0, path));
        path.push(pair);
        self.operands + path.len() - 1
    }
}
