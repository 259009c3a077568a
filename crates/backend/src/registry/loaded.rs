//! The plugins that this process has loaded. Each file is tried once, and none is ever unloaded.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Error, Result};

use crate::plugin::Plugin;
use crate::{Backend, Unavailable, cpu};

/// A back end, or a plugin's file and why there is none in it.
#[derive(Clone)]
pub struct Entry {
    /// The file, unless it is built in.
    pub path: Option<PathBuf>,
    /// The back end's name, or what the file's suggests.
    pub name: String,
    /// The back end.
    pub backend: std::result::Result<&'static dyn Backend, String>,
    /// Whether [`register`] added it, so that it counts whichever folders a job looks in.
    is_registered: bool,
}

impl Entry {
    pub(super) fn built_in(backend: &'static dyn Backend) -> Self {
        Self { path: None, name: backend.name().into(), backend: Ok(backend), is_registered: false }
    }

    /// The back end, if it can take work, or else why not.
    pub fn ready(&self) -> std::result::Result<&'static dyn Backend, Unavailable> {
        let backend = self.backend.clone().map_err(Unavailable::Absent)?;
        backend.availability()?;
        Ok(backend)
    }
}

static LOADED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn loaded() -> MutexGuard<'static, Vec<Entry>> {
    LOADED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name that a plugin's file suggests: `cuda` for `libeinstream_cuda.so`. `None` for a file that
/// is not named as a plugin is.
pub fn name_in(path: &Path) -> Option<&str> {
    if path.extension()? != std::env::consts::DLL_EXTENSION {
        return None;
    }
    let stem = path.file_stem()?.to_str()?;
    stem.strip_prefix("lib").unwrap_or(stem).strip_prefix("einstream_")
}

/// The plugins that [`register`] has added.
pub fn registered() -> Vec<Entry> {
    loaded().iter().filter(|entry| entry.is_registered).cloned().collect()
}

/// Loads the plugin at the absolute `path`, unless that has been tried.
pub fn load(path: &Path) -> Entry {
    find_or_load(&mut loaded(), path).clone()
}

/// Adds the plugin in the file at `path` to this process's back ends. Returns its name.
pub fn register(path: &Path) -> Result<String> {
    let refuse =
        |why: &str| Error::input(format!("cannot load the plugin {}: {why}", path.display()));
    let absolute = path.canonicalize().map_err(|cause| refuse(&cause.to_string()))?;
    let mut loaded = loaded();
    let entry = find_or_load(&mut loaded, &absolute);
    if let Err(why) = &entry.backend {
        return Err(refuse(why));
    }
    entry.is_registered = true;
    Ok(entry.name.clone())
}

fn find_or_load<'a>(loaded: &'a mut Vec<Entry>, path: &Path) -> &'a mut Entry {
    let known = loaded.iter().position(|entry| entry.path.as_deref() == Some(path));
    let position = known.unwrap_or_else(|| {
        let backend = load_unique(loaded, path);
        let name = match &backend {
            Ok(backend) => backend.name(),
            Err(_) => name_in(path).unwrap_or_default(),
        };
        loaded.push(Entry {
            path: Some(path.into()),
            name: name.into(),
            backend,
            is_registered: false,
        });
        loaded.len() - 1
    });
    &mut loaded[position]
}

/// Loads the plugin at `path`, unless its name is that of a built-in back end or of one in `loaded`.
fn load_unique(loaded: &[Entry], path: &Path) -> std::result::Result<&'static dyn Backend, String> {
    let plugin = Plugin::load(path)?;
    let is_taken = cpu::is_built_in(&plugin)
        || loaded.iter().any(|entry| entry.backend.is_ok() && entry.name == plugin.name());
    if is_taken {
        return Err(format!("there is a back end '{}' already", plugin.name()));
    }
    Ok(Box::leak(Box::new(plugin)))
}
