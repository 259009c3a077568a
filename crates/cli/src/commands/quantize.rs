//! `einstream quantize` and `einstream dequantize`.

use einstream_tensor::{DType, Error, Result, format_size, parse_size};
use std::path::PathBuf;
use std::sync::Arc;

use einstream_engine::listing::{holds_many, list};
use einstream_engine::quantize::{
    Quantization, Quantizer, Rule, WrittenModel, calibration, codes, model_file,
};
use einstream_engine::{Contraction, Job, Options, Session};
use einstream_quant::{Calibration, Format, Per, Scheme, Statistics};
use einstream_store::{Archive, Location};

use crate::{output, progress};

#[derive(clap::Args)]
pub struct Files {
    /// The array to read; or a file or a model's folder, for all its arrays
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
    /// int8, uint8, int16, uint16, int4, uint4, binary, nf4, fp8_e4m3, fp8_e5m2, mxfp4, log8, log4, mixed, rotated;
    /// for GGUF: q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl, iq4_xs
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
    /// Round for the least error in products with the activations in this array
    #[arg(long, value_name = "LOCATION")]
    activations: Option<String>,
    /// Leave the elements at these indices of the summed axis in floats
    #[arg(long, value_name = "I,J,...", value_delimiter = ',')]
    keep: Vec<usize>,
    /// Give the arrays whose names match a format of their own: FORMAT, FORMAT:PER or copy. The first match counts
    #[arg(long, value_name = "GLOB=FORMAT")]
    rule: Vec<Rule>,
    /// For GGUF, weight the error by this file of llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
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
    fn options(&self) -> Options {
        Options {
            memory: self.memory,
            threads: self.threads,
            overwrite: self.overwrite,
            ..Options::default()
        }
    }

    /// The two locations, and whether they stand for all of a file's arrays. With rules, even a lone array's does.
    fn locations(&self, has_rules: bool) -> Result<(Location, Location, bool)> {
        let [source, destination] = [&self.source, &self.destination].map(Location::from);
        let file = model_file(&source)?;
        let is_folder = file.path() != source.path();
        let source = file;
        let is_whole = source.name().is_none()
            && (is_folder || has_rules || Archive::is_gguf(destination.path()));
        let is_model = holds_many(&source)? || is_whole;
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
            let name = list(&source)?.pop().and_then(|entry| entry.name);
            return Ok((source, destination.at(destination.path(), name.as_deref()), false));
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
    let scheme = Scheme {
        format: arguments.format,
        is_asymmetric: arguments.asymmetric,
        bits: arguments.bits,
        per: arguments.per,
        calibration: arguments.calibration,
        seed: arguments.stochastic,
        kept: arguments.keep.clone(),
        ..Scheme::default()
    };
    let options = arguments.files.options();
    let mut quantizer = Quantizer {
        scheme,
        max_error: arguments.rtol,
        rules: arguments.rule.clone(),
        importances: arguments.imatrix.clone(),
        options,
        progress: None,
    };
    quantizer.check()?;
    if let Some(location) = &arguments.activations {
        let mut statistics = Statistics::new(Calibration::MinMax, Per::Tensor)?;
        statistics.gathers_covariance = true;
        calibration::add_batch(
            &mut statistics,
            Location::from(location).into(),
            &quantizer.options,
        )?;
        quantizer.scheme.importance = Some(statistics.mean_squares()?);
        quantizer.scheme.covariance = statistics.covariance;
    }
    quantizer.progress = Some(Arc::new(progress::watcher()));
    let (source, destination, is_model) = arguments.files.locations(!arguments.rule.is_empty())?;
    let mut model = WrittenModel::default();
    if is_model {
        model = quantizer.write_model(&source, destination.path())?;
    } else if !arguments.rule.is_empty() || arguments.imatrix.is_some() {
        return Err(Error::request(format!(
            "--rule and --imatrix are for a whole model, but {source} is one array"
        )));
    } else {
        let tensor = quantizer.write_to(source.into(), &destination)?;
        let name = tensor.location().and_then(Location::name).unwrap_or("result");
        let quantization = codes::quantization_of(&tensor);
        model
            .warnings
            .extend(quantization.as_ref().and_then(|outcome| quantizer.advice(&tensor, outcome)));
        model.arrays.push((name.into(), quantization));
    }
    // Takes the progress bar down.
    drop(quantizer);
    let printed = print_outcome(&model, is_model, arguments.json);
    model.log_warnings();
    printed
}

fn print_outcome(model: &WrittenModel, is_model: bool, as_json: bool) -> Result<()> {
    let arrays = &model.arrays;
    if as_json {
        let arrays: Vec<_> = arrays
            .iter()
            .map(|(name, quantization)| serde_json::json!({ "name": name, "quantization": quantization }))
            .collect();
        let mut json = serde_json::json!({ "schema": output::SCHEMA, "arrays": arrays });
        if is_model {
            json["total"] = serde_json::json!({ "nbytes": model.bytes, "error": model.error() });
        }
        return output::print(output::json(&json)?);
    }
    let line = |(name, quantization): &(String, Option<Quantization>)| {
        format!(
            "{}  {}",
            output::plain(name),
            quantization.as_ref().map_or("copied".into(), describe)
        )
    };
    arrays.iter().map(line).try_for_each(output::print)?;
    if !is_model {
        return Ok(());
    }
    let [size, source_size] =
        [model.bytes, model.source_bytes].map(|bytes| format_size(bytes as f64));
    let bits = 8.0 * model.bytes as f64 / model.elements.max(1) as f64;
    output::print(format!(
        "total  {size} from {source_size}, {bits:.3} bits, error {:.2e}",
        model.error()
    ))
}

pub fn dequantize(Dequantize { files, dtype }: &Dequantize) -> Result<()> {
    if let Some(dtype) = dtype.filter(|dtype| dtype.is_exact()) {
        return Err(Error::request(format!(
            "--dtype must be a float, not {dtype}; in Python, `codes` gives the integers"
        )));
    }
    let (source, destination, is_model) = files.locations(false)?;
    let options = files.options();
    if is_model {
        let quantizer = Quantizer {
            options,
            progress: Some(Arc::new(progress::watcher())),
            ..Quantizer::default()
        };
        return quantizer.dequantize_model(&source, destination.path(), *dtype);
    }
    let contraction = Contraction { dtype: *dtype, ..Contraction::of(source) };
    let job = Job::new(contraction, Session::new(options)?);
    progress::watched(job, |job| job.plan_to(&destination, None))?.run().map(drop)
}
