//! The machine, as data for the cost model.

use einstream_tensor::Precision;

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
    /// Bandwidth to storage, either way.
    pub disk_bytes_per_second: u64,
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
}

impl Machine {
    /// One thread's rate on large products in `precision`.
    pub fn rate(&self, precision: Precision) -> f64 {
        self.flops_per_second as f64 * f64::from(self.rung_percents[precision as usize]) / 100.0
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
            decode_bytes_per_second: 400_000_000,
            access_nanoseconds: 400,
            task_nanoseconds: 8_000,
            min_workspace_bytes: 32 << 10,
            ideal_workspace_bytes: 16 << 20,
            min_tile_bytes: 256 << 10,
        }
    }
}
