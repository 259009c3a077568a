//! Recursive bisection: a box is split in two along the best index, each part gets its share of the
//! shards, and each is split again until it has one.

use einstream_tensor::{Dims, Region};

use super::{IndexSpace, Point};
use crate::term::points;

/// The flops that take as long as moving a byte. It is a constant, and not the machine's own figure,
/// so that all processes find the same shards.
const FLOPS_PER_BYTE: f64 = 50.0;

/// A summed index is split between chunks only if each shard gets at least this many. With fewer,
/// balance matters more than reading some chunks twice.
const MIN_CHUNKS_PER_SHARD: usize = 4;

/// Splits an index space in one of the two ways.
#[derive(Clone, Copy)]
pub struct Splitter<'a> {
    pub space: &'a IndexSpace,
    /// By pairwise contraction: the indices that it runs over.
    pub steps: &'a [Dims<usize>],
    /// Whether it splits summed indices, or else those of the result.
    pub slices_sum: bool,
}

/// A box that is to be shared among some shards.
struct Part {
    region: Region,
    shards: usize,
    /// Where in the box the work is. If there are none, it is taken to be spread evenly.
    samples: Vec<Point>,
}

/// One way to split a part into a lower and an upper one.
struct Split {
    index: usize,
    /// The lower part's extent along `index`.
    lower_extent: usize,
    lower_shards: usize,
    /// Grows with imbalance and with repeated work. The least wins.
    penalty: f64,
}

/// How a part's work is spread along one index, which is seen as a row of equal slabs.
struct Profile {
    slab_extent: usize,
    slabs: usize,
    /// By sample: the slab that it is in. Sorted.
    sample_slabs: Vec<usize>,
}

impl Splitter<'_> {
    /// The boxes of `shards` shards that cover the space.
    pub fn split_all(&self, shards: usize, samples: &[Point]) -> Vec<Option<Region>> {
        let region = Region::whole(&self.space.extents);
        let mut boxes = Vec::with_capacity(shards);
        self.split(Part { region, shards, samples: samples.to_vec() }, &mut boxes);
        boxes
    }

    /// The time of a job with these shards, in units of the time to move a byte: that of the mean
    /// shard, and of one shard reading all the partial results if the sum is sliced.
    pub fn job_cost(&self, boxes: &[Option<Region>]) -> f64 {
        let busy_shards = boxes.iter().flatten().count() as f64;
        let total: f64 = boxes.iter().flatten().map(|region| self.box_cost(&region.shape)).sum();
        let result_bytes = self.bytes(&self.space.output, &self.space.extents);
        let merging = if self.slices_sum { busy_shards * result_bytes } else { 0.0 };
        total / busy_shards + merging
    }

    /// The time for a box of `shape`, in the same units: its arithmetic, reading and writing.
    fn box_cost(&self, shape: &[usize]) -> f64 {
        let total_bytes = |tensors: &[Dims<usize>]| -> f64 {
            tensors.iter().map(|indices| self.bytes(indices, shape)).sum()
        };
        let flops = 2.0 * total_bytes(self.steps) / self.space.element_bytes as f64;
        let bytes_read = total_bytes(&self.space.operands);
        let bytes_written = self.bytes(&self.space.output, shape);
        flops / FLOPS_PER_BYTE + bytes_read + bytes_written
    }

    /// The bytes of a tensor with these indices, within a box of `shape`.
    fn bytes(&self, indices: &[usize], shape: &[usize]) -> f64 {
        points(indices, shape) * self.space.element_bytes as f64
    }

    /// Adds an entry to `boxes` for each of the part's shards.
    fn split(&self, part: Part, boxes: &mut Vec<Option<Region>>) {
        if let Some(split) = self.best_split(&part) {
            let (lower, upper) = part.divide(&split);
            self.split(lower, boxes);
            self.split(upper, boxes);
        } else {
            // One shard takes it all, and any others are idle.
            boxes.push(Some(part.region));
            boxes.resize(boxes.len() + part.shards - 1, None);
        }
    }

    fn best_split(&self, part: &Part) -> Option<Split> {
        if part.shards <= 1 || part.region.is_empty() {
            return None;
        }
        let is_summed = |index: &usize| !self.space.output.contains(index);
        let indices =
            (0..self.space.extents.len()).filter(|index| is_summed(index) == self.slices_sum);
        let splits = indices.filter_map(|index| self.best_split_along(part, index));
        // Of equal splits, that of the longest index keeps the boxes square.
        let extent = |split: &Split| part.region.shape[split.index];
        splits.min_by(|a, b| a.penalty.total_cmp(&b.penalty).then(extent(b).cmp(&extent(a))))
    }

    /// The better of the two splits on either side of the slab where half of the shards' work ends.
    fn best_split_along(&self, part: &Part, index: usize) -> Option<Split> {
        let profile = self.profile(part, index);
        if profile.slabs == 1 {
            return None;
        }
        let lower_share = (part.shards / 2) as f64 / part.shards as f64;
        let middle = profile.slab_at(lower_share);
        let splits = [middle, middle + 1].map(|lower_slabs| {
            self.judge(part, index, &profile, lower_slabs.clamp(1, profile.slabs - 1))
        });
        splits.into_iter().min_by(|a, b| a.penalty.total_cmp(&b.penalty))
    }

    fn profile(&self, part: &Part, index: usize) -> Profile {
        let chunk = self.space.chunks[index];
        let extent = part.region.shape[index];
        // No two shards may write one chunk of the result.
        let follows_chunks = self.space.output.contains(&index)
            || extent >= MIN_CHUNKS_PER_SHARD * part.shards * chunk;
        let slab_extent = if follows_chunks { chunk } else { 1 };
        let slab_of = |point: &Point| (point[index] - part.region.start[index]) / slab_extent;
        let mut sample_slabs: Vec<usize> = part.samples.iter().map(slab_of).collect();
        sample_slabs.sort_unstable();
        // Rounding down leaves a last chunk that is not whole with the one before it.
        Profile { slab_extent, slabs: (extent / slab_extent).max(1), sample_slabs }
    }

    /// The split of `part` after `lower_slabs` slabs along `index`.
    fn judge(&self, part: &Part, index: usize, profile: &Profile, lower_slabs: usize) -> Split {
        let lower_work = profile.work_below(lower_slabs);
        let lower_shards =
            ((lower_work * part.shards as f64).round() as usize).clamp(1, part.shards - 1);
        let upper_shards = part.shards - lower_shards;
        // The share of the part's work that each shard of the slower side gets.
        let slowest_work =
            (lower_work / lower_shards as f64).max((1.0 - lower_work) / upper_shards as f64);

        let cost_with_extent = |extent: usize| {
            let mut shape = part.region.shape.clone();
            shape[index] = extent;
            self.box_cost(&shape)
        };
        let lower_extent = lower_slabs * profile.slab_extent;
        let upper_extent = part.region.shape[index] - lower_extent;
        // The two cost more than the whole by what lacks `index`, which both must read or compute.
        let both_cost = cost_with_extent(lower_extent) + cost_with_extent(upper_extent);
        // A box's cost counts its zeros too, so balance is given more weight than repeats.
        let penalty = slowest_work.powi(2) * both_cost / self.box_cost(&part.region.shape);
        Split { index, lower_extent, lower_shards, penalty }
    }
}

impl Part {
    /// The lower and the upper part.
    fn divide(self, split: &Split) -> (Self, Self) {
        let index = split.index;
        let mut lower = self.region.clone();
        lower.shape[index] = split.lower_extent;
        let mut upper = self.region;
        upper.start[index] += split.lower_extent;
        upper.shape[index] -= split.lower_extent;
        let (lower_samples, upper_samples) =
            self.samples.into_iter().partition(|point| point[index] < upper.start[index]);
        let upper_shards = self.shards - split.lower_shards;
        (
            Self { region: lower, shards: split.lower_shards, samples: lower_samples },
            Self { region: upper, shards: upper_shards, samples: upper_samples },
        )
    }
}

impl Profile {
    /// The slab in which the first `share` of the work ends.
    fn slab_at(&self, share: f64) -> usize {
        let sample = (share * self.sample_slabs.len() as f64) as usize;
        match self.sample_slabs.get(sample) {
            Some(&slab) => slab,
            None => (share * self.slabs as f64) as usize,
        }
    }

    /// The share of the work that is in the slabs before `slab`.
    fn work_below(&self, slab: usize) -> f64 {
        if self.sample_slabs.is_empty() {
            return slab as f64 / self.slabs as f64;
        }
        let below = self.sample_slabs.partition_point(|&other| other < slab);
        below as f64 / self.sample_slabs.len() as f64
    }
}
