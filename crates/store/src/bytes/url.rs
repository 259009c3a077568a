//! URLs, as the paths of objects on a server.
//!
//! `s3://bucket/a.zarr` is held as a [`Path`], so that formats can join names to it as they do to any
//! other. What is secret in a URL is taken out first, and kept in its [`StorageOptions`].

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result};
use percent_encoding::percent_decode_str;
use serde_json::Value;

/// The environment variable that holds options for every bucket, as JSON. Those of a location come first.
pub const OPTIONS_VARIABLE: &str = "EINSTREAM_STORAGE_OPTIONS";

/// The option that holds what followed a URL's question mark.
pub const QUERY: &str = "query";
/// The option that holds what stood before a URL's `@`.
pub const BASIC_AUTH: &str = "basic_auth";
/// What the options that hold HTTP headers begin with.
pub const HEADER_PREFIX: &str = "header:";

/// How to reach a server: its address, credentials and patience, by the names that fsspec uses.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct StorageOptions(pub(crate) BTreeMap<String, String>);

/// Only the names show, since any value may be a secret.
impl fmt::Debug for StorageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl StorageOptions {
    /// The options in a JSON object, which may nest them as fsspec does.
    pub fn from_json(text: &str) -> Result<Self> {
        // The parser's own message might quote a secret.
        let Ok(Value::Object(members)) = serde_json::from_str(text) else {
            return Err(Error::request(r#"storage options must be a JSON object: {"anon": true}"#));
        };
        let mut options = Self::default();
        for (name, value) in members {
            options.add(name, value);
        }
        Ok(options)
    }

    fn add(&mut self, name: String, value: Value) {
        match value {
            Value::Null => {}
            Value::Object(members) if name == "headers" => {
                for (header, value) in members {
                    self.add(format!("{HEADER_PREFIX}{header}"), value);
                }
            }
            Value::Object(members) if name == "client_kwargs" || name == "config_kwargs" => {
                for (name, value) in members {
                    self.add(name, value);
                }
            }
            Value::String(text) => _ = self.0.insert(name, text),
            other => _ = self.0.insert(name, other.to_string()),
        }
    }

    /// The options as a JSON object, secrets and all, for another process.
    pub fn to_json(&self) -> String {
        Value::from_iter(self.0.clone()).to_string()
    }
}

/// The scheme of `text`, if it is a URL. One letter is a drive, and no scheme.
pub fn scheme_of(text: &str) -> Option<&str> {
    let (scheme, _) = text.split_once("://")?;
    (scheme.len() > 1 && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric())).then_some(scheme)
}

/// Whether `path` is a URL.
pub fn is_url(path: &Path) -> bool {
    path.to_str().and_then(scheme_of).is_some()
}

/// The scheme and the host, or the bucket, of the URL `path`: `s3://bucket`.
pub fn root_of(path: &Path) -> Option<&str> {
    let text = path.to_str()?;
    let start = scheme_of(text)?.len() + "://".len();
    let len = text[start..].find(std::path::is_separator).unwrap_or(text.len() - start);
    Some(&text[..start + len])
}

/// Where the query of `url` begins. In a bucket, a question mark may be a wildcard instead.
pub fn query_start(url: &str) -> Option<usize> {
    let at = url.find('?')?;
    (url.starts_with("http") || url[at..].contains('=')).then_some(at)
}

/// Where the `@` is that ends the user and the password of `url`.
pub fn user_end(url: &str) -> Option<usize> {
    let root = root_of(url.as_ref())?;
    // A bucket has no port. So a colon there begins a key, which may itself have a slash.
    let is_cut_short = !url.starts_with("http") && root.matches(':').count() > 1;
    root.rfind('@').or_else(|| url.find('@').filter(|_| is_cut_short))
}

/// `path` without what is secret in it, and that as options. A `file://` URL becomes a plain path.
pub fn without_secrets(path: PathBuf) -> (PathBuf, StorageOptions) {
    let mut options = StorageOptions::default();
    let Some(mut url) = path.to_str().filter(|_| is_url(&path)).map(String::from) else {
        return (path, options);
    };
    let host_start = url.find("://").unwrap_or_default() + "://".len();
    url[..host_start].make_ascii_lowercase();
    if let Some(rest) = url.strip_prefix("file://") {
        return (local_path(rest), options);
    }
    if let Some(at) = query_start(&url) {
        options.0.insert(QUERY.into(), url[at + 1..].into());
        url.truncate(at);
    }
    if let Some(at) = user_end(&url) {
        let user = percent_decode_str(&url[host_start..at]).decode_utf8_lossy();
        options.0.insert(BASIC_AUTH.into(), user.into());
        url.replace_range(host_start..=at, "");
    }
    url.truncate(url.trim_end_matches('/').len().max(host_start));
    (url.into(), options)
}

/// The path that a `file://` URL has after those letters.
fn local_path(rest: &str) -> PathBuf {
    let rest = rest.strip_prefix("localhost").filter(|path| path.starts_with('/')).unwrap_or(rest);
    let has_drive = cfg!(windows) && rest.as_bytes().get(2) == Some(&b':');
    percent_decode_str(&rest[usize::from(has_drive)..]).decode_utf8_lossy().into_owned().into()
}
