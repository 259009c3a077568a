//! The table of file formats. An input's format comes from its content, an output's from its
//! extension.

use std::path::Path;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Result};

use crate::destination::{Prepared, Target};
use crate::raw::RawFile;
use crate::{Location, Source, gguf, hdf5, npy, npz, quantized, safetensors, zarr};

/// What a format module provides.
pub struct Format {
    pub name: &'static str,
    pub extensions: &'static [&'static str],
    /// Whether the file looks like this format.
    pub recognises: fn(&RawFile) -> bool,
    /// The names of the file's arrays; one `None` if the format has no names.
    pub names: fn(&Path) -> Result<Vec<Option<String>>>,
    pub open: fn(&Location) -> Result<Opened>,
    /// Checks that an array can be written, and changes nothing.
    pub prepare: fn(&Target) -> Result<Prepared>,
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
}

impl Opened {
    pub fn plain(source: impl Source + 'static) -> Self {
        Self { source: Box::new(source), filters: Vec::new(), stored_share: 1.0, note: None }
    }
}

static FORMATS: [&Format; 7] = [
    &npy::FORMAT,
    &hdf5::FORMAT,
    &zarr::FORMAT,
    &safetensors::FORMAT,
    &npz::FORMAT,
    &gguf::FORMAT,
    &safetensors::INDEX_FORMAT,
];

/// The formats that can be written come first.
const WRITABLE: usize = 4;

impl Format {
    pub fn from_extension(path: &Path) -> Option<&'static Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        FORMATS.iter().copied().find(|format| format.extensions.contains(&extension.as_str()))
    }

    pub fn for_output(path: &Path) -> Result<&'static Self> {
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

/// Opens the array at `location`. Returns it with its full location. If `is_raw`, netCDF's
/// attributes are not applied, and a quantized tensor is its bytes.
pub fn open(location: &Location, is_raw: bool) -> Result<(Box<dyn Source>, Location)> {
    let format = Format::of_input(&location.path)?;
    let mut location = location.clone();
    if location.name.is_none() {
        match &(format.names)(&location.path)?[..] {
            [only] => location.name.clone_from(only),
            names => return Err(which_array(&location.path, None, names)),
        }
    }
    let opened = match is_raw {
        true if format.name == hdf5::FORMAT.name => hdf5::open_raw(&location)?,
        true => (format.open)(&location)?,
        false => quantized::interpret((format.open)(&location)?, &location)?,
    };
    Ok((opened.source, location))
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
    let names = match &location.name {
        Some(name) => vec![Some(name.clone())],
        None => (format.names)(&location.path)?,
    };
    let is_single = names.len() == 1;
    let entry = |name| {
        let location = Location { path: location.path.clone(), name };
        let opened =
            (format.open)(&location).and_then(|opened| quantized::interpret(opened, &location));
        let descriptor = opened
            .as_ref()
            .ok()
            .and_then(|opened| Some(opened.source.quantized()?.descriptor().clone()));
        let (info, filters, stored_share, note) = match opened {
            Ok(opened) => {
                (Ok(opened.source.info().clone()), opened.filters, opened.stored_share, opened.note)
            }
            Err(error) if is_single => return Err(error),
            Err(error) => (Err(error), Vec::new(), 0.0, None),
        };
        Ok(Entry { location, format: format.name, info, descriptor, filters, stored_share, note })
    };
    names.into_iter().map(entry).collect()
}
