//! Opens a dataset with the reader that suits its layout.

use einstream_tensor::{ArrayInfo, Dims, Error, ErrorKind, Layout, Medium, Result, checked_bytes};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{FillValue, H5Dataset, Hdf5Error};

use super::chunked::{Chunked, Storage};
use super::fallback::{Fallback, check_virtual_sources};
use super::filters::Filters;
use super::index::Index;
use super::objects::Objects;
use super::{absolute, datatype, guarded, names, open_file};
use crate::Location;
use crate::format::{Opened, which_array};
use crate::raw::RawFile;
use crate::strided::Contiguous;

pub fn open(location: &Location) -> Result<Opened> {
    let (path, name) = (&location.path, absolute(location.name().unwrap_or_default()));
    let file = open_file(path)?;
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

    let objects = Objects::open(RawFile::open(path)?)?;
    match guarded(ErrorKind::Input, location, || Ok(objects.layout(&name)?))? {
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
        layout => {
            if matches!(layout, Some(DataLayoutMessage::Virtual { .. }) | None) {
                check_virtual_sources(&dataset, path).map_err(within)?;
            }
            Ok(Opened::plain(Fallback::new(dataset, info, location.to_string())))
        }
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
        Ok((dataset.filters()?, dataset.fill_value()?, dataset.max_shape()?))
    })?;
    let filters = Filters::new(filters).map_err(|error| error.within(location))?;
    let fill = match fill {
        FillValue::UserDefined(element) if element.len() == info.dtype.size() => element,
        _ => vec![0; info.dtype.size()],
    };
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
    Ok(Opened { source, filters: names, stored_share })
}
