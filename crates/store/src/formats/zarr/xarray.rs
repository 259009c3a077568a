//! What xarray adds to Zarr: names for the dimensions, and netCDF's packing and masks.
//!
//! xarray opens only arrays whose dimensions are named, so only those are decoded as it does. In
//! version 2 their fill value marks what is missing. In version 3 the attribute `_FillValue` does, and
//! a float there is the base64 of its 8 bytes.

use base64::Engine;
use einstream_tensor::{DType, Scalar};
use serde_json::Value;

use super::metadata::{Metadata, Node, Version, real};
use crate::formats::cf::{Attribute, Decoding};

/// The attribute that names the dimensions in version 2.
pub const DIMENSIONS: &str = "_ARRAY_DIMENSIONS";

/// The name of each axis, if the array has any.
pub fn dimensions(node: &Node) -> Option<Vec<Option<String>>> {
    let names = match node.version {
        Version::Three if node.array["shape"].as_array().is_some_and(Vec::is_empty) => {
            return Some(Vec::new());
        }
        Version::Three => node.array["dimension_names"].as_array()?,
        // netCDF's own library gives paths, in a place of its own.
        Version::Two => node.attributes[DIMENSIONS]
            .as_array()
            .or(node.array["_NCZARR_ARRAY"]["dimrefs"].as_array())?,
    };
    let leaf = |name: &Value| Some(name.as_str()?.rsplit('/').next()?.to_owned());
    Some(names.iter().map(leaf).collect())
}

fn number(value: &Value) -> Option<Scalar> {
    let in_base64 = || {
        let bytes = base64::engine::general_purpose::STANDARD.decode(value.as_str()?).ok()?;
        Some(Scalar::Real(f64::from_le_bytes(bytes.try_into().ok()?)))
    };
    if value.is_null() { None } else { real(value, DType::F64).or_else(in_base64) }
}

/// The attribute `name` of an array, as xarray sees it.
pub fn attribute(node: &Node, metadata: &Metadata, name: &str) -> Option<Attribute> {
    let dtype = metadata.chunk.dtype;
    if name == "_FillValue" && node.version == Version::Two && !node.array["fill_value"].is_null() {
        return Some(Attribute::Numbers(dtype, vec![Scalar::read(dtype, &metadata.fill)]));
    }
    let value = node.attributes.get(name)?;
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let numbers: Option<Vec<Scalar>> = items.iter().map(number).collect();
    Some(match numbers.as_deref() {
        Some(&[Scalar::Real(re), Scalar::Real(im)]) if dtype.is_complex() => {
            Attribute::Numbers(DType::C128, vec![Scalar::Complex(re, im)])
        }
        Some(numbers) => Attribute::Numbers(DType::F64, numbers.into()),
        None => Attribute::Text(value.as_str()?.into()),
    })
}

/// What the array's stored numbers stand for.
pub fn decoding(node: &Node, metadata: &Metadata) -> Option<Decoding> {
    dimensions(node)?;
    Decoding::of(metadata.chunk.dtype, &|name| attribute(node, metadata, name))
}
