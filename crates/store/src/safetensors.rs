//! safetensors: the length of a JSON header, the header, then each tensor's bytes with no gaps.
//!
//! Specification: the README of `huggingface/safetensors`. A model in several files has an index,
//! `*.safetensors.index.json`, whose `weight_map` gives each tensor's file.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use einstream_tensor::{ArrayInfo, DType, Error, ErrorKind, Layout, Order, Result, checked_bytes};
use serde_json::{Map, Value, json};

use crate::destination::{Prepared, Target, exists_error};
use crate::format::{Format, Opened, Visitor, header_charge, which_array};
use crate::json::{self as json_file, numbers};
use crate::raw::RawFile;
use crate::staging::{Staging, is_occupied};
use crate::strided::{Contiguous, ContiguousSink, file_info};
use crate::{Location, Member, Sink, Site, folder_of};

const METADATA: &str = "__metadata__";

/// The name of an array for which none was given.
const DEFAULT_NAME: &str = "result";

pub static FORMAT: Format = Format {
    name: "safetensors",
    extensions: &["safetensors"],
    // No header is so long that the upper half of its length is not zero.
    recognises: |file| file.has_magic(4, b"\0\0\0\0{"),
    names: |path| all_names(&RawFile::open(path)?),
    open,
    open_each,
    prepare,
};

pub static INDEX_FORMAT: Format = Format {
    name: "safetensors index",
    extensions: &[],
    recognises: |file| file.has_magic(0, b"{") && weight_map(file, Some("")).is_ok(),
    names: |path| Ok(names(&weight_map(&RawFile::open(path)?, None)?)),
    open: open_through_index,
    open_each: open_each_through_index,
    prepare,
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

struct Header {
    entries: Map<String, Value>,
    /// Where the tensors' bytes begin.
    end: u64,
}

/// The length of a file's JSON.
fn header_len(file: &RawFile) -> Result<u64> {
    Ok(einstream_tensor::little_endian(&file.read_vec(0, 8)?))
}

fn all_names(file: &RawFile) -> Result<Vec<Option<String>>> {
    let mut names = Vec::new();
    json_file::select(file, 8..header_len(file)?.saturating_add(8), None, &mut |name| {
        names.extend((name != METADATA).then(|| Some(name.to_owned())));
        false
    })?;
    names.sort();
    names.dedup();
    Ok(names)
}

impl Header {
    /// The header, or only the entry that is `wanted`, which takes no memory for the others.
    fn read(file: &RawFile, wanted: Option<&str>) -> Result<Self> {
        let end = header_len(file)?.saturating_add(8);
        let is_wanted = &mut |name: &str| wanted.is_none_or(|wanted| wanted == name);
        Ok(Self { entries: json_file::select(file, 8..end, None, is_wanted)?, end })
    }

    /// Where a tensor's bytes start in the file, and how many there are.
    fn span(&self, entry: &Value) -> Result<(u64, u64)> {
        match numbers(entry, "data_offsets")?[..] {
            [start, end] if start <= end => {
                Ok((self.end.saturating_add(start as u64), (end - start) as u64))
            }
            _ => Err(Error::input("its header is damaged: a tensor ends before it starts")),
        }
    }
}

fn open(location: &Location) -> Result<Opened> {
    let file = RawFile::open(&location.path)?;
    open_entry(&file, &Header::read(&file, location.name())?, location)
}

fn open_each(path: &Path, visit: Visitor<'_>) -> Result<()> {
    let file = RawFile::open(path)?;
    let header = Header::read(&file, None)?;
    for name in names(&header.entries) {
        let opened = open_entry(&file, &header, &Location::new(path, name.as_deref()));
        visit(name, opened);
    }
    Ok(())
}

fn open_entry(file: &RawFile, header: &Header, location: &Location) -> Result<Opened> {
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
        let (offset, len) = header.span(entry)?;
        if checked_bytes(dtype, &shape)? as u64 != len {
            return Err(Error::input(format!(
                "its header is damaged: {len} bytes do not make the shape {shape:?}"
            )));
        }
        Ok(Layout { offset: offset as usize, ..Layout::row_major(dtype, &shape) })
    };
    let layout = layout().map_err(|error| error.within(location))?;
    Ok(Opened::in_file(Contiguous::new(file.clone(), layout, false)?, file))
}

/// An index's file for each tensor, or only for the one that is `wanted`.
fn weight_map(index: &RawFile, wanted: Option<&str>) -> Result<Map<String, Value>> {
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

fn open_through_index(location: &Location) -> Result<Opened> {
    let index = RawFile::open(&location.path)?;
    let name = location.name().unwrap_or_default();
    match weight_map(&index, Some(name))?.get(name) {
        Some(file) => open(&located(&location.path, name, file)?),
        None => Err(which_array(&location.path, Some(name), &names(&weight_map(&index, None)?))),
    }
}

fn open_each_through_index(path: &Path, visit: Visitor<'_>) -> Result<()> {
    let mut files = BTreeMap::new();
    for (name, file) in weight_map(&RawFile::open(path)?, None)? {
        let opened = located(path, &name, &file).and_then(|location| {
            let known = files.entry(location.path.clone()).or_insert_with(|| {
                let file = RawFile::open(&location.path)?;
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
    /// The start and length in the old file of each tensor that is kept.
    kept: Vec<(u64, u64)>,
}

fn draft(target: &Target) -> Result<Draft> {
    let Target { location, dtype, shape, options, .. } = target;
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
        old = Header::read(&RawFile::open(&location.path)?, None).map_err(|_| {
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
    let (own, mut kept) = (
        json!({ "dtype": type_name(*dtype), "shape": &shape[..], "data_offsets": [0, end] }),
        Vec::new(),
    );
    for (_, entry) in entries.iter_mut().filter(|(name, _)| *name != METADATA) {
        let (start, len) =
            old.span(entry).map_err(|error| error.within(location.path.display()))?;
        entry["data_offsets"] = json!([end, end.saturating_add(len)]);
        end = end.saturating_add(len);
        kept.push((start, len));
    }
    entries.insert(name.clone(), own);
    let header = header_bytes(entries);
    Ok(Draft {
        name,
        layout: Layout { offset: header.len(), ..Layout::row_major(*dtype, shape) },
        header,
        kept,
    })
}

fn prepare(target: &Target) -> Result<Prepared> {
    let Draft { name, header, layout, kept } = draft(target)?;
    let index_bytes = header_charge(json_file::BYTES_PER_BYTE * header.len());
    let copied_bytes = kept.iter().fold(0, |sum: u64, span| sum.saturating_add(span.1));
    Ok(Prepared {
        location: Location::new(&target.location.path, Some(&name)),
        info: ArrayInfo { index_bytes, ..file_info(layout) },
        copied_bytes,
        begin,
        is_spooled: false,
        adopts: false,
    })
}

/// All but the array itself is written anew, also when a run resumes.
fn begin(target: &Target, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let (path, staging) = (&target.location.path, Staging::begin(&target.location.path, site)?);
    // Again, now that no other run can change the file.
    let Draft { header, layout, kept, .. } = draft(target)?;
    staging.file().write_at(0, &header)?;
    if !kept.is_empty() {
        let (old, mut new) = (RawFile::open(path)?, staging.file().file());
        let failed = |cause| Error::io(ErrorKind::Output, "make a working copy of", path, &cause);
        new.seek(SeekFrom::Start(
            (header.len() + checked_bytes(target.dtype, &target.shape)?) as u64,
        ))
        .map_err(failed)?;
        for (start, len) in kept {
            old.require(start.saturating_add(len))?;
            old.file()
                .seek(SeekFrom::Start(start))
                .and_then(|_| io::copy(&mut old.file().take(len), &mut new))
                .map_err(failed)?;
        }
    }
    ContiguousSink::begin(staging, layout, true)
}

/// Writes the header of a new file of `members`, with the metadata of `origin` if that has any.
/// Returns where each goes.
pub fn lay_out(staging: &Staging, members: &[Member], origin: &Path) -> Result<Vec<Layout>> {
    let old = RawFile::open(origin)
        .ok()
        .filter(FORMAT.recognises)
        .and_then(|file| Header::read(&file, Some(METADATA)).ok());
    let mut entries: Map<String, Value> =
        old.and_then(|mut old| old.entries.remove_entry(METADATA)).into_iter().collect();
    let mut layouts: Vec<Layout> =
        members.iter().map(|member| Layout::row_major(member.dtype, &member.shape)).collect();
    // The widest types come first, so that all are aligned with no gaps.
    let (mut placed, mut end): (Vec<_>, _) = (members.iter().zip(&mut layouts).collect(), 0);
    placed.sort_by_key(|(member, _)| std::cmp::Reverse(member.dtype.size()));
    for (Member { name, dtype, shape }, layout) in placed {
        check_type(*dtype, Some(name))?;
        (layout.offset, end) = (end, end + checked_bytes(*dtype, shape)?);
        entries.insert(name.clone(), json!({ "dtype": type_name(*dtype), "shape": shape, "data_offsets": [layout.offset, end] }));
    }
    let header = header_bytes(entries);
    layouts.iter_mut().for_each(|layout| layout.offset += header.len());
    staging.file().write_at(0, &header).map(|()| layouts)
}

fn header_bytes(entries: Map<String, Value>) -> Vec<u8> {
    let mut text = Value::Object(entries).to_string().into_bytes();
    text.resize((text.len() + 8).next_multiple_of(64) - 8, b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

fn check_type(dtype: DType, name: Option<&str>) -> Result<()> {
    if dtype == DType::C128 || name == Some(METADATA) {
        return Err(Error::request(format!(
            "safetensors cannot hold {dtype} under that name; choose another --dtype or name"
        )));
    }
    Ok(())
}
