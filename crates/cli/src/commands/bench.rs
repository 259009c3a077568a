//! `einstream bench`.

use std::path::{Path, PathBuf};

use einstream_tensor::{Error, ErrorKind, Result, format_size};
use einstream_tools::bench::{Bench, Results, SCHEMA, compare, page};
use einstream_tools::watch::check_place;

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Timed runs of each case
    #[arg(long, value_name = "N", default_value_t = 7)]
    runs: usize,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Force a back end [default: the fastest]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Where to put the files, which are removed afterwards [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Compare with the JSON of an earlier run, and fail if a case has become slower
    #[arg(long, value_name = "OLD.json")]
    compare: Option<PathBuf>,
    /// Write the results as a page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Show these earlier runs on the page too, the oldest first
    #[arg(long, value_name = "OLD.json", num_args = 1.., requires = "report")]
    history: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let old = arguments.compare.as_deref().map(read).transpose()?;
    let mut history =
        arguments.history.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    arguments.report.iter().try_for_each(|path| check_place(path, "report", &["html"]))?;
    let bench = Bench {
        threads: arguments.threads,
        backend: arguments.backend.as_deref(),
        only: arguments.only.as_deref().unwrap_or_default(),
        runs: arguments.runs,
        folder: &folder(arguments.scratch.as_deref())?,
        keep_going: &progress::until_signalled(),
    };
    let results =
        bench.run(|so_far| if arguments.json { Ok(()) } else { output::print(latest(so_far)) })?;
    if let Some(path) = &arguments.report {
        history.extend(old.iter().chain([&results]).cloned());
        page(&history).write(path)?;
    }
    let changes = old.as_ref().map(|old| compare(old, &results));
    if arguments.json {
        let mut json = serde_json::json!(results);
        changes.iter().for_each(|changes| json["changes"] = serde_json::json!(changes));
        output::print(output::json(&json)?)?;
    } else if let Some((old, changes)) = old.as_ref().zip(changes.as_ref()) {
        output::print(format_args!(
            "\ntime against version {} on {}, {} threads ({})",
            old.version.escape_debug(),
            old.cpu.escape_debug(),
            old.threads,
            old.backend.escape_debug()
        ))?;
        for change in changes {
            let verdict = if change.is_regression { "  REGRESSION" } else { "" };
            output::print(format_args!("{:18} {:5.2}×{verdict}", change.name, change.slowdown))?;
        }
    }
    let slower: Vec<_> =
        changes.iter().flatten().filter(|c| c.is_regression).map(|c| c.name.as_str()).collect();
    if slower.is_empty() {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Io, format!("slower than before: {}", slower.join(", "))))
    }
}

/// The folder for a benchmark's files.
pub fn folder(scratch: Option<&Path>) -> Result<PathBuf> {
    let configured = einstream_engine::config::current()?.defaults.scratch.clone();
    Ok(scratch.map(PathBuf::from).or(configured).unwrap_or_else(std::env::temp_dir))
}

fn read(path: &Path) -> Result<Results> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| Error::io(ErrorKind::Input, "read", path, &cause))?;
    let wrong = |why: String| {
        Error::input(format!(
            "{} is not the output of `einstream bench --json`: {why}",
            path.display()
        ))
    };
    let results: Results = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| wrong(cause.to_string()))?;
    if results.schema > SCHEMA {
        Err(wrong("it is from a newer version; upgrade einstream".into()))
    } else {
        Ok(results)
    }
}

/// The line for the last case, or the heading if there is none yet.
fn latest(results: &Results) -> String {
    let Some(case) = results.cases.last() else {
        let Results { cpu, threads, backend, machine, .. } = results;
        return format!(
            "{cpu}, {threads} threads ({backend}): peak {:.0} GFLOP/s in f64, {:.1} GB/s from memory\n\n\
             case                  median         spread   GFLOP/s     memory   CPU  roofline",
            machine.flops_per_second / 1e9,
            machine.bytes_per_second / 1e9,
        );
    };
    let percent = |seconds: f64| 100.0 * (seconds / case.seconds - 1.0);
    format!(
        "{:18} {:6.1} ms {:+5.0}% {:+6.0}% {:9.1} {:>10} {:4.0}% {:8.0}%",
        case.name,
        1e3 * case.seconds,
        percent(case.min_seconds),
        percent(case.max_seconds),
        case.flops / case.seconds / 1e9,
        format_size(case.peak_memory as f64),
        100.0 * case.cpu_use,
        100.0 * case.roofline_share,
    )
}
