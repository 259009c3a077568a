//! Reading `einstream.toml`.

use std::path::Path;

use einstream_tensor::{Error, ErrorKind, Result};
use toml::Value;

/// The file's keys, each with its value as a flag would have it.
pub fn read(path: &Path) -> Result<Vec<(String, String)>> {
    let bytes =
        std::fs::read(path).map_err(|cause| Error::io(ErrorKind::Input, "read", path, &cause))?;
    let wrong = |why: &str| Error::request(format!("{}: {}", path.display(), why.trim_end()));
    // A byte-order mark overrides the encoding, and is removed.
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    if is_garbled {
        return Err(wrong("it is not UTF-8; save it again in that encoding"));
    }
    let table: toml::Table = toml::from_str(&text).map_err(|error| wrong(&error.to_string()))?;
    let spelt = |(key, value): (String, Value)| {
        let text = match value {
            Value::String(text) => Some(text),
            Value::Integer(number) => Some(number.to_string()),
            Value::Float(number) => Some(number.to_string()),
            Value::Boolean(truth) => Some(truth.to_string()),
            Value::Array(items) => {
                let items = items.iter().map(Value::as_str).collect::<Option<Vec<_>>>();
                items.and_then(|items| match &*key {
                    "plugins" => std::env::join_paths(items).ok()?.into_string().ok(),
                    "backend" => Some(items.join(",")),
                    _ => None,
                })
            }
            Value::Table(_) => {
                return Err(wrong(&format!(
                    "there are no sections; remove the line [{}]",
                    key.escape_debug()
                )));
            }
            Value::Datetime(_) => None,
        };
        let text =
            text.ok_or_else(|| wrong(&format!("{} takes no such value", key.escape_debug())))?;
        Ok((key, text))
    };
    table.into_iter().map(spelt).collect()
}
