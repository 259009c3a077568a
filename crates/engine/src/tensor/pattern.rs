//! Many files by one pattern, such as `sst_*.nc:/sst`.

use einstream_store::Location;
use einstream_tensor::{Error, ErrorKind, Result, printable};

use super::Tensor;
use crate::array::Array;

/// Whether the path of `location` has wildcards, and is not the name of a file as it stands.
pub fn is_pattern(location: &Location) -> bool {
    let path = location.path();
    path.to_str().is_some_and(|text| text.contains(['*', '?', '['])) && !path.exists()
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
    let found = glob::glob_with(&text, options)
        .map_err(|error| Error::request(format!("{shown} is no valid pattern: {}", error.msg)))?;
    let mut paths = found
        .collect::<std::result::Result<Vec<_>, _>>()
        .map_err(|error| Error::io(ErrorKind::Io, "list", error.path(), error.error()))?;
    if paths.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, format!("no file matches {shown}")));
    }
    paths.sort_by(|a, b| alphanumeric_sort::compare_path(a, b));
    Ok(paths.into_iter().map(|path| Location::new(path, pattern.name())).collect())
}

impl Tensor<'_> {
    /// The arrays that `patterns` match, end to end along `axis`, which counts from the last if it is negative.
    /// Only a few of their files are open at any time.
    pub fn open_many(patterns: &[Location], axis: isize, is_raw: bool) -> Result<Self> {
        let mut parts: Vec<Self> = Vec::new();
        for pattern in patterns {
            for location in matching(pattern)? {
                parts.push(Array::open_shelved(&location, is_raw)?.into());
            }
        }
        let rank = parts.first().map_or(0, |first| first.shape().len());
        let from_start = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        let axis = from_start
            .ok_or_else(|| Error::request(format!("there is no axis {axis} among {rank}")))?;
        Self::concatenate(&parts, axis)
    }
}
