//! The `einstream` command, as a library so that the Python package can offer it too.
//!
//! Results go to standard output; progress and messages go to standard error.
//!
//! # How to read it
//!
//! This file parses the arguments and picks a subcommand. Each has a file in `commands`, with its flags
//! and a `run`. Start with `commands/einsum.rs`, and then `commands/job.rs`, which turns the flags that
//! several subcommands share into the engine's `Options`. `output`, `progress` and `logging` print.
#![forbid(unsafe_code)]

mod commands;
mod logging;
mod output;
mod progress;

use std::ffi::{OsStr, OsString};
use std::io::Write;

use clap::{Parser, Subcommand};
use einstream_tensor::ErrorKind;

/// einsum for tensors that do not fit in memory
#[derive(Parser)]
#[command(name = "einstream", bin_name = "einstream", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: commands::config::Global,
}

const AFTER_HELP: &str = "\
Example:
  einstream einsum 'ik,kj->ij' a.h5:/A b.npy -o c.h5:/C --memory 1GiB

Exit status: 0 done, 1 the run or a check failed, 2 the request or an input is wrong,
3 done but the tolerance is not met, 4 stopped and resumable.";

#[derive(Subcommand)]
enum Command {
    /// Contract arrays in files, under a memory budget
    Einsum(commands::einsum::Arguments),
    /// Show how an einsum would be done and what it would cost, without reading data
    Plan(commands::plan::Arguments),
    /// List the arrays in a file
    Info(commands::info::Arguments),
    /// Copy an array into another format, type, order or chunking
    Convert(commands::convert::Arguments),
    /// Store an array, or all of a model, as codes with scales
    Quantize(commands::quantize::Quantize),
    /// Turn a quantized array or model back into floats
    Dequantize(commands::quantize::Dequantize),
    /// Contract a tensor ten times the size of the budget, and check the result
    Demo(commands::demo::Arguments),
    /// Measure this machine, and the standard cases against its roofline
    Bench(commands::bench::Arguments),
    /// Check a stored result against its expression; with no arguments, check this machine
    Verify(commands::verify::Arguments),
    /// Fit the planner to this machine, and find its best settings
    Tune(commands::tune::Arguments),
    /// List or clear what is kept between runs
    Cache(commands::cache::Arguments),
    /// Show each setting, and where it comes from
    Config(commands::config::Arguments),
    /// Show what this machine has, and test every back end on it
    Doctor(commands::doctor::Arguments),
}

/// Runs the command with `arguments`, the first of which is its name. Returns its exit status.
/// `python` is the interpreter whose packages `doctor` looks at.
pub fn main(arguments: impl IntoIterator<Item = OsString>, python: &OsStr) -> u8 {
    let Arguments { command, global } = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(error) => {
            _ = error.print();
            return error.exit_code() as u8;
        }
    };
    logging::start();
    let configured = global.apply();
    let outcome = match command {
        // It must run under a configuration that is wrong, to say so.
        Command::Doctor(arguments) => commands::doctor::run(&arguments, python).and(configured),
        _ if configured.is_err() => configured,
        Command::Config(arguments) => commands::config::run(&arguments),
        Command::Einsum(arguments) => match commands::einsum::run(&arguments) {
            Ok(Some(warning)) => {
                _ = writeln!(std::io::stderr(), "warning: {}", output::plain(&warning));
                return 3;
            }
            outcome => outcome.map(drop),
        },
        Command::Verify(arguments) => commands::verify::run(&arguments),
        Command::Tune(arguments) => commands::tune::run(&arguments),
        Command::Cache(arguments) => commands::cache::run(&arguments),
        Command::Plan(arguments) => commands::plan::run(&arguments),
        Command::Info(arguments) => commands::info::run(&arguments),
        Command::Bench(arguments) => commands::bench::run(&arguments),
        Command::Convert(arguments) => commands::convert::run(&arguments),
        Command::Quantize(arguments) => commands::quantize::quantize(&arguments),
        Command::Dequantize(arguments) => commands::quantize::dequantize(&arguments),
        Command::Demo(arguments) => commands::demo::run(&arguments),
    };
    let Err(error) = outcome else { return 0 };
    _ = writeln!(std::io::stderr(), "error: {error}");
    match error.kind() {
        ErrorKind::Io => 1,
        ErrorKind::Stopped => 4,
        _ => 2,
    }
}
