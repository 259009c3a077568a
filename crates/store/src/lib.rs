//! Arrays in files and in memory, read and written a box at a time.
//!
//! A [`Source`] is read and a [`Sink`] is written. Neither allocates anything large: the caller
//! lends the workspace that the array's [`ArrayInfo`] asks for.
#![forbid(unsafe_code)]

mod codec;
mod destination;
mod format;
mod hdf5;
mod json;
mod location;
mod memory;
mod npy;
mod npz;
mod os;
mod raw;
mod safetensors;
mod scratch;
mod staging;
mod strided;
mod views;
mod writeback;
mod zarr;

use einstream_tensor::{ArrayInfo, Region, Result, View, ViewMut};

pub use destination::{Compression, Destination, WriteOptions};
pub use format::{Entry, list, open};
pub use location::Location;
pub use memory::Memory;
pub use scratch::{Scratch, check_space};
pub use staging::folder_of;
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

    /// Whether `region` is known to be all zeros, without reading it.
    fn is_zero(&self, _region: &Region) -> bool {
        false
    }

    /// Copies `region` into `into`, which is best laid out in `info().order`. Returns the bytes
    /// that it read from files.
    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64>;
}

/// An array that is being written, from several threads at once. Dropping it leaves no trace.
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

    /// Makes the array durable, and then visible.
    fn commit(self: Box<Self>) -> Result<()>;
}
