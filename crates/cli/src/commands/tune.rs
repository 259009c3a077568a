//! `einstream tune`.

use std::path::PathBuf;

use einstream_engine::tuning::Knobs;
use einstream_tensor::{Error, ErrorKind, Result};
use einstream_tools::bench::Bench;
use einstream_tools::tune::{Findings, Objective, tune};

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Arguments {
    /// The time to take
    #[arg(long, value_name = "N", default_value_t = 60.0)]
    seconds: f64,
    /// What to make least
    #[arg(long, default_value = "time", value_parser = ["time", "energy"])]
    objective: String,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The back end to tune [default: the fastest]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// A folder on the disk that your data is on [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let seconds = arguments.seconds;
    if !(seconds > 0.0 && seconds.is_finite()) {
        return Err(Error::request(format!("--seconds must be a positive number, not {seconds}")));
    }
    let bench = Bench {
        threads: arguments.threads,
        backend: arguments.backend.as_deref(),
        only: "",
        runs: 1,
        folder: &super::bench::folder(arguments.scratch.as_deref())?,
        keep_going: &progress::until_signalled(),
    };
    let findings = tune(
        &bench,
        seconds,
        if arguments.objective == "time" { Objective::Time } else { Objective::Energy },
    )
    .map_err(|error| match error.kind() {
        ErrorKind::Stopped => Error::new(ErrorKind::Stopped, "stopped; the tuning is as it was"),
        _ => error,
    })?;
    output::print(if arguments.json { output::json(&findings)? } else { describe(&findings) })
}

fn setting(knobs: &Knobs) -> String {
    let threads = knobs.threads.map_or("all".into(), |count| count.to_string());
    format!(
        "depth {} B, panel {}%, {threads} threads, prefetch {}, packing {}%",
        knobs.block_sizes.depth_bytes,
        knobs.block_sizes.panel_percent,
        knobs.prefetch_depth,
        knobs.workspace_percent
    )
}

fn describe(found: &Findings) -> String {
    let source = found.energy_source;
    let mut lines = vec![
        format!(
            "Tuned {}. The cost model is within 25% on {} of {} runs.",
            found.backend, found.runs_predicted, found.runs_fitted
        ),
        format!("\nWhat low precision saves beside f64 (energy {source}):"),
    ];
    lines.extend(found.savings.iter().map(|saving| {
        format!(
            "  {:6} {:4.0}% of the time {:4.0}% of the energy",
            saving.precision,
            100.0 * saving.time,
            100.0 * saving.energy
        )
    }));
    lines.extend(found.savings.is_empty().then(|| "  not measured; give more --seconds".into()));
    lines.push(format!("\nThe Pareto front of {} trials (energy {source}):", found.trials));
    lines.extend(found.pareto_front.iter().map(|trial| {
        format!(
            "  {:6.1} ms {:6.2} J  {}",
            1e3 * trial.cost.seconds,
            trial.cost.joules,
            setting(&trial.knobs)
        )
    }));
    lines.push(match found.gain {
        0.0 => "\nNothing clearly beat the default settings, so they stay.".into(),
        gain => format!("\nChosen, saving {:.0}%: {}", 100.0 * gain, setting(&found.chosen)),
    });
    lines.join("\n")
}
