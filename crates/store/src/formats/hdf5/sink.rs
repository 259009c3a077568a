//! Writing the chunks of a dataset.

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, OptionName, Region, Result,
    SIEVE_BYTES, View, ViewMut, checked_bytes, is_all_zero, message,
};
use rust_hdf5::format::messages::filter::FILTER_LZ4;
use rust_hdf5::{FillValue, H5Dataset, H5File};

use super::dataset::Dataset;
use super::edit::Editor;
use super::filters::Filters;
use super::index::write::Chunks;
use super::spool::Spool;
use super::survey::Survey;
use super::{guarded, wide, zstd};
use crate::bytes::Tail;
use crate::commit::StagedFile;
use crate::formats::boxes::ChunkPart;
use crate::formats::codec::CODEC_BYTES;
use crate::formats::{Compression, OutputArray};
use crate::{Seal, Sink, Site};

/// What the library keeps for each chunk that it has written, as measured.
const INDEX_BYTES_PER_CHUNK: f64 = 288.0;

/// What writing `output` in `chunks` is like.
pub fn chunked_info(
    output: &OutputArray,
    chunks: Dims<usize>,
    is_filtered: bool,
    is_spooled: bool,
) -> Result<ArrayInfo> {
    let chunk_bytes = checked_bytes(output.dtype, &chunks)?;
    if chunk_bytes > u32::MAX as usize {
        return Err(Error::request(message!(
            "HDF5 chunks must be under 4 GiB; choose smaller ",
            OptionName::Chunks
        )));
    }
    let count: f64 = output
        .shape
        .iter()
        .zip(&chunks)
        .map(|(extent, &chunk)| extent.div_ceil(chunk) as f64)
        .product();
    // Only a whole chunk's norm tells whether to drop it.
    let takes_parts = !is_spooled && !is_filtered && output.options.drop_below.is_none();
    let medium = if takes_parts { Medium::Plain } else { Medium::Coded };
    // A whole chunk is held once by us, and once by the library after each filter.
    let workspace_bytes = if takes_parts {
        chunk_bytes.min(SIEVE_BYTES)
    } else if !is_filtered {
        2 * chunk_bytes
    } else if output.options.compression == Some(Compression::Zstd) {
        4 * chunk_bytes + 4 * CODEC_BYTES
    } else {
        4 * chunk_bytes + CODEC_BYTES
    };
    Ok(ArrayInfo {
        workspace_bytes,
        index_bytes: (count * INDEX_BYTES_PER_CHUNK) as usize,
        chunks: Some(chunks),
        ..ArrayInfo::new(output.dtype, &output.shape, medium)
    })
}

fn holds_only_zeros(data: &View<'_>) -> bool {
    // The error ends the walk at the first run that has anything else.
    let walk = data.layout.try_for_each_run(&data.layout, |at, _, len| {
        if is_all_zero(&data.bytes[at..at + len]) { Ok(()) } else { Err(()) }
    });
    walk.is_ok()
}

/// The bytes of the element that stands where nothing was written.
fn fill_element(dataset: &H5Dataset) -> rust_hdf5::Result<Vec<u8>> {
    Ok(match dataset.fill_value()? {
        FillValue::UserDefined(element) if element.len() == dataset.element_size() => element,
        _ => vec![0; dataset.element_size()],
    })
}

/// A dataset that the library has open to write, and its file. They are dropped in this order.
pub struct InLibrary {
    pub dataset: H5Dataset,
    pub file: H5File,
}

/// Encodes chunks into a spool on the calling threads, and indexes them at the end.
pub struct ChunkedSink {
    /// The library, which copies the chunks into the file. Without it they are spooled in place.
    library: Option<InLibrary>,
    staged: StagedFile,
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
    output: OutputArray,
    survey: Survey,
    /// What the message of any error begins with.
    place: String,
}

impl ChunkedSink {
    pub fn begin(
        staged: StagedFile,
        site: &Site,
        library: Option<InLibrary>,
        info: ArrayInfo,
        output: &OutputArray,
        survey: Survey,
    ) -> Result<Box<dyn Sink>> {
        let output = output.clone();
        let place = format!("cannot write {}", output.location);
        let (mut filters, fill) = match &library {
            Some(InLibrary { dataset, .. }) => guarded(ErrorKind::Output, &place, || {
                Ok((dataset.filters()?, fill_element(dataset)?))
            })?,
            None => {
                let dataset = Editor::open(&staged)?
                    .read(|objects| Dataset::read(objects, &objects.header_named(&survey.name)?))?;
                (dataset.filters, vec![0; info.dtype.size()])
            }
        };
        let has_stand_in =
            !output.options.updates && filters.last().is_some_and(|filter| filter.id == FILTER_LZ4);
        if has_stand_in {
            filters[1] = zstd::pipeline(false).filters.remove(1);
        }
        let filters = Filters::new(filters)?;
        let chunk = Layout::row_major(info.dtype, info.chunks.as_ref().unwrap_or(&info.shape));
        let grid =
            Layout::row_major(DType::U8, &Region::whole(&info.shape).cells(&chunk.shape).shape);
        let spool =
            Spool::open(site, staged.file(), grid.shape.iter().product(), library.is_none())?;
        Ok(Box::new(Self {
            library,
            staged,
            spool,
            filters,
            has_stand_in,
            chunk,
            grid,
            fill,
            info,
            output,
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
        let len = checked_bytes(self.chunk.dtype, &self.chunk.shape)? as u32;
        let mut total = 0;
        for part in ChunkPart::all(region, &self.chunk.shape) {
            let number = self.grid.position(&part.position);
            let data = data.slice(&part.region.relative_to(region));
            if holds_only_zeros(&data) && self.spool.slot(number)?.is_none() {
                continue;
            }
            total +=
                self.spool.put_part(number, len, part.layout_in(&self.chunk), &data, workspace)?;
        }
        Ok(total)
    }

    /// Whether the dataset is added to and has the chunk at `position`, which it then cannot lose.
    fn had_chunk(&self, position: &[usize]) -> bool {
        let Some(library) = &self.library else { return false };
        self.output.options.updates && library.dataset.read_chunk_raw_at(&wide(position)).is_ok()
    }

    /// Whether `chunk`, which is in the file's byte order, need not be stored. It is left as it was.
    fn is_negligible(&self, chunk: &mut [u8]) -> bool {
        let options = &self.output.options;
        // Only a norm depends on the order of the bytes.
        let must_swap = options.drop_below.is_some() && self.survey.is_big_endian();
        let swap_if_needed = |bytes: &mut [u8]| {
            if must_swap {
                ViewMut { bytes, layout: self.chunk.clone() }.swap_bytes();
            }
        };
        swap_if_needed(chunk);
        let is_negligible = options.leaves_out(chunk, self.info.dtype, &self.fill);
        swap_if_needed(chunk);
        is_negligible
    }

    /// Spools the whole `chunk` at `position`, unless it can be left out. Returns the bytes written.
    fn store(&self, position: &[usize], chunk: &mut [u8]) -> Result<u64> {
        let number = self.grid.position(position);
        // A chunk is counted as dropped when it is found negligible, so one that must stay is not asked.
        // Otherwise the cheaper question comes first.
        let is_left_out = match self.output.options.drop_below {
            Some(_) => !self.had_chunk(position) && self.is_negligible(chunk),
            None => self.is_negligible(chunk) && !self.had_chunk(position),
        };
        if is_left_out {
            self.spool.remove(number)?;
            return Ok(0);
        }
        if self.filters.is_empty() {
            self.spool.put(number, chunk, 0)?;
            return Ok(chunk.len() as u64);
        }
        let (encoded, filter_mask) =
            guarded(ErrorKind::Io, &self.place, || self.filters.encode(chunk))?;
        self.spool.put(number, &encoded, filter_mask)?;
        Ok(encoded.len() as u64)
    }

    /// Has the library store and index the spooled chunks, and closes the file.
    fn copy_chunks(&self, library: InLibrary) -> Result<()> {
        let InLibrary { file, dataset } = library;
        let Self { staged, spool, filters, info, place, .. } = self;
        let mut stored = Vec::new();
        let mut writeback = Tail::new(staged.file());
        for (number, position) in Region::whole(&self.grid.shape).indices().enumerate() {
            let Some(slot) = spool.slot(number)? else { continue };
            stored.resize(slot.len as usize, 0);
            spool.read(slot, &mut stored)?;
            guarded(ErrorKind::Io, place, || {
                if filters.is_empty() {
                    dataset.write_chunk_at(&wide(&position), &stored)
                } else {
                    dataset.write_chunk_raw_at(&wide(&position), &stored, slot.filter_mask)
                }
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
        let grid = &self.grid.shape[..];
        let shape = &self.chunk.shape[..];
        let mut stored = Vec::new();
        for number in 0..grid.iter().product() {
            stored.extend(self.spool.slot(number)?.map(|slot| (number, slot)));
        }
        Chunks { stored, grid, shape }.attach(&self.staged, name, self.spool.end())
    }
}

impl Sink for ChunkedSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        !self.output.options.updates
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        if self.info.medium == Medium::Plain {
            return self.write_parts(region, data, workspace);
        }
        let bytes = &mut workspace[..checked_bytes(self.chunk.dtype, &self.chunk.shape)?];
        let mut total = 0;
        for part in ChunkPart::all(region, &self.chunk.shape) {
            if !part.fills_chunk(&self.info.shape) {
                // A box that covers only part of a chunk joins what other boxes put there.
                self.load(&part.position, bytes)?;
            } else if part.region != part.cell {
                ViewMut { bytes, layout: self.chunk.clone() }.fill(&self.fill);
            }
            ViewMut { bytes, layout: part.layout_in(&self.chunk) }
                .copy_from(&data.slice(&part.region.relative_to(region)));
            total += self.store(&part.position, bytes)?;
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
        for part in ChunkPart::all(region, &self.chunk.shape) {
            let layout = part.layout_in(&self.chunk);
            let into = &mut into.slice(&part.region.relative_to(region));
            if self.info.medium == Medium::Plain {
                total += self.spool.read_part(
                    self.grid.position(&part.position),
                    layout,
                    into,
                    workspace,
                )?;
                continue;
            }
            let bytes = &mut workspace[..checked_bytes(self.chunk.dtype, &self.chunk.shape)?];
            total += self.load(&part.position, bytes)?;
            into.copy_from(&View { bytes, layout });
        }
        Ok(total)
    }

    fn commit(mut self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        let library = self.library.take();
        let name = &self.survey.name;
        let Some(library) = library else {
            self.index_chunks(name)?;
            return self.staged.commit(seal);
        };
        self.copy_chunks(library)?;
        if self.has_stand_in {
            zstd::replace_stand_in(&self.staged, name)?;
        }
        if let Some(attachment) = &self.survey.attachment {
            attachment.apply(&mut Editor::open(&self.staged)?)?;
        }
        self.staged.commit(seal)
    }
}
