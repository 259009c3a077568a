//! Opening and listing the arrays in a file of any format.

use einstream_tensor::{ArrayInfo, Result};

use crate::bytes::{Refusals, SharedFolder, inquire};
use crate::formats::{Format, InputFile, Opened, which_array};
use crate::linked::Linked;
use crate::{Location, Origin, Source};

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
    open_in(&location.folder()?, location, is_raw)
}

/// [`open`], for a location in `folder`.
pub fn open_in(folder: &SharedFolder, location: &Location, is_raw: bool) -> Result<Input> {
    let mut input =
        with_format(folder, location, |file, format| open_as(format, file, location, is_raw))?;
    if let Some(bucket) = folder.bucket() {
        input.source = Box::new(Linked::new(input.source, bucket.link()));
    }
    Ok(input)
}

/// Has `read` read the metadata of the file at `location`, whose format it is given.
fn with_format<T>(
    folder: &SharedFolder,
    location: &Location,
    read: impl FnOnce(&InputFile, &Format) -> Result<T>,
) -> Result<T> {
    inquire(&**folder, Refusals::Explain, || {
        if let Some(bucket) = folder.bucket() {
            bucket.look_ahead(&Format::first_files(location), &[]);
        }
        let file = InputFile::new(folder, &location.path);
        read(&file, Format::of_input(&file)?)
    })
}

fn open_as(format: &Format, file: &InputFile, location: &Location, is_raw: bool) -> Result<Input> {
    let mut location = location.clone();
    if location.name.is_none() {
        match &(format.names)(file)?[..] {
            [only] => location.name.clone_from(only),
            names => return Err(which_array(&location.path, None, names)),
        }
    }
    let mut opened = (format.open)(file, &location)?;
    // What decodes the stored numbers reads them in larger boxes if they are on a server.
    if let Some(bucket) = file.folder.bucket() {
        opened.source = Box::new(Linked::new(opened.source, bucket.link()));
    }
    let Opened { source, dimensions, origins, is_indirect, header_bytes, .. } =
        if is_raw { opened } else { opened.interpreted(&location)? };
    let dimensions =
        if dimensions.len() == source.info().shape.len() { dimensions } else { vec![] };
    Ok(Input { source, location, dimensions, origins, is_indirect, header_bytes })
}

/// The names of a file's arrays; one `None` if its format has no names.
pub fn names(location: &Location) -> Result<Vec<Option<String>>> {
    with_format(&location.folder()?, location, |file, format| (format.names)(file))
}

/// Whether the file at `location` is in GGUF, by its content.
pub fn is_gguf(location: &Location) -> bool {
    let is_gguf =
        |folder| (Format::of_blocks().recognises)(&InputFile::new(&folder, &location.path));
    location.folder().is_ok_and(is_gguf)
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
    list_in(&location.folder()?, location)
}

/// [`list`], for a location in `folder`.
pub fn list_in(folder: &SharedFolder, location: &Location) -> Result<Vec<Entry>> {
    with_format(folder, location, |file, format| list_as(format, file, location))
}

fn list_as(format: &Format, file: &InputFile, location: &Location) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut add = |name: Option<String>, opened| {
        entries.push(Entry::new(location.at(&location.path, name.as_deref()), format, opened));
    };
    match &location.name {
        Some(_) => add(location.name.clone(), (format.open)(file, location)),
        None => (format.open_each)(file, &mut add)?,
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
