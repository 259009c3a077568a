//! Starting a dataset, in a new file or in a copy of one that holds other things.
//!
//! The library is never trusted with the user's own file: a kill between its writes can corrupt
//! the indexes of everything in it.

use einstream_tensor::{ArrayInfo, DType, Error, ErrorKind, Layout, Order, Result};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{FillTime, FilterPipeline, H5Dataset, H5File, H5Group, LibverBound};

use super::objects::Objects;
use super::sink::{ChunkedSink, chunked_info};
use super::survey::{Survey, survey};
use super::{components, datatype, guarded, wide};
use crate::claim::SPOOL;
use crate::destination::{Compression, Prepared, Target};
use crate::raw::RawFile;
use crate::staging::Staging;
use crate::strided::{ContiguousSink, file_info};
use crate::{Location, Member, Sink, Site};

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
    if rank > MAX_RANK {
        return Err(Error::request(format!(
            "HDF5 holds at most {MAX_RANK} axes, not {rank}; write to an .npy file"
        )));
    }
    let survey = survey(target)?;
    let location = Location::new(&target.location.path, Some(&survey.name));
    let info = describe(target, &survey)?;
    Ok(Prepared {
        location,
        is_spooled: info.chunks.is_some() && spools(target, &survey),
        info,
        copied_bytes: survey.kept_bytes,
        begin,
    })
}

/// Whether chunks wait in a spool, rather than go straight into the file. Compressed ones would leave
/// gaps when they are written again, and another program's file may want another kind of index.
fn spools(target: &Target, survey: &Survey) -> bool {
    survey.kept_bytes > 0 || target.options.compression.is_some()
}

fn describe(target: &Target, survey: &Survey) -> Result<ArrayInfo> {
    let (chunks, is_filtered) = match &survey.updated {
        Some(updated) => (updated.chunks.clone(), updated.is_filtered),
        None => (target.chunks()?, target.options.compression.is_some()),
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
    let (info, place) = (describe(target, &survey)?, format!("cannot write {}", target.location));
    let is_spooled = info.chunks.is_some() && spools(target, &survey);
    if !resumes || is_spooled || !has_dataset(&staging, &survey.name) {
        if !is_spooled {
            // Its slots would point into the file that is emptied.
            _ = std::fs::remove_file(site.hidden(SPOOL));
        }
        staging.reset(survey.kept_bytes > 0)?;
        let (file, dataset) = guarded(ErrorKind::Output, &place, || {
            create(&staging, target, &survey, info.chunks.as_deref())
        })?;
        if is_spooled {
            return ChunkedSink::begin((staging, site), Some((dataset, file)), info, target);
        }
        drop(dataset);
        guarded(ErrorKind::Output, &place, || file.close_no_sync())?;
        // No checksum covers what is there so far, and a run that resumes builds on it.
        staging.sync()?;
    }
    if info.chunks.is_some() {
        return ChunkedSink::begin((staging, site), None, info, target);
    }
    let layout = placed(&staging, &survey.name, target.dtype, &target.shape)?;
    // In a copied file, the space may be some that a deleted dataset left.
    let starts_as_zeros = layout.offset as u64 >= survey.kept_bytes;
    ContiguousSink::begin(staging, layout, starts_as_zeros)
}

/// Whether an earlier run left the file aside readable, with the dataset `name` in it.
fn has_dataset(staging: &Staging, name: &str) -> bool {
    let open = || super::open_file(staging.aside());
    open().is_ok_and(|file| guarded(ErrorKind::Input, name, || file.dataset(name)).is_ok())
}

/// Where the contiguous dataset `name` lies in the file aside, which is closed.
fn placed(staging: &Staging, name: &str, dtype: DType, shape: &[usize]) -> Result<Layout> {
    let objects = Objects::open(RawFile::open(staging.aside())?)?;
    objects.require_whole()?;
    let offset = match objects.layout(name).map_err(|error| objects.damaged(error))? {
        _ if shape.contains(&0) => 0,
        Some(DataLayoutMessage::Contiguous { address, .. }) if address != u64::MAX => {
            objects.base + address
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
            members.iter().try_for_each(|member| add(&file, member, None, None).map(drop))?;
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
    let file = match survey.kept_bytes {
        0 => options.libver(LibverBound::V18).create(staging.aside())?,
        _ => options.open_rw(staging.aside())?,
    };
    if survey.updated.is_some() {
        let dataset = file.dataset_writer(&survey.name)?;
        if chunks.is_none() && !target.shape.is_empty() && !target.shape.contains(&0) {
            // Space for a dataset that was never written is set aside at its first write.
            let (corner, one) = (vec![0; target.shape.len()], vec![1; target.shape.len()]);
            match target.dtype.size() {
                1 => dataset.write_slice(&corner, &one, &[0u8]),
                2 => dataset.write_slice(&corner, &one, &[0u16]),
                4 => dataset.write_slice(&corner, &one, &[0u32]),
                8 => dataset.write_slice(&corner, &one, &[0u64]),
                _ => {
                    dataset.write_slice(&corner, &one, &[rust_hdf5::Complex64 { re: 0.0, im: 0.0 }])
                }
            }?;
        }
        return Ok((file, dataset));
    }
    if survey.replaces && survey.kept_bytes > 0 {
        file.delete_link(&survey.name)?;
    }
    let member =
        Member { name: survey.name.clone(), dtype: target.dtype, shape: target.shape.to_vec() };
    add(&file, &member, chunks, target.options.compression).map(|dataset| (file, dataset))
}

/// Adds a dataset with no data, and the groups above it.
fn add(
    file: &H5File,
    member: &Member,
    chunks: Option<&[usize]>,
    compression: Option<Compression>,
) -> rust_hdf5::Result<H5Dataset> {
    let mut parts = components(&member.name);
    let leaf = parts.next_back().unwrap_or_default();
    let descend =
        |group: H5Group, part: &str| group.group(part).or_else(|_| group.create_group(part));
    let group = parts.try_fold(file.root_group(), descend)?;

    let builder = group.new_dataset::<u8>().datatype(datatype::encode(member.dtype));
    let builder =
        if member.shape.is_empty() { builder.scalar() } else { builder.shape(wide(&member.shape)) };
    let builder = match (chunks, compression) {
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
