//! `einstream info`.

use einstream_engine::listing::{ArrayEntry, missing_shards};
use einstream_tensor::{ErrorKind, Result, format_shape, format_size};
use serde_json::json;

use crate::output::{self, plain};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file, or one array in it
    location: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let location = einstream_store::Location::parse(&arguments.location);
    let jobs = missing_shards(&location);
    let arrays = match einstream_engine::listing::list(&location) {
        Err(error) if error.kind() == ErrorKind::NotFound && !jobs.is_empty() => Vec::new(),
        arrays => arrays?,
    };
    if arguments.json {
        let jobs: Vec<_> = jobs
            .iter()
            .map(|(count, missing)| json!({ "shards": count, "missing_shards": missing }))
            .collect();
        return output::print(output::json(
            &json!({ "schema": output::SCHEMA, "arrays": arrays, "unfinished": jobs }),
        )?);
    }
    if arrays.is_empty() && jobs.is_empty() {
        return output::print(format_args!("{location} holds no arrays"));
    }
    let job = |(count, missing): &(usize, Vec<usize>)| match &missing[..] {
        [] => {
            format!("all {count} shards are done; if none is running, run any again to merge them")
        }
        _ => format!("of {count} shards, these are missing: {}", ranges(missing)),
    };
    arrays.iter().map(describe).chain(jobs.iter().map(job)).try_for_each(output::print)
}

/// Numbers as SLURM's `--array` takes them.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

fn describe(array: &ArrayEntry) -> String {
    let Some(dtype) = array.dtype else {
        return plain(array.error.as_deref().unwrap_or_default());
    };
    let bytes =
        array.shape.iter().map(|&extent| extent as f64).product::<f64>() * dtype.size() as f64;
    let mut facts = vec![
        format!("{} {dtype}", format_shape(&array.shape)),
        format_size(bytes),
        array.format.into(),
    ];
    if let Some(chunks) = &array.chunks {
        facts.push(format!(
            "chunks {}, {:.0}% stored",
            format_shape(chunks),
            100.0 * array.stored_share
        ));
    }
    if !array.compression.is_empty() {
        facts.push(array.compression.join(" + "));
    }
    facts.extend(array.quantization.as_ref().map(super::quantize::describe));
    facts.extend(array.note.map(String::from));
    format!("{}  {}", plain(&array.location), facts.join(", "))
}
