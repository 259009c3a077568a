//! A result that is one object in a bucket, such as an npy file.
//!
//! An object is sent from its start to its end, but a run finishes tiles in any order, reads them back, and may
//! be resumed on another machine. So the tiles go to hidden chunks in the bucket. At the commit those are read in
//! the file's order, and sent as the parts of one upload, which appears in one step.

use std::ops::Range;
use std::path::PathBuf;

use einstream_tensor::{ArrayInfo, Dims, Layout, Region, Result, View, ViewMut};

use crate::bytes::{Caller, Traffic, Upload};
use crate::commit::BucketSite;
use crate::commit::{changed_by_another, unique_token};
use crate::formats::{FileStart, OutputArray};
use crate::{Built, Seal, Sink};

/// S3 takes no smaller part, and no more parts than this.
const MIN_PART_BYTES: usize = 5 << 20;
const MAX_PARTS: usize = 10_000;

/// Parts end at multiples of this, and so between elements.
const PART_MULTIPLE: usize = 4096;

/// A part is as long as this many of the longest requests, so that reading it keeps that many in flight.
const REQUESTS_PER_PART: usize = 4;

/// A part takes at least about this much of each chunk that it touches.
const MIN_PIECE_BYTES: usize = 128 << 10;

fn least_part_bytes(file_bytes: usize) -> usize {
    MIN_PART_BYTES.max(file_bytes.div_ceil(MAX_PARTS)).next_multiple_of(PART_MULTIPLE)
}

/// The memory that sending an array of `bytes` takes: one part that is in flight, and the next.
pub fn sending_bytes(bytes: usize) -> usize {
    bytes.min(2 * least_part_bytes(bytes))
}

/// About what it takes to read hidden chunks that are like `info`, and to send them in parts.
pub fn traffic_of_upload(info: &ArrayInfo) -> Traffic {
    let bytes = info.bytes() as usize;
    let chunks = bytes.div_ceil(info.chunk_bytes().unwrap_or(usize::MAX));
    let requests = (chunks + bytes.div_ceil(least_part_bytes(bytes))) as u64;
    Traffic { requests, bytes_downloaded: bytes as u64, bytes_uploaded: bytes as u64 }
}

/// The hidden chunks for `output`, which is stored in `order`. They are the usual ones, made flatter for as long as
/// a part would take only crumbs of each.
pub fn chunks_aside(output: &OutputArray, order: &[usize]) -> Vec<usize> {
    let shape = &output.shape;
    let mut chunks: Vec<usize> =
        output.default_chunks().iter().map(|&extent| extent.max(1)).collect();
    // A part is whole along the fastest axes, and one index of the slowest.
    let mut part = vec![1; shape.len()];
    let mut len = MIN_PART_BYTES / output.dtype.size();
    for &axis in order.iter().rev() {
        part[axis] = shape[axis].min(len).max(1);
        len /= part[axis];
    }
    loop {
        let piece_len: usize =
            chunks.iter().zip(&part).map(|(&chunk, &part)| chunk.min(part)).product();
        let narrow = order.iter().rfind(|&&axis| chunks[axis] < part[axis]);
        let tall = order.iter().find(|&&axis| chunks[axis] > part[axis]);
        match (narrow, tall) {
            (Some(&narrow), Some(&tall)) if piece_len * output.dtype.size() < MIN_PIECE_BYTES => {
                chunks[narrow] = shape[narrow].min(2 * chunks[narrow]);
                chunks[tall] = chunks[tall].div_ceil(2);
            }
            _ => return chunks,
        }
    }
}

pub struct UploadSink {
    /// The hidden chunks. They are never committed.
    chunks: Box<dyn Sink>,
    info: ArrayInfo,
    start: FileStart,
    site: BucketSite,
    path: PathBuf,
    /// The mark of the object that was in its place at the start.
    found: Option<u64>,
}

impl UploadSink {
    pub fn begin(
        chunks: Box<dyn Sink>,
        info: &ArrayInfo,
        start: FileStart,
        site: &BucketSite,
        output: &OutputArray,
    ) -> Result<Box<dyn Sink>> {
        let path = output.location.path.clone();
        let found = site.bucket.mark(&path)?;
        Ok(Box::new(Self { chunks, info: info.clone(), start, site: site.clone(), path, found }))
    }

    /// These bytes of the file.
    fn part(&self, range: Range<usize>, workspace: &mut [u8]) -> Result<Vec<u8>> {
        let FileStart { header, layout } = &self.start;
        let size = layout.dtype.size();
        let mut part =
            header.get(range.start..header.len().min(range.end)).unwrap_or_default().to_vec();
        let mut filled = part.len();
        part.resize(range.len(), 0);

        // A run of the file's elements is a few boxes, when the axes are taken in the file's order.
        let order = &self.info.order;
        let ordered_shape: Dims<usize> = order.iter().map(|&axis| layout.shape[axis]).collect();
        let element_at = |byte: usize| (byte - header.len()) / size;
        while filled < part.len() {
            let elements = element_at(range.start + filled)..element_at(range.end);
            let ordered = Region::first_box(&ordered_shape, elements);
            let mut region = ordered.clone();
            for (position, &axis) in order.iter().enumerate() {
                region.start[axis] = ordered.start[position];
                region.shape[axis] = ordered.shape[position];
            }
            let layout = Layout::dense(layout.dtype, &region.shape, order);
            self.chunks.read_back(
                &region,
                ViewMut { bytes: &mut part[filled..], layout },
                workspace,
            )?;
            filled += region.len() * size;
        }
        Ok(part)
    }
}

impl Sink for UploadSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.chunks.starts_as_zeros()
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.chunks.write(region, data, workspace)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.chunks.read_back(region, into, workspace)
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let bucket = &self.site.bucket;
        let file_bytes = self.start.header.len() + self.info.bytes() as usize;
        let quick_bytes = REQUESTS_PER_PART * Caller::current().window.request_bytes();
        let part_bytes =
            least_part_bytes(file_bytes).max(quick_bytes.next_multiple_of(PART_MULTIPLE));
        let workspace = &mut vec![0; self.info.workspace_bytes];
        let part = |start: usize| self.part(start..file_bytes.min(start + part_bytes), workspace);
        let mark = unique_token();
        let seal = || {
            if bucket.mark(&self.path)? != self.found {
                return Err(changed_by_another(&self.path));
            }
            seal(Built::Stamped(mark))
        };
        let parts = &mut (0..file_bytes).step_by(part_bytes).map(part);
        bucket.upload(Upload { path: &self.path, mark, parts, seal: &seal })?;
        // The result is in place. What cannot be removed now is harmless, and the next run removes it.
        _ = self.site.tidy();
        Ok(())
    }
}
