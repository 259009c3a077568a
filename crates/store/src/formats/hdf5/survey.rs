//! What an output file holds already, and what of that must be kept.

use einstream_tensor::{Dims, Error, ErrorKind, Message, OptionName, Result, message};
use rust_hdf5::format::FormatResult;
use rust_hdf5::format::messages::data_layout::DataLayoutMessage;
use rust_hdf5::format::messages::link::LinkTarget;

use super::attachment::Attachment;
use super::attributes::Attributes;
use super::dataset::{Dataset, NO_ADDRESS};
use super::groups::Place;
use super::objects::{Header, Objects};
use super::read::Container;
use super::writers::open_to_join;
use super::{absolute, components, netcdf, superblock_offset};
use crate::Location;
use crate::commit::is_occupied;
use crate::formats::netcdf3::has_netcdf_extension;
use crate::formats::{OutputArray, cf, exists_error, header_charge, which_array};

/// The name of an array for which none was given.
const DEFAULT_NAME: &str = "/result";

/// What is at the output already.
#[derive(Default)]
pub struct Survey {
    /// The name of the dataset. netCDF may show the array under another.
    pub name: String,
    /// Whether a link of that name has to go.
    pub replaces: bool,
    /// The length of the file, if it holds anything else.
    pub kept_bytes: u64,
    /// Whether such a file lacks the [usual settings](Objects::has_usual_settings).
    pub is_unusual: bool,
    /// The memory that the library takes to open such a file for writing.
    pub catalogue_bytes: usize,
    /// The dataset that is there, if it takes the new values itself and so keeps its attributes.
    pub updated: Option<Updated>,
    pub attachment: Option<Attachment>,
    /// Whether the dataset that is replaced hands its attributes on to the result.
    pub hands_on_attributes: bool,
}

impl Survey {
    /// Whether the result is stored big-endian, as only a dataset that is updated can be.
    pub fn is_big_endian(&self) -> bool {
        self.updated.as_ref().is_some_and(|updated| updated.is_big_endian)
    }
}

/// How a dataset that is updated is stored.
pub struct Updated {
    pub chunks: Option<Dims<usize>>,
    pub is_filtered: bool,
    pub is_big_endian: bool,
    /// Whether it is contiguous and was never written, and so has no room yet.
    pub is_unallocated: bool,
}

/// What the way to a name passes.
#[derive(Default)]
struct Way {
    /// Whether the file holds anything that is not on it.
    holds_more: bool,
    /// Whether it ends at a dataset, in this file or another.
    ends_at_array: bool,
    /// That dataset, if the last link is a hard one.
    end: Option<Header>,
}

/// Only a dataset that lies in this file and keeps its storage can be updated.
fn updated(container: &Container, name: &str, output: &OutputArray) -> Result<Updated> {
    let OutputArray { location, options, .. } = output;
    let objects = &container.objects;
    let refuse =
        |why: Message| Err(Error::request(message!("cannot add to {location} in place: ", why)));
    if options.chunks.is_some() || options.compression.is_some() {
        return refuse("beta keeps its chunks and compression, so leave those out".into());
    }
    let elsewhere = "it is compact, virtual or in another file; copy it to a plain dataset first";
    let Place::Here { header, .. } = container.guarded(location, || objects.find(name))? else {
        return refuse(elsewhere.into());
    };
    let dataset = container.guarded(location, || Dataset::read(objects, &header))?;
    let (dtype, is_big_endian) = dataset.element.clone()?;
    let decoding = container
        .guarded(location, || container.decoding(dtype, &Attributes::read(objects, &header)?))?;
    if decoding.is_some_and(|decoding| decoding.changes_values()) {
        return refuse(cf::cannot_add());
    }
    let is_plain = !matches!(
        dataset.layout,
        DataLayoutMessage::Virtual { .. } | DataLayoutMessage::Compact { .. }
    );
    if !is_plain || !dataset.segments.is_empty() {
        return refuse(elsewhere.into());
    }
    if dataset.shape != output.shape {
        return refuse(message!(
            "it is not stored to its full length; write the sum with ",
            OptionName::Overwrite,
            " instead"
        ));
    }
    // Readers would take the edge chunks that the sink has filtered for plain ones.
    if dataset.layout.dont_filter_partial_bound_chunks() && !dataset.filters.is_empty() {
        return refuse("its edge chunks skip its filters; copy it to a plain dataset first".into());
    }
    Ok(Updated {
        chunks: dataset.chunks(),
        is_big_endian,
        is_filtered: !dataset.filters.is_empty(),
        is_unallocated: matches!(
            dataset.layout,
            DataLayoutMessage::Contiguous { address: NO_ADDRESS, .. }
        ),
    })
}

/// Follows `name` through the file, and refuses it if anything but groups and an array is in the way.
fn follow(container: &Container, name: &str) -> Result<Way> {
    let objects = &container.objects;
    let path = objects.file.path().display();
    let parts: Vec<&str> = components(name).collect();
    let mut way = Way { holds_more: objects.base > 0, ..Way::default() };
    let mut group = container.guarded(&path, || objects.header(objects.root))?;
    for (depth, part) in parts.iter().enumerate() {
        let links = container.guarded(&path, || objects.links(&group, None))?;
        let attributes = container.guarded(&path, || Attributes::read(objects, &group))?;
        way.holds_more |= attributes.has_unread || !attributes.entries.is_empty();
        way.holds_more |= links.iter().any(|link| link.name != *part);
        let Some(link) = links.into_iter().find(|link| link.name == *part) else { break };

        let here = format!("/{}", parts[..=depth].join("/"));
        let refuse = |why: &str| {
            Err(Error::new(ErrorKind::Exists, format!("{path}:{here} {why}; choose another name")))
        };
        let is_hard = matches!(link.target, LinkTarget::Hard { .. });
        let (header, is_array) = match container.guarded(&path, || objects.find(&here))? {
            Place::Here { header, .. } => {
                let is_array = header.is_dataset();
                (is_hard.then_some(header), is_array)
            }
            _ => (
                None,
                super::read::open(
                    &container.folder,
                    &Location::new(objects.file.path(), Some(&here)),
                )
                .is_ok(),
            ),
        };
        match (depth + 1 == parts.len(), is_array, header) {
            (true, true, end) => return Ok(Way { ends_at_array: true, end, ..way }),
            (true, false, _) => return refuse("exists and is not an array"),
            (false, true, _) => return refuse("is an array, not a group"),
            (false, false, Some(header)) => group = header,
            (false, false, None) => {
                return refuse("is a link, through which einstream does not write");
            }
        }
    }
    Ok(way)
}

/// An error if `name` has a group in it, and the file may have none.
fn check_groups_allowed(container: &Container, name: &str, location: &Location) -> Result<()> {
    let path = &location.path;
    let is_classic = container.guarded(location, || {
        let root = container.objects.header(container.objects.root)?;
        Ok(Attributes::read(&container.objects, &root)?.has(netcdf::CLASSIC_MODEL))
    })?;
    if is_classic && components(name).count() > 1 {
        return Err(Error::request(format!(
            "{} is netCDF-4 of the classic model, which has no groups; choose a name without one",
            path.display()
        )));
    }
    Ok(())
}

/// Looks at what is at the output's path, and refuses the output if it would destroy anything.
pub fn survey(output: &OutputArray) -> Result<Survey> {
    let OutputArray { location, options, .. } = output;
    let path = &location.path;
    let given = location.name().map(absolute).filter(|name| name != "/");
    if !is_occupied(path)? {
        let name = given.unwrap_or(DEFAULT_NAME.into());
        let attachment = has_netcdf_extension(path)
            .then(|| Attachment::in_new_file(&name, output))
            .transpose()?;
        return Ok(Survey { name, attachment, ..Survey::default() });
    }
    let file = output.folder.open(path)?;
    if superblock_offset(&*file).is_none() {
        let message = format!(
            "{} exists and is not an HDF5 file; remove it or choose another output",
            path.display()
        );
        return Err(Error::new(ErrorKind::Exists, message));
    }
    let container = Container::of(&output.folder, open_to_join(file)?);
    let mut name = match given {
        Some(name) => name,
        None => match &container.names()?[..] {
            [] => DEFAULT_NAME.into(),
            [Some(only)] => only.clone(),
            names => return Err(which_array(path, None, names)),
        },
    };
    check_groups_allowed(&container, &name, location)?;
    let mut way = follow(&container, &name)?;
    let mut is_bare = container.guarded(location, || match &way.end {
        Some(header) => {
            Ok(netcdf::is_bare_dimension(&Attributes::read(&container.objects, header)?))
        }
        None => Ok(false),
    })?;
    if is_bare
        && let disguised @ Way { ends_at_array: true, .. } =
            follow(&container, &netcdf::disguised(&name))?
    {
        name = netcdf::disguised(&name);
        way = disguised;
        is_bare = false;
    }
    // A bare dimension has no values to lose.
    if way.ends_at_array && !is_bare && !options.overwrite && !options.updates {
        return Err(exists_error(&Location::new(path, Some(&netcdf::undisguised(&name)))));
    }
    let mut survey = Survey { replaces: way.ends_at_array, ..Survey::default() };
    if options.updates {
        survey.updated = Some(updated(&container, &name, output)?);
    } else {
        survey.attachment = Attachment::in_file(&container, &name, way.end.as_ref(), output)?;
        survey.hands_on_attributes = survey.attachment.is_some() && way.end.is_some();
    }
    if way.holds_more || options.updates || survey.hands_on_attributes {
        survey.kept_bytes = container.objects.file.len();
        survey.is_unusual = !container.objects.has_usual_settings();
        survey.catalogue_bytes =
            container.guarded(path.display(), || catalogue_bytes(&container.objects))?;
    }
    Ok(Survey { name, ..survey })
}

/// To write to a file, the library loads every object and every chunk index in it.
fn catalogue_bytes(objects: &Objects) -> FormatResult<usize> {
    /// Both as measured.
    const PER_DATASET: f64 = 6144.0;
    const PER_CHUNK: f64 = 96.0;
    /// A chunk takes at least its address in the file, which bounds a sparse grid.
    const FILE_BYTES_PER_CHUNK: f64 = 9.0;
    let mut datasets = 0.0;
    let mut chunks = 0.0;
    objects.for_each_dataset(&mut |_, header| {
        datasets += 1.0;
        if let Ok(dataset) = Dataset::read(objects, &header)
            && let Some(chunk) = dataset.chunks()
        {
            let counts = dataset
                .shape
                .iter()
                .zip(chunk)
                .map(|(extent, chunk)| extent.div_ceil(chunk.max(1)));
            chunks += counts.map(|count| count as f64).product::<f64>();
        }
        Ok(())
    })?;
    let chunks = chunks.min(objects.file.len() as f64 / FILE_BYTES_PER_CHUNK);
    Ok(header_charge((datasets * PER_DATASET + chunks * PER_CHUNK) as usize))
}
