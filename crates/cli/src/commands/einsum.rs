//! `einstream einsum`.

use std::path::PathBuf;

use einstream_tensor::{Error, Result};
use einstream_tools::watch::Watch;

use super::job::EinsumFlags;
use crate::{output, progress};

/// The most elements of a result that are printed.
const MAX_PRINTED: usize = 10_000;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: EinsumFlags,
    /// Write what the run cost to this file: JSON, or a page that can be watched meanwhile
    #[arg(long, value_name = "FILE.json|FILE.html")]
    report: Option<PathBuf>,
    /// Write a trace of the threads, for Perfetto
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
}

/// Returns the warning that the tolerance is not met, if there is one.
pub fn run(arguments: &Arguments) -> Result<Option<String>> {
    let watch = Watch { report: arguments.report.as_deref(), trace: arguments.trace.as_deref() };
    watch.check()?;
    let job = arguments.job.job(arguments.job.options())?;
    let mut plan = progress::watched(job, |job| {
        if let Some(location) = &arguments.job.output {
            return job.plan_to(&location.into(), arguments.job.shard);
        }
        let plan = job.plan_in_memory()?;
        let len = plan.forecast().shape.iter().map(|&extent| extent.max(1)).product::<usize>();
        if len > MAX_PRINTED {
            return Err(Error::request(format!(
                "the result has {len} elements, too many to print; write it to a file with -o"
            )));
        }
        Ok(plan)
    })?;
    let (printed, report) = watch.run(&mut plan, |plan| match arguments.job.output {
        Some(_) => plan.execute().map(|report| (None, report)),
        None => plan.run().map(|done| (Some(output::nested_lists(&done.tensor)), done.report)),
    })?;
    printed.map(output::print).transpose()?;
    Ok(report.warning)
}
