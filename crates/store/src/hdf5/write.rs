//! Starting a dataset, in a new file or in a copy of one that holds other things.
//!
//! The library is never trusted with the user's own file: a kill between its writes can corrupt
//! the indexes of everything in it.

use einstream_tensor::{ArrayInfo, DType, Error, ErrorKind, Layout, Order, Result, checked_bytes};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{
    DatatypeMessage, FillTime, FilterPipeline, H5Dataset, H5File, H5Group, LibverBound,
};

use super::attachment;
use super::dataset::{Dataset, NO_ADDRESS};
use super::edit::Editor;
use super::sink::{ChunkedSink, chunked_info};
use super::survey::{Survey, survey};
use super::{components, datatype, guarded, netcdf, wide};
use crate::claim::SPOOL;
use crate::destination::{Compression, Prepared, Target};
use crate::netcdf3::has_netcdf_extension;
use crate::staging::Staging;
use crate::strided::{ContiguousSink, file_info};
use crate::{Location, Member, Sink, Site, big_endian};

/// Higher levels gain a few percent on numbers, at several times the cost.
const GZIP_LEVEL: u32 = 1;

/// HDF5's limit.
const MAX_RANK: usize = 32;

pub fn prepare(target: &Target) -> Result<Prepared> {
    let rank = target.shape.len();
    if target.options.order != Order::RowMajor && rank > 1 {
        return Err(Error::request(
            "HDF5 stores arrays in row-major order only; write to an .npy file, or transpose",
        ));
    }
    check_type(target.dtype)?;
    let is_netcdf_type =
        matches!(target.dtype.numpy_kind(), Some('i' | 'u' | 'f')) && target.dtype != DType::F16;
    if has_netcdf_extension(&target.location.path) && !is_netcdf_type && !target.options.updates {
        let dtype = target.dtype;
        return Err(Error::request(format!(
            "netCDF cannot hold {dtype}; choose another --dtype or format"
        )));
    }
    if rank > MAX_RANK {
        return Err(Error::request(format!(
            "HDF5 holds at most {MAX_RANK} axes, not {rank}; write to an .npy file"
        )));
    }
    let survey = survey(target)?;
    let location = Location::new(&target.location.path, Some(&netcdf::undisguised(&survey.name)));
    let mut info = describe(target, &survey)?;
    if is_big_endian(&survey) {
        info = big_endian::describe(info);
    }
    Ok(Prepared {
        location,
        is_spooled: info.chunks.is_some() && spools(target, &survey),
        info,
        copied_bytes: survey.kept_bytes,
        begin,
        adopts: false,
    })
}

/// Whether chunks wait in a spool, rather than go straight into the file. Compressed ones would leave
/// gaps when they are written again, and another program's file may want another kind of index.
fn spools(target: &Target, survey: &Survey) -> bool {
    survey.kept_bytes > 0 || target.options.compression.is_some() || survey.attachment.is_some()
}

fn is_big_endian(survey: &Survey) -> bool {
    survey.updated.as_ref().is_some_and(|updated| updated.is_big_endian)
}

fn describe(target: &Target, survey: &Survey) -> Result<ArrayInfo> {
    let (chunks, is_filtered) = match &survey.updated {
        Some(updated) => (updated.chunks.clone(), updated.is_filtered),
        None => {
            // Only a dataset in chunks can grow.
            let can_grow =
                survey.attachment.as_ref().is_some_and(|axes| axes.is_unlimited.contains(&true));
            let default = || target.default_chunks().iter().map(|&extent| extent.max(1)).collect();
            (
                target.chunks()?.or_else(|| can_grow.then(default)),
                target.options.compression.is_some(),
            )
        }
    };
    let info = match chunks {
        Some(chunks) => chunked_info(target, chunks, is_filtered, spools(target, survey))?,
        None => file_info(Layout::row_major(target.dtype, &target.shape)),
    };
    Ok(ArrayInfo { index_bytes: info.index_bytes.saturating_add(survey.catalogue_bytes), ..info })
}

fn begin(target: &Target, site: &Site, resumes: bool) -> Result<Box<dyn Sink>> {
    let staging = Staging::begin(&target.location.path, site)?;
    // Again, now that no other run can change the file.
    let survey = survey(target)?;
    let swaps = is_big_endian(&survey);
    let sink = begin_in(staging, target, site, survey, resumes)?;
    Ok(if swaps { big_endian::wrap(sink) } else { sink })
}

/// Starts the dataset in the file aside. The sink stores bytes as they come.
fn begin_in(
    staging: Staging,
    target: &Target,
    site: &Site,
    survey: Survey,
    resumes: bool,
) -> Result<Box<dyn Sink>> {
    let (info, place) = (describe(target, &survey)?, format!("cannot write {}", target.location));
    let is_spooled = info.chunks.is_some() && spools(target, &survey);
    if !resumes || is_spooled || !has_dataset(&staging, &survey.name) {
        if !is_spooled {
            // Its slots would point into the file that is emptied.
            _ = std::fs::remove_file(site.hidden(SPOOL));
        }
        staging.reset(survey.kept_bytes > 0)?;
        if let Some(updated) = survey.updated.as_ref().filter(|_| !is_spooled) {
            let bytes = checked_bytes(target.dtype, &target.shape)?;
            if updated.is_unallocated && bytes > 0 {
                Editor::open(&staging)?.allocate_dataset(&survey.name, bytes)?;
            }
        } else {
            if survey.hands_on_attributes {
                // With the dataset, the library would free the heaps that they point into.
                attachment::edit(&mut Editor::open(&staging)?, &survey.name, Vec::clear)?;
            }
            let chunks = info.chunks.as_deref();
            let (file, dataset) =
                guarded(ErrorKind::Output, &place, || create(&staging, target, &survey, chunks))?;
            if is_spooled {
                return ChunkedSink::begin(
                    (staging, site),
                    Some((dataset, file)),
                    info,
                    target,
                    survey,
                );
            }
            drop(dataset);
            guarded(ErrorKind::Output, &place, || file.close_no_sync())?;
            if let Some(attachment) = &survey.attachment {
                attachment.apply(&mut Editor::open(&staging)?)?;
            }
        }
        // No checksum covers what is there so far, and a run that resumes builds on it.
        staging.sync()?;
    }
    if info.chunks.is_some() {
        return ChunkedSink::begin((staging, site), None, info, target, survey);
    }
    let layout = placed(&staging, &survey.name, target.dtype, &target.shape)?;
    // In a copied file, the space may be some that a deleted dataset left.
    let starts_as_zeros = layout.offset as u64 >= survey.kept_bytes;
    ContiguousSink::begin(staging, layout, starts_as_zeros)
}

/// Whether an earlier run left the file aside readable, with the dataset `name` in it.
fn has_dataset(staging: &Staging, name: &str) -> bool {
    Editor::open(staging).is_ok_and(|editor| {
        editor.objects.require_whole().is_ok()
            && editor.read(|objects| objects.header_named(name)).is_ok()
    })
}

/// Where the contiguous dataset `name` lies in the file aside, which is closed.
fn placed(staging: &Staging, name: &str, dtype: DType, shape: &[usize]) -> Result<Layout> {
    let editor = Editor::open(staging)?;
    editor.objects.require_whole()?;
    let dataset = editor.read(|objects| Dataset::read(objects, &objects.header_named(name)?))?;
    let offset = match dataset.layout {
        _ if shape.contains(&0) => 0,
        DataLayoutMessage::Contiguous { address, .. } if address != NO_ADDRESS => {
            editor.objects.base + address
        }
        _ => {
            let path = staging.file().path().display();
            return Err(Error::new(
                ErrorKind::Output,
                format!("cannot write {path}: no space was set aside for {name}"),
            ));
        }
    };
    Ok(Layout { offset: offset as usize, ..Layout::row_major(dtype, shape) })
}

/// Makes the file aside one of `members`, with no data. Returns where each goes.
pub fn lay_out(staging: &Staging, members: &[Member]) -> Result<Vec<Layout>> {
    members.iter().try_for_each(|member| check_type(member.dtype))?;
    guarded(
        ErrorKind::Output,
        format_args!("cannot write {}", staging.file().path().display()),
        || {
            let file =
                H5File::options().no_locking().libver(LibverBound::V18).create(staging.aside())?;
            members
                .iter()
                .try_for_each(|member| add(&file, member, Storage::default()).map(drop))?;
            file.close_no_sync()
        },
    )?;
    members
        .iter()
        .map(|member| placed(staging, &member.name, member.dtype, &member.shape))
        .collect()
}

fn check_type(dtype: DType) -> Result<()> {
    if matches!(dtype, DType::F8E4M3 | DType::F8E5M2) {
        return Err(Error::request(
            "HDF5 cannot hold 8-bit floats; choose another --dtype or format",
        ));
    }
    Ok(())
}

/// Opens the dataset in the file aside, adding it with no data unless it is updated.
fn create(
    staging: &Staging,
    target: &Target,
    survey: &Survey,
    chunks: Option<&[usize]>,
) -> rust_hdf5::Result<(H5File, H5Dataset)> {
    let options = H5File::options().no_locking();
    let file = if survey.kept_bytes > 0 {
        options.open_rw(staging.aside())?
    } else if survey.attachment.is_some() {
        // netCDF adds only to files that keep the order of creation.
        let file = options.libver(LibverBound::V18).track_order(true).create(staging.aside())?;
        let properties = concat!("version=2,einstream=", env!("CARGO_PKG_VERSION"));
        let datatype = DatatypeMessage::fixed_string(properties.len() as u32);
        file.set_attr_typed(netcdf::PROPERTIES, datatype, properties.into())?;
        file
    } else {
        options.libver(LibverBound::V18).create(staging.aside())?
    };
    if survey.updated.is_some() {
        return file.dataset_writer(&survey.name).map(|dataset| (file, dataset));
    }
    if survey.replaces && survey.kept_bytes > 0 {
        file.delete_link(&survey.name)?;
    }
    let mut storage =
        Storage { chunks, compression: target.options.compression, is_unlimited: &[] };
    if let Some(attachment) = &survey.attachment {
        storage.is_unlimited = &attachment.is_unlimited;
        for dimension in &attachment.new_dimensions {
            let member = Member {
                name: dimension.name.clone(),
                dtype: DType::F32,
                shape: vec![dimension.length],
            };
            // A dataset in chunks takes no room until it is written.
            let is_unlimited = &[dimension.length == 0];
            add(&file, &member, Storage { chunks: Some(&[1]), compression: None, is_unlimited })?;
        }
    }
    let member =
        Member { name: survey.name.clone(), dtype: target.dtype, shape: target.shape.to_vec() };
    add(&file, &member, storage).map(|dataset| (file, dataset))
}

/// How a new dataset is stored. By default, in one piece.
#[derive(Default)]
struct Storage<'a> {
    chunks: Option<&'a [usize]>,
    compression: Option<Compression>,
    /// By axis, as far as it goes: whether it can grow without limit.
    is_unlimited: &'a [bool],
}

/// Adds a dataset with no data, and the groups above it.
fn add(file: &H5File, member: &Member, storage: Storage<'_>) -> rust_hdf5::Result<H5Dataset> {
    let mut parts = components(&member.name);
    let leaf = parts.next_back().unwrap_or_default();
    let descend =
        |group: H5Group, part: &str| group.group(part).or_else(|_| group.create_group(part));
    let group = parts.try_fold(file.root_group(), descend)?;

    let builder = group.new_dataset::<u8>().datatype(datatype::encode(member.dtype));
    let mut builder =
        if member.shape.is_empty() { builder.scalar() } else { builder.shape(wide(&member.shape)) };
    if storage.is_unlimited.contains(&true) {
        let limit =
            |(&extent, &is_unlimited): (&usize, &bool)| (!is_unlimited).then_some(extent as u64);
        builder = builder
            .max_shape(&Vec::from_iter(member.shape.iter().zip(storage.is_unlimited).map(limit)));
    }
    let builder = match (storage.chunks, storage.compression) {
        (None, _) => builder.early_allocation().fill_time(FillTime::Never),
        (Some(chunks), None) => builder.chunk(&wide(chunks)),
        (Some(chunks), Some(Compression::Zstd)) => {
            builder.chunk(&wide(chunks)).filter_pipeline(super::zstd::pipeline(true))
        }
        (Some(chunks), Some(_)) => builder
            .chunk(&wide(chunks))
            .filter_pipeline(FilterPipeline::shuffle_deflate(GZIP_LEVEL)),
    };
    builder.create(leaf)
}
