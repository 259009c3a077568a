//! A computation, cut into the parts that its shards compute. The planner's rewrite does the cutting.

use einstream_plan::{Interrupt, rewrite};
use einstream_tensor::{DType, Region, Result};

use crate::cache;
use crate::computation::Computation;

pub struct Shares<'a> {
    pub whole: Computation<'a>,
    shards: rewrite::Shards,
}

impl<'a> Shares<'a> {
    /// Cuts `whole`, whose result is stored in `chunks`, into `count` shards of equal work.
    pub fn new(
        whole: &Computation<'a>,
        chunks: &[usize],
        count: usize,
        interrupt: &Interrupt,
    ) -> Self {
        // Absent chunks are no work.
        let is_zero =
            |source: usize, region: &Region| whole.arrays[source].source().is_zero(region);
        let shards =
            rewrite::Shards::new(&whole.graph, chunks, count, &is_zero, cache::order, interrupt);
        Self { whole: whole.clone(), shards }
    }

    /// Whether each shard gives a partial sum of the whole result, and not a box of it.
    pub fn slices_sum(&self) -> bool {
        self.shards.cut().slices_sum
    }

    /// By shard: its range of each of the job's indices, summed ones too; `None` if it has no work.
    pub fn index_ranges(&self) -> &[Option<Region>] {
        &self.shards.cut().boxes
    }

    /// The box of the result that a shard computes, or adds to.
    pub fn region(&self, shard: usize) -> Option<Region> {
        self.shards.block(shard)
    }

    /// What a shard computes. A partial sum is kept in `sum_type`.
    pub fn part(&self, shard: usize, sum_type: DType) -> Result<Option<Computation<'a>>> {
        let part = self.shards.part(shard, sum_type)?;
        Ok(part.map(|part| Computation::rewritten(part, &self.whole.arrays)))
    }
}
