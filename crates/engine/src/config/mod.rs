//! Configuration, in layers: defaults, `OMP_NUM_THREADS`, the user's `einstream.toml`, the working
//! directory's, `EINSTREAM_*` variables, and what is set at run time. A job's own options come last.

mod file;
mod keys;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use einstream_backend::warn_once;
use einstream_store::bytes::OPTIONS_VARIABLE;
use einstream_tensor::Result;
use log::LevelFilter;
use serde::Serialize;

use crate::limits;
use crate::options::Options;

pub use keys::MAX_THREADS;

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
    /// The options of a job that names none. Those with no key stay at their defaults.
    pub defaults: Options,
    /// The folders in which to look for plugins.
    pub plugins: Vec<PathBuf>,
    /// How much the command logs.
    pub log: LevelFilter,
    /// By key that any layer has set: the last layer to do so.
    sources: BTreeMap<&'static str, String>,
}

/// A value that was set in this process.
#[derive(Clone)]
struct Override {
    text: String,
    /// What set it: `flag` or `run time`.
    source: &'static str,
}

struct State {
    /// By key.
    overrides: BTreeMap<&'static str, Override>,
    /// `None` until it is first asked for.
    config: Option<Arc<Config>>,
}

/// The files and variables are read once: a small job takes less time than that.
static STATE: RwLock<State> = RwLock::new(State { overrides: BTreeMap::new(), config: None });

/// The folder that `variable` names, on any system, or else the system's own.
pub(crate) fn user_folder(variable: &str, of_system: fn() -> Option<PathBuf>) -> Option<PathBuf> {
    std::env::var_os(variable)
        .map(PathBuf::from)
        .into_iter()
        .chain(of_system())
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

    /// The budget of a job that names none.
    pub fn memory(&self) -> usize {
        self.defaults.memory.expect("the first layer sets it")
    }

    /// The most threads of a job that names no number.
    pub fn threads(&self) -> usize {
        self.defaults.threads.expect("the first layer sets it")
    }

    /// Sets `key` from `text`, which came from `source`. Relative paths are taken from `base`.
    fn set(&mut self, key: &str, text: &str, source: &str, base: Option<&Path>) -> Result<()> {
        let key = keys::known(key)?;
        keys::set(self, key, text, base)?;
        self.sources.insert(key, source.into());
        Ok(())
    }

    fn load(overrides: &BTreeMap<&'static str, Override>) -> Result<Self> {
        let defaults = Options {
            memory: Some(limits::default_memory()),
            threads: Some(limits::processors().min(MAX_THREADS)),
            rebalance: Some(false),
            ..Options::default()
        };
        let mut config = Self {
            defaults,
            plugins: Vec::new(),
            log: LevelFilter::Warn,
            sources: BTreeMap::new(),
        };
        if let Some(threads) = limits::number_in("OMP_NUM_THREADS").filter(|&threads| threads > 0) {
            let text = threads.min(MAX_THREADS).to_string();
            config.set("threads", &text, "OMP_NUM_THREADS", None)?;
        }
        config.read_files()?;
        config.read_variables()?;
        for (key, Override { text, source }) in overrides {
            config.set(key, text, source, None)?;
        }
        Ok(config)
    }

    /// Reads the user's file, and then the working directory's.
    fn read_files(&mut self) -> Result<()> {
        let user = user_file();
        let is_users = |path: &PathBuf| {
            user.as_ref().is_some_and(|user| user.canonicalize().ok() == path.canonicalize().ok())
        };
        let local = std::path::absolute(FILE).ok().filter(|path| !is_users(path));
        for path in user.iter().chain(&local).filter(|path| path.is_file()) {
            let source = path.display().to_string();
            for (key, text) in file::read(path)? {
                // A folder that came with someone's data must not get code run.
                if key == "plugins" && Some(path) != user.as_ref() {
                    let place = match &user {
                        Some(user) => user.display().to_string(),
                        None => "the user's own file".into(),
                    };
                    warn_once(&format!(
                        "{source}: plugins is ignored, because only {place} may name their folders"
                    ));
                    continue;
                }
                let outcome = self.set(&key, &text, &source, path.parent());
                outcome.map_err(|error| error.within(&source))?;
            }
        }
        Ok(())
    }

    fn read_variables(&mut self) -> Result<()> {
        for (name, text) in std::env::vars_os().filter(|(_, text)| !text.is_empty()) {
            let name = name.to_string_lossy();
            // Storage options are no key, so that no file can set them and no listing shows them.
            let key = name.strip_prefix("EINSTREAM_").filter(|_| name != OPTIONS_VARIABLE);
            let Some(key) = key else { continue };
            match keys::known(&key.to_lowercase()) {
                Ok(key) => {
                    let outcome = self.set(key, &text.to_string_lossy(), &name, None);
                    outcome.map_err(|error| error.within(&name))?;
                }
                Err(error) => warn_once(&format!("{name} is ignored: {error}")),
            }
        }
        Ok(())
    }
}

/// The configuration in force.
pub fn current() -> Result<Arc<Config>> {
    let known = STATE.read().unwrap_or_else(PoisonError::into_inner).config.clone();
    known.map_or_else(|| change(&[], ""), Ok)
}

/// Makes all of `changes` or none, and reads the files and variables again. Each change is a key and
/// its text, or `None` to take an earlier change back.
pub fn change(changes: &[(&str, Option<&str>)], source: &'static str) -> Result<Arc<Config>> {
    let mut state = STATE.write().unwrap_or_else(PoisonError::into_inner);
    let mut overrides = state.overrides.clone();
    for &(key, text) in changes {
        let key = keys::known(key)?;
        match text {
            Some(text) => overrides.insert(key, Override { text: text.into(), source }),
            None => overrides.remove(key),
        };
    }
    let config = Arc::new(Config::load(&overrides)?);
    *state = State { overrides, config: Some(Arc::clone(&config)) };
    Ok(config)
}

/// Every key's value, and where it came from.
pub fn settings() -> Result<Vec<Setting>> {
    let config = current()?;
    let setting = |key| Setting {
        key,
        value: keys::get(&config, key).to_string(),
        source: config.sources.get(key).map_or("default", |source| source).into(),
    };
    Ok(keys::KEYS.map(setting).into())
}
