//! The settings that are searched, and the job that they are tried on.

use einstream_engine::tuning::{Knobs, Tuning};
use einstream_engine::{Job, Options};
use einstream_tensor::{BlockSizes, Dims, Region, Result};
use serde::Serialize;

use crate::bench::Bench;
use crate::bench::cases::{Case, Prepared, case};
use crate::energy::Meter;

/// A product from files, in a budget that every setting has a bearing on.
const JOB: Case =
    Case { memory: Some(20 << 20), ..case("trial", "ik,kj->ij", &[1024, 3072, 1024]) };

/// What a run cost.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    /// Its time.
    pub seconds: f64,
    /// Its energy.
    pub joules: f64,
}

/// Runs jobs, and measures them.
pub struct Trials<'a> {
    bench: &'a Bench<'a>,
    job: Prepared,
    pub(super) meter: Meter,
    /// Every setting, with its place in a cube from 0 to 1.
    pub grid: Vec<(Knobs, Vec<f64>)>,
}

fn grid(most_threads: usize) -> Vec<(Knobs, Vec<f64>)> {
    let mut threads: Vec<usize> =
        (1..=4).map(|quarters| (most_threads * quarters).div_ceil(4)).collect();
    threads.dedup();
    let axes: [&[usize]; 5] =
        [&[2048, 3072, 4096, 6144], &[10, 30, 57, 75], &threads, &[0, 1, 2], &[3, 10, 25]];
    let shape = axes.map(<[usize]>::len);
    let point = |index: Dims<usize>| {
        let [depth_bytes, panel_percent, threads, prefetch_depth, workspace_percent] =
            std::array::from_fn(|axis| axes[axis][index[axis]]);
        let block_sizes = BlockSizes { depth_bytes, panel_percent };
        let threads = Some(threads).filter(|&threads| threads < most_threads);
        let place = index.iter().zip(shape).map(|(&at, len)| at as f64 / (len - 1).max(1) as f64);
        (Knobs { block_sizes, threads, prefetch_depth, workspace_percent }, place.collect())
    };
    Region::whole(&shape).indices().map(point).collect()
}

/// The cost of running `job` on `arrays`.
pub(super) fn measure<'a>(
    meter: &mut Meter,
    arrays: &'a mut Prepared,
    job: Job<'a>,
) -> Result<Cost> {
    let mut plan = arrays.plan(job)?;
    let before = meter.joules();
    Ok(Cost { seconds: plan.execute()?.seconds, joules: meter.joules() - before })
}

impl<'a> Trials<'a> {
    /// Makes the job's files in the benchmark's folder.
    pub fn new(bench: &'a Bench<'a>) -> Result<Self> {
        let grid = grid(bench.thread_count()?);
        Ok(Self {
            bench,
            job: JOB.prepare(bench.folder, 1)?,
            meter: Meter::start(&bench.backend_name()?),
            grid,
        })
    }

    /// Runs the job once.
    pub fn run(&mut self, tuning: &Tuning) -> Result<Cost> {
        let options = Options { threads: tuning.knobs.threads, ..Options::default() };
        let job = self.bench.trial(JOB.expression, options, tuning.clone())?;
        measure(&mut self.meter, &mut self.job, job)
    }
}
