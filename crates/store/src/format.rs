//! The table of file formats. An input's format comes from its content, an output's from its
//! extension.

use std::path::Path;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Result};

use crate::cf::{self, Decoding};
use crate::destination::{Prepared, Target};
use crate::raw::RawFile;
use crate::{
    Location, Origin, Source, foreign, gguf, hdf5, netcdf3, npy, npz, quantized, safetensors, zarr,
};

/// What a format module provides.
pub struct Format {
    pub name: &'static str,
    pub extensions: &'static [&'static str],
    /// Whether the file looks like this format.
    pub recognises: fn(&RawFile) -> bool,
    /// The names of the file's arrays; one `None` if the format has no names.
    pub names: fn(&Path) -> Result<Vec<Option<String>>>,
    pub open: fn(&Location) -> Result<Opened>,
    /// Opens each of the file's arrays, and reads what they share only once.
    pub open_each: fn(&Path, Visitor<'_>) -> Result<()>,
    /// Checks that an array can be written, and changes nothing.
    pub prepare: fn(&Target) -> Result<Prepared>,
}

/// Hears of each array of a file: its name, and the array or why it cannot be read.
pub type Visitor<'a> = &'a mut dyn FnMut(Option<String>, Result<Opened>);

/// What a command may take beside its budget leaves room for this much of a file's header.
const FREE_HEADER_BYTES: usize = 4 << 20;

/// The part of the budget that is set aside for a header which takes `bytes` in memory.
pub fn header_charge(bytes: usize) -> usize {
    bytes.saturating_sub(FREE_HEADER_BYTES)
}

/// An array, and what `info` says of it besides.
pub struct Opened {
    pub source: Box<dyn Source>,
    /// The names of the filters that its chunks went through.
    pub filters: Vec<String>,
    /// The share of its chunks that are in the file.
    pub stored_share: f64,
    /// What a user should know about how it is read.
    pub note: Option<&'static str>,
    /// What its stored numbers stand for, if not for themselves.
    pub decoding: Option<Decoding>,
    /// The name of each axis, if the file gives any.
    pub dimensions: Vec<Option<String>>,
    pub origins: Vec<Origin>,
    /// Whether its values are those of arrays with other names, as through a link.
    pub is_indirect: bool,
    /// The [charge](header_charge) for what was read to find it.
    pub header_bytes: usize,
}

impl Opened {
    /// An array that has no file of its own.
    pub fn new(source: Box<dyn Source>) -> Self {
        Self {
            source,
            filters: Vec::new(),
            stored_share: 1.0,
            note: None,
            decoding: None,
            dimensions: Vec::new(),
            origins: Vec::new(),
            is_indirect: false,
            header_bytes: 0,
        }
    }

    /// An array whose values come from `file`.
    pub fn in_file(source: impl Source + 'static, file: &RawFile) -> Self {
        Self { origins: file.origin().into_iter().collect(), ..Self::new(Box::new(source)) }
    }

    /// The array as its writer meant it: unpacked, masked or dequantized.
    fn interpreted(mut self, location: &Location) -> Result<Self> {
        match self.decoding.take() {
            Some(decoding) => {
                Ok(Self { source: decoding.apply(self.source), note: Some(cf::NOTE), ..self })
            }
            None => quantized::interpret(self, location),
        }
    }
}

static FORMATS: [&Format; 8] = [
    &npy::FORMAT,
    &hdf5::FORMAT,
    &zarr::FORMAT,
    &safetensors::FORMAT,
    &netcdf3::FORMAT,
    &npz::FORMAT,
    &gguf::FORMAT,
    &safetensors::INDEX_FORMAT,
];

/// The formats that can be written come first.
const WRITABLE: usize = 5;

impl Format {
    pub fn from_extension(path: &Path) -> Option<&'static Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        FORMATS.iter().copied().find(|format| format.extensions.contains(&extension.as_str()))
    }

    pub fn for_output(path: &Path) -> Result<&'static Self> {
        // The two kinds of netCDF share their extensions, and a new file is of the newer kind.
        if netcdf3::has_netcdf_extension(path) {
            let is_classic =
                RawFile::open(path).is_ok_and(|file| (netcdf3::FORMAT.recognises)(&file));
            return Ok(if is_classic { &netcdf3::FORMAT } else { &hdf5::FORMAT });
        }
        Self::from_extension(path).ok_or_else(|| {
            let known: Vec<_> = FORMATS[..WRITABLE]
                .iter()
                .map(|format| format!(".{}", format.extensions[0]))
                .collect();
            let path = path.display();
            Error::request(format!(
                "cannot tell which format to write {path} in; end its name in {}",
                known.join(" or ")
            ))
        })
    }

    fn of_input(path: &Path) -> Result<&'static Self> {
        if zarr::is_store(path) {
            return Ok(&zarr::FORMAT);
        }
        let file = RawFile::open(path)?;
        FORMATS.iter().copied().find(|format| (format.recognises)(&file)).ok_or_else(|| {
            if let Some(error) = foreign::recognise(&file) {
                return error;
            }
            let known: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
            let what = if file.len() == 0 { "is empty, and so" } else { "is" };
            Error::input(format!(
                "{} {what} not in a format that einstream reads ({})",
                path.display(),
                known.join(", ")
            ))
        })
    }
}

/// The error for a file whose structure cannot be followed.
pub fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::input(format!("{} is damaged, truncated or not supported: {why}", path.display()))
}

/// An error that lists a file's arrays, for one that was not found or not named.
pub fn which_array(path: &Path, missing: Option<&str>, names: &[Option<String>]) -> Error {
    const SHOWN: usize = 20;
    let mut list: Vec<String> = names.iter().flatten().take(SHOWN).cloned().collect();
    if names.len() > SHOWN {
        list.push(format!("and {} more", names.len() - SHOWN));
    }
    let (path, holds) =
        (path.display(), if list.is_empty() { "no arrays".into() } else { list.join(", ") });
    match (missing, list.first()) {
        (Some(name), _) => Error::new(
            ErrorKind::NotFound,
            format!("{path} has no array '{name}'; it holds {holds}"),
        ),
        (None, Some(first)) => {
            Error::request(format!("{path} holds {holds}; name one, as in {path}:{first}"))
        }
        (None, None) => Error::input(format!("{path} holds no arrays")),
    }
}

/// An array in a file, open to be read.
pub struct Input {
    /// Its elements.
    pub source: Box<dyn Source>,
    /// Where it is, with its name filled in.
    pub location: Location,
    /// The name of each axis, if the file gives any.
    pub dimensions: Vec<Option<String>>,
    /// The files that its values come from.
    pub origins: Vec<Origin>,
    /// Whether its values are those of arrays with other names, as through a link.
    pub is_indirect: bool,
    /// The part of the budget that is set aside for the file's header.
    pub header_bytes: usize,
}

/// Opens the array at `location`. If `is_raw`, it is its stored numbers: packing and masks are not
/// applied, and a quantized tensor is its bytes.
pub fn open(location: &Location, is_raw: bool) -> Result<Input> {
    let format = Format::of_input(&location.path)?;
    let mut location = location.clone();
    if location.name.is_none() {
        match &(format.names)(&location.path)?[..] {
            [only] => location.name.clone_from(only),
            names => return Err(which_array(&location.path, None, names)),
        }
    }
    let opened = (format.open)(&location)?;
    let Opened { source, dimensions, origins, is_indirect, header_bytes, .. } =
        if is_raw { opened } else { opened.interpreted(&location)? };
    let dimensions =
        if dimensions.len() == source.info().shape.len() { dimensions } else { vec![] };
    Ok(Input { source, location, dimensions, origins, is_indirect, header_bytes })
}

/// The names of a file's arrays; one `None` if its format has no names.
pub fn names(path: &Path) -> Result<Vec<Option<String>>> {
    (Format::of_input(path)?.names)(path)
}

/// One array of a file.
pub struct Entry {
    /// Where it is.
    pub location: Location,
    /// The name of the file's format.
    pub format: &'static str,
    /// Its type, shape and storage, or why it cannot be read.
    pub info: Result<ArrayInfo>,
    /// How it is quantized, if it is.
    pub descriptor: Option<einstream_quant::Descriptor>,
    /// The filters that its chunks went through.
    pub filters: Vec<String>,
    /// The share of its chunks that are in the file.
    pub stored_share: f64,
    /// What a user should know about how it is read.
    pub note: Option<&'static str>,
}

/// The array at `location`, or all the arrays of its file if it names none. Reads no data.
pub fn list(location: &Location) -> Result<Vec<Entry>> {
    let format = Format::of_input(&location.path)?;
    let mut entries = Vec::new();
    let mut add = |name, opened| {
        let location = Location { path: location.path.clone(), name };
        entries.push(Entry::new(location, format, opened));
    };
    match &location.name {
        Some(_) => add(location.name.clone(), (format.open)(location)),
        None => (format.open_each)(&location.path, &mut add)?,
    }
    match &entries[..] {
        [Entry { info: Err(error), .. }] => Err(error.clone()),
        _ => Ok(entries),
    }
}

impl Entry {
    fn new(location: Location, format: &Format, opened: Result<Opened>) -> Self {
        match opened.and_then(|opened| opened.interpreted(&location)) {
            Ok(opened) => Self {
                location,
                format: format.name,
                info: Ok(opened.source.info().clone()),
                descriptor: opened.source.quantized().map(|coded| coded.descriptor().clone()),
                filters: opened.filters,
                stored_share: opened.stored_share,
                note: opened.note,
            },
            Err(error) => Self {
                location,
                format: format.name,
                info: Err(error),
                descriptor: None,
                filters: Vec::new(),
                stored_share: 0.0,
                note: None,
            },
        }
    }
}
