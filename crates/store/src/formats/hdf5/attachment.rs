//! A result's place among dimension scales: in a netCDF file, or where it replaces a dataset that has
//! scales or is one.
//!
//! Scales and their variables point at each other by address, and a dataset that is written anew has a
//! new one. So what should point where is noted by name beforehand, and is mended once it exists.

use std::collections::BTreeSet;

use einstream_tensor::{DType, Error, Result};
use rust_hdf5::DatatypeMessage as Type;
use rust_hdf5::LibverBound;
use rust_hdf5::format::messages::attribute::{AttributeEntry, AttributeMessage};
use rust_hdf5::format::messages::dataspace::DataspaceMessage;
use rust_hdf5::format::messages::datatype::CompoundMember;
use rust_hdf5::format::{FormatResult, ObjectFormat};

use super::attributes::Attributes;
use super::dataset::Dataset;
use super::edit::{Editor, MAX_BODY_BYTES};
use super::netcdf::{
    self, BARE_NAME, COORDINATES, Catalogue, DIMENSION_ID, DIMENSION_LIST, REFERENCE_LIST,
    SCALE_CLASS, Variable, split,
};
use super::objects::Header;
use super::read::Container;
use crate::formats::dimensions::{Neighbours, Replaced};
use crate::formats::{Attribute, OutputArray, cf};

/// A dataset, and by axis the scales that it is attached to. All by their absolute names.
struct Attached {
    name: String,
    scales: Vec<Vec<String>>,
}

/// A dimension that the file does not have yet.
pub struct NewDimension {
    pub name: String,
    pub length: usize,
    id: Option<i32>,
}

pub struct Attachment {
    result: Attached,
    /// Whether the result is itself a scale.
    is_scale: bool,
    /// The result's attributes, but for the lists that point to other datasets.
    attributes: Vec<AttributeEntry>,
    /// The scales of the dataset that it replaces.
    former_scales: Vec<String>,
    /// The file's other datasets that have scales.
    others: Vec<Attached>,
    /// Those that are bare. The library creates them along with the result.
    pub new_dimensions: Vec<NewDimension>,
    /// By axis: whether its dimension is unlimited, so that the result must be able to grow.
    pub is_unlimited: Vec<bool>,
}

fn text(name: &str, value: &str) -> AttributeEntry {
    let data = [value.as_bytes(), &[0]].concat();
    AttributeMessage::scalar_numeric(name, Type::fixed_string(data.len() as u32), data).into()
}

fn list(name: &str, datatype: Type, len: usize, data: Vec<u8>) -> AttributeEntry {
    let dataspace = DataspaceMessage::simple(&[len as u64]);
    AttributeMessage { name: name.into(), cset: 0, datatype, dataspace, data }.into()
}

/// An attribute that the user gives.
fn given(name: &str, value: &Attribute) -> AttributeEntry {
    let integers = |numbers: &[i64]| {
        list(
            name,
            Type::i64_type(),
            numbers.len(),
            numbers.iter().flat_map(|x| x.to_le_bytes()).collect(),
        )
    };
    let reals = |numbers: &[f64]| {
        list(
            name,
            Type::f64_type(),
            numbers.len(),
            numbers.iter().flat_map(|x| x.to_le_bytes()).collect(),
        )
    };
    match value {
        Attribute::Text(value) => text(name, value),
        &Attribute::Integer(number) => integers(&[number]),
        &Attribute::Real(number) => reals(&[number]),
        Attribute::Integers(numbers) => integers(numbers),
        Attribute::Reals(numbers) => reals(numbers),
    }
}

/// The attributes that make a dataset the scale called `label`.
fn scale_attributes(label: &str, id: Option<i32>) -> Vec<AttributeEntry> {
    let id = id.map(|id| {
        AttributeMessage::scalar_numeric(DIMENSION_ID, Type::i32_type(), id.to_le_bytes().into())
    });
    [text("CLASS", SCALE_CLASS), text("NAME", label)]
        .into_iter()
        .chain(id.map(Into::into))
        .collect()
}

/// Whether a dimension in `group` can be used by the variable `name`.
fn is_visible(group: &str, name: &str) -> bool {
    name.strip_prefix(group).is_some_and(|rest| rest.starts_with('/'))
}

fn attached(catalogue: &Catalogue, variable: &Variable) -> Attached {
    let names = |scales: &Vec<u64>| {
        scales.iter().filter_map(|&address| Some(catalogue.at(address)?.name.clone())).collect()
    };
    Attached { name: variable.name.clone(), scales: variable.attached.iter().map(names).collect() }
}

impl Attachment {
    fn unattached(name: &str, rank: usize) -> Self {
        Self {
            result: Attached { name: name.into(), scales: vec![Vec::new(); rank] },
            is_scale: false,
            attributes: Vec::new(),
            former_scales: Vec::new(),
            others: Vec::new(),
            new_dimensions: Vec::new(),
            is_unlimited: vec![false; rank],
        }
    }

    /// For the variable `name` of a new netCDF file.
    pub fn in_new_file(name: &str, output: &OutputArray) -> Result<Self> {
        let mut attachment = Self::unattached(name, output.shape.len());
        attachment.name_axes(&[], None, output)?;
        Ok(attachment)
    }

    /// For the dataset `name` of an existing file, where it may replace the `old` one. `None` if scales
    /// have nothing to do with it.
    pub fn in_file(
        container: &Container,
        name: &str,
        old: Option<&Header>,
        output: &OutputArray,
    ) -> Result<Option<Self>> {
        let objects = &container.objects;
        let location = &output.location;
        let old_attributes = container
            .guarded(location, || old.map(|old| Attributes::read(objects, old)).transpose())?;
        let is_netcdf = container.guarded(location, || container.is_netcdf())?;
        let has_scales = old_attributes.as_ref().is_some_and(netcdf::has_scales);
        let keeps_scales = has_scales && output.options.labels.is_empty();
        if !is_netcdf && !keeps_scales {
            return Ok(None);
        }
        let catalogue = container.guarded(location, || container.catalogue())?;
        let replaced = old.and_then(|old| catalogue.at(old.address));
        let mut attachment = Self::unattached(name, output.shape.len());
        let others = catalogue
            .variables
            .iter()
            .filter(|variable| variable.name != name && !variable.attached.is_empty());
        attachment.others = others.map(|variable| attached(catalogue, variable)).collect();

        if let (Some(header), Some(attributes), Some(replaced)) = (old, old_attributes, replaced) {
            if attributes.has_unread || replaced.name != name {
                return Err(Error::request(format!(
                    "cannot replace {location} and keep its attributes, since it shares them or has another name too; write to another name"
                )));
            }
            let dataset = container.guarded(location, || Dataset::read(objects, header))?;
            attachment.keep_attributes(catalogue, replaced, &dataset, &attributes, output);
            let former = attached(catalogue, replaced).scales;
            attachment.former_scales = former.concat();
            if !is_netcdf {
                attachment.keep_scales(former, &replaced.shape, &output.shape);
            }
        }
        if is_netcdf {
            let dimensions: Vec<Dimension<'_>> =
                (catalogue.variables.iter().filter(|variable| variable.is_scale))
                    .map(|scale| Dimension { scale, length: catalogue.length(scale) })
                    .collect();
            attachment.name_axes(&dimensions, Some((catalogue, replaced)), output)?;
        }
        Ok(Some(attachment))
    }

    /// Takes over those `attributes` of the dataset `replaced` that still hold for the result.
    fn keep_attributes(
        &mut self,
        catalogue: &Catalogue,
        replaced: &Variable,
        dataset: &Dataset,
        attributes: &Attributes<'_>,
        output: &OutputArray,
    ) {
        let stored = dataset.element.as_ref().map_or(DType::Bool, |&(dtype, _)| dtype);
        let mut outdated = cf::outdated(stored, output.dtype, &|name| attributes.get(name));
        outdated.extend([DIMENSION_LIST, REFERENCE_LIST]);
        if catalogue.shape(replaced) != output.shape {
            outdated.push(COORDINATES);
        }
        if replaced.is_bare {
            outdated.push("NAME");
            self.attributes.push(text("NAME", split(&replaced.name).1));
        }
        let kept = attributes.entries.iter().filter(|entry| !outdated.contains(&entry.name()));
        self.attributes.extend(kept.cloned());
        self.is_scale = replaced.is_scale;
    }

    /// Keeps the `former` scales of each axis that keeps its length.
    fn keep_scales(&mut self, former: Vec<Vec<String>>, old_shape: &[usize], shape: &[usize]) {
        if old_shape.len() != shape.len() {
            return;
        }
        for (axis, scales) in former.into_iter().enumerate().take(shape.len()) {
            if old_shape[axis] == shape[axis] {
                self.result.scales[axis] = scales;
            }
        }
    }

    /// Gives each axis a dimension: one of the file's, or a new one. The result then gets the user's attributes.
    fn name_axes(
        &mut self,
        dimensions: &[Dimension<'_>],
        file: Option<(&Catalogue, Option<&Variable>)>,
        output: &OutputArray,
    ) -> Result<()> {
        let name = self.result.name.clone();
        let variable_name = netcdf::undisguised(&name);
        let (group, leaf) = split(&variable_name);
        // Of two with one name, that of the nearer group counts.
        let mut visible: Vec<&Dimension<'_>> = dimensions
            .iter()
            .filter(|dimension| is_visible(split(&dimension.scale.name).0, &name))
            .collect();
        visible.sort_by_key(|dimension| dimension.scale.name.len());

        let mut neighbours = Neighbours::default();
        neighbours.lengths.extend(
            visible
                .iter()
                .map(|dimension| (split(&dimension.scale.name).1.into(), dimension.length)),
        );
        let below =
            dimensions.iter().filter(|dimension| is_visible(group, split(&dimension.scale.name).0));
        neighbours.below.extend(
            below.map(|dimension| (split(&dimension.scale.name).1.into(), dimension.length)),
        );
        let mut old = None;
        if let Some((catalogue, replaced)) = file {
            let members = catalogue
                .variables
                .iter()
                .filter(|variable| variable.name != name && is_visible(group, &variable.name));
            // A group in the way counts as a variable.
            let first_part = |variable: &Variable| {
                variable.name[group.len() + 1..].split('/').next().map(String::from)
            };
            neighbours.variables.extend(members.filter_map(first_part));
            old = replaced.map(|replaced| {
                let dimension =
                    |axis| Some(split(&catalogue.dimension(replaced, axis)?.name).1.to_owned());
                (
                    catalogue.shape(replaced),
                    (0..replaced.shape.len()).map(dimension).collect::<Vec<_>>(),
                )
            });
        }
        let replaced = old.as_ref().map(|(shape, dimensions)| Replaced { shape, dimensions });
        let names = neighbours.name_axes(leaf, output, replaced, &|_, _| true)?;

        // Old files have no numbers for their dimensions, and then must not get some.
        let ids: Option<Vec<i64>> =
            dimensions.iter().map(|dimension| dimension.scale.dimension_id).collect();
        let mut free_ids = ids.map(|ids| ids.into_iter().max().map_or(0, |last| last as i32 + 1)..);
        for (axis, label) in names.iter().enumerate() {
            let known = visible.iter().rfind(|dimension| split(&dimension.scale.name).1 == label);
            let scale = match known {
                Some(dimension) => dimension.scale.name.clone(),
                None => format!("{group}/{label}"),
            };
            // netCDF takes a dimension of no length for an unlimited one.
            self.is_unlimited[axis] =
                known.map_or(output.shape[axis] == 0, |dimension| dimension.scale.is_unlimited);
            if known.is_none() {
                let id = free_ids.as_mut().and_then(Iterator::next);
                if scale == name {
                    self.is_scale = true;
                    self.attributes.retain(|entry| entry.name() != DIMENSION_ID);
                    self.attributes.extend(scale_attributes(label, id));
                } else {
                    self.new_dimensions.push(NewDimension {
                        name: scale.clone(),
                        length: output.shape[axis],
                        id,
                    });
                }
            }
            self.result.scales[axis] = vec![scale];
        }
        if self.is_scale {
            self.result.scales.clear();
        }
        for (name, value) in &output.options.labels.attributes {
            self.attributes.retain(|entry| entry.name() != name);
            self.attributes.push(given(name, value));
        }
        Ok(())
    }

    /// Gives the new datasets their attributes, and mends all that points to them or from them.
    pub fn apply(&self, editor: &mut Editor<'_>) -> Result<()> {
        let name = &self.result.name;
        edit(editor, name, |attributes| attributes.clone_from(&self.attributes))?;
        for NewDimension { name, length, id } in &self.new_dimensions {
            edit(editor, name, |attributes| {
                *attributes = scale_attributes(&format!("{BARE_NAME}{length:10}"), *id)
            })?;
        }
        let all = || self.others.iter().chain([&self.result]);
        for variable in all()
            .filter(|variable| variable.name == *name || variable.scales.concat().contains(name))
        {
            write_dimension_list(editor, variable)?;
        }
        let mut scales: BTreeSet<&String> =
            self.result.scales.iter().flatten().chain(&self.former_scales).collect();
        scales.extend(self.is_scale.then_some(name));
        for scale in scales {
            let mut users = Vec::new();
            for variable in all() {
                let axes = (0..variable.scales.len())
                    .filter(|&axis| variable.scales[axis].contains(scale));
                users.extend(axes.map(|axis| (&variable.name[..], axis as u32)));
            }
            // Readers go from a variable to its scales, so a scale that cannot be edited may lack a new
            // user. It must not keep one that is gone.
            let is_optional = scale != name && !self.former_scales.contains(scale);
            if !is_optional || can_list(editor, scale, users.len())? {
                write_reference_list(editor, scale, &users)?;
            }
        }
        Ok(())
    }
}

/// A dimension of a netCDF file.
struct Dimension<'a> {
    scale: &'a Variable,
    length: usize,
}

/// Changes the attributes of the object `name`.
pub fn edit(
    editor: &mut Editor<'_>,
    name: &str,
    change: impl FnOnce(&mut Vec<AttributeEntry>),
) -> Result<()> {
    let (header, mut attributes) = editor.read(|objects| {
        let header = objects.header_named(name)?;
        let attributes = Attributes::read(objects, &header)?;
        if attributes.has_unread {
            return super::objects::invalid(
                "a dimension's attributes are shared, and cannot be kept",
            );
        }
        Ok((header, attributes.entries))
    })?;
    change(&mut attributes);
    editor.set_attributes(&header, &attributes)
}

/// Replaces the attribute `attribute` of the object `name` with `new`, or removes it.
fn replace(
    editor: &mut Editor<'_>,
    name: &str,
    attribute: &str,
    new: Option<AttributeEntry>,
) -> Result<()> {
    edit(editor, name, |attributes| {
        attributes.retain(|entry| entry.name() != attribute);
        attributes.extend(new);
    })
}

fn write_dimension_list(editor: &mut Editor<'_>, variable: &Attached) -> Result<()> {
    if variable.scales.iter().all(Vec::is_empty) {
        return Ok(());
    }
    let lists: Vec<Vec<u64>> = editor.read(|objects| {
        let address = |scale: &String| Ok(objects.header_named(scale)?.address);
        variable
            .scales
            .iter()
            .map(|scales| scales.iter().map(address).collect::<FormatResult<_>>())
            .collect()
    })?;
    let datatype =
        Type::VarLenSequence { base: Box::new(Type::object_reference(&editor.objects.context)) };
    let attribute = list(DIMENSION_LIST, datatype, lists.len(), editor.store_lists(&lists)?);
    replace(editor, &variable.name, DIMENSION_LIST, Some(attribute))
}

/// The size of an entry in a scale's list of users, and where its axis is, as libhdf5 lays them out.
const ENTRY_BYTES: usize = 16;
const AXIS_FIELD: usize = 8;

/// Whether the attributes of `scale` can be written anew, with a list of so many users.
fn can_list(editor: &Editor<'_>, scale: &str, users: usize) -> Result<bool> {
    /// More than an attribute's name and type take.
    const MARGIN_BYTES: usize = 1024;
    editor.read(|objects| {
        let attributes = Attributes::read(objects, &objects.header_named(scale)?)?;
        let encode = |entry: &AttributeEntry| {
            entry.encode_for(&objects.context, LibverBound::Earliest, ObjectFormat::Legacy)
        };
        let longest = attributes.entries.iter().map(|entry| encode(entry).len()).max().unwrap_or(0);
        Ok(!attributes.has_unread
            && longest.max(ENTRY_BYTES * users) + MARGIN_BYTES <= MAX_BODY_BYTES)
    })
}

/// `users` are the variables that are attached to `scale`, each with the axis.
fn write_reference_list(editor: &mut Editor<'_>, scale: &str, users: &[(&str, u32)]) -> Result<()> {
    let mut data = vec![0; ENTRY_BYTES * users.len()];
    for (entry, &(name, axis)) in data.chunks_mut(ENTRY_BYTES).zip(users) {
        let address = editor.read(|objects| objects.header_named(name))?.address;
        entry[..AXIS_FIELD].copy_from_slice(&address.to_le_bytes());
        entry[AXIS_FIELD..][..4].copy_from_slice(&axis.to_le_bytes());
    }
    let members = vec![
        CompoundMember {
            name: "dataset".into(),
            offset: 0,
            datatype: Type::object_reference(&editor.objects.context),
        },
        CompoundMember {
            name: "dimension".into(),
            offset: AXIS_FIELD as u32,
            datatype: Type::u32_type(),
        },
    ];
    let datatype = Type::compound(ENTRY_BYTES as u32, members);
    let attribute = (!users.is_empty()).then(|| list(REFERENCE_LIST, datatype, users.len(), data));
    replace(editor, scale, REFERENCE_LIST, attribute)
}
