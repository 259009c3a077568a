//! What the rest of einstream sees of an array: a source to read, or a sink to write.

use std::ops::Range;
use std::path::Path;

use einstream_quant::ggml::BlockType;
use einstream_tensor::{
    ArrayInfo, Encoded, Error, Layout, LineFormat, Region, Result, View, ViewMut,
};

use crate::Coded;
use crate::bytes::Object;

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

    /// The same array as lines of codes, if it is quantized in a file in a way that the kernels for layers take.
    fn lines(&self) -> Option<&dyn StoredLines> {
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

    /// Hears that `region` will be read, and may ask its server for it now. Returns whether it has asked for all;
    /// if not, it may be told again later.
    fn expect(&self, _region: &Region) -> bool {
        false
    }

    /// Hears that a run has ended, and drops what it kept from one read to the next.
    fn rest(&self) {}

    /// Whether `region` is known to be all zeros, without reading it.
    fn is_zero(&self, _region: &Region) -> bool {
        false
    }

    /// How much `region` matters as a factor. A product of two boxes may be left out if the product of their
    /// weights is under 1. Only an array that is screened has finite weights.
    fn weight(&self, _region: &Region) -> f64 {
        f64::INFINITY
    }

    /// Copies `region` into `into`, which is best laid out in `info().order`. Returns the bytes
    /// that it read from files.
    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64>;
}

/// The lines of a quantized array in a file, which are read as they are stored and not as floats. They count
/// in the array's `info().order`.
pub trait StoredLines: Sync {
    /// What they are like.
    fn format(&self) -> &LineFormat;

    /// The type of their blocks, if they are GGUF's.
    fn block_type(&self) -> Option<&'static BlockType> {
        None
    }

    /// The bytes that so many lines take.
    fn bytes(&self, count: usize) -> usize;

    /// The workspace that a read needs. `None` if it needs the array's own, to decode whole chunks in: it
    /// then does not pay to read a few lines at a time.
    fn workspace_bytes(&self) -> Option<usize>;

    /// Reads `lines` to the start of `into`. Returns the bytes that it read from files.
    fn read_lines(&self, lines: Range<usize>, into: &mut [u8], workspace: &mut [u8])
    -> Result<u64>;

    /// A decoder of what that has read, whose elements count from the first of `lines`.
    fn decoder<'a>(&'a self, lines: Range<usize>, bytes: &'a [u8]) -> Box<dyn Encoded + 'a>;
}

/// A whole result that is not in its place yet.
#[derive(Clone, Copy)]
pub enum Built<'a> {
    /// It lies at this path of a file system.
    At(&'a Path),
    /// It is in a bucket, and its content will have this stamp.
    Stamped(u64),
}

/// Hears of a whole result, just before it is put in place.
pub type Seal<'a> = &'a dyn Fn(Built<'_>) -> Result<()>;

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

    /// Calls `visit` with those parts of `data`, which is `region`, that a write stores and
    /// [`read_back`](Self::read_back) gives. That is all of it, except in a packed triangle.
    fn for_each_stored(&self, _region: &Region, data: &View<'_>, visit: &mut dyn FnMut(&View<'_>)) {
        visit(data);
    }

    /// Takes over the chunks of the array in `folder` as `region`, without copying them. They
    /// must be stored as its own are.
    fn adopt(&self, _folder: &Path, _region: &Region) -> Result<()> {
        Err(Error::request("this output cannot take over chunks"))
    }

    /// Makes the array durable, and then visible. One that does not outlast a run has nothing to do.
    /// Whoever holds a claim calls [`Claim::publish`](crate::Claim::publish) instead.
    fn commit(self: Box<Self>, _seal: Seal<'_>) -> Result<()> {
        Ok(())
    }
}

/// What an array's strides point into.
#[derive(Clone, Copy)]
pub enum Backing<'a> {
    /// Memory.
    Memory(&'a [u8]),
    /// A file.
    Object {
        /// Its bytes.
        object: &'a dyn Object,
        /// Whether its numbers are big-endian.
        is_big_endian: bool,
    },
    /// Codes in memory.
    Encoded(&'a dyn Encoded),
}

/// The elements of `region` in row-major order. The memory is outside any budget, so this is for
/// small boxes only.
pub fn read_to_vec(source: &dyn Source, region: &Region) -> Result<Vec<u8>> {
    let info = source.info();
    let mut bytes = vec![0; region.len() * info.dtype.size()];
    let into = ViewMut { bytes: &mut bytes, layout: Layout::row_major(info.dtype, &region.shape) };
    source.read(region, into, &mut vec![0; info.workspace_bytes])?;
    Ok(bytes)
}
