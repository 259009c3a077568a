//! The keys and values, and the table of tensors, that a GGUF file begins with.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use einstream_tensor::{Result, little_endian};

use crate::bytes::{SharedObject, Stream};
use crate::formats::damaged;

/// The specification's limit for a key.
const MAX_NAME_BYTES: u64 = 1 << 16;

/// What the tensors' data begins at a multiple of, unless the file says otherwise.
const DEFAULT_ALIGNMENT: u64 = 32;

/// Arrays of values may nest. A limit keeps a damaged file from overflowing the stack.
const MAX_NESTING: usize = 8;

/// GGUF's numbers for some types of values. The others up to 12 are numbers and booleans.
const UINT16: u64 = 2;
pub const UINT32: u64 = 4;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

/// A tensor.
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    /// ggml's number for its type.
    pub kind: u64,
    /// From the file's start.
    pub offset: u64,
}

/// A key, and where it lies with its value.
pub struct Key {
    pub name: String,
    pub bytes: Range<u64>,
}

pub struct Header {
    pub keys: Vec<Key>,
    pub entries: Vec<Entry>,
    pub alignment: u64,
    /// Which of a model's files this is, from 0, and how many there are.
    pub part: u64,
    pub parts: u64,
}

/// Reads the fields of the header one after another.
struct Fields<'a> {
    stream: BufReader<Stream<'a>>,
    position: u64,
    len: u64,
}

fn invalid<T>(why: &str) -> io::Result<T> {
    Err(io::Error::other(why))
}

impl Fields<'_> {
    fn advance(&mut self, len: u64) -> io::Result<()> {
        self.position = self.position.saturating_add(len);
        if self.position > self.len { invalid("its header runs past its end") } else { Ok(()) }
    }

    fn number(&mut self, len: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.advance(len as u64)?;
        self.stream.read_exact(&mut bytes[..len]).map(|()| little_endian(&bytes))
    }

    fn text(&mut self) -> io::Result<String> {
        let len = self.number(8)?;
        if len > MAX_NAME_BYTES {
            return invalid("a name is implausibly long");
        }
        let mut bytes = vec![0; len as usize];
        self.advance(len)?;
        self.stream.read_exact(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into())
    }

    fn skip(&mut self, len: u64) -> io::Result<()> {
        self.advance(len)?;
        self.stream.seek_relative(len as i64)
    }

    /// Passes over `count` values of type `kind`.
    fn skip_values(&mut self, kind: u64, count: u64, depth: usize) -> io::Result<()> {
        match kind {
            0 | 1 | 7 => self.skip(count),
            2 | 3 => self.skip(count.saturating_mul(2)),
            4..=6 => self.skip(count.saturating_mul(4)),
            10..=12 => self.skip(count.saturating_mul(8)),
            STRING => (0..count).try_for_each(|_| self.number(8).and_then(|len| self.skip(len))),
            ARRAY if depth < MAX_NESTING => (0..count).try_for_each(|_| {
                let kind = self.number(4)?;
                let count = self.number(8)?;
                self.skip_values(kind, count, depth + 1)
            }),
            _ => invalid("a value has an unknown type"),
        }
    }

    fn header(&mut self, wanted: Option<&str>) -> io::Result<Header> {
        self.skip(4)?;
        if !matches!(self.number(4)?, 2 | 3) {
            return invalid("only little-endian files of versions 2 and 3 are read");
        }
        let tensors = self.number(8)?;
        let mut keys = Vec::new();
        let mut alignment = DEFAULT_ALIGNMENT;
        let mut part = 0;
        let mut parts = 1;
        for _ in 0..self.number(8)? {
            let start = self.position;
            let name = self.text()?;
            match (name.as_str(), self.number(4)?) {
                ("general.alignment", UINT32) => alignment = self.number(4)?.max(1),
                ("split.no", UINT16) => part = self.number(2)?,
                ("split.count", UINT16) => parts = self.number(2)?,
                (_, kind) => self.skip_values(kind, 1, 0)?,
            }
            keys.extend(wanted.is_none().then_some(Key { name, bytes: start..self.position }));
        }
        let mut entries = Vec::new();
        for _ in 0..tensors {
            let name = self.text()?;
            let rank = self.number(4)?;
            if rank > einstream_tensor::MAX_RANK as u64 {
                return invalid("a tensor has too many axes");
            }
            let mut shape =
                (0..rank).map(|_| Ok(self.number(8)? as usize)).collect::<io::Result<Vec<_>>>()?;
            shape.reverse();
            let entry = Entry { name, shape, kind: self.number(4)?, offset: self.number(8)? };
            if wanted.is_none_or(|wanted| wanted == entry.name && entries.is_empty()) {
                entries.push(entry);
            }
        }
        let start = self.position.next_multiple_of(alignment);
        entries.iter_mut().for_each(|entry| entry.offset = entry.offset.saturating_add(start));
        Ok(Header { keys, entries, alignment, part, parts })
    }
}

impl Header {
    /// With only the tensor that is `wanted`, if one is, and then with no keys. Those take no memory.
    pub fn read(file: &SharedObject, wanted: Option<&str>) -> Result<Self> {
        let mut fields =
            Fields { stream: Stream::buffered(&**file, 0), position: 0, len: file.len() };
        fields.header(wanted).map_err(|cause| damaged(file.path(), cause))
    }
}
