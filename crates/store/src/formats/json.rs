//! Metadata in JSON.
//!
//! Python writes `NaN` and `Infinity` bare, which is not JSON. Attributes often hold them.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::ops::Range;
use std::path::Path;

use einstream_tensor::{Dims, Error, Result};
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::bytes::{Folder, Object, Stream};

/// Several times the header of a model with a hundred thousand tensors.
pub const MAX_JSON_BYTES: u64 = 64 << 20;

/// The memory that a byte of JSON takes once it is parsed, as measured on a model's header.
pub const BYTES_PER_BYTE: usize = 20;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const BARE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Sets a bare word that was quoted apart from the same word as a string.
const WAS_BARE: &str = "\\u0000";

pub fn check_len(path: &Path, len: u64) -> Result<()> {
    if len <= MAX_JSON_BYTES {
        return Ok(());
    }
    let path = path.display();
    Err(Error::input(format!("{path} has {len} bytes of metadata; the limit is {MAX_JSON_BYTES}")))
}

fn damaged(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::input(format!("{} is damaged: {error}", path.display()))
}

/// The bytes of a whole file of JSON.
pub fn read_bytes(folder: &dyn Folder, path: &Path) -> Result<Vec<u8>> {
    let file = folder.open(path)?;
    check_len(path, file.len())?;
    file.read_vec(0, file.len())
}

fn as_text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes))
}

/// The JSON of the file at `path`, in which bare words become strings.
pub fn parse(bytes: &[u8], path: &Path) -> Result<Value> {
    let text = as_text(bytes);
    let parsed = serde_json::from_str(&text)
        .or_else(|error| serde_json::from_str(&quoted(&text, "")).map_err(|_| error));
    parsed.map_err(|error| damaged(path, error))
}

/// `text` with each bare word in quotes, after `mark`.
fn quoted(mut text: &str, mark: &str) -> String {
    let mut all = String::new();
    let mut is_in_string = false;
    let mut is_escaped = false;
    while let Some(next) = text.chars().next() {
        let is_bare = |word: &&str| !is_in_string && text.starts_with(word);
        if let Some(word) = BARE_WORDS.into_iter().find(is_bare) {
            all.extend(["\"", mark, word, "\""]);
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

/// A JSON object that is edited. The values that are left alone keep their text, digit for digit.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Document(BTreeMap<String, Box<RawValue>>);

impl Document {
    pub fn read(folder: &dyn Folder, path: &Path) -> Result<Self> {
        Self::parse(&read_bytes(folder, path)?, path)
    }

    /// The object in `bytes`, which messages call `path`.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let text = quoted(&as_text(bytes), WAS_BARE);
        serde_json::from_str(&text).map_err(|error| damaged(path, error))
    }

    /// The members of `value`, which must be an object.
    pub fn of(value: &Value) -> Self {
        serde_json::from_str(&value.to_string()).unwrap_or_default()
    }

    /// The member `key`, if it is an object too.
    pub fn inner(&self, key: &str) -> Option<Self> {
        serde_json::from_str(self.0.get(key)?.get()).ok()
    }

    /// The names of its members.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn set(&mut self, key: &str, value: &impl serde::Serialize) {
        let raw = serde_json::value::to_raw_value(value).expect("metadata has only text for keys");
        self.0.insert(key.into(), raw);
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// The object as a file holds it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut text = serde_json::to_string_pretty(self).expect("its keys are text") + "\n";
        for word in BARE_WORDS {
            text = text.replace(&format!("\"{WAS_BARE}{word}\""), word);
        }
        text.into_bytes()
    }
}

/// Reads through the object at `bytes` of `file`, or through its member `within`, and keeps only the
/// members that are wanted. So finding one tensor in a vast header takes no memory.
pub fn select(
    file: &dyn Object,
    bytes: Range<u64>,
    within: Option<&str>,
    is_wanted: &mut dyn FnMut(&str) -> bool,
) -> Result<Map<String, Value>> {
    check_len(file.path(), bytes.end - bytes.start)?;
    file.require(bytes.end)?;
    let mut stream = Stream::buffered(file, bytes.start).take(bytes.end - bytes.start);
    if stream.fill_buf().is_ok_and(|start| start.starts_with(BYTE_ORDER_MARK)) {
        stream.consume(BYTE_ORDER_MARK.len());
    }
    let mut parser = serde_json::Deserializer::from_reader(std::io::BufReader::new(stream));
    let members = Selection { within, is_wanted }.deserialize(&mut parser);
    let members = members.and_then(|members| parser.end().map(|()| members));
    members.map_err(|error| damaged(file.path(), error))
}

struct Selection<'a> {
    within: Option<&'a str>,
    is_wanted: &'a mut dyn FnMut(&str) -> bool,
}

impl<'de> DeserializeSeed<'de> for Selection<'_> {
    type Value = Map<String, Value>;

    fn deserialize<D: serde::Deserializer<'de>>(
        self,
        parser: D,
    ) -> std::result::Result<Self::Value, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Selection<'_> {
    type Value = Map<String, Value>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list of tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut members: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut kept = Map::new();
        let mut inner = None;
        while let Some(key) = members.next_key::<String>()? {
            if self.within == Some(&key) {
                let selection = Selection { within: None, is_wanted: &mut *self.is_wanted };
                inner = Some(members.next_value_seed(selection)?);
            } else if self.within.is_none() && (self.is_wanted)(&key) {
                kept.insert(key, members.next_value()?);
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        match self.within {
            Some(key) => inner.ok_or_else(|| serde::de::Error::custom(format!("it has no {key}"))),
            None => Ok(kept),
        }
    }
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
            quoted(r#"{"é \" NaN\\":NaN, "b": [-Infinity,Infinity]}"#, ""),
            r#"{"é \" NaN\\":"NaN", "b": ["-Infinity","Infinity"]}"#
        );
    }

    #[test]
    fn editing_keeps_the_text_of_other_members() {
        let folder = crate::bytes::MemoryFolder::default();
        let path = Path::new("a.json");
        let kept = r#"[NaN, "NaN", -Infinity, 123456789012345678901234567890, 1.10]"#;
        folder.put(path, format!(r#"{{"a": {{"b": {kept}, "c": 1}}}}"#).as_bytes()).unwrap();
        let mut object = Document::read(&folder, path).unwrap();
        let mut inner = object.inner("a").unwrap();
        inner.remove("c");
        object.set("a", &inner);
        let text = String::from_utf8(object.to_bytes()).unwrap();
        assert!(text.contains(kept) && !text.contains("\"c\""), "{text}");
    }
}
