//! GGUF, versions 2 and 3, which is only read: keys and values, a table of tensors, then their data.
//!
//! Specification: `docs/gguf.md` in `ggml-org/ggml`. Extents are listed fastest first, so shapes
//! here are reversed, as the `gguf` package shows its data.

mod blocks;

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use einstream_tensor::{DType, Error, Layout, Result, checked_bytes, little_endian};

use crate::Location;
use crate::bytes::{SharedObject, Stream};
use crate::formats::contiguous::Contiguous;
use crate::formats::{Format, InputFile, Opened, Visitor, Writing, damaged, which_array};
use blocks::{Blocks, KINDS};

pub static FORMAT: Format = Format {
    name: "GGUF",
    extensions: &["gguf"],
    recognises: |file| file.has_magic(0, b"GGUF"),
    names: |input| Ok(names(&read_table(input.object()?, None)?)),
    open,
    open_each,
    writing: Writing::Refused("GGUF is only read; write to .safetensors, .h5 or .zarr"),
};

/// The types that are plain numbers, by ggml's number.
const PLAIN: [(u64, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

/// ggml's names for its types from 0 on, for messages.
const TYPE_NAMES: [&str; 24] = [
    "F32", "F16", "Q4_0", "Q4_1", "4", "5", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K",
    "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S",
    "IQ4_XS",
];

/// The specification's limit for a key.
const MAX_NAME_BYTES: u64 = 1 << 16;

/// What the tensors' data begins at a multiple of, unless the file says otherwise.
const DEFAULT_ALIGNMENT: u64 = 32;

/// Arrays of values may nest. A limit keeps a damaged file from overflowing the stack.
const MAX_NESTING: usize = 8;

/// GGUF's numbers for some types of values. The others up to 12 are numbers and booleans.
const UINT32: u64 = 4;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

struct Entry {
    name: String,
    shape: Vec<usize>,
    kind: u64,
    offset: u64,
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

    /// The tensors, or only the one that is `wanted`, which takes no memory for the others.
    fn table(&mut self, wanted: Option<&str>) -> io::Result<Vec<Entry>> {
        self.skip(4)?;
        if !matches!(self.number(4)?, 2 | 3) {
            return invalid("only little-endian files of versions 2 and 3 are read");
        }
        let tensors = self.number(8)?;
        let keys = self.number(8)?;
        let mut alignment = DEFAULT_ALIGNMENT;
        for _ in 0..keys {
            match (self.text()?.as_str(), self.number(4)?) {
                ("general.alignment", UINT32) => alignment = self.number(4)?.max(1),
                (_, kind) => self.skip_values(kind, 1, 0)?,
            }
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
        Ok(entries)
    }
}

fn read_table(file: &SharedObject, wanted: Option<&str>) -> Result<Vec<Entry>> {
    let table =
        Fields { stream: Stream::buffered(&**file, 0), position: 0, len: file.len() }.table(wanted);
    table.map_err(|cause| damaged(file.path(), cause))
}

fn names(entries: &[Entry]) -> Vec<Option<String>> {
    entries.iter().map(|entry| Some(entry.name.clone())).collect()
}

fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    let file = input.object()?;
    let name = location.name().unwrap_or_default();
    match read_table(file, Some(name))?.first() {
        Some(entry) => open_entry(file, entry, location),
        None => Err(which_array(&location.path, Some(name), &names(&read_table(file, None)?))),
    }
}

fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let file = input.object()?;
    for entry in read_table(file, None)? {
        let opened = open_entry(file, &entry, &Location::new(&input.path, Some(&entry.name)));
        visit(Some(entry.name), opened);
    }
    Ok(())
}

fn open_entry(file: &SharedObject, entry: &Entry, location: &Location) -> Result<Opened> {
    let &Entry { ref shape, kind, offset, .. } = entry;
    let count =
        checked_bytes(DType::F64, shape).map_err(|error| damaged(&location.path, error))? / 8;
    if let Some(&(_, dtype)) = PLAIN.iter().find(|plain| plain.0 == kind) {
        let layout = Layout { offset: offset as usize, ..Layout::row_major(dtype, shape) };
        return Contiguous::open(file, layout, false);
    }
    let type_name = TYPE_NAMES.get(kind as usize).map_or(kind.to_string(), |&name| name.into());
    let kind = KINDS.iter().find(|known| known.number == kind).ok_or_else(|| {
        Error::input(format!("{location} has the ggml type {type_name}; einstream reads Q8_0, Q4_0, Q4_K, Q6_K and plain numbers"))
    })?;
    if !shape.last().is_some_and(|columns| columns.is_multiple_of(kind.len)) {
        return Err(damaged(&location.path, "a tensor's rows are not whole blocks"));
    }
    file.require(offset.saturating_add((count / kind.len * kind.bytes) as u64))?;
    let blocks = Blocks::new(Arc::clone(file), offset, kind, shape);
    Ok(Opened { filters: vec![type_name], ..Opened::in_file(blocks, &**file) })
}
