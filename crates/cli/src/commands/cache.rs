//! `einstream cache`.

use einstream_engine::cache::disk as cache;
use einstream_tensor::{Result, format_size};

use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to do
    #[arg(value_enum, default_value = "list")]
    action: Action,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show the entries
    List,
    /// Remove them all, the tuning too
    Clear,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let removed = (arguments.action == Action::Clear).then(|| cache::clear(None)).transpose()?;
    let folder = cache::folder().unwrap_or_default().display().to_string();
    let entries = cache::list();
    if arguments.json {
        let document = serde_json::json!({ "schema": output::SCHEMA, "folder": folder, "entries": entries, "removed": removed });
        return output::print(output::json(&document)?);
    }
    for entry in &entries {
        output::print(output::plain(&format!(
            "{:8} {} {:>9}",
            entry.kind,
            entry.key,
            format_size(entry.bytes as f64)
        )))?;
    }
    match removed {
        Some(count) => output::print(format_args!("removed {count} entries from {folder}")),
        None => output::print(format_args!("{} entries in {folder}", entries.len())),
    }
}
