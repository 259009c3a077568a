//! An output that has been checked, but not begun.

use std::str::FromStr;

use einstream_tensor::types::Complex64;
use einstream_tensor::{
    ArrayInfo, DType, Dims, Element, Error, ErrorKind, Layout, Order, Result, Scalar,
    checked_bytes, format_shape, is_all_zero,
};

use crate::format::Format;
use crate::strided::file_info;
use crate::{Claim, Location, Sink, Site, hdf5};

/// The size of the chunks that are chosen when only compression is asked for.
const DEFAULT_CHUNK_BYTES: usize = 1 << 20;

/// How an output's chunks are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// What every reader of the format can decode: gzip in HDF5, and zstd in Zarr.
    Default,
    /// gzip.
    Gzip,
    /// Zstandard, for which readers of HDF5 need a plugin.
    Zstd,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "default" => Ok(Self::Default),
            "gzip" => Ok(Self::Gzip),
            "zstd" => Ok(Self::Zstd),
            _ => Err(Error::request(format!("unknown compression '{text}'; use gzip or zstd"))),
        }
    }
}

/// How an array is to be stored.
#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// Whether an array that is there may be replaced.
    pub overwrite: bool,
    /// Whether the array is there, and gets new values but keeps its attributes and its storage.
    pub updates: bool,
    /// The shape of a chunk.
    pub chunks: Option<Vec<usize>>,
    /// How chunks are compressed.
    pub compression: Option<Compression>,
    /// The order of the elements.
    pub order: Order,
    /// Chunks whose norm is under this are not stored.
    pub drop_below: Option<f64>,
    /// The name that each axis has in the inputs, as far as they tell.
    pub dimensions: Vec<Option<String>>,
}

impl WriteOptions {
    /// Whether `chunk` need not be stored in an array whose absent chunks hold `fill`.
    pub(crate) fn leaves_out(&self, chunk: &[u8], dtype: DType, fill: &[u8]) -> bool {
        let is_under = |limit: f64| {
            let value = |element| Complex64::from_scalar(Scalar::read(dtype, element)) / limit;
            // Stops at the first element that settles it, as a NaN does.
            let add =
                |sum: f64, element| Some(sum + value(element).norm_sqr()).filter(|&sum| sum < 1.0);
            chunk.chunks_exact(dtype.size()).try_fold(0.0, add).is_some()
        };
        is_all_zero(fill) && (is_all_zero(chunk) || self.drop_below.is_some_and(is_under))
    }
}

/// What a format is asked to write.
#[derive(Clone, Debug)]
pub struct Target {
    pub location: Location,
    pub dtype: DType,
    pub shape: Dims<usize>,
    pub options: WriteOptions,
    /// Whether its file may hold arrays of other programs, which it must agree with.
    pub has_neighbours: bool,
}

/// A format's answer: how it would write the target.
pub struct Prepared {
    pub location: Location,
    pub info: ArrayInfo,
    /// Bytes of an existing file that are copied to keep its other arrays.
    pub copied_bytes: u64,
    /// Starts the array aside, or with `true` takes up the one that an earlier run left there.
    pub begin: fn(&Target, &Site, bool) -> Result<Box<dyn Sink>>,
    /// Whether the chunks are written twice, and so need twice the space.
    pub is_spooled: bool,
    /// Whether its sink can [adopt](Sink::adopt) arrays that were written with the same options.
    pub adopts: bool,
}

/// The error for an array that is there, and may not be replaced.
pub fn exists_error(location: &Location) -> Error {
    Error::new(ErrorKind::Exists, format!("{location} exists; use --overwrite to replace it"))
}

impl Target {
    /// Near-cubes of about a mebibyte.
    pub fn default_chunks(&self) -> Dims<usize> {
        let mut chunks = self.shape.clone();
        while chunks.iter().map(|&extent| extent.max(1)).product::<usize>() * self.dtype.size()
            > DEFAULT_CHUNK_BYTES
        {
            let longest = chunks.iter_mut().rev().max();
            longest.into_iter().for_each(|chunk| *chunk = chunk.next_power_of_two() / 2);
        }
        chunks
    }

    /// The chunks that were asked for, cut to the array; or the default, if an option needs some.
    pub fn chunks(&self) -> Result<Option<Dims<usize>>> {
        let Self { shape, options, .. } = self;
        let chunks = match &options.chunks {
            Some(chunks) if chunks.len() != shape.len() || chunks.contains(&0) => {
                return Err(Error::request(format!(
                    "chunks {} do not suit an array of shape {}; give one positive number for each axis",
                    format_shape(chunks),
                    format_shape(shape)
                )));
            }
            Some(chunks) => {
                chunks.iter().zip(shape).map(|(&chunk, &extent)| chunk.min(extent)).collect()
            }
            None if options.compression.is_none() && options.drop_below.is_none() => {
                return Ok(None);
            }
            None => self.default_chunks(),
        };
        Ok(Some(chunks).filter(|_| !shape.is_empty() && !shape.contains(&0)))
    }
}

/// A place to which an array can be written.
pub struct Destination {
    target: Target,
    prepared: Prepared,
}

impl Destination {
    /// Checks all that can be known without writing.
    pub fn new(
        location: &Location,
        dtype: DType,
        shape: &[usize],
        options: &WriteOptions,
    ) -> Result<Self> {
        let target = Target {
            location: location.clone(),
            dtype,
            shape: shape.into(),
            options: options.clone(),
            has_neighbours: true,
        };
        Self::of(target)
    }

    pub(crate) fn of(mut target: Target) -> Result<Self> {
        let Target { location, dtype, shape, options, .. } = &target;
        checked_bytes(*dtype, shape)?;
        let format = Format::for_output(&location.path)?;
        let prepared = (format.prepare)(&target)?;
        match options.drop_below {
            Some(limit) if limit.is_nan() || limit < 0.0 => {
                return Err(Error::request(format!("--drop-below must be 0 or more, not {limit}")));
            }
            Some(_)
                if prepared.info.chunks.is_none() && !shape.is_empty() && !shape.contains(&0) =>
            {
                return Err(Error::request(
                    "--drop-below needs a format with chunks: .h5 or .zarr",
                ));
            }
            _ => {}
        }
        target.location = prepared.location.clone();
        Ok(Self { target, prepared })
    }

    /// How an array would be stored in a new file of a format that has these options.
    pub fn describe(dtype: DType, shape: &[usize], options: &WriteOptions) -> Result<ArrayInfo> {
        checked_bytes(dtype, shape)?;
        let target = Target {
            location: Location::new("", None),
            dtype,
            shape: shape.into(),
            options: options.clone(),
            has_neighbours: false,
        };
        match target.chunks()? {
            // Whole chunks, which every format can take.
            Some(chunks) => {
                hdf5::chunked_info(&target, chunks, options.compression.is_some(), true)
            }
            None => Ok(file_info(Layout::dense(dtype, shape, &options.order.axes(shape.len())))),
        }
    }

    /// The array's full location.
    pub fn location(&self) -> &Location {
        &self.target.location
    }

    /// How the array will be stored.
    pub fn info(&self) -> &ArrayInfo {
        &self.prepared.info
    }

    /// Bytes of an existing file that are copied, to keep its other arrays safe.
    pub fn copied_bytes(&self) -> u64 {
        self.prepared.copied_bytes
    }

    /// Bytes of disk that writing certainly takes. `is_sparse` if many chunks may be zero.
    pub fn needed_bytes(&self, is_sparse: bool) -> f64 {
        let Self { target: Target { options, .. }, prepared } = self;
        // Chunks that are compressed or left out may take next to nothing.
        let is_certain =
            options.compression.is_none() && options.drop_below.is_none() && !is_sparse;
        let copies = f64::from(is_certain || prepared.info.chunks.is_none())
            * (1.0 + f64::from(prepared.is_spooled));
        copies * prepared.info.bytes() + prepared.copied_bytes as f64
    }

    /// The chunks of the array, or those that it would have by default.
    pub fn chunks(&self) -> Dims<usize> {
        let chunks =
            self.prepared.info.chunks.clone().unwrap_or_else(|| self.target.default_chunks());
        chunks
            .iter()
            .zip(&self.target.shape)
            .map(|(&chunk, &extent)| chunk.min(extent).max(1))
            .collect()
    }

    /// Whether its sink can [adopt](Sink::adopt) arrays that were written with the same options.
    pub fn adopts(&self) -> bool {
        self.prepared.adopts
    }

    /// The options that it was asked for with.
    pub fn options(&self) -> &WriteOptions {
        &self.target.options
    }

    /// Starts the array aside. If it `resumes`, what an earlier run of the same job wrote stays.
    pub fn begin(&self, claim: &Claim, resumes: bool) -> Result<Box<dyn Sink>> {
        if !resumes {
            claim.clear();
        }
        (self.prepared.begin)(&self.target, claim.site(), resumes)
    }
}
