//! The best orders of a few operands, by dynamic programming over their subsets.
//!
//! The best way to contract a subset is to split it in two, contract each part in its best way, and
//! then contract the two results. A subset is a bit mask, so its parts are smaller numbers, and one
//! loop over all masks meets the parts before the whole.

use super::{Network, Path, step_cost};

/// How many of the best orders are on offer. The planner makes a whole plan for each that it tries.
const RANKS: usize = 8;

/// An einsum of more operands offers only its best order: keeping several makes each split dearer.
const MAX_OPERANDS_WITH_RANKS: usize = 6;

/// An order is on offer only if its flops are within this factor of the least.
const MAX_FLOPS_RATIO: f64 = 2.0;

/// The weight of the labels' place in memory, which is so small that it only breaks ties.
const TIE_BREAK: f64 = 1e-12;

/// A set of operands: bit `n` stands for operand `n`.
type Subset = usize;

/// What orders are compared by.
#[derive(Clone, Copy)]
pub enum Measure {
    Flops,
    /// The flops that would take as long.
    Time,
}

/// An order, and its place among the best.
pub struct RankedOrder {
    pub path: Path,
    pub rank: usize,
    pub flops: f64,
}

/// The order of this rank, or the best if that rank is not on offer.
pub fn order(network: &Network<'_>, rank: usize, measure: Measure) -> RankedOrder {
    let operands = network.inputs.len();
    let ranks = if rank > 0 && operands <= MAX_OPERANDS_WITH_RANKS { RANKS } else { 1 };
    let table = Table::fill(&Sizes::of_subsets(network), operands, ranks, measure);

    let all: Subset = (1 << operands) - 1;
    let ways = &table.ways[all];
    let is_on_offer =
        ways.get(rank).is_some_and(|way| way.flops <= MAX_FLOPS_RATIO * ways[0].flops);
    let rank = if is_on_offer { rank } else { 0 };
    let mut path = Path::new();
    table.write_path(all, rank, &mut path);
    RankedOrder { path, rank, flops: ways[rank].flops }
}

/// The sizes of a subset's labels. A label is *summed within* a subset if no other operand has it,
/// nor the output.
#[derive(Clone, Copy)]
struct Sizes {
    /// The product of the extents of all the labels on its operands.
    touched: f64,
    /// The same for the labels that are summed within it.
    summed: f64,
    /// How slow those labels are in memory: for each, the most axes that are faster in any operand.
    slowness: f64,
}

impl Sizes {
    /// By subset: its sizes.
    fn of_subsets(network: &Network<'_>) -> Vec<Self> {
        let empty = Self { touched: 1.0, summed: 1.0, slowness: 0.0 };
        let mut all_sizes = vec![empty; 1 << network.inputs.len()];
        for label in network.labels() {
            let mut holders: Subset = 0;
            let mut faster_axes = 0;
            for (operand, labels) in network.inputs.iter().enumerate() {
                if let Some(faster) = labels.iter().rev().position(|&other| other == label) {
                    holders |= 1 << operand;
                    faster_axes = faster_axes.max(faster);
                }
            }
            let extent = network.extents[label] as f64;
            let is_summed = !network.output.contains(&label);
            for (subset, sizes) in all_sizes.iter_mut().enumerate() {
                if subset & holders != 0 {
                    sizes.touched *= extent;
                }
                if is_summed && subset & holders == holders {
                    sizes.summed *= extent;
                    sizes.slowness += faster_axes as f64;
                }
            }
        }
        all_sizes
    }

    /// The [`step_cost`] of the last contraction of this subset.
    fn joining_cost(&self, part: &Self, rest: &Self) -> f64 {
        let len = |sizes: &Self| sizes.touched / sizes.summed;
        step_cost(self.touched / (part.summed * rest.summed), [len(part), len(rest)], len(self))
    }

    /// The flops of the last contraction of this subset, which joins the results of two parts.
    fn joining_flops(&self, part: &Self, rest: &Self) -> f64 {
        let summed_before = part.summed * rest.summed;
        // A contraction that sums nothing has no additions.
        let flops_per_point = if self.summed > summed_before { 2.0 } else { 1.0 };
        let flops = self.touched / summed_before * flops_per_point;
        // Of equal orders, the one that leaves an operand's slow labels for last streams best.
        flops * (1.0 + TIE_BREAK * (self.slowness - part.slowness - rest.slowness))
    }
}

/// One way to contract a subset: split it into `part` and the rest, each done in its way of a rank.
#[derive(Clone, Copy, Default)]
struct Way {
    flops: f64,
    part: Subset,
    part_rank: usize,
    rest_rank: usize,
}

struct Table {
    operands: usize,
    measure: Measure,
    /// By subset: its best ways, the cheapest first.
    ways: Vec<Vec<Way>>,
}

impl Table {
    /// Finds up to `ranks` ways for every subset.
    fn fill(sizes: &[Sizes], operands: usize, ranks: usize, measure: Measure) -> Self {
        let mut table = Self { operands, measure, ways: vec![Vec::new(); sizes.len()] };
        for subset in 1..sizes.len() {
            table.ways[subset] = table.best_ways(subset, sizes, ranks);
        }
        table
    }

    /// The best ways of `subset`, from those of the smaller subsets.
    fn best_ways(&self, subset: Subset, sizes: &[Sizes], ranks: usize) -> Vec<Way> {
        if subset.is_power_of_two() {
            // A single operand costs nothing.
            return vec![Way::default()];
        }
        let mut best: Vec<Way> = Vec::with_capacity(ranks + 1);
        // The lowest operand always goes with the rest, so that each split is met once.
        let all_but_lowest = subset & (subset - 1);
        let mut part = all_but_lowest;
        while part > 0 {
            let rest = subset ^ part;
            let joining_flops = match self.measure {
                Measure::Flops => sizes[subset].joining_flops(&sizes[part], &sizes[rest]),
                Measure::Time => 2.0 * sizes[subset].joining_cost(&sizes[part], &sizes[rest]),
            };
            for (part_rank, part_way) in self.ways[part].iter().enumerate() {
                for (rest_rank, rest_way) in self.ways[rest].iter().enumerate() {
                    let flops = joining_flops + part_way.flops + rest_way.flops;
                    let rank = best.partition_point(|way| way.flops <= flops);
                    if rank < ranks {
                        best.insert(rank, Way { flops, part, part_rank, rest_rank });
                        best.truncate(ranks);
                    }
                }
            }
            // This counts down through the subsets of `all_but_lowest`.
            part = (part - 1) & all_but_lowest;
        }
        best
    }

    /// Adds the pairs of a subset's way of this rank to `path`. Returns the number of its result.
    fn write_path(&self, subset: Subset, rank: usize, path: &mut Path) -> usize {
        if subset.is_power_of_two() {
            return subset.ilog2() as usize;
        }
        let way = self.ways[subset][rank];
        let rest_result = self.write_path(subset ^ way.part, way.rest_rank, path);
        let part_result = self.write_path(way.part, way.part_rank, path);
        path.push((rest_result, part_result));
        self.operands + path.len() - 1
    }
}
