//! Where measurements and plugins' kernels are kept between processes.

use std::sync::OnceLock;

/// Text, stored under a kind and a key.
pub struct Cache {
    /// Gives what was stored.
    pub get: fn(kind: &str, key: &str) -> Option<String>,
    /// Stores the text, if it can.
    pub put: fn(kind: &str, key: &str, text: &str),
}

/// One for the process, as plugins are. Until it is set, nothing is kept.
pub static CACHE: OnceLock<Cache> = OnceLock::new();

pub fn get(kind: &str, key: &str) -> Option<String> {
    (CACHE.get()?.get)(kind, key)
}

pub fn put(kind: &str, key: &str, text: &str) {
    if let Some(cache) = CACHE.get() {
        (cache.put)(kind, key, text);
    }
}
