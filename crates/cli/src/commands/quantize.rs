//! `einstream quantize` and `einstream dequantize`.

use einstream::internal::{dequantize_model, format_size, holds_many};
use einstream::{
    Calibration, Calibrator, DType, Einsum, Error, Format, Location, Per, Quantization, Quantizer,
    Result, Tensor, parse_size,
};

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Files {
    /// The array to read; or a file, for all its arrays
    #[arg(value_name = "SRC")]
    source: String,
    /// Where it goes; the extension gives the file's format
    #[arg(value_name = "DST")]
    destination: String,
    /// The most memory to use: 512MiB, 2GB, 1.5g [default: half of what there is]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The most compute threads [default: OMP_NUM_THREADS, or all processors]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Replace the output if it exists
    #[arg(long)]
    overwrite: bool,
}

#[derive(clap::Args)]
pub struct Quantize {
    #[command(flatten)]
    files: Files,
    /// int8, uint8, int16, uint16, int4, uint4, binary, nf4, fp8_e4m3, fp8_e5m2, mxfp4, log8, log4, mixed, rotated
    #[arg(long, value_name = "F")]
    format: Option<Format>,
    /// Pick the most accurate format with this many bits for each element, scales included
    #[arg(long, value_name = "B", allow_hyphen_values = true)]
    bits: Option<f64>,
    /// Pick the smallest format with at most this relative error
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    rtol: Option<f64>,
    /// What shares a scale: tensor, axis:N, block:N, block:N@AXIS
    #[arg(long)]
    per: Option<Per>,
    /// Give each scale a zero point
    #[arg(long)]
    asymmetric: bool,
    /// minmax, percentile, percentile:X, entropy or mse [default: minmax]
    #[arg(long, value_name = "M")]
    calibration: Option<Calibration>,
    /// Weight the error by the activations in this array, which the tensor will meet
    #[arg(long, value_name = "LOCATION")]
    activations: Option<String>,
    /// Round at random, without bias, from this seed
    #[arg(long, value_name = "SEED")]
    stochastic: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Dequantize {
    #[command(flatten)]
    files: Files,
    /// The type of the floats [default: that which they were made from]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
}

impl Files {
    fn limited(&self, quantizer: Quantizer) -> Quantizer {
        let quantizer = self
            .threads
            .into_iter()
            .fold(self.memory.into_iter().fold(quantizer, Quantizer::memory), Quantizer::threads);
        quantizer.overwrite(self.overwrite).on_progress(progress::watcher())
    }

    /// The two locations, and whether they stand for all of a file's arrays.
    fn locations(&self) -> Result<(Location, Location, bool)> {
        let [source, destination] = [&self.source, &self.destination].map(Location::from);
        let is_model = holds_many(&source)?;
        if is_model && destination.name().is_some() {
            return Err(Error::request(format!(
                "{source} holds several arrays; name one, or leave the name out of {destination}"
            )));
        }
        // A model of one array keeps that array's name too.
        if !is_model
            && source.name().or(destination.name()).is_none()
            && source.path().extension() == destination.path().extension()
        {
            let name = einstream::info(&source)?.pop().and_then(|entry| entry.name);
            return Ok((source, Location::new(destination.path(), name.as_deref()), false));
        }
        Ok((source, destination, is_model))
    }
}

/// A quantization in a few words.
pub fn describe(quantization: &Quantization) -> String {
    let Quantization { format, per, bits_per_element, nbytes, .. } = quantization;
    let error = quantization.error.map_or(String::new(), |error| format!(", error {error:.2e}"));
    format!(
        "{format} per {per}, {bits_per_element:.3} bits, {}{error}",
        format_size(*nbytes as f64)
    )
}

pub fn quantize(arguments: &Quantize) -> Result<()> {
    let mut quantizer = arguments
        .format
        .map_or_else(Quantizer::default, Quantizer::new)
        .asymmetric(arguments.asymmetric);
    quantizer = arguments.bits.into_iter().fold(quantizer, Quantizer::bits);
    quantizer = arguments.rtol.into_iter().fold(quantizer, Quantizer::rtol);
    quantizer = arguments.per.into_iter().fold(quantizer, Quantizer::per);
    quantizer = arguments.calibration.into_iter().fold(quantizer, Quantizer::calibration);
    quantizer = arguments.stochastic.into_iter().fold(quantizer, Quantizer::stochastic);
    quantizer.check()?;
    if let Some(location) = &arguments.activations {
        let mut calibrator = Calibrator::new(Calibration::MinMax, Per::Tensor)?;
        calibrator.update(location)?;
        quantizer = quantizer.activations(calibrator.mean_squares()?);
    }
    let (quantizer, (source, destination, is_model)) =
        (arguments.files.limited(quantizer), arguments.files.locations()?);
    let arrays = if is_model {
        quantizer.write_model(source.path(), destination.path())?
    } else {
        let tensor = quantizer.write_to(source, destination)?;
        vec![(
            tensor.location().and_then(Location::name).unwrap_or("result").into(),
            tensor.quantization(),
        )]
    };
    drop(quantizer);
    if arguments.json {
        let arrays: Vec<_> = arrays
            .iter()
            .map(|(name, own)| serde_json::json!({ "name": name, "quantization": own }))
            .collect();
        return output::print(output::json(
            &serde_json::json!({ "schema": output::SCHEMA, "arrays": arrays }),
        )?);
    }
    let line = |(name, own): &(String, Option<Quantization>)| {
        format!("{}  {}", output::plain(name), own.as_ref().map_or("copied".into(), describe))
    };
    arrays.iter().map(line).try_for_each(output::print)
}

pub fn dequantize(Dequantize { files, dtype }: &Dequantize) -> Result<()> {
    if let Some(dtype) = dtype.filter(|dtype| dtype.is_exact()) {
        return Err(einstream::Error::request(format!(
            "--dtype must be a float, not {dtype}; in Python, `codes` gives the integers"
        )));
    }
    let (source, destination, is_model) = files.locations()?;
    if is_model {
        return dequantize_model(
            source.path(),
            destination.path(),
            *dtype,
            &files.limited(Quantizer::default()),
        );
    }
    let mut job = dtype
        .iter()
        .copied()
        .fold(Einsum::from(Tensor::open(source)?), Einsum::dtype)
        .overwrite(files.overwrite);
    job = files
        .threads
        .into_iter()
        .fold(files.memory.into_iter().fold(job, Einsum::memory), Einsum::threads);
    progress::watched(job, |job| job.plan_to(destination))?.run().map(drop)
}
