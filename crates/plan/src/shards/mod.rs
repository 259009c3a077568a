//! Divides a job into shards: boxes of its index space that separate processes compute.
//!
//! Shards should have equal work, and repeat as little reading and arithmetic as can be. There are
//! two ways, and the cheaper is taken:
//!
//! - *Boxes of the result.* Only the result's indices are divided. Four shards of a large
//!   `ik,kj->ij` each compute a quarter of the result, from half of A and half of B.
//! - *Slices of the sum.* Only summed indices are divided, and the partial results are added up at
//!   the end. That is better when the result is small and the sum is long.
//!
//! Every process works this out for itself, and all must agree. So nothing about a machine enters.

mod split;

use einstream_tensor::{Dims, Region};

use crate::interrupt::Interrupt;
use crate::order::{Network, OrderCache, Orders, Path};
use split::Splitter;

/// The most points of the index space at which sparse operands are looked at. More would balance
/// the shards more finely, and take longer.
const MAX_SAMPLES: usize = 1 << 17;

/// The sum is sliced only if that costs less than this share of what boxes of the result cost, since
/// it needs room for a partial result from every shard.
const SLICING_WINS_BELOW: f64 = 0.9;

/// A point of the index space: a value for each index.
type Point = Dims<usize>;

/// Says whether a point of the index space adds nothing, since a sparse operand is zero there.
type IsZero<'a> = &'a dyn Fn(&[usize]) -> bool;

/// An einsum over numbered indices.
pub struct IndexSpace {
    /// By index: its extent.
    pub extents: Vec<usize>,
    /// By index: the stored chunks' extent. An index of the result is only divided between chunks.
    pub chunks: Vec<usize>,
    /// The result's indices.
    pub output: Dims<usize>,
    /// Each operand's distinct indices.
    pub operands: Vec<Dims<usize>>,
    /// Bytes in an element.
    pub element_bytes: usize,
}

/// The shards of a job.
pub struct Sharding {
    /// By shard: its box of the index space, unless it has nothing to do.
    pub boxes: Vec<Option<Region>>,
    /// Whether the shards are slices of the sum, rather than boxes of the result.
    pub slices_sum: bool,
    /// The contraction order that the shards' costs were worked out for.
    pub path: Path,
}

impl IndexSpace {
    /// Divides the space into `count` shards. `can_slice_sum` says whether partial results may be
    /// added up. `is_zero` is given if any operand is sparse.
    pub fn cut(
        &self,
        count: usize,
        can_slice_sum: bool,
        is_zero: Option<IsZero>,
        cache: OrderCache,
        interrupt: &Interrupt,
    ) -> Sharding {
        let path = self.find_order(cache, interrupt);
        let steps = self.step_indices(&path);
        let is_empty = self.extents.contains(&0);
        let samples = match is_zero {
            Some(is_zero) if !is_empty => self.sample_work(is_zero),
            _ => Vec::new(),
        };

        let of_result = Splitter { space: self, steps: &steps, slices_sum: false };
        let boxes = of_result.split_all(count, &samples);
        if can_slice_sum && !is_empty {
            let of_sum = Splitter { slices_sum: true, ..of_result };
            let slices = of_sum.split_all(count, &samples);
            if of_sum.job_cost(&slices) < SLICING_WINS_BELOW * of_result.job_cost(&boxes) {
                return Sharding { boxes: slices, slices_sum: true, path };
            }
        }
        Sharding { boxes, slices_sum: false, path }
    }

    fn find_order(&self, cache: OrderCache, interrupt: &Interrupt) -> Path {
        // A network has no index that only one tensor holds.
        let is_shared = |index: &usize| {
            let tensors = self.operands.iter().chain([&self.output]);
            tensors.filter(|indices| indices.contains(index)).count() > 1
        };
        let keep_shared = |indices: &Dims<usize>| -> Dims<usize> {
            indices.iter().copied().filter(is_shared).collect()
        };
        let inputs = self.operands.iter().map(keep_shared).collect();
        let output = keep_shared(&self.output);
        let network = Network { inputs, output: &output, extents: &self.extents };
        Orders::new(cache, interrupt.clone()).find(&network).0
    }

    /// By step of `path`: the indices that it runs over.
    fn step_indices(&self, path: &Path) -> Vec<Dims<usize>> {
        // By operand or intermediate: its indices, until it is contracted.
        let mut tensors = self.operands.clone();
        let mut steps = Vec::new();
        for &(a, b) in path {
            let mut indices = std::mem::take(&mut tensors[a]);
            indices.extend(std::mem::take(&mut tensors[b]));
            indices.sort_unstable();
            indices.dedup();
            let is_needed_later = |index: &usize| {
                self.output.contains(index) || tensors.iter().any(|other| other.contains(index))
            };
            tensors.push(indices.iter().copied().filter(is_needed_later).collect());
            steps.push(indices);
        }
        steps
    }

    /// Points that stand for equal amounts of work: of an even spread, those that are not zero.
    fn sample_work(&self, is_zero: IsZero) -> Vec<Point> {
        let cells = Region::whole(&self.extents).cells(&self.chunks);
        let cell_count: f64 = cells.shape.iter().map(|&count| count as f64).product();
        let mut points: Vec<Point> = if cell_count <= MAX_SAMPLES as f64 {
            cells.indices().map(|cell| Region::cell(&cell, &self.chunks).start).collect()
        } else {
            self.random_points()
        };
        points.retain(|point| !is_zero(point));
        points
    }

    fn random_points(&self) -> Vec<Point> {
        // The seed is fixed and the draws have 64 bits, so that every machine gets the same points.
        let mut rng = fastrand::Rng::with_seed(1);
        let mut points = Vec::with_capacity(MAX_SAMPLES);
        for _ in 0..MAX_SAMPLES {
            let point = self.extents.iter().map(|&extent| rng.u64(..extent as u64) as usize);
            points.push(point.collect());
        }
        points
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::no_cache;

    fn product(extents: [usize; 3], count: usize, is_zero: Option<IsZero>) -> Sharding {
        let operands = vec![[0, 2][..].into(), [2, 1][..].into()];
        let chunks = extents.iter().map(|&extent| extent.min(256)).collect();
        let space = IndexSpace {
            extents: extents.into(),
            chunks,
            output: [0, 1][..].into(),
            operands,
            element_bytes: 8,
        };
        space.cut(count, true, is_zero, no_cache, &Interrupt::default())
    }

    #[test]
    fn blocks_are_square_balanced_and_on_chunks() {
        for count in [1, 2, 3, 5, 7, 8, 16, 64] {
            let sharding = product([8192, 8200, 8192], count, None);
            let boxes: Vec<_> = sharding.boxes.iter().flatten().collect();
            assert!(!sharding.slices_sum && boxes.len() == count);
            assert_eq!(boxes.iter().map(|shard| shard.len()).sum::<usize>(), 8192 * 8200 * 8192);
            for shard in boxes {
                assert!(shard.start.iter().all(|start| start % 256 == 0) && shard.shape[1] >= 256);
                assert!(
                    (shard.len() * count) as f64 <= 1.12 * 8192f64.powi(3),
                    "{count}: {shard:?}"
                );
                assert!(
                    shard.shape[0].max(shard.shape[1]) <= 4 * shard.shape[0].min(shard.shape[1]),
                    "{count}: {shard:?}"
                );
            }
        }
    }

    #[test]
    fn a_small_result_has_its_sum_sliced() {
        let sharding = product([40, 40, 1_000_000], 8, None);
        assert!(
            sharding.slices_sum
                && sharding.boxes.iter().flatten().all(|shard| shard.shape[2] < 126_000)
        );
    }

    #[test]
    fn only_stored_tiles_count_as_work() {
        let is_zero = |point: &[usize]| point[0] >= 2048 || point[1] >= 1024;
        for shard in product([8192; 3], 8, Some(&is_zero)).boxes.iter().flatten() {
            assert_eq!(
                shard.intersect(&Region::whole(&[2048, 1024, 8192])).len(),
                256 * 1024 * 8192
            );
        }
    }
}
