//! An output that has been checked, but not begun.

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, Layout, OptionName, Result, checked_bytes, message,
};

use crate::bytes::local_folder;
use crate::formats::{Format, OutputArray, Prepared, file_info};
use crate::{Claim, Location, Sink, WriteOptions};

/// A place to which an array can be written.
pub struct Destination {
    output: OutputArray,
    prepared: Prepared,
}

fn output_array(
    location: &Location,
    dtype: DType,
    shape: &[usize],
    options: &WriteOptions,
) -> OutputArray {
    OutputArray {
        folder: local_folder(),
        location: location.clone(),
        dtype,
        shape: shape.into(),
        options: options.clone(),
        has_neighbours: true,
    }
}

/// An error if small chunks are to be dropped from `output`, but cannot be when it is stored as `info`.
fn check_drop_below(output: &OutputArray, info: &ArrayInfo) -> Result<()> {
    let Some(limit) = output.options.drop_below else { return Ok(()) };
    if limit.is_nan() || limit < 0.0 {
        return Err(Error::request(message!(
            OptionName::DropBelow,
            " must be 0 or more, not {limit}"
        )));
    }
    // A scalar and an empty array have no chunks in any format.
    let could_have_chunks = !output.shape.is_empty() && !output.shape.contains(&0);
    if could_have_chunks && info.chunks.is_none() {
        let message = message!(OptionName::DropBelow, " needs a format with chunks: .h5 or .zarr");
        return Err(Error::request(message));
    }
    Ok(())
}

impl Destination {
    /// Checks all that can be known without writing.
    pub fn new(
        location: &Location,
        dtype: DType,
        shape: &[usize],
        options: &WriteOptions,
    ) -> Result<Self> {
        Self::of(output_array(location, dtype, shape, options))
    }

    /// The same for an array in a file that only this run writes, which has no other program's arrays
    /// to agree with.
    pub(super) fn in_new_file(location: &Location, dtype: DType, shape: &[usize]) -> Result<Self> {
        let output = output_array(location, dtype, shape, &WriteOptions::default());
        Self::of(OutputArray { has_neighbours: false, ..output })
    }

    fn of(mut output: OutputArray) -> Result<Self> {
        checked_bytes(output.dtype, &output.shape)?;
        let format = Format::for_output(&output.folder, &output.location.path)?;
        output.options.labels.check(output.shape.len())?;
        let prepared = (format.writer()?.prepare)(&output)?;
        if !prepared.has_labels && !output.options.labels.is_empty() {
            return Err(Error::request(format!(
                "{} cannot take dimensions and attributes; write a new variable to Zarr or to netCDF-4",
                output.location
            )));
        }
        check_drop_below(&output, &prepared.info)?;
        output.location = prepared.location.clone();
        Ok(Self { output, prepared })
    }

    /// How an array would be stored in a new file of a format that has these options.
    pub fn describe(dtype: DType, shape: &[usize], options: &WriteOptions) -> Result<ArrayInfo> {
        checked_bytes(dtype, shape)?;
        let output = output_array(&Location::new("", None), dtype, shape, options);
        match output.chunks()? {
            Some(chunks) => Format::describe_chunked(&output, chunks),
            None => Ok(file_info(Layout::dense(dtype, shape, &options.order.axes(shape.len())))),
        }
    }

    /// The array's full location.
    pub fn location(&self) -> &Location {
        &self.output.location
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
        let options = self.options();
        let info = self.info();
        // Chunks that are compressed or left out may take next to nothing.
        let may_shrink = info.chunks.is_some()
            && (options.compression.is_some() || options.drop_below.is_some() || is_sparse);
        let copies = if may_shrink {
            0.0
        } else if self.prepared.is_spooled {
            2.0
        } else {
            1.0
        };
        copies * info.bytes() + self.prepared.copied_bytes as f64
    }

    /// The chunks of the array, or those that it would have by default.
    pub fn chunks(&self) -> Dims<usize> {
        let chunks =
            self.prepared.info.chunks.clone().unwrap_or_else(|| self.output.default_chunks());
        chunks
            .iter()
            .zip(&self.output.shape)
            .map(|(&chunk, &extent)| chunk.min(extent).max(1))
            .collect()
    }

    /// Whether its sink can [adopt](Sink::adopt) arrays that were written with the same options.
    pub fn adopts(&self) -> bool {
        self.prepared.adopts
    }

    /// The options that it was asked for with.
    pub fn options(&self) -> &WriteOptions {
        &self.output.options
    }

    /// Starts the array aside. If it `resumes`, what an earlier run of the same job wrote stays.
    pub fn begin(&self, claim: &Claim, resumes: bool) -> Result<Box<dyn Sink>> {
        if !resumes {
            claim.clear();
        }
        (self.prepared.begin)(&self.output, claim.site(), resumes)
    }
}
