//! Starting a dataset, in a new file or in a copy of one that holds other things.
//!
//! The library is never trusted with the user's own file: a kill between its writes can corrupt
//! the indexes of everything in it.

use einstream_tensor::{
    ArrayInfo, DType, Error, ErrorKind, Layout, OptionName, Order, Region, Result, checked_bytes,
    message,
};
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::{DatatypeMessage, FillTime, FilterPipeline, H5Dataset, H5File, H5Group};

use super::attachment;
use super::dataset::{Dataset, NO_ADDRESS};
use super::edit::Editor;
use super::library::{self, Start};
use super::sink::{ChunkedSink, InLibrary, chunked_info};
use super::spool::Spool;
use super::survey::{Survey, survey};
use super::{components, datatype, guarded, netcdf, wide};
use crate::commit::StagedFile;
use crate::formats::contiguous::{ContiguousSink, file_info};
use crate::formats::netcdf3::has_netcdf_extension;
use crate::formats::{Compression, Member, OutputArray, Prepared, big_endian};
use crate::{Location, Sink, Site};

/// Higher levels gain a few percent on numbers, at several times the cost.
const GZIP_LEVEL: u32 = 1;

/// HDF5's limit.
const MAX_RANK: usize = 32;

pub fn prepare(output: &OutputArray) -> Result<Prepared> {
    let rank = output.shape.len();
    if output.options.order != Order::RowMajor && rank > 1 {
        return Err(Error::request(
            "HDF5 stores arrays in row-major order only; write to an .npy file, or transpose",
        ));
    }
    check_type(output.dtype)?;
    let is_netcdf_type =
        matches!(output.dtype.numpy_kind(), Some('i' | 'u' | 'f')) && output.dtype != DType::F16;
    if has_netcdf_extension(&output.location.path) && !is_netcdf_type && !output.options.updates {
        let dtype = output.dtype;
        return Err(Error::request(message!(
            "netCDF cannot hold {dtype}; choose another ",
            OptionName::Dtype,
            " or format"
        )));
    }
    if rank > MAX_RANK {
        return Err(Error::request(format!(
            "HDF5 holds at most {MAX_RANK} axes, not {rank}; write to an .npy file"
        )));
    }
    let survey = survey(output)?;
    let location = Location::new(&output.location.path, Some(&netcdf::undisguised(&survey.name)));
    let mut info = describe(output, &survey)?;
    if survey.is_big_endian() {
        info = big_endian::describe(info);
    }
    Ok(Prepared {
        has_labels: survey.attachment.is_some(),
        location,
        is_spooled: info.chunks.is_some() && spools(&survey),
        info,
        copied_bytes: survey.kept_bytes,
        begin,
        adopts: false,
    })
}

/// Whether chunks wait in a spool for the library to copy them, rather than go straight into the file. A dataset that
/// is updated has an index already, and an unusual file may want another kind than einstream writes.
fn spools(survey: &Survey) -> bool {
    survey.updated.is_some() || survey.is_unusual
}

fn describe(output: &OutputArray, survey: &Survey) -> Result<ArrayInfo> {
    let (chunks, is_filtered) = match &survey.updated {
        Some(updated) => (updated.chunks.clone(), updated.is_filtered),
        None => {
            // Only a dataset in chunks can grow.
            let can_grow =
                survey.attachment.as_ref().is_some_and(|axes| axes.is_unlimited.contains(&true));
            let default = || output.default_chunks().iter().map(|&extent| extent.max(1)).collect();
            (
                output.chunks()?.or_else(|| can_grow.then(default)),
                output.options.compression.is_some(),
            )
        }
    };
    let info = match chunks {
        Some(chunks) => chunked_info(output, chunks, is_filtered, spools(survey))?,
        None => file_info(Layout::row_major(output.dtype, &output.shape)),
    };
    Ok(ArrayInfo { index_bytes: info.index_bytes.saturating_add(survey.catalogue_bytes), ..info })
}

fn begin(output: &OutputArray, site: &Site, resumes: bool) -> Result<Box<dyn Sink>> {
    let staged = StagedFile::begin(&output.location.path, site)?;
    // Again, now that no other run can change the file.
    let survey = survey(output)?;
    let swaps = survey.is_big_endian();
    let sink = begin_in(staged, output, site, survey, resumes)?;
    Ok(if swaps { big_endian::wrap(sink) } else { sink })
}

/// Starts the dataset in the file aside. The sink stores bytes as they come.
fn begin_in(
    staged: StagedFile,
    output: &OutputArray,
    site: &Site,
    survey: Survey,
    resumes: bool,
) -> Result<Box<dyn Sink>> {
    let info = describe(output, &survey)?;
    if info.chunks.is_some() && spools(&survey) {
        // What an earlier run wrote is in the spool, so the file is always begun anew.
        start_file(&staged, &survey)?;
        let library = create(&staged, output, &survey, info.chunks.as_deref())?;
        return ChunkedSink::begin(staged, site, Some(library), info, output, survey);
    }
    // An earlier version spooled more kinds of output, and its file aside has none of its work.
    let was_spooled = || {
        info.chunks.as_ref().is_some_and(|chunks| {
            Spool::holds_chunks(site, Region::whole(&info.shape).cells(chunks).len())
        })
    };
    if !resumes || was_spooled() || !has_dataset(&staged, &survey.name) {
        // Its slots would point into the file that is emptied.
        site.remove_spool();
        start_file(&staged, &survey)?;
        make_room(&staged, output, &survey, info.chunks.as_deref())?;
        // No checksum covers what is there so far, and a run that resumes builds on it.
        staged.sync()?;
    }
    if info.chunks.is_some() {
        return ChunkedSink::begin(staged, site, None, info, output, survey);
    }
    let layout = placed(&staged, &survey.name, output.dtype, &output.shape)?;
    // In a copied file, the space may be some that a deleted dataset left.
    let starts_as_zeros = layout.offset as u64 >= survey.kept_bytes;
    ContiguousSink::begin(staged, layout, starts_as_zeros)
}

/// Empties the file aside, and copies the old file into it if that holds anything to keep.
fn start_file(staged: &StagedFile, survey: &Survey) -> Result<()> {
    staged.clear()?;
    if survey.kept_bytes > 0 {
        staged.copy_old()?;
    }
    Ok(())
}

/// Completes the metadata of the file aside, so that elements can go straight into it.
fn make_room(
    staged: &StagedFile,
    output: &OutputArray,
    survey: &Survey,
    chunks: Option<&[usize]>,
) -> Result<()> {
    if let Some(updated) = &survey.updated {
        let bytes = checked_bytes(output.dtype, &output.shape)?;
        if updated.is_unallocated && bytes > 0 {
            Editor::open(staged)?.allocate_dataset(&survey.name, bytes)?;
        }
        return Ok(());
    }
    let InLibrary { dataset, file } = create(staged, output, survey, chunks)?;
    drop(dataset);
    let place = format_args!("cannot write {}", output.location);
    guarded(ErrorKind::Output, place, || file.close_no_sync())?;
    if chunks.is_some() && output.options.compression == Some(Compression::Zstd) {
        super::zstd::replace_stand_in(staged, &survey.name)?;
    }
    if let Some(attachment) = &survey.attachment {
        attachment.apply(&mut Editor::open(staged)?)?;
    }
    Ok(())
}

/// Whether an earlier run left the file aside readable, with the dataset `name` in it.
fn has_dataset(staged: &StagedFile, name: &str) -> bool {
    Editor::open(staged).is_ok_and(|editor| {
        editor.objects.require_whole().is_ok()
            && editor.read(|objects| objects.header_named(name)).is_ok()
    })
}

/// Where the contiguous dataset `name` lies in the file aside, which is closed.
fn placed(staged: &StagedFile, name: &str, dtype: DType, shape: &[usize]) -> Result<Layout> {
    let editor = Editor::open(staged)?;
    editor.objects.require_whole()?;
    let dataset = editor.read(|objects| Dataset::read(objects, &objects.header_named(name)?))?;
    let offset = match dataset.layout {
        _ if shape.contains(&0) => 0,
        DataLayoutMessage::Contiguous { address, .. } if address != NO_ADDRESS => {
            editor.objects.base + address
        }
        _ => {
            let path = staged.path().display();
            return Err(Error::new(
                ErrorKind::Output,
                format!("cannot write {path}: no space was set aside for {name}"),
            ));
        }
    };
    Ok(Layout { offset: offset as usize, ..Layout::row_major(dtype, shape) })
}

/// Makes the file aside one of `members`, with no data. Returns where each goes.
pub fn lay_out(staged: &StagedFile, members: &[Member]) -> Result<Vec<Layout>> {
    members.iter().try_for_each(|member| check_type(member.dtype))?;
    guarded(ErrorKind::Output, format_args!("cannot write {}", staged.path().display()), || {
        let file = library::open(staged, Start::New)?;
        for member in members {
            add(&file, member, Storage::default())?;
        }
        file.close_no_sync()
    })?;
    members.iter().map(|member| placed(staged, &member.name, member.dtype, &member.shape)).collect()
}

fn check_type(dtype: DType) -> Result<()> {
    if matches!(dtype, DType::F8E4M3 | DType::F8E5M2) {
        return Err(Error::request(message!(
            "HDF5 cannot hold 8-bit floats; choose another ",
            OptionName::Dtype,
            " or format"
        )));
    }
    Ok(())
}

/// Opens the dataset in the file aside, adding it with no data unless it is updated.
fn create(
    staged: &StagedFile,
    output: &OutputArray,
    survey: &Survey,
    chunks: Option<&[usize]>,
) -> Result<InLibrary> {
    if survey.hands_on_attributes {
        // With the old dataset, the library would free the heaps that they point into.
        attachment::edit(&mut Editor::open(staged)?, &survey.name, Vec::clear)?;
    }
    guarded(ErrorKind::Output, format_args!("cannot write {}", output.location), || {
        let file = open_file(staged, survey)?;
        if chunks.is_some() && !spools(survey) {
            library::index_by_first_btree(&file);
        }
        let dataset = if survey.updated.is_some() {
            file.dataset_writer(&survey.name)?
        } else {
            add_result(&file, output, survey, chunks)?
        };
        Ok(InLibrary { dataset, file })
    })
}

fn open_file(staged: &StagedFile, survey: &Survey) -> rust_hdf5::Result<H5File> {
    if survey.kept_bytes > 0 {
        return library::open(staged, Start::Existing);
    }
    if survey.attachment.is_none() {
        return library::open(staged, Start::New);
    }
    // netCDF adds only to files that keep the order of creation.
    let file = library::open(staged, Start::NewWithOrder)?;
    let properties = concat!("version=2,einstream=", env!("CARGO_PKG_VERSION"));
    let datatype = DatatypeMessage::fixed_string(properties.len() as u32);
    file.set_attr_typed(netcdf::PROPERTIES, datatype, properties.into())?;
    Ok(file)
}

/// Adds the result's dataset in place of any old one, and the dimensions that it brings.
fn add_result(
    file: &H5File,
    output: &OutputArray,
    survey: &Survey,
    chunks: Option<&[usize]>,
) -> rust_hdf5::Result<H5Dataset> {
    if survey.replaces && survey.kept_bytes > 0 {
        file.delete_link(&survey.name)?;
    }
    let mut storage =
        Storage { chunks, compression: output.options.compression, is_unlimited: &[] };
    if let Some(attachment) = &survey.attachment {
        storage.is_unlimited = &attachment.is_unlimited;
        for dimension in &attachment.new_dimensions {
            let member = Member {
                blocks: None,
                name: dimension.name.clone(),
                dtype: DType::F32,
                shape: vec![dimension.length],
            };
            // A dataset in chunks takes no room until it is written.
            let is_unlimited = &[dimension.length == 0];
            add(file, &member, Storage { chunks: Some(&[1]), compression: None, is_unlimited })?;
        }
    }
    let member = Member::new(&survey.name, output.dtype, &output.shape);
    add(file, &member, storage)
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
