//! The configuration, which gives every job its defaults.

use crate::{Result, Setting};

/// Sets `key` for the rest of this process, as the flag of that name would; `None` takes that back.
/// Jobs that were already planned keep what they had.
///
/// ```
/// einstream::set_config("threads", Some("1"))?;
/// assert!(einstream::config()?.iter().any(|setting| setting.key == "threads" && setting.value == "1"));
/// # Ok::<(), einstream::Error>(())
/// ```
pub fn set_config(key: &str, value: Option<&str>) -> Result<()> {
    einstream_engine::config::change(&[(key, value)], "run time").map(drop)
}

/// Every key's value, and where it came from.
pub fn config() -> Result<Vec<Setting>> {
    einstream_engine::config::settings()
}
