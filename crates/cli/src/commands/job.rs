//! The arguments that describe an einsum, which `einsum` and `plan` share, and `convert` in part.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use einstream_engine::shard::ShardNumber;
use einstream_engine::tensor::is_pattern;
use einstream_engine::{Array, Operand, Tensor};
use einstream_engine::{Contraction, Job, Number, Options, Session};
use einstream_store::{Attribute, Compression, Location};
use einstream_tensor::types::Complex64;
use einstream_tensor::{DType, Error, ErrorKind, Order, Precision, Result, parse_size};

use super::pairs::{Pairs, parse_unpacking};

#[derive(Args)]
pub struct EinsumFlags {
    /// The expression, in numpy's language: 'ik,kj->ij'
    #[arg(allow_hyphen_values = true)]
    expression: String,
    /// The operands: a.npy, a.h5:/group/name, s3://bucket/a.zarr:/name
    #[arg(value_name = "LOCATION")]
    operands: Vec<String>,
    /// Where the result goes; its extension gives the format
    #[arg(short, long = "out", value_name = "LOCATION")]
    pub output: Option<String>,
    /// Compute only the shard I, from 0, of N; the result appears when the last has ended
    #[arg(long, value_name = "I/N", value_parser = parse_shard, requires = "output")]
    pub shard: Option<ShardNumber>,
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
    /// Unpack triangles of the operand N, from 0: s4, s8, or axes in turn, with an a if antisymmetric: 0=1,0a
    #[arg(long, value_name = "N=AXES", value_parser = parse_unpacking)]
    unpack: Vec<(usize, Pairs)>,
    /// Pack the result: s4, s8, or axes in turn, each joined with the next: 2,0
    #[arg(long, value_name = "AXES")]
    pack: Option<Pairs>,
    /// Leave out the result's chunks whose Frobenius norm is under this, so that they read as zeros
    #[arg(long, value_name = "X")]
    drop_below: Option<f64>,
    /// Join the files that an operand's pattern matches along this axis: 'sst_*.nc:/sst'
    #[arg(long, value_name = "AXIS", allow_hyphen_values = true)]
    concat: Option<isize>,
    #[command(flatten)]
    flags: OutputFlags,
}

/// The options of every command that writes an array.
#[derive(Args)]
pub struct OutputFlags {
    /// The most memory to use: 512MiB, 2GB, 1.5g [default: half of what there is]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The result's type, which is also that of the arithmetic: f32, float64, complex128
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<DType>,
    /// Force a back end, or several with commas between; `doctor` lists them [default: the fastest]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Store the result in chunks of this shape: 512,512
    #[arg(long, value_name = "SHAPE", value_delimiter = ',')]
    chunks: Option<Vec<usize>>,
    /// Gather those chunks into Zarr's shards, each a file of this shape: 4096,4096
    #[arg(long, value_name = "SHAPE", value_delimiter = ',')]
    shard_shape: Option<Vec<usize>>,
    /// Compress the result's chunks: gzip, zstd
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "default")]
    compress: Option<Compression>,
    /// The order of the result's elements
    #[arg(long, value_enum, ignore_case = true, default_value = "C")]
    order: ElementOrder,
    /// The names of the result's axes, in Zarr or netCDF-4: time,lat,lon
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    dims: Option<Vec<String>>,
    /// An attribute of the result there, which is a number if it reads as one: units=K
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_attribute)]
    attr: Vec<(String, Attribute)>,
    /// The folder for tensors that are spilled [default: the output's]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Spill nothing: compute again what does not fit, or refuse the job
    #[arg(long, conflicts_with = "scratch")]
    no_scratch: bool,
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

fn parse_shard(text: &str) -> std::result::Result<ShardNumber, String> {
    let numbers = text
        .split_once('/')
        .and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
    let (index, count) = numbers.ok_or("write it like 0/8")?;
    Ok(ShardNumber { index, count })
}

fn parse_attribute(text: &str) -> std::result::Result<(String, Attribute), String> {
    let (name, value) = text.split_once('=').ok_or("write it like units=K")?;
    let number = value.parse().map(Attribute::Integer).ok();
    let real = || value.parse().ok().filter(|number: &f64| number.is_finite()).map(Attribute::Real);
    Ok((name.into(), number.or_else(real).unwrap_or_else(|| Attribute::Text(value.into()))))
}

/// The array at `location` as an operand. It is opened with the job, unless it is to be `raw`, or is a pattern
/// whose files are joined along the axis `concat`.
pub fn operand(location: &str, raw: bool, concat: Option<isize>) -> Result<Operand<'static>> {
    let location = Location::from(location);
    if is_pattern(&location) {
        let Some(axis) = concat else {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "there is no file {}; if that is a pattern, name the axis to join its files along, as in --concat 0",
                    location.path().display()
                ),
            ));
        };
        return Ok(Tensor::open_many(&[location], axis, raw)?.into());
    }
    Ok(if raw { Operand::Tensor(Array::open(&location, true)?.into()) } else { location.into() })
}

impl EinsumFlags {
    /// The options that the flags give.
    pub fn options(&self) -> Options {
        Options {
            precision: self.precision,
            rtol: self.rtol,
            atol: self.atol,
            drop_below: self.drop_below,
            rebalance: self.rebalance.then_some(true),
            ..self.flags.options()
        }
    }

    /// The job that the flags describe, under `options`.
    pub fn job<'a>(&self, options: Options) -> Result<Job<'a>> {
        let mut contraction = Contraction::parse(&self.expression)?;
        for location in &self.operands {
            contraction.operands.push(operand(location, self.raw, self.concat)?);
        }
        for (number, pairs) in &self.unpack {
            let Some(location) = self.operands.get(*number) else {
                let count = self.operands.len();
                return Err(Error::request(format!(
                    "--unpack names operand {number}, but there are {count}, from 0"
                )));
            };
            let packed = Contraction::of(contraction.operands.remove(*number)).lazy()?;
            let unpacked =
                pairs.unpack(&packed).map_err(|error| error.within(Location::from(location)))?;
            contraction.operands.insert(*number, unpacked.into());
        }
        contraction.dtype = self.flags.dtype;
        contraction.alpha = self.alpha;
        if let Some(pairs) = &self.pack {
            contraction = Contraction::of(pairs.pack(&contraction.lazy()?)?);
        }
        Ok(Job { beta: self.beta, ..Job::new(contraction, Session::for_user(options)?) })
    }
}

impl OutputFlags {
    /// The options that the flags give.
    pub fn options(&self) -> Options {
        Options {
            memory: self.memory,
            threads: self.threads,
            backend: self.backend.clone(),
            scratch: self.scratch.clone(),
            forbids_scratch: self.no_scratch,
            chunks: self.chunks.clone(),
            shard_shape: self.shard_shape.clone(),
            compress: self.compress,
            overwrite: self.overwrite,
            resume: self.resume,
            dims: self.dims.clone(),
            attrs: self.attr.iter().cloned().collect(),
            order: match self.order {
                ElementOrder::C => Order::RowMajor,
                ElementOrder::F => Order::ColumnMajor,
            },
            ..Options::default()
        }
    }
}
