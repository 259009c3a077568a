//! The machine, as data for the cost model.

use einstream_tensor::{BlockSizes, Precision};

/// What time goes into. Each has a rate of its own in a [`Machine`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Resource {
    Arithmetic,
    Cache,
    Memory,
    FreshMemory,
    Reading,
    Writing,
    Tasks,
}

/// A number for each [`Resource`].
pub type ByResource = [f64; Resource::Tasks as usize + 1];

/// Rates and sizes. They are whole numbers so that a machine can be part of a key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Machine {
    /// Compute threads.
    pub threads: usize,
    /// One thread's rate on large `f64` products.
    pub flops_per_second: u64,
    /// By rung, from `f64` down: its rate as a percentage of that.
    pub rung_percents: [u16; Precision::ALL.len()],
    /// One thread's bandwidth to main memory.
    pub memory_bytes_per_second: u64,
    /// One thread's bandwidth to its caches.
    pub cache_bytes_per_second: u64,
    /// How large a tile may be and still be in cache for the next step.
    pub cache_bytes: usize,
    /// The rate at which fresh memory is mapped and first touched.
    pub fresh_bytes_per_second: u64,
    /// Bandwidth from storage.
    pub disk_bytes_per_second: u64,
    /// Bandwidth to storage.
    pub write_bytes_per_second: u64,
    /// One thread's rate of decompression.
    pub decode_bytes_per_second: u64,
    /// The fixed cost of one read or write.
    pub access_nanoseconds: u64,
    /// The fixed cost of one task.
    pub task_nanoseconds: u64,
    /// The least workspace in which the kernels run, per thread.
    pub min_workspace_bytes: usize,
    /// The workspace beyond which they get no faster.
    pub ideal_workspace_bytes: usize,
    /// A budget that leaves less than this for tiles is refused: the run would take for ever.
    pub min_tile_bytes: usize,
    /// The most of a budget that goes to the workspace, and not to tiles.
    pub workspace_percent: usize,
    /// How many tiles of an input are read ahead.
    pub prefetch_depth: usize,
    /// The kernels' blocks.
    pub block_sizes: BlockSizes,
}

impl Machine {
    /// One thread's rate on large products in `precision`.
    pub fn rate(&self, precision: Precision) -> f64 {
        self.flops_per_second as f64 * f64::from(self.rung_percents[precision as usize]) / 100.0
    }

    /// The machine on which each resource takes so many times as long.
    pub fn slowed(mut self, factors: &ByResource) -> Self {
        use Resource::*;
        for (rate, resource) in [
            (&mut self.flops_per_second, Arithmetic),
            (&mut self.cache_bytes_per_second, Cache),
            (&mut self.memory_bytes_per_second, Memory),
            (&mut self.fresh_bytes_per_second, FreshMemory),
            (&mut self.disk_bytes_per_second, Reading),
            (&mut self.decode_bytes_per_second, Reading),
            (&mut self.write_bytes_per_second, Writing),
        ] {
            *rate = (*rate as f64 / factors[resource as usize]) as u64;
        }
        for (time, resource) in
            [(&mut self.access_nanoseconds, Reading), (&mut self.task_nanoseconds, Tasks)]
        {
            *time = (*time as f64 * factors[resource as usize]) as u64;
        }
        self
    }

    /// A typical server with a solid-state disk.
    pub fn typical(threads: usize) -> Self {
        Self {
            threads,
            flops_per_second: 50_000_000_000,
            rung_percents: [100, 190, 300, 190, 190, 300, 190, 300],
            memory_bytes_per_second: 12_000_000_000,
            cache_bytes_per_second: 40_000_000_000,
            cache_bytes: (1 << 20) * threads.clamp(2, 16),
            fresh_bytes_per_second: 3_000_000_000,
            disk_bytes_per_second: 1_000_000_000,
            write_bytes_per_second: 1_000_000_000,
            decode_bytes_per_second: 400_000_000,
            access_nanoseconds: 400,
            task_nanoseconds: 8_000,
            min_workspace_bytes: 32 << 10,
            ideal_workspace_bytes: 16 << 20,
            min_tile_bytes: 256 << 10,
            workspace_percent: 10,
            prefetch_depth: 1,
            block_sizes: BlockSizes::default(),
        }
    }
}
