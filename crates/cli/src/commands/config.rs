//! `einstream config`, and the flags that every command takes.

use std::path::PathBuf;

use einstream_engine::config;
use einstream_engine::config::user_file;
use einstream_tensor::{Error, Result, format_size};

use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// Look for plugins in this folder; may be repeated
    #[arg(long, global = true, value_name = "DIR")]
    plugins: Vec<PathBuf>,
    /// What to say on standard error: off, error, warn, info, debug [default: warn]
    #[arg(long, global = true, value_name = "LEVEL")]
    log: Option<String>,
}

impl Global {
    /// Loads the configuration, with these flags on top.
    pub fn apply(&self) -> Result<()> {
        let folders =
            self.plugins.iter().map(|folder| std::path::absolute(folder).unwrap_or_default());
        let folders = std::env::join_paths(folders)
            .map_err(|cause| Error::request(format!("--plugins: {cause}")))?;
        let folders = Some(folders.to_string_lossy()).filter(|folders| !folders.is_empty());
        if let Some(level) = self.log.as_ref().and_then(|level| level.parse().ok()) {
            log::set_max_level(level);
        }
        let config = config::change(
            &[("plugins", folders.as_deref()), ("log", self.log.as_deref())],
            "flag",
        )?;
        log::set_max_level(config.log);
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let settings = einstream_engine::config::settings()?;
    if arguments.json {
        let user_file = user_file().map(|path| path.display().to_string());
        let document = serde_json::json!({ "schema": output::SCHEMA, "settings": settings, "user_file": user_file });
        return output::print(output::json(&document)?);
    }
    for setting in settings {
        let value = match (setting.key, &*setting.value) {
            (_, "null" | "[]") => "not set".into(),
            ("memory", bytes) => format_size(bytes.parse().unwrap_or_default()),
            (_, value) => value.trim_matches('"').into(),
        };
        output::print(format_args!(
            "{:10} {value:20} {}",
            setting.key,
            output::plain(&setting.source)
        ))?;
    }
    user_file().into_iter().try_for_each(|path| {
        output::print(format_args!("\nThe user's file is {}.", path.display()))
    })
}
