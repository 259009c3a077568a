//! `einstream verify`.

use einstream_engine::{Contraction, Job, Monitor, Options, Session};
use einstream_store::Location;
use einstream_tensor::{Error, ErrorKind, Result, parse_size};
use einstream_tools::self_check::check_machine;

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Arguments {
    /// The expression, in numpy's language: 'ik,kj->ij'
    #[arg(requires = "result")]
    expression: Option<String>,
    /// The operands
    #[arg(value_name = "LOCATION")]
    operands: Vec<String>,
    /// The result to check
    #[arg(long, value_name = "LOCATION", requires = "expression")]
    result: Option<String>,
    /// The relative error to accept [default: the rounding of the result's type]
    #[arg(long, value_name = "X", requires = "expression", allow_hyphen_values = true)]
    rtol: Option<f64>,
    /// Accept this absolute error besides
    #[arg(long, value_name = "X", requires = "expression", allow_hyphen_values = true)]
    atol: Option<f64>,
    /// The most memory to use [default: half of what there is]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "expression")]
    memory: Option<usize>,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N", requires = "expression")]
    threads: Option<usize>,
    /// Force a back end [default: the fastest]
    #[arg(long, value_name = "NAME", requires = "expression")]
    backend: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Some((expression, result)) = arguments.expression.as_ref().zip(arguments.result.as_ref())
    else {
        return machine(arguments.json);
    };
    let mut contraction = Contraction::parse(expression)?;
    for location in &arguments.operands {
        contraction.operands.push(Location::from(location).into());
    }
    let session = Session::for_user(Options {
        rtol: arguments.rtol,
        atol: arguments.atol,
        memory: arguments.memory,
        threads: arguments.threads,
        backend: arguments.backend.clone(),
        ..Options::default()
    })?;
    let monitor = Monitor::with_progress(progress::watcher());
    let job = Job { monitor, ..Job::new(contraction, session) };
    let found = job.verify(Location::from(result).into())?;
    output::print(if arguments.json { output::json(&found)? } else { found.to_string() })?;
    found
        .passed
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Io, format!("{result} failed the check")))
}

fn machine(prints_json: bool) -> Result<()> {
    let checks = check_machine()?;
    let passed = checks.iter().all(|check| check.passed);
    if prints_json {
        output::print(output::json(
            &serde_json::json!({ "schema": output::SCHEMA, "passed": passed, "checks": checks }),
        )?)?;
    }
    for check in checks.iter().filter(|_| !prints_json) {
        let verdict = if check.passed { "ok" } else { "FAILED" };
        output::print(format_args!(
            "{:10} {:30} error {:7.1e}  {verdict}",
            check.backend, check.name, check.error
        ))?;
    }
    passed.then_some(()).ok_or_else(|| {
        Error::new(ErrorKind::Io, "this machine failed a check; see `einstream doctor`")
    })
}
