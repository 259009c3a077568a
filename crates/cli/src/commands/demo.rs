//! `einstream demo`.

use std::io::Write;
use std::path::PathBuf;

use einstream_tensor::{Error, ErrorKind, Result, format_size, parse_size};
use einstream_tools::demo::{Demo, EXPRESSION, TOLERANCE};
use einstream_tools::process::peak_resident_bytes;

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Arguments {
    /// The extent of each of the input's four axes
    #[arg(long, value_name = "N", default_value_t = 96)]
    basis: usize,
    /// The memory budget
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "64MiB")]
    memory: usize,
    /// Where to put the files, which are removed afterwards [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let demo = Demo { basis: arguments.basis, memory: arguments.memory };
    let folder = arguments.scratch.clone().unwrap_or_else(std::env::temp_dir);
    let announce = |phase: &str| _ = writeln!(std::io::stderr(), "{phase} ...");
    let findings = demo.run(&folder, announce, progress::until_signalled())?;
    let report = &findings.report;
    let is_right = findings.error <= TOLERANCE;
    if arguments.json {
        output::print(output::json(&serde_json::json!({
            "schema": output::SCHEMA,
            "expr": EXPRESSION,
            "input_bytes": demo.input_bytes() as u64,
            "memory": demo.memory,
            "peak_resident": peak_resident_bytes(),
            "error": findings.error,
            "passed": is_right,
            "report": report,
        }))?)?;
    } else {
        let size = |bytes: u64| format_size(bytes as f64);
        let resident = peak_resident_bytes()
            .map_or_else(String::new, |bytes| format!("; the whole process {}", size(bytes)));
        output::print(format_args!(
            "job          {EXPRESSION} on {} in HDF5, {:.1} times the budget of {}\n\
             speed        {:.1} GFLOP/s, {}/s read: {:.2} s on {} threads ({})\n\
             peak memory  {}{resident}\n\
             check        {}: relative error {:.1e} over all elements",
            format_size(demo.input_bytes()),
            demo.input_bytes() / demo.memory as f64,
            size(demo.memory as u64),
            report.flops / report.seconds / 1e9,
            format_size(report.bytes_read as f64 / report.seconds),
            report.seconds,
            report.threads,
            report.backend,
            size(report.peak_memory),
            if is_right { "passed" } else { "FAILED" },
            findings.error,
        ))?;
    }
    if is_right {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Io, "the result is wrong; please report this"))
    }
}
