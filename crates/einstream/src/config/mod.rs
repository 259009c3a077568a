//! Configuration, in layers: defaults, `OMP_NUM_THREADS`, the user's `einstream.toml`, the working
//! directory's, `EINSTREAM_*` variables, and what is set at run time. A job's own options come last.

mod file;
mod keys;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use einstream_backend::warn_once;
use serde::Serialize;

use crate::{Result, limits};
pub use keys::{MAX_THREADS, Values};

const FILE: &str = "einstream.toml";

/// One key of the configuration.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its name, which is that of the command's flag.
    pub key: &'static str,
    /// Its value, as JSON writes it.
    #[serde(serialize_with = "as_json")]
    pub value: String,
    /// Where that came from: `default`, a file's path, a variable's name, `flag` or `run time`.
    pub source: String,
}

fn as_json<S: serde::Serializer>(
    text: &str,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serde_json::from_str::<serde_json::Value>(text).unwrap_or_default().serialize(serializer)
}

/// All the layers, resolved.
pub struct Config {
    /// The values.
    pub values: Values,
    sources: BTreeMap<&'static str, String>,
}

/// By key: the text that was set in this process, and by what.
type Overrides = BTreeMap<&'static str, (String, &'static str)>;

/// The files and variables are read once: a small job takes less time than that.
static STATE: RwLock<(Overrides, Option<Arc<Config>>)> = RwLock::new((BTreeMap::new(), None));

/// The folder that `variable` names, on any system, or else the system's own.
pub(crate) fn user_folder(variable: &str, own: fn() -> Option<PathBuf>) -> Option<PathBuf> {
    std::env::var_os(variable)
        .map(PathBuf::from)
        .into_iter()
        .chain(own())
        .find(|folder| folder.is_absolute())
}

/// Where the user's file is, or would be.
pub fn user_file() -> Option<PathBuf> {
    Some(user_folder("XDG_CONFIG_HOME", dirs::config_dir)?.join("einstream").join(FILE))
}

impl Config {
    /// Whether any layer has set `key`.
    pub fn is_set(&self, key: &str) -> bool {
        self.sources.contains_key(key)
    }

    fn set(&mut self, key: &str, text: &str, source: &str, base: Option<&Path>) -> Result<()> {
        let key = keys::known(key)?;
        self.values.set(key, text, base)?;
        self.sources.insert(key, source.into());
        Ok(())
    }

    fn load(overrides: &Overrides) -> Result<Self> {
        let mut config = Self { values: Values::default(), sources: BTreeMap::new() };
        if let Some(threads) = limits::number_in("OMP_NUM_THREADS").filter(|&threads| threads > 0) {
            config.set(
                "threads",
                &threads.min(MAX_THREADS).to_string(),
                "OMP_NUM_THREADS",
                None,
            )?;
        }
        let user = user_file();
        let is_users = |path: &PathBuf| {
            user.as_ref().is_some_and(|user| user.canonicalize().ok() == path.canonicalize().ok())
        };
        let local = std::path::absolute(FILE).ok().filter(|path| !is_users(path));
        for path in user.iter().chain(&local).filter(|path| path.is_file()) {
            let source = path.display().to_string();
            for (key, text) in file::read(path)? {
                if key == "plugins" && Some(path) != user.as_ref() {
                    let place = user
                        .as_ref()
                        .map_or("the user's own file".into(), |user| user.display().to_string());
                    warn_once(&format!(
                        "{source}: plugins is ignored, because only {place} may name their folders"
                    ));
                    continue;
                }
                config
                    .set(&key, &text, &source, path.parent())
                    .map_err(|error| error.within(&source))?;
            }
        }
        for (name, text) in std::env::vars_os().filter(|variable| !variable.1.is_empty()) {
            let name = name.to_string_lossy();
            match name.strip_prefix("EINSTREAM_").map(|key| keys::known(&key.to_lowercase())) {
                Some(Ok(key)) => config
                    .set(key, &text.to_string_lossy(), &name, None)
                    .map_err(|error| error.within(&name))?,
                Some(Err(error)) => warn_once(&format!("{name} is ignored: {error}")),
                None => {}
            }
        }
        for (key, (text, source)) in overrides {
            config.set(key, text, source, None)?;
        }
        Ok(config)
    }
}

/// The configuration in force.
pub fn current() -> Result<Arc<Config>> {
    let known = STATE.read().unwrap_or_else(PoisonError::into_inner).1.clone();
    known.map_or_else(|| change(&[], ""), Ok)
}

/// Makes all of `changes` or none, and reads the files and variables again.
pub fn change(changes: &[(&str, Option<&str>)], source: &'static str) -> Result<Arc<Config>> {
    let mut state = STATE.write().unwrap_or_else(PoisonError::into_inner);
    let mut overrides = state.0.clone();
    for &(key, text) in changes {
        let key = keys::known(key)?;
        overrides.remove(key);
        overrides.extend(text.map(|text| (key, (text.into(), source))));
    }
    let config = Arc::new(Config::load(&overrides)?);
    *state = (overrides, Some(Arc::clone(&config)));
    Ok(config)
}

/// Sets `key` for the rest of this process, as the flag of that name would; `None` takes that back.
/// Jobs that were already planned keep what they had.
///
/// ```
/// einstream::set_config("threads", Some("1"))?;
/// assert!(einstream::config()?.iter().any(|own| own.key == "threads" && own.value == "1"));
/// # Ok::<(), einstream::Error>(())
/// ```
pub fn set_config(key: &str, value: Option<&str>) -> Result<()> {
    change(&[(key, value)], "run time").map(drop)
}

/// Every key's value, and where it came from.
pub fn config() -> Result<Vec<Setting>> {
    let config = current()?;
    let setting = |key| Setting {
        key,
        value: config.values.get(key).to_string(),
        source: config.sources.get(key).map_or("default", |source| source).into(),
    };
    Ok(keys::KEYS.map(setting).into())
}
