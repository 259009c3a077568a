//! A new file of many arrays, such as a model, which appears when all are written.

use std::path::{Path, PathBuf};

use einstream_tensor::{ArrayInfo, DType, Error, ErrorKind, Layout, Region, Result, View};

use crate::claim::PART;
use crate::destination::Target;
use crate::format::Format;
use crate::raw::RawFile;
use crate::staging::{Staging, is_occupied};
use crate::strided::file_info;
use crate::{Claim, Destination, Location, Sink, WriteOptions, hdf5, os, safetensors, zarr};

/// One array of an archive.
#[allow(missing_docs, reason = "the names say it all")]
pub struct Member {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

enum Draft {
    /// One file, with room for each member at its layout.
    File(Box<Staging>, Vec<Layout>),
    /// A Zarr store within the folder aside.
    Store(PathBuf),
}

/// A file of arrays that is being written.
pub struct Archive {
    draft: Draft,
    members: Vec<Member>,
    /// Dropped last, and with it the files aside.
    claim: Claim,
}

/// A member's part of a file.
struct Section<'a>(&'a RawFile, &'a Layout, ArrayInfo);

impl Sink for Section<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.2
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.0.write_box(&self.1.slice(region), data, workspace)
    }
}

impl Archive {
    /// An error unless an archive may be written at `path`.
    pub fn check(path: &Path, overwrite: bool) -> Result<()> {
        let format = Format::for_output(path)?;
        if ![hdf5::FORMAT.name, safetensors::FORMAT.name, zarr::FORMAT.name].contains(&format.name)
            || crate::netcdf3::has_netcdf_extension(path)
        {
            return Err(Error::request(
                "many arrays go into a .safetensors, .h5 or .zarr file; or name one array",
            ));
        }
        let is_store = format.name == zarr::FORMAT.name;
        let exists = if is_store { path.exists() } else { is_occupied(path)? };
        let is_foreign = is_store && exists && !zarr::has_metadata(path);
        if exists && (!overwrite || is_foreign) {
            let advice = if is_foreign {
                "it is not a Zarr store, so choose another output"
            } else {
                "use --overwrite to replace all of it"
            };
            return Err(Error::new(
                ErrorKind::Exists,
                format!("{} exists; {advice}", path.display()),
            ));
        }
        crate::check_space(crate::folder_of(path), 0.0, "the result")
    }

    /// Starts the file aside. A safetensors file gets the metadata of `origin`, if that is one too.
    pub fn begin(
        path: &Path,
        members: Vec<Member>,
        origin: &Path,
        overwrite: bool,
    ) -> Result<Self> {
        let claim = Claim::take(&Location::new(path, None))?;
        Self::check(path, overwrite)?;
        claim.clear();
        let format = Format::for_output(path)?.name;
        let draft = if format == zarr::FORMAT.name {
            let folder = claim.site().hidden(PART);
            std::fs::create_dir(&folder)
                .map_err(|cause| Error::io(ErrorKind::Output, "write", path, &cause))?;
            Draft::Store(folder.join("store.zarr"))
        } else {
            let staging = Staging::begin(path, claim.site())?;
            let layouts = match format == hdf5::FORMAT.name {
                true => hdf5::lay_out(&staging, &members)?,
                false => safetensors::lay_out(&staging, &members, origin)?,
            };
            let ends = layouts
                .iter()
                .map(|layout| layout.offset + layout.reach().unwrap_or_default().len());
            staging.file().reserve(ends.max().unwrap_or(0) as u64)?;
            Draft::File(Box::new(staging), layouts)
        };
        Ok(Self { draft, members, claim })
    }

    /// Has `write` write the member number `index`.
    pub fn fill<T>(&self, index: usize, write: impl FnOnce(&dyn Sink) -> Result<T>) -> Result<T> {
        let Member { name, dtype, shape } = &self.members[index];
        match &self.draft {
            Draft::File(staging, layouts) => {
                write(&Section(staging.file(), &layouts[index], file_info(layouts[index].clone())))
            }
            Draft::Store(root) => {
                let location = Location::new(root, Some(name));
                let destination = Destination::of(Target {
                    location: location.clone(),
                    dtype: *dtype,
                    shape: shape[..].into(),
                    options: WriteOptions::default(),
                    has_neighbours: false,
                })?;
                let claim = Claim::take(&location)?;
                let sink = destination.begin(&claim, false)?;
                let outcome = write(&*sink)?;
                sink.commit(&|_| Ok(())).map(|()| outcome)
            }
        }
    }

    /// Syncs the file and puts it in place.
    pub fn commit(self) -> Result<()> {
        let place = self.claim.site().place();
        match self.draft {
            Draft::File(staging, _) => staging.commit(&|_| Ok(())),
            Draft::Store(root) => os::replace_folder(&root, place)
                .map_err(|cause| Error::io(ErrorKind::Io, "write", place, &cause)),
        }
    }
}
