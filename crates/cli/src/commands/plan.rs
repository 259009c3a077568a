//! `einstream plan`.

use einstream_engine::Options;
use einstream_tensor::{Error, Result};

use super::job::EinsumFlags;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: EinsumFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the plan as a program: stablehlo, jax, torch, triton, cuda, hip
    #[arg(long, value_name = "TARGET", conflicts_with = "json")]
    emit: Option<String>,
    /// Also predict the cost on this many machines like this one
    #[arg(long, value_name = "N", conflicts_with_all = ["emit", "shard"])]
    workers: Option<usize>,
    /// What their storage moves in a second, for all of them together
    #[arg(long, value_name = "SIZE", default_value = "10GB", value_parser = parse_bandwidth, requires = "workers")]
    bandwidth: f64,
}

fn parse_bandwidth(text: &str) -> Result<f64> {
    match einstream_tensor::parse_size(text.trim_end_matches("/s"))? {
        0 => Err(Error::request("a bandwidth must be more than zero")),
        bytes => Ok(bytes as f64),
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // Nothing is written, so an output that exists is in nobody's way.
    let job = arguments.job.job(Options { overwrite: true, ..arguments.job.options() })?;
    let plan = match &arguments.job.output {
        Some(location) => job.plan_to(&location.into(), arguments.job.shard)?,
        None => job.plan_to_unnamed_file()?,
    };
    let scaling =
        arguments.workers.map(|workers| plan.scaling(workers, arguments.bandwidth)).transpose()?;
    if let Some(target) = &arguments.emit {
        output::print(plan.emit(target)?.trim_end())
    } else if arguments.json {
        let mut document = serde_json::json!(plan.forecast());
        scaling.iter().for_each(|own| document["scaling"] = serde_json::json!(own));
        output::print(output::json(&document)?)
    } else {
        output::print(plan)?;
        scaling.iter().try_for_each(|own| output::print(format_args!("\n{own}")))
    }
}
