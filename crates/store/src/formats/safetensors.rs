//! safetensors: the length of a JSON header, the header, then each tensor's bytes with no gaps.
//!
//! Specification: the README of `huggingface/safetensors`. A model in several files has an index,
//! `*.safetensors.index.json`, whose `weight_map` gives each tensor's file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use einstream_tensor::{
    ArrayInfo, DType, Error, ErrorKind, Layout, OptionName, Order, Result, checked_bytes, message,
};
use serde_json::{Map, Value, json};

use crate::bytes::{SharedObject, folder_of};
use crate::commit::{StagedFile, is_occupied};
use crate::formats::contiguous::{Contiguous, ContiguousSink, file_info};
use crate::formats::json::{self as json_file, numbers};
use crate::formats::{
    Archiver, Format, InputFile, Member, Opened, OutputArray, Prepared, Visitor, Writer, Writing,
    exists_error, header_charge, which_array,
};
use crate::{Location, Sink, Site};

/// The JSON's length comes first, in this many bytes.
const LENGTH_BYTES: u64 = 8;

/// Spaces pad the JSON so that the tensors begin at a multiple of this, which suits every type.
const ALIGNMENT: usize = 64;

/// The entry of the header that is no tensor, but free text.
const METADATA: &str = "__metadata__";

/// The name of an array for which none was given.
const DEFAULT_NAME: &str = "result";

pub static FORMAT: Format = Format {
    name: "safetensors",
    extensions: &["safetensors"],
    // No header is so long that the upper half of its length is not zero.
    recognises: |file| file.has_magic(4, b"\0\0\0\0{"),
    names: |input| all_names(input.object()?),
    open,
    open_each,
    writing: Writing::Supported(Writer {
        archiver: |_| Some(Archiver::File { lay_out }),
        ..Writer::new(prepare)
    }),
};

pub static INDEX_FORMAT: Format = Format {
    name: "safetensors index",
    extensions: &[],
    recognises: |input| input.has_magic(0, b"{") && weight_map(input, Some("")).is_ok(),
    names: |input| Ok(names(&weight_map(input, None)?)),
    open: open_through_index,
    open_each: open_each_through_index,
    writing: Writing::Refused("a safetensors index is only read; write to .safetensors"),
};

/// The format's name for a type.
fn type_name(dtype: DType) -> String {
    match dtype {
        DType::F8E4M3 => "F8_E4M3".into(),
        DType::F8E5M2 => "F8_E5M2".into(),
        other => other.short_name().to_uppercase(),
    }
}

fn names(entries: &Map<String, Value>) -> Vec<Option<String>> {
    entries.keys().filter(|name| *name != METADATA).cloned().map(Some).collect()
}

/// A tensor's bytes in a file.
struct Span {
    start: u64,
    len: u64,
}

struct Header {
    entries: Map<String, Value>,
    /// Where the tensors' bytes begin.
    end: u64,
}

/// Where a file's JSON is.
fn json_range(file: &SharedObject) -> Result<Range<u64>> {
    let len = einstream_tensor::little_endian(&file.read_vec(0, LENGTH_BYTES)?);
    Ok(LENGTH_BYTES..len.saturating_add(LENGTH_BYTES))
}

fn all_names(file: &SharedObject) -> Result<Vec<Option<String>>> {
    let mut names = Vec::new();
    json_file::select(&**file, json_range(file)?, None, &mut |name| {
        names.extend((name != METADATA).then(|| Some(name.to_owned())));
        false
    })?;
    names.sort();
    names.dedup();
    Ok(names)
}

impl Header {
    /// The header, or only the entry that is `wanted`, which takes no memory for the others.
    fn read(file: &SharedObject, wanted: Option<&str>) -> Result<Self> {
        let range = json_range(file)?;
        let end = range.end;
        let is_wanted = &mut |name: &str| wanted.is_none_or(|wanted| wanted == name);
        Ok(Self { entries: json_file::select(&**file, range, None, is_wanted)?, end })
    }

    /// Where a tensor's bytes start in the file, and how many there are.
    fn span(&self, entry: &Value) -> Result<Span> {
        match numbers(entry, "data_offsets")?[..] {
            [start, end] if start <= end => {
                Ok(Span { start: self.end.saturating_add(start as u64), len: (end - start) as u64 })
            }
            _ => Err(Error::input("its header is damaged: a tensor ends before it starts")),
        }
    }
}

fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    let file = input.object()?;
    open_entry(file, &Header::read(file, location.name())?, location)
}

fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let file = input.object()?;
    let header = Header::read(file, None)?;
    for name in names(&header.entries) {
        let opened = open_entry(file, &header, &Location::new(&input.path, name.as_deref()));
        visit(name, opened);
    }
    Ok(())
}

fn open_entry(file: &SharedObject, header: &Header, location: &Location) -> Result<Opened> {
    let name = location.name().unwrap_or_default();
    let Some(entry) = header.entries.get(name).filter(|_| name != METADATA) else {
        return Err(which_array(&location.path, Some(name), &all_names(file)?));
    };
    let layout = || {
        let dtype = DType::all().find(|&dtype| entry["dtype"] == type_name(dtype));
        let dtype = dtype.ok_or_else(|| {
            Error::input(format!("its element type {} is not supported", entry["dtype"]))
        })?;
        let shape = numbers(entry, "shape")?;
        let Span { start, len } = header.span(entry)?;
        if checked_bytes(dtype, &shape)? as u64 != len {
            return Err(Error::input(format!(
                "its header is damaged: {len} bytes do not make the shape {shape:?}"
            )));
        }
        Ok(Layout { offset: start as usize, ..Layout::row_major(dtype, &shape) })
    };
    let layout = layout().map_err(|error| error.within(location))?;
    Contiguous::open(file, layout, false)
}

/// An index's file for each tensor, or only for the one that is `wanted`.
fn weight_map(index: &InputFile, wanted: Option<&str>) -> Result<Map<String, Value>> {
    let index = &**index.object()?;
    let is_wanted = &mut |name: &str| wanted.is_none_or(|wanted| wanted == name);
    json_file::select(index, 0..index.len(), Some("weight_map"), is_wanted)
}

/// The tensor `name` of a model, whose index says that it is in `file`.
fn located(index: &Path, name: &str, file: &Value) -> Result<Location> {
    let file = file.as_str().unwrap_or_default();
    if !Path::new(file).components().all(|part| matches!(part, std::path::Component::Normal(_))) {
        return Err(Error::input(format!(
            "{}:{name} is said to be in '{file}', outside the model's folder",
            index.display()
        )));
    }
    Ok(Location::new(folder_of(index).join(file), Some(name)))
}

fn open_through_index(index: &InputFile, location: &Location) -> Result<Opened> {
    let name = location.name().unwrap_or_default();
    match weight_map(index, Some(name))?.get(name) {
        Some(file) => {
            let location = located(&index.path, name, file)?;
            open(&InputFile::new(&index.folder, &location.path), &location)
        }
        None => Err(which_array(&location.path, Some(name), &names(&weight_map(index, None)?))),
    }
}

fn open_each_through_index(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let mut files = BTreeMap::new();
    for (name, file) in weight_map(input, None)? {
        let opened = located(&input.path, &name, &file).and_then(|location| {
            let known = files.entry(location.path.clone()).or_insert_with(|| {
                let file = input.folder.open(&location.path)?;
                Header::read(&file, None).map(|header| (file, header))
            });
            let (file, header) = known.as_ref().map_err(Error::clone)?;
            open_entry(file, header, &location)
        });
        visit(Some(name), opened);
    }
    Ok(())
}

/// The file to write: the new tensor first, so that it is aligned, then those that are kept.
struct Draft {
    name: String,
    header: Vec<u8>,
    layout: Layout,
    /// Where each tensor that is kept lies in the old file.
    kept: Vec<Span>,
}

fn draft(output: &OutputArray) -> Result<Draft> {
    let OutputArray { location, dtype, shape, options, .. } = output;
    if options.chunks.is_some()
        || options.compression.is_some()
        || (options.order != Order::RowMajor && shape.len() > 1)
    {
        return Err(Error::request(
            "safetensors has no chunks, compression or column-major order; write to .zarr for those",
        ));
    }
    check_type(*dtype, location.name())?;
    let mut old = Header { entries: Map::new(), end: 0 };
    if is_occupied(&location.path)? {
        old = Header::read(output.existing().object()?, None).map_err(|_| {
            Error::new(
                ErrorKind::Exists,
                format!(
                    "{} exists and is not a safetensors file; remove it or choose another output",
                    location.path.display()
                ),
            )
        })?;
    }
    let name = match (location.name(), &names(&old.entries)[..]) {
        (Some(name), _) => name.to_owned(),
        (None, []) => DEFAULT_NAME.into(),
        (None, [Some(only)]) => only.clone(),
        (None, names) => return Err(which_array(&location.path, None, names)),
    };
    if old.entries.remove(&name).is_some() && !options.overwrite && !options.updates {
        return Err(exists_error(&Location::new(&location.path, Some(&name))));
    }
    let mut end = checked_bytes(*dtype, shape)? as u64;
    let mut entries = std::mem::take(&mut old.entries);
    let result =
        json!({ "dtype": type_name(*dtype), "shape": &shape[..], "data_offsets": [0, end] });
    let mut kept = Vec::new();
    for (_, entry) in entries.iter_mut().filter(|(name, _)| *name != METADATA) {
        let span = old.span(entry).map_err(|error| error.within(location.path.display()))?;
        entry["data_offsets"] = json!([end, end.saturating_add(span.len)]);
        end = end.saturating_add(span.len);
        kept.push(span);
    }
    entries.insert(name.clone(), result);
    let header = header_bytes(entries);
    Ok(Draft {
        name,
        layout: Layout { offset: header.len(), ..Layout::row_major(*dtype, shape) },
        header,
        kept,
    })
}

fn prepare(output: &OutputArray) -> Result<Prepared> {
    let Draft { name, header, layout, kept } = draft(output)?;
    let index_bytes = header_charge(json_file::BYTES_PER_BYTE * header.len());
    let copied_bytes = kept.iter().fold(0, |sum: u64, span| sum.saturating_add(span.len));
    Ok(Prepared {
        has_labels: false,
        location: Location::new(&output.location.path, Some(&name)),
        info: ArrayInfo { index_bytes, ..file_info(layout) },
        copied_bytes,
        begin,
        is_spooled: false,
        adopts: false,
    })
}

/// All but the array itself is written anew, also when a run resumes.
fn begin(output: &OutputArray, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let staged = StagedFile::begin(&output.location.path, site)?;
    // Again, now that no other run can change the file.
    let Draft { header, layout, kept, .. } = draft(output)?;
    staged.file().write_at(0, &header)?;
    if !kept.is_empty() {
        let old = output.folder.open(&output.location.path)?;
        let ranges: Vec<Range<u64>> =
            kept.iter().map(|span| span.start..span.start.saturating_add(span.len)).collect();
        ranges.iter().try_for_each(|range| old.require(range.end))?;
        let result_end = header.len() + checked_bytes(output.dtype, &output.shape)?;
        staged.copy_old_ranges(&ranges, result_end as u64)?;
    }
    ContiguousSink::begin(staged, layout, true)
}

/// Writes the header of a new file of `members`, with the metadata of `origin` if that has any.
/// Returns where each goes.
fn lay_out(staged: &StagedFile, members: &[Member], origin: &InputFile) -> Result<Vec<Layout>> {
    let mut entries = Map::new();
    if (FORMAT.recognises)(origin)
        && let Ok(old) = Header::read(origin.object()?, Some(METADATA))
    {
        entries = old.entries;
    }
    let mut layouts: Vec<Layout> =
        members.iter().map(|member| Layout::row_major(member.dtype, &member.shape)).collect();
    // The widest types come first, so that all are aligned with no gaps.
    let mut placed: Vec<_> = members.iter().zip(&mut layouts).collect();
    placed.sort_by_key(|(member, _)| std::cmp::Reverse(member.dtype.size()));
    let mut end = 0;
    for (Member { name, dtype, shape, .. }, layout) in placed {
        check_type(*dtype, Some(name))?;
        layout.offset = end;
        end += checked_bytes(*dtype, shape)?;
        let offsets = [layout.offset, end];
        let entry = json!({ "dtype": type_name(*dtype), "shape": shape, "data_offsets": offsets });
        entries.insert(name.clone(), entry);
    }
    let header = header_bytes(entries);
    layouts.iter_mut().for_each(|layout| layout.offset += header.len());
    staged.file().write_at(0, &header).map(|()| layouts)
}

fn header_bytes(entries: Map<String, Value>) -> Vec<u8> {
    let mut text = Value::Object(entries).to_string().into_bytes();
    let start = LENGTH_BYTES as usize;
    text.resize((start + text.len()).next_multiple_of(ALIGNMENT) - start, b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

fn check_type(dtype: DType, name: Option<&str>) -> Result<()> {
    if dtype == DType::C128 || name == Some(METADATA) {
        return Err(Error::request(message!(
            "safetensors cannot hold {dtype} under that name; choose another ",
            OptionName::Dtype,
            " or name"
        )));
    }
    Ok(())
}
