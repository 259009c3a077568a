//! The keys, and how their values are read.

use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result, parse_size};
use serde_json::json;

use super::Config;

/// The keys, in the order that they are shown. All but `plugins` and `log` are fields of `Options`.
pub const KEYS: [&str; 10] = [
    "memory",
    "threads",
    "backend",
    "rebalance",
    "plugins",
    "scratch",
    "rtol",
    "atol",
    "precision",
    "log",
];

/// Far above any machine, and low enough that nothing sized by it overflows.
pub const MAX_THREADS: usize = 4096;

/// The key of this name, or an error that names the nearest.
pub fn known(name: &str) -> Result<&'static str> {
    KEYS.into_iter().find(|key| *key == name).ok_or_else(|| {
        let distance = |key: &&str| strsim::damerau_levenshtein(key, &name.to_lowercase());
        let nearest = KEYS.into_iter().min_by_key(distance).unwrap_or_default();
        Error::request(format!(
            "there is no setting '{}'; the nearest is '{nearest}'",
            name.escape_debug()
        ))
    })
}

/// Sets the [`known`] `key` from `text`. Relative paths are taken from `base`, if there is one.
pub fn set(config: &mut Config, key: &str, text: &str, base: Option<&Path>) -> Result<()> {
    let entry = Entry { key, text, base };
    let options = &mut config.defaults;
    match key {
        "memory" => options.memory = Some(parse_size(text).map_err(|error| error.within(key))?),
        "threads" => options.threads = Some(entry.thread_count()?),
        "backend" => options.backend = Some(text.trim().into()).filter(|name| name != "auto"),
        "rebalance" => options.rebalance = Some(entry.truth()?),
        "scratch" => options.scratch = Some(entry.path(text.into())?),
        "rtol" => options.rtol = Some(entry.tolerance()?),
        "atol" => options.atol = Some(entry.tolerance()?),
        "precision" => options.precision = Some(text.parse()?),
        "plugins" => config.plugins = entry.plugin_folders()?,
        "log" => {
            let level = text.trim().parse();
            config.log = level.map_err(|_| entry.must_be("off, error, warn, info or debug"))?;
        }
        _ => unreachable!("{key} is in KEYS, but cannot be set"),
    }
    Ok(())
}

/// The value of `key`.
pub fn get(config: &Config, key: &str) -> serde_json::Value {
    match key {
        "plugins" => config.plugins.iter().map(|folder| folder.display().to_string()).collect(),
        "log" => json!(config.log.as_str().to_lowercase()),
        _ => json!(config.defaults)[key].take(),
    }
}

/// A key with the text of its value.
struct Entry<'a> {
    key: &'a str,
    text: &'a str,
    /// The folder of the file that it is from.
    base: Option<&'a Path>,
}

impl Entry<'_> {
    fn must_be(&self, wanted: &str) -> Error {
        Error::request(format!("{} must be {wanted}, not '{}'", self.key, self.text.escape_debug()))
    }

    fn thread_count(&self) -> Result<usize> {
        match self.text.trim().parse() {
            Ok(count @ 1..=MAX_THREADS) => Ok(count),
            _ => Err(self.must_be(&format!("from 1 to {MAX_THREADS}"))),
        }
    }

    fn truth(&self) -> Result<bool> {
        match &*self.text.trim().to_lowercase() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(self.must_be("true or false")),
        }
    }

    fn tolerance(&self) -> Result<f64> {
        match self.text.trim().parse::<f64>() {
            Ok(number) if number >= 0.0 && number.is_finite() => Ok(number),
            _ => Err(self.must_be("a number that is not negative")),
        }
    }

    /// `path`, which is all or part of the text, with `~` and the base filled in.
    fn path(&self, path: PathBuf) -> Result<PathBuf> {
        // In TOML's double quotes, the `\t` of `C:\temp` is a tab.
        if self.text.contains(char::is_control) {
            return Err(self.must_be("a path; put one with backslashes in 'single quotes'"));
        }
        if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), std::env::home_dir()) {
            return Ok(home.join(rest));
        }
        Ok(match self.base {
            Some(base) => base.join(path),
            None => path,
        })
    }

    fn plugin_folders(&self) -> Result<Vec<PathBuf>> {
        let named = std::env::split_paths(self.text).filter(|path| !path.as_os_str().is_empty());
        let folders = named.map(|path| self.path(path)).collect::<Result<Vec<_>>>()?;
        if !folders.iter().all(|folder| folder.is_absolute()) {
            let wanted = "absolute paths, so that no library is loaded from the working directory";
            return Err(self.must_be(wanted));
        }
        Ok(folders)
    }
}
