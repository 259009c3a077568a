//! Opens a dataset with the reader that suits its layout, and as the program that wrote it means it.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use einstream_tensor::{
    ArrayInfo, DType, Dims, Error, ErrorKind, Layout, Medium, Region, Result, Scalar, View,
    ViewMut, checked_bytes,
};
use rust_hdf5::format::FormatResult;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;

use super::attributes::Attributes;
use super::chunked::{Chunked, Storage};
use super::dataset::{Dataset, NO_ADDRESS};
use super::filters::Filters;
use super::groups::Place;
use super::index::Index;
use super::netcdf::{self, Catalogue};
use super::objects::{Header, Objects};
use super::patchwork::{Patch, Patchwork};
use super::search::{LINK_PREFIX, referred_file};
use super::selection::Selection;
use super::writers::open_to_read;
use super::{absolute, external, guarded, virtual_dataset};
use crate::bytes::SharedFolder;
use crate::formats::cf::{self, Attribute, Decoding};
use crate::formats::contiguous::Contiguous;
use crate::formats::{InputFile, Opened, Visitor, foreign, header_charge, which_array};
use crate::{Location, Source, read_to_vec};

/// As many links to other files as libhdf5 follows.
const MAX_DEPTH: usize = 16;

/// The memory that a byte of a group's links takes once they are decoded.
const BYTES_PER_METADATA_BYTE: usize = 4;

/// What `info` says of an array that MATLAB wrote.
const MATLAB_NOTE: &str = "axes as h5py shows them, the reverse of MATLAB's";

/// A dataset that needs more workspace is too large to hold the shape of an empty MATLAB matrix.
const MAX_SHAPE_WORKSPACE_BYTES: usize = 4 << 20;

/// A file that is open to be read, with what is found out about it at most once.
pub struct Container {
    /// Where the files that it refers to are found.
    pub folder: SharedFolder,
    pub objects: Objects,
    is_netcdf: OnceCell<bool>,
    catalogue: OnceCell<Catalogue>,
}

/// A file that names a dataset in another.
#[derive(Clone, Copy)]
pub struct Referrer<'a> {
    pub folder: &'a SharedFolder,
    pub path: &'a Path,
    /// The variable that names further folders to look in.
    pub variable: &'a str,
    /// How many references led to it.
    pub depth: usize,
}

fn find_referred(referrer: Referrer<'_>, file: &str, name: &str) -> Result<Location> {
    if referrer.depth >= MAX_DEPTH {
        return Err(Error::input("its references to other datasets run in a circle"));
    }
    let path = match file {
        "." => Some(referrer.path.into()),
        _ => referred_file(&**referrer.folder, referrer.path, file, referrer.variable),
    };
    let missing = || {
        Error::new(ErrorKind::NotFound, format!("its data is in the file {file}, which is missing"))
    };
    Ok(Location::new(path.ok_or_else(missing)?, Some(name)))
}

/// The stored numbers of the dataset `name` in `file`, and where that turned out to be.
pub fn open_referred(referrer: Referrer<'_>, file: &str, name: &str) -> Result<(Opened, Location)> {
    let location = find_referred(referrer, file, name)?;
    let container = Container::open(referrer.folder, &location.path)?;
    let opened = container.dataset(&location, referrer.depth + 1, Meaning::Stored)?;
    Ok((opened, location))
}

/// The stored numbers of a dataset that was open before. Any thread may call this.
pub fn reopen(folder: &SharedFolder, location: &Location) -> Result<Box<dyn Source>> {
    let container = Container::of(folder, Objects::open(folder.open(&location.path)?)?);
    Ok(container.dataset(location, 0, Meaning::Stored)?.source)
}

pub fn open(folder: &SharedFolder, location: &Location) -> Result<Opened> {
    Container::open(folder, &location.path)?.dataset(location, 0, Meaning::Intended)
}

pub fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let container = Container::open(&input.folder, &input.path)?;
    for (name, address) in container.arrays()? {
        let location = Location::new(&input.path, Some(&name));
        let open = || {
            let header = container.guarded(&location, || container.objects.header(address))?;
            container.intended(&location, &header, &container.attributes(&location, &header)?, 0)
        };
        visit(Some(name), open());
    }
    Ok(())
}

/// How a dataset is to be read.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    /// As HDF5 has it, which is how a virtual dataset sees its sources.
    Stored,
    /// As netCDF or MATLAB means it, if one of them wrote it.
    Intended,
}

impl Container {
    pub fn open(folder: &SharedFolder, path: &Path) -> Result<Self> {
        Ok(Self::of(folder, open_to_read(&**folder, path)?))
    }

    pub fn of(folder: &SharedFolder, objects: Objects) -> Self {
        let folder = Arc::clone(folder);
        Self { folder, objects, is_netcdf: OnceCell::new(), catalogue: OnceCell::new() }
    }

    /// Reads some of the file's structure, for a dataset that messages call `place`.
    pub fn guarded<T>(
        &self,
        place: impl std::fmt::Display,
        read: impl FnOnce() -> FormatResult<T>,
    ) -> Result<T> {
        guarded(ErrorKind::Input, place, || Ok(read()?))
    }

    pub fn is_netcdf(&self) -> FormatResult<bool> {
        if self.is_netcdf.get().is_none() {
            _ = self.is_netcdf.set(netcdf::is_netcdf(&self.objects)?);
        }
        Ok(self.is_netcdf.get() == Some(&true))
    }

    pub fn catalogue(&self) -> FormatResult<&Catalogue> {
        match self.catalogue.get() {
            Some(catalogue) => Ok(catalogue),
            None => Catalogue::read(&self.objects).map(|read| self.catalogue.get_or_init(|| read)),
        }
    }

    /// The name and the address of each array, sorted by name.
    fn arrays(&self) -> Result<Vec<(String, u64)>> {
        let mut arrays = Vec::new();
        self.guarded(self.objects.file.path().display(), || {
            self.objects.for_each_dataset(&mut |name, header| {
                let attributes = Attributes::read(&self.objects, &header);
                if !attributes.is_ok_and(|attributes| netcdf::is_bare_dimension(&attributes)) {
                    arrays.push((netcdf::undisguised(&name), header.address));
                }
                Ok(())
            })
        })?;
        arrays.sort();
        Ok(arrays)
    }

    pub fn names(&self) -> Result<Vec<Option<String>>> {
        Ok(self.arrays()?.into_iter().map(|(name, _)| Some(name)).collect())
    }

    fn attributes(&self, location: &Location, header: &Header) -> Result<Attributes<'_>> {
        self.guarded(location, || Attributes::read(&self.objects, header))
    }

    /// The error for a `name` that is no array's.
    fn no_such_array(&self, location: &Location, name: &str) -> Result<Error> {
        Ok(which_array(&location.path, Some(name), &self.names()?))
    }

    /// The dataset at `location`, which is in this file or is linked from it. `depth` counts the
    /// references that led here.
    fn dataset(&self, location: &Location, depth: usize, meaning: Meaning) -> Result<Opened> {
        let name = absolute(location.name().unwrap_or_default());
        match self.guarded(location, || self.objects.find(&name))? {
            Place::Here { header, .. } if meaning == Meaning::Stored && header.is_dataset() => {
                let dataset = self.guarded(location, || Dataset::read(&self.objects, &header))?;
                self.stored(location, &dataset, depth)
            }
            Place::Here { header, passes_soft_link } => {
                let header_bytes =
                    header_charge(BYTES_PER_METADATA_BYTE * self.objects.bytes_read());
                let opened = self.variable(location, &name, header, depth)?;
                let is_indirect = opened.is_indirect || passes_soft_link;
                Ok(Opened { is_indirect, header_bytes, ..opened })
            }
            Place::Elsewhere { file, name } => {
                let folder = &self.folder;
                let referrer =
                    Referrer { folder, path: &location.path, variable: LINK_PREFIX, depth };
                let linked = find_referred(referrer, &file, &name).and_then(|linked| {
                    Self::open(folder, &linked.path)?.dataset(&linked, depth + 1, meaning)
                });
                let linked = linked.map_err(|error| error.within(location))?;
                Ok(Opened { is_indirect: true, ..linked })
            }
            Place::Nowhere => Err(self.no_such_array(location, &name)?),
        }
    }

    /// The array that users know by `name`, which leads to `header`, with the names of its dimensions.
    fn variable(
        &self,
        location: &Location,
        name: &str,
        mut header: Header,
        depth: usize,
    ) -> Result<Opened> {
        let mut attributes = self.attributes(location, &header)?;
        if !header.is_dataset() {
            if is_sparse_matrix(&attributes) {
                return Err(foreign::sparse_matrix(location));
            }
            return Err(self.no_such_array(location, name)?);
        }
        if netcdf::is_bare_dimension(&attributes) {
            header = match self.guarded(location, || self.objects.find(&netcdf::disguised(name)))? {
                Place::Here { header, .. } if header.is_dataset() => header,
                _ => {
                    let error = self.no_such_array(location, name)?;
                    return Err(
                        error.advising("that name is a netCDF dimension, which has no values")
                    );
                }
            };
            attributes = self.attributes(location, &header)?;
        }
        let opened = self.intended(location, &header, &attributes, depth)?;
        let rank = opened.source.info().shape.len();
        let dimensions = self.guarded(location, || {
            netcdf::dimension_names(&self.objects, name, &attributes, rank)
        })?;
        Ok(Opened { dimensions, ..opened })
    }

    /// What the attributes of a dataset of `dtype` say of its stored numbers. Plain HDF5 gives them no
    /// meaning, whatever they are called.
    pub fn decoding(
        &self,
        dtype: DType,
        attributes: &Attributes<'_>,
    ) -> FormatResult<Option<Decoding>> {
        match Decoding::of(dtype, &|name| attributes.get(name)) {
            Some(decoding) if netcdf::has_scales(attributes) || self.is_netcdf()? => {
                Ok(Some(decoding))
            }
            _ => Ok(None),
        }
    }

    /// The dataset with this `header`, as netCDF or MATLAB means it.
    fn intended(
        &self,
        location: &Location,
        header: &Header,
        attributes: &Attributes<'_>,
        depth: usize,
    ) -> Result<Opened> {
        let dataset = self.guarded(location, || Dataset::read(&self.objects, header))?;
        if attributes.has("MATLAB_object_decode") {
            let class = attributes.text("MATLAB_class").unwrap_or_default();
            return Err(Error::input(format!(
                "{location} is a MATLAB {class} object, whose values are not in it; convert it to a numeric array in MATLAB"
            )));
        }
        let mut opened = self.stored(location, &dataset, depth)?;
        let dtype = opened.source.info().dtype;
        opened.decoding = self.guarded(location, || self.decoding(dtype, attributes))?;

        let can_be_short = dataset.largest_shape.contains(&None) && netcdf::has_scales(attributes);
        let full_shape = self.guarded(location, || {
            if !can_be_short || !self.is_netcdf()? {
                return Ok(None);
            }
            let catalogue = self.catalogue()?;
            Ok(catalogue.at(header.address).map(|variable| catalogue.shape(variable)))
        })?;
        if let Some(shape) = full_shape.filter(|shape| *shape != dataset.shape) {
            checked_bytes(dtype, &shape).map_err(|error| error.within(location))?;
            let fill = match attributes.get("_FillValue") {
                Some(Attribute::Numbers(_, values)) if !values.is_empty() => values[0],
                _ => cf::default_fill(dtype),
            };
            opened.source = padded(opened.source, &shape, fill);
        }
        if attributes.has("MATLAB_class") {
            opened.note = Some(MATLAB_NOTE);
            if attributes.integers("MATLAB_empty").iter().any(|&flag| flag != 0) {
                let class = attributes.text("MATLAB_class").unwrap_or_default();
                opened.source = matlab_empty(&*opened.source, &class)
                    .map_err(|error| error.within(location))?;
            }
        } else if self.objects.base > 0 && self.objects.file.has_magic(0, b"MATLAB") {
            opened.note = Some(MATLAB_NOTE);
        }
        Ok(opened)
    }

    /// The stored numbers of `dataset`.
    fn stored(&self, location: &Location, dataset: &Dataset, depth: usize) -> Result<Opened> {
        let within = |error: Error| error.within(location);
        if dataset.is_null {
            return Err(within(Error::input("it is an empty placeholder, with no shape")));
        }
        let (dtype, is_big_endian) = dataset.element.clone().map_err(within)?;
        let bytes = checked_bytes(dtype, &dataset.shape).map_err(within)?;
        let layout = Layout::row_major(dtype, &dataset.shape);
        let file = &*self.objects.file;
        let mut fill = dataset.fill(dtype);
        if is_big_endian {
            fill.chunks_mut(dtype.real().size()).for_each(<[u8]>::reverse);
        }
        match dataset.layout {
            DataLayoutMessage::Contiguous { .. } if !dataset.segments.is_empty() && bytes > 0 => {
                let mut opened = external::open(
                    &self.folder,
                    file.path(),
                    &dataset.segments,
                    layout,
                    is_big_endian,
                )
                .map_err(within)?;
                opened.origins.splice(..0, file.origin());
                Ok(opened)
            }
            DataLayoutMessage::Contiguous { address, .. } if address != NO_ADDRESS && bytes > 0 => {
                let offset = self.objects.base.saturating_add(address) as usize;
                Contiguous::open(&self.objects.file, Layout { offset, ..layout }, is_big_endian)
            }
            DataLayoutMessage::Contiguous { .. } => {
                Ok(Opened::in_file(Patchwork::new(dtype, &dataset.shape, fill, Vec::new()), file))
            }
            DataLayoutMessage::Compact { ref data, .. } => {
                if data.len() < bytes {
                    return Err(within(Error::input("it is damaged: its data is cut short")));
                }
                let info = ArrayInfo::new(dtype, &dataset.shape, Medium::Plain);
                Ok(Opened::in_file(
                    Compact { bytes: data.clone(), layout, is_big_endian, info },
                    file,
                ))
            }
            DataLayoutMessage::Virtual { heap_address, heap_index, .. } => {
                let resolved =
                    virtual_dataset::resolve(self, heap_address, heap_index, &dataset.shape, depth)
                        .map_err(within)?;
                checked_bytes(dtype, &resolved.shape).map_err(within)?;
                let mut opened = Opened::in_file(
                    Patchwork::new(dtype, &resolved.shape, fill, resolved.patches),
                    file,
                );
                opened.origins.extend(resolved.origins);
                Ok(Opened { is_indirect: true, ..opened })
            }
            DataLayoutMessage::ChunkedV3 { .. } | DataLayoutMessage::ChunkedV4 { .. } => {
                self.chunked(location, dataset, dtype, is_big_endian)
            }
        }
    }

    fn chunked(
        &self,
        location: &Location,
        dataset: &Dataset,
        dtype: DType,
        is_big_endian: bool,
    ) -> Result<Opened> {
        let filters =
            Filters::new(dataset.filters.clone()).map_err(|error| error.within(location))?;
        let chunks = dataset.chunks().unwrap_or_default();
        let chunk_bytes =
            checked_bytes(dtype, &chunks).ok().and_then(|bytes| u32::try_from(bytes).ok());
        let chunk_bytes =
            chunk_bytes.filter(|&bytes| bytes > 0 && chunks.len() == dataset.shape.len());
        let chunk_bytes = chunk_bytes.ok_or_else(|| {
            Error::input(format!(
                "{location} has chunks of {chunks:?}; they must be under 4 GiB and not empty"
            ))
        })?;
        let index =
            self.guarded(location, || Index::read(&self.objects, dataset, &chunks, chunk_bytes))?;
        let names = filters.names();
        let stored_share = index.stored_share();
        let storage = Storage {
            file: self.objects.file.clone(),
            index,
            filters,
            has_plain_edges: dataset.layout.dont_filter_partial_bound_chunks(),
            is_big_endian,
            fill: dataset.fill(dtype),
        };
        let info = ArrayInfo::new(dtype, &dataset.shape, Medium::Plain);
        let source = Chunked::new(storage, info, chunks, location.to_string());
        Ok(Opened { filters: names, stored_share, ..Opened::in_file(source, &*self.objects.file) })
    }
}

/// Whether a group is a sparse matrix, as MATLAB, h5sparse or AnnData stores one.
fn is_sparse_matrix(attributes: &Attributes<'_>) -> bool {
    attributes.has("MATLAB_sparse")
        || attributes.has("h5sparse_format")
        || matches!(attributes.text("encoding-type").as_deref(), Some("csr_matrix" | "csc_matrix"))
}

/// `source` in the first corner of an array of `shape`, whose other elements are `fill`.
fn padded(source: Box<dyn Source>, shape: &[usize], fill: Scalar) -> Box<dyn Source> {
    let ArrayInfo { dtype, shape: written, .. } = source.info().clone();
    let mut element = vec![0; dtype.size()];
    fill.write(dtype, &mut element);
    let patch = (!written.contains(&0))
        .then(|| Patch::new(source.into(), Selection::whole(&written), Selection::whole(&written)));
    Box::new(Patchwork::new(dtype, shape, element, patch.into_iter().collect()))
}

/// An empty matrix of MATLAB's `class`. Its dataset, `extents`, holds its shape in place of elements.
fn matlab_empty(extents: &dyn Source, class: &str) -> Result<Box<dyn Source>> {
    let dtype = match class {
        "double" => Some(DType::F64),
        "single" => Some(DType::F32),
        // As for a logical matrix that is not empty.
        "logical" => Some(DType::U8),
        _ => DType::all().find(|dtype| dtype.name() == class),
    };
    let dtype =
        dtype.ok_or_else(|| Error::input(format!("it is an empty MATLAB {class}, not numbers")))?;
    let info = extents.info();
    let whole = Region::whole(&info.shape);
    let mut shape = Dims::new();
    if whole.len() <= einstream_tensor::MAX_RANK
        && info.workspace_bytes <= MAX_SHAPE_WORKSPACE_BYTES
    {
        let bytes = read_to_vec(extents, &whole)?;
        let extent = |element| {
            <u64 as einstream_tensor::Element>::from_scalar(Scalar::read(info.dtype, element))
        };
        shape.extend(bytes.chunks(info.dtype.size()).rev().map(|element| extent(element) as usize));
    }
    if !shape.contains(&0) {
        return Err(Error::input(
            "it is damaged: MATLAB marks it as empty, but it has no empty axis",
        ));
    }
    checked_bytes(dtype, &shape)?;
    Ok(Box::new(Patchwork::new(dtype, &shape, vec![0; dtype.size()], Vec::new())))
}

/// A dataset that lies in its header, and so is under 64 KiB.
struct Compact {
    bytes: Vec<u8>,
    layout: Layout,
    is_big_endian: bool,
    info: ArrayInfo,
}

impl Source for Compact {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        into.copy_from(&View { bytes: &self.bytes, layout: self.layout.slice(region) });
        if self.is_big_endian {
            into.swap_bytes();
        }
        Ok((region.len() * self.info.dtype.size()) as u64)
    }
}
