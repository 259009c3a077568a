//! NumPy's `.npy`, versions 1 to 3: a magic string, a Python dict, then the elements.
//!
//! Specification: `numpy.lib.format`. Python 2 wrote extents as `2L`. `ml_dtypes` arrays are saved
//! as anonymous bytes (`V2`), whose type cannot be known.

use std::io::Read;

use einstream_tensor::{DType, Error, Layout, Order, Result, checked_bytes, format_shape};

use crate::destination::{Prepared, Target, exists_error};
use crate::format::{Format, Opened};
use crate::raw::RawFile;
use crate::staging::{Staging, is_occupied};
use crate::strided::{Contiguous, ContiguousSink, file_info};
use crate::{Location, Sink, Site};

const MAGIC: &[u8] = b"\x93NUMPY";

/// Far above any plain array's header.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub static FORMAT: Format = Format {
    name: "npy",
    extensions: &["npy"],
    recognises: |file| file.has_magic(0, MAGIC),
    names: |_| Ok(vec![None]),
    open,
    open_each: |path, visit| {
        visit(None, open(&path.into()));
        Ok(())
    },
    prepare,
};

fn refuse_name(location: &Location) -> Result<()> {
    let Some(name) = &location.name else { return Ok(()) };
    Err(Error::request(format!(
        "{} is an npy file, whose one array has no name; leave out ':{name}'",
        location.path.display()
    )))
}

fn open(location: &Location) -> Result<Opened> {
    refuse_name(location)?;
    let file = RawFile::open(&location.path)?;
    let (layout, is_big_endian) =
        read_header(&mut file.file()).map_err(|error| error.within(location))?;
    Ok(Opened::in_file(Contiguous::new(file.clone(), layout, is_big_endian)?, &file))
}

/// The layout of the array that `stream` begins, and whether its numbers are big-endian.
pub fn read_header(stream: &mut impl Read) -> Result<(Layout, bool)> {
    let mut take = |len: usize| {
        let mut bytes = vec![0; len];
        let read = stream.read_exact(&mut bytes).map(|()| bytes);
        read.map_err(|cause| {
            Error::input(format!("the npy header is truncated or damaged: {cause}"))
        })
    };
    let width = match take(MAGIC.len() + 2)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => return Err(Error::input("it is not npy of version 1, 2 or 3")),
    };
    let len = einstream_tensor::little_endian(&take(width)?) as usize;
    if len > MAX_HEADER_BYTES {
        return Err(Error::input(format!(
            "the header claims {len} bytes; the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let (layout, is_big_endian) = parse_header(&String::from_utf8_lossy(&take(len)?))?;
    Ok((Layout { offset: MAGIC.len() + 2 + width + len, ..layout }, is_big_endian))
}

/// The type that a string such as `<f8` names.
pub fn parse_type(descr: &str) -> Option<DType> {
    let mut code = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    DType::from_numpy(code.next()?, code.as_str().parse().ok()?)
}

/// The layout, and whether the numbers are big-endian.
fn parse_header(header: &str) -> Result<(Layout, bool)> {
    let header = header.replace('"', "'");
    let damaged =
        |key: &str| Error::input(format!("the npy header is damaged: it has no valid '{key}'"));
    let value = |key: &str| {
        let (_, rest) = header.split_once(&format!("'{key}'"))?;
        Some(rest.trim_start().strip_prefix(':')?.trim_start())
    };
    let enclosed = |key, open, close| Some(value(key)?.strip_prefix(open)?.split_once(close)?.0);

    if value("descr").is_some_and(|descr| descr.starts_with('[')) {
        return Err(Error::input("its elements are records, not numbers; save one field instead"));
    }
    let descr = enclosed("descr", '\'', '\'').ok_or_else(|| damaged("descr"))?;
    let dtype = parse_type(descr).ok_or_else(|| {
        Error::input(format!(
            "its element type '{}' is not a number type that einstream reads",
            descr.escape_debug()
        ))
    })?;
    let order = match value("fortran_order") {
        Some(flag) if flag.starts_with("True") => Order::ColumnMajor,
        Some(flag) if flag.starts_with("False") => Order::RowMajor,
        _ => return Err(damaged("fortran_order")),
    };
    let extents =
        enclosed("shape", '(', ')').ok_or_else(|| damaged("shape"))?.split_terminator(',');
    let extents = extents.map(str::trim).filter(|extent| !extent.is_empty());
    let shape: Vec<usize> = extents
        .map(|n| n.trim_end_matches('L').parse().map_err(|_| damaged("shape")))
        .collect::<Result<_>>()?;
    checked_bytes(dtype, &shape)?;
    Ok((Layout::dense(dtype, &shape, &order.axes(shape.len())), descr.starts_with('>')))
}

/// The bytes before the data, and the data's layout.
fn header(target: &Target) -> Result<(Vec<u8>, Layout)> {
    let Target { dtype, shape, options, .. } = target;
    let kind = dtype.numpy_kind().ok_or_else(|| {
        Error::request(format!("npy cannot hold {dtype}; choose another --dtype or format"))
    })?;
    // An array that is added to keeps its order.
    let old = options.updates.then(|| open(&target.location)).transpose()?;
    let order = match old.as_ref().and_then(|old| old.source.info().layout.as_ref()) {
        Some(layout) if layout.strides.first() < layout.strides.last() => Order::ColumnMajor,
        Some(_) => Order::RowMajor,
        None => options.order,
    };
    let fortran = if order == Order::ColumnMajor { "True" } else { "False" };
    let endian = if dtype.size() == 1 { '|' } else { '<' };
    let dict = format!(
        "{{'descr': '{endian}{kind}{}', 'fortran_order': {fortran}, 'shape': {}, }}",
        dtype.size(),
        format_shape(shape)
    );
    // A large array starts on a page, so that tiles do not share pages needlessly.
    let alignment = if checked_bytes(*dtype, shape)? >= 1 << 20 { 4096 } else { 64 };
    let offset = (dict.len() + 11).next_multiple_of(alignment);
    let len = offset - 10;
    let bytes =
        [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), format!("{dict:0$}\n", len - 1).as_bytes()]
            .concat();
    Ok((bytes, Layout { offset, ..Layout::dense(*dtype, shape, &order.axes(shape.len())) }))
}

fn prepare(target: &Target) -> Result<Prepared> {
    refuse_name(&target.location)?;
    if target.options.chunks.is_some() || target.options.compression.is_some() {
        return Err(Error::request(
            "npy has no chunks or compression; write to .h5 or .zarr for those",
        ));
    }
    if is_occupied(&target.location.path)? && !target.options.overwrite && !target.options.updates {
        return Err(exists_error(&target.location));
    }
    Ok(Prepared {
        location: target.location.clone(),
        info: file_info(header(target)?.1),
        copied_bytes: 0,
        begin,
        is_spooled: false,
        adopts: false,
    })
}

fn begin(target: &Target, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let staging = Staging::begin(&target.location.path, site)?;
    // Again, now that no other run can make the file.
    prepare(target)?;
    let (header, layout) = header(target)?;
    staging.file().write_at(0, &header)?;
    ContiguousSink::begin(staging, layout, true)
}
