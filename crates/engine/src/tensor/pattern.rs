//! Many files by one pattern, such as `sst_*.nc:/sst`.

use std::path::PathBuf;

use einstream_store::Location;
use einstream_store::bytes::visit_together;
use einstream_tensor::{Error, ErrorKind, Result, printable};

use super::Tensor;
use crate::array::Array;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Whether the path of `location` has wildcards, and is not the name of a file as it stands.
pub fn is_pattern(location: &Location) -> bool {
    let path = location.path();
    // A web server cannot be listed, and its address may have brackets.
    let is_wild = |text: &str| {
        text.contains(WILDCARDS) && !(location.is_remote() && text.starts_with("http"))
    };
    let exists = || location.folder().is_ok_and(|folder| folder.has(path));
    path.to_str().is_some_and(is_wild) && !exists()
}

/// The paths in a bucket that `pattern` matches, which takes a listing for each folder that it searches.
fn matching_in_bucket(pattern: &Location, options: glob::MatchOptions) -> Result<Vec<PathBuf>> {
    let folder = pattern.folder()?;
    let text = pattern.path().to_string_lossy();
    let fixed_len = text[..text.find(WILDCARDS).unwrap_or(0)].rfind('/').unwrap_or(0);
    let mut paths = vec![PathBuf::from(&text[..fixed_len])];
    for part in text[fixed_len..].split('/').filter(|part| !part.is_empty()) {
        if part == "**" {
            return Err(Error::request("** is not supported in a bucket; give a * for each level"));
        }
        let part = glob::Pattern::new(part).map_err(|error| invalid_pattern(&text, &error))?;
        let found = visit_together(&paths, true, |path| {
            let mut matches = Vec::new();
            folder.list(path, &mut |name, _| {
                matches.extend(part.matches_with(name, options).then(|| path.join(name)));
                Ok(())
            })?;
            Ok(matches)
        })?;
        paths = found.concat();
    }
    Ok(paths)
}

fn invalid_pattern(text: &str, error: &glob::PatternError) -> Error {
    Error::request(format!("{} is no valid pattern: {}", printable(text.into()), error.msg))
}

/// The array of `pattern` in each file that its path matches, in natural order: `a2.nc` before `a10.nc`.
pub fn matching(pattern: &Location) -> Result<Vec<Location>> {
    if !is_pattern(pattern) {
        return Ok(vec![pattern.clone()]);
    }
    let text = pattern.path().to_string_lossy();
    let shown = printable(text.to_string());
    // As in a shell, a wildcard passes over hidden files, such as unfinished results.
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut paths = if pattern.is_remote() {
        matching_in_bucket(pattern, options)?
    } else {
        let found =
            glob::glob_with(&text, options).map_err(|error| invalid_pattern(&text, &error))?;
        found
            .collect::<std::result::Result<Vec<_>, _>>()
            .map_err(|error| Error::io(ErrorKind::Io, "list", error.path(), error.error()))?
    };
    if paths.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, format!("no file matches {shown}")));
    }
    paths.sort_by(|a, b| alphanumeric_sort::compare_path(a, b));
    Ok(paths.into_iter().map(|path| pattern.at(path, pattern.name())).collect())
}

impl Tensor<'_> {
    /// The arrays that `patterns` match, end to end along `axis`, which counts from the last if it is negative.
    /// Only a few of their files are open at any time.
    pub fn open_many(patterns: &[Location], axis: isize, is_raw: bool) -> Result<Self> {
        let locations = patterns.iter().map(matching).collect::<Result<Vec<_>>>()?.concat();
        let are_remote = locations.iter().any(Location::is_remote);
        let arrays = visit_together(&locations, are_remote, |location| {
            Array::open_shelved(location, is_raw)
        })?;
        let parts: Vec<Self> = arrays.into_iter().map(Self::from).collect();
        let rank = parts.first().map_or(0, |first| first.shape().len());
        let from_start = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        let axis = from_start
            .ok_or_else(|| Error::request(format!("there is no axis {axis} among {rank}")))?;
        Self::concatenate(&parts, axis)
    }
}
