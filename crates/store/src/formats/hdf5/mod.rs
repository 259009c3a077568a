//! HDF5, and so netCDF-4 and MATLAB 7.3.
//!
//! Specification: "HDF5 File Format Specification Version 3.0".
//!
//! To read, [`objects`], [`groups`] and [`index`] find where data lies, and look only at what is on the
//! way there. Elements then move by positioned reads that need no lock and no buffer of a library's. The
//! `rust-hdf5` crate decodes single messages and runs filters.
//!
//! To write, that crate makes the metadata, but for the index of chunks that are written in place and
//! for the few changes in [`edit`]. It takes a file only by its path, which [`library`] alone gives it.

mod attachment;
mod attributes;
mod chunked;
mod dataset;
mod datatype;
mod edit;
mod external;
mod filters;
mod groups;
mod index;
mod library;
mod netcdf;
mod objects;
mod patchwork;
mod read;
mod search;
mod selection;
mod sink;
mod spool;
mod survey;
mod virtual_dataset;
mod write;
mod writers;
mod zstd;

use std::panic::{AssertUnwindSafe, catch_unwind};

use einstream_tensor::{Error, ErrorKind, Result};
use rust_hdf5::Hdf5Error;

use crate::bytes::{Object, is_url};
use crate::formats::netcdf3::has_netcdf_extension;
use crate::formats::{Archiver, Format, Writer, Writing};
pub use writers::FLUSH_IF_HELD;

const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

pub static FORMAT: Format = Format {
    name: "HDF5",
    // The last four are netCDF's.
    extensions: &["h5", "hdf5", "hdf", "he5", "nc", "nc3", "nc4", "cdf"],
    recognises: |input| input.object().is_ok_and(|file| superblock_offset(&**file).is_some()),
    names: |input| read::Container::open(&input.folder, &input.path)?.names(),
    open: |input, location| read::open(&input.folder, location),
    open_each: read::open_each,
    writing: Writing::Supported(Writer {
        archiver: |path| {
            // An archive's arrays have no dimensions, which netCDF needs.
            let lay_out =
                Archiver::File { lay_out: |staged, members, _| write::lay_out(staged, members) };
            (!has_netcdf_extension(path)).then_some(lay_out)
        },
        describe_chunked: Some(|output, chunks| {
            sink::chunked_info(output, chunks, output.options.compression.is_some(), true)
        }),
        ..Writer::new(write::prepare)
    }),
};

/// The superblock follows a user block, whose size is 0 or a power of two from 512.
fn superblock_offset(file: &dyn Object) -> Option<u64> {
    let offsets = [0].into_iter().chain((9..48).map(|power| 1 << power));
    // On a server each further place is a request, which a file of another format should not wait for.
    let path = file.path();
    let is_of_other_format =
        is_url(path) && Format::is_known_extension(path) && !FORMAT.has_extension_of(path);
    let end = if is_of_other_format { file.len().min(1) } else { file.len() };
    let offsets: Vec<u64> = offsets.take_while(|&offset| offset < end).collect();
    if !file.has_magic(0, MAGIC) {
        file.look_ahead(&offsets);
    }
    offsets.into_iter().find(|&offset| file.has_magic(offset, MAGIC))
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
