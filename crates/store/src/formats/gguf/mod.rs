//! GGUF, versions 2 and 3: keys and values, a table of tensors, then their data.
//!
//! Specification: `docs/gguf.md` in `ggml-org/ggml`. Extents are listed fastest first, so shapes
//! here are reversed, as the `gguf` package shows its data. A model may be split into files that are named
//! `NAME-00001-of-00003.gguf` and so on. The first stands for all.

mod blocks;
mod header;
mod write;

use std::sync::Arc;

use einstream_quant::ggml;
use einstream_tensor::{DType, Error, Layout, Result, checked_bytes};

use crate::Location;
use crate::bytes::SharedObject;
use crate::formats::contiguous::Contiguous;
use crate::formats::{Archiver, Format, InputFile, Opened, Visitor, Writing, damaged, which_array};
use blocks::Blocks;
pub use blocks::LoadedBlocks;
use header::{Entry, Header};

/// llama.cpp needs a model's keys and values, which no other format has.
const ONLY_FROM_GGUF: &str =
    "GGUF is written only by quantizing a whole GGUF model; write to .safetensors, .h5 or .zarr";

pub static FORMAT: Format = Format {
    name: "GGUF",
    extensions: &["gguf"],
    recognises: |file| file.has_magic(0, b"GGUF"),
    names,
    open,
    open_each,
    writing: Writing::ArchivesOnly(ONLY_FROM_GGUF, Archiver::File { lay_out: write::lay_out }),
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

/// The names of the types that are not read, for messages.
const UNREAD: [(u64, &str); 10] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (41, "Q1_0"),
];

/// Goes through the files of the model that `input` is: it alone, unless it is the first of several.
/// `visit` hears of each, with the tensors that are `wanted`, until it returns something.
fn search_parts<T>(
    input: &InputFile,
    wanted: Option<&str>,
    mut visit: impl FnMut(&SharedObject, Vec<Entry>) -> Option<T>,
) -> Result<Option<T>> {
    let Header { entries, part, parts, .. } = Header::read(input.object()?, wanted)?;
    let mut found = visit(input.object()?, entries);
    let later_parts = if part == 0 { 2..parts + 1 } else { 0..0 };
    for number in later_parts {
        if found.is_some() {
            break;
        }
        let file = open_part(input, number, parts)?;
        found = visit(&file, Header::read(&file, wanted)?.entries);
    }
    Ok(found)
}

/// The file with a `number`, from 1, among the `parts` of the model that begins with `first`.
fn open_part(first: &InputFile, number: u64, parts: u64) -> Result<SharedObject> {
    let ending = |number: u64| format!("-{number:05}-of-{parts:05}.gguf");
    let name = first.path.file_name().unwrap_or_default().to_string_lossy();
    let preface = format!("{} is the first of {parts} parts", first.path.display());
    let Some(stem) = name.strip_suffix(&ending(1)) else {
        return Err(Error::input(format!("{preface}, so its name must end in {}", ending(1))));
    };
    let path = first.path.with_file_name(format!("{stem}{}", ending(number)));
    first.folder.open(&path).map_err(|error| error.within(preface))
}

fn names(input: &InputFile) -> Result<Vec<Option<String>>> {
    let mut names = Vec::new();
    search_parts::<()>(input, None, |_, entries| {
        names.extend(entries.into_iter().map(|entry| Some(entry.name)));
        None
    })?;
    Ok(names)
}

fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    let name = location.name().unwrap_or_default();
    match search_parts(input, Some(name), |file, entries| {
        Some(open_entry(file, entries.first()?, location))
    })? {
        Some(opened) => opened,
        None => Err(which_array(&location.path, Some(name), &names(input)?)),
    }
}

fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let open_all = |file: &SharedObject, entries: Vec<Entry>| {
        for entry in entries {
            let opened = open_entry(file, &entry, &Location::new(&input.path, Some(&entry.name)));
            visit(Some(entry.name), opened);
        }
        None::<()>
    };
    search_parts(input, None, open_all).map(drop)
}

fn open_entry(file: &SharedObject, entry: &Entry, location: &Location) -> Result<Opened> {
    let &Entry { ref shape, kind, offset, .. } = entry;
    let count =
        checked_bytes(DType::F64, shape).map_err(|error| damaged(&location.path, error))? / 8;
    if let Some(&(_, dtype)) = PLAIN.iter().find(|plain| plain.0 == kind) {
        let layout = Layout { offset: offset as usize, ..Layout::row_major(dtype, shape) };
        return Contiguous::open(file, layout, false);
    }
    let kind =
        ggml::TYPES.iter().find(|known| u64::from(known.number) == kind).ok_or_else(|| {
            let name = UNREAD.iter().find(|unread| unread.0 == kind);
            let name = name.map_or(kind.to_string(), |unread| unread.1.into());
            let known: Vec<_> = ggml::TYPES.iter().map(|known| known.name).collect();
            Error::input(format!(
                "{location} has the ggml type {name}; einstream reads {} and plain numbers",
                known.join(", ")
            ))
        })?;
    if !shape.last().is_some_and(|columns| columns.is_multiple_of(kind.len)) {
        return Err(damaged(&location.path, "a tensor's rows are not whole blocks"));
    }
    file.require(offset.saturating_add((count / kind.len * kind.bytes) as u64))?;
    let blocks = Blocks::new(Arc::clone(file), offset, kind, shape);
    Ok(Opened { filters: vec![kind.name.into()], ..Opened::in_file(blocks, &**file) })
}
