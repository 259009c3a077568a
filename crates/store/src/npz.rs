//! NumPy's `.npz`: a zip archive of `.npy` files, which is only read.
//!
//! A stored member is read where it lies. A deflated one can only be read from its start, so at
//! the first read it is inflated once into a nameless file in the system's temporary folder.

use std::io::{self, Read};
use std::path::Path;
use std::sync::OnceLock;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Layout, Region, Result, ViewMut};

use crate::format::{Format, Opened, Visitor, damaged, which_array};
use crate::raw::RawFile;
use crate::strided::{Contiguous, file_info};
use crate::zipped::{Member, Zipped};
use crate::{Location, Source, check_space, foreign, npy};

pub static FORMAT: Format = Format {
    name: "npz",
    extensions: &["npz"],
    recognises: Zipped::recognises,
    names: |path| whole_arrays(&archive(path)?),
    open: |location| open(&archive(&location.path)?, location),
    open_each,
    prepare: |_| Err(Error::request("npz is only read; write to .npy, .h5, .zarr or .safetensors")),
};

fn archive(path: &Path) -> Result<Zipped> {
    let archive = Zipped::open(RawFile::open(path)?)?;
    if archive.names().any(|name| name.ends_with("/data.pkl")) {
        return Err(foreign::torch_checkpoint(path.display()));
    }
    if let Some(first) = archive.names().next().filter(|_| names(&archive).is_empty()) {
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

fn open_each(path: &Path, visit: Visitor<'_>) -> Result<()> {
    let archive = archive(path)?;
    for name in whole_arrays(&archive)? {
        let opened = open(&archive, &Location::new(path, name.as_deref()));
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
    let (layout, is_big_endian) =
        npy::read_header(&mut member.stream(file)?).map_err(|error| error.within(location))?;
    if (layout.offset + layout.reach().unwrap_or_default().len()) as u64 > member.len {
        return Err(damaged(file.path(), format_args!("'{name}' is shorter than its header says")));
    }
    let opened = if let Some(start) = member.plain_start() {
        let layout = Layout { offset: layout.offset.saturating_add(start as usize), ..layout };
        Opened::in_file(Contiguous::new(file.clone(), layout, is_big_endian)?, file)
    } else {
        let source = Deflated {
            location: location.clone(),
            file: file.clone(),
            member,
            info: ArrayInfo { layout: None, ..file_info(layout.clone()) },
            layout,
            is_big_endian,
            inflated: OnceLock::new(),
        };
        Opened { filters: vec!["deflate".into()], ..Opened::in_file(source, file) }
    };
    Ok(Opened { header_bytes: archive.header_bytes(), ..opened })
}

struct Deflated {
    location: Location,
    file: RawFile,
    member: Member,
    layout: Layout,
    is_big_endian: bool,
    info: ArrayInfo,
    inflated: OnceLock<Result<Contiguous>>,
}

impl Deflated {
    fn inflate(&self) -> Result<Contiguous> {
        let (path, folder) = (&self.location.path, std::env::temp_dir());
        check_space(
            &folder,
            self.info.bytes(),
            &format!("inflating {} (see TMPDIR)", self.location),
        )?;
        let mut file = tempfile::tempfile_in(&folder)
            .map_err(|cause| Error::io(ErrorKind::Output, "make a file in", &folder, &cause))?;
        let stream = self.member.stream(&self.file)?;
        // One byte more than is needed reaches the end, where the checksum is checked.
        let limit = self.layout.offset as u64 + self.info.bytes() as u64 + 1;
        let len = io::copy(&mut stream.take(limit), &mut file)
            .map_err(|cause| Error::io(ErrorKind::Input, "inflate", path, &cause))?;
        Contiguous::new(RawFile::new(file, path, len), self.layout.clone(), self.is_big_endian)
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
