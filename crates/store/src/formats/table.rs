//! The table of file formats. An input's format comes from its content, an output's from its
//! extension.
//!
//! All that differs between formats is a field of a row. No code outside a format's own module asks
//! which row it has.

use std::path::{Path, PathBuf};

use einstream_tensor::{ArrayInfo, Dims, Error, Layout, Result};

use super::{
    InputFile, Member, Opened, OutputArray, Prepared, Visitor, foreign, gguf, hdf5, netcdf3, npy,
    npz, safetensors, zarr,
};
use crate::bytes::{Folder, SharedFolder};
use crate::commit::{StagedFile, Upkeep};
use crate::{Location, Site};

/// The order counts. An input is of the first format that recognises it, and a new file is of the first
/// that has its extension.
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

/// A row of the table: what a format module provides.
pub struct Format {
    /// What messages and `info` call it.
    pub name: &'static str,
    /// In lower case, the usual one first.
    pub extensions: &'static [&'static str],
    /// Whether a file, or a folder, looks like this format.
    pub recognises: fn(&InputFile) -> bool,
    /// The names of the file's arrays; one `None` if the format has no names.
    pub names: fn(&InputFile) -> Result<Vec<Option<String>>>,
    /// Opens the array at a location in the file. Reads no data.
    pub open: fn(&InputFile, &Location) -> Result<Opened>,
    /// Opens each of the file's arrays, and reads what they share only once.
    pub open_each: fn(&InputFile, Visitor<'_>) -> Result<()>,
    pub writing: Writing,
}

/// Whether a format is written.
pub enum Writing {
    Supported(Writer),
    /// It is only read. This is the error's text.
    Refused(&'static str),
    /// It is written only as a whole file of many arrays. The text is the error's for a single one.
    ArchivesOnly(&'static str, Archiver),
}

/// How a format is written.
pub struct Writer {
    /// Checks that an array can be written, and changes nothing.
    pub prepare: fn(&OutputArray) -> Result<Prepared>,
    /// For a format whose arrays are replaced one at a time: the site of the array at a location. With
    /// `None`, a result replaces its whole file.
    pub site_of_array: Option<SiteOfArray>,
    /// How a new file of many arrays is begun at a path, if it can be.
    pub archiver: fn(&Path) -> Option<Archiver>,
    /// What writing an array in whole chunks of a shape is like, if its needs can stand for those of any
    /// format. A plan that has no output yet goes by this.
    pub describe_chunked: Option<DescribeChunked>,
    /// Whether the shards of a job can leave their parts in it: each array is a folder of its own, whose
    /// chunks a sink can [adopt](crate::Sink::adopt).
    pub holds_parts: bool,
    /// Whether it can gather chunks into shards.
    pub has_shards: bool,
    /// How it is written in a bucket, if it can be.
    pub in_bucket: Option<InBucket>,
}

/// How a format is written where nothing can be renamed, or written at an offset.
#[derive(Clone, Copy)]
pub enum InBucket {
    /// As many objects, by the format's own sink.
    Objects(Upkeep),
    /// As one object, which is this start and then the elements.
    OneObject(fn(&OutputArray) -> Result<FileStart>),
}

/// What stands in a file before the elements of its one array.
pub struct FileStart {
    pub header: Vec<u8>,
    /// Where the elements lie, which is right after it.
    pub layout: Layout,
}

type SiteOfArray = fn(&dyn Folder, &Location) -> Result<Site>;
type DescribeChunked = fn(&OutputArray, Dims<usize>) -> Result<ArrayInfo>;

/// How a new file of many arrays is written.
#[derive(Clone, Copy)]
pub enum Archiver {
    /// As one file, whose metadata comes first.
    File {
        /// Writes the metadata for some members, with any notes that it can keep from the file that they
        /// come from. Returns where each member goes.
        lay_out: fn(&StagedFile, &[Member], &InputFile) -> Result<Vec<Layout>>,
    },
    /// As a folder, to which the arrays are written one by one.
    Folder {
        /// Whether the folder at a path is one of this format, and so may be replaced.
        is_store: fn(&dyn Folder, &Path) -> bool,
    },
}

impl Writer {
    /// A format whose results replace their whole file, and that offers nothing more.
    pub const fn new(prepare: fn(&OutputArray) -> Result<Prepared>) -> Self {
        Self {
            prepare,
            site_of_array: None,
            archiver: |_| None,
            describe_chunked: None,
            holds_parts: false,
            has_shards: false,
            in_bucket: None,
        }
    }
}

impl Format {
    /// Whether the name of `path` ends in one of its extensions.
    pub fn has_extension_of(&self, path: &Path) -> bool {
        let Some(found) = path.extension() else { return false };
        self.extensions.iter().any(|known| found.eq_ignore_ascii_case(known))
    }

    /// Whether the name of `path` ends in the extension of any format.
    pub fn is_known_extension(path: &Path) -> bool {
        FORMATS.iter().any(|format| format.has_extension_of(path))
    }

    /// How it is written; an error if it is only read.
    pub fn writer(&self) -> Result<&Writer> {
        match &self.writing {
            Writing::Supported(writer) => Ok(writer),
            Writing::Refused(why) | Writing::ArchivesOnly(why, _) => Err(Error::request(*why)),
        }
    }

    /// How it is written to `path` in a bucket; an error if it cannot be.
    pub fn in_bucket(&self, path: &Path) -> Result<InBucket> {
        self.writer()?.in_bucket.ok_or_else(|| {
            Error::request(format!(
                "cannot write {}: only .zarr and .npy are written in a bucket; write {} to a disk and upload it",
                path.display(),
                self.name
            ))
        })
    }

    /// The objects that opening `location` is likely to begin with, whatever its format turns out to be.
    pub fn first_files(location: &Location) -> Vec<PathBuf> {
        let mut paths = vec![location.path.clone()];
        if zarr::FORMAT.has_extension_of(&location.path)
            || !Self::is_known_extension(&location.path)
        {
            paths.extend(zarr::first_files(location));
        }
        paths
    }

    /// How a new file of many arrays is begun at `path`, if it can be.
    pub fn archiver(&self, path: &Path) -> Option<Archiver> {
        match &self.writing {
            Writing::Supported(writer) => (writer.archiver)(path),
            Writing::ArchivesOnly(_, archiver) => Some(*archiver),
            Writing::Refused(_) => None,
        }
    }

    /// The format whose tensors are ggml's blocks.
    pub fn of_blocks() -> &'static Self {
        &gguf::FORMAT
    }

    /// The formats that are written.
    fn writers() -> impl Iterator<Item = (&'static Self, &'static Writer)> {
        FORMATS.iter().filter_map(|&format| match &format.writing {
            Writing::Supported(writer) => Some((format, writer)),
            Writing::Refused(_) | Writing::ArchivesOnly(..) => None,
        })
    }

    /// The format of `input`, by its content.
    pub fn of_input(input: &InputFile) -> Result<&'static Self> {
        if let Some(format) = FORMATS.iter().find(|format| (format.recognises)(input)) {
            return Ok(format);
        }
        let file = &**input.object()?;
        if let Some(error) = foreign::recognise(file) {
            return Err(error);
        }
        let known: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
        let what = if file.len() == 0 { "is empty, and so" } else { "is" };
        Err(Error::input(format!(
            "{} {what} not in a format that einstream reads ({})",
            input.path.display(),
            known.join(", ")
        )))
    }

    /// The format to write `path` in, by its extension. Where formats share one, as the two kinds of
    /// netCDF do, a file that is there keeps its format.
    pub fn for_output(folder: &SharedFolder, path: &Path) -> Result<&'static Self> {
        let mut candidates = FORMATS.iter().copied().filter(|format| format.has_extension_of(path));
        let Some(first) = candidates.next() else {
            let known: Vec<_> =
                Self::writers().map(|(format, _)| format!(".{}", format.extensions[0])).collect();
            return Err(Error::request(format!(
                "cannot tell which format to write {} in; end its name in {}",
                path.display(),
                known.join(" or ")
            )));
        };
        if folder.bucket().is_some() {
            return Ok(first);
        }
        let existing = InputFile::new(folder, path);
        Ok(candidates.find(|format| (format.recognises)(&existing)).unwrap_or(first))
    }

    /// The format that the shards of a job leave their parts in.
    pub fn for_parts() -> &'static Self {
        let found = Self::writers().find(|(_, writer)| writer.holds_parts);
        found.expect("the table has a format that holds parts").0
    }

    /// What writing `output` in whole `chunks` is like, whatever its format will be.
    pub fn describe_chunked(output: &OutputArray, chunks: Dims<usize>) -> Result<ArrayInfo> {
        let found = Self::writers().find_map(|(_, writer)| writer.describe_chunked);
        found.expect("the table has a format that describes chunks")(output, chunks)
    }
}
