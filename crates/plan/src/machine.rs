//! The machine, as data for the cost model.
//!
//! Every rate that the planner uses is a field of [`Machine`], and comes from one of three places:
//!
//! 1. [`Machine::typical`] has the nominal figures for memory, storage and fixed costs.
//! 2. [`rates`] has the nominal figures for arithmetic, by kind of device and by rung. A job's
//!    scheduler adds up those of its back ends with [`Machine::with_arithmetic`].
//! 3. [`Machine::corrected`] applies what `einstream tune` has measured, if it has run.
//!
//! Nothing is measured while planning, so plans repeat.

pub mod rates;

use einstream_tensor::{BlockSizes, Precision};

use rates::ArithmeticRates;

/// What time goes into. Each has a rate of its own in a [`Machine`].
#[derive(Clone, Copy, Debug)]
pub enum Resource {
    /// Multiplying and adding.
    Arithmetic,
    /// Moving tiles that are in the processor's caches.
    Cache,
    /// Moving tiles that are in main memory.
    Memory,
    /// Mapping memory, and touching it for the first time.
    FreshMemory,
    /// Reading files, and decompressing them.
    Reading,
    /// Writing files.
    Writing,
    /// Starting tasks, whatever their size.
    Tasks,
}

/// A number for each [`Resource`].
pub type ByResource = [f64; Resource::Tasks as usize + 1];

/// Rates and sizes. They are whole numbers so that a machine can be part of a key.
///
/// Journals store it, so the names and the units of its fields must stay as they are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Machine {
    /// Compute threads.
    pub threads: usize,
    /// One thread's rate on large `f64` products.
    pub flops_per_second: u64,
    /// By rung, from `f64` down: its rate as a percentage of `flops_per_second`.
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
    /// Whether the built-in kernels do all the work. A plugin takes one task at a time, and so allows no
    /// lanes, and it does every multiplication of a product.
    #[serde(default)]
    pub is_built_in: bool,
    /// The NUMA nodes that the threads are spread over, beyond the first.
    #[serde(default)]
    pub remote_nodes: usize,
    /// Whether its cores stream from memory at about twice the typical rate. Only the choice of Strassen's
    /// method heeds this.
    #[serde(default)]
    pub has_fast_streams: bool,
}

impl Machine {
    /// How many threads' bandwidth main memory has. It grows more slowly than the cores: 24 GB/s are
    /// typical of 2, and 136 GB/s of 64.
    pub(crate) fn memory_streams(&self) -> f64 {
        let threads = self.threads as f64;
        threads.min((2.0 * threads).sqrt())
    }

    /// The bytes a second that all threads together get from main memory.
    pub(crate) fn memory_bandwidth(&self) -> f64 {
        self.memory_bytes_per_second as f64 * self.memory_streams()
    }

    /// Work on many threads ends sooner, but a wrong choice wastes more of them. So it deserves the search of
    /// work that takes this many times as long.
    pub(crate) fn search_factor(&self) -> f64 {
        (self.threads as f64 / 2.0).sqrt()
    }

    /// One thread's rate on large products in `precision`.
    pub fn rate(&self, precision: Precision) -> f64 {
        self.flops_per_second as f64 * f64::from(self.rung_percents[precision as usize]) / 100.0
    }

    /// This machine with the arithmetic of `devices`, which share each product. Their rates are for
    /// all of this machine's threads.
    pub fn with_arithmetic(self, devices: &[ArithmeticRates]) -> Self {
        let total = |rung| devices.iter().map(|device| device.rate(rung)).sum::<f64>();
        let f64_total = total(Precision::F64);
        Self {
            flops_per_second: (f64_total / self.threads as f64) as u64,
            rung_percents: Precision::ALL
                .map(|rung| (100.0 * total(rung) / f64_total).round() as u16),
            ..self
        }
    }

    /// This machine as it was measured: each resource takes `factors` times as long, and the rungs
    /// that were timed have their `rung_percents`.
    pub fn corrected(
        self,
        factors: &ByResource,
        rung_percents: &[Option<u16>; Precision::ALL.len()],
    ) -> Self {
        let mut machine = self.slowed(factors);
        for (nominal, measured) in machine.rung_percents.iter_mut().zip(rung_percents) {
            *nominal = measured.unwrap_or(*nominal);
        }
        machine
    }

    /// The machine on which each resource takes `factors` times as long.
    pub fn slowed(self, factors: &ByResource) -> Self {
        let rate =
            |rate: u64, resource: Resource| (rate as f64 / factors[resource as usize]) as u64;
        let time =
            |time: u64, resource: Resource| (time as f64 * factors[resource as usize]) as u64;
        Self {
            flops_per_second: rate(self.flops_per_second, Resource::Arithmetic),
            cache_bytes_per_second: rate(self.cache_bytes_per_second, Resource::Cache),
            memory_bytes_per_second: rate(self.memory_bytes_per_second, Resource::Memory),
            fresh_bytes_per_second: rate(self.fresh_bytes_per_second, Resource::FreshMemory),
            disk_bytes_per_second: rate(self.disk_bytes_per_second, Resource::Reading),
            decode_bytes_per_second: rate(self.decode_bytes_per_second, Resource::Reading),
            write_bytes_per_second: rate(self.write_bytes_per_second, Resource::Writing),
            access_nanoseconds: time(self.access_nanoseconds, Resource::Reading),
            task_nanoseconds: time(self.task_nanoseconds, Resource::Tasks),
            ..self
        }
    }

    /// A typical server with a solid-state disk.
    pub fn typical(threads: usize) -> Self {
        let thread = ArithmeticRates::of_typical_thread();
        Self {
            threads,
            flops_per_second: thread.rate(Precision::F64) as u64,
            rung_percents: Precision::ALL.map(|rung| (100.0 * thread.speedup(rung)).round() as u16),
            memory_bytes_per_second: 12_000_000_000,
            cache_bytes_per_second: 40_000_000_000,
            // A mebibyte of second-level cache for each thread.
            cache_bytes: (1 << 20) * threads.max(2),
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
            is_built_in: true,
            remote_nodes: 0,
            has_fast_streams: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::rates::{Bf16Kernel, IntegerKernels};
    use super::*;

    #[test]
    fn the_typical_machine_has_the_rates_of_int16_pairs() {
        let machine = Machine::typical(4);
        assert_eq!(machine.flops_per_second, 50_000_000_000);
        assert_eq!(machine.rung_percents, [100, 190, 300, 190, 190, 300, 190, 300]);
    }

    #[test]
    fn int16_is_slower_than_f32_on_a_core_that_gains_nothing_from_pairs() {
        for integers in [
            IntegerKernels::Int16Pairs { gain: 1.0 },
            IntegerKernels::Int8Quads { has_fused_pairs: false },
        ] {
            let processor = ArithmeticRates::of_processor(2, 64, integers, Bf16Kernel::None);
            let machine = Machine::typical(2).with_arithmetic(&[processor]);
            assert!(machine.rate(Precision::Int16) < machine.rate(Precision::F32));
        }
    }

    #[test]
    fn devices_add_up_and_measurements_correct_them() {
        let integers = IntegerKernels::Int8Quads { has_fused_pairs: true };
        let processor = ArithmeticRates::of_processor(2, 64, integers, Bf16Kernel::Vectorised);
        let alone = Machine::typical(2).with_arithmetic(&[processor]);
        assert_eq!(alone.flops_per_second, 64_000_000_000);
        assert_eq!(alone.rung_percents, [100, 190, 370, 190, 300, 700, 190, 700]);

        let f64_only = ArithmeticRates::of_plugin(128e9, &|_| None);
        let both = Machine::typical(2).with_arithmetic(&[processor, f64_only]);
        assert_eq!(both.flops_per_second, 128_000_000_000);
        assert_eq!(both.rung_percents[..3], [100, 120, 210]);

        let mut measured = [None; Precision::ALL.len()];
        measured[Precision::F32 as usize] = Some(170);
        let corrected = alone.corrected(&ByResource::default().map(|_| 2.0), &measured);
        assert_eq!(corrected.flops_per_second, 32_000_000_000);
        assert_eq!(corrected.task_nanoseconds, 16_000);
        assert_eq!(corrected.rung_percents[..3], [100, 170, 370]);
    }
}
