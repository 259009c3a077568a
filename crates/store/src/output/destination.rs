//! An output that has been checked, but not begun.

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, Layout, OptionName, Order, Result, checked_bytes, message,
};

use super::upload::{UploadSink, chunks_aside, sending_bytes, traffic_of_upload};
use crate::bytes::{Refusals, Traffic, inquire};
use crate::formats::{FileStart, Format, InBucket, OutputArray, Prepared, file_info};
use crate::{Claim, Location, Sink, Site, WriteOptions};

/// A place to which an array can be written.
pub struct Destination {
    output: OutputArray,
    prepared: Prepared,
    /// How it is written if it is one object in a bucket.
    upload: Option<Box<PreparedUpload>>,
}

struct PreparedUpload {
    file_start: fn(&OutputArray) -> Result<FileStart>,
    /// The hidden array that is written first.
    chunks: Destination,
}

fn output_array(
    location: &Location,
    dtype: DType,
    shape: &[usize],
    options: &WriteOptions,
) -> Result<OutputArray> {
    Ok(OutputArray {
        folder: location.folder()?,
        location: location.clone(),
        dtype,
        shape: shape.into(),
        options: options.clone(),
        has_neighbours: true,
    })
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
        Self::of(output_array(location, dtype, shape, options)?)
    }

    /// The same for an array in a file that only this run writes, which has no other program's arrays
    /// to agree with.
    pub(super) fn in_new_file(location: &Location, dtype: DType, shape: &[usize]) -> Result<Self> {
        let output = output_array(location, dtype, shape, &WriteOptions::default())?;
        Self::of(OutputArray { has_neighbours: false, ..output })
    }

    fn of(mut output: OutputArray) -> Result<Self> {
        checked_bytes(output.dtype, &output.shape)?;
        let format = Format::for_output(&output.folder, &output.location.path)?;
        output.options.labels.check(output.shape.len())?;
        let writer = format.writer()?;
        if output.options.shard_shape.is_some() && !writer.has_shards {
            return Err(Error::request(format!(
                "{} has no shards; write to .zarr for those",
                format.name
            )));
        }
        let mut in_bucket = None;
        if let Some(bucket) = output.folder.bucket() {
            bucket.check_writable()?;
            in_bucket = Some(format.in_bucket(&output.location.path)?);
        }
        let mut prepared = inquire(&*output.folder, Refusals::Fail, || (writer.prepare)(&output))?;
        if !prepared.has_labels && !output.options.labels.is_empty() {
            return Err(Error::request(format!(
                "{} cannot take dimensions and attributes; write a new variable to Zarr or to netCDF-4",
                output.location
            )));
        }
        check_drop_below(&output, &prepared.info)?;
        output.location = prepared.location.clone();
        let mut upload = None;
        if let Some(InBucket::OneObject(file_start)) = in_bucket {
            let chunks = Self::for_chunks_aside(&output, &prepared.info)?;
            let index_bytes =
                chunks.info().index_bytes + sending_bytes(prepared.info.bytes() as usize);
            prepared.info = ArrayInfo { index_bytes, ..chunks.info().clone() };
            upload = Some(Box::new(PreparedUpload { file_start, chunks }));
        }
        Ok(Self { output, prepared, upload })
    }

    /// The hidden array from which `output` is uploaded, as a file that is like `in_file`.
    fn for_chunks_aside(output: &OutputArray, in_file: &ArrayInfo) -> Result<Self> {
        let name = format!("chunks.{}", Format::for_parts().extensions[0]);
        let location = output.location.at(Site::of(&output.location)?.part().join(name), None);
        let options = WriteOptions {
            chunks: Some(chunks_aside(output, &in_file.order)),
            order: if in_file.is_row_major() { Order::RowMajor } else { Order::ColumnMajor },
            ..WriteOptions::default()
        };
        Self::of(OutputArray { location, options, has_neighbours: false, ..output.clone() })
    }

    /// How an array would be stored in a new file of a format that has these options.
    pub fn describe(dtype: DType, shape: &[usize], options: &WriteOptions) -> Result<ArrayInfo> {
        checked_bytes(dtype, shape)?;
        let output = output_array(&Location::new("", None), dtype, shape, options)?;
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

    /// What putting it in place adds to the traffic of writing it.
    pub fn commit_traffic(&self) -> Traffic {
        self.upload.as_ref().map_or_else(Traffic::default, |_| traffic_of_upload(self.info()))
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
            claim.clear_now()?;
        }
        let Self { output, prepared, upload } = self;
        let site = claim.site();
        inquire(&*output.folder, Refusals::Fail, || match (upload, site.in_bucket()) {
            (Some(upload), Some(in_bucket)) => {
                // Again, now that no other run can make the object.
                (Format::for_output(&output.folder, &output.location.path)?.writer()?.prepare)(
                    output,
                )?;
                let PreparedUpload { file_start, chunks } = &**upload;
                let aside = (chunks.prepared.begin)(&chunks.output, site, resumes)?;
                UploadSink::begin(aside, &prepared.info, file_start(output)?, in_bucket, output)
            }
            _ => (prepared.begin)(output, site, resumes),
        })
    }
}
