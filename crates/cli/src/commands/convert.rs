//! `einstream convert`.

use einstream_engine::{Contraction, Job, Options, Session};
use einstream_store::Location;
use einstream_tensor::Result;

use super::job::{OutputFlags, operand};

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
    /// Join the files that the source's pattern matches along this axis: 'sst_*.nc:/sst'
    #[arg(long, value_name = "AXIS", allow_hyphen_values = true)]
    concat: Option<isize>,
    #[command(flatten)]
    flags: OutputFlags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let source = operand(&arguments.source, arguments.raw, arguments.concat)?;
    let contraction = Contraction { dtype: arguments.flags.dtype, ..Contraction::of(source) };
    let options = Options { drop_below: arguments.drop_below, ..arguments.flags.options() };
    let job = Job::new(contraction, Session::new(options)?);
    let destination = Location::from(&arguments.destination);
    crate::progress::watched(job, |job| job.plan_to(&destination, None))?.run().map(drop)
}
