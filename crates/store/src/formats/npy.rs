//! NumPy's `.npy`, versions 1 to 3: a magic string, a Python dict, then the elements.
//!
//! Specification: `numpy.lib.format`. Python 2 wrote extents as `2L`. `ml_dtypes` arrays are saved
//! as anonymous bytes (`V2`), whose type cannot be known.

use std::io::Read;

use einstream_tensor::{
    DType, Error, Layout, OptionName, Order, Result, checked_bytes, format_shape, message,
};

use crate::bytes::Stream;
use crate::commit::StagedFile;
use crate::formats::contiguous::{Contiguous, ContiguousSink, file_info};
use crate::formats::{
    FileStart, Format, InBucket, InputFile, Opened, OutputArray, Prepared, Writer, Writing,
    exists_error,
};
use crate::{Location, Sink, Site};

const MAGIC: &[u8] = b"\x93NUMPY";

/// The major and the minor version follow the magic string.
const VERSION_BYTES: usize = 2;

/// What stands before the dict in version 1, which has its length in two bytes.
const PREFIX_BYTES: usize = MAGIC.len() + VERSION_BYTES + 2;

/// numpy starts the elements at a multiple of this.
const ALIGNMENT: usize = 64;

/// An array this large starts on a page instead, so that tiles do not share pages needlessly.
const LARGE_ARRAY_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;

/// Far above any plain array's header.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub static FORMAT: Format = Format {
    name: "npy",
    extensions: &["npy"],
    recognises: |file| file.has_magic(0, MAGIC),
    names: |_| Ok(vec![None]),
    open,
    open_each: |input, visit| {
        visit(None, open(input, &Location::new(&input.path, None)));
        Ok(())
    },
    writing: Writing::Supported(Writer {
        in_bucket: Some(InBucket::OneObject(encode_header)),
        ..Writer::new(prepare)
    }),
};

fn refuse_name(location: &Location) -> Result<()> {
    let Some(name) = &location.name else { return Ok(()) };
    Err(Error::request(format!(
        "{} is an npy file, whose one array has no name; leave out ':{name}'",
        location.path.display()
    )))
}

fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    refuse_name(location)?;
    let file = input.object()?;
    let header =
        read_header(&mut Stream::buffered(&**file, 0)).map_err(|error| error.within(location))?;
    Contiguous::open(file, header.layout, header.is_big_endian)
}

/// What a header says.
pub struct Header {
    /// Where the elements lie, counted from the magic string.
    pub layout: Layout,
    pub is_big_endian: bool,
}

/// The header that `stream` begins with.
pub fn read_header(stream: &mut impl Read) -> Result<Header> {
    let mut take = |len: usize| {
        let mut bytes = vec![0; len];
        let read = stream.read_exact(&mut bytes).map(|()| bytes);
        read.map_err(|cause| {
            Error::input(format!("the npy header is truncated or damaged: {cause}"))
        })
    };
    // The version decides the width of the dict's length.
    let width = match take(MAGIC.len() + VERSION_BYTES)?.strip_prefix(MAGIC) {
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
    let mut header = parse_header(&String::from_utf8_lossy(&take(len)?))?;
    header.layout.offset = MAGIC.len() + VERSION_BYTES + width + len;
    Ok(header)
}

/// The type that a string such as `<f8` names.
pub fn parse_type(descr: &str) -> Option<DType> {
    let mut code = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    DType::from_numpy(code.next()?, code.as_str().parse().ok()?)
}

/// Reads a dict such as `{'descr': '<f8', 'fortran_order': False, 'shape': (3, 4), }`.
fn parse_header(header: &str) -> Result<Header> {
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
    let layout = Layout::dense(dtype, &shape, &order.axes(shape.len()));
    Ok(Header { layout, is_big_endian: descr.starts_with('>') })
}

fn encode_header(output: &OutputArray) -> Result<FileStart> {
    let OutputArray { dtype, shape, options, .. } = output;
    let kind = dtype.numpy_kind().ok_or_else(|| {
        Error::request(message!(
            "npy cannot hold {dtype}; choose another ",
            OptionName::Dtype,
            " or format"
        ))
    })?;
    // An array that is added to keeps its order.
    let old = options.updates.then(|| open(&output.existing(), &output.location)).transpose()?;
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
    let is_large = checked_bytes(*dtype, shape)? >= LARGE_ARRAY_BYTES;
    let alignment = if is_large { PAGE_BYTES } else { ALIGNMENT };
    // Spaces pad the dict, and a newline ends it.
    let offset = (PREFIX_BYTES + dict.len() + 1).next_multiple_of(alignment);
    let len = offset - PREFIX_BYTES;
    let padded = format!("{dict:0$}\n", len - 1);
    let header = [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat();
    let layout = Layout { offset, ..Layout::dense(*dtype, shape, &order.axes(shape.len())) };
    Ok(FileStart { header, layout })
}

fn prepare(output: &OutputArray) -> Result<Prepared> {
    refuse_name(&output.location)?;
    if output.options.chunks.is_some() || output.options.compression.is_some() {
        return Err(Error::request(
            "npy has no chunks or compression; write to .h5 or .zarr for those",
        ));
    }
    if output.is_occupied()? && !output.options.overwrite && !output.options.updates {
        return Err(exists_error(&output.location));
    }
    Ok(Prepared {
        has_labels: false,
        location: output.location.clone(),
        info: file_info(encode_header(output)?.layout),
        copied_bytes: 0,
        begin,
        is_spooled: false,
        adopts: false,
    })
}

fn begin(output: &OutputArray, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let staged = StagedFile::begin(&output.location.path, site)?;
    // Again, now that no other run can make the file.
    prepare(output)?;
    let FileStart { header, layout } = encode_header(output)?;
    staged.file().write_at(0, &header)?;
    ContiguousSink::begin(staged, layout, true)
}
