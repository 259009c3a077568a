//! The arguments that describe an einsum, which `einsum` and `plan` share, and `convert` in part.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use einstream::{
    Complex64, Compression, DType, Einsum, Number, Order, Precision, Result, Tensor, parse_size,
};

#[derive(Args)]
pub struct Job {
    /// The expression, in numpy's language: 'ik,kj->ij'
    #[arg(allow_hyphen_values = true)]
    expression: String,
    /// The operands: a.npy, a.h5:/group/name
    #[arg(value_name = "LOCATION")]
    operands: Vec<String>,
    /// Where the result goes; its extension gives the format
    #[arg(short, long = "out", value_name = "LOCATION")]
    pub output: Option<String>,
    /// Compute only the shard I, from 0, of N; the result appears when the last has ended
    #[arg(long, value_name = "I/N", value_parser = parse_shard, requires = "output")]
    pub shard: Option<(usize, usize)>,
    /// Multiply the result by this
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_number)]
    alpha: Option<Number>,
    /// Add this times what the output holds
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_number)]
    beta: Option<Number>,
    /// Use the fastest arithmetic that has at most this relative error, and check that it has
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    rtol: Option<f64>,
    /// Accept this absolute error besides
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    atol: Option<f64>,
    /// Force the arithmetic of products: f64, f32, int16, f16, bf16, int8, fp8, int4
    #[arg(long, value_name = "P")]
    precision: Option<Precision>,
    /// Let the shares of several back ends follow their speeds; rounding then differs between runs
    #[arg(long)]
    rebalance: bool,
    /// Leave netCDF's and Zarr's scale_factor, add_offset and _FillValue unapplied
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    options: Options,
}

/// The options of every command that writes an array.
#[derive(Args)]
pub struct Options {
    /// The most memory to use: 512MiB, 2GB, 1.5g [default: half of what there is]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The result's type, which is also that of the arithmetic: f32, float64, complex128
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    /// Force a back end, or several with commas between; `doctor` lists them [default: the fastest]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Store the result in chunks of this shape: 512,512
    #[arg(long, value_name = "SHAPE", value_delimiter = ',')]
    chunks: Option<Vec<usize>>,
    /// Compress the result's chunks: gzip, zstd
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "default")]
    compress: Option<Compression>,
    /// The order of the result's elements
    #[arg(long, value_enum, ignore_case = true, default_value = "C")]
    order: ElementOrder,
    /// The folder for tensors that are spilled [default: the output's]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Replace the output array if it exists
    #[arg(long)]
    overwrite: bool,
    /// Take up an unfinished run of the same job, if there is one
    #[arg(long)]
    resume: bool,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
enum ElementOrder {
    /// Row-major
    C,
    /// Column-major, for npy and Zarr
    F,
}

fn parse_number(text: &str) -> std::result::Result<Number, String> {
    (text.parse::<i64>().map(Number::from).ok())
        .or_else(|| text.parse::<f64>().map(Number::from).ok())
        .or_else(|| text.parse::<Complex64>().map(Number::from).ok())
        .ok_or_else(|| "write a number like 2, -0.5 or 1+2j".into())
}

fn parse_shard(text: &str) -> std::result::Result<(usize, usize), String> {
    let numbers = text
        .split_once('/')
        .and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
    numbers.ok_or_else(|| "write it like 0/8".into())
}

impl Job {
    pub fn build<'a>(&self) -> Result<Einsum<'a>> {
        let mut job = Einsum::new(&self.expression)?;
        for location in &self.operands {
            job = if self.raw {
                job.operand(Tensor::open_raw(location)?)
            } else {
                job.operand(location)
            };
        }
        job = self.precision.into_iter().fold(job, Einsum::precision);
        job =
            self.atol.into_iter().fold(self.rtol.into_iter().fold(job, Einsum::rtol), Einsum::atol);
        job = if self.rebalance { job.rebalance(true) } else { job };
        job = self.alpha.into_iter().fold(job, Einsum::alpha);
        Ok(self.options.apply(self.beta.into_iter().fold(job, Einsum::beta)))
    }
}

impl Options {
    pub fn apply<'a>(&self, mut job: Einsum<'a>) -> Einsum<'a> {
        job = self.memory.into_iter().fold(job, Einsum::memory);
        job = self.threads.into_iter().fold(job, Einsum::threads);
        job = self.dtype.into_iter().fold(job, Einsum::dtype);
        job = self.backend.iter().fold(job, Einsum::backend);
        job = self.chunks.as_deref().into_iter().fold(job, Einsum::chunks);
        job = self.compress.into_iter().fold(job, Einsum::compress);
        job = self.scratch.iter().fold(job, Einsum::scratch);
        job.overwrite(self.overwrite).resume(self.resume).order(match self.order {
            ElementOrder::C => Order::RowMajor,
            ElementOrder::F => Order::ColumnMajor,
        })
    }
}
