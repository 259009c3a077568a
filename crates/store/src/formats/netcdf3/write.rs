//! Adding a variable to a netCDF-3 file, or replacing one. The format has no free space, so the file
//! is laid out anew, and its other variables are copied to their new places.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};

use einstream_tensor::{
    ArrayInfo, DType, Error, ErrorKind, Layout, Message, OptionName, Order, Result, format_shape,
    message,
};

use super::header::{Dimension, Header, Variable, Variant, padded};
use super::{charge, names};
use crate::bytes::{Object, SharedObject, Stream, WorkFile, open_for_writing_error};
use crate::commit::StagedFile;
use crate::formats::cf::{self, Decoding};
use crate::formats::contiguous::{ContiguousSink, file_info};
use crate::formats::dimensions::{Neighbours, Replaced};
use crate::formats::{OutputArray, Prepared, big_endian, exists_error, which_array};
use crate::{Location, Sink, Site};

/// Before CDF-5, no variable but the last is larger than this, nor any one's slab of a record.
const MAX_SLAB_BYTES: usize = u32::MAX as usize - 3;

/// A gap shorter than this is filled, which costs less than seeking over it.
const SHORT_GAP_BYTES: usize = 8 << 10;

/// A file as it is, and as it will be.
struct Rewrite {
    file: SharedObject,
    old: Header,
    new: Header,
    /// The result's position among the variables of `new`. The others have theirs in both.
    result: usize,
    /// The length of the new file.
    len: usize,
}

/// netCDF's rule for names.
fn is_valid_name(name: &str) -> bool {
    name.starts_with(|first: char| {
        first.is_ascii_alphanumeric() || first == '_' || !first.is_ascii()
    }) && !name.contains(|letter: char| letter == '/' || letter.is_ascii_control())
        && !name.ends_with(' ')
}

/// The error for what only netCDF-4 can do.
fn limit_error(output: &OutputArray, limit: impl Into<Message>) -> Error {
    let path = output.location.path.display();
    Error::request(message!(
        "{path} is netCDF-3, which ",
        limit,
        "; write to a new .nc file, which will be netCDF-4"
    ))
}

/// An error unless a file of `variant` can store `output` as `dtype`.
fn check_options(output: &OutputArray, dtype: DType, variant: Variant) -> Result<()> {
    let OutputArray { options, shape, .. } = output;
    if options.chunks.is_some() || options.compression.is_some() {
        return Err(limit_error(output, "has no chunks or compression"));
    }
    if !variant.holds(dtype) {
        return Err(limit_error(
            output,
            message!("cannot hold {dtype} (see ", OptionName::Dtype, ")"),
        ));
    }
    if options.order != Order::RowMajor && shape.len() > 1 {
        return Err(Error::request(
            "netCDF stores arrays in row-major order only; write to an .npy file, or transpose",
        ));
    }
    Ok(())
}

/// The variable `name` for the result, which may replace `old`. Its new dimensions go into `header`.
fn describe(
    header: &mut Header,
    name: &str,
    old: Option<&Variable>,
    output: &OutputArray,
) -> Result<Variable> {
    let length = |dimension: &Dimension| (dimension.name.clone(), header.length(dimension));
    let neighbours = Neighbours {
        lengths: header.dimensions.iter().map(length).collect(),
        variables: header.variables.iter().map(|variable| variable.name.clone()).collect(),
        ..Neighbours::default()
    };
    let axes = old.map(|old| (header.shape(old), header.dimension_names(old)));
    let replaced = axes.as_ref().map(|(shape, dimensions)| Replaced { shape, dimensions });
    let unlimited = header.dimensions.iter().find(|dimension| dimension.length == 0);
    let is_usable = |name: &str, axis: usize| {
        is_valid_name(name)
            && (axis == 0 || unlimited.is_none_or(|unlimited| unlimited.name != name))
    };
    let names = neighbours.name_axes(name, output, replaced, &is_usable)?;

    let mut dimensions = Vec::new();
    for (name, &length) in names.into_iter().zip(&output.shape) {
        let known = header.dimensions.iter().position(|dimension| dimension.name == name);
        dimensions.push(known.unwrap_or(header.dimensions.len()));
        if known.is_none() {
            if length == 0 || (length > i32::MAX as usize && header.variant != Variant::WideData) {
                let shape = format_shape(&output.shape);
                return Err(limit_error(output, format!("cannot hold the shape {shape}")));
            }
            header.dimensions.push(Dimension { name, length });
        }
    }
    let mut attributes = old.map(|old| old.attributes.clone()).unwrap_or_default();
    if let Some(old) = old {
        let stored = old.dtype.unwrap_or(DType::U8);
        let outdated = cf::outdated(stored, output.dtype, &|name| old.attribute(name));
        attributes.retain(|attribute| !outdated.contains(&attribute.name.as_str()));
    }
    Ok(Variable { name: name.into(), dimensions, attributes, dtype: Some(output.dtype), offset: 0 })
}

/// Gives each variable its offset. Returns the length of the file.
fn place_variables(header: &mut Header) -> usize {
    let mut end = header.to_bytes().len();
    let mut records_start = end;
    for in_records in [false, true] {
        records_start = end;
        for at in 0..header.variables.len() {
            if header.is_in_records(&header.variables[at]) == in_records {
                header.variables[at].offset = end;
                end = end.saturating_add(padded(header.slab_bytes(&header.variables[at])));
            }
        }
    }
    header.record_bytes = header.measure_record();
    records_start.saturating_add(header.records.saturating_mul(header.record_bytes))
}

/// Places the variables, with wider offsets if they need them. Returns the length of the file.
fn lay_out(header: &mut Header, output: &OutputArray) -> Result<usize> {
    let last_offset =
        |header: &Header| header.variables.iter().map(|variable| variable.offset).max();
    let mut len = place_variables(header);
    if header.variant == Variant::Classic && last_offset(header) > Some(i32::MAX as usize) {
        header.variant = Variant::WideOffsets;
        len = place_variables(header);
    }
    let last = last_offset(header);
    let is_too_large = |variable: &Variable| {
        header.slab_bytes(variable) > MAX_SLAB_BYTES && Some(variable.offset) != last
    };
    if header.variant != Variant::WideData && header.variables.iter().any(is_too_large) {
        return Err(limit_error(output, "holds over 4 GiB only in its last variable"));
    }
    Ok(len)
}

/// A variable that is copied: as it is, and as it will be.
#[derive(Clone, Copy)]
struct Kept<'a> {
    old: &'a Variable,
    new: &'a Variable,
}

impl Rewrite {
    fn new(output: &OutputArray) -> Result<Self> {
        let OutputArray { location, options, .. } = output;
        let file = output.folder.open(&location.path)?;
        let old = Header::read(&*file)?;
        let name = match (location.name(), &old.variables[..]) {
            (Some(name), _) => name.trim_start_matches('/'),
            (None, []) => "result",
            (None, [only]) => &only.name,
            (None, _) => return Err(which_array(&location.path, None, &names(&old))),
        };
        if !is_valid_name(name) {
            return Err(limit_error(output, format!("has no groups, and no name like '{name}'")));
        }
        let position = old.variables.iter().position(|variable| variable.name == name);
        let replaced = position.map(|at| &old.variables[at]);
        if replaced.is_some() && !options.overwrite && !options.updates {
            return Err(exists_error(location));
        }
        let decoding =
            replaced.and_then(|old| Decoding::of(old.dtype?, &|name| old.attribute(name)));
        if options.updates && decoding.as_ref().is_some_and(Decoding::changes_values) {
            return Err(Error::request(message!(
                "cannot add to {location} in place: ",
                cf::cannot_add()
            )));
        }
        // Booleans that are added to stay bytes, with the attribute that marks them as booleans.
        let booleans = replaced
            .filter(|_| options.updates && decoding.is_some() && output.dtype == DType::Bool);
        let stored_type = if booleans.is_some() { DType::I8 } else { output.dtype };
        check_options(output, stored_type, old.variant)?;

        let mut new = old.clone();
        let variable = match booleans {
            Some(booleans) => booleans.clone(),
            None => describe(&mut new, name, replaced, output)?,
        };
        match position {
            Some(at) => new.variables[at] = variable,
            None => new.variables.push(variable),
        }
        let len = lay_out(&mut new, output)?;
        let result = position.unwrap_or(old.variables.len());
        let rewrite = Self { file, old, new, result, len };
        rewrite.kept().try_for_each(|kept| rewrite.require(kept.old))?;
        Ok(rewrite)
    }

    /// The variables that are copied.
    fn kept(&self) -> impl Iterator<Item = Kept<'_>> {
        let pairs = self.old.variables.iter().zip(&self.new.variables).enumerate();
        pairs.filter(|(at, _)| *at != self.result).map(|(_, (old, new))| Kept { old, new })
    }

    /// An error unless all of a variable is in the old file.
    fn require(&self, variable: &Variable) -> Result<()> {
        let slabs = if self.old.is_in_records(variable) { self.old.records } else { 1 };
        let Some(before) = slabs.checked_sub(1) else { return Ok(()) };
        let last = variable.offset.saturating_add(before.saturating_mul(self.old.record_bytes));
        self.file.require(last.saturating_add(self.old.slab_bytes(variable)) as u64)
    }

    fn layout(&self, output: &OutputArray) -> Result<Layout> {
        self.new.layout(&self.new.variables[self.result], output.dtype)
    }

    fn info(&self, output: &OutputArray) -> Result<ArrayInfo> {
        Ok(ArrayInfo {
            index_bytes: 2 * charge(&self.old),
            ..big_endian::describe(file_info(self.layout(output)?))
        })
    }

    /// Copies the other variables into the empty file `aside`, from its start to its end.
    fn copy_kept(&self, aside: &WorkFile) -> io::Result<()> {
        let mut reader = Stream::buffered(&*self.file, 0);
        let mut writer = BufWriter::new(aside.writer());
        writer.rewind()?;
        let mut read_to = 0;
        let mut written_to = 0;
        let mut copy = |Kept { old, new }: Kept<'_>, record: usize| {
            let from = old.offset + record * self.old.record_bytes;
            let to = new.offset + record * self.new.record_bytes;
            let len = self.old.slab_bytes(old);
            reader.seek_relative(from as i64 - read_to as i64)?;
            match to - written_to {
                gap @ ..SHORT_GAP_BYTES => writer.write_all(&[0; SHORT_GAP_BYTES][..gap])?,
                _ => _ = writer.seek(SeekFrom::Start(to as u64))?,
            }
            read_to = from + len;
            written_to = to + len;
            io::copy(&mut reader.by_ref().take(len as u64), &mut writer).map(drop)
        };
        let (in_records, fixed): (Vec<_>, Vec<_>) =
            self.kept().partition(|kept| self.old.is_in_records(kept.old));
        for kept in fixed {
            copy(kept, 0)?;
        }
        if !in_records.is_empty() {
            for record in 0..self.old.records {
                in_records.iter().try_for_each(|&kept| copy(kept, record))?;
            }
        }
        writer.flush()
    }
}

pub fn prepare(output: &OutputArray) -> Result<Prepared> {
    // Its library takes no lock, and would go on writing to the file that is replaced.
    if output.folder.is_open_for_writing(&output.location.path) {
        return Err(open_for_writing_error(ErrorKind::Output, &output.location.path));
    }
    let rewrite = Rewrite::new(output)?;
    let name = super::full_name(&rewrite.new.variables[rewrite.result]);
    let info = rewrite.info(output)?;
    Ok(Prepared {
        has_labels: false,
        location: Location::new(&output.location.path, name.as_deref()),
        copied_bytes: (rewrite.len as u64).saturating_sub(info.bytes() as u64),
        info,
        begin,
        is_spooled: false,
        adopts: false,
    })
}

fn begin(output: &OutputArray, site: &Site, resumes: bool) -> Result<Box<dyn Sink>> {
    let staged = StagedFile::begin(&output.location.path, site)?;
    // Again, now that no other run can change the file.
    let rewrite = Rewrite::new(output)?;
    let aside = staged.file();
    let header = rewrite.new.to_bytes();
    // The header is written last, so where it is found, the other variables are whole.
    let mut found = vec![0; header.len()];
    if !(resumes && aside.read_at(0, &mut found).is_ok() && found == header) {
        staged.clear()?;
        aside.reserve(rewrite.len as u64)?;
        rewrite.copy_kept(aside).map_err(|cause| staged.copy_error(&cause))?;
        staged.sync()?;
        aside.write_at(0, &header)?;
    }
    ContiguousSink::begin(staged, rewrite.layout(output)?, true).map(big_endian::wrap)
}
