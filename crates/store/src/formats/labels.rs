//! The names of a result's dimensions and its attributes, as the user gives them.

use std::collections::BTreeMap;

use einstream_tensor::{Error, Result, printable};
use serde::{Deserialize, Serialize};

/// Readers take these for instructions on how to decode the values, or for their own bookkeeping.
const RESERVED: [&str; 6] =
    ["scale_factor", "add_offset", "missing_value", "CLASS", "NAME", "dtype"];

/// The most that an attribute takes in a header of HDF5.
const MAX_ATTRIBUTE_BYTES: usize = 60_000;

/// The value of an attribute of a result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Attribute {
    Text(String),
    Integer(i64),
    Real(f64),
    Integers(Vec<i64>),
    Reals(Vec<f64>),
}

impl Attribute {
    fn can_be_stored(&self) -> bool {
        let fits = |count: usize| (1..=MAX_ATTRIBUTE_BYTES / size_of::<f64>()).contains(&count);
        match self {
            Self::Text(text) => text.len() <= MAX_ATTRIBUTE_BYTES && !text.contains('\0'),
            Self::Integer(_) => true,
            // JSON has no other.
            Self::Real(number) => number.is_finite(),
            Self::Integers(numbers) => fits(numbers.len()),
            Self::Reals(numbers) => {
                fits(numbers.len()) && numbers.iter().all(|number| number.is_finite())
            }
        }
    }
}

/// What is written beside a result's values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    /// The name of each axis. Without them, the axes keep the names that they have in the inputs.
    pub dimensions: Option<Vec<String>>,
    /// The attributes, by name.
    pub attributes: BTreeMap<String, Attribute>,
}

impl Labels {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.dimensions.is_none() && self.attributes.is_empty()
    }

    /// An error unless they suit an array of this `rank`.
    pub(crate) fn check(&self, rank: usize) -> Result<()> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name != "."
                && name.len() <= 256
                && !name.contains(|c: char| c == '/' || c.is_control())
        };
        if let Some(names) = &self.dimensions {
            let is_distinct =
                |(axis, name): (usize, &String)| is_name(name) && !names[..axis].contains(name);
            if names.len() != rank || !names.iter().enumerate().all(is_distinct) {
                return Err(Error::request(format!(
                    "the dimensions {names:?} do not suit {rank} axes; give each a name of its own, without a slash"
                )));
            }
        }
        for (name, value) in &self.attributes {
            let shown = printable(name.clone());
            if !is_name(name)
                || name.starts_with('_')
                || name.ends_with("_LIST")
                || RESERVED.contains(&&name[..])
            {
                return Err(Error::request(format!(
                    "the attribute '{shown}' would change how the array is read, or is no valid name; leave it out"
                )));
            }
            if !value.can_be_stored() {
                return Err(Error::request(format!(
                    "the attribute '{shown}' cannot be stored; it must be text or finite numbers, of at most {MAX_ATTRIBUTE_BYTES} bytes"
                )));
            }
        }
        Ok(())
    }
}
