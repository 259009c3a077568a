//! Metadata in JSON.

use std::path::Path;

use einstream_tensor::{Dims, Error, Result};
use serde_json::Value;

use crate::raw::RawFile;

/// Several times the header of a model with a hundred thousand tensors.
pub const MAX_JSON_BYTES: u64 = 64 << 20;

/// The `len` bytes of JSON at `offset`.
pub fn read_at(file: &RawFile, offset: u64, len: u64) -> Result<Value> {
    let path = file.path().display();
    if len > MAX_JSON_BYTES {
        return Err(Error::input(format!(
            "{path} has {len} bytes of metadata; the limit is {MAX_JSON_BYTES}"
        )));
    }
    let bytes = file.read_vec(offset, len)?;
    let text = String::from_utf8_lossy(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
    let parsed = serde_json::from_str(&text)
        .or_else(|error| serde_json::from_str(&quoted(&text)).map_err(|_| error));
    parsed.map_err(|error| Error::input(format!("{path} is damaged: {error}")))
}

/// `text` with quotes around the bare words, which are not JSON, that Python writes in attributes.
fn quoted(mut text: &str) -> String {
    let (mut all, mut is_in_string, mut is_escaped) = (String::new(), false, false);
    while let Some(next) = text.chars().next() {
        let is_bare = |word: &&str| !is_in_string && text.starts_with(word);
        if let Some(word) = ["NaN", "Infinity", "-Infinity"].into_iter().find(is_bare) {
            all.extend(["\"", word, "\""]);
            text = &text[word.len()..];
        } else {
            is_in_string ^= next == '"' && !is_escaped;
            is_escaped = next == '\\' && !is_escaped;
            all.push(next);
            text = &text[next.len_utf8()..];
        }
    }
    all
}

/// A whole file of JSON.
pub fn read(path: &Path) -> Result<Value> {
    let file = RawFile::open(path)?;
    read_at(&file, 0, file.len())
}

/// The list of whole numbers under `key`.
pub fn numbers(object: &Value, key: &str) -> Result<Dims<usize>> {
    let list = object[key]
        .as_array()
        .and_then(|list| list.iter().map(|n| usize::try_from(n.as_u64()?).ok()).collect());
    list.ok_or_else(|| {
        Error::input(format!("its metadata is damaged: '{key}' is not a list of sizes"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_outside_strings_are_quoted() {
        assert_eq!(
            quoted(r#"{"é \" NaN\\":NaN, "b": [-Infinity,Infinity]}"#),
            r#"{"é \" NaN\\":"NaN", "b": ["-Infinity","Infinity"]}"#
        );
    }
}
