//! Arrays in files and in memory, read and written a box at a time.
//!
//! A [`Source`] is read and a [`Sink`] is written. Neither allocates anything large: the caller
//! lends the workspace that the array's [`ArrayInfo`] asks for.
#![forbid(unsafe_code)]

mod archive;
mod big_endian;
mod cf;
mod claim;
mod codec;
mod decoded;
mod destination;
mod dimensions;
mod foreign;
mod format;
mod gguf;
mod hdf5;
mod json;
mod lease;
mod location;
mod memory;
mod netcdf3;
mod npy;
mod npz;
mod origin;
mod os;
mod quantized;
mod raw;
mod receipt;
mod safetensors;
mod scratch;
mod shards;
mod staging;
mod stamp;
mod strided;
mod trail;
mod views;
mod writeback;
mod zarr;
mod zipped;

use std::path::Path;

use einstream_tensor::{ArrayInfo, Error, Region, Result, View, ViewMut};

pub use archive::{Archive, Member};
pub use claim::{Claim, Site, folder_of, followed, open_hidden};
pub use destination::{Compression, Destination, WriteOptions};
pub use format::{Entry, Input, list, names, open};
pub use hdf5::FLUSH_IF_HELD;
pub use location::Location;
pub use memory::Memory;
pub use origin::{Origin, changed_error};
pub use quantized::{Coded, QuantizedMemory};
pub use receipt::{Dependence, Receipt, Receipts};
pub use scratch::{Scratch, check_space};
pub use shards::Shards;
pub use stamp::{content_stamp, fingerprint, strict_stamp};
pub use strided::Backing;
pub use views::view;

/// An array that can be read, from several threads at once.
pub trait Source: Send + Sync {
    /// Its type, shape and storage.
    fn info(&self) -> &ArrayInfo;

    /// What the strides in its `info().layout` point into.
    fn backing(&self) -> Option<Backing<'_>> {
        None
    }

    /// The same array as a quantized tensor, if it is one.
    fn quantized(&self) -> Option<&dyn Coded> {
        None
    }

    /// Whether the first read, however small, has to go through all of it.
    fn is_slow_to_start(&self) -> bool {
        false
    }

    /// Whether, in a run that this thread starts now, only this thread can read it: it may hold a
    /// lock that reading takes.
    fn needs_calling_thread(&self) -> bool {
        false
    }

    /// Hears that a run has ended, and drops what it kept from one read to the next.
    fn rest(&self) {}

    /// Whether `region` is known to be all zeros, without reading it.
    fn is_zero(&self, _region: &Region) -> bool {
        false
    }

    /// Copies `region` into `into`, which is best laid out in `info().order`. Returns the bytes
    /// that it read from files.
    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64>;
}

/// Hears where a whole result lies, just before it is put in place.
pub type Seal<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// An array that is being written, from several threads at once.
pub trait Sink: Send + Sync {
    /// Its type, shape and storage.
    fn info(&self) -> &ArrayInfo;

    /// Whether what is never written reads as zero, so that zeros need not be.
    fn starts_as_zeros(&self) -> bool {
        false
    }

    /// Writes `data` to `region`. Threads must not share a chunk. Returns the bytes that it wrote
    /// to files.
    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64>;

    /// Reads what was written to `region`, also by an earlier run. Returns the bytes read from files.
    fn read_back(
        &self,
        _region: &Region,
        _into: ViewMut<'_>,
        _workspace: &mut [u8],
    ) -> Result<u64> {
        Err(Error::request("this output does not outlast a run"))
    }

    /// Takes over the chunks of the Zarr array in `folder` as `region`, without copying them. They
    /// must be stored as its own are.
    fn adopt(&self, _folder: &Path, _region: &Region) -> Result<()> {
        Err(Error::request("only Zarr can take over chunks"))
    }

    /// Makes the array durable, and then visible. One that does not outlast a run has nothing to do.
    fn commit(self: Box<Self>, _seal: Seal<'_>) -> Result<()> {
        Ok(())
    }
}
