//! What an output file holds already, and what of that must be kept.

use std::path::Path;

use einstream_tensor::{Dims, Error, ErrorKind, Result};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{H5File, LinkClass};

use super::objects::Objects;
use super::{absolute, components, datatype, guarded, names, netcdf, open_file, superblock_offset};
use crate::Location;
use crate::destination::{Target, exists_error};
use crate::format::which_array;
use crate::raw::RawFile;
use crate::staging::is_occupied;

/// The name of an array for which none was given.
const DEFAULT_NAME: &str = "/result";

/// What is at the target already.
pub struct Survey {
    pub name: String,
    pub replaces: bool,
    /// The length of the file, if it holds anything else.
    pub kept_bytes: u64,
    /// The memory that the library takes to open such a file for writing.
    pub catalogue_bytes: usize,
    /// The dataset that is there, if it takes the new values itself and so keeps its attributes.
    pub updated: Option<Updated>,
}

/// How a dataset that is updated is stored.
pub struct Updated {
    pub chunks: Option<Dims<usize>>,
    pub is_filtered: bool,
}

/// Only a dataset that lies in this file, in our byte order, and keeps its storage can be updated.
fn updated(file: &H5File, name: &str, target: &Target) -> Result<Updated> {
    let (dataset, options) =
        (guarded(ErrorKind::Input, &target.location, || file.dataset(name))?, &target.options);
    let refuse = |why: &str| {
        Err(Error::request(format!("cannot add to {} in place: {why}", target.location)))
    };
    if options.chunks.is_some() || options.compression.is_some() {
        return refuse("beta keeps its chunks and compression, so leave those out");
    }
    let objects = Objects::open(RawFile::open(&target.location.path)?)?;
    let (layout, stored_type, filters) = guarded(ErrorKind::Input, &target.location, || {
        Ok((objects.layout(name)?, dataset.datatype()?, dataset.filters()?))
    })?;
    let is_own = !matches!(
        layout,
        None | Some(DataLayoutMessage::Virtual { .. } | DataLayoutMessage::Compact { .. })
    );
    if !is_own
        || datatype::decode(&stored_type)?.1
        || dataset.external_files().is_ok_and(|files| !files.is_empty())
    {
        return refuse(
            "it is big-endian, compact, virtual or in another file; copy it to a plain dataset first",
        );
    }
    // Readers would take the edge chunks that the sink has filtered for plain ones.
    let has_plain_edges = layout.is_some_and(|layout| layout.dont_filter_partial_bound_chunks());
    if has_plain_edges && !filters.is_empty() {
        return refuse("its edge chunks skip its filters; copy it to a plain dataset first");
    }
    if netcdf::decode(
        &dataset,
        super::open_raw(&Location::new(&target.location.path, Some(name)))?.source,
    )
    .1
    {
        return refuse("it is a packed or masked netCDF variable");
    }
    let chunks =
        dataset.chunk_dims().map(|dims| dims.iter().map(|&extent| extent as usize).collect());
    Ok(Updated { chunks, is_filtered: !filters.is_empty() })
}

pub fn survey(target: &Target) -> Result<Survey> {
    let path = &target.location.path;
    let given = target.location.name().map(absolute).filter(|name| name != "/");
    if !is_occupied(path)? {
        return Ok(Survey {
            name: given.unwrap_or(DEFAULT_NAME.into()),
            replaces: false,
            kept_bytes: 0,
            catalogue_bytes: 0,
            updated: None,
        });
    }
    let raw = RawFile::open(path)?;
    if superblock_offset(&raw).is_none() {
        let message = format!(
            "{} exists and is not an HDF5 file; remove it or choose another output",
            path.display()
        );
        return Err(Error::new(ErrorKind::Exists, message));
    }
    let file = open_file(path)?;
    let name = match (given, &names(&file, path)?[..]) {
        (Some(name), _) => name,
        (None, []) => DEFAULT_NAME.into(),
        (None, [Some(only)]) => only.clone(),
        (None, names) => return Err(which_array(path, None, names)),
    };
    let parts: Vec<_> = components(&name).collect();
    let (mut group, mut holds_more, mut replaces) =
        (file.root_group(), file.userblock_size() > 0, false);
    for (depth, part) in parts.iter().enumerate() {
        let (links, attributes) = guarded(ErrorKind::Input, path.display(), || {
            Ok((group.link_names()?, group.attr_names()?))
        })?;
        holds_more |= !attributes.is_empty() || links.iter().any(|link| link != part);
        if !links.iter().any(|link| link == part) {
            break;
        }
        let here = format!("/{}", parts[..=depth].join("/"));
        let refuse = |why: &str| {
            Err(Error::new(
                ErrorKind::Exists,
                format!("{}:{here} {why}; choose another name", path.display()),
            ))
        };
        let is_last = depth + 1 == parts.len();
        match (file.dataset(&here).is_ok(), group.link_class(part)) {
            (true, _) if is_last => replaces = true,
            (true, _) => return refuse("is an array, not a group"),
            _ if is_last => return refuse("exists and is not an array"),
            (_, Ok(LinkClass::Hard)) => {
                group = guarded(ErrorKind::Input, path.display(), || group.group(part))?
            }
            _ => return refuse("is a link, through which einstream does not write"),
        }
    }
    if replaces && !target.options.overwrite && !target.options.updates {
        return Err(exists_error(&Location::new(path, Some(&name))));
    }
    let updated = target.options.updates.then(|| updated(&file, &name, target)).transpose()?;
    let kept_bytes = if holds_more || updated.is_some() { raw.len() } else { 0 };
    let catalogue_bytes =
        if kept_bytes > 0 { catalogue_bytes(&file, path, kept_bytes)? } else { 0 };
    Ok(Survey { name, replaces, kept_bytes, catalogue_bytes, updated })
}

/// To write to a file, the library loads every object and every chunk index in it.
fn catalogue_bytes(file: &H5File, path: &Path, file_bytes: u64) -> Result<usize> {
    /// Both as measured.
    const PER_DATASET: f64 = 6144.0;
    const PER_CHUNK: f64 = 96.0;
    /// A chunk takes at least its address in the file, which bounds a sparse grid.
    const FILE_BYTES_PER_CHUNK: f64 = 9.0;
    /// This much fits in what the command is allowed beside its budget.
    const FREE: f64 = (4 << 20) as f64;
    let chunks_of = |name: &String| {
        let dataset = file.dataset(name).ok()?;
        let (chunks, shape) = (dataset.chunk_dims()?, dataset.shape().ok()?);
        Some(
            shape
                .iter()
                .zip(chunks)
                .map(|(extent, chunk)| extent.div_ceil(chunk.max(1)) as f64)
                .product::<f64>(),
        )
    };
    let (names, chunks) = guarded(ErrorKind::Input, path.display(), || {
        let names = file.dataset_names()?;
        Ok((names.len() as f64, names.iter().filter_map(chunks_of).sum::<f64>()))
    })?;
    Ok((names * PER_DATASET + chunks.min(file_bytes as f64 / FILE_BYTES_PER_CHUNK) * PER_CHUNK
        - FREE) as usize)
}
