//! `einstream convert`.

use einstream::{Einsum, Result, Tensor};

use super::job::Options;

#[derive(clap::Args)]
pub struct Arguments {
    /// The array to read
    #[arg(value_name = "SRC")]
    source: String,
    /// Where it goes; the extension gives the format
    #[arg(value_name = "DST")]
    destination: String,
    /// Leave netCDF's scale_factor, add_offset and _FillValue unapplied
    #[arg(long)]
    raw: bool,
    /// Leave out the chunks whose Frobenius norm is under this, so that they read as zeros
    #[arg(long, value_name = "X")]
    drop_below: Option<f64>,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let source = if arguments.raw {
        Tensor::open_raw(&arguments.source)
    } else {
        Tensor::open(&arguments.source)
    }?;
    let job = arguments
        .drop_below
        .into_iter()
        .fold(arguments.options.apply(Einsum::from(source)), Einsum::drop_below);
    crate::progress::watched(job, |job| job.plan_to(&arguments.destination))?.run().map(drop)
}
