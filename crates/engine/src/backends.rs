//! The back ends that a configuration makes available.

use einstream_backend::{CACHE, Cache, Registry, warn_once};
use einstream_tensor::Result;

use crate::cache::disk;
use crate::config::{self, Config};

/// The built-in back ends, and the plugins in the configuration's folders.
pub fn registry(config: &Config) -> Registry<'_> {
    // The back ends keep what they measure of a device in the engine's cache folder.
    let put = |kind: &str, key: &str, text: &str| {
        if let Err(error) = disk::put(kind, key, &text) {
            warn_once(&format!(
                "{error}; devices are measured for each job, so results may differ in rounding"
            ));
        }
    };
    CACHE.get_or_init(|| Cache { get: disk::get, put });
    Registry { folders: &config.plugins }
}

/// The names of the back ends that can run here: the built-in ones from the fastest, then plugins.
pub fn names() -> Result<Vec<String>> {
    let config = config::current()?;
    Ok(registry(&config).available().map(|backend| backend.name().into()).collect())
}
