//! `einstream bench`: the machine's roofline, and the standard cases against it.

pub(crate) mod cases;
mod compare;
mod page;
mod roofline;

use std::ops::ControlFlow;
use std::path::Path;

use einstream_engine::limits::processor_name;
use einstream_engine::tuning::Tuning;
use einstream_engine::{Contraction, Job, Monitor, Options, Session, config};
use einstream_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

pub use compare::{Change, compare};
pub use page::page;
pub use roofline::Roofline;

use cases::{CASES, Case};

/// The version of the JSON, which users keep to compare with.
pub const SCHEMA: u32 = 1;

/// What to measure.
pub struct Bench<'a> {
    /// Compute threads; all by default.
    pub threads: Option<usize>,
    /// The back end; the fastest by default.
    pub backend: Option<&'a str>,
    /// Only the cases whose names contain this.
    pub only: &'a str,
    /// Timed runs of each case, after one that is not.
    pub runs: usize,
    /// Where the cases that read files put them.
    pub folder: &'a Path,
    /// Asked often whether to go on.
    pub keep_going: &'a (dyn Fn() -> ControlFlow<()> + Sync),
}

/// One run of the benchmarks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    /// The version of this format.
    pub schema: u32,
    /// einstream's version.
    pub version: String,
    /// The processor's name.
    pub cpu: String,
    /// The back end's name.
    pub backend: String,
    /// Compute threads.
    pub threads: usize,
    /// The machine's limits.
    pub machine: Roofline,
    /// The cases.
    pub cases: Vec<Measurement>,
}

/// One case's figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement {
    /// The case's name.
    pub name: String,
    /// The median time.
    pub seconds: f64,
    /// The time that the plan predicted.
    #[serde(default)]
    pub predicted_seconds: Option<f64>,
    /// The size of the operands and the result together.
    #[serde(default)]
    pub bytes: Option<f64>,
    /// The shortest time.
    pub min_seconds: f64,
    /// The longest time.
    pub max_seconds: f64,
    /// The arithmetic of one run.
    pub flops: f64,
    /// The most memory that a run held, without its operands and result in memory.
    pub peak_memory: u64,
    /// Processor time over elapsed time, as a share of the threads.
    pub cpu_use: f64,
    /// The time that the roofline allows, over the median time.
    pub roofline_share: f64,
}

impl Bench<'_> {
    /// Measures the machine and then each case. `hear` gets the results so far after each.
    pub fn run(&self, mut hear: impl FnMut(&Results) -> Result<()>) -> Result<Results> {
        let cases: Vec<&Case> = CASES.iter().filter(|case| case.name.contains(self.only)).collect();
        if cases.is_empty() || self.runs == 0 {
            let names: Vec<_> = CASES.iter().map(|case| case.name).collect();
            return Err(Error::request(format!(
                "there is nothing to run; the cases are {}",
                names.join(", ")
            )));
        }
        let threads = self.thread_count()?;
        let backend = self.backend_name()?;
        let mut results = Results {
            schema: SCHEMA,
            version: env!("CARGO_PKG_VERSION").into(),
            cpu: processor_name(),
            machine: Roofline::measure(self, &backend, threads)?,
            backend,
            threads,
            cases: Vec::new(),
        };
        hear(&results)?;
        for case in cases {
            results.cases.push(self.measure(case, &results)?);
            hear(&results)?;
        }
        Ok(results)
    }

    pub(crate) fn thread_count(&self) -> Result<usize> {
        Ok(self.threads.unwrap_or(config::current()?.threads()))
    }

    /// The back end that its jobs get.
    pub(crate) fn backend_name(&self) -> Result<String> {
        let mut job = self.job("->", Options::default())?;
        job.contraction.operands.push(1.0.into());
        Ok(job.plan_in_memory()?.forecast().backend)
    }

    /// A job with no operands yet, on this benchmark's back end, and on its threads unless `options`
    /// name others.
    pub(crate) fn job(&self, expression: &str, options: Options) -> Result<Job<'_>> {
        let threads = options.threads.or(self.threads);
        let options = Options { threads, backend: self.backend.map(String::from), ..options };
        let job = Job::new(Contraction::parse(expression)?, Session::new(options)?);
        Ok(Job { monitor: Monitor::with_progress(|_| (self.keep_going)()), ..job })
    }

    /// The same, with `tuning` in place of what is stored.
    pub(crate) fn trial(
        &self,
        expression: &str,
        options: Options,
        tuning: Tuning,
    ) -> Result<Job<'_>> {
        let job = self.job(expression, options)?;
        Ok(Job { session: job.session.trying(tuning), ..job })
    }

    fn measure(&self, case: &Case, results: &Results) -> Result<Measurement> {
        let mut prepared = case.prepare(self.folder, 1)?;
        let bytes = prepared.bytes;
        let mut plan = prepared.plan(self.job(case.expression, Options::default())?)?;
        let report = plan.execute()?;
        let processor = cpu_time::ProcessTime::now();
        let times = (0..self.runs).map(|_| Ok(plan.execute()?.seconds));
        let mut times = times.collect::<Result<Vec<f64>>>()?;
        let cpu_use =
            processor.elapsed().as_secs_f64() / times.iter().sum::<f64>() / results.threads as f64;
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        Ok(Measurement {
            name: case.name.into(),
            seconds,
            predicted_seconds: Some(plan.forecast().seconds),
            bytes: Some(bytes),
            min_seconds: times[0],
            max_seconds: times[times.len() - 1],
            flops: report.flops,
            peak_memory: report.peak_memory,
            cpu_use,
            roofline_share: results.machine.least_seconds(report.flops, case.dtype, bytes)
                / seconds,
        })
    }
}
