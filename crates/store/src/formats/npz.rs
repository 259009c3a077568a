//! NumPy's `.npz`: a zip archive of `.npy` files, which is only read.
//!
//! A stored member is read where it lies. A deflated one can only be read from its start, so at
//! the first read it is inflated once into a nameless file in the system's temporary folder.

use std::io::Read;
use std::sync::{Arc, OnceLock};

use einstream_tensor::{ArrayInfo, Error, Layout, Region, Result, ViewMut};

use crate::bytes::{SharedObject, temporary_copy};
use crate::formats::contiguous::{Contiguous, file_info};
use crate::formats::zipped::{ZipMember, Zipped};
use crate::formats::{
    Format, InputFile, Opened, Visitor, Writing, damaged, foreign, npy, which_array,
};
use crate::{Location, Source};

pub static FORMAT: Format = Format {
    name: "npz",
    extensions: &["npz"],
    recognises: Zipped::recognises,
    names: |input| whole_arrays(archive(input)?),
    open: |input, location| open(archive(input)?, location),
    open_each,
    writing: Writing::Refused("npz is only read; write to .npy, .h5, .zarr or .safetensors"),
};

/// The table of contents, unless the archive is of other things than npy files.
fn archive(input: &InputFile) -> Result<&Zipped> {
    let path = &input.path;
    let archive = input.zipped()?;
    if archive.names().any(|name| name.ends_with("/data.pkl")) {
        return Err(foreign::torch_checkpoint(path.display()));
    }
    if let Some(first) = archive.names().next().filter(|_| names(archive).is_empty()) {
        return Err(Error::input(format!(
            "{} is a zip archive of other things than npy files or a Zarr store, such as '{first}'; unpack it first",
            path.display()
        )));
    }
    Ok(archive)
}

fn names(archive: &Zipped) -> Vec<Option<String>> {
    let arrays = archive.names_as_stored().into_iter().filter_map(|name| name.strip_suffix(".npy"));
    arrays.map(|name| Some(name.into())).collect()
}

/// The names of the arrays, unless they are only the parts of what `scipy.sparse.save_npz` wrote.
fn whole_arrays(archive: &Zipped) -> Result<Vec<Option<String>>> {
    let has = |name| archive.member(name).is_some();
    if ["format.npy", "shape.npy", "data.npy"].into_iter().all(has) {
        return Err(foreign::sparse_matrix(archive.file.path().display()));
    }
    Ok(names(archive))
}

fn open_each(input: &InputFile, visit: Visitor<'_>) -> Result<()> {
    let archive = archive(input)?;
    for name in whole_arrays(archive)? {
        let opened = open(archive, &Location::new(&input.path, name.as_deref()));
        visit(name, opened);
    }
    Ok(())
}

fn open(archive: &Zipped, location: &Location) -> Result<Opened> {
    let name = location.name().unwrap_or_default();
    // The name as it is listed comes first: a key may itself begin with a slash, or end in `.npy`.
    let keys = [name, name.trim_start_matches('/').trim_end_matches(".npy")];
    let Some(member) = keys.iter().find_map(|key| archive.member(&format!("{key}.npy"))) else {
        return Err(which_array(&location.path, Some(name), &names(archive)));
    };
    let file = &archive.file;
    let npy::Header { layout, is_big_endian } =
        npy::read_header(&mut member.stream(&**file)?).map_err(|error| error.within(location))?;
    if (layout.offset + layout.reach().unwrap_or_default().len()) as u64 > member.len {
        return Err(damaged(file.path(), format_args!("'{name}' is shorter than its header says")));
    }
    let opened = if let Some(start) = member.plain_start() {
        let layout = Layout { offset: layout.offset.saturating_add(start as usize), ..layout };
        Contiguous::open(file, layout, is_big_endian)?
    } else {
        let source = Deflated {
            location: location.clone(),
            file: Arc::clone(file),
            member,
            info: ArrayInfo { layout: None, ..file_info(layout.clone()) },
            layout,
            is_big_endian,
            inflated: OnceLock::new(),
        };
        Opened { filters: vec!["deflate".into()], ..Opened::in_file(source, &**file) }
    };
    Ok(Opened { header_bytes: archive.header_bytes(), ..opened })
}

/// A compressed member, which is inflated at the first read.
struct Deflated {
    location: Location,
    file: SharedObject,
    member: ZipMember,
    layout: Layout,
    is_big_endian: bool,
    info: ArrayInfo,
    inflated: OnceLock<Result<Contiguous>>,
}

impl Deflated {
    fn inflate(&self) -> Result<Contiguous> {
        // One byte more than is needed reaches the end, where the checksum is checked.
        let limit = self.layout.offset as u64 + self.info.bytes() as u64 + 1;
        let mut stream = self.member.stream(&*self.file)?.take(limit);
        let purpose = format!("inflating {} (see TMPDIR)", self.location);
        let copy = temporary_copy(&mut stream, self.info.bytes(), &self.location.path, &purpose)?;
        Contiguous::new(copy, self.layout.clone(), self.is_big_endian)
    }
}

impl Source for Deflated {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn is_slow_to_start(&self) -> bool {
        true
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.inflated
            .get_or_init(|| self.inflate())
            .as_ref()
            .map_err(Error::clone)?
            .read(region, into, workspace)
    }
}
