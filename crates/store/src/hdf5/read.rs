//! Opens a dataset with the reader that suits its layout.

use std::path::Path;

use einstream_tensor::{ArrayInfo, Dims, Error, ErrorKind, Layout, Medium, Result, checked_bytes};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{H5Dataset, Hdf5Error};

use super::chunked::{Chunked, Storage};
use super::fallback::Fallback;
use super::filters::Filters;
use super::index::Index;
use super::objects::{Objects, Place};
use super::{absolute, datatype, fill_element, guarded, names, open_file};
use crate::Location;
use crate::folder_of;
use crate::format::{Opened, which_array};
use crate::raw::RawFile;
use crate::strided::Contiguous;

/// As many links to other files as libhdf5 follows.
const MAX_DEPTH: usize = 16;

/// Opens the dataset `name` in `file`, to which the file at `from` refers.
pub fn open_referred(from: &Path, (file, name): (&str, &str), depth: usize) -> Result<Opened> {
    let given = Path::new(file);
    let beside = [given, Path::new(given.file_name().unwrap_or_default())]
        .map(|part| folder_of(from).join(part));
    let found = if file == "." {
        Some(from)
    } else {
        beside.iter().map(|p| &**p).chain([given]).find(|p| p.is_file())
    };
    let missing = || {
        Error::new(
            ErrorKind::NotFound,
            format!("its data is in the file {}, which is missing", file.escape_debug()),
        )
    };
    if depth >= MAX_DEPTH {
        return Err(Error::input("its references to other datasets run in a circle"));
    }
    open(&Location::new(found.ok_or_else(missing)?, Some(name)), depth + 1)
}

/// `depth` counts the references that led here.
pub fn open(location: &Location, depth: usize) -> Result<Opened> {
    let (path, name) = (&location.path, absolute(location.name().unwrap_or_default()));
    let file = open_file(path)?;
    let objects = Objects::open(RawFile::open(path)?)?;
    let layout = match guarded(ErrorKind::Input, location, || Ok(objects.locate(&name)?))? {
        Some(Place::Here(layout)) => Some(layout),
        Some(Place::Elsewhere { file, name }) => {
            return open_referred(path, (&file, &name), depth)
                .map_err(|error| error.within(location));
        }
        None => None,
    };
    let dataset = guarded(ErrorKind::Input, location, || match file.dataset(&name) {
        Err(Hdf5Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    });
    let Some(dataset) = dataset? else {
        return Err(which_array(path, Some(&name), &names(&file, path)?));
    };
    let (stored_type, shape) =
        guarded(ErrorKind::Input, location, || Ok((dataset.datatype()?, dataset.shape()?)))?;
    let within = |error: Error| error.within(location);
    if dataset.is_null() {
        return Err(within(Error::input("it is an empty placeholder, with no shape")));
    }
    let (dtype, is_big_endian) = datatype::decode(&stored_type).map_err(within)?;
    let shape: Dims<usize> = shape.iter().map(|&extent| extent as usize).collect();
    let bytes = checked_bytes(dtype, &shape).map_err(within)?;
    let info = ArrayInfo::new(dtype, &shape, Medium::Plain);

    match layout {
        // Unallocated and external storage have no address.
        Some(DataLayoutMessage::Contiguous { address, .. }) if address != u64::MAX && bytes > 0 => {
            let layout = Layout {
                offset: objects.base.saturating_add(address) as usize,
                ..Layout::row_major(dtype, &shape)
            };
            Ok(Opened::plain(Contiguous::new(objects.file, layout, is_big_endian)?))
        }
        Some(
            layout @ (DataLayoutMessage::ChunkedV3 { .. } | DataLayoutMessage::ChunkedV4 { .. }),
        ) => open_chunked(location, &dataset, (objects, layout), info, is_big_endian),
        _ => Ok(Opened::plain(Fallback::new(dataset, info, location, depth).map_err(within)?)),
    }
}

fn open_chunked(
    location: &Location,
    dataset: &H5Dataset,
    (objects, layout): (Objects, DataLayoutMessage),
    info: ArrayInfo,
    is_big_endian: bool,
) -> Result<Opened> {
    let (filters, fill, largest_shape) = guarded(ErrorKind::Input, location, || {
        Ok((dataset.filters()?, fill_element(dataset)?, dataset.max_shape()?))
    })?;
    let filters = Filters::new(filters).map_err(|error| error.within(location))?;
    let chunks: Dims<usize> =
        dataset.chunk_dims().iter().flatten().map(|&extent| extent as usize).collect();
    let chunk_bytes =
        checked_bytes(info.dtype, &chunks).ok().and_then(|bytes| u32::try_from(bytes).ok());
    let chunk_bytes = chunk_bytes.filter(|&bytes| bytes > 0 && chunks.len() == info.shape.len());
    let chunk_bytes = chunk_bytes.ok_or_else(|| {
        Error::input(format!(
            "{location} has chunks of {chunks:?}; they must be under 4 GiB and not empty"
        ))
    })?;
    let index = guarded(ErrorKind::Input, location, || {
        Ok(Index::read(&objects, &layout, (&info.shape, &largest_shape), (&chunks, chunk_bytes))?)
    })?;
    let (names, stored_share) = (filters.names(), index.stored_share());
    let has_plain_edges = layout.dont_filter_partial_bound_chunks();
    let storage =
        Storage { file: objects.file, index, filters, has_plain_edges, is_big_endian, fill };
    let source = Box::new(Chunked::new(storage, info, chunks, location.to_string()));
    Ok(Opened { source, filters: names, stored_share, note: None })
}
