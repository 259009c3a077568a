//! Names for the axes of a result that joins other variables in netCDF or Zarr.
//!
//! xarray opens nothing in a group where one name has two lengths, or where a variable has no names.
//! And a name that was guessed from a length alone could give the result another axis's coordinates.

use std::collections::{BTreeMap, BTreeSet};

use einstream_tensor::{Error, Result, format_shape};

use crate::formats::OutputArray;

/// What a variable's group holds besides it.
#[derive(Default)]
pub struct Neighbours {
    /// The length of each dimension.
    pub lengths: BTreeMap<String, usize>,
    /// The dimensions of the groups below, with their lengths. In a tree they inherit this group's.
    pub below: BTreeSet<(String, usize)>,
    /// The names of the variables.
    pub variables: BTreeSet<String>,
}

/// The variable that a result replaces.
pub struct Replaced<'a> {
    pub shape: &'a [usize],
    pub dimensions: &'a [Option<String>],
}

impl Neighbours {
    fn allow(&self, name: &str, extent: usize) -> bool {
        match self.lengths.get(name) {
            Some(&length) => length == extent,
            None if self.below.iter().any(|(other, length)| other == name && *length != extent) => {
                false
            }
            None => !name.is_empty() && !name.contains('/') && !self.variables.contains(name),
        }
    }

    /// An error unless the variable `leaf` can have the dimensions that the user `names`.
    fn check_given(
        &self,
        names: &[String],
        leaf: &str,
        output: &OutputArray,
        is_usable: &dyn Fn(&str, usize) -> bool,
    ) -> Result<()> {
        let location = &output.location;
        for (axis, (name, &extent)) in names.iter().zip(&output.shape).enumerate() {
            if !self.allow(name, extent) || !is_usable(name, axis) {
                return Err(Error::request(format!(
                    "{location} cannot have a dimension '{name}' of length {extent}, since its group has another of that name; choose another name"
                )));
            }
        }
        let is_coordinate =
            self.lengths.contains_key(leaf) || names.iter().any(|name| name == leaf);
        if is_coordinate && names != [leaf] {
            return Err(Error::request(format!(
                "{location} is named like a dimension, but is not its coordinate; choose another name"
            )));
        }
        Ok(())
    }

    /// The dimensions of the variable `leaf` that holds the result `output`. `is_usable` says whether
    /// the format lets a dimension be on an axis.
    pub fn name_axes(
        &self,
        leaf: &str,
        output: &OutputArray,
        replaced: Option<Replaced<'_>>,
        is_usable: &dyn Fn(&str, usize) -> bool,
    ) -> Result<Vec<String>> {
        let shape = &output.shape[..];
        if let Some(names) = &output.options.labels.dimensions {
            return self.check_given(names, leaf, output, is_usable).map(|()| names.clone());
        }
        let replaced = replaced.filter(|old| old.dimensions.len() == shape.len());
        if let Some(old) = replaced.as_ref().filter(|old| old.shape == shape)
            && let Some(names) = old.dimensions.iter().cloned().collect()
        {
            return Ok(names);
        }
        if let Some(&length) = self.lengths.get(leaf) {
            if shape == [length] {
                return Ok(vec![leaf.into()]);
            }
            return Err(Error::request(format!(
                "{} would be the coordinate of a dimension of length {length}, but the result has shape {}; choose another name",
                output.location,
                format_shape(shape)
            )));
        }
        let mut names: Vec<String> = Vec::new();
        for (axis, &extent) in shape.iter().enumerate() {
            let inherited = output.options.dimensions.get(axis).cloned().flatten();
            let kept = replaced.as_ref().and_then(|old| old.dimensions[axis].clone());
            // Arrays that share such a name agree on its length.
            let made_up = (0..).map(|tries| format!("dim{axis}_{extent}{}", "_".repeat(tries)));
            let is_free = |name: &String| {
                self.allow(name, extent)
                    && is_usable(name, axis)
                    && !names.contains(name)
                    && (name != leaf || shape.len() == 1)
            };
            let name = inherited.into_iter().chain(kept).chain(made_up).find(is_free);
            names.extend(name);
        }
        Ok(names)
    }
}
