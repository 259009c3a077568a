//! `einstream plan`.

use einstream::Result;

use super::job::Job;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    job: Job,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the plan as a program: stablehlo, jax, torch, triton, cuda, hip
    #[arg(long, value_name = "TARGET", conflicts_with = "json")]
    emit: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // Nothing is written, so an output that exists is in nobody's way.
    let job = arguments.job.build()?.overwrite(true);
    let plan = match &arguments.job.output {
        Some(location) => job.plan_to(location)?,
        None => job.plan_to_some_file()?,
    };
    if let Some(target) = &arguments.emit {
        output::print(plan.emit(target)?.trim_end())
    } else if arguments.json {
        output::print(output::json(&plan.forecast())?)
    } else {
        output::print(plan)
    }
}
