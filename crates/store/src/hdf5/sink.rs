//! Writing the chunks of a dataset.

use einstream_tensor::{
    ArrayInfo, Dims, Error, ErrorKind, Layout, Medium, Region, Result, View, ViewMut, checked_bytes,
};
use rust_hdf5::{H5Dataset, H5File};

use super::filters::Filters;
use super::{fill_element, guarded};
use crate::Sink;
use crate::codec::CODEC_BYTES;
use crate::destination::{Target, WriteOptions};
use crate::staging::Staging;

/// What the library keeps for each chunk that it has written, as measured.
const INDEX_BYTES_PER_CHUNK: f64 = 288.0;

/// What writing `target` in `chunks` is like.
pub fn chunked_info(target: &Target, chunks: Dims<usize>, is_filtered: bool) -> Result<ArrayInfo> {
    let chunk_bytes = checked_bytes(target.dtype, &chunks)?;
    if chunk_bytes > u32::MAX as usize {
        return Err(Error::request("HDF5 chunks must be under 4 GiB; choose smaller --chunks"));
    }
    let count: f64 = target
        .shape
        .iter()
        .zip(&chunks)
        .map(|(extent, &chunk)| extent.div_ceil(chunk) as f64)
        .product();
    Ok(ArrayInfo {
        // Our copy of a chunk, and the library's after each filter.
        workspace_bytes: if is_filtered { 4 * chunk_bytes + CODEC_BYTES } else { 2 * chunk_bytes },
        index_bytes: (count * INDEX_BYTES_PER_CHUNK) as usize,
        chunks: Some(chunks),
        ..ArrayInfo::new(target.dtype, &target.shape, Medium::Coded)
    })
}

/// Encodes chunks on the calling threads, and has the library store and index them.
pub struct ChunkedSink {
    // Dropped in this order: the library lets go of the file before it is removed.
    dataset: H5Dataset,
    file: H5File,
    staging: Staging,
    filters: Filters,
    chunk: Layout,
    /// What a chunk holds where nothing was written.
    fill: Vec<u8>,
    options: WriteOptions,
    info: ArrayInfo,
    place: String,
}

impl ChunkedSink {
    /// `place` begins the message of any error.
    pub fn begin(
        staging: Staging,
        (file, dataset): (H5File, H5Dataset),
        (info, options): (ArrayInfo, WriteOptions),
        place: String,
    ) -> Result<Box<dyn Sink>> {
        let filters = Filters::new(guarded(ErrorKind::Output, &place, || dataset.filters())?)?;
        let chunk = Layout::row_major(info.dtype, info.chunks.as_ref().unwrap_or(&info.shape));
        let fill = guarded(ErrorKind::Output, &place, || fill_element(&dataset))?;
        Ok(Box::new(Self { dataset, file, staging, filters, chunk, fill, options, info, place }))
    }
}

impl Sink for ChunkedSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        !self.options.updates
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let bytes = &mut workspace[..checked_bytes(self.chunk.dtype, &self.chunk.shape)?];
        let mut total = 0;
        for position in region.cells(&self.chunk.shape).indices() {
            let cell = Region::cell(&position, &self.chunk.shape);
            let (part, position) =
                (cell.intersect(region), position.iter().map(|&at| at as u64).collect::<Dims<_>>());
            total += guarded(ErrorKind::Io, &self.place, || {
                // A box that covers only part of a chunk joins what other boxes put there.
                let is_shared = part != cell.intersect(&Region::whole(&self.info.shape));
                if part != cell {
                    match is_shared.then(|| self.dataset.read_chunk_raw_at(&position)) {
                        Some(Ok((stored, mask))) => self.filters.decode(&stored, mask, bytes)?,
                        None | Some(Err(rust_hdf5::Hdf5Error::InvalidState(_))) => {
                            ViewMut { bytes, layout: self.chunk.clone() }.fill(&self.fill)
                        }
                        Some(Err(error)) => return Err(error),
                    }
                }
                let layout = self.chunk.slice(&part.relative_to(&cell));
                ViewMut { bytes, layout }.copy_from(&data.slice(&part.relative_to(region)));
                // A chunk cannot be taken out again, so one that may be there already is written.
                let may_exist =
                    || self.options.updates || self.dataset.read_chunk_raw_at(&position).is_ok();
                if self.options.leaves_out(bytes, self.info.dtype, &self.fill) && !may_exist() {
                    return Ok(0);
                }
                if self.filters.is_empty() {
                    return self.dataset.write_chunk_at(&position, bytes).map(|()| bytes.len());
                }
                let (stored, mask) = self.filters.encode(bytes)?;
                self.dataset.write_chunk_raw_at(&position, &stored, mask).map(|()| stored.len())
            })? as u64;
        }
        Ok(total)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { dataset, file, staging, info, place, .. } = *self;
        guarded(ErrorKind::Io, &place, || {
            // The library grows a resizable dataset to the end of its last chunks.
            let shape: Vec<u64> = info.shape.iter().map(|&extent| extent as u64).collect();
            if dataset.shape()? != shape {
                dataset.set_extent(&shape)?;
            }
            dataset.flush()?;
            drop(dataset);
            file.close_no_sync()
        })?;
        staging.commit()
    }
}
