//! `einstream einsum`.

use std::path::{Path, PathBuf};

use einstream::{Error, ErrorKind, Result};

use super::job::Job;
use crate::{output, progress};

/// The most elements of a result that are printed.
const MAX_PRINTED: usize = 10_000;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: Job,
    /// Write what the run cost to this file
    #[arg(long, value_name = "FILE.json")]
    report: Option<PathBuf>,
}

/// Returns the warning that the tolerance is not met, if there is one.
pub fn run(arguments: &Arguments) -> Result<Option<String>> {
    arguments.report.as_deref().map(check_report).transpose()?;
    let outcome = progress::watched(arguments.job.build()?, |job| {
        if let Some(location) = &arguments.job.output {
            return job.plan_to(location);
        }
        let plan = job.plan()?;
        let len = plan.forecast().shape.iter().map(|&extent| extent.max(1)).product::<usize>();
        if len > MAX_PRINTED {
            return Err(Error::request(format!(
                "the result has {len} elements, too many to print; write it to a file with -o"
            )));
        }
        Ok(plan)
    })?;
    if let Some(path) = &arguments.report {
        std::fs::write(path, output::json(&outcome.report)? + "\n")
            .map_err(|cause| Error::io(ErrorKind::Io, "write", path, &cause))?;
    }
    if arguments.job.output.is_none() {
        output::print(output::nested_lists(&outcome.tensor))?;
    }
    Ok(outcome.report.warning)
}

/// Finds out before the run, not after it, that the report has nowhere to go.
fn check_report(path: &Path) -> Result<()> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return Err(Error::request(format!(
            "the report is JSON, so end the name {} in .json",
            path.display()
        )));
    }
    if path.is_dir()
        || path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir())
    {
        return Err(Error::request(format!(
            "cannot write the report to {}; name a file in a folder that exists",
            path.display()
        )));
    }
    Ok(())
}
