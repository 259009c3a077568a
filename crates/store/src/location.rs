//! One string that names an array: a path, and after a colon a name within it.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::formats::Format;

/// A file or folder, and the name of an array in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub(crate) path: PathBuf,
    pub(crate) name: Option<String>,
}

impl Location {
    /// The array called `name` in `path`, or its only array. Nothing is parsed.
    pub fn new(path: impl Into<PathBuf>, name: Option<&str>) -> Self {
        Self { path: path.into(), name: name.filter(|name| !name.is_empty()).map(String::from) }
    }

    /// Splits text such as `a.h5:/group/name`. A path that exists, a drive letter and a URL scheme
    /// are never split.
    pub fn parse(text: &str) -> Self {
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
            ("a.h5:", "a.h5", None),
        ] {
            assert_eq!(Location::parse(text), Location::new(path, name), "{text}");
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
