//! netCDF-4's variables and dimensions, as it stores them in HDF5.
//!
//! A dimension is a "scale": a dataset that others are attached to. It is either the coordinate
//! variable of that name, or a bare dataset that holds nothing. A variable that is named like a
//! dimension, but is not its coordinate, is stored under another name. A variable with an unlimited
//! dimension is stored only as far as it was written, but has that dimension's length: the most that
//! any variable has.

use std::collections::HashMap;

use einstream_tensor::Dims;
use rust_hdf5::format::FormatResult;
use rust_hdf5::format::messages::link::LinkTarget;

use super::attributes::Attributes;
use super::dataset::Dataset;
use super::groups::Place;
use super::objects::{Header, Objects};
use crate::formats::netcdf3::has_netcdf_extension;

/// On a variable: the scales of each axis.
pub const DIMENSION_LIST: &str = "DIMENSION_LIST";
/// On a scale: the variables that are attached to it, each with the axis.
pub const REFERENCE_LIST: &str = "REFERENCE_LIST";
/// On a scale: netCDF's number for the dimension.
pub const DIMENSION_ID: &str = "_Netcdf4Dimid";
/// On a variable: the number of each axis's dimension.
pub const COORDINATES: &str = "_Netcdf4Coordinates";
/// On the root group, since netCDF 4.4.1.
pub const PROPERTIES: &str = "_NCProperties";
/// On the root group of a file that keeps to what netCDF-3 can hold.
pub const CLASSIC_MODEL: &str = "_nc3_strict";

/// What a scale's attribute `CLASS` is.
pub const SCALE_CLASS: &str = "DIMENSION_SCALE";
/// What the attribute `NAME` of a bare dimension begins with.
pub const BARE_NAME: &str = "This is a netCDF dimension but not a netCDF variable.";

/// What the stored name of a variable begins with, if a dimension has its own.
const DISGUISE: &str = "_nc4_non_coord_";

/// The root's members that are looked at, to tell whether an old file is netCDF's.
const SAMPLED_MEMBERS: usize = 16;

pub fn is_bare_dimension(attributes: &Attributes<'_>) -> bool {
    attributes.text("NAME").is_some_and(|name| name.starts_with(BARE_NAME))
}

/// Whether a dataset has dimensions, or is one.
pub fn has_scales(attributes: &Attributes<'_>) -> bool {
    [DIMENSION_LIST, DIMENSION_ID, COORDINATES, REFERENCE_LIST]
        .iter()
        .any(|name| attributes.has(name))
}

/// Whether netCDF's library wrote the file, or one that imitates it. Other programs use scales too.
pub fn is_netcdf(objects: &Objects) -> FormatResult<bool> {
    let root = objects.header(objects.root)?;
    let attributes = Attributes::read(objects, &root)?;
    if has_netcdf_extension(objects.file.path())
        || attributes.has(PROPERTIES)
        || attributes.has(CLASSIC_MODEL)
    {
        return Ok(true);
    }
    for link in objects.links(&root, None)?.into_iter().take(SAMPLED_MEMBERS) {
        if let LinkTarget::Hard { address } = link.target {
            let attributes = Attributes::read(objects, &objects.header(address)?)?;
            if attributes.has(DIMENSION_ID) || is_bare_dimension(&attributes) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The group of the absolute `name`, with no slash at its end, and the last part.
pub fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// The name of the dataset that would hold the variable `name` if a dimension had that name.
pub fn disguised(name: &str) -> String {
    let (group, leaf) = split(name);
    format!("{group}/{DISGUISE}{leaf}")
}

/// The name of the variable in the dataset `name`.
pub fn undisguised(name: &str) -> String {
    let (group, leaf) = split(name);
    format!("{group}/{}", leaf.strip_prefix(DISGUISE).unwrap_or(leaf))
}

/// The names of the dimensions of the variable `name`, which has these `attributes` and `rank`.
pub fn dimension_names(
    objects: &Objects,
    name: &str,
    attributes: &Attributes<'_>,
    rank: usize,
) -> FormatResult<Vec<Option<String>>> {
    let (mut group, leaf) = split(name);
    let mut names = vec![None; rank];
    if let Some(first) =
        names.first_mut().filter(|_| attributes.has(DIMENSION_ID) && attributes.has("CLASS"))
    {
        *first = Some(leaf.into());
    }
    let lists = attributes.reference_lists(DIMENSION_LIST)?;
    // A variable's dimensions are in its group, or in one above.
    while names.iter().zip(&lists).any(|(name, list)| name.is_none() && !list.is_empty()) {
        let Place::Here { header, .. } = objects.find(group)? else { break };
        for link in objects.links(&header, None)? {
            let LinkTarget::Hard { address } = link.target else { continue };
            for (name, _) in
                names.iter_mut().zip(&lists).filter(|(_, list)| list.first() == Some(&address))
            {
                *name = Some(link.name.clone());
            }
        }
        if group.is_empty() {
            break;
        }
        group = split(group).0;
    }
    Ok(names)
}

/// A dataset, as far as it has to do with dimensions.
pub struct Variable {
    pub name: String,
    pub address: u64,
    pub shape: Dims<usize>,
    /// Whether its first axis can grow without limit.
    pub is_unlimited: bool,
    pub is_scale: bool,
    pub is_bare: bool,
    pub dimension_id: Option<i64>,
    /// By axis: the addresses of the scales that it is attached to.
    pub attached: Vec<Vec<u64>>,
    /// By axis: the number of its dimension.
    coordinates: Vec<i64>,
}

/// All the datasets of a file.
pub struct Catalogue {
    pub variables: Vec<Variable>,
    by_address: HashMap<u64, usize>,
    /// By netCDF's number: the address of a dimension.
    by_id: HashMap<i64, u64>,
    /// By address: the length of a dimension.
    lengths: HashMap<u64, usize>,
}

impl Variable {
    fn read(objects: &Objects, name: String, header: &Header) -> FormatResult<Self> {
        let dataset = Dataset::read(objects, header)?;
        let attributes = Attributes::read(objects, header)?;
        let is_scale = attributes.text("CLASS").is_some_and(|class| class == SCALE_CLASS);
        Ok(Self {
            name,
            address: header.address,
            is_unlimited: dataset.largest_shape.first() == Some(&None),
            shape: dataset.shape,
            is_scale,
            is_bare: is_bare_dimension(&attributes),
            dimension_id: attributes.integers(DIMENSION_ID).first().copied().filter(|_| is_scale),
            attached: attributes.reference_lists(DIMENSION_LIST)?,
            coordinates: attributes.integers(COORDINATES),
        })
    }
}

impl Catalogue {
    pub fn read(objects: &Objects) -> FormatResult<Self> {
        let mut variables = Vec::new();
        objects.for_each_dataset(&mut |name, header| {
            variables.push(Variable::read(objects, name, &header)?);
            Ok(())
        })?;
        let ids = variables
            .iter()
            .filter_map(|variable| Some((variable.dimension_id?, variable.address)));
        let mut catalogue = Self {
            by_address: variables.iter().map(|variable| variable.address).zip(0..).collect(),
            by_id: ids.collect(),
            lengths: HashMap::new(),
            variables,
        };
        let mut lengths = HashMap::new();
        for variable in catalogue
            .variables
            .iter()
            .filter(|variable| !(variable.is_bare && variable.is_unlimited))
        {
            for (axis, &extent) in variable.shape.iter().enumerate() {
                if let Some(dimension) = catalogue.dimension(variable, axis) {
                    let length: &mut usize = lengths.entry(dimension.address).or_default();
                    *length = extent.max(*length);
                }
            }
        }
        catalogue.lengths = lengths;
        Ok(catalogue)
    }

    pub fn at(&self, address: u64) -> Option<&Variable> {
        self.by_address.get(&address).map(|&index| &self.variables[index])
    }

    /// The dimension of an axis. A scale cannot be attached to any: its first axis is itself, and its
    /// others are known only by number.
    pub fn dimension<'a>(&'a self, variable: &'a Variable, axis: usize) -> Option<&'a Variable> {
        if variable.is_scale && axis == 0 {
            return Some(variable);
        }
        let attached = variable.attached.get(axis).and_then(|scales| scales.first());
        self.at(*attached.or_else(|| self.by_id.get(variable.coordinates.get(axis)?))?)
    }

    pub fn length(&self, dimension: &Variable) -> usize {
        self.lengths.get(&dimension.address).copied().unwrap_or(0)
    }

    /// The shape that netCDF gives `variable`.
    pub fn shape(&self, variable: &Variable) -> Dims<usize> {
        let extent = |axis: usize| match self.dimension(variable, axis) {
            Some(dimension) if dimension.is_unlimited => self.length(dimension),
            _ => variable.shape[axis],
        };
        (0..variable.shape.len()).map(extent).collect()
    }
}
