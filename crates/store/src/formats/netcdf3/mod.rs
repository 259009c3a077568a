//! netCDF-3 in its three variants: classic, 64-bit offsets and CDF-5. Specification: the NetCDF User's
//! Guide, "File Format Specifications", and PnetCDF's "CDF-5 file format".
//!
//! After the header lie the variables of fixed size, each in one piece. Then come the records: one for
//! each index of the unlimited dimension, with a slab of every variable that has it.

mod header;
mod write;

use std::path::Path;

use einstream_tensor::{Error, Result};

use crate::Location;
use crate::bytes::SharedObject;
use crate::formats::cf::Decoding;
use crate::formats::contiguous::Contiguous;
use crate::formats::{
    Format, InputFile, Opened, Visitor, Writer, Writing, header_charge, which_array,
};
use header::{Header, Variable, Variant};

/// A header in memory takes up to this many times its length in the file.
const HEADER_GROWTH: usize = 6;

pub static FORMAT: Format = Format {
    name: "netCDF-3",
    // netCDF-4 has them too, and is what a new file becomes.
    extensions: &["nc", "nc3", "nc4", "cdf"],
    recognises: |input| input.object().is_ok_and(|file| Variant::of(&**file).is_some()),
    names: |input| Ok(names(&Header::read(&**input.object()?)?)),
    open,
    open_each,
    writing: Writing::Supported(Writer::new(write::prepare)),
};

/// Whether `path` is named as either kind of netCDF is.
pub fn has_netcdf_extension(path: &Path) -> bool {
    FORMAT.has_extension_of(path)
}

/// With a slash, as in netCDF-4.
fn full_name(variable: &Variable) -> Option<String> {
    Some(format!("/{}", variable.name))
}

fn names(header: &Header) -> Vec<Option<String>> {
    header.variables.iter().map(full_name).collect()
}

fn charge(header: &Header) -> usize {
    header_charge(HEADER_GROWTH * header.stored_bytes)
}

fn open(input: &InputFile, location: &Location) -> Result<Opened> {
    let file = input.object()?;
    let header = Header::read(&**file)?;
    let name = location.name().map(|name| name.trim_start_matches('/'));
    match header.variables.iter().find(|variable| Some(&*variable.name) == name) {
        Some(variable) => open_variable(file, &header, variable),
        None => Err(which_array(&location.path, location.name(), &names(&header))),
    }
}

fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let file = input.object()?;
    let header = Header::read(&**file)?;
    for variable in &header.variables {
        visit(full_name(variable), open_variable(file, &header, variable));
    }
    Ok(())
}

fn open_variable(file: &SharedObject, header: &Header, variable: &Variable) -> Result<Opened> {
    let place = Location::new(file.path(), full_name(variable).as_deref());
    let Some(dtype) = variable.dtype else {
        return Err(Error::input(format!("{place} holds text, not numbers")));
    };
    let mut layout = header.layout(variable, dtype).map_err(|error| error.within(&place))?;
    if layout.shape.contains(&0) {
        // It would start in the first record, and the file ends before that.
        layout.offset = 0;
    }
    Ok(Opened {
        decoding: Decoding::of(dtype, &|name| variable.attribute(name)),
        dimensions: header.dimension_names(variable),
        header_bytes: charge(header),
        ..Contiguous::open(file, layout, true)?
    })
}
