//! `einstream info`.

use einstream::internal::{format_shape, format_size};
use einstream::{ArrayEntry, Result};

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
    let arrays = einstream::list(&arguments.location)?;
    if arguments.json {
        return output::print(output::json(
            &serde_json::json!({ "schema": output::SCHEMA, "arrays": arrays }),
        )?);
    }
    if arrays.is_empty() {
        return output::print(format_args!("{} holds no arrays", arguments.location));
    }
    arrays.iter().map(describe).try_for_each(output::print)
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
