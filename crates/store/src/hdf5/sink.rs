//! Writing the chunks of a dataset.

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View,
    ViewMut, checked_bytes, is_all_zero,
};
use rust_hdf5::format::messages::filter::FILTER_LZ4;
use rust_hdf5::{FillValue, H5Dataset, H5File};

use super::edit::Editor;
use super::filters::Filters;
use super::index::write::Chunks;
use super::spool::Spool;
use super::survey::Survey;
use super::{guarded, wide, zstd};
use crate::codec::CODEC_BYTES;
use crate::destination::{Compression, Target};
use crate::staging::Staging;
use crate::writeback::Tail;
use crate::{Seal, Sink, Site};

/// What the library keeps for each chunk that it has written, as measured.
const INDEX_BYTES_PER_CHUNK: f64 = 288.0;

/// What writing `target` in `chunks` is like.
pub fn chunked_info(
    target: &Target,
    chunks: Dims<usize>,
    is_filtered: bool,
    is_spooled: bool,
) -> Result<ArrayInfo> {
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
    // Only a whole chunk's norm tells whether to drop it.
    let takes_parts = !is_spooled && target.options.drop_below.is_none();
    let medium = if takes_parts { Medium::Plain } else { Medium::Coded };
    Ok(ArrayInfo {
        // Our copy of a chunk, and the library's after each filter.
        workspace_bytes: if takes_parts {
            chunk_bytes.min(SIEVE_BYTES)
        } else if is_filtered {
            4 * chunk_bytes
                + CODEC_BYTES
                    * if target.options.compression == Some(Compression::Zstd) { 4 } else { 1 }
        } else {
            2 * chunk_bytes
        },
        index_bytes: (count * INDEX_BYTES_PER_CHUNK) as usize,
        chunks: Some(chunks),
        ..ArrayInfo::new(target.dtype, &target.shape, medium)
    })
}

/// The bytes of the element that stands where nothing was written.
fn fill_element(dataset: &H5Dataset) -> rust_hdf5::Result<Vec<u8>> {
    Ok(match dataset.fill_value()? {
        FillValue::UserDefined(element) if element.len() == dataset.element_size() => element,
        _ => vec![0; dataset.element_size()],
    })
}

/// Encodes chunks into a spool on the calling threads, and indexes them at the end.
pub struct ChunkedSink {
    /// The library, which copies the chunks into the file. Without it they are spooled in place.
    library: Option<(H5Dataset, H5File)>,
    staging: Staging,
    spool: Spool,
    filters: Filters,
    /// Whether the library was told another filter than zstd.
    has_stand_in: bool,
    chunk: Layout,
    /// The grid of chunks as a layout of bytes, so that a position in it is a chunk's number.
    grid: Layout,
    /// What a chunk holds where nothing was written.
    fill: Vec<u8>,
    info: ArrayInfo,
    target: Target,
    survey: Survey,
    /// What the message of any error begins with.
    place: String,
}

impl ChunkedSink {
    pub fn begin(
        (staging, site): (Staging, &Site),
        library: Option<(H5Dataset, H5File)>,
        info: ArrayInfo,
        target: &Target,
        survey: Survey,
    ) -> Result<Box<dyn Sink>> {
        let (target, place) = (target.clone(), format!("cannot write {}", target.location));
        let (mut filters, fill) = guarded(ErrorKind::Output, &place, || match &library {
            Some((dataset, _)) => Ok((dataset.filters()?, fill_element(dataset)?)),
            None => Ok((Vec::new(), vec![0; info.dtype.size()])),
        })?;
        let has_stand_in =
            !target.options.updates && filters.last().is_some_and(|filter| filter.id == FILTER_LZ4);
        if has_stand_in {
            filters[1] = zstd::pipeline(false).filters.remove(1);
        }
        let filters = Filters::new(filters)?;
        let chunk = Layout::row_major(info.dtype, info.chunks.as_ref().unwrap_or(&info.shape));
        let grid =
            Layout::row_major(DType::U8, &Region::whole(&info.shape).cells(&chunk.shape).shape);
        let spool =
            Spool::open(site, staging.file(), grid.shape.iter().product(), library.is_none())?;
        Ok(Box::new(Self {
            library,
            staging,
            spool,
            filters,
            has_stand_in,
            chunk,
            grid,
            fill,
            info,
            target,
            survey,
            place,
        }))
    }

    /// Fills `chunk` with what is written so far at `position`. Returns the bytes read.
    fn load(&self, position: &[usize], chunk: &mut [u8]) -> Result<u64> {
        let Some(slot) = self.spool.slot(self.grid.position(position))? else {
            ViewMut { bytes: chunk, layout: self.chunk.clone() }.fill(&self.fill);
            return Ok(0);
        };
        if self.filters.is_empty() && slot.len as usize == chunk.len() {
            self.spool.read(slot, chunk)?;
        } else {
            let mut stored = vec![0; slot.len as usize];
            self.spool.read(slot, &mut stored)?;
            let decode = || self.filters.decode(&stored, slot.filter_mask, chunk);
            guarded(ErrorKind::Io, &self.place, decode)?;
        }
        Ok(slot.len.into())
    }

    /// Writes each part of `region` straight into its chunk. Zeros alone give a chunk no place.
    fn write_parts(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let (len, mut total) = (checked_bytes(self.chunk.dtype, &self.chunk.shape)? as u32, 0);
        for position in region.cells(&self.chunk.shape).indices() {
            let cell = Region::cell(&position, &self.chunk.shape);
            let (part, number) = (cell.intersect(region), self.grid.position(&position));
            let data = data.slice(&part.relative_to(region));
            let zeros =
                |at: usize, _, len| is_all_zero(&data.bytes[at..at + len]).then_some(()).ok_or(());
            if data.layout.try_for_each_run(&data.layout, zeros).is_ok()
                && self.spool.slot(number)?.is_none()
            {
                continue;
            }
            let layout = self.chunk.slice(&part.relative_to(&cell));
            total += self.spool.put_part((number, len), layout, &data, workspace)?;
        }
        Ok(total)
    }

    /// Has the library store and index the spooled chunks, and closes the file.
    fn copy_chunks(&self, dataset: H5Dataset, file: H5File) -> Result<()> {
        let Self { staging, spool, filters, info, place, .. } = self;
        let (mut stored, mut writeback) = (Vec::new(), Tail::new(staging.file().file()));
        for (number, position) in Region::whole(&self.grid.shape).indices().enumerate() {
            let Some(slot) = spool.slot(number)? else { continue };
            stored.resize(slot.len as usize, 0);
            spool.read(slot, &mut stored)?;
            guarded(ErrorKind::Io, place, || match filters.is_empty() {
                true => dataset.write_chunk_at(&wide(&position), &stored),
                false => dataset.write_chunk_raw_at(&wide(&position), &stored, slot.filter_mask),
            })?;
            writeback.grown(stored.len());
        }
        guarded(ErrorKind::Io, place, || {
            // The library grows a resizable dataset to the end of its last chunks.
            if dataset.shape()? != wide(&info.shape)[..] {
                dataset.set_extent(&wide(&info.shape))?;
            }
            dataset.flush()?;
            drop(dataset);
            file.close_no_sync()
        })
    }

    /// Indexes the chunks of the dataset `name` where they lie.
    fn index_chunks(&self, name: &str) -> Result<()> {
        let (grid, shape, mut stored) = (&self.grid.shape[..], &self.chunk.shape[..], Vec::new());
        for number in 0..grid.iter().product() {
            stored.extend(self.spool.slot(number)?.map(|slot| (number, slot)));
        }
        Chunks { stored, grid, shape }.attach(&self.staging, name, self.spool.end())
    }
}

impl Sink for ChunkedSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        !self.target.options.updates
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        if self.info.medium == Medium::Plain {
            return self.write_parts(region, data, workspace);
        }
        let bytes = &mut workspace[..checked_bytes(self.chunk.dtype, &self.chunk.shape)?];
        let (options, mut total) = (&self.target.options, 0);
        for position in region.cells(&self.chunk.shape).indices() {
            let cell = Region::cell(&position, &self.chunk.shape);
            let (part, number) = (cell.intersect(region), self.grid.position(&position));
            if part != cell.intersect(&Region::whole(&self.info.shape)) {
                // A box that covers only part of a chunk joins what other boxes put there.
                self.load(&position, bytes)?;
            } else if part != cell {
                ViewMut { bytes, layout: self.chunk.clone() }.fill(&self.fill);
            }
            let layout = self.chunk.slice(&part.relative_to(&cell));
            ViewMut { bytes, layout }.copy_from(&data.slice(&part.relative_to(region)));
            // A dataset that is added to may have the chunk, and cannot lose it.
            let updated = self.library.as_ref().filter(|_| options.updates);
            let is_there =
                || updated.is_some_and(|own| own.0.read_chunk_raw_at(&wide(&position)).is_ok());
            if options.leaves_out(bytes, self.info.dtype, &self.fill) && !is_there() {
                self.spool.remove(number)?;
                continue;
            }
            let encode = || guarded(ErrorKind::Io, &self.place, || self.filters.encode(bytes));
            let encoded = (!self.filters.is_empty()).then(encode).transpose()?;
            let (stored, mask) =
                encoded.as_ref().map_or((&*bytes, 0), |(stored, mask)| (stored, *mask));
            self.spool.put(number, stored, mask)?;
            total += stored.len() as u64;
        }
        Ok(total)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let mut total = 0;
        for position in region.cells(&self.chunk.shape).indices() {
            let cell = Region::cell(&position, &self.chunk.shape);
            let part = cell.intersect(region);
            let layout = self.chunk.slice(&part.relative_to(&cell));
            let into = &mut into.slice(&part.relative_to(region));
            if self.info.medium == Medium::Plain {
                total +=
                    self.spool.read_part(self.grid.position(&position), layout, into, workspace)?;
                continue;
            }
            let bytes = &mut workspace[..checked_bytes(self.chunk.dtype, &self.chunk.shape)?];
            total += self.load(&position, bytes)?;
            into.copy_from(&View { bytes, layout });
        }
        Ok(total)
    }

    fn commit(mut self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let library = self.library.take();
        let name = &self.survey.name;
        match library {
            Some((dataset, file)) => self.copy_chunks(dataset, file)?,
            None => self.index_chunks(name)?,
        }
        if self.has_stand_in {
            zstd::replace_stand_in(&self.staging, name)?;
        }
        if let Some(attachment) = &self.survey.attachment {
            attachment.apply(&mut Editor::open(&self.staging)?)?;
        }
        self.staging.commit(seal)
    }
}
