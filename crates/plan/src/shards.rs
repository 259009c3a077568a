//! Cuts a job into independent shards: boxes of its index space, of balanced work, that repeat as
//! little reading and arithmetic as can be. Nothing about a machine enters into it.

use einstream_tensor::{Dims, Region};

use crate::Interrupt;
use crate::order::{Network, Orders, Path, Remembered};

/// The flops that take as long as moving a byte.
const FLOPS_PER_BYTE: f64 = 50.0;

/// The most cells of the index space at which sparse operands are looked at.
const MAX_SAMPLES: usize = 1 << 17;

/// Whether a point of the index space adds nothing.
type IsZero<'a> = &'a dyn Fn(&[usize]) -> bool;

/// An einsum over numbered indices.
pub struct Space {
    /// By index.
    pub extents: Vec<usize>,
    /// By index: the stored chunks' extent. For an index of the result, cuts must respect it.
    pub chunks: Vec<usize>,
    /// The result's indices.
    pub output: Dims<usize>,
    /// Each operand's distinct indices.
    pub operands: Vec<Dims<usize>>,
    /// Bytes in an element.
    pub element_bytes: usize,
}

/// The shards of a job.
pub struct Cut {
    /// By shard: its box of the index space, unless it has nothing to do.
    pub boxes: Vec<Option<Region>>,
    /// Whether they are slices of the sum, rather than blocks of the result.
    pub slices_sum: bool,
    /// The order that the cut was made for.
    pub path: Path,
}

struct Cutter<'a> {
    space: &'a Space,
    /// The indices that each pairwise product runs over.
    steps: Vec<Dims<usize>>,
    /// The indices that may be cut.
    free: Vec<usize>,
}

impl Space {
    fn path(&self, remembered: Remembered, interrupt: &Interrupt) -> Path {
        let is_shared = |index: &usize| {
            self.operands.iter().chain([&self.output]).filter(|own| own.contains(index)).count() > 1
        };
        let inputs = self
            .operands
            .iter()
            .map(|own| own.iter().copied().filter(is_shared).collect())
            .collect();
        let output: Dims<usize> = self.output.iter().copied().filter(is_shared).collect();
        Orders::new(remembered, interrupt.clone()).find(&Network {
            inputs,
            output: &output,
            extents: &self.extents,
        })
    }

    fn steps(&self, path: &Path) -> Vec<Dims<usize>> {
        let (mut live, mut steps) = (self.operands.clone(), Vec::new());
        for &(a, b) in path {
            let mut all = [std::mem::take(&mut live[a]), std::mem::take(&mut live[b])].concat();
            all.sort_unstable();
            all.dedup();
            let is_needed =
                |index: &usize| live.iter().chain([&self.output]).any(|own| own.contains(index));
            live.push(all.iter().copied().filter(is_needed).collect());
            steps.push(all.into());
        }
        steps
    }

    /// Points that stand for equal amounts of work, where `is_zero` does not rule it out.
    fn samples(&self, is_zero: IsZero) -> Vec<Dims<usize>> {
        let cells = Region::whole(&self.extents).cells(&self.chunks);
        let points: Vec<Dims<usize>> =
            if cells.shape.iter().map(|&count| count as f64).product::<f64>() <= MAX_SAMPLES as f64
            {
                cells.indices().map(|cell| Region::cell(&cell, &self.chunks).start).collect()
            } else {
                let mut rng = fastrand::Rng::with_seed(1);
                (0..MAX_SAMPLES)
                    .map(|_| {
                        self.extents
                            .iter()
                            .map(|&extent| rng.u64(..extent as u64) as usize)
                            .collect()
                    })
                    .collect()
            };
        points.into_iter().filter(|point| !is_zero(point)).collect()
    }

    /// Cuts it into `count` shards. `can_slice_sum` if partial sums may be added up. `is_zero` is
    /// given if any operand is sparse.
    pub fn cut(
        &self,
        count: usize,
        can_slice_sum: bool,
        is_zero: Option<IsZero>,
        remembered: Remembered,
        interrupt: &Interrupt,
    ) -> Cut {
        let path = self.path(remembered, interrupt);
        let samples =
            is_zero.filter(|_| !self.extents.contains(&0)).map(|is_zero| self.samples(is_zero));
        let attempt = |slices_sum: bool| {
            let free = (0..self.extents.len())
                .filter(|index| self.output.contains(index) != slices_sum)
                .collect();
            let (cutter, mut boxes) =
                (Cutter { space: self, steps: self.steps(&path), free }, Vec::with_capacity(count));
            cutter.split(
                Region::whole(&self.extents),
                count,
                samples.clone().unwrap_or_default(),
                &mut boxes,
            );
            let costs = boxes.iter().flatten().map(|own| cutter.cost(&own.shape));
            let busy = boxes.iter().flatten().count() as f64;
            // Partial sums are read again, by one shard.
            let merging = f64::from(slices_sum) * busy * cutter.bytes(&self.output, &self.extents);
            (costs.sum::<f64>() / busy + merging, Cut { boxes, slices_sum, path: path.clone() })
        };
        let blocks = attempt(false);
        let sums = (can_slice_sum && !self.extents.contains(&0)).then(|| attempt(true));
        sums.filter(|sums| sums.0 < 0.9 * blocks.0).unwrap_or(blocks).1
    }
}

impl Cutter<'_> {
    fn bytes(&self, indices: &[usize], shape: &[usize]) -> f64 {
        indices.iter().map(|&index| shape[index] as f64).product::<f64>()
            * self.space.element_bytes as f64
    }

    /// The time for a box, in that of moving a byte.
    fn cost(&self, shape: &[usize]) -> f64 {
        let sum =
            |all: &[Dims<usize>]| all.iter().map(|indices| self.bytes(indices, shape)).sum::<f64>();
        let flops = 2.0 * sum(&self.steps) / self.space.element_bytes as f64;
        flops / FLOPS_PER_BYTE + sum(&self.space.operands) + self.bytes(&self.space.output, shape)
    }

    /// What cuts of `index` within `region` are multiples of, and how many pieces that allows. The
    /// result's last chunk, if it is not whole, stays with the one before.
    fn pieces(&self, region: &Region, index: usize, count: usize) -> (usize, usize) {
        let (chunk, extent) = (self.space.chunks[index], region.shape[index]);
        let step = if self.space.output.contains(&index) || extent >= 4 * count * chunk {
            chunk
        } else {
            1
        };
        (step, (extent / step).max(1))
    }

    /// Adds `count` shards that cover `region`, in which the work is where `samples` are, if any is.
    fn split(
        &self,
        region: Region,
        count: usize,
        samples: Vec<Dims<usize>>,
        boxes: &mut Vec<Option<Region>>,
    ) {
        let whole = self.cost(&region.shape);
        let option = |&index: &usize| {
            let (step, pieces) = self.pieces(&region, index, count);
            let mut places: Vec<usize> =
                samples.iter().map(|point| (point[index] - region.start[index]) / step).collect();
            places.sort_unstable();
            let wanted = (count / 2) as f64 / count as f64;
            let near = places
                .get((wanted * places.len() as f64) as usize)
                .map_or((wanted * pieces as f64) as usize, |&place| place);
            let share = |at: usize| match places.len() {
                0 => at as f64 / pieces as f64,
                all => places.partition_point(|&place| place < at) as f64 / all as f64,
            };
            // The time of the slower half's shards.
            let judged = [near, near + 1].into_iter().filter(|_| pieces > 1).map(|at| {
                let at = at.clamp(1, pieces - 1);
                let first = ((share(at) * count as f64).round() as usize).clamp(1, count - 1);
                let halves = [at * step, region.shape[index] - at * step].map(|extent| {
                    let mut shape = region.shape.clone();
                    shape[index] = extent;
                    self.cost(&shape)
                });
                let slower =
                    (share(at) / first as f64).max((1.0 - share(at)) / (count - first) as f64);
                // A box's cost counts its zeros too, so balance is given more weight than repeats.
                (slower.powi(2) * (halves[0] + halves[1]) / whole, index, at * step, first)
            });
            judged.min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let options =
            self.free.iter().filter(|_| count > 1 && !region.is_empty()).filter_map(option);
        let Some((_, index, at, first)) = options
            .min_by(|a, b| a.0.total_cmp(&b.0).then(region.shape[b.1].cmp(&region.shape[a.1])))
        else {
            boxes.push(Some(region));
            return boxes.resize(boxes.len() + count - 1, None);
        };
        let (mut lower, mut upper) = (region.clone(), region);
        (lower.shape[index], upper.start[index], upper.shape[index]) =
            (at, upper.start[index] + at, upper.shape[index] - at);
        let (below, above) =
            samples.into_iter().partition(|point| point[index] < upper.start[index]);
        self.split(lower, first, below, boxes);
        self.split(upper, count - first, above, boxes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn product(extents: [usize; 3], count: usize, is_zero: Option<IsZero>) -> Cut {
        let operands = vec![[0, 2][..].into(), [2, 1][..].into()];
        let chunks = extents.iter().map(|&extent| extent.min(256)).collect();
        let space = Space {
            extents: extents.into(),
            chunks,
            output: [0, 1][..].into(),
            operands,
            element_bytes: 8,
        };
        space.cut(count, true, is_zero, |_, search| search(), &Interrupt::default())
    }

    #[test]
    fn blocks_are_square_balanced_and_on_chunks() {
        for count in [1, 2, 3, 5, 7, 8, 16, 64] {
            let cut = product([8192, 8200, 8192], count, None);
            let boxes: Vec<_> = cut.boxes.iter().flatten().collect();
            assert!(!cut.slices_sum && boxes.len() == count);
            assert_eq!(boxes.iter().map(|own| own.len()).sum::<usize>(), 8192 * 8200 * 8192);
            for own in boxes {
                assert!(own.start.iter().all(|start| start % 256 == 0) && own.shape[1] >= 256);
                assert!((own.len() * count) as f64 <= 1.12 * 8192f64.powi(3), "{count}: {own:?}");
                assert!(
                    own.shape[0].max(own.shape[1]) <= 4 * own.shape[0].min(own.shape[1]),
                    "{count}: {own:?}"
                );
            }
        }
    }

    #[test]
    fn a_small_result_has_its_sum_sliced() {
        let cut = product([40, 40, 1_000_000], 8, None);
        assert!(cut.slices_sum && cut.boxes.iter().flatten().all(|own| own.shape[2] < 126_000));
    }

    #[test]
    fn only_stored_tiles_count_as_work() {
        let is_zero = |point: &[usize]| point[0] >= 2048 || point[1] >= 1024;
        for own in product([8192; 3], 8, Some(&is_zero)).boxes.iter().flatten() {
            assert_eq!(own.intersect(&Region::whole(&[2048, 1024, 8192])).len(), 256 * 1024 * 8192);
        }
    }
}
