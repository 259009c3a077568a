//! The keys, and how their values are read.

use std::path::{Path, PathBuf};

use log::LevelFilter;

use crate::{Error, Precision, Result, limits, parse_size};

/// The keys, in the order that they are shown.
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

/// A value for each key.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "docs/configuration.md explains the keys")]
pub struct Values {
    pub memory: usize,
    pub threads: usize,
    pub backend: Option<String>,
    pub rebalance: bool,
    pub plugins: Vec<PathBuf>,
    pub scratch: Option<PathBuf>,
    pub rtol: Option<f64>,
    pub atol: Option<f64>,
    pub precision: Option<Precision>,
    pub log: LevelFilter,
}

impl Default for Values {
    fn default() -> Self {
        Self {
            memory: limits::default_memory(),
            threads: limits::processors().min(MAX_THREADS),
            backend: None,
            rebalance: false,
            plugins: Vec::new(),
            scratch: None,
            rtol: None,
            atol: None,
            precision: None,
            log: LevelFilter::Warn,
        }
    }
}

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

impl Values {
    /// Sets `key` from `text`. Relative paths are taken from `base`, if there is one.
    pub fn set(&mut self, key: &str, text: &str, base: Option<&Path>) -> Result<()> {
        let wrong = |wanted: &str| {
            Error::request(format!("{key} must be {wanted}, not '{}'", text.escape_debug()))
        };
        let tolerance = || {
            let number = text.trim().parse().ok().filter(|x: &f64| *x >= 0.0 && x.is_finite());
            number.ok_or_else(|| wrong("a number that is not negative"))
        };
        let path =
            |path: PathBuf| match (path.strip_prefix("~").ok().zip(std::env::home_dir()), base) {
                _ if text.contains(char::is_control) => {
                    Err(wrong("a path; put one with backslashes in 'single quotes'"))
                }
                (Some((rest, home)), _) => Ok(home.join(rest)),
                (None, Some(base)) => Ok(base.join(path)),
                (None, None) => Ok(path),
            };
        match key {
            "memory" => self.memory = parse_size(text).map_err(|error| error.within(key))?,
            "threads" => {
                let count =
                    text.trim().parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
                self.threads = count.ok_or_else(|| wrong(&format!("from 1 to {MAX_THREADS}")))?;
            }
            "backend" => self.backend = Some(text.trim().into()).filter(|name| name != "auto"),
            "rebalance" => {
                self.rebalance = match &*text.trim().to_lowercase() {
                    "true" | "1" | "yes" | "on" => true,
                    "false" | "0" | "no" | "off" => false,
                    _ => return Err(wrong("true or false")),
                }
            }
            "plugins" => {
                let folders =
                    std::env::split_paths(text).filter(|folder| !folder.as_os_str().is_empty());
                self.plugins = folders.map(path).collect::<Result<_>>()?;
                if !self.plugins.iter().all(|folder| folder.is_absolute()) {
                    return Err(wrong(
                        "absolute paths, so that no library is loaded from the working directory",
                    ));
                }
            }
            "scratch" => self.scratch = Some(path(text.into())?),
            "rtol" => self.rtol = Some(tolerance()?),
            "atol" => self.atol = Some(tolerance()?),
            "precision" => self.precision = Some(text.parse()?),
            _ => {
                self.log =
                    text.trim().parse().map_err(|_| wrong("off, error, warn, info or debug"))?
            }
        }
        Ok(())
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> serde_json::Value {
        use serde_json::json;
        let text = |path: &PathBuf| path.display().to_string();
        match key {
            "memory" => json!(self.memory),
            "threads" => json!(self.threads),
            "backend" => json!(self.backend),
            "rebalance" => json!(self.rebalance),
            "plugins" => self.plugins.iter().map(text).collect(),
            "scratch" => json!(self.scratch.as_ref().map(text)),
            "rtol" => json!(self.rtol),
            "atol" => json!(self.atol),
            "precision" => json!(self.precision.map(Precision::name)),
            _ => json!(self.log.as_str().to_lowercase()),
        }
    }
}
