//! One string that names an array: a path, and after a colon a name within it.

use std::fmt;
use std::path::{Path, PathBuf};

use einstream_tensor::Result;

use crate::bytes::url::{self, BASIC_AUTH, QUERY, root_of, scheme_of, without_secrets};
use crate::bytes::{SharedFolder, StorageOptions, folder_for, is_url};
use crate::formats::Format;

/// A file or folder, and the name of an array in it.
///
/// The path may be a URL: `s3://`, `gs://`, `az://`, `http://`, `https://` or `file://`. A signed URL's query,
/// and a password, are then kept apart from it, and are never shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub(crate) path: PathBuf,
    pub(crate) name: Option<String>,
    options: StorageOptions,
}

impl Location {
    /// The array called `name` in `path`, or its only array. Nothing is parsed.
    pub fn new(path: impl Into<PathBuf>, name: Option<&str>) -> Self {
        let (path, options) = without_secrets(path.into());
        Self { path, name: name.filter(|name| !name.is_empty()).map(String::from), options }
    }

    /// Splits text such as `a.h5:/group/name`. A path that exists, a drive letter and a URL scheme
    /// are never split.
    pub fn parse(text: &str) -> Self {
        if scheme_of(text).is_some() {
            let (url, name) = split_url(text);
            return Self::new(url, name);
        }
        match name_separator(text) {
            Some(at) => Self::new(&text[..at], Some(&text[at + 1..])),
            None => Self::new(text, None),
        }
    }

    /// The file or folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The array's name within it, if one was given.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

impl Location {
    /// Sets one of the options by which a URL's server is reached. They have fsspec's names.
    ///
    /// ```
    /// # use einstream_store::Location;
    /// let location = Location::parse("s3://bucket/a.zarr:/x").storage_option("anon", "true");
    /// assert_eq!(location.to_string(), "s3://bucket/a.zarr:/x");
    /// ```
    #[must_use]
    pub fn storage_option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.0.insert(name.into(), value.into());
        self
    }
}

/// For einstream's own crates.
#[doc(hidden)]
impl Location {
    /// Whether it is on a server.
    pub fn is_remote(&self) -> bool {
        is_url(&self.path)
    }

    /// What its path is a path in.
    pub fn folder(&self) -> Result<SharedFolder> {
        folder_for(&self.path, &self.options)
    }

    pub fn storage_options(&self) -> &StorageOptions {
        &self.options
    }

    /// The same with more options. Those that it has stand.
    #[must_use]
    pub fn with_storage_options(mut self, more: &StorageOptions) -> Self {
        if self.is_remote() {
            self.options =
                StorageOptions(more.0.clone().into_iter().chain(self.options.0).collect());
        }
        self
    }

    /// The same with the options of `other`, if it has none and is in the same bucket.
    #[must_use]
    pub fn reached_like(mut self, other: &Self) -> Self {
        if self.options.0.is_empty() && root_of(&self.path) == root_of(&other.path) {
            self.options = other.options.clone();
            // Those came with the other's URL, and are for it alone.
            self.options.0.retain(|name, _| name != QUERY && name != BASIC_AUTH);
        }
        self
    }

    /// Another path and name, which are reached in the same way.
    #[must_use]
    pub fn at(&self, path: impl Into<PathBuf>, name: Option<&str>) -> Self {
        Self::new(path, name).with_storage_options(&self.options)
    }

    /// The same for any working folder.
    #[must_use]
    pub fn absolute(&self) -> Self {
        let path = std::path::absolute(&self.path).ok().filter(|_| !self.is_remote());
        Self { path: path.unwrap_or_else(|| self.path.clone()), ..self.clone() }
    }
}

/// A URL without the name of an array, and that name. It may stand before the query or after it.
fn split_url(text: &str) -> (String, Option<&str>) {
    let (address, query) = text.split_at(url::query_start(text).unwrap_or(text.len()));
    // A password and a port come before the first slash, and have colons of their own.
    let host_start = url::user_end(address).or(address.find("//").map(|at| at + 2)).unwrap_or(0);
    let path_start = address[host_start..].find('/').map_or(address.len(), |at| host_start + at);
    let colons = || address.match_indices(':').map(|(at, _)| at).filter(|&at| at > path_start);
    let is_known = |len: usize| Format::is_known_extension(Path::new(&address[..len]));
    let last = || colons().next_back().filter(|_| !is_known(address.len()));
    if let Some(at) = colons().find(|&at| is_known(at)).or_else(last) {
        return (format!("{}{query}", &address[..at]), Some(&address[at + 1..]));
    }
    // A query has colons too: in times, in addresses, and between the parts of a token.
    let is_name = |name: &str| {
        !name.contains(['&', '='])
            && !name.starts_with("//")
            && !name.starts_with(|first: char| first.is_ascii_digit())
    };
    match query.rsplit_once(':').filter(|(_, name)| is_name(name)) {
        Some((query, name)) => (format!("{address}{query}"), Some(name)),
        None => (text.into(), None),
    }
}

/// Whether the colon at `at` could begin a name: it ends neither a drive letter nor a URL's scheme.
fn may_separate(text: &str, at: usize) -> bool {
    let before = &text[..at];
    let after = &text[at + 1..];
    let is_drive = at == 1 && (cfg!(windows) || after.starts_with(['\\', '/']));
    let is_scheme = after.starts_with("//") && before.bytes().all(|b| b.is_ascii_alphanumeric());
    at > 0 && !is_drive && !is_scheme
}

/// Where in `text` the colon before an array's name is. Both paths and names may hold colons, so the
/// signs are tried from the surest to the weakest.
fn name_separator(text: &str) -> Option<usize> {
    let colons = || text.match_indices(':').map(|(at, _)| at).filter(|&at| may_separate(text, at));
    let before = |at: usize| Path::new(&text[..at]);
    let last = colons().next_back()?;
    if Path::new(text).exists() {
        return None;
    }
    if let Some(at) = colons().rfind(|&at| before(at).is_file()) {
        return Some(at);
    }
    if let Some(at) = colons().find(|&at| Format::is_known_extension(before(at))) {
        return Some(at);
    }
    if let Some(at) = colons().rfind(|&at| before(at).exists()) {
        return Some(at);
    }
    (!Format::is_known_extension(Path::new(text))).then_some(last)
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.name.iter().try_for_each(|name| write!(f, ":{name}"))
    }
}

impl From<&str> for Location {
    fn from(text: &str) -> Self {
        Self::parse(text)
    }
}

impl From<&String> for Location {
    fn from(text: &String) -> Self {
        Self::parse(text)
    }
}

impl From<String> for Location {
    fn from(text: String) -> Self {
        Self::parse(&text)
    }
}

/// A path is taken whole.
impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        Self::new(path, None)
    }
}

/// A path is taken whole.
impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self::new(path, None)
    }
}

impl From<&Location> for Location {
    fn from(location: &Location) -> Self {
        location.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_only_where_a_name_begins() {
        for (text, path, name) in [
            ("a.npy", "a.npy", None),
            ("a.h5:/g/x", "a.h5", Some("/g/x")),
            ("a.h5:/t=12:30", "a.h5", Some("/t=12:30")),
            ("run-12:30/a.h5:x", "run-12:30/a.h5", Some("x")),
            ("run-12:30.npy", "run-12:30.npy", None),
            (r"C:\data\a.h5:/x", r"C:\data\a.h5", Some("/x")),
            ("s3://bucket/a", "s3://bucket/a", None),
            ("s3://bucket/a.zarr/:/x", "s3://bucket/a.zarr", Some("/x")),
            ("http://host:81/a.npy", "http://host:81/a.npy", None),
            ("http://host:81/12:30/a.h5:/t=12:30", "http://host:81/12:30/a.h5", Some("/t=12:30")),
            ("file:///data/a%20b.h5:x", "/data/a b.h5", Some("x")),
            ("a.h5:", "a.h5", None),
        ] {
            assert_eq!(Location::parse(text), Location::new(path, name), "{text}");
        }
    }

    #[test]
    fn no_secret_of_a_url_is_shown() {
        for (text, shown) in [
            ("https://host/a.npy?sig=SECRET&until=12:30:00Z", "https://host/a.npy"),
            ("https://host/a.h5?sig=SECRET:/x", "https://host/a.h5:/x"),
            ("https://host/a.h5:/x?sig=SECRET", "https://host/a.h5:/x"),
            ("https://user:SECRET@host:81/a.h5:x", "https://host:81/a.h5:x"),
            ("s3://key:SEC/RET@bucket/a.npy", "s3://bucket/a.npy"),
        ] {
            let location = Location::parse(text);
            assert_eq!(location.to_string(), shown);
            assert!(!format!("{location:?}").contains("SEC"));
            assert!(location.options.to_json().contains("SEC"));
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_path_that_exists_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.h5:x");
        std::fs::write(&path, "").unwrap();
        assert_eq!(Location::parse(path.to_str().unwrap()), Location::new(&path, None));
    }
}
