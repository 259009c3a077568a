//! NumPy's `.npz`: a zip archive of `.npy` files, which is only read.
//!
//! A stored member is read where it lies. A deflated one can only be read from its start, so at
//! the first read it is inflated once into a nameless file in the system's temporary folder.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::OnceLock;

use einstream_tensor::{ArrayInfo, Error, ErrorKind, Layout, Region, Result, ViewMut};
use zip::{CompressionMethod, ZipArchive};

use crate::format::{Format, Opened, damaged, which_array};
use crate::raw::RawFile;
use crate::strided::{Contiguous, file_info};
use crate::{Location, Source, check_space, npy};

pub static FORMAT: Format = Format {
    name: "npz",
    extensions: &["npz"],
    recognises: |file| file.has_magic(0, b"PK\x03\x04") || file.has_magic(0, b"PK\x05\x06"),
    names: |path| Ok(names(&archive(path)?)),
    open,
    prepare: |_| Err(Error::request("npz is only read; write to .npy, .h5, .zarr or .safetensors")),
};

fn archive(path: &Path) -> Result<ZipArchive<File>> {
    let file =
        File::open(path).map_err(|cause| Error::io(ErrorKind::Input, "open", path, &cause))?;
    ZipArchive::new(file).map_err(|cause| damaged(path, cause))
}

fn names(archive: &ZipArchive<File>) -> Vec<Option<String>> {
    let members = (0..archive.len()).filter_map(|index| archive.name_for_index(index)?.ok());
    members.filter_map(|member| Some(Some(member.strip_suffix(".npy")?.into()))).collect()
}

fn open(location: &Location) -> Result<Opened> {
    let (path, name) = (&location.path, location.name().unwrap_or_default());
    let mut archive = archive(path)?;
    // The name as it is listed comes first: a key may itself begin with a slash, or end in `.npy`.
    let keys = [name, name.trim_start_matches('/').trim_end_matches(".npy")];
    let mut members = keys.into_iter().map(|key| format!("{key}.npy"));
    let Some((index, member)) =
        members.find_map(|member| Some((archive.index_for_name(&member)?, member)))
    else {
        return Err(which_array(path, Some(name), &names(&archive)));
    };
    let mut stream = archive.by_index(index).map_err(|cause| damaged(path, cause))?;
    let (layout, is_big_endian) =
        npy::read_header(&mut stream).map_err(|error| error.within(location))?;
    if (layout.offset + layout.reach().unwrap_or_default().len()) as u64 > stream.size() {
        return Err(damaged(path, format_args!("'{member}' is shorter than its header says")));
    }
    if let Some(start) =
        stream.data_start().filter(|_| stream.compression() == CompressionMethod::Stored)
    {
        let layout = Layout { offset: layout.offset.saturating_add(start as usize), ..layout };
        return Ok(Opened::plain(Contiguous::new(RawFile::open(path)?, layout, is_big_endian)?));
    }
    let info = ArrayInfo { layout: None, ..file_info(layout.clone()) };
    let source = Deflated {
        location: location.clone(),
        index,
        layout,
        is_big_endian,
        info,
        inflated: OnceLock::new(),
    };
    Ok(Opened { filters: vec!["deflate".into()], ..Opened::plain(source) })
}

struct Deflated {
    location: Location,
    index: usize,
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
        let mut archive = archive(path)?;
        let stream = archive.by_index(self.index).map_err(|cause| damaged(path, cause))?;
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

    fn paths<'a>(&'a self, paths: &mut Vec<&'a std::path::Path>) {
        paths.push(&self.location.path);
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
