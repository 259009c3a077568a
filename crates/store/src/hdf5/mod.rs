//! HDF5, and so netCDF-4 and MATLAB 7.3.
//!
//! Specification: "HDF5 File Format Specification Version 3.0". The `rust-hdf5` crate interprets
//! types, runs filters and writes the metadata, but for the index of chunks that are written in
//! place. It does not tell where data lies, so [`objects`] and [`index`] find that out, and elements
//! then move by positioned reads and writes that need no lock and no buffer of the library's.

mod chunked;
mod datatype;
mod fallback;
mod filters;
mod index;
mod netcdf;
mod objects;
mod read;
mod sink;
mod spool;
mod survey;
mod write;
mod zstd;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use einstream_tensor::{Error, ErrorKind, Result};
use rust_hdf5::{FillValue, H5Dataset, H5File, Hdf5Error};

use crate::Location;
use crate::format::{Format, Opened};
use crate::raw::RawFile;
pub use sink::chunked_info;
pub use write::lay_out;

const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

pub static FORMAT: Format = Format {
    name: "HDF5",
    extensions: &["h5", "hdf5", "hdf", "he5"],
    recognises: |file| superblock_offset(file).is_some(),
    names: |path| names(&open_file(path)?, path),
    open,
    prepare: write::prepare,
};

/// The dataset's values as they are stored.
pub fn open_raw(location: &Location) -> Result<Opened> {
    read::open(location, 0)
}

/// The dataset's values as the program that wrote it means them.
fn open(location: &Location) -> Result<Opened> {
    let (opened, file) = (open_raw(location)?, open_file(&location.path)?);
    let (source, is_decoded) = guarded(ErrorKind::Input, location, || {
        Ok(netcdf::decode(
            &file.dataset(&absolute(location.name().unwrap_or_default()))?,
            opened.source,
        ))
    })?;
    let note = if is_decoded {
        Some("netCDF's scale, offset and missing values are applied")
    } else {
        RawFile::open(&location.path)?
            .has_magic(0, b"MATLAB")
            .then_some("axes as h5py shows them, the reverse of MATLAB's")
    };
    Ok(Opened { source, note, ..opened })
}

/// The superblock follows a user block, whose size is 0 or a power of two from 512.
fn superblock_offset(file: &RawFile) -> Option<u64> {
    let offsets = [0].into_iter().chain((9..48).map(|power| 1 << power));
    offsets.take_while(|&offset| offset < file.len()).find(|&offset| file.has_magic(offset, MAGIC))
}

/// Runs a call into the library on a file that may be damaged, for which even a panic is an error.
fn guarded<T>(
    kind: ErrorKind,
    place: impl std::fmt::Display,
    call: impl FnOnce() -> std::result::Result<T, Hdf5Error>,
) -> Result<T> {
    let message = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) if kind == ErrorKind::Input => {
            format!("{place} is damaged, truncated or not supported: {error}")
        }
        // The library's advice after the cause is about the file aside, which is thrown away.
        Ok(Err(error)) => {
            format!("{place}: {}", error.to_string().split(". ").next().unwrap_or_default())
        }
        Err(_) => format!("{place} is damaged"),
    };
    Err(Error::new(kind, message))
}

/// Opens without a lock: h5py may have the file open in this very process.
fn open_file(path: &Path) -> Result<H5File> {
    objects::Objects::open(RawFile::open(path)?)?.require_whole()?;
    guarded(ErrorKind::Input, path.display(), || H5File::options().no_locking().open(path))
}

fn names(file: &H5File, path: &Path) -> Result<Vec<Option<String>>> {
    let mut names = guarded(ErrorKind::Input, path.display(), || file.dataset_names())?;
    names.sort();
    Ok(names.iter().map(|name| Some(absolute(name))).collect())
}

/// The bytes of the element that stands where nothing was written.
fn fill_element(dataset: &H5Dataset) -> rust_hdf5::Result<Vec<u8>> {
    Ok(match dataset.fill_value()? {
        FillValue::UserDefined(element) if element.len() == dataset.element_size() => element,
        _ => vec![0; dataset.element_size()],
    })
}

/// Extents or indices as the library takes them.
fn wide(dims: &[usize]) -> Vec<u64> {
    dims.iter().map(|&n| n as u64).collect()
}

/// A name as HDF5 writes it in full.
fn absolute(name: &str) -> String {
    format!("/{}", components(name).collect::<Vec<_>>().join("/"))
}

fn components(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split('/').filter(|part| !part.is_empty() && *part != ".")
}
